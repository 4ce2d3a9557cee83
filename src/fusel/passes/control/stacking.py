"""The same operation on many values at once, which lie along a new first axis of its arrays."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Dims

MOVES = (ops.RESHAPE, ops.TRANSPOSE, ops.BROADCAST, ops.SLICE, ops.CONCATENATE, ops.REVERSE)


def shifted(axes: Iterable[int]) -> Dims:
    return tuple(axis + 1 for axis in axes)


def can_stack(x: Instruction) -> bool:
    return x.op.is_elementwise or x.op in (*MOVES, ops.PAD, ops.REDUCE, ops.DOT, ops.DYNAMIC_UPDATE_SLICE)


def stacked_attributes(x: Instruction, count: int) -> Any:
    match x.op, x.attrs:
        case ops.BROADCAST | ops.TRANSPOSE, at.Dimensions(axes):
            return at.Dimensions((0, *shifted(axes)))
        case ops.CONCATENATE | ops.REVERSE | ops.REDUCE, at.Dimensions(axes):
            return at.Dimensions(shifted(axes))
        case ops.SLICE, at.Slice(starts, limits, strides):
            return at.Slice((0, *starts), (count, *limits), (1, *strides))
        case ops.PAD, at.Padding(low, high, interior):
            return at.Padding((0, *low), (0, *high), (0, *interior))
        case ops.DOT, at.Dot(lhs, rhs, lhs_batch, rhs_batch):
            return replace(
                x.attrs,
                lhs_contracting_dims=shifted(lhs),
                rhs_contracting_dims=shifted(rhs),
                lhs_batch_dims=(0, *shifted(lhs_batch)),
                rhs_batch_dims=(0, *shifted(rhs_batch)),
            )
    return x.attrs
