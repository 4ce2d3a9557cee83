"""Stable sorts of keys that are tuples of signed 32-bit words: by counting ranks, and by radix.

Word `n` of every key lies in the array `words[n]`, most significant first. The result is an *order*: 64-bit
items whose low halves are the keys' positions, smallest key first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusel.loops.sizes import ceiling
from fusel.loops.steps import overlapping_loop
from fusel.native.builder import Builder
from fusel.native.types import POINTER, S32, S64, U32, U64
from fusel.native.value import Value

MAX_KEYS = 2**31 - 1
RANK_PADDING = 32  # `order_by_ranks` reads, and ignores, fewer than this many words past the last key.
_BATCH = 4


def position_at(f: Builder, order: Value, place: Value | int) -> Value:
    return f.load(U64, order, place).to(U32).to(S64)


def most_keys_to_rank(word_count: int, vector_bytes: int) -> int:
    """Counting ranks is quadratic but has no branches or tables, so it wins up to here."""
    return (4 if word_count == 1 else 3) * vector_bytes


def order_by_ranks(f: Builder, words: Sequence[Value], count: Value | int, order: Value, width: int) -> None:
    """A key's place is the number of keys before it that are no larger, and after it that are smaller.

    `width` keys, a power of two, are ranked at once.
    """
    vector = S32.vector(min(width, f.unit.target.vector_bytes // 4))
    offsets = range(0, width, vector.lanes)
    with f.loop(0, count, width) as first:
        own_keys = [[f.load(vector, word, first + offset) for word in words] for offset in offsets]
        ranks = [f.variable(f.constant(vector, 0)) for _ in offsets]

        def count_keys(start: Value | int, stop: Value | int, win_ties: bool | None) -> None:
            with f.loop(start, stop) as position:
                other = [f.load(S32, word, position) for word in words]
                for offset, own, rank in zip(offsets, own_keys, ranks, strict=True):
                    precedes = other[-1] <= own[-1] if win_ties else other[-1] < own[-1]
                    if win_ties is None:
                        lanes = f.constant(vector, range(offset, offset + vector.lanes))
                        precedes |= other[-1].eq(own[-1]) & ((position - first).to(S32) < lanes)
                    for word, own_word in zip(other[-2::-1], own[-2::-1], strict=True):
                        precedes = (word < own_word) | (word.eq(own_word) & precedes)
                    rank.set(rank.get() + precedes.to(S32))

        stop = f.minimum(first + width, count)
        count_keys(first, stop, win_ties=None)
        if not isinstance(count, int) or count > width:
            count_keys(0, first, win_ties=True)
            count_keys(stop, count, win_ties=False)
        places = f.stack(4 * width)
        for offset, rank in zip(offsets, ranks, strict=True):
            f.store(rank.get(), places, offset)
        with f.loop(first, stop) as position:
            f.store(position, order, f.load(U32, places, position - first))


class Pass(NamedTuple):
    """One digit of one word. Passes take turns to write two arrays of items; the last writes array 0."""

    word: int
    shift: int
    is_first: bool
    destination: int


@dataclass(frozen=True)
class RadixSort:
    """Least significant digit first. An item holds the current word above its position.

    A pass is `count` on every part of the keys, then `scatter` on every part. There must be a vector of keys.
    """

    word_widths: Sequence[int]
    typical_count: int
    parts: int = 1

    @property
    def digit_bits(self) -> int:
        return 11 if self.typical_count > 4096 and max(self.word_widths) == 32 else 8

    @property
    def table_bytes(self) -> int:
        return self.parts * 4 << self.digit_bits

    @property
    def passes(self) -> list[Pass]:
        digits = [
            (word, digit * self.digit_bits)
            for word, width in reversed(list(enumerate(self.word_widths)))
            for digit in range(ceiling(width, self.digit_bits))
        ]
        return [Pass(*digit, n == 0, (len(digits) - 1 - n) % 2) for n, digit in enumerate(digits)]

    def count(
        self,
        f: Builder,
        current: Pass,
        words: Sequence[Value],
        items: Sequence[Value],
        table: Value,
        part: Value,
        bounds: Sequence[Value],
    ) -> None:
        source = items[1 - current.destination]
        if current.shift == 0:
            write = _write_first_items if current.is_first else _write_next_items
            name = f.unit.shared_function(write, [POINTER, POINTER, S64, S64], None, write)
            f.call(name, None, words[current.word], source, *bounds)
        parameters = [POINTER, POINTER, S64, S64, U64]
        name = f.unit.shared_function(("count digits", self.digit_bits), parameters, None, self._write_count)
        counts = f.address(table, part << self.digit_bits, U32)
        f.call(name, None, source, counts, *bounds, f.constant(U64, 32 + current.shift))

    def scatter(
        self,
        f: Builder,
        current: Pass,
        items: Sequence[Value],
        table: Value,
        part: Value,
        bounds: Sequence[Value],
    ) -> None:
        key = ("scatter by digit", self.digit_bits, self.parts)
        name = f.unit.shared_function(key, [*[POINTER] * 3, S64, S64, S64, U64], None, self._write_scatter)
        source, destination = items[1 - current.destination], items[current.destination]
        f.call(name, None, source, destination, table, part, *bounds, f.constant(U64, 32 + current.shift))

    def _digit(self, item: Value, shift: Value) -> Value:
        return (item >> shift) & ((1 << self.digit_bits) - 1)

    def _write_count(self, f: Builder) -> None:
        items, counts, start, stop, shift = f.parameters
        f.fill(counts, 0, 4 << self.digit_bits)
        with f.loop(start, stop) as index:
            digit = self._digit(f.load(U64, items, index), shift)
            f.store(f.load(U32, counts, digit) + 1, counts, digit)

    def _write_scatter(self, f: Builder) -> None:
        source, destination, table, part, start, stop, shift = f.parameters
        cursors = self._first_places(f, table, part)
        own_counts = f.address(table, part << self.digit_bits, U32)
        first_digit = self._digit(f.load(U64, source, start), shift)
        # Small integers share their upper digits, and bumping one cursor over and over is slow.
        for is_uniform in f.branches(f.load(U32, own_counts, first_digit).to(S64).eq(stop - start)):
            if is_uniform:
                target = f.address(destination, f.load(U32, cursors, first_digit), U64)
                f.copy(target, f.address(source, start, U64), (stop - start) * 8)
                continue
            # A store whose address is late holds up later loads, so several cursors are bumped first.
            whole = stop - ((stop - start) & (_BATCH - 1))
            for batch, bounds in ((_BATCH, (start, whole)), (1, (whole, stop))):
                with f.loop(*bounds, batch) as index:
                    items = [f.load(U64, source, index + n) for n in range(batch)]
                    places = []
                    for item in items:
                        places.append(f.load(U32, cursors, self._digit(item, shift)))
                        f.store(places[-1] + 1, cursors, self._digit(item, shift))
                    for item, place in zip(items, places, strict=True):
                        f.store(item, destination, place)
                        f.prefetch(
                            f.address(f.address(destination, place, U64), 64)
                        )  # Too many streams to be noticed.

    def _first_places(self, f: Builder, table: Value, part: Value) -> Value:
        """Where this part's first item of each digit goes: after smaller digits, and after earlier parts."""
        lanes = f.unit.target.vector_bytes // 4
        zero = f.constant(U32.vector(lanes), 0)
        cursors = f.stack(4 << self.digit_bits)
        smaller = f.variable(zero)
        with f.loop(0, 1 << self.digit_bits, lanes) as digit:
            everywhere, earlier = f.variable(zero), f.variable(zero)
            with f.loop(0, self.parts) as other:
                counts = f.load(zero.type, table, (other << self.digit_bits) + digit)
                everywhere.set(everywhere.get() + counts)
                if self.parts > 1:
                    earlier.set(earlier.get() + f.select(other < part, counts, 0))
            sums = everywhere.get()
            for level in range(lanes.bit_length() - 1):
                sums += f.shuffle(zero, sums, [lanes + lane - (1 << level) for lane in range(lanes)])
            f.store(smaller.get() + sums - everywhere.get() + earlier.get(), cursors, digit)
            smaller.set(smaller.get() + f.lane(sums, lanes - 1))
        return cursors


def _item(word: Value, position: Value) -> Value:
    return ((word ^ (1 << 31)).to(U64) << 32) | position.to(U64)


def _write_first_items(f: Builder) -> None:
    words, items, start, stop = f.parameters
    lanes = f.unit.target.vector_bytes // 8
    with overlapping_loop(f, start, stop, lanes) as index:
        positions = index + f.constant(S64.vector(lanes), range(lanes))
        f.store(_item(f.load(U32.vector(lanes), words, index), positions), items, index)


def _write_next_items(f: Builder) -> None:
    words, items, start, stop = f.parameters
    with f.loop(start, stop) as index:
        position = position_at(f, items, index)
        f.store(_item(f.load(U32, words, position), position), items, index)
