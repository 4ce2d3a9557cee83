"""Loads the generated functions, once in a process, and links them into PJRT's table."""

import ctypes
import threading
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from fusel.compiler.store.cache import cached_object
from fusel.hlo.limits import MAX_RANK
from fusel.hlo.shape import Dims
from fusel.jax import private
from fusel.jax.plugin import protocol
from fusel.jax.plugin.handles import (
    CONNECT,
    GUEST_CALL,
    LAYOUT,
    PROCESS,
    PYTHON_FUNCTIONS,
    RELEASE,
    UNIMPLEMENTED,
    Handle,
)
from fusel.jax.plugin.protocol import ELEMENT_TYPES
from fusel.jax.status import explain
from fusel.jax.words import int64s, words_at
from fusel.native.backend import Library
from fusel.native.target import Target, host_target
from fusel.runtime.lowlevel.foreign import WORD_BYTES, NumPyFunction, immortal, numpy_address
from fusel.runtime.lowlevel.library import native_runtime

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class PluginLibrary:
    def __init__(self) -> None:
        code = cached_object("PJRT functions", host_target(), _write_functions)
        self._library = Library([code], [*protocol.FUNCTIONS, UNIMPLEMENTED, CONNECT, GUEST_CALL, RELEASE])
        self.no_deleter = self._library.address("Layout_Destroy")
        self.releaser = self._library.address(RELEASE)  # A deleter for a Python object.
        self._layouts: dict[Dims, Handle] = {}
        self._process = process = Handle(PROCESS)
        # Unless it is told, JAX sends an old version of StableHLO, in which new operations cannot be written.
        version = b"stablehlo_current_version", protocol.INT64_LIST_ATTRIBUTE, private.stablehlo_version()
        process.fill(
            attribute=process.place(*process.sized(*version)),
            layouts=int64s([self.layout(tuple(reversed(range(rank)))) for rank in range(MAX_RANK + 1)]),
            find_layout=process.reference(lambda rank, axes: self.layout(tuple(words_at(axes)[:rank]))),
            dtypes=[id(dtype.numpy) if dtype else 0 for dtype in ELEMENT_TYPES],
            item_sizes=int64s([dtype.byte_size if dtype else 0 for dtype in ELEMENT_TYPES]),
            array_type=id(np.ndarray),
            exception_type=id(Exception),
            main_thread=threading.main_thread().ident or 0,
            new_array=native_runtime(cached_object).new_array_address,
            new_view=numpy_address(NumPyFunction.NEW_FROM_DESCR),
            set_base=numpy_address(NumPyFunction.SET_BASE_OBJECT),
            copy_array=numpy_address(NumPyFunction.COPY_INTO),
            explain=process.reference(explain),
            is_tracing=process.reference(private.is_tracing),
            run_briefly=native_runtime().run_briefly_address,
        )
        private.watch_profiler(lambda: process.fill(may_trace=True))
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library.address(CONNECT))(process.address)

    def layout(self, minor_to_major: Dims) -> int:
        if minor_to_major not in self._layouts:
            text = f"{{{','.join(map(str, minor_to_major))}}}".encode()
            made = Handle(LAYOUT).fill(
                minor_to_major=self._process.place(*minor_to_major),
                Layout_Serialize=(text, 0, self.no_deleter),
            )
            self._layouts.setdefault(minor_to_major, made)
        return self._layouts[minor_to_major].address

    def guest_handler(self) -> object:
        return _new_capsule(self._library.address(GUEST_CALL), None, None)

    def api(self, handlers: Mapping[str, Callable[[int], None]]) -> object:
        """The capsule of the core table, which leads a list of the extensions' tables."""
        self._process.fill(
            handlers=int64s([self._process.reference(handlers[name]) for name in PYTHON_FUNCTIONS])
        )
        following = 0
        for kind, table in protocol.EXTENSIONS.items():
            following = self._new_table([kind, following], table)
        major, minor = protocol.VERSION
        core = self._new_table([following, 3 * WORD_BYTES, 0, major | minor << 32], protocol.CORE)
        return _new_capsule(core, immortal(b"pjrt_c_api"), None)

    def _new_table(self, header: list[int], table: protocol.FunctionTable) -> int:
        functions = [self._library.address(UNIMPLEMENTED)] * table.length
        for name, place in table.places.items():
            functions[place] = self._library.address(name)
        return self._process.place((1 + len(header) + table.length) * WORD_BYTES, *header, *functions)


def _write_functions(target: Target) -> str:
    from fusel.jax.plugin.functions import functions_text

    return functions_text(target)


_starting = threading.Lock()


def plugin_library() -> PluginLibrary:
    with _starting:
        return _only_library()


@cache
def _only_library() -> PluginLibrary:
    library: PluginLibrary = immortal(
        PluginLibrary()
    )  # JAX frees arrays and programs until the process is gone.
    return library
