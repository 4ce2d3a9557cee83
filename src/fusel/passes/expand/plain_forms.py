"""Operations that are core HLO in their common form, rewritten to that form, and those that do nothing."""

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.formula import (
    UNSIGNED_BY_BITS,
    Term,
    copy_sign,
    from_stored_bits,
    stored_bits,
    where,
)
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Shape
from fusel.passes.expand.narrow import wide_type
from fusel.passes.rewrite import rule

_SHORT_INTEGERS = {DType.S8, DType.U8, DType.S16}
_LONGEST_COLUMN, _FEWEST_COLUMNS = 2048, 8


@rule(ops.OPT_BARRIER, ops.DOMAIN)
def drop_marker(b: Builder, instruction: Instruction) -> Instruction:
    return instruction.operands[0]


@rule(ops.ADD_DEPENDENCY)
def order_by_control_edge(b: Builder, instruction: Instruction) -> Instruction:
    x, token = instruction.operands
    instruction.run_after(token)  # The driver hands the edge on to the users.
    return x


@rule(ops.COPY_DONE)
def finish_copy(b: Builder, instruction: Instruction) -> Instruction:
    """copy-done(copy-start(x)) -> x"""
    return instruction.operands[0].operands[0]


@rule(ops.COPY_START)
def start_copy(b: Builder, instruction: Instruction) -> Instruction | None:
    """Only if something other than copy-done reads it; that one is then rewritten to the tuple's first."""
    if instruction is not b.computation.root and all(user.op is ops.COPY_DONE for user in instruction.users):
        return None
    [x] = instruction.operands
    return b.pack([x, x, b.full(Shape(DType.U32), 0)])


@rule(ops.GET_DIMENSION_SIZE)
def fold_dimension_size(b: Builder, instruction: Instruction[at.Dimensions]) -> Instruction:
    size = instruction.operands[0].array.dims[instruction.attrs.dimensions[0]]
    return b.convert(b.full(Shape(DType.S64), size), DType.S32)


@rule(ops.REAL, ops.IMAG)
def take_part_of_real(b: Builder, instruction: Instruction) -> Instruction | None:
    [x] = instruction.operands
    if x.array.dtype.is_complex:
        return None
    return x if instruction.op is ops.REAL else b.full(x.array, 0)


@rule(ops.SELECT, ops.CLAMP)
def broadcast_scalar_operands(b: Builder, instruction: Instruction) -> Instruction | None:
    dims = instruction.array.dims
    if all(x.array.dims == dims for x in instruction.operands):
        return None
    return b.emit(
        instruction.op, *(x if x.array.dims else b.broadcast(x, dims) for x in instruction.operands)
    )


@rule(ops.BROADCAST)
def sort_broadcast_axes(b: Builder, instruction: Instruction[at.Dimensions]) -> Instruction | None:
    axes = instruction.attrs.dimensions
    if list(axes) == sorted(axes):
        return None
    in_order = b.transpose(instruction.operands[0], sorted(range(len(axes)), key=axes.__getitem__))
    return b.broadcast(in_order, instruction.array.dims, sorted(axes))


@rule(ops.BITCAST_CONVERT)
def regroup_bits(b: Builder, instruction: Instruction) -> Instruction | None:
    """Between widths, the parts of an element lie along the last axis, lowest bits first."""
    [x], shape = instruction.operands, instruction.array
    source, target = x.array.dtype, shape.dtype
    if source is target:
        return x
    if source.bits == target.bits:
        return None
    if min(source.bits, target.bits) >= 8:  # Which is how they lie in memory.
        return b.emit(ops.BITCAST, x, shape=shape)
    holder = UNSIGNED_BY_BITS[max(source.bits, target.bits, 8)]
    bits = stored_bits(Term(b, x)).to(holder)
    if source.bits > target.bits:
        spread = Term(b, b.broadcast(bits.instruction, shape.dims, range(shape.rank - 1)))
        shifts = Term(b, b.iota(shape.with_dtype(holder), shape.rank - 1)) * target.bits
        return from_stored_bits(spread >> shifts, target).instruction
    shifted = bits << Term(b, b.iota(x.array.with_dtype(holder), shape.rank)) * source.bits
    joined = b.reduce(shifted.instruction, b.full(Shape(holder), 0), (shape.rank,), ops.OR)
    return from_stored_bits(Term(b, joined), target).instruction


