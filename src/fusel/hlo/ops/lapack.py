"""The LAPACK custom calls that JAX emits: what each takes, gives and is configured by.

A custom call declares its own result, so `read_call` is all that stands between a program's text and
LAPACK's pointers. A call that it accepts has arguments that LAPACK accepts, and buffers of the right sizes.
Matrices are logical, whatever their layouts, and every array starts with the same batch axes.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fusel.errors import UnsupportedError, VerifyError
from fusel.hlo.attributes import CustomCall
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Dims, Shape

LARGEST_SIZE = 2**31 - 1  # LAPACK counts in 32 bits.
SIGN_WEIGHT_RATIO = math.exp(-1 / 16)  # No root of a polynomial, so no vector with a pattern weighs 0.
_SMALLEST_BATCH = 8
_LONGEST_SMALL_SIDE = {DType.F32: 128, DType.F64: 96}
PREFIXES = {DType.F32: "s", DType.F64: "d", DType.C64: "c", DType.C128: "z"}
_COMPLEX_NAMES = {"orgqr": "ungqr", "ormqr": "unmqr", "syevd": "heevd", "sytrd": "hetrd"}


@dataclass(frozen=True)
class _Signature:
    """`T` is the target's type, `R` its real and `C` its complex form, and `I` is s32.

    The operands fix the sizes that they name, and `_derive_sizes` the rest. A result marked `?` is there
    only for real types. `letters` lists the values that each entry of the config may have.
    """

    operands: str
    results: str
    letters: Mapping[str, str] = field(default_factory=dict)
    flags: tuple[str, ...] = ()


_UPLO = {"uplo": "LU"}
_SVD = _Signature("T[m,n]", "T[m,n] R[k] T[m,u] T[v,n] I[]", {"mode": "ASN"})
_SIGNATURES = {
    "potrf": _Signature("T[n,n]", "T[n,n] I[]", _UPLO),
    "getrf": _Signature("T[m,n]", "T[m,n] I[k] I[]"),
    "trsm": _Signature("T[q,q] T[m,n]", "T[m,n]", {"side": "LR", **_UPLO, "trans_x": "NTC", "diag": "NU"}),
    "geqrf": _Signature("T[m,n]", "T[m,n] T[k]"),
    "geqp3": _Signature("T[m,n] I[n]", "T[m,n] I[n] T[k]"),
    "orgqr": _Signature("T[m,n] T[k]", "T[m,n]"),
    "ormqr": _Signature("T[q,p] T[k] T[m,n]", "T[m,n]", flags=("left", "transpose")),
    "syevd": _Signature("T[n,n]", "T[n,n] R[n] I[]", {"mode": "VN", **_UPLO}),
    "gesdd": _SVD,
    "gesvd": _SVD,
    "geev": _Signature(
        "T[n,n]", "T[n] T[n]? C[n,n] C[n,n] I[]", {"compute_left": "VN", "compute_right": "VN"}
    ),
    "gees": _Signature("T[n,n]", "T[n,n] T[n,n] T[n] T[n]? I[] I[]", {"mode": "VN", "sort": "N"}),
    "gehrd": _Signature("T[n,n]", "T[n,n] T[e] I[]"),
    "sytrd": _Signature("T[n,n]", "T[n,n] R[n] R[e] T[e] I[]", _UPLO),
    "gtsv": _Signature("T[m] T[m] T[m] T[m,n]", "T[m] T[m] T[m] T[m,n] I[]"),
}
_ARRAY = re.compile(r"(\w)\[([\w,]*)\](\??)")


def fortran_name(routine: str, dtype: DType) -> str:
    return PREFIXES[dtype] + (_COMPLEX_NAMES.get(routine, routine) if dtype.is_complex else routine)


TARGETS = {f"lapack_{fortran_name(r, dtype)}_ffi": (r, dtype) for r in _SIGNATURES for dtype in PREFIXES}


@dataclass(frozen=True)
class LapackCall:
    """A checked call. The shapes are those of one member of the batch."""

    routine: str  # By its real name and without a prefix, as in `orgqr`.
    dtype: DType
    batch: Dims
    operands: tuple[Shape, ...]
    results: tuple[Shape, ...]
    sizes: Mapping[str, int]
    modes: Mapping[str, str]  # As LAPACK's letters.

    @property
    def count(self) -> int:
        return math.prod(self.batch)


def read_call(instruction: Instruction[CustomCall], config: Mapping[str, object]) -> LapackCall:
    target = instruction.attrs.custom_call_target
    if target not in TARGETS:
        raise UnsupportedError(f"the custom call target '{target}' is unknown")
    routine, dtype = TARGETS[target]
    signature = _SIGNATURES[routine]
    try:
        modes = _read_modes(signature, config, dtype)
        operands = [operand.array for operand in instruction.operands]
        batch, sizes = _bind_sizes(_patterns(signature.operands, dtype), operands)
        _derive_sizes(routine, sizes, modes, config, instruction.shape.leaves)
        taken = _check_arrays("operand", _patterns(signature.operands, dtype), operands, batch, sizes)
        given = _check_arrays(
            "result", _patterns(signature.results, dtype), instruction.shape.leaves, batch, sizes
        )
    except VerifyError as error:
        raise VerifyError(f"custom call '{target}': {error}") from None
    return LapackCall(routine, dtype, batch, taken, given, sizes, modes)


def _read_modes(signature: _Signature, config: Mapping[str, object], dtype: DType) -> dict[str, str]:
    modes = {}
    for key, letters in signature.letters.items():
        code = config.get(key)
        if not isinstance(code, int) or code not in map(ord, letters):
            choices = " or ".join(f"{ord(letter)} ('{letter}')" for letter in letters)
            raise VerifyError(
                f"{key} in its backend_config must be {choices}, but is {config.get(key, 'missing')}"
            )
        modes[key] = chr(code)
    for key in signature.flags:
        if not isinstance(config.get(key), bool):
            raise VerifyError(f"{key} in its backend_config must be true or false")
    if signature.flags:
        modes["side"] = "L" if config["left"] else "R"
        modes["trans"] = "N" if not config["transpose"] else "C" if dtype.is_complex else "T"
    return modes


_Pattern = tuple[DType, list[str]]


def _patterns(text: str, dtype: DType) -> list[_Pattern]:
    types = {
        "T": dtype,
        "R": dtype.real,
        "C": DType.C64 if dtype.real is DType.F32 else DType.C128,
        "I": DType.S32,
    }
    return [
        (types[letter], names.split(",") if names else [])
        for letter, names, only_real in _ARRAY.findall(text)
        if not (only_real and dtype.is_complex)
    ]


def _bind_sizes(patterns: Sequence[_Pattern], operands: Sequence[Shape]) -> tuple[Dims, dict[str, int]]:
    if len(operands) != len(patterns):
        raise VerifyError(f"it takes {len(patterns)} operands, not {len(operands)}")
    sizes: dict[str, int] = {}
    for number, ((_, names), shape) in enumerate(zip(patterns, operands, strict=True)):
        if shape.rank < len(names):
            raise VerifyError(f"operand {number} is {shape}, but must have at least {len(names)} axes")
        sizes = dict(zip(names, shape.dims[-len(names) :], strict=True)) | sizes
    if max(sizes.values()) > LARGEST_SIZE:
        raise VerifyError(f"LAPACK takes no more than {LARGEST_SIZE} rows or columns")
    return operands[0].dims[: -len(patterns[0][1])], sizes


def _derive_sizes(
    routine: str,
    sizes: dict[str, int],
    modes: Mapping[str, str],
    config: Mapping[str, object],
    results: Sequence[Shape],
) -> None:
    """Add the sizes that follow from the operands', and check the bounds that LAPACK puts on them."""
    n = sizes["n"]
    m = sizes.setdefault("m", n)
    k = sizes.setdefault("k", min(m, n))
    sizes["e"] = max(n - 1, 0)
    if "side" in modes:
        sizes["q"] = m if modes["side"] == "L" else n
    if routine == "orgqr" and not m >= n >= k:
        raise VerifyError(f"it needs rows >= columns >= reflectors, but has {m}, {n} and {k}")
    if routine == "ormqr" and k > min(sizes["q"], sizes["p"]):
        raise VerifyError(f"a matrix of {sizes['q']} by {sizes['p']} cannot hold {k} reflectors")
    if routine in ("gesdd", "gesvd"):
        # Without vectors, JAX still declares them, in either form.
        is_declared_full = [shape.dims[-2:] for shape in results[2:4]] == [(m, m), (n, n)]
        is_full = modes["mode"] == "A" or (modes["mode"] == "N" and is_declared_full)
        sizes["u"], sizes["v"] = (m, n) if is_full else (k, k)
    if routine == "gehrd":
        low, high = config.get("low"), config.get("high")
        if not (
            isinstance(low, int)
            and isinstance(high, int)
            and 1 <= low <= max(1, n)
            and min(low, n) <= high <= n
        ):
            raise VerifyError(f"its backend_config needs 1 <= low <= high <= {n}, but has {low} and {high}")
        sizes["low"], sizes["high"] = low, high


