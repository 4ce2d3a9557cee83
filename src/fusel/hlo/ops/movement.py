"""Operations that move or reinterpret elements, at positions known before the program runs."""

from collections.abc import Iterable

import numpy as np

from fusel.errors import VerifyError
from fusel.hlo import attributes as at
from fusel.hlo.dtype import Array, DType
from fusel.hlo.module import Instruction
from fusel.hlo.ops import checks
from fusel.hlo.ops.checks import array_of, braces, pick, replaced
from fusel.hlo.ops.definition import Evaluator, OpDef
from fusel.hlo.ops.numerics import bits_of, convert, from_bits
from fusel.hlo.shape import Dims, Shape


def region(x: Array, slices: Iterable[slice]) -> Array:
    """A view of `x`; unlike plain indexing, it is an array at rank 0 too."""
    return x[tuple(slices) or ...]


def _infer_broadcast(instruction: Instruction[at.Dimensions]) -> Shape:
    x, result, axes = array_of(instruction.operands[0]), instruction.array, instruction.attrs.dimensions
    checks.check_one_per_axis("dimensions", axes, x)
    checks.check_axes("dimensions", axes, len(result.dims))
    if axes and pick(result.dims, axes) != x.dims:
        raise VerifyError(f"{x} does not have the sizes of the axes {braces(axes)} of {result}")
    return Shape(x.dtype, result.dims)


def _broadcast(_: Evaluator, instruction: Instruction[at.Dimensions], x: Array) -> Array:
    dims, axes = instruction.array.dims, instruction.attrs.dimensions
    in_order = x.transpose(sorted(range(x.ndim), key=axes.__getitem__))
    spread = in_order.reshape([size if axis in axes else 1 for axis, size in enumerate(dims)])
    return spread if spread.shape == dims else np.broadcast_to(spread, dims)


def _infer_reshape(instruction: Instruction) -> Shape:
    x, result = array_of(instruction.operands[0]), instruction.array
    if x.element_count != result.element_count:
        raise VerifyError(f"{x} has {x.element_count} elements, but {result} has {result.element_count}")
    return Shape(x.dtype, result.dims)


def _infer_transpose(instruction: Instruction[at.Dimensions]) -> Shape:
    x, axes = array_of(instruction.operands[0]), instruction.attrs.dimensions
    if sorted(axes) != list(range(x.rank)):
        raise VerifyError(f"dimensions {braces(axes)} do not permute the axes of {x}")
    return x.with_dims(pick(x.dims, axes))


def _infer_reverse(instruction: Instruction[at.Dimensions]) -> Shape:
    x = array_of(instruction.operands[0])
    checks.check_axes("dimensions", instruction.attrs.dimensions, x.rank)
    return x


