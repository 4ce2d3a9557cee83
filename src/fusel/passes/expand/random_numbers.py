"""Random numbers from the counter-based generators Threefry and Philox.

`rng-bit-generator` gives the bits that XLA gives on a CPU. For `rng`, each run draws one seed, from which
each instruction and each iteration of the loops around it gets its own.
"""

import math
from collections.abc import Sequence
from itertools import count

import numpy as np

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.formula import Term, from_stored_bits, where
from fusel.hlo.build.indexing import flatten, positions
from fusel.hlo.build.padding import interleave
from fusel.hlo.build.random_bits import halves, joined, philox, spread, threefry
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.ops.checks import replaced
from fusel.hlo.shape import Dims, Shape
from fusel.passes.rewrite import newest, remove_dead_code, replace, rule

_WORD = Shape(DType.U64)
_SEED_LOW, _SEED_HIGH = 1, 2**64 - 1


def _counters(first: Term, dims: Dims) -> Term:
    return spread(first, dims) + Term(first.b, positions(first.b, dims, DType.U64))


def _interleave(b: Builder, words: Sequence[Term], axis: int, size: int) -> Instruction:
    """The words in turn along the axis, cut off at `size`."""
    strides = replaced((1,) * words[0].instruction.array.rank, axis, len(words))
    return b.slice_axis(interleave(b, [x.instruction for x in words], strides), axis, 0, size)


def _threefry_bits(b: Builder, state: list[Term], shape: Shape) -> tuple[list[Term], Instruction]:
    """Two 32-bit words are neighbours along the first even axis, or else along the longest."""
    key, counter = state
    dims = shape.dims or (1,)
    if shape.dtype.bits == 64:
        return [key, counter + shape.element_count], joined(
            *threefry(key, _counters(counter, dims))
        ).instruction
    axis = min(range(len(dims)), key=lambda axis: (dims[axis] % 2, dims[axis] % 2 * -dims[axis]))
    blocks = replaced(dims, axis, (dims[axis] + 1) // 2)
    words = threefry(key, _counters(counter, blocks))
    return [key, counter + math.prod(blocks)], _interleave(b, words, axis, dims[axis])


def _philox_bits(b: Builder, state: list[Term], shape: Shape) -> tuple[list[Term], Instruction]:
    """The counter has 128 bits. In a state of two words, the key is its high half too."""
    key, low, high = (*state, state[0])[:3]
    is_long = shape.dtype.bits == 64
    blocks = (-(-shape.element_count // (2 if is_long else 4)),)
    lows = _counters(low, blocks)
    highs = spread(high, blocks) + (lows < spread(low, blocks)).to(DType.U64)
    words = philox(key, halves(lows) + halves(highs))
    if is_long:
        words = [joined(*words[:2]), joined(*words[2:])]
    next_low = low + blocks[0]
    next_state = [key, next_low, high + (next_low < low).to(DType.U64)]
    return next_state[: len(state)], _interleave(b, words, 0, shape.element_count)


@rule(ops.RNG_BIT_GENERATOR)
def generate_bits(b: Builder, instruction: Instruction[at.RngBitGenerator]) -> Instruction:
    [packed], shape = instruction.operands, instruction.shape.leaves[1]
    state = [Term(b, b.reshape(b.slice_axis(packed, 0, n, n + 1), ())) for n in range(packed.array.dims[0])]
    generate = _threefry_bits if instruction.attrs.algorithm is at.RngAlgorithm.THREE_FRY else _philox_bits
    state, bits = generate(b, state, shape)
    values = from_stored_bits(Term(b, b.reshape(bits, shape.dims)), shape.dtype)
    return b.pack([b.concatenate([flatten(b, word.instruction) for word in state], 0), values.instruction])


def is_seed(x: Instruction) -> bool:
    """The one `rng` that backends provide: 64 bits that differ from run to run."""
    if x.op is not ops.RNG or x.shape != _WORD:
        return False
    return [y.op is ops.CONSTANT and int(y.attrs.value) for y in x.operands] == [_SEED_LOW, _SEED_HIGH]


def seed_random_numbers(module: Module) -> bool:
    """Replace each `rng`, handing seeds down through loops and conditionals as one more operand."""
    computations = module.computations()
    draws: dict[Computation, list[Instruction]] = {}
    for computation in computations:
        draws[computation] = [
            x
            for x in computation.instructions
            if x.op is ops.RNG or (x.called and any(draws[callee] for callee in x.called))
        ]
    if not draws[module.entry]:
        return False
    b = Builder(module.entry)
    limits = (b.constant(np.array(limit, np.uint64)) for limit in (_SEED_LOW, _SEED_HIGH))
    seeds = {module.entry: b.emit(ops.RNG, *limits, attrs=at.Rng(at.Distribution.UNIFORM), shape=_WORD)}
    sites = count()
    for computation in reversed(computations):
        for x in draws[computation] if computation in seeds else ():
            b, before = Builder(computation, x.metadata), len(computation.instructions)
            seed = joined(*threefry(Term(b, seeds[computation]), Term(b, b.full(_WORD, next(sites)))))
            if x.op is ops.RNG:
                drawn = _draw(b, x, seed).instruction
                replace(computation, x, drawn, newest(computation, len(computation.instructions) - before))
            elif x.op is ops.WHILE or x.op is ops.CONDITIONAL:
                seeds |= _pass_seed(b, x, seed.instruction)
    remove_dead_code(module)
    return True


def _pass_seed(b: Builder, caller: Instruction, seed: Instruction) -> dict[Computation, Instruction]:
    """Append the seed to the caller's tuples, and return what holds it in each callee."""
    is_loop = caller.op is ops.WHILE
    tuples = [b.pack([*x.operands, seed]) for x in caller.operands[not is_loop :]]
    caller.set_operands([*caller.operands[: not is_loop], *tuples])
    seeds = {}
    for callee, argument in zip(caller.called, tuples * 2, strict=False):
        [parameter] = callee.parameters
        parameter.shape = argument.shape
        seeds[callee] = Builder(callee).element(parameter, len(argument.operands) - 1)
    if is_loop:
        body = caller.called[1]
        inner = Builder(body)
        body.root = inner.pack([*body.root.operands, (Term(inner, seeds[body]) + 1).instruction])
        caller.shape = body.root.shape
    return seeds


def _draw(b: Builder, rng: Instruction[at.Rng], seed: Term) -> Term:
    dims, dtype = rng.array.dims, rng.array.dtype
    first, second = (spread(Term(b, x), dims) for x in rng.operands)

    def bits(stream: int) -> Term:
        return joined(*threefry(seed, _counters(seed.like(stream << 63), dims)))

    if not dtype.is_float:
        low, high = (x.to(DType.S64).to(DType.U64) for x in (first, second))
        return where(first < second, (low + bits(0).apply(ops.MULHI, high - low)).to(dtype), first)
    real, digits = (DType.F64, 53) if dtype is DType.F64 else (DType.F32, 24)

    def uniform(stream: int) -> Term:
        return (bits(stream) >> 64 - digits).to(real) * 2.0**-digits

    if rng.attrs.distribution is at.Distribution.NORMAL:  # By Box and Muller's method.
        radius = ((-uniform(0)).apply(ops.LOG_PLUS_ONE) * -2).apply(ops.SQRT)
        normal = radius * (uniform(1) * math.tau).apply(ops.COSINE)
        return (first.to(real) + second.to(real) * normal).to(dtype)
    drawn = (first.to(real) + (second.to(real) - first.to(real)) * uniform(0)).to(dtype)
    return where(drawn < second, drawn, first)
