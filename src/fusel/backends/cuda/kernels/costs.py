"""Says which stages are worth joining into a kernel in which each block takes one row through them all."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache

from fusel.backends.cuda.kernels.grids import block_size
from fusel.backends.cuda.kernels.schedule import RESIDENT_THREADS
from fusel.backends.cuda.machine import Gpu
from fusel.loops import ir
from fusel.loops.lower import Lowered
from fusel.loops.members import Member
from fusel.loops.sizes import ceiling
from fusel.loops.transform import digit_stride
from fusel.native.abi import ALIGNMENT

_MOST_PRIVATE_BYTES = 24 << 10  # Half of shared memory; reductions may need the rest.
_POINTS_PER_THREAD = 4


def row_count(member: Member) -> int:
    return math.prod(member.lowered.stage.axes[number].extent for number in member.axes)


def row_threads(members: Sequence[Member]) -> int:
    points = max(member.lowered.stage.point_count for member in members) // row_count(members[0])
    return block_size(points // _POINTS_PER_THREAD)


def microseconds(members: Sequence[Member], private: set[Hashable], gpu: Gpu) -> float:
    rows, moved, kept = row_count(members[0]), dict[Hashable, int](), dict[Hashable, int]()
    for member in members:
        for key, buffer in member.arrays():
            if key in private:
                kept[key] = ceiling(buffer.byte_size // rows, ALIGNMENT) * ALIGNMENT
            else:
                moved[key] = max(moved.get(key, 0), _bytes_moved(member, buffer, len(members) > 1, gpu))
    points = [member.lowered.stage.point_count for member in members]
    stage, step = gpu.stage_microseconds, gpu.step_microseconds
    if len(members) == 1:
        computing = stage + points[0] / RESIDENT_THREADS * step
    elif sum(kept.values()) > _MOST_PRIVATE_BYTES:
        return math.inf
    else:
        threads = row_threads(members)
        waves = max(1, rows * threads / RESIDENT_THREADS)
        computing = waves * sum(stage + ceiling(count // rows, threads) * step for count in points)
    return gpu.launch_microseconds + max(computing, sum(moved.values()) / gpu.bytes_per_microsecond)


@lru_cache(maxsize=4096)
def digits(lowered: Lowered) -> Mapping[tuple[ir.Buffer, int], int]:
    return {
        (buffer, number): stride
        for buffer, accesses in _accesses(lowered).items()
        for number, axis in enumerate(lowered.stage.axes)
        if (stride := digit_stride(accesses, axis))
    }


@lru_cache(maxsize=4096)
def _accesses(lowered: Lowered) -> dict[ir.Buffer, list[ir.Access]]:
    by_buffer: dict[ir.Buffer, list[ir.Access]] = {}
    for access in lowered.stage.accesses:
        by_buffer.setdefault(access.buffer, []).append(access)
    return by_buffer


def _bytes_moved(member: Member, buffer: ir.Buffer, is_by_rows: bool, gpu: Gpu) -> int:
    """Where rows are interleaved in memory, a block uses only a part of each sector that it touches."""
    accesses = _accesses(member.lowered).get(buffer, [])
    touched = sum(math.prod(axis.extent for axis in access.variables) for access in accesses)
    strides = (digits(member.lowered).get((buffer, number)) for number in member.axes if is_by_rows)
    run = min((stride for stride in strides if stride), default=gpu.sector_bytes) * buffer.dtype.byte_size
    return min(buffer.element_count, touched) * buffer.dtype.byte_size * max(1, gpu.sector_bytes // run)
