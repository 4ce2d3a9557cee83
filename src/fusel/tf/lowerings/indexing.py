"""Gathers, scatters and segment reductions.

Indices are not checked at run time. As in XLA, a gather clamps one that is out of range and a scatter
drops its update, where TensorFlow's CPU kernels would fail.
"""

import math
import operator
from collections.abc import Callable

import ml_dtypes
import numpy as np

from fusel.hlo import ops
from fusel.hlo.build.formula import where
from fusel.hlo.build.indexing import gather, gather_nd, overwrite, scatter_nd, scatter_rows
from fusel.hlo.build.operand import Combine, Operand, concatenate, neutral_element, require
from fusel.hlo.dtype import DType
from fusel.hlo.ops.checks import INTEGERS, other_axes
from fusel.hlo.ops.definition import OpDef
from fusel.tf.lowerings.definition import Lowering
from fusel.tf.lowerings.site import Site, axis_of

_COMBINES: dict[str, Combine] = {
    "Add": operator.add,
    "Max": Operand.maximum,
    "Min": Operand.minimum,
    "Sub": operator.sub,
    "Update": overwrite,
}
_REDUCTIONS = {"Max": ops.MAXIMUM, "Min": ops.MINIMUM, "Prod": ops.MULTIPLY, "Sum": ops.ADD}


def reduce_segments(data: Operand, ids: Operand, count: int, op: OpDef = ops.ADD) -> Operand:
    """An empty segment holds the neutral element, or the finite number nearest to it."""
    require(data.dims[: ids.rank] == ids.dims, f"the shape of {data} must start with that of the ids {ids}")
    initial = neutral_element(op, data.dtype)
    if math.isinf(initial):
        initial = math.copysign(ml_dtypes.finfo(data.dtype.numpy).max, initial)
    wide = data.widened()
    empty = wide.like(initial).broadcast((count, *data.dims[ids.rank :]))
    return scatter_rows(empty, ids, wide, lambda x, y: x.apply(op, y)).to(data.dtype)


def _gather_along(s: Site, x: Operand, indices: Operand, along: Operand | None = None) -> Operand:
    """Without an axis, along the first after the batch axes."""
    batch_rank = s.attr("batch_dims", int)
    batch_rank += indices.rank * (batch_rank < 0)
    require(0 <= batch_rank <= indices.rank, f"batch_dims is out of range for the indices {indices}")
    axis = 0 if along is None else axis_of(s.integer(along), x.rank)
    return gather(x, indices, axis_of(axis or batch_rank, x.rank), batch_rank)


def _one_hot(s: Site, indices: Operand, depth: Operand, on: Operand, off: Operand) -> Operand:
    axis, [count] = axis_of(s.attr("axis", int), indices.rank + 1), s.sizes(depth, 1)
    # The indices may be of a type too small to count to the depth.
    indices = indices.of_types(INTEGERS).to(DType.S32 if indices.dtype.bits < 32 else indices.dtype)
    spread = indices.spread(
        (*indices.dims[:axis], count, *indices.dims[axis:]), other_axes(indices.rank + 1, (axis,))
    )
    return where(spread.equals(spread.positions(axis, spread.dtype)), on.of_rank(0), off.of_rank(0))


def _reverse_sequence(s: Site, x: Operand, lengths: Operand) -> Operand:
    batch_axis, time_axis = (axis_of(s.attr(name, int), x.rank) for name in ("batch_dim", "seq_dim"))
    require(batch_axis != time_axis, "batch_dim and seq_dim must differ")
    x = x.move_axis(batch_axis, 0)
    time_axis += time_axis < batch_axis
    times, ends = s.arange(x.dims[time_axis], lengths.dtype), lengths.of_dims(x.dims[:1]).insert_axis(1)
    return gather(x, where(times < ends, ends - 1 - times, times), time_axis, 1).move_axis(0, batch_axis)


def _invert_permutation(s: Site, x: Operand) -> Operand:
    return scatter_rows(x.of_rank(1).filled(0), x, x.positions(0, x.dtype), overwrite)


def _stitch(s: Site, *inputs: Operand) -> Operand:
    """Rows that no index names are zero."""
    count = len(inputs) // 2
    require(count and len(inputs) % 2 == 0, "takes as many arrays of data as of indices")
    indices, data = inputs[:count], inputs[count:]
    row = data[0].dims[indices[0].rank :]
    rows = [x.of_dims(i.dims + row).reshape((i.size, *row)) for i, x in zip(indices, data, strict=True)]
    targets = concatenate([i.reshape([i.size]) for i in indices], 0)
    numbers = s.integers(targets)
    require(min(numbers, default=0) >= 0, "an index is negative")
    empty = s.zeros(data[0].dtype, (max(numbers, default=-1) + 1, *row))
    return scatter_rows(empty, targets, concatenate(rows, 0), overwrite)


