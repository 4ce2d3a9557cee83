"""LU, Cholesky and triangular solves of small real matrices, where calling LAPACK costs more than the work.

Pivots and `info` follow LAPACK: they count from 1, and the first of equal candidates is the pivot.
"""

import math
from collections.abc import Callable
from functools import partial

from fusel.hlo.ops.lapack import LapackCall
from fusel.loops.elements import storage_type
from fusel.loops.kernel import Frame, Kernel
from fusel.loops.linalg.members import member_buffers, phase_over_members
from fusel.loops.linalg.rows import (
    MOST_UNROLLED,
    Index,
    Rows,
    as_fortran_index,
    as_value,
    load_strided,
    note_failure,
    store_strided,
)
from fusel.loops.linalg.triangles import Triangle
from fusel.loops.sizes import ceiling
from fusel.native.target import Target
from fusel.native.types import S32, S64
from fusel.native.value import Value

_LARGEST = 48
_NARROWEST_VECTOR_BYTES = 16
_STEP_CYCLES = 12  # A division, which each column waits for.


def is_small(call: LapackCall) -> bool:
    return (
        call.routine in ("getrf", "potrf", "trsm")
        and not call.dtype.is_complex
        and call.sizes["k"] > 0
        and max(call.operands[0].dims) <= _LARGEST
    )


def small_kernel(call: LapackCall, target: Target) -> Kernel:
    m, n, k = (call.sizes[name] for name in "mnk")
    lanes = target.vector_bytes // call.dtype.byte_size
    emit: Callable[[Frame, Index], None]
    if call.routine == "trsm":
        order, systems = (triangle := Triangle(call)).order, triangle.systems
        # Loops take wider strips, so that each trip has enough to do.
        width = min(systems, lanes if order <= MOST_UNROLLED else 2 * lanes)
        items = call.count * ceiling(systems, width)
        emit, flops = partial(_solve, call, width), order * order * systems
        cycles = order * (_STEP_CYCLES + order * ceiling(width, lanes))
    else:
        is_lu = call.routine == "getrf"
        items, emit = call.count, partial(_factor_lu if is_lu else _factor_cholesky, call)
        flops = (1 + is_lu) * m * n * k // 3
        cycles = k * (2 * _STEP_CYCLES + m * (1 + is_lu) * (1 + ceiling(n, lanes)))
    return Kernel((phase_over_members(emit, items, cycles),), flops=call.count * flops)


def _find_pivot(rows: Rows, k: Index) -> Value:
    """Searches in vectors, where LLVM cannot turn a select into a branch that the data would mispredict."""
    f, lanes = rows.f, _NARROWEST_VECTOR_BYTES // rows.type.element_bytes

    def size(row: Index) -> Value:
        return f.intrinsic("fabs", f.splat(rows.at(row, k), lanes))

    def number(row: Index) -> Value:
        return f.splat(as_value(f, row).to(rows.type.scalar.signed), lanes)

    largest, place = f.variable(size(k)), f.variable(number(k))
    for i in rows.span(k + 1):
        candidate, best = size(i), largest.get()
        place.set(f.select(candidate > best, number(i), place.get()))
        largest.set(f.maximum(candidate, best))
    return f.lane(place.get(), 0).to(S64)


def _factor_lu(call: LapackCall, frame: Frame, member: Index) -> None:
    f, (m, n) = frame.f, call.operands[0].dims
    (a,), (factors, pivots, status) = member_buffers(call, frame, member)
    rows = Rows(frame, storage_type(call.dtype).vector(n), m)
    for i in rows.span():
        rows[i] = f.load(rows.type, a, i * n)
    info = f.variable(f.constant(S32, 0))
    for k in rows.span(0, min(m, n)):
        chosen = _find_pivot(rows, k)
        f.store(as_fortran_index(f, chosen), pivots, k)
        rows.swap(k, chosen)
        pivot_row, is_singular = rows[k], rows.at(k, k).eq(0)
        note_failure(info, is_singular, k)
        divisor = f.select(is_singular, 1, rows.at(k, k))  # Under a zero pivot all is zero, and stays so.
        for i in rows.span(k + 1):
            row, multiplier = rows[i], rows.at(i, k) / divisor
            rows[i] = rows.merge(k, row, multiplier, f.multiply_add(-multiplier, pivot_row, row))
    for i in rows.span():
        f.store(rows[i], factors, i * n)
    f.store(info.get(), status)


def _factor_cholesky(call: LapackCall, frame: Frame, member: Index) -> None:
    """Works on the upper factor, whose rows are the lower's columns. Lanes left of the diagonal are idle."""
    f, n = frame.f, call.sizes["n"]
    (a,), (factor, *status) = member_buffers(call, frame, member)
    between, within = (1, n) if call.modes["uplo"] == "L" else (n, 1)
    rows, given = (Rows(frame, storage_type(call.dtype).vector(n), n) for _ in range(2))
    for i in rows.span():
        rows[i] = given[i] = load_strided(f, rows.type, a, i * between, within)
    info = f.variable(f.constant(S32, 0))
    for k in rows.span():
        pivot_row, pivot = rows[k], rows.at(k, k)
        note_failure(info, pivot <= 0, k)
        # No column waits for a square root: the rows are scaled at the end.
        for i in rows.span(k + 1):
            rows[i] = f.multiply_add(-(rows.at(k, i) / pivot), pivot_row, rows[i])
    has_failed = info.get().ne(0) | ~(rows.at(n - 1, n - 1) > 0)
    for k in rows.span():
        row, root = rows[k], f.intrinsic("sqrt", rows.at(k, k))
        scaled = rows.merge(k, given[k] if status else f.constant(rows.type, 0), root, row / root)
        store_strided(
            f, scaled if status else f.select(has_failed, math.nan, scaled), factor, k * between, within
        )
    if status:
        f.store(info.get(), status[0])


def _solve(call: LapackCall, width: int, frame: Frame, item: Index) -> None:
    """Solves a strip of `width` systems, one in each lane."""
    f, triangle = frame.f, Triangle(call)
    order, systems, place = triangle.order, triangle.systems, triangle.place
    between, within = (systems, 1) if triangle.is_left else (1, order)
    strips = ceiling(systems, width)
    member: Index = item
    first: Index = 0
    if strips > 1:
        assert isinstance(item, Value)
        member, first = item / strips, item % strips * width
    (a, b), (x,) = member_buffers(call, frame, member)
    element = storage_type(call.dtype)

    def coefficient(i: Index, j: Index) -> Value:
        return f.load(element, a, triangle.offset(i, j))

    def solve_strip(lanes: int) -> None:
        rows = Rows(frame, element.vector(lanes), order)
        for i in rows.span():
            rows[i] = load_strided(f, rows.type, b, place(i) * between + first * within, within)
        for k in rows.span():
            # BLAS multiplies by a reciprocal, which overflows for a subnormal pivot.
            solved = rows[k] if triangle.has_unit_diagonal else rows[k] / coefficient(k, k)
            store_strided(f, solved, x, place(k) * between + first * within, within)
            for i in rows.span(k + 1):
                rows[i] = f.multiply_add(-coefficient(i, k), solved, rows[i])

    if systems % width == 0:
        solve_strip(width)
    else:
        for is_whole in f.branches(as_value(f, first) + width <= systems):
            solve_strip(width if is_whole else systems % width)
