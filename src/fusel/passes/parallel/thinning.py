"""Keeps only the rows of a scan's output that are used, as when a chain is thinned or its start dropped.

Storing every row takes memory bandwidth, which threads do not multiply.
"""

from dataclasses import replace

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Computation, Instruction, Module, remove_if_dead
from fusel.hlo.shape import TupleShape
from fusel.passes.fusion.outline import fusible_computations
from fusel.passes.parallel.building import MOST_TRIPS, blank, with_size
from fusel.passes.parallel.slots import Slot, Trips


def thin_outputs(module: Module) -> bool:
    changed = False
    for computation in fusible_computations(module):
        for cut in [x for x in computation.instructions if x.op is ops.SLICE]:
            (element,) = cut.operands
            if (
                element.op is not ops.GET_TUPLE_ELEMENT
                or len(element.users) > 1
                or element is computation.root
            ):
                continue
            loop, k = element.operands[0], element.attrs.index
            if loop.op is ops.WHILE and (slot := _thinnable(loop, k, cut)):
                _thin(computation, loop, k, slot, cut)
                changed = True
    return changed


def _thinnable(loop: Instruction, k: int, cut: Instruction) -> Slot | None:
    trips = Trips(loop)
    if not trips.is_overwritten(k) or not (slot := trips.slot(k)) or trips.count > MOST_TRIPS // 2:
        return None
    is_only_use = (
        sum(user.op is not ops.GET_TUPLE_ELEMENT or user.attrs.index == k for user in loop.users) == 1
    )
    is_plain = slot.step == 1 == len(slot.updates) and slot.updates[0].operands[2].array.dtype.bits >= 32
    is_worth_it = 2 * (cut.array.dims[slot.axis] + 1) <= trips.count >= cut.attrs.strides[slot.axis]
    return slot if is_only_use and is_plain and is_worth_it and not trips.independent_slots() else None


def _thin(computation: Computation, loop: Instruction, k: int, slot: Slot, cut: Instruction) -> None:
    """Each trip writes the next row that is kept, whose own trip is the last to do so. One more is spare."""
    (update,), axis, attrs, body = slot.updates, slot.axis, cut.attrs, loop.called[1]
    start, stride, kept = attrs.starts[axis], attrs.strides[axis], cut.array.dims[axis]
    b, operands = Builder(body, update.metadata), list(update.operands)
    position = operands[2 + axis]
    after = b.emit(
        ops.SUBTRACT,
        b.emit(ops.MAXIMUM, position, b.full(position.array, start)),
        b.full(position.array, start),
    )
    rounded_up = b.emit(ops.ADD, after, b.full(position.array, stride - 1))
    operands[2 + axis] = b.emit(ops.DIVIDE, rounded_up, b.full(position.array, stride))
    update.set_operands(operands)

    shape, leaves = with_size(update.array, axis, kept + 1), loop.shape.leaves
    for x in (update, operands[0], cut.operands[0]):
        x.shape = shape
    for x in (loop, body.root, *(callee.parameters[0] for callee in loop.called)):
        x.shape = TupleShape((*leaves[:k], shape, *leaves[k + 1 :]))
    b, (initial,) = Builder(computation, loop.metadata), loop.operands
    loop.set_operands([b.pack([*initial.operands[:k], blank(b, shape), *initial.operands[k + 1 :]])])
    remove_if_dead(computation, initial)

    def with_one(values: tuple[int, ...], value: int) -> tuple[int, ...]:
        return (*values[:axis], value, *values[axis + 1 :])

    cut.attrs = replace(
        attrs,
        starts=with_one(attrs.starts, 0),
        limits=with_one(attrs.limits, kept),
        strides=with_one(attrs.strides, 1),
    )
