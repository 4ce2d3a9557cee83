"""Runs a program on the threads of an OpenMP runtime, for a host such as PyTorch that computes on those.

OpenMP's threads spin for milliseconds after their work, and would take the cores from fusel's own. So a run
is one parallel region, whose first thread calls the entry while the others serve a pool as its guests.
"""

import ctypes
from enum import IntEnum

from fusel.native.abi import ENTRY_PARAMETERS, Context
from fusel.native.backend import Library
from fusel.native.builder import Builder
from fusel.native.target import Target, host_target
from fusel.native.types import POINTER, S32, S64
from fusel.native.unit import Unit
from fusel.runtime.lowlevel.foreign import WORD_BYTES, Record, Static, c_int, immortal, pointer_to
from fusel.runtime.lowlevel.library import Obtain
from fusel.runtime.lowlevel.symbols import PARALLEL_FOR, POOL_WORDS, Import
from fusel.runtime.lowlevel.thread_pool import ADMIT, DISMISS, SERVE, write_guest_pool
from fusel.system import host

_RUN, _REGION = "fusel_run_in_region", "fusel_region"
_IS_TAKEN, _FORK, _THREAD_NUMBER = "fusel_is_taken", "fusel_fork", "fusel_thread_number"


class _Call(IntEnum):
    ENTRY = 0
    CONTEXT = 1
    INPUTS = 2
    OUTPUTS = 3
    SCRATCH = 4
    STATUS = 5


def link_runner(library: ctypes.CDLL, obtain: Obtain) -> int:
    """An `Executable`'s `runner`, for the OpenMP that the library uses. It is 0 if that has none."""
    try:
        fork, thread_number = (
            ctypes.cast(function, ctypes.c_void_p).value or 0
            for function in (library.GOMP_parallel, library.omp_get_thread_num)
        )
    except AttributeError:
        return 0
    is_taken, pool = Static(1), Static(POOL_WORDS)
    imports = {
        Import.POOL: pool.address,
        _IS_TAKEN: is_taken.address,
        _FORK: fork,
        _THREAD_NUMBER: thread_number,
    }
    host.at_fork(in_child=lambda: is_taken.words.__setitem__(0, 1))  # OpenMP hangs in a forked child.
    address: int = immortal(
        Library([obtain("OpenMP runner", host_target(), _write)], [_RUN], imports)
    ).address(_RUN)
    return address


def _write(target: Target) -> str:
    unit = Unit(target)
    write_guest_pool(unit)
    _write_region(unit.define(_REGION, [POINTER]))
    _write_run(unit.define(_RUN, [POINTER, *ENTRY_PARAMETERS], S32, is_exported=True))
    return unit.text()


def _write_run(f: Builder) -> None:
    """While one caller has the guests' pool, others run as they would without it."""
    entry, context, *buffers = f.parameters
    taken, zero = pointer_to(f, _IS_TAKEN), f.constant(S64, 0)
    with f.when(~f.compare_exchange(taken, zero, f.constant(S64, 1))):
        f.ret(f.call(entry, S32, context, *buffers))
    call, threads = Record(f, f.stack(len(_Call) * WORD_BYTES)), Record(f, context)[Context.THREADS]
    for word, value in enumerate(f.parameters):
        call[word] = value
    own_pool = Record(f, context)[Context.PARALLEL_FOR]
    Record(f, context)[Context.PARALLEL_FOR] = f.symbol(f"@{PARALLEL_FOR}")
    f.call(ADMIT, None, threads)
    f.call(pointer_to(f, _FORK), None, f.symbol(f"@{_REGION}"), call.base, threads.to(S32), c_int(f, 0))
    Record(f, context)[Context.PARALLEL_FOR] = own_pool  # A run that was cancelled may start again.
    f.atomic_store(zero, taken, "release")
    f.ret(call[_Call.STATUS].to(S32))


def _write_region(f: Builder) -> None:
    call, thread = Record(f, f.parameters[0]), f.call(pointer_to(f, _THREAD_NUMBER), S32).to(S64)
    with f.when(thread.ne(0)):
        f.call(SERVE, None, thread)
        f.ret()
    entry, *arguments = map(call.pointer, range(_Call.STATUS))
    call[_Call.STATUS] = f.call(entry, S32, *arguments).to(S64)
    f.call(DISMISS, None, call.follow(_Call.CONTEXT)[Context.THREADS])
