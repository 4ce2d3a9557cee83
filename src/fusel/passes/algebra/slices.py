"""Rules for slice, pad, concatenate and their dynamic kin. They assume that no array is empty."""

from collections.abc import Sequence

from fusel.analysis.constants import is_same_constant, number_of
from fusel.hlo import ops
from fusel.hlo.attributes import DynamicSlice, Slice
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Dims
from fusel.passes.rewrite import rule

# A slice looks no further down a chain of updates, so that a long chain costs linear time.
_MOST_UPDATES_PASSED = 8


def _take(
    b: Builder, x: Instruction, starts: Sequence[int], sizes: Dims, strides: Sequence[int]
) -> Instruction:
    steps = [stride if size > 1 else 1 for size, stride in zip(sizes, strides, strict=True)]
    limits = [start + (size - 1) * step + 1 for start, size, step in zip(starts, sizes, steps, strict=True)]
    return b.slice(x, starts, limits, steps)


def _take_within(
    b: Builder, view: Instruction, part: Instruction, offsets: Sequence[int]
) -> Instruction | None:
    """The slice `view` taken from `part` instead, which lies at `offsets`, if all of it is in there."""
    attrs: Slice = view.attrs
    starts = [start - offset for start, offset in zip(attrs.starts, offsets, strict=True)]
    for start, size, stride, room in zip(
        starts, view.array.dims, attrs.strides, part.array.dims, strict=True
    ):
        if start < 0 or start + (size - 1) * stride >= room:
            return None
    return _take(b, part, starts, view.array.dims, attrs.strides)


def _misses(attrs: Slice, offsets: Sequence[int], sizes: Dims) -> bool:
    """Whether a slice lies wholly outside a box."""
    spans = zip(attrs.starts, attrs.limits, offsets, sizes, strict=True)
    return any(limit <= offset or offset + size <= start for start, limit, offset, size in spans)


def constant_starts(starts: Sequence[Instruction], dims: Dims, sizes: Dims) -> list[int] | None:
    """Where a dynamic slice or update begins, after clamping."""
    known = []
    for start, room, size in zip(starts, dims, sizes, strict=True):
        if (value := 0 if size == room else number_of(start)) is None:
            return None
        known.append(min(max(value, 0), room - size))
    return known


@rule(ops.SLICE)
def simplify_slice(b: Builder, view: Instruction) -> Instruction | None:
    """Drops a slice of everything, merges two slices, and slices before a broadcast or a reverse."""
    x, attrs, sizes = view.operands[0], view.attrs, view.array.dims
    if x.array.dims == sizes:
        return x
    if x.op is ops.SLICE:
        inner = x.attrs
        starts = [p + q * step for p, q, step in zip(inner.starts, attrs.starts, inner.strides, strict=True)]
        strides = [p * q for p, q in zip(inner.strides, attrs.strides, strict=True)]
        return _take(b, x.operands[0], starts, sizes, strides)
    if x.op is ops.BROADCAST:
        axes = x.attrs.dimensions
        own = ([values[axis] for axis in axes] for values in (attrs.starts, attrs.limits, attrs.strides))
        return b.broadcast(b.slice(x.operands[0], *own), sizes, axes)
    if x.op is ops.REVERSE and len(x.users) == 1:
        starts = list(attrs.starts)
        for axis in x.attrs.dimensions:
            starts[axis] = x.array.dims[axis] - 1 - starts[axis] - (sizes[axis] - 1) * attrs.strides[axis]
        return b.reverse(_take(b, x.operands[0], starts, sizes, attrs.strides), x.attrs.dimensions)
    if x.op is ops.IOTA and attrs.starts == (0,) and attrs.strides == (1,):
        return b.iota(view.array, 0)
    return None


@rule(ops.SLICE)
def slice_one_piece(b: Builder, view: Instruction) -> Instruction | None:
    """slice(concatenate(..., x, ...)) -> slice(x)"""
    whole = view.operands[0]
    if whole.op is not ops.CONCATENATE:
        return None
    (axis,) = whole.attrs.dimensions
    offsets = [0] * whole.array.rank
    for piece in whole.operands:
        end = offsets[axis] + piece.array.dims[axis]
        if view.attrs.starts[axis] < end:
            return _take_within(b, view, piece, offsets)
        offsets[axis] = end
    return None


@rule(ops.SLICE)
def slice_pad(b: Builder, view: Instruction) -> Instruction | None:
    """slice(pad(x, fill)) -> slice(x) or broadcast(fill)"""
    pad = view.operands[0]
    if pad.op is not ops.PAD or any(pad.attrs.interior):
        return None
    x, fill = pad.operands
    if _misses(view.attrs, pad.attrs.low, x.array.dims):
        return b.broadcast(fill, view.array.dims)
    return _take_within(b, view, x, pad.attrs.low)


