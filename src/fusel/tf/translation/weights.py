"""Folds frozen batch norm into a model's constant weights.

Folding reassociates: `(x * W) . s` becomes `x * (W . s)`. That is why it lives here and not among the passes.
"""

from typing import NamedTuple

import numpy as np

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import Array, DType
from fusel.hlo.interpreter import evaluate_instruction
from fusel.hlo.module import Computation, Instruction, Module, remove_if_dead
from fusel.hlo.shape import Shape

_REARRANGING = (ops.RESHAPE, ops.TRANSPOSE, ops.REVERSE, ops.SLICE, ops.CONCATENATE)


class _Affine(NamedTuple):
    """That `result` is `product . scale + shift`, with one scale and one shift for each output feature."""

    result: Instruction
    scale: Array
    shift: Array


def prepare_weights(module: Module) -> None:
    for computation in module.computations():
        _fold_constants(computation)
        for instruction in computation.post_order():
            if instruction.op in (ops.CONVOLUTION, ops.DOT) and instruction.operands:
                _fold_scale(computation, instruction)


def _fold_constants(computation: Computation) -> None:
    """A scale is folded only if it and the weights are constants. Nothing grows, and views stay views."""
    builder = Builder(computation)
    for x in computation.post_order():
        if not (x.op.is_elementwise or x.op in _REARRANGING) or x.called or not x.operands:
            continue
        sources = [_constant_behind(operand) for operand in x.operands]
        if None in sources or x.array.element_count > sum(s.array.element_count for s in sources if s):
            continue
        value = evaluate_instruction(x, [_value(operand) for operand in x.operands])
        computation.replace_uses(x, builder.constant(np.asarray(value)))
        remove_if_dead(computation, x)


def _constant_behind(x: Instruction) -> Instruction | None:
    while x.op is ops.BROADCAST:
        x = x.operands[0]
    return x if x.op is ops.CONSTANT else None


def _value(x: Instruction) -> Array:
    """Of a constant or a broadcast of one, as a view."""
    return np.asarray(evaluate_instruction(x, [_value(operand) for operand in x.operands]))


def _fold_scale(computation: Computation, product: Instruction) -> None:
    x, weights = product.operands
    if weights.op is not ops.CONSTANT or product.array.dtype not in (DType.F32, DType.F64):
        return
    if product.op is ops.CONVOLUTION:
        axis, weight_axis = product.attrs.out[1], product.attrs.rhs[0]
    else:
        bound = product.attrs.rhs_contracting_dims + product.attrs.rhs_batch_dims
        free = [each for each in range(weights.array.rank) if each not in bound]
        if not free:
            return
        axis, weight_axis = product.array.rank - 1, free[-1]
    affine = _affine_chain(computation, product, axis)
    if affine is None:
        return
    dtype, dims = product.array.dtype.numpy, product.array.dims
    along = [-1 if each == weight_axis else 1 for each in range(weights.array.rank)]
    with np.errstate(all="ignore"):
        scaled = (weights.attrs.value * affine.scale.reshape(along)).astype(dtype)
        shift = affine.shift.astype(dtype)
    if not (np.isfinite(scaled).all() and np.isfinite(shift).all()):
        return
    b = Builder(computation, product.metadata)
    folded = b.emit(product.op, x, b.constant(scaled), attrs=product.attrs, shape=product.shape)
    computation.replace_uses(
        affine.result, b.emit(ops.ADD, folded, b.broadcast(b.constant(shift), dims, [axis]))
    )
    remove_if_dead(computation, affine.result)


def _affine_chain(computation: Computation, product: Instruction, axis: int) -> _Affine | None:
    """What is done to the product by constants along `axis`; None unless that scales features differently."""
    count = product.array.dims[axis]
    affine = _Affine(product, np.ones(count), np.zeros(count))
    with np.errstate(all="ignore"):
        while len(affine.result.users) == 1 and affine.result is not computation.root:
            x, scale, shift = affine
            [user] = x.users
            if user.op not in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.DIVIDE):
                break
            is_first = user.operands[0] is x
            c = _along(user.operands[is_first], product.array, axis)
            if c is None or not (is_first or user.op is ops.ADD or user.op is ops.MULTIPLY):
                break
            if user.op is ops.ADD or user.op is ops.SUBTRACT:
                affine = _Affine(user, scale, shift + c if user.op is ops.ADD else shift - c)
            else:
                factor = c if user.op is ops.MULTIPLY else 1 / c
                affine = _Affine(user, scale * factor, shift * factor)
    return affine if (affine.scale != affine.scale[:1]).any() else None


def _along(x: Instruction, shape: Shape, axis: int) -> Array | None:
    """The vector that `x` repeats along every other axis, if it is such a constant."""
    if _constant_behind(x) is None or not shape.element_count:
        return None
    value = _value(x)
    others = [each for each in range(shape.rank) if each != axis]
    if any(value.strides[each] and shape.dims[each] > 1 for each in others):
        return None
    return value[tuple(slice(None) if each == axis else 0 for each in range(shape.rank))].astype(np.float64)
