"""Large stacks, lent to a kernel for one task.

LAPACK can take megabytes of stack, and a thread may have far less. A stack has a guard at its low end, costs
only the pages that are touched, and is kept for the next task.
"""

import mmap
from collections.abc import Callable

from fusel.native.abi import KERNEL_PARAMETERS
from fusel.native.builder import Builder
from fusel.native.types import POINTER, S32, S64
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.runtime.lowlevel.foreign import WORD_BYTES, Record, Static, c_int, null, return_if
from fusel.runtime.resources import MAX_THREADS

ON_LARGE_STACK = "fusel_on_large_stack"
_BORROW = "fusel_borrow_stack"
_SWITCH = "fusel_switch_stack"

_STACK_BYTES = 32 << 20
_GUARD_BYTES = 2 << 20  # More than any one frame of OpenBLAS, which does not probe its stack.
_Locate = Callable[[Builder], Record]  # Finds the slots, each of which is null or an idle stack.


def write_large_stacks(unit: Unit) -> None:
    _write_functions(unit, Static(MAX_THREADS).record)


def embed_large_stacks(unit: Unit) -> None:
    """Give an exported object stacks of its own."""
    unit.define_zeros("fusel_idle_stacks", MAX_THREADS * WORD_BYTES, WORD_BYTES)
    _write_functions(unit, lambda f: Record(f, f.symbol("@fusel_idle_stacks")))


def _write_functions(unit: Unit, slots: _Locate) -> None:
    _write_borrow(unit.define(_BORROW, [], POINTER), slots)
    _write_switch(unit.define(_SWITCH, [POINTER, POINTER, *KERNEL_PARAMETERS]))
    f = unit.define(ON_LARGE_STACK, [POINTER, *KERNEL_PARAMETERS], is_exported=True)
    kernel, *arguments = f.parameters
    stack = f.call(_BORROW, POINTER)
    with f.when(stack.eq(0), is_rare=True):  # With no address space left, the thread's own may still do.
        f.call(kernel, None, *arguments)
        f.ret()
    f.call(_SWITCH, None, f.address(stack, _STACK_BYTES), kernel, *arguments)
    with f.loop(0, MAX_THREADS) as slot:
        return_if(f, f.compare_exchange(slots(f).address(slot), null(f), stack))
    _unmap(f, stack)


def _write_borrow(f: Builder, slots: _Locate) -> None:
    with f.loop(0, MAX_THREADS) as slot:
        idle = f.atomic_update("xchg", slots(f).address(slot), null(f))
        return_if(f, idle.ne(0), idle)
    access, sharing = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    size, nowhere = f.constant(S64, _STACK_BYTES), (c_int(f, -1), f.constant(S64, 0))
    stack = f.call("mmap", POINTER, null(f), size, c_int(f, access), c_int(f, sharing), *nowhere)
    return_if(f, stack.to(S64).eq(-1), null(f))
    f.call("mprotect", S32, stack, f.constant(S64, _GUARD_BYTES), c_int(f, 0))
    f.ret(stack)


def _unmap(f: Builder, stack: Value) -> None:
    f.call("munmap", S32, stack, f.constant(S64, _STACK_BYTES))


def _write_switch(f: Builder) -> None:
    """All that it passes and keeps is in registers, so it needs nothing from the stack that it leaves."""
    top, kernel, *arguments = f.parameters
    own = f.call("llvm.stacksave.p0", POINTER)
    f.call("llvm.stackrestore.p0", None, top)
    f.call(kernel, None, *arguments)
    f.call("llvm.stackrestore.p0", None, own)
