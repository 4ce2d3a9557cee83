"""Constants as text. Printing and then parsing keeps every bit, NaN payloads included."""

import math
import re

import ml_dtypes
import numpy as np

from fusel.errors import ParseError
from fusel.hlo.dtype import Array, DType
from fusel.hlo.shape import Dims, Shape

_ELIDED = (
    "this constant was elided when the program was printed, so its values are lost. Print it in full: "
    "in JAX with `lowered.as_text()` or `lowered.as_text('hlo')`, and for --xla_dump_to by adding "
    "--xla_dump_large_constants=true to XLA_FLAGS"
)
_MOST_EMPTY_ROWS = 1 << 16  # XLA wants braces for each, but an empty array may have any number.
_NAN_PAYLOAD = re.compile(r"nan\(0x([0-9a-fA-F]{1,14})\)")
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"{},"))
_TO_SPACES = bytes.maketrans(b"{}\n\r", b"    ")
_PAIR = re.compile(r"\(([^(),]*+(?:\(\w*\))?)\s*,([^(),]*+(?:\(\w*\))?)\s*\)")
_HAVE_NAN_PAYLOADS = (DType.F64, DType.F32, DType.F16, DType.BF16, DType.F8E5M2, DType.F8E4M3, DType.F8E3M4)


def parse_literal(text: str, shape: Shape) -> Array:
    """The array of type `shape` whose elements `text` lists in nested braces."""
    if "..." in text:
        raise ParseError(_ELIDED)
    dtype, dims = shape.dtype, shape.dims
    if dtype is DType.TOKEN:
        raise ParseError("a constant cannot be a token")
    if dtype.is_complex:
        dtype, dims, text = dtype.real, (*dims, 2), _PAIR.sub(r"{\1,\2}", text)
    data = text.encode("ascii", errors="replace")
    if shape.element_count == 0 and not data.translate(_TO_SPACES, b",").strip():
        return np.zeros(shape.dims, shape.dtype.numpy)
    found = data.translate(None, _NOT_PUNCTUATION)
    # The count comes first, so that the expected punctuation is not much longer than the text.
    if found.count(b",") + 1 != math.prod(dims) or found != _punctuation(dims):
        raise ParseError(f"the braces and commas of this constant do not fit {shape}")
    row = data.translate(_TO_SPACES).decode()
    values = _parse_floats(row, dtype) if dtype.is_float else _parse_integers(row, dtype)
    return values.view(shape.dtype.numpy).reshape(shape.dims)


def _punctuation(dims: Dims) -> bytes:
    result = b""
    for size in reversed(dims):
        result = b"{" + (result + b",") * (size - 1) + result + b"}"
    return result


def _read_row(row: str, wide: DType, dtype: DType) -> Array:
    """The numbers between the commas of `row`, read without making a Python object of each."""
    if not row.strip():
        raise _bad_element(row, 0, dtype)
    try:
        return np.loadtxt([row], wide.numpy, comments=None, delimiter=",", ndmin=1)
    except ValueError as error:
        columns = re.findall(r"column ([0-9]+)", str(error))
        raise _bad_element(row, int(columns[-1]) - 1 if columns else 0, dtype) from None


def _bad_element(row: str, index: int, dtype: DType) -> ParseError:
    return ParseError(f"'{row.split(',')[index].strip()}' is not a value of type {dtype}")


def _parse_integers(row: str, dtype: DType) -> Array:
    digits = row.replace("true", " 1 ").replace("false", " 0 ") if dtype is DType.PRED else row
    wide = _read_row(digits, DType.S64 if dtype.is_signed else DType.U64, dtype)
    values = wide.astype(dtype.numpy)
    wrapped = values.astype(wide.dtype) != wide
    if wrapped.any():
        raise _bad_element(row, int(wrapped.argmax()), dtype)
    return values


def _parse_floats(row: str, dtype: DType) -> Array:
    has_payloads = "(" in row
    wide = _read_row(_NAN_PAYLOAD.sub("nan", row) if has_payloads else row, DType.F64, dtype)
    with np.errstate(all="ignore"):
        values = wide.astype(dtype.numpy)
        back = values.astype(np.float64)
    # Out of range: a finite number that overflows, or an infinity or NaN in a type that has none.
    lost = (np.isfinite(wide) != np.isfinite(back)) | (np.isnan(wide) != np.isnan(back))
    if lost.any():
        raise _bad_element(row, int(lost.argmax()), dtype)
    for index, element in enumerate(row.split(",") if has_payloads else ()):
        if match := _NAN_PAYLOAD.search(element):
            payload, mask = int(match[1], 16), _payload_mask(dtype)
            if not 0 < payload <= mask:
                raise _bad_element(row, index, dtype)
            bits = values.view(f"u{dtype.byte_size}")
            bits[index] = int(bits[index]) & ~mask | payload
    return values


def _payload_mask(dtype: DType) -> int:
    return (1 << int(ml_dtypes.finfo(dtype.numpy).nmant)) - 1 if dtype in _HAVE_NAN_PAYLOADS else 0


def print_literal(value: Array) -> str:
    items = _print_elements(np.ascontiguousarray(value).reshape(-1), DType.of(value.dtype))
    dims = value.shape
    if value.size == 0:
        dims = dims[: dims.index(0)]
        if math.prod(dims) > _MOST_EMPTY_ROWS:
            return "{}"
        items = ["{}"] * math.prod(dims)
    for size in reversed(dims):
        items = [f"{{{', '.join(items[start : start + size])}}}" for start in range(0, len(items), size)]
    return items[0]


def _print_elements(flat: Array, dtype: DType) -> list[str]:
    if dtype.is_complex:
        parts = _print_elements(flat.view(dtype.real.numpy), dtype.real)
        return [f"({real}, {imaginary})" for real, imaginary in zip(parts[::2], parts[1::2], strict=True)]
    if dtype.is_float:
        return _print_floats(flat, dtype)
    if dtype.is_integer:
        return list(map(str, flat.astype(np.int64 if dtype.is_signed else np.uint64).tolist()))
    return ["true" if element else "false" for element in flat.tolist()]


def _print_floats(flat: Array, dtype: DType) -> list[str]:
    bits = flat.view(f"u{dtype.byte_size}")
    with np.errstate(all="ignore"):
        wide = flat.astype(np.float64)
        texts = list(map(str, flat.astype(np.float32) if dtype.bits < 64 else wide.tolist()))
        # Readers round twice, by way of f64, and a few shortest forms do not survive that.
        read = np.array(list(map(float, texts)))
        changed = read.astype(dtype.numpy).view(bits.dtype) != bits
    beyond = np.abs(read) > float(ml_dtypes.finfo(dtype.numpy).max)  # XLA checks the range before it rounds.
    for index in np.flatnonzero(changed | beyond | np.isnan(wide)):
        if np.isnan(wide[index]):
            mask = _payload_mask(dtype)
            payload = int(bits[index]) & mask
            sign = "-" if np.signbit(wide[index]) else ""
            texts[index] = f"{sign}nan" if payload == (mask + 1) // 2 else f"{sign}nan({payload:#x})"
        else:
            texts[index] = str(float(wide[index]))
    # XLA would read -0 as an integer, and lose its sign.
    return [text if text == "-0.0" else text.removesuffix(".0") for text in texts]
