"""Cuts a loop over a batch of independent members into chunks, each of which runs the whole loop.

The chunks are the trips of one independent loop, so they share their code. All have one size: the last one
repeats some members, and either skips them as it writes, or writes them where they are then left out.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusel.analysis.trip_count import is_transparent, state_index
from fusel.hlo import ops
from fusel.hlo.attributes import Direction
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.shape import Shape
from fusel.loops.machine import Multicore
from fusel.loops.sizes import ceiling
from fusel.passes.control.passing import regrow, seed_of, used_elements
from fusel.passes.parallel.axes import Batch
from fusel.passes.parallel.building import MOST_TRIPS, Values, blank, corner, independent_loop, number
from fusel.passes.parallel.independence import CoupledError, Cuts
from fusel.passes.parallel.regions import Region, slice_part
from fusel.passes.parallel.sizes import Choice, choose_size
from fusel.passes.parallel.slots import Trips, changing_elements, only_computes

_SMALL_RESULT_BYTES = 4096  # Up to this, a result is padded and then copied.
_MOST_GUESSES = 4  # At the axes of elements that have nothing to do with the first.


class Chunking(NamedTuple):
    choice: Choice
    region: Region
    in_place: list[int]  # Results to which each trip adds a row, and which chunks write directly.


def plan_chunks(loop: Instruction, machine: Multicore, runs_once: bool) -> Chunking | str:
    """The best way to cut the loop, or else the reason to leave it."""
    if not is_transparent(loop) or not all(map(only_computes, loop.called)):
        return "it has effects, or very many loops inside one another"
    shapes = loop.shape.leaves
    stacked = [k for k in changing_elements(loop) if _is_stacked(loop, k)]
    # Rows that are written again and again would pull their cache lines from core to core.
    trips = Trips(loop)
    direct = [k for k in stacked if trips.slot(k) or shapes[k].byte_size > machine.cache_bytes[1]]
    carried = sorted(changing_elements(loop), key=lambda k: (k in stacked, -shapes[k].byte_size))
    if not carried or any(not 0 < shape.element_count <= MOST_TRIPS // 2 for shape in shapes):
        return "it has no batch"
    options, reason = [], "it has no batch"
    for axis, count in enumerate(shapes[carried[0]].dims):
        try:
            if count > 1:
                region = Region(loop, _cut(loop, Batch(count), carried, axis))
                in_place = [k for k in direct if region.cuts.of(loop)[k] is not None]
                if choice := choose_size(region, in_place, machine, runs_once):
                    options.append(Chunking(choice, region, in_place))
                reason = "chunks of its batch would be no quicker"
        except CoupledError as error:
            reason = str(error) if reason == "it has no batch" else reason
    return min(options, key=lambda option: option.choice) if options else reason


def _is_stacked(loop: Instruction, k: int) -> bool:
    condition, body = loop.called
    update = body.root.operands[k]
    if update.op is not ops.DYNAMIC_UPDATE_SLICE or state_index(update.operands[0]) != k:
        return False
    readers = [x for each in (condition, body) for x in each.parameters[0].users if state_index(x) == k]
    is_alone = (
        len(readers) == len(readers[0].users) == len(update.users) == body.root.operands.count(update) == 1
    )
    is_wide = all(start.array.dtype.bits >= 32 for start in update.operands[2:])
    return is_alone and is_wide and update.operands[1].shape != update.shape


def _cut(loop: Instruction, batch: Batch, carried: list[int], axis: int) -> Cuts:
    shapes = loop.shape.leaves
    cuts = Cuts(loop, batch, tuple(axis if k == carried[0] else None for k in range(len(shapes))))

    def guesses() -> Iterator[tuple[int, int]]:
        for k in carried:
            yield from (
                (k, n)
                for n, dim in enumerate(shapes[k].dims)
                if dim == batch.count and cuts.of(loop)[k] is None
            )

    for _, (k, guess) in zip(range(_MOST_GUESSES), guesses(), strict=False):
        try:
            cuts = Cuts(
                loop, batch, tuple(guess if n == k else known for n, known in enumerate(cuts.of(loop)))
            )
        except CoupledError:
            continue
    return cuts


def emit_chunks(b: Builder, chunking: Chunking) -> Instruction:
    """What stands for the loop."""
    (_, size), region, in_place = chunking
    loop, cuts = region.control, region.cuts
    initial, axes, chunks = loop.operands[0].operands, cuts.of(loop), ceiling(cuts.batch.count, size)
    kept = [k for k in region.results if k in in_place or k in used_elements(loop)]
    seeds = {
        x: seed_of(x)
        for (k, _), (x, _) in zip(region.elements[0], region.inputs(), strict=True)
        if k not in in_place
    }
    passed = list(dict.fromkeys(seed for seed in seeds.values() if seed))
    layouts = {k: _Layout(initial[k].array, axes[k], cuts.batch.count, size, k in in_place) for k in kept}
    trips = Trips(loop)
    firsts = [
        layouts[k].spread(b, initial[k])
        if k in in_place and not trips.is_overwritten(k)
        else blank(b, layouts[k].shape)
        for k in kept
    ]

    def chunk(inner: Builder, counter: Instruction, inputs: Values, outputs: Values) -> Values:
        position = inner.emit(ops.MULTIPLY, counter, number(inner, size))
        given, results = dict(zip(passed, inputs, strict=True)), dict(zip(kept, outputs, strict=True))
        wholes = {x: regrow(inner, x, seed and given[seed]) for x, seed in seeds.items()}
        state = [
            results[k]
            if k in in_place
            else wholes[initial[k]]
            if axis is None
            else slice_part(inner, wholes[initial[k]], axis, position, size, cuts)
            for k, axis in region.elements[0]
        ]
        last = region.emit(inner, state, position, size, in_place)
        parts = {k: inner.element(last, region.results.index(k)) for k in kept}
        return [
            parts[k] if k in in_place else layouts[k].write(inner, results[k], parts[k], counter)
            for k in kept
        ]

    outputs = dict(zip(kept, independent_loop(b, "chunks", chunks, passed, firsts, chunk), strict=True))
    return b.pack(
        [layouts[k].gather(b, outputs[k]) if k in kept else first for k, first in enumerate(initial)]
    )


class _Layout:
    """A result as the chunks write it, each to its own part. One that is whole comes from every chunk."""

    def __init__(self, result: Shape, axis: int | None, count: int, size: int, is_in_place: bool) -> None:
        self.result, self.is_whole, self.axis = result, axis is None, axis or 0
        chunks, dims = ceiling(count, size), list(result.dims)
        if axis is None:
            dims, count, size = [1, *dims], 1, 1
        self.length = dims[self.axis] // count * size  # Of each part,
        self.end = dims[self.axis]  # of the result,
        self.last = (chunks - 1) * self.length  # and of all parts but the last.
        self.part = result.with_dims((*dims[: self.axis], self.length, *dims[self.axis + 1 :]))
        self.padded = result.with_dims((*dims[: self.axis], chunks * self.length, *dims[self.axis + 1 :]))
        is_padded = is_in_place or self.is_whole or result.byte_size <= _SMALL_RESULT_BYTES
        self.shape = self.padded if is_padded else result

    def write(self, b: Builder, array: Instruction, part: Instruction, chunk: Instruction) -> Instruction:
        def whole(inner: Builder, array: Instruction, part: Instruction, start: Instruction) -> Instruction:
            return inner.emit(
                ops.DYNAMIC_UPDATE_SLICE, array, part, *corner(inner, self.shape.rank, self.axis, start)
            )

        def tail(inner: Builder, array: Instruction, part: Instruction, start: Instruction) -> Instruction:
            repeated = self.last + self.length - self.end
            return whole(inner, array, inner.slice_axis(part, self.axis, repeated, self.length), start)

        operands = array, b.reshape(part, self.part.dims), b.emit(ops.MULTIPLY, chunk, number(b, self.length))
        if self.shape == self.padded:
            return whole(b, *operands)
        given, fits = b.pack(operands), b.compare(operands[2], Direction.LT, number(b, self.last))
        called = [_branch(write, given) for write in (whole, tail)]
        return b.element(b.emit(ops.CONDITIONAL, fits, given, given, called=called), 0)

    def spread(self, b: Builder, x: Instruction) -> Instruction:
        return self._joined(b, x, self.length)

    def gather(self, b: Builder, x: Instruction) -> Instruction:
        if self.is_whole:
            return b.reshape(b.slice_axis(x, 0, 0, 1), self.result.dims)
        return self._joined(b, x, self.end - self.last)

    def _joined(self, b: Builder, x: Instruction, tail: int) -> Instruction:
        """All but the last part, and then the `tail` at the end of `x`."""
        if self.shape == self.result:
            return x
        end = x.array.dims[self.axis]
        pieces = [b.slice_axis(x, self.axis, 0, self.last), b.slice_axis(x, self.axis, end - tail, end)]
        return b.concatenate(pieces, self.axis)


def _branch(write: Callable[..., Instruction], given: Instruction) -> Computation:
    return build_computation(write.__name__, [given.shape], lambda b, x: b.pack([write(b, *b.unpack(x))]))
