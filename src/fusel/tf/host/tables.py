"""Lookup tables. All kinds are one dict here, and differ only in how they are filled and saved."""

import itertools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusel.errors import ExecutionError
from fusel.hlo.dtype import Array, DType
from fusel.tf.host.definition import Context, HostKernel, require
from fusel.tf.host.strings import read_number
from fusel.tf.values import Resource

_WHOLE_LINE, _LINE_NUMBER = -2, -1


@dataclass(eq=False, slots=True)
class _Table(Resource):
    key_dtype: np.dtype[Any]
    value_dtype: np.dtype[Any]
    key_dims: tuple[int, ...]
    value_dims: tuple[int, ...]
    reserved: list[Any]  # The keys that mark the empty and the deleted buckets of a dense table.
    is_fixed: bool  # It is filled once, and must be before it is read.
    entries: dict[Any, Any] = field(default_factory=dict)  # A value of several elements is a list.
    is_filled: bool = False

    def keys_of(self, keys: Array, may_be_reserved: bool = False) -> tuple[list[Any], tuple[int, ...]]:
        """The keys in `entries`, and the shape that they come in."""
        self.check()
        require(keys.dtype == self.key_dtype, f"the table's keys are {self.key_dtype}, not {keys.dtype}")
        rank = keys.ndim - len(self.key_dims)
        require(keys.shape[rank:] == self.key_dims, f"a key must have the shape {list(self.key_dims)}")
        listed = _listed_keys(keys, self.key_dims)
        for key in () if may_be_reserved else self.reserved:
            require(key not in listed, f"{key!r} marks the table's free buckets, and cannot be a key")
        return listed, keys.shape[:rank]

    def values_of(self, values: Array, dims: tuple[int, ...]) -> list[Any]:
        wanted = dims + self.value_dims
        fits = values.dtype == self.value_dtype and values.shape == wanted
        require(fits, f"the values must be {self.value_dtype}{list(wanted)}")
        listed: list[Any] = values.reshape(math.prod(dims), *self.value_dims).tolist()
        return listed


def _listed_keys(keys: Array, dims: tuple[int, ...]) -> list[Any]:
    return list(map(tuple, keys.reshape(-1, math.prod(dims)).tolist())) if dims else keys.reshape(-1).tolist()


def _table(context: Context, *marks: Array) -> Any:
    def make(name: str) -> _Table:
        dims = marks[0].shape if marks else ()
        reserved = [key for mark in marks for key in _listed_keys(mark, dims)]
        dtypes = context.dtype("key_dtype"), context.dtype("value_dtype")
        return _Table(name, *dtypes, dims, context.attr("value_shape", ()), reserved, "Mutable" not in op)

    op = context.node.op
    return make(context.node.name) if op.startswith("Anonymous") else context.resource("table", make)


def _insert(context: Context, table: _Table, keys: Array, values: Array) -> tuple[()]:
    require(not table.is_fixed, "the table cannot be changed")
    listed, dims = table.keys_of(keys)
    table.entries.update(zip(listed, table.values_of(values, dims), strict=True))
    return ()


def _remove(context: Context, table: _Table, keys: Array) -> tuple[()]:
    require(not table.is_fixed, "the table cannot be changed")
    for key in table.keys_of(keys)[0]:
        table.entries.pop(key, None)
    return ()


def _import(context: Context, table: _Table, keys: Array, values: Array) -> tuple[()]:
    if table.reserved:  # A dense table is saved as its buckets, with a row for each.
        keys, values = keys.reshape(-1, *table.key_dims), values.reshape(-1, *table.value_dims)
    table.fault = None
    listed, dims = table.keys_of(keys, may_be_reserved=True)
    pairs = list(zip(listed, table.values_of(values, dims), strict=True))
    entries = dict(pairs)
    for key, value in pairs if table.is_fixed and len(entries) < len(pairs) else ():
        require(entries[key] == value, f"the key {key!r} is given two values")
    for key in table.reserved:
        entries.pop(key, None)
    table.entries, table.is_filled = entries, True
    return ()


def _export(context: Context, table: _Table) -> tuple[Array, Array]:
    count = _size(context, table).item()
    keys, values = (
        np.array(list(table.entries), table.key_dtype),
        np.array(list(table.entries.values()), table.value_dtype),
    )
    return keys.reshape(count, *table.key_dims), values.reshape(count, *table.value_dims)


def _size(context: Context, table: _Table) -> Array:
    table.check()
    return np.array(len(table.entries), np.int64)


def _find(context: Context, table: _Table, keys: Array, default: Array) -> Array:
    listed, dims = table.keys_of(keys)
    require(table.is_filled or not table.is_fixed, "the table is not initialised; run its initialiser first")
    is_shared = default.shape == table.value_dims
    defaults = (
        itertools.repeat(table.values_of(default, ())[0]) if is_shared else table.values_of(default, dims)
    )
    return np.array(list(map(table.entries.get, listed, defaults)), table.value_dtype).reshape(
        dims + table.value_dims
    )


def _from_file(context: Context, table: _Table, filename: Array) -> tuple[()]:
    path, count = os.fsdecode(filename.item()), context.attr("vocab_size", -1)
    try:
        with open(path, "rb") as file:
            lines = file.read().replace(b"\r", b"").split(b"\n")
    except OSError as error:
        raise ExecutionError(
            f"cannot read {path}: {error.strerror}; copy the model with its assets"
        ) from None
    lines = lines[:-1] if not lines[-1] else lines
    require(len(lines) >= max(count, 1), f"{path} has {len(lines)} lines, but {max(count, 1)} are needed")
    lines = lines[:count] if count > 0 else lines
    if b"" in lines:
        raise ExecutionError(f"line {lines.index(b'') + 1} of {path} is empty")

    def column(index: int, dtype: np.dtype[Any]) -> Array:
        if index == _LINE_NUMBER:
            return np.asarray(np.arange(len(lines)) + context.attr("offset", 0), dtype)
        fields = lines
        if index != _WHOLE_LINE:
            rows = [line.split(context.attr("delimiter", b"\t")) for line in lines]
            require(all(len(row) > index for row in rows), f"a line of {path} has no column {index}")
            fields = [row[index] for row in rows]
        return np.array(
            fields if dtype.kind == "O" else [read_number(x, DType.of(dtype)) for x in fields], dtype
        )

    keys = column(context.attr("key_index"), table.key_dtype)
    return _import(context, table, keys, column(context.attr("value_index"), table.value_dtype))


def _on_table(op: str, run: Callable[..., Any], *outputs: str) -> dict[str, HostKernel]:
    """In an op's first version, the table is a ref."""
    kernel = HostKernel(run, _REASON, outputs, is_stateful=True, refs=(0,))
    return {op: kernel, f"{op}V2": kernel}


_REASON = "it uses a lookup table"
_KINDS = ("HashTable", "MutableDenseHashTable", "MutableHashTable", "MutableHashTableOfTensors")
KERNELS = {
    **{op: HostKernel(_table, _REASON) for kind in _KINDS for op in (kind, f"{kind}V2", f"Anonymous{kind}")},
    **_on_table("InitializeTable", _import),
    **_on_table("InitializeTableFromTextFile", _from_file),
    **_on_table("LookupTableExport", _export, "keys", "values"),
    **_on_table("LookupTableFind", _find),
    **_on_table("LookupTableImport", _import),
    **_on_table("LookupTableInsert", _insert),
    **_on_table("LookupTableSize", _size),
    "LookupTableRemoveV2": HostKernel(_remove, _REASON, is_stateful=True),
}
