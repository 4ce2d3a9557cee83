"""The Cholesky factor of a large real matrix, at about the speed of a product.

It works on the upper factor, each strip of whose columns solves a triangular system with the strips before
it. A step does that for one band of rows. Its first task also factors the next band's square on the diagonal,
so the other threads never wait for that alone.
"""

from dataclasses import replace
from functools import partial

from fusel.backends.cpu.routines.linalg.strips import Strip, most_rows
from fusel.hlo.ops.lapack import LapackCall
from fusel.loops.elements import storage_type
from fusel.loops.kernel import Frame, Kernel
from fusel.loops.linalg.members import member_buffers
from fusel.loops.linalg.rows import Index, note_failure
from fusel.loops.sizes import ceiling
from fusel.loops.steps import Layout, Step, run_steps, threads_share_rows
from fusel.native.builder import Builder
from fusel.native.target import Target
from fusel.native.types import POINTER, S32, S64
from fusel.native.value import Value

_LARGEST = 4096  # The diagonal keeps only a few threads busy. Beyond this, LAPACK has use for many.
_VECTORS, _LONGEST_SIDE = 3, 8
_MOST_BANDS = 12  # Each is a phase, with a little code of its own.
_BAND_CYCLES = 200_000
_NAN_BYTE = 0xFF


def factors_in_strips(call: LapackCall) -> bool:
    return call.routine == "potrf" and not call.dtype.is_complex and 0 < call.sizes["n"] <= _LARGEST


