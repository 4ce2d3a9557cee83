"""Launches a long row of kernels from a list in read-only data, so that LLVM sees each distinct kernel once.

Its time grows faster than the length of a function, and a program of many equal layers is mostly launches.
An entry is the number of a kernel, the number of its buffers, and a word for each buffer.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusel.native.builder import Builder
from fusel.native.types import POINTER, S64
from fusel.native.value import Value

_TABLE_BITS, _INDEX_BITS = 2, 22


class Place(NamedTuple):
    """`offset` bytes after the pointer in `slot` of one of some tables."""

    table: int
    slot: int
    offset: int = 0


def play(
    f: Builder, entries: Sequence[tuple[int, Sequence[Place]]], tables: Value
) -> Iterator[tuple[int, Value]]:
    """Loop over the entries. Each kernel's number is yielded once, with its buffers, to write its launch."""
    words: list[int] = []
    for kernel, places in entries:
        words += kernel, len(places)
        words += ((offset << _INDEX_BITS | slot) << _TABLE_BITS | table for table, slot, offset in places)
    cursor = f.variable(f.symbol(f.unit.data(np.array(words, "<i8").tobytes())))
    buffers = f.stack(8 * (most := max(len(places) for _, places in entries)))
    with f.loop(0, len(entries)):
        entry = cursor.get()
        count = f.load(S64, entry, 1)
        with f.loop(0, count, most_trips=most) as number:
            word = f.load(S64, entry, number + 2)
            table = f.load(POINTER, tables, word & (2**_TABLE_BITS - 1))
            start = f.load(POINTER, table, (word >> _TABLE_BITS) & (2**_INDEX_BITS - 1))
            f.store(f.address(start, word >> (_TABLE_BITS + _INDEX_BITS)), buffers, number)
        cursor.set(f.address(entry, count + 2, S64))
        for kernel in f.cases(f.load(S64, entry), 1 + max(kernel for kernel, _ in entries)):
            yield kernel, buffers
