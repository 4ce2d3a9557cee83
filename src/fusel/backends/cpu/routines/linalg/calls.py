"""The arguments of each LAPACK routine, in the order of its documentation.

Workspaces are the documented minimum plus room for blocks, so compiling needs no query and no SciPy. A
row-major matrix is its own transpose to Fortran. That saves the copies where the answer is unique; elsewhere
it would change signs and pivots from JAX's, so matrices are transposed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from fusel.backends.cpu.routines.linalg.fortran import Argument, Direct, Plan, Scratch, Staged
from fusel.hlo.dtype import DType
from fusel.hlo.ops.lapack import LapackCall
from fusel.loops.elements import storage_type
from fusel.native.builder import Builder
from fusel.native.types import S32
from fusel.native.value import Value

_BLOCK = 64  # No block of LAPACK's is wider.
_OPPOSITE = {"L": "U", "U": "L"}
_IGNORED_INFO = Scratch(DType.S32)
_IN_PLACE = Staged(operand=0, result=0)


def plan_call(call: LapackCall) -> Plan:
    return _PLANS[call.routine](call, call.sizes["m"], call.sizes["n"], call.sizes["k"])


def _stride(rows: int) -> int:
    return max(1, rows)


def _outputs(*results: int) -> list[Argument]:
    return [Staged(result=result) for result in results]


def _sized(dtype: DType, length: int) -> list[Argument]:
    return [Scratch(dtype, length), length]


def _work(call: LapackCall, minimum: int, panel_rows: int) -> list[Argument]:
    """`work` and `lwork`, with room for a panel of blocked reflectors and their triangular factor."""
    return _sized(call.dtype, minimum + (panel_rows + _BLOCK + 1) * _BLOCK)


def _real_work(call: LapackCall, length: int) -> list[Argument]:
    """`rwork`, which only the complex routines take."""
    return [Scratch(call.dtype.real, length)] if call.dtype.is_complex else []


def _vectors(call: LapackCall, result: int, mode: str) -> list[Argument]:
    """A matrix and its stride, which the routine does not touch in mode N."""
    return (
        [Scratch(call.dtype), 1]
        if mode == "N"
        else [Staged(result=result), _stride(call.results[result].dims[0])]
    )


def _potrf(call: LapackCall, m: int, n: int, k: int) -> Plan:
    arguments: list[Argument] = [_OPPOSITE[call.modes["uplo"]], n, Direct(0, 0), _stride(n)]
    if len(call.results) == 1:
        return Plan(
            "potrf",
            [*arguments, Scratch(DType.S32)],
            n**3 / 3,
            partial(_finish_cholesky, call) if n else None,
        )
    return Plan("potrf", [*arguments, *_outputs(1)], n**3 / 3)


def _finish_cholesky(
    call: LapackCall, f: Builder, arguments: Sequence[Value], results: Sequence[Value]
) -> None:
    n, size, part = call.sizes["n"], call.dtype.byte_size, storage_type(call.dtype.real)
    (factor,) = results
    # Some builds of LAPACK do not report a NaN, but it always reaches the last element.
    last = f.load(part, f.address(factor, (n * n - 1) * size))
    for has_failed in f.branches(f.load(S32, arguments[-1]).ne(0) | last.ne(last)):
        if has_failed:
            with f.loop(0, n * n * size // part.element_bytes) as index:
                f.store(f.constant(part, math.nan), factor, index)
        else:
            with f.loop(0, n) as row:
                start, length = (row + 1, n - 1 - row) if call.modes["uplo"] == "L" else (0, row)
                f.fill(f.address(factor, (row * n + start) * size), 0, length * size)


def _getrf(call: LapackCall, m: int, n: int, k: int) -> Plan:
    return Plan("getrf", [m, n, _IN_PLACE, _stride(m), *_outputs(1, 2)], 2 * m * n * k / 3)


def _trsm(call: LapackCall, m: int, n: int, k: int) -> Plan:
    side, transposition, diagonal = (call.modes[key] for key in ("side", "trans_x", "diag"))
    order, uplo = call.sizes["q"], _OPPOSITE[call.modes["uplo"]]
    a: list[Argument] = [Direct(operand=0), _stride(order)]
    if m * n == order and not call.dtype.is_complex:  # One system, for which `trsm` would first repack `a`.
        transposition = "T" if (transposition == "N") == (side == "L") else "N"
        return Plan("trsv", [uplo, transposition, diagonal, order, *a, Direct(1, 0), 1], order * order)
    modes = ["R" if side == "L" else "L", uplo, transposition, diagonal]
    return Plan("trsm", [*modes, n, m, call.dtype.numpy.type(1), *a, Direct(1, 0), _stride(n)], order * m * n)


def _geqrf(call: LapackCall, m: int, n: int, k: int) -> Plan:
    return Plan(
        "geqrf", [m, n, _IN_PLACE, _stride(m), *_outputs(1), *_work(call, 0, n), _IGNORED_INFO], 2 * m * n * k
    )


def _geqp3(call: LapackCall, m: int, n: int, k: int) -> Plan:
    work = [*_work(call, 3 * n, n), *_real_work(call, 2 * n)]
    return Plan(
        "geqp3",
        [m, n, _IN_PLACE, _stride(m), Staged(1, 1), *_outputs(2), *work, _IGNORED_INFO],
        2 * m * n * k,
    )


def _orgqr(call: LapackCall, m: int, n: int, k: int) -> Plan:
    return Plan(
        "orgqr",
        [m, n, k, _IN_PLACE, _stride(m), Staged(operand=1), *_work(call, 0, n), _IGNORED_INFO],
        2 * m * n * k,
    )


def _ormqr(call: LapackCall, m: int, n: int, k: int) -> Plan:
    side = call.modes["side"]
    reflectors: list[Argument] = [k, Staged(operand=0), _stride(call.sizes["q"]), Staged(operand=1)]
    work = _work(call, 0, n if side == "L" else m)
    return Plan(
        "ormqr",
        [side, call.modes["trans"], m, n, *reflectors, Staged(2, 0), _stride(m), *work, _IGNORED_INFO],
        4 * m * n * k,
    )


def _syevd(call: LapackCall, m: int, n: int, k: int) -> Plan:
    mode = call.modes["mode"]
    square = n * n if mode == "V" else 0
    if call.dtype.is_complex:
        work = [*_work(call, 2 * n + square, n), *_sized(call.dtype.real, 1 + 5 * n + 2 * square)]
    else:
        work = _work(call, 1 + 6 * n + 2 * square, n)
    work += _sized(DType.S32, 3 + 5 * n)
    return Plan(
        "syevd",
        [mode, call.modes["uplo"], n, _IN_PLACE, _stride(n), *_outputs(1), *work, *_outputs(2)],
        9 * n**3,
    )


def _svd(call: LapackCall, m: int, n: int, k: int) -> Plan:
    mode = call.modes["mode"]
    square = 0 if mode == "N" else k * k
    if call.routine == "gesvd":
        modes, work = [mode, mode], [*_work(call, square + 5 * k, m + n), *_real_work(call, 5 * k)]
    else:
        real_length = 7 * k if mode == "N" else max(5 * square + 5 * k, 2 * m * n + 2 * square + k)
        modes, work = [mode], _work(call, (1 if call.dtype.is_complex else 4) * square + 10 * k, m + n)
        work += [*_real_work(call, real_length), Scratch(DType.S32, 8 * k)]
    factors = [*_outputs(1), *_vectors(call, 2, mode), *_vectors(call, 3, mode)]
    return Plan(
        call.routine,
        [*modes, m, n, Staged(operand=0), _stride(m), *factors, *work, *_outputs(4)],
        20 * m * n * k,
    )


def _geev(call: LapackCall, m: int, n: int, k: int) -> Plan:
    left, right = call.modes["compute_left"], call.modes["compute_right"]
    head: list[Argument] = [left, right, n, Staged(operand=0), _stride(n)]
    tail = [*_work(call, 4 * n, 2 * n), *_real_work(call, 2 * n), *_outputs(len(call.results) - 1)]
    if call.dtype.is_complex:
        return Plan(
            "geev",
            [*head, *_outputs(0), *_vectors(call, 1, left), *_vectors(call, 2, right), *tail],
            25 * n**3,
        )
    packed: list[Argument] = [Scratch(call.dtype, n * n), _stride(n)]
    head += _outputs(0, 1)

    def unpack(f: Builder, arguments: Sequence[Value], results: Sequence[Value]) -> None:
        for side, mode in enumerate((left, right)):
            if mode == "V" and n:
                _unpack_eigenvectors(f, call, results[1], arguments[len(head) + 2 * side], results[2 + side])

    return Plan("geev", [*head, *packed, *packed, *tail], 25 * n**3, unpack)


def _unpack_eigenvectors(
    f: Builder, call: LapackCall, imaginary_parts: Value, packed: Value, vectors: Value
) -> None:
    """A real matrix's conjugate pair of vectors comes as two columns: the real part, then the imaginary."""
    n, part = call.sizes["n"], storage_type(call.dtype)
    with f.loop(0, n) as column:
        sign = f.load(part, imaginary_parts, column)
        first = f.select(sign < 0, f.maximum(column - 1, 0), column)
        second = f.minimum(first + 1, n - 1)
        with f.loop(0, n) as row:
            real, imaginary = (f.load(part, packed, index * n + row) for index in (first, second))
            imaginary = f.select(sign > 0, imaginary, f.select(sign < 0, -imaginary, 0))
            f.store(f.pack([real, imaginary]), vectors, (row * n + column) * 2)


