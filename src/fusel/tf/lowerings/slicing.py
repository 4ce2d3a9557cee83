"""Slice, and the family of StridedSlice, which is Python's indexing spelt as vectors and bit masks.

The bounds are listed as compile-time constants, since the attributes do not tell `x[i]` from `x[i, :j]`.
But an index that does not decide the shape may vary all the same, as in a loop. It is then clamped to the
axis, as in XLA, where a constant one that is out of range is an error.
"""

from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class _Selection:
    """The elements of an array that an index expression picks."""

    ranges: list[range]  # One for each axis of the array.
    varying: dict[int, Operand]  # For some axes, an index known only at run time; their range is range(1).
    dims: Dims  # The result's.

    @property
    def ascending(self) -> list[range]:
        return [range(0) if not r else r if r.step > 0 else r[::-1] for r in self.ranges]

    @property
    def reversed_axes(self) -> list[int]:
        return [axis for axis, r in enumerate(self.ranges) if r.step < 0]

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
    skipped = len(dims) - (len(steps) - len(ellipsis | new_axis))
    require(skipped >= 0, f"there are too many indices for the shape {list(dims)}")
    ranges: list[range] = []
    varying: dict[int, Operand] = {}
    result: list[int] = []
    # Without an ellipsis there is one after the last entry.
    for entry in range(len(steps) + (not ellipsis)):
        axis = len(ranges)
        if entry in ellipsis or entry == len(steps):
            ranges += map(range, dims[axis : axis + skipped])
            result += dims[axis : axis + skipped]
        elif entry in new_axis:
            result.append(1)
        elif entry not in shrink:
            start = None if entry in open_begin else s.integers(begin)[entry]
            stop = None if entry in open_end else s.integers(end)[entry]
            ranges.append(range(dims[axis])[start : stop : steps[entry]])
            result.append(len(ranges[-1]))
        elif s.value_if_known(begin) is None:
            require(dims[axis], f"axis {axis} of the shape {list(dims)} has no element to pick")
            index = begin.slice_axis(0, entry, entry + 1).reshape([]).to(DType.S64)
            varying[axis] = where(index < 0, index + dims[axis], index)
            ranges.append(range(1))
        else:
            at_index = s.integers(begin)[entry]
            fits = -dims[axis] <= at_index < dims[axis]
            require(fits, f"the index {at_index} is out of range for axis {axis} of the shape {list(dims)}")
            ranges.append(range(at_index % dims[axis], at_index % dims[axis] + 1))
    return _Selection(ranges, varying, tuple(result))


def _strided_slice(s: Site, x: Operand, begin: Operand, end: Operand, strides: Operand) -> Operand:
    selection = _select(s, x.dims, begin, end, strides)
    if selection.varying:
        sizes = tuple(1 if axis in selection.varying else size for axis, size in enumerate(x.dims))
        x = s.operation(
            ops.DYNAMIC_SLICE, x, *selection.starts(s, [0] * x.rank), attrs=at.DynamicSlice(sizes)
        )
    ranges = selection.ascending
    x = x.slice([r.start for r in ranges], [r[-1] + 1 if r else 0 for r in ranges], [r.step for r in ranges])
    return x.reverse(selection.reversed_axes).reshape(selection.dims)


def _assign(s: Site, x: Operand, begin: Operand, end: Operand, strides: Operand, value: Operand) -> Operand:
    selection = _select(s, x.dims, begin, end, strides)
    ranges = selection.ascending
    value = value.broadcast(selection.dims).reshape(map(len, ranges)).reverse(selection.reversed_axes)
    if not value.size:
        return x
    starts = selection.starts(s, [r.start for r in ranges])
    gaps, none = [r.step - 1 if len(r) > 1 else 0 for r in ranges], [0] * x.rank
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
    ranges = selection.ascending
    high = [size - r[-1] - 1 for size, r in zip(dims, ranges, strict=True)]
    dy = dy.reshape(map(len, ranges)).reverse(selection.reversed_axes)
    return dy.pad(0, [r.start for r in ranges], high, [r.step - 1 if len(r) > 1 else 0 for r in ranges])


def _slice(s: Site, x: Operand, begin: Operand, size: Operand) -> Operand:
    """A size of -1 reaches to the end. Without one, a loop may vary the start."""
    sizes = s.integers(size, x.rank)
    if -1 not in sizes and s.value_if_known(begin) is None:
        return s.operation(
            ops.DYNAMIC_SLICE, x, *begin.of_dims([x.rank]).unstack(0), attrs=at.DynamicSlice(sizes)
        )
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
