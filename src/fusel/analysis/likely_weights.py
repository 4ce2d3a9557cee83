"""Tells the weights among the arguments of a network that is being served.

A guess that is wrong costs time and never a result. It is kept narrow all the same: only factors of products
whose other factor is computed, so that no work on an input can be remembered from one call to the next.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from fusel.analysis.fixed import FixedValues, Sources
from fusel.hlo import ops
from fusel.hlo.module import Instruction, Module, post_order
from fusel.hlo.shape import Shape

# Fewer or smaller weights are more likely the operands of a formula, or else stay in the caches anyway.
_FEWEST_WEIGHTS, _FEWEST_BYTES = 4, 4 << 20
_MOVING = (ops.RESHAPE, ops.TRANSPOSE, ops.BROADCAST, ops.SLICE, ops.CONCATENATE, ops.GET_TUPLE_ELEMENT)
_DEQUANTIZING = (ops.CONVERT, ops.MULTIPLY, ops.SUBTRACT, ops.AND, ops.SHIFT_RIGHT_LOGICAL)
_PREPARING = frozenset((ops.PARAMETER, ops.CONSTANT, ops.WEIGHT, *_MOVING, *_DEQUANTIZING))


def likely_weights(module: Module) -> frozenset[int]:
    """Those of its `immutable_parameters` that are worth treating as fixed. The module is core HLO."""
    candidates = [x for x in module.entry.parameters if x.attrs.number in module.immutable_parameters]
    if not _are_enough(candidates):
        return frozenset()
    declared = module.fixed_parameters | module.immutable_parameters
    sources = FixedValues(replace(module, fixed_parameters=declared)).sources
    prepared: set[Instruction] = set()
    for x, made_from in sources.items():
        if x.op in _PREPARING and prepared.issuperset(made_from):
            prepared.add(x)
    factors: list[Instruction] = []
    doubtful: list[Instruction] = []
    for x in (x for each in module.computations() for x in each.instructions):
        if x.op is ops.DOT or x.op is ops.CONVOLUTION:
            own = [operand for operand in x.operands if operand in prepared]
            # A batch of matrices is more often a cache of keys, and a convolution's first operand an image.
            is_plain = not x.attrs.lhs_batch_dims if x.op is ops.DOT else x.operands[0] not in prepared
            (factors if len(own) == 1 and is_plain else doubtful).extend(own)
    chosen = (_reached(factors, sources) - _reached(doubtful, sources)).intersection(candidates)
    if not _are_enough(chosen) or _is_training(module, chosen):
        return frozenset()
    return frozenset(x.attrs.number for x in chosen)


def _reached(values: Iterable[Instruction], sources: Sources) -> set[Instruction]:
    return set(post_order(values, sources.__getitem__))


def _matrices(parameters: Iterable[Instruction]) -> list[Shape]:
    return [x.shape for x in parameters if isinstance(x.shape, Shape) and x.shape.rank > 1]


def _are_enough(parameters: Iterable[Instruction]) -> bool:
    matrices = _matrices(parameters)
    return len(matrices) >= _FEWEST_WEIGHTS and sum(shape.byte_size for shape in matrices) >= _FEWEST_BYTES


def _is_training(module: Module, weights: Iterable[Instruction]) -> bool:
    """Whether there is a result like each of half of them: a gradient, or its next value."""
    given = Counter(shape.dims for shape in _matrices(weights))
    return (
        2 * (given & Counter(leaf.dims for leaf in module.entry.root.shape.leaves)).total() >= given.total()
    )
