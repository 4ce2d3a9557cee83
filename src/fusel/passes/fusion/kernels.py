"""Joins stages into kernels that run tile by tile.

Two groups of stages may be joined along the axes on which each tile of one needs only the same tile of the
other: the rows of a softmax, or the heads and queries of attention. They are, if the tiling model says that
keeping the values between them in cache is worth the axes that are lost.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from fusel.analysis.acyclic import AcyclicGraph
from fusel.hlo import ops
from fusel.hlo.module import Computation, Instruction, Module, post_order
from fusel.hlo.shape import TupleShape
from fusel.loops.lower import lower
from fusel.loops.members import ArrayKey, Member, array_key, as_member, tiled_attributes
from fusel.passes.fusion.model import TilingModel
from fusel.passes.fusion.outline import Outlined, Outliner, Reasons, fusible_computations, install

_MOST_STAGES = 24
_TOLERANCE = 1.03  # A small stage saves nothing by joining, but stands between large ones that would.
_BLOWN_UP = 8
_CYCLE = "another kernel has to run between them"
_SHARED_BYTES = 256 << 10  # Stages that only read the same array are joined from this size on.


def form_kernels(module: Module, model: TilingModel, reasons: Reasons) -> bool:
    outliner = Outliner()
    changes = [
        _KernelFormer(computation, model).run(outliner, reasons)
        for computation in fusible_computations(module)
    ]
    return any(changes)


@dataclass(eq=False)
class _Group:
    stages: dict[Instruction, Member]  # The first names the group in the graph.
    time: float

    @property
    def node(self) -> Instruction:
        return next(iter(self.stages))


class _KernelFormer:
    def __init__(self, computation: Computation, model: TilingModel) -> None:
        self.computation = computation
        self.model = model
        self.order = computation.post_order()
        self.stages = [x for x in self.order if _may_join(x)]
        self.position = {x: number for number, x in enumerate(self.order)}
        self.readers: dict[Hashable, list[Instruction]] = {}
        self.returned = {array_key(computation.root)}
        self.refusals: dict[tuple[_Group, _Group, ArrayKey], str] = {}
        self.groups: dict[Instruction, _Group] = {}

    def run(self, outliner: Outliner, reasons: Reasons) -> bool:
        if len(self.stages) < 2 or not any(map(self._is_large, self.stages)):
            return False
        for x in self.order:
            for operand in x.operands if x.op not in _VIEWS else ():
                self.readers.setdefault(array_key(operand), []).append(x)
        makers = {x: x if x.op not in _VIEWS else _maker(x) for x in self.order}
        graph = AcyclicGraph(
            [x for x in self.order if makers[x] is x], lambda x: map(makers.__getitem__, x.predecessors)
        )
        links = sorted(self._links(), key=lambda link: -_byte_size(link[2]))
        # Joins that cost no axis come first. A join refused for a path around it may fit once that is joined.
        # Arrays that are worth memory go before all others, whose joins might cost the axes that theirs need.
        urgent = [
            link for link in links if self.model.holding_time(_byte_size(link[2])) and link[2][0] is link[0]
        ]
        for tried, may_lose_axes in itertools.product((urgent, links), (False, False, True, True)):
            for producer, consumer, key in tried:
                if self._is_in_large_group(producer) or self._is_in_large_group(consumer):
                    attempt = first, second, _ = self._group(producer), self._group(consumer), key
                    if first is not second and self.refusals.get(attempt, _CYCLE) is _CYCLE:
                        refusal = self._try_join(graph, first, second, key, may_lose_axes)
                        self.refusals |= {attempt: refusal} if refusal else {}
        joined = [group for group in dict.fromkeys(self.groups.values()) if len(group.stages) > 1]
        outlined = [self._outline(outliner, group) for group in joined]
        self._explain(
            {group: each.fusion for group, (each, _) in zip(joined, outlined, strict=True)}, reasons
        )
        absorbed = {member for _, members in outlined for member in members}
        install(
            self.computation,
            [fusion for fusion, _ in outlined],
            [x for x in reversed(self.order) if x in absorbed],
        )
        return bool(joined)

    def _explain(self, fusions: dict[_Group, Instruction], reasons: Reasons) -> None:
        for group, fusion in fusions.items():
            reasons[fusion] = [line for stage in group.stages for line in reasons.pop(stage, ())]
        by_pair = {
            (first, second): refusal for (first, second, _), refusal in reversed(self.refusals.items())
        }
        for (first, second), refusal in reversed(by_pair.items()):
            if self.groups[first.node] is first and self.groups[second.node] is second:
                line = f"not joined with {fusions.get(second, second.node).name}: {refusal}"
                reasons.setdefault(fusions.get(first, first.node), []).append(line)

    def _is_large(self, stage: Instruction) -> bool:
        return self.model.is_large(lower(stage.called[0]))

    def _group(self, stage: Instruction) -> _Group:
        if stage not in self.groups:
            member = as_member(stage, self.model.axes(lower(stage.called[0])))
            self.groups[stage] = _Group({stage: member}, self._time({stage: member}))
        return self.groups[stage]

    def _links(self) -> Iterator[tuple[Instruction, Instruction, ArrayKey]]:
        """Pairs of stages with an array that both touch."""
        joinable = set(self.stages)
        for stage in self.stages:
            for key in dict.fromkeys(map(array_key, stage.operands)):
                if key[0] in joinable:
                    yield key[0], stage, key
        for stage in self.stages:
            for operand in stage.operands:
                if operand.shape.byte_size >= _SHARED_BYTES:
                    readers = self.readers[array_key(operand)]
                    for sibling in readers[: readers.index(stage)][-2:]:
                        if sibling in joinable:
                            yield sibling, stage, array_key(operand)

    def _is_in_large_group(self, stage: Instruction) -> bool:
        return self._is_large(stage) or (stage in self.groups and len(self.groups[stage].stages) > 1)

    def _try_join(
        self,
        graph: AcyclicGraph[Instruction],
        first: _Group,
        second: _Group,
        link: ArrayKey,
        may_lose_axes: bool,
    ) -> str | None:
        """The reason, if the two cannot be joined as they are."""
        if len(first.stages) + len(second.stages) > _MOST_STAGES:
            return "the kernel would have too many stages"
        pairs = self._shared_axes(first, second, link)
        if len(pairs) < self.model.fewest_axes:
            return "no axis divides both into matching tiles"
        heavier = max(first, second, key=lambda group: group.time)
        loses_axes = len(pairs) < len(heavier.stages[heavier.node].axes)
        if loses_axes and not may_lose_axes:
            return None
        stages = {
            stage: replace(member, axes=tuple(member.axes[pair[side]] for pair in pairs))
            for side, group in enumerate((first, second))
            for stage, member in group.stages.items()
        }
        time, apart = self._time(stages), first.time + second.time
        # This join may be only a step toward never storing an array: it has more readers, or a small stage
        # stands between them.
        is_step = not loses_axes and link[0] in stages and second.time < first.time / _BLOWN_UP
        held = [(stage, n) for stage in first.stages for n in range(len(stage.shape.leaves))]
        spared = max((self._holding_time(first, key) for key in held if is_step or key == link), default=0)
        if time > apart * (1 if loses_axes else _TOLERANCE) + spared:
            return f"together they would take {time / apart:.2f} times as long"
        if not graph.contract(first.node, second.node):
            return _CYCLE
        self.groups.update(dict.fromkeys(stages, _Group(stages, time)))
        return None

    def _holding_time(self, group: _Group, array: ArrayKey) -> float:
        """Of an array that the group makes from far smaller ones, as a table of all pairs is, and stores."""
        time = self.model.holding_time(_byte_size(array))
        if not time or array in self.returned or array in self._private(group.stages):
            return 0
        read = (key for stage in group.stages for key in map(array_key, stage.operands))
        is_blown_up = all(
            key[0] in group.stages or _byte_size(key) * _BLOWN_UP <= _byte_size(array) for key in read
        )
        return time if is_blown_up else 0

    def _shared_axes(self, first: _Group, second: _Group, link: ArrayKey) -> list[tuple[int, int]]:
        """The pairs of tile axes that divide alike the link and every array passed between the groups."""
        touched = [
            {key for member in group.stages.values() for key, _ in member.arrays()}
            for group in (first, second)
        ]
        made = {
            key for group in (first, second) for member in group.stages.values() for key in member.results
        }
        keys = [link, *(touched[0] & touched[1] & made)]
        partitions = [self._partitions(group, keys) for group in (first, second)]
        return [
            (i, j)
            for (i, x), (j, y) in itertools.product(*map(enumerate, partitions))
            if x == y and all(len(ways) == 1 and None not in ways for ways in x)
        ]

    def _partitions(self, group: _Group, keys: Sequence[Hashable]) -> list[list[set[tuple[int, int] | None]]]:
        """For each tile axis and each array, the strides and extents by which the stages divide it."""
        members = list(group.stages.values())
        found: list[list[set[tuple[int, int] | None]]] = [[set() for _ in keys] for _ in members[0].axes]
        for member in members:
            digits = self.model.digits(member.lowered)
            for key, buffer in member.arrays():
                for number in (number for number, wanted in enumerate(keys) if wanted == key):
                    for ways, axis in zip(found, member.axes, strict=True):
                        stride = digits.get((buffer, axis))
                        ways[number].add((stride, member.lowered.stage.axes[axis].extent) if stride else None)
        return found

    def _private(self, stages: dict[Instruction, Member]) -> set[Hashable]:
        results = (key for member in stages.values() for key in member.results)
        return {
            key
            for key in results
            if key not in self.returned and stages.keys() >= {*self.readers.get(key, ())}
        }

    def _time(self, stages: dict[Instruction, Member]) -> float:
        return self.model.time(list(stages.values()), self._private(stages))

    def _outline(self, outliner: Outliner, group: _Group) -> tuple[Outlined, list[Instruction]]:
        stages, private = sorted(group.stages, key=self.position.__getitem__), self._private(group.stages)

        def inner_operands(x: Instruction) -> list[Instruction]:
            return [operand for operand in x.operands if _maker(operand) in group.stages]

        results = [
            value
            for stage in reversed(stages)
            for value in (stage.users if len(stage.shape.leaves) > 1 else [stage])
            if array_key(value) not in private
        ]
        members = post_order([*stages, *results], inner_operands)
        axes = [group.stages[member].axes for member in members if member in group.stages]
        return outliner.outline(members, results, tiled_attributes(axes)), members


_VIEWS = (ops.RESHAPE, ops.GET_TUPLE_ELEMENT)


def _byte_size(key: ArrayKey) -> int:
    instruction, number = key
    shape = instruction.shape
    return (shape.elements[number] if isinstance(shape, TupleShape) else shape).byte_size


def _maker(x: Instruction) -> Instruction:
    while x.op in _VIEWS:
        x = x.operands[0]
    return x


def _may_join(x: Instruction) -> bool:
    return x.op is ops.FUSION and not reason_not_to_join(x)


def reason_not_to_join(fusion: Instruction) -> str | None:
    """Why a stage shares its tiles with no other, whichever that is."""
    views = (view for user in fusion.users if user.op in _VIEWS for view in (user, *user.users))
    is_stage = not any(x.op is ops.FUSION for x in fusion.called[0].instructions)
    if is_stage and lower(fusion.called[0]).overwritten:
        return f"{fusion.name} updates an array in place"
    if any(each.control_predecessors or each.control_successors for each in (fusion, *views)):
        return f"control edges order {fusion.name}"
    return None
