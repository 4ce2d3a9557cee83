"""Gets a program for this machine, from a file, the cache or the compiler.

The passes and the code generator are imported only when there is something to compile.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fusel.backends.protocol import AnyImage
from fusel.backends.table import find_backend
from fusel.compiler.program import Program, Request
from fusel.compiler.store.cache import cached_image, emit_cached_object
from fusel.compiler.store.container import read_container
from fusel.compiler.store.digest import digest_module, digest_text
from fusel.compiler.store.files import checked_path
from fusel.compiler.store.image_sections import decode_image
from fusel.errors import ArgumentError, FuselError, ParseError
from fusel.hlo.attributes import Literal
from fusel.hlo.module import Module
from fusel.hlo.text.parser import parse_hlo
from fusel.runtime.imports import Callback
from fusel.runtime.lowlevel.library import native_runtime
from fusel.runtime.resources import choose_threads

__all__ = ["Program", "compile_module", "compile_text", "load_executable"]


def compile_module(
    module: Module, device: str = "cpu", threads: int | None = None, callbacks: Sequence[Callback] = ()
) -> Program:
    source = _snapshot(module)
    return _compile(partial(digest_module, source), lambda: source, device, threads, callbacks)


def compile_text(
    text: str | bytes,
    parse: Callable[[], Module],
    device: str = "cpu",
    threads: int | None = None,
    callbacks: Sequence[Callback] = (),
) -> Program:
    """`parse` reads `text`, and is not called if the cache has the program."""
    return _compile(partial(digest_text, text), parse, device, threads, callbacks)


def load_executable(path: str | os.PathLike[str], threads: int | None = None) -> Program:
    """Code that was saved by another release, or on another CPU, is compiled again from the file's HLO."""
    path = checked_path(path)
    try:
        with open(path, "rb") as file:
            sections = read_container(file)
        if "hlo" not in sections:
            raise ParseError("this file holds no program")
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except FuselError as error:
        raise type(error)(f"{path}: error: {error}") from None

    def parse() -> Module:
        return parse_hlo(str(sections["hlo"], errors="replace"), f"{path} (stored HLO)")

    backend = find_backend("cpu")
    if image := decode_image(sections, backend.machine()):
        return _load(image, Request(parse, backend, choose_threads(threads)))
    return compile_text(bytes(sections["hlo"]), parse, threads=threads)


def _compile(
    digest: Callable[[], bytes],
    source: Callable[[], Module],
    device: str,
    threads: int | None,
    callbacks: Sequence[Callback],
) -> Program:
    backend = find_backend(device)
    request = Request(source, backend, choose_threads(threads), callbacks)
    machine = backend.machine()

    def build() -> Any:
        from fusel.compiler.compilation import Compilation

        return Compilation(source(), backend, machine).image()

    # The machine is the one option that the code depends on: threads and callbacks are bound afterwards.
    return _load(cached_image(digest, machine, build) if backend.is_stored else build(), request)


def _load(image: AnyImage, request: Request) -> Program:
    native_runtime(emit_cached_object)  # Else the executable compiles it, being below the cache.
    return Program(request.backend.load(image, request.threads, request.callbacks), request)


def _snapshot(module: Module) -> Module:
    """A copy that the module's owner cannot change."""
    twin = module.clone()
    for computation in twin.computations():
        for x in computation.instructions:
            if isinstance(x.attrs, Literal) and x.attrs.value.flags.writeable:
                x.attrs = Literal(x.attrs.value.copy())
    return twin
