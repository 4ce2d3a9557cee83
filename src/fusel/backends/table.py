"""The backends. Another kind of device is one folder beside `cpu` and `cuda`, and one row here."""

from typing import Any

from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.cuda.backend import CudaBackend
from fusel.backends.protocol import Backend
from fusel.errors import ArgumentError

BACKENDS: list[Backend[Any]] = [
    CpuBackend(),
    CudaBackend(),
]


def find_backend(device: object) -> Backend[Any]:
    for backend in BACKENDS:
        if isinstance(device, str) and backend.device == device:
            return backend
    names = " and ".join(repr(backend.device) for backend in BACKENDS)
    raise ArgumentError(f"there is no device {device!r}; fusel compiles for {names}")
