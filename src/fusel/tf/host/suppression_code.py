"""Greedy non-max suppression as one native function, for any number of boxes.

Candidates wait in a heap, and each is compared only with the boxes kept before it, so the work follows the
number of results. With a soft threshold, a candidate whose score has fallen goes back into the heap.
"""

import ctypes
from collections.abc import Callable
from functools import cache

from fusel.compiler.store.cache import cached_object
from fusel.loops.math.exponential import exp
from fusel.native.backend import Library
from fusel.native.builder import Builder
from fusel.native.target import Target, host_target
from fusel.native.types import F32, POINTER, S32, S64
from fusel.native.unit import Unit
from fusel.native.value import Value

_NAME = "fusel_suppress"
# The boxes, the floats from one class's boxes to the next's, whether they are a matrix of overlaps instead,
# the scores by class, the numbers of classes and of boxes, the most to keep, the threshold of overlap, that
# of the score, -1 / 2 sigma or 0, scratch of two words for each box, and the kept boxes' numbers by class.
_PARAMETERS = (POINTER, S64, S64, POINTER, S64, S64, S64, F32, F32, F32, POINTER, POINTER)
_C_TYPES = {POINTER: ctypes.c_void_p, S64: ctypes.c_int64, F32: ctypes.c_float}
_LOW_HALF = 2**32 - 1


@cache
def suppressor() -> Callable[..., None]:
    """It lowers the scores in place, and leaves the numbers beyond those of the kept boxes as they were."""
    code = Library([cached_object(_NAME, host_target(), _text)], [_NAME])
    function = ctypes.CFUNCTYPE(None, *map(_C_TYPES.__getitem__, _PARAMETERS))(code.address(_NAME))
    function.code = code  # type: ignore[attr-defined]  # It lives as long as its handle does.
    return function


def _text(target: Target) -> str:
    unit = Unit(target)
    _write(unit.define(_NAME, _PARAMETERS, is_exported=True))
    return unit.text()


def _key(f: Builder, score: Value, box: Value) -> Value:
    """Greater for a greater score, and among equals for an earlier box."""
    bits = (score + 0.0).bitcast(S32)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(S64) << 32 | _LOW_HALF - box


def _sink(f: Builder, heap: Value, size: Value, start: Value, key: Value) -> None:
    place = f.variable(start)
    with f.forever() as loop:
        left = place.get() * 2 + 1
        loop.exit_if(left >= size)
        right = f.minimum(left + 1, size - 1)
        first, second = f.load(S64, heap, left), f.load(S64, heap, right)
        loop.exit_if(f.maximum(first, second) < key)
        f.store(f.maximum(first, second), heap, place.get())
        place.set(f.select(second > first, right, left))
    f.store(key, heap, place.get())


def _overlap(f: Builder, boxes: Value, first: Value, second: Value) -> Value:
    """The intersection over the union. A box is any two opposite corners."""

    def extent(box: Value, axis: int) -> tuple[Value, Value]:
        one, other = (f.load(F32, boxes, box * 4 + axis + corner) for corner in (0, 2))
        return f.minimum(one, other), f.maximum(one, other)

    lengths = []
    for axis in range(2):
        (low, high), (other_low, other_high) = extent(first, axis), extent(second, axis)
        shared = f.maximum(f.minimum(high, other_high) - f.maximum(low, other_low), 0.0)
        lengths.append((high - low, other_high - other_low, shared))
    area, other_area, shared = (height * width for height, width in zip(*lengths, strict=True))
    return f.select((area <= 0.0) | (other_area <= 0.0), 0.0, shared / (area + other_area - shared))


def _write(f: Builder) -> None:
    all_boxes, pitch, is_matrix, all_scores, classes, count, most, limit, least, scale, heap, all_kept = (
        f.parameters
    )
    compared = f.address(heap, count, S64)  # How many of the kept boxes each candidate has met.
    with f.loop(0, classes) as number:
        boxes, scores = f.address(all_boxes, number * pitch, F32), f.address(all_scores, number * count, F32)
        kept = f.address(all_kept, number * most, S32)
        size, kept_count = f.variable(f.constant(S64, 0)), f.variable(f.constant(S64, 0))
        with f.loop(0, count) as box, f.when((score := f.load(F32, scores, box)) > least):
            f.store(_key(f, score, box), heap, size.get())
            f.store(f.constant(S64, 0), compared, box)
            size.set(size.get() + 1)
        with f.loop((size.get() >> 1) - 1, -1, -1) as place:
            _sink(f, heap, size.get(), place, f.load(S64, heap, place))
        with f.forever() as picking:
            picking.exit_if(size.get().eq(0) | kept_count.get().eq(most))
            box = _LOW_HALF - (f.load(S64, heap, 0) & _LOW_HALF)
            before, met = f.load(F32, scores, box), f.load(S64, compared, box)
            after, rank = f.variable(before), f.variable(kept_count.get())
            with f.forever() as comparing:
                comparing.exit_if(rank.get().eq(met) | ~(after.get() > least))
                rank.set(rank.get() - 1)
                other, overlap = f.load(S32, kept, rank.get()).to(S64), f.variable(before)
                for is_given in f.branches(is_matrix.ne(0)):
                    overlap.set(
                        f.load(F32, boxes, box * count + other)
                        if is_given
                        else _overlap(f, boxes, box, other)
                    )
                for is_soft in f.branches(scale < 0.0):
                    x, score = overlap.get(), after.get()
                    after.set(
                        score * exp(scale * x * x) if is_soft else f.select(x > limit, float("-inf"), score)
                    )
            f.store(after.get(), scores, box)
            f.store(kept_count.get(), compared, box)
            with f.when(after.get().eq(before)):
                f.store(box.to(S32), kept, kept_count.get())
                kept_count.set(kept_count.get() + 1)
            stays = after.get().ne(before) & (after.get() > least)
            last = f.load(S64, heap, size.get() - 1)
            size.set(size.get() - f.select(stays, f.constant(S64, 0), 1))
            _sink(f, heap, size.get(), f.constant(S64, 0), f.select(stays, _key(f, after.get(), box), last))
