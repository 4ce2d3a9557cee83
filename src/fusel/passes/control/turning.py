"""Transposes a loop's matrix once, before the loop, if its products would have vectors along short rows.

The gradient of a recurrence sums along the rows. Each trip would else pack the matrix again, or add up the
lanes of a vector for each result; and so would each chunk of a batch. The gradient of a regression sums down
a few long columns, whose rows fill no whole vectors.
"""

import math
from dataclasses import replace

from fusel.analysis.trip_count import is_invariant, is_transparent, state_index, trip_count
from fusel.hlo import ops
from fusel.hlo.attributes import Dot
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.products import factors_of
from fusel.hlo.module import Instruction, remove_if_dead
from fusel.hlo.ops.checks import pick
from fusel.passes.control.hoist import hoist_invariants
from fusel.passes.rewrite import rule

_FEWEST_TRIPS, _FEWEST_COLUMNS = 4, 8
_MOST_BYTES = 512 << 10  # The loop may need it both ways, and both have to stay in cache.
_LONGEST_SUM = 192  # For one row. Beside a longer one, adding up its lanes costs little.
_VECTOR_BYTES, _SHORT_ROW_BYTES = 64, 128


@rule(ops.WHILE)
def turn_matrices(b: Builder, loop: Instruction) -> Instruction | None:
    """while { dot(x, w) } -> t = transpose(w); while { dot(x, t) }, with other dimension numbers

    Given inner loops first, it takes their transposes on out of the loops around them.
    """
    body = loop.called[1]
    found = [x for x in body.instructions if x.op is ops.DOT or x.op is ops.TRANSPOSE]
    if not found or not is_transparent(loop):
        return None
    turned: dict[Instruction, Instruction] = {}
    has_transposes = any(x.op is ops.TRANSPOSE and _is_fixed_matrix(loop, x.operands[0]) for x in found)
    is_long = (trip_count(loop) or _FEWEST_TRIPS) >= _FEWEST_TRIPS
    for dot in [x for x in found if x.op is ops.DOT and is_long]:
        if (side := _side_to_turn(loop, dot)) is None:
            continue
        inner, operands, attrs = Builder(body, dot.metadata), list(dot.operands), dot.attrs
        matrix = operands[side]
        operands[side] = turned[matrix] = turned.get(matrix) or inner.transpose(matrix, (1, 0))
        summed = factors_of(dot)[side].free
        attrs = (
            replace(attrs, rhs_contracting_dims=summed)
            if side
            else replace(attrs, lhs_contracting_dims=summed)
        )
        body.replace_uses(dot, inner.emit(ops.DOT, *operands, attrs=attrs, shape=dot.shape))
        remove_if_dead(body, dot)
    return hoist_invariants(b, loop) if turned or has_transposes else None


def _side_to_turn(loop: Instruction, dot: Instruction[Dot]) -> int | None:
    """That of the factor which gives the result its last axis."""
    factors, dtype = factors_of(dot), dot.array.dtype
    sizes = [math.prod(pick(factor.value.array.dims, factor.free)) for factor in factors]
    side = int(sizes[1] > 1)
    matrix = factors[side]
    if not _is_fixed_matrix(loop, matrix.value) or dot.control_predecessors or dot.control_successors:
        return None
    shape, is_one_row = matrix.value.array, sizes[1 - side] == 1
    if (len(matrix.free), len(matrix.summed)) != (1, 1) or shape.dtype is not dtype:
        return None
    is_brief = shape.dims[matrix.summed[0]] <= _LONGEST_SUM
    if matrix.summed == (1,):
        return side if (is_brief or not is_one_row) and sizes[side] >= _FEWEST_COLUMNS else None
    row_bytes = sizes[side] * dtype.byte_size
    is_ragged = sizes[side] > 1 and row_bytes < _SHORT_ROW_BYTES and row_bytes % _VECTOR_BYTES > 0
    return side if is_one_row and is_ragged and not is_brief else None


def _is_fixed_matrix(loop: Instruction, x: Instruction) -> bool:
    k = state_index(x)
    return k is not None and is_invariant(loop, k) and x.array.rank == 2 and x.array.byte_size <= _MOST_BYTES
