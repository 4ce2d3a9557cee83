"""Patterns that several expansions build: counted loops, calls and elementwise application."""

from collections.abc import Callable, Sequence

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.build.formula import Term
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.shape import Dims, Shape

INDEX = Shape(DType.S64)
# Given a builder, the iteration's number and the state, gives the new values of a prefix of the state.
Step = Callable[[Builder, Instruction, list[Instruction]], Sequence[Instruction]]


def repeat(b: Builder, count: int, state: Sequence[Instruction], step: Step) -> list[Instruction]:
    """The state after `count` steps. Whatever a step reads has to be part of it."""
    if count == 0:
        return list(state)

    def condition(inner: Builder, packed: Instruction) -> Instruction:
        return (Term(inner, inner.element(packed, 0)) < count).instruction

    def body(inner: Builder, packed: Instruction) -> Instruction:
        inner.metadata = b.metadata
        index, *old = inner.unpack(packed)
        new = step(inner, index, old)
        return inner.pack([(Term(inner, index) + 1).instruction, *new, *old[len(new) :]])

    initial = b.pack([b.full(INDEX, 0), *state])
    called = [build_computation(part.__name__, [initial.shape], part) for part in (condition, body)]
    return b.unpack(b.emit(ops.WHILE, initial, called=called))[1:]


def call(b: Builder, computation: Computation, arguments: Sequence[Instruction]) -> list[Instruction]:
    """The elements of the computation's result."""
    return b.unpack(b.emit(ops.CALL, *arguments, called=[computation]))


def map_elements(b: Builder, function: Computation, *arrays: Term) -> Term:
    """Apply a function of scalars to each element."""
    axes = at.Dimensions(tuple(range(arrays[0].instruction.array.rank)))
    return Term(b, b.emit(ops.MAP, *(x.instruction for x in arrays), attrs=axes, called=[function]))


def sum_function(dtype: DType) -> Computation:
    return build_computation("add", [Shape(dtype)] * 2, lambda b, x, y: b.emit(ops.ADD, x, y))


def prefix_sums(b: Builder, x: Instruction, axis: int) -> Instruction:
    size = max(x.array.dims[axis], 1)
    window = [at.WindowAxis(1)] * x.array.rank
    window[axis] = at.WindowAxis(size, pad_low=size - 1)
    zero, add = b.full(Shape(x.array.dtype), 0), sum_function(x.array.dtype)
    return b.emit(ops.REDUCE_WINDOW, x, zero, attrs=at.Window(tuple(window)), called=[add])


def flatten(b: Builder, x: Instruction) -> Instruction:
    return b.reshape(x, (x.array.element_count,))


def positions(b: Builder, dims: Dims, dtype: DType = DType.S64) -> Instruction:
    """Each element's row-major position."""
    return b.reshape(b.iota(Shape(dtype, (Shape(dtype, dims).element_count,)), 0), dims)


def _starts(b: Builder, rank: int, axis: int, index: Instruction) -> list[Instruction]:
    zero = b.full(index.array, 0)
    return [index if each == axis else zero for each in range(rank)]


def read_at(b: Builder, x: Instruction, index: Instruction, axis: int = 0) -> Instruction:
    """x[..., index, ...]"""
    before, after = x.array.dims[:axis], x.array.dims[axis + 1 :]
    attrs = at.DynamicSlice((*before, 1, *after))
    piece = b.emit(ops.DYNAMIC_SLICE, x, *_starts(b, x.array.rank, axis, index), attrs=attrs)
    return b.reshape(piece, before + after)


def write_at(
    b: Builder, x: Instruction, index: Instruction, value: Instruction, axis: int = 0
) -> Instruction:
    """x with x[..., index, ...] = value"""
    piece = b.reshape(value, (*x.array.dims[:axis], 1, *x.array.dims[axis + 1 :]))
    return b.emit(ops.DYNAMIC_UPDATE_SLICE, x, piece, *_starts(b, x.array.rank, axis, index))


def take(b: Builder, x: Instruction, indices: Instruction, axis: int = 0) -> Instruction:
    """NumPy's take, with the indices clamped."""
    rank, index_rank = x.array.rank, indices.array.rank
    attrs = at.Gather(
        offset_dims=(*range(axis), *range(axis + index_rank, rank - 1 + index_rank)),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        index_vector_dim=index_rank,
        slice_sizes=(*x.array.dims[:axis], 1, *x.array.dims[axis + 1 :]),
    )
    return b.emit(ops.GATHER, x, indices, attrs=attrs)


def scatter_rows(
    b: Builder, x: Instruction, rows: Instruction, updates: Instruction, combine: Computation
) -> Instruction:
    """x with x[rows[i]] = combine(x[rows[i]], updates[i]) for each i in turn; other rows are dropped."""
    attrs = at.Scatter(
        update_window_dims=tuple(range(rows.array.rank, updates.array.rank)),
        inserted_window_dims=(0,),
        scatter_dims_to_operand_dims=(0,),
        index_vector_dim=rows.array.rank,
    )
    return b.emit(ops.SCATTER, x, rows, updates, attrs=attrs, called=[combine])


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
    low, high = [axis.pad_low for axis in window], [axis.pad_high for axis in window]
    return b.pad(x, fill, low, high, [axis.lhs_dilate - 1 for axis in window])
