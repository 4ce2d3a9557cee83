"""Multiplies all the inputs of a scan by a fixed matrix at once, before the loop.

A matrix-vector product reads the whole matrix for each step; one matrix product runs near the machine's peak.
"""

from dataclasses import replace

from fusel.analysis.trip_count import is_invariant, is_transparent, state_index, trip_count
from fusel.hlo import ops
from fusel.hlo.attributes import DynamicSlice
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Instruction, remove_if_dead
from fusel.passes.control.hoist import hoist_invariants
from fusel.passes.rewrite import rule

_FEWEST_STEPS = 16
_SMALLEST_MATRIX = 1024  # Elements.
_MOST_BYTES = 8 << 20  # Of the products of all steps.


@rule(ops.WHILE)
def batch_scanned_products(b: Builder, loop: Instruction) -> Instruction | None:
    """while { dot(xs[i], w) } -> ys = dot(xs, w); while { ys[i] }"""
    body, trips = loop.called[1], trip_count(loop)
    if not is_transparent(loop) or trips is None or trips < _FEWEST_STEPS:
        return None
    dots = [
        x
        for x in body.instructions
        if x.op is ops.DOT and not (x.control_predecessors or x.control_successors)
    ]
    changes = [any(_batch(loop, trips, dot, side) for side in (0, 1)) for dot in dots]
    return hoist_invariants(b, loop) if any(changes) else None


def _batch(loop: Instruction, trips: int, dot: Instruction, side: int) -> bool:
    """If operand `side` is a scanned vector, read the result from an invariant product for all steps."""
    vector, matrix = dot.operands[side], dot.operands[1 - side]
    if (
        vector.op is not ops.RESHAPE
        or vector.array.rank != 1
        or vector.operands[0].op is not ops.DYNAMIC_SLICE
    ):
        return False
    row = vector.operands[0]
    rows, step, *others = row.operands
    if not all((index := state_index(x)) is not None and is_invariant(loop, index) for x in (rows, matrix)):
        return False
    count, attrs = rows.array.dims[0], dot.attrs
    is_plain = (
        rows.array.dims[1:] == vector.array.dims and len(attrs.lhs_contracting_dims) == 1 == dot.array.rank
    )
    is_worth_it = (
        matrix.array.element_count >= _SMALLEST_MATRIX and count * dot.array.byte_size <= _MOST_BYTES
    )
    if not is_plain or not is_worth_it or row.array.dims[0] != 1 or count > trips:
        return False
    inner = Builder(body := loop.called[1], dot.metadata)
    matrix_axes = attrs.lhs_contracting_dims if side else attrs.rhs_contracting_dims
    attrs = replace(attrs, lhs_contracting_dims=(1,), rhs_contracting_dims=matrix_axes)
    products = inner.emit(
        ops.DOT, rows, matrix, attrs=attrs, shape=dot.array.with_dims((count, *dot.array.dims))
    )
    own = inner.emit(ops.DYNAMIC_SLICE, products, step, *others, attrs=DynamicSlice((1, *dot.array.dims)))
    body.replace_uses(dot, inner.reshape(own, dot.array.dims))
    remove_if_dead(body, dot)
    return True
