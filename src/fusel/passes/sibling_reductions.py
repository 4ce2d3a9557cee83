"""Joins reductions whose terms come from one computed array, which then need not be stored.

The two parts of a complex sum are such siblings, and so are the moments of a function's values.
"""

import math
from collections.abc import Sequence

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.module import Computation, Instruction, Module, remove_if_dead
from fusel.loops.reducers import commutative_operations
from fusel.loops.semantics import is_function_of_index
from fusel.passes.fusion.outline import fusible_computations
from fusel.passes.inline import inline

_MOST_JOINED = 4  # Each needs accumulators of its own. Further siblings make another group.
_FEWEST_TERMS = 4096  # Fewer are stored in the nearest cache, at next to no cost.


def join_sibling_reductions(module: Module) -> bool:
    changed = False
    for computation in fusible_computations(module):
        for siblings in _find_siblings(computation):
            _join(computation, siblings)
            changed = True
    return changed


def _find_siblings(computation: Computation) -> list[list[Instruction]]:
    """Reductions with equally many before them do not depend on each other, so joining makes no cycle."""
    joinable = {x for x in computation.instructions if x.op is ops.REDUCE and _may_join(x)}
    if len(joinable) < 2:
        return []
    order = computation.post_order()
    depth: dict[Instruction, int] = {}
    for x in order:
        depth[x] = (x.op is ops.REDUCE) + max([0, *map(depth.__getitem__, x.predecessors)])
    # The reductions that a value ends in, if it goes nowhere else and they are alike.
    ends: dict[Instruction, tuple[Instruction, ...]] = {}
    for x in reversed(order):
        if x.op.is_elementwise and x is not computation.root:
            reached = [(user,) if user in joinable else ends.get(user, ()) for user in x.users]
            if not all(reached):
                continue
            found = tuple(dict.fromkeys(end for each in reached for end in each))
            kinds = {(depth[end], end.attrs, end.operands[0].array.dims) for end in found}
            if len(found) <= _MOST_JOINED and [kind[2] for kind in kinds] == [x.array.dims]:
                ends[x] = found
    groups, taken = [], set[Instruction]()
    for found in sorted(ends.values(), key=len, reverse=True):
        if len(found) > 1 and taken.isdisjoint(found):
            groups.append(list(found))
            taken.update(found)
    return groups


def _may_join(x: Instruction) -> bool:
    if len(x.operands) != 2 or x.control_predecessors or x.control_successors:
        return False
    is_long = math.prod(x.operands[0].array.dims) >= _FEWEST_TERMS and not is_function_of_index(x)
    return is_long and commutative_operations(x.called[0]) is not None


def _join(computation: Computation, siblings: Sequence[Instruction]) -> None:
    def reducer(b: Builder, *scalars: Instruction) -> Instruction:
        return b.pack([inline(b, x.called[0], scalars[n :: len(siblings)]) for n, x in enumerate(siblings)])

    b = Builder(computation, siblings[0].metadata)
    terms, initial = zip(*(x.operands for x in siblings), strict=True)
    called = [build_computation("siblings", [x.shape for x in initial] * 2, reducer)]
    joined = b.emit(ops.REDUCE, *terms, *initial, attrs=siblings[0].attrs, called=called)
    for old, new in zip(siblings, b.unpack(joined), strict=True):
        computation.replace_uses(old, new)
        remove_if_dead(computation, old)