def cholesky_kernel(call: LapackCall, target: Target) -> Kernel:
    panels, n = _Panels(call, target), call.sizes["n"]
    strips, width = panels.strips, panels.width
    cycles = n**3 / 6 * _VECTORS / width / 2
    is_shared = threads_share_rows(call.count, cycles)
    group = ceiling(strips, min(_MOST_BANDS, int(cycles / _BAND_CYCLES) + 1) if is_shared else 1)
    firsts = range(0, strips, group)
    bands = [
        Step(
            partial(panels.band, first, group),
            1 + max(0, strips - first - group) * (first > 0),
            cycles / len(firsts),
        )
        for first in firsts
    ]
    steps = [Step(panels.read, strips, n * n), *bands, Step(panels.write, strips, n * n)]
    return replace(run_steps(steps, call.count, panels.layout, is_shared), flops=call.count * n**3 // 3)


class _Panels:
    """Each strip lies in one run of memory, from the first row to the end of its square on the diagonal."""

    def __init__(self, call: LapackCall, target: Target) -> None:
        self.call, self.n, self.element = call, call.sizes["n"], storage_type(call.dtype)
        self.width = width = _VECTORS * target.vector_bytes // call.dtype.byte_size
        self.rows = max(rows for rows in range(1, most_rows(target, _VECTORS) + 1) if width % rows == 0)
        self.strips = ceiling(self.n, width)
        self.layout = Layout()
        self.layout.reserve(self.strips * (self.strips + 1) // 2 * width * width * call.dtype.byte_size)
        self.info = self.layout.reserve(S32.element_bytes)

    def _row(self, space: Value, strip: Value, k: Index) -> Value:
        above = (strip * (strip + 1) >> 1) * self.width
        return space.function.address(space, (above + k) * self.width, self.element)

    def _columns(self, f: Builder, strip: Value) -> tuple[Value, Value]:
        return strip * self.width, f.minimum((strip + 1) * self.width, self.n)

    def _copy(self, space: Value, strip: Value, matrix: Value, is_read: bool) -> None:
        """In square tiles, and the last columns one by one. Tiles on the diagonal include its other side."""
        f, n, is_lower = space.function, self.n, self.call.modes["uplo"] == "L"
        first, end = self._columns(f, strip)
        longest = min(_LONGEST_SIDE, self.width // _VECTORS)
        whole = f.minimum(end, n - n % longest)
        for side, start, stop in [(longest, first, whole), *[(1, whole, end)] * (n % longest > 0)]:
            with f.loop(start, stop, side) as j, f.loop(0, j + side, side) as k:
                inside = f.address(self._row(space, strip, k), j - first, self.element), self.width
                outside = f.address(matrix, j * n + k if is_lower else k * n + j, self.element), n
                (source, source_pitch), (target, pitch) = (outside, inside) if is_read else (inside, outside)
                tile = [f.load(self.element.vector(side), source, row * source_pitch) for row in range(side)]
                for row, vector in enumerate(f.transpose(tile) if is_lower and side > 1 else tile):
                    f.store(vector, target, row * pitch)

    def read(self, frame: Frame, space: Value, member: Value, strip: Value) -> None:
        f, ((a,), _) = frame.f, member_buffers(self.call, frame, member)
        with f.when(strip.eq(0)):
            f.store(f.constant(S32, 0), f.address(space, self.info))
        # Idle lanes would else hold anything, such as slow subnormal numbers.
        start = f.select(strip.eq(self.strips - 1), 0, strip * self.width)
        row_bytes = self.width * self.element.element_bytes
        f.fill(self._row(space, strip, start), 0, ((strip + 1) * self.width - start) * row_bytes)
        self._copy(space, strip, a, is_read=True)

    def band(self, first: int, group: int, frame: Frame, space: Value, _: Value, part: Value) -> None:
        """Of the rows just above the square that starts at strip `first`."""
        f, end = frame.f, min(first + group, self.strips)
        is_diagonal, top = part.eq(0), f.constant(S64, max(0, first - group) * self.width)
        strips = f.select(is_diagonal, f.constant(S64, first), part + (end - 1)), part + end
        bottom = f.select(is_diagonal, f.constant(S64, self.n), first * self.width)
        key = "cholesky", self.n, self.element
        name = f.unit.shared_function(key, [POINTER, *[S64] * 4], None, self._write_solver)
        f.call(name, None, space, *strips, top, bottom)
        f.note_long_call()

    def _write_solver(self, f: Builder) -> None:
        space, first, end, start, bottom = f.parameters

        def coefficient(i: Value, k: Value) -> Value:
            return f.address(self._row(space, i / self.width, k), i % self.width, self.element)

        with f.loop(first, end) as number:
            row, type = partial(self._row, space, number), self.element.vector(self.width)
            strip, (left, right) = Strip(f, type, self.rows, row, coefficient, 1), self._columns(f, number)
            with f.loop(start, f.minimum(bottom, right), self.rows) as top:
                strip.subtract_earlier_rows(top)
                with f.loop(top, last := f.minimum(top + self.rows, right)) as k:
                    pivot = f.variable(f.load(self.element, coefficient(k, k)))
                    with f.when(k >= left):
                        info = f.variable(f.load(S32, f.address(space, self.info)))
                        note_failure(info, pivot.get() <= 0, k)
                        f.store(info.get(), f.address(space, self.info))
                        pivot.set(f.intrinsic("sqrt", pivot.get()))
                    strip.divide(k, pivot.get())
                    with f.when(k >= left):
                        f.store(pivot.get(), coefficient(k, k))
                    strip.eliminate(k, last)

    def write(self, frame: Frame, space: Value, member: Value, strip: Value) -> None:
        """LAPACK's call keeps the other triangle. HLO's clears it, and is all NaN if it fails."""
        f, n, size = frame.f, self.n, self.element.element_bytes
        (a,), (factor, *status) = member_buffers(self.call, frame, member)
        (first, end), info = self._columns(f, strip), f.load(S32, f.address(space, self.info))
        if status:
            with f.when(strip.eq(0)):
                f.store(info, status[0])
        # A NaN is no failure to `info`, but always reaches the last element.
        corner = f.load(
            self.element, self._row(space, f.constant(S64, self.strips - 1), n - 1), (n - 1) % self.width
        )
        for has_failed in [False] if status else f.branches(info.ne(0) | corner.ne(corner)):
            if has_failed:
                f.fill(f.address(factor, first * (n * size)), _NAN_BYTE, (end - first) * (n * size))
                continue
            self._copy(space, strip, factor, is_read=False)
            with f.loop(first, end) as row:
                start, length = (row + 1, n - 1 - row) if self.call.modes["uplo"] == "L" else (0, row)
                offset = (row * n + start) * size
                if status:
                    f.copy(f.address(factor, offset), f.address(a, offset), length * size)
                else:
                    f.fill(f.address(factor, offset), 0, length * size)
