"""The page for a TensorFlow model: its clusters in colour, and why each ends where it does."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import PurePath

from fusel.report.page import (
    Address,
    Cell,
    Fact,
    Graph,
    Node,
    Page,
    Pane,
    Panes,
    Paragraph,
    Tab,
    Table,
    Text,
    counted,
    figure,
    tally,
)
from fusel.tf import graph as tf
from fusel.tf import model
from fusel.tf.clustering.clusterer import Cluster, Clustering
from fusel.tf.clustering.marks import cluster_of

_HINT = (
    "Each colour is a cluster, which is compiled as one program. Grey nodes run one at a time. "
    "Select one to see why it stayed out, or a cluster to see why it ends where it does."
)
_MOST_LISTED_OPS = 6
_PLUMBING = ("Const", "Identity", "NoOp")
_PORTS = {"_Arg": "input", "_Retval": "output"}


def model_page(path: str, clusterings: Sequence[Clustering]) -> Page:
    """`clusterings` are those of the main graph and of the functions that it leaves to the executor."""
    page = Page(PurePath(path).name or path, f"{path}, a TensorFlow model", _HINT)
    drawing = _Drawing(page)
    # The page opens at the first graph, and a SavedModel's main one is often just a call.
    for clustering in sorted(clusterings, key=lambda each: not each.clusters):
        drawing.add(clustering)
    numbers = range(len(page.graphs))
    tables = [
        Table("Clusters", ("Cluster", "Function", "Nodes", "Operations"), drawing.clusters),
        Table("Why clusters end where they do", ("From", "To", "Reason"), drawing.boundaries),
    ]
    left_out = [Table("", ("Node", "Operation", "Function", "Reason"), drawing.left_out)]
    page.tabs = [
        Tab("Graph", [Panes([Pane("Nodes", list(numbers[::2])), Pane("As it runs", list(numbers[1::2]))])]),
        Tab("Clusters", [table for table in tables if table.rows] or [Paragraph("Nothing is clustered.")]),
        Tab("Left out", left_out if drawing.left_out else [Paragraph("Every operation is in a cluster.")]),
    ]
    clustered = sum(len(cluster.nodes) for clustering in clusterings for cluster in clustering.clusters)
    page.figures = [
        figure(len(drawing.clusters), "cluster"),
        figure(clustered, "node", "clustered"),
        (f"{len(drawing.left_out):,}", "left out"),
    ]
    return page


def clustering_as_marked(graph: model.Graph) -> Clustering | None:
    """The clusters that a graph's own `_XlaCluster` attributes give, if it has any."""
    members: dict[str | None, list[tf.Node]] = {}
    for node in graph.nodes.values():
        members.setdefault(cluster_of(node), []).append(node)
    clusters = [
        Cluster(name, nodes, must_compile=False, writes=False) for name, nodes in members.items() if name
    ]
    reasons = {node.name: "the file puts it in no cluster" for node in members.get(None, ())}
    return Clustering(tf.Function("main", graph.nodes, (), ()), clusters, reasons, None) if clusters else None


