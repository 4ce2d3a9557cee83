"""The counter-based generators Threefry and Philox, on words of 32 bits."""

from fusel.hlo import ops
from fusel.hlo.build.formula import Term
from fusel.hlo.dtype import DType
from fusel.hlo.shape import Dims

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def halves(x: Term) -> list[Term]:
    return [x.to(DType.U32), (x >> 32).to(DType.U32)]


def joined(low: Term, high: Term) -> Term:
    return low.to(DType.U64) | high.to(DType.U64) << 32


def spread(scalar: Term, dims: Dims) -> Term:
    return Term(scalar.b, scalar.b.broadcast(scalar.instruction, dims))


def threefry(key: Term, counters: Term) -> list[Term]:
    low, high = halves(key)
    keys = [
        spread(word, counters.instruction.array.dims) for word in (low, high, low ^ high ^ _THREEFRY_PARITY)
    ]
    x, y = halves(counters)
    x, y = x + keys[0], y + keys[1]
    for block in range(5):
        for rotation in _THREEFRY_ROTATIONS[block % 2]:
            x = x + y
            y = (y << rotation | y >> 32 - rotation) ^ x
        x, y = x + keys[(block + 1) % 3], y + keys[(block + 2) % 3] + (block + 1)
    return [x, y]


def philox(key: Term, words: list[Term]) -> list[Term]:
    keys, dims = halves(key), words[0].instruction.array.dims
    for _ in range(10):
        first, second = _PHILOX_MULTIPLIERS
        words = [
            words[2].apply(ops.MULHI, second) ^ words[1] ^ spread(keys[0], dims),
            words[2] * second,
            words[0].apply(ops.MULHI, first) ^ words[3] ^ spread(keys[1], dims),
            words[0] * first,
        ]
        keys = [word + step for word, step in zip(keys, _PHILOX_KEY_STEPS, strict=True)]
    return words
