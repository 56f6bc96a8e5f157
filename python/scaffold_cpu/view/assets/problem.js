// One problem: its question, and beside each other what each run did with it.

const TALLY_ROWS = 6;

function problemView(problem, runs, details, graded) {
  const expected = problem.expected != null && html("span.expected", {}, "Expected ", answerChip(problem.expected));
  const column = (index) => html("article.column", {}, runColumn(runs[index], index, details[index]));
  return [
    graded && html("div.heading", {}, html("h2", {}, `Problem ${problem.index + 1}`), expected),
    problem.question && html("div.question.text", {}, problem.question),
    runs.length > FEW_RUNS ? chosenColumn(runs, details, column) : html("div.columns", {}, runs.map((_, index) => column(index))),
  ];
}

let chosenRun = 0;

/** One run at a time. The choice holds from one problem to the next. */
function chosenColumn(runs, details, column) {
  const shown = html("div.columns", {}, column(chosenRun));
  const onchange = ({ target }) => replace(shown, column((chosenRun = +target.value)));
  const sign = (result) => (result ? (result.correct ? "✓" : "✗") : "–");
  const option = (run, index) => html("option", { value: index, selected: index === chosenRun }, `${sign(details[index])} ${run.name}`);
  return [html("select.run", { "aria-label": "The run to show", onchange }, runs.map(option)), shown];
}

function runColumn(run, index, result) {
  const name = html("h3", {}, swatch(index), run.name);
  if (!result) return [html("div.heading", {}, name), html("p.empty", {}, "This run does not have the problem.")];
  const { trace } = result;
  const cost = [
    result.tokens != null && `${whole(result.tokens)} tokens generated`,
    result.prefill_tokens + result.cached_tokens > 0 && `prompt: ${whole(result.prefill_tokens)} computed, ${whole(result.cached_tokens)} reused`,
    trace?.end != null && seconds(trace.end),
  ];
  const ending = { running: "The request is still running. This is its trace so far.", cancelled: "The request was aborted." }[trace?.status];
  return [
    html("div.heading", {}, name, result.answer != null && answerChip(result.answer, result.correct)),
    html("p.about", {}, cost.filter(Boolean).map((fact) => html("span", {}, fact))),
    [result.notice, ending].map((notice) => notice && html("p.notice", {}, notice)),
    trace?.error && html("p.error", {}, trace.error),
    tally(result.tally),
    traceView(result),
    result.samples.length > 0 && html("h4", {}, "Samples"),
    html("div.stack", {}, result.samples.map((sample, number) => textCard(number + 1, sample, false))),
    Object.keys(result.metadata).length > 0 && fold("more", "Metadata", () => facts(result.metadata)),
  ];
}

function tally(groups) {
  const most = largest(groups.map((group) => group.votes));
  const row = ({ answer, votes, correct }) =>
    html(
      `div.vote.${verdictOf(correct)}`,
      {},
      answerChip(answer, correct),
      html("span.meter", {}, html("i", { style: { width: percent(most > 0 ? votes / most : 0) } })),
      html("span.votes", {}, Number.isInteger(votes) ? whole(votes) : brief(votes)),
    );
  // A right answer is never folded away.
  const isShown = (group, index) => index < TALLY_ROWS - 1 || group.correct || groups.length <= TALLY_ROWS;
  const rest = groups.filter((group, index) => !isShown(group, index));
  return (
    groups.length > 0 && [
      html("h4", {}, "Tally"),
      html("div.tally", {}, groups.filter(isShown).map(row)),
      rest.length > 0 && fold("more", counted(rest.length, "more answer"), () => html("div.tally", {}, rest.map(row))),
    ]
  );
}

function traceView(result) {
  const { trace } = result;
  const written = trace?.tasks[trace.chosen];
  const output = result.text && written?.output !== result.text && html("div.stack", {}, textCard("Output", result, !written));
  if (!trace) return output;
  try {
    const tree = textTree(trace);
    const cards = new Cards(trace, tree);
    // A failure that a controller caught is in no other place, unless a task had it.
    const reported = new Set([trace.error, ...trace.tasks.map((task) => task.error)]);
    const failures = trace.branches.filter((branch) => branch.error && !reported.has(branch.error));
    const notes = trace.notes.filter((note) => note.task == null);
    return [
      output,
      tree.nodes.size > 1 && traceMap(trace, tree, (id) => cards.reveal(id)),
      html("div.tree", {}, cards.branch(tree.root)),
      cards.asides(),
      failures.map((branch) => html("p.error", {}, `Branch ${branch.path.join(".")}: ${branch.error}`)),
      notes.length > 0 && fold("more", counted(notes.length, "note"), () => notes.map(noteLine), notes.length <= 8),
    ];
  } catch (error) {
    return [html("p.notice", {}, `The trace is damaged, and is not shown (${error.message}).`), textCard("Output", result, true)];
  }
}
