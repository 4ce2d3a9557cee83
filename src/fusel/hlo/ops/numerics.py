"""Conversion between element types with a single rounding, and the bits of elements.

Everything here expects NumPy's floating-point warnings to be off, as they are in the interpreter.
"""

from typing import Any

import numpy as np

from fusel.hlo.dtype import Array, DType, integer_limits

# These have one NaN, with the bits that -0 would have. In the total order it comes last.
WITH_UNSIGNED_NAN = (DType.F8E4M3FNUZ, DType.F8E4M3B11FNUZ, DType.F8E5M2FNUZ)

_HOLDERS = {
    dtype.numpy: np.float64 if dtype.is_float else np.int8 if dtype.is_signed else np.uint8
    for dtype in DType
    if dtype.is_narrow
}


def native(x: Array) -> Array:
    """The same numbers, in a type that NumPy itself computes in."""
    return x.astype(_HOLDERS[x.dtype]) if x.dtype in _HOLDERS else x


def wide_type(dtype: DType) -> type[np.generic]:
    """A type with more precision than the floating-point or complex `dtype`, where the machine has one."""
    if dtype.is_complex:
        return np.clongdouble if dtype is DType.C128 else np.complex128
    return np.longdouble if dtype is DType.F64 else np.float64


def wide(x: Array) -> Array:
    return x.astype(wide_type(DType.of(x.dtype)))


def bits_of(x: Array) -> Array:
    """The bits of each real element, as an unsigned integer."""
    dtype = DType.of(x.dtype)
    bits = x.view(f"u{dtype.byte_size}")
    return bits if dtype.bits >= 8 else np.asarray(bits & np.uint8((1 << dtype.bits) - 1))


def from_bits(bits: Any, dtype: DType) -> Array:
    """The real elements that the low bits of the integers `bits` spell."""
    unmasked = np.asarray(bits).astype(f"u{dtype.byte_size}").view(dtype.numpy)
    return np.asarray(bits_of(unmasked).view(dtype.numpy))


def order_key(x: Array) -> Array:
    """Unsigned integers in the total order of the real `x`: -NaN < -inf < -0 < +0 < inf < NaN."""
    dtype, bits = DType.of(x.dtype), bits_of(x)
    if dtype is DType.F8E8M0FNU or not (dtype.is_float or dtype.is_signed):
        return bits
    sign = bits.dtype.type(1 << (dtype.bits - 1))
    if dtype.is_signed:
        return np.asarray(bits ^ sign)
    if dtype in WITH_UNSIGNED_NAN:
        return np.asarray(np.where(bits > sign, ~bits, np.where(bits == sign, 0xFF, bits + (sign - 1))))
    return np.asarray(np.where(bits & sign, ~bits & (sign - 1), bits | sign))


def round_to_odd(nearest: Array, error: Array) -> Array:
    """Of the two floats around `nearest + error`, the one whose last bit is set.

    Rounding that again, to a type at least two bits shorter, equals rounding the exact value once.
    """
    is_even = nearest.view(f"u{nearest.itemsize}") & 1 == 0
    toward = np.where(error > 0, np.inf, -np.inf).astype(nearest.dtype)
    return np.where(is_even & (np.abs(error) > 0), np.nextafter(nearest, toward), nearest)


def convert(value: Any, dtype: DType) -> Array:
    """`value` as `dtype`. Floats round to nearest even, integers wrap, and float to integer saturates."""
    x = np.asarray(value)
    if x.dtype == dtype.numpy:
        return x
    x = native(x)
    if dtype is DType.PRED:
        return np.asarray(x != 0)
    if x.dtype.kind == "c" and not dtype.is_complex:
        x = x.real
    if dtype.is_integer:
        return _saturate(x, dtype) if x.dtype.kind == "f" else from_bits(x, dtype)
    if dtype.is_narrow and x.dtype != np.float32:
        # ml_dtypes converts by way of f32, which would round twice.
        x = x if x.dtype.kind == "f" else _integers_to_odd(x)
        nearest = x.astype(np.float32)
        x = round_to_odd(nearest, x - nearest)
    return x.astype(dtype.numpy)


def _saturate(x: Array, dtype: DType) -> Array:
    low, high = integer_limits(dtype)
    holder = np.int64 if dtype.is_signed else np.uint64
    too_low, too_high = x <= float(low), x >= float(high + 1)
    truncated = np.where(too_low | too_high | np.isnan(x), 0, x).astype(holder)
    return from_bits(np.where(too_low, holder(low), np.where(too_high, holder(high), truncated)), dtype)


def _integers_to_odd(x: Array) -> Array:
    if x.itemsize < 8:
        return x.astype(np.float64)
    low = (x & 0xFFFFFFFF).astype(np.float64)
    high = (x >> 32).astype(np.float64) * 2.0**32
    return sum_to_odd(np.asarray(high), np.asarray(low))


def sum_to_odd(a: Array, b: Array) -> Array:
    """a + b rounded to odd, by Knuth's exact error of a sum."""
    total = np.asarray(a + b)
    b_part = total - a
    return round_to_odd(total, (a - (total - b_part)) + (b - b_part))
