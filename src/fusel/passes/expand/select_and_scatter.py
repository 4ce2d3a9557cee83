"""select-and-scatter, the gradient of pooling.

Each window's elements are offered to `select` in row-major order, padding left out, and the source's
elements reach a result element in row-major order too.

Small windows need no scatter. One unrolled pass finds the number of each window's selected element.
A result element at q = j * stride + phase can then only be element phase + m * stride of window j - m,
so each phase is a short sum over m of shifted arrays, and the phases are interleaved.
"""

import math
from collections.abc import Sequence
from itertools import product

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.build.control import map_elements
from fusel.hlo.build.formula import Term, where
from fusel.hlo.build.indexing import positions, scatter_rows
from fusel.hlo.build.operand import Operand
from fusel.hlo.build.padding import interleave, pad_for_window
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.shape import Dims, Shape
from fusel.passes.rewrite import rule

_MOST_UNROLLED = 64  # Elements of a window, and phases.
_NONE = -1  # What a window selects if it covers only padding.
Window = Sequence[at.WindowAxis]


@rule(ops.SELECT_AND_SCATTER)
def expand_select_and_scatter(b: Builder, instruction: Instruction[at.Window]) -> Instruction:
    operand, source, initial = instruction.operands
    select, scatter = instruction.called
    window = instruction.attrs.window
    if not operand.array.element_count or not source.array.element_count:
        return b.broadcast(initial, operand.array.dims)
    if max(math.prod(a.size for a in window), math.prod(a.stride for a in window)) > _MOST_UNROLLED:
        flat = b.broadcast(initial, (operand.array.element_count,))
        targets = _select_by_reducing(b, operand, window, select)
        scattered = scatter_rows(Operand(b, flat), Operand(b, targets), Operand(b, source), scatter)
        return scattered.reshape(operand.array.dims).instruction
    selected = _select_unrolled(b, operand, window, select, source.array.dims)
    spread = _spread(b, selected, source, initial, window, scatter)
    return _remove_padding(b, spread, initial, window, operand.array.dims)


def _offsets(window: Window) -> list[Dims]:
    return list(product(*(range(0, axis.size * axis.rhs_dilate, axis.rhs_dilate) for axis in window)))


def _select_unrolled(
    b: Builder, operand: Instruction, window: Window, select: Computation, counts: Dims
) -> Instruction:
    """For each window, the number of the selected element among `_offsets`."""
    padded = pad_for_window(b, operand, b.full(Shape(operand.array.dtype), 0), window)
    has_padding = any(axis.pad_low > 0 or axis.pad_high > 0 or axis.lhs_dilate > 1 for axis in window)
    inside = b.full(operand.array.with_dtype(DType.PRED), True)
    inside = pad_for_window(b, inside, b.full(Shape(DType.PRED), False), window)

    def at_offset(x: Instruction, offset: Dims) -> Term:
        strides = [axis.stride for axis in window]
        limits = [o + (n - 1) * s + 1 for o, n, s in zip(offset, counts, strides, strict=True)]
        return Term(b, b.slice(x, offset, limits, strides))

    first, *others = _offsets(window)
    best, selected = at_offset(padded, first), Term(b, b.full(Shape(DType.S32, counts), 0))
    if has_padding:
        selected = where(at_offset(inside, first), selected, _NONE)
    for number, offset in enumerate(others, 1):
        candidate = at_offset(padded, offset)
        keep = map_elements(b, select, best, candidate)
        if has_padding:
            keep = (keep & (selected >= 0)) | ~at_offset(inside, offset)
        best, selected = where(keep, best, candidate), where(keep, selected, number)
    return selected.instruction


def _spread(
    b: Builder,
    selected: Instruction,
    source: Instruction,
    initial: Instruction,
    window: Window,
    scatter: Computation,
) -> Instruction:
    """The result over the padded operand, up to the end of the last stride that a window reaches."""
    strides = [axis.stride for axis in window]
    reach = [(axis.size - 1) * axis.rhs_dilate // axis.stride for axis in window]
    dims = [count + extra for count, extra in zip(source.array.dims, reach, strict=True)]
    none, zero = b.full(Shape(DType.S32), _NONE), b.full(Shape(source.array.dtype), 0)
    phases = dict.fromkeys(product(*map(range, strides)), Term(b, b.broadcast(initial, dims)))
    shifted: dict[Dims, tuple[Term, Term]] = {}
    # Later offsets belong to earlier windows.
    for number, offset in reversed(list(enumerate(_offsets(window)))):
        shift = tuple(o // stride for o, stride in zip(offset, strides, strict=True))
        phase = tuple(o % stride for o, stride in zip(offset, strides, strict=True))
        if shift not in shifted:
            rest = [extra - m for extra, m in zip(reach, shift, strict=True)]
            shifted[shift] = (
                Term(b, b.pad(selected, none, shift, rest)),
                Term(b, b.pad(source, zero, shift, rest)),
            )
        numbers, values = shifted[shift]
        phases[phase] = where(
            numbers.equals(number), map_elements(b, scatter, phases[phase], values), phases[phase]
        )
    return interleave(b, [phase.instruction for phase in phases.values()], strides)


def _remove_padding(b: Builder, x: Instruction, fill: Instruction, window: Window, dims: Dims) -> Instruction:
    """The inverse of `pad_for_window`; elements that `x` does not reach are `fill`."""
    starts = [max(axis.pad_low, 0) for axis in window]
    low = [max(-axis.pad_low, 0) for axis in window]
    steps = [axis.lhs_dilate for axis in window]
    limits = [start + (size - 1) * step + 1 for start, size, step in zip(starts, dims, steps, strict=True)]
    high = [max(limit - size - lo, 0) for limit, size, lo in zip(limits, x.array.dims, low, strict=True)]
    return b.slice(b.pad(x, fill, low, high), starts, limits, steps)


def _select_by_reducing(b: Builder, operand: Instruction, window: Window, select: Computation) -> Instruction:
    """For each window, the row-major position of the selected element in the operand."""
    index = Shape(DType.S32 if operand.array.element_count < 2**31 else DType.S64)
    value = Shape(operand.array.dtype)

    def choose(inner: Builder, *parameters: Instruction) -> Instruction:
        best, best_at, candidate, candidate_at = (Term(inner, x) for x in parameters)
        keep = (map_elements(inner, select, best, candidate) & (best_at >= 0)) | (candidate_at < 0)
        return inner.pack(
            [where(keep, best, candidate).instruction, where(keep, best_at, candidate_at).instruction]
        )

    reducer = build_computation("select", [value, index, value, index], choose)
    operands = operand, positions(b, operand.array.dims, index.dtype), b.full(value, 0), b.full(index, _NONE)
    return b.element(
        b.emit(ops.REDUCE_WINDOW, *operands, attrs=at.Window(tuple(window)), called=[reducer]), 1
    )
