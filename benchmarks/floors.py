"""The least time that a program could take here: its bytes over bandwidth, or its operations over peak."""

import ctypes
import os
import timeit

import numpy as np

import fusel
from fusel.backends.cpu.backend import CpuBackend
from fusel.compiler.compilation import Compilation
from fusel.native.backend import Library, emit_object
from fusel.native.target import host_target
from fusel.native.types import F32, POINTER
from fusel.native.unit import Unit
from fusel.runtime.thunks import ConditionalThunk, KernelThunk, ParallelThunk, Thunk, WhileThunk

CHAINS, TRIPS = 12, 1_000_000


def peak_flops() -> float:
    """Of independent f32 multiply-adds on one core, times the number of cores."""
    unit = Unit(host_target())
    f, vector = unit.define("spin", [POINTER], is_exported=True), F32.vector(unit.target.vector_bytes // 4)
    (memory,) = f.parameters
    x = f.load(vector, memory)
    totals = [f.variable(f.load(vector, memory, n)) for n in range(CHAINS)]
    with f.loop(0, TRIPS):
        for total in totals:
            total.set(f.multiply_add(x, x, total.get()))
    for n, total in enumerate(totals):
        f.store(total.get(), memory, n * vector.lanes)
    library = Library(emit_object(unit.text(), unit.target), ["spin"])
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("spin"))
    zeros = np.zeros(CHAINS * vector.lanes, np.float32)
    seconds = min(timeit.repeat(lambda: spin(zeros.ctypes.data), number=1, repeat=1000))
    return 2 * CHAINS * vector.lanes * TRIPS / seconds * (os.cpu_count() or 1)


def streaming_seconds(byte_count: int) -> float:
    """Of reading that much, which finds the same level of cache as the program does. Writing is no faster."""
    x = np.ones(byte_count // 4 + 1, np.uint32)
    program = fusel.compile(f"""
        either {{ a = u32[] parameter(0) b = u32[] parameter(1) ROOT c = u32[] or(a, b) }}
        ENTRY main {{
          x = u32[{x.size}] parameter(0)
          zero = u32[] constant(0)
          ROOT bits = u32[] reduce(x, zero), dimensions={{0}}, to_apply=either
        }}""")
    return min(timeit.repeat(lambda: program(x), number=1, repeat=50))


def _total(thunk: Thunk, field: str) -> int:
    if isinstance(thunk, KernelThunk):
        return getattr(thunk, field)
    if isinstance(thunk, WhileThunk):
        return (thunk.trip_count or 0) * _total(thunk.body, field)
    if isinstance(thunk, ParallelThunk):
        return thunk.trips * sum(_total(branch, field) for branch in thunk.branches)
    parts = [_total(child, field) for child in thunk.children()]
    return min(parts) if isinstance(thunk, ConditionalThunk) else sum(parts)


def floor_seconds(text: str, peak: float) -> float:
    module = fusel.parse(text)
    thunks = Compilation(module, CpuBackend()).thunks.thunks
    arguments = sum(parameter.shape.byte_size for parameter in module.entry.parameters)
    streaming = streaming_seconds(
        min(arguments, _total(thunks, "bytes_moved")) + module.entry.root.shape.byte_size
    )
    return max(streaming, _total(thunks, "flops") / peak)
