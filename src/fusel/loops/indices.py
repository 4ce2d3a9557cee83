"""Turns index expressions into machine values and addresses."""

from fusel.index.expr import Atom, Clamp, Expr, Quotient, Remainder, Variable
from fusel.native.builder import Builder
from fusel.native.types import S32, S64, Type
from fusel.native.value import Value


class Indices:
    """Knows the run-time value of each variable: a scalar, or a vector with one for each lane."""

    def __init__(self, f: Builder) -> None:
        self._f = f
        self._values: dict[Variable, Value] = {}
        self._vectors: set[Variable] = set()

    def variable(self, value: Value, extent: int) -> Expr:
        """An expression for an integer value that lies in `range(extent)`."""
        variable = Variable(extent)
        self._values[variable] = value
        if value.type.lanes > 1:
            self._vectors.add(variable)
        return variable.expr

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
        for term in self._terms(expr, S64):
            pointer = self._f.address(pointer, term, element)
        return self._f.address(pointer, expr.constant, element)

    def _terms(self, expr: Expr, type: Type) -> list[Value]:
        terms = []
        for atom, factor in expr.terms:
            value = self._atom(atom).to(type)
            terms.append(value if factor == 1 else value * factor)
        return sorted(terms, key=lambda term: term.region.depth)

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
