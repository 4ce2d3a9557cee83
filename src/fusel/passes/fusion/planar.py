"""Stores arrays of short rows, such as points in space, one component after another.

Code that takes the components apart then reads whole vectors instead of every third element. Only arrays that
nothing but stages touch may have such a layout, so a loop's state gets a copy at each end, which fuses away.
"""

from fusel.analysis.trip_count import is_invariant, is_transparent
from fusel.hlo import ops
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.shape import AnyShape, Shape
from fusel.passes.fusion.outline import fusible_computations

_LONGEST_ROW, _FEWEST_ROWS = 7, 8


def has_short_rows(shape: AnyShape) -> bool:
    if not isinstance(shape, Shape) or shape.rank < 2:
        return False
    return 1 < shape.dims[-1] <= _LONGEST_ROW and shape.dims[-2] >= _FEWEST_ROWS


def planar(shape: Shape) -> Shape:
    return Shape(shape.dtype, shape.dims, (*reversed(range(shape.rank - 1)), shape.rank - 1))


def joins_components(x: Instruction) -> bool:
    return x.op is ops.CONCATENATE and x.attrs.dimensions == (x.array.rank - 1,)


def store_state_by_component(module: Module) -> bool:
    changed = False
    for computation in fusible_computations(module):
        for loop in [x for x in computation.instructions if x.op is ops.WHILE and is_transparent(x)]:
            for number, shape in enumerate(loop.shape.leaves):
                if has_short_rows(shape) and _is_rebuilt_by_component(loop, number):
                    _make_planar(computation, loop, number)
                    changed = True
    return changed


def _elements(whole: Instruction, number: int) -> list[Instruction]:
    return [user for user in whole.users if user.op is ops.GET_TUPLE_ELEMENT and user.attrs.index == number]


def _is_rebuilt_by_component(loop: Instruction, number: int) -> bool:
    body = loop.called[1]
    following = body.root.operands[number]
    if is_invariant(loop, number) or not (following.op.is_elementwise or joins_components(following)):
        return False
    if len(loop.operands[0].users) > 1 or any(user.op is not ops.GET_TUPLE_ELEMENT for user in loop.users):
        return False
    users = (user for element in _elements(body.parameters[0], number) for user in element.users)
    return any(user.op is ops.SLICE and user.array.dims[-1] == 1 for user in users)


def _make_planar(outer: Computation, loop: Instruction, number: int) -> None:
    condition, body = loop.called
    layout = planar(loop.shape.leaves[number])
    for computation, whole in (
        (outer, loop),
        (condition, condition.parameters[0]),
        (body, body.parameters[0]),
    ):
        for element in _elements(whole, number):
            computation.replace_uses(element, _copy(computation, element, element.shape))
            element.shape = layout
    for computation, state in ((outer, loop.operands[0]), (body, body.root)):
        operands = state.operands
        state.set_operands(
            [*operands[:number], _copy(computation, operands[number], layout), *operands[number + 1 :]]
        )


def _copy(computation: Computation, x: Instruction, shape: AnyShape) -> Instruction:
    return computation.add(Instruction(ops.COPY, shape, [x], name=x.name, metadata=x.metadata))
