"""Sorts the nodes of a graph into sections that run one after another, each with branches side by side.

A few ways to do so are tried, each in linear time, and the one that promises the shortest run is kept.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fusel.loops.machine import Multicore

_GRAINS = (3, 16, 256)  # The parts of the whole work, of which less than one counts for little.
_MOST_BRANCHES = 256
_THREADS = (2, 16)  # A run's length is judged for these.
_FIRST = -1  # Stands for a branch, for the nodes that precede those of their section.


class Node(NamedTuple):
    predecessors: Sequence[int]  # Earlier nodes.
    cycles: float
    is_spread: bool  # Whether it keeps the threads busy by itself.


class Section(NamedTuple):
    first: list[int]
    branches: list[list[int]]  # None of them needs another. There are several, or none.


def find_branches(nodes: Sequence[Node], machine: Multicore) -> list[Section] | None:
    """None if running the nodes in their order is about as quick."""
    alone = sum(node.cycles for node in nodes if not node.is_spread)
    spread = sum(node.cycles for node in nodes if node.is_spread)
    least_gain = max(machine.parallel_cycles / 4, spread / 64, alone / 16)
    if alone < max(machine.parallel_cycles, least_gain):
        return None
    options = (
        _Sorting(nodes, alone / grain, is_levelled).sections(machine)
        for grain in _GRAINS
        for is_levelled in (False, True)
    )
    gain, sections = max(options, key=lambda option: option[0])
    return sections if gain >= least_gain else None


class _Sorting:
    """A node goes to the section of its latest predecessor, unless it would join two large branches there.

    The nodes that come less than `little` cycles into their section may feed many branches, so they tie
    nothing together, and are placed last. With `is_levelled`, whatever follows a large node waits for the
    next section, which finds the branches that start from such a node.
    """

    def __init__(self, nodes: Sequence[Node], little: float, is_levelled: bool) -> None:
        self.nodes, self.little = nodes, little
        self.section = [0] * len(nodes)
        self.parent = list(range(len(nodes)))
        self.cycles = [node.cycles for node in nodes]  # Of the branch that each node stands for.
        depths = [0.0] * len(nodes)
        users: list[list[int]] = [[] for _ in nodes]
        for n, node in enumerate(nodes):
            section = max((self.section[p] for p in node.predecessors), default=0)
            near = [p for p in node.predecessors if self.section[p] == section and not nodes[p].is_spread]
            branches = {self._branch(p) for p in near if depths[p] >= little}
            follows_large = is_levelled and any(nodes[p].cycles >= little for p in near)
            if (branches and node.is_spread) or follows_large or not self._join(n, branches):
                section, near = section + 1, []
            self.section[n], depths[n] = section, node.cycles + max((depths[p] for p in near), default=0)
            for p in near:
                users[p].append(n)
        for n in reversed(range(len(nodes))):
            if nodes[n].is_spread:
                self.parent[n] = _FIRST
            elif depths[n] < little:
                branches = set(map(self._branch, users[n]))
                if _FIRST in branches or not self._join(n, branches):
                    self.parent[n] = _FIRST

    def _branch(self, n: int) -> int:
        root = n
        while root != _FIRST and self.parent[root] != root:
            root = self.parent[root]
        while n != root:
            self.parent[n], n = root, self.parent[n]
        return root

    def _join(self, n: int, branches: set[int]) -> bool:
        """Make one branch of these and a lone node, if little is lost by that."""
        sizes = [self.cycles[branch] for branch in sorted(branches)]
        if sum(sizes) - max(sizes, default=0) >= self.little:
            return False
        self.cycles[n] += sum(sizes)
        for branch in branches:
            self.parent[branch] = n
        return True

    def sections(self, machine: Multicore) -> tuple[float, list[Section]]:
        """With the cycles that they save."""
        members: list[dict[int, list[int]]] = [defaultdict(list) for _ in range(max(self.section) + 1)]
        for n, section in enumerate(self.section):
            members[section][self._branch(n)].append(n)
        gain, sections = 0.0, []
        for branches in members:
            first = branches.pop(_FIRST, [])
            total = sum(self.cycles[branch] for branch in branches)
            tasks, sizes = self._tasks(branches, max(total / _MOST_BRANCHES, machine.launch_cycles / 3))
            longest = max(sizes, default=0)
            if min(total - longest, total / 2) >= machine.parallel_cycles / 2:
                time = sum(max(longest, total / threads) for threads in _THREADS) / len(_THREADS)
                gain += total - time - machine.launch_cycles
                sections.append(Section(first, tasks))
            else:
                sections.append(Section(sorted(first + [n for task in tasks for n in task]), []))
        return gain, sections

    def _tasks(self, branches: dict[int, list[int]], least: float) -> tuple[list[list[int]], list[float]]:
        """Branches of fewer than `least` cycles go with their neighbours."""
        tasks: list[list[int]] = []
        sizes: list[float] = []
        left = sum(self.cycles[branch] for branch in branches)
        for branch, members in branches.items():
            if not sizes or min(sizes[-1], left) >= least:
                tasks.append([])
                sizes.append(0)
            tasks[-1] += members
            sizes[-1] += self.cycles[branch]
            left -= self.cycles[branch]
        return tasks, sizes
