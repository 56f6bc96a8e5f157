// Accuracy against compute: a line with its confidence band for each run, and pass@k dashed.

const CURVE_AXES = {
  samples: { label: "Samples", title: "samples" },
  tokens_per_problem: { label: "Tokens", title: "generated tokens per problem" },
  computed_per_problem: { label: "Tokens", title: "computed tokens per problem" },
};

function showCurve(panel, runs) {
  const points = runs.flatMap((run) => run.curve);
  const countsKnown = points.every((point) => point.samples != null);
  const countsDiffer = new Set(points.map((point) => point.samples)).size > 1;
  // As in a plot: generated tokens alone would hide a scorer's work, but older files hold no others.
  const tokens = points.every((point) => point.computed_per_problem != null) ? "computed_per_problem" : "tokens_per_problem";
  let axis = countsKnown && countsDiffer ? "samples" : tokens;
  const plot = html("div.plot");
  const redraw = drawToFit(plot, (width) => curvePlot(runs, axis, width));
  const choose = (value) => {
    axis = value;
    redraw();
  };
  const labels = Object.fromEntries(["samples", tokens].map((name) => [name, CURVE_AXES[name].label]));
  replace(
    panel,
    html("div.heading", {}, html("h2", {}, "Accuracy against compute"), countsKnown && switcher("switch", labels, axis, choose)),
    plot,
    html(
      "div.legend",
      {},
      runs.map((run, index) => html("span", {}, swatch(index), run.name)),
      html("span", {}, html("i.key.band"), "95% interval"),
      runs.some((run) => passPoints(run).length) && html("span", {}, html("i.key.dashed"), "pass@k"),
    ),
  );
  redraw();
}

/** With one sample, pass@k is the accuracy itself. */
function passPoints(run) {
  const known = run.curve.filter((point) => point.pass_at_k != null);
  return known.some((point) => point.samples !== 1) ? known : [];
}

function curvePlot(runs, axis, width) {
  const height = width < 480 ? 220 : 290;
  const [left, right, top, bottom] = [40, width - 8, 10, height - 38];
  const points = runs.flatMap((run) => run.curve);
  const logs = points.map((point) => Math.log(Math.max(1, point[axis])));
  const margin = Math.max(0.04 * (largest(logs) - smallest(logs)), 0.12);
  const [first, last] = [smallest(logs) - margin, largest(logs) + margin];
  const x = (value) => left + ((Math.log(Math.max(1, value)) - first) / (last - first)) * (right - left);

  const shares = points.flatMap((point) => [...point.confidence_interval, point.pass_at_k ?? point.accuracy]);
  const step = [5, 10, 20].find((size) => (100 * (largest(shares) - smallest(shares))) / size <= 6);
  const low = Math.floor((100 * smallest(shares)) / step) * step;
  const high = Math.max(Math.ceil((100 * largest(shares)) / step) * step, low + step);
  const y = (share) => bottom - ((100 * share - low) / (high - low)) * (bottom - top);

  const levels = Array.from({ length: (high - low) / step + 1 }, (_, index) => low + index * step);
  const marks = axis === "samples" ? points.map((point) => point.samples) : roundNumbers(Math.exp(first), Math.exp(last));
  const label = `Accuracy against ${CURVE_AXES[axis].title}`;
  return svg(
    "svg",
    { width, height, role: "img", "aria-label": label },
    levels.map((level) => [
      svg("line.grid", { x1: left, x2: right, y1: y(level / 100), y2: y(level / 100) }),
      svg("text.end", { x: left - 8, y: y(level / 100) + 4 }, `${level}%`),
    ]),
    spacedOut(marks, x).map((mark) => svg("text.middle", { x: x(mark), y: bottom + 17 }, whole(mark))),
    svg("text.middle", { x: (left + right) / 2, y: height - 4 }, `${CURVE_AXES[axis].title}, on a log scale`),
    runs.map((run, index) => svg("g.series", { style: runColour(index) }, series(run, (point) => x(point[axis]), y))),
  );
}

function series(run, x, y) {
  const line = (points, value) => points.map((point) => `${x(point)},${y(value(point))}`).join(" ");
  const [lower, upper] = [0, 1].map((end) => (point) => point.confidence_interval[end]);
  const spread = run.curve.length === 1 ? "polyline.whisker" : "polygon.band";
  const dot = (classes, point, share, words) =>
    svg(`circle.${classes}`, { cx: x(point), cy: y(share), r: 4 }, svg("title", {}, `${run.name}: ${words}`));
  return [
    svg(spread, { points: `${line(run.curve, upper)} ${line([...run.curve].reverse(), lower)}` }),
    svg("polyline.dashed", { points: line(passPoints(run), (point) => point.pass_at_k) }),
    svg("polyline", { points: line(run.curve, (point) => point.accuracy) }),
    passPoints(run).map((point) => dot("hollow", point, point.pass_at_k, `pass@${point.samples ?? "k"} ${percent(point.pass_at_k)}`)),
    run.curve.map((point) => {
      const count = point.samples == null ? "" : ` with ${counted(point.samples, "sample")}`;
      return dot("point", point, point.accuracy, `${percent(point.accuracy)}${count}, ${whole(point.tokens_per_problem)} generated tokens a problem`);
    }),
  ];
}

function roundNumbers(low, high) {
  const marks = [];
  const digits = high / low > 8 ? [1, 2, 5] : [1, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9];
  for (let unit = 1; unit <= high; unit *= 10) marks.push(...digits.map((digit) => digit * unit));
  return marks.filter((mark) => Number.isInteger(mark) && mark >= low && mark <= high);
}

function spacedOut(marks, x) {
  const kept = [];
  for (const mark of [...marks].sort((a, b) => a - b)) {
    if (!kept.length || x(mark) - x(kept.at(-1)) > 14 + 6 * whole(mark).length) kept.push(mark);
  }
  return kept;
}
