"""The process's one pool of worker threads, behind the ABI's `parallel_for`.

A job's tasks are dealt as one contiguous range to each member of its team, so that successive kernels find
their data in the same core's cache. A member takes chunks from the front of its own range and then from the
back of the others', and counts what it has finished beside the range that it came from. No word is written by
all. The leader waits only for chunks that have been started, never for a worker to wake up. Workers start
when first needed, spin briefly after a job, and then sleep until a member wakes them.

A job with few tasks has a member on every n-th seat, which leads the n seats from its own in any job that its
task starts. So nested jobs never wait for each other's threads.

A range is one word, changed only atomically, that also names its job and team. A job cannot end while one of
its chunks is claimed, so its description is read only after a claim. No more order is assumed than the
atomics state: a range is released and its claim acquires, and so for the count of unfinished chunks.
"""

from collections.abc import Callable
from enum import IntEnum

from fusel.native.abi import Context
from fusel.native.builder import Builder
from fusel.native.float_mode import restore_mode, set_standard_mode
from fusel.native.system_calls import system_calls
from fusel.native.system_calls.protocol import MONITOR_WORDS
from fusel.native.types import POINTER, S64
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.runtime.lowlevel.foreign import (
    LINE_WORDS,
    WORD_BYTES,
    Record,
    record_at,
    relax,
    return_if,
)
from fusel.runtime.lowlevel.symbols import (
    PARALLEL_FOR,
    POOL_WORDS,
    SEAT_WORDS,
    TIMED_PARALLEL_FOR,
    Import,
)
from fusel.runtime.resources import MAX_THREADS

ADMIT, SERVE, DISMISS = "fusel_admit", "fusel_serve", "fusel_dismiss"
_LEAD = "fusel_lead"
_WORK = "fusel_work"
_WORKER = "fusel_worker"
_SPIN = "fusel_spin"

_CHUNKS_PER_MEMBER = 64
_WOKEN_BY_EACH = 8
_SPIN_NANOSECONDS = 200_000
_POLLS_PER_ROUND = 512  # Between looks at the clock, and offers of the core to threads that have work.


class _Bits(IntEnum):
    """Where each field of a range begins. All but the first two are the job's tag."""

    NEXT = 0
    END = 7
    LEADER = 14
    SPACING = 24
    MEMBERS = 34
    JOB_NUMBER = 44


_CHUNK_MASK, _SEAT_MASK, _TAG_MASK = 0x7F, 0x3FF, -1 << _Bits.LEADER


class _Share(IntEnum):
    """One member's part of a job, with all that differs from one job to the next, in one cache line."""

    RANGE = 0
    UNFINISHED_CHUNKS = 1
    KERNEL = 2
    BUFFERS = 3
    FIRST_TASK = 4
    TASKS = 5


class _Seat(IntEnum):
    """Words that are written by different threads lie in different cache lines.

    A leader is itself a member of the job around, so a job and its leader's share are kept with member 1.
    """

    SHARE = 0
    LEADERS_SHARE = LINE_WORDS
    JOB_NUMBER = LINE_WORDS + len(_Share)

    LOCAL = 2 * LINE_WORDS
    LOCAL_STRIDE = 2 * LINE_WORDS + 1
    CONTEXT = 2 * LINE_WORDS + 2  # A copy of the leader's.
    IS_STARTED = 3 * LINE_WORDS - 1

    IS_ASLEEP = 3 * LINE_WORDS
    STEERING = 3 * LINE_WORDS + 1  # Under the monitor's lock, and only while the worker waits.
    MONITOR = 3 * LINE_WORDS + 2


assert _Seat.CONTEXT + len(Context) <= _Seat.IS_STARTED and _Seat.MONITOR + MONITOR_WORDS <= SEAT_WORDS
assert MAX_THREADS <= _SEAT_MASK
_IS_BUSY = 0  # Seat 0 is that of any caller, and needs only this word.
_Locate = Callable[[Builder], Record]  # Finds the pool's words.


