"""The steps that an FFT is assembled from: sweeps of a complex transform, and loops along rows of pairs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from fusel.backends.cpu.routines.fft_butterflies import constant_table
from fusel.backends.cpu.routines.fft_complex import Sweep, Transform
from fusel.forks import cached_property
from fusel.hlo.dtype import Array
from fusel.loops.kernel import Frame, Kernel
from fusel.loops.sizes import ceiling, power_of_two_floor
from fusel.loops.steps import Layout, Step, overlapping_loop, part_bounds, run_steps, threads_share_rows
from fusel.native.builder import Builder
from fusel.native.types import Type
from fusel.native.value import Value

_PART_POINTS = 4096


@dataclass(frozen=True)
class Rows:
    """Where a group's rows are. `locate(frame, space, row)` gives the first one; `pitch` counts reals."""

    locate: Callable[[Frame, Value, Value], Value]
    pitch: int


@dataclass(frozen=True)
class Span:
    """`width` neighbouring points of a row from `index` on. A vector of them holds interleaved pairs."""

    f: Builder
    index: Value
    width: int
    real: Type

    def load(self, row: Value) -> Value:
        return self.f.load(self.real.vector(2 * self.width), row, 2 * self.index)

    def store(self, pairs: Value, row: Value) -> None:
        self.f.store(pairs, row, 2 * self.index)

    def mirrored(self, around: int) -> Span:
        """The points `around - index`, from the lowest up."""
        return Span(self.f, around - (self.width - 1) - self.index, self.width, self.real)

    def reverse(self, pairs: Value) -> Value:
        return self.f.shuffle(pairs, None, [lane ^ (2 * self.width - 2) for lane in range(2 * self.width)])

    def conjugate(self, pairs: Value) -> Value:
        return pairs * self.f.constant(pairs.type, [1, -1] * self.width)

    def multiply(self, x: Value, y: Value) -> Value:
        f, lanes = self.f, range(2 * self.width)
        re, im = f.shuffle(y, None, [n & ~1 for n in lanes]), f.shuffle(y, None, [n | 1 for n in lanes])
        return f.multiply_add(x, re, -(f.shuffle(x, None, [n ^ 1 for n in lanes]) * self.conjugate(im)))


class Plan:
    """Collects steps for rows whose complex transforms all have `length` points."""

    def __init__(self, length: int, rows: int, widest: Type) -> None:
        self.length, self.real = length, widest.scalar
        self._rows, self._widest = rows, widest
        self._transform = Transform(length, rows, widest)
        self._group = self._transform.group
        self._steps: list[Step] = []
        self._layout = Layout()

    def kernel(self, taken_bytes: int) -> Kernel:
        groups, cycles = ceiling(self._rows, self._group), sum(step.cycles for step in self._steps)
        share_rows = self._transform.is_split and threads_share_rows(groups, 4 * cycles)
        return run_steps(self._steps, groups, self._layout, share_rows, taken_bytes)

    def temporary(self, points: int) -> Rows:
        offset = self._layout.reserve(self._group * points * 2 * self.real.element_bytes)
        return Rows(lambda frame, space, _: frame.f.address(space, offset), 2 * points)

    def constant(self, values: Array) -> Rows:
        return Rows(lambda frame, *_: constant_table(frame.f, self.real, values), 0)

    def transform(self, source: Rows, destination: Rows, is_inverse: bool = False) -> None:
        def emit(
            sweep: Sweep, ends: Sequence[Rows], frame: Frame, space: Value, group: Value, part: Value
        ) -> None:
            first, second = self._locate(ends, frame, space, group)
            sweep.emit(frame, first, second, part)

        sweeps = self._transform.sweeps(is_inverse)
        stops = [source, *(self._between_sweeps for _ in sweeps[1:]), destination]
        for n, sweep in enumerate(sweeps):
            self._steps.append(Step(partial(emit, sweep, stops[n : n + 2]), sweep.parts, sweep.cycles))

    @cached_property
    def _between_sweeps(self) -> Rows:
        return self.temporary(self.length)

    def along_rows(
        self, points: range, emit: Callable[..., None], *arrays: Rows, is_scalar: bool = False
    ) -> None:
        """Calls `emit(span, *rows)` to cover `points`. Spans may overlap: do not work in place."""
        count = len(points)
        width = 1 if is_scalar else min(self._widest.lanes // 2, power_of_two_floor(count))

        def emit_part(frame: Frame, space: Value, group: Value, part: Value) -> None:
            f, firsts = frame.f, self._locate(arrays, frame, space, group)
            start, stop = part_bounds(f, part, _PART_POINTS, count)
            with f.loop(0, self._group) as row, overlapping_loop(f, start, stop, width) as index:
                rows = (
                    f.address(first, row * a.pitch, self.real)
                    for first, a in zip(firsts, arrays, strict=True)
                )
                emit(Span(f, index + points.start, width, self.real), *rows)

        if count:
            self._steps.append(Step(emit_part, ceiling(count, _PART_POINTS), 5 * self._group * count / width))

    def _locate(self, arrays: Sequence[Rows], frame: Frame, space: Value, group: Value) -> list[Value]:
        """The last group moves back to be whole."""
        row = frame.f.minimum(group * self._group, self._rows - self._group)
        return [array.locate(frame, space, row) for array in arrays]
