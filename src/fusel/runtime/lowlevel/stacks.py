"""Large stacks, lent to a kernel for one task.

LAPACK can take megabytes of stack, and a thread may have far less. A stack has a guard at its low end, costs
only the pages that are touched, and is kept for the next task.
"""

from collections.abc import Callable

from fusel.native.abi import KERNEL_PARAMETERS
from fusel.native.builder import Builder
from fusel.native.system_calls import system_calls
from fusel.native.types import POINTER
from fusel.native.unit import Unit
from fusel.runtime.lowlevel.foreign import WORD_BYTES, Record, null, record_at, return_if
from fusel.runtime.lowlevel.symbols import (
    ON_LARGE_STACK,
    Import,
)
from fusel.runtime.resources import MAX_THREADS

_BORROW = "fusel_borrow_stack"

_Locate = Callable[[Builder], Record]  # Finds the slots, each of which is null or an idle stack.


def write_large_stacks(unit: Unit) -> None:
    _write_functions(unit, lambda f: record_at(f, Import.IDLE_STACKS))


def embed_large_stacks(unit: Unit) -> None:
    """Give an exported object stacks of its own."""
    unit.define_zeros("fusel_idle_stacks", MAX_THREADS * WORD_BYTES, WORD_BYTES)
    _write_functions(unit, lambda f: Record(f, f.symbol("@fusel_idle_stacks")))


def _write_functions(unit: Unit, slots: _Locate) -> None:
    _write_borrow(unit.define(_BORROW, [], POINTER), slots)
    f = unit.define(ON_LARGE_STACK, [POINTER, *KERNEL_PARAMETERS], is_exported=True)
    kernel, *arguments = f.parameters
    stack = f.call(_BORROW, POINTER)
    with f.when(stack.eq(0), is_rare=True):  # With no address space left, the thread's own may still do.
        f.call(kernel, None, *arguments)
        f.ret()
    system_calls(f).call_on_stack(stack, kernel, arguments)
    with f.loop(0, MAX_THREADS) as slot:
        return_if(f, f.compare_exchange(slots(f).address(slot), null(f), stack))
    system_calls(f).free_stack(stack)


def _write_borrow(f: Builder, slots: _Locate) -> None:
    with f.loop(0, MAX_THREADS) as slot:
        idle = f.atomic_update("xchg", slots(f).address(slot), null(f))
        return_if(f, idle.ne(0), idle)
    f.ret(system_calls(f).new_stack())
