"""Makes concatenations where they give better loops, and splits those that would give too many."""

import math

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Instruction
from fusel.passes.algebra.slices import constant_starts
from fusel.passes.rewrite import rule

_LEAST_SHARE = 0.7
_FEWEST_ELEMENTS = 256
_MOST_PIECES = 64
_LONG_RUN = 64  # Neighbouring elements of a piece. Shorter ones are quicker in parts, as whole rows.


@rule(ops.DYNAMIC_UPDATE_SLICE)
def rebuild_updated_array(b: Builder, updated: Instruction) -> Instruction | None:
    """dynamic-update-slice(x, u, constants) -> concatenate(border of x, u, border of x), axis by axis

    For an update of nearly all of x. In place, a stencil would have to be stored first, and then copied over
    the values that it was made from.
    """
    x, inner, *starts = updated.operands
    dims, sizes = x.array.dims, inner.array.dims
    if inner.array.element_count < max(_FEWEST_ELEMENTS, _LEAST_SHARE * x.array.element_count):
        return None
    corner = constant_starts(starts, dims, sizes)
    if corner is None:
        return None
    limits = [start + size for start, size in zip(corner, sizes, strict=True)]
    for axis in reversed(range(len(dims))):
        band = b.slice(x, [*corner[:axis], *[0] * len(dims[axis:])], [*limits[:axis], *dims[axis:]])
        before = [b.slice_axis(band, axis, 0, corner[axis])] if corner[axis] else []
        after = [b.slice_axis(band, axis, limits[axis], dims[axis])] if limits[axis] < dims[axis] else []
        inner = b.concatenate([*before, inner, *after], axis)
    return inner


@rule(ops.CONCATENATE)
def split_wide_concatenate(b: Builder, joined: Instruction) -> Instruction | None:
    """concatenate(very many) -> concatenate(concatenate(some), ...), whose equal parts compile once

    A part costs one more copy. So just past the limit most long pieces stay as they are, and then ever fewer.
    """
    pieces, (axis,) = joined.operands, joined.attrs.dimensions
    if len(pieces) <= _MOST_PIECES:
        return None
    step = _MOST_PIECES // 2
    run = math.prod(joined.array.dims[axis:]) // len(pieces)
    kept = max(0, 2 * _MOST_PIECES - len(pieces)) if run >= _LONG_RUN else 0
    parts = [b.concatenate(pieces[at : at + step], axis) for at in range(kept, len(pieces), step)]
    return b.concatenate([*pieces[:kept], *parts], axis)


RULES = (rebuild_updated_array, split_wide_concatenate)
