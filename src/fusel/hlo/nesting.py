"""Lets a function recurse as deeply as regions and calls may nest, whatever Python's limits are."""

import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_LEVELS_PER_STACK = 24  # Each may take some twenty frames.


class _Stack(threading.local):
    levels = 0


_stack = _Stack()


def one_level_deeper(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Every so many levels go on in a new thread, for its stack, while the old one waits."""

    @functools.wraps(function)
    def descend(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if _stack.levels == _LEVELS_PER_STACK:
            return _on_new_stack(functools.partial(descend, *args, **kwargs))
        _stack.levels += 1
        try:
            return function(*args, **kwargs)
        finally:
            _stack.levels -= 1

    return descend


def _on_new_stack(call: Callable[[], Result]) -> Result:
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return outcome.result()
