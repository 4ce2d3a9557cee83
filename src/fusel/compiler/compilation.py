"""One module on its way to machine code, for any backend. Each stage is computed when it is first needed."""

from functools import cached_property
from typing import Any

from fusel.backends.protocol import AnyImage, Backend, Code
from fusel.compiler.pipeline import fusing_passes, lowering_passes
from fusel.compiler.progress import show_progress
from fusel.hlo.module import Module
from fusel.loops.machine import Machine
from fusel.passes.fusion.outline import Reasons
from fusel.passes.pipeline import Pipeline
from fusel.planning.buffers import Assignment, assign_buffers
from fusel.planning.catalog import KernelCatalog
from fusel.planning.order import Schedule
from fusel.planning.thunks import ThunkProgram, emit_thunks


class Compilation:
    def __init__(
        self, module: Module, backend: Backend[Any], machine: Machine | None = None, *, verify: bool = False
    ) -> None:
        """With `verify`, the verifier runs after every pass. `module` is left as it is."""
        self.source = module
        self.generator = backend.generator(machine or backend.nominal_machine())
        self.catalog = KernelCatalog(self.generator)
        self.reasons: Reasons = {}
        self._verify = verify

    @cached_property
    def optimized(self) -> Module:
        module = self.source.clone()
        self._run(lowering_passes(self.generator.passes), module)
        self._fuse(module)
        return module

    def _fuse(self, module: Module) -> None:
        self._run(fusing_passes(self.generator, self.reasons), module)

    def _run(self, passes: Pipeline, module: Module) -> None:
        passes.run(module, verify=self._verify)

    @cached_property
    def assignment(self) -> Assignment:
        return assign_buffers(Schedule(self.optimized.entry, self.catalog))

    @cached_property
    def thunks(self) -> ThunkProgram:
        return emit_thunks(self.assignment, self.source.entry)

    def code(self, *, is_stepped: bool = False) -> Code:
        return self.generator.emit(self.thunks, self.catalog, is_stepped)

    def image(self, *, is_stepped: bool = False) -> AnyImage:
        with show_progress(self.source.name) as progress:
            progress.stage = "simplifying and fusing"
            _ = self.optimized
            progress.stage = "writing kernels"
            code = self.code(is_stepped=is_stepped)
            progress.stage = "emitting machine code"
            return code.image()
