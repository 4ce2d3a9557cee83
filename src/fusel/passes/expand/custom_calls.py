"""Custom calls that are really HLO. Calls to LAPACK and to the host stay, as do unknown targets."""

import operator
from collections.abc import Callable, Sequence

from fusel.errors import UnsupportedError
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build import gamma
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.control import repeat
from fusel.hlo.build.formula import Term, where
from fusel.hlo.build.indexing import gather, read_at, scatter_rows
from fusel.hlo.build.operand import Operand
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction, Module, post_order
from fusel.hlo.ops import custom_calls as targets
from fusel.hlo.ops.custom_calls import Call
from fusel.hlo.shape import Shape
from fusel.passes.expand.tridiagonal import solve_perturbed
from fusel.passes.flatten import leaves, nest
from fusel.passes.rewrite import rule


@rule(ops.CUSTOM_CALL)
def expand_custom_call(b: Builder, call: Call) -> Instruction | None:
    expand = _EXPANSIONS.get(call.attrs.custom_call_target)
    if expand is None:
        return None
    targets.check_signature(call)
    return nest(b, call.shape, iter(expand(b, call)))


def _marker(b: Builder, call: Call) -> Sequence[Instruction]:
    return leaves(b, *call.operands)


def _blank(b: Builder, call: Call) -> Sequence[Instruction]:
    return [b.emit(ops.AFTER_ALL) if x.dtype is DType.TOKEN else b.full(x, 0) for x in call.shape.leaves]


def _shape_assertion(b: Builder, call: Instruction) -> Sequence[Instruction]:
    """Shapes are static by now, so the assertion is checked here, once."""
    from fusel.hlo.interpreter import evaluate

    check = Computation(call.name)
    twins: dict[Instruction, Instruction] = {}
    for x in post_order([call], lambda x: x.operands[:1] if x is call else x.operands):
        if x.op is ops.PARAMETER or (x.has_effect and x is not call):
            raise UnsupportedError("custom call 'shape_assertion' depends on values, not only on shapes")
        twins[x] = check.add(x.clone([twins[operand] for operand in x.operands if operand in twins]))
    check.root = twins[call]
    evaluate(Module(call.name, check))
    return []


def _top_k(b: Builder, call: Call) -> Sequence[Instruction]:
    return b.unpack(b.emit(ops.TOPK, *call.operands, attrs=at.TopK(call.shape.leaves[0].dims[-1])))


def _approximate_top_k(b: Builder, call: Call) -> Sequence[Instruction]:
    axis, results = int(targets.read_config(call.attrs)["reduction_dim"]), call.shape.leaves
    order = at.Sort((axis,), is_stable=True)
    ordered = b.emit(ops.SORT, *call.operands[: len(results)], attrs=order, called=[targets.ranking(call)])
    return [b.slice_axis(x, axis, 0, results[0].dims[axis]) for x in b.unpack(ordered)]


def _sparse_product(b: Builder, call: Call) -> Sequence[Instruction]:
    """Each stored entry scales a row of the dense operand, and is added to its own row of the result."""
    data, row_starts, columns, dense = (Operand(b, x) for x in call.operands)
    zeros = Operand(b, b.full(call.shape.leaves[0], 0))
    if not data.size or not dense.size:
        return [zeros.instruction]
    # An entry's row is one less than the number of rows that start at or before it.
    counts = Operand(b, b.full(Shape(DType.S64, data.dims), 0))
    rows = scatter_rows(counts, row_starts, counts.like(1), operator.add).scan(0) - 1
    picked = gather(dense, columns, 0)
    return [scatter_rows(zeros, rows, data.spread(picked.dims, (0,)) * picked, operator.add).instruction]


def _pivots_to_permutation(b: Builder, call: Call) -> Sequence[Instruction]:
    """Swaps row i with row pivots[i], for each i in turn."""
    shape = call.shape.leaves[0]
    axis = shape.rank - 1

    def swap(b: Builder, index: Instruction, state: list[Instruction]) -> list[Instruction]:
        def spread(x: Instruction) -> Term:
            return Term(b, b.broadcast(x, shape.dims, range(x.array.rank)))

        rows, place = Term(b, state[0]), Term(b, b.iota(shape, axis))
        pivot = spread(read_at(b, state[1], index, axis))
        at_pivot = place.equals(pivot)
        at_index = (
            place.equals(spread(b.convert(index, shape.dtype))) & (pivot >= 0) & (pivot < shape.dims[axis])
        )
        moved = b.reduce(
            where(at_pivot, rows, 0).instruction, b.full(Shape(shape.dtype), 0), (axis,), ops.ADD
        )
        swapped = where(
            at_index, spread(moved), where(at_pivot, spread(read_at(b, state[0], index, axis)), rows)
        )
        return [swapped.instruction]

    [pivots] = call.operands
    return repeat(b, pivots.array.dims[axis], [b.iota(shape, axis), pivots], swap)[:1]


_EXPANSIONS: dict[str, Callable[[Builder, Call], Sequence[Instruction]]] = {
    "cpu_lgamma_ffi": lambda b, call: [gamma.lgamma(Term(b, call.operands[0])).instruction],
    "cpu_digamma_ffi": lambda b, call: [gamma.digamma(Term(b, call.operands[0])).instruction],
    "shape_assertion": _shape_assertion,
    "TopK": _top_k,
    "tridiagonal_solve_perturbed_ffi": solve_perturbed,
    "cpu_csr_sparse_dense_ffi": _sparse_product,
    **dict.fromkeys(targets.MARKER_TARGETS, _marker),
    **dict.fromkeys(targets.BLANK_TARGETS, _blank),
    **dict.fromkeys(targets.APPROXIMATE_TOP_K_TARGETS, _approximate_top_k),
    **dict.fromkeys(targets.PIVOT_TARGETS, _pivots_to_permutation),
}
