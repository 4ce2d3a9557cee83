"""Recognises a comparator that orders by keys, and maps keys to integers that sort the same way."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from fusel.hlo import ops
from fusel.hlo.attributes import Direction
from fusel.hlo.module import Computation, Instruction
from fusel.native.types import S32, Type
from fusel.native.value import Value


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


def ordered_integer(value: Value, is_descending: bool, total_order: bool = True) -> Value:
    """A signed integer of at least 32 bits that ascends as `value` is to be sorted.

    A value of fewer bits keeps all its variation in as many low bits.
    """
    type = value.type
    if type.is_float:
        bits = (value if total_order else value + 0.0).bitcast(type.signed)  # -0.0 + 0.0 is 0.0.
        value = bits ^ ((bits >> (type.bits - 1)).bitcast(type.unsigned) >> 1).bitcast(type.signed)
    elif type.bits > 1 and type.is_signed != (type.bits >= 32):
        value ^= 1 << (type.bits - 1)
    if is_descending:
        value = ~value
    if type.bits >= 32:
        return value.bitcast(type.signed)
    return (value if type.bits == 1 else value.bitcast(type.unsigned)).to(S32)


def word_widths(type: Type) -> list[int]:
    """How many low bits vary in each of the words of `split_into_words`."""
    return [32, 32] if type.bits == 64 else [type.bits]


def split_into_words(key: Value) -> list[Value]:
    """Signed 32-bit words, most significant first, whose lexicographic order is that of the integer."""
    if key.type.bits == 32:
        return [key]
    return [(key >> 32).to(S32), key.to(S32) ^ (1 << 31)]
