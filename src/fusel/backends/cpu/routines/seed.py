"""The kernel that draws a run's seed. The system provides it, so forks and exports need no state."""

from fusel.hlo.module import Instruction
from fusel.loops.kernel import Frame, Kernel, Phase
from fusel.native.target import Target
from fusel.native.types import S32, S64

_SYSTEM_CALL_CYCLES = 1000


def seed_kernel(instruction: Instruction, target: Target) -> Kernel:
    def emit(frame: Frame) -> None:
        f, (seed,) = frame.f, frame.results
        with f.when(f.call("getentropy", S32, seed, f.constant(S64, 8)).ne(0), is_rare=True):
            f.call("time", S64, seed)  # A sandbox may refuse the other.

    return Kernel((Phase(emit, cycles=_SYSTEM_CALL_CYCLES),))
