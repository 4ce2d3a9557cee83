"""Makes the padding of convolutions and windows an operation of its own, and removes dilation.

Their inner loops then have no edges to test, and fusion decides whether the padded array is worth storing.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusel.analysis.prefix_scans import is_prefix_scan
from fusel.hlo import ops
from fusel.hlo.attributes import Convolution, Gather, Window, WindowAxis
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.padding import pad_for_window
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Shape
from fusel.loops.sizes import ceiling
from fusel.passes.rewrite import rule


@dataclass(frozen=True)
class _Run:
    """Neighbouring places in a dilated axis's period that read the same elements, with different taps."""

    window: WindowAxis  # Of no size where no tap meets an element.
    taps: tuple[range, ...]  # For each place.


@rule(ops.CONVOLUTION)
def split_transposed_convolution(b: Builder, convolution: Instruction[Convolution]) -> Instruction | None:
    """convolution(x dilated, k) -> convolution(x, the taps of k that meet x), with the phases as features

    The products with the zeros between the elements of x are not computed at all. An axis has few runs of
    phases, whatever its stride, and each combination of them is one convolution.
    """
    (x, kernel), attrs, shape = convolution.operands, convolution.attrs, convolution.array
    if all(axis.lhs_dilate == 1 for axis in attrs.window):
        return None
    lengths = [x.array.dims[axis] for axis in attrs.lhs[2:]]
    by_axis = list(map(_runs, attrs.window, lengths, (shape.dims[axis] for axis in attrs.out[2:])))
    periods = {
        axis: sum(len(run.taps) for run in runs) for axis, runs in zip(attrs.out[2:], by_axis, strict=True)
    }
    counts = [ceiling(dim, periods.get(axis, 1)) for axis, dim in enumerate(shape.dims)]
    widest = [
        WindowAxis(
            1, pad_low=max(r.window.pad_low for r in runs), pad_high=max(r.window.pad_high for r in runs)
        )
        for runs in by_axis
    ]
    padded = _pad_spatially(b, x, attrs, widest)

    def convolve(runs: Sequence[_Run]) -> Instruction:
        """Each axis of the result is followed by one for its phases."""
        phases = {axis: len(run.taps) for axis, run in zip(attrs.out[2:], runs, strict=True)}
        dims = [size for axis, count in enumerate(counts) for size in (count, phases.get(axis, 1))]
        if not all(run.window.size for run in runs):
            return b.full(shape.with_dims(tuple(dims)), 0)
        image = padded
        for axis, run, most, length in zip(attrs.lhs[2:], runs, widest, lengths, strict=True):
            stop = most.pad_low + length + run.window.pad_high
            image = b.slice_axis(image, axis, most.pad_low - run.window.pad_low, stop)
        feature, groups = attrs.out[1], attrs.feature_group_count * attrs.batch_group_count
        features = (groups, *phases.values(), counts[feature] // groups)
        plain = b.emit(
            ops.CONVOLUTION,
            image,
            _taps_as_features(b, kernel, attrs, runs, groups),
            attrs=replace(attrs, window=_unpadded(tuple(run.window for run in runs))),
            shape=shape.with_dims((*counts[:feature], math.prod(features), *counts[feature + 1 :])),
        )
        split = b.reshape(plain, (*counts[:feature], *features, *counts[feature + 1 :]))
        order = []
        for axis in range(shape.rank):
            own = axis + (len(features) - 1) * (axis > feature)
            order += [own, feature + len(features) - 1] if axis == feature else [own]
            order += [feature + 1 + attrs.out[2:].index(axis)] if axis in phases else []
        return b.reshape(b.transpose(split, order), dims)

    def join(chosen: tuple[_Run, ...]) -> Instruction:
        if (number := len(chosen)) == len(by_axis):
            return convolve(chosen)
        return b.concatenate([join((*chosen, run)) for run in by_axis[number]], 2 * attrs.out[2 + number] + 1)

    whole = b.reshape(join(()), [count * periods.get(axis, 1) for axis, count in enumerate(counts)])
    return b.slice(whole, (0,) * shape.rank, shape.dims)


def _runs(axis: WindowAxis, length: int, result_length: int) -> list[_Run]:
    """Tap t of result r meets an element where lhs_dilate divides r * stride + t * rhs_dilate - pad_low."""
    step = axis.lhs_dilate
    period, tap_step = step // math.gcd(step, axis.stride), step // math.gcd(step, axis.rhs_dilate)
    stride, dilation = axis.stride * period // step, axis.rhs_dilate * tap_step // step
    firsts = {tap * axis.rhs_dilate % step: tap for tap in range(min(tap_step, axis.size))}

    def read(phase: int) -> tuple[WindowAxis, range]:
        corner = phase * axis.stride - axis.pad_low
        if (first := firsts.get(-corner % step)) is None:
            return WindowAxis(0), range(0)
        taps, start = range(first, axis.size, tap_step), (corner + first * axis.rhs_dilate) // step
        stop = start + (ceiling(result_length, period) - 1) * stride + (len(taps) - 1) * dilation + 1
        return WindowAxis(
            len(taps), stride, pad_low=-start, pad_high=stop - length, rhs_dilate=dilation
        ), taps

    phases = itertools.groupby(map(read, range(min(period, result_length))), key=lambda phase: phase[0])
    return [_Run(window, tuple(taps for _, taps in run)) for window, run in phases]


def _taps_as_features(
    b: Builder, kernel: Instruction, attrs: Convolution, runs: Sequence[_Run], groups: int
) -> Instruction:
    """The kernel of one combination of runs. Its features count groups, then phases, then old features."""
    kernel = b.reverse(
        kernel, [n for n, w in zip(attrs.rhs[2:], attrs.window, strict=True) if w.rhs_reversal]
    )
    if all(len(run.taps) == 1 for run in runs):
        for axis, (taps,) in zip(attrs.rhs[2:], (run.taps for run in runs), strict=True):
            kernel = b.slice_axis(kernel, axis, taps.start, taps.stop, taps.step)
        return kernel
    # One gather, which fusion stores: the convolution then sees a single long axis of features.
    feature, dims, count = attrs.rhs[0], kernel.array.dims, len(runs)
    grid = np.indices([run.window.size for run in runs] + [len(run.taps) for run in runs])
    table = np.stack(
        [np.array(run.taps, np.int32)[grid[count + n], grid[n]] for n, run in enumerate(runs)], -1
    )
    spatial = sorted(range(count), key=attrs.rhs[2:].__getitem__)
    before = sum(axis < feature for axis in attrs.rhs[2:])
    table = table.transpose(*spatial[:before], *range(count, 2 * count), *spatial[before:], 2 * count)
    split = (*dims[:feature], groups, dims[feature] // groups, *dims[feature + 1 :])
    mapped = tuple(axis + (axis > feature) for axis in attrs.rhs[2:])
    gather = Gather(
        offset_dims=tuple(n + count * (n > feature) for n in range(len(split)) if n not in mapped),
        collapsed_slice_dims=tuple(sorted(mapped)),
        start_index_map=mapped,
        index_vector_dim=2 * count,
        slice_sizes=tuple(1 if axis in mapped else dim for axis, dim in enumerate(split)),
    )
    picked = b.emit(
        ops.GATHER, b.reshape(kernel, split), b.constant(np.ascontiguousarray(table)), attrs=gather
    )
    sizes = {axis: run.window.size for axis, run in zip(attrs.rhs[2:], runs, strict=True)}
    sizes[feature] = dims[feature] * math.prod(len(run.taps) for run in runs)
    return b.reshape(picked, [sizes.get(axis, dim) for axis, dim in enumerate(dims)])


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
