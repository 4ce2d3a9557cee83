"""The HLO graph: instructions, computations and modules.

Operand, user and control edges are kept consistent by the methods here; change them in no other way.
Every collection keeps its order, so that nothing printed or emitted depends on addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, cast

from typing_extensions import TypeVar

from fusel.errors import VerifyError
from fusel.hlo.attributes import CustomCall, Parameter
from fusel.hlo.dtype import Array
from fusel.hlo.shape import AnyShape, Shape

if TYPE_CHECKING:
    from fusel.hlo.ops.definition import OpDef

Attrs = TypeVar("Attrs", default=Any)
Node = TypeVar("Node")


class Place(NamedTuple):
    path: str
    line: int


@dataclass(frozen=True, slots=True)
class Metadata:
    """Where an instruction came from in the user's program."""

    op_name: str = ""
    source_file: str = ""
    source_line: int = 0
    stack: tuple[Place, ...] = field(
        default=(), compare=False
    )  # Innermost first, if there is more than that.

    @property
    def place(self) -> Place | None:
        return Place(self.source_file, self.source_line) if self.source_file else None

    @property
    def frames(self) -> tuple[Place, ...]:
        return self.stack or ((place,) if (place := self.place) else ())


class Instruction(Generic[Attrs]):
    """One operation and its result. Names are hints: the printer makes them unique."""

    __slots__ = (
        "attrs",
        "called",
        "control_predecessors",
        "control_successors",
        "line",
        "metadata",
        "name",
        "op",
        "operands",
        "shape",
        "sharding",
        "users",
    )
    __match_args__ = ("op", "operands")

    def __init__(
        self,
        op: OpDef[Attrs],
        shape: AnyShape,
        operands: Sequence[Instruction] = (),
        attrs: Attrs | None = None,
        called: Sequence[Computation] = (),
        name: str = "",
        metadata: Metadata | None = None,
    ) -> None:
        self.op = op
        self.shape = shape
        self.operands = tuple(operands)
        self.attrs: Attrs = attrs  # type: ignore[assignment]  # None only where the operation has none.
        self.called = tuple(called)
        self.name = name or op.name
        self.metadata = metadata
        self.sharding: str | None = None  # As written in the text.
        self.line = 0  # Of the text that its module was read from, if that is known.
        self.users: dict[Instruction, None] = {}
        self.control_predecessors: tuple[Instruction, ...] = ()
        self.control_successors: tuple[Instruction, ...] = ()

    @property
    def array(self) -> Shape:
        """The shape, where it has to be an array's."""
        shape = self.shape
        if not isinstance(shape, Shape):
            raise VerifyError(f"{self.name} is the tuple {shape}, where an array is needed")
        return shape

    @property
    def predecessors(self) -> tuple[Instruction, ...]:
        return self.operands + self.control_predecessors

    @property
    def has_effect(self) -> bool:
        """Whether this must run exactly as often as written, even if its result is unused."""
        return self.has_own_effect or (bool(self.called) and any(callee.has_effect for callee in self.called))

    @property
    def has_own_effect(self) -> bool:
        return self.op.has_effect or (
            isinstance(self.attrs, CustomCall) and self.attrs.custom_call_has_side_effect
        )

    def set_operands(self, operands: Iterable[Instruction]) -> None:
        for operand in self.operands:
            operand.users.pop(self, None)
        self.operands = tuple(operands)
        for operand in self.operands:
            operand.users[self] = None

    def run_after(self, predecessor: Instruction) -> None:
        """Add a control edge."""
        if predecessor is not self and predecessor not in self.control_predecessors:
            self.control_predecessors += (predecessor,)
            predecessor.control_successors += (self,)

    def drop_control_edge(self, predecessor: Instruction) -> None:
        self.control_predecessors = tuple(p for p in self.control_predecessors if p is not predecessor)
        predecessor.control_successors = tuple(s for s in predecessor.control_successors if s is not self)

    def clone(self, operands: Sequence[Instruction]) -> Instruction[Attrs]:
        """The same operation on other operands, in no computation yet and without control edges."""
        twin = Instruction(self.op, self.shape, operands, self.attrs, self.called, self.name, self.metadata)
        twin.sharding, twin.line = self.sharding, self.line
        return twin

    def __repr__(self) -> str:
        return f"{self.name} = {self.shape} {self.op.name}({', '.join(o.name for o in self.operands)})"