def _sparse_to_dense(s: Site, indices: Operand, shape: Operand, values: Operand, default: Operand) -> Operand:
    dims = s.sizes(shape)
    indices = indices.reshape((*indices.of_rank(0, 2).dims, 1, 1)[:2])
    indices.of_dims((indices.dims[0], len(dims)))
    return scatter_nd(
        default.of_rank(0).broadcast(dims), indices, values.broadcast(indices.dims[:1]), overwrite
    )


def _count_bins(s: Site, values: Operand, size: Operand, weights: Operand, is_binary: bool) -> Operand:
    """For each row of a matrix. Without weights, each value counts as one."""
    [count] = s.sizes(size, 1)
    terms = (
        weights.reshape(values.dims)
        if weights.size and not is_binary
        else weights.like(1).broadcast(values.dims)
    )
    indices = concatenate([x.insert_axis(2) for x in (values.positions(0, values.dtype), values)], 2)
    empty = s.zeros(weights.dtype, (values.dims[0], count))
    return scatter_nd(empty, indices, terms, overwrite if is_binary else operator.add)


def _bincount(s: Site, values: Operand, size: Operand, weights: Operand) -> Operand:
    return _count_bins(s, values.reshape((1, values.size)), size, weights, False).unstack(0)[0]


def _dense_bincount(s: Site, values: Operand, size: Operand, weights: Operand) -> Operand:
    rows = values if values.of_rank(0, 2).rank == 2 else values.reshape((1, values.size))
    bins = _count_bins(s, rows, size, weights, s.flag("binary_output"))
    return bins if values.rank == 2 else bins.unstack(0)[0]


def _segments(op: OpDef) -> Lowering:
    return Lowering(lambda s, data, ids, count: reduce_segments(data, ids, s.sizes(count, 1)[0], op), (2,))


def _count_sorted_segments(s: Site, ids: Operand) -> int:
    """The ids decide the result's shape, so they have to be constants."""
    numbers = np.array(s.integers(ids.of_rank(1)))
    require((np.diff(numbers, prepend=0) >= 0).all(), "the segment ids must be sorted and not negative")
    return int(numbers.max(initial=-1)) + 1 if numbers.size else 0


def _segment_sizes(s: Site, ids: Operand, count: int, data: Operand) -> Operand:
    """Shaped to broadcast against the reduced `data`."""
    sizes = reduce_segments(s.array(1, DType.S32).broadcast(ids.dims), ids, count)
    return sizes.reshape((count, *(1,) * (data.rank - 1)))


def _sorted_segments(op: OpDef) -> Lowering:
    def build(s: Site, data: Operand, ids: Operand) -> Operand:
        count = _count_sorted_segments(s, ids)
        reduced = reduce_segments(data, ids, count, op)
        is_extreme = op is ops.MAXIMUM or op is ops.MINIMUM
        return where(_segment_sizes(s, ids, count, data) > 0, reduced, 0) if is_extreme else reduced

    return Lowering(build, (1,))


def _scaled(s: Site, rows: Operand, ids: Operand, kind: str) -> Operand:
    """Each segment's row, divided as its Sum, Mean or SqrtN is."""
    if kind == "Sum":
        return rows
    sizes = _segment_sizes(s, ids, rows.of_rank(1, math.inf).dims[0], rows).maximum(1).to(rows.dtype)
    return rows / (sizes if kind == "Mean" else sizes.sqrt())


def _segment_mean(s: Site, data: Operand, ids: Operand) -> Operand:
    return _scaled(s, reduce_segments(data, ids, _count_sorted_segments(s, ids)), ids, "Mean")


def _sparse_segments(kind: str) -> dict[str, Lowering]:
    """Segments of the rows that `indices` picks, as in an embedding bag."""

    def pooled(s: Site, data: Operand, indices: Operand, ids: Operand, count: int) -> Operand:
        rows = gather(data.of_rank(1, math.inf), indices.of_rank(1), 0)
        return _scaled(s, reduce_segments(rows, ids.of_dims(indices.dims), count), ids, kind)

    def gradient(s: Site, dy: Operand, indices: Operand, ids: Operand, count: Operand) -> Operand:
        rows = gather(_scaled(s, dy.of_rank(1, math.inf), ids.of_rank(1), kind), ids, 0)
        return reduce_segments(rows, indices.of_dims(ids.dims), s.sizes(count, 1)[0])

    return {
        f"SparseSegment{kind}": Lowering(
            lambda s, data, indices, ids: pooled(s, data, indices, ids, _count_sorted_segments(s, ids)), (2,)
        ),
        f"SparseSegment{kind}Grad": Lowering(gradient, (3,)),
        f"SparseSegment{kind}WithNumSegments": Lowering(
            lambda s, data, indices, ids, count: pooled(s, data, indices, ids, s.sizes(count, 1)[0]), (3,)
        ),
    }


