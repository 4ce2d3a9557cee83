"""Solves a large real triangle for many right-hand sides, at about the speed of a product.

A task copies a strip of systems to a panel, and solves it there.
"""

from fusel.backends.cpu.routines.linalg.strips import MOST_ROWS, Strip, most_rows
from fusel.backends.cpu.routines.linalg.transposition import transpose
from fusel.hlo.ops.lapack import LapackCall
from fusel.loops.elements import storage_type
from fusel.loops.kernel import Frame, Kernel
from fusel.loops.linalg.members import member_buffers
from fusel.loops.linalg.rows import Index
from fusel.loops.linalg.triangles import Triangle
from fusel.loops.sizes import ceiling, power_of_two_floor
from fusel.loops.steps import phase_over
from fusel.native.builder import Builder
from fusel.native.target import Target
from fusel.native.types import Type
from fusel.native.value import Value

_REGISTERS_PER_VECTOR = 8  # Of a strip: one for each row of a block, and a few to load into.
_ROW_CYCLES = 60  # To copy a row of a strip in and out, and to divide it.


def solves_in_strips(call: LapackCall) -> bool:
    if call.routine != "trsm" or call.dtype.is_complex:
        return False
    triangle = Triangle(call)
    return triangle.order > MOST_ROWS and triangle.systems > 1


def substitution_kernel(call: LapackCall, target: Target) -> Kernel:
    triangle = Triangle(call)
    order, systems = triangle.order, triangle.systems
    lanes = min(target.vector_bytes // call.dtype.byte_size, power_of_two_floor(systems))
    choices = range(1, min(target.vector_registers // _REGISTERS_PER_VECTOR, systems // lanes) + 1)
    vectors = min(choices, key=lambda n: ceiling(systems, n * lanes) * (n + 1))  # Each also loads the matrix.
    strip = storage_type(call.dtype).vector(vectors * lanes)
    strips = ceiling(systems, strip.lanes)

    def emit(frame: Frame, item: Value) -> None:
        f, panel = frame.f, frame.local(order * strip.lanes * strip.element_bytes)
        (a, b), (x,) = member_buffers(call, frame, item / strips)
        first = f.minimum(item % strips * strip.lanes, systems - strip.lanes)  # The last moves back.
        b, x = (f.address(each, first * (1 if triangle.is_left else order), strip) for each in (b, x))
        if triangle.is_left:
            with f.loop(0, order) as i:
                f.store(f.load(strip, b, i * systems), panel, i * strip.lanes)
        else:
            transpose(f, panel, b, strip.lanes, order, strip.element_bytes)
        _solve(f, triangle, strip, most_rows(target, vectors), a, panel)
        if triangle.is_left:
            with f.loop(0, order) as i:
                f.store(f.load(strip, panel, i * strip.lanes), x, i * systems)
        else:
            transpose(f, x, panel, order, strip.lanes, strip.element_bytes)

    cycles = order * (_ROW_CYCLES + order * (vectors + 1) / 4)
    return Kernel(
        (phase_over(emit, call.count * strips, cycles),), flops=call.count * order * order * systems
    )


def _solve(f: Builder, triangle: Triangle, type: Type, rows: int, matrix: Value, panel: Value) -> None:
    """The first block takes the odd rows, since nothing has to be subtracted from it."""

    def row(i: Index) -> Value:
        return f.address(panel, triangle.place(i) * type.lanes, type)

    def coefficient(i: Value, j: Value) -> Value:
        return f.address(matrix, triangle.offset(i, j), type)

    down = (1 if triangle.is_transposed else triangle.order) * (1 if triangle.is_forward else -1)
    strip = Strip(f, type, rows, row, coefficient, down, is_far=triangle.is_transposed)
    with f.loop((triangle.order - 1) % rows + 1 - rows, triangle.order, rows) as top:
        strip.subtract_earlier_rows(top)
        with f.loop(f.maximum(top, 0), top + rows) as k:
            if not triangle.has_unit_diagonal:
                strip.divide(k, f.load(type.scalar, coefficient(k, k)))
            strip.eliminate(k, top + rows)
