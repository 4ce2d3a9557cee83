"""A row of equal layers, which the compiler may simplify and cut into stages only once."""

import numpy as np
from support.random_programs import elementwise, movement, products, reductions

from fusel.hlo import ops
from fusel.hlo.attributes import Dot, Literal
from fusel.hlo.dtype import DType
from fusel.hlo.module import post_order

_MOVES = {products.dense: 3, products.dot: 1, products.narrow: 2, products.layer: 1, elementwise.binary: 5}
_MOVES |= {reductions.normalize: 3, reductions.reduce: 1, movement.transpose: 1, movement.reshape: 1}
_MOVES |= {movement.update: 1, movement.gather: 1, movement.stencil: 1, movement.split_and_join: 1}
_REACH = 3


def stack(s, x):
    """Each is a copy of the first, whose own arguments and large constants it has in another order."""
    shape = x.array.with_dtype(s.rng.choice([DType.F32] * 4 + [DType.BF16, DType.S32, DType.F64]))
    if s.chance(0.6):
        shape = shape.with_dims((s.size(s.draft.most_elements // 100), s.rng.randint(20, 100)))
    if not shape.dims or not shape.element_count:
        return None
    given = _small(s, x, shape)
    outside, moves, count = set(s.computation.instructions), s.draft.moves, len(s.values)
    s.values.append(product := _dense(s, given))
    s.draft.moves = _MOVES
    s.grow(s.rng.randint(1, 5))
    last = s.emit(ops.ADD, _small(s, s.values[-1], shape), given)
    if product not in post_order([last], lambda y: y.operands):
        last = s.emit(ops.ADD, last, _small(s, product, shape))
    last, inner = _small(s, last, shape), s.values[count:]
    s.draft.moves, s.values[count:] = moves, []
    layer = [y for y in post_order([last], lambda y: () if y in outside else y.operands) if y not in outside]
    tied = {y for y in layer if s.chance(0.15)}
    returned = [y for y in inner if y in layer and s.chance(0.15)]
    made, result = list(returned), last
    for _ in range(s.rng.randint(2, 4)):
        twins = {given: result}
        for y in layer:
            twins[y] = _twin(s, y, [twins.get(operand, operand) for operand in y.operands], y in tied)
        made += [twins[y] for y in returned if s.chance(0.95)]
        result = twins[last]
    s.draft.returned += made
    return result


def _dense(s, x):
    """Mostly with weights, which each layer has packed for itself."""
    rows, terms = x.array.element_count // x.array.dims[-1], x.array.dims[-1]
    columns = max(1, min(s.rng.choice([s.size(100), 32, 64]), s.draft.most_elements // rows, 8000 // terms))
    value = s.array(x.array.with_dims((terms, columns)), is_small=True)
    is_large = value.size > 1024
    weights = s.constant(value) if is_large and s.chance(0.8) else s.given(value)
    product = s.emit(ops.DOT, x, weights, attrs=Dot((x.array.rank - 1,), (0,)), shape=x.shape)
    return s.note(product, _REACH * s.bound(weights) * terms)


def _small(s, x, shape):
    """Always by the same operations, so that what is known of one layer's input holds for the next."""
    integers = s.convert(s.fit(x, x.array.with_dims(shape.dims)), DType.S32)
    folded = s.emit(ops.REMAINDER, integers, s.full(integers.array, _REACH + 1))
    return s.note(s.convert(folded, shape.dtype), _REACH)


def _twin(s, x, operands, is_tied):
    if x.op is ops.PARAMETER:
        return x if is_tied else s.given(_turned(s, s.draft.arguments[x.attrs.number]))
    twin = s.computation.add(x.clone(operands))
    if x.op is ops.CONSTANT and not is_tied and (x.array.element_count > 1024 or s.chance(0.1)):
        twin.attrs = Literal(_turned(s, x.attrs.value))
    s.draft.bounds |= {twin: s.draft.bounds[x]} if x in s.draft.bounds else {}
    s.draft.known_bits.update([twin] if x in s.draft.known_bits else [])
    return twin


def _turned(s, value):
    return np.roll(value, s.rng.randrange(1, 99)) if value.ndim else value
