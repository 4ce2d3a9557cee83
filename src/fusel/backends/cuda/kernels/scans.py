"""The kernel for a `reduce-window` that is a running total along one axis.

A block scans one segment of a row: a few elements in each thread, then across the warp by shuffles, then
across warps. The segments of a long row start from the scan of their totals, which is the same problem again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from fusel.analysis.reducers import multiplies_floats
from fusel.backends.cuda.kernels.grids import (
    Arrays,
    Grid,
    Workspace,
    block_size,
    choose,
    grid_over,
    position_along,
)
from fusel.backends.cuda.machine import WARP
from fusel.backends.cuda.nvptx import barrier, shuffle_up, thread_index
from fusel.hlo.attributes import Window
from fusel.hlo.module import Instruction
from fusel.loops.elementwise import emit_computation
from fusel.loops.kernel import Frame, Kernel
from fusel.loops.sizes import ceiling
from fusel.native.target import Target
from fusel.native.types import S64
from fusel.native.value import Value

Element = Sequence[Value]  # One value for each array of a variadic scan.

_PER_THREAD = 4
_SHORT_ROW, _LONGEST_COLUMN = 16, 1024  # That one thread scans alone.


@dataclass(frozen=True)
class _Rows:
    source: Callable[[Frame], Arrays]
    destination: Callable[[Frame], Arrays]
    length: int
    inner: int = 1
    is_reversed: bool = False

    def position(self, row: Value, index: Value) -> Value:
        return position_along(
            row, self.length - 1 - index if self.is_reversed else index, self.length, self.inner
        )


def scan_kernel(instruction: Instruction[Window], target: Target) -> Kernel:
    return _Scan(instruction).kernel()


class _Scan:
    def __init__(self, instruction: Instruction[Window]) -> None:
        window, dims = instruction.attrs.window, instruction.operands[0].array.dims
        axis = max(range(len(dims)), key=lambda axis: window[axis].size)
        self.reducer = instruction.called[0]
        self.dtypes = [leaf.dtype for leaf in instruction.shape.leaves]
        self.count = math.prod(dims) // dims[axis]
        self.workspace = Workspace()
        self.whole = _Rows(
            lambda frame: Arrays(frame.operands[: len(self.dtypes)], self.dtypes),
            lambda frame: Arrays(frame.results, self.dtypes),
            dims[axis],
            math.prod(dims[axis + 1 :]),
            is_reversed=window[axis].pad_high > 0,
        )

    def kernel(self) -> Kernel:
        rows = self.whole
        is_short = rows.length <= (_LONGEST_COLUMN if rows.inner >= WARP else _SHORT_ROW)
        if is_short or multiplies_floats(self.reducer):
            return Kernel((grid_over(self._scan_alone, self.count),))
        return Kernel(tuple(self._grids(rows)), self.workspace.byte_size)

    def _initial(self, frame: Frame) -> Element:
        """It may be repeated, or this would not be a scan."""
        return Arrays(frame.operands[len(self.dtypes) :], self.dtypes).load(0)

    def _combine(self, total: Element, element: Element) -> Element:
        arguments = [*element, *total] if self.whole.is_reversed else [*total, *element]
        return emit_computation(total[0].function, self.reducer, arguments)

    def _scan_alone(self, frame: Frame, row: Value) -> None:
        f, rows = frame.f, self.whole
        variables = [f.variable(value) for value in self._initial(frame)]
        with f.loop(0, rows.length) as index:
            position = rows.position(row, index)
            total = self._combine(
                [variable.get() for variable in variables], rows.source(frame).load(position)
            )
            rows.destination(frame).store(total, position)
            for variable, value in zip(variables, total, strict=True):
                variable.set(value)

    def _grids(self, rows: _Rows) -> list[Grid]:
        threads = block_size(ceiling(rows.length, _PER_THREAD))
        segments = ceiling(rows.length, threads * _PER_THREAD)
        totals, carries = (
            self.workspace.reserve(self.dtypes, self.count * segments * (segments > 1)) for _ in range(2)
        )

        def emit(is_final: bool, frame: Frame) -> None:
            f, thread = frame.f, thread_index(frame.f).to(S64)
            row, segment = frame.task / segments, frame.task % segments
            carry = initial = self._initial(frame)
            if is_final and segments > 1:
                carry = choose(segment > 0, carries(frame).load(f.maximum(frame.task - 1, 0)), initial)
            indices = [(segment * threads + thread) * _PER_THREAD + n for n in range(_PER_THREAD)]
            source, last = rows.source(frame), rows.length - 1
            elements = [
                choose(index <= last, source.load(rows.position(row, f.minimum(index, last))), initial)
                for index in indices
            ]
            scanned = self._scan_block(frame, threads, carry, elements)
            if not is_final:
                with f.when(thread.eq(threads - 1)):
                    totals(frame).store(scanned[-1], frame.task)
                return
            for index, total in zip(indices, scanned, strict=True):
                with f.when(index <= last):
                    rows.destination(frame).store(total, rows.position(row, index))

        first, final = (
            Grid(partial(emit, flag), self.count * segments, threads=threads) for flag in (False, True)
        )
        return [first, *self._grids(_Rows(totals, carries, segments)), final] if segments > 1 else [final]

    def _scan_block(
        self, frame: Frame, threads: int, carry: Element, elements: Sequence[Element]
    ) -> list[Element]:
        f = frame.f
        lane, warp = thread_index(f) & (WARP - 1), thread_index(f) / WARP
        own = list(accumulate(elements, self._combine))
        total = own[-1]
        for distance in (1 << n for n in range(WARP.bit_length() - 1)):
            earlier = [shuffle_up(value, distance) for value in total]
            total = choose(lane >= distance, self._combine(earlier, total), total)
        if threads > WARP:
            warp_totals = Arrays.shared(frame, self.dtypes, threads // WARP)
            with f.when(lane.eq(WARP - 1)):
                warp_totals.store(total, warp)
            barrier(f)
            for other in range(threads // WARP - 1):
                carry = choose(warp > other, self._combine(carry, warp_totals.load(other)), carry)
        carry = choose(lane > 0, self._combine(carry, [shuffle_up(value, 1) for value in total]), carry)
        return [self._combine(carry, element) for element in own]
