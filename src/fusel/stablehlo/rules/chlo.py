"""CHLO, the operations that front ends use beside StableHLO. Each is an HLO opcode or is decomposed here."""

import math
from collections.abc import Callable, Sequence

from fusel.errors import VerifyError
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build import special
from fusel.hlo.build.formula import Term, where
from fusel.hlo.build.operand import Operand
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.stablehlo.rules import arrays
from fusel.stablehlo.site import Fields, Results, Rule, Site

_OPCODES = {
    f"chlo.{op.name}": op
    for op in (
        ops.ACOS,
        ops.ACOSH,
        ops.ASIN,
        ops.ASINH,
        ops.ATANH,
        ops.COSH,
        ops.ERF,
        ops.MULHI,
        ops.SINH,
        ops.TAN,
    )
}
# With the number of operands. A composite of one of these is read as the function, not as its decomposition.
SPECIAL_FUNCTIONS = {
    **{
        f"chlo.{name}": 1 for name in ("atan", "bessel_i1e", "digamma", "erf_inv", "erfc", "lgamma", "square")
    },
    **{f"chlo.{name}": 2 for name in ("next_after", "polygamma", "zeta")},
}
_BROADCASTING = """add and atan2 complex divide maximum minimum multiply or power remainder shift_left
    shift_right_arithmetic shift_right_logical subtract xor"""


def as_opcode(s: Site, name: str, fields: Fields, operands: Sequence[Instruction]) -> Instruction | None:
    """The one HLO instruction for a CHLO operation that is wrapped in a composite, if there is one."""
    if name == "chlo.top_k" and len(operands) == 1:
        return _top_k(s, fields, operands[0])
    op = _OPCODES.get(name)
    return s.emit(op, *operands) if op and op.arity == len(operands) else None


def _top_k(s: Site, fields: Fields, x: Instruction) -> Instruction:
    return s.emit(ops.TOPK, x, attrs=at.TopK(fields.get("k", int), fields.get("largest", bool, True)))


def _ragged_dot(s: Site, x: Instruction, y: Instruction, group_sizes: Instruction) -> Results:
    numbers = s.fields.structure("ragged_dot_dimension_numbers")
    ragged, groups = (
        numbers.integers(name, ()) for name in ("lhs_ragged_dimensions", "rhs_group_dimensions")
    )
    attrs = at.RaggedDot(
        *arrays.dot_axes(s, "ragged_dot_dimension_numbers"), ragged, groups, arrays.precision(s)
    )
    return s.emit(ops.RAGGED_DOT, x, y, group_sizes, attrs=attrs, shape=s.result_array)


def _constant_like(s: Site, x: Instruction) -> Results:
    value = s.operation.attributes.get("value")
    if not isinstance(value, int | float):
        raise VerifyError("'value' must be a number")
    dtype = DType.F64 if isinstance(value, float) else DType.S64 if value < 0 else DType.U64
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise VerifyError(f"{value} is out of range")
    scalar = s.convert(s.full(x.array.with_dims(()).with_dtype(dtype), value), s.result_array.dtype)
    return s.broadcast(scalar, x.array.dims)


def _floats(s: Site, *operands: Instruction) -> list[Term]:
    shape = operands[0].array
    if not shape.dtype.is_float or any(x.shape != shape for x in operands):
        given = ", ".join(str(x.shape) for x in operands)
        raise VerifyError(f"takes floating-point arrays of one type, not {given}")
    return [Term(s, x) for x in operands]


def _widened(formula: Callable[..., Term], s: Site, *operands: Instruction) -> Results:
    """Narrow types are computed on in f32, and rounded once."""
    terms, dtype = _floats(s, *operands), operands[0].array.dtype
    return formula(*(x.to(DType.F32) if dtype.is_narrow else x for x in terms)).to(dtype).instruction


def _parts(s: Site, z: Instruction) -> tuple[Term, Term]:
    return Term(s, z).apply(ops.REAL), Term(s, z).apply(ops.IMAG)


