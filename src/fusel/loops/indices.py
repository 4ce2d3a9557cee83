"""Turns index expressions into machine values and addresses.

A stride that is known only at run time stands in an address as a huge power of two. Sums and multiples keep
such numbers apart, as the digits of a numeral, so the algebra of constant strides serves for them too.
"""

from collections.abc import Hashable

from fusel.index.expr import Atom, Clamp, Expr, Quotient, Remainder, Variable
from fusel.native.builder import Builder
from fusel.native.types import S32, S64, U8, U16, U32, Type
from fusel.native.value import Value

_DIGIT_BITS = 96
_HALF_DIGIT = 1 << _DIGIT_BITS - 1
# x86 has too few registers for a pointer to each row of a block. An address there scales a register, so
# seven rows are reached from one pointer and 1, 3 and 5 strides.
_ROWS = (0, U8), (1, U8), (1, U16), (3, U8), (1, U32), (5, U8), (3, U16)


class Indices:
    """Knows the run-time value of each variable: a scalar, or a vector with one for each lane."""

    def __init__(self, f: Builder) -> None:
        self._f = f
        self._values: dict[Variable, Value] = {}
        self._vectors: set[Variable] = set()
        self._strides: list[Value] = []
        self._starts: dict[Hashable, Value] = {}  # Addresses, less their constants.

    def variable(self, value: Value, extent: int) -> Expr:
        """An expression for an integer value that lies in `range(extent)`."""
        self.bind(variable := Variable(extent), value)
        return variable.expr

    def bind(self, variable: Variable, value: Value) -> None:
        self._values[variable] = value
        if value.type.lanes > 1:
            self._vectors.add(variable)

    def stride(self, value: Value) -> int:
        """The number that stands for this value as a factor in `address`, where nothing may divide it."""
        self._strides.append(value)
        return 1 << _DIGIT_BITS * len(self._strides)

    def vector_variables(self, expr: Expr) -> frozenset[Variable]:
        return expr.variables & self._vectors

    def value(self, expr: Expr) -> Value:
        """Scalars are 64 bits wide; vectors 32 where the bounds allow, to fill fewer registers."""
        is_narrow = self.vector_variables(expr) and max(-expr.low, expr.high) < 2**31
        type = S32 if is_narrow else S64
        terms = self._terms(expr, type)
        if not terms:
            return self._f.constant(type, expr.constant)
        total = terms[0] + expr.constant if expr.constant else terms[0]
        for term in terms[1:]:
            total += term
        return total

    def address(self, pointer: Value, expr: Expr, element: Type) -> Value:
        """Built from the outermost term inwards, so that each step is hoisted as far as it can go."""
        offset = expr.constant if abs(expr.constant) < _HALF_DIGIT else self._digits(expr.constant)[0]
        return self._f.address(self._start(pointer, expr, expr.constant - offset, element), offset, element)

    def _start(self, pointer: Value, expr: Expr, strides: int, element: Type) -> Value:
        """The address of the terms of `expr`, moved by some of each stride."""
        start = self._starts.get(key := (pointer, element, strides, expr.terms))
        if start is not None and start.region.is_open:
            return start
        f, digit = self._f, (abs(strides).bit_length() - 1) // _DIGIT_BITS
        row = (strides >> digit * _DIGIT_BITS) % len(_ROWS) if strides > 0 and f.unit.target.is_x86 else 0
        if row:
            times, scale = _ROWS[row]
            first = self._start(pointer, expr, strides - (row << digit * _DIGIT_BITS), element)
            start = f.address(first, self._strides[digit - 1] * (times * element.element_bytes), scale)
        else:
            start, terms = pointer, self._terms(expr, S64)
            if strides:
                terms.insert(max(0, len(terms) - 1), self._multiple(strides))
            for term in terms:
                start = f.address(start, term, element)
        self._starts[key] = start
        return start

    def _terms(self, expr: Expr, type: Type) -> list[Value]:
        terms = []
        for atom, factor in expr.terms:
            value = self._atom(atom)
            value = value if value.type is type else value.to(type)
            if factor != 1:
                value *= factor if abs(factor) < _HALF_DIGIT else self._multiple(factor)
            terms.append(value)
        return sorted(terms, key=_depth) if len(terms) > 1 else terms

    def _digits(self, number: int) -> list[int]:
        """A plain number, and then how many of each stride it holds."""
        digits = []
        for _ in range(1 + len(self._strides)):
            number, digit = divmod(number + _HALF_DIGIT, 2 * _HALF_DIGIT)
            digits.append(digit - _HALF_DIGIT)
        return digits

    def _multiple(self, number: int) -> Value:
        plain, *multiples = self._digits(number)
        first, *others = (
            stride if n == 1 else stride * n for stride, n in zip(self._strides, multiples, strict=True) if n
        )
        total = sum(others, first)
        return total + plain if plain else total

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Variable):
            return self._values[atom]
        if isinstance(atom, Clamp):
            return self._f.minimum(self._f.maximum(self.value(atom.operand), atom.low), atom.high)
        assert isinstance(atom, Quotient | Remainder)
        operand = self.value(atom.operand)
        natural = operand.bitcast(operand.type.unsigned)
        result = natural / atom.divisor if isinstance(atom, Quotient) else natural % atom.divisor
        return result.bitcast(operand.type)


def _depth(value: Value) -> int:
    return value.region.depth
