"""Attributes as text.

A field of an attribute class is written `name=value`, and its type decides the value's syntax. The few
classes whose fields are written together have a reader and a writer of their own in `_SPECIAL`.
"""

import dataclasses
import re
import types
import typing
from collections.abc import Callable
from enum import Enum
from functools import cache, lru_cache
from typing import Any, NamedTuple

from fusel.errors import FuselError, ParseError, UnsupportedError
from fusel.hlo import attributes as at
from fusel.hlo.ops.definition import OpDef
from fusel.hlo.shape import Dims
from fusel.hlo.text import lexical
from fusel.hlo.text.lexical import inside, parse_integer, parse_integers, split_list
from fusel.hlo.text.replica_groups import parse_replica_groups
from fusel.hlo.text.source import suggestion

Written = dict[str, str]  # The text of each attribute, by name.

# Hints to XLA's own passes, and what only some operations need.
IGNORED = frozenset(
    """algorithm api_version backend_config constrain_layout cross_program_prefetch_index frontend_attributes
    is_associative is_composite is_stable operand_layout_constraints operand_precision origin
    outer_dimension_partitions output_to_operand_aliasing parameter_replication precision_config
    result_accuracy schedule statistics""".split()  # noqa: SIM905
)
_OLD_NAMES = {
    "all_reduce_id": "channel_id",
    "elided_window_dims": "collapsed_slice_dims",
    "gather_dims_to_operand_dims": "start_index_map",
    "output_window_dims": "offset_dims",
    "window_bounds": "slice_sizes",
}


def parse_boolean(text: str) -> bool:
    if text not in ("true", "false"):
        raise ParseError(f"expected true or false, found '{text}'")
    return text == "true"


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ParseError(f"expected a number, found '{text}'") from None


def _parse_enum(kind: type[Enum], text: str) -> Enum:
    for member in kind:
        if str(member.value).lower() == text.lower():
            return member
    raise ParseError(f"expected one of {', '.join(str(member.value) for member in kind)}, found '{text}'")


def _print_string(value: str) -> str:
    """XLA leaves a dictionary without quotes."""
    try:
        is_dictionary = value.startswith("{") and lexical.group_end(value, 0) == len(value)
    except FuselError:
        is_dictionary = False
    return value if is_dictionary and lexical.blank_comments(value) == value else lexical.quote(value)


def _parse_window(text: str) -> tuple[at.WindowAxis, ...]:
    columns: dict[str, list[Any]] = {}
    for item in inside(text).split():
        name, _, values = item.partition("=")
        if name in columns or (name == "pad" and "pad_low" in columns):
            raise ParseError(f"the window's {name} is given twice")
        if name == "pad":
            pairs = [parse_integers(pair, "_") for pair in values.split("x")]
            if any(len(pair) != 2 for pair in pairs):
                raise ParseError(f"expected low_high for each axis, found '{values}'")
            columns["pad_low"], columns["pad_high"] = map(list, zip(*pairs, strict=True))
        elif name == "rhs_reversal":
            columns[name] = list(map(bool, parse_integers(values, "x")))
        elif name in ("size", "stride", "lhs_dilate", "rhs_dilate"):
            columns[name] = list(parse_integers(values, "x"))
        else:
            raise ParseError(f"a window has no field '{name}'")
    if any(len(column) != len(columns.get("size", ())) for column in columns.values()):
        raise ParseError("a window needs a size, and every field needs one entry for each axis")
    rows = zip(*columns.values(), strict=True)
    return tuple(at.WindowAxis(**dict(zip(columns, row, strict=True))) for row in rows)


def _print_window(window: tuple[at.WindowAxis, ...]) -> str:
    columns = [
        ("size", "", [str(axis.size) for axis in window]),
        ("stride", "1", [str(axis.stride) for axis in window]),
        ("pad", "0_0", [f"{axis.pad_low}_{axis.pad_high}" for axis in window]),
        ("lhs_dilate", "1", [str(axis.lhs_dilate) for axis in window]),
        ("rhs_dilate", "1", [str(axis.rhs_dilate) for axis in window]),
        ("rhs_reversal", "0", [str(int(axis.rhs_reversal)) for axis in window]),
    ]
    items = [f"{name}={'x'.join(values)}" for name, default, values in columns if set(values) - {default}]
    return f"{{{' '.join(items)}}}"