class _Team:
    """The threads of the job that `tag` names."""

    def __init__(self, pool: Record, tag: Value) -> None:
        self.f, self.pool, self.tag = pool.f, pool, tag
        self.leader, self.spacing, self.members = (
            (tag >> int(field)) & _SEAT_MASK for field in (_Bits.LEADER, _Bits.SPACING, _Bits.MEMBERS)
        )
        self.job = _seat(pool, self.leader + self.spacing)

    def thread(self, member: Value) -> Value:
        return self.leader + member * self.spacing

    def seat(self, member: Value) -> Record:
        return _seat(self.pool, self.thread(member))

    def share(self, member: Value) -> Record:
        shares = self.job.address(_Seat.LEADERS_SHARE), self.seat(member).address(_Seat.SHARE)
        return Record(self.f, self.f.select(member.eq(0), *shares))


def _linked_pool(f: Builder) -> Record:
    return record_at(f, Import.POOL)


def write_thread_pool(unit: Unit) -> None:
    _write_functions(unit, _linked_pool)


def embed_thread_pool(entry: Builder) -> None:
    """Give an exported object its own pool, which `entry` prepares for forks when it is first called."""
    unit = entry.unit
    unit.define_zeros("fusel_pool", POOL_WORDS * WORD_BYTES, LINE_WORDS * WORD_BYTES)
    unit.define_zeros("fusel_is_prepared", WORD_BYTES, WORD_BYTES)
    _write_functions(unit, lambda f: Record(f, f.symbol("@fusel_pool")))
    clear = unit.define("fusel_clear_pool", [])
    clear.fill(clear.symbol("@fusel_pool"), 0, POOL_WORDS * WORD_BYTES)
    is_prepared = entry.symbol("@fusel_is_prepared")
    with entry.when(entry.atomic_load(S64, is_prepared).eq(0), is_rare=True):
        # Racing callers may each get here, and clearing twice does no harm.
        system_calls(entry).in_forked_child(entry.symbol("@fusel_clear_pool"))
        entry.atomic_store(entry.constant(S64, 1), is_prepared)


def write_guest_pool(unit: Unit) -> None:
    """A pool that starts no thread. Another library's threads call `SERVE`, until `DISMISS` sends them away.

    Both take a number: that of a seat, and of all seats. `ADMIT` comes before them, and takes the latter.
    """
    _write_functions(unit, _linked_pool)
    for name, tag in ((ADMIT, 0), (DISMISS, _TAG_MASK)):
        f = unit.define(name, [S64])
        with f.loop(1, f.parameters[0]) as thread:
            seat = _seat(_linked_pool(f), thread)
            seat[_Seat.IS_STARTED] = 1
            f.atomic_store(f.constant(S64, tag), seat.address(_Seat.SHARE), "release")
    f = unit.define(SERVE, [S64])
    [thread], callers_mode, latest = f.parameters, set_standard_mode(f), f.variable(f.constant(S64, 0))
    with f.forever() as loop:
        served, word = latest.get(), _seat(_linked_pool(f), thread).address(_Seat.SHARE)
        latest.set(f.call(_SPIN, S64, word, f.constant(S64, _TAG_MASK), served))
        loop.exit_if(latest.get().eq(_TAG_MASK))
        with f.when(latest.get().ne(served)):
            team = _Team(_linked_pool(f), latest.get())
            f.call(_WORK, None, (thread - team.leader) / team.spacing, team.tag)
    restore_mode(f, callers_mode)


def _write_functions(unit: Unit, pool: _Locate) -> None:
    _write_spin(unit.define(_SPIN, [POINTER, S64, S64], S64))
    _write_work(unit.define(_WORK, [S64, S64]), pool)
    _write_worker(unit.define(_WORKER, [POINTER], POINTER), pool)
    parameters = [POINTER, POINTER, POINTER, S64, POINTER, S64]
    _write_lead(unit.define(_LEAD, parameters), pool)
    _write_parallel_for(unit.define(PARALLEL_FOR, parameters, is_exported=True), pool)
    f = unit.define(TIMED_PARALLEL_FOR, parameters, S64, is_exported=True)
    callers_mode, start = set_standard_mode(f), system_calls(f).nanoseconds()
    f.call(PARALLEL_FOR, None, *f.parameters)
    restore_mode(f, callers_mode)
    f.ret(system_calls(f).nanoseconds() - start)


def _seat(pool: Record, thread: Value) -> Record:
    return pool.inner(thread * SEAT_WORDS)


