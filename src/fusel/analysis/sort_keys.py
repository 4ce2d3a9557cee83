"""Recognises a comparator that orders by keys."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from fusel.hlo import ops
from fusel.hlo.attributes import Direction
from fusel.hlo.module import Computation, Instruction


@dataclass(frozen=True)
class Key:
    """`value` is an instruction of the comparator that reads only one of the two elements."""

    value: Instruction
    is_descending: bool
    total_order: bool


def find_keys(comparator: Computation) -> list[Key] | None:
    """The keys, most significant first, of `g(a) < g(b)` or of `g(a) < g(b) | (g(a) == g(b) & rest)`."""
    mirror = _Mirror(comparator)
    keys = []
    rest = comparator.root
    while (last := mirror.strict_order(rest)) is None:
        split = mirror.split_first_key(rest)
        if split is None:
            return None
        key, rest = split
        keys.append(key)
    return [*keys, last]


class _Mirror:
    """Numbers a comparator's values so that g(a) and g(b) get one number, and notes which side each reads."""

    def __init__(self, comparator: Computation) -> None:
        self._number: dict[Instruction, int] = {}
        self._sides: dict[Instruction, int] = {}  # Bit 0 for the first element, bit 1 for the second.
        numbers: dict[Hashable, int] = {}
        for instruction in comparator.post_order():
            form: Hashable
            if instruction.op is ops.PARAMETER:
                form, side = divmod(instruction.attrs.number, 2)
                sides = 1 << side
            else:
                operands = tuple(self._number[operand] for operand in instruction.operands)
                form, sides = (instruction.op.name, instruction.shape, instruction.attrs, operands), 0
                for operand in instruction.operands:
                    sides |= self._sides[operand]
            self._number[instruction] = numbers.setdefault(form, len(numbers))
            self._sides[instruction] = sides

    def strict_order(self, instruction: Instruction) -> Key | None:
        if not self._compares_mirrors(instruction, Direction.LT, Direction.GT):
            return None
        left = instruction.operands[0]
        is_descending = (instruction.attrs.direction is Direction.GT) == (self._sides[left] == 1)
        return Key(left, is_descending, instruction.attrs.total_order)

    def split_first_key(self, instruction: Instruction) -> tuple[Key, Instruction] | None:
        for order, tie in _both_ways(instruction.operands if instruction.op is ops.OR else ()):
            key = self.strict_order(order)
            for equal, rest in _both_ways(tie.operands if tie.op is ops.AND else ()):
                if (
                    key is not None
                    and self._compares_mirrors(equal, Direction.EQ)
                    and self._number[equal.operands[0]] == self._number[key.value]
                    and equal.attrs.total_order == key.total_order
                ):
                    return key, rest
        return None

    def _compares_mirrors(self, instruction: Instruction, *directions: Direction) -> bool:
        if instruction.op is not ops.COMPARE or instruction.attrs.direction not in directions:
            return False
        x, y = instruction.operands
        return self._number[x] == self._number[y] and self._sides[x] * self._sides[y] == 2


def _both_ways(pair: Sequence[Instruction]) -> list[Sequence[Instruction]]:
    return [pair, pair[::-1]] if pair else []
