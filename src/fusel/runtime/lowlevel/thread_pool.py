"""The process's one pool of worker threads, behind the ABI's `parallel_for`.

A job's tasks are grouped into chunks and dealt as one contiguous range to each thread, so that successive
kernels find their data in the same core's cache. A thread takes chunks from the front of its own range and
then from the back of the others'. The caller waits only for chunks that have been started, never for a worker
to wake up. Workers start when first needed, spin briefly after a job and then sleep.

A range is one word, changed only atomically: (job number, thread count, end, next), 16 bits each. A job
cannot end while one of its chunks is claimed, so its description is read only after a claim.
"""

import os
from collections.abc import Callable
from enum import IntEnum

from fusel.native.abi import Context
from fusel.native.builder import Builder
from fusel.native.float_mode import restore_mode, set_standard_mode
from fusel.native.types import POINTER, S32, S64
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.runtime.lowlevel.foreign import (
    LINE_WORDS,
    WORD_BYTES,
    Record,
    Static,
    nanoseconds,
    null,
    relax,
    return_if,
)
from fusel.runtime.resources import MAX_THREADS

PARALLEL_FOR = "fusel_parallel_for"
TIMED_PARALLEL_FOR = "fusel_timed_parallel_for"  # The same, but returns the nanoseconds that it took.
_WORK = "fusel_work"
_WORKER = "fusel_worker"
_SPIN = "fusel_spin"

_CHUNKS_PER_THREAD = 64
_SPIN_NANOSECONDS = 200_000
_POLLS_PER_ROUND = 512  # Between looks at the clock, and offers of the core to threads that have work.
_FIELD_MASK = 0xFFFF
_TAG_MASK = -1 << 32  # The job number and thread count.


class _Pool(IntEnum):
    """Words that are written by different threads lie in different cache lines."""

    IS_BUSY = 0
    WORKERS = 1
    JOB_NUMBER = 2

    CONTEXT = LINE_WORDS
    KERNEL = LINE_WORDS + 1
    BUFFERS = LINE_WORDS + 2
    TASKS = LINE_WORDS + 3
    CHUNKS = LINE_WORDS + 4
    LOCAL = LINE_WORDS + 5
    LOCAL_STRIDE = LINE_WORDS + 6

    UNFINISHED_CHUNKS = 2 * LINE_WORDS
    MUTEX = 3 * LINE_WORDS
    CONDITION = 4 * LINE_WORDS
    SEATS = 5 * LINE_WORDS


class _Seat(IntEnum):
    """What each thread has."""

    RANGE = 0
    IS_ASLEEP = 1


_POOL_WORDS = _Pool.SEATS + MAX_THREADS * LINE_WORDS
_Locate = Callable[[Builder], Record]  # Finds the pool's words.


def write_thread_pool(unit: Unit) -> None:
    pool = Static(_POOL_WORDS)
    os.register_at_fork(after_in_child=pool.clear)  # The child has no workers, and starts its own.
    _write_functions(unit, pool.record)


def embed_thread_pool(entry: Builder) -> None:
    """Give an exported object its own pool, which `entry` prepares for forks when it is first called."""
    unit = entry.unit
    unit.define_zeros("fusel_pool", _POOL_WORDS * WORD_BYTES, LINE_WORDS * WORD_BYTES)
    unit.define_zeros("fusel_is_prepared", WORD_BYTES, WORD_BYTES)
    _write_functions(unit, lambda f: Record(f, f.symbol("@fusel_pool")))
    clear = unit.define("fusel_clear_pool", [])
    clear.fill(clear.symbol("@fusel_pool"), 0, _POOL_WORDS * WORD_BYTES)
    is_prepared = entry.symbol("@fusel_is_prepared")
    with entry.when(entry.atomic_load(S64, is_prepared).eq(0), is_rare=True):
        # Racing callers may each get here, and clearing twice does no harm.
        entry.call("pthread_atfork", S32, null(entry), null(entry), entry.symbol("@fusel_clear_pool"))
        entry.atomic_store(entry.constant(S64, 1), is_prepared)


