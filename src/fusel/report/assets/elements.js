// The page's data, and the helpers that build elements. Strings only ever become text nodes.

const page = readData("page");
const HUES = [212, 32, 150, 335, 265, 52, 185, 10, 100, 295, 232, 78];
const ROWS_AT_ONCE = 100;
const CODE_LINES_AT_ONCE = 1000;

function readData(name) {
  return JSON.parse(document.getElementById(name).textContent);
}

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined || value === null || value === false) continue;
    if (name === "colour") {
      element.dataset.coloured = "";
      element.style.setProperty("--hue", HUES[value % HUES.length]);
    } else if (name.startsWith("on")) {
      element.addEventListener(name.slice(2), value);
    } else {
      element.setAttribute(name, value);
    }
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return build(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function nodesOf(graph) {
  return (page.graphs[graph].nodes ??= readData(`nodes${graph}`));
}

function nodeAt([graph, number]) {
  const [name, op = "", type = "", inputs = [], colour, source, twins = [], facts = [], controls = []] =
    nodesOf(graph)[number];
  return { name, op, type, inputs, colour, source, twins, facts, controls };
}

// For each node of a graph, those that read or follow it.
function usersIn(graph) {
  const data = page.graphs[graph];
  if (!data.users) {
    data.users = nodesOf(graph).map(() => []);
    data.users.forEach((_, user) => {
      const { inputs, controls } = nodeAt([graph, user]);
      const note = (number) => data.users[number].at(-1) === user || data.users[number].push(user);
      inputs.forEach(note);
      controls.forEach(note);
    });
  }
  return data.users;
}

// The attributes of anything that stands for a node, and selects it when clicked.
function selecting(address) {
  if (!address) return {};
  return {
    "data-address": address.join("/"),
    tabindex: 0,
    onclick: () => select(address),
    onkeydown: (event) => event.key === "Enter" && select(address),
  };
}

function cell(content) {
  if (typeof content === "string") return content;
  if (content.listing !== undefined) {
    const code = html("pre");
    return [code, batched(code, page.listings[content.listing].split(/^/m), String, CODE_LINES_AT_ONCE)];
  }
  if (content.folded !== undefined) {
    return html("details", {}, html("summary", {}, content.folded), content.lines.map((line) => html("div", {}, line)));
  }
  const { text, to, bar } = content;
  if (bar !== undefined) {
    const fill = html("i");
    fill.style.width = `${bar * 100}%`;
    return html("span", { class: "bar" }, html("span", {}, text), html("span", {}, fill));
  }
  return html("a", { ...selecting(to), colour: nodeAt(to).colour, class: "name" }, text);
}

// Appends the items to `parent` a batch at a time, and returns the button that adds the next batch.
function batched(parent, items, draw, batch = ROWS_AT_ONCE) {
  let shown = 0;
  const button = html("button", { class: "more", onclick: extend });
  function extend() {
    parent.append(...items.slice(shown, shown + batch).map(draw));
    shown += batch;
    button.hidden = shown >= items.length;
    button.textContent = `Show more (${grouped(items.length - shown)} left)`;
  }
  extend();
  return button;
}

function drawTable({ title, columns, rows }) {
  const aligned = (column) => ({ class: columns[column].startsWith(">") && "number" });
  const body = html("tbody");
  const more = batched(body, rows, (row) =>
    html("tr", {}, row.map((content, column) => html("td", aligned(column), cell(content)))),
  );
  const headings = columns.map((text, column) => html("th", aligned(column), text.replace(/^>/, "")));
  const table = html("table", {}, html("thead", {}, html("tr", {}, headings)), body);
  return html("section", {}, title && html("h2", {}, title), html("div", { class: "card" }, table, more));
}

function drawParagraph({ text, is_alarm, is_heading }) {
  if (is_heading) return html("h2", { class: "heading" }, text);
  return html("p", { class: is_alarm ? "alarm" : "note" }, text);
}

function arrowhead(id) {
  const box = { viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 8, markerHeight: 8 };
  const tip = svg("path", { d: "M0,0.5L8,4L0,7.5Z", fill: "context-stroke" });
  return svg("marker", { id, ...box, orient: "auto", markerUnits: "userSpaceOnUse" }, tip);
}

function grouped(number) {
  return number.toLocaleString("en");
}

function clipped(text, length) {
  return text.length > length ? `${text.slice(0, length - 1)}…` : text;
}
