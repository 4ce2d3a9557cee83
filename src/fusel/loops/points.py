"""Evaluates the nodes of a stage on a block: the few vectors of points that one loop iteration handles."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import mul

from fusel.index.expr import Binding, Expr, Variable, recombine
from fusel.loops import ir
from fusel.loops.elements import compute_type, element_constant, from_storage, storage_type, to_storage
from fusel.loops.elementwise import emit_computation, emit_elementwise
from fusel.loops.gathers import look_up
from fusel.loops.indices import Indices
from fusel.loops.short_rows import LONGEST_INTERLEAVED, interleave, row_pieces
from fusel.native.builder import Builder
from fusel.native.types import S32, S64, U32, U64, Type
from fusel.native.value import Value

Ranges = Mapping[Variable, tuple[Expr, int]]  # A start and a length for each axis.
WIDEST_SHUFFLED_STRIDE = 8
CACHE_LINE = 64
_LONG_AXIS = 256


@dataclass
class Memory:
    """The buffers as one stage sees them."""

    f: Builder
    indices: Indices
    pointers: dict[ir.Buffer, Value]
    unchanged: dict[ir.Buffer, Value]  # A snapshot for each buffer that the stage only reads.
    shared: Collection[ir.Buffer] = ()  # Those that other threads touch too, in this kernel or in others.


@dataclass
class Point:
    offsets: dict[Variable, int]  # From the block's start, along the axes that have several points.
    corner: Binding  # Of the block, with as many lanes.
    lanes: int
    values: dict[ir.Node, Value]


def vector_pieces(length: int, lanes: int, width: int) -> dict[int, int]:
    """The lanes of the value at each offset. LLVM handles an odd number well only within one register."""
    pieces, offset = {}, 0
    while left := length - offset:
        pieces[offset] = left if left <= lanes else min(width, lanes << (left // lanes).bit_length() - 1)
        offset += pieces[offset]
    return pieces


class Block:
    """Nodes that do not vary between two points are computed once."""

    def __init__(
        self, memory: Memory, ranges: Ranges, vector: Variable | None, lanes: int, width: int
    ) -> None:
        """A register holds `lanes` elements along `vector`, and one value up to `width` of them."""
        self._memory = memory
        self._f = memory.f
        self._indices = memory.indices
        self._ranges = ranges
        self._vector = vector if vector in ranges else None
        self._pieces = vector_pieces(ranges[self._vector][1], lanes, width) if self._vector else {}
        self._computed: dict[tuple[object, ...], Value] = {}
        self._prefetched: set[tuple[ir.Buffer, Expr]] = set()
        self._linear: dict[tuple[ir.Node, int], tuple[Expr, list[int | None]] | None] = {}
        self._starts: dict[Value, Expr] = {}
        self._columns: dict[tuple[object, ...], list[Value]] = {}

    def points(self) -> Iterator[Point]:
        """The vector axis varies fastest, and its last points may have fewer lanes."""
        vector = self._vector
        steps: dict[Variable, Iterable[int]] = {
            axis: range(length)
            for axis, (_, length) in self._ranges.items()
            if length > 1 and axis is not vector
        }
        if vector:
            steps[vector] = self._pieces
        corners = {1: {axis: start for axis, (start, _) in self._ranges.items()}}
        for chosen in itertools.product(*steps.values()):
            offsets = dict(zip(steps, chosen, strict=True))
            lanes = self._pieces[offsets[vector]] if vector else 1
            if vector and lanes not in corners:
                numbers = self._indices.variable(self._f.constant(S32.vector(lanes), range(lanes)), lanes)
                corners[lanes] = {**corners[1], vector: corners[1][vector] + numbers}
            yield Point(offsets, corners[lanes], lanes, {})

    def evaluate(self, nodes: Sequence[ir.Node], point: Point) -> None:
        """Add `nodes`, which are in order and hold no store, to `point.values`."""
        values, offsets = point.values, point.offsets.items()
        for node in nodes:
            key = (node, *[offset for axis, offset in offsets if axis in node.variables])
            value = self._computed.get(key)
            if value is None:
                value = self._computed[key] = self._compute(node, [values[o] for o in node.operands], point)
            values[node] = value
            if isinstance(node, ir.Start) and value not in self._starts:
                self._starts[value] = self._indices.variable(value, node.variable.extent)

    def _compute(self, node: ir.Node, operands: list[Value], point: Point) -> Value:
        f = self._f
        match node:
            case ir.Apply():
                return emit_elementwise(f, node.instruction, operands)
            case ir.Load():
                return self.load(node, point)
            case ir.Constant():
                return element_constant(f, node.element)
            case ir.Combine():
                return emit_computation(f, node.computation, operands)[node.number]
            case ir.Position():
                return self._indices.value(self._bound(node, point)).to(compute_type(node.dtype))
            case ir.Choose():
                test = self._bound(node, point)
                if test.low >= 0 or test.high < 0:
                    return operands[test.high < 0]
                return f.select(self._indices.value(test) >= 0, operands[0], operands[1])
            case ir.Word():
                return _join_word(f, operands, node.flips)
            case ir.Start():
                is_computed = isinstance(
                    node.operands[0], ir.Apply
                )  # Else it is most likely a loop's counter.
                return (_clamp_rarely if is_computed else _clamp)(f, operands[0], node.variable.high)
        assert isinstance(node, ir.Fits)
        return operands[0].to(S64 if operands[0].type.is_signed else U64).bitcast(U64) < node.extent

    def _bound(self, node: ir.Node, point: Point) -> Expr:
        """Most expressions are at a constant distance from what they are in the block's corner."""
        if (key := (node, point.lanes)) not in self._linear:
            strides = [node.expr.stride(axis) for axis in point.offsets]
            is_linear = None not in strides and not any(isinstance(x, ir.Start) for x in node.operands)
            self._linear[key] = (
                (recombine(node.expr.substitute(point.corner)), strides) if is_linear else None
            )
        if known := self._linear[key]:
            return known[0] + sum(map(mul, known[1], point.offsets.values()))
        binding = {axis: start + point.offsets.get(axis, 0) for axis, start in point.corner.items()}
        binding |= {
            x.variable: self._starts[point.values[x]] for x in node.operands if isinstance(x, ir.Start)
        }
        return recombine(node.expr.substitute(binding))

    def load(self, access: ir.Access, point: Point) -> Value:
        address, element = self._bound(access, point), storage_type(access.dtype)
        if not self._indices.vector_variables(address):
            return from_storage(self._read(access, address, element), access.dtype)
        first, stride = self._progression(access, address)
        lanes = point.lanes
        if stride == 1:
            value = self._read(access, first, element.vector(lanes))
        elif stride and (across := self._square_axis(access, point)):
            value = self._read_column(access, first, stride, lanes, point.offsets[across] % lanes)
        elif stride and abs(stride) <= min(WIDEST_SHUFFLED_STRIDE, lanes // 2):
            value = self._read_shuffled(access, first, stride, lanes)
        else:
            value = self._gather(access, address, lanes)
        return from_storage(value, access.dtype)

    def _gather(self, access: ir.Access, address: Expr, lanes: int) -> Value:
        f, element = self._f, storage_type(access.dtype)
        varying = self._indices.vector_variables(address)
        within = Expr(tuple(term for term in address.terms if not term[0].variables.isdisjoint(varying)), 0)
        if all(isinstance(atom, Variable) for atom, _ in within.terms):  # So all between its bounds exists.
            table, span = address - within + within.low, within.high - within.low + 1

            def read(start: int, length: int) -> Value:
                return self._read(access, table + start, element.vector(length))

            value = look_up(f, read, element, span, self._indices.value(within - within.low))
            if value is not None:
                return value
        since = self._memory.unchanged.get(access.buffer)
        return f.pack(
            [f.load(element, at, since=since) for at in self._lane_addresses(access, address, lanes)]
        )

    def store(self, access: ir.Access, value: Value, point: Point) -> None:
        f, address = self._f, self._bound(access, point)
        value = f.splat(to_storage(value), point.lanes)
        first, stride = self._progression(access, address)
        if point.lanes == 1 or stride == 1:
            f.store(value, self._pointer(access, first))
        else:
            for lane, place in enumerate(self._lane_addresses(access, address, point.lanes)):
                f.store(f.lane(value, lane), place)

    def store_rows(self, access: ir.RowStore, point: Point) -> None:
        f = self._f
        values = [f.splat(to_storage(point.values[x]), point.lanes) for x in access.operands[: access.length]]
        address = self._bound(access, point)
        first, stride = self._progression(access, address)
        if point.lanes == 1 or (stride == 1 and access.length <= LONGEST_INTERLEAVED):
            self._store_interleaved(access, values, first * access.length)
            return
        rows = self._lane_addresses(access, address * access.length, point.lanes)
        for lane, column, piece in row_pieces(f, values):
            f.store(piece, rows[lane], column)

    def store_all(self, access: ir.Access, values: Sequence[Value], points: Sequence[Point]) -> None:
        """A value for each point of the block. Vectors whose lanes take turns in memory are stored whole."""
        length = self._vector and access.stride(self._vector)
        is_turn = (
            access.stride(a) == 1 and n == length
            for a, (_, n) in self._ranges.items()
            if a is not self._vector
        )
        if not length or length == 1 or not any(is_turn):
            for value, point in zip(values, points, strict=True):
                self.store(access, value, point)
            return
        rows: dict[tuple[int, ...], list[tuple[Value, Point]]] = {}
        for value, point in zip(values, points, strict=True):
            others = tuple(offset for axis, offset in point.offsets.items() if access.stride(axis) != 1)
            rows.setdefault(others, []).append((self._f.splat(to_storage(value), point.lanes), point))
        for row in rows.values():
            first, _ = self._progression(access, self._bound(access, row[0][1]))
            self._store_interleaved(access, [value for value, _ in row], first)

    def _store_interleaved(self, access: ir.Access, values: Sequence[Value], first: Expr) -> None:
        lanes = self._f.unit.target.vector_bytes // access.dtype.byte_size
        for number, piece in enumerate(interleave(self._f, values, lanes)):
            self._f.store(piece, self._pointer(access, first + number * lanes))

    def prefetch(self, access: ir.Access, point: Point, *, is_written: bool = False) -> None:
        first, _ = self._progression(access, self._bound(access, point))
        width = point.lanes if self._vector in access.variables else 1
        lanes = 0 if self._indices.vector_variables(first) else width
        in_a_line = CACHE_LINE // access.dtype.byte_size
        for address in (first + offset for offset in range(0, lanes, in_a_line)):
            line = access.buffer, address - address.constant % in_a_line
            if line not in self._prefetched:
                self._prefetched.add(line)
                self._f.prefetch(self._pointer(access, address), is_written=is_written)

    def _progression(self, access: ir.Access, address: Expr) -> tuple[Expr, int | None]:
        """The first lane's address and the step to the next, where the lanes are evenly spaced."""
        varying, vector = self._indices.vector_variables(address), self._vector
        if len(varying) != 1 or any(
            isinstance(o, ir.Start) and vector in o.variables for o in access.operands
        ):
            return address, None
        (lane,) = varying
        stride = address.stride(lane)
        return (address.without(lane), stride) if stride else (address, None)

    def _lane_addresses(self, access: ir.Access, address: Expr, lanes: int) -> list[Value]:
        f, element = self._f, storage_type(access.dtype)
        first, stride = self._progression(access, address)
        if stride:
            base = self._pointer(access, first)
            return [f.address(base, lane * stride, element) for lane in range(lanes)]
        varying = self._indices.vector_variables(address)
        shared = Expr(tuple(t for t in address.terms if t[0].variables.isdisjoint(varying)), address.constant)
        base, offsets = self._pointer(access, shared), self._indices.value(address - shared)
        return [f.address(base, f.lane(offsets, lane), element) for lane in range(lanes)]

    def _square_axis(self, access: ir.Access, point: Point) -> Variable | None:
        """An unrolled axis along which the access is contiguous, and which makes squares with the lanes."""
        lanes = point.lanes
        if lanes & (lanes - 1) or access.buffer not in self._memory.unchanged:
            return None
        axes = (axis for axis in point.offsets if self._ranges[axis][1] % lanes == 0)
        return next((axis for axis in axes if access.stride(axis) == 1), None)

    def _read_column(self, access: ir.Access, first: Expr, stride: int, lanes: int, column: int) -> Value:
        corner = first - column
        key = access.buffer, access.dtype, corner, stride * lanes
        if key not in self._columns:
            type = storage_type(access.dtype).vector(lanes)
            rows = [self._read(access, corner + row * stride, type) for row in range(lanes)]
            self._columns[key] = self._f.transpose(rows)
        return self._columns[key][column]

    def _read_shuffled(self, access: ir.Access, first: Expr, stride: int, lanes: int) -> Value:
        """Pick the lanes out of whole vectors, the last of which is moved back so that it stays in bounds."""
        type, span = storage_type(access.dtype).vector(lanes), abs(stride) * (lanes - 1) + 1
        lowest = min(0, stride * (lanes - 1))
        wanted = [lane * stride - lowest for lane in range(lanes)]
        value = self._f.poison(type)
        for start in (min(start, span - lanes) for start in range(0, span, lanes)):
            picks = [
                lanes + at - start if 0 <= at - start < lanes else lane for lane, at in enumerate(wanted)
            ]
            value = self._f.shuffle(value, self._read(access, first + (lowest + start), type), picks)
        return value

    def _read(self, access: ir.Access, address: Expr, type: Type) -> Value:
        return self._f.load(
            type, self._pointer(access, address), since=self._memory.unchanged.get(access.buffer)
        )

    def _pointer(self, access: ir.Access, address: Expr) -> Value:
        return self._indices.address(
            self._memory.pointers[access.buffer], address, storage_type(access.dtype)
        )


def _join_word(f: Builder, parts: Sequence[Value], flips: int) -> Value:
    word, *others = (part.bitcast(part.type.scalar.unsigned).to(U32) for part in parts)
    for number, part in enumerate(others, 1):
        word |= part << (32 // len(parts) * number)
    return word ^ flips if flips else word


def _clamp_rarely(f: Builder, index: Value, high: int) -> Value:
    """A single index into a long axis is seldom out of bounds, so its load need not wait for the test."""
    if index.type.lanes > 1 or index.constant is not None or high < _LONG_AXIS or not f.unit.target.is_x86:
        return _clamp(f, index, high)

    def write() -> Value:
        clamped = f.variable(index.to(S64))
        with f.when(clamped.get().bitcast(U64) > high, is_rare=True):
            clamped.set(_clamp(f, index, high))
        return clamped.get()

    return f.pure_block(f"clamp {index.type.kind} {index}, {high}", write, index)


def _clamp(f: Builder, index: Value, high: int) -> Value:
    type = index.type
    index = f.maximum(index, 0) if type.is_signed else index
    if high < 2 ** (type.bits - type.is_signed):
        index = f.minimum(index, high)
    return index.to(S32 if type.lanes > 1 and high < 2**31 else S64)
