"""Integer expressions in a normal form: a constant plus multiples of atoms.

An atom is a variable, or the quotient, remainder or clamp of another expression. Every expression knows
bounds on its value and is simplified with them as it is built, which is how a chain of reshapes, slices and
transposes folds into one address. Division rounds down, as Python's does.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

_SERIALS = itertools.count()
_KEY = attrgetter("key")
Key = tuple[object, ...]


class Atom:
    """`key` identifies an atom and orders it among others, the same way in every run."""

    __slots__ = ("high", "key", "low", "variables")
    low: int
    high: int
    key: Key
    variables: frozenset[Variable]
    complexity: int  # How many divisions and clamps it takes to compute.

    def substitute(self, binding: Binding) -> Expr:
        raise NotImplementedError


class _Compound(Atom):
    """Equal by value, where a variable is only itself."""

    __slots__ = ("_hash", "complexity", "operand")

    def __init__(self, kind: int, operand: Expr, *numbers: int) -> None:
        self.operand, self.variables, self.complexity = operand, operand.variables, 1 + operand.complexity
        terms = [(atom.key, factor) for atom, factor in operand.terms]
        self.key = (kind, (operand.constant, *terms), *numbers)
        self._hash = hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Compound) and self.key == other.key

    def __hash__(self) -> int:
        return self._hash


class Variable(Atom):
    """An unknown in `range(extent)`."""

    __slots__ = ("expr", "extent", "serial")
    complexity = 0

    def __init__(self, extent: int) -> None:
        self.extent = extent
        self.serial = next(_SERIALS)
        self.low, self.high = 0, extent - 1
        self.key = (0, self.serial)
        self.variables = frozenset((self,))
        self.expr = _made(((self, 1),), 0, 0, extent - 1, self.variables, 0) if extent > 1 else _alone(self)

    def substitute(self, binding: Binding) -> Expr:
        return binding.get(self, self.expr)

    def __repr__(self) -> str:
        return f"v{self.serial}"


class Quotient(_Compound):
    """Of a numerator that is never negative, like `Remainder`."""

    __slots__ = ("divisor",)

    def __init__(self, operand: Expr, divisor: int) -> None:
        super().__init__(1, operand, divisor)
        self.divisor, self.low, self.high = divisor, operand.low // divisor, operand.high // divisor

    def substitute(self, binding: Binding) -> Expr:
        return self.operand.substitute(binding) // self.divisor

    def __repr__(self) -> str:
        return f"({self.operand}) // {self.divisor}"


class Remainder(_Compound):
    __slots__ = ("divisor",)

    def __init__(self, operand: Expr, divisor: int) -> None:
        super().__init__(2, operand, divisor)
        self.divisor, self.low, self.high = divisor, 0, divisor - 1

    def substitute(self, binding: Binding) -> Expr:
        return self.operand.substitute(binding) % self.divisor

    def __repr__(self) -> str:
        return f"({self.operand}) % {self.divisor}"


class Clamp(_Compound):
    __slots__ = ()

    def __init__(self, operand: Expr, low: int, high: int) -> None:
        super().__init__(3, operand, low, high)
        self.low, self.high = low, high

    def substitute(self, binding: Binding) -> Expr:
        return self.operand.substitute(binding).clamp(self.low, self.high)

    def __repr__(self) -> str:
        return f"clamp({self.operand}, {self.low}, {self.high})"


Term = tuple[Atom, int]
_NO_VARIABLES: frozenset[Variable] = frozenset()


class Expr:
    """Immutable. Two expressions are equal if they have the same normal form."""

    __slots__ = ("complexity", "constant", "high", "low", "terms", "variables")

    def __init__(self, terms: tuple[Term, ...], constant: int) -> None:
        self.terms = terms
        self.constant = low = high = constant
        variables, complexity = _NO_VARIABLES, 0
        for atom, factor in terms:
            if factor > 0:
                low, high = low + factor * atom.low, high + factor * atom.high
            else:
                low, high = low + factor * atom.high, high + factor * atom.low
            variables = variables | atom.variables if variables else atom.variables
            complexity += atom.complexity
        self.low, self.high, self.variables, self.complexity = low, high, variables, complexity

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms) + self.constant

    def __add__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            return (
                _made(
                    self.terms,
                    self.constant + other,
                    self.low + other,
                    self.high + other,
                    self.variables,
                    self.complexity,
                )
                if other
                else self
            )
        if not other.terms or not self.terms:
            return self + other.constant if self.terms else other + self.constant
        return weighted_sum(((self, 1), (other, 1)))

    def __sub__(self, other: Expr | int) -> Expr:
        return self + -other if isinstance(other, int) else weighted_sum(((self, 1), (other, -1)))

    def __rsub__(self, other: int) -> Expr:
        return self * -1 + other

    def __mul__(self, factor: int) -> Expr:
        if factor in (0, 1):
            return self if factor else ZERO
        terms, ends = (
            tuple([(atom, f * factor) for atom, f in self.terms]),
            (self.low * factor, self.high * factor),
        )
        low, high = ends if factor > 0 else ends[::-1]
        return _made(terms, self.constant * factor, low, high, self.variables, self.complexity)

    def __floordiv__(self, divisor: int) -> Expr:
        if divisor == 1:
            return self
        if self.low >= 0 and self.high < divisor:
            return ZERO
        whole, rest = self._divide(divisor)
        if rest.high < divisor:
            return whole
        if common := rest._common_factor(divisor):
            return whole + rest._divide(common)[0] // (divisor // common)
        match rest.terms:
            case [(Quotient() as inner, 1)]:
                return whole + (inner.operand + rest.constant * inner.divisor) // (inner.divisor * divisor)
            case [(Remainder() as inner, 1)] if rest.constant == 0 and inner.divisor % divisor == 0:
                return whole + inner.operand // divisor % (inner.divisor // divisor)
        return whole + _alone(Quotient(rest, divisor))

    def __mod__(self, divisor: int) -> Expr:
        if divisor == 1:
            return ZERO
        if self.low >= 0 and self.high < divisor:
            return self
        rest = self._divide(divisor)[1]
        if rest.high < divisor:
            return rest
        if common := rest._common_factor(divisor):
            coarse, fine = rest._divide(common)
            return coarse % (divisor // common) * common + fine
        for atom, factor in rest.terms:
            if isinstance(atom, Remainder) and atom.divisor * factor % divisor == 0:
                return (rest + (atom.operand - _alone(atom)) * factor) % divisor
        return _alone(Remainder(rest, divisor))

    def clamp(self, low: int, high: int) -> Expr:
        if low <= self.low and self.high <= high:
            return self
        least, most = min(max(self.low, low), high), min(max(self.high, low), high)
        return constant(least) if least == most else _alone(Clamp(self, least, most))

    def substitute(self, binding: Binding) -> Expr:
        if self.variables.isdisjoint(binding):
            return self
        if len(self.terms) == 1:
            ((atom, factor),) = self.terms
            return atom.substitute(binding) * factor + self.constant
        return weighted_sum([(atom.substitute(binding), n) for atom, n in self.terms], self.constant)

    def stride(self, variable: Variable) -> int | None:
        """How much this grows with each step of `variable`, or None if that is not always the same."""
        stride = 0
        for atom, factor in self.terms:
            if atom is variable:
                stride = factor
            elif variable in atom.variables:
                return None
        return stride

    def without(self, atom: Atom) -> Expr:
        return Expr(tuple([term for term in self.terms if term[0] is not atom]), self.constant)

    def _divide(self, divisor: int) -> tuple[Expr, Expr]:
        """`whole` and `rest` with self == whole * divisor + rest and 0 <= rest.low < divisor."""
        whole = tuple([(atom, factor // divisor) for atom, factor in self.terms if factor % divisor == 0])
        rest = (
            Expr(tuple([term for term in self.terms if term[1] % divisor]), self.constant) if whole else self
        )
        carried = rest.low // divisor
        return Expr(whole, carried), rest - carried * divisor

    def _common_factor(self, divisor: int) -> int | None:
        """A factor of `divisor` that divides the large terms, and that the small ones never add up to."""
        common = divisor
        for factor in sorted((abs(factor) for _, factor in self.terms), reverse=True):
            common = math.gcd(common, factor)
            if common == 1:
                break
            if self._divide(common)[1].high < common:
                return common
        return None

    def __repr__(self) -> str:
        terms = [f"{atom}" if factor == 1 else f"{factor} * {atom}" for atom, factor in self.terms]
        return " + ".join(terms + [str(self.constant)] * (self.constant != 0 or not terms))


Binding = Mapping[Variable, Expr]
Index = tuple[Expr, ...]
ZERO = Expr((), 0)


def _made(
    terms: tuple[Term, ...],
    constant: int,
    low: int,
    high: int,
    variables: frozenset[Variable],
    complexity: int,
) -> Expr:
    """One whose bounds are known already."""
    expr = object.__new__(Expr)
    expr.terms, expr.constant, expr.variables = terms, constant, variables
    expr.low, expr.high, expr.complexity = low, high, complexity
    return expr


def constant(value: int) -> Expr:
    return Expr((), value) if value else ZERO


def weighted_sum(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    merged: dict[Atom, int] = {}
    for expr, weight in parts:
        offset += expr.constant * weight
        for atom, factor in expr.terms:
            merged[atom] = merged[atom] + factor * weight if atom in merged else factor * weight
    return Expr(tuple([(atom, n) for atom in sorted(merged, key=_KEY) if (n := merged[atom])]), offset)


def _alone(atom: Atom) -> Expr:
    return constant(atom.low) if atom.low == atom.high else Expr(((atom, 1),), 0)


def linearize(index: Sequence[Expr], dims: Sequence[int]) -> Expr:
    """The position of `index` in a row-major array."""
    return recombine(weighted_sum(zip(index, row_major_strides(dims), strict=True)))


def delinearize(position: Expr, dims: Sequence[int]) -> Index:
    """The inverse of `linearize`."""
    index = []
    for dim in reversed(dims[1:]):
        index.append(position % dim)
        position //= dim
    return (position, *reversed(index)) if dims else ()


def recombine(expr: Expr) -> Expr:
    """Put `x // n * n + x % n` back together as `x`."""
    for atom, factor in expr.terms if expr.complexity > 1 else ():
        if isinstance(atom, Remainder):
            parts = (atom.operand, factor), (atom.operand // atom.divisor, -factor * atom.divisor)
            joined = weighted_sum(((expr, 1), (_alone(atom), -factor), *parts))
            if joined.complexity < expr.complexity - 1:
                return recombine(joined)
    return expr


def row_major_strides(dims: Sequence[int]) -> list[int]:
    strides = [1] * len(dims)
    for axis in range(len(dims) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * dims[axis]
    return strides
