"""A stage is a loop nest around a graph of scalar nodes, whose addresses are integer expressions.

Nodes are immutable. Every address is in bounds for every value of its variables, even on the side of a
`Choose` that is not taken, so a node may be evaluated anywhere and in any order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Self

from fusel.forks import cached_property
from fusel.hlo.dtype import Array, DType
from fusel.hlo.module import Computation, Instruction, post_order
from fusel.index.expr import ZERO, Expr, Variable
from fusel.native.dot_instructions import DotInstruction


@dataclass(frozen=True, eq=False)
class Buffer:
    dtype: DType
    element_count: int

    @property
    def byte_size(self) -> int:
        return self.element_count * self.dtype.byte_size


class Node:
    """One scalar. `variables` are the axes that it varies along."""

    def __init__(self, dtype: DType, operands: Sequence[Node] = (), expr: Expr = ZERO) -> None:
        self.dtype = dtype
        self._connect(tuple(operands), expr)

    def _connect(self, operands: tuple[Node, ...], expr: Expr) -> None:
        self.operands = operands
        self.expr = expr
        variables = expr.variables
        for operand in operands:
            if isinstance(operand, Start):
                variables -= {operand.variable}
            if not operand.variables <= variables:
                variables = variables | operand.variables if variables else operand.variables
        self.variables: frozenset[Variable] = variables

    def rebuilt(self, operands: Sequence[Node], expr: Expr) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin._connect(tuple(operands), expr)
        return twin


class Constant(Node):
    def __init__(self, element: Array) -> None:
        super().__init__(DType.of(element.dtype))
        self.element = element


class Position(Node):
    """The value of `expr`, converted to `dtype`."""


class Choose(Node):
    """The first operand where `expr >= 0`, and the second elsewhere."""


class Apply(Node):
    """An elementwise instruction."""

    def __init__(self, instruction: Instruction, operands: Sequence[Node]) -> None:
        super().__init__(instruction.array.dtype, operands)
        self.instruction = instruction


class Combine(Node):
    """One result of a scalar computation, such as a reducer."""

    def __init__(self, computation: Computation, number: int, operands: Sequence[Node]) -> None:
        super().__init__(computation.root.shape.leaves[number].dtype, operands)
        self.computation = computation
        self.number = number


class Word(Node):
    """Narrow operands side by side in 32 bits, the first lowest; or one word. Then `flips` are inverted."""

    def __init__(self, operands: Sequence[Node], flips: int = 0) -> None:
        super().__init__(DType.U32, operands)
        self.flips = flips


class Start(Node):
    """Gives `variable` the value of an integer operand, clamped to the variable's range."""

    def __init__(self, operand: Node, variable: Variable) -> None:
        super().__init__(DType.S64, [operand])
        self.variable = variable


class Fits(Node):
    """Whether an integer operand is in `range(extent)`."""

    def __init__(self, operand: Node, extent: int) -> None:
        super().__init__(DType.PRED, [operand])
        self.extent = extent


class Access(Node):
    """Of the element at address `expr`. Its operands end with the `Start`s that the address uses."""

    def __init__(
        self, buffer: Buffer, expr: Expr, operands: Sequence[Node] = (), dtype: DType | None = None
    ) -> None:
        """With a `dtype`, the buffer is seen as elements of that type."""
        super().__init__(dtype or buffer.dtype, operands, expr)
        self.buffer = buffer

    def stride(self, axis: Variable) -> int | None:
        """Elements between neighbours along `axis`, or None where that varies."""
        for operand in self.operands:
            if isinstance(operand, Start) and axis in operand.variables:
                return None
        return self.expr.stride(axis)


class Load(Access):
    pass


class Store(Access):
    """Writes its first operand."""


class RowStore(Store):
    """Writes its first `length` operands side by side. Its address counts such rows."""

    def __init__(self, first: Store, values: Sequence[Node]) -> None:
        super().__init__(first.buffer, first.expr // len(values), [*values, *first.operands[1:]])
        self.length = len(values)


class Prefetch(Store):
    """Stands among the stores, but has no operand and only asks the cache for an address, any at all."""


@dataclass(frozen=True)
class Reduction:
    """Folds `terms` over a stage's reduced axes, starting from `initial`, into the places `results`."""

    reducer: Computation | None  # None sums the products of two terms.
    terms: tuple[Node, ...]
    initial: tuple[Node, ...]
    results: tuple[Access, ...]
    instruction: DotInstruction | None = None  # That multiplies the terms, if they are words.
    in_order: bool = False  # Whether even a sum takes its terms one by one.


@dataclass(frozen=True)
class Stage:
    """For each point of `axes` and `reduced`, does `stores` and adds to `reduction`.

    Points are independent but in a scatter, which goes through them in order and skips those where one of its
    `guards` is false.
    """

    axes: tuple[Variable, ...]
    stores: tuple[Store, ...] = ()
    reduced: tuple[Variable, ...] = ()
    reduction: Reduction | None = None
    guards: tuple[Node, ...] = ()
    is_scatter: bool = False

    @cached_property
    def roots(self) -> tuple[Node, ...]:
        reduction = self.reduction
        folded = reduction.terms + reduction.initial + reduction.results if reduction else ()
        return self.guards + self.stores + folded

    @cached_property
    def nodes(self) -> list[Node]:
        return operands_first(self.roots)

    @cached_property
    def accesses(self) -> list[Access]:
        return [node for node in self.nodes if isinstance(node, Access)]

    @cached_property
    def choices(self) -> list[Choose]:
        return [node for node in self.nodes if isinstance(node, Choose)]

    @cached_property
    def point_count(self) -> int:
        return math.prod([axis.extent for axis in self.axes + self.reduced])

    @property
    def is_product(self) -> bool:
        return self.reduction is not None and self.reduction.reducer is None


_OPERANDS = attrgetter("operands")


def operands_first(roots: Sequence[Node]) -> list[Node]:
    return post_order(roots, _OPERANDS)
