"""A program whose prologue reads arguments, which a front end has promised not to write to."""

from collections.abc import Callable, Sequence
from operator import is_, itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from fusel.backends.protocol import AnyImage, Loaded
from fusel.compiler.store.image_sections import bytes_of
from fusel.hlo.dtype import Array
from fusel.runtime.executable import Executable

if TYPE_CHECKING:
    from fusel.runtime.stream import Pending, Stream


class BoundOnCall:
    """Loads the program at its first call, and again whenever a fixed argument has another value."""

    def __init__(
        self, image: AnyImage, numbers: Sequence[int], load: Callable[[Sequence[Array]], Loaded]
    ) -> None:
        self.image = image
        self._pick = itemgetter(numbers[0], *numbers)  # With one index alone, it would give no tuple.
        self.load = load
        # Holding the arrays keeps their addresses from being reused, and a donation from writing to them.
        self._bound: tuple[tuple[Array, ...], Loaded] | None = None

    def call(self, *arrays: Any) -> Any:
        return self.loaded(arrays).call(*arrays)

    def call_donating(self, *arrays: Any) -> Any:
        loaded = self.loaded(arrays)
        assert isinstance(loaded, Executable)
        return loaded.call_donating(*arrays)

    def enqueue(self, stream: "Stream", *arrays: Any) -> "Pending[Any]":
        return self.loaded(arrays).enqueue(stream, *arrays)

    def loaded(self, arrays: Sequence[Array]) -> Loaded:
        bound, given = self._bound, self._pick(arrays)
        if bound is not None and all(map(is_, given, bound[0])):
            return bound[1]
        # For a program with effects, JAX sends new copies of its constants with every call.
        if bound is None or not all(map(_have_same_bits, given, bound[0])):
            self._bound = bound = None  # The old results go before the new ones are made.
        loaded = bound[1] if bound else self.load(arrays)
        self._bound = given, loaded
        return loaded


def _have_same_bits(x: Array, y: Array) -> bool:
    return x is y or np.array_equal(bytes_of(x), bytes_of(y))
