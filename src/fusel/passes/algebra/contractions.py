"""Rules for dot, reduce and sort."""

from fusel.hlo import ops
from fusel.hlo.attributes import Dot
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Dims
from fusel.passes.expand.scalar_functions import vectorize
from fusel.passes.inline import inline, is_elementwise
from fusel.passes.rewrite import rule

_IDEMPOTENT = (ops.AND, ops.OR, ops.MAXIMUM, ops.MINIMUM)


def _free_axes(x: Instruction, batch: Dims, contracting: Dims) -> list[int]:
    return [axis for axis in range(x.array.rank) if axis not in batch and axis not in contracting]


def _untransposed(x: Instruction, batch: Dims, contracting: Dims) -> tuple[Instruction, Dims, Dims]:
    """An operand of a dot and its axes, seen through a transpose that keeps the free axes in order."""
    if x.op is ops.TRANSPOSE:
        order = x.attrs.dimensions
        free = [order[axis] for axis in _free_axes(x, batch, contracting)]
        if free == sorted(free):
            return x.operands[0], tuple(order[a] for a in batch), tuple(order[a] for a in contracting)
    return x, batch, contracting


@rule(ops.DOT)
def absorb_transposes(b: Builder, dot: Instruction) -> Instruction | None:
    """dot(transpose(x), y) -> dot(x, y) with other dimension numbers"""
    attrs: Dot = dot.attrs
    x, x_batch, x_summed = _untransposed(dot.operands[0], attrs.lhs_batch_dims, attrs.lhs_contracting_dims)
    y, y_batch, y_summed = _untransposed(dot.operands[1], attrs.rhs_batch_dims, attrs.rhs_contracting_dims)
    if (x, y) == dot.operands:
        return None
    return b.emit(
        ops.DOT,
        x,
        y,
        attrs=Dot(x_summed, y_summed, x_batch, y_batch, attrs.operand_precision),
        shape=dot.shape,
    )


@rule(ops.TRANSPOSE)
def swap_factors(b: Builder, transpose: Instruction) -> Instruction | None:
    """transpose(dot(x, y)) -> dot(y, x)"""
    dot = transpose.operands[0]
    if dot.op is not ops.DOT or len(dot.users) > 1:
        return None
    (x, y), attrs = dot.operands, dot.attrs
    batch, split = len(attrs.lhs_batch_dims), x.array.rank - len(attrs.lhs_contracting_dims)
    if transpose.attrs.dimensions != (*range(batch), *range(split, dot.array.rank), *range(batch, split)):
        return None
    swapped = Dot(
        attrs.rhs_contracting_dims,
        attrs.lhs_contracting_dims,
        attrs.rhs_batch_dims,
        attrs.lhs_batch_dims,
        attrs.operand_precision,
    )
    return b.emit(ops.DOT, y, x, attrs=swapped, shape=transpose.shape)


@rule(ops.DOT)
def multiply_without_contraction(b: Builder, dot: Instruction) -> Instruction | None:
    """A dot that sums one product is that product plus 0, which turns -0 into +0 as a longer sum would."""
    (x, y), attrs, shape = dot.operands, dot.attrs, dot.array
    if any(x.array.dims[axis] != 1 for axis in attrs.lhs_contracting_dims):
        return None
    if not (x.array.dtype is y.array.dtype is shape.dtype) or shape.dtype is DType.PRED:
        return None
    factors = []
    first_free = len(attrs.lhs_batch_dims)
    for factor, batch, summed in (
        (x, attrs.lhs_batch_dims, attrs.lhs_contracting_dims),
        (y, attrs.rhs_batch_dims, attrs.rhs_contracting_dims),
    ):
        free = _free_axes(factor, batch, summed)
        axes = [*range(len(batch)), *range(first_free, first_free + len(free))]
        ordered = b.reshape(b.transpose(factor, [*batch, *free, *summed]), [shape.dims[a] for a in axes])
        factors.append(b.broadcast(ordered, shape.dims, axes))
        first_free += len(free)
    return b.emit(ops.ADD, b.emit(ops.MULTIPLY, *factors), b.full(shape, 0))


@rule(ops.REDUCE)
def reduce_single_elements(b: Builder, reduce: Instruction) -> Instruction | None:
    """A reduction over axes of size 1 applies its reducer once."""
    count, (reducer,) = len(reduce.operands) // 2, reduce.called
    inputs, initials = reduce.operands[:count], reduce.operands[count:]
    if any(inputs[0].array.dims[axis] != 1 for axis in reduce.attrs.dimensions) or not is_elementwise(
        reducer
    ):
        return None
    dims = reduce.shape.leaves[0].dims
    arguments = [*(b.broadcast(initial, dims) for initial in initials), *(b.reshape(x, dims) for x in inputs)]
    return vectorize(b, reducer, arguments)


@rule(ops.REDUCE)
def reduce_equal_elements(b: Builder, reduce: Instruction) -> Instruction | None:
    """all(broadcast(p)) -> p, and likewise any, max and min"""
    x, root = reduce.operands[0], reduce.called[0].root
    if x.op is not ops.BROADCAST or x.attrs.dimensions or root.op not in _IDEMPOTENT:
        return None
    if root.operands != tuple(reduce.called[0].parameters):
        return None
    return b.broadcast(b.emit(root.op, reduce.operands[1], x.operands[0]), reduce.array.dims)


@rule(ops.SORT)
def drop_unused_payloads(b: Builder, sort: Instruction) -> Instruction | None:
    """An array that is neither compared nor used afterwards need not be sorted."""
    if sort is b.computation.root or any(user.op is not ops.GET_TUPLE_ELEMENT for user in sort.users):
        return None
    (comparator,), used = sort.called, {user.attrs.index for user in sort.users}
    compared = {p.attrs.number // 2 for p in comparator.parameters if p.users or p is comparator.root}
    kept = sorted(used | compared)
    if len(kept) == len(sort.operands) or sort.has_effect:
        return None
    numbers = [2 * number + side for number in kept for side in (0, 1)]

    def compare(inner: Builder, *scalars: Instruction) -> Instruction:
        given = dict(zip(numbers, scalars, strict=True))
        return inline(inner, comparator, [given.get(n, scalars[0]) for n in range(2 * len(sort.operands))])

    shapes = [comparator.parameters[number].shape for number in numbers]
    called = [build_computation(comparator.name, shapes, compare)]
    results = b.unpack(b.emit(ops.SORT, *(sort.operands[n] for n in kept), attrs=sort.attrs, called=called))
    by_number = dict(zip(kept, results, strict=True))
    return b.pack([by_number.get(number, x) for number, x in enumerate(sort.operands)])


RULES = (
    absorb_transposes,
    swap_factors,
    multiply_without_contraction,
    reduce_single_elements,
    reduce_equal_elements,
    drop_unused_payloads,
)
