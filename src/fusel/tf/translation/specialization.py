"""A function as an HLO module for one signature, and how arguments and results pass to and from it.

A signature holds an argument that decides a shape by value, every other by type and shape, and says which
handles alias. Of segment ids it also holds the last.
Variables are read on entry and written on exit, unless a check has failed.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from fusel.errors import ExecutionError, UnsupportedError
from fusel.hlo import limits
from fusel.hlo.build.operand import Operand, stack
from fusel.hlo.build.sizes import varies
from fusel.hlo.dtype import Array, DType
from fusel.hlo.module import Instruction, Module
from fusel.hlo.shape import Dims, Shape
from fusel.tf.graph import Function, Library
from fusel.tf.translation.nodes import inline
from fusel.tf.translation.scope import FAULT, Handle, Scope, Stacked, Symbolic
from fusel.tf.values import TensorList, Value, Variable

Execute = Callable[..., Any]  # Runs the module on arrays, and gives a tuple of new arrays.


@dataclass(frozen=True, slots=True)
class Specialization:
    passed: list[int]  # The argument behind each of the module's parameters.
    results: list[Handle | Stacked | None]  # None for an array.
    written: list[int]  # The arguments whose variables get the module's last results.
    is_plain: bool  # Arrays in, arrays out.
    messages: Sequence[tuple[str, str]]  # If the module has checks, its very last result is its fault.

    def run(self, execute: Execute, arguments: Sequence[Value]) -> Sequence[Value]:
        if self.is_plain:
            outputs: Sequence[Value] = execute(*[arguments[number] for number in self.passed])
        else:
            outputs = execute(*[_contents(arguments[number]) for number in self.passed])
        if self.messages:
            outputs, (fault, value) = outputs[:-1], outputs[-1].tolist()
            if fault:
                node, message = self.messages[fault - 1]
                raise ExecutionError(f"{node}: {message.format(value)}")
        if self.is_plain:
            return outputs
        arrays = iter(outputs)
        results: list[Value] = []
        for result in self.results:
            if isinstance(result, Stacked):
                buffer = next(arrays) if result.buffer else None
                items = tuple(None if buffer is None else buffer[i, ...] for i in range(result.length))
                results.append(TensorList(result.dtype.numpy, result.element_dims, items))
            else:
                results.append(arguments[result.argument] if isinstance(result, Handle) else next(arrays))
        for number, array in zip(self.written, arrays, strict=True):
            arguments[number].assign(array, is_shared=False)
        return results


class Specializer:
    """With `freezes`, a variable that still holds its value from the checkpoint becomes a constant."""

    def __init__(
        self,
        function: Function,
        library: Library,
        by_value: Container[int],
        by_last: Container[int | None],
        freezes: bool,
    ) -> None:
        self.function = function
        self._library = library
        self._by_value = [number in by_value for number in range(len(function.parameters))]
        self._by_last = [n for n, whole in enumerate(self._by_value) if n in by_last and not whole]
        self._freezes = freezes

    def signature(self, arguments: Sequence[Value]) -> Hashable | None:
        """None if HLO has no form for one of them, as for an uninitialised variable or a ragged list."""
        parts: list[Hashable] = []
        first_handles: dict[Variable, int] = {}
        for x, by_value in zip(arguments, self._by_value, strict=True):
            if type(x) is np.ndarray:
                parts.append((x.dtype, x.shape, x.tobytes()) if by_value else (x.dtype, x.shape))
            elif type(x) is Variable and x.value is not None:
                first = first_handles.setdefault(x, len(parts))
                parts.append(
                    (first, x) if x.is_frozen and self._freezes else (first, x.value.dtype, x.value.shape)
                )
            elif type(x) is TensorList and x.capacity < 0:
                shapes = frozenset(item.shape for item in x.items if item is not None)
                if len(shapes) > 1:
                    return None
                parts.append((x.dtype, x.element_dims, len(x.items), shapes))
            else:
                return None
        return (*parts, *self._lasts(arguments).values()) if self._by_last else tuple(parts)

    def _lasts(self, arguments: Sequence[Value]) -> dict[int, int]:
        given = {number: arguments[number] for number in self._by_last}
        return {
            n: x.item(-1)
            for n, x in given.items()
            if type(x) is np.ndarray and x.size and x.dtype.kind in "iu"
        }

    def measure(self, arguments: Sequence[Value], signature: Any) -> tuple[Hashable, tuple[int, ...], range]:
        """The signature in parts: what padding cannot hide, its other numbers, and which are dims."""
        kind, dims, values = list(signature[: len(arguments)]), list[int](), list[int]()
        for number, x in enumerate(arguments):
            if type(x) is np.ndarray and not self._by_value[number]:
                kind[number] = x.dtype, x.ndim
                dims += x.shape
            elif _is_sizes(x):
                kind[number] = x.dtype, x.shape
                values += x.reshape(-1).tolist()
        lasts = signature[len(arguments) :]
        return (*kind, len(lasts)), (*dims, *values, *lasts), range(len(dims))

    def specialize(
        self, arguments: Sequence[Value], numbers: Iterable[Any] | None = None
    ) -> tuple[Module, Specialization]:
        """The arguments must have a signature. `numbers` take the place of those that `measure` finds."""
        dims, values, lasts = dict[int, Dims](), dict[int, Array](), self._lasts(arguments)
        if numbers is not None:
            rest, arrays = iter(numbers), {n: x for n, x in enumerate(arguments) if type(x) is np.ndarray}
            dims = {n: tuple(islice(rest, x.ndim)) for n, x in arrays.items() if not self._by_value[n]}
            sizes = {n: x for n, x in arrays.items() if n not in dims and _is_sizes(x)}
            values = {n: np.fromiter(rest, object, x.size).reshape(x.shape) for n, x in sizes.items()}
            lasts = dict(zip(lasts, rest, strict=True))
        scope, passed = Scope(self.function.name, self._library, [], inline), list[int]()
        scope.variables = dict.fromkeys(FAULT, scope.full(Shape(DType.S64), 0))

        def receive(number: int, is_constant: bool) -> Instruction:
            array = _contents(arguments[number])
            if array.dtype == object:
                raise UnsupportedError("it is given strings, which HLO has no type for")
            if number in values:
                return scope.literal(values[number], DType.of(array.dtype))
            if is_constant:  # A copy, unless nobody can change it.
                return scope.constant(array.copy() if self._by_value[number] else array)
            passed.append(number)
            parameter = scope.parameter(
                len(passed) - 1, Shape(DType.of(array.dtype), dims.get(number, array.shape))
            )
            if number in lasts:
                scope.lasts[parameter] = lasts[number]
            return parameter

        symbols: list[Symbolic] = []
        handles: dict[Variable, Handle] = {}
        for number, x in enumerate(arguments):
            if isinstance(x, Variable):
                if x not in handles:
                    handles[x] = Handle(number)
                    scope.variables[handles[x]] = receive(number, x.is_frozen and self._freezes)
                symbols.append(handles[x])
            elif isinstance(x, TensorList):
                buffer = receive(number, False) if any(item is not None for item in x.items) else None
                symbols.append(Stacked(DType.of(x.dtype), len(x.items), x.element_dims, buffer))
            else:
                symbols.append(receive(number, self._by_value[number]))
        entry = dict(scope.variables)
        results = inline(scope, self.function, symbols)
        fault = stack([Operand(scope, scope.variables.pop(handle)) for handle in FAULT], 0).instruction
        written = {h.argument: value for h, value in scope.variables.items() if value is not entry[h]}
        if any(isinstance(x, Stacked) and varies(x.length, *x.element_dims or ()) for x in results):
            raise UnsupportedError("it returns a list whose size varies")
        outputs = [x.buffer if isinstance(x, Stacked) else x for x in results]
        scope.computation.root = scope.pack(
            [
                *(x for x in outputs if isinstance(x, Instruction)),
                *written.values(),
                *[fault] * bool(scope.messages),
            ]
        )
        is_plain = all(isinstance(x, Instruction) for x in (*symbols, *results))
        forms = [None if isinstance(x, Instruction) else x for x in results]
        return Module(self.function.name, scope.computation), Specialization(
            passed, forms, list(written), is_plain, scope.messages
        )


def _is_sizes(x: Value) -> bool:
    return type(x) is np.ndarray and x.dtype.kind == "i" and x.itemsize >= 4 and x.size <= limits.MAX_RANK


def _contents(x: Value) -> Array:
    if isinstance(x, Variable):
        return x.read()
    return np.stack(x.filled()) if isinstance(x, TensorList) else x
