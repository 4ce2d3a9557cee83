"""Counted loops and calls."""

from collections.abc import Callable, Sequence

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.build.formula import Term
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.shape import Shape

INDEX = Shape(DType.S64)
# Given a builder, the iteration's number and the state, gives the new values of a prefix of the state.
Step = Callable[[Builder, Instruction, list[Instruction]], Sequence[Instruction]]


def repeat(
    b: Builder, count: int | Instruction, state: Sequence[Instruction], step: Step
) -> list[Instruction]:
    """The state after `count` steps. Whatever a step reads has to be part of it."""
    if count == 0:
        return list(state)
    bound, size = [count] if isinstance(count, Instruction) else [], len(state)

    def condition(inner: Builder, packed: Instruction) -> Instruction:
        limit = Term(inner, inner.element(packed, size + 1)) if isinstance(count, Instruction) else count
        return (Term(inner, inner.element(packed, 0)) < limit).instruction

    def body(inner: Builder, packed: Instruction) -> Instruction:
        inner.metadata = b.metadata
        index, *old = inner.unpack(packed)
        new = step(inner, index, old[:size])
        return inner.pack([(Term(inner, index) + 1).instruction, *new, *old[len(new) :]])

    initial = b.pack([b.full(INDEX, 0), *state, *bound])
    called = [build_computation(part.__name__, [initial.shape], part) for part in (condition, body)]
    return b.unpack(b.emit(ops.WHILE, initial, called=called))[1 : size + 1]


def call(b: Builder, computation: Computation, arguments: Sequence[Instruction]) -> list[Instruction]:
    """The elements of the computation's result."""
    return b.unpack(b.emit(ops.CALL, *arguments, called=[computation]))


def map_elements(b: Builder, function: Computation, *arrays: Term) -> Term:
    """Apply a function of scalars to each element."""
    axes = at.Dimensions(tuple(range(arrays[0].instruction.array.rank)))
    return Term(b, b.emit(ops.MAP, *(x.instruction for x in arrays), attrs=axes, called=[function]))
