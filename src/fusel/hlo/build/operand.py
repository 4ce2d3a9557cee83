"""Arrays of HLO with the manners of NumPy: arithmetic broadcasts, and shapes change through methods."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from fusel.errors import VerifyError
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.build.formula import Term
from fusel.hlo.dtype import DType, integer_limits
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.ops.checks import array_of, other_axes, pick, replaced
from fusel.hlo.ops.definition import OpDef
from fusel.hlo.shape import Dims, Shape

Combine = Callable[["Operand", "Operand"], "Operand"]


def require(condition: object, message: str) -> None:
    if not condition:
        raise VerifyError(message)


def broadcast_dims(*shapes: Dims) -> Dims:
    dims: list[int] = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        dims.append(next((size for size in sizes if size != 1), 1))
        if any(size not in (1, dims[-1]) for size in sizes):
            raise VerifyError(f"the shapes {' and '.join(str(list(x)) for x in shapes)} do not broadcast")
    return tuple(reversed(dims))


def neutral_element(op: OpDef, dtype: DType) -> float:
    """Where a reduction by `op` starts."""
    if op is not ops.MAXIMUM and op is not ops.MINIMUM:
        return int(op is ops.MULTIPLY or op is ops.AND)
    if dtype.is_float:
        return -math.inf if op is ops.MAXIMUM else math.inf
    require(dtype.is_integer, f"{dtype} has no order")
    return integer_limits(dtype)[op is ops.MINIMUM]


def scalar_function(dtypes: Iterable[DType], body: Callable[..., Operand | list[Operand]]) -> Computation:
    """What a reduce or scatter calls."""

    def root(b: Builder, *parameters: Instruction) -> Instruction:
        result = body(*(Operand(b, x) for x in parameters))
        return b.pack([x.instruction for x in result]) if isinstance(result, list) else result.instruction

    return build_computation("combine", [Shape(dtype) for dtype in dtypes], root)


def _unary(op: OpDef) -> Callable[[Operand], Operand]:
    return lambda x: x.apply(op)


def _binary(op: OpDef) -> Callable[[Operand, Operand | float], Operand]:
    return lambda x, y: x.apply(op, y)


class Operand(Term):
    __slots__ = ()

    maximum, minimum = _binary(ops.MAXIMUM), _binary(ops.MINIMUM)
    exp, log, log1p = _unary(ops.EXPONENTIAL), _unary(ops.LOG), _unary(ops.LOG_PLUS_ONE)
    sqrt, rsqrt, sign, floor = _unary(ops.SQRT), _unary(ops.RSQRT), _unary(ops.SIGN), _unary(ops.FLOOR)

    @property
    def shape(self) -> Shape:
        return self.instruction.array

    @property
    def dims(self) -> Dims:
        return self.instruction.array.dims

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    def __str__(self) -> str:
        return str(self.shape)

    def like(self, value: Term | float) -> Self:
        """A number becomes a scalar, which arithmetic then broadcasts."""
        if isinstance(value, Term):
            return self.beside(value.instruction)
        try:
            return self.beside(self.b.full(Shape(self.dtype), value))
        except (OverflowError, ValueError):
            raise VerifyError(f"{self.dtype} cannot hold {value}") from None

    def filled(self, value: float) -> Self:
        return self.like(value).broadcast(self.dims)

    def apply(self, op: OpDef, *others: Term | float) -> Self:
        return self.beside(self.b.emit(op, *self.aligned(others)))

    def compare(self, direction: at.Direction, other: Term | float) -> Self:
        x, y = self.aligned([other])
        return self.beside(self.b.compare(x, direction, y))

    def clip(self, low: Operand | float, high: Operand | float) -> Operand:
        return self.minimum(high).maximum(low)

    def widened(self) -> Self:
        """In the type that sums and formulas on this one are computed in."""
        return self.to(DType.F32) if self.dtype.is_float and self.dtype.is_narrow else self

    def conjugate(self) -> Self:
        if not self.dtype.is_complex:
            return self
        return self.apply(ops.REAL).apply(ops.COMPLEX, -self.apply(ops.IMAG))

    def aligned(self, others: Sequence[Term | float]) -> list[Instruction]:
        operands = [self, *map(self.like, others)]
        if any(x.dims != self.dims for x in operands):
            dims = broadcast_dims(*(x.dims for x in operands))
            operands = [x.broadcast(dims) for x in operands]
        return [x.instruction for x in operands]

    # Shapes.

    def of_rank(self, least: int, most: float | None = None) -> Self:
        """This array, which must have `least` axes, or up to `most`."""
        most = least if most is None else most
        if not least <= self.rank <= most:
            wanted = (
                least if most == least else f"{least} or more" if most == math.inf else f"{least} to {most}"
            )
            raise VerifyError(f"the input {self} must have rank {wanted}")
        return self

    def of_dims(self, dims: Sequence[int]) -> Self:
        if self.dims != tuple(dims):
            raise VerifyError(f"the input {self} must have the shape {list(dims)}")
        return self

    def of_types(self, types: frozenset[DType]) -> Self:
        array_of(self.instruction, types)
        return self

    def reshape(self, dims: Iterable[int]) -> Self:
        return self.beside(self.b.reshape(self.instruction, tuple(dims)))

    def transpose(self, axes: Iterable[int]) -> Self:
        return self.beside(self.b.transpose(self.instruction, tuple(axes)))

    def move_axis(self, source: int, target: int) -> Self:
        axes = list(other_axes(self.rank, (source,)))
        return self.transpose([*axes[:target], source, *axes[target:]])

    def reverse(self, axes: Iterable[int]) -> Self:
        return self.beside(self.b.reverse(self.instruction, tuple(axes)))

    def spread(self, dims: Sequence[int], axes: Iterable[int]) -> Self:
        """Broadcast to `dims`, with this array's axes landing on `axes`."""
        return self.beside(self.b.broadcast(self.instruction, dims, tuple(axes)))

    def broadcast(self, dims: Sequence[int]) -> Self:
        """Broadcast as NumPy does."""
        own, offset = self.dims, len(dims) - self.rank
        if own == dims:
            return self
        kept = tuple(axis for axis, size in enumerate(own) if offset >= 0 and size == dims[offset + axis])
        if offset < 0 or any(own[axis] != 1 for axis in other_axes(len(own), kept)):
            raise VerifyError(f"{self} does not broadcast to the shape {list(dims)}")
        return self.reshape(pick(own, kept)).spread(dims, [offset + axis for axis in kept])

    def insert_axis(self, axis: int) -> Self:
        return self.reshape((*self.dims[:axis], 1, *self.dims[axis:]))

    def slice(self, starts: Sequence[int], limits: Sequence[int], strides: Sequence[int] = ()) -> Self:
        return self.beside(self.b.slice(self.instruction, starts, limits, strides))

    def slice_axis(self, axis: int, start: int, limit: int, stride: int = 1) -> Self:
        return self.beside(self.b.slice_axis(self.instruction, axis, start, limit, stride))

    def unstack(self, axis: int) -> list[Self]:
        dims = self.dims[:axis] + self.dims[axis + 1 :]
        return [self.slice_axis(axis, i, i + 1).reshape(dims) for i in range(self.dims[axis])]

    def pad(
        self, fill: Operand | float, low: Sequence[int], high: Sequence[int], interior: Sequence[int] = ()
    ) -> Self:
        return self.beside(self.b.pad(self.instruction, self.like(fill).instruction, low, high, interior))

    def pad_axis(self, axis: int, low: int, high: int, fill: float = 0) -> Self:
        none = (0,) * self.rank
        return self.pad(fill, replaced(none, axis, low), replaced(none, axis, high))

    def positions(self, axis: int, dtype: DType = DType.S32) -> Self:
        """Each element's index along the axis."""
        return self.beside(self.b.iota(Shape(dtype, self.dims), axis))

    # Reductions.

    def reduce(self, op: OpDef, axes: Iterable[int]) -> Self:
        axes = tuple(axes)
        if not axes:
            return self
        initial = self.like(neutral_element(op, self.dtype))
        return self.beside(self.b.reduce(self.instruction, initial.instruction, axes, op))

    def sum(self, axes: Iterable[int]) -> Self:
        return self.widened().reduce(ops.ADD, axes).to(self.dtype)

    def reduce_window(self, combine: Combine, initial: float, window: Iterable[at.WindowAxis]) -> Self:
        operands, attrs = (self.instruction, self.like(initial).instruction), at.Window(tuple(window))
        reducer = scalar_function([self.dtype] * 2, combine)
        return self.beside(self.b.emit(ops.REDUCE_WINDOW, *operands, attrs=attrs, called=[reducer]))

    def scan(
        self, axis: int, combine: Combine = operator.add, initial: float = 0, back: bool = False
    ) -> Self:
        """Prefix sums, from the end of the axis if `back`."""
        size, window = max(self.dims[axis], 1), [at.WindowAxis(1)] * self.rank
        window[axis] = at.WindowAxis(size, 1, *((0, size - 1) if back else (size - 1, 0)))
        return self.reduce_window(combine, initial, window)


def concatenate(pieces: Sequence[Operand], axis: int) -> Operand:
    return pieces[0].beside(pieces[0].b.concatenate([x.instruction for x in pieces], axis))


def stack(pieces: Sequence[Operand], axis: int) -> Operand:
    return concatenate([x.of_dims(pieces[0].dims).insert_axis(axis) for x in pieces], axis)
