"""What `fusel.jit` returns. JAX traces, lowers and dispatches the function; fusel compiles and runs it."""

import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import jax
import numpy as np

from fusel.backends.table import find_backend
from fusel.compiler.unbound import frozen
from fusel.hlo import ops
from fusel.hlo.attributes import Literal
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import Array
from fusel.hlo.module import Donation, Module
from fusel.jax import private
from fusel.jax.constants import detach_constants
from fusel.jax.guest import compile_guest, original_failure

Result = TypeVar("Result")
Value = TypeVar("Value")

# A compiler option carries a function's number. It also keeps our programs apart in JAX's caches.
_OPTION = "fusel_jit"
_flatten = jax.tree_util.default_registry.flatten
_numbers = itertools.count(1)
_functions: "weakref.WeakValueDictionary[int, Jitted[Any]]" = weakref.WeakValueDictionary()


class Jitted(functools.partial[Result]):
    """A function that is compiled once for each signature that it is called with.

    As a `partial`, it takes a call straight to JAX's native dispatcher, and does not even pack the arguments.
    """

    def __init__(self, function: Callable[..., Result], options: dict[str, Any], device: str = "cpu") -> None:
        find_backend(device)
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._options = options
        self._device = device
        _functions[number := next(_numbers)] = self
        # JAX keeps what it has lowered by the function, and lowers ours a little differently.
        self._own = functools.wraps(function, updated=())(lambda *args, **kwargs: function(*args, **kwargs))
        self._jitted = jax.jit(self._own, compiler_options={_OPTION: number}, **options)
        self._static_positions, self._static_names = private.static_arguments(self._jitted)
        self._dispatch, self._slow_path = private.dispatcher(self._jitted, self._on_miss)
        self._calls_python = False
        self._send_calls_to(self._dispatch)

    def _send_calls_to(self, callee: Callable[..., Any]) -> None:
        if self.func != callee:  # A running call only borrows it.
            self.__setstate__((callee, (), None, vars(self)))  # type: ignore[attr-defined]

    def _on_miss(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any, bool]:
        if private.is_transforming() or private.is_debugging():
            return self._call_converted(self._function, _as_jax, args, kwargs), None, False
        if any(type(leaf) is np.ndarray for leaf in jax.tree.leaves((args, kwargs))):
            self._send_calls_to(self._call_carefully)
            if _has_swapped(args, kwargs):
                return self._call_converted(self._on_miss, _in_native_order, args, kwargs)[0], None, False
        with self._placed():
            result, kept, _ = self._recovering(self._slow_path, *args, **kwargs)
            return (
                result,
                private.with_own_constants(kept, lambda: self._jitted.lower(*args, **kwargs)),
                False,
            )

    def _call_carefully(self, /, *args: Any, **kwargs: Any) -> Any:
        """Once there have been NumPy arrays, whose byte order the dispatcher ignores, or callbacks."""
        if _has_swapped(args, kwargs):
            return self._call_converted(self._call_carefully, _in_native_order, args, kwargs)
        if self._calls_python:
            return self._recovering(self._dispatch, *args, **kwargs)
        return self._dispatch(*args, **kwargs)

    @contextmanager
    def _placed(self) -> Iterator[None]:
        """For a GPU too, fusel compiles what JAX lowers for the CPU."""
        placement = nullcontext() if self._device == "cpu" else jax.default_device(jax.devices("cpu")[0])
        with placement, private.lowering_for_fusel():
            yield

    def _recovering(self, call: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Value:
        """A callback's exception reaches the caller as itself."""
        try:
            result = call(*args, **kwargs)
            return _once_ready(result) if self._calls_python else result
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if (failure := original_failure(error)) is None:
                raise
        raise failure

    def _compile(self, backend: Any, module: Any, devices: Any, options: Any, callbacks: Any) -> Any:
        if private.is_ours(backend):
            return backend.compile_and_load(module, devices, options, callbacks, device=self._device)
        executable, calls_python = compile_guest(backend, module, devices, options, callbacks, self._device)
        if calls_python:
            self._calls_python = True
            self._send_calls_to(self._call_carefully)
        return executable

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
        from fusel.stablehlo.reader import parse_stablehlo

        with self._placed():
            lowered = jax.jit(self._own, keep_unused=True, **self._options).lower(*args, **kwargs)
        # JAX's own conversion to HLO would turn x + 0 into x.
        source, detached = detach_constants(lowered.compiler_ir("stablehlo"))
        module = parse_stablehlo(
            source.operation.get_asm(enable_debug_info=True), "<lowered by JAX>", detached
        )
        token_count, constants = private.lowered_constants(lowered)
        if constants:
            _embed_constants(module, token_count, constants)
        return module

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no compiled programs."""
        return Jitted, (self._function, self._options, self._device)

    def __repr__(self) -> str:
        return f"fusel.jit({self._function!r})"


def _as_jax(leaf: Any) -> Any:
    """A function written for tracing expects JAX arrays, even where its caller gave NumPy's."""
    is_number = isinstance(leaf, np.ndarray | np.generic | int | float | complex)
    return jax.numpy.asarray(_in_native_order(leaf)) if is_number and np.asarray(leaf).itemsize else leaf


def _has_swapped(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    for leaf in _flatten((args, kwargs))[0]:  # noqa: SIM110  # Quicker than `any`.
        if type(leaf) is np.ndarray and not leaf.dtype.isnative:
            return True
    return False


def _in_native_order(leaf: Any) -> Any:
    """JAX refuses to trace a byte-swapped array."""
    is_swapped = isinstance(leaf, np.ndarray) and not leaf.dtype.isnative
    return leaf.astype(leaf.dtype.newbyteorder()) if is_swapped else leaf


def _embed_constants(module: Module, first: int, values: list[Array]) -> None:
    """Turn the parameters from number `first` on into constants, and renumber those that follow."""
    entry, builder = module.entry, Builder(module.entry)
    for offset, old in enumerate(entry.parameters[first:]):
        builder.metadata = old.metadata
        if offset < len(values):
            new = builder.emit(ops.CONSTANT, attrs=Literal(frozen(values[offset])), shape=old.shape)
        else:
            new = builder.parameter(first + offset - len(values), old.shape)
        new.name = old.name
        entry.replace_uses(old, new)
        entry.remove(old)
    module.donations = tuple(Donation(n - len(values), result) for n, result in module.donations)


def _once_ready(result: Value) -> Value:
    """XLA may leave a failure in the results, to be raised when they are read."""
    if not private.is_transforming():
        jax.block_until_ready(result)
    return result


private.intercept_compiling(_OPTION, lambda number, *request: _functions[number]._compile(*request))
