"""Writes each kernel of a program as a function, to be linked or stepped."""

from collections.abc import Sequence
from functools import partial

from fusel.backends.cpu.machine import Cpu
from fusel.backends.cpu.objects import Objects
from fusel.loops.kernel import UNPOLLED_CYCLES, Frame, Phase
from fusel.native.abi import KERNEL_PARAMETERS, Context, Status, read_context
from fusel.native.builder import Builder
from fusel.native.types import POINTER, S32
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.planning.catalog import CatalogEntry
from fusel.runtime.stepped_image import Launch
from fusel.runtime.thunks import KernelThunk, SequentialThunk, Thunk

_MANY_PRODUCTS = 4  # Distinct kernels. From then on, the general form of a block saves code.


class KernelUnit:
    """The functions of a program's kernels, each written when it is first asked for."""

    def __init__(
        self, cpu: Cpu, kernels: Sequence[CatalogEntry], objects: Objects | None, is_exported: bool
    ) -> None:
        """`objects` is handed each function that is complete."""
        self.cpu = cpu
        self.unit = Unit(cpu, objects.take if objects else None)
        self.kernels = kernels
        self.local_bytes = 0
        self.lapack_routines: list[str] = []
        self.has_long_kernels = False
        cycles = sum(phase.cycles * entry.calls for entry in kernels for phase in entry.kernel.phases)
        self.cold_instructions = max(cpu.cold_instructions, cycles * cpu.cold_share / 4)  # In one call.
        self.unit.is_cold = cycles < cpu.cold_instructions / 4 and all(each.repeats <= 1 for each in kernels)
        products = [entry for entry in kernels if entry.stages and entry.stages.has_product]
        self._has_many_products = len(products) >= _MANY_PRODUCTS
        self._is_exported = is_exported
        self._launches: dict[tuple[int, int], Launch] = {}

    def launch(self, thunk: KernelThunk, number: int) -> Launch:
        if (thunk.kernel, number) not in self._launches:
            entry = self.kernels[thunk.kernel]
            phase, f = entry.kernel.phases[number], self.unit.draft(KERNEL_PARAMETERS, None)
            context, table, task, local_space = f.parameters
            if is_long(phase):
                self.has_long_kernels = True
                f.poll = partial(return_if_cancelled, f, context, f.snapshot())
                f.poll()
            buffers = [f.load(POINTER, table, n) for n in range(len(thunk.operands) + len(thunk.results) + 1)]
            self.emit_task(f, phase, context, buffers, len(thunk.operands), task, local_space)
            f.is_cold |= self._is_cold(f.executed * phase.tasks, phase, entry)
            if phase.needs_large_stack:
                f = _on_large_stack(self.unit, self.unit.settle(f))
            symbol = self.unit.settle(f, is_exported=self._is_exported)
            is_parallel = phase.tasks > 1 and phase.cycles >= self.cpu.parallel_cycles
            self._launches[thunk.kernel, number] = Launch(symbol, phase.tasks, is_parallel)
        return self._launches[thunk.kernel, number]

    def emit_task(
        self,
        f: Builder,
        phase: Phase,
        context: Value,
        buffers: Sequence[Value],
        operand_count: int,
        task: Value,
        local_space: Value,
    ) -> None:
        operands, results = buffers[:operand_count], buffers[operand_count:-1]
        frame = Frame(f, context, operands, results, buffers[-1], task, local_space, self.lapack_routines)
        frame.has_many_products = self._has_many_products
        phase.emit(frame)
        self.local_bytes = max(self.local_bytes, frame.local_bytes)

    def _is_cold(self, instructions: float, phase: Phase, entry: CatalogEntry) -> bool:
        """Whether a kernel leaves its work to the functions that it calls, or has next to none."""
        is_rare = (
            entry.repeats <= 1 and instructions * entry.calls * len(self.kernels) <= self.cold_instructions
        )
        return is_rare or instructions <= phase.cycles * self.cpu.cold_share


def is_long(phase: Phase) -> bool:
    return phase.cycles > UNPOLLED_CYCLES


def return_if_cancelled(f: Builder, context: Value, start: Value) -> None:
    flag = f.load(POINTER, context, Context.CANCEL, since=start)
    with f.when(f.atomic_load(S32, flag, "monotonic").ne(0), is_rare=True):
        f.ret(Status.CANCELLED)


def _on_large_stack(unit: Unit, kernel: str) -> Builder:
    f = unit.draft(KERNEL_PARAMETERS, None)
    hook = read_context(f, f.parameters[0], Context.LARGE_STACK)
    f.call(hook, None, f.symbol(f"@{kernel}"), *f.parameters)
    return f


def export_kernels(code: KernelUnit, thunks: SequentialThunk) -> tuple[tuple[Launch, ...], ...]:
    """The launches of each kernel."""
    launches: dict[int, tuple[Launch, ...]] = {}
    pending: list[Thunk] = [thunks]
    while pending:
        thunk = pending.pop()
        pending += thunk.children()
        if isinstance(thunk, KernelThunk):
            phases = range(len(code.kernels[thunk.kernel].kernel.phases))
            launches[thunk.kernel] = tuple(code.launch(thunk, number) for number in phases)
    return tuple(launches.get(number, ()) for number in range(len(code.kernels)))
