"""Grows clusters: every candidate starts alone, and edges are contracted while the rules allow."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fusel.hlo.dtype import Array, DType
from fusel.tf.clustering import deadness, marks
from fusel.tf.clustering.candidates import Candidates, Profile
from fusel.tf.clustering.cycles import Levels, SideGraph, vertex_name
from fusel.tf.clustering.devices import Placement, parse_device, placement_of
from fusel.tf.clustering.flags import Flags
from fusel.tf.graph import Function, Node
from fusel.tf.ordering import draw_path, is_back_edge, output_frames

Edge = tuple[int, int]  # Vertices of the side graph.
_SHAPES = ("Shape", "Rank", "Size")


@dataclass(eq=False, slots=True)
class Group:
    """A cluster in the making."""

    firsts: list[int]  # Of the components that it is made of.
    size: int
    liveness: deadness.Formula
    placement: Placement
    scope: bytes | None
    # Sets of nodes that write variables, as bits: those inside, and those that a read inside comes after.
    writes: int = 0
    read_after: int = 0

    @property
    def leader(self) -> int:
        """What stands for it in the side graph."""
        return self.firsts[0]


class Merger:
    """Raises `CycleError` if the graph's loops depend on each other in a cycle.

    Nodes go by number, since in a large graph each look-up of a name misses the processor's caches.
    """

    def __init__(
        self,
        function: Function,
        profiles: Sequence[Profile],
        left_out: Container[str],
        candidates: Candidates,
        flags: Flags,
    ) -> None:
        self._function = function
        self._flags = flags
        self._nodes = nodes = list(function.nodes.values())
        frames = output_frames(function)
        if flags.disable_deadness_safety_checks_for_debugging:
            formulas = [deadness.ALWAYS] * len(nodes)
        else:
            formulas = list(deadness.liveness(function, frames).values())
        self._writers: list[Node] = []
        orders = {} if flags.disable_resource_variable_safety_checks_for_debugging else self._order(profiles)
        devices = {node.device for node in nodes if node.device and node.name not in left_out}
        self._has_devices = len(set(map(parse_device, devices)) - {None}) > 1
        self._whole = whole = Levels(function, frames, left_out)

        def scope_of(node: Node) -> bytes | None:
            scope = node.attrs.get(marks.INTERNAL_SCOPE if candidates.is_automatic(node) else marks.SCOPE)
            return scope if isinstance(scope, bytes) and scope else None

        def kind_of(place: int) -> Hashable:
            return place if profiles[place].writes else (formulas[place], scope_of(nodes[place]))

        firsts = whole.components(self._unhindered(whole, kind_of))
        self._firsts = firsts.data
        sizes = np.bincount(firsts[~np.frombuffer(whole.is_barrier, bool)])
        self.groups: dict[int, Group] = {}  # By the first vertex of each component.
        for first in np.flatnonzero(sizes).tolist():
            node, profile = nodes[place := whole.places[first]], profiles[place]
            placement = placement_of(node.device, profile.reads or profile.writes)
            self.groups[first] = Group([first], int(sizes[first]), formulas[place], placement, scope_of(node))
        for name, (writes, read_after) in orders.items():
            if name not in left_out:
                group = self.group(whole.numbers[name])
                group.writes |= writes
                group.read_after |= read_after
        self._graph = SideGraph(whole, firsts)
        self.edges: list[Edge] = list(whole.joints(firsts))

    def node(self, vertex: int) -> Node:
        return self._nodes[self._whole.places[vertex]]

    def group(self, vertex: int) -> Group:
        return self.groups[self._firsts[vertex]]

    def members(self) -> Iterable[list[int]]:
        """For each group, the places of its nodes in the function. All is in the function's order."""
        whole = self._whole
        leaders, owners = np.full(len(whole.vertices), -1), np.full(len(self._nodes), -1)
        leaders[list(self.groups)] = [group.leader for group in self.groups.values()]
        is_candidate = ~np.frombuffer(whole.is_barrier, bool)
        owners[np.array(whole.places)[is_candidate]] = leaders[np.asarray(self._firsts)][is_candidate]
        members = defaultdict(list)
        for place, owner in enumerate(owners.data):
            if owner >= 0:
                members[owner].append(place)
        return members.values()

    def _unhindered(self, whole: Levels, kind_of: Callable[[int], Hashable]) -> Array:
        """The edges that can be contracted all at once, which in a large graph are most.

        They are those within a level on which no rule has anything to say, and they can close no cycle.
        """
        levels, is_left = np.array(whole.levels), np.frombuffer(whole.is_barrier, bool).copy()
        is_mixed = np.full(levels.max() + 1, self._has_devices or len(levels) > self._flags.max_cluster_size)
        is_shape, kinds = np.zeros_like(is_left), dict[int, Hashable]()
        for number, (place, level) in enumerate(zip(whole.places, whole.levels, strict=True)):
            if whole.is_barrier[number]:
                continue
            node = self._nodes[place]
            if kinds.setdefault(level, kind := kind_of(place)) != kind:
                is_mixed[level] = True
            if node.op in _SHAPES:
                is_shape[number] = True
            elif self._is_final(node):
                is_left[number] = True
        above, below = levels[whole.tails], levels[whole.heads]
        is_open = ~is_left[whole.tails] & ~is_left[whole.heads]
        comes_first = is_open & is_shape[whole.heads] & (above != below)
        is_mixed[above[comes_first]] = is_mixed[below[comes_first]] = True
        return np.asarray(is_open & (above == below) & ~is_mixed[above])

    def merge(self) -> None:
        """Afterwards `edges` are those between different groups, and none of them can be contracted."""
        if any(map(self._feeds_lone_shape, self.edges)):
            self._sweep(self._feeds_lone_shape)
        # Edges within a level are cheap to check, and leave few others.
        if any(map(self._is_level, self.edges)):
            self._sweep(lambda edge: self._is_level(edge) and not self._is_best_left_for_last(edge))
        self._sweep(lambda edge: not self._is_best_left_for_last(edge))
        while self._sweep(lambda edge: True):
            pass

    def explain(self, edge: Edge) -> str:
        """Why one of the remaining edges was not contracted."""
        first, second = map(self.group, edge)
        if refusal := self._refusal(first, second):
            return refusal
        path = edge[0], *self._graph.between(first.leader, second.leader), edge[1]
        names = [vertex_name(self._whole.vertices[vertex]) for vertex in path]
        return f"merging would create a cycle, since there is also the path {draw_path(names)}"

    def _order(self, profiles: Sequence[Profile]) -> dict[str, tuple[int, int]]:
        """`writes` and `read_after` for each node that uses a variable.

        A cluster reads on entry and writes on exit, so no read in it may come after a write in it. Handles
        can alias, so it does not matter which variable each touches.
        """
        nodes, orders = self._function.nodes, {}
        written: dict[str, int] = {}
        has_writes = any(profile.writes for profile in profiles)
        for node, profile in zip(self._nodes, profiles, strict=True) if has_writes else ():
            earlier = own = 0
            for name in node.predecessors:
                if name in written and not is_back_edge(nodes[name], node):
                    earlier = earlier | written[name] if earlier else written[name]
            if profile.writes:
                own = 1 << len(self._writers)
                self._writers.append(node)
            if profile.reads or profile.writes:
                orders[node.name] = own, earlier if profile.reads else 0
            if earlier or own:
                written[node.name] = earlier | own if own else earlier
        return orders

    def _sweep(self, is_due: Callable[[Edge], bool]) -> bool:
        remaining, changed = [], False
        refused: set[tuple[Group, Group]] = set()
        for edge in self._nearest_first():
            pair = self.group(edge[0]), self.group(edge[1])
            if pair[0] is pair[1]:
                continue
            if pair not in refused and is_due(edge):
                if self._refusal(*pair) is None and self._contract(*pair):
                    changed = True
                    continue
                refused.add(pair)
            remaining.append(edge)
        self.edges = remaining
        return changed

    def _nearest_first(self) -> Iterator[Edge]:
        """The edges, each producer's by where its consumers now stand: the nearest needs no search."""
        for _, run in itertools.groupby(self.edges, operator.itemgetter(0)):
            edges = list(run)
            if len(edges) > 1:
                edges.sort(key=lambda edge: self._graph.rank(self.group(edge[1]).leader))
            yield from edges

    def _is_level(self, edge: Edge) -> bool:
        return self._whole.levels[edge[0]] == self._whole.levels[edge[1]]

    def _is_final(self, node: Node) -> bool:
        return node.op == "NoOp" and not self._function.users[node.name]

    def _feeds_lone_shape(self, edge: Edge) -> bool:
        """A shape is best computed beside its tensor, which may then never be stored."""
        return self.node(edge[1]).op in _SHAPES and self.group(edge[1]).size == 1

    def _is_best_left_for_last(self, edge: Edge) -> bool:
        """A final NoOp or a step counter would tie unrelated work together."""
        producer, consumer = map(self.node, edge)
        if self._is_final(consumer):
            return True
        if producer.op not in ("AssignAddVariableOp", "AssignSubVariableOp") or not producer.inputs:
            return False
        dtype, step = producer.attrs.get("dtype"), self._function.nodes[producer.inputs[-1].node]
        is_scalar = step.op == "Const" and getattr(step.attrs.get("value"), "ndim", None) == 0
        group, steps_first = self.group(edge[0]), self._firsts[self._whole.numbers[step.name]]
        is_lone = group.size == 1 + (self.groups.get(steps_first) is group)
        return isinstance(dtype, DType) and dtype.is_integer and is_scalar and is_lone

    def _refusal(self, first: Group, second: Group) -> str | None:
        """Every rule but the one on cycles."""
        if first.liveness is not second.liveness:
            return deadness.describe_difference(first.liveness, second.liveness)
        if first.scope and second.scope and first.scope != second.scope:
            names = (scope.decode(errors="replace") for scope in (first.scope, second.scope))
            return "they are in different scopes, '{}' and '{}'".format(*names)
        if first.size + second.size > self._flags.max_cluster_size:
            return f"together they exceed --tf_xla_max_cluster_size={self._flags.max_cluster_size}"
        if hazards := first.writes & second.read_after | second.writes & first.read_after:
            writer = self._writers[hazards.bit_length() - 1]
            return (
                f"a variable is read after '{writer.name}' writes one, and a cluster reads before it writes"
            )
        return self._device_refusal(first, second) if self._has_devices else None

    def _device_refusal(self, first: Group, second: Group) -> str | None:
        if conflict := (first.placement | second.placement).conflict:
            return conflict
        for vertex in self._graph.predecessors(second.leader):
            feeder = self.groups.get(vertex)
            if feeder and any((feeder.placement | side.placement).conflict for side in (first, second)):
                return f"the cluster would have to wait for '{self.node(vertex).name}', on another device"
        return None

    def _contract(self, first: Group, second: Group) -> bool:
        kept, absorbed = (first, second) if first.size >= second.size else (second, first)
        if not self._graph.contract(kept.leader, absorbed.leader):
            return False
        self.groups.update(dict.fromkeys(absorbed.firsts, kept))
        kept.firsts += absorbed.firsts
        kept.size += absorbed.size
        kept.placement |= absorbed.placement
        kept.scope = kept.scope or absorbed.scope
        kept.writes |= absorbed.writes
        kept.read_after |= absorbed.read_after
        return True