def _write_parallel_for(f: Builder, locate: _Locate) -> None:
    context, kernel, buffers, tasks, local, _ = f.parameters
    is_busy, zero = locate(f).address(_IS_BUSY), f.constant(S64, 0)
    with f.when(f.minimum(Record(f, context)[Context.THREADS], tasks) > 1):
        with f.when(Record(f, context)[Context.POOL].ne(0)):
            f.call(_LEAD, None, *f.parameters)
            f.ret()
        with f.when(f.compare_exchange(is_busy, zero, f.constant(S64, 1))):
            f.call(_LEAD, None, *f.parameters)
            f.atomic_store(zero, is_busy, "release")
            f.ret()
    with f.loop(0, tasks) as task:
        f.call(kernel, None, context, buffers, task, local)


def _write_lead(f: Builder, locate: _Locate) -> None:
    """`Context.POOL` is one more than the caller's seat inside a job, and otherwise 0."""
    context, kernel, buffers, tasks, local, local_stride = f.parameters
    pool, threads = locate(f), Record(f, context)[Context.THREADS]
    leader, members = f.maximum(Record(f, context)[Context.POOL] - 1, 0), f.minimum(threads, tasks)
    spacing = threads / members
    job = _seat(pool, leader + spacing)
    lasting = [local.to(S64), local_stride, *(Record(f, context)[field] for field in Context)]
    for word, value in enumerate(lasting, _Seat.LOCAL):
        with f.when(job[word].ne(value), is_rare=True):  # Else the members still have it in their caches.
            job[word] = value
    job[_Seat.JOB_NUMBER] += 1
    tag = (job[_Seat.JOB_NUMBER] << int(_Bits.JOB_NUMBER)) | (members << int(_Bits.MEMBERS))
    team = _Team(pool, tag | (spacing << int(_Bits.SPACING)) | (leader << int(_Bits.LEADER)))
    with f.loop(members, 0, -1) as turn:
        # The leader's first, for whoever is quick. Then from the last, since a member wakes later ones.
        member = f.select(turn.eq(members), 0, turn)
        share, first = team.share(member), member * tasks / members
        count = (member + 1) * tasks / members - first
        share[_Share.TASKS], share[_Share.FIRST_TASK] = count, first
        share[_Share.KERNEL], share[_Share.BUFFERS] = kernel, buffers
        share[_Share.UNFINISHED_CHUNKS] = chunks = f.minimum(count, _CHUNKS_PER_MEMBER)
        f.atomic_store(team.tag | (chunks << int(_Bits.END)), share.address(_Share.RANGE), "release")
    with f.loop(1, members) as member:
        _start_worker(f, team.seat(member), team.thread(member))
    f.call(_WORK, None, f.constant(S64, 0), team.tag)
    with f.loop(0, members) as member, f.forever() as loop:
        counter = team.share(member).address(_Share.UNFINISHED_CHUNKS)
        unfinished = f.atomic_load(S64, counter, "acquire")
        loop.exit_if(unfinished.eq(0))
        f.call(_SPIN, S64, counter, f.constant(S64, -1), unfinished)


def _start_worker(f: Builder, seat: Record, thread: Value) -> None:
    """If the system refuses a thread, its range is simply taken by the others."""
    with f.when(seat[_Seat.IS_STARTED].eq(0), is_rare=True):
        system = system_calls(f)
        system.prepare_monitor(seat.address(_Seat.MONITOR))
        seat[_Seat.IS_STARTED] = system.start_thread(f.symbol(f"@{_WORKER}"), thread.to(POINTER)).to(S64)


def _write_work(f: Builder, locate: _Locate) -> None:
    """Run chunks of the job that `tag` names until none is left to claim."""
    member, tag = f.parameters
    team = _Team(locate(f), tag)
    _wake_followers(f, team, member)
    with f.loop(member, member + team.members) as turn:
        is_own, owner = turn.eq(member), f.select(turn < team.members, turn, turn - team.members)
        share, finished = team.share(owner), f.variable(f.constant(S64, 0))
        with f.forever() as loop:
            seen = f.atomic_load(S64, share.address(_Share.RANGE), "monotonic")
            first, end = seen & _CHUNK_MASK, (seen >> int(_Bits.END)) & _CHUNK_MASK
            loop.exit_if((seen & _TAG_MASK).ne(tag) | (first >= end))
            rest = f.select(is_own, seen + 1, seen - (1 << _Bits.END))
            with f.when(f.compare_exchange(share.address(_Share.RANGE), seen, rest)):
                _run_chunk(f, team, member, share, f.select(is_own, first, end - 1))
                finished.set(finished.get() + 1)
        with f.when(finished.get() > 0):
            f.atomic_update("sub", share.address(_Share.UNFINISHED_CHUNKS), finished.get(), "release")


