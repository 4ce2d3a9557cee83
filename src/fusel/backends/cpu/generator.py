"""Generates code for a CPU, and answers what fusion and planning ask of one."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from fusel.analysis.likely_weights import likely_weights
from fusel.backends.cpu.fusions import TiledStages
from fusel.backends.cpu.kernel_unit import KernelUnit, export_kernels
from fusel.backends.cpu.link import link_entry
from fusel.backends.cpu.machine import Cpu
from fusel.backends.cpu.objects import Objects
from fusel.backends.cpu.packing import pack_weights
from fusel.backends.cpu.routines.table import routine_for
from fusel.backends.cpu.tiling import choose_tiling, profile_stage
from fusel.backends.cpu.winograd import use_winograd
from fusel.backends.protocol import ObjectStore
from fusel.forks import cached_property
from fusel.hlo.module import Instruction, Module
from fusel.loops import ir
from fusel.loops.kernel import Routine
from fusel.loops.lower import Lowered
from fusel.loops.members import Member
from fusel.native.emission import emit_assembly
from fusel.native.unit import Unit
from fusel.passes.channels_last import put_channels_last
from fusel.passes.columns import join_columns
from fusel.passes.layers.sharing import share_layers
from fusel.passes.pipeline import Pass
from fusel.planning.catalog import KernelCatalog
from fusel.planning.thunks import ThunkProgram
from fusel.runtime.image import Image, Interface
from fusel.runtime.stepped_image import Launch, SteppedImage


class CpuGenerator:
    fewest_axes = 1
    spends_by_repeats = True

    def __init__(self, machine: Cpu) -> None:
        self.machine = machine
        self.shared_panels: dict[Hashable, int | None] | None = None  # For programs that share weights.

    @property
    def passes(self) -> Sequence[Pass]:
        def guess_weights(module: Module) -> bool:
            module.fixed_parameters |= likely_weights(module)
            return False

        def lay_out_images(module: Module) -> bool:
            if changed := put_channels_last(module, self.machine.lanes):
                share_layers(module)  # Such layers have been left apart until now.
            return changed

        def transform_convolutions(module: Module) -> bool:
            return use_winograd(module, self.machine)

        def join_short_columns(module: Module) -> bool:
            return join_columns(module, self.machine)

        def pack_fixed_weights(module: Module) -> bool:
            return pack_weights(module, self.machine, self.shared_panels)

        return guess_weights, lay_out_images, transform_convolutions, join_short_columns, pack_fixed_weights

    def is_large(self, lowered: Lowered) -> bool:
        return profile_stage(lowered, self.machine).cycles >= self.machine.parallel_cycles / 4

    def axes(self, lowered: Lowered) -> tuple[int, ...]:
        return tuple(profile_stage(lowered, self.machine).axes)

    def digits(self, lowered: Lowered) -> Mapping[tuple[ir.Buffer, int], int]:
        return profile_stage(lowered, self.machine).digits

    def holding_time(self, byte_size: int) -> float:
        return max(0, byte_size - self.machine.cache_bytes[-1]) * self.machine.holding_cycles

    def time(self, members: Sequence[Member], private: set[Hashable]) -> float:
        return choose_tiling(members, private, self.machine).time

    def routine(self, x: Instruction) -> Routine | None:
        return routine_for(x)

    def stages(self, fusion: Instruction) -> TiledStages:
        return TiledStages(fusion, self.machine)

    def emit(self, program: ThunkProgram, catalog: KernelCatalog, is_stepped: bool) -> "CpuCode":
        return CpuCode(self.machine, program, catalog, is_stepped)


class CpuCode:
    """One function that runs the whole program, or else a function for each kernel."""

    def __init__(self, cpu: Cpu, program: ThunkProgram, catalog: KernelCatalog, is_stepped: bool) -> None:
        self._cpu, self._program, self._catalog, self._is_stepped = cpu, program, catalog, is_stepped

    @cached_property
    def _whole(self) -> "_Written":
        return self._write(None)

    @property
    def unit(self) -> Unit:
        """All of the code together, for a listing or an export."""
        return self._whole.unit

    @property
    def interface(self) -> Interface:
        return self._whole.interface

    @property
    def launches(self) -> tuple[tuple[Launch, ...], ...] | None:
        """Of each kernel, for a program that is stepped."""
        return self._whole.launches

    def listing(self, stage: str) -> str:
        unit = self.unit
        return unit.text() if stage == "llvm" else emit_assembly(unit.text(), unit.target)

    @contextmanager
    def start(self, store: ObjectStore) -> Iterator[Callable[[], Image | SteppedImage]]:
        objects, program = Objects(store), self._program

        def image() -> Image | SteppedImage:
            if launches is None:
                return Image(objects.finish(), interface)
            return SteppedImage(objects.finish(), interface, program.thunks, launches, program.small_bytes)

        try:
            _, interface, launches = self._write(objects)
            yield image
        finally:
            objects.abandon()

    def _write(self, objects: Objects | None) -> "_Written":
        program = self._program
        kernels = KernelUnit(self._cpu, self._catalog.entries, objects, is_exported=self._is_stepped)
        launches = export_kernels(kernels, program.thunks) if self._is_stepped else None
        if not self._is_stepped:
            link_entry(kernels, program)
        if objects:
            objects.take_rest(kernels.unit)
        interface = replace(
            program.interface,
            local_bytes=program.interface.local_bytes + kernels.local_bytes,
            lapack_routines=tuple(kernels.lapack_routines),
            may_run_long=program.interface.may_run_long or kernels.has_long_kernels,
        )
        return _Written(kernels.unit, interface, launches)


class _Written(NamedTuple):
    unit: Unit
    interface: Interface
    launches: tuple[tuple[Launch, ...], ...] | None
