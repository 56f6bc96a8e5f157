// Small helpers. Text enters the page only as text nodes and attribute values, never as markup.

const RUN_COLOURS = 6;
// More than these do not fit side by side.
const FEW_RUNS = 4;

/** Children that are null, undefined, false or "" are left out. Names such as onclick listen. */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") for (const pair of Object.entries(value)) node.style.setProperty(...pair);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false && child !== "") node.append(child);
  }
  return node;
}

/** `name` is a tag, and then classes, each after a dot. */
function html(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  return fill(node, attributes, children);
}

function svg(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  node.classList.add(...classes.filter(Boolean));
  return fill(node, attributes, children);
}

function replace(node, ...children) {
  node.replaceChildren();
  return fill(node, {}, children);
}

/** A fold whose inside is made when it is first opened. */
function fold(classes, summary, inside, open = false) {
  const node = html(`details.${classes}`, {}, html("summary", {}, summary));
  const build = () => node.children.length === 1 && fill(node, {}, [inside()]);
  node.addEventListener("toggle", build);
  node.firstChild.addEventListener("click", build);
  node.unfold = () => {
    build();
    node.open = true;
  };
  if (open) node.unfold();
  return node;
}

/** Buttons of which one is pressed. `choices` maps a value to its label. */
function switcher(classes, choices, current, choose) {
  const buttons = Object.entries(choices).map(([value, label]) => {
    const onclick = () => {
      for (const other of buttons) other.setAttribute("aria-pressed", other === button);
      choose(value);
    };
    const state = { "data-value": value, "aria-pressed": String(value === current) };
    const button = html("button", { type: "button", ...state, onclick }, label);
    return button;
  });
  return html(`div.${classes}`, { role: "group" }, buttons);
}

/** Calls `draw` with the node's width, as soon as it has one and whenever that changes. */
function drawToFit(node, draw) {
  let drawn = 0;
  const redraw = () => node.clientWidth && replace(node, draw((drawn = node.clientWidth)));
  new ResizeObserver(() => node.clientWidth !== drawn && requestAnimationFrame(redraw)).observe(node);
  return redraw;
}

function facts(record) {
  const rows = Object.entries(record).map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
  return html("dl.facts", {}, rows);
}

async function unpack(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).textContent), (c) => c.charCodeAt(0));
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
}

const byId = (id) => document.getElementById(id);
const runColour = (index) => ({ "--run": `var(--run-${index % RUN_COLOURS})` });
const swatch = (index) => html("i.swatch", { style: runColour(index) });
const whole = (number) => Math.round(number).toLocaleString("en");
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const brief = (number) => (typeof number === "number" ? String(+number.toPrecision(3)) : number);
const seconds = (time) => (time < 1 ? `${whole(1000 * time)} ms` : time < 100 ? `${time.toFixed(1)} s` : `${whole(time)} s`);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const largest = (numbers, least = -Infinity) => numbers.reduce((a, b) => Math.max(a, b), least);
const smallest = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const verdictOf = (correct) => (correct == null ? "" : correct ? "right" : "wrong");

/** An answer. Its sign says what its colour does, for those who cannot tell the colours apart. */
function answerChip(answer, correct) {
  const text = answer == null || answer === "" ? "no answer" : String(answer);
  // After the answer, because before a number a cross reads as "times".
  const sign = correct != null && html("i", {}, correct ? "✓" : "✗");
  return html(`span.chip.${verdictOf(correct)}`, { title: text }, html("span", {}, text), sign);
}
