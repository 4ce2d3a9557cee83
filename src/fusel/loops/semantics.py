"""Each instruction as a function of an index.

The functions are generators: one yields `(operand, index)` for each element it needs, is sent that element's
node, and returns its own. Lowering answers with real nodes; fusion only listens to the questions. Neither
recurses, so chains may be of any length.
"""

import math
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import numpy as np

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.module import Instruction
from fusel.hlo.ops import OpDef
from fusel.hlo.shape import Shape
from fusel.index.expr import ZERO, Expr, Index, Variable, constant, delinearize, linearize
from fusel.loops import ir
from fusel.loops.integers import as_expr, fold_integers

Result = TypeVar("Result")
Request = tuple[Instruction, Index]
Asking = Generator[Request, ir.Node, Result]

# Up to these lengths a reduction is written out term by term, and fuses like an elementwise operation.
_SHORT_REDUCE, _SHORT_WINDOW = 4, 9


def answer(asking: Asking[Result], element: Callable[[Request], ir.Node]) -> Result:
    """Run a generator of this kind to its end."""
    try:
        request = next(asking)
        while True:
            request = asking.send(element(request))
    except StopIteration as done:
        result: Result = done.value
        return result


def is_function_of_index(instruction: Instruction) -> bool:
    """Whether one element can be computed on its own, without a loop."""
    op = instruction.op
    if op is ops.REDUCE or op is ops.REDUCE_WINDOW:
        most = _SHORT_REDUCE if op is ops.REDUCE else _SHORT_WINDOW
        return len(instruction.operands) == 2 and math.prod(reduced_extents(instruction)) <= most
    if op is ops.CONSTANT:
        return instruction.attrs.splat is not None
    return op.is_elementwise or op in _ELEMENTS


def reduced_extents(reduction: Instruction) -> list[int]:
    if reduction.op is ops.REDUCE:
        return [reduction.operands[0].array.dims[axis] for axis in sorted(reduction.attrs.dimensions)]
    return [axis.size for axis in reduction.attrs.window]


def reduced_index(reduction: Instruction, index: Index, inner: Sequence[Expr]) -> Index:
    """Where term `inner` of the result at `index` lies. Windows have been freed of padding by now."""
    if reduction.op is ops.REDUCE:
        kept, gone = iter(index), iter(inner)
        axes = range(reduction.operands[0].array.rank)
        return tuple(next(gone if axis in reduction.attrs.dimensions else kept) for axis in axes)
    return tuple(map(window_position, reduction.attrs.window, index, inner))


def address_in(shape: Shape, index: Sequence[Expr]) -> Expr:
    """Where an element is stored. Fusion gives a layout to some arrays that only stages touch."""
    order = shape.major_to_minor
    return linearize([index[axis] for axis in order], [shape.dims[axis] for axis in order])


def window_position(axis: at.WindowAxis, window: Expr, offset: Expr) -> Expr:
    return window * axis.stride + offset * axis.rhs_dilate


class Semantics:
    """The elements of one stage. It remembers which node defines each run-time index."""

    def __init__(self) -> None:
        self._starts: dict[tuple[ir.Node, int], ir.Start] = {}
        self._definitions: dict[Variable, ir.Start] = {}

    def element(self, instruction: Instruction, index: Index) -> Asking[ir.Node]:
        if instruction.op.is_elementwise and instruction.op not in _ELEMENTS:
            return _elementwise(instruction, index)
        return _ELEMENTS[instruction.op](self, instruction, index)

    def start(self, node: ir.Node, extent: int) -> Expr:
        """An integer node as an index, clamped into `range(extent)`."""
        if extent == 1:
            return ZERO
        if (known := as_expr(node)) is not None:
            return known.clamp(0, extent - 1)
        if (node, extent) not in self._starts:
            start = self._starts[node, extent] = ir.Start(node, Variable(extent))
            self._definitions[start.variable] = start
        return self._starts[node, extent].variable.expr

    def starts_in(self, expr: Expr) -> list[ir.Node]:
        found = [variable for variable in expr.variables if variable in self._definitions]
        return [self._definitions[variable] for variable in sorted(found, key=lambda v: v.serial)]

    def load(self, buffer: ir.Buffer, address: Expr) -> ir.Load:
        return ir.Load(buffer, address, self.starts_in(address))

    def store(self, buffer: ir.Buffer, address: Expr, value: ir.Node) -> ir.Store:
        return ir.Store(buffer, address, [value, *self.starts_in(address)])

    def choose(self, test: Expr, if_natural: ir.Node, if_negative: ir.Node) -> ir.Node:
        if test.low >= 0:
            return if_natural
        return ir.Choose(if_natural.dtype, [if_natural, if_negative, *self.starts_in(test)], test)


