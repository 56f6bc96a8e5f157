// The list of problems, with its filters.

const ROWS_AT_ONCE = 60;
const anyResult = (test) => (results) => results.some((result) => result && test(result));
const FILTERS = {
  all: { label: "All", keeps: anyResult(() => true) },
  right: { label: "Right", keeps: anyResult((result) => result.correct) },
  wrong: { label: "Wrong", keeps: anyResult((result) => !result.correct) },
  missed: { label: "Missed", hint: "Wrong, though a sample was right", keeps: anyResult((result) => !result.correct && result.right) },
  cut: { label: "Cut off", hint: "The output or a sample reached the token limit", keeps: anyResult((result) => result.truncated || result.cut) },
  disagree: {
    label: "Runs disagree",
    hint: "Right in one run and wrong in another",
    acrossRuns: true,
    keeps: (results) => new Set(results.filter(Boolean).map((result) => result.correct)).size > 1,
  },
};

class ProblemList {
  constructor(panel, runs, problems, open) {
    Object.assign(this, { problems, open, filter: "all", run: "", query: "", current: null });
    const names = Object.keys(FILTERS).filter((name) => runs.length > 1 || !FILTERS[name].acrossRuns);
    this.counts = Object.fromEntries(names.map((name) => [name, html("span.count")]));
    const labels = names.map((name) => [name, html("span", { title: FILTERS[name].hint }, FILTERS[name].label, " ", this.counts[name])]);
    const oninput = ({ target }) => this.change({ query: target.value.trim().toLowerCase() });
    const onchange = ({ target }) => this.change({ run: target.value });
    this.rows = html("div.rows", { onscroll: () => this.extendIfNear(), onkeydown: (event) => this.move(event) });
    replace(
      panel,
      switcher("filters", Object.fromEntries(labels), this.filter, (filter) => this.change({ filter })),
      html(
        "div.search",
        {},
        html("input", { type: "search", placeholder: "Search, or #12", "aria-label": "Search the problems", oninput }),
        runs.length > 1 &&
          html(
            "select",
            { "aria-label": "The run that the filters look at", onchange },
            html("option", { value: "" }, "in any run"),
            runs.map((run, index) => html("option", { value: index }, `in ${run.name}`)),
          ),
      ),
      this.rows,
    );
    this.change({});
  }

  change(state) {
    Object.assign(this, state);
    const found = this.problems.filter((problem) => this.matches(problem));
    for (const [name, count] of Object.entries(this.counts)) {
      const { keeps, acrossRuns } = FILTERS[name];
      const kept = found.filter(({ results }) => keeps(this.run === "" || acrossRuns ? results : [results[this.run]]));
      count.textContent = whole(kept.length);
      if (name === this.filter) this.kept = kept;
    }
    this.shown = 0;
    replace(this.rows, !this.kept.length && html("p.empty", {}, "No problem matches."));
    this.rows.scrollTop = 0;
    this.extend(ROWS_AT_ONCE);
    if (this.current && this.kept.length && !this.kept.includes(this.current)) this.select(this.kept[0]);
  }

  matches({ index, question, expected, results }) {
    if (/^#\d+$/.test(this.query)) return index + 1 === +this.query.slice(1);
    const texts = [question, expected, ...results.map((result) => result?.answer)];
    return !this.query || texts.some((text) => text?.toLowerCase().includes(this.query));
  }

  extend(count) {
    fill(this.rows, {}, this.kept.slice(this.shown, count).map((problem) => this.row(problem)));
    this.shown = Math.max(this.shown, Math.min(count, this.kept.length));
  }

  extendIfNear() {
    const { scrollTop, scrollHeight, clientHeight } = this.rows;
    if (scrollHeight - scrollTop < 3 * clientHeight) this.extend(this.shown + ROWS_AT_ONCE);
  }

  row(problem) {
    const title = problem.question.slice(0, 240) || `Expected: ${problem.expected ?? ""}`;
    return html(
      "button.row",
      { type: "button", "aria-current": String(problem === this.current), onclick: () => this.select(problem, true) },
      html("span.number", {}, problem.index + 1),
      html("span.title", {}, title),
      html("span.marks", {}, problem.results.length > FEW_RUNS ? shareMark(problem.results) : problem.results.map(outcomeMark)),
    );
  }

  select(problem, clicked = false) {
    this.current = problem;
    const position = this.kept.indexOf(problem);
    this.extend(position + ROWS_AT_ONCE / 2);
    this.rows.querySelector('[aria-current="true"]')?.setAttribute("aria-current", "false");
    const row = this.rows.children[position];
    row?.setAttribute("aria-current", "true");
    // Not scrollIntoView, which would move the whole page as well.
    const above = row ? row.offsetTop - this.rows.scrollTop : 0;
    if (row && (above < 0 || above + row.offsetHeight > this.rows.clientHeight)) this.rows.scrollTop += above - this.rows.clientHeight / 3;
    this.open(problem, clicked);
    return row;
  }

  move(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const next = step && this.kept[this.kept.indexOf(this.current) + step];
    if (!next) return;
    event.preventDefault();
    this.select(next).focus({ preventScroll: true });
  }
}

function shareMark(results) {
  const right = results.filter((result) => result?.correct).length;
  const bar = html("i", { style: { "--share": percent(right / results.length) } });
  return html("span.mark.share", { title: `right in ${right} of ${results.length} runs` }, `${right}/${results.length}`, bar);
}

/** A verdict, over a bar of how many samples were right. */
function outcomeMark(result) {
  if (!result) return html("span.mark", { title: "Not in this run" }, "–");
  const samples = result.samples > 1 ? `; ${result.right} of ${result.samples} samples right` : "";
  const verdict = verdictOf(result.correct);
  const share = samples && html("i", { style: { "--share": percent(result.right / result.samples) } });
  return html(`span.mark.${verdict}`, { title: verdict + samples }, result.correct ? "✓" : "✗", share);
}
