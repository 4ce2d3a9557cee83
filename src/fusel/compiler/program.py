"""What `fusel.compile` returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

from fusel.backends.protocol import Backend, Loaded, Stepped
from fusel.compiler.store.executables import write_executable
from fusel.compiler.store.files import writing
from fusel.compiler.unbound import Unbound
from fusel.compiler.watching import PROGRAMS
from fusel.errors import UnsupportedError
from fusel.forks import cached_property
from fusel.runtime.image import Image
from fusel.runtime.imports import Callback

if TYPE_CHECKING:
    from fusel.compiler.compilation import Compilation
    from fusel.hlo.module import Module
    from fusel.runtime.profile import Profile
    from fusel.runtime.stream import Pending, Stream


@dataclass(frozen=True)
class Memory:
    """The bytes that one call needs."""

    argument_bytes: int
    result_bytes: int
    constant_bytes: int
    arena_bytes: int  # For the temporaries, which share one block.
    peak_live_bytes: int  # The most of them that is alive at once.
    per_thread_bytes: int


class Request(NamedTuple):
    """What a program was asked to be, from which it can be compiled again."""

    source: Callable[[], Module]
    backend: Backend[Any]
    threads: int
    callbacks: Sequence[Callback] = ()


class Program:
    """A compiled module. Call it with one array for each parameter."""

    # With `__call__` in a slot, Python goes from the call straight to native code, through no frame of ours.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]

    def __init__(self, executable: Loaded, request: Request, code: Unbound | None = None) -> None:
        self.code = code
        self.executable = executable
        self.request = request
        self.__call__ = executable.call
        PROGRAMS.add(self)

    def __deepcopy__(self, memo: object = None) -> Self:
        """A program never changes, so it is its own copy."""
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a program cannot be pickled; use program.save and fusel.load_executable")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the machine code, its HLO and its weights to a file that `fusel.load_executable` reads."""
        image, backend = self.executable.image, self.request.backend
        if not isinstance(image, Image):
            raise UnsupportedError(
                f"a program for {backend.noun} cannot be saved; keep its HLO and compile that again"
            )
        if image.interface.host_calls:
            raise UnsupportedError("a program that calls back into Python cannot be saved")
        code = self.code or self._compilation().unbound()  # Code that profiles itself is not kept.
        with writing(path) as file:
            write_executable(file, self.request.source(), code, backend.machine())

    def enqueue(self, stream: Stream, *arrays: Any) -> Pending[Any]:
        """Queue a call on a stream, which reads the arrays when it gets there."""
        return self.executable.enqueue(stream, *arrays)

    def profile(self, *arrays: Any) -> Profile:
        """Run, and time each kernel."""
        return (self._timed if isinstance(self.executable.image, Image) else self.stepped.profile)(*arrays)

    @cached_property
    def _timed(self) -> Callable[..., Profile]:
        compilation, request = self._compilation(), self.request
        code, tallies = compilation.timed()
        image = code.bind(compilation.optimized.weights, threads=request.threads)
        return partial(tallies.profile, image, request.threads, request.callbacks)

    @cached_property
    def stepped(self) -> Stepped:
        image, request = self._compilation().image(is_stepped=True), self.request
        return request.backend.load_stepped(image, request.threads, request.callbacks)

    def _compilation(self) -> Compilation:
        from fusel.compiler.compilation import Compilation

        _ = self.executable.image  # A program of several devices has no one image, and says so.
        return Compilation(self.request.source(), self.request.backend)

    @property
    def memory(self) -> Memory:
        interface = self.executable.image.interface
        return Memory(
            sum(shape.byte_size for shape in interface.parameters),
            interface.result.byte_size,
            sum(constant.nbytes for constant in interface.constants),
            interface.arena_bytes,
            interface.peak_live_bytes,
            interface.local_bytes,
        )
