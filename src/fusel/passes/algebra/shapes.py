"""Rules for broadcast, iota, reshape, transpose and reverse.

Broadcasts move towards the users. One that these rules leave has its axes in order, adds elements and
has an operand without axes of size 1; other rules count on that. An iota has one axis.
"""

import math
from collections.abc import Iterator

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Dims
from fusel.passes.rewrite import rule

_ELEMENTWISE = [op for op in ops.OPS.values() if op.is_elementwise and not op.calls]


def squeezed(dims: Dims) -> Dims:
    return tuple(size for size in dims if size != 1)


@rule(ops.IOTA)
def shrink_iota(b: Builder, iota: Instruction) -> Instruction | None:
    """iota[m, n] -> broadcast(iota[n]), and iota[1] -> 0"""
    shape, axis = iota.array, iota.attrs.iota_dimension
    if shape.dims[axis] == 1:
        return b.full(shape, 0)
    if shape.rank == 1:
        return None
    return b.broadcast(b.iota(shape.with_dims((shape.dims[axis],)), 0), shape.dims, (axis,))


@rule(ops.BROADCAST)
def normalize_broadcast(b: Builder, broadcast: Instruction) -> Instruction | None:
    x, dims, axes = broadcast.operands[0], broadcast.array.dims, broadcast.attrs.dimensions
    if x.op is ops.BROADCAST:
        return b.broadcast(x.operands[0], dims, [axes[axis] for axis in x.attrs.dimensions])
    if len(axes) > 1 and list(axes) != sorted(axes):
        order = sorted(range(len(axes)), key=axes.__getitem__)
        return b.broadcast(b.transpose(x, order), dims, sorted(axes))
    source = x.array.dims
    if math.prod(source) == math.prod(dims):
        return b.reshape(x, dims)
    if 1 in source:
        kept = [axis for axis, size in zip(axes, source, strict=True) if size != 1]
        return b.broadcast(b.reshape(x, squeezed(source)), dims, kept)
    return None


@rule(ops.RESHAPE)
def merge_reshapes(b: Builder, reshape: Instruction) -> Instruction | None:
    """reshape(reshape(x)) -> reshape(x), and no reshape to the same dims"""
    x, dims = reshape.operands[0], reshape.array.dims
    if x.op is ops.RESHAPE:
        return b.reshape(x.operands[0], dims)
    return x if x.array.dims == dims else None


@rule(ops.RESHAPE)
def reshape_before_broadcast(b: Builder, reshape: Instruction) -> Instruction | None:
    """reshape(broadcast(x)) -> broadcast(reshape(x)), unless an axis of x mingles with an added one"""
    broadcast, dims = reshape.operands[0], reshape.array.dims
    if broadcast.op is not ops.BROADCAST:
        return None
    own = set(broadcast.attrs.dimensions)
    axes: list[int] = []
    for before, after in _regroupings(broadcast.array.dims, dims):
        if own.issuperset(before):
            axes += after
        elif not own.isdisjoint(before):
            return None
    return b.broadcast(b.reshape(broadcast.operands[0], [dims[axis] for axis in axes]), dims, axes)


@rule(ops.RESHAPE)
def squeeze_before_transpose(b: Builder, reshape: Instruction) -> Instruction | None:
    """squeeze(transpose(x)) -> transpose(squeeze(x)), which a dot or another transpose can absorb"""
    transpose = reshape.operands[0]
    if transpose.op is not ops.TRANSPOSE or len(transpose.users) > 1:
        return None
    if reshape.array.dims != squeezed(transpose.array.dims):
        return None
    x = transpose.operands[0]
    order = [axis for axis in transpose.attrs.dimensions if x.array.dims[axis] != 1]
    return b.transpose(b.reshape(x, squeezed(x.array.dims)), [sorted(order).index(axis) for axis in order])


def _regroupings(old: Dims, new: Dims) -> Iterator[tuple[list[int], list[int]]]:
    """The least runs of axes that a reshape turns into each other, without those of size 1."""
    old_axes, new_axes = ((axis for axis, size in enumerate(dims) if size != 1) for dims in (old, new))
    for first in old_axes:
        before, after = [first], []
        have, made = old[first], 1
        while have != made:
            if have < made:
                before.append(next(old_axes))
                have *= old[before[-1]]
            else:
                after.append(next(new_axes))
                made *= new[after[-1]]
        yield before, after


