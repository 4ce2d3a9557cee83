"""fusel: an optimising compiler for JAX and XLA programs.

The public names are imported on first use, so that `import fusel` costs nothing and needs no JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING

import fusel.release as _release  # noqa: F401  # Now, because it notes when fusel was imported.
from fusel.errors import FuselError

__all__ = [
    "FuselError",
    "ModuleGroup",
    "compile",
    "evaluate",
    "export",
    "jit",
    "load",
    "load_executable",
    "parse",
    "profile",
]

if TYPE_CHECKING:
    from fusel.api import ModuleGroup, compile, evaluate, export, jit, load_executable, profile
    from fusel.reading import load, parse
else:

    def __getattr__(name):
        import_module("fusel.forks")  # First, in case another thread forks during the imports below.
        if name in ("jax", "runtime", "tf", "torch"):
            return import_module(f"fusel.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'fusel' has no attribute '{name}'")
        home = "fusel.reading" if name in ("load", "parse") else "fusel.api"
        globals()[name] = value = getattr(import_module(home), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
