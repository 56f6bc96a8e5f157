// Opens the page.

function nameOfModel(runs) {
  const models = new Set(runs.map((run) => run.settings.model?.split(/[\\/]/).at(-1)).filter(Boolean));
  return [...models].join(", ");
}

async function main() {
  byId("theme").addEventListener("click", () => {
    const { dataset } = document.documentElement;
    const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    dataset.theme = isDark ? "light" : "dark";
  });

  const { runs, pairs, problems, table } = await unpack("overview-data");
  problems.forEach((problem, position) => (problem.position = position));
  // The page of one request has no references, and so no figures and no list.
  const graded = runs.some((run) => run.source != null || run.summary);
  const subtitle = graded ? [nameOfModel(runs), counted(problems.length, "problem")].filter(Boolean).join(" · ") : "one request";
  byId("subtitle").textContent = subtitle;
  document.title = `${subtitle} · scaffold-cpu`;
  if (runs.some((run) => run.curve.length)) {
    byId("overview").hidden = false;
    if (table.length) showSettings(byId("runs"), table, runs);
    else showRuns(byId("runs"), runs, pairs);
    showCurve(byId("curve"), table.length ? table : runs);
  }

  const panel = byId("problem");
  panel.hidden = false;
  if (!problems.length) return replace(panel, html("p.empty", {}, "No problem has a result yet."));
  let wanted;
  const open = async (problem, clicked) => {
    wanted = problem;
    const details = await unpack(`problem-data-${problem.position}`);
    if (wanted !== problem) return;
    replace(panel, problemView(problem, runs, details, graded));
    panel.dataset.position = problem.position;
    if (!clicked) return;
    history.replaceState(null, "", `#${problem.position + 1}`);
    const { top } = panel.getBoundingClientRect();
    if (top < 0 || top > byId("problems").getBoundingClientRect().top + 1) panel.scrollIntoView();
  };
  if (!graded) return open(problems[0], false);
  byId("problems").hidden = false;
  const list = new ProblemList(byId("problems"), runs, problems, open);
  const follow = () => list.select(problems[location.hash.slice(1) - 1] ?? problems[0]);
  addEventListener("hashchange", follow);
  follow();
}

main().catch((error) => {
  document.querySelector("main").prepend(html("p.error", {}, `This page could not be opened: ${error.message}`));
});
