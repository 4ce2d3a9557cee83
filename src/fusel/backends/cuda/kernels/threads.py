"""Evaluates the nodes of a stage in one thread, on one point or on a few neighbours.

Values are scalars. Only memory is accessed in vectors, which a GPU needs aligned: every buffer starts at a
multiple of 16 bytes, and the index algebra proves the rest.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from fusel.backends.cuda.nvptx import load_packet, store_packet, thread_index
from fusel.index.expr import Expr, Variable, delinearize
from fusel.loops import ir
from fusel.loops.elements import from_storage, storage_type, to_storage
from fusel.loops.indices import Indices
from fusel.loops.kernel import Frame
from fusel.loops.points import Block, Memory, Point
from fusel.native.types import S32, S64, Type
from fusel.native.value import Value


class NarrowIndices(Indices):
    """Computes in 32 bits wherever the bounds allow, since a GPU has no 64-bit integer unit."""

    def value(self, expr: Expr) -> Value:
        type = S32 if max(-expr.low, expr.high) < 2**31 else S64
        return sum(self._terms(expr, type), self._f.constant(type, expr.constant))

    def address(self, pointer: Value, expr: Expr, element: Type) -> Value:
        """The constant is added last, where it becomes part of the instruction that uses the address."""
        varying = self.value(expr - expr.constant)
        return self._f.address(self._f.address(pointer, varying, element), expr.constant, element)


class Team:
    """The threads of a block, seen from one of them."""

    def __init__(self, frame: Frame, size: int) -> None:
        self.frame = frame
        self.f = frame.f
        self.size = size
        self.indices = NarrowIndices(frame.f)
        self.thread = self.indices.variable(thread_index(frame.f), size)

    def memory(self, pointers: dict[ir.Buffer, Value], read_only: Sequence[ir.Buffer]) -> Memory:
        return Memory(self.f, self.indices, pointers, dict.fromkeys(read_only, self.f.snapshot()))

    @contextmanager
    def within(self, position: Expr, extent: int) -> Iterator[Expr]:
        """Leave out the threads whose position is past the end, and yield it with that bound."""
        if position.high < extent:
            yield position
            return
        value = self.indices.value(position)
        with self.f.when(value < extent):
            yield self.indices.variable(value, extent)

    @contextmanager
    def loop(self, count: int) -> Iterator[Expr]:
        with self.f.loop(0, count) as counter:
            yield self.indices.variable(counter, count)


def locate(position: Expr, extents: Mapping[Variable, int]) -> dict[Variable, Expr]:
    return dict(zip(extents, delinearize(position, list(extents.values())), strict=True))


class Packet(Block):
    """`width` points that follow each other along `vector`, where `place` counts in whole packets."""

    def __init__(
        self, memory: Memory, place: Mapping[Variable, Expr], vector: Variable | None = None, width: int = 1
    ) -> None:
        ranges = {axis: (at * width, width) if axis is vector else (at, 1) for axis, at in place.items()}
        super().__init__(memory, ranges, None, 1, 1)
        self._axis = vector if vector in place and width > 1 else None
        self._width = width

    def compute(self, roots: Sequence[ir.Node]) -> list[Point]:
        nodes, points = ir.operands_first(roots), list(self.points())
        for point in points:
            self.evaluate(nodes, point)
        return points

    def run(self, stores: Sequence[ir.Store], others: Sequence[ir.Node] = ()) -> list[Point]:
        """Every load comes before every store, so that a result may take the place of an operand."""
        points = self.compute([*others, *(operand for store in stores for operand in store.operands)])
        for store in stores:
            self.write(store, [point.values[store.operands[0]] for point in points], points)
        return points

    def position(self, access: ir.Access, point: Point) -> Expr:
        return self._bound(access, point)

    def load(self, access: ir.Access, point: Point) -> Value:
        since, address = self._memory.unchanged.get(access.buffer), self._packet_address(access, point)
        if since is None or address is None or self._axis is None:
            return super().load(access, point)
        packet = load_packet(storage_type(access.dtype).vector(self._width), address, since)
        return from_storage(self._f.lane(packet, point.offsets[self._axis]), access.dtype)

    def write(self, access: ir.Access, values: Sequence[Value], points: Sequence[Point]) -> None:
        address = self._packet_address(access, points[0])
        if address is not None:
            store_packet(self._f.pack([to_storage(value) for value in values]), address)
            return
        for value, point in zip(values, points, strict=True):
            self.store(access, value, point)

    def _packet_address(self, access: ir.Access, point: Point) -> Value | None:
        """Where the elements of all points lie side by side, if they do and are aligned."""
        if self._axis is None or access.stride(self._axis) != 1:
            return None
        first = self.position(access, point) - point.offsets[self._axis]
        if first.constant % self._width or any(factor % self._width for _, factor in first.terms):
            return None
        return self._indices.address(self._memory.pointers[access.buffer], first, storage_type(access.dtype))