@rule(ops.SLICE)
def slice_update(b: Builder, view: Instruction) -> Instruction | None:
    """slice(dynamic-update-slice(x, update)) -> slice(update)

    A slice that misses the update does not move to x: the old array would have to outlive the update.
    """
    written = view.operands[0]
    for _ in range(_MOST_UPDATES_PASSED):
        if written.op is not ops.DYNAMIC_UPDATE_SLICE:
            break
        x, update, *starts = written.operands
        if (offsets := constant_starts(starts, x.array.dims, update.array.dims)) is None:
            break
        if not _misses(view.attrs, offsets, update.array.dims):
            return _take_within(b, view, update, offsets)
        written = x
    return None


@rule(ops.DYNAMIC_SLICE)
def simplify_dynamic_slice(b: Builder, view: Instruction) -> Instruction | None:
    """With constant starts it is a slice. It moves before a broadcast, and reads back a fresh update."""
    (x, *starts), sizes = view.operands, view.array.dims
    if (offsets := constant_starts(starts, x.array.dims, sizes)) is not None:
        return _take(b, x, offsets, sizes, (1,) * len(sizes))
    if x.op is ops.BROADCAST:
        axes = x.attrs.dimensions
        attrs = DynamicSlice(tuple(sizes[axis] for axis in axes))
        own = b.emit(ops.DYNAMIC_SLICE, x.operands[0], *(starts[axis] for axis in axes), attrs=attrs)
        return b.broadcast(own, sizes, axes)
    if x.op is ops.DYNAMIC_UPDATE_SLICE and x.operands[2:] == view.operands[1:]:
        return x.operands[1] if x.operands[1].array.dims == sizes else None
    return None


@rule(ops.DYNAMIC_UPDATE_SLICE)
def simplify_update(b: Builder, written: Instruction) -> Instruction | None:
    """An update of everything is the update, and one that writes back what it read changes nothing."""
    x, update, *starts = written.operands
    if update.shape == x.shape:
        return update
    return x if update.op is ops.DYNAMIC_SLICE and update.operands == (x, *starts) else None


@rule(ops.PAD)
def simplify_pad(b: Builder, pad: Instruction) -> Instruction | None:
    """Padding that only removes is a slice. Padding with what is there already merges with it."""
    (x, fill), attrs, dims = pad.operands, pad.attrs, pad.array.dims
    if x.op is ops.BROADCAST and (x.operands[0] is fill or is_same_constant(x.operands[0], fill)):
        return b.broadcast(fill, dims)
    if any(attrs.interior):
        return None
    if all(amount <= 0 for amount in attrs.low + attrs.high):
        return _take(b, x, [-low for low in attrs.low], dims, (1,) * len(dims))
    if (
        x.op is ops.PAD
        and x.operands[1] is fill
        and min(x.attrs.low + x.attrs.high + attrs.low + attrs.high) >= 0
    ):
        low = [p + q for p, q in zip(attrs.low, x.attrs.low, strict=True)]
        high = [p + q for p, q in zip(attrs.high, x.attrs.high, strict=True)]
        return b.pad(x.operands[0], fill, low, high, x.attrs.interior)
    return None


@rule(ops.CONCATENATE)
def simplify_concatenate(b: Builder, whole: Instruction) -> Instruction | None:
    """Absorbs concatenations that nothing else uses, and rejoins neighbouring slices."""
    if _is_absorbed(whole):
        return None  # The outermost takes them all at once; one by one would cost quadratic time.
    (axis,) = whole.attrs.dimensions
    pieces: list[Instruction] = []
    pending = list(reversed(whole.operands))
    while pending:
        piece = pending.pop()
        if _is_absorbed(piece):
            pending += reversed(piece.operands)
        elif pieces and (joined := _rejoin(b, pieces[-1], piece, axis)):
            pieces[-1] = joined
        else:
            pieces.append(piece)
    if pieces[0].op is ops.BROADCAST and all(_is_same_fill(pieces[0], piece) for piece in pieces):
        return b.broadcast(pieces[0].operands[0], whole.array.dims)
    return None if len(pieces) > 1 and tuple(pieces) == whole.operands else b.concatenate(pieces, axis)


def _is_absorbed(x: Instruction) -> bool:
    if x.op is not ops.CONCATENATE or len(x.users) != 1:
        return False
    (user,) = x.users
    return user.op is ops.CONCATENATE and user.attrs == x.attrs and user.operands.count(x) == 1


def _is_same_fill(x: Instruction, y: Instruction) -> bool:
    return y.op is ops.BROADCAST and not y.attrs.dimensions and x.operands == y.operands


def _rejoin(b: Builder, left: Instruction, right: Instruction, axis: int) -> Instruction | None:
    if not (left.op is right.op is ops.SLICE) or left.operands != right.operands:
        return None
    p, q = left.attrs, right.attrs
    following = (*p.starts[:axis], p.limits[axis], *p.starts[axis + 1 :])
    if q.starts != following or p.strides != q.strides or p.strides[axis] != 1:
        return None
    return b.slice(left.operands[0], p.starts, q.limits, p.strides)


RULES = (
    simplify_slice,
    slice_one_piece,
    slice_pad,
    slice_update,
    simplify_dynamic_slice,
    simplify_update,
    simplify_pad,
    simplify_concatenate,
)
