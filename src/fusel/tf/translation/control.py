"""If, Case and While as HLO's conditional and while.

A callee gets one tuple: the arrays behind its arguments, where a handle stands for its variable's value.
The last arguments are always `FAULT`.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from fusel.analysis.trip_count import counter_step, state_index
from fusel.errors import FuselError, UnsupportedError
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.formula import Term
from fusel.hlo.build.sizes import value_of
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.hlo.shape import TupleShape
from fusel.tf.graph import Function
from fusel.tf.translation.scope import FAULT, Handle, Scope, Stacked, Symbolic, as_array, as_scalar

_LARGEST_EVALUATED = 1024  # Elements of a computed argument that a callee still sees as a constant.
_FEW_TRIPS = 4096


class _Callee:
    """A function translated in a scope of its own. The arguments in `varying` change between calls."""

    def __init__(
        self,
        outer: Scope,
        function: Function,
        arguments: Sequence[Symbolic],
        varying: Container[int] = (),
    ) -> None:
        self.scope = scope = Scope(function.name, outer.library, outer.messages, outer.inline)
        passed = _arrays(outer, arguments)
        state = scope.parameter(0, TupleShape(tuple(x.shape for x in passed.values())))
        received = dict(zip(passed, scope.unpack(state), strict=True))
        for number, x in passed.items():
            is_cheap = x.op is ops.CONSTANT or value_of(x.array.element_count) <= _LARGEST_EVALUATED
            if is_cheap and number not in varying and (value := outer.value_of(x)) is not None:
                received[number] = scope.literal(value, x.array.dtype)
        arguments = _with_arrays(scope, arguments, received)
        entry = dict(scope.variables)
        try:
            self.results = scope.inline(scope, function, arguments[: -len(FAULT)])
        except FuselError as error:  # It may never run, so only running it may raise this.
            raise UnsupportedError(str(error)) from None
        self.written = [handle for handle, value in scope.variables.items() if value is not entry[handle]]


def translate_if(
    scope: Scope, branches: Sequence[Function], condition: Symbolic, *arguments: Symbolic
) -> list[Symbolic]:
    is_true = _truth(scope, condition)
    if (known := scope.value_of(is_true)) is not None:
        return scope.inline(scope, branches[0 if known else 1], arguments)
    return _choose(scope, branches, is_true, arguments)


def translate_case(
    scope: Scope, branches: Sequence[Function], index: Symbolic, *arguments: Symbolic
) -> list[Symbolic]:
    index = as_scalar(index, DType.S32)
    if (known := scope.value_of(index)) is not None:
        return scope.inline(scope, branches[int(known) if 0 <= known < len(branches) else -1], arguments)
    return _choose(scope, branches, index, arguments)


def _choose(
    scope: Scope,
    branches: Sequence[Function],
    index: Instruction,
    arguments: Sequence[Symbolic],
) -> list[Symbolic]:
    arguments = [*arguments, *FAULT]
    callees = [_Callee(scope, branch, arguments) for branch in branches]
    written = list(dict.fromkeys(handle for callee in callees for handle in callee.written))
    returned = [[*callee.results, *written] for callee in callees]
    for number, column in enumerate(zip(*returned, strict=True)):
        model = max(column, key=lambda x: isinstance(x, Stacked) and x.buffer is not None)
        for callee, results in zip(callees, returned, strict=True):
            results[number] = _allocate_like(callee.scope, results[number], model)
            if not _is_alike(results[number], model):
                raise UnsupportedError(f"the branches give result {number} different shapes")
    for callee, results in zip(callees, returned, strict=True):
        callee.scope.computation.root = callee.scope.pack(list(_arrays(callee.scope, results).values()))
    called = [callee.scope.computation for callee in callees]
    if any(computation.root.shape != called[0].root.shape for computation in called):
        raise UnsupportedError("the branches leave a variable with different shapes")
    operand = scope.pack(list(_arrays(scope, arguments).values()))
    chosen = scope.emit(ops.CONDITIONAL, index, *[operand] * len(called), called=called)
    numbers = _arrays(callees[0].scope, returned[0])
    results = _with_arrays(scope, returned[0], dict(zip(numbers, scope.unpack(chosen), strict=True)))
    return results[: len(results) - len(written)]


def translate_while(scope: Scope, functions: Sequence[Function], *arguments: Symbolic) -> list[Symbolic]:
    state = [*arguments, *FAULT]
    varying = {number for number in range(len(state)) if not functions[1].keeps(number)}
    # Only translating the body tells which variables it writes, and what shape its lists' elements have.
    while True:
        body = _Callee(scope, functions[1], state, varying)
        pairs = list(zip(state, [*body.results, *FAULT], strict=True))
        written = {number for number, x in enumerate(state) if x in body.written}
        allocated = [_allocate_like(scope, x, result) for x, result in pairs]
        if written <= varying and allocated == state:
            break
        state, varying = allocated, varying | written
    results = [_allocate_like(body.scope, result, x) for x, result in pairs]
    before, after = _arrays(scope, state), _arrays(body.scope, results)
    for number, (x, result) in enumerate(zip(state, results, strict=True)):
        if not _is_alike(x, result) or (number in before and before[number].shape != after[number].shape):
            raise UnsupportedError(f"loop variable {number} changes its shape")
    body.scope.computation.root = body.scope.pack(list(after.values()))
    test = _Callee(scope, functions[0], state, varying)
    if set(test.written) - set(FAULT):
        raise UnsupportedError("the loop's condition writes a variable")
    test.scope.computation.root = goes_on = _truth(test.scope, test.results[0])
    called = [test.scope.computation, body.scope.computation]
    loop = scope.emit(ops.WHILE, scope.pack(list(before.values())), called=called)
    # On the values that follow a failed check, a loop might never end.
    if test.written or (scope.messages and not _ends_soon(loop, test.scope, goes_on)):
        test.scope.computation.root = (test.scope.is_sound() & Term(test.scope, goes_on)).instruction
    scope.known[loop] = None  # Even on constants, a loop is never run at compile time.
    changing = varying - ({len(arguments), len(arguments) + 1} - written)
    final = zip(before, scope.unpack(loop), strict=True)
    outputs = _with_arrays(scope, state, {number: x for number, x in final if number in changing})
    if test.written:  # A condition cannot pass on its own fault, so its last run is repeated.
        scope.inline(scope, functions[0], outputs[: len(arguments)])
    return outputs[: len(arguments)]


def _ends_soon(loop: Instruction, test: Scope, goes_on: Instruction) -> bool:
    """Whether a counter and a small constant bound the loop. It is then left as one that can be counted."""
    if goes_on.op is ops.AND:
        return any(_ends_soon(loop, test, part) for part in goes_on.operands)
    if goes_on.op is not ops.COMPARE or goes_on.attrs.direction is not at.Direction.LT:
        return False
    # A limit that varies is the size of an array.
    counter, limit = state_index(goes_on.operands[0]), test.value_of(goes_on.operands[1])
    return (
        counter is not None
        and limit is not None
        and counter_step(loop, counter) == 1
        and value_of(limit.item()) <= _FEW_TRIPS
    )


def _arrays(scope: Scope, values: Sequence[Symbolic]) -> dict[int, Instruction]:
    """The array behind each value that has one, by the value's number."""
    found = (
        scope.variables[x] if isinstance(x, Handle) else x.buffer if isinstance(x, Stacked) else x
        for x in values
    )
    return {number: array for number, array in enumerate(found) if array is not None}


