"""`fusel.profile`: while it is open, every program for the CPU times itself, or stops at its first NaN."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from os import PathLike
from typing import Any, Self

from fusel.analysis.nan_origins import has_nan
from fusel.backends.protocol import Loaded
from fusel.compiler.driver import load_code
from fusel.compiler.fixed_arguments import BoundOnCall
from fusel.compiler.program import Program, Request
from fusel.compiler.store.files import writing
from fusel.compiler.watching import PROGRAMS, WATCHERS
from fusel.errors import ArgumentError
from fusel.hlo.dtype import Array
from fusel.hlo.module import Metadata, Place
from fusel.hlo.ops.definition import flatten
from fusel.hlo.places import from_stack, is_own
from fusel.report.nans import NanCheck, NanError
from fusel.report.recording import Recording
from fusel.report.summary import Summary, Watched
from fusel.runtime.executable import Executable
from fusel.runtime.stream import Pending, Stream

_MOST_WAITED_CALLS = 64


class Session:
    """Print it for the tables. Programs from before it opened are compiled again when they are called."""

    def __init__(self, *, nan: bool = False, is_printed: bool = True, defers: bool = True) -> None:
        """With `defers`, a NaN from a library's function may yet be discarded by a later call."""
        self._defers = defers
        self.nan_error: NanError | None = None
        self._finds_nans, self._is_printed = nan, is_printed
        self._watched: list[Watched] = []
        self._suspect: _Suspect | None = None
        self._exits = ExitStack()
        self._summary: Summary | None = None

    def __enter__(self) -> Self:
        if WATCHERS or self._summary:
            raise ArgumentError("a profile is opened once, and not inside another")
        for program in list(PROGRAMS):
            if isinstance(program.executable, Executable | BoundOnCall | _Intercepted):
                self._exits.callback(setattr, program, "__call__", program.__call__)
                program.__call__ = partial(_call_twin, cache(partial(self.compile, program.request)))
        if "jax" in sys.modules:
            from fusel.jax.private import lowering_afresh

            self._exits.enter_context(lowering_afresh())
        WATCHERS.append(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        WATCHERS.remove(self)
        self._exits.close()
        self._summary = Summary(self._watched)
        self.nan_error = self.nan_error or (self._suspect.error if self._suspect else None)
        if self.nan_error and error is not self.nan_error:  # JAX wraps it, and a script may catch it.
            raise self.nan_error from None
        if self._is_printed and not self.nan_error:
            print(self)

    def __repr__(self) -> str:
        return str(self._summary or Summary(self._watched))

    def write_page(self, path: str | PathLike[str]) -> None:
        from fusel.report.script_page import script_page

        page = script_page(self._summary or Summary(self._watched))
        with writing(path) as file:
            file.write(page.html().encode())

    def compile(self, request: Request) -> Program:
        start, module = time.perf_counter(), request.source()
        recording = Recording(module, _caller())
        code, tallies = recording.timed()
        check = NanCheck(recording.source, request.callbacks) if self._finds_nans else None
        loaded = load_code(
            code, module.weights, request._replace(callbacks=check.callbacks) if check else request
        )
        watched = Watched(recording, tallies, code.main.interface.constants[-1], time.perf_counter() - start)
        self._watched.append(watched)
        if check or not recording.has_own_lines:
            loaded = _Intercepted(loaded, partial(self._call, watched, check, loaded.call))
        return Program(loaded, request)

    def _call(
        self, watched: Watched, check: NanCheck | None, call: Callable[..., Any], *arguments: Any
    ) -> Any:
        if self not in WATCHERS:
            return call(*arguments)
        if not watched.recording.has_own_lines:  # Such as `jnp.sin`, which many lines may call.
            watched.callers[caller.place if (caller := _caller(stops_at_own=True)) else None] += 1
        if check is None:
            return call(*arguments)
        if self.nan_error is None:
            try:
                result, error = check.run(call, arguments, _caller)
            except NanError as raised:
                self.nan_error = raised
                raise
            self._judge(watched, error, flatten(arguments), flatten(result))
        if self.nan_error:
            raise self.nan_error
        return result

    def _judge(
        self, watched: Watched, error: NanError | None, given: Sequence[Array], results: Sequence[Array]
    ) -> None:
        """Outside `jit`, each operation is a program, and the select that discards a NaN is a later one."""
        if self._suspect:
            self._suspect.follow(given, results)
        if not (self._suspect and self._suspect.arrays):
            self._suspect = _Suspect(error, results) if error else None
        is_users = watched.recording.has_own_lines or not watched.recording.source.name.startswith("jit_")
        if self._suspect and (is_users or not self._defers or self._suspect.age > _MOST_WAITED_CALLS):
            self.nan_error = self._suspect.error


class _Intercepted:
    """A program whose calls go through Python. It takes no donation, so a call can be made again."""

    def __init__(self, inner: Loaded, call: Callable[..., Any]) -> None:
        self.image, self.call = inner.image, call

    def enqueue(self, stream: Stream, *arrays: Any) -> Pending[Any]:
        return stream.compute(partial(self.call, *arrays))


class _Suspect:
    """A NaN that was made, and the arrays that now hold it."""

    def __init__(self, error: NanError, results: Sequence[Array]) -> None:
        self.error, self.age = error, 0
        self.arrays = {array.ctypes.data: array for array in results if has_nan(array)}

    def follow(self, given: Sequence[Any], results: Sequence[Array]) -> None:
        self.age += 1
        addresses = self.arrays.keys() & {each.ctypes.data for each in given if hasattr(each, "ctypes")}
        if addresses and any(each.dtype.kind in "fcV" for each in results):
            kept = {address: array for address, array in self.arrays.items() if address not in addresses}
            self.arrays = kept | {array.ctypes.data: array for array in results if has_nan(array)}


def _call_twin(twin: Callable[[], Program], *arguments: Any) -> Any:
    return twin()(*arguments)


def _caller(stops_at_own: bool = False) -> Metadata | None:
    """Where the present call comes from. In a backward pass, JAX knows the line that it stands for."""
    stack: list[Place] = []
    if "jax" in sys.modules:
        from fusel.jax.private import replayed_stack

        stack = list(map(Place._make, replayed_stack()))
    frame: Any = None if any(is_own(place.path) for place in stack) else sys._getframe(1)
    while frame:
        if (is_users := is_own(frame.f_code.co_filename)) or not stops_at_own:
            stack.append(Place(frame.f_code.co_filename, frame.f_lineno))
        frame = None if is_users and stops_at_own else frame.f_back
    first = next((n for n, place in enumerate(stack) if is_own(place.path)), None)
    return None if first is None else from_stack("", [place for place in stack[first:] if is_own(place.path)])
