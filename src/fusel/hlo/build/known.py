"""Finds the values that are known while a graph is being built, sizes that vary among them."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusel.hlo import ops
from fusel.hlo.build.sizes import varies
from fusel.hlo.dtype import Array, DType
from fusel.hlo.interpreter import evaluate_instruction
from fusel.hlo.module import Instruction, post_order
from fusel.hlo.ops.definition import OpDef, Value

# The values of instructions, with None for those that depend on a parameter or an effect.
Known = dict[Instruction, Value | None]

_MOVES = (ops.BROADCAST, ops.CONCATENATE, ops.RESHAPE, ops.REVERSE, ops.SLICE, ops.TRANSPOSE, ops.SELECT)
_ARITHMETIC: dict[OpDef, Callable[..., Any]] = {
    ops.ABS: abs,
    ops.ADD: operator.add,
    ops.CONVERT: lambda x: x,
    ops.DIVIDE: lambda x, y: x // y if x >= 0 < y else operator.index(x + y),
    ops.MAXIMUM: max,
    ops.MINIMUM: min,
    ops.MULTIPLY: operator.mul,
    ops.NEGATE: operator.neg,
    ops.REMAINDER: lambda x, y: x % y if x >= 0 < y else operator.index(x + y),
    ops.SIGN: lambda x: (x > 0) - (x < 0),
    ops.SUBTRACT: operator.sub,
}


def constant_value(x: Instruction, known: Known) -> Array | None:
    """The value of an array, unless it depends on a parameter or an effect. A `Size` is held as an object."""
    cone = post_order([x], lambda instruction: () if instruction in known else instruction.operands)
    pending = [instruction for instruction in cone if instruction not in known]
    # What varies is found first, so that nothing is computed in vain.
    for instruction in pending:
        is_unknown = any(operand in known and known[operand] is None for operand in instruction.operands)
        is_sized = any(varies(*leaf.dims) for leaf in instruction.shape.leaves)
        if is_unknown or is_sized or instruction.op is ops.PARAMETER or instruction.has_effect:
            known[instruction] = None
    for instruction in pending if x not in known else ():
        operands: list[Any] = [known[operand] for operand in instruction.operands]
        if any(each is None for each in operands):
            known[instruction] = None
        elif any(isinstance(each, np.ndarray) and each.dtype == object for each in operands):
            known[instruction] = _on_sizes(instruction, operands)
        else:
            known[instruction] = evaluate_instruction(instruction, operands)
    value = known[x]
    assert not isinstance(value, tuple)
    return value


def _on_sizes(x: Instruction, operands: list[Any]) -> Array | None:
    """None for what is more than arithmetic on sizes, and is left to the run."""
    result: Any
    if x.op is ops.COMPARE:
        return np.asarray(
            np.frompyfunc(getattr(operator, x.attrs.direction.name.lower()), 2, 1)(*operands), bool
        )
    if not x.shape.leaves or x.shape.leaves[0].dtype not in (DType.S32, DType.S64):
        return None
    if x.op in _MOVES:
        result = evaluate_instruction(x, operands)
    elif x.op is ops.GATHER and operands[1].dtype != object:
        places = np.arange(operands[0].size, dtype=x.array.dtype.numpy).reshape(operands[0].shape)
        result = operands[0].reshape(-1)[evaluate_instruction(x, [places, operands[1]])]
    elif x.op is ops.REDUCE and x.called[0].root.op in _ARITHMETIC:
        combine = np.frompyfunc(_ARITHMETIC[x.called[0].root.op], 2, 1, identity=None)
        result = combine.reduce(operands[0], x.attrs.dimensions, initial=operands[1].item())
    elif x.op in _ARITHMETIC:
        result = np.frompyfunc(_ARITHMETIC[x.op], len(operands), 1)(*operands)
    else:
        return None
    sizes = np.asarray(result, object)
    return sizes if varies(*sizes.flat) else sizes.astype(x.array.dtype.numpy)
