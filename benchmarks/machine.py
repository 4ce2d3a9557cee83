"""Measure the first group of cost constants of `Cpu` here, and print each beside the value that it assumes.

Every figure is the best of many tries on one core, but for the launch, which needs the other cores idle.
"""

import argparse
from collections.abc import Iterator
from functools import cache

import numpy as np
from probes import SATURATING_CHAINS, aligned_ones, best_seconds, f32_lanes, multiply_add_seconds
from tables import header, line

from fusel.backends.cpu.machine import Cpu, host_cpu
from fusel.native.abi import KERNEL_PARAMETERS, Context, read_context
from fusel.native.builder import Builder
from fusel.native.types import F32, S64
from fusel.native.value import Value
from fusel.runtime.lowlevel.library import native_runtime
from fusel.runtime.resources import choose_threads, memory_bytes

RUN_BYTES = 1024  # A row of a tile.
READ_BYTES = 64 << 20  # In one try, at least.
STEP_CYCLES = 16
LEVELS = "the first cache", "the second cache", "the third cache", "memory"


def write_delay(f: Builder, memory: Value, cycles: int) -> None:
    """A chain of additions and exclusive ors, which take one cycle each on any core."""
    x, addend, mask = f.variable(f.load(S64, memory)), f.load(S64, memory, 1), f.load(S64, memory, 2)
    with f.loop(0, cycles // STEP_CYCLES):
        for _ in range(STEP_CYCLES // 2):
            x.set((x.get() + addend) ^ mask)
    f.store(x.get(), memory)


@cache
def cycle_seconds() -> float:
    cycles = 4_000_000
    return best_seconds(lambda f: write_delay(f, f.parameters[0], cycles), np.arange(3)) / cycles


def reading_cycles(byte_count: int, *, is_shuffled: bool = False) -> float:
    """For each run of `RUN_BYTES`, when a buffer of that size is read over and over."""
    vector, run_elements = F32.vector(f32_lanes()), RUN_BYTES // 4
    starts = np.arange(byte_count // RUN_BYTES) * run_elements
    if is_shuffled:
        np.random.default_rng(0).shuffle(starts)
    passes = max(1, READ_BYTES // byte_count)

    def write(f: Builder) -> None:
        memory, table, results = f.parameters
        totals = [f.variable(f.constant(vector, 0.0)) for _ in range(8)]
        with f.loop(0, passes), f.loop(0, len(starts)) as number:
            run = f.address(memory, f.load(S64, table, number), F32)
            for n, offset in enumerate(range(0, run_elements, vector.lanes)):
                total = totals[n % len(totals)]
                total.set(total.get() + f.load(vector, run, offset))
        for n, total in enumerate(totals):
            f.store(total.get(), results, n * vector.lanes)

    seconds = best_seconds(write, aligned_ones(byte_count), starts, aligned_ones(RUN_BYTES), repeat=20)
    return seconds / cycle_seconds() / (passes * len(starts))


def launch_cycles(cpu: Cpu, threads: int) -> float:
    """What a task for each thread takes beyond one task. The caller would do empty tasks all by itself."""
    launches, local_bytes = 100, 256

    def seconds(tasks: int) -> float:
        def write(f: Builder) -> None:
            task = f.unit.define("task", KERNEL_PARAMETERS)
            write_delay(task, task.parameters[-1], int(cpu.parallel_cycles))
            context, local = f.parameters
            launch = read_context(f, context, Context.PARALLEL_FOR)
            count, stride = f.constant(S64, tasks), f.constant(S64, local_bytes)
            with f.loop(0, launches):
                f.call(launch, None, context, f.symbol("@task"), local, count, local, stride)

        context = np.zeros(len(Context), np.int64)
        context[Context.PARALLEL_FOR], context[Context.THREADS] = (
            native_runtime().parallel_for_address,
            threads,
        )
        return best_seconds(write, context, aligned_ones(threads * local_bytes))

    return (seconds(threads) - seconds(1)) / launches / cycle_seconds()


def constants(cpu: Cpu) -> Iterator[tuple[str, float, float]]:
    """The name, the measured value and the assumed one."""
    saturated = multiply_add_seconds(SATURATING_CHAINS)
    yield "`issue_width`", cycle_seconds() / saturated, cpu.issue_width
    yield "`latency_instructions`", multiply_add_seconds(1) / saturated, cpu.latency_instructions
    uncached_bytes = min(8 * cpu.cache_bytes[-1], memory_bytes() // 4)
    runs = [reading_cycles(byte_count) for byte_count in (*cpu.trusted_bytes, uncached_bytes)]
    for level, cycles, assumed in zip(LEVELS, runs, cpu.byte_cycles, strict=True):
        yield f"`byte_cycles`, from {level}", cycles / RUN_BYTES, assumed
    yield "`run_cycles`", reading_cycles(uncached_bytes, is_shuffled=True) - runs[-1], cpu.run_cycles
    if (threads := choose_threads(None)) > 1:
        yield f"`launch_cycles`, on {threads} threads", launch_cycles(cpu, threads), cpu.launch_cycles


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cpu = host_cpu()
    caches = ", ".join(str(byte_count >> 10) for byte_count in cpu.cache_bytes)
    print(f"{cpu.cpu} at {1e-9 / cycle_seconds():.2f} GHz, with caches of {caches} KiB\n")
    print(header(["Constant", "Measured", "Assumed"]))
    for name, *values in constants(cpu):
        print(line([name, *(f"{x:.0f}" if abs(x) >= 100 else f"{x:.3g}" for x in values)]), flush=True)


if __name__ == "__main__":
    main()
