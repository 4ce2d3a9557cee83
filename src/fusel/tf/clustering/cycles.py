"""The side graph on which merges are checked for cycles.

Each v1 loop frame is one extra vertex: an edge into an Enter ends at it, an edge out of an Exit starts at it,
and back edges are dropped. So a loop's body is an island, and a cluster can never wrap around a loop.
"""

import itertools
import math
from collections.abc import Container, Iterable, Mapping, Sequence

import numpy as np

from fusel.analysis.acyclic import AcyclicGraph
from fusel.hlo.dtype import Array
from fusel.tf.graph import Function
from fusel.tf.operations import ENTER, EXIT, NEXT_ITERATION
from fusel.tf.ordering import Frame, sort_topologically

Vertex = str | Frame


def vertex_name(vertex: Vertex) -> str:
    return vertex if isinstance(vertex, str) else f"loop '{vertex[-1]}'"


class Levels:
    """The side graph before any merge, as flat lists of numbers. Raises `CycleError` if frames close a cycle.

    A barrier is a vertex that is no candidate, and a vertex's level is the most barriers on any path from it.
    So a path between two candidates of one level passes only candidates of that level.
    """

    def __init__(self, function: Function, frames: Mapping[str, Frame], left_out: Container[str]) -> None:
        sources: Iterable[Sequence[Vertex]] = (node.predecessors for node in function.nodes.values())
        self.vertices: list[Vertex] = list(function.nodes)  # In topological order.
        self.places: Sequence[int] = range(len(self.vertices))  # Of each among the function's nodes, or -1.
        if any(frames.values()):
            places = dict(zip(self.vertices, self.places, strict=True))
            before = _predecessors(function, frames)
            self.vertices, sources = list(before), before.values()
            self.places = [places.get(vertex, -1) for vertex in before]
        self.numbers = numbers = dict(zip(self.vertices, range(len(self.vertices)), strict=True))
        lists = list(sources)
        self.is_barrier = bytes(not isinstance(vertex, str) or vertex in left_out for vertex in self.vertices)
        # The two ends of each edge, by rising heads.
        tails = np.fromiter(map(numbers.__getitem__, itertools.chain.from_iterable(lists)), np.int32)
        heads = np.arange(len(lists), dtype=np.int32).repeat(list(map(len, lists)))
        self.is_kept = self._between_candidates(tails, heads)
        is_inside = self.is_kept[tails] & self.is_kept[heads]
        self.tails, self.heads = tails[is_inside], heads[is_inside]
        self.levels, self.onward = list(self.is_barrier), [-1] * len(lists)  # The next on such a path.
        levels, is_barrier = self.levels, self.is_barrier
        for tail, head in _pairs(self.tails[::-1], self.heads[::-1]):
            if (level := levels[head] + is_barrier[tail]) > levels[tail]:
                levels[tail], self.onward[tail] = level, head
        # Another topological order, by level.
        order = np.argsort(np.frombuffer(is_barrier, bool) - 2 * np.array(levels), kind="stable")
        self.order = order[self.is_kept[order]]

    def _between_candidates(self, tails: Array, heads: Array) -> Array:
        """Nothing else can be on a cycle, and a cluster is spared a neighbour for each input and output."""
        sides = []
        for edges in _pairs(tails, heads), _pairs(heads[::-1], tails[::-1]):
            is_apart = bytearray(self.is_barrier)
            for start, end in edges:
                is_apart[end] &= is_apart[start]
            sides.append(np.frombuffer(is_apart, bool))
        return np.asarray(~(sides[0] | sides[1]))

    def components(self, is_joined: Array) -> Array:
        """For each vertex, the first of those that the chosen edges connect it with."""
        firsts = np.arange(len(self.vertices), dtype=np.int32)
        tails, heads = self.tails[is_joined], self.heads[is_joined]
        while (is_split := (tails := firsts[tails]) != (heads := firsts[heads])).any():
            tails, heads = tails[is_split], heads[is_split]
            np.minimum.at(firsts, np.maximum(tails, heads), np.minimum(tails, heads))
            while not np.array_equal(further := firsts[firsts], firsts):
                firsts = further
        return firsts

    def joints(self, firsts: Array) -> Iterable[tuple[int, int]]:
        """Edges between candidates of different components, consumers before producers.

        The first and the last between two components stand for the rest.
        """
        is_barrier, ranks = np.frombuffer(self.is_barrier, bool), np.zeros(len(firsts), np.int64)
        ranks[self.order] = range(len(self.order))
        is_joint = (
            ~is_barrier[self.tails] & ~is_barrier[self.heads] & (firsts[self.tails] != firsts[self.heads])
        )
        tails, heads = self.tails[is_joint], self.heads[is_joint]
        order = np.lexsort((ranks[heads], -ranks[tails]))
        pairs = (firsts[tails].astype(np.int64) * len(firsts) + firsts[heads])[order]
        starts, ends = (np.unique(x, return_index=True)[1] for x in (pairs, pairs[::-1]))
        chosen = order[np.union1d(starts, len(order) - 1 - ends)]
        return _pairs(tails[chosen], heads[chosen])


