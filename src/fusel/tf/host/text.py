"""Cutting, joining and recasing strings, and reading them as Unicode."""

import codecs
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusel.errors import ExecutionError, UnsupportedError
from fusel.hlo.dtype import Array, DType
from fusel.tf.host.definition import Context, each, objects, on_strings, require, texts
from fusel.tf.host.ragged import checked_splits, rows_and_columns, splits_of

_CHARACTER = re.compile(rb"(?s).[\x80-\xbf]*")
_BAD = "\ud800"  # No decoder gives a lone surrogate, so one can stand for each fault.
_CONTROL = re.compile("[\x00-\x1f]")
codecs.register_error("fusel.mark", lambda error: (_BAD, error.end))


def _in_characters(context: Context) -> bool:
    return bool(context.attr("unit", b"BYTE") != b"BYTE")


def _length(context: Context, x: Array) -> Array:
    count = (lambda text: sum(byte & 0xC0 != 0x80 for byte in text)) if _in_characters(context) else len
    return each(count, x, dtype=np.int32)


def _recase(context: Context, x: Array, method: str) -> Array:
    if context.attr("encoding", b""):
        return each(lambda text: getattr(text.decode(errors="replace"), method)().encode(), x)
    return each(getattr(bytes, method), x)


def _substring(context: Context, x: Array, position: Array, length: Array) -> Array:
    require(position.shape == length.shape, "its positions and lengths differ in shape")
    in_characters = _in_characters(context)

    def cut(text: bytes, start: int, count: int) -> bytes:
        units: Any = _CHARACTER.findall(text) if in_characters else text
        require(abs(start) <= len(units), f"the position {start} is outside a string of length {len(units)}")
        part = units[start:][:count] if count >= 0 else units[len(units) if in_characters else start :]
        return b"".join(part) if in_characters else bytes(part)

    return each(cut, x, position, length)


def _as_sparse(rows: Sequence[Sequence[bytes]]) -> tuple[Array, Array, Array]:
    lengths = list(map(len, rows))
    tokens = objects(list(itertools.chain.from_iterable(rows)))
    return (
        rows_and_columns(splits_of(lengths)),
        tokens,
        np.array([len(rows), max(lengths, default=0)], np.int64),
    )


def _vector(x: Array) -> list[bytes]:
    require(x.ndim == 1, f"its input must be a vector, not of shape {list(x.shape)}")
    return texts(x)


def _split_at_any(context: Context, x: Array, delimiters: Array) -> tuple[Array, ...]:
    """Without delimiters, into bytes."""
    if not delimiters.item():
        return _as_sparse([re.findall(rb"(?s).", text) for text in _vector(x)])
    split = re.compile(b"[%s]" % re.escape(delimiters.item())).split
    rows = [split(text) if text else [] for text in _vector(x)]
    return _as_sparse([list(filter(None, row)) for row in rows] if context.attr("skip_empty", True) else rows)


def _split(context: Context, x: Array, separator: Array) -> tuple[Array, ...]:
    """Without a separator, at runs of white space."""
    at, most = separator.item() or None, context.attr("maxsplit", -1) or -1
    rows = [text.split(at, most) for text in _vector(x)]
    # After the last split at white space comes the rest, even if it is empty.
    return _as_sparse(rows if at else [row + [b""] * (len(row) == most) for row in rows])


def _join_along(context: Context, x: Array, along: Array) -> Array:
    require(all(-x.ndim <= axis < x.ndim for axis in along.flat), f"it has no axes {along.tolist()}")
    axes = [axis % x.ndim for axis in along.reshape(-1).tolist()]
    require(len(set(axes)) == len(axes), "an axis is named twice")
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    dims = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    rows = x.transpose(kept + axes[::-1]).reshape(math.prod(dims), math.prod(x.shape[axis] for axis in axes))
    joined = objects(list(map(context.attr("separator", b"").join, rows.tolist())))
    return joined.reshape(dims if context.attr("keep_dims", False) else [x.shape[axis] for axis in kept])


def _join_segments(context: Context, x: Array, ids: Array, segments: Array) -> Array:
    count, row = segments.item(), x.shape[ids.ndim :]
    require(x.shape[: ids.ndim] == ids.shape, "the shape of its input must start with that of the ids")
    require(count >= 0 and ((ids >= 0) & (ids < count)).all(), f"an id is not in [0, {count})")
    width, separator = math.prod(row), context.attr("separator", b"")
    joined = [b""] * (count * width)
    for place, text in zip((ids.reshape(-1, 1) * width + np.arange(width)).flat, texts(x), strict=True):
        joined[place] = joined[place] + separator + text if joined[place] else text
    return objects(joined).reshape(count, *row)


