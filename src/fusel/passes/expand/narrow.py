"""Moves arithmetic on narrow types into f32 and 8-bit integers.

An elementwise operation widens its operands and rounds its result back at once. f32 has more than twice
the digits of any narrow float, so a sum, product, quotient or square root still comes out as if rounded
once. Reductions by add or multiply stay wide until the end.
"""

import math
from collections.abc import Sequence

import ml_dtypes

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.build.formula import Term, where
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.ops.numerics import WITH_UNSIGNED_NAN
from fusel.hlo.ops.reduction import sole_operation
from fusel.hlo.shape import AnyShape, Shape
from fusel.passes.flatten import forward_element, nest
from fusel.passes.rewrite import RuleSet, apply_rules, rule

# The elementwise operations that code generation does on narrow types.
STORAGE_OPS = (ops.SELECT, ops.CONVERT, ops.BITCAST_CONVERT)
# Their result is one of their operands.
_CHOOSING_OPS = (ops.SELECT, ops.MAXIMUM, ops.MINIMUM, ops.CLAMP)


def wide_type(dtype: DType) -> DType:
    if not dtype.is_narrow:
        return dtype
    if dtype is DType.F8E8M0FNU:  # It has no zero, so a product must not underflow on the way.
        return DType.F64
    return DType.F32 if dtype.is_float else DType.S8 if dtype.is_signed else DType.U8


def is_narrow(shape: AnyShape) -> bool:
    """Whether the shape is a narrow array or holds one."""
    return shape.dtype.is_narrow if isinstance(shape, Shape) else any(map(is_narrow, shape.elements))


def widen_narrow(module: Module) -> bool:
    if not any(is_narrow(x.shape) for computation in module.computations() for x in computation.instructions):
        return False
    # Reducers and comparators are read in the first sweep, while they still show what they compute.
    return apply_rules(module, _WHOLE_ARRAY_RULES) | apply_rules(module, _ELEMENTWISE_RULES)


def _widen(b: Builder, x: Instruction) -> Instruction:
    return b.convert(x, wide_type(x.array.dtype))


def _in_total_order(x: Term, dtype: DType) -> Term:
    """A widened value that has its narrow type's place in the total order."""
    return where(x.is_nan(), math.nan, x) if dtype in WITH_UNSIGNED_NAN else x


def _narrow_results(b: Builder, instruction: Instruction, result: Instruction) -> Instruction:
    pairs = zip(b.unpack(result), instruction.shape.leaves, strict=True)
    return nest(b, instruction.shape, (b.convert(x, shape.dtype) for x, shape in pairs))


# Elementwise operations.


def _compute(instruction: Instruction, operands: Sequence[Term]) -> Term:
    """The instruction's result before rounding, from its widened operands."""
    op, dtype = instruction.op, instruction.operands[0].array.dtype
    x, *others = operands
    if dtype.is_narrow and dtype.is_integer:
        spare = 8 - dtype.bits
        if op in (ops.SHIFT_RIGHT_LOGICAL, ops.POPCNT, ops.COUNT_LEADING_ZEROS):
            result = (x & (1 << dtype.bits) - 1).apply(op, *others)
            return result - spare if op is ops.COUNT_LEADING_ZEROS else result
        if op is ops.SHIFT_RIGHT_ARITHMETIC:
            return (x << spare).apply(op, spare).apply(op, *others)
        if op is ops.MULHI:
            return x * others[0] >> dtype.bits
    elif dtype.is_narrow and op is ops.FMA:
        return _fma_to_odd(*(operand.to(DType.F64) for operand in operands))
    elif dtype.is_narrow and op is ops.REDUCE_PRECISION:
        return _reduce_precision(x, instruction.attrs, dtype)
    elif op is ops.COMPARE and instruction.attrs.total_order:
        operands = [_in_total_order(operand, dtype) for operand in operands]
    arrays = [operand.instruction for operand in operands]
    return Term(x.b, x.b.emit(op, *arrays, attrs=instruction.attrs, shape=instruction.shape))


def _fma_to_odd(x: Term, y: Term, z: Term) -> Term:
    """An inexact sum gets an odd last bit, which keeps the next rounding from seeing a false tie."""
    product = x * y  # Exact.
    total = product + z
    z_part = total - product
    error = (product - (total - z_part)) + (z - z_part)
    bits = total.bits()
    truncated = where((error < 0) ^ (total < 0), bits - 1, bits)
    return where(abs(error) > 0, (truncated | 1).view(total.dtype), total)


def _reduce_precision(x: Term, attrs: at.ReducePrecision, dtype: DType) -> Term:
    def reduce(value: Term, exponent_bits: int, mantissa_bits: int) -> Term:
        kept = at.ReducePrecision(exponent_bits, mantissa_bits)
        return Term(x.b, x.b.emit(ops.REDUCE_PRECISION, value.instruction, attrs=kept))

    info = ml_dtypes.finfo(dtype.numpy)
    if attrs.mantissa_bits < info.nmant:
        rounded = reduce(x, 8, attrs.mantissa_bits)
        if info.nexp < 8:  # The type's subnormals are normal in f32, but keep fewer bits.
            spacing = 2.0 ** (info.minexp - attrs.mantissa_bits)
            subnormal = (x * (1 / spacing)).apply(ops.ROUND_NEAREST_EVEN) * spacing
            rounded = where(abs(x) < 2.0**info.minexp, subnormal, rounded)
        x = rounded
    return reduce(x, attrs.exponent_bits, 23) if attrs.exponent_bits < info.nexp else x


