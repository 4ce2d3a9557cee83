"""Several members of a batch side by side, one in each lane, so that scalar algorithms become vector code."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fusel.hlo.ops.lapack import LapackCall
from fusel.hlo.shape import Shape
from fusel.loops.elements import storage_type
from fusel.loops.kernel import Frame
from fusel.loops.linalg.rows import Index, as_value
from fusel.loops.sizes import power_of_two_floor
from fusel.loops.steps import overlapping_loop
from fusel.native.builder import Builder
from fusel.native.types import Type
from fusel.native.value import Operand, Value

_CONFLICTING_STRIDE = 16  # A column of such rows would fall into few sets of the cache.
_MOST_COLUMNS = 4
_LONGEST_SIDE = 8  # Of the squares that are transposed in registers.


def span(f: Builder, start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
    """A loop for a `for`, whose body keeps its state in variables. It may have no trips."""
    if isinstance(start, Value) or isinstance(stop, Value) or range(start, stop, step):
        with f.loop(start, stop, step) as index:
            yield index


@dataclass(frozen=True)
class Matrix:
    """In local memory, with a vector for each element. A single column takes a single index."""

    pointer: Value
    type: Type
    rows: int
    columns: int
    strides: tuple[int, int]

    @property
    def transposed(self) -> Matrix:
        return replace(self, rows=self.columns, columns=self.rows, strides=self.strides[::-1])

    def places(self) -> Iterator[tuple[Value, Value]]:
        f = self.pointer.function
        return ((i, j) for i in span(f, 0, self.rows) for j in span(f, 0, self.columns))

    def swap_columns(self, first: Index, second: Index, where: Value) -> None:
        f = where.function
        with f.when(f.any(where)):
            for i in span(f, 0, self.rows):
                x, y = self[i, first], self[i, second]
                self[i, first], self[i, second] = f.select(where, y, x), f.select(where, x, y)

    def _offset(self, index: Index | tuple[Index, Index]) -> Index:
        if isinstance(index, tuple):
            index = index[0] * self.strides[0] + index[1] * self.strides[1]
        return index * self.type.lanes

    def __getitem__(self, index: Index | tuple[Index, Index]) -> Value:
        return self.pointer.function.load(self.type, self.pointer, self._offset(index))

    def __setitem__(self, index: Index | tuple[Index, Index], value: Operand) -> None:
        f = self.pointer.function
        f.store(f.coerce(value, self.type), self.pointer, self._offset(index))


def column_blocks(matrix: Matrix, first: Index) -> Iterator[list[Value]]:
    """A loop over the columns from `first` on, a few at once so that sums overlap. The last may repeat."""
    f, width = matrix.pointer.function, min(_MOST_COLUMNS, (matrix.columns + 2) // 3)
    for start in span(f, first, matrix.columns, width):
        yield [f.minimum(start + n, matrix.columns - 1) for n in range(width)]


class Group:
    """The members that one task works on. Lanes beyond the batch's end repeat its last member."""

    def __init__(self, call: LapackCall, lanes: int, frame: Frame, number: Index) -> None:
        self.call, self.f = call, frame.f
        self.type = storage_type(call.dtype).vector(lanes)
        self.limits = np.finfo(call.dtype.numpy)
        self._frame, self._first = frame, as_value(frame.f, number * lanes)

    def matrix(self, rows: int, columns: int = 1, element: Type | None = None) -> Matrix:
        type = self.type.of(element or self.type)
        stride = columns + (columns % _CONFLICTING_STRIDE == 0)
        pointer = self._frame.local(rows * stride * type.lanes * type.element_bytes)
        return Matrix(pointer, type, rows, columns, (stride, 1))

    def number(self, value: float) -> Value:
        return self.f.constant(self.type, value)

    def size(self, x: Value) -> Value:
        return self.f.intrinsic("fabs", x)

    def power_of_two(self, size: Value) -> Value:
        """One near `size` that has an exact reciprocal."""
        f, limits = self.f, self.limits
        bounded = f.minimum(f.maximum(size, float(limits.tiny)), 1 / float(limits.tiny))
        return (bounded.bitcast(self.type.unsigned) >> limits.nmant << limits.nmant).bitcast(self.type)

    def read(self, operand: int) -> Matrix:
        shape = self.call.operands[operand]
        matrix = self.matrix(shape.dims[0], math.prod(shape.dims[1:]))
        for type, members, elements in self._squares(self._frame.operands[operand], shape, matrix):
            for place, value in zip(
                elements, self.f.transpose([self.f.load(type, at) for at in members]), strict=True
            ):
                self.f.store(value, place)
        return matrix

    def write(self, result: int, matrix: Matrix) -> None:
        """`matrix` is in the result's order, and not a transposed view."""
        shape = self.call.results[result]
        for type, members, elements in self._squares(self._frame.results[result], shape, matrix):
            for place, value in zip(
                members, self.f.transpose([self.f.load(type, at) for at in elements]), strict=True
            ):
                self.f.store(value, place)

    def write_each(self, result: int, value: Value) -> None:
        """A result of one element for each member."""
        matrix = self.matrix(1, element=value.type)
        matrix[0] = value
        self.write(result, matrix)

    def _squares(
        self, buffer: Value, shape: Shape, matrix: Matrix
    ) -> Iterator[tuple[Type, list[Value], list[Value]]]:
        """Squares of members by elements: their rows in the buffer, and their columns in the matrix."""
        f, lanes, count = self.f, self.type.lanes, shape.element_count
        run = count if matrix.strides[0] == matrix.columns else matrix.columns
        side = power_of_two_floor(min(run, lanes, _LONGEST_SIDE))
        type = matrix.type.vector(side)
        with (
            f.loop(0, lanes, side) as lane,
            f.loop(0, count // run) as row,
            overlapping_loop(f, 0, run, side) as element,
        ):
            members = [f.minimum(self._first + lane + n, self.call.count - 1) for n in range(side)]
            corner = (row * matrix.strides[0] + element) * lanes + lane
            yield (
                type,
                [
                    f.address(f.address(buffer, member * count, type), row * run + element, type)
                    for member in members
                ],
                [f.address(matrix.pointer, corner + n * lanes, type) for n in range(side)],
            )
