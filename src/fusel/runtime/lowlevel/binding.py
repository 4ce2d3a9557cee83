"""The table that describes a program to the shim."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from fusel.hlo.dtype import Array
from fusel.hlo.shape import AnyShape, Shape
from fusel.runtime.image import Interface

BRIEF_SCRATCH_BYTES = 2048  # It is on the stack, and less than a page.


class Binding(NamedTuple):
    """What ties a program to this process."""

    entry: int
    threads: int
    lapack: Array  # Addresses.
    convert: Callable[..., tuple[Array, ...]]  # From any arguments to the plain arrays at their leaves.
    # Takes a host call's number and the address of its buffers; says whether Ctrl-C may still cancel the run.
    host_call: Callable[[int, int], bool]
    owner: object  # Of the code.
    runner: int = 0  # Unless 0, a function that is given the entry and its arguments, and calls it.


class Table(IntEnum):
    ENTRY = 0
    THREADS = 1
    LAPACK = 2
    CONVERT = 3
    HOST_CALL = 4
    SCRATCH_BYTES = 5
    PLAIN_COUNT = 6  # How many arguments need no conversion, or -1 if they always do.
    PARAMETERS = 7
    INPUT_COUNT = 8  # Without the constants.
    CONSTANT_COUNT = 9
    CONSTANTS = 10
    NODE_COUNT = 11
    NODES = 12
    MAY_RUN_LONG = 13
    IS_DONATING = 14
    RUNNER = 15


class Node(IntEnum):
    """An array or a tuple of a signature. A result's nodes are listed depth first."""

    DTYPE = 0  # Null for a tuple.
    LENGTH = 1  # The rank of an array, or the size of a tuple.
    BYTE_SIZE = 2
    PARENT = 3  # The number of the tuple that holds it,
    POSITION = 4  # and its place there.
    DONOR = 5  # The input that it is written over if that is writeable, or -1.
    DIMS = 6  # `LENGTH` words of them, for an array.


def describe_call(interface: Interface, binding: Binding, is_donating: bool) -> tuple[object, ...]:
    """The table of a program, followed by all that the table points to."""
    parameters = [shape for shape in interface.parameters if isinstance(shape, Shape)]
    is_flat = len(parameters) == len(interface.parameters)
    donors = {output: donor for donor, output in interface.aliases if is_donating}
    node_count, nodes = _encode([interface.result], donors)
    lists = {
        Table.LAPACK: binding.lapack,
        Table.PARAMETERS: _encode(parameters, {})[1],
        Table.CONSTANTS: np.array([constant.ctypes.data for constant in interface.constants], np.int64),
        Table.NODES: nodes,
    }
    words = {field: array.ctypes.data for field, array in lists.items()} | {
        Table.ENTRY: binding.entry,
        Table.RUNNER: binding.runner,
        Table.THREADS: binding.threads,
        Table.CONVERT: id(binding.convert),
        Table.HOST_CALL: id(binding.host_call),
        Table.SCRATCH_BYTES: interface.arena_bytes + binding.threads * interface.local_bytes,
        Table.PLAIN_COUNT: len(parameters) if is_flat else -1,
        Table.INPUT_COUNT: sum(len(shape.leaves) for shape in interface.parameters),
        Table.CONSTANT_COUNT: len(interface.constants),
        Table.NODE_COUNT: node_count,
        Table.MAY_RUN_LONG: interface.may_run_long,
        Table.IS_DONATING: is_donating,
    }
    return np.array([words[field] for field in Table], np.int64), lists, interface, binding


def brief_table(builtin: Any) -> int:
    """The address of the builtin's table, or 0 unless its program is tiny and needs nothing of Python."""
    table, _, interface, _ = builtin.__self__
    needs_more = interface.may_run_long or interface.host_calls or interface.constants
    return 0 if needs_more or table[Table.SCRATCH_BYTES] > BRIEF_SCRATCH_BYTES else table.ctypes.data


def _encode(shapes: Sequence[AnyShape], donors: Mapping[int, int]) -> tuple[int, Array]:
    words: list[int] = []
    count = leaf_count = 0
    pending = [(shape, 0, 0) for shape in reversed(shapes)]
    while pending:
        shape, parent, position = pending.pop()
        if isinstance(shape, Shape):
            words += id(shape.dtype.numpy), shape.rank, shape.byte_size, parent, position
            words += donors.get(leaf_count, -1), *shape.dims
            leaf_count += 1
        else:
            words += 0, len(shape.elements), 0, parent, position, -1
            pending += reversed([(element, count, n) for n, element in enumerate(shape.elements)])
        count += 1
    return count, np.array(words, np.int64)


class MethodDefinition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    FASTCALL_WITH_KEYWORDS = 0x82
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )
