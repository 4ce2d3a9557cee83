// Panes that draw one graph at a time, or one neighbourhood of a large one. dagre places the nodes.

const WHOLE = { nodes: 70, edges: 100 };
const FAVOURED = { nodes: 48, edges: 60 };
const NEAR = { nodes: 24, edges: 28 };
const FAN = 5; // How many inputs, and users, of one node a neighbourhood takes; the centre gets twice that.
const LINE = { height: 13, character: 6.7 };
const READABLE = 0.55; // A graph that fits only at a smaller scale opens with fewer nodes.

function before(graph, number) {
  const { inputs, controls } = nodeAt([graph, number]);
  return [...new Set([...inputs, ...controls])];
}

function fitsWhole(graph) {
  return nodesOf(graph).length <= WHOLE.nodes && usersIn(graph).flat().length <= WHOLE.edges;
}

// The nodes in `favoured`, then others, the nearest to `centre` first. A constant or a parameter leads nowhere.
// A `share` below 1 asks for fewer than usual.
function neighbourhood(graph, centre, favoured, share) {
  if (share === 1 && fitsWhole(graph)) return new Set(nodesOf(graph).keys());
  const shown = new Set([centre]);
  const wanted = new Set(favoured);
  let edges = 0;
  for (const [most, isWelcome] of [
    [FAVOURED, (number) => wanted.has(number)],
    [NEAR, () => true],
  ]) {
    for (const number of shown) {
      const inputs = before(graph, number);
      const users = inputs.length || number === centre ? usersIn(graph)[number] : [];
      const fan = number === centre ? 2 * FAN : FAN;
      for (const other of [inputs, users].flatMap((others) => others.filter(isWelcome).slice(0, fan))) {
        const isFull = number !== centre && (shown.size >= most.nodes * share || edges >= most.edges * share);
        if (isFull || shown.has(other)) continue;
        const gained = around(graph, other).filter((each) => shown.has(each)).length;
        if (gained > 2 * FAN) continue; // Many long edges are slow to lay out, and hide the rest.
        edges += gained;
        shown.add(other);
      }
    }
  }
  return shown;
}

function around(graph, number) {
  return before(graph, number).concat(usersIn(graph)[number]);
}

function labels({ name, op, type }) {
  // A long name is most often a path, whose end says the most.
  return [clipped(op, 24), name.length > 24 ? `…${name.slice(-23)}` : name, clipped(type, 24)].filter(Boolean);
}

function drawLabels(lines) {
  const baseline = (index) => (index - (lines.length - 1) / 2) * LINE.height + (index ? 5 : 3);
  return lines.map((line, index) => svg("text", { y: baseline(index), class: index ? "detail" : "title" }, line));
}

function layOut(graph, shown) {
  const layout = new dagre.graphlib.Graph().setGraph({ nodesep: 14, ranksep: 22, edgesep: 8 });
  const numbers = [...shown].sort((a, b) => a - b);
  for (const number of numbers) {
    const lines = labels(nodeAt([graph, number]));
    const width = Math.max(...lines.map((line, index) => line.length * (index ? 1 : 1.15))) * LINE.character + 20;
    layout.setNode(`n${number}`, { number, lines, width, height: (lines.length + 1) * LINE.height });
  }
  for (const to of numbers) {
    const { inputs } = nodeAt([graph, to]);
    for (const from of before(graph, to).filter((number) => shown.has(number))) {
      layout.setEdge(`n${from}`, `n${to}`, { from, to, isControl: !inputs.includes(from) });
    }
  }
  dagre.layout(layout);
  const boxes = layout.nodes().map((id) => layout.node(id));
  const edges = layout.edges().map((id) => layout.edge(id));
  const corners = boxes.flatMap(({ x, y, width, height }) => [
    { x: x - width / 2, y: y - height / 2 },
    { x: x + width / 2, y: y + height / 2 },
  ]);
  const points = [...corners, ...edges.flatMap((edge) => edge.points)];
  const span = (axis) => {
    const values = points.map((point) => point[axis]);
    return [Math.min(...values) - 24, Math.max(...values) - Math.min(...values) + 48];
  };
  const [[left, width], [top, height]] = [span("x"), span("y")];
  return { boxes, edges, left, top, width, height };
}

// A curve from the first point to the last, which the others pull on.
function smooth(points) {
  const at = ({ x, y }) => `${x.toFixed(1)},${y.toFixed(1)}`;
  const bends = points.slice(1, -1).map((point, index) => {
    const next = points[index + 2];
    const isLast = index + 3 === points.length;
    return `Q${at(point)} ${at(isLast ? next : { x: (point.x + next.x) / 2, y: (point.y + next.y) / 2 })}`;
  });
  return `M${at(points[0])}${bends.join("") || `L${at(points[1])}`}`;
}

class Pane {
  constructor({ title, graphs }) {
    this.graphs = graphs;
    const options = graphs.map((graph) => html("option", { value: graph }, clipped(page.graphs[graph].name, 60)));
    const open = (graph) => select([graph, page.graphs[graph].focus]);
    this.chooser = html("select", { "aria-label": "Graph", onchange: () => open(+this.chooser.value) }, options);
    this.count = html("span", { class: "count" });
    this.viewport = html("div", { class: "viewport" });
    this.followPointer();
    const zoom = (text, label, factor) =>
      html("button", { title: label, onclick: () => this.zoom(factor ? this.scale * factor : this.fit()) }, text);
    const tools = [zoom("+", "Zoom in", 1.25), zoom("−", "Zoom out", 0.8), zoom("Fit", "Show all of it")];
    const chooser = graphs.length > 1 && this.chooser;
    const toolbar = html("div", { class: "toolbar" }, html("h2", {}, title), chooser, this.count, tools);
    this.element = html("div", { class: "pane card" }, toolbar, this.viewport);
  }

