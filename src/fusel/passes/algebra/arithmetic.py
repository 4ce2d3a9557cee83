"""Identities of elementwise arithmetic that hold for NaN, infinities and both zeros.

So x + 0 stays for floats (it turns -0 into +0), as do x * 0 and x - x. Complex arithmetic is left alone:
even x * 1 changes an infinite x.
"""

import math

import numpy as np

from fusel.analysis.constants import number_of
from fusel.analysis.ranges import is_integral
from fusel.hlo import ops
from fusel.hlo.attributes import Direction
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import DType, integer_limits
from fusel.hlo.module import Instruction
from fusel.passes.rewrite import rule


def _split(x: Instruction) -> tuple[Instruction, Instruction, float | None]:
    """The operands of a commutative operation, a real constant last, and that constant's value."""
    p, q = x.operands
    if x.array.dtype.is_complex:
        return p, q, None
    if (value := number_of(q)) is not None:
        return p, q, value
    return q, p, number_of(p)


@rule(ops.ADD)
def simplify_add(b: Builder, add: Instruction) -> Instruction | None:
    """x + -0.0 -> x; for integers, i + 0 -> i and (i + c) + d -> i + (c + d)"""
    x, constant, value = _split(add)
    dtype = add.array.dtype
    if value == 0 and (not dtype.is_float or math.copysign(1, value) < 0 or _is_sum_from_zero(x)):
        return x
    if value is not None and dtype.is_integer and x.op is ops.ADD:
        inner, inner_constant, inner_value = _split(x)
        if inner_value is not None and number_of(inner) is None:
            return b.emit(ops.ADD, inner, b.emit(ops.ADD, inner_constant, constant))
    return None


def _is_sum_from_zero(x: Instruction) -> bool:
    """Such a sum is never -0, so adding +0 to it is exact."""
    if x.op is not ops.REDUCE or number_of(x.operands[1]) != 0:
        return False
    (reducer,) = x.called
    is_sum = reducer.root.op is ops.ADD and reducer.root.operands == tuple(reducer.parameters)
    return is_sum and math.copysign(1, number_of(x.operands[1])) > 0


@rule(ops.SUBTRACT)
def simplify_subtract(b: Builder, subtract: Instruction) -> Instruction | None:
    """x - 0 -> x; for integers, i - i -> 0"""
    (x, y), dtype = subtract.operands, subtract.array.dtype
    if x is y and dtype.is_integer:
        return b.full(subtract.array, 0)
    value = None if dtype.is_complex else number_of(y)
    return x if value == 0 and math.copysign(1, value) > 0 else None


@rule(ops.MULTIPLY)
def simplify_multiply(b: Builder, multiply: Instruction) -> Instruction | None:
    """x * 1 -> x; for integers, i * 0 -> 0"""
    x, constant, value = _split(multiply)
    if value == 1:
        return x
    return constant if value == 0 and is_integral(multiply) else None


@rule(ops.DIVIDE)
def simplify_divide(b: Builder, divide: Instruction) -> Instruction | None:
    """x / 1 -> x, and x / 2^k -> x * 2^-k where that is a number: both round the same real value."""
    (x, y), dtype = divide.operands, divide.array.dtype
    if dtype.is_complex or (value := number_of(y)) is None:
        return None
    if value == 1:
        return x
    if dtype in (DType.F32, DType.F64) and abs(math.frexp(value)[0]) == 0.5:
        tiny = float(np.finfo(dtype.numpy).tiny)
        if tiny <= abs(value) <= 1 / tiny:
            return b.emit(ops.MULTIPLY, x, b.full(divide.array, 1 / value))
    return None


@rule(ops.POWER)
def simplify_power(b: Builder, power: Instruction) -> Instruction | None:
    """x ** 1 -> x, and x ** 2 -> x * x"""
    x, y = power.operands
    exponent = None if power.array.dtype.is_complex else number_of(y)
    if exponent == 1:
        return x
    return b.emit(ops.MULTIPLY, x, x) if exponent == 2 else None