class _Syntax(NamedTuple):
    parse: Callable[[str], Any]
    print: Callable[[Any], str]


_SYNTAX_BY_TYPE: dict[object, _Syntax] = {
    bool: _Syntax(parse_boolean, lambda value: "true" if value else "false"),
    int: _Syntax(parse_integer, str),
    float: _Syntax(_parse_float, str),
    str: _Syntax(lambda text: lexical.unquote(text) if text.startswith('"') else text, _print_string),
    Dims: _Syntax(lambda text: parse_integers(inside(text)), lexical.print_integers),
    tuple[Dims, ...]: _Syntax(
        parse_replica_groups, lambda groups: f"{{{','.join(map(lexical.print_integers, groups))}}}"
    ),
    at.Precision: _Syntax(
        lambda text: at.Precision.strictest(split_list(inside(text))),
        lambda precision: f"{{{precision.value},{precision.value}}}",
    ),
    tuple[at.WindowAxis, ...]: _Syntax(_parse_window, _print_window),
}


def _syntax(kind: Any) -> _Syntax:
    if isinstance(kind, types.UnionType):  # `T | None`, where None stands for an absent attribute.
        return _syntax(typing.get_args(kind)[0])
    if kind in _SYNTAX_BY_TYPE:
        return _SYNTAX_BY_TYPE[kind]
    return _Syntax(lambda text: _parse_enum(kind, text), lambda member: str(member.value))


def _take(written: Written, name: str) -> str:
    if name not in written:
        raise ParseError(f"the attribute {name} is missing")
    return written.pop(name)


def _read_slice(written: Written) -> dict[str, Any]:
    ranges = [parse_integers(inside(item, "["), ":") for item in split_list(inside(_take(written, "slice")))]
    if any(len(numbers) not in (2, 3) for numbers in ranges):
        raise ParseError("expected [start:limit] or [start:limit:stride] for each axis of the slice")
    return _columns(("starts", "limits", "strides"), [(*numbers, 1) for numbers in ranges])


def _write_slice(attrs: at.Slice) -> Written:
    ranges = [
        f"[{start}:{limit}]" if stride == 1 else f"[{start}:{limit}:{stride}]"
        for start, limit, stride in zip(attrs.starts, attrs.limits, attrs.strides, strict=True)
    ]
    return {"slice": f"{{{', '.join(ranges)}}}"}


def _read_padding(written: Written) -> dict[str, Any]:
    text = _take(written, "padding")
    edges = [parse_integers(item, "_") for item in text.split("x")] if text else []
    if any(len(numbers) not in (2, 3) for numbers in edges):
        raise ParseError("expected low_high or low_high_interior for each axis of the padding")
    return _columns(("low", "high", "interior"), [(*numbers, 0) for numbers in edges])


def _write_padding(attrs: at.Padding) -> Written:
    columns = (attrs.low, attrs.high, attrs.interior) if any(attrs.interior) else (attrs.low, attrs.high)
    return {"padding": "x".join("_".join(map(str, edge)) for edge in zip(*columns, strict=True))}


def _columns(names: tuple[str, ...], rows: list[Dims]) -> dict[str, Any]:
    return {name: tuple(row[column] for row in rows) for column, name in enumerate(names)}


_AXIS_ROLES = {"lhs": "bf", "rhs": "oi", "out": "bf"}


def _read_dim_labels(written: Written) -> dict[str, Any]:
    text = _take(written, "dim_labels")
    match = re.fullmatch(r"([bf0-9]+)_([io0-9]+)->([bf0-9]+)", text)
    if match is None:
        raise ParseError(f"expected dim_labels such as b01f_01io->b01f, found '{text}'")
    fields = {}
    for (field, roles), labels in zip(_AXIS_ROLES.items(), match.groups(), strict=True):
        expected = roles + "0123456789"[: len(labels) - 2]
        if sorted(labels) != sorted(expected):
            raise ParseError(f"the dim_labels '{labels}' must have each of '{expected}' once")
        fields[field] = tuple(map(labels.index, expected))
    return fields