@rule(ops.COMPARE)
def compare_bits(b: Builder, instruction: Instruction[at.Comparison]) -> Instruction | None:
    """The total order tells NaNs apart, which a conversion does not. Some types have at most one."""
    dtype = instruction.operands[0].array.dtype
    if (
        not (instruction.attrs.total_order and dtype.is_narrow and dtype.bits >= 8)
        or dtype in WITH_UNSIGNED_NAN
    ):
        return None
    sign = 1 << (dtype.bits - 1)
    x, y = (Term(b, operand).bits() for operand in instruction.operands)
    if dtype is not DType.F8E8M0FNU:  # Which has no sign.
        x, y = (where(bits >= sign, ~bits, bits | sign) for bits in (x, y))
    return x.compare(instruction.attrs.direction, y).instruction


@rule(*(op for op in ops.OPS.values() if op.is_elementwise and op not in STORAGE_OPS))
def widen_elementwise(b: Builder, instruction: Instruction) -> Instruction | None:
    if not is_narrow(instruction.operands[0].shape):
        return None
    result = _compute(instruction, [Term(b, _widen(b, x)) for x in instruction.operands])
    return result.to(instruction.array.dtype).instruction


# Operations on whole arrays.


def _widen_function(function: Computation, *, rounds: bool = True) -> Computation:
    """The scalar function with wide parameters and results, which hold values of the narrow types."""

    def body(b: Builder, *parameters: Instruction) -> Instruction:
        wide: dict[Instruction, Instruction] = dict(zip(function.parameters, parameters, strict=True))
        for x in function.post_order():
            if x.op is ops.PARAMETER:
                continue
            operands = [wide[operand] for operand in x.operands]
            if x.op is ops.TUPLE:
                wide[x] = b.pack(operands)
            elif x.op is ops.CONSTANT:
                wide[x] = b.constant(x.attrs.value.astype(wide_type(x.array.dtype).numpy))
            elif x.op is ops.BITCAST_CONVERT:
                stored = Term(b, operands[0]).to(x.operands[0].array.dtype)
                wide[x] = _widen(b, stored.view(x.array.dtype).instruction)
            else:
                result = _compute(x, [Term(b, operand) for operand in operands])
                exact = x.op in _CHOOSING_OPS or not rounds
                wide[x] = _widen(b, (result if exact else result.to(x.array.dtype)).instruction)
        return wide[function.root]

    return build_computation(
        function.name, [Shape(wide_type(x.array.dtype)) for x in function.parameters], body
    )


@rule(ops.REDUCE, ops.REDUCE_WINDOW)
def widen_reduction(b: Builder, instruction: Instruction) -> Instruction | None:
    if not is_narrow(instruction.shape):
        return None
    [reducer] = instruction.called
    wide = _widen_function(reducer, rounds=sole_operation(reducer) not in (ops.ADD, ops.MULTIPLY))
    operands = [_widen(b, x) for x in instruction.operands]
    return _narrow_results(
        b, instruction, b.emit(instruction.op, *operands, attrs=instruction.attrs, called=[wide])
    )


def narrow_sort_keys(sort: Instruction) -> list[int]:
    """The numbers of the narrow operands that the comparator reads."""
    read = [bool(parameter.users) for parameter in sort.called[0].parameters]
    return [n for n, x in enumerate(sort.operands) if is_narrow(x.shape) and (read[2 * n] or read[2 * n + 1])]


@rule(ops.SORT)
def widen_sort_keys(b: Builder, instruction: Instruction) -> Instruction | None:
    if not (keys := narrow_sort_keys(instruction)):
        return None
    operands = [_widen(b, x) if number in keys else x for number, x in enumerate(instruction.operands)]
    comparator = _widen_function(instruction.called[0])
    for parameter in comparator.parameters:  # Payloads stay narrow.
        parameter.shape = Shape(operands[parameter.attrs.number // 2].array.dtype)
    result = b.emit(ops.SORT, *operands, attrs=instruction.attrs, called=[comparator])
    return _narrow_results(b, instruction, result)


@rule(ops.TOPK, ops.CHOLESKY, ops.TRIANGULAR_SOLVE)
def widen_operands(b: Builder, instruction: Instruction) -> Instruction | None:
    if not is_narrow(instruction.shape):
        return None
    operands = [
        _in_total_order(Term(b, _widen(b, x)), x.array.dtype).instruction for x in instruction.operands
    ]
    return _narrow_results(b, instruction, b.emit(instruction.op, *operands, attrs=instruction.attrs))


@rule(ops.IOTA)
def widen_iota(b: Builder, instruction: Instruction[at.Iota]) -> Instruction | None:
    shape, axis = instruction.array, instruction.attrs.iota_dimension
    if not shape.dtype.is_narrow:
        return None
    return b.convert(
        b.iota(shape.with_dtype(DType.S32 if shape.dims[axis] < 2**31 else DType.S64), axis), shape.dtype
    )


def index_operands(instruction: Instruction) -> range:
    """The numbers of the operands that hold start indices."""
    count = len(instruction.operands)
    if instruction.op is ops.SCATTER:
        return range(count // 2, count // 2 + 1)
    return range(2 if instruction.op is ops.DYNAMIC_UPDATE_SLICE else 1, count)


@rule(ops.DYNAMIC_SLICE, ops.DYNAMIC_UPDATE_SLICE, ops.GATHER, ops.SCATTER)
def widen_indices(b: Builder, instruction: Instruction) -> Instruction | None:
    indices = index_operands(instruction)
    operands = [_widen(b, x) if number in indices else x for number, x in enumerate(instruction.operands)]
    return None if tuple(operands) == instruction.operands else b.computation.add(instruction.clone(operands))


_WHOLE_ARRAY_RULES = RuleSet(
    [widen_reduction, widen_sort_keys, widen_operands, widen_iota, widen_indices, forward_element]
)
_ELEMENTWISE_RULES = RuleSet([compare_bits, widen_elementwise])
