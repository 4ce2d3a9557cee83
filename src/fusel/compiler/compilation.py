"""One module on its way to machine code, for any backend. Each stage is computed when it is first needed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.protocol import Backend, Code
from fusel.compiler.pipeline import fusing_passes, loop_passes, lowering_passes
from fusel.compiler.progress import show_progress
from fusel.compiler.store.cache import cached_object
from fusel.compiler.store.kept_objects import KeptObjects
from fusel.compiler.unbound import Prologue, Unbound
from fusel.compiler.weights import lift_weights
from fusel.forks import cached_property
from fusel.hlo.attributes import Parameter
from fusel.hlo.module import Module
from fusel.loops.machine import Machine, Multicore
from fusel.native.float_mode import standard_mode
from fusel.passes.fusion.outline import Reasons
from fusel.passes.pipeline import Pipeline
from fusel.passes.prologue import Split, split_prologue
from fusel.planning.buffers import Assignment, assign_buffers
from fusel.planning.catalog import KernelCatalog
from fusel.planning.forks import plan_forks
from fusel.planning.order import Schedule
from fusel.planning.tallies import add_tallies
from fusel.planning.thunks import ThunkProgram, emit_thunks
from fusel.runtime.lowlevel.library import native_runtime
from fusel.runtime.tallies import Tallies
from fusel.runtime.warming import warming

_PROLOGUE_CALLS = 0.01


class Compilation:
    def __init__(
        self,
        module: Module,
        backend: Backend[Any],
        machine: Machine | None = None,
        *,
        verify: bool = False,
        calls: float = 1,
        is_given_up: bool = False,
    ) -> None:
        """With `verify`, the verifier runs after every pass.

        `module` is left as it is, unless it `is_given_up`: then the caller has lifted its weights already.
        `calls` says how much code the program deserves: how often it will run, beside the usual one.
        """
        self._module, self._is_given_up = module, is_given_up
        self.name, self._declared, self._donations = module.name, module.fixed_parameters, module.donations
        self._signature = tuple(x.shape for x in module.entry.parameters), module.entry.root.shape
        self.generator = backend.generator(machine or backend.nominal_machine())
        self.catalog = KernelCatalog(self.generator)
        self.reasons: Reasons = {}
        self._verify, self._calls = verify, calls
        self._prologue: Prologue | None = None

    @cached_property
    def _lowered(self) -> tuple[Module, Split | None]:
        module = self._module
        if not self._is_given_up:
            lift_weights(module := module.clone())
        self._run(lowering_passes(self.generator.machine, self.generator.passes), module)
        return module, split_prologue(module)

    def _fuse(self, module: Module) -> None:
        self._run(fusing_passes(self.generator, self.reasons), module)

    @cached_property
    def optimized(self) -> Module:
        """The main program."""
        module = self._lowered[0]
        self._run(loop_passes(self.generator.machine, self.reasons), module)
        self._fuse(module)
        return module

    @property
    def split(self) -> Split | None:
        return self._lowered[1]

    @property
    def prologue(self) -> Prologue | None:
        """It runs in this process, whatever the main program is for."""
        with self._start_prologue() as prologue:
            return prologue()

    @contextmanager
    def _start_prologue(self) -> Iterator[Callable[[], Prologue | None]]:
        if (split := self.split) is None or self._prologue:
            yield lambda: self._prologue
            return
        reads = tuple(
            (True, x.number) if isinstance(x, Parameter) else (False, x.weight) for x in split.reads
        )
        guessed = tuple(
            x.number for x in split.reads if isinstance(x, Parameter) and x.number not in self._declared
        )
        compilation = Compilation(split.module, CpuBackend(), verify=self._verify, calls=_PROLOGUE_CALLS)
        with compilation._start(compilation.code()) as image:

            def finish() -> Prologue:
                self._prologue = Prologue(image(), reads, guessed)
                return self._prologue

            yield finish

    @contextmanager
    def _start(self, code: Code) -> Iterator[Callable[[], Any]]:
        with standard_mode(), code.start(KeptObjects(self.generator.machine)) as image:
            yield image

    @standard_mode()
    def _run(self, passes: Pipeline, module: Module) -> None:
        passes.run(module, verify=self._verify)

    @cached_property
    @standard_mode()
    def assignment(self) -> Assignment:
        assignment = assign_buffers(
            Schedule(self.optimized.entry, self.catalog, self._calls, donations=self._donations)
        )
        machine = self.generator.machine
        return plan_forks(assignment, machine) if isinstance(machine, Multicore) else assignment

    @cached_property
    def thunks(self) -> ThunkProgram:
        return emit_thunks(self.assignment, *self._signature)

    @standard_mode()
    def code(self, *, is_stepped: bool = False) -> Code:
        return self.generator.emit(self.thunks, self.catalog, is_stepped)

    def estimated_cycles(self, kernel: int) -> float:
        return self._kernel_cycles[kernel]

    @cached_property
    def _kernel_cycles(self) -> list[float]:
        _ = self.thunks
        return [sum(phase.cycles for phase in entry.kernel.phases) for entry in self.catalog.entries]

    @standard_mode()
    def timed(self) -> tuple[Unbound, Tallies]:
        """Linked code that adds up its own times and counts in its last constant."""
        with show_progress(self.name) as progress:
            progress.stage = "compiling for a profile"
            program, tallies = add_tallies(self.thunks, self.estimated_cycles)
            with self._start(self.generator.emit(program, self.catalog, False)) as main:
                return Unbound(main(), self.prologue), tallies

    def image(self, *, is_stepped: bool = False) -> Any:
        """Ready to be loaded, for a module without fixed parameters."""
        return self.unbound(is_stepped=is_stepped).bind(self.optimized.weights)

    def _warming(self) -> AbstractContextManager[None]:
        if self.split is None:
            return nullcontext()
        return warming(native_runtime(cached_object), self.split.module.entry.root.shape.leaves)

    def unbound(self, *, is_stepped: bool = False, is_run_next: bool = False) -> Unbound:
        """For a program that `is_run_next`, another thread gets the memory for its prologue's results."""
        with show_progress(self.name) as progress:
            progress.stage = "simplifying and fusing"
            # LLVM has the prologue while the main program is fused.
            with self._warming() if is_run_next else nullcontext(), self._start_prologue() as prologue:
                code = self.code(is_stepped=is_stepped)
                progress.stage = "writing kernels"
                with self._start(code) as main:
                    progress.stage = "emitting machine code"
                    return Unbound(main(), prologue())
