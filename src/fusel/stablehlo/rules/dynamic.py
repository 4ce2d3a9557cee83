"""Operations that take sizes as operands. They become static ones, or are refused."""

from typing import cast

import numpy as np

from fusel.errors import UnsupportedError, VerifyError
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import SIZES
from fusel.hlo.dtype import Array
from fusel.hlo.interpreter import evaluate_instruction
from fusel.hlo.module import Instruction, post_order
from fusel.hlo.ops.definition import Value
from fusel.hlo.shape import Dims, Shape
from fusel.stablehlo.rules import arrays
from fusel.stablehlo.site import Results, Rule, Site

_MOST_FOLDED = 256  # Instructions that compute one list of sizes, and elements in each of them.
_MOVES = (ops.BROADCAST, ops.CONCATENATE, ops.CONSTANT, ops.IOTA, ops.RESHAPE, ops.SLICE)


def _known(sizes: Instruction, rank: int) -> Array | None:
    """The value of `sizes`, if a small calculation on constants gives it."""
    if sizes.array.rank != rank or not sizes.array.dtype.is_integer:
        raise VerifyError(f"sizes must be integers in an array of rank {rank}, not {sizes.shape}")
    if sizes.op is SIZES:
        return cast(Array, sizes.attrs)
    budget = iter(range(_MOST_FOLDED))

    def inputs(x: Instruction) -> tuple[Instruction, ...]:
        return x.operands if x.op is not ops.GET_DIMENSION_SIZE and next(budget, None) is not None else ()

    values: dict[Instruction, Value] = {}
    for x in post_order([sizes], inputs):
        if x.op is ops.GET_DIMENSION_SIZE:
            values[x] = np.array(x.operands[0].array.dims[x.attrs.dimensions[0]], np.int32)
            continue
        is_small = (
            isinstance(x.shape, Shape) and np.prod([size or 1 for size in x.shape.dims]) <= _MOST_FOLDED
        )
        if not is_small or not (x.op.is_elementwise or x.op in _MOVES) or not values.keys() >= {*x.operands}:
            return None
        values[x] = evaluate_instruction(x, [values[operand] for operand in x.operands])
    return cast(Array, values[sizes])


def _required(sizes: Instruction, rank: int) -> Array:
    value = _known(sizes, rank)
    if value is None:
        raise UnsupportedError("dynamic shapes are not supported: the sizes must be constants")
    return value


def _sizes(sizes: Instruction) -> Dims:
    return tuple(_required(sizes, 1).tolist())


def _check_result(s: Site, sizes: Instruction) -> None:
    """The result's type is static, and StableHLO requires `sizes` to agree with it."""
    value, dims = _known(sizes, 1), s.result_array.dims
    if sizes.array.dims != (len(dims),) or (value is not None and tuple(value.tolist()) != dims):
        raise VerifyError(f"the sizes in the last operand are not those of the result, {s.result}")


def _broadcast(s: Site, x: Instruction, sizes: Instruction) -> Results:
    _check_result(s, sizes)
    return arrays.broadcast_in_dim(s, x)


def _iota(s: Site, sizes: Instruction) -> Results:
    _check_result(s, sizes)
    return arrays.iota(s)


def _reshape(s: Site, x: Instruction, sizes: Instruction) -> Results:
    _check_result(s, sizes)
    return s.reshape(x, s.result_array.dims)


def _rng(s: Site, a: Instruction, b: Instruction, sizes: Instruction) -> Results:
    _check_result(s, sizes)
    attrs = at.Rng(s.fields.member("rng_distribution", at.Distribution))
    return s.emit(ops.RNG, a, b, attrs=attrs, shape=s.result)


def _pad(
    s: Site, x: Instruction, fill: Instruction, low: Instruction, high: Instruction, interior: Instruction
) -> Results:
    return s.emit(ops.PAD, x, fill, attrs=at.Padding(_sizes(low), _sizes(high), _sizes(interior)))


def _slice(
    s: Site, x: Instruction, starts: Instruction, limits: Instruction, strides: Instruction
) -> Results:
    if _known(starts, 1) is not None or set(_sizes(strides)) - {1}:
        return s.emit(ops.SLICE, x, attrs=at.Slice(_sizes(starts), _sizes(limits), _sizes(strides)))
    # The result's type fixes the limits.
    indices = [s.reshape(s.slice_axis(starts, 0, axis, axis + 1), ()) for axis in range(x.array.rank)]
    return s.emit(ops.DYNAMIC_SLICE, x, *indices, attrs=at.DynamicSlice(s.result_array.dims))


def _convolution(s: Site, x: Instruction, kernel: Instruction, padding: Instruction) -> Results:
    return arrays.convolution(s, x, kernel, tuple(map(tuple, _required(padding, 2).tolist())))


def _set_size(s: Site, x: Instruction, size: Instruction) -> Results:
    axis = s.fields.get("dimension", int)
    if axis < 0 or x.array.dims[axis : axis + 1] != (int(_required(size, 0)),):
        raise UnsupportedError("dynamic shapes are not supported: the size must be the one that the axis has")
    return x


RULES: dict[str, Rule] = {
    "stablehlo.dynamic_broadcast_in_dim": _broadcast,
    "stablehlo.dynamic_conv": _convolution,
    "stablehlo.dynamic_gather": lambda s, x, indices, sizes: arrays.gather(s, x, indices, _sizes(sizes)),
    "stablehlo.dynamic_iota": _iota,
    "stablehlo.dynamic_pad": _pad,
    "stablehlo.dynamic_reshape": _reshape,
    "stablehlo.real_dynamic_slice": _slice,
    "stablehlo.rng": _rng,
    "stablehlo.set_dimension_size": _set_size,
}
