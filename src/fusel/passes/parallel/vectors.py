"""Computes all the trips of a loop at once, if they are independent and each works on a few numbers.

Every value that differs between trips gets a leading axis. A loop inside then has a batch, and where its
trips depend on the data it goes on until all members are done. Both sides of a conditional are computed.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fusel.analysis.trip_count import counter_step, is_invariant, loop_test, trip_count
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction, post_order
from fusel.hlo.shape import Shape, TupleShape
from fusel.passes.control.stacking import can_stack, shifted, stacked_attributes
from fusel.passes.inline import CONTROL_FLOW
from fusel.passes.parallel.building import MOST_TRIPS, number
from fusel.passes.parallel.slots import Slot, Trips
from fusel.passes.parallel.trips import advanced, last_state
from fusel.passes.rewrite import rule

_FEWEST_TRIPS = 16
_MOST_ELEMENTS = 8  # Of a value of one trip.


class _Value(NamedTuple):
    array: Instruction
    varies: bool


class _UnsuitedError(Exception):
    pass


@rule(ops.WHILE)
def vectorise_trips(b: Builder, loop: Instruction) -> Instruction | None:
    """while { ys[i] = f(xs[i]) } -> ys = f(xs)"""
    trips = Trips(loop)
    if not _FEWEST_TRIPS <= trips.count <= MOST_TRIPS or not (slots := trips.independent_slots()):
        return None
    if any(len(slot.updates) > 1 or abs(slot.step) != slot.size for slot in slots.values()):
        return None
    initial, numbers = loop.operands[0].operands, b.iota(Shape(DType.S32, (trips.count,)), 0)
    state = [
        _Value(advanced(b, x, trips.steps[k], numbers), True) if k in trips.steps else _Value(x, False)
        for k, x in enumerate(initial)
    ]
    lanes, outputs = _Lanes(b, trips.count, None, trips), {}
    try:
        wanted = [operand for slot in slots.values() for operand in slot.updates[0].operands[1:]]
        values = dict(zip(wanted, lanes.run(wanted, state), strict=True))
        for k, slot in slots.items():
            outputs[k] = lanes.stack(initial[k], slot, [values[x] for x in slot.updates[0].operands[1:]])
    except _UnsuitedError:
        return None
    return last_state(b, trips, outputs)


class _Lanes:
    """Writes a computation for `count` lanes. Loops need not end for those that are not `active`."""

    def __init__(
        self, b: Builder, count: int, active: Instruction | None, trips: Trips | None = None
    ) -> None:
        """With `trips`, the computation is their body."""
        self.b, self.count, self.active, self.trips = b, count, active, trips

    def run(self, results: Sequence[Instruction], given: Sequence[_Value]) -> list[_Value]:
        values: dict[Instruction, Sequence[_Value]] = {}
        for x in post_order(results, lambda x: x.operands):
            operands = [value for operand in x.operands for value in values[operand]]
            self.b.metadata = x.metadata or self.b.metadata
            if x.op is ops.PARAMETER or x.op is ops.TUPLE:
                values[x] = operands if x.op is ops.TUPLE else given
            elif x.op is ops.GET_TUPLE_ELEMENT:
                values[x] = [operands[x.attrs.index]]
            elif x.op in CONTROL_FLOW:
                values[x] = (self._loop if x.op is ops.WHILE else self._conditional)(x, operands)
            elif varies := any(value.varies for value in operands):
                _require(all(0 < leaf.element_count <= _MOST_ELEMENTS for leaf in x.shape.leaves))
                values[x] = [_Value(array, varies) for array in self.b.unpack(self._widen(x, operands))]
            else:
                twin = self.b.computation.add(x.clone([value.array for value in operands]))
                values[x] = [_Value(array, False) for array in self.b.unpack(twin)]
        return [value for x in results for value in values[x]]

    def stack(self, array: Instruction, slot: Slot, operands: Sequence[_Value]) -> Instruction:
        """`array` after every trip has updated its slot."""
        b, (update, *starts), axis = self.b, operands, slot.axis
        _require(not any(start.varies for n, start in enumerate(starts) if n != axis))
        _require(all(start.array.array.dtype.bits >= 32 for start in starts))
        rows = b.reverse(self._spread(update), [0] * (slot.step < 0))
        dims = list(rows.array.dims[1:])
        rows = b.transpose(rows, [*range(1, axis + 1), 0, *range(axis + 1, len(dims) + 1)])
        dims[axis] *= self.count
        first = number(b, min(slot.first, slot.first + slot.step * (self.count - 1)))
        corner = [start.array for start in starts]
        corner[axis] = b.convert(first, corner[axis].array.dtype)
        return b.emit(ops.DYNAMIC_UPDATE_SLICE, array, b.reshape(rows, dims), *corner)

    def _spread(self, value: _Value) -> Instruction:
        if value.varies:
            return value.array
        shape = value.array.array
        _require(0 < shape.element_count <= _MOST_ELEMENTS and not shape.dtype.is_complex)
        return self.b.broadcast(value.array, (self.count, *shape.dims), range(1, shape.rank + 1))

    def _widen(self, x: Instruction, operands: Sequence[_Value]) -> Instruction:
        if x.op is ops.DYNAMIC_SLICE:
            return self._slice(x, operands[0], operands[1:])
        if x.op is ops.GATHER:
            return self._gather(operands[0], self._spread(operands[1]), x.attrs)
        arrays = {ops.PAD: 1, ops.REDUCE: len(operands) // 2, ops.DYNAMIC_UPDATE_SLICE: 2}.get(
            x.op, len(operands)
        )
        _require(not any(value.varies for value in operands[arrays:]))
        scalars = [value.array for value in operands[arrays:]]
        if x.op is ops.DYNAMIC_UPDATE_SLICE:
            _require(bool(scalars))
            scalars.insert(0, self.b.full(scalars[0].array, 0))
        leaves = tuple(leaf.with_dims((self.count, *leaf.dims)) for leaf in x.shape.leaves)
        shape = TupleShape(leaves) if isinstance(x.shape, TupleShape) else leaves[0]
        wide = [*map(self._spread, operands[:arrays]), *scalars]
        _require(can_stack(x))
        twin = self.b.emit(x.op, *wide, attrs=stacked_attributes(x, self.count), called=x.called, shape=shape)
        twin.name = x.name
        return twin

    def _slice(self, x: Instruction, operand: _Value, starts: Sequence[_Value]) -> Instruction:
        b, sizes = self.b, x.array.dims
        moving = [n for n, dim in enumerate(x.operands[0].array.dims) if sizes[n] < dim]
        if not moving:
            return self._spread(operand)
        if len(moving) == 1 and not operand.varies and (rows := self._rows(x, operand.array, moving[0])):
            return rows
        indices = b.concatenate([b.reshape(self._spread(starts[n]), (self.count, 1)) for n in moving], 1)
        return self._gather(
            operand, indices, at.Gather(tuple(range(len(sizes))), (), tuple(moving), 0, sizes)
        )

    def _rows(self, x: Instruction, array: Instruction, axis: int) -> Instruction | None:
        """Where each trip reads the next row, a plain slice has them all."""
        if (
            not self.trips
            or x.array.dims[axis] > 1
            or not (position := self.trips.position(x.operands[1 + axis]))
        ):
            return None
        b, step = self.b, self.trips.stride(position)
        if not step or position.low < 0 or position.high >= array.array.dims[axis]:
            return None
        rows = b.reverse(
            b.slice_axis(array, axis, position.low, position.high + 1, abs(step)), [axis] * (step < 0)
        )
        others = [n for n in range(x.array.rank) if n != axis]
        return b.reshape(b.transpose(rows, [axis, *others]), (self.count, *x.array.dims))

    def _gather(self, operand: _Value, indices: Instruction, attrs: at.Gather) -> Instruction:
        attrs = replace(
            attrs,
            offset_dims=shifted(attrs.offset_dims),
            index_vector_dim=attrs.index_vector_dim + 1,
            start_indices_batching_dims=shifted(attrs.start_indices_batching_dims),
            indices_are_sorted=False,
        )
        if operand.varies:
            attrs = replace(
                attrs,
                collapsed_slice_dims=shifted(attrs.collapsed_slice_dims),
                start_index_map=shifted(attrs.start_index_map),
                slice_sizes=(1, *attrs.slice_sizes),
                operand_batching_dims=(0, *shifted(attrs.operand_batching_dims)),
                start_indices_batching_dims=(0, *attrs.start_indices_batching_dims),
            )
        return self.b.emit(ops.GATHER, operand.array, indices, attrs=attrs)

    def _select(self, mask: Instruction, if_true: _Value, if_false: _Value) -> _Value:
        if if_true == if_false:
            return if_true
        x, y = self._spread(if_true), self._spread(if_false)
        _require(not x.array.dtype.is_complex)
        return _Value(self.b.select(self.b.broadcast(mask, x.array.dims, [0]), x, y), True)

    def _only_active(self, mask: Instruction) -> Instruction:
        return self.b.emit(ops.AND, mask, self.active) if self.active else mask

    def _conditional(self, x: Instruction, operands: Sequence[_Value]) -> list[_Value]:
        b, index, given = self.b, self._spread(operands[0]), iter(operands[1:])
        if index.array.dtype is DType.PRED:
            masks = [index]
        else:
            masks = [
                b.compare(index, at.Direction.EQ, b.full(index.array, n)) for n in range(len(x.called) - 1)
            ]
        rest = b.full(index.array.with_dtype(DType.PRED), True)
        for mask in masks:
            rest = b.emit(ops.AND, rest, b.emit(ops.NOT, mask))
        results: list[_Value] = []
        for branch, mask in zip(x.called, [*masks, rest], strict=True):
            arguments = [next(given) for _ in branch.parameters[0].shape.leaves]
            values = _Lanes(b, self.count, self._only_active(mask)).run([branch.root], arguments)
            results = [
                self._select(mask, new, old) for new, old in zip(values, results or values, strict=True)
            ]
        return results

    def _loop(self, loop: Instruction, initial: Sequence[_Value]) -> list[_Value]:
        condition, body = loop.called
        test = loop_test(loop)
        read = [initial[x.attrs.index] for x in condition.parameters[0].users]
        is_uniform = trip_count(loop) is not None or bool(
            test and not self.active and not any(v.varies for v in read)
        )
        varies = [
            first.varies or not (is_invariant(loop, k) or (is_uniform and counter_step(loop, k) is not None))
            for k, first in enumerate(initial)
        ]
        firsts = [
            self._spread(first) if flag else first.array for first, flag in zip(initial, varies, strict=True)
        ]
        state = self.b.pack(firsts + ([self.active] if self.active else []))

        def enter(b: Builder, parameter: Instruction) -> tuple[_Lanes, list[_Value], _Value]:
            arrays = b.unpack(parameter)
            lanes = _Lanes(b, self.count, arrays[-1] if self.active else None)
            olds = list(map(_Value, arrays, varies))
            (goes_on,) = lanes.run([condition.root], olds)
            return (
                lanes,
                olds,
                goes_on if is_uniform else _Value(lanes._only_active(lanes._spread(goes_on)), True),
            )

        def go_on(b: Builder, parameter: Instruction) -> Instruction:
            flags, is_mask = enter(b, parameter)[2]
            return b.reduce(flags, b.full(Shape(DType.PRED), False), [0], ops.OR) if is_mask else flags

        def advance(b: Builder, parameter: Instruction) -> Instruction:
            lanes, olds, (flags, is_mask) = enter(b, parameter)
            news = _Lanes(b, self.count, flags if is_mask else lanes.active).run([body.root], olds)
            if not is_uniform:
                news = [lanes._select(flags, new, old) for new, old in zip(news, olds, strict=True)]
            arrays = [
                lanes._spread(new) if flag else new.array for new, flag in zip(news, varies, strict=True)
            ]
            return b.pack(arrays + ([lanes.active] if lanes.active else []))

        called: list[Computation] = [
            build_computation(condition.name, [state.shape], go_on),
            build_computation(body.name, [state.shape], advance),
        ]
        return list(map(_Value, self.b.unpack(self.b.emit(ops.WHILE, state, called=called)), varies))


def _require(is_suited: bool) -> None:
    if not is_suited:
        raise _UnsuitedError
