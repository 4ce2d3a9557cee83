"""Compiles the programs of an export so that they hold each weight once between them.

Equal arrays are stored once. But two programs may prepare one weight differently, or one program may read
it both as it is and in panels. Then all of them are compiled again, to read it as it is.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fusel.compiler.compilation import Compilation
from fusel.compiler.store.image_sections import bytes_of
from fusel.compiler.unbound import LARGE_ELEMENTS
from fusel.compiler.weights import lift_weights
from fusel.hlo import ops
from fusel.hlo.attributes import Weight
from fusel.hlo.dtype import Array
from fusel.hlo.module import Module, post_order

_MOST_GROWTH = 1.1  # Of a weight in all its forms, over the largest of them.


@dataclass(frozen=True)
class Prepared:
    compilation: Compilation
    contents: dict[int, memoryview]  # Of each weight that its code reads, by number.


def prepare_together(modules: Sequence[Module], compile: Callable[[Module], Compilation]) -> list[Prepared]:
    lifted = [module.clone() for module in modules]
    for module in lifted:
        lift_weights(module)
    digests = [[_digest(bytes_of(value)) for value in module.weights] for module in lifted]
    as_given: set[bytes] = set()
    # The largest goes first, since a backend may lay out the others' weights as it did that one's.
    order = sorted(
        range(len(modules)), key=lambda n: -sum(x.shape.byte_size for x in modules[n].entry.parameters)
    )
    while True:
        forms, programs = _Forms(), {}
        for n in order:
            numbers = frozenset(number for number, digest in enumerate(digests[n]) if digest in as_given)
            programs[n] = forms.add(compile(replace(lifted[n], unprepared_weights=numbers)), digests[n])
        if len(modules) == 1 or forms.repeated() <= as_given:
            return [programs[n] for n in range(len(modules))]
        as_given |= forms.repeated()


class _Forms:
    """The distinct arrays that programs read, and how many of their bytes each given weight accounts for."""

    def __init__(self) -> None:
        self._contents: dict[bytes, memoryview] = {}
        self._shares: dict[bytes, dict[bytes, float]] = defaultdict(dict)
        self._sizes: dict[bytes, int] = {}

    def add(self, compilation: Compilation, digests: Sequence[bytes]) -> Prepared:
        given, prologue = compilation.optimized.weights, compilation.prologue
        values: list[Array] = [*given, *(prologue.run(given) if prologue else ())]
        origins = [*([number] for number in range(len(given))), *_origins(compilation)]
        contents = {}
        for number in _weights_read(compilation.optimized):
            content = bytes_of(values[number])
            digest = digests[number] if number < len(given) else _digest(content)
            contents[number] = self._contents.setdefault(digest, content)
            total = sum(given[origin].nbytes for origin in origins[number])
            for origin in origins[number]:
                if given[origin].size > LARGE_ELEMENTS:
                    size = self._sizes[digests[origin]] = given[origin].nbytes
                    self._shares[digests[origin]][digest] = len(content) * size / total
        return Prepared(compilation, contents)

    def repeated(self) -> set[bytes]:
        return {
            weight
            for weight, shares in self._shares.items()
            if sum(shares.values()) > _MOST_GROWTH * max(self._sizes[weight], *shares.values())
        }


def _weights_read(module: Module) -> list[int]:
    everything = (x for computation in module.computations() for x in computation.instructions)
    return sorted({x.attrs.weight for x in everything if x.op is ops.WEIGHT})


def _origins(compilation: Compilation) -> list[list[int]]:
    """For each result of the prologue, the numbers of the weights that it is made from."""
    if (split := compilation.split) is None:
        return []
    reads = [read for read in split.reads if isinstance(read, Weight)]
    return [
        [
            reads[x.attrs.number].weight
            for x in post_order([result], lambda x: x.operands)
            if x.op is ops.PARAMETER
        ]
        for result in split.module.entry.root.operands
    ]


def _digest(content: memoryview) -> bytes:
    return hashlib.sha256(content).digest()
