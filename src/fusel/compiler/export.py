"""Exports a program for C: a header, an object, and a shared library where there is a linker.

The object holds the kernels that `fusel.compile` would run on the same CPU, and needs no part of fusel.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.cpu.export_entry import write_export_entry
from fusel.backends.cpu.export_header import print_header
from fusel.backends.cpu.generator import CpuCode
from fusel.backends.cpu.machine import choose_cpu
from fusel.compiler.compilation import Compilation
from fusel.compiler.progress import show_progress
from fusel.compiler.store.files import checked_path, writing
from fusel.compiler.weights import Unbound
from fusel.errors import ArgumentError, UnsupportedError
from fusel.hlo.module import Metadata, Module
from fusel.hlo.ops.custom_calls import is_host_callback
from fusel.hlo.text.source import printable
from fusel.native.abi import ALIGNMENT
from fusel.native.target import Target, host_target
from fusel.runtime.image import Image
from fusel.runtime.resources import choose_threads

_LAPACK = ("-llapack", "-lblas")
_CALLBACK_ADVICE = """\
Remove the jax.debug.print, pure_callback or io_callback, or compute its result outside and pass it in.
Diffrax and Equinox raise their errors from a callback: set EQX_ON_ERROR=nan in the environment before
importing them. To learn whether a solve failed, also pass throw=False and return its `result`."""


@dataclass(frozen=True)
class Export:
    """What was written, and what a program that uses the object must link with."""

    header: Path
    object: Path
    shared_library: Path | None
    libraries: tuple[str, ...]


def export_module(
    module: Module,
    directory: str | os.PathLike[str],
    name: str,
    *,
    triple: str | None = None,
    cpu: str | None = None,
    threads: int = 1,
) -> Export:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,127}", name):
        raise ArgumentError(
            f"the name {name!r} cannot be used in C; give a letter, then letters, digits and underscores"
        )
    folder, target, threads = checked_path(directory), choose_cpu(triple, cpu), choose_threads(threads)
    with show_progress(module.name) as progress:
        progress.stage = "compiling for export"
        compilation = Compilation(module, CpuBackend(), target)
        _refuse_callbacks(compilation.optimized)
        code = compilation.code()
        assert isinstance(code, CpuCode)
        bound = Unbound(Image(b"", code.interface), compilation.prologue).bind(compilation.optimized.weights)
        write_export_entry(code.unit, bound.interface, f"{name}_run", threads)
        image = code.image()
    interface = image.interface
    libraries = (*_LAPACK * bool(interface.lapack_routines), "-lm", *["-pthread"] * (threads > 1))
    # Never 0, which C allows for no array and for which malloc may return null.
    scratch_bytes = max(interface.arena_bytes + threads * interface.local_bytes, ALIGNMENT)
    header = print_header(
        module, name, target, scratch_bytes=scratch_bytes, threads=threads, libraries=libraries
    )
    shared = _link_shared(image.object_code, f"lib{name}.so", target, libraries)

    header_path, object_path, shared_path = (folder / f for f in (f"{name}.h", f"{name}.o", f"lib{name}.so"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if shared is None:
            shared_path.unlink(missing_ok=True)  # One from an earlier export would not fit the new header.
    except OSError as error:
        raise ArgumentError(f"cannot write in {folder}: {error.strerror or error}") from None
    with writing(object_path) as file:
        file.write(image.object_code)
    with writing(header_path) as file:
        file.write(header.encode())
    if shared is not None:
        with writing(shared_path, 0o777) as file:
            file.write(shared)
    return Export(header_path, object_path, None if shared is None else shared_path, libraries)


def _refuse_callbacks(module: Module) -> None:
    complaints: dict[str, None] = {}
    for computation in module.computations():
        for x in filter(is_host_callback, computation.instructions):
            source = x.metadata or Metadata()
            path, line = (
                (source.source_file, source.source_line) if source.source_file else (module.path, x.line)
            )
            place = f"{path}:{line}: error: " if line else ""
            complaints[
                f"{place}an export cannot call back into Python, as {source.op_name or x.name} does"
            ] = None
    if complaints:
        raise UnsupportedError(printable("\n".join([*list(complaints)[:10], _CALLBACK_ADVICE])))


def _link_shared(
    object_code: bytes, file_name: str, target: Target, libraries: Sequence[str]
) -> bytes | None:
    """None if no linker here can do it. Without LAPACK at hand, its routines are left for the final link."""
    if target.architecture == host_target().architecture:
        linker = os.environ.get("CC", "").split() or ["cc"]
    else:
        linker = [f"{target.architecture}-linux-gnu-gcc"]
    # With nodelete, dlclose cannot unmap the code of a worker thread.
    options = ["-shared", f"-Wl,-soname,{file_name}", "-Wl,-z,nodelete"]
    without_lapack = tuple(library for library in libraries if library not in _LAPACK)
    with suppress(OSError), tempfile.TemporaryDirectory() as folder:
        source, linked = Path(folder, "program.o"), Path(folder, file_name)
        source.write_bytes(object_code)
        for attempt in dict.fromkeys([tuple(libraries), without_lapack]):
            command = [*linker, *options, str(source), "-o", str(linked), *attempt]
            if subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0:
                return linked.read_bytes()
    return None