def _write_functions(unit: Unit, pool: _Locate) -> None:
    _write_spin(unit.define(_SPIN, [POINTER, S64, S64], S64))
    _write_work(unit.define(_WORK, [S64, S64]), pool)
    _write_worker(unit.define(_WORKER, [POINTER], POINTER), pool)
    parameters = [POINTER, POINTER, POINTER, S64, POINTER, S64]
    _write_parallel_for(unit.define(PARALLEL_FOR, parameters, is_exported=True), pool)
    f = unit.define(TIMED_PARALLEL_FOR, parameters, S64, is_exported=True)
    callers_mode, start = set_standard_mode(f), nanoseconds(f)
    f.call(PARALLEL_FOR, None, *f.parameters)
    restore_mode(f, callers_mode)
    f.ret(nanoseconds(f) - start)


def _seat(pool: Record, thread: Value) -> Record:
    return pool.inner(thread * LINE_WORDS + int(_Pool.SEATS))


def _write_parallel_for(f: Builder, locate: _Locate) -> None:
    context, kernel, buffers, tasks, local, local_stride = f.parameters
    pool = locate(f)
    zero, one = f.constant(S64, 0), f.constant(S64, 1)
    threads = f.minimum(Record(f, context)[Context.THREADS], tasks)
    with f.when(threads > 1), f.when(f.compare_exchange(pool.address(_Pool.IS_BUSY), zero, one)):
        chunks = f.minimum(tasks, threads * _CHUNKS_PER_THREAD)
        pool[_Pool.CONTEXT], pool[_Pool.KERNEL], pool[_Pool.BUFFERS] = context, kernel, buffers
        pool[_Pool.TASKS], pool[_Pool.CHUNKS] = tasks, chunks
        pool[_Pool.LOCAL], pool[_Pool.LOCAL_STRIDE] = local, local_stride
        pool[_Pool.UNFINISHED_CHUNKS] = chunks
        pool[_Pool.JOB_NUMBER] += 1
        tag = (pool[_Pool.JOB_NUMBER] << 48) | (threads << 32)
        _start_workers(f, pool, threads - 1)
        _deal(f, pool, tag, threads, chunks)
        f.call(_WORK, None, zero, tag)
        with f.forever() as loop:
            unfinished = f.atomic_load(S64, pool.address(_Pool.UNFINISHED_CHUNKS), "acquire")
            loop.exit_if(unfinished.eq(0))
            f.call(_SPIN, S64, pool.address(_Pool.UNFINISHED_CHUNKS), f.constant(S64, -1), unfinished)
        f.atomic_store(zero, pool.address(_Pool.IS_BUSY), "release")
        f.ret()
    with f.loop(0, tasks) as task:
        f.call(kernel, None, context, buffers, task, local)


def _start_workers(f: Builder, pool: Record, count: Value) -> None:
    """If the system refuses a thread, its range is simply taken by the others."""
    handle = f.stack(WORD_BYTES)
    with f.forever() as loop:
        started = pool[_Pool.WORKERS]
        loop.exit_if(started >= count)
        with f.when(started.eq(0)):
            f.call("pthread_mutex_init", S32, pool.address(_Pool.MUTEX), null(f))
            f.call("pthread_cond_init", S32, pool.address(_Pool.CONDITION), null(f))
        thread = (started + 1).to(POINTER)
        loop.exit_if(f.call("pthread_create", S32, handle, null(f), f.symbol(f"@{_WORKER}"), thread).ne(0))
        pool[_Pool.WORKERS] = started + 1


def _deal(f: Builder, pool: Record, tag: Value, threads: Value, chunks: Value) -> None:
    has_sleeper = f.variable(f.constant(S64, 0))
    with f.loop(0, threads) as thread:
        seat = _seat(pool, thread)
        first, end = thread * chunks / threads, (thread + 1) * chunks / threads
        # A worker says that it sleeps and then looks at its range, so one side always sees the other.
        f.atomic_store(tag | (end << 16) | first, seat.address(_Seat.RANGE))
        with f.when(f.atomic_load(S64, seat.address(_Seat.IS_ASLEEP)).ne(0)):
            f.atomic_store(f.constant(S64, 0), seat.address(_Seat.IS_ASLEEP))
            has_sleeper.set(1)
    with f.when(has_sleeper.get().ne(0)):
        f.call("pthread_mutex_lock", S32, pool.address(_Pool.MUTEX))
        f.call("pthread_mutex_unlock", S32, pool.address(_Pool.MUTEX))
        f.call("pthread_cond_broadcast", S32, pool.address(_Pool.CONDITION))