@rule(ops.MAXIMUM, ops.MINIMUM)
def simplify_extremum(b: Builder, extremum: Instruction) -> Instruction | None:
    """max(x, -inf) -> x, min(x, inf) -> x and max(x, x) -> x. A NaN comes through either way."""
    x, y, value = _split(extremum)
    return x if x is y or value == (-math.inf if extremum.op is ops.MAXIMUM else math.inf) else None


@rule(ops.AND, ops.OR, ops.XOR)
def simplify_bitwise(b: Builder, bitwise: Instruction) -> Instruction | None:
    """With no bits set, with all bits set, and with itself."""
    x, y, value = _split(bitwise)
    op, dtype = bitwise.op, bitwise.array.dtype
    if x is y:
        return b.full(bitwise.array, 0) if op is ops.XOR else x
    if value == 0:
        return y if op is ops.AND else x
    if value == (-1 if dtype.is_signed else integer_limits(dtype)[1]):
        return b.emit(ops.NOT, x) if op is ops.XOR else x if op is ops.AND else y
    return None


@rule(ops.AND)
def drop_implied_test(b: Builder, both: Instruction) -> Instruction | None:
    """x < y and x != y -> x < y, which is what is left of the sign test in JAX's remainder."""
    p, q = both.operands
    if not (p.op is q.op is ops.COMPARE) or p.operands != q.operands:
        return None
    is_implied = (p.attrs.direction, q.attrs.direction) == (Direction.LT, Direction.NE)
    return p if is_implied and p.attrs.total_order == q.attrs.total_order else None


@rule(ops.SHIFT_LEFT, ops.SHIFT_RIGHT_LOGICAL, ops.SHIFT_RIGHT_ARITHMETIC)
def drop_zero_shift(b: Builder, shift: Instruction) -> Instruction | None:
    return shift.operands[0] if number_of(shift.operands[1]) == 0 else None


@rule(ops.NEGATE, ops.NOT)
def cancel_inversions(b: Builder, outer: Instruction) -> Instruction | None:
    """-(-x) -> x, and not(not(x)) -> x"""
    inner = outer.operands[0]
    return inner.operands[0] if inner.op is outer.op else None


@rule(ops.COMPARE)
def simplify_compare(b: Builder, compare: Instruction) -> Instruction | None:
    """Decides an integer against itself; a pred against a constant is that pred or its opposite."""
    (x, y), direction = compare.operands, compare.attrs.direction
    if x is y and is_integral(x):
        return b.full(compare.array, direction in (Direction.EQ, Direction.LE, Direction.GE))
    if direction not in (Direction.EQ, Direction.NE) or not is_integral(x):
        return None
    if x.op is ops.CONVERT and x.operands[0].array.dtype is DType.PRED:
        x = x.operands[0]
    if x.array.dtype is not DType.PRED or (value := number_of(y)) not in (0, 1):
        return None
    return x if (value == 1) == (direction is Direction.EQ) else b.emit(ops.NOT, x)


@rule(ops.SELECT)
def simplify_select(b: Builder, select: Instruction) -> Instruction | None:
    """With a known or negated condition, with equal choices, and between true and false."""
    condition, if_true, if_false = select.operands
    if if_true is if_false:
        return if_true
    if (value := number_of(condition)) is not None:
        return if_true if value else if_false
    if condition.op is ops.NOT:
        return b.select(condition.operands[0], if_false, if_true)
    if condition.shape == select.shape and number_of(if_true) is True and number_of(if_false) is False:
        return condition
    return None


RULES = (
    simplify_add,
    simplify_subtract,
    simplify_multiply,
    simplify_divide,
    simplify_power,
    simplify_extremum,
    simplify_bitwise,
    drop_implied_test,
    drop_zero_shift,
    cancel_inversions,
    simplify_compare,
    simplify_select,
)