  followPointer() {
    let dragged = 0;
    this.viewport.addEventListener("pointerdown", () => (dragged = 0));
    this.viewport.addEventListener("pointermove", (event) => {
      if (event.buttons !== 1 || event.pointerType !== "mouse") return;
      dragged += Math.hypot(event.movementX, event.movementY);
      this.viewport.scrollBy(-event.movementX, -event.movementY);
    });
    this.viewport.addEventListener("click", (event) => dragged > 6 && event.stopPropagation(), { capture: true });
    this.viewport.addEventListener("wheel", (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      this.zoom(this.scale * Math.exp(-event.deltaY / 300));
    });
  }

  // Show the selection, or its twins, or else what was there before.
  follow(address) {
    const twin = address && page.graphs[address[0]].twin;
    if (address && this.graphs.includes(address[0])) {
      this.reveal(address[0], address[1], []);
    } else if (this.graphs.includes(twin)) {
      const { twins } = nodeAt(address);
      this.reveal(twin, twins.at(-1) ?? page.graphs[twin].focus, twins);
    } else if (this.graph === undefined) {
      this.reveal(this.graphs[0], page.graphs[this.graphs[0]].focus, []);
    }
    for (const [path, { from, to }] of this.paths) {
      path.classList.toggle("near", address?.[0] === this.graph && [from, to].includes(address[1]));
    }
  }

  reveal(graph, centre, favoured) {
    const isShown = graph === this.graph && [centre, ...favoured].every((number) => this.shown.has(number));
    const isInside = isShown && !this.hiddenAround(centre);
    if (!isInside) this.draw(graph, centre, favoured);
    const box = this.layout.boxes.find(({ number }) => number === centre);
    const [x, y] = [(box.x - this.layout.left) * this.scale, (box.y - this.layout.top) * this.scale];
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = this.viewport;
    const isSeen = (at, start, length) => at > start + 30 && at < start + length - 30;
    if (!isInside || !isSeen(x, scrollLeft, clientWidth) || !isSeen(y, scrollTop, clientHeight)) {
      this.viewport.scrollTo(x - clientWidth / 2, y - clientHeight * (favoured.length > 2 ? 0.75 : 0.5));
    }
  }

  hiddenAround(number) {
    return around(this.graph, number).filter((other) => !this.shown.has(other)).length;
  }

  draw(graph, centre, favoured) {
    const total = nodesOf(graph).length;
    this.graph = this.chooser.value = graph;
    this.viewport.replaceChildren(); // No scroll bar takes room while the scale is chosen.
    for (const share of [1, 0.99, 0.7, 0.45]) {
      this.shown = neighbourhood(graph, centre, favoured, share);
      this.layout = layOut(graph, this.shown);
      if (this.fit() >= READABLE) break;
    }
    const { boxes, edges, left, top, width, height } = this.layout;
    this.paths = edges.map((edge) => {
      const attributes = { d: smooth(edge.points), class: `edge ${edge.isControl ? "control" : ""}` };
      return [svg("path", { ...attributes, "marker-end": "url(#arrow)" }), edge];
    });
    const drawn = [this.paths.map(([path]) => path), boxes.map((box) => this.drawNode(box))];
    this.picture = svg("svg", { viewBox: `${left} ${top} ${width} ${height}` }, drawn);
    this.picture.setAttribute("width", 0);
    this.viewport.replaceChildren(this.picture);
    const whole = `${grouped(total)} node${total === 1 ? "" : "s"}`;
    this.count.textContent = this.shown.size < total ? `${this.shown.size} of ${whole}` : whole;
    this.scale = 1;
    this.zoom(this.fit());
  }

  drawNode({ number, lines, x, y, width, height }) {
    const address = [this.graph, number];
    const { name, op, type, colour } = nodeAt(address);
    const hidden = this.hiddenAround(number);
    return svg(
      "g",
      { class: "node", transform: `translate(${x},${y})`, colour, ...selecting(address) },
      svg("title", {}, [name, op, type].join("\n")),
      svg("rect", { x: -width / 2, y: -height / 2, width, height, rx: 7 }),
      drawLabels(lines),
      hidden > 0 && svg("text", { x: width / 2 - 2, y: -height / 2 + 3, class: "hidden" }, `+${grouped(hidden)}`),
    );
  }

  fit() {
    const { clientWidth, clientHeight } = this.viewport;
    return Math.min(1, (clientWidth - 4) / this.layout.width, (clientHeight - 4) / this.layout.height);
  }

  zoom(wanted) {
    const scale = Math.min(Math.max(wanted, 0.05), 3);
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = this.viewport;
    const moved = (start, length) => ((start + length / 2) * scale) / this.scale - length / 2;
    this.picture.setAttribute("width", this.layout.width * scale);
    this.picture.setAttribute("height", this.layout.height * scale);
    this.viewport.scrollTo(moved(scrollLeft, clientWidth), moved(scrollTop, clientHeight));
    this.scale = scale;
  }
}

function drawPanes(block, followers) {
  const panes = block.panes.map((pane) => new Pane(pane));
  followers.push(...panes);
  return html("div", { class: "panes" }, panes.map((pane) => pane.element));
}
