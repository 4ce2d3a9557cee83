"""Executors, streams, memory, thunks, threads and the profiler.

The public names are imported on first use, since a plain call of a compiled program needs none of them.
"""

from typing import TYPE_CHECKING

__all__ = ["Executor", "StreamPool"]

if TYPE_CHECKING:
    from fusel.backends.executor import Executor
    from fusel.runtime.executor import StreamPool
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'fusel.runtime' has no attribute '{name}'")
        from fusel.backends.executor import Executor
        from fusel.runtime.executor import StreamPool

        return Executor if name == "Executor" else StreamPool

    def __dir__():
        return sorted({*globals(), *__all__})
