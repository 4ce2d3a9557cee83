"""Clusters a function: picks candidates, merges them, drops what is too small, and trims the rest."""

import itertools
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from fusel.tf import operations
from fusel.tf.clustering import marks
from fusel.tf.clustering.candidates import Candidates, Profile
from fusel.tf.clustering.constants import Rule, constant_inputs
from fusel.tf.clustering.devices import parse_device
from fusel.tf.clustering.flags import Flags
from fusel.tf.clustering.merging import Merger
from fusel.tf.clustering.references import ref_related_nodes
from fusel.tf.clustering.v1_loops import REPLACES, restore_loops
from fusel.tf.graph import Function, Library, Node
from fusel.tf.ordering import CycleError


@dataclass(eq=False)
class Cluster:
    name: str
    nodes: list[Node]  # In the order of their function.
    must_compile: bool
    writes: bool  # Whether it writes a variable.


class Boundary(NamedTuple):
    """An edge between two candidates that ended up apart."""

    producer: str
    consumer: str
    reason: str


@dataclass(eq=False)
class Clustering:
    function: Function
    clusters: list[Cluster]
    reasons: dict[str, str]  # For every node that is in no cluster.
    merger: Merger | None

    def boundaries(self) -> Iterator[Boundary]:
        """One edge for each pair of groups that touch, of which at least one became a cluster."""
        if self.merger is None:
            return
        seen = set()
        for edge in reversed(self.merger.edges):
            producer, consumer = (self.merger.node(end).name for end in edge)
            pair = tuple(map(self.merger.group, edge))
            if pair not in seen and not (producer in self.reasons and consumer in self.reasons):
                seen.add(pair)
                yield Boundary(producer, consumer, self.merger.explain(edge))

    def marked_nodes(self) -> list[Node]:
        """The function's nodes, with `_XlaCluster` on those that are clustered and on no other."""
        names = {node.name: cluster.name for cluster in self.clusters for node in cluster.nodes}
        return [marks.with_cluster(node, names.get(node.name)) for node in self.function.nodes.values()]

    def annotated_nodes(self, library: Library) -> list[Node]:
        """The marked nodes, and on the clustered ones all else that TensorFlow records."""
        related = ref_related_nodes(self.function.nodes, library)
        has_refs = {c.name: any(node.name in related for node in c.nodes) for c in self.clusters}
        nodes = self.marked_nodes()
        for number, node in enumerate(nodes):
            if name := marks.cluster_of(node):
                node = marks.with_constant_inputs(node, constant_inputs(node))
                nodes[number] = marks.with_attribute(node, marks.HAS_REFERENCE_VARS, has_refs[name])
        # The nodes of a v1 loop that became a While share its marks.
        return nodes + [replace(loop, name=name) for loop in nodes for name in loop.attrs.get(REPLACES, ())]


class _Overlay(ChainMap[str, Function]):
    """A library with the functions of restored loops on top. Every node's op is looked for in it."""

    def __contains__(self, name: object) -> bool:
        return name in self.maps[0] or name in self.maps[1]


class Clusterer:
    """Clusters one graph and the functions that it calls. Cluster numbers run on through all of them."""

    def __init__(
        self,
        main: Function,
        library: Library,
        flags: Flags,
        session_level: int,
        is_obstacle: Rule | None = None,
    ) -> None:
        devices = {parse_device(text) for text in {node.device for node in main.nodes.values()}}
        level = flags.level(session_level, sum(device.kind == "GPU" for device in devices if device))
        self.library = library = _Overlay({}, cast(MutableMapping[str, Function], library))
        self.flags = flags
        self.candidates = Candidates(library, flags, level, is_obstacle)
        self.is_obstacle = is_obstacle
        self._numbers = itertools.count()
        self._clusterings: dict[Function, Clustering] = {}
        # The main graph, then each function that the executor calls because its caller is not compiled.
        self.reached = [self.cluster(main)]
        for clustering in self.reached:
            for name in clustering.reasons:
                for callee in operations.callees(clustering.function.nodes[name], library):
                    if callee not in self._clusterings:
                        self.reached.append(self.cluster(callee))

    def cluster(self, function: Function) -> Clustering:
        """The clustering has its own version of the function, if loops in it were restored."""
        if function not in self._clusterings:
            restored = restore_loops(function, self.library, self.candidates.accepts)
            self._clusterings[function] = self._clusterings[restored] = self._cluster(restored)
        return self._clusterings[function]

    def _cluster(self, function: Function) -> Clustering:
        profiles, reasons = self.candidates.select(function)
        if len(reasons) == len(function.nodes):
            return Clustering(function, [], reasons, None)
        try:
            merger = Merger(function, profiles, reasons, self.candidates, self.flags)
        except CycleError as error:
            reason = f"nothing is clustered, since loops wait for each other: {error.path}"
            return Clustering(
                function, [], {name: reasons.get(name, reason) for name in function.nodes}, None
            )
        merger.merge()
        clusters, everything = [], list(function.nodes.values())
        for places in merger.members():
            nodes, own = [everything[place] for place in places], [profiles[place] for place in places]
            writers = [node.name for node, profile in zip(nodes, own, strict=True) if profile.writes]
            if refusal := self._size_refusal(nodes, own):
                reasons.update((node.name, refusal) for node in nodes)
            elif nodes := self._trim(function, nodes, reasons):
                must = any(self.candidates.demands(node, marks.MUST_COMPILE) for node in nodes)
                writes = any(name not in reasons for name in writers)
                clusters.append(Cluster(f"cluster_{next(self._numbers)}", nodes, must, writes))
        return Clustering(function, clusters, {n: reasons[n] for n in function.nodes if n in reasons}, merger)

    def _size_refusal(self, nodes: list[Node], profiles: list[Profile]) -> str | None:
        weight, least = sum(profile.weight for profile in profiles), self.flags.min_cluster_size
        if (
            weight >= least
            or any(profile.has_control_flow for profile in profiles)
            or any(map(self.candidates.is_requested, nodes))
        ):
            return None
        return f"its cluster would have only {weight} of the {least} nodes needed, besides Const and Identity"

    def _trim(self, function: Function, nodes: list[Node], reasons: dict[str, str]) -> list[Node]:
        """Only nodes at the rim go, so no cycle can arise."""
        needed = self.candidates.constants.of_nodes(nodes).ports
        suspects = [
            x for x in nodes if x.op == "Fill" or x.op in operations.SHAPE_CONSUMERS or x.name in needed
        ]
        if not suspects:
            return nodes
        inside = {node.name for node in nodes}

        def is_at_rim(node: Node) -> bool:
            return bool(node.inputs) and inside.isdisjoint(node.predecessors)

        for node in suspects:
            reason = None
            if node.op == "Fill" and not any(user.name in inside for user in function.users[node.name]):
                reason = "it is a Fill that only nodes outside its cluster use"
            elif node.op in operations.SHAPE_CONSUMERS and is_at_rim(node):
                reason = "it reads only the shape of a tensor from outside its cluster"
            elif node.name in needed and is_at_rim(node):
                reason = "it decides a shape from values outside its cluster, so it is computed beforehand"
            if reason and not self.candidates.is_requested(node):
                inside.remove(node.name)
                reasons[node.name] = reason
        return [node for node in nodes if node.name not in reasons]
