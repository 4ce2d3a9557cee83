"""Splits a long reduction into equal blocks and a reduction of their results.

The blocks are work for several threads, and the sum becomes a tree, whose error grows with its depth and not
its length. Block sizes follow from shapes alone, so results do not depend on the number of threads.
"""

import math
from collections.abc import Sequence

from fusel.analysis.reducers import only_picks
from fusel.hlo import ops
from fusel.hlo.attributes import Dimensions, Dot
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Shape
from fusel.loops.reducers import commutative_operations, identity
from fusel.loops.sizes import even_size
from fusel.passes.rewrite import rule

_BLOCK_ELEMENTS = 1 << 15  # Of the operand, for each block.
_FEWEST_TERMS, _MOST_TERMS = 64, 1 << 13  # In a block whose terms are not neighbours in memory.
_FEW_RESULTS = 8
_DOT_BLOCK = 1 << 12
_SMALL_PRODUCT = 64 * 64


@rule(ops.REDUCE)
def split_long_reduce(b: Builder, reduce: Instruction[Dimensions]) -> Instruction | None:
    """reduce(x, z) -> reduce(reduce(blocks of x, identity), z)"""
    count, axes = len(reduce.operands) // 2, sorted(reduce.attrs.dimensions)
    dims = reduce.operands[0].array.dims
    long_axes = [axis for axis in axes if dims[axis] > 1]
    if not long_axes or math.prod(dims) < 2 * _BLOCK_ELEMENTS:
        return None
    axis, length = long_axes[0], math.prod(dims[axis] for axis in axes)
    rows, row_size = math.prod(dims[:axis]), math.prod(dims[axis:])
    terms = min(max(_BLOCK_ELEMENTS * length // row_size, _FEWEST_TERMS), _BLOCK_ELEMENTS)
    terms = terms if length == row_size else min(terms, _MOST_TERMS)
    if length < 4 * terms or (rows >= _FEW_RESULTS and length <= 16 * terms):
        return None
    seeds = _seeds(b, reduce)
    if seeds is None:
        return None
    size = even_size(dims[axis], max(1, terms * dims[axis] // length), 1)
    blocks, left_over = divmod(dims[axis], size)
    place = axis - sum(other < axis for other in axes)  # Of the blocks, among the axes that are kept.

    def partial_results(start: int, blocks: int, size: int) -> list[Instruction]:
        pieces = [b.slice_axis(x, axis, start, start + blocks * size) for x in reduce.operands[:count]]
        pieces = [b.reshape(piece, (*dims[:axis], blocks, size, *dims[axis + 1 :])) for piece in pieces]
        inner = Dimensions(tuple(other + (other >= axis) for other in axes))
        return b.unpack(b.emit(ops.REDUCE, *pieces, *seeds, attrs=inner, called=reduce.called))

    parts = [
        partial_results(0, blocks, size),
        *[partial_results(blocks * size, 1, n) for n in [left_over] if n],
    ]
    joined = [b.concatenate(pieces, place) for pieces in zip(*parts, strict=True)]
    return b.emit(
        ops.REDUCE, *joined, *reduce.operands[count:], attrs=Dimensions((place,)), called=reduce.called
    )


def _seeds(b: Builder, reduce: Instruction) -> Sequence[Instruction] | None:
    """What each block starts from, if the reducer allows blocks: it commutes, or is like argmax."""
    count = len(reduce.operands) // 2
    initial = reduce.operands[count:]
    if operations := commutative_operations(reduce.called[0]):
        return [b.constant(identity(op, z.array.dtype)) for op, z in zip(operations, initial, strict=True)]
    sources = (x.operands[0] if x.op is ops.BROADCAST else x for x in reduce.operands[:count])
    return initial if only_picks(reduce.called[0]) and any(x.op is ops.IOTA for x in sources) else None


@rule(ops.DOT)
def split_long_dot(b: Builder, dot: Instruction[Dot]) -> Instruction | None:
    """dot(x, y) with few results -> reduce(dot(blocks of x, blocks of y), 0)"""
    attrs, shape = dot.attrs, dot.array
    if not attrs.lhs_contracting_dims or shape.element_count > _SMALL_PRODUCT or not shape.dtype.is_float:
        return None
    lengths = [dot.operands[0].array.dims[axis] for axis in attrs.lhs_contracting_dims]
    terms = max(_DOT_BLOCK // 8, _BLOCK_ELEMENTS // shape.element_count)
    if math.prod(lengths) < max(4 * terms, _DOT_BLOCK) or lengths[0] == 1:
        return None
    size = even_size(lengths[0], max(1, terms * lengths[0] // math.prod(lengths)), 1)
    blocks, left_over = divmod(lengths[0], size)
    sides = [
        (attrs.lhs_contracting_dims, attrs.lhs_batch_dims),
        (attrs.rhs_contracting_dims, attrs.rhs_batch_dims),
    ]

    def partial_results(start: int, blocks: int, size: int) -> Instruction:
        pieces, contracting, batch = [], [], []
        for x, ((axis, *others), batch_axes) in zip(dot.operands, sides, strict=True):
            dims = (*x.array.dims[:axis], blocks, size, *x.array.dims[axis + 1 :])
            pieces.append(b.reshape(b.slice_axis(x, axis, start, start + blocks * size), dims))
            contracting.append(tuple(other + (other >= axis) for other in (axis, *others)))
            batch.append((axis, *(other + (other >= axis) for other in batch_axes)))
        return b.emit(
            ops.DOT,
            *pieces,
            attrs=Dot(contracting[0], contracting[1], batch[0], batch[1], attrs.operand_precision),
            shape=shape.with_dims((blocks, *shape.dims)),
        )

    parts = [
        partial_results(0, blocks, size),
        *[partial_results(blocks * size, 1, n) for n in [left_over] if n],
    ]
    return b.reduce(b.concatenate(parts, 0), b.full(Shape(shape.dtype), 0), [0], ops.ADD)


RULES = (split_long_reduce, split_long_dot)
