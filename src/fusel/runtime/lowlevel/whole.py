"""Writes the whole low-level runtime. Its text depends only on the target and the version of Python."""

from fusel.native.abi import KERNEL_PARAMETERS
from fusel.native.target import Target
from fusel.native.unit import Unit
from fusel.runtime.lowlevel.foreign import Record
from fusel.runtime.lowlevel.heap import write_heap
from fusel.runtime.lowlevel.interrupts import write_interrupts
from fusel.runtime.lowlevel.shim import write_shim
from fusel.runtime.lowlevel.stacks import write_large_stacks
from fusel.runtime.lowlevel.symbols import COPY_KERNEL
from fusel.runtime.lowlevel.thread_pool import write_thread_pool


def runtime_text(target: Target) -> str:
    unit = Unit(target)
    write_heap(unit)
    write_thread_pool(unit)
    write_large_stacks(unit)
    write_interrupts(unit)
    write_shim(unit)
    f = unit.define(COPY_KERNEL, KERNEL_PARAMETERS, is_exported=True)
    buffers = Record(f, f.parameters[1])
    f.copy(buffers.pointer(1), buffers.pointer(0), buffers[2])
    return unit.text()
