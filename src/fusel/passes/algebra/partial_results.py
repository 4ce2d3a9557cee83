"""Rules for routines of which only a part of the result is used."""

import copy
import re
from dataclasses import replace

from fusel.analysis.sort_keys import Key, find_keys
from fusel.hlo import ops
from fusel.hlo.attributes import CustomCall, Sort, TopK
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.indexing import gather
from fusel.hlo.build.operand import Operand
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.ops.lapack import TARGETS
from fusel.hlo.shape import Shape
from fusel.passes.expand.scalar_functions import vectorize
from fusel.passes.inline import is_elementwise
from fusel.passes.rewrite import rule

# Top-k spends on each element that it returns about what a sort spends on five, and some on each row.
_SORTED_PER_SELECTED, _ROW_OVERHEAD = 5, 8
# The results that hold vectors, by routine.
_VECTORS = {"syevd": (0,), "gesdd": (2, 3), "gesvd": (2, 3)}


@rule(ops.SORT)
def select_instead_of_sorting(b: Builder, sort: Instruction[Sort]) -> Instruction | None:
    """sort(x)[:k] -> x[topk(the key of x)], and likewise from the other end"""
    (axis,), (comparator,) = sort.attrs.dimensions, sort.called
    arrays = [sort] if isinstance(sort.shape, Shape) else list(sort.users)
    views = [user for x in arrays for user in x.users]
    is_taken_apart = all(x is sort or x.op is ops.GET_TUPLE_ELEMENT for x in arrays)
    if not is_taken_apart or b.computation.root in (sort, *arrays) or {x.op for x in views} != {ops.SLICE}:
        return None
    length = sort.operands[0].array.dims[axis]
    head = max(view.attrs.limits[axis] for view in views)
    k = min(head, length - min(view.attrs.starts[axis] for view in views))
    if not 0 < k <= length // _SORTED_PER_SELECTED - _ROW_OVERHEAD or length >= 2**31:
        return None
    keys = find_keys(comparator) if is_elementwise(comparator) else None
    if keys is None or len(keys) != 1 or not _is_selectable(keys[0].value.array.dtype):
        return None
    last = sort.operands[0].array.rank - 1
    flipped = () if k == head else (last,)  # The last of equals then comes first, as it has to.
    rows = [Operand(b, x).move_axis(axis, last).reverse(flipped) for x in sort.operands]
    order = TopK(k, largest=keys[0].is_descending == (k == head))
    places = Operand(b, b.element(b.emit(ops.TOPK, _key_of(keys[0], comparator, rows), attrs=order), 1))
    margins = (0, length - k) if k == head else (length - k, 0)
    results = []
    for row in rows:
        picked = gather(row, places, last, batch_rank=last).reverse(flipped).move_axis(last, axis)
        results.append(picked.pad_axis(axis, *margins).instruction)
    return results[0] if isinstance(sort.shape, Shape) else b.pack(results)


def _is_selectable(dtype: DType) -> bool:
    return (dtype.is_float or dtype.is_integer) and not dtype.is_narrow


def _key_of(key: Key, comparator: Computation, arrays: list[Operand]) -> Instruction:
    function = copy.copy(comparator)
    function.root = key.value
    b = arrays[0].b
    value = Operand(b, vectorize(b, function, [x.instruction for x in arrays for _ in range(2)]))
    # Adding 0 makes the two zeros equal in top-k's total order.
    return (value + 0 if value.dtype.is_float and not key.total_order else value).instruction


@rule(ops.CUSTOM_CALL)
def skip_unused_vectors(b: Builder, call: Instruction[CustomCall]) -> Instruction | None:
    """An eigendecomposition or SVD of which only the values are used computes only those."""
    routine, _ = TARGETS.get(call.attrs.custom_call_target, ("", None))
    if routine not in _VECTORS or call is b.computation.root:
        return None
    if any(
        user.op is not ops.GET_TUPLE_ELEMENT or user.attrs.index in _VECTORS[routine] for user in call.users
    ):
        return None
    config = re.sub(r'(\bmode"?\s*[=:]\s*)\d+', rf"\g<1>{ord('N')}", call.attrs.backend_config)
    if config == call.attrs.backend_config:
        return None
    attrs = replace(call.attrs, backend_config=config)
    return b.emit(ops.CUSTOM_CALL, *call.operands, attrs=attrs, shape=call.shape)


RULES = (select_instead_of_sorting, skip_unused_vectors)
