"""The contents of `dense<...>` as NumPy arrays. A splat of any size is a view of one element."""

import re
import sys

import numpy as np

from fusel.errors import ParseError
from fusel.hlo.dtype import Array, DType
from fusel.hlo.ops.numerics import convert
from fusel.hlo.shape import Shape

_ELEMENT = re.compile(r"[^\s,\[\]()]++")
_COMMENT = re.compile(r"//[^\n]*+")
_TRUTH = {"true": 1, "false": 0, "1": 1, "0": 0, "-1": 1}


def dense_array(body: str, shape: Shape) -> Array:
    """The array written as `body`: one element for all, nested lists, or a string of bytes."""
    body = _COMMENT.sub("", body).strip()
    if body.startswith('"'):
        return array_from_hex(body.strip('"'), shape)
    words = _ELEMENT.findall(body)
    if not words and shape.element_count == 0:
        return np.empty(shape.dims, shape.dtype.numpy)
    is_splat = not body.startswith("[")
    _check_brackets(body, len(words), shape.with_dims(()) if is_splat else shape)
    values = elements(words, shape.dtype)
    return _splat(values, shape) if is_splat else values.reshape(shape.dims)


def array_from_hex(text: str, shape: Shape, header_bytes: int = 0) -> Array:
    """The array whose little-endian bytes, or whose one element's, follow `0x` and a header."""
    try:
        if not text.startswith("0x"):
            raise ValueError
        data = np.frombuffer(bytes.fromhex(text[2 + 2 * header_bytes :]), np.uint8)
    except ValueError:
        raise ParseError("the bytes of a constant must be '0x' and pairs of hexadecimal digits") from None
    return array_from_bytes(data, shape)


def array_from_bytes(data: Array, shape: Shape) -> Array:
    """From bytes as MLIR holds them, of which it is a view where it can be."""
    dtype, count = shape.dtype, shape.element_count
    if dtype is DType.PRED:
        data = _truth_bytes(data, count)
    elif dtype.bits < 8 and data.max(initial=0) >> dtype.bits:
        data = data & np.uint8(2**dtype.bits - 1)
    if data.size not in (shape.byte_size, dtype.byte_size):
        raise ParseError(f"a constant of type {shape} has {shape.byte_size} bytes, but {data.size} are given")
    values = data.view(dtype.numpy)
    if sys.byteorder == "big":
        values = values.byteswap()
    return values.reshape(shape.dims) if values.size == count else _splat(values, shape)


def elements(words: list[str], dtype: DType) -> Array:
    """A flat array of the numbers written in `words`; a complex element takes two."""
    if dtype.is_complex:
        return _floats(words, dtype.real).view(dtype.numpy)
    if dtype.is_float:
        return _floats(words, dtype)
    if dtype is DType.PRED:
        for word in words:
            if word not in _TRUTH:
                raise ParseError(f"'{word}' is neither true nor false")
        return np.array([_TRUTH[word] for word in words], np.bool_)
    # MLIR's signless integers may be written as signed or as unsigned.
    return _from_bits([_integer(word, dtype, may_be_negative=dtype.is_signed) for word in words], dtype)


def _splat(element: Array, shape: Shape) -> Array:
    scalar = element.reshape(())
    return np.broadcast_to(scalar, shape.dims) if shape.dims else scalar


def _truth_bytes(data: Array, count: int) -> Array:
    """One byte for each truth value. Older releases of MLIR pack eight in a byte."""
    is_splat = data.size == 1 and data[0] in (0, 255)
    if data.size == (count + 7) // 8 and data.size != count and not is_splat:
        return np.unpackbits(data, count=count, bitorder="little")
    return data if data.max(initial=0) <= 1 else data.astype(np.bool_).view(np.uint8)


def _check_brackets(body: str, word_count: int, shape: Shape) -> None:
    outline, words_each = ("(e,e)", 2) if shape.dtype.is_complex else ("e", 1)
    # The count goes first: it bounds the outline by the size of the text.
    if word_count != shape.element_count * words_each:
        needed = shape.element_count * words_each
        raise ParseError(f"a constant of type {shape} has {needed} numbers, but {word_count} are given")
    for size in reversed(shape.dims):
        outline = f"[{','.join([outline] * size)}]"
    if "".join(_ELEMENT.sub("e", body).split()) != outline:
        raise ParseError(f"the brackets and commas of this constant do not fit the type {shape}")


def _integer(word: str, dtype: DType, may_be_negative: bool) -> int:
    try:
        value = int(word, 16 if "x" in word else 10)
    except ValueError:
        raise ParseError(f"'{word}' is not a value of type {dtype}") from None
    if not (-(1 << dtype.bits - 1) if may_be_negative else 0) <= value < 1 << dtype.bits:
        raise ParseError(f"{word} is out of range for {dtype}")
    return value


def _from_bits(values: list[int], dtype: DType) -> Array:
    mask = (1 << dtype.bits) - 1
    return np.array([value & mask for value in values], f"u{dtype.byte_size}").view(dtype.numpy)


def _floats(words: list[str], dtype: DType) -> Array:
    """A word is a decimal number, or a bit pattern in hexadecimal."""
    patterns = [index for index, word in enumerate(words) if word.startswith("0x")]
    try:
        wide = np.array([0.0 if word.startswith("0x") else float(word) for word in words])
    except ValueError as error:
        raise ParseError(f"{str(error).rpartition(': ')[2]} is not a value of type {dtype}") from None
    if dtype is DType.F8E8M0FNU:
        wide[wide == 0] = 2.0**-127  # The type has no zero, and MLIR reads one as the smallest value.
    with np.errstate(all="ignore"):
        values = convert(wide, dtype)
    if patterns:
        bits = [_integer(words[index], dtype, may_be_negative=False) for index in patterns]
        values[patterns] = _from_bits(bits, dtype)
    return values
