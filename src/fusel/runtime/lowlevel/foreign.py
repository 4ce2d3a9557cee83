"""How the low-level runtime reaches memory, CPython and NumPy.

Addresses in this process are bound when the code is linked, so the code is the same in every process.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from fusel.native.types import POINTER, S32, S64, Type

if TYPE_CHECKING:
    from fusel.native.builder import Builder
    from fusel.native.value import Operand, Value

WORD_BYTES = 8
LINE_WORDS = 16  # Two cache lines, since processors fetch them in pairs.
TYPE_WORD = 1  # Where a Python object names its type.


class NdArray(IntEnum):
    """The words of NumPy's `PyArrayObject`, which its ABI fixes."""

    DATA = 2
    RANK = 3
    DIMS = 4
    BASE = 6
    DTYPE = 7
    FLAGS = 8
    WEAK_REFERENCES = 9


class NumPyFunction(IntEnum):
    """Positions in the table of NumPy's C API."""

    COPY_INTO = 50
    NEW_FROM_DESCR = 94
    SET_BASE_OBJECT = 282


C_CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400


class Record:
    """Memory seen as 8-byte words. Indexing reads and writes integers."""

    def __init__(self, f: Builder, base: Value) -> None:
        self.f = f
        self.base = base

    def address(self, word: Value | int) -> Value:
        return self.f.address(self.base, int(word) if isinstance(word, int) else word, S64)

    def read(self, word: Value | int, type: Type) -> Value:
        return self.f.load(type, self.address(word))

    def pointer(self, word: Value | int) -> Value:
        return self.read(word, POINTER)

    def follow(self, word: Value | int) -> Record:
        return Record(self.f, self.pointer(word))

    def inner(self, word: Value | int) -> Record:
        return Record(self.f, self.address(word))

    def __getitem__(self, word: Value | int) -> Value:
        return self.read(word, S64)

    def __setitem__(self, word: Value | int, value: Value | int) -> None:
        self.f.store(self.f.constant(S64, value) if isinstance(value, int) else value, self.address(word))


class Static:
    """Zeroed words, aligned to a cache line, that last as long as the process."""

    def __init__(self, word_count: int) -> None:
        storage = immortal((ctypes.c_int64 * (word_count + LINE_WORDS))())
        start = ctypes.addressof(storage)
        self.address = start + -start % (LINE_WORDS * WORD_BYTES)
        self.words = (ctypes.c_int64 * word_count).from_address(self.address)

    def clear(self) -> None:
        ctypes.memset(self.address, 0, ctypes.sizeof(self.words))


def immortal(value: Any) -> Any:
    """Keep `value` even through the interpreter's shutdown, when results are still being freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def pointer_to(f: Builder, name: str) -> Value:
    """What is bound to the name when the code is linked."""
    return f.symbol(f.unit.import_symbol(name))


def record_at(f: Builder, name: str) -> Record:
    return Record(f, pointer_to(f, name))


def null(f: Builder) -> Value:
    return f.constant(POINTER, 0)


def c_int(f: Builder, number: int) -> Value:
    return f.constant(S32, int(number))


def numpy_address(function: NumPyFunction) -> int:
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    return int(unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)[function])


def item_addresses(items: tuple[object, ...]) -> bytes:
    """The identities of a tuple's items, many times quicker than by calling `id` on each."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * WORD_BYTES)


def tuple_items(f: Builder, value: Value) -> Record:
    return Record(f, f.address(value, tuple.__basicsize__))


def call_python(f: Builder, function: Value, *integers: Value) -> Value:
    """A new reference to `function(*integers)`, or null with its exception set. Needs the GIL."""
    arguments = Record(f, f.stack(WORD_BYTES * len(integers)))
    boxes = [f.call("PyLong_FromLongLong", POINTER, integer.to(S64)) for integer in integers]
    for position, box in enumerate(boxes):
        arguments[position] = box
    result = f.call(
        "PyObject_Vectorcall", POINTER, function, arguments.base, f.constant(S64, len(boxes)), null(f)
    )
    drop(f, *boxes)
    return result


def drop(f: Builder, *references: Value) -> None:
    """Give up references to Python objects; null is allowed."""
    for reference in references:
        f.call("Py_DecRef", None, reference)


def relax(f: Builder) -> None:
    """Tell the processor that this loop only polls."""
    if f.unit.target.is_x86:
        f.call("llvm.x86.sse2.pause", None)
    else:
        f.call("llvm.aarch64.isb", None, c_int(f, 15))


def return_if(f: Builder, condition: Value, result: Operand | None = None) -> None:
    with f.when(condition):
        f.ret(result)


@contextmanager
def without_gil(f: Builder) -> Iterator[None]:
    thread_state = f.call("PyEval_SaveThread", POINTER)
    yield
    f.call("PyEval_RestoreThread", None, thread_state)