@rule(ops.TRANSPOSE)
def simplify_transpose(b: Builder, transpose: Instruction) -> Instruction | None:
    """Merges into a transpose or a broadcast; one that moves only axes of size 1 is a reshape."""
    x, order, dims = transpose.operands[0], transpose.attrs.dimensions, transpose.array.dims
    if x.op is ops.TRANSPOSE:
        return b.transpose(x.operands[0], [x.attrs.dimensions[axis] for axis in order])
    if x.op is ops.BROADCAST:
        return b.broadcast(x.operands[0], dims, [order.index(axis) for axis in x.attrs.dimensions])
    moved = [axis for axis, size in zip(order, dims, strict=True) if size != 1]
    return b.reshape(x, dims) if moved == sorted(moved) else None


@rule(ops.REVERSE)
def simplify_reverse(b: Builder, reverse: Instruction) -> Instruction | None:
    """Merges with a reverse, moves before a broadcast and skips axes of size 1."""
    x, axes, dims = reverse.operands[0], reverse.attrs.dimensions, reverse.array.dims
    if x.op is ops.REVERSE:
        return b.reverse(x.operands[0], sorted({*axes} ^ {*x.attrs.dimensions}))
    if x.op is ops.BROADCAST:
        own = [index for index, axis in enumerate(x.attrs.dimensions) if axis in axes]
        return b.broadcast(b.reverse(x.operands[0], own), dims, x.attrs.dimensions)
    long = [axis for axis in axes if dims[axis] != 1]
    return None if 0 < len(long) == len(axes) else b.reverse(x, long)


@rule(*_ELEMENTWISE)
def compute_before_broadcast(b: Builder, x: Instruction) -> Instruction | None:
    """f(broadcast(p), broadcast(q)) -> broadcast(f(p, q)), where that is fewer elements"""
    used: set[int] = set()
    for operand in x.operands:
        if operand.op is ops.BROADCAST:
            used.update(operand.attrs.dimensions)
        elif operand.array.dims:
            return None
    if not _keeps_dims(x):
        return None
    dims, axes = x.array.dims, sorted(used)
    small = tuple(dims[axis] for axis in axes)
    if math.prod(small) == math.prod(dims):
        return None
    operands = [
        b.broadcast(each.operands[0], small, [axes.index(axis) for axis in each.attrs.dimensions])
        if each.op is ops.BROADCAST
        else each
        for each in x.operands
    ]
    return b.broadcast(b.emit(x.op, *operands, attrs=x.attrs, shape=x.array.with_dims(small)), dims, axes)


@rule(*_ELEMENTWISE)
def compute_before_unit_axes(b: Builder, x: Instruction) -> Instruction | None:
    """f(reshape(p), reshape(q)) -> reshape(f(p, q)), where the reshapes only add axes of size 1"""
    dims = x.array.dims
    if 1 not in dims or not _keeps_dims(x):
        return None
    small = squeezed(dims)
    for each in x.operands:
        is_padded = each.op is ops.RESHAPE and each.operands[0].array.dims == small
        if not (is_padded or each.op is ops.BROADCAST or each.op is ops.CONSTANT) or not each.array.dims:
            return None
    operands = [b.reshape(each, small) for each in x.operands]
    return b.reshape(b.emit(x.op, *operands, attrs=x.attrs, shape=x.array.with_dims(small)), dims)


def _keeps_dims(x: Instruction) -> bool:
    """A bitcast-convert between widths gains or loses an axis."""
    return x.op is not ops.BITCAST_CONVERT or x.operands[0].array.dims == x.array.dims


RULES = (
    shrink_iota,
    normalize_broadcast,
    merge_reshapes,
    reshape_before_broadcast,
    squeeze_before_transpose,
    simplify_transpose,
    simplify_reverse,
    compute_before_broadcast,
    compute_before_unit_axes,
)
