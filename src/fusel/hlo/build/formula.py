"""Elementwise HLO written as Python expressions, so that a formula reads as it does on paper.

Each operator adds one instruction. A Python number becomes a constant shaped like the other operand.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from fusel.hlo import ops
from fusel.hlo.attributes import Direction
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.hlo.ops.definition import OpDef

UNSIGNED_BY_BITS = {dtype.bits: dtype for dtype in DType if dtype.is_unsigned}


@dataclass(frozen=True, eq=False, slots=True)
class Term:
    b: Builder
    instruction: Instruction

    @property
    def dtype(self) -> DType:
        return self.instruction.array.dtype

    def beside(self, instruction: Instruction) -> Self:
        """Another array of the same computation."""
        return type(self)(self.b, instruction)

    def like(self, value: Term | float) -> Self:
        """`value`, with this term's shape if it is a number."""
        if isinstance(value, Term):
            return self.beside(value.instruction)
        return self.beside(self.b.full(self.instruction.array, value))

    def apply(self, op: OpDef, *others: Term | float) -> Self:
        return self.beside(self.b.emit(op, self.instruction, *(self.like(x).instruction for x in others)))

    def to(self, dtype: DType) -> Self:
        return self.beside(self.b.convert(self.instruction, dtype))

    def view(self, dtype: DType) -> Self:
        """The same bits as another type of the same width."""
        if dtype is self.dtype:
            return self
        shape = self.instruction.array.with_dtype(dtype)
        return self.beside(self.b.emit(ops.BITCAST_CONVERT, self.instruction, shape=shape))

    def bits(self) -> Self:
        return self.view(UNSIGNED_BY_BITS[self.dtype.bits])

    def compare(self, direction: Direction, other: Term | float) -> Self:
        return self.beside(self.b.compare(self.instruction, direction, self.like(other).instruction))

    def equals(self, other: Term | float) -> Self:
        return self.compare(Direction.EQ, other)

    def differs(self, other: Term | float) -> Self:
        return self.compare(Direction.NE, other)

    def is_nan(self) -> Self:
        return self.differs(self)

    def is_infinite(self) -> Self:
        return self.apply(ops.ABS).equals(math.inf)

    def is_finite(self) -> Self:
        return self.apply(ops.IS_FINITE)

    def __lt__(self, other: Term | float) -> Self:
        return self.compare(Direction.LT, other)

    def __le__(self, other: Term | float) -> Self:
        return self.compare(Direction.LE, other)

    def __gt__(self, other: Term | float) -> Self:
        return self.compare(Direction.GT, other)

    def __ge__(self, other: Term | float) -> Self:
        return self.compare(Direction.GE, other)

    def __neg__(self) -> Self:
        return self.apply(ops.NEGATE)

    def __abs__(self) -> Self:
        return self.apply(ops.ABS)

    def __invert__(self) -> Self:
        return self.apply(ops.NOT)

    def __add__(self, other: Term | float) -> Self:
        return self.apply(ops.ADD, other)

    def __radd__(self, other: float) -> Self:
        return self + other

    def __sub__(self, other: Term | float) -> Self:
        return self.apply(ops.SUBTRACT, other)

    def __rsub__(self, other: float) -> Self:
        return self.like(other) - self

    def __mul__(self, other: Term | float) -> Self:
        return self.apply(ops.MULTIPLY, other)

    def __rmul__(self, other: float) -> Self:
        return self * other

    def __truediv__(self, other: Term | float) -> Self:
        """HLO's divide, which truncates on integers."""
        return self.apply(ops.DIVIDE, other)

    def __rtruediv__(self, other: float) -> Self:
        return self.like(other) / self

    def __pow__(self, other: Term | float) -> Self:
        return self.apply(ops.POWER, other)

    def __mod__(self, other: Term | float) -> Self:
        return self.apply(ops.REMAINDER, other)

    def __and__(self, other: Term | int) -> Self:
        return self.apply(ops.AND, other)

    def __or__(self, other: Term | int) -> Self:
        return self.apply(ops.OR, other)

    def __xor__(self, other: Term | int) -> Self:
        return self.apply(ops.XOR, other)

    def __lshift__(self, other: Term | int) -> Self:
        return self.apply(ops.SHIFT_LEFT, other)

    def __rshift__(self, other: Term | int) -> Self:
        """The logical shift, whatever the type."""
        return self.apply(ops.SHIFT_RIGHT_LOGICAL, other)


AnyTerm = TypeVar("AnyTerm", bound=Term)


def where(condition: AnyTerm, if_true: Term | float, if_false: Term | float) -> AnyTerm:
    """A select. At least one branch is a term, which gives the type."""
    model = if_true if isinstance(if_true, Term) else if_false
    assert isinstance(model, Term)
    return condition.apply(ops.SELECT, model.like(if_true), model.like(if_false))


def copy_sign(magnitude: Term, sign: Term) -> Term:
    sign_bit = 1 << (sign.dtype.bits - 1)
    return ((magnitude.bits() & (sign_bit - 1)) | (sign.bits() & sign_bit)).view(sign.dtype)


def stored_bits(x: Term) -> Term:
    """The bits of any real type as an unsigned integer, also where none has the same width."""
    if x.dtype.bits in UNSIGNED_BY_BITS:
        return x.bits()
    return _same_bytes(x, DType.U8) & (1 << x.dtype.bits) - 1


def from_stored_bits(bits: Term, dtype: DType) -> Term:
    """The elements that the low bits of an unsigned integer spell."""
    if dtype.bits in UNSIGNED_BY_BITS:
        return bits.to(UNSIGNED_BY_BITS[dtype.bits]).view(dtype)
    return _same_bytes(bits.to(DType.U8) & (1 << dtype.bits) - 1, dtype)


def _same_bytes(x: Term, dtype: DType) -> Term:
    return Term(x.b, x.b.emit(ops.BITCAST, x.instruction, shape=x.instruction.array.with_dtype(dtype)))


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """c[0] + c[1] x + c[2] x^2 + ..."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
