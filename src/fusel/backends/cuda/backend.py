"""The first NVIDIA GPU as a backend. None of its machinery is imported until it is used."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fusel.backends.protocol import AnyImage
from fusel.runtime.imports import Callback

if TYPE_CHECKING:
    from fusel.backends.cuda.generator import GpuGenerator
    from fusel.backends.cuda.machine import Gpu
    from fusel.backends.cuda.running.device import CudaDevice
    from fusel.backends.cuda.running.executable import GpuExecutable


class CudaBackend:
    device = platform = "cuda"
    noun = "a GPU"
    listings: tuple[str, ...] = ("ptx",)
    is_stored = False

    def machine(self) -> Gpu:
        self.open_device(0)
        return self.nominal_machine()

    def nominal_machine(self) -> Gpu:
        from fusel.backends.cuda.machine import GPU

        return GPU

    def generator(self, machine: Gpu) -> GpuGenerator:
        from fusel.backends.cuda.generator import GpuGenerator

        return GpuGenerator(machine)

    def open_device(self, ordinal: int) -> CudaDevice:
        from fusel.backends.cuda.running.device import open_gpu

        return open_gpu(ordinal)

    def load(self, image: AnyImage, threads: int, callbacks: Sequence[Callback]) -> GpuExecutable:
        from fusel.backends.cuda.running.executable import GpuExecutable
        from fusel.backends.cuda.running.image import GpuImage

        assert isinstance(image, GpuImage)
        return GpuExecutable(self.open_device(0), image, callbacks)

    load_stepped = load
