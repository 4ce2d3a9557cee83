"""Moves with custom calls, tokens and layouts, and the host that answers their callbacks."""

from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
from support.random_programs.elementwise import binary
from support.random_programs.scope import INDEX

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.dtype import DType
from fusel.hlo.interpreter import evaluate
from fusel.hlo.ops import custom_calls
from fusel.hlo.shape import TOKEN, Shape, TupleShape

_CALLBACK = custom_calls.HOST_CALLBACK_TARGETS[0]
_CHAINS = 50  # Callback 2n is followed, through a token, by callback 2n + 1.


class Host:
    """Each callback takes a token and an array, and gives a token and the array backwards."""

    def __init__(self):
        self.callbacks = [partial(self._answer, index) for index in range(2 * _CHAINS)]
        self.log, self._counts = Counter(), Counter()

    def _answer(self, index, token, x):
        self._counts[index] += 1
        is_early = index % 2 and self._counts[index] > self._counts[index - 1]
        self.log[index, is_early, x.astype(np.float64).tobytes()] += 1
        return token, np.array(np.flip(x))

    def interpret(self, module, *arguments):
        def reference(_, call, *operands):
            return self._answer(custom_calls.read_config(call.attrs)["index"], *operands)

        with (
            mock.patch.dict(custom_calls._REFERENCES, {_CALLBACK: reference}),
            mock.patch.object(custom_calls, "is_host_callback", lambda _: False),
        ):
            return evaluate(module, *arguments)


def custom_call(s, target, operands, results, config="", has_effect=False):
    shape = TupleShape(tuple(results)) if len(results) > 1 else results[0]
    return s.unpack(
        s.emit(ops.CUSTOM_CALL, *operands, attrs=at.CustomCall(target, config, has_effect), shape=shape)
    )


def _call_host(s, index, token, x):
    x = s.with_known_bits(x)
    return custom_call(s, _CALLBACK, [token, x], [TOKEN, x.shape], f"{{index = {index} : ui64}}", True)


def _repeated(s, index, token, x):
    """A loop that carries the token."""
    initial = s.pack([s.full(INDEX, 0), token, x])
    trips = s.rng.randint(1, 3)

    def body(inner, state):
        counter, token, y = inner.unpack(state)
        token, answer = _call_host(inner, index, token, y)
        following = inner.emit(ops.ADD, counter, inner.full(INDEX, 1))
        return inner.pack([following, token, s.rng.choice([y, answer, binary(inner, answer)])])

    def goes_on(inner, state):
        return inner.compare(inner.element(state, 0), at.Direction.LT, inner.full(INDEX, trips))

    called = [s.function([initial.shape], each) for each in (goes_on, body)]
    return s.unpack(s.emit(ops.WHILE, initial, called=called))[1:]


def callbacks(s, x):
    """Only the token orders the two, and their results may be unused."""
    if x.array.dtype.is_complex or s.draft.chains == _CHAINS or x.array.element_count > 50_000:
        return None
    index, s.draft.chains = 2 * s.draft.chains, s.draft.chains + 1
    token, first = (_repeated if s.chance(0.3) else _call_host)(s, index, s.emit(ops.AFTER_ALL), x)
    if s.chance(0.3):
        token = s.emit(ops.AFTER_ALL, *s.shuffled([token, s.emit(ops.AFTER_ALL)]))
    if s.chance(0.2):
        x = s.emit(ops.ADD_DEPENDENCY, x, token)
    _, second = _call_host(s, index + 1, token, s.like(x.shape))
    return s.rng.sample([x, second, first], s.rng.randint(1, 3))


def marker(s, x):
    return custom_call(s, s.rng.choice(custom_calls.MARKER_TARGETS), [x], [x.shape])


def top_k(s, x):
    if not x.array.dims or not (x.array.dtype.is_float or x.array.dtype.is_integer):
        return None
    best = x.array.with_dims((*x.array.dims[:-1], min(x.array.dims[-1], s.size(20))))
    return custom_call(s, "TopK", [s.with_known_bits(x)], [best, best.with_dtype(DType.S32)])


def permutation(s, x):
    if not x.array.dims or x.array.dims[-1] > 40:
        return None
    pivots = s.indices(x.array.dims, x.array.dims[-1], DType.S32)
    return custom_call(s, custom_calls.PIVOT_TARGETS[0], [pivots], [pivots.array.with_dims(x.array.dims)])


def _laid_out(s, shape):
    return Shape(shape.dtype, shape.dims, tuple(s.shuffled(range(shape.rank))))


def layout(s, x):
    """A layout changes no value, but a bitcast sees the elements in the order that it gives them."""
    if x.array.dtype.bits < 8:
        return None
    y = s.emit(ops.COPY, x)
    y.shape = _laid_out(s, x.array)
    if s.chance(0.3):
        return y
    dims = s.shuffled(x.array.dims)
    dims = [x.array.element_count] if s.chance(0.2) else dims
    return s.note(s.emit(ops.BITCAST, y, shape=_laid_out(s, x.array.with_dims(tuple(dims)))), s.bound(x))


MOVES = {callbacks: 1.5, marker: 0.5, top_k: 0.2, permutation: 0.15, layout: 2}
