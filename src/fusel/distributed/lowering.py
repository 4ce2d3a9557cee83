"""Rewrites one module of a group as an ordinary program, whose communication is calls to the host hook.

Within a computation those calls, and the loops and branches that hold some, are chained by control edges in
the group's order. Every pass keeps such edges and such effects, so none can add a deadlock. The chain implies
all that the program's own tokens and control edges asked of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from fusel.distributed.collectives import Pattern, expand_collective
from fusel.distributed.operations import COLLECTIVES, DEVICE_OPS, IDS, collective_kind, is_host_transfer
from fusel.distributed.places import sharded_device
from fusel.distributed.plan import GroupPlan
from fusel.distributed.running import steps
from fusel.distributed.running.steps import Piece, Step
from fusel.distributed.structure import payload
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.nesting import one_level_deeper
from fusel.hlo.ops.custom_calls import GROUP_STEP_TARGET, callback_index, is_host_callback
from fusel.hlo.shape import AnyShape, Dims, Shape, TupleShape
from fusel.passes.expand.collectives import wrap_results
from fusel.passes.flatten import leaves, nest
from fusel.runtime.image import HostCall

Recipe = Callable[[int], Step]  # From a device's number.

_U32 = Shape(DType.U32)
_UNSIZED = (ops.COLLECTIVE_PERMUTE, ops.COLLECTIVE_BROADCAST)  # Their code suits a group of any size.
_CHANNEL_STEPS = {ops.RECV: steps.Post, ops.SEND: steps.Send, ops.RECV_DONE: steps.Receive}


@dataclass(frozen=True)
class Lowered:
    module: Module
    recipes: Sequence[Recipe]  # By the index in a host call.


def code_key(plan: GroupPlan, device: int) -> tuple[int, ...]:
    """Devices with equal keys can share what is lowered for one of them."""
    index, structure = plan.module_index(device), plan.structure
    own = (x for x in structure.collectives if structure.places.module_index(x) == index)
    sized = (x for x in own if collective_kind(x) not in _UNSIZED)
    return index, *(len(plan.group(x, device)) for x in sized)


def lower(plan: GroupPlan, device: int) -> Lowered:
    lowering, source = _Lowering(plan, device), plan.module(device)
    for computation in source.computations():
        if computation not in plan.schedules:
            lowering.copy(computation)
    module = Module(source.name, lowering.computation(source.entry), donations=source.donations)
    return Lowered(module, lowering.recipes)


@dataclass
class _Lowering:
    plan: GroupPlan
    device: int
    recipes: list[Recipe] = field(default_factory=list)
    _copies: dict[Computation, Computation] = field(default_factory=dict)

    def step_attributes(self, recipe: Recipe, has_effect: bool = True) -> at.CustomCall:
        self.recipes.append(recipe)
        return at.CustomCall(GROUP_STEP_TARGET, f"{{index = {len(self.recipes) - 1}}}", has_effect)

    def name(self, x: Instruction) -> str:
        channel = getattr(x.attrs, "channel_id", 0)
        where = self.plan.structure.places[x].source
        return f"{x.name} ({x.op.name}{f' on channel {channel}' if channel else ''}, {where})"

    def adopt(self, x: Instruction, twin: Instruction) -> Instruction:
        """Finish the twin of an instruction that is no communication itself."""
        twin.called = tuple(map(self.computation, x.called))
        if is_host_callback(x):  # It needs an index among ours.
            shapes = tuple(leaf for operand in x.operands for leaf in operand.shape.leaves)
            call = HostCall(callback_index(x), shapes, x.shape.leaves)
            step = steps.HostCallback(self.name(x), call, sharded_device(x))
            twin.attrs = self.step_attributes(lambda _: step, x.has_effect)
        return twin

    def copy(self, source: Computation) -> None:
        twin = self._copies[source] = source.clone()
        for x, copy in zip(source.post_order(), twin.instructions, strict=True):
            self.adopt(x, copy)

    def computation(self, source: Computation) -> Computation:
        if source not in self._copies:
            writer = _Writer(self, Builder(Computation(source.name)))
            parameters = [writer.b.computation.add(x.clone(())) for x in source.parameters]
            writer.b.computation.root = writer.write(source, parameters)
            self._copies[source] = writer.b.computation
        return self._copies[source]


class _Writer:
    """Writes one computation that communicates, with the calls in it that do inlined."""

    def __init__(self, lowering: _Lowering, b: Builder) -> None:
        self.lowering = lowering
        self.plan = lowering.plan
        self.b = b
        self._latest: Instruction | None = None

    @one_level_deeper
    def write(self, source: Computation, arguments: Sequence[Instruction]) -> Instruction:
        schedules, values = self.plan.schedules, dict(zip(source.parameters, arguments, strict=True))
        for x in schedules[source]:
            if x.op is ops.PARAMETER:
                continue
            operands, communicates = [values[o] for o in x.operands], any(c in schedules for c in x.called)
            if x.op is ops.BITCAST:  # It reads its operand's layout, which what we made of that may lack.
                operands = [self.b.computation.add(Instruction(ops.COPY, x.operands[0].shape, operands))]
            if x.op in DEVICE_OPS:
                self.b.metadata = x.metadata
                values[x] = self._lower(x, operands)
            elif communicates and x.op in (ops.CALL, ops.FUSION):
                values[x] = self.write(x.called[0], operands)
            else:
                values[x] = self.b.computation.add(self.lowering.adopt(x, x.clone(operands)))
                if communicates:
                    self._chain(values[x])
        return values[source.root]

    def _chain(self, x: Instruction) -> None:
        if self._latest:
            x.run_after(self._latest)
        self._latest = x

    def step(
        self, x: Instruction, recipe: Recipe, operands: Sequence[Instruction], results: Sequence[Shape]
    ) -> list[Instruction]:
        """Arrays without bytes are neither given to the step nor asked of it."""
        b, attrs = self.b, self.lowering.step_attributes(recipe)
        shape = TupleShape(tuple(result for result in results if result.byte_size))
        call = b.emit(ops.CUSTOM_CALL, *(o for o in operands if o.shape.byte_size), attrs=attrs, shape=shape)
        call.name = x.name
        self._chain(call)
        made = iter(b.unpack(call))
        return [next(made) if result.byte_size else self._blank(result) for result in results]

    def number(self, x: Instruction, value: Callable[[int], int]) -> Instruction:
        return self.step(x, lambda device: steps.Number(x.name, value(device)), (), [_U32])[0]

    def _padded(self, shape: AnyShape, first: Sequence[Instruction]) -> Instruction:
        """A value whose leaves after the `first` are tokens or context, which nothing needs."""
        return nest(self.b, shape, iter([*first, *map(self._blank, shape.leaves[len(first) :])]))

    def _blank(self, shape: Shape) -> Instruction:
        return self.b.emit(ops.AFTER_ALL) if shape.dtype is DType.TOKEN else self.b.full(shape, 0)

    def _lower(self, x: Instruction, operands: Sequence[Instruction]) -> Instruction:
        b, op = self.b, x.op
        if op in IDS:
            width = self.plan.topology.partitions
            return self.number(x, lambda device: divmod(device, width)[IDS.index(op)])
        if op in ops.COLLECTIVE_DONES:
            return operands[0] if op is ops.ALL_REDUCE_DONE else b.element(operands[0], 1)
        if op in COLLECTIVES:
            twin = self.lowering.adopt(x, x.clone(x.operands))
            return wrap_results(b, x, operands, expand_collective(b, twin, operands, _Peers(self, x)))
        is_incoming = op in (ops.RECV, ops.RECV_DONE, ops.INFEED)
        if op is ops.SEND_DONE or (op is ops.RECV and is_host_transfer(x)):
            return self._padded(x.shape, ())
        shape = payload(x) if is_incoming else x.operands[0].shape
        recipe = partial(self._transfer, x, shape, is_incoming)
        if op is ops.RECV_DONE or op is ops.INFEED:
            return self._padded(x.shape, self.step(x, recipe, (), shape.leaves))
        given = [] if op is ops.RECV else leaves(b, operands[0])
        self.step(x, recipe, given, ())
        return self._padded(x.shape, given if op is ops.SEND else ())

    def _transfer(self, x: Instruction, shape: AnyShape, is_incoming: bool, device: int) -> Step:
        name = self.lowering.name(x)
        if is_host_transfer(x):
            return steps.HostTransfer(name, getattr(x.attrs, "channel_id", None), shape, is_incoming)
        sizes = tuple(leaf.byte_size for leaf in shape.leaves if leaf.byte_size)
        return _CHANNEL_STEPS[x.op](name, self.plan.links[x], self.plan.peer(x, device), sizes)


@dataclass(frozen=True)
class _Peers:
    writer: _Writer
    collective: Instruction

    def _group(self, device: int) -> Dims:
        return self.writer.plan.group(self.collective, device)

    @property
    def size(self) -> int:
        return len(self._group(self.writer.lowering.device))

    def position(self) -> Instruction:
        return self.writer.number(self.collective, lambda device: self._group(device).index(device))

    def permute(self, x: Instruction) -> Instruction:
        pairs = self.writer.plan.groups(self.collective)

        def pattern(_: Dims, device: int) -> tuple[list[Piece], list[Piece]]:
            sources = [Piece(source, 0) for source, target in pairs if target == device]
            return sources, [Piece(target, 0) for source, target in pairs if source == device]

        return self.exchange(x, x.array.dims, 1, pattern)

    def exchange(self, x: Instruction, dims: Dims, piece_count: int, pattern: Pattern) -> Instruction:
        writer, shape = self.writer, x.array.with_dims(dims)
        if not shape.byte_size:
            return writer.b.full(shape, 0)
        name, link = writer.lowering.name(self.collective), writer.plan.links[self.collective]
        piece_bytes = x.array.byte_size // piece_count

        def recipe(device: int) -> Step:
            sources, targets = pattern(self._group(device), device)
            return steps.Exchange(name, link, piece_bytes, tuple(sources), tuple(targets))

        return writer.step(self.collective, recipe, [x], [shape])[0]
