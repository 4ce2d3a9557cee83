"""A program whose prologue reads arguments, which a front end has promised not to write to.

*Declared* arguments have the same values on every call. *Guessed* ones look like weights, and may turn
out to be something else: then the program is compiled again without them.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fusel.backends.protocol import Loaded
from fusel.compiler.store.image_sections import bytes_of
from fusel.compiler.unbound import Unbound
from fusel.hlo.dtype import Array
from fusel.runtime.executable import Executable
from fusel.runtime.lowlevel.foreign import item_addresses
from fusel.runtime.lowlevel.library import is_own_array
from fusel.runtime.resources import memory_bytes

if TYPE_CHECKING:
    from fusel.runtime.stream import Pending, Stream

_MEMORY_SHARE = 1 / 8  # That the results of all these prologues may take together.
# A prologue costs up to two calls, and saves about a tenth of each. Compiling again costs more than a few.
_CALLS_PER_PROLOGUE, _FREE_PROLOGUES = 20, 2

Watched = dict[int, "weakref.ref[Array]"]  # By the parameter's number.

_results: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()


class _Bound(NamedTuple):
    identities: bytes
    # Holding or watching an array stops its identity from being reused, and a donation from writing to it.
    declared: tuple[Array, ...]
    watched: Watched
    loaded: Loaded


class BoundOnCall:
    """Loads the program at its first call, and again whenever a fixed argument is another array."""

    def __init__(
        self,
        code: Unbound,
        load: Callable[[Sequence[Array]], Loaded],
        compile_without: Callable[[Collection[int]], Loaded] | None = None,
    ) -> None:
        """`compile_without` gives the program for which some of the parameters are not fixed."""
        assert code.prologue
        self.image = code.main
        self._numbers, self._load, self._compile_without = code.fixed_parameters, load, compile_without
        self._guessed = code.prologue.guessed if compile_without else ()
        self._declared = [number for number in self._numbers if number not in self._guessed]
        self._result_bytes = code.prologue.image.interface.result.byte_size
        self._pick = itemgetter(self._numbers[0], *self._numbers)  # One index alone would give no tuple.
        self._bound: _Bound | None = None
        self._watched: Watched = {}  # Outlives `_bound`, to tell which arguments changed.
        self._successor: Loaded | None = None
        self._calls = self._prologues = 0

    def call(self, *arrays: Any) -> Any:
        return self.loaded(arrays).call(*arrays)

    def call_donating(self, *arrays: Any) -> Any:
        loaded = self.loaded(arrays)
        assert isinstance(loaded, Executable | BoundOnCall)
        return loaded.call_donating(*arrays)

    def enqueue(self, stream: "Stream", *arrays: Any) -> "Pending[Any]":
        return self.loaded(arrays).enqueue(stream, *arrays)

    def loaded(self, arrays: Sequence[Array]) -> Loaded:
        if self._successor:
            return self._successor
        self._calls += 1
        bound = self._bound
        if bound and bound.identities == item_addresses(self._pick(arrays)):
            return bound.loaded
        del bound
        return self._bind(arrays)

    def load(self, arrays: Sequence[Array]) -> Loaded:
        """The program for these arrays, which are read now and not kept."""
        held = sum(result.nbytes for reference in _results.valuerefs() if (result := reference()) is not None)
        if self._compile_without and held + self._result_bytes > _MEMORY_SHARE * memory_bytes():
            self._successor = self._compile_without(range(len(arrays)))
            return self._successor
        loaded = self._load(arrays)
        _results.update((id(result), result) for result in loaded.image.interface.constants)
        return loaded

    def _bind(self, arrays: Sequence[Array]) -> Loaded:
        declared = tuple(arrays[number] for number in self._declared)
        if (loaded := self._still_loaded(arrays, declared)) is None:
            self._bound = None  # The old results go before the new ones are made.
            self._prologues += 1
            # Memory that another library has lent may change, whatever the front end was promised.
            wrong = [number for number in self._guessed if not is_own_array(arrays[number])]
            if self._prologues > _FREE_PROLOGUES and self._calls < _CALLS_PER_PROLOGUE * self._prologues:
                wrong += _changed(self._watched, arrays)
            if wrong and self._compile_without:
                self._successor, self._watched = self._compile_without(wrong), {}
                return self._successor
            loaded = self.load(arrays)
        if not self._successor:
            forget = partial(_forget, weakref.ref(self))
            watched = {number: weakref.ref(arrays[number], forget) for number in self._guessed}
            self._watched, self._bound = (
                watched,
                _Bound(item_addresses(self._pick(arrays)), declared, watched, loaded),
            )
        return loaded

    def _still_loaded(self, arrays: Sequence[Array], declared: Sequence[Array]) -> Loaded | None:
        """For a program with effects, JAX sends new copies of its constants with every call."""
        bound = self._bound
        if bound is None or _changed(bound.watched, arrays):
            return None
        return bound.loaded if all(map(_have_same_bits, declared, bound.declared)) else None


def _changed(watched: Watched, arrays: Sequence[Array]) -> list[int]:
    return [number for number, reference in watched.items() if reference() is not arrays[number]]


def _forget(owner: "weakref.ref[BoundOnCall]", _: object) -> None:
    if program := owner():
        program._bound = None


def _have_same_bits(x: Array, y: Array) -> bool:
    return x is y or np.array_equal(bytes_of(x), bytes_of(y))
