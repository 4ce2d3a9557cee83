"""Loops in place of the operations whose function of scalars cannot be made elementwise.

Such a function holds a loop, an array or an effect. It is called once for each pair of elements, so these
forms are slow, and they exist only so that every valid program runs.
"""

import math
from collections.abc import Sequence

import numpy as np

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.control import call, map_elements, repeat
from fusel.hlo.build.formula import Term, where
from fusel.hlo.build.indexing import flatten, gather, positions, read_at, scatter_operands, write_at
from fusel.hlo.build.operand import Operand
from fusel.hlo.build.padding import pad_for_window
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.ops.checks import other_axes, pick
from fusel.hlo.shape import Shape
from fusel.passes.flatten import nest
from fusel.passes.inline import is_elementwise
from fusel.passes.rewrite import rule


@rule(ops.MAP)
def map_in_a_loop(b: Builder, instruction: Instruction) -> Instruction:
    def step(b: Builder, index: Instruction, state: list[Instruction]) -> list[Instruction]:
        [value] = call(b, instruction.called[0], [read_at(b, x, index) for x in state[1:]])
        return [write_at(b, state[0], index, value)]

    shape = instruction.array
    state = [flatten(b, x) for x in (b.full(shape, 0), *instruction.operands)]
    return b.reshape(repeat(b, shape.element_count, state, step)[0], shape.dims)


def _accumulate(
    b: Builder,
    instruction: Instruction,
    totals: Sequence[Instruction],
    targets: Instruction,
    updates: Sequence[Instruction],
) -> Instruction:
    """Combine each update in turn into the element of `totals` at its target, unless that is negative."""
    count = len(totals)

    def step(b: Builder, index: Instruction, state: list[Instruction]) -> list[Instruction]:
        target, *values = (read_at(b, x, index) for x in state[count:])
        old = [read_at(b, total, target) for total in state[:count]]
        new = call(b, instruction.called[0], old + values)
        wanted = (Term(b, target) >= 0).instruction
        return [write_at(b, state[n], target, b.select(wanted, new[n], old[n])) for n in range(count)]

    state = [flatten(b, x) for x in (*totals, targets, *updates)]
    results = repeat(b, targets.array.element_count, state, step)[:count]
    return nest(b, instruction.shape, (b.reshape(x, totals[0].array.dims) for x in results))


@rule(ops.REDUCE)
def reduce_in_a_loop(b: Builder, instruction: Instruction[at.Dimensions]) -> Instruction | None:
    if is_elementwise(instruction.called[0]):
        return None
    count, dims = len(instruction.operands) // 2, instruction.shape.leaves[0].dims
    arrays, initials = instruction.operands[:count], instruction.operands[count:]
    kept = other_axes(arrays[0].array.rank, instruction.attrs.dimensions)
    targets = b.broadcast(positions(b, dims), arrays[0].array.dims, kept)
    return _accumulate(b, instruction, [b.broadcast(x, dims) for x in initials], targets, arrays)


@rule(ops.REDUCE_WINDOW)
def reduce_gathered_windows(b: Builder, instruction: Instruction[at.Window]) -> Instruction | None:
    if is_elementwise(instruction.called[0]):
        return None
    count, window = len(instruction.operands) // 2, instruction.attrs.window
    initials, counts = instruction.operands[count:], instruction.shape.leaves[0].dims
    if not math.prod(counts):
        return nest(b, instruction.shape, (b.broadcast(x, counts) for x in initials))
    arrays = [pad_for_window(b, instruction.operands[n], initials[n], window) for n in range(count)]
    for axis, geometry in reversed(list(enumerate(window))):  # Each becomes a window's number and an offset.
        grid = Shape(DType.S64, (counts[axis], geometry.size))
        indices = (
            Operand(b, b.iota(grid, 0)) * geometry.stride + Term(b, b.iota(grid, 1)) * geometry.rhs_dilate
        )
        arrays = [gather(Operand(b, x), indices, axis).instruction for x in arrays]
    offsets = at.Dimensions(tuple(range(1, 2 * len(window), 2)))
    return b.emit(ops.REDUCE, *arrays, *initials, attrs=offsets, called=instruction.called)