def _elementwise(instruction: Instruction, index: Index) -> Asking[ir.Node]:
    operands = []
    for operand in instruction.operands:
        operands.append((yield operand, index))
    return fold_integers(instruction, operands) or ir.Apply(instruction, operands)


def _moved(source: Callable[[Instruction, Index], Index]) -> "Rule":
    def element(_: Semantics, instruction: Instruction, index: Index) -> Asking[ir.Node]:
        return (yield instruction.operands[0], source(instruction, index))

    return element


def broadcast_index(instruction: Instruction[at.Dimensions], index: Index) -> Index:
    return tuple([index[axis] for axis in instruction.attrs.dimensions])


def _reshape(instruction: Instruction, index: Index) -> Index:
    dims, source = instruction.array.dims, instruction.operands[0].array.dims
    if [dim for dim in dims if dim != 1] == [dim for dim in source if dim != 1]:
        long = (position for position, dim in zip(index, dims, strict=True) if dim != 1)
        return tuple(ZERO if dim == 1 else next(long) for dim in source)
    return delinearize(linearize(index, dims), source)


def transposed_index(instruction: Instruction[at.Dimensions], index: Index) -> Index:
    return tuple(index[instruction.attrs.dimensions.index(axis)] for axis in range(len(index)))


def _slice(instruction: Instruction[at.Slice], index: Index) -> Index:
    attrs = instruction.attrs
    return tuple(i * step + start for i, step, start in zip(index, attrs.strides, attrs.starts, strict=True))


def _reverse(instruction: Instruction[at.Dimensions], index: Index) -> Index:
    flipped, dims = instruction.attrs.dimensions, instruction.array.dims
    return tuple(dims[axis] - 1 - i if axis in flipped else i for axis, i in enumerate(index))


def _constant(_: Semantics, instruction: Instruction, index: Index) -> Asking[ir.Node]:
    yield from ()
    return ir.Constant(instruction.attrs.splat)


def _iota(semantics: Semantics, instruction: Instruction[at.Iota], index: Index) -> Asking[ir.Node]:
    yield from ()
    position = index[instruction.attrs.iota_dimension]
    return ir.Position(instruction.array.dtype, semantics.starts_in(position), position)


