"""How the members of a batch pass through one instruction.

An axis *holds* the batch if each member has an equal run of it: one element, or more where a reshape has
merged later axes into it. For whatever has a loop nest, this is read off the indices that the nest asks for.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.hlo.shape import AnyShape, Shape, TupleShape
from fusel.index.expr import Expr, Variable, delinearize
from fusel.loops import ir
from fusel.loops.linalg.calls import as_lapack_call, is_linear_algebra
from fusel.loops.lower import result_buffers
from fusel.loops.roots import build_stage, can_end_stage, overwritten_count
from fusel.loops.semantics import Request, Semantics, answer
from fusel.passes.parallel.building import with_size

Axes = tuple[int | None, ...]  # For each of some arrays, the axis that holds the batch, if one does.


class Batch:
    def __init__(self, count: int) -> None:
        self.count = count
        self._known: dict[Hashable, Axes | None] = {}

    def operand_axes(self, x: Instruction, axis: int) -> Axes | None:
        """Where the operands hold the batch, if each member along `axis` of `x` needs only its own part.

        An operand with no such axis is the same for all members. None means that members need each other.
        """
        leaves = x.shape.leaves
        if any(
            axis >= leaf.rank or leaf.dims[axis] % self.count or not leaf.element_count for leaf in leaves
        ):
            return None
        if x.op.is_elementwise:
            return (axis,) * len(x.operands)
        if x.op is ops.CONSTANT:
            return None if x.attrs.splat is None else ()
        key = (x.op, x.attrs, x.shape, axis, *(operand.shape for operand in x.operands))
        if key not in self._known:
            is_nest = can_end_stage(x) and all(operand.shape.byte_size for operand in x.operands)
            self._known[key] = self._follow_indices(x, axis) if is_nest else _routine_axes(x, axis)
        return self._known[key]

    def _follow_indices(self, x: Instruction, axis: int) -> Axes | None:
        if (x.op is ops.REDUCE_WINDOW and x.attrs.window[axis] != at.WindowAxis(1)) or (
            x.op is ops.CONVOLUTION and axis not in x.attrs.out[:2]
        ):
            return None  # Their nests do not show padding.
        operands = [Instruction(ops.PARAMETER, operand.shape) for operand in x.operands]
        requests: list[Request] = []

        def listen(request: Request) -> ir.Node:
            requests.append(request)
            return ir.Node(DType.S32)

        stage = answer(build_stage(Semantics(), x.clone(operands), result_buffers(x)), listen)
        dims = x.shape.leaves[0].dims
        written = delinearize((stage.reduction.results if stage.reduction else stage.stores)[0].expr, dims)
        along = next((v for v in stage.axes if v.expr == written[axis] and v.extent == dims[axis]), None)
        tests = (node.expr for node in stage.nodes if isinstance(node, ir.Choose | ir.Position))
        if along is None or any(along in test.variables for test in tests):
            return None
        found: dict[Instruction, int | None] = dict.fromkeys(operands[: overwritten_count(x)], axis)
        member, within = Variable(self.count), Variable(along.extent // self.count)
        split = {along: member.expr * within.extent + within.expr}
        for operand, asked in requests:
            index = [position.substitute(split) for position in asked]
            places = [n for n, position in enumerate(index) if member in position.variables]
            place = places[0] if places else None
            if len(places) > 1 or found.setdefault(operand, place) != place:
                return None
            if place is not None and not self._is_own(index[place], operand.array.dims[place], member):
                return None
        is_hidden = x.op is ops.PAD and operands[0] not in found  # It would have to shrink all the same.
        return None if is_hidden else tuple(map(found.get, operands))

    def _is_own(self, position: Expr, extent: int, member: Variable) -> bool:
        """Whether a position lies in the member's run of an axis, at the same place for every member."""
        run, left_over = divmod(extent, self.count)
        return not left_over and position // run == member.expr and member not in (position % run).variables

    def part_shape(self, shape: Shape, axis: int, size: int) -> Shape:
        return with_size(shape, axis, shape.dims[axis] // self.count * size)

    def emit_part(
        self, b: Builder, x: Instruction, axis: int, size: int, operands: Sequence[Instruction]
    ) -> Instruction:
        """`x` for `size` members, from the parts of its operands."""
        leaves = tuple(self.part_shape(leaf, axis, size) for leaf in x.shape.leaves)
        shape: AnyShape = TupleShape(leaves) if isinstance(x.shape, TupleShape) else leaves[0]
        if x.op is ops.CONSTANT:
            return b.broadcast(b.constant(x.attrs.splat), leaves[0].dims)
        attrs = (
            self._attributes(x, axis, size, leaves[0], operands[0].array) if x.attrs and operands else x.attrs
        )
        return b.computation.add(Instruction(x.op, shape, operands, attrs, x.called, x.name, x.metadata))

    def _attributes(self, x: Instruction, axis: int, size: int, result: Shape, first: Shape) -> Any:
        """Those that count elements shrink with the `first` operand."""
        attrs = x.attrs
        lost = [old - new for old, new in zip(x.operands[0].array.dims, first.dims, strict=True)]
        if x.op is ops.SLICE:
            return replace(
                attrs, limits=tuple(limit - n for limit, n in zip(attrs.limits, lost, strict=True))
            )
        if x.op is ops.DYNAMIC_SLICE:
            return at.DynamicSlice(result.dims)
        if x.op is ops.GATHER:
            sizes = zip(attrs.slice_sizes, lost, strict=True)
            batched = attrs.operand_batching_dims
            return replace(
                attrs, slice_sizes=tuple(s - n * (a not in batched) for a, (s, n) in enumerate(sizes))
            )
        if x.op is ops.CONVOLUTION and axis == attrs.out[1] and any(lost):
            field = "batch_group_count" if lost[attrs.lhs[0]] else "feature_group_count"
            return replace(attrs, **{field: getattr(attrs, field) // self.count * size})
        return attrs


def _routine_axes(x: Instruction, axis: int) -> Axes | None:
    """A routine takes its arrays apart along the axes that it does not work on."""
    dims = x.shape.leaves[0].dims
    if x.op is ops.SORT:
        is_free = axis not in x.attrs.dimensions
    elif x.op is ops.TOPK:
        is_free = axis < len(dims) - 1
    elif x.op is ops.FFT:
        is_free = axis < len(dims) - len(x.attrs.fft_length)
    elif x.op is ops.BITCAST:
        is_free = x.operands[0].array.dims[: axis + 1] == dims[: axis + 1]
    else:
        is_free = is_linear_algebra(x) and axis < len(as_lapack_call(x).batch)
    return (axis,) * len(x.operands) if is_free else None
