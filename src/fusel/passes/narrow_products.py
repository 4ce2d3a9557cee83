"""Fits products of narrow factors to the machine's dot instructions, or else widens the factors.

Afterwards a product that still has narrow factors has just the types that an instruction takes, and a summed
axis of whole words. Integers stay exact.
"""

import math
from dataclasses import replace
from functools import partial

from fusel.hlo import ops
from fusel.hlo.attributes import Dot
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.formula import Term
from fusel.hlo.build.products import PRODUCTS, Factor, factors_of, is_grouped, term_count
from fusel.hlo.dtype import DTYPES_BY_TEXT, DType, integer_limits
from fusel.hlo.module import Instruction, Module
from fusel.hlo.shape import Shape
from fusel.loops.machine import Machine
from fusel.passes.duplicates import merge_duplicates
from fusel.passes.rewrite import Rule, RuleSet, sweep

_FEWEST_TERMS = 8  # With fewer, gathering words takes as long as it saves.
_MANY_COLUMNS = 128
_OTHER_SIGN = {DType.S8: DType.U8, DType.U8: DType.S8}


def fit_narrow_products(module: Module, machine: Machine) -> bool:
    """Products that share a factor share what is made of it."""
    rules = RuleSet([Rule(PRODUCTS, partial(_fit, machine))])
    changes = [
        sweep(computation, rules, merge_duplicates(computation))
        for computation in module.computations()
        if any(x.op in PRODUCTS and _may_be_narrow(x) for x in computation.instructions)
    ]
    return any(changes)


def _may_be_narrow(product: Instruction) -> bool:
    return product.array.dtype is DType.S32 or product.operands[0].array.dtype is not product.array.dtype


def _fit(machine: Machine, b: Builder, product: Instruction) -> Instruction | None:
    dtype = product.array.dtype
    factors = [replace(factor, value=_unwidened(factor.value)) for factor in factors_of(product)]
    dtypes = _instruction_types(product, factors, machine)
    if dtypes is None:
        values = [b.convert(x, dtype) for x in product.operands]
    else:
        values = _in_whole_words(b, factors, 4 // dtypes[0].byte_size)
        for side, wanted in enumerate(dtypes):
            if _OTHER_SIGN.get(values[side].array.dtype) is wanted:
                return _with_other_sign(b, product, values, side)
        values = list(map(b.convert, values, dtypes))
        if product.op is ops.DOT and _has_scattered_words(*factors):
            return _with_summed_axes_last(b, product, values)
    return None if tuple(values) == product.operands else _multiply(b, product, values)


def _multiply(b: Builder, product: Instruction, values: list[Instruction]) -> Instruction:
    return b.emit(product.op, *values, attrs=product.attrs, shape=product.shape)


def _has_scattered_words(rows: Factor, columns: Factor) -> bool:
    """Whether the left factor's words would be put together again for each of many columns."""
    dims = rows.value.array.dims
    innermost = max((axis for axis, size in enumerate(dims) if size > 1), default=0)
    return (
        innermost in rows.free
        and math.prod(columns.value.array.dims[axis] for axis in columns.free) >= _MANY_COLUMNS
    )


def _with_summed_axes_last(b: Builder, dot: Instruction[Dot], values: list[Instruction]) -> Instruction:
    """Fusion stores a transpose that a narrow product reads."""
    attrs, rows = dot.attrs, factors_of(dot)[0]
    order = [*attrs.lhs_batch_dims, *rows.free, *rows.summed]
    batch, summed = (tuple(map(order.index, axes)) for axes in (attrs.lhs_batch_dims, rows.summed))
    attrs = replace(attrs, lhs_batch_dims=batch, lhs_contracting_dims=summed)
    return b.emit(ops.DOT, b.transpose(values[0], order), values[1], attrs=attrs, shape=dot.shape)


def _unwidened(x: Instruction) -> Instruction:
    """Programs often widen short integers before they multiply them."""
    if x.op is ops.CONVERT and x.array.dtype is DType.S32 and x.operands[0].array.dtype in _OTHER_SIGN:
        return x.operands[0]
    return x


def _instruction_types(
    product: Instruction, factors: list[Factor], machine: Machine
) -> tuple[DType, DType] | None:
    left, right = (factor.value.array.dtype for factor in factors)
    is_approximate = left.is_float and product.attrs.operand_precision is not None
    if max(left.byte_size, right.byte_size) > 2 or is_approximate or term_count(product) < _FEWEST_TERMS:
        return None
    summed = [factors[1].value.array.dims[axis] for axis in factors[1].summed]
    # Changing a factor's sign costs a pass over the other, which should be the smaller.
    flips = [(left, _OTHER_SIGN.get(right, right)), (_OTHER_SIGN.get(left, left), right)]
    if product.op is ops.DOT and factors[0].value.array.element_count > factors[1].value.array.element_count:
        flips.reverse()
    flips = [] if is_grouped(product) else flips if product.op is ops.DOT else flips[:1]
    for instruction in machine.dot_instructions:
        first, second = (DTYPES_BY_TEXT[text] for text in instruction.factors)
        is_whole = any(size % instruction.group == 0 for size in summed)
        if not is_whole and (is_grouped(product) or 4 * max(summed) < 3 * instruction.group):
            continue
        for pair in ((left, right), *flips):
            if pair in ((first, second), (second, first)):
                return pair
        if first is second and _holds(first, left) and _holds(first, right):
            return first, first
    return None


def _holds(wide: DType, narrow: DType) -> bool:
    if not (wide.is_integer and narrow.is_integer):
        return False
    (least, greatest), (low, high) = integer_limits(wide), integer_limits(narrow)
    return least <= low and high <= greatest


def _in_whole_words(b: Builder, factors: list[Factor], group: int) -> list[Instruction]:
    """Zeros on both sides add nothing, whatever else the factors hold."""
    sizes = [factors[1].value.array.dims[axis] for axis in factors[1].summed]
    if any(size % group == 0 for size in sizes):
        return [factor.value for factor in factors]
    longest, padded = sizes.index(max(sizes)), []
    for factor in factors:
        shape = factor.value.array
        high = [-size % group * (axis == factor.summed[longest]) for axis, size in enumerate(shape.dims)]
        padded.append(b.pad(factor.value, b.full(Shape(shape.dtype), 0), [0] * shape.rank, high))
    return padded


def _with_other_sign(b: Builder, product: Instruction, values: list[Instruction], side: int) -> Instruction:
    """x . y -> x . (y + c) - x . c, where adding c = 128 or -128 only flips the top bit of y"""
    factor, y = factors_of(product)[side], values[side]
    dtype = _OTHER_SIGN[y.array.dtype]
    flipped = (Term(b, y).view(DType.U8) ^ 128).view(dtype).instruction
    dims = tuple(1 if axis in factor.free else size for axis, size in enumerate(y.array.dims))
    offsets = b.full(Shape(dtype, dims), 128 if dtype.is_unsigned else -128)
    total, excess = (
        _multiply(b, product, [*values[:side], z, *values[side + 1 :]]) for z in (flipped, offsets)
    )
    kept = [axis for axis in range(product.array.rank) if axis not in factor.in_result]
    excess = b.reshape(excess, [product.array.dims[axis] for axis in kept])
    return b.emit(ops.SUBTRACT, total, b.broadcast(excess, product.array.dims, kept))
