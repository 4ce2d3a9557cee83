"""Which routine, if any, implements an instruction of core HLO."""

from fusel.analysis.prefix_scans import is_prefix_scan
from fusel.backends.cpu.routines.fft import fft_kernel
from fusel.backends.cpu.routines.linalg.calls import plan_call
from fusel.backends.cpu.routines.linalg.cholesky import cholesky_kernel, factors_in_strips
from fusel.backends.cpu.routines.linalg.fortran import fortran_kernel
from fusel.backends.cpu.routines.linalg.substitution import solves_in_strips, substitution_kernel
from fusel.backends.cpu.routines.prefix_scan import prefix_scan_kernel
from fusel.backends.cpu.routines.seed import seed_kernel
from fusel.backends.cpu.routines.sort import sort_kernel
from fusel.backends.cpu.routines.top_k import topk_kernel
from fusel.hlo import ops
from fusel.hlo.module import Instruction
from fusel.hlo.ops.custom_calls import is_blank
from fusel.loops.kernel import Kernel, Routine
from fusel.loops.linalg.batched import batched_kernel, runs_across_batch
from fusel.loops.linalg.calls import as_lapack_call, is_linear_algebra
from fusel.loops.linalg.small import is_small, small_kernel
from fusel.native.target import Target

_ROUTINES: dict[ops.OpDef, Routine] = {
    ops.SORT: sort_kernel,
    ops.TOPK: topk_kernel,
    ops.FFT: fft_kernel,
    ops.RNG: seed_kernel,
}


def routine_for(instruction: Instruction) -> Routine | None:
    if is_prefix_scan(instruction):
        return prefix_scan_kernel
    if is_blank(instruction):
        return lambda *_: Kernel(())
    return _linear_algebra_kernel if is_linear_algebra(instruction) else _ROUTINES.get(instruction.op)


def _linear_algebra_kernel(instruction: Instruction, target: Target) -> Kernel:
    call = as_lapack_call(instruction)
    if not call.count:
        return Kernel(())
    if runs_across_batch(call, target):
        return batched_kernel(call, target)
    if is_small(call):
        return small_kernel(call, target)
    if solves_in_strips(call):
        return substitution_kernel(call, target)
    if factors_in_strips(call):
        return cholesky_kernel(call, target)
    return fortran_kernel(call, plan_call(call))
