"""Which instructions of a group must come before which, across its devices.

It is built from the roots, so it misses a cycle that leads to none: verify first. Each node holds one bit for
every node, so memory grows with the square of their number.
"""

from collections import deque

from fusel.distributed.ordering import Ordering
from fusel.distributed.structure import Members
from fusel.errors import ArgumentError
from fusel.hlo.module import Instruction


class Reachability:
    def __init__(self, ordering: Ordering) -> None:
        self._ordering = ordering
        self._numbers: dict[Instruction, int] = {}  # The members of a node share one.
        self._ancestors: list[int] = []  # By number, as sets of bits.
        ordering.visit(self._add, ordering.roots())

    def is_reachable(self, source: Instruction, target: Instruction) -> bool:
        """Whether `target` is `source` or waits for it. Members of one node do not reach each other."""
        return bool(self._ancestors[self._number(target)] >> self._number(source) & 1) or source is target

    def is_connected(self, x: Instruction, y: Instruction) -> bool:
        return self.is_reachable(x, y) or self.is_reachable(y, x)

    def update(self, x: Instruction) -> None:
        """Catch up after an edge into `x` was added or removed."""
        pending, queued = deque([x]), {self._number(x)}
        while pending:
            x = pending.popleft()
            number, ancestors = self._numbers[x], self._inherited(x)
            queued.remove(number)
            if ancestors != self._ancestors[number]:
                self._ancestors[number] = ancestors
                for successor in self._ordering.successors(x):
                    if self._number(successor) not in queued:
                        queued.add(self._numbers[successor])
                        pending.append(successor)

    def _add(self, members: Members) -> None:
        self._numbers.update(dict.fromkeys(members, len(self._ancestors)))
        self._ancestors.append(self._inherited(members[0]))

    def _inherited(self, x: Instruction) -> int:
        bits = 0
        for number in set(map(self._number, self._ordering.predecessors(x))):
            bits |= self._ancestors[number] | 1 << number
        return bits

    def _number(self, x: Instruction) -> int:
        if not isinstance(x, Instruction) or x not in self._numbers:
            raise ArgumentError(f"{x!r} was not reached from the group's roots when the map was built")
        return self._numbers[x]
