"""Orders each computation's instructions, so that arrays can be updated in place and die early."""

from collections import defaultdict
from collections.abc import Sequence

from fusel.analysis.acyclic import AcyclicGraph
from fusel.analysis.aliasing import Aliases, Value, is_view
from fusel.analysis.trip_count import noted_trip_count
from fusel.hlo import ops
from fusel.hlo.module import Computation, Donation, Instruction, post_order
from fusel.hlo.nesting import one_level_deeper
from fusel.hlo.ops.custom_calls import overwritten_operands
from fusel.planning.catalog import CatalogEntry, KernelCatalog

SMALL_BYTES = 512  # Arrays up to this size are as cheap to copy as to share, and may live in registers.
_USUAL_TRIPS, _MOST_REPEATS = 100, 10_000


class Schedule:
    """One computation in order, with the schedules of those that it runs."""

    @one_level_deeper
    def __init__(
        self,
        computation: Computation,
        catalog: KernelCatalog,
        repeats: float = 1,
        is_loop_body: bool = False,
        donations: Sequence[Donation] = (),
    ) -> None:
        self.computation = computation
        self.donations = donations
        self.aliases = aliases = Aliases(computation)
        self.parameters = [value for parameter in computation.parameters for value in aliases[parameter]]
        self.results = aliases[computation.root]
        self.kernels: dict[Instruction, CatalogEntry] = {}
        self.callees: dict[Instruction, list[Schedule]] = {}
        # The values whose memory a result takes over: a must for updates and loops, a wish for conditionals.
        self.takes_over: dict[Value, Value] = {}
        instructions = computation.post_order()
        for x in instructions:
            if x.op is ops.WHILE:
                self._add_loop(x, catalog, repeats)
            elif x.op is ops.CONDITIONAL:
                self._add_conditional(x, catalog, repeats)
            elif entry := catalog.find(x, repeats):
                self.kernels[x] = entry
                for result, operand in zip(aliases[x], entry.overwritten(), strict=False):
                    self.takes_over[result] = aliases[x.operands[operand]][0]
            elif x.op is ops.CUSTOM_CALL:
                for number, operand in overwritten_operands(x).items():
                    self.takes_over[aliases[x][number]] = aliases.read_by(x)[operand]
        self.order = self._order(instructions, is_loop_body)

    def origin(self, value: Value) -> Value:
        """The first of the values that pass one piece of memory down to this one."""
        while value in self.takes_over:
            value = self.takes_over[value]
        return value

    def _add_loop(self, loop: Instruction, catalog: KernelCatalog, repeats: float) -> None:
        repeats = min(repeats * (noted_trip_count(loop) or _USUAL_TRIPS), _MOST_REPEATS)
        condition, body = loop.called
        self.callees[loop] = [Schedule(condition, catalog, repeats), Schedule(body, catalog, repeats, True)]
        pairs = zip(self.aliases[loop], self.aliases.read_by(loop), strict=True)
        self.takes_over |= {result: initial for result, initial in pairs if result != initial}

    def _add_conditional(self, conditional: Instruction, catalog: KernelCatalog, repeats: float) -> None:
        """A large result wishes for the memory of an operand that some branch returns, updated or not."""
        branches = self.callees[conditional] = [
            Schedule(branch, catalog, repeats) for branch in conditional.called
        ]
        arguments = [self.aliases[operand] for operand in conditional.operands[1:]]
        taken: set[Value] = set()
        for branch, given in zip(branches, arguments, strict=True):
            outer = dict(zip(branch.parameters, given, strict=True))
            for result, returned in zip(self.aliases[conditional], branch.results, strict=True):
                source = outer.get(branch.origin(returned))
                if not source or source.shape.byte_size <= SMALL_BYTES or source in taken:
                    continue
                if result not in self.takes_over and all(values.count(source) <= 1 for values in arguments):
                    self.takes_over[result] = source
                    taken.add(source)

    def _order(self, instructions: Sequence[Instruction], is_loop_body: bool) -> list[Instruction]:
        """Depth first, but with the readers of an array before whatever wants its memory, if they can be."""
        claims = [(result.instruction, source) for result, source in self.takes_over.items()]
        if is_loop_body:
            pairs = zip(map(self.origin, self.results), self.parameters, strict=True)
            claims += [(new.instruction, old) for new, old in pairs if new.instruction is not old.instruction]
        claims = [(claimant, value) for claimant, value in claims if value.shape.byte_size > SMALL_BYTES]
        for parameter, result in self.donations:
            old = self.parameters[parameter]
            if result is not None and (new := self.origin(self.results[result])) != old:
                claims += [(new.instruction, old)] if new.instruction.operands else []
        graph = AcyclicGraph(instructions, lambda x: x.predecessors)
        if claims:
            readers: dict[Value, list[Instruction]] = defaultdict(list)
            for x in instructions:
                for value in () if is_view(x) else self.aliases.read_by(x):
                    readers[value].append(x)
            for claimant, value in claims:
                for reader in readers[value]:
                    if reader is not claimant:
                        graph.add_edge(reader, claimant)
        effects = [x for x in instructions if not x.users and x is not self.computation.root]
        return post_order([*effects, self.computation.root], graph.predecessors)