def _with_arrays(scope: Scope, values: Sequence[Symbolic], arrays: dict[int, Instruction]) -> list[Symbolic]:
    """The same values with these arrays behind them. A handle's becomes the value of its variable."""
    results = list(values)
    for number, array in arrays.items():
        match values[number]:
            case Handle() as handle:
                scope.variables[handle] = array
            case Stacked() as items:
                results[number] = replace(items, buffer=array)
            case _:
                results[number] = array
    return results


def _allocate_like(scope: Scope, x: Symbolic, model: Symbolic) -> Symbolic:
    if isinstance(x, Stacked) and isinstance(model, Stacked) and model.buffer is not None:
        return scope.allocated(x, model.buffer.array.dims[1:])
    return x


def _is_alike(x: Symbolic, y: Symbolic) -> bool:
    if isinstance(x, Stacked) and isinstance(y, Stacked):
        return (x.dtype, x.length, x.buffer and x.buffer.shape) == (
            y.dtype,
            y.length,
            y.buffer and y.buffer.shape,
        )
    return x.shape == y.shape if isinstance(x, Instruction) and isinstance(y, Instruction) else x == y


def _truth(scope: Scope, condition: Symbolic) -> Instruction:
    """As `values.truth`."""
    x = as_array(condition)
    if x.array.rank:
        return scope.constant(np.array(x.array.element_count > 0))
    return x if x.array.dtype is DType.PRED else scope.compare(x, at.Direction.NE, scope.full(x.array, 0))
