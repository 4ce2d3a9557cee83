"""The public functions that run programs. Each imports its machinery when it is first called."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from fusel.distributed.group import Group
from fusel.distributed.partition import AUTOMATIC_NOTICE, is_sharded, manual_partitions, may_be_sharded
from fusel.errors import ArgumentError, UnsupportedError
from fusel.hlo.module import Module
from fusel.reading import parse

if TYPE_CHECKING:
    from fusel.compiler.driver import Program
    from fusel.compiler.export import Export
    from fusel.jax.function import Jitted
    from fusel.report.session import Session

Result = TypeVar("Result")
Positions = int | Sequence[int] | None
Names = str | Iterable[str] | None


def _as_module(program: Module | str | bytes) -> Module:
    return program if isinstance(program, Module) else parse(program)


class ModuleGroup(Group):
    """Module `i` runs on device `i`. With `replicas`, there are that many copies of the whole group."""

    def __init__(self, modules: Iterable[Module | str | bytes], replicas: int | None = None) -> None:
        if isinstance(modules, str | bytes) or not isinstance(modules, Iterable):
            raise ArgumentError(f"a group takes a list of modules, not {type(modules).__name__}")
        super().__init__(map(_as_module, modules), replicas)


def evaluate(module: Module | str | bytes, *arrays: Any) -> Any:
    """Run a program in the reference interpreter. The result is an array, or tuples nested as the root is."""
    from fusel.hlo import interpreter

    source = _as_module(module)
    if manual_partitions(source) > 1:
        from fusel.distributed.plan import GroupPlan
        from fusel.distributed.reference import evaluate_group

        return evaluate_group(GroupPlan([source]), [arrays])[0]
    return interpreter.evaluate(source, *arrays)


def compile(module: Module | str | bytes, device: str = "cpu", threads: int | None = None) -> Program:
    """Compile a program to native code. Call what this returns with one array for each parameter."""
    from fusel.compiler.driver import compile_module, compile_text

    if isinstance(module, str | bytes) and not may_be_sharded(module):
        return compile_text(module, functools.partial(parse, module), device=device, threads=threads)
    source = _as_module(module)
    if device == "cpu" and manual_partitions(source) > 1:
        from fusel.distributed.program import compile_partitioned

        return compile_partitioned(source, threads)
    program = compile_module(source, device=device, threads=threads)
    if is_sharded(source):
        warnings.warn(AUTOMATIC_NOTICE, stacklevel=2)
    return program


def profile(*, nan: bool = False) -> Session:
    """A block whose programs are timed by line, as by `fusel profile`. With `nan`, it stops at a NaN."""
    from fusel.report.session import Session

    return Session(nan=nan)


def load_executable(path: str | os.PathLike[str], threads: int | None = None) -> Program:
    """Read what `program.save` wrote. The file is code: load it only from a source that you trust."""
    from fusel.compiler import driver

    return driver.load_executable(path, threads)


def export(
    module: Module | str | bytes | Mapping[str, Module | str | bytes],
    directory: str | os.PathLike[str],
    name: str,
    *,
    target: str | None = None,
    cpu: str | None = None,
    threads: int = 1,
    separate_weights: bool = False,
) -> Export:
    """Write `NAME.h` and `NAME.o`, for C. For a jitted function, pass `function.lower(*arguments)`.

    A dict of programs gives one function for each key, and they share their weights.
    """
    from fusel.compiler.export import export_modules

    modules = (
        {key: _as_module(each) for key, each in module.items()}
        if isinstance(module, Mapping)
        else _as_module(module)
    )
    return export_modules(
        modules, directory, name, triple=target, cpu=cpu, threads=threads, separate_weights=separate_weights
    )


@overload
def jit(
    function: Callable[..., Result],
    *,
    static_argnums: Positions = None,
    static_argnames: Names = None,
    donate_argnums: Positions = None,
    donate_argnames: Names = None,
    device: str = "cpu",
) -> Jitted[Result]: ...


@overload
def jit(
    *,
    static_argnums: Positions = None,
    static_argnames: Names = None,
    donate_argnums: Positions = None,
    donate_argnames: Names = None,
    device: str = "cpu",
) -> Callable[[Callable[..., Result]], Jitted[Result]]: ...


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`jax.jit`, with fusel as the compiler. Use it as a decorator, with or without options."""
    known = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames", "device")
    for name in options:
        if name not in known:
            raise ArgumentError(f"fusel.jit has no option '{name}'; it has {', '.join(known)}")
    if function is None:
        return functools.partial(jit, **options)
    if not callable(function):
        raise ArgumentError(f"fusel.jit takes a function, not {type(function).__name__}")
    try:
        import jax  # noqa: F401
    except ImportError as error:
        raise UnsupportedError(f"fusel.jit needs JAX ({error}); run: pip install 'fusel[jax]'") from None
    from fusel.jax.function import Jitted

    device = options.pop("device", "cpu")
    return Jitted(function, options, device)
