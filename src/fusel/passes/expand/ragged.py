"""`ragged-dot` as a loop over its groups, and within each over as many blocks of rows as the group has."""

from collections.abc import Sequence

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.control import repeat
from fusel.hlo.build.formula import Term, where
from fusel.hlo.build.indexing import read_at, write_at
from fusel.hlo.build.operand import Operand
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.hlo.ops.checks import other_axes
from fusel.hlo.shape import Shape
from fusel.passes.expand.plain_forms import accumulator_type
from fusel.passes.rewrite import rule

# A block has as many rows as the average group. Fewer would reuse the weights too little, and more would
# mostly be masked out at the group's end.
_FEWEST_ROWS, _MOST_ROWS = 4, 128


@rule(ops.RAGGED_DOT)
def multiply_group_by_group(b: Builder, instruction: Instruction[at.RaggedDot]) -> Instruction:
    attrs, (lhs, rhs, sizes) = instruction.attrs, instruction.operands
    if attrs.lhs_ragged_dims[0] in attrs.lhs_batch_dims:
        return b.emit(ops.DOT, lhs, rhs, attrs=_Groups(instruction).dot, shape=instruction.shape)
    total = b.full(instruction.array.with_dtype(accumulator_type(instruction)), 0)
    if all(x.array.element_count for x in instruction.operands):
        sizes = b.convert(sizes, DType.S64)
        limits = Operand(b, sizes).scan(sizes.array.rank - 1).instruction
        starts = b.emit(ops.SUBTRACT, limits, sizes)
        state = [total, lhs, rhs, starts, limits]
        total = repeat(b, sizes.array.dims[-1], state, _Groups(instruction).add_group)[0]
    return b.convert(total, instruction.array.dtype)


class _Groups:
    def __init__(self, instruction: Instruction[at.RaggedDot]) -> None:
        attrs, (lhs, rhs, sizes) = instruction.attrs, instruction.operands
        [self.axis], batch, summed = attrs.lhs_ragged_dims, attrs.lhs_batch_dims, attrs.lhs_contracting_dims
        in_group = other_axes(rhs.array.rank, attrs.rhs_group_dims).index
        right_summed, right_batch = (
            tuple(map(in_group, axes)) for axes in (attrs.rhs_contracting_dims, attrs.rhs_batch_dims)
        )
        self.dot = at.Dot(summed, right_summed, batch, right_batch, attrs.operand_precision)
        self.group_axes = attrs.rhs_group_dims
        # The leading axes of the sizes are those of the left operand that come before the ragged one.
        inner = summed if self.axis in summed else other_axes(lhs.array.rank, batch + summed)
        self.leading = (batch + inner)[: (batch + inner + (self.axis,)).index(self.axis) + 1]
        self.length = lhs.array.dims[self.axis]
        average = max(1, -(-self.length // max(1, sizes.array.dims[-1])))
        self.rows = min(self.length, max(_FEWEST_ROWS, -(-average // -(-average // _MOST_ROWS))))

    def add_group(self, b: Builder, group: Instruction, state: list[Instruction]) -> list[Instruction]:
        total, lhs, rhs, *bounds = state
        starts, limits = (read_at(b, x, group, x.array.rank - 1) for x in bounds)
        # Where the sizes vary along other axes, the blocks cover the group's rows at all their positions.
        first, last = (
            Term(b, b.reduce(x, b.full(Shape(DType.S64), seed), range(x.array.rank), op))
            .apply(ops.MAXIMUM, 0)
            .apply(ops.MINIMUM, self.length)
            for x, seed, op in ((starts, self.length, ops.MINIMUM), (limits, 0, ops.MAXIMUM))
        )
        count = (last - first + (self.rows - 1)) / self.rows
        state = [total, lhs, rhs, starts, limits, first.instruction, group]
        return repeat(b, count.instruction, state, self._add_block)[:1]

    def _add_block(self, b: Builder, number: Instruction, state: list[Instruction]) -> list[Instruction]:
        total, lhs, rhs, starts, limits, first, group = state
        wanted = Term(b, first) + Term(b, number) * self.rows
        start = wanted.apply(ops.MINIMUM, self.length - self.rows).instruction

        def corner(x: Instruction, axis: int) -> list[Instruction]:
            return [start if each == axis else b.full(start.array, 0) for each in range(x.array.rank)]

        def block(x: Instruction, axis: int) -> Instruction:
            dims = (*x.array.dims[:axis], self.rows, *x.array.dims[axis + 1 :])
            return b.emit(ops.DYNAMIC_SLICE, x, *corner(x, axis), attrs=at.DynamicSlice(dims))

        def masked(x: Instruction, axes: Sequence[int]) -> Instruction:
            """Zero outside the group. `axes` are those that the sizes vary along, and then the ragged one."""
            dims, varying = x.array.dims, axes[: starts.array.rank]
            place = Term(b, b.iota(Shape(DType.S64, dims), axes[-1])) + Term(b, b.broadcast(start, dims))
            low, high = (Term(b, b.broadcast(bound, dims, varying)) for bound in (starts, limits))
            is_new = place >= Term(b, b.broadcast(wanted.instruction, dims))
            return where(is_new & (place >= low) & (place < high), Term(b, x), 0).instruction

        left = block(lhs, self.axis)
        if self.group_axes:
            part = b.emit(
                ops.DOT, left, read_at(b, rhs, group, self.group_axes[0]), attrs=self.dot, shape=total.shape
            )
            axis = len(self.leading) - 1
            added = b.emit(ops.ADD, block(total, axis), masked(part, range(axis + 1)))
            return [b.emit(ops.DYNAMIC_UPDATE_SLICE, total, added, *corner(total, axis))]
        dot = self.dot
        paired = dict(
            zip(
                dot.lhs_batch_dims + dot.lhs_contracting_dims,
                dot.rhs_batch_dims + dot.rhs_contracting_dims,
                strict=True,
            )
        )
        right = masked(block(rhs, paired[self.axis]), [paired[axis] for axis in self.leading])
        part = b.emit(ops.DOT, masked(left, self.leading), right, attrs=dot, shape=total.shape)
        return [write_at(b, total, group, b.emit(ops.ADD, read_at(b, total, group, 0), part))]
