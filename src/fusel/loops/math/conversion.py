"""Conversion between all real element types, with one rounding and no call to a support library.

Floats round to nearest even, integers wrap, and a float saturates as an integer, with NaN as 0. A narrow
float overflows to infinity, or else to NaN, or else to its largest number, as in ml_dtypes.
"""

import math
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from fusel.hlo.dtype import DType
from fusel.loops.elements import compute_type
from fusel.loops.math.exact import round_off
from fusel.loops.math.floats import absolute, at_least, at_most, format_of, from_bits, select, to_bits
from fusel.native.types import F32, F64, S32, U8, U16, U32, U64, Kind, machine_type
from fusel.native.value import Value

_F16 = machine_type(Kind.FLOAT, 16, 1)


@dataclass(frozen=True)
class _NarrowFormat:
    """A signed float of under 32 bits. Codes are bit patterns without the sign."""

    sign_bit: int
    mantissa_bits: int
    least_exponent: int  # Of a normal number.
    largest: int
    overflow: int
    nan: int
    has_infinity: bool

    @property
    def has_nan(self) -> bool:
        return self.overflow != self.largest

    @property
    def has_negative_zero(self) -> bool:
        return self.overflow != self.sign_bit


@cache
def _narrow_format(dtype: DType) -> _NarrowFormat:
    info = ml_dtypes.finfo(dtype.numpy)
    with np.errstate(all="ignore"):
        special = np.array([info.max, math.inf, math.nan], np.float32).astype(dtype.numpy)
    largest, overflow, nan = special.view(f"u{dtype.byte_size}").tolist()
    has_infinity = math.isinf(special[1])
    return _NarrowFormat(1 << (dtype.bits - 1), info.nmant, info.minexp, largest, overflow, nan, has_infinity)


def _converts_f16(x: Value) -> bool:
    target = x.function.unit.target
    return target.has("f16c") or not target.is_x86


def _widen_float(x: Value, dtype: DType) -> Value:
    if dtype is DType.BF16:
        return from_bits(x.to(U32) << 16)
    if dtype is DType.F16 and _converts_f16(x):
        return x.bitcast(_F16).to(F32)
    bits = x.to(S32)
    if dtype is DType.F8E8M0FNU:
        return select(bits.eq(0), 2.0**-127, select(bits.eq(255), math.nan, from_bits(bits << 23)))
    narrow = _narrow_format(dtype)
    code = bits & (narrow.sign_bit - 1)
    normal = from_bits((code << (23 - narrow.mantissa_bits)) + ((126 + narrow.least_exponent) << 23))
    subnormal = code.to(F32) * 2.0 ** (narrow.least_exponent - narrow.mantissa_bits)
    size = select(code < (1 << narrow.mantissa_bits), subnormal, normal)
    if narrow.has_nan:
        size = select(
            code > narrow.largest if narrow.has_negative_zero else bits.eq(narrow.nan), math.nan, size
        )
    if narrow.has_infinity:
        size = select(code.eq(narrow.overflow), math.inf, size)
    return from_bits(to_bits(size) | ((bits & narrow.sign_bit) << (32 - dtype.bits)))


def _to_odd_f32(x: Value) -> Value:
    """Of the two f32 around an f64, the one whose last bit is set: rounding that again rounds only once."""
    nearest = x.to(F32)
    size, nearest_size = absolute(x), absolute(nearest.to(F64))
    truncated = to_bits(nearest) - (nearest_size > size).to(S32)
    return from_bits(truncated | nearest_size.ne(size).to(S32))


def _to_odd_f64(x: Value) -> Value:
    """An integer as an f64. Bits that do not fit leave a trace in the last one that does."""
    if x.type.bits < 64:
        return x.to(F64)
    is_long = (x + (1 << 53)).to(U64) >= 1 << 54 if x.type.is_signed else x >= 1 << 53
    return select(is_long, (x | ((x & 0x7FF) + 0x7FF)) & ~0x7FF, x).to(F64)


