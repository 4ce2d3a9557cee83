"""Links the low-level runtime, once in each process, and offers it to Python."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from fusel.errors import UnsupportedError
from fusel.hlo.dtype import Array
from fusel.hlo.shape import Shape
from fusel.native.backend import Library
from fusel.native.target import Target, host_target
from fusel.runtime.image import Interface
from fusel.runtime.lowlevel.binding import Binding, MethodDefinition, describe_call
from fusel.runtime.lowlevel.foreign import NumPyFunction, Static, immortal, numpy_address
from fusel.runtime.lowlevel.symbols import (
    ADOPT,
    COPY_KERNEL,
    EXPORTS,
    HEAP_WORDS,
    NEW_ARRAY,
    ON_LARGE_STACK,
    PARALLEL_FOR,
    POOL_WORDS,
    RUN_BRIEFLY,
    SHIM,
    SHIM_AT,
    TIMED_PARALLEL_FOR,
    TOUCH,
    WATCH_WORDS,
    Heap,
    Import,
    Watch,
)
from fusel.runtime.resources import MAX_THREADS, memory_bytes, refuse_allocation, require_memory
from fusel.system import host

_MAX_IDLE_BYTES = 2 << 30
_OBJECT, _POINTER, _INTEGER = ctypes.py_object, ctypes.c_void_p, ctypes.c_int64
_GET_HANDLER = sys.modules["_signal"].getsignal  # Unlike `signal.getsignal`, it runs no Python code.
# Gives the object that has this name. The function writes its LLVM text.
Obtain = Callable[[str, Target, Callable[[Target], str]], bytes]


class NativeRuntime:
    def __init__(self, obtain: Obtain) -> None:
        if "free-threading" in sys.version:
            raise UnsupportedError("compiled programs need a build of Python that has the GIL")
        self._heap, pool, watch = Static(HEAP_WORDS), Static(POOL_WORDS), Static(WATCH_WORDS)
        self.idle_limit = min(_MAX_IDLE_BYTES, memory_bytes() // 8)
        watch.words[Watch.MAIN_THREAD] = threading.main_thread().ident or 0
        imports: dict[str, int] = {
            Import.HEAP: self._heap.address,
            Import.POOL: pool.address,
            Import.IDLE_STACKS: Static(MAX_THREADS).address,
            Import.WATCH: watch.address,
            Import.REFUSE: id(immortal(refuse_allocation)),
            Import.TRUE: id(True),
            Import.GET_HANDLER: id(_GET_HANDLER),
            Import.DEFAULT_HANDLER: id(signal.default_int_handler),
            Import.ARRAY_TYPE: id(np.ndarray),
            Import.NEW_FROM_DESCR: numpy_address(NumPyFunction.NEW_FROM_DESCR),
            Import.SET_BASE_OBJECT: numpy_address(NumPyFunction.SET_BASE_OBJECT),
        }
        self._library = Library([obtain("runtime", host_target(), _write)], EXPORTS, imports)
        host.at_fork(in_child=pool.clear)  # The child has no workers, and starts its own.
        host.at_fork(in_child=ctypes.PYFUNCTYPE(None)(immortal(self._library).address(ADOPT)))
        self._methods = {
            shim: MethodDefinition(
                b"program", self._library.address(shim), MethodDefinition.FASTCALL_WITH_KEYWORDS
            )
            for shim in (SHIM, SHIM_AT)
        }
        self._new_builtin = ctypes.PYFUNCTYPE(_OBJECT, _POINTER, _OBJECT, _POINTER)(
            ("PyCFunction_NewEx", ctypes.pythonapi)
        )
        self.new_array_address = self._library.address(NEW_ARRAY)
        self._new_array = ctypes.PYFUNCTYPE(_OBJECT, _OBJECT, _OBJECT, _INTEGER, _POINTER, _INTEGER)(
            self.new_array_address
        )
        self.run_briefly_address = self._library.address(RUN_BRIEFLY)
        self.copy_kernel_address = self._library.address(COPY_KERNEL)
        self.parallel_for_address = self._library.address(PARALLEL_FOR)
        self.large_stack_address = self._library.address(ON_LARGE_STACK)
        launch = ctypes.CFUNCTYPE(_INTEGER, _POINTER, _POINTER, _POINTER, _INTEGER, _POINTER, _INTEGER)
        self.timed_parallel_for = launch(self._library.address(TIMED_PARALLEL_FOR))
        self.touch = ctypes.CFUNCTYPE(None, _POINTER, _INTEGER, _POINTER)(self._library.address(TOUCH))

    def make_builtin(
        self, interface: Interface, binding: Binding, is_donating: bool = False, shim: str = SHIM
    ) -> Callable[..., Any]:
        """A function that runs the program; it keeps alive all that it needs."""
        description = describe_call(interface, binding, is_donating)
        builtin: Callable[..., Any] = self._new_builtin(
            ctypes.addressof(self._methods[shim]), description, None
        )
        return builtin

    def empty(self, shape: Shape) -> Array:
        """An aligned array in reused memory, as results are."""
        require_memory(shape.byte_size)
        dims = (_INTEGER * shape.rank)(*shape.dims)
        array: Array = self._new_array(np.ndarray, shape.dtype.numpy, shape.rank, dims, shape.byte_size)
        return array

    @property
    def idle_bytes(self) -> int:
        """How much freed memory is being kept for reuse."""
        return int(self._heap.words[Heap.IDLE_BYTES])

    @property
    def idle_limit(self) -> int:
        return int(self._heap.words[Heap.IDLE_LIMIT])

    @idle_limit.setter
    def idle_limit(self, byte_size: int) -> None:
        self._heap.words[Heap.IDLE_LIMIT] = byte_size


def is_own_array(array: Array) -> bool:
    """Whether `NEW_ARRAY` made it: its memory then belongs to a capsule without a name."""
    return bool(ctypes.pythonapi.PyCapsule_IsValid(ctypes.py_object(array.base), None))


def _write(target: Target) -> str:
    from fusel.runtime.lowlevel.whole import runtime_text

    return runtime_text(target)


def _compile(name: str, target: Target, write: Callable[[Target], str]) -> bytes:
    from fusel.native.emission import emit_object

    return emit_object(write(target), target)


_BUILT: list[NativeRuntime] = []


def native_runtime(obtain: Obtain = _compile) -> NativeRuntime:
    """Racing threads may each build one, but all use the first; a fork could leave a lock held."""
    if not _BUILT:
        _BUILT.append(immortal(NativeRuntime(obtain)))
    return _BUILT[0]
