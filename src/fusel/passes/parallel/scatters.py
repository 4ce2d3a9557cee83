"""Shares a long scatter between threads: each block of its updates goes to an array of its own.

The arrays are then combined in order. Their number follows from shapes alone, so results do not depend on
the number of threads.
"""

from dataclasses import replace

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Instruction
from fusel.loops.machine import Multicore
from fusel.loops.reducers import commutative_operations, identity
from fusel.loops.sizes import power_of_two_floor
from fusel.passes.rewrite import Rule

_MOST_BLOCKS = 64
_UPDATES_PER_ELEMENT = 2  # In a block. Clearing and combining an element costs far less than an update.
_UPDATE_CYCLES = 4


def split_scatters(machine: Multicore) -> Rule:
    def split_long_scatter(b: Builder, scatter: Instruction[at.Scatter]) -> Instruction | None:
        """scatter(x, i, u) -> combine(x, reduce(scatter(identities, blocks of i, blocks of u)))"""
        if len(scatter.operands) != 3 or not (operations := commutative_operations(scatter.called[0])):
            return None
        (op,), (x, indices, updates), attrs = operations, scatter.operands, scatter.attrs
        if (
            attrs.input_batching_dims
            or not x.shape.byte_size
            or (op is ops.MULTIPLY and x.array.dtype.is_float)
        ):
            return None
        pairs = zip(
            (axis for axis in range(indices.array.rank) if axis != attrs.index_vector_dim),
            (axis for axis in range(updates.array.rank) if axis not in attrs.update_window_dims),
            strict=True,
        )
        index_axis, update_axis = max(pairs, key=lambda pair: indices.array.dims[pair[0]], default=(-1, -1))
        if index_axis < 0:
            return None
        length, count = indices.array.dims[index_axis], updates.array.element_count
        # Rows are updated a vector at a time, which is about as quick as clearing them.
        width = min(count // max(1, indices.array.element_count), machine.lanes) or 1
        most = min(
            count // (x.array.element_count * _UPDATES_PER_ELEMENT * min(width, 8)),
            int(count // width * _UPDATE_CYCLES / machine.parallel_cycles),
            length // 16,
        )
        if most < 2:
            return None
        blocks = power_of_two_floor(min(most, _MOST_BLOCKS))
        size = length // blocks

        def in_blocks(y: Instruction, axis: int) -> Instruction:
            dims = (*y.array.dims[:axis], blocks, size, *y.array.dims[axis + 1 :])
            return b.reshape(b.slice_axis(y, axis, 0, blocks * size), dims)

        batched = replace(
            attrs,
            update_window_dims=tuple(axis + (axis > update_axis) for axis in attrs.update_window_dims),
            inserted_window_dims=tuple(axis + 1 for axis in attrs.inserted_window_dims),
            scatter_dims_to_operand_dims=tuple(axis + 1 for axis in attrs.scatter_dims_to_operand_dims),
            index_vector_dim=attrs.index_vector_dim + (attrs.index_vector_dim > index_axis),
            input_batching_dims=(0,),
            scatter_indices_batching_dims=(index_axis,),
        )
        seed = b.constant(identity(op, x.array.dtype))
        operands = (
            b.broadcast(seed, (blocks, *x.array.dims)),
            in_blocks(indices, index_axis),
            in_blocks(updates, update_axis),
        )
        parts = b.emit(ops.SCATTER, *operands, attrs=batched, called=scatter.called)
        total = b.emit(op, x, b.reduce(parts, seed, [0], op))
        if length == blocks * size:
            return total
        rest = (
            b.slice_axis(y, axis, blocks * size, length)
            for y, axis in ((indices, index_axis), (updates, update_axis))
        )
        return b.emit(ops.SCATTER, total, *rest, attrs=attrs, called=scatter.called)

    return Rule((ops.SCATTER,), split_long_scatter)
