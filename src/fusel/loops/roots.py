"""The loop nest of each kind of instruction that can end a stage, asking for elements as `semantics` does."""

from collections.abc import Callable, Sequence

import numpy as np

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.module import Instruction
from fusel.index.expr import Expr, Index, Variable, linearize
from fusel.loops import ir
from fusel.loops.semantics import (
    Asking,
    Semantics,
    address_in,
    index_vector,
    is_function_of_index,
    reduced_extents,
    reduced_index,
    transposed_index,
    window_index,
    window_position,
    window_starts,
)

Terms = tuple[list[Variable], list[ir.Node], list[ir.Node]]  # The reduced axes, terms and initial values.


def is_reduction(instruction: Instruction) -> bool:
    return instruction.op in _TERMS and not is_function_of_index(instruction)


def overwritten_count(instruction: Instruction) -> int:
    """How many of the leading operands are updated in place, to become the results."""
    if instruction.op is ops.SCATTER:
        return len(instruction.operands) // 2
    return int(instruction.op is ops.DYNAMIC_UPDATE_SLICE)


def can_end_stage(instruction: Instruction) -> bool:
    return is_function_of_index(instruction) or instruction.op in _TERMS or overwritten_count(instruction) > 0


def build_stage(semantics: Semantics, root: Instruction, results: Sequence[ir.Buffer]) -> Asking[ir.Stage]:
    """The stage that writes every array of `root`."""
    if root.op is ops.SCATTER:
        return _scatter(semantics, root, results)
    if root.op is ops.DYNAMIC_UPDATE_SLICE:
        return _dynamic_update_slice(semantics, root, results[0])
    return reduction_stage(root, results) if is_reduction(root) else _loop(semantics, root, results[0])


def _axes(dims: Sequence[int]) -> tuple[tuple[Variable, ...], Index]:
    axes = tuple(map(Variable, dims))
    return axes, tuple(axis.expr for axis in axes)


def _loop(semantics: Semantics, root: Instruction, result: ir.Buffer) -> Asking[ir.Stage]:
    axes, index = _axes(root.array.dims)
    value = yield from semantics.element(root, index)
    return ir.Stage(axes, (semantics.store(result, address_in(root.array, index), value),))


def reduction_stage(root: Instruction, results: Sequence[ir.Buffer]) -> Asking[ir.Stage]:
    """A reduction, or the transpose of one, which only changes where its results go."""
    shape = root.shape.leaves[0]
    axes, index = _axes(shape.dims)
    places = tuple(ir.Access(result, address_in(shape, index)) for result in results)
    if root.op is ops.TRANSPOSE:
        root, index = root.operands[0], transposed_index(root, index)
    reduced, terms, initial = yield from _TERMS[root.op](root, index)
    reduction = ir.Reduction(
        root.called[0] if root.called else None,
        tuple(terms),
        tuple(initial),
        places,
        in_order=root.op is ops.DOT and root.attrs.in_order,
    )
    return ir.Stage(axes, reduced=tuple(reduced), reduction=reduction)


def _reduce_terms(root: Instruction, index: Index) -> Asking[Terms]:
    reduced, inner = _axes(reduced_extents(root))
    source, count, nodes = reduced_index(root, index, inner), len(root.operands) // 2, []
    for number, operand in enumerate(root.operands):
        nodes.append((yield operand, source if number < count else ()))
    return list(reduced), nodes[:count], nodes[count:]


def _dot_terms(root: Instruction[at.Dot], index: Index) -> Asking[Terms]:
    (lhs, rhs), attrs = root.operands, root.attrs
    reduced, inner = _axes([lhs.array.dims[axis] for axis in attrs.lhs_contracting_dims])
    free, factors = iter(index[len(attrs.lhs_batch_dims) :]), []
    for operand, batch, contracting in (
        (lhs, attrs.lhs_batch_dims, attrs.lhs_contracting_dims),
        (rhs, attrs.rhs_batch_dims, attrs.rhs_contracting_dims),
    ):
        bound = dict(zip(batch, index, strict=False)) | dict(zip(contracting, inner, strict=True))
        source = tuple(bound[axis] if axis in bound else next(free) for axis in range(operand.array.rank))
        factors.append((yield operand, source))
    return list(reduced), factors, [_zero(root)]