def _ngrams(context: Context, x: Array, splits: Array) -> tuple[Array, Array]:
    tokens, join, pad_width = _vector(x), context.attr("separator").join, context.attr("pad_width")
    widths, keeps_short = context.attr("ngram_widths"), context.attr("preserve_short_sequences")
    require(all(0 < width < 2**16 for width in widths), "a width must be from 1 to 65,535")
    left, right = [context.attr("left_pad")], [context.attr("right_pad")]

    def grams(row: list[bytes], width: int) -> list[bytes]:
        padding = width - 1 if pad_width < 0 else min(pad_width, width - 1)
        row = left * padding + row + right * padding
        return [join(row[start : start + width]) for start in range(len(row) - width + 1)]

    rows = []
    for start, end in itertools.pairwise(checked_splits(splits, len(tokens)).tolist()):
        row = tokens[start:end]
        found = [gram for width in widths for gram in grams(row, width)] if tokens else []
        rows.append(
            grams(row, len(row) + 2 * max(pad_width, 0)) if keeps_short and row and not found else found
        )
    flat = objects(list(itertools.chain.from_iterable(rows)))
    return flat, splits_of(list(map(len, rows))).astype(splits.dtype)


def _encoding(context: Context, name: str) -> str:
    try:
        return codecs.lookup(context.attr(name).decode()).name
    except LookupError:
        raise UnsupportedError(f"fusel does not know the encoding {context.attr(name)!r}") from None


def _repair(context: Context) -> Callable[[str], str]:
    """What to do about the faults that are marked in a text."""
    policy, controls = context.attr("errors", b"replace"), context.attr("replace_control_characters", False)
    replacement = "" if policy == b"ignore" else chr(context.attr("replacement_char", 0xFFFD))

    def repair(text: str) -> str:
        if policy == b"strict" and _BAD in text:
            raise ExecutionError("a string is not valid in its encoding")
        return (_CONTROL.sub(_BAD, text) if controls else text).replace(_BAD, replacement)

    return repair


def _decode(context: Context, x: Array) -> tuple[Array, Array]:
    encoding, repair = _encoding(context, "input_encoding"), _repair(context)
    rows = [repair(text.decode(encoding, "fusel.mark")) for text in texts(x)]
    points = np.frombuffer("".join(rows).encode("utf-32-le"), "<i4").astype(np.int32)
    return splits_of(list(map(len, rows))).astype(context.dtype("Tsplits", DType.S64)), points


def _decode_with_offsets(context: Context, x: Array) -> tuple[Array, ...]:
    encoding, repair, starts = _encoding(context, "input_encoding"), _repair(context), list[int]()
    for text in texts(x):
        position = 0
        for character in text.decode(encoding, "fusel.mark"):
            starts += [position] * len(repair(character))
            try:
                position += len(
                    character.encode(encoding) if character != _BAD else text[position:].decode(encoding)
                )
            except UnicodeDecodeError as error:
                position += error.end
    return *_decode(context, x), np.array(starts, np.int64)


def _encode(context: Context, points: Array, splits: Array) -> Array:
    encoding, repair = _encoding(context, "output_encoding"), _repair(context)
    is_valid = (points >= 0) & (points <= 0x10FFFF) & ((points < 0xD800) | (points > 0xDFFF))
    whole = np.where(is_valid, points, ord(_BAD)).astype("<i4").tobytes().decode("utf-32-le", "surrogatepass")
    bounds = itertools.pairwise(checked_splits(splits, len(points)).tolist())
    return objects([repair(whole[start:end]).encode(encoding) for start, end in bounds])


def _transcode(context: Context, x: Array) -> Array:
    source, target = _encoding(context, "input_encoding"), _encoding(context, "output_encoding")
    repair = _repair(context)
    return each(lambda text: repair(text.decode(source, "fusel.mark")).encode(target), x)


def _join(context: Context, *parts: Array) -> Array:
    require(len({x.shape for x in parts} - {()}) <= 1, "its inputs differ in shape")
    separator = context.attr("separator", b"")
    return each(lambda *pieces: separator.join(pieces), *parts)


_SPARSE = ("indices", "values", "shape")
KERNELS = {
    "ReduceJoin": on_strings(_join_along),
    "StringJoin": on_strings(_join),
    "StringLength": on_strings(_length),
    "StringLower": on_strings(lambda c, x: _recase(c, x, "lower")),
    "StringNGrams": on_strings(_ngrams, "ngrams", "ngrams_splits"),
    "StringSplit": on_strings(_split_at_any, *_SPARSE),
    "StringSplitV2": on_strings(_split, *_SPARSE),
    "StringStrip": on_strings(lambda c, x: each(bytes.strip, x)),
    "StringUpper": on_strings(lambda c, x: _recase(c, x, "upper")),
    "Substr": on_strings(_substring),
    "UnicodeDecode": on_strings(_decode, "row_splits", "char_values"),
    "UnicodeDecodeWithOffsets": on_strings(
        _decode_with_offsets, "row_splits", "char_values", "char_to_byte_starts"
    ),
    "UnicodeEncode": on_strings(_encode),
    "UnicodeTranscode": on_strings(_transcode),
    "UnsortedSegmentJoin": on_strings(_join_segments),
}
