"""Folds integer arithmetic on iotas into index expressions.

A gather through `arange(n)[:, None] * hop + arange(size)` then has an ordinary strided address.
"""

from collections.abc import Sequence

import numpy as np

from fusel.hlo import ops
from fusel.hlo.attributes import Direction
from fusel.hlo.dtype import integer_limits
from fusel.hlo.module import Instruction
from fusel.index.expr import Expr, constant
from fusel.loops import ir

FOLDED_OPS = (
    ops.CONVERT,
    ops.ADD,
    ops.SUBTRACT,
    ops.MULTIPLY,
    ops.SHIFT_RIGHT_LOGICAL,
    ops.DIVIDE,
    ops.REMAINDER,
)


def as_expr(node: ir.Node) -> Expr | None:
    """The exact value of an integer node, if it follows from the loop variables alone."""
    if not node.dtype.is_integer or node.dtype.is_narrow:
        return None
    if isinstance(node, ir.Constant):
        return constant(int(node.element))
    if isinstance(node, ir.Position) and not node.operands:
        low, high = integer_limits(node.dtype)
        return node.expr if low <= node.expr.low and node.expr.high <= high else None
    return None


def fold_integers(instruction: Instruction, operands: Sequence[ir.Node]) -> ir.Node | None:
    first = operands[0]
    if instruction.op is ops.SELECT:
        return operands[1 if first.element else 2] if isinstance(first, ir.Constant) else None
    if not any(isinstance(operand, ir.Position) for operand in operands):
        return None
    exprs = [expr for operand in operands if (expr := as_expr(operand)) is not None]
    if len(exprs) < len(operands):
        return None
    if instruction.op is ops.COMPARE:
        return _compare(instruction.attrs.direction, exprs[0] - exprs[1])
    folded, dtype = _arithmetic(instruction, exprs[0], exprs[-1]), instruction.array.dtype
    if folded is None or not dtype.is_integer or dtype.is_narrow or max(-folded.low, folded.high) >= 2**31:
        return None
    return ir.Position(dtype, (), folded)


def _arithmetic(instruction: Instruction, x: Expr, y: Expr) -> Expr | None:
    match instruction.op:
        case ops.CONVERT:
            return x
        case ops.ADD:
            return x + y
        case ops.SUBTRACT:
            return x - y
        case ops.MULTIPLY if not x.terms or not y.terms:
            return x * y.constant if x.terms else y * x.constant
        case ops.SHIFT_RIGHT_LOGICAL if x.low >= 0 and not y.terms and 0 <= y.constant < 64:
            return x // (1 << y.constant)
        case ops.DIVIDE | ops.REMAINDER if x.low >= 0 and not y.terms and y.constant > 0:
            return x // y.constant if instruction.op is ops.DIVIDE else x % y.constant
    return None


def _compare(direction: Direction, difference: Expr) -> ir.Node | None:
    """The outcome, where the bounds decide it."""
    signs = {np.sign(difference.low), np.sign(difference.high)}
    signs |= {0} if len(signs) > 1 else set()
    outcomes = {sign in _TRUE_FOR[direction] for sign in signs}
    return ir.Constant(np.array(outcomes.pop())) if len(outcomes) == 1 else None


_TRUE_FOR = {
    Direction.EQ: (0,),
    Direction.NE: (-1, 1),
    Direction.LT: (-1,),
    Direction.LE: (-1, 0),
    Direction.GT: (1,),
    Direction.GE: (0, 1),
}
