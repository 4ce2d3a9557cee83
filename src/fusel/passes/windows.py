"""Makes the padding of convolutions and windows an operation of its own, and removes dilation.

Their inner loops then have no edges to test, and fusion decides whether the padded array is worth storing.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from fusel.analysis.prefix_scans import is_prefix_scan
from fusel.hlo import ops
from fusel.hlo.attributes import Convolution, Window, WindowAxis
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.padding import interleave, pad_for_window
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Shape
from fusel.passes.rewrite import rule

_MOST_PHASES = 16


@rule(ops.CONVOLUTION)
def split_transposed_convolution(b: Builder, convolution: Instruction[Convolution]) -> Instruction | None:
    """convolution(x dilated, k) -> interleave(convolution(x, the taps of k that meet x) for each phase)

    The products with the zeros between the elements of x are not computed at all.
    """
    (x, kernel), attrs, shape = convolution.operands, convolution.attrs, convolution.array
    steps = [axis.lhs_dilate for axis in attrs.window]
    is_plain = all(
        a.lhs_dilate == 1 or (a.stride, a.rhs_dilate, a.rhs_reversal) == (1, 1, False) for a in attrs.window
    )
    if not 1 < math.prod(steps) <= _MOST_PHASES or not is_plain:
        return None
    counts = [-(-shape.dims[axis] // step) for axis, step in zip(attrs.out[2:], steps, strict=True)]
    lengths = [x.array.dims[axis] for axis in attrs.lhs[2:]]
    by_axis = [_phases(*each) for each in zip(attrs.window, lengths, counts, strict=True)]
    widest = [
        WindowAxis(1, pad_low=max(w.pad_low for _, w in phases), pad_high=max(w.pad_high for _, w in phases))
        for phases in by_axis
    ]
    padded = _pad_spatially(b, x, attrs, widest)
    dims = tuple(
        dict(zip(attrs.out[2:], counts, strict=True)).get(n, dim) for n, dim in enumerate(shape.dims)
    )
    parts = []
    spatial = sorted(range(len(steps)), key=attrs.out[2:].__getitem__)  # As the result has them.
    for chosen in itertools.product(*(by_axis[n] for n in spatial)):
        phase = [chosen[spatial.index(n)] for n in range(len(steps))]
        if any(window.size == 0 for _, window in phase):
            parts.append(b.full(shape.with_dims(dims), 0))
            continue
        image, taps = padded, kernel
        for n, ((first, window), most) in enumerate(zip(phase, widest, strict=True)):
            stop = most.pad_low + lengths[n] + window.pad_high
            image = b.slice_axis(image, attrs.lhs[2 + n], most.pad_low - window.pad_low, stop)
            taps = b.slice_axis(taps, attrs.rhs[2 + n], first, attrs.window[n].size, steps[n])
        plain = replace(attrs, window=_unpadded(tuple(window for _, window in phase)))
        parts.append(b.emit(ops.CONVOLUTION, image, taps, attrs=plain, shape=shape.with_dims(dims)))
    periods = dict(zip(attrs.out[2:], steps, strict=True))
    return b.slice(
        interleave(b, parts, [periods.get(n, 1) for n in range(shape.rank)]), (0,) * shape.rank, shape.dims
    )


def _phases(axis: WindowAxis, length: int, count: int) -> list[tuple[int, WindowAxis]]:
    """For each place in the dilation's period, the first tap and the window that give `count` results."""
    step = axis.lhs_dilate
    if step == 1:
        return [(0, axis)]
    phases = []
    for phase in range(step):
        first = (axis.pad_low - phase) % step
        taps, low = len(range(first, axis.size, step)), (axis.pad_low - phase - first) // step
        phases.append((first, WindowAxis(taps, pad_low=low, pad_high=count + taps - 1 - length - low)))
    return phases


@rule(ops.CONVOLUTION)
def pad_before_convolving(b: Builder, convolution: Instruction[Convolution]) -> Instruction | None:
    """convolution(x, k), padded or dilated -> convolution(pad(x, 0), k)"""
    (x, kernel), attrs = convolution.operands, convolution.attrs
    if attrs.window == _unpadded(attrs.window):
        return None
    padded = _pad_spatially(b, x, attrs, attrs.window)
    attrs = replace(attrs, window=_unpadded(attrs.window))
    return b.emit(ops.CONVOLUTION, padded, kernel, attrs=attrs, shape=convolution.shape)


@rule(ops.REDUCE_WINDOW)
def pad_before_reducing(b: Builder, reduction: Instruction[Window]) -> Instruction | None:
    """reduce-window(x, z), padded or dilated -> reduce-window(pad(x, z), z), unless it is a prefix scan"""
    window, count = reduction.attrs.window, len(reduction.operands) // 2
    if window == _unpadded(window) or is_prefix_scan(reduction):
        return None
    arrays, initial = reduction.operands[:count], reduction.operands[count:]
    padded = [pad_for_window(b, x, fill, window) for x, fill in zip(arrays, initial, strict=True)]
    return b.emit(
        ops.REDUCE_WINDOW, *padded, *initial, attrs=Window(_unpadded(window)), called=reduction.called
    )


def _unpadded(window: tuple[WindowAxis, ...]) -> tuple[WindowAxis, ...]:
    return tuple(replace(axis, pad_low=0, pad_high=0, lhs_dilate=1) for axis in window)


def _pad_spatially(
    b: Builder, x: Instruction, attrs: Convolution, window: Sequence[WindowAxis]
) -> Instruction:
    by_axis = dict(zip(attrs.lhs[2:], window, strict=True))
    zero = b.full(Shape(x.array.dtype), 0)
    return pad_for_window(b, x, zero, [by_axis.get(axis, WindowAxis(1)) for axis in range(x.array.rank)])


RULES = (split_transposed_convolution, pad_before_convolving, pad_before_reducing)
