"""Which routine, if any, implements an instruction of core HLO on a GPU."""

from dataclasses import replace

from fusel.analysis.prefix_scans import is_prefix_scan
from fusel.backends.cuda.kernels.ffts import fft_kernel
from fusel.backends.cuda.kernels.grids import Grid, refusal
from fusel.backends.cuda.kernels.scans import scan_kernel
from fusel.backends.cuda.kernels.sorts import sort_kernel
from fusel.backends.cuda.nvptx import read_clocks
from fusel.hlo import ops
from fusel.hlo.module import Instruction
from fusel.hlo.ops.lapack import fortran_name
from fusel.loops.kernel import Kernel, Routine
from fusel.loops.linalg.calls import as_lapack_call, is_linear_algebra
from fusel.loops.linalg.small import is_small, small_kernel
from fusel.native.target import Target


def _seed_kernel(instruction: Instruction, target: Target) -> Kernel:
    """The clocks are all that differs between two replays of a graph."""
    return Kernel((Grid(lambda frame: frame.f.store(read_clocks(frame.f), frame.results[0]), 1, threads=1),))


# By now a `topk` has become sorts.
_ROUTINES: dict[ops.OpDef, Routine] = {
    ops.SORT: sort_kernel,
    ops.FFT: fft_kernel,
    ops.RNG: _seed_kernel,
}


def routine_for(instruction: Instruction) -> Routine | None:
    if is_prefix_scan(instruction):
        return scan_kernel
    return _linear_algebra_kernel if is_linear_algebra(instruction) else _ROUTINES.get(instruction.op)


def _linear_algebra_kernel(instruction: Instruction, target: Target) -> Kernel:
    """Each task of a small problem is one thread."""
    call = as_lapack_call(instruction)
    if not call.count:
        return Kernel(())
    if not is_small(call):
        name = fortran_name(call.routine, call.dtype)
        raise refusal(instruction, f"it needs LAPACK's {name}, which a GPU does not have")
    kernel = small_kernel(call, target)
    return replace(kernel, phases=tuple(Grid(phase.emit, phase.tasks, threads=1) for phase in kernel.phases))
