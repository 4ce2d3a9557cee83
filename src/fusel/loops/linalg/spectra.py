"""Symmetric eigendecomposition and SVD across a batch: reflections to a band, then implicit QR steps.

All lanes work on the same trailing element until each has converged. A lane sits out, with rotations that
change nothing, wherever its own unreduced block does not reach. Matrices are scaled to a size near 1 first,
so no square overflows, and what underflows is negligible.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from fusel.hlo.ops.lapack import SIGN_WEIGHT_RATIO
from fusel.loops.linalg.householder import Reflections
from fusel.loops.linalg.lanes import Group, Matrix, span
from fusel.native.types import S32, S64
from fusel.native.value import Value

# Steps for one value. After the first number, elements count as zero beside the whole matrix, and no longer
# only beside their neighbours; after the second, the member has failed.
_CAREFUL_STEPS, _MOST_STEPS = 10, 60
Rotation = tuple[Value, Value]  # A cosine and a sine.


def decompose_symmetric(group: Group) -> None:
    f, a, modes = group.f, group.read(0), group.call.modes
    n, given = a.rows, a if modes["uplo"] == "L" else a.transposed
    for i in span(f, 1, n):
        for j in span(f, 0, i):
            given[j, i] = given[i, j]
    band = _Band(group, a)
    reflections = Reflections(group, a, group.matrix(n), shift=1)
    for k in span(f, 0, n - 2):
        reflections.make(k)
        reflections.apply(k, a, k + 1)
        reflections.apply(k, a.transposed, k + 1)
    band.take_from(a.transposed)
    vectors = [group.matrix(n, n)] if modes["mode"] == "V" else []
    for matrix in vectors:
        reflections.multiply_out(n - 2, matrix)
    band.converge(lambda first, last: _step_symmetric(band, vectors, first, last))
    band.sort(vectors, is_descending=False)
    band.finish(vectors, dict(enumerate(vectors)), values=1, info=2)


def decompose_singular(group: Group) -> None:
    f, given = group.f, group.read(0)
    is_tall = given.rows >= given.columns
    a = given if is_tall else given.transposed
    band, n = _Band(group, a), a.columns
    left, right = Reflections(group, a, group.matrix(n)), Reflections(group, a.transposed, group.matrix(n), 1)
    for k in span(f, 0, n):
        left.make(k)
        left.apply(k, a, k + 1)
        with f.when(k < n - 2):
            right.make(k)
            right.apply(k, a.transposed, k + 1)
    band.take_from(a)
    results: dict[int, Matrix] = {}
    if group.call.modes["mode"] != "N":
        results = {2: group.matrix(given.rows, n), 3: group.matrix(n, given.columns)}
    vectors = [results[2], results[3].transposed] if results else []
    sides = vectors if is_tall else vectors[::-1]
    for reflections, count, matrix in zip((left, right), (n, max(0, n - 2)), sides, strict=False):
        reflections.multiply_out(count, matrix)
    band.converge(lambda first, last: _step_singular(band, sides, first, last))
    for k in span(f, 0, n):
        _negate_column(vectors[:1], k, band.diagonal[k] < 0)
        band.diagonal[k] = group.size(band.diagonal[k])
    band.sort(vectors, is_descending=True)
    band.finish(vectors, results, values=1, info=4)


class _Band:
    """A diagonal, and the elements beside it. `beside[k]` joins rows k - 1 and k; its ends are spare."""

    def __init__(self, group: Group, a: Matrix) -> None:
        """Scales `a`, and clears the members that are not finite."""
        self.group, self.f, self.n = group, (f := group.f), min(a.rows, a.columns)
        self.diagonal, self.beside = group.matrix(self.n), group.matrix(self.n + 1)
        self.rounding = float(group.limits.eps) / 2
        largest, zero = f.variable(group.number(0)), f.variable(group.number(0))
        for i in a.places():
            largest.set(f.maximum(group.size(a[i]), largest.get()))
            zero.set(zero.get() + a[i] * 0)
        self.is_finite, self.scale = zero.get().eq(0), group.power_of_two(largest.get())
        for i in a.places():
            a[i] = f.select(self.is_finite, a[i] * (1 / self.scale), 0)
        self.info = f.variable(f.select(self.is_finite, f.constant(S32, 0), -1))

    def take_from(self, upper: Matrix) -> None:
        self.beside[0] = self.beside[self.n] = 0
        for k in span(self.f, 0, self.n):
            self.diagonal[k] = upper[k, k]
        for k in span(self.f, 1, self.n):
            self.beside[k] = upper[k - 1, k]

    def converge(self, step: Callable[[Value, Value], None]) -> None:
        """`step(first, last)` works on the rows from each lane's `first` to `last`."""
        f, d, e = self.f, self.diagonal, self.beside
        for last in span(f, self.n - 1, 0, -1):
            steps = f.variable(f.constant(S64, 0))
            with f.forever() as iteration:
                floor = f.select(
                    steps.get() < _CAREFUL_STEPS, self.group.number(self.rounding**4), self.rounding**2
                )
                first = f.variable(self.group.number(0))
                for k in span(f, 1, last + 1):
                    is_small = e[k] * e[k] <= f.multiply_add(
                        self.group.size(d[k - 1] * d[k]), self.rounding**2, floor
                    )
                    e[k] = f.select(is_small, 0, e[k])
                    first.set(f.select(is_small, k.to(d.type), first.get()))
                is_busy = first.get() < last.to(d.type)
                self.info.set(f.select(is_busy & steps.get().eq(_MOST_STEPS), 1, self.info.get()))
                iteration.exit_if(~f.any(is_busy) | steps.get().eq(_MOST_STEPS))
                step(first.get(), last)
                steps.set(steps.get() + 1)
            e[last] = 0

    def chase(self, first: Value, last: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Each row before `last`, with the lanes whose blocks begin there and those that began before."""
        for k in span(self.f, 0, last):
            yield k, first.eq(k.to(first.type)), first < k.to(first.type)

    def rotation(self, x: Value, y: Value, is_active: Value) -> tuple[Rotation, Value]:
        """The one that turns (x, y) into (r, 0), and r."""
        f, square = self.f, self.f.multiply_add(x, x, y * y)
        turns = is_active & (square > float(self.group.limits.tiny) / self.rounding)
        norm = f.intrinsic("sqrt", square)
        inverse = 1 / norm
        return (f.select(turns, x * inverse, 1), f.select(turns, y * inverse, 0)), f.select(turns, norm, x)

    def sort(self, vectors: Sequence[Matrix], *, is_descending: bool) -> None:
        f, d = self.f, self.diagonal
        for end in span(f, self.n, 1, -1):
            for k in span(f, 1, end):
                swaps = d[k - 1] < d[k] if is_descending else d[k - 1] > d[k]
                for matrix in (d.transposed, *vectors):
                    matrix.swap_columns(k - 1, k, swaps)

    def finish(self, vectors: Sequence[Matrix], results: dict[int, Matrix], values: int, info: int) -> None:
        """Fixes the signs by the first of `vectors`, undoes the scaling, and writes the results."""
        group, f = self.group, self.f
        for k in span(f, 0, self.n):
            self.diagonal[k] *= self.scale
            for leading in vectors[:1]:
                total = f.variable(group.number(0))
                for i in span(f, leading.rows - 1, -1, -1):
                    total.set(f.multiply_add(total.get(), SIGN_WEIGHT_RATIO, leading[i, k]))
                _negate_column(vectors, k, total.get() < 0)
        for number, matrix in (results | {values: self.diagonal}).items():
            with f.when(~f.all(self.is_finite), is_rare=True):
                for place in matrix.places():
                    matrix[place] = f.select(self.is_finite, matrix[place], math.nan)
            group.write(number, matrix)
        group.write_each(info, self.info.get())


def _negate_column(matrices: Sequence[Matrix], k: Value, where: Value) -> None:
    for matrix in matrices:
        for i in span(k.function, 0, matrix.rows):
            matrix[i, k] = k.function.select(where, 0 - matrix[i, k], matrix[i, k])


def _rotate(rotation: Rotation, x: Value, y: Value) -> tuple[Value, Value]:
    (cosine, sine), f = rotation, x.function
    return f.multiply_add(cosine, x, sine * y), f.multiply_add(cosine, y, -sine * x)


def _rotate_columns(matrices: Sequence[Matrix], rotations: Sequence[Rotation], k: Value) -> None:
    for matrix, rotation in zip(matrices, rotations, strict=False):
        for i in span(k.function, 0, matrix.rows):
            matrix[i, k], matrix[i, k + 1] = _rotate(rotation, matrix[i, k], matrix[i, k + 1])


def _step_symmetric(band: _Band, vectors: Sequence[Matrix], first: Value, last: Value) -> None:
    """With Wilkinson's shift."""
    f, d, e = band.f, band.diagonal, band.beside
    half, square = (d[last - 1] - d[last]) * 0.5, e[last] * e[last]
    root = f.intrinsic("copysign", f.intrinsic("sqrt", f.multiply_add(half, half, square)), half)
    shift = d[last] - square / (half + root)
    bulge = f.variable(band.group.number(0))
    for k, begins, has_begun in band.chase(first, last):
        before, here, after = e[k], e[k + 1], e[k + 2]
        x, y = f.select(begins, d[k] - shift, before), f.select(begins, here, bulge.get())
        (cosine, sine), norm = band.rotation(x, y, begins | has_begun)
        mixed = f.multiply_add(sine, d[k + 1] - d[k], cosine * (here + here))
        d[k], d[k + 1] = f.multiply_add(sine, mixed, d[k]), f.multiply_add(-sine, mixed, d[k + 1])
        e[k], e[k + 1] = f.select(has_begun, norm, before), f.multiply_add(cosine, mixed, -here)
        e[k + 2] = cosine * after
        bulge.set(sine * after)
        _rotate_columns(vectors, [(cosine, sine)], k)


def _step_singular(band: _Band, vectors: Sequence[Matrix], first: Value, last: Value) -> None:
    """A zero on the diagonal would stop a shifted step, so such a block takes one without a shift."""
    group, f, d, e = band.group, band.f, band.diagonal, band.beside
    largest, has_zero = f.variable(group.number(band.rounding)), f.variable(first.ne(first))
    for k in span(f, 0, last + 1):
        size = f.maximum(group.size(d[k]), group.size(e[k]))
        largest.set(f.select(first <= k.to(d.type), f.maximum(size, largest.get()), largest.get()))
    is_busy = first < last.to(d.type)
    for k in span(f, 0, last + 1):
        is_zero = is_busy & (first <= k.to(d.type)) & (group.size(d[k]) <= largest.get() * band.rounding)
        d[k] = f.select(is_zero, 0, d[k])
        has_zero.set(has_zero.get() | is_zero)
    with f.when(f.any(has_zero.get())):
        _step_without_shift(band, vectors, f.select(has_zero.get(), first, last.to(d.type)), last)
    _step_with_shift(band, vectors, f.select(has_zero.get(), last.to(d.type), first), last)


def _step_with_shift(band: _Band, vectors: Sequence[Matrix], first: Value, last: Value) -> None:
    """The shift is the smaller singular value of the last two rows."""
    group, f, d, e = band.group, band.f, band.diagonal, band.beside
    p, q, square = group.size(d[last - 1]), group.size(d[last]), e[last] * e[last]
    roots = [f.intrinsic("sqrt", f.multiply_add(x, x, square)) for x in (p + q, p - q)]
    shift = 2 * p * q / (roots[0] + roots[1])
    bulge = f.variable(group.number(0))
    for k, begins, has_begun in band.chase(first, last):
        shifted = (d[k] - shift) * ((d[k] + shift) / d[k])
        x, y = f.select(begins, shifted, e[k]), f.select(begins, e[k + 1], bulge.get())
        right, norm = band.rotation(x, y, begins | has_begun)
        e[k] = f.select(has_begun, norm, e[k])
        x, above = _rotate(right, d[k], e[k + 1])
        left, d[k] = band.rotation(x, right[1] * d[k + 1], begins | has_begun)
        e[k + 1], d[k + 1] = _rotate(left, above, right[0] * d[k + 1])
        bulge.set(left[1] * e[k + 2])
        e[k + 2] *= left[0]
        _rotate_columns(vectors, [left, right], k)


def _step_without_shift(band: _Band, vectors: Sequence[Matrix], first: Value, last: Value) -> None:
    """Demmel and Kahan's form, which subtracts nothing, and so moves an exact zero to the block's end."""
    f, d, e = band.f, band.diagonal, band.beside
    right_cosine, left_cosine, left_sine = (f.variable(band.group.number(x)) for x in (1, 1, 0))
    for k, begins, has_begun in band.chase(first, last):
        right, norm = band.rotation(d[k] * right_cosine.get(), e[k + 1], begins | has_begun)
        e[k] = f.select(has_begun, left_sine.get() * norm, e[k])
        left, d[k] = band.rotation(left_cosine.get() * norm, d[k + 1] * right[1], begins | has_begun)
        for variable, value in (right_cosine, right[0]), (left_cosine, left[0]), (left_sine, left[1]):
            variable.set(value)
        _rotate_columns(vectors, [left, right], k)
    rest = d[last] * right_cosine.get()
    d[last] = rest * left_cosine.get()
    e[last] = f.select(first < last.to(d.type), rest * left_sine.get(), e[last])
