"""Keeps Python's cycle collector from searching a large graph again and again while it is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from fusel.system import host

_is_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """Of threads that overlap here, the first one ends the pause."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    _is_paused = True
    gc.disable()
    try:
        yield
    finally:
        _resume()


def collect_meanwhile() -> None:
    """For a thread that is about to wait. It does now what the end of the pause would bring on."""
    if _is_paused and gc.get_count()[0] > gc.get_threshold()[0] > 0:
        gc.collect(0)


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


host.at_fork(in_child=_resume)  # The thread that paused it may not exist there.
