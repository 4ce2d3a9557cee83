"""HLO computations as graphs of a page."""

from collections.abc import Sequence
from pathlib import PurePath

from fusel.hlo import ops
from fusel.hlo.attributes import Literal, Parameter
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.places import FileNames, shown_frames
from fusel.hlo.text.attributes import print_attributes
from fusel.hlo.text.literals import print_literal
from fusel.report.page import Address, Cell, Fact, Folded, Graph, Node, Page, Text, shortened

_MOST_SHOWN_ELEMENTS = 32


class HloGraphs:
    """Adds a graph for each of a module's `computations` to a page, and knows where each instruction went.

    A fusion with several results is one node, together with the get-tuple-elements that take it apart.
    """

    def __init__(
        self,
        page: Page,
        module: Module,
        computations: Sequence[Computation] | None = None,
        prefix: str = "",
        names: FileNames | None = None,
    ) -> None:
        self._page = page
        self._path = PurePath(module.path).name if module.path[:1] != "<" else ""
        cited = {x.metadata for each in module.computations() for x in each.instructions if x.metadata}
        self._names = names or FileNames(place.path for metadata in cited for place in metadata.frames)
        self.addresses: dict[Instruction, Address] = {}
        self.numbers = {
            computation: page.add(Graph(prefix + computation.name))
            for computation in computations or module.computations()[::-1]
        }
        for computation in self.numbers:
            self._place(computation)
        for x, (graph, number) in self.addresses.items():
            if not is_fusion_result(x):
                page.graphs[graph].nodes.append(self._describe(x))
                assert len(page.graphs[graph].nodes) == number + 1

    def node(self, x: Instruction) -> Node:
        graph, number = self.addresses[x]
        return self._page.graphs[graph].nodes[number]

    def _place(self, computation: Computation) -> None:
        graph, count = self.numbers[computation], 0
        for x in computation.post_order():
            if is_fusion_result(x):
                self.addresses[x] = self.addresses[x.operands[0]]
            else:
                self.addresses[x] = graph, count
                count += 1
        self._page.graphs[graph].focus = self.addresses[computation.root][1]

    def _describe(self, x: Instruction) -> Node:
        return Node(
            x.name,
            shortened(x.attrs.custom_call_target) if x.op is ops.CUSTOM_CALL else x.op.name,
            shortened(str(x.shape)),
            [self.addresses[operand][1] for operand in x.operands],
            source=self._source(x),
            facts=self._facts(x),
            controls=[self.addresses[before][1] for before in x.control_predecessors],
        )

    def _source(self, x: Instruction) -> str:
        """The user's own line, or else that of the program's text."""
        if x.metadata and x.metadata.source_file:
            return self._names.cite(x.metadata.place)
        return f"{self._path}:{x.line}" if x.line and self._path else ""

    def _facts(self, x: Instruction) -> list[Fact]:
        facts: list[Fact] = []
        if isinstance(x.attrs, Literal):
            if x.attrs.value.size <= _MOST_SHOWN_ELEMENTS and all(x.attrs.value.shape):
                facts.append(("Value", [print_literal(x.attrs.value)]))
        elif isinstance(x.attrs, Parameter):
            facts.append(("Position", [str(x.attrs.number)]))
        elif x.op is ops.FUSION and x.called[0] not in self.numbers:
            return facts
        elif x.attrs is not None and (written := print_attributes(x.attrs)):
            facts.append(("Attributes", [shortened(f"{key}={value}") for key, value in written.items()]))
        if x.called:
            facts.append(("Calls", list(map(self._callee, x.called))))
        if x.metadata and x.metadata.op_name:
            facts.append(("Made by", [shortened(x.metadata.op_name)]))
        if x.metadata and len(frames := list(map(self._names.cite, shown_frames(x.metadata)))) > 1:
            facts.append(("Call stack", [Folded(f"{len(frames)} frames, the innermost first", frames)]))
        return facts

    def _callee(self, computation: Computation) -> Cell:
        if computation in self.numbers:
            return Text(computation.name, self.addresses[computation.root])
        return f"{computation.name}, which ends in {computation.root.op.name}"


def is_fusion_result(x: Instruction) -> bool:
    return x.op is ops.GET_TUPLE_ELEMENT and x.operands[0].op is ops.FUSION