def _pairs(first: Array, second: Array) -> Iterable[tuple[int, int]]:
    """One at a time, so that no object is kept for an edge."""
    return zip(first.data, second.data, strict=True)


class SideGraph:
    """A merged vertex goes by the number of the one that was kept.

    Two things keep the searches short. Vertices are ordered by the barriers before them, so a search between
    neighbours passes few others. And each vertex knows where it meets the path with the most barriers, which
    refuses most long edges with no search at all.
    """

    def __init__(self, whole: Levels, firsts: Array) -> None:
        """Each vertex starts merged into its first, which must be of its level."""
        count = len(firsts)
        order = whole.order[firsts[whole.order] == whole.order].tolist()
        heads, tails = np.divmod(
            np.unique(firsts[whole.heads].astype(np.int64) * count + firsts[whole.tails]), count
        )
        before: dict[int, list[int]] = {number: [] for number in order}
        for tail, head in _pairs(tails[tails != heads], heads[tails != heads]):
            before[head].append(tail)
        # Twice the highest level that each could have, so that a dead end stands beside its sources.
        heights: dict[int, int] = {}
        for vertex, sources in before.items():
            highest = min((heights[x] // 2 for x in sources), default=whole.levels[vertex])
            heights[vertex] = 2 * highest - whole.is_barrier[vertex]
        self._graph = AcyclicGraph(sorted(before, key=heights.__getitem__, reverse=True), before.__getitem__)
        # The levels of the first barrier on that path that a vertex reaches, and of the last that reaches it.
        self._reaches: dict[int, float] = dict.fromkeys(before, 0)
        self._reached: dict[int, float] = dict.fromkeys(before, math.inf)
        step = int(whole.order[0])
        while step >= 0:
            if whole.is_barrier[step]:
                self._reaches[step] = self._reached[step] = whole.levels[step]
            step = whole.onward[step]
        for vertex, sources in before.items():
            self._reached[vertex] = min(map(self._reached.__getitem__, (vertex, *sources)))
        for vertex in reversed(before):
            level = self._reaches[vertex]
            for source in before[vertex] if level else ():
                self._reaches[source] = max(self._reaches[source], level)

    def predecessors(self, vertex: int) -> Iterable[int]:
        return self._graph.predecessors(vertex)

    def rank(self, vertex: int) -> int:
        return self._graph.rank(vertex)

    def contract(self, kept: int, absorbed: int) -> bool:
        """Merge two candidates, unless that would close a cycle."""
        reaches, reached = self._reaches, self._reached
        if reaches[kept] >= reached[absorbed] or reaches[absorbed] >= reached[kept]:
            return False
        if not self._graph.contract(kept, absorbed):
            return False
        reaches[kept], reached[kept] = (
            max(reaches[kept], reaches[absorbed]),
            min(reached[kept], reached[absorbed]),
        )
        return True

    def between(self, source: int, target: int) -> list[int]:
        """The vertices along a second path, without its ends."""
        return self._graph.detour(source, target)[1:-1]


def _predecessors(function: Function, frames: Mapping[str, Frame]) -> dict[Vertex, list[Vertex]]:
    """In topological order."""
    nodes = function.nodes
    before: dict[Vertex, list[Vertex]] = {name: [] for name in nodes}
    before.update((frame, []) for frame in frames.values() if frame)
    for node in nodes.values():
        sources = before[frames[node.name] if node.op in ENTER else node.name]
        for name in node.predecessors:
            source = nodes[name]
            if source.op in EXIT:
                sources.append(frames[source.predecessors[0]])
            elif source.op not in NEXT_ITERATION:
                sources.append(name)
    return {vertex: before[vertex] for vertex in sort_topologically(before, before.__getitem__, vertex_name)}
