"""Chooses how a stage runs on a CPU core: its vector axis, register block, packing and sweeps.

One search serves every stage. A matrix micro-kernel is simply the block that shares the most loads, and a
tiled transpose the one that makes strided loads cheap.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fusel.backends.cpu.costs import RowWork, StageCosts, VectorCosts
from fusel.backends.cpu.machine import Cpu
from fusel.index.expr import Variable
from fusel.loops import ir
from fusel.loops.points import Ranges
from fusel.loops.reducers import Reducer
from fusel.loops.sizes import ceiling, even_size

_CODE_PRICE = 200  # How many executed instructions one more compiled instruction has to save.
_SIZE_TOLERANCE = 0.0003  # And the share of the cost that it has to save.
_KERNEL_SHARE, _LONG_KERNEL = 0.00002, 1e6  # In instructions, for each cycle of a kernel beyond these.
_OFTEN = 100  # Repeats from which a tiny stage is unrolled, so that its buffers can live in registers.
_MOST_UNROLLED, _TINY_POINTS, _TINY_SCALARS = 160, 128, 16
_SHORT_BODY = 40
_MOST_SCALARS = 4  # So few points are quickest one by one.
_SUM_TERMS, _PRODUCT_TERMS = 128, 1024  # The most that one accumulator adds in a row.


@dataclass
class Schedule:
    """The loops are: sweeps, `outer` axes, packing, `inner` axes, reduced axes, and then one block."""

    vector: Variable | None
    lanes: int
    block: dict[Variable, int]  # Elements along each axis; 1 for the others.
    cycles: float
    packed: ir.Node | None  # Copied to a contiguous panel, which the inner axes reuse.
    shared: ir.Node | None = None  # That, or else a factor that the inner axes reuse where it lies.
    outer: tuple[Variable, ...] = ()
    inner: tuple[Variable, ...] = ()
    # A long reduction goes over the results several times, adding this much of each reduced axis.
    sweep: dict[Variable, int] = field(default_factory=dict)
    width: int = 1  # Elements in one value: a power of two of vectors, which LLVM then interleaves.
    ways: int = 1  # Accumulators for each result, so that additions overlap.
    body_size: float = 1  # Instructions for one point.
    is_square: bool = False  # Whether a block is loaded by transposing it.

    def count_points(self, sizes: Mapping[Variable, int]) -> int:
        """The vectors in a box of these sizes."""
        return math.prod(
            -(-size // self.lanes) if axis is self.vector else size for axis, size in sizes.items()
        )

    def over(self, axes: Mapping[Variable, Variable]) -> "Schedule":
        """The same blocks, for a part of the stage, which has other axes in the place of these."""
        block = {axes[axis]: min(size, axes[axis].extent) for axis, size in self.block.items()}
        vector = self.vector and axes[self.vector]
        sizes = self.width, self.ways, self.body_size, self.is_square
        return Schedule(vector, self.lanes, block, self.cycles, None, None, (), (), {}, *sizes)

    def with_one_vector(self) -> "Schedule":
        """For a stage without a reduction."""
        block = {self.vector: min(self.lanes, self.vector.extent)} if self.vector else {}
        return replace(self, block=block, width=self.lanes, is_square=False)

    def count_steps(self, ranges: Ranges) -> int:
        """The blocks in these ranges."""
        return math.prod(-(-length // self.block.get(axis, 1)) for axis, (_, length) in ranges.items())


class Priced(NamedTuple):
    score: float  # The cost, with the price of the code.
    cost: float
    option: VectorCosts
    block: dict[Variable, int]


def best_block(option: VectorCosts, repeats: float) -> Priced:
    best = None
    for across, vectors, heights, work in _blocks(option, option.cpu):
        for rows, cost, size in option.estimates(work, across.extent if across else 1, vectors, heights):
            score = cost * repeats * (1 + size * _SIZE_TOLERANCE) + size * _CODE_PRICE
            if best is None or score < best[0]:
                best = score, cost, across, vectors, rows
    assert best
    score, cost, across, vectors, rows = best
    return _priced(score, cost, option, vectors, across, rows)


def _priced(
    score: float, cost: float, option: VectorCosts, vectors: int, across: Variable | None, rows: int
) -> Priced:
    sizes = (option.vector, vectors * option.lanes), (across, rows)
    return Priced(score, cost, option, {axis: size for axis, size in sizes if axis})


class Example(NamedTuple):
    """A stage with the same loops but for their lengths, and what was chosen for it."""

    stage: ir.Stage
    schedule: Schedule


def _block_like(example: Example, stage: ir.Stage, cpu: Cpu) -> Priced | None:
    other, chosen = example
    if not chosen.vector or chosen.is_square or stage.is_scatter or _outline(other) != _outline(stage):
        return None
    axes = dict(zip(other.axes + other.reduced, stage.axes + stage.reduced, strict=True))
    rows = [axis for axis in other.axes if axis in chosen.block and axis is not chosen.vector]
    if len(rows) > 1:
        return None
    packed = stage.nodes[other.nodes.index(chosen.packed)] if chosen.packed else None
    option = VectorCosts(StageCosts(stage, packed), axes[chosen.vector], cpu)
    across = axes[rows[0]] if rows else None
    height = min(chosen.block[rows[0]], across.extent) if across else 1
    vectors = min(ceiling(chosen.block[chosen.vector], chosen.lanes), ceiling(option.length, option.lanes))
    [(_, cost, _)] = option.estimates(
        option.row_work(across), across.extent if across else 1, vectors, [height]
    )
    return _priced(cost, cost, option, vectors, across, height)


def _outline(stage: ir.Stage) -> object:
    """Its nodes, the loops along which each varies, and whether terms may change places."""
    loops = stage.axes + stage.reduced
    nodes = [(type(node), [axis in node.variables for axis in loops]) for node in stage.nodes]
    return len(stage.axes), nodes, stage.reduction and Reducer(stage).may_reorder


def choose_schedule(stage: ir.Stage, cpu: Cpu, repeats: float, example: Example | None = None) -> Schedule:
    """`repeats` is how often the stage is expected to run, which says how much code it deserves.

    To follow an `example` may cost time, but spares the search and mostly the code.
    """
    reducer = Reducer(stage) if stage.reduction else None
    if (best := _block_like(example, stage, cpu) if example else None) is None:
        options = _vector_options(StageCosts(stage), reducer, cpu)
        best = min((best_block(each, repeats) for each in options), key=lambda best: best.score)
    _, cost, option, sizes = best
    costs = option.costs
    schedule = Schedule(option.vector, option.lanes, sizes, cost / cpu.issue_width, costs.packed)
    schedule.body_size = max(1, costs.body_size)
    schedule.is_square = not (reducer or option.is_contiguous) and [*sizes.values()] == [option.lanes] * 2
    _unroll(schedule, costs, repeats, option.is_contiguous and option.lanes > 1)
    schedule.shared = schedule.packed or _shared_factor(schedule, stage)
    dependent = schedule.shared.variables if schedule.shared else frozenset()
    schedule.outer = tuple(
        sorted((a for a in stage.axes if a in dependent), key=lambda a: a is schedule.vector)
    )
    schedule.inner = tuple(axis for axis in stage.axes if axis not in dependent)
    if reducer:
        schedule.ways = _count_ways(schedule, stage, cpu) if reducer.may_reorder else 1
        schedule.sweep = _sweep_sizes(schedule, stage, _terms_per_sweep(schedule, costs, reducer, cpu))
    _widen(schedule, costs, option.is_contiguous)
    return schedule


def plainest_schedule() -> Schedule:
    """One point at a time, for a stage without a reduction."""
    return Schedule(None, 1, {}, 0, None)


def deserved_repeats(repeats: float, kernel_cycles: float) -> float:
    """In a long kernel, code also has to save a share of the whole, of which an odd tile is little."""
    return repeats * _CODE_PRICE / (_CODE_PRICE + _KERNEL_SHARE * max(0, kernel_cycles - _LONG_KERNEL))


def _vector_options(costs: StageCosts, reducer: Reducer | None, cpu: Cpu) -> list[VectorCosts]:
    stage = costs.stage
    axes = [*stage.axes, *(stage.reduced if reducer and reducer.may_reorder else ())]
    if stage.is_scatter:  # Lanes have to write different elements, and pass or fail together.
        axes = [
            a for a in axes if stage.stores[0].stride(a) and not any(a in g.variables for g in stage.guards)
        ]
    axes = [axis for axis in reversed(axes) if axis.extent > 1 and costs.point_count > _MOST_SCALARS]
    options = []
    for axis in axes:
        packed = (plain := VectorCosts(costs, axis, cpu)).worth_packing()
        options += [] if isinstance(packed, ir.Load) else [plain]  # Its cost is mostly the cache's misses.
        options += [VectorCosts(StageCosts(stage, packed), axis, cpu)] if packed else []
    terms = math.prod(axis.extent for axis in stage.reduced)
    good = [
        option
        for option in options
        if option.is_contiguous
        and option.length >= 2 * option.lanes
        and option.finishing <= max(terms, option.lanes)
    ]
    return good or [*options, VectorCosts(costs, None, cpu)]


def _blocks(option: VectorCosts, cpu: Cpu) -> Iterator[tuple[Variable | None, int, list[int], RowWork]]:
    """The blocks worth pricing: some vectors, by some numbers of rows across another axis."""
    stage = option.stage
    needed = -(-option.length // option.lanes)
    registers = cpu.vector_registers // (len(stage.reduction.results) if stage.reduction else 1)
    if stage.reduction and stage.reduction.instruction and not stage.reduction.instruction.adds:
        registers -= 1  # For the products, on their way to an accumulator.
    counts = (1, 2, 3, 4, 8) if stage.reduction else (1, 2, 4)
    widths = sorted({min(count, needed) for count in counts if count == 1 or count < registers})
    if option.panel_width:  # A block must not straddle two.
        widths = [count for count in widths if option.panel_width % (count * option.lanes) == 0] or [1]
    work = option.row_work(None)
    for vectors in widths:
        yield None, vectors, [1], work
    others = [axis for axis in reversed(stage.axes) if axis is not option.vector and axis.extent > 1]
    for across in () if stage.is_scatter else others:
        work = option.row_work(across)
        shares = work.shared_fraction >= (0.25 if stage.reduction else 1)
        if work.is_square:
            yield across, 1, [option.lanes], work
        elif not stage.reduction:
            yield from [(across, 1, [min(4, across.extent)], work)] * shares
        elif shares or (needed < 4 and across is others[0]):
            is_aliased = any(_shares_cache_sets(access, across, cpu) for access in option.costs.accesses)
            for vectors in widths[: 4 if shares else 1]:
                most = min((registers - vectors - 1) // vectors, across.extent, 14 if shares else 4)
                if is_aliased:
                    most = min(most, cpu.cache_ways)
                heights = {most, most - 1, most - 2, 4, 8, even_size(across.extent, most, 1)}
                yield across, vectors, [rows for rows in sorted(heights) if 1 < rows <= most], work


def _shares_cache_sets(access: ir.Access, across: Variable, cpu: Cpu) -> bool:
    stride = access.stride(across)
    return stride is not None and stride != 0 and stride * access.dtype.byte_size % cpu.way_bytes == 0


def _shared_factor(schedule: Schedule, stage: ir.Stage) -> ir.Node | None:
    """The factor whose vectors several blocks of rows read."""
    if not stage.reduction or not stage.is_product or schedule.vector not in stage.axes:
        return None
    for term in stage.reduction.terms:
        rows = (axis for axis in stage.axes if axis not in term.variables)
        if schedule.vector in term.variables and any(a.extent > schedule.block.get(a, 1) for a in rows):
            return term
    return None


def _unroll(schedule: Schedule, costs: StageCosts, repeats: float, is_contiguous: bool) -> None:
    """Grow the block over a whole tiny stage, or over a short innermost reduced axis."""
    stage = costs.stage
    whole = {axis: axis.extent for axis in stage.axes + stage.reduced}
    size = schedule.count_points(whole) * costs.body_size
    is_tiny = stage.reduction or costs.point_count <= (_TINY_POINTS if is_contiguous else _TINY_SCALARS)
    if is_tiny and not stage.is_scatter and size <= (_MOST_UNROLLED if repeats >= _OFTEN else 10):
        schedule.block, schedule.packed = whole, None
    elif (
        stage.reduced
        and schedule.cycles * repeats > 100_000
        and (last := stage.reduced[-1]) not in schedule.block
    ):
        size = schedule.count_points(schedule.block) * last.extent * costs.body_size
        if last.extent <= 8 and size <= _MOST_UNROLLED:
            schedule.block[last] = last.extent


def _widen(schedule: Schedule, costs: StageCosts, is_contiguous: bool) -> None:
    length = schedule.block[schedule.vector] if schedule.vector else 1
    most = 2 if costs.body_size >= _SHORT_BODY else 4 if is_contiguous else 1
    vectors = math.gcd(length // schedule.lanes, most) if length % schedule.lanes == 0 else 1
    vectors = 1 if costs.stage.reduction and costs.stage.reduction.instruction else vectors
    schedule.width = schedule.lanes * vectors
    if schedule.vector in costs.stage.reduced:
        schedule.ways = max(1, schedule.ways // vectors)


def _count_ways(schedule: Schedule, stage: ir.Stage, cpu: Cpu) -> int:
    results = schedule.count_points(
        {axis: size for axis, size in schedule.block.items() if axis in stage.axes}
    )
    terms = schedule.count_points(schedule.block) // results
    is_one_block = all(schedule.block.get(axis) == axis.extent for axis in stage.reduced)
    return max(1, min(terms // 3 if is_one_block else terms, cpu.latency_instructions // results))


def _terms_per_sweep(schedule: Schedule, costs: StageCosts, reducer: Reducer, cpu: Cpu) -> int:
    """Bounded by rounding error, by the size of the panel, and by what the prefetcher follows."""
    stage = costs.stage
    terms = math.prod(axis.extent for axis in stage.reduced)
    if reducer.is_float_sum:
        accumulators = schedule.ways * (schedule.lanes if schedule.vector in stage.reduced else 1)
        terms = min(terms, accumulators * (_PRODUCT_TERMS if stage.is_product else _SUM_TERMS))
    if schedule.shared:
        width = math.prod(schedule.block.get(axis, 1) for axis in schedule.outer)
        terms = min(terms, cpu.panel_bytes // (width * schedule.shared.dtype.byte_size))
    elif stage.is_product and schedule.vector in stage.reduced:  # The block's rows stay in the first cache.
        for load in (load for load in costs.accesses if costs.reuse(load) >= 16):
            rows = math.prod(schedule.block.get(axis, 1) for axis in stage.axes if axis in load.variables)
            terms = min(terms, cpu.trusted_bytes[0] // (rows * load.dtype.byte_size))
    elif terms > 2 * cpu.prefetched_streams and any(
        _walks_columns(load, schedule, costs, cpu) for load in costs.accesses
    ):
        return cpu.prefetched_streams
    return terms


def _walks_columns(load: ir.Access, schedule: Schedule, costs: StageCosts, cpu: Cpu) -> bool:
    """Whether a block takes a small piece from each of many long rows, which are not in cache."""
    vector, reuse = schedule.vector, costs.reuse(load)
    if vector is None or vector in costs.stage.reduced or load.stride(vector) != 1 or reuse >= 16:
        return False
    has_long_rows = (load.stride(costs.stage.reduced[-1]) or 0) >= vector.extent > schedule.block[vector]
    return has_long_rows and load.buffer.byte_size > cpu.trusted_bytes[0]


def in_memory_order(axes: Sequence[Variable], packed: ir.Node | None) -> list[Variable]:
    """As what is packed lies, so that it is read in long runs, even if the loops go another way."""
    loads = [node for node in ir.operands_first([packed] if packed else []) if isinstance(node, ir.Load)]
    source = max(loads, key=lambda load: load.buffer.byte_size, default=None)
    strides = [abs(source.stride(axis) or 0) if source else 0 for axis in axes]
    return sorted(axes, key=lambda axis: -strides[axes.index(axis)]) if all(strides) else list(axes)


def _sweep_sizes(schedule: Schedule, stage: ir.Stage, terms: int) -> dict[Variable, int]:
    sizes = {}
    axes = list(in_memory_order(stage.reduced, schedule.packed))
    while axes:
        axis = axes.pop()
        # The axes that are left take at least their blocks, and the panel has to hold those too.
        step, room = (
            schedule.block.get(axis, 1),
            max(1, terms // math.prod(schedule.block.get(a, 1) for a in axes)),
        )
        sizes[axis] = axis.extent if axis.extent <= max(room, step) else even_size(axis.extent, room, step)
        terms = max(1, terms // sizes[axis])
    return sizes
