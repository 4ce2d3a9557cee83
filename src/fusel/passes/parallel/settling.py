"""Proves that a loop which goes on while any member wants to leaves the others as they are.

A part of the batch may then stop as soon as its own members are done.
"""

from collections.abc import Hashable

from fusel.analysis.constants import number_of
from fusel.analysis.trip_count import is_invariant, state_index
from fusel.hlo import ops
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction, post_order
from fusel.loops.reducers import commutative_operations

_MOVES = (ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE)


def find_vote(loop: Instruction) -> Instruction | None:
    """The any(p) or all(q) in a condition of the form `any(p) & ...` or `~all(q) & ...`."""
    terms = post_order([loop.called[0].root], lambda x: x.operands if x.op is ops.AND else ())
    for term in terms:
        vote, op = (term.operands[0], ops.AND) if term.op is ops.NOT else (term, ops.OR)
        if (
            vote.op is ops.REDUCE
            and vote.shape == loop.called[0].root.shape
            and commutative_operations(vote.called[0]) == [op]
            and number_of(vote.operands[1]) is (op is ops.AND)
            and all(
                user in terms and user.op is ops.AND
                for x in terms
                if x is term or x.op is ops.AND
                for user in x.users
            )
            and (vote is term or len(vote.users) == 1)
        ):
            return vote
    return None


def settled_elements(loop: Instruction, vote: Instruction) -> set[int]:
    """The elements of the state that a trip leaves unchanged for members that vote to stop."""
    numbering = _Numbering(loop)
    truths: dict[int, bool] = {}
    pending = [(vote.operands[0], bool(number_of(vote.operands[1])))]
    while pending:
        x, truth = pending.pop()
        if numbering[x] not in truths:
            truths[numbering[x]] = truth
            if x.op in (*_MOVES, ops.NOT, ops.AND if truth else ops.OR):
                pending += [(operand, truth != (x.op is ops.NOT)) for operand in x.operands]
    values: dict[Instruction, Hashable] = {}
    body = loop.called[1]
    for x in body.post_order():
        if x is not body.root and x.op is not ops.PARAMETER:
            known = truths.get(numbering[x])
            values[x] = (
                _reduce(x, [values.get(operand) for operand in x.operands]) if known is None else known
            )
            if values[x] is None:
                values[x] = ("value", numbering[x])
    olds = {state_index(x): values[x] for x in body.parameters[0].users}
    return {k for k, new in enumerate(body.root.operands) if values[new] == olds.get(k)}


def _reduce(x: Instruction, operands: list[Hashable]) -> Hashable:
    """What `x` is, given that some operands are True or False throughout. False is also an integer's 0."""
    if x.op is ops.SELECT:
        choice, if_true, if_false = operands
        return if_true if choice is True or if_true == if_false else if_false if choice is False else None
    if x.op is ops.CONSTANT and (x.array.dtype is DType.PRED or x.array.dtype.is_integer):
        number = number_of(x)
        return number if isinstance(number, bool) else False if number == 0 else None
    if x.op in _MOVES:
        return operands[0] if isinstance(operands[0], bool) else None
    if x.op is ops.NOT and x.array.dtype is DType.PRED:
        return not operands[0] if isinstance(operands[0], bool) else None
    if x.op is ops.CONVERT and x.array.dtype.is_integer:
        return False if operands[0] is False else None
    if x.op in (ops.AND, ops.OR) or (x.op is ops.ADD and x.array.dtype.is_integer):
        for known, other in (operands, operands[::-1]):
            if isinstance(known, bool):
                return other if known == (x.op is ops.AND) else known
    return None


class _Numbering:
    """Equal numbers for equal values of a loop's condition, its body, and the arithmetic before it."""

    def __init__(self, loop: Instruction) -> None:
        self._loop = loop
        self._inside = {x for callee in loop.called for x in callee.instructions}
        self._numbers: dict[Instruction, int] = {}
        self._by_key: dict[Hashable, int] = {}

    def __getitem__(self, value: Instruction) -> int:
        for x in post_order([value], lambda each: () if each in self._numbers else self._sources(each)):
            if x not in self._numbers:
                self._numbers[x] = self._number(x, [self._numbers[source] for source in self._sources(x)])
        return self._numbers[value]

    def _sources(self, x: Instruction) -> tuple[Instruction, ...]:
        if x in self._inside and (k := state_index(x)) is not None:
            return (self._loop.operands[0].operands[k],) if is_invariant(self._loop, k) else ()
        return x.operands if x in self._inside or x.op.is_elementwise or x.op in _MOVES else ()

    def _number(self, x: Instruction, sources: list[int]) -> int:
        key: Hashable = (x.op, x.attrs, x.shape, x.called, *sources)
        if x in self._inside and (k := state_index(x)) is not None:
            if sources:
                return sources[0]
            key = k
        elif len(sources) < len(x.operands):
            key = x
        return self._by_key.setdefault(key, len(self._by_key))
