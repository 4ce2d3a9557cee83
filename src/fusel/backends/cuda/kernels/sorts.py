"""The kernel for `sort`: a bitonic network, which yields a permutation whatever the comparator answers.

Each element carries its first position to break ties, so the sort is stable. Every merge starts by pairing
elements with their mirror images, so all comparisons point one way, and a row needs no padding: a pair that
reaches past its end is skipped. Pairs within a tile are compared in shared memory.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from fusel.backends.cuda.kernels.grids import Arrays, Grid, Workspace, block_size, grid_over, position_along
from fusel.backends.cuda.nvptx import barrier, thread_index
from fusel.hlo.attributes import Sort
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.loops.elements import compute_type
from fusel.loops.elementwise import emit_computation
from fusel.loops.kernel import Frame, Kernel
from fusel.loops.sizes import ceiling, power_of_two_ceiling
from fusel.native.target import Target
from fusel.native.types import S64
from fusel.native.value import Value

LONGEST_TILE = 2048
_TILE_BYTES = 32 << 10


def sort_kernel(instruction: Instruction[Sort], target: Target) -> Kernel:
    return _Network(instruction).kernel()


class _Network:
    def __init__(self, instruction: Instruction[Sort]) -> None:
        (axis,), dims = instruction.attrs.dimensions, instruction.operands[0].array.dims
        self.comparator = instruction.called[0]
        self.length, self.inner = dims[axis], math.prod(dims[axis + 1 :])
        self.rows = math.prod(dims) // self.length
        self.dtypes = [leaf.dtype for leaf in instruction.shape.leaves]
        self.origin_type = DType.S32 if self.length < 2**31 else DType.S64
        fitting = _TILE_BYTES // sum(dtype.byte_size for dtype in (*self.dtypes, self.origin_type))
        self.padded = power_of_two_ceiling(max(2, self.length))
        self.tile = min(self.padded, LONGEST_TILE, power_of_two_ceiling(fitting + 1) // 2)
        self.tiles = ceiling(self.length, self.tile)
        self.threads = block_size(self.tile // 2)
        self.workspace = Workspace()
        self.origins = self.workspace.reserve([self.origin_type], self.rows * self.length)

    def kernel(self) -> Kernel:
        sort_tiles, finish_tiles = (
            Grid(partial(self._emit_tile, is_first), self.rows * self.tiles, threads=self.threads)
            for is_first in (True, False)
        )
        far_step = grid_over(self._emit_far_step, self.rows * self.padded // 2)
        grids, half = [sort_tiles], self.tile
        while half < self.length:
            distances = [half >> n for n in range((half // self.tile).bit_length())]
            grids += [replace(far_step, arguments=(d, 2 * d - 1 if d == half else d)) for d in distances]
            grids.append(finish_tiles)
            half *= 2
        return Kernel(tuple(grids), self.workspace.byte_size)

    def _results(self, frame: Frame) -> Arrays:
        return Arrays([*frame.results, *self.origins(frame).pointers], [*self.dtypes, self.origin_type])

    def _emit_far_step(self, frame: Frame, item: Value) -> None:
        row, pair = item / (self.padded // 2), item % (self.padded // 2)
        low, high = _partners(pair, *frame.f.parameters[-2:])
        with frame.f.when(high < self.length):
            self._order(
                self._results(frame),
                *(position_along(row, at, self.length, self.inner) for at in (low, high)),
            )

    def _emit_tile(self, is_first: bool, frame: Frame) -> None:
        """Sort a tile of the operands, or do the steps of a longer merge that stay within a tile."""
        f, results = frame.f, self._results(frame)
        row, start = frame.task / self.tiles, frame.task % self.tiles * self.tile
        count, thread = f.minimum(self.length - start, self.tile), thread_index(f).to(S64)
        shared, levels = Arrays.shared(frame, results.dtypes, self.tile), self.tile.bit_length() - 1
        with f.loop(thread, count, self.threads) as index:
            position = position_along(row, start + index, self.length, self.inner)
            if is_first:
                origin = (start + index).to(compute_type(self.origin_type))
                shared.store([*Arrays(frame.operands, self.dtypes).load(position), origin], index)
            else:
                shared.store(results.load(position), index)
        with f.loop(0 if is_first else levels - 1, levels) as level, f.loop(level, -1, -1) as step:
            distance = 1 << step
            mask = f.select(step.eq(level), 2 * distance - 1, distance) if is_first else distance
            barrier(f)
            with f.loop(thread, self.tile // 2, self.threads) as pair:
                low, high = _partners(pair, distance, mask)
                with f.when(high < count):
                    self._order(shared, low, high)
        barrier(f)
        with f.loop(thread, count, self.threads) as index:
            results.store(shared.load(index), position_along(row, start + index, self.length, self.inner))

    def _order(self, arrays: Arrays, low: Value, high: Value) -> None:
        first, second = arrays.load(low), arrays.load(high)
        is_reversed = self._precedes(second, first) | (
            ~self._precedes(first, second) & (second[-1] < first[-1])
        )
        with low.function.when(is_reversed):
            arrays.store(second, low)
            arrays.store(first, high)

    def _precedes(self, x: Sequence[Value], y: Sequence[Value]) -> Value:
        arguments = [value for pair in zip(x[:-1], y[:-1], strict=True) for value in pair]
        return emit_computation(x[0].function, self.comparator, arguments)[0]


def _partners(pair: Value, distance: Value, mask: Value) -> tuple[Value, Value]:
    """The positions of a pair: its number with a zero put in at the bit `distance`, and that under `mask`."""
    low = 2 * pair - (pair & (distance - 1))
    return low, low ^ mask