def _wake_followers(f: Builder, team: _Team, member: Value) -> None:
    first = member * _WOKEN_BY_EACH + 1
    with f.when(first < team.members):
        # A worker says that it sleeps and then looks at its range, so one side always sees the other.
        f.statement("fence seq_cst")
        with f.loop(first, f.minimum(first + _WOKEN_BY_EACH, team.members)) as follower:
            seat = team.seat(follower)
            with f.when(f.atomic_load(S64, seat.address(_Seat.IS_ASLEEP)).ne(0), is_rare=True):
                f.atomic_store(f.constant(S64, 0), seat.address(_Seat.IS_ASLEEP))
                system, monitor = system_calls(f), seat.address(_Seat.MONITOR)
                system.lock(monitor)
                with f.when(seat[_Seat.STEERING].ne(0)):
                    system.steer_away(seat.pointer(_Seat.STEERING))
                system.unlock(monitor)
                system.wake_all(monitor)


def _run_chunk(f: Builder, team: _Team, member: Value, share: Record, chunk: Value) -> None:
    job, first, count = team.job, share[_Share.FIRST_TASK], share[_Share.TASKS]
    kernel, buffers, chunks = (
        share.pointer(_Share.KERNEL),
        share.pointer(_Share.BUFFERS),
        f.minimum(count, _CHUNKS_PER_MEMBER),
    )
    local = f.address(job.pointer(_Seat.LOCAL), member * team.spacing * job[_Seat.LOCAL_STRIDE])
    context = Record(f, f.stack(len(Context) * WORD_BYTES))
    f.copy(context.base, job.address(_Seat.CONTEXT), len(Context) * WORD_BYTES)
    context[Context.THREADS], context[Context.POOL] = team.spacing, team.thread(member) + 1
    with f.loop(first + chunk * count / chunks, first + (chunk + 1) * count / chunks) as task:
        f.call(kernel, None, context.base, buffers, task, local)


def _write_worker(f: Builder, locate: _Locate) -> None:
    pool, thread, system = locate(f), f.parameters[0].to(S64), system_calls(f)
    set_standard_mode(f)
    seat = _seat(pool, thread)
    latest = f.variable(f.constant(S64, 0))
    with f.forever():
        served = latest.get()
        deadline = system.nanoseconds() + _SPIN_NANOSECONDS
        with f.forever() as loop:
            latest.set(f.call(_SPIN, S64, seat.address(_Seat.SHARE), f.constant(S64, _TAG_MASK), served))
            loop.exit_if(latest.get().ne(served))
            with f.when(system.nanoseconds() > deadline):
                _sleep(f, seat, served)
        team = _Team(pool, latest.get())
        f.call(_WORK, None, (thread - team.leader) / team.spacing, team.tag)


def _sleep(f: Builder, seat: Record, served: Value) -> None:
    system, monitor = system_calls(f), seat.address(_Seat.MONITOR)
    steering = system.new_steering()
    system.lock(monitor)
    seat[_Seat.STEERING] = steering
    with f.forever() as loop:
        f.atomic_store(f.constant(S64, 1), seat.address(_Seat.IS_ASLEEP))
        loop.exit_if((f.atomic_load(S64, seat.address(_Seat.SHARE)) & _TAG_MASK).ne(served))
        system.wait(monitor)
        system.end_steering(steering)
    seat[_Seat.STEERING] = 0
    f.atomic_store(f.constant(S64, 0), seat.address(_Seat.IS_ASLEEP))
    system.unlock(monitor)


def _write_spin(f: Builder) -> None:
    """The masked word as soon as it differs from `old`, or `old` after one round of polling."""
    address, mask, old = f.parameters
    with f.loop(0, _POLLS_PER_ROUND):
        word = f.atomic_load(S64, address, "acquire") & mask
        return_if(f, word.ne(old), word)
        relax(f)
    system_calls(f).yield_core()
    f.ret(old)
