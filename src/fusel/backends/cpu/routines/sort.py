"""The kernel for `sort`, which is always stable.

Every method finds the order of a row first, and then moves each operand once. A comparator that is a key
order is applied once per element, to make integer words; any other is inlined into a merge sort, which
yields a permutation whatever the comparator answers.
"""

import math
from collections.abc import Sequence
from functools import partial

from fusel.analysis.sort_keys import Key, find_keys
from fusel.backends.cpu.routines.sort_keys import (
    ordered_integer,
    split_into_words,
    word_widths,
)
from fusel.backends.cpu.routines.sort_words import (
    MAX_KEYS,
    RANK_PADDING,
    Pass,
    RadixSort,
    most_keys_to_rank,
    order_by_ranks,
    position_at,
)
from fusel.hlo import ops
from fusel.hlo.attributes import Sort
from fusel.hlo.module import Computation, Instruction, post_order
from fusel.hlo.shape import TupleShape
from fusel.loops.elements import compute_type, from_storage, storage_type
from fusel.loops.elementwise import emit_computation
from fusel.loops.kernel import Frame, Kernel
from fusel.loops.sizes import ceiling, power_of_two_floor
from fusel.loops.steps import (
    Layout,
    Step,
    loop_over_part,
    overlapping_loop,
    part_bounds,
    run_steps,
    threads_share_rows,
)
from fusel.native.builder import Builder
from fusel.native.target import Target
from fusel.native.types import POINTER, S64
from fusel.native.value import Value

_MOST_PARTS = 16


def sort_kernel(instruction: Instruction[Sort], target: Target) -> Kernel:
    rows = _Rows(instruction)
    keys = find_keys(instruction.called[0])
    if keys is None or rows.length > MAX_KEYS:
        return _merge_kernel(rows, instruction.called[0])
    words = _Words(rows, instruction.called[0], keys)
    if rows.length <= most_keys_to_rank(len(words.widths), target.vector_bytes):
        return _rank_kernel(rows, words, target)
    return _radix_kernel(rows, words)


class _Rows:
    """The operands, as `count` rows of `length` elements that lie `stride` apart."""

    def __init__(self, instruction: Instruction[Sort]) -> None:
        dims, [axis] = instruction.operands[0].array.dims, instruction.attrs.dimensions
        self.dtypes = [operand.array.dtype for operand in instruction.operands]
        self.types = [storage_type(dtype) for dtype in self.dtypes]
        self.length = dims[axis]
        self.stride = math.prod(dims[axis + 1 :])
        self.count = math.prod(dims) // self.length

    def offset(self, row: Value, position: Value) -> Value:
        if self.stride == 1:
            return row * self.length + position
        return row / self.stride * (self.length * self.stride) + row % self.stride + position * self.stride

    def move(self, frame: Frame, row: Value, position: Value, place: Value) -> None:
        f = frame.f
        for type, operand, result in zip(self.types, frame.operands, frame.results, strict=True):
            f.store(f.load(type, operand, self.offset(row, position)), result, self.offset(row, place))


class _Words:
    """Computes the words that stand for each element's keys."""

    def __init__(self, rows: _Rows, comparator: Computation, keys: Sequence[Key]) -> None:
        self._rows = rows
        self._keys = keys
        self.widths = [width for key in keys for width in word_widths(compute_type(key.value.array.dtype))]
        values = [key.value for key in keys]
        self._function = Computation("keys")
        twins: dict[Instruction, Instruction] = {}
        for original in post_order([*comparator.parameters, *values], lambda node: node.operands):
            twins[original] = self._function.add(original.clone([twins[o] for o in original.operands]))
        shape = TupleShape(tuple(value.shape for value in values))
        self._function.root = self._function.add(Instruction(ops.TUPLE, shape, [twins[v] for v in values]))

    def write(self, frame: Frame, offset: Value, lanes: int, words: Sequence[Value], index: Value) -> None:
        f = frame.f
        arguments = []
        for dtype, operand in zip(self._rows.dtypes, frame.operands, strict=True):
            arguments += [from_storage(f.load(storage_type(dtype).vector(lanes), operand, offset), dtype)] * 2
        values = [
            word
            for key, value in zip(self._keys, emit_computation(f, self._function, arguments), strict=True)
            for word in split_into_words(ordered_integer(value, key.is_descending, key.total_order))
        ]
        for value, array in zip(values, words, strict=True):
            f.store(f.splat(value, lanes), array, index)


