"""Finds where a program does the same thing several times in a row, as a network's layers do.

It looks only at the longest path to the result, so what it finds are candidates.
"""

from collections import Counter
from collections.abc import Hashable, Iterator

import numpy as np

from fusel.hlo import ops
from fusel.hlo.build.products import PRODUCTS
from fusel.hlo.module import Computation, Instruction

_SHORTEST_PERIOD, _MOST_PERIODS = 6, 12
_MOST_STEPS_TO_A_SUM = 3
_MOST_EQUAL_PRODUCTS = 4  # On the path through one layer.


class Spine:
    def __init__(self, computation: Computation) -> None:
        self._depths = depths = dict[Instruction, int]()
        for x in computation.post_order():
            depth = 0
            for operand in x.operands:
                if depths[operand] >= depth:
                    depth = depths[operand] + 1
            depths[x] = depth
        path = [computation.root]
        while path[-1].operands:
            path.append(max(path[-1].operands, key=depths.__getitem__))
        self._path = path[::-1]  # So each one's position is its depth.

    def repeats(self) -> Iterator[list[Instruction]]:
        """The value before each repeat, and the one after the last. The longest are first; some overlap."""
        for start, stop, period in sorted(self._runs(), key=lambda run: run[0] - run[1] + run[2]):
            if choices := [self._path[first:stop:period] for first in self._waists(start, stop, period)]:
                yield max(choices, key=lambda cuts: (len(cuts), _is_factor(cuts[1]), len(cuts[1].users)))

    def _runs(self) -> Iterator[tuple[int, int, int]]:
        """The stretches that repeat with some period. Each starts with the value that it is given."""
        numbers: dict[Hashable, int] = {}
        kinds = [numbers.setdefault((x.op, x.attrs, x.shape), len(numbers)) for x in self._path]
        seen: dict[int, list[int]] = {}
        distances: Counter[int] = Counter()
        for position, (x, kind) in enumerate(zip(self._path, kinds, strict=True)):
            if x.op in PRODUCTS:
                earlier = seen.setdefault(kind, [])
                distances.update(position - each for each in earlier[-_MOST_EQUAL_PRODUCTS:])
                earlier.append(position)
        periods = [period for period, _ in distances.most_common() if period >= _SHORTEST_PERIOD]
        array = np.array(kinds)
        for period in periods[:_MOST_PERIODS]:
            edges = np.flatnonzero(np.diff(array[period:] == array[:-period], prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2).tolist():
                if stop - start >= period:
                    yield start - 1, stop + period, period

    def _waists(self, start: int, stop: int, period: int) -> Iterator[int]:
        """Where to cut first: at a value that no other on the path goes around, and that is stored anyway."""
        reached = 0
        for position in range(start + 1, min(start + 2 * period, stop - period)):
            x = self._path[position]
            if position >= start + period and reached <= position and (_is_factor(x) or _is_normalised(x)):
                yield position - period
            users = [self._depths[user] for user in x.users if user.op is not ops.TUPLE]
            reached = max([reached, *users])


def _is_factor(x: Instruction) -> bool:
    return any(user.op in PRODUCTS for user in x.users)


def _is_normalised(x: Instruction) -> bool:
    """Whether it is reduced, perhaps widened and squared first, and also used otherwise."""
    reached = [x]
    for _ in range(_MOST_STEPS_TO_A_SUM):
        reached = [user for each in reached for user in each.users]
        if any(user.op is ops.REDUCE for user in reached):
            return len(x.users) > 1
        reached = [user for user in reached if user.op.is_elementwise]
    return False
