"""Lets Ctrl-C reach a native loop.

While the main thread runs generated code, Ctrl-C only raises the flag that loops poll. Afterwards the
previous handler is put back and sent the signal, so no handler is ever replaced for good, whoever installed
it. Other threads are never interrupted, as in Python.
"""

from fusel.native.builder import Builder
from fusel.native.system_calls import system_calls
from fusel.native.system_calls.protocol import CATCH_WORDS
from fusel.native.types import BOOL, POINTER, S32, S64
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.runtime.lowlevel.foreign import Record, record_at, return_if
from fusel.runtime.lowlevel.symbols import (
    ADOPT,
    WATCH_WORDS,
    Import,
    Watch,
)

WATCH = "fusel_watch"  # int (void): needs the GIL; not 0 if a Python signal handler has raised.
UNWATCH = "fusel_unwatch"  # void (void)
CANCEL_FLAG = "fusel_cancel_flag"  # int *(void), for this thread.
_TAKE = "fusel_take_interrupt"


# The low half of the state is the flag. A handler may run on any thread, and raises it only during a watch.
_OFF, _ON, _INTERRUPTED = 0, 1 << 32, 1 << 32 | 1
assert Watch.PREVIOUS_HANDLER + CATCH_WORDS <= WATCH_WORDS


def write_interrupts(unit: Unit) -> None:
    f = unit.define(_TAKE, [], BOOL)
    state = record_at(f, Import.WATCH).address(Watch.STATE)
    is_first = f.compare_exchange(state, f.constant(S64, _ON), f.constant(S64, _INTERRUPTED))
    f.ret(is_first | f.atomic_load(S64, state).eq(_INTERRUPTED))
    f = unit.define(CANCEL_FLAG, [], POINTER)
    watch = record_at(f, Import.WATCH)
    flags = watch.address(Watch.STATE), watch.address(Watch.NEVER_INTERRUPTED)
    f.ret(f.select(_is_main_thread(f, watch), *flags))
    _write_watch(unit.define(WATCH, [], S32))
    _write_unwatch(unit.define(UNWATCH, []))
    _write_adopt(unit.define(ADOPT, [], is_exported=True))


def _is_main_thread(f: Builder, watch: Record) -> Value:
    return system_calls(f).thread_id().eq(watch[Watch.MAIN_THREAD])


def _is_on(f: Builder, watch: Record) -> Value:
    return f.atomic_load(S64, watch.address(Watch.STATE), "monotonic").ne(_OFF)


def _write_watch(f: Builder) -> None:
    watch = record_at(f, Import.WATCH)
    return_if(f, ~_is_main_thread(f, watch) | _is_on(f, watch), 0)
    f.atomic_store(f.constant(S64, _ON), watch.address(Watch.STATE), "release")
    with f.when(~system_calls(f).catch_interrupts(_TAKE, watch.address(Watch.PREVIOUS_HANDLER))):
        f.call(UNWATCH, None)
    f.ret(f.call("PyErr_CheckSignals", S32))  # For a signal that came just before.


def _write_unwatch(f: Builder) -> None:
    watch = record_at(f, Import.WATCH)
    return_if(f, ~_is_main_thread(f, watch) | ~_is_on(f, watch))
    system_calls(f).release_interrupts(_TAKE, watch.address(Watch.PREVIOUS_HANDLER))
    with f.when(f.atomic_update("xchg", watch.address(Watch.STATE), f.constant(S64, _OFF)).eq(_INTERRUPTED)):
        system_calls(f).interrupt()


def _write_adopt(f: Builder) -> None:
    """The thread that forked is now the main one, and the run that was being watched is gone."""
    watch = record_at(f, Import.WATCH)
    with f.when(_is_on(f, watch)):
        system_calls(f).release_interrupts(_TAKE, watch.address(Watch.PREVIOUS_HANDLER))
    watch[Watch.STATE], watch[Watch.MAIN_THREAD] = _OFF, system_calls(f).thread_id()
