"""Constant folding, capped in size and in work. Broadcasts and iotas are never written out."""

import numpy as np

from fusel.analysis.purity import is_pure
from fusel.analysis.ranges import is_integral
from fusel.hlo import ops
from fusel.hlo.attributes import Literal
from fusel.hlo.build.builder import Builder
from fusel.hlo.interpreter import evaluate_instruction
from fusel.hlo.module import Instruction
from fusel.hlo.ops.definition import Value
from fusel.hlo.shape import Shape
from fusel.passes.rewrite import rule

_MOST_MADE = 1024  # Elements of a constant that is made from smaller ones.
_MOST_TRANSFORMED = 1 << 16  # Elements of a constant that is made from one as large.
_MOST_COMBINED = 256  # Elements that go through a called computation.
# Larger index arithmetic on iotas stays symbolic: it costs no memory, and gathers can see through it.
_MOST_INDICES = 64
_DEEPEST_FORMULA = 6

_ELEMENTWISE = [op for op in ops.OPS.values() if op.is_elementwise and not op.calls]
_SELECTIONS = (ops.SLICE, ops.DYNAMIC_SLICE, ops.GATHER)
_MOVES = (ops.RESHAPE, ops.TRANSPOSE, ops.REVERSE, ops.PAD, ops.CONCATENATE, ops.DYNAMIC_UPDATE_SLICE)
_FORMULAS = frozenset((ops.IOTA, ops.BROADCAST, ops.RESHAPE, *_ELEMENTWISE))


@rule(ops.CONSTANT)
def shrink_splat(b: Builder, constant: Instruction) -> Instruction | None:
    """constant({c, c, ...}) -> broadcast(constant(c)). Complex constants are opaque in core HLO."""
    value = constant.attrs.value
    if value.size <= 1 or constant.array.dtype.is_complex or constant.attrs.splat is None:
        return None
    return b.broadcast(b.constant(constant.attrs.splat), value.shape)


@rule(*_ELEMENTWISE, *_SELECTIONS, *_MOVES, ops.DOT, ops.REDUCE, ops.SCATTER, ops.SORT)
def fold_constant(b: Builder, x: Instruction) -> Instruction | None:
    """An operation on constants -> its value"""
    stored = 0
    symbolic = False
    for operand in x.operands:
        if operand.op is ops.CONSTANT:
            stored = max(stored, operand.attrs.value.size)
        elif _is_formula(operand, _DEEPEST_FORMULA):
            symbolic = True
        else:
            return None
    if not isinstance(x.shape, Shape):
        return None
    count = x.shape.element_count
    most = _MOST_INDICES if symbolic and is_integral(x) else _MOST_MADE
    if count > max(most, min(stored, _MOST_TRANSFORMED)) or _is_laborious(x):
        return None
    return b.constant(np.array(_evaluate(x), order="C"))


def _is_formula(x: Instruction, depth: int) -> bool:
    """Whether `x` is a small constant that was left symbolic."""
    if x.op not in _FORMULAS:
        return x.op is ops.CONSTANT
    if not depth or not (x.op is ops.BROADCAST or x.op is ops.IOTA or is_integral(x)):
        return False
    for operand in x.operands:
        if not _is_formula(operand, depth - 1):
            return False
    return x.array.element_count <= _MOST_MADE


def _is_laborious(x: Instruction) -> bool:
    if x.op is not ops.DOT and not x.called:
        return False
    largest = max(operand.array.element_count for operand in x.operands)
    return largest > (_MOST_COMBINED if x.called else _MOST_MADE) or not is_pure(x)


def _evaluate(x: Instruction) -> Value:
    if isinstance(x.attrs, Literal):
        return x.attrs.value
    return evaluate_instruction(x, [_evaluate(operand) for operand in x.operands])