def _write_work(f: Builder, locate: _Locate) -> None:
    """Run chunks of the job that `tag` names until none is left to claim."""
    thread, tag = f.parameters
    pool = locate(f)
    threads = (tag >> 32) & _FIELD_MASK
    with f.loop(thread, thread + threads) as turn:
        is_own = turn.eq(thread)
        victim = _seat(pool, f.select(turn < threads, turn, turn - threads)).address(_Seat.RANGE)
        finished = f.variable(f.constant(S64, 0))
        with f.forever() as loop:
            seen = f.atomic_load(S64, victim, "monotonic")
            first, end = seen & _FIELD_MASK, (seen >> 16) & _FIELD_MASK
            loop.exit_if((seen & _TAG_MASK).ne(tag) | (first >= end))
            with f.when(f.compare_exchange(victim, seen, f.select(is_own, seen + 1, seen - (1 << 16)))):
                _run_chunk(f, pool, thread, f.select(is_own, first, end - 1))
                finished.set(finished.get() + 1)
        with f.when(finished.get() > 0):
            f.atomic_update("sub", pool.address(_Pool.UNFINISHED_CHUNKS), finished.get(), "release")


def _run_chunk(f: Builder, pool: Record, thread: Value, chunk: Value) -> None:
    tasks, chunks = pool[_Pool.TASKS], pool[_Pool.CHUNKS]
    context, kernel, buffers = map(pool.pointer, (_Pool.CONTEXT, _Pool.KERNEL, _Pool.BUFFERS))
    local = f.address(pool.pointer(_Pool.LOCAL), thread * pool[_Pool.LOCAL_STRIDE])
    with f.loop(chunk * tasks / chunks, (chunk + 1) * tasks / chunks) as task:
        f.call(kernel, None, context, buffers, task, local)


def _write_worker(f: Builder, locate: _Locate) -> None:
    pool, thread = locate(f), f.parameters[0].to(S64)
    set_standard_mode(f)
    seat = _seat(pool, thread)
    latest = f.variable(f.constant(S64, 0))
    with f.forever():
        served = latest.get()
        deadline = nanoseconds(f) + _SPIN_NANOSECONDS
        with f.forever() as loop:
            latest.set(f.call(_SPIN, S64, seat.address(_Seat.RANGE), f.constant(S64, _TAG_MASK), served))
            loop.exit_if(latest.get().ne(served))
            with f.when(nanoseconds(f) > deadline):
                _sleep(f, pool, seat, served)
        f.call(_WORK, None, thread, latest.get())


def _sleep(f: Builder, pool: Record, seat: Record, served: Value) -> None:
    f.call("pthread_mutex_lock", S32, pool.address(_Pool.MUTEX))
    with f.forever() as loop:
        f.atomic_store(f.constant(S64, 1), seat.address(_Seat.IS_ASLEEP))
        loop.exit_if((f.atomic_load(S64, seat.address(_Seat.RANGE)) & _TAG_MASK).ne(served))
        f.call("pthread_cond_wait", S32, pool.address(_Pool.CONDITION), pool.address(_Pool.MUTEX))
    f.atomic_store(f.constant(S64, 0), seat.address(_Seat.IS_ASLEEP))
    f.call("pthread_mutex_unlock", S32, pool.address(_Pool.MUTEX))


def _write_spin(f: Builder) -> None:
    """The masked word as soon as it differs from `old`, or `old` after one round of polling."""
    address, mask, old = f.parameters
    with f.loop(0, _POLLS_PER_ROUND):
        word = f.atomic_load(S64, address, "acquire") & mask
        return_if(f, word.ne(old), word)
        relax(f)
    f.call("sched_yield", S32)
    f.ret(old)