def _sparse_product(s: Site, indices: Operand, values: Operand, shape: Operand, dense: Operand) -> Operand:
    """The left matrix is given by the positions and values of its entries."""
    rows, columns = indices.of_dims((values.of_rank(1).size, 2)).unstack(1)
    height, width = s.sizes(shape, 2)
    if s.flag("adjoint_a"):
        rows, columns, height, width, values = columns, rows, width, height, values.conjugate()
    if s.flag("adjoint_b"):
        dense = dense.transpose((1, 0)).conjugate()
    require(dense.of_rank(2).dims[0] == width, f"a matrix of {width} columns cannot multiply {dense}")
    return reduce_segments(gather(dense, columns, 0) * values.insert_axis(1), rows, height)


def _scatter(
    scatter: Callable[[Operand, Operand, Operand, Combine], Operand], combine: Combine, in_variable: bool
) -> Lowering:
    def build(s: Site, x: Operand, indices: Operand, updates: Operand) -> Operand:
        return scatter(x, indices, updates, combine)

    return Lowering(build, outputs=0, variables=(0,), writes=(0,)) if in_variable else Lowering(build)


def _scatter_into_zeros(s: Site, indices: Operand, updates: Operand, shape: Operand) -> Operand:
    return scatter_nd(s.zeros(updates.dtype, s.sizes(shape)), indices, updates, operator.add)


_UNBATCHED = {"batch_dims": 0}

LOWERINGS = {
    "Bincount": Lowering(_bincount, (1,)),
    "DenseBincount": Lowering(_dense_bincount, (1,), {"binary_output": False}),
    **dict.fromkeys(
        ("DynamicStitch", "ParallelDynamicStitch"),
        Lowering(_stitch, lambda attrs: range(count) if isinstance(count := attrs.get("N"), int) else ()),
    ),
    "Gather": Lowering(lambda s, x, indices: gather(x, indices, axis_of(0, x.rank))),
    "GatherNd": Lowering(lambda s, x, indices: gather_nd(x, indices)),
    "GatherV2": Lowering(lambda s, x, indices, axis: _gather_along(s, x, indices, axis), (2,), _UNBATCHED),
    "InvertPermutation": Lowering(_invert_permutation),
    "OneHot": Lowering(_one_hot, (1,), {"axis": -1}),
    "ResourceGather": Lowering(
        lambda s, x, indices: _gather_along(s, x, indices), (), _UNBATCHED, variables=(0,)
    ),
    "ResourceGatherNd": Lowering(lambda s, x, indices: gather_nd(x, indices), variables=(0,)),
    "ReverseSequence": Lowering(_reverse_sequence, defaults={"batch_dim": 0}),
    "ScatterNd": Lowering(_scatter_into_zeros, (2,)),
    "SegmentMean": Lowering(_segment_mean, (1,)),
    "SparseTensorDenseMatMul": Lowering(_sparse_product, (2,), {"adjoint_a": False, "adjoint_b": False}),
    "SparseToDense": Lowering(_sparse_to_dense, (1,)),
    **{f"Inplace{name}": _scatter(scatter_rows, _COMBINES[name], False) for name in ("Add", "Sub", "Update")},
    **{f"TensorScatter{name}": _scatter(scatter_nd, combine, False) for name, combine in _COMBINES.items()},
    **{
        f"ResourceScatterNd{name}": _scatter(scatter_nd, combine, True) for name, combine in _COMBINES.items()
    },
    **{
        f"ResourceScatter{name}": _scatter(scatter_rows, combine, True)
        for name, combine in (_COMBINES | {"Div": operator.truediv, "Mul": operator.mul}).items()
    },
    **{f"Segment{name}": _sorted_segments(op) for name, op in _REDUCTIONS.items()},
    **{f"Segment{name}V2": _segments(op) for name, op in _REDUCTIONS.items()},
    **{f"UnsortedSegment{name}": _segments(op) for name, op in _REDUCTIONS.items()},
    **_sparse_segments("Mean"),
    **_sparse_segments("SqrtN"),
    **_sparse_segments("Sum"),
}
