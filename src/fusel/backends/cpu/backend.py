"""The processors of this machine as a backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fusel.backends.cpu.machine import Cpu, host_cpu
from fusel.backends.protocol import AnyImage
from fusel.runtime.executable import Executable
from fusel.runtime.host import HostDevice
from fusel.runtime.image import Image
from fusel.runtime.imports import Callback

if TYPE_CHECKING:
    from fusel.backends.cpu.generator import CpuGenerator
    from fusel.runtime.stepped_executable import SteppedExecutable


class CpuBackend:
    device = "cpu"
    platform = HostDevice.platform
    noun = "the CPU"
    listings: tuple[str, ...] = ("llvm", "asm")
    is_stored = True

    def machine(self) -> Cpu:
        return host_cpu()

    nominal_machine = machine

    def generator(self, machine: Cpu) -> CpuGenerator:
        from fusel.backends.cpu.generator import CpuGenerator

        return CpuGenerator(machine)

    def open_device(self, ordinal: int) -> HostDevice:
        return HostDevice(ordinal)

    def load(self, image: AnyImage, threads: int, callbacks: Sequence[Callback]) -> Executable:
        assert isinstance(image, Image)
        return Executable(image, threads, callbacks)

    def load_stepped(self, image: AnyImage, threads: int, callbacks: Sequence[Callback]) -> SteppedExecutable:
        from fusel.runtime.stepped_executable import SteppedExecutable
        from fusel.runtime.stepped_image import SteppedImage

        assert isinstance(image, SteppedImage)
        return SteppedExecutable(image, threads, callbacks)
