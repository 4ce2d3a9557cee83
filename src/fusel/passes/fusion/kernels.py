"""Joins stages into kernels that run tile by tile.

Two groups of stages may be joined along the axes on which each tile of one needs only the same tile of the
other: the rows of a softmax, or the heads and queries of attention. They are, if the tiling model says that
keeping the values between them in cache is worth the axes that are lost.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache

from fusel.analysis.acyclic import AcyclicGraph
from fusel.hlo import ops
from fusel.hlo.module import Computation, Instruction, Module, post_order
from fusel.hlo.shape import TupleShape
from fusel.loops.lower import lower
from fusel.loops.members import ArrayKey, array_key, tiled_attributes
from fusel.passes.fusion.forms import Form, Forms
from fusel.passes.fusion.model import TilingModel
from fusel.passes.fusion.outline import Outlined, Outliner, Reasons, fusible_computations, install

_MOST_STAGES = 24
_TOLERANCE = 1.03  # A small stage saves nothing by joining, but stands between large ones that would.
_BLOWN_UP = 8
_CYCLE = "another kernel has to run between them"
_LOSES_AXES = "together they would have fewer axes to cut"
_SHARED_BYTES = 256 << 10  # Stages that only read the same array are joined from this size on.

_Link = tuple[Instruction, Instruction, ArrayKey]


def form_kernels(module: Module, model: TilingModel, reasons: Reasons) -> bool:
    outliner, forms = Outliner(), Forms(model)
    changes = [
        _KernelFormer(computation, forms).run(outliner, reasons)
        for computation in fusible_computations(module)
    ]
    return any(changes)


@dataclass(eq=False)
class _Group:
    node: Instruction  # Its first stage, which names it.
    stages: dict[Instruction, None]  # In the order of the form's members.
    arrays: dict[ArrayKey, int]  # With their numbers in the form.
    private: frozenset[int]  # Those that nothing else reads.
    form: Form
    time: float


class _KernelFormer:
    def __init__(self, computation: Computation, forms: Forms) -> None:
        self.computation = computation
        self.forms, self.model = forms, forms.model
        self.order = computation.post_order()
        self.stages = [x for x in self.order if x.op is ops.FUSION and not reason_not_to_join(x)]
        self.large: set[Instruction] = set()  # With those that have been joined.
        self.position = {x: number for number, x in enumerate(self.order)}
        self.readers: dict[Hashable, list[Instruction]] = {}
        self.returned = {array_key(computation.root)}
        self.refusals: dict[tuple[_Group, _Group, ArrayKey], str] = {}
        self.groups: dict[Instruction, _Group] = {}

    def run(self, outliner: Outliner, reasons: Reasons) -> bool:
        if len(self.stages) < 2:
            return False
        is_large = cache(lambda called: self.model.is_large(lower(called)))
        self.large.update(x for x in self.stages if is_large(x.called[0]))
        if not self.large:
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
        for tried in (urgent, links):
            for may_lose_axes in (False, False, True, True):
                tried = [link for link in tried if not self._follow(graph, link, may_lose_axes)]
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

    def _follow(self, graph: AcyclicGraph[Instruction], link: _Link, may_lose_axes: bool) -> bool:
        """Whether its ends are now in one group."""
        producer, consumer, key = link
        if producer not in self.large and consumer not in self.large:
            return False
        groups = self.groups
        first, second = (
            groups.get(producer) or self._alone(producer),
            groups.get(consumer) or self._alone(consumer),
        )
        attempt = first, second, key
        if first is second:
            return True
        earlier = self.refusals.get(attempt, _CYCLE)
        if earlier is _CYCLE or (earlier is _LOSES_AXES and may_lose_axes):
            if (refusal := self._try_join(graph, first, second, key, may_lose_axes)) is None:
                return True
            self.refusals[attempt] = refusal
        return False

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

    def _alone(self, stage: Instruction) -> _Group:
        arrays: dict[ArrayKey, int] = {}
        results, stages = _results(stage), {stage: None}
        numbers = tuple(
            [arrays.setdefault(key, len(arrays)) for key in (*map(array_key, stage.operands), *results)]
        )
        form = self.forms.single(lower(stage.called[0]), numbers)
        private = frozenset([arrays[key] for key in results if self._is_private(key, stages)])
        group = self.groups[stage] = _Group(
            stage, stages, arrays, private, form, self.forms.time(form, private)
        )
        return group

    def _links(self) -> Iterator[_Link]:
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
        arrays = dict(first.arrays)
        numbers = tuple([arrays.setdefault(key, len(arrays)) for key in second.arrays])
        form = self.forms.joined(first.form, second.form, numbers, arrays[link])
        if form.axis_count < self.model.fewest_axes:
            return "no axis divides both into matching tiles"
        loses_axes = form.axis_count < (second if second.time > first.time else first).form.axis_count
        if loses_axes and not may_lose_axes:
            return _LOSES_AXES
        stages = first.stages | second.stages
        passed = (key for key in first.arrays.keys() & second.arrays.keys() if key[0] in stages)
        private = first.private.union(
            [numbers[number] for number in second.private],
            [arrays[key] for key in passed if self._is_private(key, stages)],
        )
        time, apart = self.forms.time(form, private), first.time + second.time
        if time > (allowed := apart * (1 if loses_axes else _TOLERANCE)):
            # This join may be only a step toward never storing an array: it has more readers, or a small
            # stage stands between them.
            is_step = not loses_axes and link[0] in stages and second.time < first.time / _BLOWN_UP
            held = (key for key in first.arrays if key[0] in first.stages and (is_step or key == link))
            if time > allowed + max((self._holding_time(first, key) for key in held), default=0):
                return f"together they would take {time / apart:.2f} times as long"
        if not graph.contract(first.node, second.node):
            return _CYCLE
        self.large.update(stages)
        self.groups.update(dict.fromkeys(stages, _Group(first.node, stages, arrays, private, form, time)))
        return None

    def _holding_time(self, group: _Group, array: ArrayKey) -> float:
        """Of an array that the group makes from far smaller ones, as a table of all pairs is, and stores."""
        time = self.model.holding_time(_byte_size(array))
        if not time or array in self.returned or group.arrays[array] in group.private:
            return 0
        read = (key for stage in group.stages for key in map(array_key, stage.operands))
        is_blown_up = all(
            key[0] in group.stages or _byte_size(key) * _BLOWN_UP <= _byte_size(array) for key in read
        )
        return time if is_blown_up else 0

    def _is_private(self, key: ArrayKey, stages: dict[Instruction, None]) -> bool:
        return key not in self.returned and all(map(stages.__contains__, self.readers.get(key, ())))

    def _outline(self, outliner: Outliner, group: _Group) -> tuple[Outlined, list[Instruction]]:
        stages = sorted(group.stages, key=self.position.__getitem__)
        axes_of = {stage: member.axes for stage, member in zip(group.stages, group.form.members, strict=True)}

        def inner_operands(x: Instruction) -> list[Instruction]:
            return [operand for operand in x.operands if _maker(operand) in group.stages]

        results = [
            value
            for stage in reversed(stages)
            for value in (stage.users if len(stage.shape.leaves) > 1 else [stage])
            if group.arrays[array_key(value)] not in group.private
        ]
        members = post_order([*stages, *results], inner_operands)
        axes = [axes_of[member] for member in members if member in group.stages]
        return outliner.outline(members, results, tiled_attributes(axes)), members


_VIEWS = (ops.RESHAPE, ops.GET_TUPLE_ELEMENT)


def _results(stage: Instruction) -> list[ArrayKey]:
    return [(stage, number) for number in range(len(stage.shape.leaves))]


def _byte_size(key: ArrayKey) -> int:
    instruction, number = key
    shape = instruction.shape
    return (shape.elements[number] if isinstance(shape, TupleShape) else shape).byte_size


def _maker(x: Instruction) -> Instruction:
    while x.op in _VIEWS:
        x = x.operands[0]
    return x


def reason_not_to_join(fusion: Instruction) -> str | None:
    """Why a stage shares its tiles with no other, whichever that is."""
    views = [view for user in fusion.users if user.op in _VIEWS for view in (user, *user.users)]
    if not fusion.attrs.backend_config and lower(fusion.called[0]).overwritten:
        return f"{fusion.name} updates an array in place"
    if [each for each in (fusion, *views) if each.control_predecessors or each.control_successors]:
        return f"control edges order {fusion.name}"
    return None
