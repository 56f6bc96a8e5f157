// The runs side by side: their figures, the paired tests, and their settings.

const RUN_FIGURES = {
  "95% interval": ({ summary }) => summary.confidence_interval.map(percent).join(" – "),
  Right: ({ summary }) => `${whole(summary.correct)} of ${whole(summary.problems)}`,
  "Any sample right": (run) => (passPoints(run).length ? percent(passPoints(run).at(-1).pass_at_k) : null),
  "Tokens a problem": ({ summary }) => whole(summary.tokens_per_problem),
  "Prompt tokens computed": ({ summary }) => (summary.prefill_tokens == null ? null : whole(summary.prefill_tokens)),
  "Samples cut off": ({ summary }) =>
    summary.total_samples ? `${whole(summary.truncated_samples)} of ${whole(summary.total_samples)}` : null,
  "Outputs cut off": ({ summary }) => (summary.total_samples ? null : whole(summary.truncated)),
  Time: ({ summary }) => seconds(summary.seconds),
};

function figureRows(runs) {
  const figure = (read) => runs.map((run) => (run.summary ? read(run) : null));
  const rows = Object.entries(RUN_FIGURES).map(([label, read]) => [label, figure(read)]);
  const accuracy = figure(({ summary }) => html("b.large", {}, percent(summary.accuracy)));
  return [["Accuracy", accuracy], ...rows];
}

function showRuns(panel, runs, pairs) {
  replace(
    panel,
    runTable(runs, figureRows(runs)),
    pairs.map(pairLine),
    html(
      "div.extras",
      {},
      fold("more", "Points of the curve", () => pointTable(runs)),
      fold("more", "Settings", () => settingsTable(runs)),
    ),
  );
}

/** Many runs: a row for each setting, pooled over its seeds. */
function showSettings(panel, table, runs) {
  const heads = ["Setting", "Seeds", "Accuracy", "95% interval", "Tokens", "Against the best"];
  const row = ({ name, seeds, curve, wins, losses, p_value: p }, index) => {
    const { accuracy, confidence_interval: interval, tokens_per_problem: tokens } = curve.at(-1);
    const test = wins + losses ? `+${wins} −${losses}, p = ${brief(p)}` : "–";
    const cells = [seeds.length, html("b", {}, percent(accuracy)), interval.map(percent).join(" – "), whole(tokens), test];
    return html("tr", {}, html("th", { scope: "row" }, swatch(index), name), cells.map((cell) => html("td", {}, cell)));
  };
  const head = html("thead", {}, html("tr", {}, heads.map((text) => html("th", { scope: "col" }, text))));
  const eachRun = () => html("div", {}, runTable(runs, figureRows(runs)), settingsTable(runs));
  replace(
    panel,
    html("div.scroller", {}, html("table.settings", {}, head, html("tbody", {}, table.map(row)))),
    html("div.extras", {}, fold("more", `Each of the ${runs.length} runs`, eachRun)),
  );
}

function runTable(runs, rows) {
  const names = runs.map((run, index) => html("th", { scope: "col", title: run.source }, swatch(index), run.name));
  const row = ([label, cells, classes = ""]) =>
    html(`tr.${classes}`, {}, html("th", { scope: "row" }, label), cells.map((cell) => html("td", {}, cell ?? "–")));
  const body = rows.filter(([, cells]) => cells.some((cell) => cell != null)).map(row);
  return html("div.scroller", {}, html("table", {}, html("thead", {}, html("tr", {}, html("td"), names)), html("tbody", {}, body)));
}

function pairLine({ a, b, wins, losses, p_value: p }) {
  const chance = p < 0.001 ? "p\u00a0<\u00a00.001" : `p\u00a0=\u00a0${brief(p)}`;
  return html("p.pair", {}, html("b", {}, a), ` wins ${whole(wins)} and loses ${whole(losses)} against `, html("b", {}, b), ` (${chance})`);
}

function pointTable(runs) {
  const counts = [...new Set(runs.flatMap((run) => run.curve.map((point) => point.samples)))].sort((a, b) => a - b);
  const cell = (point) => point && percent(point.accuracy) + (point.pass_at_k == null ? "" : `, pass@k ${percent(point.pass_at_k)}`);
  const cells = (count) => runs.map((run) => cell(run.curve.find((point) => point.samples === count)));
  return runTable(runs, counts.map((count) => [count == null ? "As run" : counted(count, "sample"), cells(count)]));
}

/** Those in which the runs differ come first. */
function settingsTable(runs) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const rows = names.map((name) => {
    const cells = runs.map((run) => (run.settings[name] === "null" ? null : run.settings[name] ?? null));
    return [name, cells, new Set(cells).size > 1 ? "setting.differs" : "setting"];
  });
  rows.sort((a, b) => b[2].length - a[2].length);
  return runTable(runs, [["file", runs.map((run) => run.source), "setting"], ...rows]);
}
