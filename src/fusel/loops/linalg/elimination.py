"""LU, Cholesky and tridiagonal solves across a batch. Pivots and `info` follow LAPACK."""

import math
from collections.abc import Sequence

from fusel.loops.linalg.lanes import Group, Matrix, column_blocks, span
from fusel.loops.linalg.rows import Index, note_failure
from fusel.native.types import S32
from fusel.native.value import Value


def _eliminate(target: Matrix, row: Value, first_column: Index, multipliers: Matrix) -> None:
    """Subtracts from one row, from a column on, its multiples of all the rows above."""
    f = row.function
    for columns in column_blocks(target, first_column):
        totals = [f.variable(target[row, j]) for j in columns]
        for above in span(f, 0, row):
            multiplier = -multipliers[row, above]
            for j, total in zip(columns, totals, strict=True):
                total.set(f.multiply_add(multiplier, target[above, j], total.get()))
        for j, total in zip(columns, totals, strict=True):
            target[row, j] = total.get()


def factor_cholesky(group: Group) -> None:
    f, a, has_info = group.f, group.read(0), len(group.call.results) > 1
    upper, n = a if group.call.modes["uplo"] == "U" else a.transposed, a.rows
    info = f.variable(f.constant(group.type.of(S32), 0))
    for k in span(f, 0, n):
        _eliminate(upper, k, k, upper.transposed)
        note_failure(info, upper[k, k] <= 0, k)
        upper[k, k] = root = f.intrinsic("sqrt", upper[k, k])
        for j in span(f, k + 1, n):
            upper[k, j] *= 1 / root
    if has_info:
        group.write_each(1, info.get())
    else:
        has_failed = info.get().ne(0) | ~(upper[n - 1, n - 1] > 0)
        for i, j in upper.places():
            upper[i, j] = f.select(has_failed, math.nan, f.select(j < i, 0, upper[i, j]))
    group.write(0, a)


def factor_lu(group: Group) -> None:
    f, a = group.f, group.read(0)
    pivots = group.matrix(min(a.rows, a.columns), element=S32)
    info = f.variable(f.constant(pivots.type, 0))
    for k in span(f, 0, pivots.rows):
        _eliminate(a.transposed, k, k, a.transposed)
        largest, chosen = f.variable(group.size(a[k, k])), f.variable(f.splat(k.to(S32), pivots.type.lanes))
        for i in span(f, k + 1, a.rows):
            size = group.size(a[i, k])
            chosen.set(f.select(size > largest.get(), i.to(S32), chosen.get()))
            largest.set(f.maximum(size, largest.get()))
        pivots[k] = chosen.get() + 1
        for i in span(f, k + 1, a.rows):
            a.transposed.swap_columns(k, i, chosen.get().eq(i.to(S32)))
        pivot = a[k, k]
        note_failure(info, pivot.eq(0), k)
        for i in span(f, k + 1, a.rows):
            a[i, k] /= f.select(pivot.eq(0), 1, pivot)  # Under a zero pivot all is zero, and stays so.
        _eliminate(a, k, k + 1, a)
    group.write(0, a)
    group.write(1, pivots)
    group.write_each(2, info.get())


def solve_tridiagonal(group: Group) -> None:
    """With partial pivoting. `below[i + 1]` becomes the element of row i on the second diagonal above."""
    f, (below, diagonal, above, x) = group.f, map(group.read, range(4))
    n, info = x.rows, f.variable(f.constant(group.type.of(S32), 0))
    unread = above[n - 1]
    for i in span(f, 0, n - 1):
        swaps = ~(group.size(diagonal[i]) >= group.size(below[i + 1]))

        def ordered(upper: Value, lower: Value, swaps: Value = swaps) -> Sequence[Value]:
            return f.select(swaps, lower, upper), f.select(swaps, upper, lower)

        pivot, other = ordered(diagonal[i], below[i + 1])
        note_failure(info, pivot.eq(0), i)
        diagonal[i], factor = pivot, -other / pivot
        above[i], rest = ordered(above[i], diagonal[i + 1])
        diagonal[i + 1] = f.multiply_add(factor, above[i], rest)
        second, rest = ordered(group.number(0), above[i + 1])
        above[i + 1] = f.select(swaps, factor * second, rest)
        below[i + 1] = f.select(i < n - 2, second, below[i + 1])
        for j in span(f, 0, x.columns):
            x[i, j], rest = ordered(x[i, j], x[i + 1, j])
            x[i + 1, j] = f.multiply_add(factor, x[i, j], rest)
    above[n - 1] = unread
    note_failure(info, diagonal[n - 1].eq(0), n - 1)
    for i in span(f, n - 1, -1, -1):
        near, far = f.minimum(i + 1, n - 1), f.minimum(i + 2, n - 1)
        for j in span(f, 0, x.columns):
            rest = f.select(i < n - 2, f.multiply_add(-below[near], x[far, j], x[i, j]), x[i, j])
            x[i, j] = f.select(i < n - 1, f.multiply_add(-above[i], x[near, j], rest), rest) / diagonal[i]
    for number, matrix in enumerate((below, diagonal, above, x)):
        group.write(number, matrix)
    group.write_each(4, info.get())