def _pad(semantics: Semantics, instruction: Instruction[at.Padding], index: Index) -> Asking[ir.Node]:
    operand, attrs = instruction.operands[0], instruction.attrs
    fill = yield instruction.operands[1], ()
    tests, source = [], []
    for i, dim, low, interior in zip(index, operand.array.dims, attrs.low, attrs.interior, strict=True):
        step, last = interior + 1, (dim - 1) * (interior + 1)
        tests += [i - low, last - (i - low), (i - low) % step * -1]
        source.append((i - low).clamp(0, last) // step)
    if any(test.high < 0 for test in tests):
        return fill
    node = yield operand, tuple(source)
    for test in tests:
        node = semantics.choose(test, node, fill)
    return node


def _concatenate(
    semantics: Semantics, instruction: Instruction[at.Dimensions], index: Index
) -> Asking[ir.Node]:
    (axis,) = instruction.attrs.dimensions
    position, start, pieces = index[axis], 0, []
    for operand in instruction.operands:
        dim = operand.array.dims[axis]
        if start <= position.high and position.low < start + dim:
            within = (position - start).clamp(0, dim - 1)
            pieces.append((start, (yield operand, (*index[:axis], within, *index[axis + 1 :]))))
        start += dim
    while len(pieces) > 1:  # A balanced tree, so that cutting a loop at every edge is not quadratic.
        pairs = zip(pieces[::2], pieces[1::2], strict=False)
        joined = [(first, semantics.choose(position - edge, y, x)) for (first, x), (edge, y) in pairs]
        pieces = joined + pieces[2 * len(joined) :]
    return pieces[0][1]


def window_starts(
    semantics: Semantics, starts: Sequence[Instruction], dims: Sequence[int], sizes: Sequence[int]
) -> Asking[list[Expr]]:
    """Where a dynamic slice or update begins, moved so that all of it fits."""
    found = []
    for start, dim, size in zip(starts, dims, sizes, strict=True):
        found.append(semantics.start((yield start, ()), dim - size + 1))
    return found


def _dynamic_slice(semantics: Semantics, instruction: Instruction, index: Index) -> Asking[ir.Node]:
    operand, *starts = instruction.operands
    corner = yield from window_starts(semantics, starts, operand.array.dims, instruction.array.dims)
    return (yield operand, tuple(start + i for start, i in zip(corner, index, strict=True)))


def index_vector(
    indices: Instruction, batch: Sequence[Expr], vector_axis: int, length: int
) -> Asking[list[ir.Node]]:
    """The start indices that a gather or scatter holds at `batch`."""
    found = []
    for number in range(length):
        inside = (constant(number),) if vector_axis < indices.array.rank else ()
        found.append((yield indices, (*batch[:vector_axis], *inside, *batch[vector_axis:])))
    return found


def window_index(
    rank: int,
    offsets: Sequence[Expr],
    collapsed: Sequence[int],
    batched: dict[int, int],
    batch: Sequence[Expr],
    vector_axis: int,
) -> list[Expr]:
    """A gather's or scatter's operand index, less its starts. `batched` maps to axes of the indices."""
    rest = iter(offsets)
    return [
        batch[batched[axis] - (batched[axis] > vector_axis)]
        if axis in batched
        else ZERO
        if axis in collapsed
        else next(rest)
        for axis in range(rank)
    ]


def _gather(semantics: Semantics, instruction: Instruction[at.Gather], index: Index) -> Asking[ir.Node]:
    (operand, indices), attrs = instruction.operands, instruction.attrs
    dims, vector_axis = operand.array.dims, attrs.index_vector_dim
    batch = [i for axis, i in enumerate(index) if axis not in attrs.offset_dims]
    batched = dict(zip(attrs.operand_batching_dims, attrs.start_indices_batching_dims, strict=True))
    offsets = [index[axis] for axis in attrs.offset_dims]
    source = window_index(len(dims), offsets, attrs.collapsed_slice_dims, batched, batch, vector_axis)
    starts = yield from index_vector(indices, batch, vector_axis, len(attrs.start_index_map))
    for axis, start in zip(attrs.start_index_map, starts, strict=True):
        source[axis] += semantics.start(start, dims[axis] - max(1, attrs.slice_sizes[axis]) + 1)
    return (yield operand, tuple(source))


def _short_reduction(_: Semantics, instruction: Instruction, index: Index) -> Asking[ir.Node]:
    operand, initial = instruction.operands
    total = yield initial, ()
    for inner in np.ndindex(*reduced_extents(instruction)):
        term = yield operand, reduced_index(instruction, index, [constant(i) for i in inner])
        total = ir.Combine(instruction.called[0], 0, [total, term])
    return total


Rule = Callable[[Semantics, Instruction, Index], Asking[ir.Node]]
_ELEMENTS: dict[OpDef, Rule] = {
    ops.BROADCAST: _moved(broadcast_index),
    ops.COPY: _moved(lambda _, index: index),
    ops.RESHAPE: _moved(_reshape),
    ops.REVERSE: _moved(_reverse),
    ops.SLICE: _moved(_slice),
    ops.TRANSPOSE: _moved(transposed_index),
    ops.CONCATENATE: _concatenate,
    ops.CONSTANT: _constant,
    ops.DYNAMIC_SLICE: _dynamic_slice,
    ops.GATHER: _gather,
    ops.IOTA: _iota,
    ops.PAD: _pad,
    ops.REDUCE: _short_reduction,
    ops.REDUCE_WINDOW: _short_reduction,
}
