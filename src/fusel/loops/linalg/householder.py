"""Householder reflections across a batch, stored as LAPACK stores them and with its signs."""

from fusel.loops.linalg.lanes import Group, Matrix, column_blocks, span
from fusel.loops.linalg.rows import Index


class Reflections:
    """Reflection k is I - tau[k] v v', where v is 1 in row k + `shift`, and column k of `a` below that."""

    def __init__(self, group: Group, a: Matrix, taus: Matrix, shift: int = 0) -> None:
        self.group, self.a, self.taus, self.shift = group, a, taus, shift
        self._vector = group.matrix(a.rows)

    def make(self, k: Index) -> None:
        """The one that clears column k below its row, where it leaves the column's norm."""
        group, f, a, top = self.group, self.group.f, self.a, k + self.shift
        largest, sum_of_squares = f.variable(group.number(0)), f.variable(group.number(0))
        for i in span(f, top + 1, a.rows):
            size, so_far = group.size(a[i, k]), largest.get()
            largest.set(f.select(size.ne(size) | (size > so_far), size, so_far))
        is_clear = largest.get().eq(0)
        scale = group.power_of_two(f.maximum(largest.get(), group.size(a[top, k])))
        inverse = 1 / scale
        for i in span(f, top, a.rows):
            scaled = a[i, k] * inverse
            sum_of_squares.set(f.multiply_add(scaled, scaled, sum_of_squares.get()))
        alpha = a[top, k] * inverse
        beta = -f.intrinsic("copysign", f.intrinsic("sqrt", sum_of_squares.get()), alpha)
        factor = f.select(is_clear, 0, 1 / (alpha - beta))
        for i in span(f, top + 1, a.rows):
            a[i, k] = a[i, k] * inverse * factor
        a[top, k] = f.select(is_clear, a[top, k], beta * scale)
        self.taus[k] = f.select(is_clear, 0, (beta - alpha) / beta)

    def apply(self, k: Index, target: Matrix, first_column: Index) -> None:
        group, f, v, top = self.group, self.group.f, self._vector, k + self.shift
        v[top] = 1
        for i in span(f, top + 1, v.rows):
            v[i] = self.a[i, k]
        tau = self.taus[k]
        for columns in column_blocks(target, first_column):
            sums = [f.variable(group.number(0)) for _ in columns]
            for i in span(f, top, v.rows):
                component = v[i]
                for j, total in zip(columns, sums, strict=True):
                    total.set(f.multiply_add(component, target[i, j], total.get()))
            weights = [f.select(tau.eq(0), -0.0, -tau * total.get()) for total in sums]
            for i in span(f, top, v.rows):
                component = v[i]
                news = [
                    f.multiply_add(w, component, target[i, j]) for j, w in zip(columns, weights, strict=True)
                ]
                for j, new in zip(columns, news, strict=True):
                    target[i, j] = new

    def multiply_out(self, count: int, product: Matrix) -> None:
        """The leading columns of the product of the first `count`."""
        f = self.group.f
        for i, j in product.places():
            product[i, j] = i.eq(j).to(product.type)
        for k in span(f, count - 1, -1, -1):
            self.apply(k, product, k + self.shift)


def factor_qr(group: Group) -> None:
    a = group.read(0)
    reflections = Reflections(group, a, group.matrix(min(a.rows, a.columns)))
    for k in span(group.f, 0, reflections.taus.rows):
        reflections.make(k)
        reflections.apply(k, a, k + 1)
    group.write(0, a)
    group.write(1, reflections.taus)


def form_q(group: Group) -> None:
    a, taus = group.read(0), group.read(1)
    q = group.matrix(a.rows, a.columns)
    Reflections(group, a, taus).multiply_out(taus.rows, q)
    group.write(0, q)
