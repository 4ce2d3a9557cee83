"""The GPU that schedules assume. Its figures are an A100's as published, and its times are estimates."""

from dataclasses import dataclass

from fusel.loops.machine import Machine

WARP = 32


@dataclass(frozen=True, kw_only=True)
class Gpu(Machine):
    """To measure a time, profile kernels that differ in that alone."""

    launch_microseconds: float = 2.0
    stage_microseconds: float = 0.3  # A barrier, and the latency of the first loads.
    step_microseconds: float = 0.03  # One more point for each thread.
    bytes_per_microsecond: float = 1e6
    sector_bytes: int = 32  # The least that one access moves.

    @property
    def lanes(self) -> int:
        return WARP


GPU = Gpu("nvptx64-nvidia-cuda", "sm_80", "", 16, 32, cache_bytes=(192 << 10, 40 << 20))