class Computation:
    """A function: a graph of instructions with numbered parameters and one root."""

    root: Instruction

    def __init__(self, name: str) -> None:
        self.name = name
        self.instructions: dict[Instruction, None] = {}  # In no promised order; see `post_order`.
        self._parameters: dict[int, Instruction[Parameter]] = {}

    @property
    def parameters(self) -> list[Instruction[Parameter]]:
        return [self._parameters[number] for number in sorted(self._parameters)]

    @property
    def has_effect(self) -> bool:
        reached = post_order([self], Computation.callees)
        return any(x.has_own_effect for computation in reached for x in computation.instructions)

    def add(self, instruction: Instruction[Attrs]) -> Instruction[Attrs]:
        self.instructions[instruction] = None
        for operand in instruction.operands:
            operand.users[instruction] = None
        if isinstance(instruction.attrs, Parameter):
            self._parameters[instruction.attrs.number] = cast("Instruction[Parameter]", instruction)
        return instruction

    def remove(self, instruction: Instruction) -> None:
        """Delete an unused instruction. What it ordered by control edges stays ordered."""
        assert not instruction.users and instruction is not self.root, instruction
        before = instruction.control_predecessors
        for successor in instruction.control_successors:
            successor.drop_control_edge(instruction)
            for predecessor in before + instruction.operands:
                successor.run_after(predecessor)
        for predecessor in before:
            instruction.drop_control_edge(predecessor)
        for operand in instruction.operands:
            operand.users.pop(instruction, None)
        instruction.operands = ()
        del self.instructions[instruction]
        attrs = instruction.attrs
        if isinstance(attrs, Parameter) and self._parameters.get(attrs.number) is instruction:
            del self._parameters[attrs.number]

    def replace_uses(self, old: Instruction, new: Instruction) -> None:
        """Make the root and every user of `old`, but for `new` itself, use `new`."""
        for user in list(old.users):
            if user is not new:
                user.operands = tuple([new if operand is old else operand for operand in user.operands])
                del old.users[user]
                new.users[user] = None
        if self.root is old:
            self.root = new

    def post_order(self) -> list[Instruction]:
        """Every instruction, dead ones too, each after its operands and control predecessors."""
        return list(self._in_order())

    def _in_order(self) -> dict[Instruction, None]:
        """Most are in their places already, so only the others are searched from."""
        order: dict[Instruction, None] = {}
        entered: set[Instruction] = set()  # So that it ends even on a cycle, which the verifier then finds.
        for x in self.instructions:
            for operand in x.operands:
                if operand not in order:
                    break
            else:
                if not x.control_predecessors:
                    order[x] = None
                    continue
            entered.add(x)
            stack = [(x, iter(x.predecessors))]
            while stack:
                for earlier in stack[-1][1]:
                    if earlier not in order and earlier not in entered:
                        entered.add(earlier)
                        stack.append((earlier, iter(earlier.operands + earlier.control_predecessors)))
                        break
                else:
                    order[stack.pop()[0]] = None
        return order

    def clone(self) -> Computation:
        """A copy of this graph that shares the computations it calls."""
        twin = Computation(self.name)
        twins: dict[Instruction, Instruction] = {}
        for instruction in self.post_order():
            twins[instruction] = twin.add(instruction.clone([twins[o] for o in instruction.operands]))
            for predecessor in instruction.control_predecessors:
                twins[instruction].run_after(twins[predecessor])
        twin.root = twins[self.root]
        return twin

    def sort(self) -> None:
        """Store the instructions in `post_order`, which is then quick."""
        order = self._in_order()
        self.instructions.clear()
        self.instructions.update(order)

    def callees(self) -> Iterator[Computation]:
        return iter([callee for x in self.instructions if x.called for callee in x.called])

    def __repr__(self) -> str:
        return f"<computation {self.name}>"


class Donation(NamedTuple):
    """A caller may give up an argument, so that a result is written over it. Both count leaves."""

    parameter: int
    result: int | None = None  # None where any result will do.


@dataclass(eq=False)
class Module:
    """A whole program: the entry computation and all that it calls."""

    name: str
    entry: Computation
    header: dict[str, str] = field(default_factory=dict)  # Attributes of the first line, as written.
    path: str = ""  # Where it was read from.
    weights: tuple[Array, ...] = ()  # The values of its `weight` instructions, which no pass may look at.
    unprepared_weights: frozenset[int] = frozenset()  # Those of them that no prologue may read.
    fixed_parameters: frozenset[int] = frozenset()  # Those that a front end passes unchanged on every call.
    # Those whose arrays never change, though the next call may bring others. A backend may make them fixed.
    immutable_parameters: frozenset[int] = frozenset()
    donations: tuple[Donation, ...] = ()

    def computations(self) -> list[Computation]:
        """Every computation that the entry reaches, callees first."""
        return post_order([self.entry], Computation.callees)

    def clone(self) -> Module:
        twins: dict[Computation, Computation] = {}
        for computation in self.computations():
            twins[computation] = computation.clone()
            for instruction in twins[computation].instructions:
                instruction.called = tuple(twins[callee] for callee in instruction.called)
        return replace(self, entry=twins[self.entry], header=dict(self.header))

    def __str__(self) -> str:
        from fusel.hlo.text.printer import print_module

        return print_module(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """As text, since `copy` and `pickle` would duplicate the opcodes and recurse along chains."""
        from fusel.hlo.text.parser import parse_hlo

        return parse_hlo, (str(self),)


def remove_if_dead(computation: Computation, instruction: Instruction) -> bool:
    """Remove an instruction that nothing needs, and then whatever only it needed."""
    removed = False
    candidates = [instruction]
    while candidates:
        candidate = candidates.pop()
        if candidate.users or candidate is computation.root or isinstance(candidate.attrs, Parameter):
            continue
        if candidate in computation.instructions and not candidate.has_effect:
            candidates += candidate.operands
            computation.remove(candidate)
            removed = True
    return removed


def post_order(
    starts: Iterable[Node],
    predecessors: Callable[[Node], Iterable[Node]],
    on_cycle: Callable[[list[Node]], None] | None = None,
) -> list[Node]:
    """The nodes that `starts` reach, each after its predecessors unless they close a cycle; no recursion."""
    order: list[Node] = []
    is_done: dict[Node, bool] = {}
    for start in starts:
        if start in is_done:
            continue
        is_done[start] = False
        stack = [(start, iter(predecessors(start)))]
        while stack:
            node, pending = stack[-1]
            for predecessor in pending:
                if predecessor not in is_done:
                    if earlier := predecessors(predecessor):
                        is_done[predecessor] = False
                        stack.append((predecessor, iter(earlier)))
                        break
                    is_done[predecessor] = True
                    order.append(predecessor)
                elif on_cycle and not is_done[predecessor]:
                    trail = [entry for entry, _ in stack]
                    on_cycle([predecessor, *reversed(trail[trail.index(predecessor) :])])
            else:
                stack.pop()
                is_done[node] = True
                order.append(node)
    return order
