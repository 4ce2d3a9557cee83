"""What a stage costs on a CPU core, for each way of cutting it into vectors and register blocks.

Costs count arithmetic instructions. Loads and stores have ports of their own, so they cost
little until they are the limit.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fusel.backends.cpu.machine import Cpu
from fusel.forks import cached_property
from fusel.hlo.dtype import DType
from fusel.hlo.module import post_order
from fusel.index.expr import Variable
from fusel.loops import ir
from fusel.loops.elementwise import computation_cost, elementwise_cost
from fusel.loops.gathers import permute_count
from fusel.loops.points import WIDEST_SHUFFLED_STRIDE
from fusel.loops.transform import panel_of, stride_between_edges

_FREE = (ir.Constant, ir.Access)
_SLACK = 2  # A loop that only just hides an accumulator's latency never makes up for a stall.
_WIDEST_BLOCK = 4  # Vectors, in a block of several rows.
_LOOP_SIZE = 20  # Instructions.
_ALIASED_BYTES, _EVICTION = 2048, 24  # The latter in instructions, for each lane.
_LONG_CHAIN = 24  # From this length on, one vector's dependent instructions leave the machine idle.


def _node_cost(node: ir.Node) -> float:
    if isinstance(node, _FREE):
        return 0
    match node:
        case ir.Apply():
            return elementwise_cost(node.instruction)
        case ir.Combine():
            return computation_cost(node.computation)
        case ir.Word():
            return 2.5 * (len(node.operands) - 1) + bool(node.flips)
    return 1


class StageCosts:
    """The work of one point, by the axes that it varies along. What is `packed` counts as a load."""

    def __init__(self, stage: ir.Stage, packed: ir.Node | None = None) -> None:
        self.stage = stage
        self.packed = packed
        self.point_count = stage.point_count
        self.result_count = math.prod([axis.extent for axis in stage.axes])
        reduction = stage.reduction
        body = stage.nodes
        if reduction:
            body = post_order(
                stage.stores + reduction.terms, lambda node: () if node is packed else node.operands
            )
            body = [node for node in body if node is not packed]
        self.accesses = [node for node in body if isinstance(node, ir.Access) and node.variables]
        self.work: dict[frozenset[Variable], float] = defaultdict(float)
        self._costs = [(node, _node_cost(node)) for node in body]
        for node, cost in self._costs:
            self.work[node.variables] += cost
        if reduction:
            step = computation_cost(reduction.reducer) if reduction.reducer else 1
            step += reduction.instruction is not None and not reduction.instruction.adds
            self.work[frozenset(stage.axes + stage.reduced)] += step
        self.body_size = sum(self.work.values()) + (len(self.accesses) + (packed is not None)) / 2

    def element_bytes(self, axis: Variable | None) -> int:
        """The size that most of the work along an axis is done in."""
        if self.stage.reduction and self.stage.is_product:
            return self.stage.reduction.initial[0].dtype.byte_size
        shares: dict[int, float] = defaultdict(float)
        for node, cost in self._costs:
            sized = node.operands[0] if node.dtype is DType.PRED and node.operands else node
            shares[sized.dtype.byte_size] += (cost or 1) * (axis in node.variables)
        return max(shares, key=lambda size: shares[size] * size, default=self.stage.roots[0].dtype.byte_size)

    def reuse(self, node: ir.Node) -> int:
        """How many results need each value of `node`."""
        return math.prod([axis.extent for axis in self.stage.axes if axis not in node.variables])


class Counts(NamedTuple):
    """Instructions, by whether a block repeats them for each of its vectors and each of its rows."""

    once: float
    per_row: float
    per_vector: float
    each: float


class RowWork(NamedTuple):
    arithmetic: Counts
    accesses: Counts
    is_square: bool  # Whether a block of as many rows as lanes is loaded by transposing.

    @property
    def shared_fraction(self) -> float:
        """What further rows need not do again, as a multiple of what they must."""
        shared = self.arithmetic.per_vector + self.accesses.per_vector
        return shared / max(1, self.arithmetic.each + self.accesses.each)


class VectorCosts:
    """A stage with vectors along one axis, or with none."""

    def __init__(self, costs: StageCosts, vector: Variable | None, cpu: Cpu) -> None:
        self.cpu = cpu
        self.costs = costs
        self.stage = stage = costs.stage
        self.vector = vector
        self.length = vector.extent if vector else 1
        self.lanes = min(cpu.vector_bytes // costs.element_bytes(vector), self.length)
        self.strides = {
            a: stride_between_edges(a, vector) for a in costs.accesses if vector in a.variables and vector
        }
        self.is_contiguous = all(stride == 1 for stride in self.strides.values())
        panels = [panel_of(access.expr, vector) for access in self.strides if vector]
        self.panel_width = math.gcd(*[panel.width for panel in panels if panel])  # 0 if nothing has panels.
        self._is_along_results = vector in stage.axes
        self.finishing = 0.0  # Of storing one accumulator.
        if stage.reduction and vector in stage.axes and vector:
            self.finishing = sum(
                2 + self._gathering_cost(r, r.stride(vector)) + self._evicting_cost(r, r.stride(vector))
                for r in stage.reduction.results
            )
        elif stage.reduction:
            self.finishing = 1 + 2 * math.log2(self.lanes)
        self.fixed = self.finishing * costs.result_count / (self.lanes if vector in stage.axes else 1)
        self.packing = self._packing_size = 0.0
        if packed := costs.packed:
            each = self._packing_cost(packed)
            self.packing = costs.point_count / costs.reuse(packed) / self.lanes * each
            loads = (node for node in ir.operands_first([packed]) if isinstance(node, ir.Load))
            is_strided = vector and any(abs(stride_between_edges(x, vector) or 0) > 1 for x in loads)
            self._packing_size = each * (self.lanes if is_strided else 1) + _LOOP_SIZE
        self.fixed += self.packing

    def worth_packing(self) -> ir.Node | None:
        """What many results need, and is computed, strided or spread over more than the cache holds."""
        reduction = self.stage.reduction
        if not reduction or not self.vector:
            return None
        for node in reduction.terms if self.stage.is_product else self.strides:
            if self.vector not in node.variables or (reuse := self.costs.reuse(node)) < 4:
                continue
            if not isinstance(node, ir.Load) or self.strides[node] != 1:
                if self.costs.point_count > 64 * self.lanes:
                    return node
            elif self.stage.is_product and reuse >= 16 and not self._is_compact(node):
                return node
        return None

    def _is_compact(self, load: ir.Load) -> bool:
        span = sum(abs(load.expr.stride(axis) or 0) * axis.high for axis in self.stage.reduced)
        terms = math.prod(axis.extent for axis in self.stage.reduced)
        is_one_panel = span < terms * _WIDEST_BLOCK * self.lanes and self.vector not in self.stage.reduced
        return is_one_panel or span * load.dtype.byte_size <= self.cpu.cache_bytes[0] // 2

    def _packing_cost(self, packed: ir.Node) -> float:
        """For each vector of the panel."""
        cost = 2.0
        for node in ir.operands_first([packed]):
            if self.vector and self.vector in node.variables:
                cost += _node_cost(node)
                if isinstance(node, ir.Access):
                    stride = stride_between_edges(node, self.vector)
                    is_square = stride and any(node.stride(axis) == 1 for axis in self.stage.reduced)
                    gathering = self._gathering_cost(node, stride)
                    cost += 2 + (min(gathering, 1.5 * math.log2(self.lanes)) if is_square else gathering)
        return cost

    def _gathering_cost(self, access: ir.Access, stride: int | None) -> float:
        """Of getting elements that are not neighbours into or out of one vector."""
        if stride in (0, 1):
            return 0
        if (
            isinstance(access, ir.Load)
            and stride
            and abs(stride) <= min(WIDEST_SHUFFLED_STRIDE, self.lanes // 2)
        ):
            return 2.5 * abs(stride)
        if (
            isinstance(access, ir.Load) and self.vector and access.expr.stride(self.vector) == 0
        ):  # From a table.
            starts = [
                x.variable for x in access.operands if isinstance(x, ir.Start) and self.vector in x.variables
            ]
            span = 1 + sum(
                abs(access.expr.stride(start) or access.buffer.element_count) * start.high for start in starts
            )
            return 3 * min(self.lanes, permute_count(self.cpu, 8 * access.dtype.byte_size, span, self.lanes))
        return self.lanes * (2 if stride else 3)

    def _evicting_cost(self, store: ir.Access, stride: int | None) -> float:
        """Lanes so far apart fall into the same sets of the cache, and drive each other out."""
        is_aliased = stride and stride * store.dtype.byte_size % _ALIASED_BYTES == 0 and self.lanes >= 8
        return _EVICTION * self.lanes if is_aliased else 0

    @cached_property
    def _work(self) -> list[tuple[frozenset[Variable], bool, float, float]]:
        """The arithmetic and the accesses, by the axes that they vary along and whether the vector is one."""
        work = {axes: [cost, 0.0] for axes, cost in self.costs.work.items()}
        if packed := self.costs.packed:  # A panel is in the second level of cache.
            work.setdefault(packed.variables, [0, 0])[1] += 2
        for access in self.costs.accesses:
            stride, counts = self.strides.get(access, 0), work[access.variables]
            is_far = stride and access.buffer.byte_size > self.cpu.cache_bytes[1] // 2
            counts[0] += self._gathering_cost(access, stride)
            counts[1] += 2 if is_far else 1
        return [(axes, self.vector in axes, arithmetic, moves) for axes, (arithmetic, moves) in work.items()]

    def row_work(self, across: Variable | None) -> RowWork:
        arithmetic, accesses, is_square = [0.0] * 4, [0.0] * 4, False
        for axes, varies_by_vector, computing, moving in self._work:
            kind = 2 * varies_by_vector + (across in axes)
            arithmetic[kind] += computing
            accesses[kind] += moving
        if across and not self.stage.reduction and across.extent >= self.lanes > 2:
            for access, stride in self.strides.items():
                if stride and stride != 1 and isinstance(access, ir.Load) and access.stride(across) == 1:
                    is_square = True
                    arithmetic[-1] += math.log2(self.lanes) - self._gathering_cost(access, stride)
        return RowWork(Counts(*arithmetic), Counts(*accesses), is_square)

    def estimates(
        self, work: RowWork, height: int, vectors: int, heights: Iterable[int]
    ) -> Iterator[tuple[int, float, float]]:
        """Each of `heights` with its cost and code size, for blocks that are `vectors` wide."""
        cpu, (once, per_row, per_vector, each), moves = self.cpu, work.arithmetic, work.accesses
        is_reduction = self.stage.reduction is not None
        least = cpu.latency_instructions + _SLACK if is_reduction else 2
        port, access, loop = cpu.port_instructions, cpu.access_instructions, cpu.loop_instructions
        blocks, left_over = divmod(self.length, vectors * self.lanes)
        # For each width: how many blocks have it, whether it is odd, and what a block and each row take.
        widths = [
            (
                count,
                wide % 2,
                per_vector * wide + once,
                each * wide + per_row,
                moves.per_vector * wide + moves.once,
                moves.each * wide + moves.per_row,
                self.finishing * (wide if self._is_along_results else 1),
            )
            for count, wide in ((blocks, vectors), (1, -(-left_over // self.lanes)))
            if count and wide
        ]
        planes = self.costs.point_count // (self.length * height)
        for rows in heights:
            chain = each + per_vector if rows == 1 and not is_reduction else each
            stall = 1 + 0.5 * min(1, (chain - 4) / _LONG_CHAIN) if chain > 4 else 1
            cost, size = 0.0, self._packing_size
            for tall_count, tall in ((height // rows, rows), (1, height % rows)):
                if not (tall_count and tall):
                    continue
                for count, is_odd, computing, row_computing, moving, row_moving, finishing in widths:
                    computing += row_computing * tall
                    moving += row_moving * tall
                    size += computing + moving + finishing * tall + _LOOP_SIZE
                    busiest = max(computing * stall if is_odd else computing, moving * port, least)
                    cost += count * tall_count * (busiest + moving * access + loop)
            yield rows, cost * planes + self.fixed, size
