"""A linked program, loaded into this process and ready to be called.

A call changes no argument unless it is donated, and its results share memory with nothing else that is alive.
Any number of threads may call at once, also after a fork.
"""

import ctypes
import signal
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fusel.errors import ArgumentError
from fusel.forks import cached_property
from fusel.hlo.dtype import Array
from fusel.native.abi import ENTRY_NAME
from fusel.native.backend import Library
from fusel.runtime.image import Image, Interface
from fusel.runtime.imports import Callback, HostCalls, lapack_table
from fusel.runtime.lowlevel.binding import Binding
from fusel.runtime.lowlevel.library import native_runtime
from fusel.runtime.lowlevel.symbols import SHIM_AT
from fusel.runtime.memory import DeviceMemory
from fusel.runtime.resources import choose_threads, memory_bytes, refuse_allocation

if TYPE_CHECKING:
    from fusel.runtime.stream import Pending, Stream


class Executable:
    """`call` does what calling the executable does, less the cost of one Python frame.

    `call_donating` is for front ends that know who can see an array. It writes each of the interface's
    aliases over its argument if that is writeable, which promises that the array is aligned as results are,
    and is nobody else's. `call_at` trusts two lists of addresses, in which aliases may coincide.
    """

    def __init__(
        self, image: Image, threads: int | None = None, callbacks: Sequence[Callback] = (), runner: int = 0
    ) -> None:
        """`runner` is for a host whose threads are to be used; see `lowlevel/openmp.py`."""
        self.image = image
        self.threads = choose_threads(threads)
        self.call: Callable[..., Any]
        self.call_donating: Callable[..., Any]
        self._binding: Binding | None = None
        interface = image.interface
        needed = interface.result.byte_size + interface.arena_bytes + self.threads * interface.local_bytes
        if needed > memory_bytes():
            self.call = self.call_donating = partial(_refuse, interface, needed)
            return
        library = Library(image.objects, [ENTRY_NAME])
        self._binding = binding = Binding(
            entry=library.address(ENTRY_NAME),
            threads=self.threads,
            lapack=lapack_table(interface.lapack_routines),
            convert=partial(_plain_leaves, interface),
            host_call=partial(_call_host, HostCalls(interface.host_calls, callbacks)),
            owner=library,
            runner=runner,
        )
        self.call = self.call_donating = native_runtime().make_builtin(interface, binding)
        if interface.aliases:
            self.call_donating = native_runtime().make_builtin(interface, binding, is_donating=True)

    @cached_property
    def call_at(self) -> Callable[[int, int], object] | None:
        """None for a program that cannot fit in memory."""
        interface, binding = self.image.interface, self._binding
        if binding is None:
            return None
        return native_runtime().make_builtin(interface, binding, bool(interface.aliases), SHIM_AT)

    def __call__(self, *arrays: Any) -> Any:
        return self.call(*arrays)

    def enqueue(self, stream: "Stream", *arrays: Any) -> "Pending[Any]":
        """Queue a call as one task. The arguments are checked now, and read when it runs."""
        from fusel.runtime.stream import Stream

        if not isinstance(stream, Stream) or stream.executor.platform != "host":
            raise ArgumentError(f"a program for the CPU is enqueued on a host stream, not on {stream!r}")
        views = _with_views(arrays)
        _plain_leaves(self.image.interface, *views)
        return stream.compute(partial(self.call, *views))


def _with_views(value: Any) -> Any:
    """Device memory as arrays, which keep its bytes alive even if it is freed while the call is queued."""
    if isinstance(value, tuple | list):
        return tuple(map(_with_views, value))
    return np.asarray(value) if isinstance(value, DeviceMemory) else value


def _plain_leaves(interface: Interface, /, *arguments: Any, **keywords: Any) -> tuple[Array, ...]:
    from fusel.hlo.arguments import check_arguments  # Plain arrays never come here.

    if keywords:
        raise ArgumentError(f"a program takes its arguments by position, not by name ({', '.join(keywords)})")
    return tuple(check_arguments(interface.parameters, arguments))


def _call_host(calls: HostCalls, number: int, buffers: int) -> bool:
    addresses: Any = ctypes.cast(buffers, ctypes.POINTER(ctypes.c_void_p))
    calls.run(number, addresses)
    # The run cannot start again now, so it may be cancelled only for a handler that is sure to raise.
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


def _refuse(interface: Interface, byte_size: int, /, *arguments: Any, **keywords: Any) -> NoReturn:
    _plain_leaves(interface, *arguments, **keywords)
    refuse_allocation(byte_size)
