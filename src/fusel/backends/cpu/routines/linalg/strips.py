"""Forward substitution on a strip of columns, one in each lane, a block of rows at a time.

Nearly all the work is to subtract the earlier rows from a block, which stays in registers meanwhile.
"""

from collections.abc import Callable
from dataclasses import dataclass

from fusel.loops.linalg.rows import Index
from fusel.loops.points import CACHE_LINE
from fusel.native.builder import Builder
from fusel.native.target import Target
from fusel.native.types import Type
from fusel.native.value import Value

MOST_ROWS = 8


def most_rows(target: Target, vectors: int) -> int:
    """Of a block, beside the registers that its factors are loaded into."""
    return min(MOST_ROWS, (target.vector_registers - vectors - 1) // vectors)


@dataclass(frozen=True)
class Strip:
    f: Builder
    type: Type  # Of a row.
    rows: int  # Of a block.
    row: Callable[[Index], Value]  # Its address.
    coefficient: Callable[[Value, Value], Value]  # The address of what multiplies row j in equation i.
    down: int  # From one equation's coefficient to the next one's, within a block.
    is_far: bool = False  # Whether each step has its coefficients in another page.

    def subtract_earlier_rows(self, top: Value) -> None:
        """From the block that starts at `top`, if that is past row 0."""
        f, size = self.f, self.type.element_bytes
        vector = self.type.vector(min(self.type.lanes, f.unit.target.vector_bytes // size))
        columns = range(0, self.type.lanes, vector.lanes)
        with f.when(top > 0):
            places = [self.row(top + n) for n in range(self.rows)]
            block = [[f.variable(f.load(vector, place, column)) for column in columns] for place in places]
            with f.repeat(top) as k:
                solved = [f.load(vector, self.row(k), column) for column in columns]
                first = self.coefficient(top, k)
                if self.is_far:
                    f.prefetch(f.address(first, self.down * (self.rows + CACHE_LINE // size), vector))
                for n, totals in enumerate(block):
                    factor = -f.splat(f.load(vector.scalar, first, n * self.down), vector.lanes)
                    for total, part in zip(totals, solved, strict=True):
                        total.set(f.multiply_add(factor, part, total.get()))
            for place, totals in zip(places, block, strict=True):
                for column, total in zip(columns, totals, strict=True):
                    f.store(total.get(), place, column)

    def divide(self, k: Value, pivot: Value) -> None:
        self.f.store(self.f.load(self.type, self.row(k)) / pivot, self.row(k))

    def eliminate(self, k: Value, end: Value) -> None:
        """Subtracts row k from the later rows of its block."""
        f, solved = self.f, self.f.load(self.type, self.row(k))
        with f.loop(k + 1, end) as i:
            factor = -f.load(self.type.scalar, self.coefficient(i, k))
            f.store(f.multiply_add(factor, solved, f.load(self.type, self.row(i))), self.row(i))
