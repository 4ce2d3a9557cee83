"""The computations that map, reduce, reduce-window, scatter and sort apply to single elements.

In core HLO these hold only scalar elementwise operations. One that passes its scalars through arrays of
one element, calls or branches is rewritten to that form; `sequential` deals with the rest.
"""

from collections.abc import Sequence
from typing import TypeAlias, cast

import numpy as np

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.build.formula import Term
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.shape import Dims
from fusel.passes.inline import is_elementwise
from fusel.passes.rewrite import rule

APPLYING_OPS = (ops.REDUCE, ops.REDUCE_WINDOW, ops.SCATTER, ops.SORT)
# These give their first operand when it and the result have one element each.
_MOVES = frozenset(
    (
        *(ops.BROADCAST, ops.CONCATENATE, ops.COPY, ops.DYNAMIC_SLICE),
        *(ops.RESHAPE, ops.REVERSE, ops.SLICE, ops.TRANSPOSE),
    )
)
_WITHOUT_OPERANDS = frozenset((ops.PARAMETER, ops.CONSTANT, ops.IOTA))
_STRUCTURE = frozenset((ops.TUPLE, ops.GET_TUPLE_ELEMENT, ops.CALL, ops.MAP, ops.CONDITIONAL))

_Value: TypeAlias = Instruction | tuple["_Value", ...]


def can_vectorize(computation: Computation) -> bool:
    return all(
        (x.op.is_elementwise or x.op in _MOVES or x.op in _WITHOUT_OPERANDS or x.op in _STRUCTURE)
        and all(leaf.element_count == 1 and leaf.dtype is not DType.TOKEN for leaf in x.shape.leaves)
        and all(map(can_vectorize, x.called))
        for x in computation.instructions
    )


def vectorize(b: Builder, computation: Computation, arguments: Sequence[Instruction]) -> Instruction:
    """Apply a computation that `can_vectorize` accepts to each element of arrays of equal dims."""
    result = _apply(b, computation, arguments, arguments[0].array.dims)
    return b.pack(cast(tuple[Instruction, ...], result)) if isinstance(result, tuple) else result


def _apply(b: Builder, computation: Computation, arguments: Sequence[_Value], dims: Dims) -> _Value:
    values: dict[Instruction, _Value] = {}
    for x in computation.post_order():
        operands = [values[operand] for operand in x.operands]
        if x.op is ops.PARAMETER:
            values[x] = arguments[x.attrs.number]
        elif x.op is ops.CONSTANT or x.op is ops.IOTA:
            element = x.attrs.value if x.op is ops.CONSTANT else np.zeros((), x.array.dtype.numpy)
            values[x] = b.broadcast(b.constant(element.reshape(())), dims)
        elif x.op is ops.TUPLE:
            values[x] = tuple(operands)
        elif x.op is ops.GET_TUPLE_ELEMENT:
            values[x] = cast(tuple[_Value, ...], operands[0])[x.attrs.index]
        elif x.op is ops.CONDITIONAL:
            values[x] = _select_branch(b, x.called, operands, dims)
        elif x.called:
            values[x] = _apply(b, x.called[0], operands, dims)
        elif x.op in _MOVES:
            values[x] = operands[0]
        else:
            arrays = cast(list[Instruction], operands)
            values[x] = b.emit(x.op, *arrays, attrs=x.attrs, shape=x.array.with_dims(dims))
    return values[computation.root]


def _select_branch(b: Builder, branches: Sequence[Computation], operands: list[_Value], dims: Dims) -> _Value:
    """Runs every branch, which is safe because no elementwise operation traps."""

    def select(condition: Term, chosen: _Value, other: _Value) -> _Value:
        if isinstance(chosen, tuple) and isinstance(other, tuple):
            return tuple(select(condition, *pair) for pair in zip(chosen, other, strict=True))
        return b.select(condition.instruction, cast(Instruction, chosen), cast(Instruction, other))

    index = Term(b, cast(Instruction, operands[0]))
    *results, result = (_apply(b, f, [x], dims) for f, x in zip(branches, operands[1:], strict=True))
    for number, earlier in enumerate(results):
        result = select(index if index.dtype is DType.PRED else index.equals(number), earlier, result)
    return result


@rule(ops.MAP)
def vectorize_map(b: Builder, instruction: Instruction) -> Instruction | None:
    """map(xs, f) -> f(xs), with the operations of f on whole arrays"""
    [function] = instruction.called
    return vectorize(b, function, instruction.operands) if can_vectorize(function) else None


@rule(*APPLYING_OPS)
def simplify_scalar_function(b: Builder, instruction: Instruction) -> Instruction | None:
    [function] = instruction.called
    if is_elementwise(function) or not can_vectorize(function):
        return None
    shapes = [parameter.shape for parameter in function.parameters]
    plain = build_computation(function.name, shapes, lambda inner, *xs: vectorize(inner, function, xs))
    return b.emit(instruction.op, *instruction.operands, attrs=instruction.attrs, called=[plain])


RULES = (vectorize_map, simplify_scalar_function)