@rule(ops.SCATTER)
def scatter_in_a_loop(b: Builder, instruction: Instruction[at.Scatter]) -> Instruction | None:
    if is_elementwise(instruction.called[0]):
        return None
    (arrays, indices, updates), attrs = scatter_operands(instruction), instruction.attrs
    dims, update_dims = arrays[0].array.dims, updates[0].array.dims
    if 0 in dims + update_dims:
        return nest(b, instruction.shape, iter(arrays))
    dropped, kept = (
        attrs.inserted_window_dims + attrs.input_batching_dims,
        iter(pick(update_dims, attrs.update_window_dims)),
    )
    sizes = tuple(1 if axis in dropped else next(kept) for axis in range(len(dims)))
    # The gather with the same numbers reads the very elements that the scatter writes.
    reading = at.Gather(
        attrs.update_window_dims,
        attrs.inserted_window_dims,
        attrs.scatter_dims_to_operand_dims,
        attrs.index_vector_dim,
        sizes,
        attrs.input_batching_dims,
        attrs.scatter_indices_batching_dims,
    )
    targets = Term(b, b.emit(ops.GATHER, positions(b, dims), indices, attrs=reading))
    batch = other_axes(len(update_dims), attrs.update_window_dims)
    last_starts = [dims[axis] - sizes[axis] for axis in attrs.scatter_dims_to_operand_dims]
    fits = b.broadcast(_windows_fit(b, indices, attrs.index_vector_dim, last_starts), update_dims, batch)
    ordered = [
        b.transpose(x, batch + attrs.update_window_dims)
        for x in (where(Term(b, fits), targets, -1).instruction, *updates)
    ]
    return _accumulate(b, instruction, arrays, ordered[0], ordered[1:])


def _windows_fit(
    b: Builder, indices: Instruction, vector_axis: int, last_starts: Sequence[int]
) -> Instruction:
    dims = indices.array.dims if vector_axis < indices.array.rank else (*indices.array.dims, 1)
    starts = Term(b, b.reshape(indices, dims)).to(DType.S64)
    limits = Term(b, b.broadcast(b.constant(np.array(last_starts, np.int64)), dims, (vector_axis,)))
    fits = (starts >= 0) & (starts <= limits)
    return b.reduce(fits.instruction, b.full(Shape(DType.PRED), True), (vector_axis,), ops.AND)


@rule(ops.SORT)
def sort_by_network(b: Builder, instruction: Instruction[at.Sort]) -> Instruction | None:
    """A bitonic network in which every exchange points the same way, so that any length works."""
    [comparator], [axis] = instruction.called, instruction.attrs.dimensions
    if is_elementwise(comparator):
        return None
    shape = instruction.operands[0].array.with_dtype(DType.S64)
    length = shape.dims[axis]
    levels = range(max(length - 1, 0).bit_length())
    masks = [
        mask for level in levels for mask in ((2 << level) - 1, *(1 << bit for bit in reversed(range(level))))
    ]

    def exchange(b: Builder, index: Instruction, state: list[Instruction]) -> list[Instruction]:
        place = Operand(b, b.iota(shape.with_dims((length,)), 0))
        partner = place ^ Term(b, b.broadcast(read_at(b, state[-1], index), (length,)))
        partner = where(partner < length, partner, place)
        mine = [Operand(b, x) for x in state[:-1]]
        theirs = [gather(x, partner, axis) for x in mine]
        is_first = Term(b, b.broadcast((place < partner).instruction, shape.dims, (axis,)))
        keep = _precedes(b, comparator, mine, theirs).equals(is_first)
        return [where(keep, x, y).instruction for x, y in zip(mine, theirs, strict=True)]

    state = [*instruction.operands, b.iota(shape, axis), b.constant(np.array(masks, np.int64))]
    return nest(b, instruction.shape, iter(repeat(b, len(masks), state, exchange)))


def _precedes(b: Builder, comparator: Computation, xs: Sequence[Term], ys: Sequence[Term]) -> Term:
    """The last array of each side holds the original positions, which break ties."""
    pairs = list(zip(xs[:-1], ys[:-1], strict=True))
    before = map_elements(b, comparator, *(x for pair in pairs for x in pair))
    after = map_elements(b, comparator, *(x for pair in pairs for x in pair[::-1]))
    return where(before.equals(after), xs[-1] < ys[-1], before)


RULES = (map_in_a_loop, reduce_in_a_loop, reduce_gathered_windows, scatter_in_a_loop, sort_by_network)
