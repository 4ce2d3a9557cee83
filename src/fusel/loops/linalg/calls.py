"""HLO's own linear algebra, as the LAPACK calls that it resembles."""

from fusel.hlo import ops
from fusel.hlo.attributes import Transposition
from fusel.hlo.module import Instruction
from fusel.hlo.ops.custom_calls import is_lapack_call, read_config
from fusel.hlo.ops.lapack import LapackCall, read_call

_TRANSPOSITIONS = {Transposition.NO_TRANSPOSE: "N", Transposition.TRANSPOSE: "T", Transposition.ADJOINT: "C"}


def is_linear_algebra(x: Instruction) -> bool:
    return x.op in (ops.CHOLESKY, ops.TRIANGULAR_SOLVE) or is_lapack_call(x)


def as_lapack_call(x: Instruction) -> LapackCall:
    if x.op is ops.CHOLESKY:  # It has no `info`: it clears the other triangle, and gives NaN if it fails.
        return _as_call("potrf", x, uplo="L" if x.attrs.lower else "U")
    if x.op is ops.TRIANGULAR_SOLVE:
        return _as_call(
            "trsm",
            x,
            side="L" if x.attrs.left_side else "R",
            uplo="L" if x.attrs.lower else "U",
            trans_x=_TRANSPOSITIONS[x.attrs.transpose_a],
            diag="U" if x.attrs.unit_diagonal else "N",
        )
    return read_call(x, read_config(x.attrs))


def _as_call(routine: str, instruction: Instruction, **modes: str) -> LapackCall:
    operands = tuple(x.array.with_dims(x.array.dims[-2:]) for x in instruction.operands)
    m, n = operands[-1].dims
    sizes = {"m": m, "n": n, "k": min(m, n), "q": operands[0].dims[0]}
    result = instruction.array
    return LapackCall(routine, result.dtype, result.dims[:-2], operands, operands[-1:], sizes, modes)
