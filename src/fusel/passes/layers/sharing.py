"""Lets a stack of equal layers share one computation, so that the passes up to fusion do each thing once.

No pass sees from one layer into the next. So a layer has to take one array from the one before, which would
be stored anyway, and all else that differs between layers has to be an argument or a weight.
"""

import math
from collections.abc import Hashable, Sequence
from functools import cache
from operator import attrgetter

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.products import PRODUCTS
from fusel.hlo.layers import LAYER, Layer
from fusel.hlo.module import Computation, Instruction, Module, post_order, remove_if_dead
from fusel.hlo.shape import Shape
from fusel.passes.duplicates import fingerprint
from fusel.passes.expand.complex_numbers import is_complex
from fusel.passes.layers.repeats import Spine

Peers = tuple[Instruction, ...]  # One in each layer.

_FEWEST_SAVED, _SMALLEST_LAYER = 40, 16  # Instructions.
_SHORTEST_ROW = 8  # Fusion stores shorter ones a component at a time, but not where a layer ends.
_INPUTS = (ops.PARAMETER, ops.WEIGHT)
_VIEWS = (ops.RESHAPE, ops.TRANSPOSE, ops.SLICE, ops.REVERSE)
_PATTERNS = (ops.BROADCAST, ops.CONSTANT, ops.IOTA)
_JOINS = (ops.PAD, ops.CONCATENATE)
_INDEXING = (ops.GATHER, ops.DYNAMIC_SLICE, ops.DYNAMIC_UPDATE_SLICE)
_SHAREABLE = frozenset((*_VIEWS, *_PATTERNS, *_JOINS, *_INDEXING, *PRODUCTS, ops.REDUCE, ops.REDUCE_WINDOW))


def share_layers(module: Module) -> bool:
    entry = module.entry
    if len(entry.instructions) < _FEWEST_SAVED + _SMALLEST_LAYER:
        return False
    changed = False
    for cuts in [cuts for cuts in Spine(entry).repeats() if _varies(cuts[0], module)]:
        # The first may only look like the others along the path, as a block that widens its input does.
        parts = (
            part for part in (cuts, cuts[1:]) if len(part) > 2 and all(x in entry.instructions for x in part)
        )
        if stack := next(filter(_Stack.is_shareable, (_Stack(module, part) for part in parts)), None):
            stack.share()
            changed = True
    return changed


def _varies(x: Instruction, module: Module) -> bool:
    """Else the prologue may run all of the layers, once."""
    reached = post_order([x], attrgetter("operands"))
    return any(y.op is ops.PARAMETER and y.attrs.number not in module.fixed_parameters for y in reached)