def _atan(s: Site, z: Instruction) -> Results:
    if not z.array.dtype.is_complex:
        return _floats(s, z)[0].apply(ops.ATAN2, 1.0).instruction
    x, y = _parts(s, z)  # atan(z) = -i atanh(iz), without the NaN that multiplying an infinity by i gives.
    u, v = _parts(s, (-y).apply(ops.COMPLEX, x).apply(ops.ATANH).instruction)
    return v.apply(ops.COMPLEX, -u).instruction


def _square(s: Site, z: Instruction) -> Results:
    if not z.array.dtype.is_complex:
        return s.emit(ops.MULTIPLY, z, z)
    x, y = _parts(s, z)  # The factored form does not cancel.
    real = where(abs(x).equals(abs(y)) & x.is_finite(), 0.0, (x - y) * (x + y))
    return real.apply(ops.COMPLEX, 2.0 * (x * y)).instruction


def _infinity_test(test: Callable[[Term], Term]) -> Rule:
    """Some narrow types have no infinity to compare with, so they are widened."""
    return lambda s, x: (
        test(_floats(s, x)[0].to(DType.F32 if x.array.dtype.is_narrow else x.array.dtype)).instruction
    )


def _broadcast_together(s: Site, *operands: Instruction) -> list[Instruction]:
    """As NumPy does, unless `broadcast_dimensions` places the axes of the operand of lower rank."""
    rank = max(x.array.rank for x in operands)
    placed = s.fields.integers("broadcast_dimensions", ())
    axes = [
        placed if placed and x.array.rank < rank else tuple(range(rank - x.array.rank, rank))
        for x in operands
    ]
    dims = [1] * rank
    for x, targets in zip(operands, axes, strict=True):
        for size, axis in zip(x.array.dims, targets, strict=False):
            if size != 1 and 0 <= axis < rank:
                dims[axis] = size
    return [arrays.broadcast(s, x, tuple(dims), targets) for x, targets in zip(operands, axes, strict=True)]


def _broadcasting(rule: Rule) -> Rule:
    return lambda s, x, y: rule(s, *_broadcast_together(s, x, y))


_BINARY_FUNCTIONS: dict[str, Rule] = {
    "next_after": lambda s, x, y: special.next_after(*_floats(s, x, y)).instruction,
    "polygamma": lambda s, n, x: _widened(special.polygamma, s, n, x),
    "zeta": lambda s, x, q: _widened(special.zeta, s, x, q),
}

RULES: dict[str, Rule] = {
    **{name: arrays.plain(op) for name, op in _OPCODES.items()},
    **{f"chlo.{name}": rule for name, rule in _BINARY_FUNCTIONS.items()},
    **{f"chlo.broadcast_{name}": _broadcasting(rule) for name, rule in _BINARY_FUNCTIONS.items()},
    **{
        f"chlo.broadcast_{name}": _broadcasting(arrays.RULES[f"stablehlo.{name}"])
        for name in _BROADCASTING.split()
    },
    "chlo.atan": _atan,
    "chlo.bessel_i1e": lambda s, x: _widened(special.bessel_i1e, s, x),
    "chlo.broadcast_compare": _broadcasting(arrays.compare),
    "chlo.broadcast_select": lambda s, test, x, y: s.select(*_broadcast_together(s, test, x, y)),
    "chlo.conj": lambda s, z: Operand(s, z).conjugate().instruction,
    "chlo.constant": arrays.constant,
    "chlo.constant_like": _constant_like,
    "chlo.digamma": lambda s, x: _widened(special.digamma, s, x),
    "chlo.erf_inv": lambda s, x: _widened(special.erf_inv, s, x),
    "chlo.erfc": lambda s, x: _widened(special.erfc, s, x),
    "chlo.is_inf": _infinity_test(Term.is_infinite),
    "chlo.is_neg_inf": _infinity_test(lambda x: x.equals(-math.inf)),
    "chlo.is_pos_inf": _infinity_test(lambda x: x.equals(math.inf)),
    "chlo.lgamma": lambda s, x: _widened(special.lgamma, s, x),
    "chlo.ragged_dot": _ragged_dot,
    "chlo.square": _square,
    "chlo.top_k": lambda s, x: _top_k(s, s.fields, x),
}
