"""Who is inside LLVM, and when: never during a fork, and never so that Ctrl-C has to wait for long.

Every use of llvmlite holds `LLVM_LOCK`, the freeing of its objects too. Long work is a job for a worker,
which holds the lock of its seat instead. A fork takes them all, so its child finds LLVM's own locks free.
"""

import atexit
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from llvmlite.binding import ffi

from fusel.system import host

Result = TypeVar("Result")

LLVM_LOCK = threading.RLock()
_MOST_WORKERS = 8  # One thread writes their work, and cannot keep more busy.
_STACK_BYTES = 64 << 20  # LLVM recurses along chains of instructions.
_SWITCH_SECONDS, _HALF_TICK = 2e-4, 5e-7  # Python rounds its interval down to microseconds.
_WAKE_SECONDS = 0.1  # The system may give a signal to another thread, and then nothing wakes this one.


@dataclass
class Seat:
    """What a worker uses is its seat's. It must not wait for `LLVM_LOCK` while it holds `lock`."""

    number: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_taken: bool = False


class Job(Generic[Result]):
    def __init__(self, work: Callable[[Seat], Result], release: Callable[[], None]) -> None:
        self._work, self._release = work, release
        self._results: list[Result] = []
        self._errors: list[BaseException] = []
        # Ctrl-C can leave the lock inside an `Event` held, and the worker would wait for that for ever.
        self._is_finished, self._running = False, threading.Lock()
        self._running.acquire()
        self.is_wanted = True

    def result(self) -> Result:
        """If the wait is interrupted, the job ends unobserved."""
        while not self._is_finished:
            if self._running.acquire(timeout=_WAKE_SECONDS):
                self._running.release()
        if self._errors:
            raise self._errors.pop()
        return self._results[0]

    def run(self, seat: Seat) -> None:
        try:
            if self.is_wanted:
                self._results.append(self._work(seat))
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._is_finished = True
            self._running.release()
            with seat.lock:
                self._release()


_seats = [Seat(number) for number in range(_MOST_WORKERS)]
_jobs: deque[Job[Any]] = deque()
_staffing = threading.RLock()  # Of `is_taken`, so that no job is added just as the last worker leaves.
_usual_switch: list[float] = []  # While workers are seated: Python's switch interval before, and now.
_postponed: deque[Callable[[], None]] = deque()


def start_job(work: Callable[[Seat], Result], release: Callable[[], None], workers: int) -> Job[Result]:
    """`release` follows `work`, and runs even if that is no longer wanted. The caller holds `LLVM_LOCK`."""
    _catch_up()
    _jobs.append(job := Job(work, release))
    add_worker(workers)
    return job


def add_worker(workers: int) -> None:
    """One more, if a job is waiting and there are fewer than `workers`."""
    with _staffing:
        if not _free_seat(workers):
            return
    thread = threading.Thread(target=_work, args=[workers], name="fusel-llvm", daemon=True)
    usual_bytes = threading.stack_size(_STACK_BYTES)
    try:
        thread.start()
    except RuntimeError:  # No thread is to be had, or Python is shutting down.
        thread.run()
    finally:
        if usual_bytes != _STACK_BYTES:  # Else another thread is here too, and will put it back.
            threading.stack_size(usual_bytes)


def _free_seat(workers: int) -> Seat | None:
    free = [seat for seat in _seats if not seat.is_taken]
    return free[0] if _jobs and free and len(_seats) - len(free) < workers else None


def _work(workers: int) -> None:
    """It takes its own seat, so that Ctrl-C in the thread that starts it cannot leave one taken."""
    with _staffing:
        if not (seat := _free_seat(workers)):
            return
        _hurry()
        seat.is_taken = True
    while True:
        with _staffing:
            if not _jobs:
                seat.is_taken = False
                _relax()
                return
            job = _jobs.popleft()
        job.run(seat)


def _hurry() -> None:
    """Between two jobs a worker needs Python's lock, which a busy thread keeps for half the time of a job."""
    if not _usual_switch and (usual := sys.getswitchinterval()) > _SWITCH_SECONDS:
        sys.setswitchinterval(_SWITCH_SECONDS)
        _usual_switch[:] = usual, sys.getswitchinterval()


def _relax() -> None:
    if _usual_switch and not any(seat.is_taken for seat in _seats):
        usual, hurried = _usual_switch
        _usual_switch.clear()
        if sys.getswitchinterval() == hurried:  # Else the program has chosen its own since.
            sys.setswitchinterval(usual + _HALF_TICK)


def _locks() -> list[Any]:
    """The last is llvmlite's own, which its other users, such as Numba, hold during each call."""
    return [LLVM_LOCK, *(seat.lock for seat in _seats), _staffing, ffi.lib._lock._lock]


def _before_fork() -> None:
    for lock in _locks():
        lock.acquire()


def _after_fork() -> None:
    for lock in _locks():
        lock.release()


def _in_child() -> None:
    _jobs.clear()
    for seat in _seats:
        seat.is_taken = False
    _relax()
    _after_fork()


host.at_fork(before=_before_fork, in_parent=_after_fork, in_child=_in_child)


def run_when_free(work: Callable[[], None]) -> None:
    """For finalisers, which must not wait for another thread's compile."""
    _postponed.append(work)
    if LLVM_LOCK.acquire(blocking=False):
        try:
            _catch_up()
        finally:
            LLVM_LOCK.release()


def _catch_up() -> None:
    while _postponed:
        _postponed.popleft()()


@atexit.register
def _skip_destructors_if_busy() -> None:
    """C's `exit` would destroy LLVM's globals under a compile that was left running."""
    if LLVM_LOCK.acquire(blocking=False):
        LLVM_LOCK.release()
        if not _jobs and not any(seat.lock.locked() for seat in _seats):
            return
    if not host.skip_destructors():
        _jobs.clear()
        _before_fork()  # Which waits for the workers.
        _after_fork()
