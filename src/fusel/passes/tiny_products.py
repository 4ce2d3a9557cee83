"""Writes out a product of very few terms, such as a gate on a quantum state, so that it fuses freely."""

import math

from fusel.hlo import ops
from fusel.hlo.attributes import Dot
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.operand import Operand
from fusel.hlo.module import Instruction
from fusel.hlo.ops.checks import other_axes, pick
from fusel.passes.rewrite import rule

_MOST_TERMS = 4
_FEWEST_RESULTS = 32  # A smaller product is unrolled in registers as it is.
_MOST_COLUMNS = 4  # Of the smaller factor. With more, a register block shares its loads better.


@rule(ops.DOT)
def write_out_tiny_product(b: Builder, dot: Instruction[Dot]) -> Instruction | None:
    """dot(x, y) -> reduce(broadcast(x) * broadcast(y)), which is a function of its index"""
    attrs, shape = dot.attrs, dot.array
    summed = (attrs.lhs_contracting_dims, attrs.rhs_contracting_dims)
    batch = (attrs.lhs_batch_dims, attrs.rhs_batch_dims)
    free = [other_axes(x.array.rank, summed[n] + batch[n]) for n, x in enumerate(dot.operands)]
    terms = pick(dot.operands[0].array.dims, summed[0])
    columns = min(math.prod(pick(x.array.dims, axes)) for x, axes in zip(dot.operands, free, strict=True))
    if not 0 < math.prod(terms) <= _MOST_TERMS or columns > _MOST_COLUMNS or not shape.dtype.is_float:
        return None
    if shape.element_count < _FEWEST_RESULTS or any(x.array.dtype is not shape.dtype for x in dot.operands):
        return None
    dims, inner, factors = (*shape.dims, *terms), range(shape.rank, shape.rank + len(terms)), []
    for n, x in enumerate(dot.operands):
        first = len(batch[0]) + n * len(free[0])
        places = (*range(len(batch[0])), *range(first, first + len(free[n])), *inner)
        factors.append(Operand(b, x).transpose((*batch[n], *free[n], *summed[n])).spread(dims, places))
    products = factors[0] * factors[1]
    # Even one term is added to 0, which makes a -0 positive.
    return b.reduce(products.instruction, products.like(0).instruction, inner, ops.ADD)