class _Stack:
    """Walks back through all layers in step. What it builds from that is right wherever the cuts are."""

    def __init__(self, module: Module, cuts: Sequence[Instruction]) -> None:
        self.module, self.entry = module, module.entry
        self.given, self.made = tuple(cuts[:-1]), tuple(cuts[1:])
        self.fingerprint = cache(fingerprint)
        self.are_alike = math.prod(self.made[0].shape.leaves[0].dims[-1:]) >= _SHORTEST_ROW
        self.operands: dict[Peers, list[Peers]] = {}
        self.common: set[Peers] = set()  # Those that each layer computes anew, to the same value.
        self.own: list[Peers] = []  # The others that are computed, in order.
        self.results = [self.made]

    def is_shareable(self) -> bool:
        for peers in post_order([self.made], self._match):
            if peers in self.operands and all(map(self._is_common, self.operands[peers])):
                self.common.add(peers)
            elif peers in self.operands:
                self.own.append(peers)
        count, is_network = len(self.own), any(peers[0].op in PRODUCTS for peers in self.own)
        is_large = count >= _SMALLEST_LAYER and count * (len(self.made) - 1) >= _FEWEST_SAVED
        return self.are_alike and is_network and is_large and self._find_results()

    def _match(self, peers: Peers) -> list[Peers]:
        first, shape = peers[0], peers[0].shape
        self.are_alike &= isinstance(shape, Shape) and not is_complex(shape)
        if not self.are_alike or self._is_common(peers):
            return []
        for x in peers:
            is_same = x.shape is shape or (x.shape == shape and x.array.layout == first.array.layout)
            if not is_same or x.control_predecessors or x.control_successors:
                self.are_alike = False
        if peers == self.given:
            return []
        if all(x.op in _INPUTS for x in peers):
            self.are_alike &= len(set(map(self._fixedness, peers))) == 1
            return []
        kind = self._kind(first)
        self.are_alike &= _is_shareable(first) and all(self._kind(x) == kind for x in peers[1:])
        if not self.are_alike:
            return []
        operands = self.operands[peers] = list(zip(*[x.operands for x in peers], strict=True))
        return operands

    def _is_common(self, peers: Peers) -> bool:
        return peers in self.common or peers.count(peers[0]) == len(peers)

    def _fixedness(self, x: Instruction) -> tuple[bool, bool]:
        """Whether it is fixed, and whether it may be taken to be. All layers' weights are packed, or none."""
        module = self.module
        if x.op is ops.WEIGHT:
            return (x.attrs.weight not in module.unprepared_weights,) * 2
        is_fixed = x.attrs.number in module.fixed_parameters
        return is_fixed, is_fixed or x.attrs.number in module.immutable_parameters

    def _kind(self, x: Instruction) -> Hashable:
        return x.op, x.attrs, len(x.operands), *map(self.fingerprint, x.called)

    def _find_results(self) -> bool:
        """Beside the last value, only what is returned. A gradient would make fusion store much else."""
        layers = [set(members) for members in zip(*self.own, strict=True)]
        if sum(map(len, layers)) != len(set().union(*layers)) or self.own[-1] != self.made:
            return False
        returns: set[Instruction] = set()
        for x in reversed(post_order([self.entry.root], lambda x: x.operands if x.op is ops.TUPLE else ())):
            returns.update([x] if x.op is ops.TUPLE and returns.issuperset(x.users) else [])
        for peers in self.own[:-1]:
            outside = [x.users.keys() - layer for x, layer in zip(peers, layers, strict=True)]
            if any(outside):
                if not all(users and users <= returns for users in outside):
                    return False
                self.results.append(peers)
        return True

    def share(self) -> None:
        b = Builder(Computation("layer"))
        twins: dict[Peers, Instruction] = {}
        arguments: list[Peers] = []
        own = set(self.own)

        operands = (each for peers in self.own for each in self.operands[peers])
        fusible = _fusible([peers[0] for peers in operands if self._is_common(peers)])

        def is_inside(peers: Peers) -> bool:
            return peers in own or (peers[0] in fusible and self._is_common(peers))

        def sources(peers: Peers) -> Sequence[Peers]:
            if not is_inside(peers):
                return []
            return (
                self.operands[peers]
                if peers in self.operands
                else [(x,) * len(peers) for x in peers[0].operands]
            )

        for peers in post_order([self.made], sources):
            first = peers[0]
            if is_inside(peers):
                twins[peers] = b.computation.add(first.clone([twins[each] for each in sources(peers)]))
            else:
                twins[peers] = b.parameter(len(arguments), first.shape)
                arguments.append((first,) * len(peers) if peers in self.common else peers)
        b.computation.root = b.pack([twins[peers] for peers in self.results])
        self._call(b.computation, arguments)

    def _call(self, layer: Computation, arguments: list[Peers]) -> None:
        entry, members = self.entry, list(zip(*self.own, strict=True))
        elements = []
        for own, operands in zip(members, zip(*arguments, strict=True), strict=True):
            labels = {first.name: x.name for first, x in zip(members[0], own, strict=True)}
            if own[-1].metadata:
                labels |= {first.metadata: x.metadata for first, x in zip(members[0], own, strict=True)}
            b = Builder(entry, own[-1].metadata)
            call = Instruction(LAYER, layer.root.shape, operands, Layer(labels), [layer], "", b.metadata)
            elements.append(b.unpack(entry.add(call)))
        for results, new in zip(zip(*self.results, strict=True), elements, strict=True):
            for result, element in zip(results, new, strict=True):
                entry.replace_uses(result, element)
        for x in (x for peers in self.results for x in peers):
            remove_if_dead(entry, x)
        entry.sort()


def _is_shareable(x: Instruction) -> bool:
    if x.op is ops.CONVOLUTION and x.attrs.out[1] != x.array.rank - 1:
        return False  # Its channels are moved last from one layer to the next.
    return (x.op in _SHAREABLE or x.op.is_elementwise) and not x.has_effect


def _fusible(values: Sequence[Instruction]) -> set[Instruction]:
    """What should not be stored just because all layers use it: masks, biases, widened weights and views.

    These are made, element by element, from the program's inputs or from far smaller arrays.
    """

    def sources(x: Instruction) -> Sequence[Instruction]:
        return x.operands if is_pointwise(x) else ()

    def is_pointwise(x: Instruction) -> bool:
        is_ordered = x.control_predecessors or x.control_successors
        has_arrays = all(isinstance(y.shape, Shape) and not is_complex(y.shape) for y in (x, *x.operands))
        is_plain = x.op in (*_VIEWS, *_PATTERNS, *_JOINS) or (x.op.is_elementwise and not x.called)
        return is_plain and has_arrays and not is_ordered

    light: set[Instruction] = set()
    order = post_order(values, sources)
    for x in filter(is_pointwise, order):
        if x.op in _PATTERNS or not x.array.dims or all(y in light or y.op in _INPUTS for y in x.operands):
            light.add(x)
    return light.union(x for x in order if x.op in _VIEWS and is_pointwise(x))
