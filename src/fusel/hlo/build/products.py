"""Dots and convolutions seen alike: two factors, each with axes that are summed and axes that are its own."""

import math
from dataclasses import dataclass

from fusel.hlo import ops
from fusel.hlo.module import Instruction
from fusel.hlo.ops.checks import other_axes
from fusel.hlo.shape import Dims

PRODUCTS = (ops.DOT, ops.CONVOLUTION)


@dataclass(frozen=True)
class Factor:
    value: Instruction
    summed: Dims  # Those that pair with the other factor's; of a convolution, the input features.
    free: Dims  # Those that the other factor lacks; of an image, its batch and spatial axes.
    in_result: Dims  # Where the free ones land.


def factors_of(product: Instruction) -> tuple[Factor, Factor]:
    (x, y), attrs = product.operands, product.attrs
    if product.op is ops.CONVOLUTION:
        return (
            Factor(x, attrs.lhs[1:2], (attrs.lhs[0], *attrs.lhs[2:]), (attrs.out[0], *attrs.out[2:])),
            Factor(y, attrs.rhs[1:2], attrs.rhs[:1], attrs.out[1:2]),
        )
    left = other_axes(x.array.rank, attrs.lhs_batch_dims + attrs.lhs_contracting_dims)
    right = other_axes(y.array.rank, attrs.rhs_batch_dims + attrs.rhs_contracting_dims)
    first, second = len(attrs.lhs_batch_dims), len(attrs.lhs_batch_dims) + len(left)
    return (
        Factor(x, attrs.lhs_contracting_dims, left, tuple(range(first, second))),
        Factor(y, attrs.rhs_contracting_dims, right, tuple(range(second, product.array.rank))),
    )


def is_grouped(product: Instruction) -> bool:
    attrs = product.attrs
    return product.op is ops.CONVOLUTION and attrs.feature_group_count * attrs.batch_group_count > 1


def term_count(product: Instruction) -> int:
    """How many products each result is the sum of."""
    right = factors_of(product)[1]
    taps = product.attrs.rhs[2:] if product.op is ops.CONVOLUTION else ()
    return math.prod(right.value.array.dims[axis] for axis in right.summed + taps)