def exact_to_bf16(x: Value) -> Value:
    return (x.bitcast(U32) >> 16).to(U16)


def quiet_to_bf16(x: Value, is_number: Value) -> Value:
    """For an x that is no signalling NaN. Half a place is added, but not to a tie above an even number."""
    bits = to_bits(x)
    return exact_to_bf16(select((bits & 0x17FFF).ne(0) & is_number, bits + 0x8000, bits))


def _narrow_float(x: Value, dtype: DType) -> Value:
    bits = to_bits(x)
    if dtype is DType.BF16:
        return quiet_to_bf16(from_bits(select(x.ne(x), bits | 0x400000, bits)), x.eq(x))
    if dtype is DType.F16 and _converts_f16(x):
        return x.to(_F16).bitcast(U16)
    if dtype is DType.F8E8M0FNU:  # Powers of two alone, with ties rounded up.
        code = select(x < 1.5 * 2.0**-127, 0, (bits + (1 << 22)) >> 23)
        return select(x > 0, code, 255).to(U8)
    narrow, size = _narrow_format(dtype), absolute(x)
    dropped = 23 - narrow.mantissa_bits
    normal = round_off(to_bits(size) - ((126 + narrow.least_exponent) << 23), dropped) >> dropped
    rounder = 2.0 ** (narrow.least_exponent + dropped)  # Its last place is the narrow type's least number.
    subnormal = to_bits(size + rounder) - format_of(x).encode(rounder)
    code = x.function.minimum(select(size < 2.0**narrow.least_exponent, subnormal, normal), narrow.overflow)
    sign = (bits >> 31) & narrow.sign_bit
    if not narrow.has_negative_zero:
        sign = select(code.eq(0), 0, sign)
    nan = sign | narrow.nan if narrow.has_nan else sign ^ narrow.nan
    return select(x.ne(x), nan, code | sign).to(compute_type(dtype))


def _saturate(x: Value, dtype: DType) -> Value:
    low, limit = (
        (-(1 << (dtype.bits - 1)), 1 << (dtype.bits - 1)) if dtype.is_signed else (0, 1 << dtype.bits)
    )
    x = at_least(select(x.ne(x), 0, x), low) if dtype.is_signed else x.function.maximum(x, 0)
    if dtype.bits < 32:
        return at_most(x, limit - 1).to(S32)
    return select(x >= limit, limit - 1, x.to(compute_type(dtype)))


def _widen(x: Value, dtype: DType) -> Value:
    """The same number, in a type that the machine computes in."""
    if not dtype.is_narrow:
        return x
    if dtype.is_float:
        return _widen_float(x, dtype)
    spare = 32 - dtype.bits  # Few machines can shift bytes.
    return (x.to(U32).bitcast(S32 if dtype.is_signed else U32) << spare) >> spare


def convert(x: Value, source: DType, dtype: DType) -> Value:
    if source is dtype:
        return x
    x = _widen(x, source)
    if dtype.is_integer:
        x = (_saturate(x, dtype) if x.type.is_float else x).to(compute_type(dtype))
        return x & ((1 << dtype.bits) - 1) if dtype.is_narrow else x
    if not dtype.is_narrow:
        return x.to(compute_type(dtype))
    if not x.type.is_float:
        x = x.to(F32) if x.type.bits <= 16 else _to_odd_f64(x)
    return _narrow_float(x if x.type.scalar is F32 else _to_odd_f32(x), dtype)


def stochastic_convert(x: Value, random: Value, source: DType, dtype: DType) -> Value:
    """Round the size up if `random`, read as a fraction of one, is below its fractional part."""
    f = x.function
    x = _widen(x, source).to(F64)
    whole = f.intrinsic("floor", absolute(x))
    threshold = _saturate((absolute(x) - whole) * 2.0**source.bits, DType.U64)
    return convert(f.intrinsic("copysign", whole + (random.to(U64) < threshold).to(F64), x), DType.F64, dtype)
