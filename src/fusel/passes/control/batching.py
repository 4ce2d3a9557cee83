"""Multiplies all the inputs of a scan by a fixed matrix at once, before the loop.

A product of a few rows reads the whole matrix for each step; one of many runs near the machine's peak. The
inputs may be scanned along any axis, and be moved, computed on or looked up in a table on their way.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from fusel.analysis.trip_count import is_transparent, trip_count
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.indexing import read_at
from fusel.hlo.build.operand import Operand
from fusel.hlo.module import Instruction, post_order, remove_if_dead
from fusel.hlo.shape import Shape
from fusel.passes.control.hoist import find_invariants, hoist_invariants
from fusel.passes.control.stacking import MOVES, shifted, stacked_attributes
from fusel.passes.rewrite import rule

_FEWEST_STEPS = 9  # Shorter loops are unrolled.
_SMALLEST_MATRIX = 64  # Elements. A smaller one stays in registers.
_MOST_ROWS = 256  # In one step. More of them share the matrix's loads as well as all steps would.
# A matrix this small stays in the nearest cache, and storing many rows of products costs more than it saves.
_NEAR_BYTES, _MOST_ROWS_NEAR = 16 << 10, 31
# The products of all steps may take this much, or this many times the loop's own state.
_FREE_BYTES, _STATE_MULTIPLE = 8 << 20, 4

Steps = tuple[Instruction, int]  # The index that picks an input, and how many there are to pick from.


@rule(ops.WHILE)
def batch_scanned_products(b: Builder, loop: Instruction) -> Instruction | None:
    """while { dot(f(xs[i]), w) } -> ys = dot(f(xs), w); while { ys[i] }"""
    body, trips = loop.called[1], trip_count(loop)
    if not is_transparent(loop) or trips is None or trips < _FEWEST_STEPS:
        return None
    if not any(x.op is ops.DOT for x in body.instructions):
        return None
    scan = _Scan(loop, trips)
    replaced = [(dot, new) for dot in body.post_order() if (new := scan.batch(dot)) is not None]
    for dot, new in replaced:
        body.replace_uses(dot, new)
    for dot, _ in reversed(replaced):
        remove_if_dead(body, dot)
    return hoist_invariants(b, loop) if replaced else None


class _Scan:
    """Knows the values of a body that follow from one scanned input, and makes them for all steps."""

    def __init__(self, loop: Instruction, trips: int) -> None:
        self.b, self.trips = Builder(loop.called[1]), trips
        self.most_bytes = max(_FREE_BYTES, _STATE_MULTIPLE * loop.shape.byte_size)
        self.invariants = find_invariants(loop)
        self.steps: dict[Instruction, Steps] = {}
        self.stacks: dict[Instruction, Instruction] = {}
        for x in loop.called[1].post_order():
            steps = None if x in self.invariants else self._steps_of(x)
            if steps and steps[1] * x.shape.byte_size <= self.most_bytes:
                self.steps[x] = steps

    def _steps_of(self, x: Instruction) -> Steps | None:
        if x.control_predecessors or x.control_successors or not isinstance(x.shape, Shape):
            return None
        varying = [n for n, operand in enumerate(x.operands) if operand not in self.invariants]
        if (
            x.op is ops.DYNAMIC_SLICE
            and len(varying) == 1
            and varying[0]
            and x.array.dims[varying[0] - 1] == 1
        ):
            count = x.operands[0].array.dims[varying[0] - 1]
            return (x.operands[varying[0]], count) if count <= 2 * self.trips else None
        if x.op is ops.GATHER:
            can_stack = varying == [1] and not x.attrs.operand_batching_dims
        elif x.op is ops.DOT or x.op is ops.REDUCE:
            can_stack = varying == [0] or (varying == [1] and x.op is ops.DOT)
        else:
            can_stack = x.op in MOVES or (x.op.is_elementwise and not x.called)
        found = {self.steps.get(x.operands[n]) for n in varying}
        return found.pop() if can_stack and len(found) == 1 else None

    def batch(self, dot: Instruction) -> Instruction | None:
        """The value of a dot, with the scanned input's part read from the stack of all steps."""
        if dot.op is not ops.DOT or dot.control_predecessors or dot.control_successors:
            return None
        self.b.metadata = dot.metadata
        for side, (x, matrix) in enumerate((dot.operands, dot.operands[::-1])):
            if matrix in self.invariants and _is_thin(dot, side):
                if dot in self.steps:
                    return self._read(dot)
                if x.op is ops.CONCATENATE and any(piece in self.steps for piece in x.operands):
                    return self._batch_pieces(dot, side)
        return None

    def _batch_pieces(self, dot: Instruction, side: int) -> Instruction | None:
        """dot(concatenate(x, h), w) -> dot(x, w[:n]) + dot(h, w[n:])"""
        b, joined, matrix = self.b, dot.operands[side], dot.operands[1 - side]
        summed = (dot.attrs.lhs_contracting_dims, dot.attrs.rhs_contracting_dims)
        (axis,), counts = (
            joined.attrs.dimensions,
            [self.steps[x][1] for x in joined.operands if x in self.steps],
        )
        if axis not in summed[side] or max(counts) * dot.array.byte_size > self.most_bytes:
            return None
        if dot.array.dtype.is_narrow or not (dot.array.dtype.is_float or dot.array.dtype.is_integer):
            return None
        total, start = None, 0
        for piece in joined.operands:
            stop = start + piece.array.dims[axis]
            rows = b.slice_axis(matrix, summed[1 - side][summed[side].index(axis)], start, stop)
            self.invariants[rows] = 0
            part = b.computation.add(dot.clone([rows, piece] if side else [piece, rows]))
            if piece in self.steps:
                self.steps[part] = self.steps[piece]
                read = self._read(part)
                b.computation.remove(part)
                part = read
            total, start = part if total is None else b.emit(ops.ADD, total, part), stop
        return total

    def _read(self, value: Instruction) -> Instruction:
        def missing(x: Instruction) -> Sequence[Instruction]:
            is_input = x.op is ops.DYNAMIC_SLICE or x in self.stacks
            return () if is_input else [operand for operand in x.operands if operand in self.steps]

        for x in post_order([value], missing):
            if x not in self.stacks:
                self.stacks[x] = self._stack(x, self.steps[x][1])
        return read_at(self.b, self.stacks[value], self.steps[value][0])

    def _stack(self, x: Instruction, count: int) -> Instruction:
        """`x` at every step, along a new first axis."""
        b, attrs, shape = self.b, stacked_attributes(x, count), x.array.with_dims((count, *x.array.dims))
        if x.op is ops.DYNAMIC_SLICE:
            step = self.steps[x][0]
            axis = x.operands.index(step, 1) - 1
            starts = [b.full(step.array, 0) if start is step else start for start in x.operands[1:]]
            sizes = (*x.array.dims[:axis], count, *x.array.dims[axis + 1 :])
            rows = x.operands[0]
            if sizes != rows.array.dims:
                rows = b.emit(ops.DYNAMIC_SLICE, rows, *starts, attrs=at.DynamicSlice(sizes))
            return Operand(b, rows).move_axis(axis, 0).reshape(shape.dims).instruction
        operands = [self.stacks[each] if each in self.steps else each for each in x.operands]
        if x.op is ops.DOT:
            return _stack_dot(b, x, operands, count)
        if x.op is ops.CONCATENATE or x.op.is_elementwise:
            operands = [
                new
                if old in self.steps
                else b.broadcast(old, (count, *old.array.dims), shifted(range(old.array.rank)))
                for old, new in zip(x.operands, operands, strict=True)
            ]
        if isinstance(attrs, at.Gather):
            attrs = replace(
                attrs, offset_dims=shifted(attrs.offset_dims), index_vector_dim=attrs.index_vector_dim + 1
            )
        return b.emit(x.op, *operands, attrs=attrs, called=x.called, shape=shape)