def _infer_slice(instruction: Instruction[at.Slice]) -> Shape:
    x, attrs = array_of(instruction.operands[0]), instruction.attrs
    for entries in (attrs.starts, attrs.limits, attrs.strides):
        checks.check_one_per_axis("the slice", entries, x)
    dims: list[int] = []
    for size, start, limit, stride in zip(x.dims, attrs.starts, attrs.limits, attrs.strides, strict=True):
        if not 0 <= start <= limit <= size:
            raise VerifyError(f"the slice [{start}:{limit}] does not fit axis {len(dims)} of {x}")
        if stride < 1:
            raise VerifyError(f"the stride {stride} must be positive")
        dims.append(-((start - limit) // stride))
    return Shape(x.dtype, tuple(dims))


def _slice(_: Evaluator, instruction: Instruction[at.Slice], x: Array) -> Array:
    attrs = instruction.attrs
    return region(x, map(slice, attrs.starts, attrs.limits, attrs.strides))


def _infer_concatenate(instruction: Instruction[at.Dimensions]) -> Shape:
    if not instruction.operands:
        raise VerifyError("at least one operand is needed")
    pieces = [array_of(operand) for operand in instruction.operands]
    first = pieces[0]
    axis = checks.single_axis(instruction.attrs.dimensions, first)
    for piece in pieces:
        if piece.rank != first.rank or piece.with_dims(replaced(piece.dims, axis, first.dims[axis])) != first:
            raise VerifyError(f"{first} and {piece} may differ only in the size of axis {axis}")
    return first.with_dims(replaced(first.dims, axis, sum(piece.dims[axis] for piece in pieces)))


def padded_dims(dims: Dims, padding: at.Padding) -> Dims:
    return tuple(
        low + size + max(size - 1, 0) * interior + high
        for size, low, high, interior in zip(dims, padding.low, padding.high, padding.interior, strict=True)
    )


def _infer_pad(instruction: Instruction[at.Padding]) -> Shape:
    x, padding = array_of(instruction.operands[0]), instruction.attrs
    checks.check_shape("the padding value", instruction.operands[1].shape, Shape(x.dtype))
    for entries in (padding.low, padding.high, padding.interior):
        checks.check_one_per_axis("the padding", entries, x)
    if min(padding.interior, default=0) < 0:
        raise VerifyError("interior padding cannot be negative")
    dims = padded_dims(x.dims, padding)
    if min(dims, default=0) < 0:
        raise VerifyError(f"negative padding removes more than all of {x}")
    return x.with_dims(dims)


def pad_array(x: Array, fill: Array, padding: at.Padding) -> Array:
    dims = [max(size, 0) for size in padded_dims(x.shape, padding)]
    result = np.broadcast_to(fill, dims).copy()
    sources, targets = [], []
    for size, padded, low, interior in zip(x.shape, dims, padding.low, padding.interior, strict=True):
        # Element i lands at low + i * step; negative padding cuts off those that land outside.
        step = interior + 1
        first, limit = max(0, -(low // step)), min(size, -((low - padded) // step))
        if first >= limit:
            return result
        sources.append(slice(first, limit))
        targets.append(slice(low + first * step, low + (limit - 1) * step + 1, step))
    region(result, targets)[...] = region(x, sources)
    return result


def _infer_iota(instruction: Instruction[at.Iota]) -> Shape:
    shape = array_of(instruction)
    checks.check_axes("iota_dimension", (instruction.attrs.iota_dimension,), shape.rank)
    return shape


def _iota(_: Evaluator, instruction: Instruction[at.Iota]) -> Array:
    shape, axis = instruction.array, instruction.attrs.iota_dimension
    if shape.element_count == 0:
        return np.empty(shape.dims, shape.dtype.numpy)
    line = convert(np.arange(shape.dims[axis]), shape.dtype)
    return np.broadcast_to(line.reshape(replaced((1,) * shape.rank, axis, -1)), shape.dims)


def _infer_bitcast(instruction: Instruction) -> Shape:
    x, result = array_of(instruction.operands[0]), array_of(instruction)
    if x.byte_size != result.byte_size:
        raise VerifyError(f"{x} takes {x.byte_size} bytes, but {result} takes {result.byte_size}")
    return result


def _bitcast(_: Evaluator, instruction: Instruction, x: Array) -> Array:
    result, order = instruction.array, instruction.array.major_to_minor
    memory = x.transpose(instruction.operands[0].array.major_to_minor).ravel()
    stored = memory.view(np.uint8).view(result.dtype.numpy).reshape(pick(result.dims, order))
    return stored.transpose(sorted(range(result.rank), key=order.__getitem__))


def _infer_bitcast_convert(instruction: Instruction) -> Shape:
    x, dtype = array_of(instruction.operands[0]), array_of(instruction).dtype
    if x.dtype.is_complex != dtype.is_complex:
        raise VerifyError(f"{x.dtype} and {dtype} must both be real or both be complex")
    if x.dtype.bits == dtype.bits:
        return x.with_dtype(dtype)
    narrower, wider = sorted((x.dtype.bits, dtype.bits))
    if wider % narrower:
        raise VerifyError(f"the widths of {x.dtype} and {dtype} do not divide each other")
    if dtype.bits == narrower:
        return Shape(dtype, (*x.dims, wider // narrower))
    if x.dims[-1:] != (wider // narrower,):
        raise VerifyError(f"the last axis of {x} must have size {wider // narrower}, to make one {dtype}")
    return Shape(dtype, x.dims[:-1])


def _bitcast_convert(_: Evaluator, instruction: Instruction, x: Array) -> Array:
    """The parts of a wide element lie along the last axis, lowest bits first."""
    source, dtype = DType.of(x.dtype), instruction.array.dtype
    if source.is_complex:
        return x if source is dtype else x.ravel().view(dtype.numpy).reshape(instruction.array.dims)
    if source.bits == dtype.bits:
        return from_bits(bits_of(x), dtype)
    bits = bits_of(x).astype(np.uint64)
    if source.bits > dtype.bits:
        return from_bits(bits[..., None] >> np.arange(0, source.bits, dtype.bits, dtype=np.uint64), dtype)
    return from_bits((bits << np.arange(0, dtype.bits, source.bits, dtype=np.uint64)).sum(-1), dtype)


def _infer_get_dimension_size(instruction: Instruction[at.Dimensions]) -> Shape:
    checks.single_axis(instruction.attrs.dimensions, array_of(instruction.operands[0]))
    return Shape(DType.S32)


BROADCAST = OpDef("broadcast", 1, _infer_broadcast, _broadcast, at.Dimensions)
RESHAPE = OpDef("reshape", 1, _infer_reshape, lambda _, instruction, x: x.reshape(instruction.array.dims))
TRANSPOSE = OpDef(
    "transpose",
    1,
    _infer_transpose,
    lambda _, instruction, x: x.transpose(instruction.attrs.dimensions),
    at.Dimensions,
)
REVERSE = OpDef(
    "reverse",
    1,
    _infer_reverse,
    lambda _, instruction, x: np.asarray(np.flip(x, instruction.attrs.dimensions)),
    at.Dimensions,
)
SLICE = OpDef("slice", 1, _infer_slice, _slice, at.Slice)
CONCATENATE = OpDef(
    "concatenate",
    None,
    _infer_concatenate,
    lambda _, instruction, *pieces: np.concatenate(pieces, instruction.attrs.dimensions[0]),
    at.Dimensions,
)
PAD = OpDef(
    "pad", 2, _infer_pad, lambda _, instruction, x, fill: pad_array(x, fill, instruction.attrs), at.Padding
)
IOTA = OpDef("iota", 0, _infer_iota, _iota, at.Iota)
BITCAST = OpDef("bitcast", 1, _infer_bitcast, _bitcast)
# Elementwise only between types of one width; otherwise operand and result differ in rank.
BITCAST_CONVERT = OpDef("bitcast-convert", 1, _infer_bitcast_convert, _bitcast_convert, is_elementwise=True)
GET_DIMENSION_SIZE = OpDef(
    "get-dimension-size",
    1,
    _infer_get_dimension_size,
    lambda _, instruction, x: convert(x.shape[instruction.attrs.dimensions[0]], DType.S32),
    at.Dimensions,
)
