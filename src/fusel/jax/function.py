"""What `fusel.jit` returns. JAX traces and lowers the function; fusel compiles and runs it."""

import functools
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from fusel.backends.table import find_backend
from fusel.compiler.driver import compile_module
from fusel.compiler.weights import frozen
from fusel.errors import UnsupportedError
from fusel.hlo import ops
from fusel.hlo.attributes import Literal, Weight
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import Array, DType
from fusel.hlo.module import Donation, Module
from fusel.jax import private
from fusel.jax.platform import PLATFORM
from fusel.stablehlo.reader import parse_stablehlo

Result = TypeVar("Result", covariant=True)
Value = TypeVar("Value")

_MOST_SIGNATURES = 4096  # For one function. Past it, the oldest program is dropped.
_TOKEN = np.zeros((), DType.TOKEN.numpy)


class Jitted(Generic[Result]):
    """A function that is compiled once for each signature that it is called with."""

    def __init__(self, function: Callable[..., Result], options: dict[str, Any], device: str = "cpu") -> None:
        find_backend(device)
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._options = options
        self._device = device
        self._traceable = jax.jit(function, keep_unused=True, **options)
        self._static_positions, self._static_names = private.static_arguments(self._traceable)
        self._executables: dict[Hashable, _Executable | Callable[..., Result]] = {}
        self._compiling = threading.RLock()
        self._on_plugin: Callable[..., Result] | None = None  # While the latest call was placed there.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Result:
        if private.is_transforming() or private.is_debugging():
            return self._call_converted(self._function, _as_jax, args, kwargs)
        if on_plugin := self._on_plugin:
            try:
                return on_plugin(*args, **kwargs)
            except private.PlacedElsewhere:
                self._on_plugin = None
        signature, leaves = private.flatten_call(args, kwargs, self._static_positions, self._static_names)
        try:
            executable = self._executables.get(signature)
        except (TypeError, ValueError):
            self._traceable.trace(*args, **kwargs)  # JAX says which static argument cannot be hashed.
            raise
        if executable is None:
            with self._compiling:
                executable = self._executables.get(signature)
                if executable is None:
                    lowered = self._call_converted(self._lower_call, _in_native_order, args, kwargs)
                    if self._device == "cpu" and private.platform_of(lowered) == PLATFORM:
                        executable = private.jit_on_plugin(self._function, self._options)
                    else:
                        executable = _Executable(lowered, list(map(_in_native_order, leaves)), self._device)
                    if len(self._executables) == _MOST_SIGNATURES:
                        del self._executables[next(iter(self._executables))]
                    self._executables[signature] = executable
        if not isinstance(executable, _Executable):
            self._on_plugin = executable
            return executable(*args, **kwargs)
        result: Result = executable.run(leaves)
        return result

    def _lower_call(self, /, *args: Any, **kwargs: Any) -> Any:
        """For a GPU too, fusel compiles what JAX lowers for the CPU."""
        with nullcontext() if self._device == "cpu" else jax.default_device(jax.devices("cpu")[0]):
            return private.lower_for_fusel(self._traceable.trace(*args, **kwargs))

    def _call_converted(
        self,
        callee: Callable[..., Value],
        convert: Callable[[Any], Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Value:
        """Call `callee`, with `convert` applied to the leaves of the arguments that are not static."""
        static = {position + len(args) * (position < 0) for position in self._static_positions}
        return callee(
            *(arg if i in static else jax.tree.map(convert, arg) for i, arg in enumerate(args)),
            **{
                k: arg if k in self._static_names else jax.tree.map(convert, arg) for k, arg in kwargs.items()
            },
        )

    def lower(self, /, *args: Any, **kwargs: Any) -> Module:
        """The function as HLO for these arguments, which may be `jax.ShapeDtypeStruct`s.

        The module has one parameter for each array among the arguments, and holds its own constants.
        """
        lowering = private.unpack(self._lower_call(*args, **kwargs))
        module = parse_stablehlo(lowering.text, "<lowered by JAX>", lowering.detached)
        _embed(module, lowering.token_count, [Literal(frozen(value)) for value in _closed_over(lowering)])
        return module

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no compiled programs."""
        return Jitted, (self._function, self._options, self._device)

    def __repr__(self) -> str:
        return f"fusel.jit({self._function!r})"


class _Executable:
    """The program for one signature, and the conversions on its way in and out."""

    def __init__(self, lowered: Any, leaves: list[Any], device: str) -> None:
        lowering = private.unpack(lowered)
        module = parse_stablehlo(lowering.text, "<lowered by JAX>", lowering.detached)
        module.weights = _closed_over(lowering)
        _embed(module, lowering.token_count, [Weight(number) for number in range(len(module.weights))])
        self._leading = [_TOKEN] * lowering.token_count
        self._readers = [private.reader(leaf) for leaf in (*leaves, *lowering.closed_refs)]
        if len(self._leading) + len(self._readers) != len(module.entry.parameters):
            raise UnsupportedError("fusel.jit takes arrays, scalars, keys and refs, and pytrees of them")
        self._program = compile_module(module, device, callbacks=lowering.callbacks, is_only_called=True)
        self._token_count, self._writers = lowering.token_count, lowering.writers
        self._closed_refs, self._updated_refs = lowering.closed_refs, lowering.updated_refs
        self._unflatten = lowering.result_tree.unflatten
        # As with jax.jit, a donated array lives on if no result could have taken its place.
        positions = [donation.parameter - len(self._leading) for donation in module.donations]
        self._donated = [
            i for i in positions if i not in self._updated_refs and isinstance(leaves[i], jax.Array)
        ]

    def run(self, leaves: list[Any]) -> Any:
        leaves += self._closed_refs
        arrays = [read(leaf) for read, leaf in zip(self._readers, leaves, strict=True)]
        result = self._program(*self._leading, *arrays)
        outputs = (result if type(result) is tuple else (result,))[self._token_count :]
        values = [write(output) for write, output in zip(self._writers, outputs, strict=True)]
        for position in self._donated:
            leaves[position].delete()
        for position in reversed(self._updated_refs):
            private.overwrite(leaves[position], values.pop())
        return self._unflatten(values)


def _as_jax(leaf: Any) -> Any:
    """A function written for tracing expects JAX arrays, even where its caller gave NumPy's."""
    is_number = isinstance(leaf, np.ndarray | np.generic | int | float | complex)
    return jax.numpy.asarray(_in_native_order(leaf)) if is_number and np.asarray(leaf).itemsize else leaf


def _in_native_order(leaf: Any) -> Any:
    """JAX refuses to trace a byte-swapped array."""
    is_swapped = isinstance(leaf, np.ndarray) and not leaf.dtype.isnative
    return leaf.astype(leaf.dtype.newbyteorder()) if is_swapped else leaf


def _closed_over(lowering: private.Lowering) -> tuple[Array, ...]:
    return tuple(private.reader(constant)(constant) for constant in lowering.constants)


def _embed(module: Module, first: int, values: Sequence[Literal | Weight]) -> None:
    """Turn the parameters from number `first` on into constants or weights, and renumber the rest."""
    if not values:
        return
    entry, builder = module.entry, Builder(module.entry)
    for offset, old in enumerate(entry.parameters[first:]):
        builder.metadata = old.metadata
        if offset < len(values):
            op = ops.WEIGHT if isinstance(values[offset], Weight) else ops.CONSTANT
            new = builder.emit(op, attrs=values[offset], shape=old.shape)
        else:
            new = builder.parameter(first + offset - len(values), old.shape)
        new.name = old.name
        entry.replace_uses(old, new)
        entry.remove(old)
    module.donations = tuple(Donation(n - len(values), result) for n, result in module.donations)