@rule(ops.STOCHASTIC_CONVERT)
def round_stochastically(b: Builder, instruction: Instruction) -> Instruction:
    """The magnitude rounds up if the random bits, read as a fraction of one, are below its own fraction."""
    x, random = (Term(b, operand).to(wide_type(operand.array.dtype)) for operand in instruction.operands)
    whole = abs(x).apply(ops.FLOOR)
    threshold = ((abs(x) - whole) * 2.0 ** instruction.operands[1].array.dtype.bits).to(random.dtype)
    return copy_sign(where(random < threshold, whole + 1, whole), x).to(instruction.array.dtype).instruction


def accumulator_type(product: Instruction) -> DType:
    """The type that a dot or convolution sums in, whatever mixture of types it has."""
    result = product.array.dtype
    dtypes = [result, *(x.array.dtype for x in product.operands[:2])]
    is_double = any(dtype.real is DType.F64 for dtype in dtypes)
    if any(dtype.is_complex for dtype in dtypes):
        return DType.C128 if is_double else DType.C64
    if any(dtype.is_float for dtype in dtypes):
        return DType.F64 if is_double else DType.F32
    # Integers wrap, so a sum can be taken in the result's own width; only a test for zero needs it whole.
    return DType.S64 if result is DType.PRED else wide_type(result)


def core_product_types(product: Instruction) -> tuple[DType, DType, DType]:
    """Those of the factors and the sum. Factors stay narrow where a machine may multiply them as they are."""
    total, (left, right) = accumulator_type(product), (x.array.dtype for x in product.operands)
    if total is DType.F32 and left is right is DType.BF16:
        return left, right, total
    if total.is_integer and total.bits <= 32 and {wide_type(left), wide_type(right)} <= _SHORT_INTEGERS:
        return wide_type(left), wide_type(right), DType.S32
    return total, total, total


@rule(ops.DOT, ops.CONVOLUTION)
def unify_product_types(b: Builder, instruction: Instruction) -> Instruction | None:
    *factor_types, dtype = dtypes = core_product_types(instruction)
    if tuple(x.array.dtype for x in (*instruction.operands, instruction)) == dtypes:
        return None
    factors = map(b.convert, instruction.operands, factor_types)
    total = b.emit(instruction.op, *factors, attrs=instruction.attrs, shape=Shape(dtype))
    return b.convert(total, instruction.array.dtype)


def is_plain_transform(fft: Instruction) -> bool:
    """Whether its other axes, if any, make columns that fit a cache and fill vectors side by side."""
    spectrum = fft.operands[0].array if fft.attrs.fft_type is at.FftType.IRFFT else fft.array
    return all(
        1 < length <= _LONGEST_COLUMN and spectrum.dims[-1] >= _FEWEST_COLUMNS
        for length in fft.attrs.fft_length[:-1]
    )


@rule(ops.FFT)
def split_awkward_transform(b: Builder, instruction: Instruction[at.Fft]) -> Instruction | None:
    return None if is_plain_transform(instruction) else transform_one_axis_at_a_time(b, instruction)


@rule(ops.FFT)
def transform_one_axis_at_a_time(b: Builder, instruction: Instruction[at.Fft]) -> Instruction | None:
    """The real transform comes first on the way in and last on the way out; both are over the last axis."""
    kind, (*lengths, last_length) = instruction.attrs.fft_type, instruction.attrs.fft_length
    if not lengths:
        return None
    [x], last = instruction.operands, at.Fft(kind, (last_length,))
    is_forward = kind in (at.FftType.FFT, at.FftType.RFFT)
    if is_forward:
        x = b.emit(ops.FFT, x, attrs=last)
    # Each turn makes the first of the transformed axes the last, so a full cycle restores their order.
    first = x.array.rank - len(lengths) - 1
    turn = [*range(first), *range(first + 1, x.array.rank), first]
    for length in lengths:
        attrs = at.Fft(at.FftType.FFT if is_forward else at.FftType.IFFT, (length,))
        x = b.emit(ops.FFT, b.transpose(x, turn), attrs=attrs)
    x = b.transpose(x, turn)
    return x if is_forward else b.emit(ops.FFT, x, attrs=last)


RULES = (
    *(drop_marker, order_by_control_edge, finish_copy, start_copy, fold_dimension_size, take_part_of_real),
    *(broadcast_scalar_operands, sort_broadcast_axes, regroup_bits, round_stochastically),
    *(unify_product_types, split_awkward_transform),
)
