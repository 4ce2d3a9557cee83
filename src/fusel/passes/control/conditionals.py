"""Decides conditionals, shrinks what they take and return, and turns trivial ones into selects."""

from collections.abc import Sequence

from fusel.analysis.constants import is_same_constant, number_of
from fusel.analysis.trip_count import state_index
from fusel.hlo import ops
from fusel.hlo.attributes import Direction
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction
from fusel.passes.control.passing import Demand, is_token, placeholder, regrow, seed_of, used_elements
from fusel.passes.inline import inline
from fusel.passes.rewrite import rule

_PLUMBING = (ops.PARAMETER, ops.GET_TUPLE_ELEMENT, ops.CONSTANT, ops.BROADCAST, ops.RESHAPE, ops.TUPLE)
_CHEAP = (ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.NEGATE, ops.COMPARE, ops.SELECT, ops.AND, ops.OR, ops.NOT)
_MOST_SPECULATED = 4  # Operations in each branch.
_MOST_SELECTED_BYTES = 64


@rule(ops.CONDITIONAL)
def decide_conditional(b: Builder, conditional: Instruction) -> Instruction | None:
    """With a constant index, or only one branch, that branch is inlined."""
    index, *operands = conditional.operands
    last = len(operands) - 1
    if (value := number_of(index) if last else 0) is None:
        return None
    if index.array.dtype is DType.PRED:
        value = 0 if value else 1
    taken = value if 0 <= value < last else last
    return inline(b, conditional.called[taken], [operands[taken]])


@rule(ops.CONDITIONAL)
def shrink_conditional(b: Builder, conditional: Instruction) -> Instruction | None:
    """Drops results that are unused, repeated or the same in all branches, and what only those need."""
    index, *operands = conditional.operands
    by_branch = list(zip(conditional.called, operands, strict=True))
    columns = list(zip(*(branch.root.operands for branch in conditional.called), strict=True))
    used = sorted(set(used_elements(conditional)))
    known = {k: value for k in used if (value := _common_value(columns[k], operands)) is not None}
    kept = {columns[k]: k for k in used if k not in known}
    needs = [_needed_operands(branch, list(kept.values())) for branch, _ in by_branch]
    passed = [
        tuple(dict.fromkeys(seed for k in need if (seed := seed_of(operand.operands[k])) is not None))
        for need, operand in zip(needs, operands, strict=True)
    ]
    if len(kept) == len(columns) and passed == [operand.operands for operand in operands]:
        return None

    packed = [b.pack(seeds) for seeds in passed]
    branches = [
        _narrow_branch(branch, old, new, need, list(kept.values()))
        for (branch, old), new, need in zip(by_branch, packed, needs, strict=True)
    ]
    results = dict(zip(kept, b.unpack(b.emit(ops.CONDITIONAL, index, *packed, called=branches)), strict=True))
    values = []
    for k, column in enumerate(columns):
        if k in known:
            values.append(known[k] if known[k] in b.computation.instructions else regrow(b, known[k], None))
        else:
            values.append(results.get(column) or placeholder(b, column[0]))
    return b.pack(values)


def _common_value(column: Sequence[Instruction], operands: Sequence[Instruction]) -> Instruction | None:
    """The operand or the constant that every branch returns."""
    values = [
        x if (k := state_index(x)) is None else operand.operands[k]
        for x, operand in zip(column, operands, strict=True)
    ]
    first = values[0]
    if is_token(first) or not all(x is first or is_same_constant(x, first) for x in values[1:]):
        return None
    return first if first is not column[0] or seed_of(first) is None else None


def _needed_operands(branch: Computation, results: Sequence[int]) -> list[int]:
    demand = Demand(branch)
    return sorted({*demand.for_effects, *demand.add(branch.root.operands[k] for k in results)})


def _narrow_branch(
    branch: Computation, old: Instruction, new: Instruction, needed: Sequence[int], results: Sequence[int]
) -> Computation:
    def body(b: Builder, parameter: Instruction) -> Instruction:
        inside: dict[Instruction | None, Instruction] = dict(
            zip(new.operands, b.unpack(parameter), strict=True)
        )
        arguments = [placeholder(b, x) for x in old.operands]
        for k in needed:
            arguments[k] = regrow(b, old.operands[k], inside.get(seed_of(old.operands[k])))
        returned = inline(b, branch, [b.pack(arguments)]).operands
        return b.pack([returned[k] for k in results])

    return build_computation(branch.name, [new.shape], body)


@rule(ops.CONDITIONAL)
def select_trivial_branches(b: Builder, conditional: Instruction) -> Instruction | None:
    """Two branches of a few operations on a few bytes cost less than the jump between them."""
    index, *operands = conditional.operands
    if len(operands) != 2 or not all(map(_is_trivial, conditional.called)):
        return None
    if index.array.dtype is not DType.PRED:
        index = b.compare(index, Direction.EQ, b.full(index.array, 0))
    first, second = (
        inline(b, each, [x]).operands for each, x in zip(conditional.called, operands, strict=True)
    )
    return b.pack(
        [b.select(b.broadcast(index, p.array.dims), p, q) for p, q in zip(first, second, strict=True)]
    )


def _is_trivial(branch: Computation) -> bool:
    work = [x for x in branch.instructions if x.op not in _PLUMBING]
    if len(work) > _MOST_SPECULATED or not all(x.op in _CHEAP for x in work):
        return False
    return all(
        x.shape.byte_size <= _MOST_SELECTED_BYTES and not (is_token(x) or x.array.dtype.is_complex)
        for x in (*work, *branch.root.operands)
    )
