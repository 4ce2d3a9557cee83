// The frame of the page. The location's hash, #tab or #tab/graph/node, is all of its state.

const DRAWERS = {
  panes: drawPanes,
  paragraph: drawParagraph,
  table: drawTable,
  roofline: drawRoofline,
  arena: drawArena,
  lanes: drawLanes,
  source: drawSource,
};
const LINES_AT_ONCE = 12;

const main = html("main");
const hits = html("div", { class: "hits", hidden: "" });
const panel = html("div", { class: "panel" });
const aside = html("aside", {}, hits, panel);
const tabButtons = page.tabs.map(({ title }, tab) => html("button", { onclick: () => go(tab, state().address) }, title));
const search = html("input", { type: "search", placeholder: "Find a name, operation or a.py:12-20", oninput: find });
const drawnTabs = [];

function state() {
  const [tab, graph, number] = location.hash.slice(1).split("/").map(Number);
  const exists = page.graphs[graph] && nodesOf(graph)[number];
  return { tab: page.tabs[tab] ? tab : 0, address: exists ? [graph, number] : null };
}

function go(tab, address) {
  history.pushState(null, "", `#${[tab, ...(address ?? [])].join("/")}`);
  update();
}

function graphsOf({ blocks }) {
  return blocks.flatMap((block) => block.panes ?? []).flatMap((pane) => pane.graphs);
}

function homeTab([graph]) {
  return page.tabs.findIndex((tab) => graphsOf(tab).includes(graph));
}

// A tab of charts and tables stays open, and a tab of graphs gives way to the one that has the node.
function select(address) {
  const { tab } = state();
  go(graphsOf(page.tabs[tab]).length ? homeTab(address) : tab, address);
}

function update() {
  const { tab, address } = state();
  if (!drawnTabs[tab]) {
    const followers = [];
    const blocks = page.tabs[tab].blocks.map((block) => DRAWERS[block.kind](block, followers));
    drawnTabs[tab] = { followers, element: html("div", { class: "tab" }, blocks) };
    main.append(drawnTabs[tab].element);
  }
  drawnTabs.forEach(({ element }, number) => (element.hidden = number !== tab));
  tabButtons.forEach((button, number) => button.setAttribute("aria-current", number === tab));
  for (const follower of drawnTabs[tab].followers) follower.follow(address);
  const twins = new Set(address && twinsOf(address).map((twin) => twin.join("/")));
  for (const element of document.querySelectorAll("[data-address]")) {
    element.classList.toggle("selected", element.dataset.address === address?.join("/"));
    element.classList.toggle("twin", twins.has(element.dataset.address));
  }
  panel.replaceChildren(address ? details(address, tab) : html("p", { class: "note" }, page.hint));
  panel.scrollTo(0, 0);
}

function twinsOf(address) {
  return nodeAt(address).twins.map((number) => [page.graphs[address[0]].twin, number]);
}

function fact(heading, lines, draw = cell) {
  if (!lines.length) return null;
  const list = html("ul");
  const more = batched(list, lines, (line) => html("li", {}, draw(line)), LINES_AT_ONCE);
  return html("section", {}, html("h3", {}, heading), list, more);
}

function describedLink(address) {
  const { name, op } = nodeAt(address);
  return [cell({ text: name, to: address }), " ", !name.startsWith(op) && html("span", { class: "quiet" }, op)];
}

function details(address, tab) {
  const [graph, number] = address;
  const { name, op, type, colour, source, facts } = nodeAt(address);
  const here = (numbers) => numbers.map((other) => [graph, other]);
  const isListing = ([, lines]) => lines[0]?.listing !== undefined;
  const home = homeTab(address);
  const own = html("div");
  const more = batched(own, facts.filter((each) => !isListing(each)), (each) => fact(...each) ?? "", LINES_AT_ONCE);
  return html(
    "div",
    {},
    html("h2", { class: "name", colour }, name),
    html("p", { class: "quiet" }, op, html("br"), type),
    home !== tab && html("button", { onclick: () => go(home, address) }, "Show in the graph"),
    fact("Source", source ? source.split("\n") : []),
    own,
    more,
    fact(page.graphs[graph].twin > graph ? "Part of" : "Made of", twinsOf(address), describedLink),
    fact("Inputs", here(before(graph, number)), describedLink),
    fact("Users", here(usersIn(graph)[number]), describedLink),
    facts.filter(isListing).map((each) => fact(...each)),
  );
}

// `3`, `3-9`, or either after a file's name and a colon, stands for whole line numbers.
function lineTest(wanted) {
  const [, file = "", first, last = first] = wanted.match(/^(?:(.*):)?(\d+)(?:\s*-\s*(\d+))?$/) ?? [];
  if (first === undefined) return null;
  return (source) =>
    source.split("\n").some((cited) => {
      const colon = cited.lastIndexOf(":");
      const runs = cited.slice(colon + 1).split(",").map((run) => run.split("-").map(Number));
      const isFile = colon > 0 && (!file || `/${cited.slice(0, colon)}`.endsWith(`/${file}`));
      return isFile && runs.some(([low, high = low]) => low <= +last && +first <= high);
    });
}

function drawHit(address) {
  return [describedLink(address), html("div", { class: "quiet line" }, clipped(nodeAt(address).source ?? "", 80))];
}

// Looks in the graphs of the open tab, or in all of them if it has none. The hits stay until the text changes.
function find() {
  const wanted = search.value.trim().toLowerCase();
  hits.hidden = !wanted;
  if (!wanted) return;
  const own = graphsOf(page.tabs[state().tab]);
  const citesLine = lineTest(wanted);
  const [exact, partial] = [[], []];
  for (const graph of own.length ? own : page.graphs.keys()) {
    nodesOf(graph).forEach((_, number) => {
      const node = nodeAt([graph, number]);
      const [name, op, source] = [node.name, node.op, node.source ?? ""].map((text) => text.toLowerCase());
      const isHit = citesLine ? citesLine(source) : `${name}\n${op}\n${source}`.includes(wanted);
      if (name === wanted) exact.push([graph, number]);
      else if (isHit) partial.push([graph, number]);
    });
  }
  const found = exact.concat(partial);
  const nothing = html("p", { class: "note" }, "Nothing matches.");
  hits.replaceChildren(fact(`${grouped(found.length)} found`, found, drawHit) ?? nothing);
}

function findText(text) {
  search.value = text;
  find();
}

document.title = `${page.title} · fusel`;
document.body.append(
  html(
    "header",
    {},
    html("div", {}, html("h1", {}, page.title), html("p", { class: "quiet" }, page.subtitle)),
    page.figures.map(([value, label]) => html("p", { class: "figure" }, html("strong", {}, value), label)),
  ),
  html("nav", {}, tabButtons, search),
  main,
  aside,
  svg("svg", { class: "definitions" }, arrowhead("arrow")),
);
addEventListener("popstate", update);
update();
