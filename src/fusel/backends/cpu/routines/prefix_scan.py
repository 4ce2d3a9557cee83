"""The kernel for a `reduce-window` that is a running total along one axis, in linear work.

It assumes that the reducer is associative and commutative, unless that multiplies floats. A float sum is
carried in two parts, the current block's and the earlier blocks', so that no chain of additions is long.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fusel.analysis.prefix_scans import scanned_axis, simple_operation
from fusel.analysis.reducers import multiplies_floats
from fusel.hlo import ops
from fusel.hlo.attributes import Window
from fusel.hlo.module import Instruction
from fusel.loops.elements import from_storage, storage_type, to_storage
from fusel.loops.elementwise import emit_computation
from fusel.loops.kernel import Frame, Kernel
from fusel.loops.sizes import ceiling, power_of_two_floor
from fusel.loops.steps import Layout, Step, part_bounds, phase_over, run_steps, threads_share_rows
from fusel.native.builder import Builder
from fusel.native.target import Target
from fusel.native.types import POINTER, S64
from fusel.native.value import Value

Element = Sequence[Value]  # One value for each array of a variadic scan.

_SEGMENT = 8192  # Elements of a long row that are scanned from one carry.
_STRIP_BYTES = 4096


def prefix_scan_kernel(instruction: Instruction[Window], target: Target) -> Kernel:
    found = scanned_axis(instruction)
    assert found is not None
    axis, is_reversed = found
    dims = instruction.operands[0].array.dims
    outer, inner = math.prod(dims[:axis]), math.prod(dims[axis + 1 :])
    scan = _Scan(instruction, is_reversed, target)
    return (
        _scan_rows(scan, outer, dims[axis]) if inner == 1 else _scan_columns(scan, outer, dims[axis], inner)
    )


class _Scan:
    """The reducer, and access to all the arrays at once."""

    def __init__(self, instruction: Instruction[Window], is_reversed: bool, target: Target) -> None:
        self.reducer = instruction.called[0]
        self.is_reversed = is_reversed
        self.dtypes = [leaf.dtype for leaf in instruction.shape.leaves]
        self.types = [storage_type(dtype) for dtype in self.dtypes]
        self.is_float_sum = self.dtypes[0].is_float and simple_operation(instruction) is ops.ADD
        self.is_ordered = multiplies_floats(self.reducer)
        self.element_bytes = sum(dtype.byte_size for dtype in self.dtypes)
        self.lanes = target.vector_bytes // max(dtype.byte_size for dtype in self.dtypes)
        self.vector_cycles = 2 if simple_operation(instruction) else 6 * len(self.reducer.instructions)

    def combine(self, f: Builder, total: Element, element: Element) -> Element:
        lanes = element[0].type.lanes
        arguments = [
            f.splat(x, lanes) for x in ([*element, *total] if self.is_reversed else [*total, *element])
        ]
        return [f.splat(x, lanes) for x in emit_computation(f, self.reducer, arguments)]

    def load(self, f: Builder, arrays: Sequence[Value], offset: Value | int, lanes: int = 1) -> Element:
        values = (f.load(t.vector(lanes), array, offset) for t, array in zip(self.types, arrays, strict=True))
        return [from_storage(value, dtype) for value, dtype in zip(values, self.dtypes, strict=True)]

    def store(self, f: Builder, element: Element, arrays: Sequence[Value], offset: Value | int) -> None:
        for value, array in zip(element, arrays, strict=True):
            f.store(to_storage(value), array, offset)

    def advance(self, f: Builder, arrays: Sequence[Value], offset: Value | int) -> list[Value]:
        return [f.address(array, offset, type) for type, array in zip(self.types, arrays, strict=True)]

    def inputs(self, frame: Frame) -> Sequence[Value]:
        return frame.operands[: len(self.dtypes)]

    def initials(self, frame: Frame) -> Sequence[Value]:
        return frame.operands[len(self.dtypes) :]


class _Carry:
    """The totals so far of `width` lanes. They live on the stack, so one vector stays in a register."""

    def __init__(self, f: Builder, scan: _Scan, initial: Element, width: int, lanes: int) -> None:
        self._f, self._scan, self._width, self._lanes = f, scan, width, lanes
        self._recent, self._earlier = (
            [f.stack(width * t.element_bytes, 64) for t in scan.types] for _ in range(2)
        )
        with f.loop(0, width, lanes) as slot:
            scan.store(f, [f.splat(x, lanes) for x in initial], self._recent, slot)
            if scan.is_float_sum:
                f.store(f.constant(scan.types[0].vector(lanes), -0.0), self._earlier[0], slot)

    def add(self, element: Element, slot: Value | int = 0, carried: Element | None = None) -> Element:
        """Returns the totals with `element`, and keeps those with `carried` if that differs."""
        f, scan = self._f, self._scan
        recent = scan.load(f, self._recent, slot, element[0].type.lanes)
        result = scan.combine(f, recent, element)
        scan.store(f, scan.combine(f, recent, carried) if carried else result, self._recent, slot)
        if scan.is_float_sum:
            return [f.load(result[0].type, self._earlier[0], slot) + result[0]]
        return result

    @contextmanager
    def steps(self, count: Value | int, most: int) -> Iterator[Value]:
        """A loop of `count <= most` steps, in blocks of about the square root for a float sum."""
        f, block = self._f, max(32, math.isqrt(most))
        if not self._scan.is_float_sum or most <= block:
            with f.loop(0, count) as step:
                yield step
            return
        vector = self._scan.types[0].vector(self._lanes)
        with f.loop(0, count, block) as first:
            with f.loop(0, self._width, self._lanes) as slot:
                total = f.load(vector, self._earlier[0], slot) + f.load(vector, self._recent[0], slot)
                f.store(total, self._earlier[0], slot)
                f.store(f.constant(vector, -0.0), self._recent[0], slot)
            with f.loop(first, f.minimum(first + block, count)) as step:
                yield step


def _scan_columns(scan: _Scan, outer: int, length: int, inner: int) -> Kernel:
    """Vectors lie across the inner axes, and a task walks down a strip of them."""
    lanes = min(scan.lanes, inner)
    strips = ceiling(inner * scan.element_bytes, _STRIP_BYTES)
    cycles = length * ceiling(inner, lanes) * (scan.vector_cycles + 2)
    if threads_share_rows(outer * strips, cycles / strips):
        strips = max(strips, min(8, inner * scan.element_bytes // 512))
    width = ceiling(inner, strips * lanes) * lanes
    strips = ceiling(inner, width)

    def scan_strip(frame: Frame, item: Value) -> None:
        f = frame.f
        carry = _Carry(f, scan, scan.load(f, scan.initials(frame), 0), width, lanes)
        with carry.steps(length, length) as step, f.loop(0, width, lanes) as slot:
            row = item / strips * length + (length - 1 - step if scan.is_reversed else step)
            column = item % strips * width + slot
            # Past the edge a vector moves back, and repeats some columns' work with carries of its own.
            offset = row * inner + (f.minimum(column, inner - lanes) if inner % width else column)
            scan.store(
                f, carry.add(scan.load(f, scan.inputs(frame), offset, lanes), slot), frame.results, offset
            )

    return Kernel((phase_over(scan_strip, outer * strips, cycles / strips),))


@dataclass(frozen=True)
class _RowScanner:
    """Scans runs of up to `most` adjacent elements, each vector within its register."""

    scan: _Scan
    most: int

    def emit(self, f: Builder, arrays: Sequence[Value], count: Value | int) -> None:
        """`arrays` are the sources, the destinations and the addresses of the initial value."""
        scan, arity = self.scan, len(self.scan.types)
        sources, destinations, initials = (arrays[n * arity : (n + 1) * arity] for n in range(3))
        lanes = (
            min(scan.lanes, power_of_two_floor(self.most)) if self.most >= 4 and not scan.is_ordered else 1
        )
        carry = _Carry(f, scan, scan.load(f, initials, 0), lanes, lanes)
        vectors = count >> lanes.bit_length() - 1
        with carry.steps(vectors, self.most // lanes) as step:
            offset = count - lanes - step * lanes if scan.is_reversed else step * lanes
            running = self._scan_vector(f, scan.load(f, sources, offset, lanes))
            last = [f.shuffle(x, None, [0 if scan.is_reversed else lanes - 1] * lanes) for x in running]
            scan.store(f, carry.add(running, carried=last), destinations, offset)
        if not isinstance(count, int) or count % lanes:
            with f.loop(vectors * lanes, count) as step:
                offset = count - 1 - step if scan.is_reversed else step
                scan.store(f, carry.add(scan.load(f, sources, offset)), destinations, offset)

    def call(self, f: Builder, arrays: Sequence[Value], count: Value | int) -> None:
        def write(g: Builder) -> None:
            self.emit(g, g.parameters[1:], g.parameters[0])

        name = f.unit.shared_function(self, [S64, *[POINTER] * len(arrays)], None, write)
        f.call(name, None, f.coerce(count, S64), *arrays)

    def _scan_vector(self, f: Builder, element: Element) -> Element:
        """In runs of 2, 4, 8... lanes, the later half takes in the total of the earlier half."""
        lanes = element[0].type.lanes
        flip = lanes - 1 if self.scan.is_reversed else 0
        for half in (1 << level for level in range(lanes.bit_length() - 1)):
            sources = [((lane ^ flip) & -2 * half | half - 1) ^ flip for lane in range(lanes)]
            joined = self.scan.combine(f, [f.shuffle(x, None, sources) for x in element], element)
            choice = [lane + lanes if (lane ^ flip) & half else lane for lane in range(lanes)]
            element = [f.shuffle(x, y, choice) for x, y in zip(element, joined, strict=True)]
        return element


def _scan_rows(scan: _Scan, rows: int, length: int) -> Kernel:
    """A long row is totalled by segments, and the scan of those totals gives each segment its carry."""
    cycles = 10 + length * scan.vector_cycles * (2 if scan.is_ordered else 3 / scan.lanes)

    def scan_row(frame: Frame, row: Value) -> None:
        f = frame.f
        arrays = [
            a for side in (scan.inputs(frame), frame.results) for a in scan.advance(f, side, row * length)
        ]
        _RowScanner(scan, length).emit(f, [*arrays, *scan.initials(frame)], length)

    if length <= 2 * _SEGMENT or scan.is_ordered or not threads_share_rows(rows, cycles):
        return Kernel((phase_over(scan_row, rows, cycles),))

    segments = ceiling(length, _SEGMENT)
    scanner = _RowScanner(scan, max(_SEGMENT, segments))
    layout = Layout()
    total_offsets, carry_offsets = (
        [layout.reserve(segments * t.element_bytes) for t in scan.types] for _ in range(2)
    )

    def locate(f: Builder, row: Value, segment: Value) -> tuple[Value, Value]:
        """Segments are numbered in the order of the scan, so only the last can be short."""
        start, stop = part_bounds(f, segment, _SEGMENT, length)
        return row * length + (length - stop if scan.is_reversed else start), stop - start

    def slot(f: Builder, space: Value, offsets: Sequence[int], segment: Value) -> list[Value]:
        index = segments - 2 - segment if scan.is_reversed else segment
        return scan.advance(f, [f.address(space, offset) for offset in offsets], index)

    def total_segment(frame: Frame, space: Value, row: Value, segment: Value) -> None:
        f, lanes = frame.f, scan.lanes * (4 if scan.vector_cycles <= 2 else 1)
        sources = scan.advance(f, scan.inputs(frame), locate(f, row, segment)[0])
        totals = [f.variable(x) for x in scan.load(f, sources, 0, lanes)]
        with f.loop(lanes, _SEGMENT, lanes) as offset:
            sums = scan.combine(f, [total.get() for total in totals], scan.load(f, sources, offset, lanes))
            for total, value in zip(totals, sums, strict=True):
                total.set(value)
        element: Element = [total.get() for total in totals]
        while (lanes := lanes // 2) > 0:
            element = scan.combine(
                f, *([f.shuffle(x, None, range(n, n + lanes)) for x in element] for n in (0, lanes))
            )
        scan.store(f, element, slot(f, space, total_offsets, segment), 0)

    def scan_totals(frame: Frame, space: Value, row: Value, _: Value) -> None:
        arrays = [frame.f.address(space, offset) for offset in (*total_offsets, *carry_offsets)]
        scanner.call(frame.f, [*arrays, *scan.initials(frame)], segments - 1)

    def scan_segment(frame: Frame, space: Value, row: Value, segment: Value) -> None:
        f = frame.f
        offset, count = locate(f, row, segment)
        arrays = [a for side in (scan.inputs(frame), frame.results) for a in scan.advance(f, side, offset)]
        carries = zip(scan.initials(frame), slot(f, space, carry_offsets, segment - 1), strict=True)
        scanner.call(f, [*arrays, *(f.select(segment.eq(0), *pair) for pair in carries)], count)

    steps = [
        Step(total_segment, segments - 1, cycles / 3),
        Step(scan_totals, 1, 4 * segments),
        Step(scan_segment, segments, cycles),
    ]
    return run_steps(steps, rows, layout, share_rows=True)
