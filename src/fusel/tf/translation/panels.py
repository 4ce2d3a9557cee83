"""Packs large constant weights at compile time into the panels that a matrix kernel reads.

A kernel works on a few columns of the weights at a time. Stored as `[panel, row, column]`, they are one run
of memory, which the hardware prefetches and which need not be copied on every call. That pays unless the
weights are much smaller than what they multiply, as with a large batch. A convolution is then a product with
the windows of its input.
"""

import itertools
import math

import numpy as np

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import Array, DType
from fusel.hlo.module import Computation, Instruction

_LEAST_BYTES = 1 << 17  # Smaller weights stay in cache.
_MOST_TAPS = 9


def pack_weights(computation: Computation, panel_bytes: int) -> None:
    for product in computation.post_order():
        if product.op is not ops.DOT and product.op is not ops.CONVOLUTION:
            continue
        weights, dtype = product.operands[1], product.array.dtype
        if weights.op is not ops.CONSTANT or weights.array.byte_size < _LEAST_BYTES:
            continue
        if dtype in (DType.F32, DType.F64) and weights.array.dtype is dtype and product.array.element_count:
            pack = _pack_dot if product.op is ops.DOT else _pack_convolution
            if packed := pack(
                Builder(computation, product.metadata), product, panel_bytes // dtype.byte_size
            ):
                computation.replace_uses(product, packed)


def _pays(result: Instruction, columns: int, width: int) -> bool:
    return columns > width and columns % width == 0 and result.array.element_count <= 2 * columns * columns


def _pack_dot(b: Builder, dot: Instruction[at.Dot], width: int) -> Instruction | None:
    x, weights = dot.operands
    if weights.array.rank != 2 or dot.attrs.rhs_batch_dims or len(dot.attrs.rhs_contracting_dims) != 1:
        return None
    matrix = weights.attrs.value.T if dot.attrs.rhs_contracting_dims[0] else weights.attrs.value
    if not _pays(dot, matrix.shape[1], width):
        return None
    return b.reshape(_times_panels(b, x, dot.attrs.lhs_contracting_dims[0], matrix, width), dot.array.dims)


def _pack_convolution(b: Builder, convolution: Instruction[at.Convolution], width: int) -> Instruction | None:
    attrs, (x, weights), dims = convolution.attrs, convolution.operands, convolution.array.dims
    last, window = len(dims) - 1, attrs.window
    features_last = (0, last, *range(1, last))
    if attrs.lhs != features_last or attrs.out != features_last or not _pays(convolution, dims[-1], width):
        return None
    if (
        attrs.feature_group_count * attrs.batch_group_count > 1
        or math.prod(w.size for w in window) > _MOST_TAPS
    ):
        return None
    if any(w != at.WindowAxis(w.size, w.stride, w.pad_low, w.pad_high) for w in window):
        return None
    zero = b.constant(np.zeros((), x.array.dtype.numpy))
    x = b.pad(x, zero, (0, *(w.pad_low for w in window), 0), (0, *(w.pad_high for w in window), 0))
    strides, taps = (1, *(w.stride for w in window), 1), []
    for offsets in itertools.product(*(range(w.size) for w in window)):
        ends = (o + (n - 1) * w.stride + 1 for o, n, w in zip(offsets, dims[1:-1], window, strict=True))
        taps.append(b.slice(x, (0, *offsets, 0), (dims[0], *ends, x.array.dims[-1]), strides))
    columns, features, *spatial = attrs.rhs
    matrix = weights.attrs.value.transpose(*spatial, features, columns).reshape(-1, dims[-1])
    windows = b.reshape(b.concatenate(taps, last), (math.prod(dims[:-1]), len(matrix)))
    return b.reshape(_times_panels(b, windows, 1, matrix, width), dims)


def _times_panels(b: Builder, x: Instruction, axis: int, matrix: Array, width: int) -> Instruction:
    panels = np.ascontiguousarray(matrix.reshape(len(matrix), -1, width).swapaxes(0, 1))
    return b.emit(ops.DOT, x, b.constant(panels), attrs=at.Dot((axis,), (1,)), shape=x.shape)
