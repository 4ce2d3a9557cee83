"""Stores arrays of short rows, such as points in space, one component after another.

Code that takes the components apart then reads whole vectors instead of every third element. Where most of a
computation is such code over one batch, as a mapped physics step is, the batch goes last in all its arrays,
so that each lane is a member. Only arrays that nothing but stages touch may have a layout, so a loop's state
gets a copy at each end, which fuses away.
"""

import math
from collections import Counter
from collections.abc import Iterable

from fusel.analysis.trip_count import elements_at, is_invariant, is_transparent
from fusel.hlo import ops
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.shape import AnyShape, Shape
from fusel.loops.roots import can_end_stage, overwritten_count
from fusel.passes.fusion.outline import fusible_computations

_SHORTEST_VECTOR = 8  # Fewer neighbours than this waste most of one.
_LONGEST_MEMBER_AXIS = 64  # A longer axis fills vectors by itself.
_LARGEST_MEMBER, _LARGEST_VOTER = 4096, 256  # Elements.
_FEWEST_VOTES = 4
_VOTERS = (ops.DOT, ops.REDUCE, ops.CONCATENATE)  # Beside elementwise operations.


class Layouts:
    """Of the arrays of one computation."""

    def __init__(self, computation: Computation) -> None:
        self._batch = _find_batch(computation)

    def choose(self, x: Instruction, widths: Iterable[tuple[int, float]]) -> Shape | None:
        """`widths` has, for each use, how much of a row it reads and how many elements in all."""
        shape = x.shape
        if not isinstance(shape, Shape) or shape.rank < 2 or overwritten_count(x):
            return None
        if self._batch in shape.dims and _is_small_member(shape, axis := shape.dims.index(self._batch)):
            order = (axis, *(other for other in reversed(range(shape.rank)) if other != axis))
            return None if axis == shape.rank - 1 else Shape(shape.dtype, shape.dims, order)
        row = shape.dims[-1]
        if row == 1 or shape.dims[-2] < _SHORTEST_VECTOR:
            return None
        apart = sum(count for width, count in widths if width < min(row, _SHORTEST_VECTOR))
        is_taken_apart = apart > 0 if row < _SHORTEST_VECTOR else 2 * apart >= shape.element_count
        if not (is_taken_apart or _joins_components(x)):
            return None
        return Shape(shape.dtype, shape.dims, (*reversed(range(shape.rank - 1)), shape.rank - 1))


def _is_small_member(shape: Shape, batch_axis: int, most: int = _LARGEST_MEMBER) -> bool:
    member = [dim for axis, dim in enumerate(shape.dims) if axis != batch_axis]
    return max(member) <= _LONGEST_MEMBER_AXIS and math.prod(member) <= most


def _find_batch(computation: Computation) -> int | None:
    """The first axis of most arrays, if their rows are mostly short."""
    arrays = [x.shape for x in computation.instructions if x.op.is_elementwise or x.op in _VOTERS]
    shapes = [shape for shape in arrays if isinstance(shape, Shape) and shape.rank > 1]
    votes = Counter(shape.dims[0] for shape in shapes if _has_short_rows(shape))
    for batch, count in votes.most_common(1):
        if count >= max(_FEWEST_VOTES, len(shapes) / 2):
            return batch
    return None


def _has_short_rows(shape: Shape) -> bool:
    row = next((dim for dim in reversed(shape.dims[1:]) if dim > 1), 1)
    return row < _SHORTEST_VECTOR <= shape.dims[0] and _is_small_member(shape, 0, _LARGEST_VOTER)


def _joins_components(x: Instruction) -> bool:
    if x.op is not ops.CONCATENATE or x.attrs.dimensions != (x.array.rank - 1,):
        return False
    return all(piece.array.dims[-1] < _SHORTEST_VECTOR for piece in x.operands)


def store_state_by_component(module: Module) -> bool:
    changed = False
    for computation in fusible_computations(module):
        for loop in [x for x in computation.instructions if x.op is ops.WHILE and _is_plain(x)]:
            layouts = Layouts(loop.called[1])
            for number in range(len(loop.shape.leaves)):
                if layout := _state_layout(loop, number, layouts):
                    _make_planar(computation, loop, number, layout)
                    changed = True
    return changed


def _is_plain(loop: Instruction) -> bool:
    is_unpacked = all(user.op is ops.GET_TUPLE_ELEMENT for user in loop.users)
    return is_transparent(loop) and len(loop.operands[0].users) == 1 and is_unpacked


def _state_layout(loop: Instruction, number: int, layouts: Layouts) -> Shape | None:
    """For an element that stages make, and that they read again in full."""
    body = loop.called[1]
    following = body.root.operands[number]
    users = [
        user for x in elements_at(body.parameters[0], number) for user in x.users if user is not body.root
    ]
    made = [] if is_invariant(loop, number) else [following]
    if not users or not all(can_end_stage(x) and not overwritten_count(x) for x in users + made):
        return None
    if any(user.op in (ops.DYNAMIC_SLICE, ops.GATHER) for user in users):
        return None
    slices = [user.array for user in users if user.op is ops.SLICE and user.array.rank]
    return layouts.choose(following, [(shape.dims[-1], shape.element_count) for shape in slices])


def _make_planar(outer: Computation, loop: Instruction, number: int, layout: Shape) -> None:
    condition, body = loop.called
    kept = body.root.operands[number] if is_invariant(loop, number) else None
    for computation, whole in (
        (outer, loop),
        (condition, condition.parameters[0]),
        (body, body.parameters[0]),
    ):
        for element in elements_at(whole, number):
            computation.replace_uses(element, _copy(computation, element, element.shape))
            element.shape = layout
    for computation, state, given in ((outer, loop.operands[0], None), (body, body.root, kept)):
        operands = list(state.operands)
        operands[number] = given or _copy(computation, operands[number], layout)
        state.set_operands(operands)


def _copy(computation: Computation, x: Instruction, shape: AnyShape) -> Instruction:
    return computation.add(Instruction(ops.COPY, shape, [x], name=x.name, metadata=x.metadata))
