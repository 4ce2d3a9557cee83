"""Gates, with which a test decides when a stream's work may go on."""

import threading

PATIENCE = 60  # Seconds after which a test that would hang fails instead.


class Gate:
    """A task that blocks until it is opened, and then raises `error` if there is one."""

    def __init__(self, error=None):
        self._error = error
        self._reached = threading.Event()
        self._opened = threading.Event()

    def __call__(self):
        self._reached.set()
        assert self._opened.wait(PATIENCE), "the gate was never opened"
        if self._error is not None:
            raise self._error

    def open(self):
        self._opened.set()

    def wait_until_reached(self):
        assert self._reached.wait(PATIENCE), "the gate was never reached"


def fail(stream):
    """Fail a stream at once, by asking for a library that the host lacks. The failure counts as seen."""
    assert not stream.call_library("dnn", "convolve").ok
    return stream