def _convolution_terms(root: Instruction[at.Convolution], index: Index) -> Asking[Terms]:
    """A direct convolution; padding and input dilation have been made explicit by now."""
    (lhs, rhs), attrs = root.operands, root.attrs
    batch, feature, *place = (index[axis] for axis in attrs.out)
    features, channels = (rhs.array.dims[axis] for axis in attrs.rhs[:2])
    reduced, (channel, *offsets) = _axes([channels, *(axis.size for axis in attrs.window)])
    image = (
        batch + feature // (features // attrs.batch_group_count) * root.array.dims[attrs.out[0]],
        channel + feature // (features // attrs.feature_group_count) * channels,
        *map(window_position, attrs.window, place, offsets),
    )
    taps = (
        axis.size - 1 - i if axis.rhs_reversal else i for axis, i in zip(attrs.window, offsets, strict=True)
    )
    factors = [
        (yield lhs, _by_axis(attrs.lhs, image)),
        (yield rhs, _by_axis(attrs.rhs, (feature, channel, *taps))),
    ]
    in_memory_order = sorted(zip(attrs.lhs[1:], reduced, strict=True), key=lambda pair: pair[0])
    return [axis for _, axis in in_memory_order], factors, [_zero(root)]


def _by_axis(axes: Sequence[int], by_role: Sequence[Expr]) -> Index:
    return tuple(by_role[axes.index(axis)] for axis in range(len(axes)))


def _zero(root: Instruction) -> ir.Node:
    return ir.Constant(np.zeros((), root.array.dtype.numpy))


def _dynamic_update_slice(semantics: Semantics, root: Instruction, result: ir.Buffer) -> Asking[ir.Stage]:
    _, update, *starts = root.operands
    axes, index = _axes(update.array.dims)
    corner = yield from window_starts(semantics, starts, root.array.dims, update.array.dims)
    address = linearize([start + i for start, i in zip(corner, index, strict=True)], root.array.dims)
    return ir.Stage(axes, (semantics.store(result, address, (yield update, index)),))


def _scatter(
    semantics: Semantics, root: Instruction[at.Scatter], results: Sequence[ir.Buffer]
) -> Asking[ir.Stage]:
    attrs, dims, vector_axis = root.attrs, root.operands[0].array.dims, root.attrs.index_vector_dim
    indices, *updates = root.operands[len(root.operands) // 2 :]
    axes, index = _axes(updates[0].array.dims)
    batch = [axis for number, axis in enumerate(axes) if number not in attrs.update_window_dims]
    window = [axes[number] for number in attrs.update_window_dims]
    batched = dict(zip(attrs.input_batching_dims, attrs.scatter_indices_batching_dims, strict=True))
    where, offsets = [axis.expr for axis in batch], [axis.expr for axis in window]
    target = window_index(len(dims), offsets, attrs.inserted_window_dims, batched, where, vector_axis)
    starts = yield from index_vector(indices, where, vector_axis, len(attrs.scatter_dims_to_operand_dims))
    guards = []
    for axis, start in zip(attrs.scatter_dims_to_operand_dims, starts, strict=True):
        guards.append(ir.Fits(start, room := dims[axis] - target[axis].high))
        target[axis] += semantics.start(start, room)
    address = linearize(target, dims)
    arguments: list[ir.Node] = [semantics.load(result, address) for result in results]
    for update in updates:
        arguments.append((yield update, index))
    combined = [ir.Combine(root.called[0], number, arguments) for number in range(len(results))]
    stores = tuple(
        semantics.store(result, address, new) for result, new in zip(results, combined, strict=True)
    )
    return ir.Stage((*batch, *window), stores, guards=tuple(guards), is_scatter=True)


_TERMS: dict[ops.OpDef, Callable[[Instruction, Index], Asking[Terms]]] = {
    ops.REDUCE: _reduce_terms,
    ops.REDUCE_WINDOW: _reduce_terms,
    ops.DOT: _dot_terms,
    ops.CONVOLUTION: _convolution_terms,
}
