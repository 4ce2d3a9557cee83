"""What elementwise operations compute, where NumPy has no function that agrees with HLO.

Functions take arrays of one element type. They may return a wider type: the caller rounds or wraps.
"""

from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from fusel.hlo.dtype import Array, DType
from fusel.hlo.ops.numerics import bits_of, convert, from_bits, native, sum_to_odd, wide


def multiply(x: Array, y: Array) -> Any:
    return wide(x) * wide(y) if x.dtype.kind == "c" else native(x) * native(y)


def divide(x: Array, y: Array) -> Any:
    """Integers truncate; x / 0 has every bit set, and the lowest integer over -1 is itself."""
    x, y = native(x), native(y)
    if x.dtype.kind == "c":
        return wide(x) / wide(y)
    if x.dtype.kind == "f":
        return x / y
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def remainder(x: Array, y: Array) -> Any:
    """The result has the dividend's sign; an integer modulo 0 is itself."""
    x, y = native(x), native(y)
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def power(x: Array, y: Array) -> Any:
    """A negative power of an integer is 0, unless the base is 1 or -1."""
    if x.dtype.kind == "c":
        return _complex_power(wide(x), wide(y))
    if not DType.of(x.dtype).is_integer:
        return np.power(wide(x), wide(y))
    x, y = native(x), native(y)
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))


def _complex_power(x: Array, y: Array) -> Any:
    """NumPy's, but that a part which is exactly zero never makes a NaN of an infinity: 1 ** inf is 1."""
    logarithm, exponent = np.log(x), np.empty(np.broadcast(x, y).shape, x.dtype)
    (rr, ri), (ir, ii) = (
        [np.where((p == 0) | (q == 0), 0, p * q) for q in (logarithm.real, logarithm.imag)]
        for p in (y.real, y.imag)
    )
    exponent.real, exponent.imag = rr - ii, ri + ir
    usual = np.power(x, y)
    return np.where(np.isnan(usual) & (x != 0), np.exp(exponent), usual)


def maximum(x: Array, y: Array) -> Any:
    """NaN wins, and +0 is above -0."""
    x, y = native(x), native(y)
    if x.dtype.kind != "f":
        return np.maximum(x, y)
    return np.where((x == y) & np.signbit(y), x, np.where(x == y, y, np.maximum(x, y)))


def minimum(x: Array, y: Array) -> Any:
    x, y = native(x), native(y)
    return -maximum(np.asarray(-x), np.asarray(-y)) if x.dtype.kind == "f" else np.minimum(x, y)


def sign(x: Array) -> Any:
    """Zeros keep their sign."""
    if x.dtype.kind == "c":
        x = wide(x)
        return np.where(x == 0, x, x / np.abs(x))
    x = native(x)
    return np.where(x == 0, x, np.sign(x))


def absolute(x: Array) -> Any:
    return np.abs(wide(x) if x.dtype.kind == "c" else native(x))


def round_half_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def logistic(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def erf(x: Array) -> Any:
    from scipy import special

    return special.erf(x.astype(np.float64))


def log_plus_one(x: Array) -> Any:
    if x.dtype.kind != "c":
        return np.log1p(x)
    # NumPy's complex log1p adds the one first, and so loses a small x.
    a, b = x.real, x.imag
    plain = np.log(make_complex(1 + a, b))
    return make_complex(np.where(np.abs(x) < 0.5, np.log1p(a * (2 + a) + b * b) / 2, plain.real), plain.imag)


def make_complex(real: Array, imaginary: Array) -> Array:
    real, imaginary = np.broadcast_arrays(real, imaginary)
    result = real.astype(np.result_type(real, np.complex64))
    result.imag = imaginary
    return result


def fused_multiply_add(x: Array, y: Array, z: Array) -> Any:
    if x.dtype == np.float64:
        return np.vectorize(_fma_by_fractions, [np.float64])(x, y, z)
    return sum_to_odd(np.asarray(wide(x) * wide(y)), wide(z))  # The product is exact in f64.


def _fma_by_fractions(x: float, y: float, z: float) -> float:
    if not (np.isfinite(x) and np.isfinite(y)) or x == 0 or y == 0:
        return x * y + z
    if not np.isfinite(z):
        return z
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    try:
        return float(exact)
    except OverflowError:
        return np.inf if exact > 0 else -np.inf


def multiply_high(x: Array, y: Array) -> Any:
    dtype = DType.of(x.dtype)
    holder = object if dtype.bits == 64 else np.int64 if dtype.is_signed else np.uint64
    x, y = native(x), native(y)
    return np.asarray((x.astype(holder) * y.astype(holder)) >> dtype.bits, x.dtype)


def shift_left(x: Array, count: Array) -> Any:
    """A count is unsigned, and one beyond the width shifts every bit out, as it does in NumPy."""
    return bits_of(x) << bits_of(count)


def shift_right_logical(x: Array, count: Array) -> Any:
    return bits_of(x) >> bits_of(count)


def shift_right_arithmetic(x: Array, count: Array) -> Any:
    width, bits = DType.of(x.dtype).bits, bits_of(x)
    signed = f"i{x.itemsize}"
    spare = 8 * x.itemsize - width
    extended = np.asarray(bits << spare).view(signed) >> spare
    return extended >> np.minimum(bits_of(count), width - 1).astype(signed)


def population_count(x: Array) -> Any:
    return np.bitwise_count(bits_of(x))


def count_leading_zeros(x: Array) -> Any:
    width, bits = DType.of(x.dtype).bits, bits_of(x)
    for step in range(width.bit_length() - 1):
        bits = bits | bits >> (1 << step)
    return width - np.bitwise_count(bits)


def reduce_precision(x: Array, exponent_bits: int, mantissa_bits: int) -> Any:
    """Round the mantissa to nearest even; then overflow to infinity, and flush subnormals to zero."""
    dtype, info = DType.of(x.dtype), ml_dtypes.finfo(x.dtype)
    rounded = x
    if (dropped := info.nmant - mantissa_bits) > 0:
        bits = bits_of(x)
        half_to_even = (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)
        rounded = from_bits((bits + half_to_even) >> dropped << dropped, dtype)
    result = native(rounded)
    if exponent_bits < info.nexp:
        bias = (1 << (exponent_bits - 1)) - 1
        size = np.abs(result)
        size = np.where(size >= 2.0 ** (bias + 1), np.inf, np.where(size < 2.0 ** (1 - bias), 0, size))
        result = np.copysign(size, result)
    return np.where(np.isnan(native(x)), native(x), result)


def stochastic_convert(x: Array, random: Array, dtype: DType) -> Array:
    """Round the magnitude up if `random`, read as a fraction of one, is below its fractional part."""
    size = np.abs(wide(x))
    whole = np.floor(size)
    threshold = np.floor((size - whole) * 2.0 ** DType.of(random.dtype).bits)
    return convert(np.copysign(whole + (native(random).astype(size.dtype) < threshold), wide(x)), dtype)