def _gees(call: LapackCall, m: int, n: int, k: int) -> Plan:
    mode, (*values, selected, info) = call.modes["mode"], range(2, len(call.results))
    unused = Scratch(DType.S32)  # Nothing is sorted, so `select` is not called nor `bwork` touched.
    work = [*_work(call, 3 * n, 2 * n), *_real_work(call, n), unused]
    outputs = [*_outputs(selected, *values), *_vectors(call, 1, mode)]
    return Plan(
        "gees", [mode, "N", unused, n, _IN_PLACE, _stride(n), *outputs, *work, *_outputs(info)], 25 * n**3
    )


def _gehrd(call: LapackCall, m: int, n: int, k: int) -> Plan:
    low, high = call.sizes["low"], call.sizes["high"]
    return Plan(
        "gehrd",
        [n, low, high, _IN_PLACE, _stride(n), *_outputs(1), *_work(call, 0, n), *_outputs(2)],
        10 * n**3 / 3,
    )


def _sytrd(call: LapackCall, m: int, n: int, k: int) -> Plan:
    return Plan(
        "sytrd",
        [call.modes["uplo"], n, _IN_PLACE, _stride(n), *_outputs(1, 2, 3), *_work(call, 0, n), *_outputs(4)],
        4 * n**3 / 3,
    )


def _gtsv(call: LapackCall, m: int, n: int, k: int) -> Plan:
    diagonals = [Direct(0, 0, skipped=1), Direct(1, 1), Direct(2, 2)]
    # The real routines solve for one column even when told that there are none.
    b = Staged(3, 3) if n else Scratch(call.dtype, m)
    return Plan("gtsv", [m, n, *diagonals, b, _stride(m), *_outputs(4)], 8 * m * n)


_PLANS: dict[str, Callable[[LapackCall, int, int, int], Plan]] = {
    "potrf": _potrf,
    "getrf": _getrf,
    "trsm": _trsm,
    "geqrf": _geqrf,
    "geqp3": _geqp3,
    "orgqr": _orgqr,
    "ormqr": _ormqr,
    "syevd": _syevd,
    "gesdd": _svd,
    "gesvd": _svd,
    "geev": _geev,
    "gees": _gees,
    "gehrd": _gehrd,
    "sytrd": _sytrd,
    "gtsv": _gtsv,
}
