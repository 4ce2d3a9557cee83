"""Maps the keys of a sort to integers that sort the same way."""

from fusel.native.types import S32, Type
from fusel.native.value import Value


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
