"""The tridiagonal solve of inverse iteration, which gives a finite answer for a singular matrix too."""

import numpy as np

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.control import INDEX, repeat
from fusel.hlo.build.formula import Term, where
from fusel.hlo.build.indexing import read_at, write_at
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Shape


def solve_perturbed(b: Builder, call: Instruction) -> list[Instruction]:
    """Elimination with scaled pivoting. A pivot that would cause overflow moves by a rounding error."""
    *diagonals, rhs = call.operands
    shape = rhs.array
    if not shape.element_count:
        return [rhs]
    axis = shape.rank - 2
    order, limits = shape.dims[axis], np.finfo(shape.dtype.numpy)
    below, diagonal, above = (b.broadcast(x, shape.dims, range(axis + 1)) for x in diagonals)
    row_numbers = Term(b, b.iota(Shape(INDEX.dtype, shape.dims), axis))
    above = where(row_numbers < order - 1, Term(b, above), 0).instruction

    def eliminate(b: Builder, index: Instruction, state: list[Instruction]) -> list[Instruction]:
        """Of the row in hand and the next, one joins the upper factor and the other stays in hand."""
        pivot, beside, value, scale = (Term(b, x) for x in state[:4])
        following = (Term(b, index) + 1).instruction
        held = [pivot, beside, pivot.like(0), value]
        fresh = [Term(b, read_at(b, x, following, axis)) for x in state[8:]]
        fresh_scale = abs(fresh[0]) + abs(fresh[1]) + abs(fresh[2])
        is_clear = fresh[0].equals(0)
        swaps = ~is_clear & (pivot.equals(0) | (abs(fresh[0]) / fresh_scale > abs(pivot) / scale))
        upper = [where(swaps, x, y) for x, y in zip(fresh, held, strict=True)]
        lower = [where(swaps, y, x) for x, y in zip(fresh, held, strict=True)]
        factor = where(is_clear, 0, lower[0] / upper[0])
        left = [x - factor * y for x, y in zip(lower[1:], upper[1:], strict=True)]
        scale = where(swaps, abs(left[0]) + abs(left[1]), fresh_scale)
        stored = [
            write_at(b, x, index, row.instruction, axis) for x, row in zip(state[4:8], upper, strict=True)
        ]
        return [*(x.instruction for x in (*left, scale)), *stored]

    def substitute(b: Builder, step: Instruction, state: list[Instruction]) -> list[Instruction]:
        index = (order - 1 - Term(b, step)).instruction
        near, far, nudge = Term(b, state[1]), Term(b, state[2]), Term(b, state[3])
        pivot, beside, beyond, value = (Term(b, read_at(b, x, index, axis)) for x in state[4:])
        value = value - beside * near - beyond * far
        overflows = abs(pivot) < abs(value).apply(ops.MAXIMUM, 1) * float(limits.tiny)
        nudge = where(pivot.apply(ops.REAL) < 0, -nudge, nudge).to(shape.dtype)
        solved = (value / where(overflows, pivot + nudge, pivot)).instruction
        return [write_at(b, state[0], index, solved, axis), solved, near.instruction]

    first, last, zeros = b.full(INDEX, 0), b.full(INDEX, order - 1), b.full(shape, 0)
    in_hand = [read_at(b, x, first, axis) for x in (diagonal, above, rhs)]
    scale = (abs(Term(b, in_hand[0])) + abs(Term(b, in_hand[1]))).instruction
    state = repeat(b, order - 1, [*in_hand, scale, *[zeros] * 4, below, diagonal, above, rhs], eliminate)
    upper = [
        write_at(b, state[4], last, state[0], axis),
        *state[5:7],
        write_at(b, state[7], last, state[2], axis),
    ]
    sizes = (
        abs(Term(b, upper[0]))
        .apply(ops.MAXIMUM, abs(Term(b, upper[1])))
        .apply(ops.MAXIMUM, abs(Term(b, upper[2])))
    )
    largest = Term(b, b.reduce(sizes.instruction, b.full(Shape(sizes.dtype), 0), (axis,), ops.MAXIMUM))
    nudge = (largest * float(limits.eps)).apply(ops.MAXIMUM, float(limits.tiny)).instruction
    nothing = b.full(in_hand[0].array, 0)
    return repeat(b, order, [zeros, nothing, nothing, nudge, *upper], substitute)[:1]
