"""Between strings and numbers: printing, reading and the bytes themselves. A string is `bytes`."""

import base64
import binascii
import math
import re
from typing import Any

import numpy as np

from fusel.errors import ExecutionError
from fusel.hlo.dtype import Array, DType, integer_limits
from fusel.tf.host.definition import Context, each, on_strings, require, texts

_ESCAPED = re.compile(rb"""[\x00-\x1f\x7f"'\\]""")
_ESCAPES = {b"\n": b"\\n", b"\r": b"\\r", b"\t": b"\\t", b'"': b'\\"', b"'": b"\\'", b"\\": b"\\\\"}
_BASE64 = re.compile(rb"[\w-]*={0,2}")


def _shown(element: Any, dtype: np.dtype[Any]) -> bytes:
    if isinstance(element, bytes):
        return b'"%s"' % _ESCAPED.sub(lambda m: _ESCAPES.get(m[0], b"\\%03o" % m[0][0]), element)
    if not DType.of(dtype).is_float:
        return b"?" if dtype.kind == "c" else b"%d" % element
    # The short form if it reads back as the same number, and else all digits that matter.
    short, full, exact = (
        (b"%.15g", b"%.17g", np.float64) if dtype == np.float64 else (b"%g", b"%.9g", np.float32)
    )
    text = _printed(short, element)
    return text if exact(text) == element else _printed(full, element)


def _printed(pattern: bytes, number: float) -> bytes:
    """As C prints it, which gives NaN its sign and fills nothing with zeros that has no digits."""
    if math.isfinite(number):
        return pattern % number
    text = re.sub(rb"^%0", b"%", pattern) % math.copysign(math.inf, number)
    return text.replace(b"inf", b"nan") if math.isnan(number) else text


def summarized(x: Array, edge_items: int, depth: int = 1) -> bytes:
    """With only so many elements at each end of an axis, or all if that is negative."""
    if not x.ndim:
        return _shown(x.item(), x.dtype) if edge_items else b"..."
    is_cut = 0 <= 2 * edge_items < len(x) or (not x.size and len(x))
    rows = [*range(edge_items), -1, *range(len(x) - edge_items, len(x))] if is_cut else range(len(x))
    gap = b"\n" * (x.ndim - 1) + b" " * (depth if x.ndim > 1 else 1)
    if is_cut and not (x.size and edge_items):
        return b"[%s...]" % gap
    return b"[%s]" % gap.join(b"..." if n < 0 else summarized(x[n, ...], edge_items, depth + 1) for n in rows)


def _as_string(context: Context, x: Array) -> Array:
    width, precision, fill = (
        context.attr("width", -1),
        context.attr("precision", -1),
        context.attr("fill", b""),
    )
    is_short, is_scientific = context.attr("shortest", False), context.attr("scientific", False)
    require(max(width, precision) < 2**16, "its width or precision is too large")
    require(fill in (b"", b" ", b"+", b"-", b"0", b"#"), f"it cannot fill with {fill!r}")
    require(not (is_short and is_scientific), "it cannot be both shortest and scientific")
    dtype = None if x.dtype == object else DType.of(x.dtype)
    if dtype is DType.PRED:
        return each(lambda flag: b"true" if flag else b"false", x)
    flag = b"" if dtype and dtype.is_unsigned and fill in (b" ", b"+") else fill
    pattern = b"%" + flag + (b"%d" % width if width > 0 else b"")
    if dtype is None or dtype.is_integer:
        require(
            precision < 0 and not is_short and not is_scientific, "only floats have a precision or a notation"
        )
        return each((pattern + (b"d" if dtype else b"s")).__mod__, x)
    pattern += (b".%d" % precision if precision >= 0 else b"") + (
        b"g" if is_short else b"e" if is_scientific else b"f"
    )
    if dtype.is_complex:
        return each(lambda z: b"(%s,%s)" % (_printed(pattern, z.real), _printed(pattern, z.imag)), x)
    return each(lambda number: _printed(pattern, number), x)


def read_number(text: bytes, dtype: DType) -> float:
    try:
        if b"_" not in text:  # Python alone reads these.
            if dtype.is_float:
                return float.fromhex(text.decode()) if b"0x" in text.lower() else float(text)
            least, most = integer_limits(dtype)
            if least <= (number := int(text)) <= most:
                return number
    except (ValueError, OverflowError):
        pass
    raise ExecutionError(f"{text[:100]!r} is not a number of type {dtype.numpy}")


def _to_number(context: Context, x: Array) -> Array:
    dtype = context.attr("out_type", DType.F32)
    with np.errstate(over="ignore"):
        return each(lambda text: read_number(text, dtype), x, dtype=dtype.numpy)


def _format(context: Context, *inputs: Array) -> Array:
    first, *rest = context.attr("template", b"%s").split(context.attr("placeholder", b"%s"))
    shown = (summarized(x, context.attr("summarize", 3)) for x in inputs)
    return np.array(first + b"".join(text + after for text, after in zip(shown, rest, strict=True)), object)


def _decode_raw(context: Context, x: Array, length: Array | None = None) -> Array:
    dtype, rows = context.dtype("out_type"), texts(x)
    width = len(rows[0]) if rows else 0
    if length is not None:
        require((width := length.item()) > 0, "the fixed length must be positive")
        rows = [row[:width].ljust(width, b"\0") for row in rows]
    require(len(set(map(len, rows))) <= 1, "its strings differ in length")
    require(width % dtype.itemsize == 0, f"{width} bytes are no whole number of {dtype}")
    numbers = np.frombuffer(b"".join(rows), np.uint8 if dtype.kind == "b" else dtype)
    numbers = numbers if context.attr("little_endian", True) else numbers.byteswap()
    return numbers.astype(dtype).reshape((*x.shape, width // dtype.itemsize))


def _encode_base64(context: Context, x: Array) -> Array:
    padding = b"" if context.attr("pad", False) else b"="
    return each(lambda text: base64.urlsafe_b64encode(text).rstrip(padding), x)


def _decode_base64(text: bytes) -> bytes:
    try:
        if _BASE64.fullmatch(text):
            return base64.urlsafe_b64decode(text + b"==")
    except binascii.Error:
        pass
    raise ExecutionError(f"{text[:100]!r} is not web-safe base64, which has - and _ in place of + and /")


KERNELS = {
    "AsString": on_strings(_as_string),
    "DecodeBase64": on_strings(lambda c, x: each(_decode_base64, x)),
    **dict.fromkeys(("DecodePaddedRaw", "DecodeRaw"), on_strings(_decode_raw)),
    "EncodeBase64": on_strings(_encode_base64),
    "StringFormat": on_strings(_format),
    "StringToNumber": on_strings(_to_number),
}
