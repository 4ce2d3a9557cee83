"""Runs a program in every way that fusel can, and says how the ways disagree."""

import ctypes
import random
import traceback
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from support.exports import global_symbols
from support.kernels import GuardedBuffer
from support.random_programs.effects import Host

from fusel.backends.cpu import kernel_unit, pieces
from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.cpu.machine import choose_cpu, host_cpu
from fusel.compiler.compilation import Compilation
from fusel.distributed.running.device import HOOK, hook_address
from fusel.hlo import ops
from fusel.hlo.arguments import nest
from fusel.hlo.attributes import Literal
from fusel.hlo.text.parser import parse_hlo
from fusel.hlo.tolerance import mismatch
from fusel.hlo.verifier import verify
from fusel.native.abi import ENTRY_NAME, Context, Status
from fusel.native.backend import Library
from fusel.passes.control import column_state
from fusel.passes.layers import sharing
from fusel.passes.parallel import chunks
from fusel.passes.parallel.sizes import Choice
from fusel.runtime.imports import HostCalls, lapack_table
from fusel.runtime.lowlevel.library import native_runtime
from fusel.runtime.stepped_executable import SteppedExecutable

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4)
_STACK_PROBES = {"__chkstk", "__chkstk_darwin"}  # Which are the system's.
# What LLVM may use for a CPU of this name, beyond the features that fusel lists.
_UNLISTED_FEATURES = {
    **dict.fromkeys(("znver2", "znver3"), ("sse4a",)),
    **dict.fromkeys(("znver4", "znver5"), ("sse4a", "avx512vbmi2", "gfni")),
    "alderlake": ("avxvnni", "gfni"),
    "icelake-server": ("avx512vbmi2", "gfni"),
    "sapphirerapids": ("avx512fp16",),
}


@dataclass(frozen=True)
class Fault:
    kind: str  # The same for all programs that fail in one way.
    detail: str


def find_fault(case):
    """None if all is well. Code that oversteps a buffer may end the process instead."""
    try:
        return next((Fault(kind, detail) for kind, detail in _comparisons(case) if detail), None)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Fault(f"{type(error).__name__} in {Path(frame.filename).stem}.{frame.name}", str(error)[:300])


def _comparisons(case):
    module, arguments, target = parse_hlo(case.text), case.arguments, _target(case.target)
    if case.target != "host" and not case.is_stepped:  # Or most of these small programs would be cold.
        target = replace(target, cold_instructions=0)
    elif case.target != "host":  # Even short loops then have cold tails.
        target = replace(target, cold_share=4)
    expected = _observe(lambda host: host.interpret(module, *arguments))
    compilation = Compilation(module, CpuBackend(), target, verify=case.is_stepped)
    with (
        _as_if_large() if case.target == "eager" else nullcontext(),
        mock.patch.multiple(sharing, _FEWEST_SAVED=1, _SMALLEST_LAYER=1),
    ):
        verify(compilation.optimized)

    def blame_passes():
        optimized = _observe(lambda host: host.interpret(_with_values(compilation), *arguments))
        return "the passes change the result", _difference(optimized, expected)

    with _as_if_long() if case.target in ("eager", "wide") else nullcontext():
        image = compilation.image()
    yield "the object needs a compiler's library", ", ".join(_foreign_symbols(image.objects))
    if not _runs_here(target):
        yield blame_passes()
        return
    run = partial(_run_guarded, Library(image.objects, [ENTRY_NAME]), image.interface, arguments)
    alone = _observe(partial(run, threads=1))
    if difference := _difference(alone, expected):
        yield blame_passes()
        yield "compiled code is wrong", difference
    for threads in (3, 7) if case.target == "eager" else (3,):
        together = _observe(partial(run, threads=threads))
        yield "threads or donation change the result", _difference(together, alone, is_exact=True)
    if case.is_stepped:
        image = compilation.image(is_stepped=True)
        stepped = _observe(lambda host: SteppedExecutable(image, 3, host.callbacks)(*arguments))
        yield "stepping changes the result", _difference(stepped, alone, is_exact=True)
        code, tallies = compilation.timed()
        image = code.bind(compilation.optimized.weights)
        timed = _observe(lambda host: tallies.profile(image, 3, host.callbacks, *arguments).result)
        yield "a profile changes the result", _difference(timed, alone, is_exact=True)


@contextmanager
def _as_if_large():
    with (
        mock.patch.object(chunks, "choose_size", _any_size),
        mock.patch.multiple(column_state, _FEWEST_BYTES=1, _SHORTEST_COLUMN=2, _LONG_COLUMN=2),
    ):
        yield


