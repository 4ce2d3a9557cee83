"""Hands large matrix products to cuBLAS, as custom calls that fusion leaves alone.

An operand is read in place if its batch, free and contracted axes each step through memory as one. Others
are transposed first.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise

from fusel.backends.cuda.running.image import Gemm
from fusel.hlo import ops
from fusel.hlo.attributes import CustomCall, Dot
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.index.expr import row_major_strides
from fusel.loops.kernel import Kernel
from fusel.native.target import Target
from fusel.passes.rewrite import rule

_TARGET = "fusel_gemm"  # No program can bring its own: unknown targets have been refused by now.
_SHORTEST_SIDE = 8
_FEWEST_PRODUCTS = 1 << 17


@dataclass(frozen=True)
class _Matrices:
    """A batch of matrices. `pitch` separates the runs of the axis that is contiguous."""

    array: Instruction
    is_contracted_contiguous: bool
    pitch: int
    stride: int


@rule(ops.DOT)
def call_cublas(b: Builder, dot: Instruction[Dot]) -> Instruction | None:
    """dot(x, y) -> custom-call(x, y), for real floats, unless it is small or has a short side"""
    (x, y), attrs, dtype = dot.operands, dot.attrs, dot.array.dtype
    count, k = (
        math.prod(x.array.dims[axis] for axis in axes)
        for axes in (attrs.lhs_batch_dims, attrs.lhs_contracting_dims)
    )
    rows, columns = (operand.array.element_count // (count * k) for operand in (x, y))
    is_worthwhile = min(rows, columns, k) >= _SHORTEST_SIDE and count * rows * columns * k >= _FEWEST_PRODUCTS
    fits = max(each.array.element_count for each in (x, y, dot)) < 2**31
    if dtype not in (DType.F32, DType.F64) or not is_worthwhile or not fits:
        return None
    left = _matrices(b, x, attrs.lhs_batch_dims, attrs.lhs_contracting_dims)
    right = _matrices(b, y, attrs.rhs_batch_dims, attrs.rhs_contracting_dims)
    # Read by columns, a row-major result is the product of the transposes, in the other order.
    gemm = Gemm(
        is_double=dtype is DType.F64,
        transposes_a=right.is_contracted_contiguous,
        transposes_b=not left.is_contracted_contiguous,
        m=columns,
        n=rows,
        k=k,
        lda=right.pitch,
        stride_a=right.stride,
        ldb=left.pitch,
        stride_b=left.stride,
        count=count,
    )
    call = CustomCall(_TARGET, json.dumps(asdict(gemm)))
    return b.emit(ops.CUSTOM_CALL, right.array, left.array, attrs=call, shape=dot.shape)


def _matrices(b: Builder, x: Instruction, batch: Sequence[int], contracted: Sequence[int]) -> _Matrices:
    dims = x.array.dims
    free = [axis for axis in range(len(dims)) if axis not in (*batch, *contracted)]
    match [_step(dims, axes) for axes in (batch, free, contracted)]:
        case [int(stride), int(pitch), 1]:
            return _Matrices(x, True, pitch, stride)
        case [int(stride), 1, int(pitch)]:
            return _Matrices(x, False, pitch, stride)
    size, k = (math.prod(dims[axis] for axis in axes) for axes in (free, contracted))
    return _Matrices(b.transpose(x, [*batch, *free, *contracted]), True, k, size * k)


def _step(dims: Sequence[int], axes: Sequence[int]) -> int | None:
    """The stride of these axes taken as one, if they can be."""
    strides, long = row_major_strides(dims), [axis for axis in axes if dims[axis] > 1]
    if any(strides[outer] != strides[inner] * dims[inner] for outer, inner in pairwise(long)):
        return None
    return strides[long[-1]] if long else 0


@dataclass(frozen=True, kw_only=True)
class GemmKernel(Kernel):
    gemm: Gemm


def is_gemm(x: Instruction) -> bool:
    return x.op is ops.CUSTOM_CALL and x.attrs.custom_call_target == _TARGET


def gemm_kernel(call: Instruction[CustomCall], target: Target) -> Kernel:
    gemm = Gemm(**json.loads(call.attrs.backend_config))
    return GemmKernel((), flops=2 * gemm.count * gemm.m * gemm.n * gemm.k, gemm=gemm)
