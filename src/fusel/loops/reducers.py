"""What may be assumed about a reduction's reducer, and how to apply it."""

import math
from collections.abc import Sequence

import numpy as np

from fusel.analysis.reducers import multiplies_floats, only_picks
from fusel.hlo import ops
from fusel.hlo.dtype import Array, DType, integer_limits
from fusel.hlo.module import Computation
from fusel.hlo.ops import OpDef
from fusel.index.expr import Variable
from fusel.loops import ir
from fusel.loops.elements import element_constant
from fusel.loops.elementwise import emit_computation
from fusel.native.builder import Builder
from fusel.native.dot_instructions import add_products
from fusel.native.value import Value

_COMMUTATIVE = (ops.ADD, ops.MULTIPLY, ops.MAXIMUM, ops.MINIMUM, ops.AND, ops.OR, ops.XOR)


def commutative_operations(reducer: Computation) -> list[OpDef] | None:
    """The operation of each result, if each takes its own two parameters, and in any order of terms."""
    if multiplies_floats(reducer):
        return None
    roots = reducer.root.operands if reducer.root.op is ops.TUPLE else (reducer.root,)
    parameters = reducer.parameters
    for number, root in enumerate(roots):
        if root.op not in _COMMUTATIVE or set(root.operands) != set(parameters[number :: len(roots)]):
            return None
    return [root.op for root in roots]


def identity(op: OpDef, dtype: DType) -> Array:
    if dtype is DType.PRED:
        return np.array(op in (ops.MULTIPLY, ops.MINIMUM, ops.AND))
    least, most = integer_limits(dtype) if dtype.is_integer else (-math.inf, math.inf)
    values = {ops.ADD: -0.0, ops.MULTIPLY: 1, ops.MAXIMUM: least, ops.MINIMUM: most, ops.AND: least + most}
    return np.array(values.get(op, 0), dtype.numpy)


def _tells_order(term: ir.Node, reduced: Sequence[Variable]) -> bool:
    """Whether the term is larger at each point of the reduced axes than at the one before."""
    if not isinstance(term, ir.Position) or term.operands or term.dtype is DType.PRED:
        return False
    least, most = integer_limits(term.dtype) if term.dtype.is_integer else (-(2**24), 2**24)
    span = 0
    for axis in reversed(reduced):
        stride = term.expr.stride(axis) or 0
        if axis.extent > 1 and stride <= span:
            return False
        span += stride * (axis.extent - 1)
    return least <= term.expr.low and term.expr.high <= most


class Reducer:
    """Terms may be taken out of order if the reducer commutes, or picks one with its position as argmax does.

    Partial results of the second kind are merged in order of position, so that the first of equals wins.
    """

    def __init__(self, stage: ir.Stage) -> None:
        reduction = stage.reduction
        assert reduction
        self._computation = reduction.reducer
        self._initial = reduction.initial
        self._instruction = reduction.instruction
        operations = commutative_operations(reduction.reducer) if reduction.reducer else [ops.ADD]
        operations = None if reduction.in_order else operations
        self._operations = list(zip(operations or (), reduction.initial, strict=False))
        positions = (n for n, term in enumerate(reduction.terms) if _tells_order(term, stage.reduced))
        is_selection = not operations and reduction.reducer and only_picks(reduction.reducer)
        self._position = next(positions, None) if is_selection else None
        self.may_reorder = bool(operations) or self._position is not None
        self.is_float_sum = any(op is ops.ADD and node.dtype.is_float for op, node in self._operations)
        self.has_identity = bool(operations)
        # Whether every partial result may start from the initial value, since repeating it changes nothing.
        self.is_initial_neutral = self.has_identity and all(
            isinstance(node, ir.Constant) and node.element == identity(op, node.dtype)
            for op, node in self._operations
        )

    def identities(self, f: Builder) -> list[Value]:
        return [element_constant(f, identity(op, node.dtype)) for op, node in self._operations]

    def step(self, f: Builder, totals: Sequence[Value], terms: Sequence[Value]) -> list[Value]:
        if self._computation:
            return emit_computation(f, self._computation, [*totals, *terms])
        if self._instruction:
            return [add_products(f, self._instruction, totals[0], *terms)]
        if self._initial[0].dtype is DType.PRED:
            return [totals[0] | terms[0] & terms[1]]
        return [f.multiply_add(terms[0], terms[1], totals[0])]

    def merge(self, f: Builder, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
        if not self._computation:
            return [first[0] | second[0] if self._initial[0].dtype is DType.PRED else first[0] + second[0]]
        if self._position is not None:
            in_order = first[self._position] <= second[self._position]
            pairs = list(zip(first, second, strict=True))
            first, second = ([f.select(in_order, *pair[::step]) for pair in pairs] for step in (1, -1))
        return emit_computation(f, self._computation, [*first, *second])

    def merge_all(self, f: Builder, partials: Sequence[Sequence[Value]]) -> Sequence[Value]:
        """Pairwise, which is both the shortest chain and the most accurate."""
        while len(partials) > 1:
            merged = [self.merge(f, x, y) for x, y in zip(partials[::2], partials[1::2], strict=False)]
            partials = [*merged, *partials[2 * len(merged) :]]
        return partials[0]

    def merge_lanes(self, f: Builder, totals: Sequence[Value]) -> Sequence[Value]:
        odd_lanes = []
        while (lanes := totals[0].type.lanes) > 1:
            if lanes % 2:
                odd_lanes.append([f.lane(total, lanes - 1) for total in totals])
            half = lanes // 2
            low, high = (
                [f.shuffle(total, None, range(at, at + half)) for total in totals] for at in (0, half)
            )
            totals = self.merge(f, low, high)
        return self.merge_all(f, [totals, *odd_lanes])
