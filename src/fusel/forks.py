"""Python's own locks, which a forked child would wait on for ever if another thread held them at the fork.

Much of fusel is imported on first use, so any call may be inside an import.
"""

import functools
import sys
from _thread import get_ident
from collections.abc import Callable
from contextlib import nullcontext
from importlib import _bootstrap
from typing import TYPE_CHECKING, Any

from fusel.system import host

__all__ = ["cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock that all instances share, as in later Pythons."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            super().__init__(function)
            self.lock = nullcontext()


def _forget_abandoned_imports() -> None:
    """The child runs those modules again when it needs them. Python itself resets only the global lock."""
    locks = _bootstrap._module_locks  # type: ignore[attr-defined]
    for name, reference in list(locks.items()):
        if (lock := reference()) is None or lock.owner == get_ident():
            continue
        del locks[name]
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            del sys.modules[name]


host.at_fork(in_child=_forget_abandoned_imports)
