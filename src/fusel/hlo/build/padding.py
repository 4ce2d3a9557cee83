"""Padding for windows, and interleaving, which is padding with other arrays in the gaps."""

from collections.abc import Sequence

from fusel.hlo import attributes as at
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Instruction
from fusel.hlo.ops.windows import window_padding


def interleave(b: Builder, phases: list[Instruction], strides: Sequence[int]) -> Instruction:
    """result[j * strides + phase] = phases[phase][j], with the phases listed in row-major order."""
    dims = phases[0].array.dims
    # A strided axis gets an axis for the phase right behind it.
    split = [[size] + [1] * (stride > 1) for size, stride in zip(dims, strides, strict=True)]
    pieces = [b.reshape(phase, [size for group in split for size in group]) for phase in phases]
    for axis, stride in reversed(list(enumerate(strides))):
        phase_axis = sum(map(len, split[:axis])) + 1
        pieces = [b.concatenate(pieces[i : i + stride], phase_axis) for i in range(0, len(pieces), stride)]
    return b.reshape(pieces[0], [size * stride for size, stride in zip(dims, strides, strict=True)])


def pad_for_window(
    b: Builder, x: Instruction, fill: Instruction, window: Sequence[at.WindowAxis]
) -> Instruction:
    padding = window_padding(window)
    return b.pad(x, fill, padding.low, padding.high, padding.interior)
