// The tree as text: a card for each stretch of prompt and for each task.

class Cards {
  constructor(trace, tree) {
    Object.assign(this, { trace, tree, byTask: new Map(), notes: new Map() });
    for (const note of trace.notes) this.notes.set(note.task, [...(this.notes.get(note.task) ?? []), note]);
  }

  reveal(id) {
    const card = this.byTask.get(id);
    for (let node = card; node; node = node.parentElement) node.unfold?.();
    card.scrollIntoView({ block: "nearest" });
    card.firstChild.focus({ preventScroll: true });
  }

  /** A node, its side branches indented, and then in the same way its trunk. */
  branch(start) {
    const parts = [];
    for (let node = start; node; node = node.trunk) {
      if (node.parent) parts.push(node.task ? this.taskCard(node.task, node) : promptCard(node));
      const sides = node.sides.map((side) => html("li", {}, this.branch(side)));
      if (node.parent && (sides.length || node.trunk)) parts.push(html(`ul.sides.${node.trunk ? "continues" : ""}`, {}, sides));
      else if (sides.length) parts.push(html("ul.roots", {}, sides));
    }
    return parts;
  }

  asides() {
    const cards = this.trace.tasks.filter((task) => !this.tree.nodes.has(task.id)).map((task) => this.taskCard(task));
    const list = html("div.stack", {}, cards);
    return cards.length > 0 && fill(fold("more", `${counted(cards.length, "task")} that wrote no text`, () => list), {}, [list]);
  }

  taskCard(task, node) {
    const twin = node && twinOf(node);
    const chosen = task.id === this.trace.chosen;
    const goesOn = node?.children.some((child) => child.forksAt >= node.end);
    const characters = Array.from(task.output ?? "");
    const unseen = characters.slice(Math.max(task.thinking ?? 0, twin?.length ?? 0)).join("");
    const gist = unseen ? (twin ? "… " : "") + preview(unseen) : twin ? `the same as ${twin.task.id + 1}` : task.thinking ? "only thinking" : task.type;
    const summary = [
      html("span.number", {}, task.id + 1),
      task.sample && answerChip(task.sample.answer, task.sample.correct),
      html("span.gist", {}, gist),
      html("span.tags", {}, tagsOf(task, chosen, goesOn), this.notes.has(task.id) && html("span.tag", {}, "note")),
      html("span.size", {}, task.generated_tokens ? `${whole(task.generated_tokens)} tok` : ""),
    ];
    const lead = node ? node.lead : task.prompt;
    const inside = () =>
      html(
        "div.inside",
        {},
        lead && html("div.text.lead", {}, lead),
        outputText(task, forksOf(node), twin),
        task.error && html("p.error", {}, task.error),
        failureLine(task.sample),
        this.notes.get(task.id)?.map(noteLine),
        html("p.about", {}, this.about(task).map((fact) => html("span", {}, fact))),
      );
    const card = fold(`card.task.${toneOf(task)}.${node?.onChosenPath ? "chosen" : ""}`, summary, inside, Boolean(node?.onChosenPath || task.error));
    this.byTask.set(task.id, card);
    return card;
  }

  about(task) {
    const branch = this.trace.branches[task.branch];
    const prompt = task.prefill_tokens || task.cached_tokens;
    return [
      task.type + (task.worker ? ` on ${task.worker}` : ""),
      branch?.path.length > 0 && `branch ${branch.path.join(".")}`,
      task.seed && `seed ${task.seed}`,
      prompt && `prompt: ${whole(task.prefill_tokens)} computed, ${whole(task.cached_tokens)} reused`,
      task.yields > 1 && counted(task.yields, "yield"),
      task.end != null && seconds(task.end - task.start),
    ].filter(Boolean);
  }
}

/** A step that reached its limit and was carried on is not cut off. */
function tagsOf(task, chosen, goesOn) {
  return [
    chosen && html("span.tag.chosen", {}, "chosen"),
    task.score != null && html("span.tag.score", {}, `score ${brief(task.score)}`),
    task.pruned && html("span.tag", {}, "pruned"),
    task.status !== "done" && html(`span.tag.${task.status === "failed" ? "failed" : ""}`, {}, task.status),
    (task.sample?.truncated ?? (task.finish_reason === "length" && !goesOn)) && html("span.tag.cut", {}, "cut off"),
  ];
}

function forksOf(node) {
  const forks = new Map();
  for (const child of node?.children.filter(({ forksAt }) => forksAt < node.end) ?? []) {
    const first = allNodes(child).find(({ task }) => task).task;
    const place = child.forksAt - node.start;
    forks.set(place, [...(forks.get(place) ?? []), first.id + 1]);
  }
  return forks;
}

function promptCard(node) {
  const summary = [
    html("span.label", {}, "Prompt"),
    html("span.gist", {}, preview(node.text)),
    node.children.length > 1 && html("span.size", {}, `shared by ${whole(node.children.length)}`),
  ];
  return fold("card.prompt", summary, () => html("div.inside", {}, html("div.text", {}, node.text)));
}

/** A text that is known only from the results: no one task wrote all of it, or there is no trace. */
function textCard(label, record, open) {
  const summary = [
    html("span.label", {}, label),
    record.answer != null && answerChip(record.answer, record.correct),
    html("span.gist", {}, preview(Array.from(record.text).slice(record.thinking).join("")) || "no reply"),
    html("span.tags", {}, record.truncated && html("span.tag.cut", {}, "cut off")),
  ];
  const inside = () => html("div.inside", {}, outputText({ output: record.text, thinking: record.thinking }, new Map()), failureLine(record));
  return fold(`card.whole.${verdictOf(record.correct)}`, summary, inside, open);
}

function failureLine(graded) {
  return graded?.failure && html("p.error.text", {}, graded.failure);
}

function noteLine({ text, data, time }) {
  const values = Object.entries(data).map(([name, value]) => html("code", {}, `${name} = ${value}`));
  return html("p.note", {}, html("span.time", {}, seconds(time)), html("span", {}, text), values);
}
