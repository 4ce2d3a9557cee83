"""`fusel.runtime.Executor`: opens a backend's device by the name of its platform."""

from fusel.backends.table import BACKENDS
from fusel.errors import ArgumentError
from fusel.runtime.executor import DeviceExecutor


class Executor(DeviceExecutor):
    def __init__(self, platform: str = "host", ordinal: int = 0) -> None:
        platforms = {backend.platform: backend for backend in BACKENDS}
        if not isinstance(platform, str) or platform not in platforms:
            raise ArgumentError(f"unknown platform {platform!r}; the platforms are {', '.join(platforms)}")
        if not isinstance(ordinal, int) or ordinal < 0:
            raise ArgumentError(f"a device's ordinal counts from 0, and cannot be {ordinal!r}")
        super().__init__(platforms[platform].open_device(ordinal))
