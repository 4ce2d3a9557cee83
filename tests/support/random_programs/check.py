"""Runs a program in every way that fusel can, and says how the ways disagree."""

import ctypes
import random
import traceback
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from support.kernels import GuardedBuffer

from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.cpu.machine import choose_cpu, host_cpu
from fusel.compiler.compilation import Compilation
from fusel.hlo import ops
from fusel.hlo.arguments import nest
from fusel.hlo.attributes import Literal
from fusel.hlo.interpreter import evaluate
from fusel.hlo.text.parser import parse_hlo
from fusel.hlo.tolerance import mismatch
from fusel.native.abi import ENTRY_NAME, Context, Status
from fusel.native.backend import Library
from fusel.passes.parallel import chunks
from fusel.passes.parallel.sizes import Choice
from fusel.runtime.imports import lapack_table
from fusel.runtime.lowlevel.library import native_runtime
from fusel.runtime.stepped_executable import SteppedExecutable

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4)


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
    module, arguments = parse_hlo(case.text), case.arguments
    expected = evaluate(module, *arguments)
    compilation = Compilation(module, CpuBackend(), _target(case.target), verify=True)
    with mock.patch.object(chunks, "choose_size", _any_size) if case.target == "eager" else nullcontext():
        _ = compilation.optimized
    yield (
        "the passes change the result",
        _difference(evaluate(_with_values(compilation), *arguments), expected),
    )

    image = compilation.image()
    library = Library(image.object_code, [ENTRY_NAME])
    alone = _run_guarded(library, image.interface, arguments, threads=1, is_fenced_before=False)
    yield "compiled code is wrong", _difference(alone, expected)
    for threads in (3, 7):
        together = _run_guarded(library, image.interface, arguments, threads, is_fenced_before=True)
        yield "threads change the result", mismatch(together, alone, exact=True)
    if case.is_stepped:
        stepped = SteppedExecutable(compilation.image(is_stepped=True), threads=3)(*arguments)
        yield "stepping changes the result", mismatch(stepped, alone, exact=True)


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
    """All of them run on this machine."""
    host = host_cpu()
    if name == "plain":
        return choose_cpu(None, "x86-64" if host.is_x86 else None)
    if name == "eager":
        return replace(host, parallel_cycles=60, launch_cycles=3)
    vector_bytes = {"narrow": 16, "wide": 64}.get(name)
    return replace(host, vector_bytes=vector_bytes, vector_registers=32) if vector_bytes else host


def _difference(actual, expected):
    return mismatch(actual[0], expected[0], exact=True, where="exact output") or mismatch(
        actual[1], expected[1], where="inexact output"
    )


def _run_guarded(library, interface, arguments, threads, is_fenced_before):
    guarded = partial(GuardedBuffer, is_fenced_before=is_fenced_before)
    given = [array.tobytes() for array in (*arguments, *interface.constants)]
    inputs = [guarded(len(data)) for data in given]
    for buffer, data in zip(inputs, given, strict=True):
        buffer.bytes[:] = np.frombuffer(data, np.uint8)
    outputs = [guarded(leaf.byte_size) for leaf in interface.result.leaves]
    scratch = guarded(interface.arena_bytes + threads * interface.local_bytes)

    cancel, lapack = np.zeros(1, np.int32), lapack_table(interface.lapack_routines)
    context = np.zeros(len(Context), np.uint64)
    context[Context.PARALLEL_FOR] = native_runtime().parallel_for_address
    context[Context.THREADS] = threads
    context[Context.CANCEL] = cancel.ctypes.data
    context[Context.LAPACK] = lapack.ctypes.data
    context[Context.LARGE_STACK] = native_runtime().large_stack_address
    tables = [np.array([buffer.address for buffer in each], np.uint64) for each in (inputs, outputs)]
    run = _ENTRY(library.address(ENTRY_NAME))
    assert run(context.ctypes.data, *(table.ctypes.data for table in tables), scratch.address) == Status.OK

    assert all(buffer.is_intact for buffer in (*inputs, *outputs, scratch)), "wrote outside a buffer"
    assert [buffer.bytes.tobytes() for buffer in inputs] == given, "changed an argument"
    leaves = zip(outputs, interface.result.leaves, strict=True)
    return nest(
        interface.result, (b.bytes.copy().view(leaf.dtype.numpy).reshape(leaf.dims) for b, leaf in leaves)
    )
