"""The interpreter's LAPACK calls, one matrix at a time through SciPy's wrappers.

A result that a call does not compute is zero here and unspecified in compiled code, as it is in XLA.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusel.hlo.dtype import Array
from fusel.hlo.ops.lapack import (
    SIGN_WEIGHT_RATIO,
    LapackCall,
    fortran_name,
    has_fixed_signs,
    needs_finite_input,
)

Results = Sequence[Any]  # None for one that is not computed.


def evaluate_lapack(call: LapackCall, operands: Sequence[Array]) -> list[Array]:
    results = [np.zeros(call.batch + shape.dims, shape.dtype.numpy) for shape in call.results]
    for index in np.ndindex(call.batch):
        values = _evaluate_member(call, [np.array(operand[index], order="F") for operand in operands])
        for result, value in zip(results, values, strict=True):
            if value is not None:
                result[index] = value
    return results


def _evaluate_member(call: LapackCall, operands: Sequence[Array]) -> Results:
    from scipy.linalg import blas, lapack

    if not call.sizes["m"] or not call.sizes["n"]:  # SciPy refuses most empty arrays.
        empty: list[Any] = [None] * len(call.results)
        if call.routine == "gtsv":
            empty[:3] = operands[:3]
        if call.routine == "geqp3":
            empty[1] = np.arange(1, call.sizes["n"] + 1)
        return empty
    if needs_finite_input(call):
        read = {"L": np.tril, "U": np.triu}.get(call.modes.get("uplo", ""), np.asarray)
        if not np.isfinite(read(operands[0])).all():
            return [-1 if shape.dtype.is_integer else np.nan for shape in call.results]
    routine = getattr(blas if call.routine == "trsm" else lapack, fortran_name(call.routine, call.dtype))
    return _REFERENCES[call.routine](routine, call, *operands)


def _is_lower(call: LapackCall) -> bool:
    return call.modes["uplo"] == "L"


def _potrf(routine: Any, call: LapackCall, a: Array) -> Results:
    return tuple(routine(a, lower=_is_lower(call), clean=False))


def _getrf(routine: Any, _: LapackCall, a: Array) -> Results:
    factors, pivots, info = routine(a)
    return factors, pivots + 1, info


def _trsm(routine: Any, call: LapackCall, a: Array, b: Array) -> Results:
    side, transposition = "LR".index(call.modes["side"]), "NTC".index(call.modes["trans_x"])
    return [
        routine(
            1, a, b, side=side, lower=_is_lower(call), trans_a=transposition, diag=call.modes["diag"] == "U"
        )
    ]


def _geqrf(routine: Any, _: LapackCall, a: Array) -> Results:
    return tuple(routine(a)[:2])


def _geqp3(routine: Any, call: LapackCall, a: Array, is_leading: Array) -> Results:
    """SciPy cannot mark columns as leading, so those are factored here, and the rest pivoted after them."""
    from scipy.linalg import lapack

    order = np.arange(len(is_leading))
    leading = np.flatnonzero(is_leading)
    for place, column in enumerate(leading):
        order[place], order[column] = order[column], order[place]
    a, done = a[:, order], min(len(leading), len(a))
    taus = np.zeros(call.sizes["k"], a.dtype)
    if done:
        geqrf, ormqr = (getattr(lapack, fortran_name(name, call.dtype)) for name in ("geqrf", "ormqr"))
        a[:, :done], taus[:done] = geqrf(a[:, :done])[:2]
        if done < len(order):
            adjoint = "C" if call.dtype.is_complex else "T"
            a[:, done:] = ormqr("L", adjoint, a[:, :done], taus[:done], a[:, done:], len(order))[0]
    if done < len(taus):
        a[done:, done:], pivots, taus[done:] = routine(a[done:, done:])[:3]
        a[:done, done:], order[done:] = a[:done, done:][:, pivots - 1], order[done:][pivots - 1]
    return a, order + 1, taus


def _orgqr(routine: Any, _: LapackCall, a: Array, taus: Array) -> Results:
    return [routine(a, taus)[0] if len(taus) else np.eye(*a.shape)]


def _ormqr(routine: Any, call: LapackCall, a: Array, taus: Array, c: Array) -> Results:
    if not len(taus):
        return [c]
    return [routine(call.modes["side"], call.modes["trans"], a[:, : len(taus)], taus, c, max(c.shape))[0]]


def _syevd(routine: Any, call: LapackCall, a: Array) -> Results:
    has_vectors = call.modes["mode"] == "V"
    values, vectors, info = routine(a, compute_v=has_vectors, lower=_is_lower(call))
    return vectors * _signs(call, vectors) if has_vectors else None, values, info


def _svd(routine: Any, call: LapackCall, a: Array) -> Results:
    mode = call.modes["mode"]
    u, s, vt, info = routine(a, compute_uv=mode != "N", full_matrices=mode == "A")
    if mode == "N":
        return None, s, None, None, info
    return None, s, u * _signs(call, u), (vt.T * _signs(call, u)).T, info


def _signs(call: LapackCall, vectors: Array) -> Array | int:
    if not has_fixed_signs(call):
        return 1
    return np.where(SIGN_WEIGHT_RATIO ** np.arange(len(vectors)) @ vectors < 0, -1, 1)


def _geev(routine: Any, call: LapackCall, a: Array) -> Results:
    wanted = [call.modes[key] == "V" for key in ("compute_left", "compute_right")]
    *values, left, right, info = routine(a, compute_vl=wanted[0], compute_vr=wanted[1])

    def unpack(packed: Array) -> Array:
        """A real matrix keeps a conjugate pair of vectors as their real and imaginary parts."""
        vectors = packed.astype(np.complex128)
        if not call.dtype.is_complex:
            first = np.flatnonzero(values[1][:-1] > 0)
            vectors[:, first] += 1j * packed[:, first + 1]
            vectors[:, first + 1] = vectors[:, first].conj()
        return vectors

    return *values, unpack(left) if wanted[0] else None, unpack(right) if wanted[1] else None, info


def _gees(routine: Any, call: LapackCall, a: Array) -> Results:
    has_vectors = call.modes["mode"] == "V"
    form, selected, *values, vectors, _, info = routine(lambda *_: None, a, compute_v=has_vectors)
    return form, vectors if has_vectors else None, *values, selected, info


def _gehrd(routine: Any, call: LapackCall, a: Array) -> Results:
    return (a, None, 0) if len(a) == 1 else tuple(routine(a, call.sizes["low"] - 1, call.sizes["high"] - 1))


def _sytrd(routine: Any, call: LapackCall, a: Array) -> Results:
    return (a.real, a[0].real, None, None, 0) if len(a) == 1 else tuple(routine(a, lower=_is_lower(call)))


def _gtsv(routine: Any, _: LapackCall, below: Array, diagonal: Array, above: Array, b: Array) -> Results:
    if len(b) == 1:
        return below, diagonal, above, b / diagonal if diagonal[0] else b, diagonal[0] == 0
    below[1:], diagonal, above[:-1], x, info = routine(below[1:], diagonal, above[:-1], b)
    return below, diagonal, above, x, info


def solve_perturbed(below: Array, diagonal: Array, above: Array, b: Array) -> Array:
    """A tridiagonal solve that moves a pivot which would overflow, in the manner of LAPACK's `lagts`."""
    x, limits, order = b.copy(), np.finfo(b.dtype), b.shape[-2]
    for index in np.ndindex(b.shape[:-2] if b.size else (0,)):
        # Each row holds its elements from the first column that is not yet eliminated.
        rows, y = np.stack([below[index], diagonal[index], above[index]], 1), x[index]
        rows[-1, 2] = 0
        rows[0] = *rows[0, 1:], 0
        scale = abs(rows[0]).sum()
        for k in range(order - 1):
            next_scale, is_clear = abs(rows[k + 1]).sum(), rows[k + 1, 0] == 0
            swaps = not is_clear and (
                rows[k, 0] == 0 or abs(rows[k + 1, 0]) / next_scale > abs(rows[k, 0]) / scale
            )
            if swaps:
                rows[[k, k + 1]], y[[k, k + 1]] = rows[[k + 1, k]], y[[k + 1, k]]
            factor = 0 if is_clear else rows[k + 1, 0] / rows[k, 0]
            rows[k + 1] = *(rows[k + 1, 1:] - factor * rows[k, 1:]), 0
            y[k + 1] -= factor * y[k]
            scale = abs(rows[k + 1]).sum() if swaps else next_scale
        nudge = max(abs(rows).max() * limits.eps, limits.tiny)
        for k in reversed(range(order)):
            pivot, known = rows[k, 0], y[k + 1 : k + 3]
            y[k] -= rows[k, 1 : 1 + len(known)] @ known
            overflows = abs(pivot) < np.maximum(abs(y[k]), 1) * limits.tiny
            y[k] /= np.where(overflows, pivot + (-nudge if pivot.real < 0 else nudge), pivot)
    return x


_REFERENCES: dict[str, Callable[..., Results]] = {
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