class _Drawing:
    """Adds two graphs for each function: its nodes, and the same with each cluster as one node."""

    def __init__(self, page: Page) -> None:
        self._page = page
        self._colours = count()
        self.clusters: list[list[Cell]] = []
        self.boundaries: list[list[Cell]] = []
        self.left_out: list[list[Cell]] = []

    def add(self, clustering: Clustering) -> None:
        page, function = self._page, clustering.function
        if not function.nodes:
            return
        numbers = {name: number for number, name in enumerate(function.nodes)}
        nodes = [_describe(node, numbers) for node in function.nodes.values()]
        whole = page.add(Graph(function.name, nodes, len(nodes) - 1, len(page.graphs) + 1))
        units: list[Node] = []
        folded = page.add(Graph(function.name, units, twin=whole))
        for cluster in sorted(clustering.clusters, key=lambda cluster: -len(cluster.nodes)):
            members = [numbers[node.name] for node in cluster.nodes]
            ops = Counter(node.op for node in cluster.nodes).most_common()
            summary = tally(dict(sorted(ops, key=lambda op: op[0] in _PLUMBING)), _MOST_LISTED_OPS)
            size = counted(len(members), "node")
            units.append(Node(cluster.name, summary, size, (), next(self._colours), twins=members))
            bar = Text(f"{len(members):,}", bar=len(members) / len(nodes))
            self.clusters.append([page.link((folded, len(units) - 1)), function.name, bar, summary])
        if units:
            page.graphs[whole].focus = units[0].twins[-1]
        for name, reason in clustering.reasons.items():
            node = nodes[numbers[name]]
            node.facts = [("Why it is in no cluster", [reason]), *node.facts]
            units.append(Node(node.name, node.op, "", (), twins=[numbers[name]], facts=node.facts))
            if function.nodes[name].op not in _PORTS:
                self.left_out.append([page.link((whole, numbers[name])), node.op, function.name, reason])
        _connect(nodes, units)
        self._cite_neighbours(folded, clustering.reasons)
        for producer, consumer, reason in clustering.boundaries():
            self._add_boundary((whole, numbers[producer]), (whole, numbers[consumer]), reason)

    def _cite_neighbours(self, graph: int, reasons: Mapping[str, str]) -> None:
        """Tell each cluster why the nodes that touch it stayed out."""
        units = self._page.graphs[graph].nodes
        touching: dict[int, dict[int, None]] = defaultdict(dict)
        for number, unit in enumerate(units):
            for source in (*unit.inputs, *unit.controls):
                touching[number][source] = touching[source][number] = None
        for number, unit in enumerate(units):
            lines: list[Cell] = []
            for other in touching[number] if unit.colour is not None else ():
                if units[other].colour is None and units[other].op not in _PORTS.values():
                    lines += [self._page.link((graph, other)), reasons[units[other].name]]
            unit.facts = [*unit.facts, ("Neighbours that stayed out", lines)] if lines else unit.facts

    def _add_boundary(self, producer: Address, consumer: Address, reason: str) -> None:
        page = self._page
        self.boundaries.append([page.link(producer), page.link(consumer), reason])
        nodes, units = (page.graphs[producer[0] + offset].nodes for offset in (0, 1))
        for (_, own), (graph, other) in ((producer, consumer), (consumer, producer)):
            beyond = units[nodes[other].twins[0]]
            fact: Fact = (f"Why it is apart from {beyond.name}", [page.link((graph, other)), reason])
            for node in (nodes[own], units[nodes[own].twins[0]]):
                node.facts = [*node.facts, fact]


def _shown_name(node: tf.Node) -> str:
    """An output is known by the tensor that it returns."""
    return "{}:{}".format(*node.inputs[0]) if node.op == "_Retval" else node.name


def _describe(node: tf.Node, numbers: dict[str, int]) -> Node:
    return Node(
        _shown_name(node),
        _PORTS.get(node.op, node.op),
        "",
        [numbers[tensor.node] for tensor in node.inputs],
        facts=[("Device", [node.device])] if node.device else (),
        controls=[numbers[name] for name in node.control_inputs],
    )


def _connect(nodes: Sequence[Node], units: Sequence[Node]) -> None:
    """Give each node its unit's number and colour, and each unit the edges that enter it."""
    for number, unit in enumerate(units):
        for member in unit.twins:
            nodes[member].twins, nodes[member].colour = [number], unit.colour
    for number, unit in enumerate(units):
        members = [nodes[member] for member in unit.twins]
        inputs = {nodes[source].twins[0] for member in members for source in member.inputs}
        controls = {nodes[source].twins[0] for member in members for source in member.controls}
        unit.inputs, unit.controls = sorted(inputs - {number}), sorted(controls - inputs - {number})
