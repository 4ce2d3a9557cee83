"""Shows a program's kernels in `jax.profiler` traces. While one is recorded, they are launched one by one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fusel.compiler.compilation import Compilation
from fusel.compiler.fixed_arguments import BoundOnCall
from fusel.hlo.dtype import Array
from fusel.jax import private
from fusel.runtime.imports import Callback
from fusel.runtime.profiler import Profiler, Work
from fusel.runtime.stepped_executable import SteppedExecutable
from fusel.runtime.stream import Stream
from fusel.runtime.thunks import Thunk


class _Annotating(Profiler):
    def __init__(self, module: str) -> None:
        super().__init__()
        self._module = module

    def time_work(self, thunk: Thunk, stream: Stream, work: Work) -> None:
        facts = {"hlo_op": thunk.name, "hlo_module": self._module}
        if thunk.metadata and thunk.metadata.op_name:
            facts["tf_op"] = thunk.metadata.op_name
        super().time_work(thunk, stream, partial(private.traced, thunk.name, facts, work))


def annotated_steps(compilation: Compilation, callbacks: Sequence[Callback]) -> Callable[..., Any]:
    code, module = compilation.unbound(is_stepped=True), compilation.optimized

    def load(arguments: Sequence[Array]) -> Any:
        return SteppedExecutable(code.bind(module.weights, arguments), None, callbacks)

    bound = BoundOnCall(code, load) if code.fixed_parameters else None
    plain = None if bound else load(())

    def call(*arrays: Array) -> Any:
        stepped: Any = bound.loaded(arrays) if bound else plain
        return stepped.profile(*arrays, profiler=_Annotating(module.name)).result

    return call
