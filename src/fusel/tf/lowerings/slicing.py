"""Slice, and the family of StridedSlice, which is Python's indexing spelt as vectors and bit masks.

An index that decides no shape may vary, and is then checked at run time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.formula import where
from fusel.hlo.build.operand import Operand, require
from fusel.hlo.dtype import DType
from fusel.hlo.ops.checks import INTEGERS
from fusel.hlo.shape import Dims
from fusel.tf.lowerings.definition import Lowering
from fusel.tf.lowerings.site import Site

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def bounded_entries(attrs: Mapping[str, Any], count: int, is_end: bool) -> list[int]:
    """The entries of `begin`, or of `end`, that decide the result's shape."""
    masks = [attrs.get(name, 0) for name in (_MASKS[is_end], *_MASKS[2:])]
    return [n for n in range(count) if not any(isinstance(mask, int) and mask >> n & 1 for mask in masks)]


class _Span(NamedTuple):
    """The elements picked along one axis, in rising order. Unlike a `range`, it takes sizes that vary."""

    start: int
    length: int
    step: int = 1
    is_reversed: bool = False

    @staticmethod
    def of(size: int, start: int | None, stop: int | None, step: int) -> "_Span":
        is_reversed, (low, high) = step < 0, (stop, start) if step < 0 else (start, stop)

        def edge(bound: int) -> int:
            return min(max((bound + size if bound < 0 else bound) + is_reversed, 0), size)

        low, high = 0 if low is None else edge(low), size if high is None else edge(high)
        if high <= low:
            return _Span(0, 0)
        length = (high - low - 1) // abs(step) + 1
        return _Span(high - 1 + (length - 1) * step if is_reversed else low, length, abs(step), is_reversed)

    @property
    def limit(self) -> int:
        return self.start + (self.length - 1) * self.step + 1

    @property
    def gap(self) -> int:
        return self.step - 1 if self.step > 1 and self.length > 1 else 0


@dataclass(frozen=True)
class _Selection:
    """The elements of an array that an index expression picks."""

    spans: list[_Span]  # One for each axis of the array.
    varying: dict[int, Operand]  # For some axes, an index known only at run time; their span is the first.
    dims: Dims  # The result's.

    @property
    def reversed_axes(self) -> list[int]:
        return [axis for axis, r in enumerate(self.spans) if r.is_reversed]

    def starts(self, s: Site, fixed: Sequence[int]) -> list[Operand]:
        return [self.varying.get(axis) or s.array(start, DType.S64) for axis, start in enumerate(fixed)]


def _select(s: Site, dims: Dims, begin: Operand, end: Operand, strides: Operand) -> _Selection:
    steps = s.integers(strides.of_rank(1))
    begin.of_types(INTEGERS).of_dims(strides.dims)
    end.of_dims(strides.dims)
    open_begin, open_end, ellipsis, new_axis, shrink = (
        {entry for entry in range(len(steps)) if s.attr(name, int) >> entry & 1} for name in _MASKS
    )
    require(len(ellipsis) <= 1, "there is more than one ellipsis")
    require(
        all(steps[entry] or entry in ellipsis | new_axis for entry in range(len(steps))), "a stride is zero"
    )
    require(
        all(steps[entry] > 0 for entry in shrink - ellipsis - new_axis),
        "a single index has a negative stride",
    )
    skipped = len(dims) - (len(steps) - len(ellipsis | new_axis))
    require(skipped >= 0, f"there are too many indices for the shape {list(dims)}")
    spans: list[_Span] = []
    varying: dict[int, Operand] = {}
    result: list[int] = []
    # Without an ellipsis there is one after the last entry.
    for entry in range(len(steps) + (not ellipsis)):
        axis = len(spans)
        if entry in ellipsis or entry == len(steps):
            spans += [_Span(0, size) for size in dims[axis : axis + skipped]]
            result += dims[axis : axis + skipped]
        elif entry in new_axis:
            result.append(1)
        elif entry not in shrink:
            start = None if entry in open_begin else s.entry(begin, entry)
            stop = None if entry in open_end else s.entry(end, entry)
            spans.append(_Span.of(dims[axis], start, stop, steps[entry]))
            result.append(spans[-1].length)
        elif (at_index := s.entry_if_known(begin, entry)) is None:
            require(dims[axis], f"axis {axis} of the shape {list(dims)} has no element to pick")
            index = begin.slice_axis(0, entry, entry + 1).reshape([]).to(DType.S64)
            is_outside = (index < -dims[axis]) | (index >= dims[axis])
            s.refuse(is_outside, f"the index {{}} is out of range for axis {axis}", index)
            varying[axis] = where(index < 0, index + dims[axis], index)
            spans.append(_Span(0, 1))
        else:
            fits = -dims[axis] <= at_index < dims[axis]
            require(fits, f"the index {at_index} is out of range for axis {axis} of the shape {list(dims)}")
            spans.append(_Span(at_index + dims[axis] if at_index < 0 else at_index, 1))
    return _Selection(spans, varying, tuple(result))


