"""The least time that a program could take here: its bytes over bandwidth, or its operations over peak."""

import timeit
from functools import cache

import jax
import numpy as np
from probes import SATURATING_CHAINS, f32_lanes, multiply_add_seconds
from suites.registry import Program

import fusel
from fusel.backends.cpu.backend import CpuBackend
from fusel.compiler.compilation import Compilation
from fusel.runtime.resources import choose_threads
from fusel.runtime.thunks import ConditionalThunk, KernelThunk, ParallelThunk, Thunk, WhileThunk


@cache
def peak_flops() -> float:
    """Of independent f32 multiply-adds on one core, times the number of threads."""
    return 2 * f32_lanes() / multiply_add_seconds(SATURATING_CHAINS) * choose_threads(None)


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


def floor_seconds(program: Program) -> float:
    module = fusel.parse(jax.jit(program.function, keep_unused=True).lower(*program.arguments).as_text("hlo"))
    thunks = Compilation(module, CpuBackend()).thunks.thunks
    arguments = sum(parameter.shape.byte_size for parameter in module.entry.parameters)
    streaming = streaming_seconds(
        min(arguments, _total(thunks, "bytes_moved")) + module.entry.root.shape.byte_size
    )
    return max(streaming, _total(thunks, "flops") / peak_flops())
