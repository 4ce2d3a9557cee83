"""A well-typed program and its arguments, from a seed."""

import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from support.random_programs import control, elementwise, layers, movement, parallel, products, reductions
from support.random_programs.inexact import ENDINGS
from support.random_programs.scope import Draft, Scope

from fusel.backends.cpu.machine import CPUS
from fusel.hlo.module import Donation, Module
from fusel.hlo.shape import Shape

_TARGETS = ["host"] * 3 + ["narrow", "wide", "eager"] + ["cramped"] * 2 + ["named"] * 3
_NAMED_CPUS = [f"{architecture}/{name}" for architecture, cpus in CPUS.items() for name in cpus]


class _Theme(NamedTuple):
    weight: int
    sizes: dict  # The compiler unrolls, updates in place, tiles, threads and splits by size.
    moves: dict
    targets: list = _TARGETS


_THEMES = (
    _Theme(70, {30: 15, 300: 30, 4000: 28, 40_000: 16, 200_000: 9, 1_000_000: 2}, control.MOVES),
    # Arrays of one shape that compete for each other's memory.
    _Theme(
        15,
        {300: 3, 1500: 6, 40_000: 1},
        {control.loop: 3, control.conditional: 3, movement.update: 4, movement.scatter: 1}
        | {movement.stencil: 2, movement.displaced: 1, elementwise.binary: 4, reductions.normalize: 1},
    ),
    # Large stages that share tiles.
    _Theme(
        15,
        {40_000: 5, 200_000: 4, 1_000_000: 1},
        {reductions.normalize: 6, reductions.reduce: 1, products.dot: 4, products.convolution: 1}
        | {elementwise.binary: 5, movement.reshape: 2, movement.transpose: 2, movement.stencil: 3}
        | {movement.split_and_join: 1, movement.gather: 1, reductions.argmax: 0.5}
        | {products.narrow: 3, products.layer: 1, reductions.total: 2, reductions.first_best: 0.5},
    ),
    # Tables of all pairs, which may be computed again rather than stored.
    _Theme(
        6,
        {40_000: 3, 200_000: 1},
        {products.all_pairs: 3, reductions.normalize: 3, reductions.reduce: 3, products.dot: 3}
        | {elementwise.binary: 4, movement.transpose: 1, movement.reshape: 1, reductions.argmax: 0.5},
        ["cramped"],
    ),
    # Nests that differ only in their trips and strides, on targets that share even small ones.
    _Theme(12, {4000: 3, 40_000: 4, 200_000: 2}, {control.twins: 1}, ["eager", "wide", "narrow", "host"]),
    # Equal layers, which share their passes.
    _Theme(
        12, {300: 2, 4000: 4, 40_000: 2}, {layers.stack: 2, elementwise.binary: 1, reductions.normalize: 1}
    ),
    # Loops that go through the columns of their state.
    _Theme(4, {300: 1, 4000: 1}, {control.loop: 3, control.column: 1}, ["eager"]),
    # Work for several threads, on a target that shares however little there is.
    _Theme(15, {60: 2, 300: 4, 1500: 2}, parallel.MOVES, ["eager"] * 5 + ["host"]),
)


@dataclass(frozen=True, eq=False)
class Case:
    """The root is a pair of tuples: the results that must match bit for bit, and those that may be close."""

    text: str
    arguments: list
    target: str
    is_stepped: bool


def generate(seed):
    rng = random.Random(seed)
    [theme] = rng.choices(_THEMES, [theme.weight for theme in _THEMES])
    [most_elements] = rng.choices(list(theme.sizes), list(theme.sizes.values()))
    s = Scope(Draft(rng, most_elements), "main")
    # Each program leaves out many kinds of move, so that the others meet each other more often.
    s.draft.moves = {move: weight for move, weight in theme.moves.items() if s.chance(0.65)} or theme.moves
    with np.errstate(all="ignore"):
        s.values.append(s.fresh(Shape(s.some_dtype(), s.some_dims())))
        s.grow(rng.randint(2, 8) if s.chance(0.9) else rng.randint(9, 24))
        [ending] = rng.choices(list(ENDINGS), list(ENDINGS.values()))
        inexact = [ending(s, s.values[-1])] if s.chance(0.2) else []
    exact = [x for x in s.values[1:] if not x.users] + rng.choices(s.values, k=rng.choice([0, 0, 0, 1, 2]))
    exact += s.draft.returned
    s.finish(s.pack([s.pack(exact or s.values[-1:]), s.pack([x for x in inexact if x])]))
    donations = tuple(Donation(n) for n in s.some_axes(len(s.draft.arguments), 0.7 * s.chance(0.3)))
    text = str(Module(f"seed_{seed}", s.computation, donations=donations))
    target = rng.choice(_NAMED_CPUS) if (kind := rng.choice(theme.targets)) == "named" else kind
    return Case(text, s.draft.arguments, target, s.chance(0.08))
