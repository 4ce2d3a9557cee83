"""Who is inside LLVM: one thread at a time, never during a fork, and never so that Ctrl-C has to wait.

Every use of llvmlite holds `LLVM_LOCK`, the freeing of its objects too. So a forked child finds the locks of
llvmlite and LLVM free.
"""

import atexit
import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

LLVM_LOCK = threading.RLock()
os.register_at_fork(
    before=LLVM_LOCK.acquire, after_in_parent=LLVM_LOCK.release, after_in_child=LLVM_LOCK.release
)

_STACK_BYTES = 64 << 20  # LLVM recurses along chains of instructions.
_WAKE_SECONDS = 0.1  # The system may give a signal to another thread, and then nothing wakes this one.
_postponed: deque[Callable[[], None]] = deque()


def run_aside(work: Callable[[], Result]) -> Result:
    """Wait for `work`, which runs on a thread of its own. If the wait is interrupted, it ends unobserved."""
    results: list[Result] = []
    errors: list[BaseException] = []
    finished = threading.Event()

    def run() -> None:
        try:
            with LLVM_LOCK:
                results.append(work())
                _catch_up()
        except BaseException as error:
            errors.append(error)
        finally:
            finished.set()

    thread = threading.Thread(target=run, name="fusel-llvm", daemon=True)
    usual_bytes = threading.stack_size(_STACK_BYTES)
    try:
        thread.start()
    except RuntimeError:  # No thread is to be had, or Python is shutting down.
        thread.run()
    finally:
        if usual_bytes != _STACK_BYTES:  # Else another thread is here too, and will put it back.
            threading.stack_size(usual_bytes)
    while not finished.wait(_WAKE_SECONDS):
        pass
    if errors:
        raise errors.pop()
    return results[0]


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
        return
    libc: Any = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # These run last to first, and `on_exit` passes the status on.
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)