def _check_arrays(
    role: str, patterns: Sequence[_Pattern], shapes: Sequence[Shape], batch: Dims, sizes: Mapping[str, int]
) -> tuple[Shape, ...]:
    if len(shapes) != len(patterns):
        raise VerifyError(f"it has {len(patterns)} {role}s, not {len(shapes)}")
    members = tuple(Shape(dtype, tuple(sizes[name] for name in names)) for dtype, names in patterns)
    for number, (member, shape) in enumerate(zip(members, shapes, strict=True)):
        expected = member.with_dims(batch + member.dims)
        if shape != expected:
            raise VerifyError(f"{role} {number} is {shape}, but must be {expected}")
    return members


def needs_finite_input(call: LapackCall) -> bool:
    """Whether LAPACK iterates, and so may hang or print on NaN. Such a call fails without being made."""
    return call.routine in ("gesdd", "gesvd", "geev", "gees") or (
        call.routine == "syevd" and call.sizes["n"] > 1
    )


def has_fixed_signs(call: LapackCall) -> bool:
    """Whether each eigenvector or left singular vector v is signed so that sum(v[i] * ratio**i) >= 0.

    LAPACK's signs depend on how often it iterates, and batches of small real matrices do without it.
    """
    if call.routine not in ("syevd", "gesdd", "gesvd") or call.dtype.is_complex or call.modes["mode"] == "N":
        return False
    m, n = call.operands[0].dims
    is_unique = m == n or call.modes["mode"] != "A"
    is_small = min(m, n) >= 2 and max(m, n) <= _LONGEST_SMALL_SIDE[call.dtype]
    return is_unique and call.count >= _SMALLEST_BATCH and is_small
