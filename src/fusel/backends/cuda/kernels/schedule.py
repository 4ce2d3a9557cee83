"""Chooses how the points of a stage are dealt to threads.

Neighbouring threads step along the axis on which a warp touches the fewest sectors of memory. If that axis
is reduced, the stage is a row reduction; if it is kept, a loop or a column reduction.
"""

import math
from dataclasses import dataclass

from fusel.backends.cuda.kernels.grids import BLOCK, block_size
from fusel.backends.cuda.machine import WARP
from fusel.index.expr import Variable
from fusel.loops import ir
from fusel.loops.reducers import Reducer
from fusel.loops.sizes import ceiling, power_of_two_ceiling
from fusel.loops.transform import stride_between_edges

RESIDENT_THREADS = 1 << 17  # About what fills a large GPU.
MOST_SHARED_RESULTS = 4  # Of a reduction whose partial results meet in shared memory.
_SECTOR_BYTES = 32
_WIDEST_PACKET = 4
_FEWEST_PACKED_POINTS = 1 << 14
_MOST_PACKED_NODES = 160  # A longer body is not bound by memory, and is not worth four times the code.
_FEWEST_SHARED_TERMS = 9
_SUM_TERMS, _PRODUCT_TERMS = 128, 1024  # What one thread should add in a row, for the rounding error's sake.
_NARROWEST_COLUMNS = 8


@dataclass(frozen=True)
class Schedule:
    """A slot is a result, or a packet of them. In one round, a block computes `threads // sharers` slots."""

    kept: dict[Variable, int]  # The extents in packets; the last varies fastest.
    reduced: dict[Variable, int]
    vector: Variable | None
    width: int
    sharers: int  # Threads that reduce into one slot; a power of two.
    is_by_rows: bool  # Whether those are neighbours.
    threads: int

    @property
    def slots(self) -> int:
        return math.prod(self.kept.values())

    @property
    def rounds(self) -> int:
        return ceiling(self.slots, self.threads // self.sharers)


def choose_schedule(stage: ir.Stage, threads: int | None = None) -> Schedule:
    """For one block of `threads` that does all rounds or, by default, for a grid with a block for each."""
    reducer = Reducer(stage) if stage.reduction else None
    results, terms = (math.prod(axis.extent for axis in axes) for axes in (stage.axes, stage.reduced))
    may_share = (
        reducer is not None
        and reducer.may_reorder
        and terms >= _FEWEST_SHARED_TERMS
        and len(stage.reduction.results if stage.reduction else ()) <= MOST_SHARED_RESULTS
    )
    candidates = [*reversed(stage.axes), *(reversed(stage.reduced) if may_share else ())]
    fastest = min(candidates, key=lambda axis: _sectors(stage, axis), default=None)
    is_by_rows, available = fastest in stage.reduced, threads or RESIDENT_THREADS
    is_long = stage.point_count >= (_WIDEST_PACKET * threads if threads else _FEWEST_PACKED_POINTS)
    width = _packet_width(stage, fastest) if fastest and is_long else 1
    sharers = 1
    if reducer and may_share:
        serial = (_PRODUCT_TERMS if stage.is_product else _SUM_TERMS) if reducer.is_float_sum else terms
        wanted = max(available // results, ceiling(terms, serial), WARP if is_by_rows else 1)
        if is_by_rows:
            most = min(threads or BLOCK, terms // width)
        else:
            most = min((threads or BLOCK) // min(_NARROWEST_COLUMNS, results), terms // 4)
        sharers = min(power_of_two_ceiling(min(wanted, most)), threads or BLOCK)
    if reducer and not is_by_rows and (sharers > 1 or results < available // 2):
        width = 1
    kept, reduced = (
        {
            axis: axis.extent // width if axis is fastest else axis.extent
            for axis in sorted(axes, key=lambda axis: axis is fastest)
        }
        for axes in (stage.axes, stage.reduced)
    )
    threads = threads or block_size(math.prod(kept.values()) * sharers)
    return Schedule(kept, reduced, fastest, width, sharers, is_by_rows, threads)


def _sectors(stage: ir.Stage, axis: Variable) -> float:
    """That a warp touches for one point in each thread. The side of a transpose that is written wins."""
    total = 0.0
    results = stage.reduction.results if stage.reduction else ()
    for access in stage.accesses:
        stride = stride_between_edges(access, axis)
        span = WARP * _SECTOR_BYTES if stride is None else WARP * abs(stride) * access.dtype.byte_size
        if access not in results:
            total += min(WARP, max(1, span / _SECTOR_BYTES)) * (2 if isinstance(access, ir.Store) else 1)
    # On a short axis, a warp goes on along the next one, where it probably does worse.
    return total * math.sqrt(WARP / min(WARP, axis.extent))


def _packet_width(stage: ir.Stage, axis: Variable) -> int:
    is_contiguous = any(access.stride(axis) == 1 for access in stage.accesses)
    is_worthwhile = is_contiguous and len(stage.nodes) <= _MOST_PACKED_NODES
    return math.gcd(axis.extent, _WIDEST_PACKET) if is_worthwhile else 1