def _is_thin(dot: Instruction[at.Dot], side: int) -> bool:
    """Whether few rows of this side meet a large matrix."""
    attrs, dims = dot.attrs, dot.operands[side].array.dims
    bound = (
        attrs.rhs_contracting_dims + attrs.rhs_batch_dims
        if side
        else attrs.lhs_contracting_dims + attrs.lhs_batch_dims
    )
    rows = math.prod(dim for axis, dim in enumerate(dims) if axis not in bound)
    matrix = dot.operands[1 - side].array
    most_rows = _MOST_ROWS if matrix.byte_size > _NEAR_BYTES else _MOST_ROWS_NEAR
    return rows <= most_rows and matrix.element_count >= _SMALLEST_MATRIX


def _stack_dot(
    b: Builder, dot: Instruction[at.Dot], operands: Sequence[Instruction], count: int
) -> Instruction:
    attrs, place = dot.attrs, len(dot.attrs.lhs_batch_dims)
    if operands[0] is dot.operands[0]:
        place = operands[0].array.rank - len(attrs.lhs_contracting_dims)
        attrs = replace(
            attrs,
            rhs_contracting_dims=shifted(attrs.rhs_contracting_dims),
            rhs_batch_dims=shifted(attrs.rhs_batch_dims),
        )
    else:
        attrs = replace(
            attrs,
            lhs_contracting_dims=shifted(attrs.lhs_contracting_dims),
            lhs_batch_dims=shifted(attrs.lhs_batch_dims),
        )
    shape = dot.array.with_dims((*dot.array.dims[:place], count, *dot.array.dims[place:]))
    return Operand(b, b.emit(ops.DOT, *operands, attrs=attrs, shape=shape)).move_axis(place, 0).instruction
