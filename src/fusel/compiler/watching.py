"""The seam through which a profile takes over the compiling of a process's programs."""

import weakref
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from fusel.compiler.program import Program, Request


class Watcher(Protocol):
    def compile(self, request: "Request") -> "Program": ...


WATCHERS: list[Watcher] = []  # At most one.
PROGRAMS: "weakref.WeakSet[Program]" = (
    weakref.WeakSet()
)  # All that are alive, for a watcher that comes later.
