"""Rules for copy, convert and the bitcasts. No rounding is ever skipped."""

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import DType, integer_limits
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Shape
from fusel.passes.rewrite import rule

_SIGNIFICANT_BITS = {DType.F32: 24, DType.F64: 53}


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether `wide` has every value of `narrow`."""
    if narrow.is_float:
        return wide in _SIGNIFICANT_BITS and narrow.bits <= wide.bits
    if narrow.is_complex:
        return False
    if wide.is_integer:
        (least, greatest), (low, high) = integer_limits(wide), integer_limits(narrow)
        return least <= low and high <= greatest
    return narrow.bits <= _SIGNIFICANT_BITS.get(wide, 0)


@rule(ops.COPY)
def drop_copy(b: Builder, copy: Instruction) -> Instruction | None:
    """copy(x) -> x, unless it gives a bitcast the layout to read."""
    x = copy.operands[0]
    changes_layout = isinstance(x.shape, Shape) and x.shape.layout != copy.array.layout
    return None if changes_layout and any(user.op is ops.BITCAST for user in copy.users) else x


@rule(ops.CONVERT)
def merge_converts(b: Builder, outer: Instruction) -> Instruction | None:
    """convert(convert(x)) -> convert(x), where the first one loses nothing"""
    inner, last = outer.operands[0], outer.array.dtype
    middle = inner.array.dtype
    if middle is last:
        return inner
    if inner.op is not ops.CONVERT:
        return None
    x = inner.operands[0]
    first = x.array.dtype
    if not _holds(middle, first):
        return None
    # From a float an integer saturates, but from an integer it wraps. Narrow types go by way of wide ones.
    is_direct = first.is_float == middle.is_float and not (first.is_narrow or last.is_narrow)
    return b.convert(x, last) if first is last or is_direct else None


@rule(ops.BITCAST_CONVERT)
def merge_bitcast_converts(b: Builder, outer: Instruction) -> Instruction | None:
    """Casts of one width merge, and one to the same type goes."""
    x = outer.operands[0]
    if x.shape == outer.shape:
        return x
    if x.op is ops.BITCAST_CONVERT and x.operands[0].array.dims == x.array.dims == outer.array.dims:
        return b.emit(ops.BITCAST_CONVERT, x.operands[0], shape=outer.shape)
    return None


@rule(ops.BITCAST)
def merge_bitcasts(b: Builder, outer: Instruction) -> Instruction | None:
    """Row-major bitcasts merge, and one that keeps a real type is a reshape."""
    x, shape = outer.operands[0], outer.array
    if shape.layout is not None or x.array.layout is not None:
        return None
    if x.op is ops.BITCAST:
        return b.emit(ops.BITCAST, x.operands[0], shape=shape)
    if x.shape == shape or (x.array.dtype is shape.dtype and not shape.dtype.is_complex):
        return b.reshape(x, shape.dims)
    return None


RULES = (drop_copy, merge_converts, merge_bitcast_converts, merge_bitcasts)