def _rank_kernel(rows: _Rows, words: _Words, target: Target) -> Kernel:
    """Short rows go in groups, so that their words are made with whole vectors."""
    length, lanes = rows.length, target.vector_bytes // 4
    group = min(rows.count, ceiling(256, length))
    rank_lanes = max(4, min(2 * lanes, power_of_two_floor(2 * length - 1)))
    layout = Layout()
    word_offsets = [layout.reserve(4 * (group * length + RANK_PADDING)) for _ in words.widths]
    order_offset = layout.reserve(8 * length)

    def sort_group(frame: Frame, space: Value, number: Value, _: Value) -> None:
        f = frame.f
        first = f.minimum(number * group, rows.count - group)
        arrays, order = [f.address(space, offset) for offset in word_offsets], f.address(space, order_offset)
        if rows.stride == 1:
            width = min(lanes, power_of_two_floor(group * length))
            with overlapping_loop(f, 0, group * length, width) as index:
                words.write(frame, first * length + index, width, arrays, index)
        else:
            with f.loop(0, group) as row, f.loop(0, length) as position:
                words.write(frame, rows.offset(first + row, position), 1, arrays, row * length + position)
        with f.loop(0, group) as row:
            order_by_ranks(f, [f.address(a, row * (4 * length)) for a in arrays], length, order, rank_lanes)
            with f.loop(0, length) as place:
                rows.move(frame, first + row, position_at(f, order, place), place)

    cycles = group * length * (6 + len(words.widths) * length / lanes)
    return run_steps([Step(sort_group, 1, cycles)], ceiling(rows.count, group), layout, share_rows=False)


