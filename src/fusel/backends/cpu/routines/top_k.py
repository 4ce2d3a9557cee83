"""The kernel for `topk`: the total order of floats, and the lower index first among equals.

One sweep finds the best key in each of at least k disjoint groups of a row. The k-th best of those is a bar
that k elements are known to reach, and that few others do, since the groups interleave. Only blocks whose
best key reaches the bar are read again, and only elements that reach it are sorted; should they be many,
the best k so far raise the bar. A long row is cut into parts, whose winners then meet in the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fusel.backends.cpu.routines.sort_keys import ordered_integer, split_into_words, word_widths
from fusel.backends.cpu.routines.sort_words import (
    RANK_PADDING,
    RadixSort,
    most_keys_to_rank,
    order_by_ranks,
    position_at,
)
from fusel.hlo.attributes import TopK
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.loops.elements import compute_type, from_storage, storage_type
from fusel.loops.kernel import Frame, Kernel
from fusel.loops.sizes import ceiling, power_of_two_floor
from fusel.loops.steps import Layout, Step, run_steps, threads_share_rows
from fusel.native.builder import Builder
from fusel.native.function import Variable
from fusel.native.target import Target
from fusel.native.types import POINTER, S32, S64, U64, Type
from fusel.native.value import Value


def topk_kernel(instruction: Instruction[TopK], target: Target) -> Kernel:
    shape, k = instruction.operands[0].array, instruction.attrs.k
    length, element = shape.dims[-1], storage_type(shape.dtype)
    rows = shape.element_count // length
    parts = max(1, length // max(1 << 17, 256 * k))
    part_size = length // parts  # The last part takes the remainder too.
    sweep = _Selection(shape.dtype, instruction.attrs, part_size, part_size + length % parts, target)
    final = _Selection(shape.dtype, instruction.attrs, parts * k, parts * k, target)
    layout = Layout()
    winners = [layout.reserve(parts * k * size if parts > 1 else 0) for size in (element.element_bytes, 4)]

    def copy_winners(
        f: Builder, values: Value, position: Value, index: Value, arrays: Sequence[Value], place: Value
    ) -> None:
        f.store(f.load(element, values, position), arrays[0], place)
        f.store(index.to(S32), arrays[1], place)

    def select_in_part(frame: Frame, space: Value, row: Value, part: Value) -> None:
        f, start = frame.f, part * part_size
        values = f.address(frame.operands[0], row * length + start, element)
        count = f.select(part.eq(parts - 1), length - start, part_size) if length % parts else part_size
        positions = sweep.select(frame, values, count)
        arrays, first = (frame.results, row) if parts == 1 else ([f.address(space, n) for n in winners], part)
        with f.loop(0, k) as place:
            position = positions.at(f, place)
            copy_winners(f, values, position, start + position, arrays, first * k + place)

    def select_among_parts(frame: Frame, space: Value, row: Value, _: Value) -> None:
        f = frame.f
        values, indices = (f.address(space, offset) for offset in winners)
        positions = final.select(frame, values, parts * k)
        with f.loop(0, k) as place:
            position = positions.at(f, place)
            copy_winners(f, values, position, f.load(S32, indices, position), frame.results, row * k + place)

    cycles = length / 3 + 100 * k * parts
    steps = [Step(select_in_part, parts, cycles), Step(select_among_parts, 1, 100 * k + parts * k)]
    return run_steps(
        steps if parts > 1 else steps[:1], rows, layout, parts > 1 and threads_share_rows(rows, 4 * cycles)
    )


@dataclass(frozen=True)
class _Positions:
    """An order of the candidates, and their positions in the row unless all elements are candidates."""

    order: Value
    candidates: Value | None

    def at(self, f: Builder, place: Value) -> Value:
        number = position_at(f, self.order, place)
        return number if self.candidates is None else f.load(S32, self.candidates, number).to(S64)


class _Selection:
    """Finds the best k of `least` to `most` elements. The best element has the smallest key."""

    def __init__(self, dtype: DType, attrs: TopK, least: int, most: int, target: Target) -> None:
        self.dtype, self.k, self.largest, self.most = dtype, attrs.k, attrs.largest, most
        self.widths = word_widths(compute_type(dtype))
        self.lanes = target.vector_bytes // (4 * len(self.widths))
        self.key: Type = (S64 if len(self.widths) == 2 else S32).vector(self.lanes)
        self.groups = ceiling(2 * self.k, self.lanes) * self.lanes
        self.is_filtered = least >= max(2 * self.groups, 24)
        self.block = min(64, self.lanes * power_of_two_floor(least // self.groups // 2))
        self.capacity = self.groups + self.block if self.is_filtered else most

    def select(self, frame: Frame, values: Value, count: Value | int) -> _Positions:
        f = frame.f
        words = [frame.local(4 * (self.capacity + RANK_PADDING)) for _ in self.widths]
        order, spare = frame.local(8 * self.capacity), frame.local(8 * self.capacity)
        if not self.is_filtered:
            with f.loop(0, count) as position:
                _store_words(f, self._keys_at(f, values, position, 1), words, position)
            self._sort(f, words, count, order, spare)
            return _Positions(order, None)

        block_bests = frame.local(self.most // self.block * self.lanes * self.key.element_bytes)
        group_bests = frame.local(self.groups * self.key.element_bytes)
        self._find_bests(f, values, count, block_bests, group_bests)
        with f.loop(0, self.groups, self.lanes) as group:
            _store_words(f, f.load(self.key, group_bests, group), words, group)
        self._sort(f, words, self.groups, order, spare)
        bar = f.variable(f.load(self.key.scalar, group_bests, position_at(f, order, self.k - 1)))

        candidates = frame.local(4 * self.capacity)
        positions = _Positions(order, candidates)
        cursor, found = (f.variable(f.constant(S64, 0)) for _ in range(2))
        with f.forever() as rounds:
            self._collect(f, values, count, block_bests, bar.get(), candidates, cursor, found)
            with f.loop(0, found.get()) as number:
                _store_words(f, self._keys_at(f, values, f.load(S32, candidates, number), 1), words, number)
            self._sort(f, words, found.get(), order, spare)
            rounds.exit_if(cursor.get() >= count)
            with f.loop(0, self.k) as place:
                f.store(positions.at(f, place).to(S32), spare, place)
            f.copy(candidates, spare, 4 * self.k)
            found.set(self.k)
            bar.set(self._keys_at(f, values, f.load(S32, candidates, self.k - 1), 1))
        return positions

    def _keys_at(self, f: Builder, values: Value, position: Value, lanes: int) -> Value:
        elements = f.load(storage_type(self.dtype).vector(lanes), values, position)
        return ordered_integer(from_storage(elements, self.dtype), self.largest)

    def _find_bests(
        self, f: Builder, values: Value, count: Value | int, block_bests: Value, group_bests: Value
    ) -> None:
        """The best key in each lane of each block; blocks take turns to join the vectors of groups."""
        with f.loop(0, self.groups, self.lanes) as group:
            f.store(f.constant(self.key, (1 << self.key.bits - 1) - 1), group_bests, group)
        next_group = f.variable(f.constant(S64, 0))
        with f.loop(0, count - (self.block - 1), self.block) as start:
            keys = [self._keys_at(f, values, start + n, self.lanes) for n in range(0, self.block, self.lanes)]
            while len(keys) > 1:
                keys = [f.minimum(x, y) for x, y in zip(keys[::2], keys[1::2], strict=True)]
            f.store(keys[0], block_bests, self._slot(start))
            group = next_group.get()
            f.store(f.minimum(keys[0], f.load(self.key, group_bests, group)), group_bests, group)
            next_group.set(f.select(group.eq(self.groups - self.lanes), 0, group + self.lanes))

    def _slot(self, block_start: Value) -> Value:
        return block_start >> (self.block // self.lanes).bit_length() - 1

    def _collect(
        self,
        f: Builder,
        values: Value,
        count: Value | int,
        block_bests: Value,
        bar: Value,
        candidates: Value,
        cursor: Variable,
        found: Variable,
    ) -> None:
        """Appends the positions from `cursor` on whose keys reach the bar, while a whole block would fit."""
        limit = f.variable(self._limit(f, bar, found.get(), cursor, count))
        with f.forever() as blocks:
            start = cursor.get()
            blocks.exit_if(start >= count)
            # The last block moves back to be whole. It then has no stored bests, and its overlap is dropped.
            first = f.minimum(start, count - self.block)
            bests = f.load(self.key, block_bests, self._slot(first) & -self.lanes)
            cursor.set(start + self.block)
            with f.when(f.any(bests <= limit.get()) | first.ne(start)):
                reached = self._keys_at(f, values, first, self.block) <= limit.get()
                pending = f.variable(f.mask_bits(reached).to(U64) >> (start - first).to(U64))
                with f.forever() as hits:
                    bits, number = pending.get(), found.get()
                    hits.exit_if(bits.eq(0))
                    lane = f.intrinsic("cttz", bits, flags=[True])
                    f.store(start.to(S32) + lane.to(S32), candidates, number)
                    found.set(number + 1)
                    pending.set(bits & (bits - 1))
                blocks.exit_if(found.get() > self.groups)
                limit.set(self._limit(f, bar, found.get(), cursor, count))

    def _limit(self, f: Builder, bar: Value, found: Value, cursor: Variable, count: Value | int) -> Value:
        """The worst key still wanted. Once k are found, a later tie with the bar cannot win.

        That keeps a constant row cheap, and ends the row if no key at all is better than the bar.
        """
        is_full = found >= self.k
        cursor.set(f.select(is_full & bar.eq(-(1 << self.key.bits - 1)), count, cursor.get()))
        return f.select(is_full, bar - 1, bar)

    def _sort(
        self, f: Builder, words: Sequence[Value], count: Value | int, order: Value, spare: Value
    ) -> None:
        vector_bytes = f.unit.target.vector_bytes
        typical = self.groups if self.is_filtered else self.most
        radix = RadixSort(self.widths, typical)
        width = vector_bytes // (4 if typical <= vector_bytes else 2)

        def write(g: Builder) -> None:
            count, order, spare, *words = g.parameters
            if typical <= most_keys_to_rank(len(words), vector_bytes):
                order_by_ranks(g, words, count, order, width)
                return
            zero, table = g.constant(S64, 0), g.stack(radix.table_bytes)
            for current in radix.passes:
                radix.count(g, current, words, (order, spare), table, zero, (zero, count))
                radix.scatter(g, current, (order, spare), table, zero, (zero, count))

        key = ("sort candidates", typical, *self.widths)
        name = f.unit.shared_function(key, [S64, *[POINTER] * (2 + len(words))], None, write)
        f.call(name, None, f.coerce(count, S64), order, spare, *words)


def _store_words(f: Builder, keys: Value, words: Sequence[Value], index: Value) -> None:
    for word, array in zip(split_into_words(keys), words, strict=True):
        f.store(word, array, index)