@contextmanager
def _as_if_long():
    with (
        mock.patch.multiple(pieces, _FEWEST_KERNELS=2, _FEWEST_CYCLES=0),
        mock.patch.object(kernel_unit, "_MANY_PRODUCTS", 1),
    ):
        yield


def _observe(run):
    """The exact results, the inexact ones, and what the host saw."""
    return *run(host := Host()), host.log


def _foreign_symbols(objects):
    needed = {name for each in objects for name in global_symbols(each)[1]}
    return sorted(name for name in needed - _STACK_PROBES if name.startswith("__"))


def _with_values(compilation):
    """The optimised module, with constants in the place of its weights."""
    module, prologue = compilation.optimized.clone(), compilation.prologue
    values = [*module.weights, *(prologue.run(module.weights) if prologue else ())]
    for computation in module.computations():
        for x in computation.instructions:
            if x.op is ops.WEIGHT:
                x.op, x.attrs = ops.CONSTANT, Literal(values[x.attrs.weight])
    return module


def _any_size(region, *_):
    count = region.cuts.batch.count
    return Choice(0, random.Random(count + len(region.orders[1])).randint(-(-count // 9), count - 1))


def _target(name):
    if "/" in name:
        return choose_cpu(*name.split("/"))
    if name == "eager":
        return replace(host_cpu(), parallel_cycles=60, launch_cycles=3, called_cycles=1)
    if name == "cramped":  # For all that is done only to arrays that no cache holds.
        return replace(host_cpu(), cache_bytes=(2 << 10, 16 << 10, 16 << 10), private_bytes=16 << 10)
    if vector_bytes := {"narrow": 16, "wide": 64}.get(name):
        return replace(host_cpu(), vector_bytes=vector_bytes, vector_registers=32, called_cycles=8)
    return host_cpu()


def _runs_here(target):
    host = host_cpu()
    if target.system is not host.system:
        return False
    if target.cpu == host.cpu or target.architecture != host.architecture or not host.is_x86:
        return target.architecture == host.architecture and target.cpu in (host.cpu, "generic")
    listed = [name[1:] for name in target.features.split(",")]
    return all(map(host.has, [*listed, *_UNLISTED_FEATURES.get(target.cpu, ())]))


def _difference(actual, expected, is_exact=False):
    return (
        mismatch(actual[0], expected[0], exact=True, where="exact output")
        or mismatch(actual[1], expected[1], exact=is_exact, where="inexact output")
        or (actual[2] != expected[2] and "the host's callbacks saw other values, or another order")
    )


def _run_guarded(library, interface, arguments, host, threads):
    """With several threads, the fences come before the buffers, and results go over donated arguments."""
    is_fenced_before, aliases = threads > 1, dict(interface.aliases if threads > 1 else ())
    guarded = partial(GuardedBuffer, is_fenced_before=is_fenced_before)
    given = [array.tobytes() for array in (*arguments, *interface.constants)]
    inputs = [guarded(len(data)) for data in given]
    for buffer, data in zip(inputs, given, strict=True):
        buffer.bytes[:] = np.frombuffer(data, np.uint8)
    outputs = [guarded(leaf.byte_size) for leaf in interface.result.leaves]
    for donated, result in aliases.items():
        outputs[result] = inputs[donated]
    scratch = guarded(interface.arena_bytes + threads * interface.local_bytes)

    cancel, lapack = np.zeros(1, np.int32), lapack_table(interface.lapack_routines)
    context = np.zeros(len(Context), np.uint64)
    context[Context.PARALLEL_FOR] = native_runtime().parallel_for_address
    context[Context.THREADS] = threads
    context[Context.CANCEL] = cancel.ctypes.data
    context[Context.LAPACK] = lapack.ctypes.data
    context[Context.LARGE_STACK] = native_runtime().large_stack_address
    calls = HostCalls(interface.host_calls, host.callbacks)
    hook = HOOK(lambda _, number, buffers: calls.run(number, buffers) or Status.OK)
    context[Context.HOST_CALL] = hook_address(hook)
    tables = [np.array([buffer.address for buffer in each], np.uint64) for each in (inputs, outputs)]
    run = _ENTRY(library.address(ENTRY_NAME))
    assert run(context.ctypes.data, *(table.ctypes.data for table in tables), scratch.address) == Status.OK

    assert all(buffer.is_intact for buffer in (*inputs, *outputs, scratch)), "wrote outside a buffer"
    kept = [n for n in range(len(inputs)) if n not in aliases]
    assert all(inputs[n].bytes.tobytes() == given[n] for n in kept), "changed an argument"
    leaves = zip(outputs, interface.result.leaves, strict=True)
    return nest(
        interface.result, (b.bytes.copy().view(leaf.dtype.numpy).reshape(leaf.dims) for b, leaf in leaves)
    )