def _radix_kernel(rows: _Rows, words: _Words) -> Kernel:
    length = rows.length
    share_rows = threads_share_rows(rows.count, sum(words.widths) * length // 4)
    part_size = max(16384, ceiling(length, _MOST_PARTS)) if share_rows else length
    radix = RadixSort(words.widths, length, ceiling(length, part_size))
    layout = Layout()
    word_offsets = [layout.reserve(4 * length) for _ in words.widths]
    item_offsets = [layout.reserve(8 * length) for _ in range(2)]
    table_offset = layout.reserve(radix.table_bytes)

    def count(current: Pass, frame: Frame, space: Value, row: Value, part: Value) -> None:
        f = frame.f
        arrays, items = ([f.address(space, n) for n in offsets] for offsets in (word_offsets, item_offsets))
        bounds = start, stop = part_bounds(f, part, part_size, length)
        if current.is_first:
            lanes = f.unit.target.vector_bytes // 4 if rows.stride == 1 else 1
            with overlapping_loop(f, start, stop, lanes) as position:
                words.write(frame, rows.offset(row, position), lanes, arrays, position)
        radix.count(f, current, arrays, items, f.address(space, table_offset), part, bounds)

    def scatter(current: Pass, frame: Frame, space: Value, _: Value, part: Value) -> None:
        f = frame.f
        items, table = [f.address(space, offset) for offset in item_offsets], f.address(space, table_offset)
        radix.scatter(f, current, items, table, part, part_bounds(f, part, part_size, length))

    def permute(frame: Frame, space: Value, row: Value, part: Value) -> None:
        f = frame.f
        with loop_over_part(f, part, part_size, length) as place:
            rows.move(frame, row, position_at(f, f.address(space, item_offsets[0]), place), place)

    steps = [
        Step(partial(emit, current), radix.parts, 3 * length)
        for current in radix.passes
        for emit in (count, scatter)
    ]
    return run_steps([*steps, Step(permute, radix.parts, 4 * length)], rows.count, layout, share_rows)


def _merge_kernel(rows: _Rows, comparator: Computation) -> Kernel:
    """Merges records: a position, then the elements that the comparator reads."""
    length, levels = rows.length, (rows.length - 1).bit_length()
    read = {p.attrs.number // 2 for p in comparator.parameters if p.users or p is comparator.root}
    fields = {number: 8 * (field + 1) for field, number in enumerate(sorted(read))}
    record = S64.vector(power_of_two_floor(2 * len(fields) + 1))
    record_bytes = 8 * record.lanes
    share_rows = threads_share_rows(rows.count, 15 * levels * length)
    # The last levels have ever fewer merges, so they are the ones that become phases of their own.
    inner_levels = max(0, levels - 3) if share_rows else levels
    layout = Layout()
    offsets = [layout.reserve(record_bytes * length) for _ in range(2)]

    def write_merges(f: Builder) -> None:
        source, destination, start, stop, width = f.parameters
        left, right = f.variable(start), f.variable(start)
        first = f.variable(start)
        with f.forever() as runs:
            low = first.get()
            runs.exit_if(low >= stop)
            middle, high = f.minimum(low + width, stop), f.minimum(low + 2 * width, stop)
            left.set(low)
            right.set(middle)
            with f.loop(low, high) as place:
                i, j = left.get(), right.get()
                # A run that is used up still offers a record to read, but cannot win.
                pair = [f.address(source, index * record_bytes) for index in (f.minimum(j, high - 1), i)]
                arguments = [
                    from_storage(f.load(type, f.address(address, fields.get(number, 0))), dtype)
                    for number, (type, dtype) in enumerate(zip(rows.types, rows.dtypes, strict=True))
                    for address in pair
                ]
                [precedes] = emit_computation(f, comparator, arguments)
                takes_right = (precedes & (j < high)) | (i >= middle)
                winner = f.select(takes_right, j, i)
                f.store(f.load(record, source, winner * record.lanes), destination, place * record.lanes)
                right.set(j + takes_right.to(S64))
                left.set(i + (~takes_right).to(S64))
            first.set(high)

    def merge(f: Builder, space: Value, level: Value, start: Value, stop: Value) -> None:
        name = f.unit.shared_function(write_merges, [POINTER, POINTER, S64, S64, S64], None, write_merges)
        source, destination = (f.address(space, ((level + n) & 1) * offsets[1]) for n in (0, 1))
        f.call(name, None, source, destination, start, stop, 1 << level)

    def sort_part(frame: Frame, space: Value, row: Value, part: Value) -> None:
        f = frame.f
        with loop_over_part(f, part, 1 << inner_levels, length) as position:
            address = f.address(space, position * record_bytes)
            f.store(position, address)
            for number, field in fields.items():
                element = f.load(rows.types[number], frame.operands[number], rows.offset(row, position))
                f.store(element, f.address(address, field))
        if inner_levels:
            with f.loop(0, inner_levels) as level:
                merge(f, space, level, *part_bounds(f, part, 1 << inner_levels, length))

    def merge_parts(level: int, frame: Frame, space: Value, _: Value, part: Value) -> None:
        f = frame.f
        merge(f, space, f.constant(S64, level), *part_bounds(f, part, 2 << level, length))

    def permute(frame: Frame, space: Value, row: Value, part: Value) -> None:
        f = frame.f
        with loop_over_part(f, part, 1 << inner_levels, length) as place:
            position = f.load(S64, f.address(space, offsets[levels % 2]), place * record.lanes)
            rows.move(frame, row, position, place)

    parts = ceiling(length, 1 << inner_levels)
    steps = [
        Step(sort_part, parts, (3 + 15 * inner_levels) * length),
        *(
            Step(partial(merge_parts, n), ceiling(length, 2 << n), 15 * length)
            for n in range(inner_levels, levels)
        ),
        Step(permute, parts, 4 * length),
    ]
    return run_steps(steps, rows.count, layout, share_rows)
