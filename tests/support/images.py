"""Images whose machine code is written by hand, so that the runtime is tested apart from the compiler."""

import subprocess
import sys
import textwrap
from pathlib import Path

from fusel.hlo.dtype import DType
from fusel.hlo.shape import Shape, TupleShape
from fusel.native.abi import ENTRY_NAME, ENTRY_PARAMETERS, KERNEL_PARAMETERS, Context, Status, read_context
from fusel.native.emission import emit_object
from fusel.native.system_calls import system_calls
from fusel.native.target import host_target
from fusel.native.types import F32, POINTER, S32, S64
from fusel.native.unit import Unit
from fusel.runtime.image import HostCall, Image, Interface


def f32(*dims):
    return Shape(DType.F32, dims)


def s64(*dims):
    return Shape(DType.S64, dims)


def interface(parameters, result, **fields):
    defaults = {"constants": (), "arena_bytes": 0, "peak_live_bytes": 0, "local_bytes": 0}
    defaults |= {"lapack_routines": (), "host_calls": ()}
    return Interface(tuple(parameters), result, **(defaults | fields))


def make_image(write, parameters, result, **fields):
    """`write(f, context, inputs, outputs, scratch)` fills in the entry."""
    unit = Unit(host_target())
    f = unit.define(ENTRY_NAME, ENTRY_PARAMETERS, S32, is_exported=True)
    write(f, *f.parameters)
    f.ret(int(Status.OK))
    return Image([emit_object(unit.text(), unit.target)], interface(parameters, result, **fields))


def pointer_list(f, *pointers):
    table = f.stack(8 * max(1, len(pointers)))
    for position, pointer in enumerate(pointers):
        f.store(pointer, table, position)
    return table


def add_image(size):
    def write(f, context, inputs, outputs, scratch):
        x, y, out = f.load(POINTER, inputs), f.load(POINTER, inputs, 1), f.load(POINTER, outputs)
        with f.loop(0, size) as i:
            f.store(f.load(F32, x, i) + f.load(F32, y, i), out, i)

    return make_image(write, [f32(size), f32(size)], f32(size))


def copy_image(parameters, result, **fields):
    """Copies each input to the output of the same number."""

    def write(f, context, inputs, outputs, scratch):
        for n, leaf in enumerate(result.leaves):
            f.copy(f.load(POINTER, outputs, n), f.load(POINTER, inputs, n), leaf.byte_size)

    return make_image(write, parameters, result, **fields)


def nested_image(outer, inner, rounds=1, meet=True):
    """The same, with the tasks in `outer` jobs of `inner` each, which are started by tasks themselves."""
    return parallel_image(outer * inner, rounds, outer * inner * (meet and inner > 1), inner)


def parallel_image(tasks, rounds=1, rendezvous=0, inner=None):
    """Gives how often each task ran, and on which thread last. Tasks wait until `rendezvous` have begun."""

    def write(f, context, inputs, outputs, scratch):
        k = f.unit.define("kernel", KERNEL_PARAMETERS)
        _, buffers, task, local = k.parameters
        runs, threads, arena = (k.load(POINTER, buffers, n) for n in range(3))
        k.store(k.load(S64, runs, task) + 1, runs, task)
        k.store((local.to(S64) - arena.to(S64)) / 64 - 1, threads, task)
        if rendezvous:
            k.atomic_update("add", arena, k.constant(S64, 1))
            with k.forever() as loop:
                loop.exit_if(k.atomic_load(S64, arena) >= rendezvous)
                system_calls(k).yield_core()

        if inner:
            k = f.unit.define("starter", KERNEL_PARAMETERS)
            own, buffers, task, local = k.parameters
            parts = (k.address(k.load(POINTER, buffers, n), task * inner, S64) for n in range(2))
            job = (
                k.symbol("@kernel"),
                pointer_list(k, *parts, k.load(POINTER, buffers, 2)),
                k.constant(S64, inner),
            )
            k.call(read_context(k, own, Context.PARALLEL_FOR), None, own, *job, local, k.constant(S64, 64))

        runs = f.load(POINTER, outputs)
        f.fill(runs, 0, 8 * tasks)
        f.fill(scratch, 0, 8)
        buffers = pointer_list(f, runs, f.load(POINTER, outputs, 1), scratch)
        with f.loop(0, rounds):
            job = f.symbol(f"@{k.name}"), buffers, f.constant(S64, tasks // (inner or 1))
            local = f.address(scratch, 64), f.constant(S64, 64)
            f.call(read_context(f, context, Context.PARALLEL_FOR), None, context, *job, *local)

    return make_image(write, [], TupleShape((s64(tasks), s64(tasks))), arena_bytes=64, local_bytes=64)


def call_host(f, context, *buffers):
    hook = read_context(f, context, Context.HOST_CALL)
    status = f.call(hook, S32, context, f.constant(S32, 0), pointer_list(f, *buffers))
    with f.when(status.ne(0)):
        f.ret(status)


def host_call_image(shape):
    def write(f, context, inputs, outputs, scratch):
        call_host(f, context, f.load(POINTER, inputs), f.load(POINTER, outputs))

    return make_image(write, [shape], shape, host_calls=(HostCall(0, (shape,), (shape,)),))


def waiting_image(calls_host=False):
    """Counts its starts in word 0 of its argument, then loops until word 1 is set, and returns that."""

    def write(f, context, inputs, outputs, scratch):
        gate = f.load(POINTER, inputs)
        if calls_host:
            call_host(f, context)
        f.atomic_update("add", gate, f.constant(S64, 1))
        with f.forever() as loop:
            with f.when(f.atomic_load(S32, read_context(f, context, Context.CANCEL)).ne(0)):
                f.ret(int(Status.CANCELLED))
            answer = f.atomic_load(S64, f.address(gate, 8))
            f.store(answer, f.load(POINTER, outputs))
            loop.exit_if(answer.ne(0))
            system_calls(f).yield_core()

    return make_image(write, [s64(2)], s64(), host_calls=(HostCall(0, (), ()),))


def run_python(source):
    """Run a script in a fresh process, where it can import `support`, and return what it prints."""
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n"
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", prelude + textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