def _write_dim_labels(attrs: at.Convolution) -> Written:
    lhs, rhs, out = (
        "".join(label for _, label in sorted(zip(getattr(attrs, field), roles + "0123456789", strict=False)))
        for field, roles in _AXIS_ROLES.items()
    )
    return {"dim_labels": f"{lhs}_{rhs}->{out}"}


def _read_order(written: Written) -> dict[str, Any]:
    kind, order = written.pop("type", "FLOAT"), written.pop("order", "PARTIAL")
    if kind not in ("FLOAT", "SIGNED", "UNSIGNED", "TOTALORDER") or order not in ("PARTIAL", "TOTAL"):
        raise ParseError("expected type=TOTALORDER, order=TOTAL or order=PARTIAL")
    return {"total_order": kind == "TOTALORDER" or order == "TOTAL"}


class _Special(NamedTuple):
    fields: tuple[str, ...]
    read: Callable[[Written], dict[str, Any]]
    write: Callable[[Any], Written]


_PLAIN = _Special((), lambda written: {}, lambda attrs: {})
_SPECIAL: dict[type, _Special] = {
    at.Comparison: _Special(
        ("total_order",), _read_order, lambda attrs: {"type": "TOTALORDER"} if attrs.total_order else {}
    ),
    at.Convolution: _Special(tuple(_AXIS_ROLES), _read_dim_labels, _write_dim_labels),
    at.Fusion: _Special(
        ("kind",), lambda written: {"kind": _take(written, "kind")}, lambda attrs: {"kind": attrs.kind}
    ),
    at.Padding: _Special(("low", "high", "interior"), _read_padding, _write_padding),
    at.Slice: _Special(("starts", "limits", "strides"), _read_slice, _write_slice),
}


@cache
def _plain_fields(kind: Any) -> list[tuple[str, _Syntax, object]]:
    """The name, syntax and default of each field that is written on its own."""
    hints, special = typing.get_type_hints(kind), _SPECIAL.get(kind, _PLAIN)
    return [
        # XLA leaves out a window of no axes.
        (field.name, _syntax(hints[field.name]), () if field.name == "window" else field.default)
        for field in dataclasses.fields(kind)
        if field.name not in special.fields
    ]


@lru_cache(maxsize=4096)
def parse_attributes(op: OpDef, items: tuple[tuple[str, str], ...]) -> Any:
    """The attributes of `op` from (name, text) pairs. Parameters and constants have theirs elsewhere."""
    written = {_OLD_NAMES.get(name, name): text for name, text in items}
    if written.get("has_dynamic_root") == "false":  # XLA prints it on every collective-broadcast.
        del written["has_dynamic_root"]
    kind: Any = None if op.attrs in (at.Parameter, at.Literal) else op.attrs
    fields = _plain_fields(kind) if kind else []
    names = [name for name, _, _ in fields]
    values = _SPECIAL.get(kind, _PLAIN).read(written) if kind else {}
    for name in written:
        if name not in names and name not in IGNORED:
            raise UnsupportedError(f"{op.name} has no attribute '{name}'{suggestion(name, names)}")
    for name, syntax, default in fields:
        if name in written or default is dataclasses.MISSING:
            text = _take(written, name)
            try:
                values[name] = syntax.parse(text)
            except ParseError as error:
                raise ParseError(f"in {name}: {error}") from None
        else:
            values[name] = default
    return kind(**values) if kind else None


def print_attributes(attrs: Any) -> Written:
    kind: Any = type(attrs)
    written = {}
    for name, syntax, default in _plain_fields(kind):
        value = getattr(attrs, name)
        if value != default or isinstance(value, Enum):
            written[name] = syntax.print(value)
    return written | _SPECIAL.get(kind, _PLAIN).write(attrs)
