"""Gets a program for this machine, from a file, the cache or the compiler.

Whatever knows of graphs is imported only when there is one: a hit for a text needs none.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from fusel.backends.protocol import Backend, Loaded
from fusel.backends.table import find_backend
from fusel.collector import collector_paused
from fusel.compiler.fixed_arguments import BoundOnCall
from fusel.compiler.program import Program, Request
from fusel.compiler.store.cache import Entry, cached_object, digest_text
from fusel.compiler.store.executables import SavedExecutable
from fusel.compiler.unbound import Unbound, frozen
from fusel.compiler.watching import WATCHERS
from fusel.hlo.dtype import Array
from fusel.runtime.imports import Callback
from fusel.runtime.lowlevel.library import native_runtime
from fusel.runtime.resources import choose_threads

if TYPE_CHECKING:
    from fusel.hlo.module import Module

__all__ = ["Program", "compile_module", "compile_text", "load_code", "load_executable"]


@collector_paused()
def compile_module(
    module: Module,
    device: str = "cpu",
    threads: int | None = None,
    callbacks: Sequence[Callback] = (),
    *,
    is_only_called: bool = False,
) -> Program:
    """A program that is never saved or profiled needs no copy of a weight that only its prologue reads."""
    from fusel.compiler.weights import snapshot

    source = snapshot(module)
    if not is_only_called:
        source.weights = tuple(map(frozen, source.weights))
    return _compile_lifted(source, find_backend(device), threads, callbacks)


@collector_paused()
def compile_text(
    text: str | bytes,
    parse: Callable[[], Module],
    device: str = "cpu",
    threads: int | None = None,
    callbacks: Sequence[Callback] = (),
    stored: Unbound | None = None,
) -> Program:
    """`parse` reads `text`. It is not called if the cache has the program, unless the text holds weights.

    `stored` is the code of an earlier program for the same text.
    """
    backend = find_backend(device)

    def source() -> Module:
        from fusel.compiler.weights import lift_weights

        module = parse()
        lift_weights(module)
        return module

    request = Request(source, backend, choose_threads(threads), callbacks)
    if WATCHERS and backend.is_stored:
        return WATCHERS[0].compile(request)
    if stored:
        return _load(stored, source().weights, request)
    entry = _entry(partial(digest_text, text), backend)
    if (code := entry.fetch()) is None:
        module = source()
        if module.weights:
            return _compile_lifted(module, backend, threads, callbacks)
        entry.store(code := _generate(module, request, is_given_up=True))
    return _load(code, (), request)


def load_executable(path: str | os.PathLike[str], threads: int | None = None) -> Program:
    """Code that was saved by another release, or on another CPU, is compiled again from the file's HLO."""
    saved, backend = SavedExecutable(path), find_backend("cpu")
    if not WATCHERS and (code := saved.code(backend.machine())):
        return _load(code, saved.weights, Request(saved.module, backend, choose_threads(threads)))
    return compile_module(saved.module(), threads=threads)


def _compile_lifted(
    module: Module, backend: Backend[Any], threads: int | None, callbacks: Sequence[Callback]
) -> Program:
    from fusel.compiler.store.digest import digest_module

    request = Request(lambda: module, backend, choose_threads(threads), callbacks)
    if WATCHERS and backend.is_stored:
        return WATCHERS[0].compile(request)
    entry = _entry(partial(digest_module, module), backend)
    if (code := entry.fetch()) is None:
        entry.store(code := _generate(module, request))
    return _load(code, module.weights, request)


def _entry(digest: Callable[[], bytes], backend: Backend[Any]) -> Entry:
    """The machine is the one option that the code depends on: threads and callbacks are bound afterwards."""
    return Entry(digest if backend.is_stored else None, backend.machine())


@collector_paused()
def _generate(module: Module, request: Request, is_given_up: bool = False) -> Unbound:
    from fusel.compiler.compilation import Compilation

    backend = request.backend
    compilation = Compilation(module, backend, backend.machine(), is_given_up=is_given_up)
    return compilation.unbound(is_run_next=request.threads > 1)


def _load(code: Unbound, weights: Sequence[Array], request: Request) -> Program:
    return Program(load_code(code, weights, request), request, code)


def load_code(code: Unbound, weights: Sequence[Array], request: Request) -> Loaded:
    native_runtime(cached_object)  # Else the executable compiles it, being below the cache.

    def load(arguments: Sequence[Array]) -> Loaded:
        image = code.bind(weights, arguments, request.threads)
        return request.backend.load(image, request.threads, request.callbacks)

    def compile_without(numbers: Collection[int]) -> Loaded:
        module = request.source()
        fixed, immutable = (
            each.difference(numbers) for each in (module.fixed_parameters, module.immutable_parameters)
        )
        module = replace(module, fixed_parameters=fixed, immutable_parameters=immutable)
        return _compile_lifted(module, request.backend, request.threads, request.callbacks).executable

    return BoundOnCall(code, load, compile_without) if code.fixed_parameters else load(())
