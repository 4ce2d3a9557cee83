"""A small matrix held as one vector for each row, so that an algorithm is written once for two forms.

A few rows are values, and loops over them unroll: every offset is then constant, and LLVM keeps the matrix
and the buffers around it in registers. More rows live in local memory, and loops over them are real.
"""

from collections.abc import Iterator

from fusel.loops.kernel import Frame
from fusel.native.builder import Builder
from fusel.native.function import Variable
from fusel.native.types import S32, S64, Type
from fusel.native.value import Value

Index = int | Value

MOST_UNROLLED = 8


class Rows:
    def __init__(self, frame: Frame, type: Type, count: int) -> None:
        self.f = frame.f
        self.type = type
        self.count = count
        self._values: dict[Index, Value] = {}
        self._stride = 1 << (type.lanes - 1).bit_length()
        byte_size = count * self._stride * type.element_bytes
        self._memory = frame.local(byte_size) if count > MOST_UNROLLED else None

    def span(self, start: Index = 0, stop: int | None = None) -> Iterator[Index]:
        """Row numbers for a `for`, whose body must keep other state in variables."""
        stop = self.count if stop is None else stop
        if self._memory is None:
            assert isinstance(start, int)
            yield from range(start, stop)
        else:
            with self.f.loop(start, stop) as index:
                yield index

    def __getitem__(self, row: Index) -> Value:
        if self._memory is None:
            return self._values[row]
        return self.f.load(self.type, self._memory, row * self._stride)

    def __setitem__(self, row: Index, value: Value) -> None:
        if self._memory is None:
            self._values[row] = value
        else:
            self.f.store(value, self._memory, row * self._stride)

    def at(self, row: Index, column: Index) -> Value:
        if self._memory is None:
            return self.f.lane(self._values[row], column)
        return self.f.load(self.type.scalar, self._memory, row * self._stride + column)

    def swap(self, row: Index, other: Value) -> None:
        """Exchange `row` with one that is not above it, without a branch."""
        first = self[row]
        if self._memory is not None:
            self[row], self[other] = self[other], first
            return
        # Comparing whole vectors gives blends, where a scalar condition would become a branch.
        chosen = self.f.splat(other.to(self.type.scalar.signed), self.type.lanes)
        for below in self.span(row + 1):
            is_chosen = chosen.eq(below)
            self[row] = self.f.select(is_chosen, self[below], self[row])
            self[below] = self.f.select(is_chosen, first, self[below])

    def merge(self, column: Index, before: Value, at: Value, after: Value) -> Value:
        """A row with the lanes of `before` up to `column`, then one of `at`, then those of `after`."""
        f, lanes = self.f, self.type.lanes
        before, at, after = (f.splat(value, lanes) for value in (before, at, after))
        if isinstance(column, int):
            head = f.shuffle(before, at, [n + lanes * (n >= column) for n in range(lanes)])
            return f.shuffle(head, after, [n + lanes * (n > column) for n in range(lanes)])
        numbers = f.constant(self.type.signed, range(lanes))
        column = column.to(self.type.scalar.signed)
        return f.select(numbers > column, after, f.select(numbers.eq(column), at, before))


def as_value(f: Builder, index: Index) -> Value:
    return f.constant(S64, index) if isinstance(index, int) else index


def as_fortran_index(f: Builder, index: Index) -> Value:
    return f.constant(S32, index + 1) if isinstance(index, int) else (index + 1).to(S32)


def note_failure(info: Variable, has_failed: Value, column: Index) -> None:
    f, earlier = has_failed.function, info.get()
    info.set(f.select(has_failed & earlier.eq(0), as_fortran_index(f, column), earlier))


def load_strided(f: Builder, type: Type, pointer: Value, offset: Index, stride: int) -> Value:
    if stride == 1:
        return f.load(type, pointer, offset)
    first = f.address(pointer, offset, type)
    return f.pack([f.load(type.scalar, first, lane * stride) for lane in range(type.lanes)])


def store_strided(f: Builder, value: Value, pointer: Value, offset: Index, stride: int) -> None:
    if stride == 1:
        f.store(value, pointer, offset)
        return
    first = f.address(pointer, offset, value.type)
    for lane in range(value.type.lanes):
        f.store(f.lane(value, lane), first, lane * stride)