def _strided_slice(s: Site, x: Operand, begin: Operand, end: Operand, strides: Operand) -> Operand:
    selection = _select(s, x.dims, begin, end, strides)
    if selection.varying:
        sizes = tuple(1 if axis in selection.varying else size for axis, size in enumerate(x.dims))
        x = s.operation(
            ops.DYNAMIC_SLICE, x, *selection.starts(s, [0] * x.rank), attrs=at.DynamicSlice(sizes)
        )
    spans = selection.spans
    x = x.slice([r.start for r in spans], [r.limit for r in spans], [r.step for r in spans])
    return x.reverse(selection.reversed_axes).reshape(selection.dims)


def _assign(s: Site, x: Operand, begin: Operand, end: Operand, strides: Operand, value: Operand) -> Operand:
    selection = _select(s, x.dims, begin, end, strides)
    spans = selection.spans
    value = value.broadcast(selection.dims).reshape(r.length for r in spans).reverse(selection.reversed_axes)
    if not value.size:
        return x
    starts = selection.starts(s, [r.start for r in spans])
    gaps, none = [r.gap for r in spans], [0] * x.rank
    if any(gaps):
        is_new = s.array(True, DType.PRED).broadcast(value.dims).pad(False, none, none, gaps)
        old = s.operation(ops.DYNAMIC_SLICE, x, *starts, attrs=at.DynamicSlice(is_new.dims))
        value = where(is_new, value.pad(0, none, none, gaps), old)
    return s.operation(ops.DYNAMIC_UPDATE_SLICE, x, value, *starts, attrs=None)


def _gradient(
    s: Site, shape: Operand, begin: Operand, end: Operand, strides: Operand, dy: Operand
) -> Operand:
    dims = s.sizes(shape)
    selection = _select(s, dims, begin, end, strides)
    dy.of_dims(selection.dims)
    if selection.varying or not dy.size:
        return _assign(s, s.zeros(dy.dtype, dims), begin, end, strides, dy)
    spans = selection.spans
    high = [size - r.limit for size, r in zip(dims, spans, strict=True)]
    dy = dy.reshape(r.length for r in spans).reverse(selection.reversed_axes)
    return dy.pad(0, [r.start for r in spans], high, [r.gap for r in spans])


def _slice(s: Site, x: Operand, begin: Operand, size: Operand) -> Operand:
    """A size of -1 reaches to the end. Without one, a loop may vary the start."""
    sizes = s.integers(size, x.rank)
    if -1 not in sizes and s.value_if_known(begin) is None:
        pairs = zip(begin.of_dims([x.rank]).unstack(0), x.dims, sizes, strict=True)
        offsets = [s.in_range(start, length - taken + 1, "start") for start, length, taken in pairs]
        return s.operation(ops.DYNAMIC_SLICE, x, *offsets, attrs=at.DynamicSlice(sizes))
    starts = s.integers(begin, x.rank)
    return x.slice(starts, [n if m == -1 else i + m for i, m, n in zip(starts, sizes, x.dims, strict=True)])


_NO_MASKS = dict.fromkeys(_MASKS, 0)

LOWERINGS = {
    "ResourceStridedSliceAssign": Lowering(_assign, (1, 2, 3), _NO_MASKS, 0, variables=(0,), writes=(0,)),
    "Slice": Lowering(_slice, (1, 2)),
    "StridedSlice": Lowering(_strided_slice, (1, 2, 3), _NO_MASKS),
    "StridedSliceGrad": Lowering(_gradient, (0, 1, 2, 3), _NO_MASKS),
    "TensorStridedSliceUpdate": Lowering(_assign, (1, 2, 3), _NO_MASKS),
}
