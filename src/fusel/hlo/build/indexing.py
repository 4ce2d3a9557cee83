"""Reading and writing at computed positions.

As everywhere in HLO, a read clamps a position that is out of range, and a scatter drops its update.
"""

import math
from collections.abc import Mapping, Sequence

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.operand import Combine, Operand, require, scalar_function
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.ops.checks import INTEGERS
from fusel.hlo.shape import Dims, Shape


def overwrite(old: Operand, new: Operand) -> Operand:
    return new


def flatten(b: Builder, x: Instruction) -> Instruction:
    return b.reshape(x, (x.array.element_count,))


def positions(b: Builder, dims: Dims, dtype: DType = DType.S64) -> Instruction:
    """Each element's row-major position."""
    return b.reshape(b.iota(Shape(dtype, (Shape(dtype, dims).element_count,)), 0), dims)


def starts_at(b: Builder, rank: int, starts: Mapping[int, Instruction]) -> list[Instruction]:
    """A dynamic slice's start along each axis; zero where none is given."""
    zero = b.full(next((x.array for x in starts.values()), Shape(DType.S32)), 0)
    return [starts.get(axis, zero) for axis in range(rank)]


def read_at(b: Builder, x: Instruction, index: Instruction, axis: int = 0) -> Instruction:
    """x[..., index, ...]"""
    before, after = x.array.dims[:axis], x.array.dims[axis + 1 :]
    attrs = at.DynamicSlice((*before, 1, *after))
    piece = b.emit(ops.DYNAMIC_SLICE, x, *starts_at(b, x.array.rank, {axis: index}), attrs=attrs)
    return b.reshape(piece, before + after)


def write_at(
    b: Builder, x: Instruction, index: Instruction, value: Instruction, axis: int = 0
) -> Instruction:
    """x with x[..., index, ...] = value"""
    piece = b.reshape(value, (*x.array.dims[:axis], 1, *x.array.dims[axis + 1 :]))
    return b.emit(ops.DYNAMIC_UPDATE_SLICE, x, piece, *starts_at(b, x.array.rank, {axis: index}))


def gather(x: Operand, indices: Operand, axis: int, batch_rank: int = 0) -> Operand:
    """NumPy's take, separately for each position in the first `batch_rank` axes of both arrays."""
    batch, picked = tuple(range(batch_rank)), indices.of_types(INTEGERS).dims[batch_rank:]
    fits = batch_rank <= axis and x.dims[:batch_rank] == indices.dims[:batch_rank]
    require(fits, f"{x} and {indices} do not share {batch_rank} batch axes before axis {axis}")
    dims = x.dims[:axis] + picked + x.dims[axis + 1 :]
    if 0 in dims:
        return x.like(0).broadcast(dims)
    require(x.dims[axis], f"axis {axis} of {x} has no element to gather")
    attrs = at.Gather(
        offset_dims=(*range(batch_rank, axis), *range(axis + len(picked), len(dims))),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        index_vector_dim=indices.rank,
        slice_sizes=tuple(1 if each in (*batch, axis) else size for each, size in enumerate(x.dims)),
        operand_batching_dims=batch,
        start_indices_batching_dims=batch,
    )
    return x.beside(x.b.emit(ops.GATHER, x.instruction, indices.instruction, attrs=attrs))


def _index_depth(x: Operand, indices: Operand) -> int:
    depth = indices.of_types(INTEGERS).of_rank(1, math.inf).dims[-1]
    require(depth <= x.rank, f"the indices {indices} have more components than {x} has axes")
    return depth


def gather_nd(x: Operand, indices: Operand) -> Operand:
    """The last axis of `indices` holds positions in the first axes of `x`."""
    depth = _index_depth(x, indices)
    dims, indexed = indices.dims[:-1] + x.dims[depth:], tuple(range(depth))
    if not depth or 0 in dims:
        return (x.like(0) if depth else x).broadcast(dims)
    offsets = tuple(range(indices.rank - 1, len(dims)))
    attrs = at.Gather(offsets, indexed, indexed, indices.rank - 1, (1,) * depth + x.dims[depth:])
    return x.beside(x.b.emit(ops.GATHER, x.instruction, indices.instruction, attrs=attrs))


def scatter_nd(x: Operand, indices: Operand, updates: Operand, combine: Combine | Computation) -> Operand:
    """The reverse of `gather_nd`: for each update in turn, element = combine(element, update)."""
    depth = _index_depth(x, indices)
    updates.of_dims(indices.dims[:-1] + x.dims[depth:])
    if not depth:
        first = indices.like(0).broadcast((*indices.dims[:-1], 1))
        return scatter_nd(x.insert_axis(0), first, updates, combine).reshape(x.dims)
    indexed = tuple(range(depth))
    attrs = at.Scatter(tuple(range(indices.rank - 1, updates.rank)), indexed, indexed, indices.rank - 1)
    operands = (array.instruction for array in (x, indices, updates))
    called = combine if isinstance(combine, Computation) else scalar_function([x.dtype] * 2, combine)
    return x.beside(x.b.emit(ops.SCATTER, *operands, attrs=attrs, called=[called]))


def scatter_rows(x: Operand, rows: Operand, updates: Operand, combine: Combine | Computation) -> Operand:
    """A scalar update stands for all."""
    if not updates.rank:
        updates = updates.broadcast(rows.dims + x.dims[1:])
    return scatter_nd(x, rows.insert_axis(rows.rank), updates, combine)


def scatter_operands(x: Instruction) -> tuple[Sequence[Instruction], Instruction, Sequence[Instruction]]:
    """A scatter's arrays, its indices and its updates."""
    count = len(x.operands) // 2
    return x.operands[:count], x.operands[count], x.operands[count + 1 :]
