"""A gather or scatter with one index vector is a dynamic slice or update."""

from fusel.hlo import ops
from fusel.hlo.attributes import Direction, DynamicSlice, Gather, Scatter
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.indexing import scatter_operands, starts_at
from fusel.hlo.build.operand import Operand
from fusel.hlo.dtype import DType, integer_limits
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Dims, Shape
from fusel.passes.algebra.shapes import squeezed
from fusel.passes.expand.scalar_functions import vectorize
from fusel.passes.inline import is_elementwise
from fusel.passes.rewrite import rule


def _is_one_vector(indices: Instruction, vector_axis: int) -> bool:
    shape = indices.array
    return not shape.dtype.is_narrow and all(n == 1 for a, n in enumerate(shape.dims) if a != vector_axis)


def _unpacked(b: Builder, indices: Instruction, axes: Dims, rank: int) -> list[Instruction]:
    """One scalar for each axis of the operand; the vector holds those of `axes`."""
    components = Operand(b, indices).reshape([len(axes)]).unstack(0)
    return starts_at(b, rank, {axis: x.instruction for axis, x in zip(axes, components, strict=True)})


@rule(ops.GATHER)
def gather_one_slice(b: Builder, gather: Instruction) -> Instruction | None:
    """gather(x, [i, j]) -> dynamic-slice(x, i, j). Both clamp."""
    attrs: Gather = gather.attrs
    x, indices = gather.operands
    if not _is_one_vector(indices, attrs.index_vector_dim):
        return None
    starts = _unpacked(b, indices, attrs.start_index_map, x.array.rank)
    window = b.emit(ops.DYNAMIC_SLICE, x, *starts, attrs=DynamicSlice(attrs.slice_sizes))
    return b.reshape(window, gather.array.dims)


@rule(ops.SCATTER)
def scatter_one_window(b: Builder, scatter: Instruction) -> Instruction | None:
    """scatter(x, [i, j], u) -> dynamic-update-slice(x, f(dynamic-slice(x, i, j), u), i, j)

    A scatter skips a window that is out of bounds, so then the clamped update writes back what was there.
    """
    attrs: Scatter = scatter.attrs
    targets, indices, updates = scatter_operands(scatter)
    if not _is_one_vector(indices, attrs.index_vector_dim) or not is_elementwise(scatter.called[0]):
        return None
    dims = targets[0].array.dims
    window_sizes = (updates[0].array.dims[axis] for axis in attrs.update_window_dims)
    unit_axes = attrs.inserted_window_dims + attrs.input_batching_dims
    window = tuple(1 if axis in unit_axes else next(window_sizes) for axis in range(len(dims)))
    small = squeezed(window)

    starts = _unpacked(b, indices, attrs.scatter_dims_to_operand_dims, len(dims))
    fits = b.full(Shape(DType.PRED), True)
    for axis in attrs.scatter_dims_to_operand_dims:
        start = starts[axis]
        last = min(dims[axis] - window[axis], integer_limits(start.array.dtype)[1])
        for direction, bound in (Direction.GE, 0), (Direction.LE, last):
            fits = b.emit(ops.AND, fits, b.compare(start, direction, b.full(start.array, bound)))

    olds = [
        b.reshape(b.emit(ops.DYNAMIC_SLICE, x, *starts, attrs=DynamicSlice(window)), small) for x in targets
    ]
    news = vectorize(b, scatter.called[0], olds + [b.reshape(update, small) for update in updates])
    results = []
    for target, old, new in zip(targets, olds, b.unpack(news), strict=True):
        written = b.reshape(b.select(b.broadcast(fits, small), new, old), window)
        results.append(b.emit(ops.DYNAMIC_UPDATE_SLICE, target, written, *starts))
    return results[0] if isinstance(scatter.shape, Shape) else b.pack(results)


RULES = (gather_one_slice, scatter_one_window)
