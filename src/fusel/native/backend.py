"""Links relocatable objects into this process."""

import weakref
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any

from llvmlite import binding as llvm

from fusel.errors import load_error
from fusel.native.target import OperatingSystem, host_target
from fusel.native.turns import LLVM_LOCK, run_when_free

_LIBRARIES_PER_LINKER = 32


class Library:
    """Objects linked with each other and into this process. Their code lives as long as this handle does."""

    def __init__(
        self, objects: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int] | None = None
    ) -> None:
        self._tracker: Any
        if host_target().system is OperatingSystem.WINDOWS:
            from fusel.native.coff import CoffLibrary

            self._tracker = CoffLibrary(list(objects), imports or {})
            return
        builder = llvm.JITLibraryBuilder()
        for object_code in objects:
            builder.add_object_img(object_code)
        builder.add_current_process()
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with LLVM_LOCK:
            linker = _Linker.with_room()
            self._tracker = linker.link(builder)
            weakref.finalize(self, run_when_free, partial(linker.unlink, self._tracker)).atexit = False

    def address(self, name: str) -> int:
        return int(self._tracker[name])


class _Linker:
    """LLVM's keeps some kilobytes for each library that it ever linked, so it is given only a few."""

    _newest: "_Linker | None" = None

    def __init__(self) -> None:
        initialize()
        # The other kind maps code and constants apart, and aborts if large arrays leave 2 GB between them.
        self._jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        self._linked = self._alive = 0

    @classmethod
    def with_room(cls) -> "_Linker":
        if cls._newest is None or cls._newest._linked == _LIBRARIES_PER_LINKER:
            cls._newest = cls()
        return cls._newest

    def link(self, builder: Any) -> Any:
        self._linked += 1
        try:
            tracker = builder.link(self._jit, f"fusel{self._linked}")
        except RuntimeError as error:
            raise load_error(error) from None
        self._alive += 1
        return tracker

    def unlink(self, tracker: Any) -> None:
        tracker.close()
        self._alive -= 1
        if not self._alive and self._linked == _LIBRARIES_PER_LINKER:
            self._jit.close()


@cache
def initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
