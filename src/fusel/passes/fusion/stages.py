"""Forms stages: decides which values are stored, and which are computed where they are used.

Instructions are visited users first, so each knows every stage and index at which it is needed. It is inlined
if computing it that often is cheaper than storing it. Otherwise it ends a stage of its own or, when the first
stage to need it passes over it exactly once, is stored by that one on the way.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from fusel.analysis.prefix_scans import is_prefix_scan
from fusel.hlo import ops
from fusel.hlo.attributes import Fusion
from fusel.hlo.layers import common_values, layer_calls
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.shape import Shape
from fusel.index.expr import Index, Variable
from fusel.loops.elementwise import computation_cost, elementwise_cost
from fusel.loops.integers import FOLDED_OPS
from fusel.loops.lower import point_index
from fusel.loops.machine import Machine
from fusel.loops.roots import can_end_stage, is_reduction, overwritten_count
from fusel.loops.semantics import Request, is_function_of_index, reduced_extents
from fusel.passes.columns import is_joined_for_columns
from fusel.passes.fusion.outline import Outlined, Outliner, Reasons, fusible_computations, install
from fusel.passes.fusion.planar import Layouts
from fusel.passes.fusion.questions import Questions

# Costs are instructions for a vector of elements.
_STAGE_OVERHEAD = 4  # In elements times instructions.
_WORTH_STORING = 12  # A value this costly that has several users will be stored, so they only load it.
_MOST_COPIED = 64  # Instructions that inlining may add to the code.
_ELEMENTS_PER_COPIED = 1000  # And one more for every so many elements that are then not stored.
_LARGEST_STAGE = 800
_MOST_DIVISIONS = 16  # Alternating reshapes and transposes would multiply them without end.
_MOST_PIECES = 4  # Of a concatenation whose users' code is repeated for each piece.
_CUT_ELEMENTS, _CUT_RUN = 4096, 16
_FREE = (
    ops.BROADCAST,
    ops.RESHAPE,
    ops.TRANSPOSE,
    ops.SLICE,
    ops.REVERSE,
    ops.DYNAMIC_SLICE,
    ops.CONSTANT,
    ops.COPY,
)
_NO_VARIABLES: frozenset[Variable] = frozenset()
_PRODUCTS = (ops.DOT, ops.CONVOLUTION)
_FORMULAS = (ops.IOTA, ops.CONSTANT, ops.BROADCAST, ops.RESHAPE, *FOLDED_OPS)


def form_stages(module: Module, machine: Machine, reasons: Reasons) -> bool:
    """Afterwards every array comes from a fusion or a routine, and a reshape only renames its bytes."""
    outliner, questions, layers = Outliner(), Questions(), layer_calls(module.entry)
    for computation in fusible_computations(module):
        _StageFormer(computation, machine, questions, layers.get(computation, ())).run(outliner, reasons)
    return True


@dataclass(eq=False)
class _Stage:
    position: int
    reason: str
    members: list[Instruction]  # Users first.
    results: list[Instruction]
    axes: tuple[Variable, ...] = ()  # Those of several trips.
    point: Index | None = None  # Where a side result would be computed.
    size: float = 0  # In instructions.
    reads: set[Instruction] = field(default_factory=set)
    uses: dict[tuple[Index, "_Piece"], "_Use"] = field(default_factory=dict)


_Piece = tuple[Instruction, ...]  # The operands of concatenations that a part of a stage's loops is in.


@dataclass(eq=False, slots=True)
class _Use:
    """A place at which values are needed. Equal ones are one object."""

    stage: _Stage
    index: Index
    piece: _Piece
    divisions: int
    hoisted_count: float  # The most evaluations of what is hoisted out of the stage's inner loops.


class _StageFormer:
    def __init__(
        self, computation: Computation, machine: Machine, questions: Questions, layers: Sequence[Instruction]
    ) -> None:
        """`layers` are the calls of those that share the computation."""
        self.machine = machine
        self.computation = computation
        self.order = computation.post_order()
        self.position = {instruction: number for number, instruction in enumerate(self.order)}
        self.own_cost = {x: _own_cost(x) for x in self.order if _may_inline(x)}  # Of one element.
        self.inlinable = self.own_cost.keys()
        self.cost: dict[Instruction, float] = {}  # With all that is likely to be inlined into it.
        self.read_bytes: dict[Instruction, int] = {}  # The widest stored element that each one is made from.
        self.formulas: set[Instruction] = set()  # Integers that fold into index expressions.
        self.deadline: dict[Instruction, int] = {}  # When an array that it would read has been overwritten.
        self.overwritten: dict[Instruction, int] = {}
        self.uses: dict[Instruction, dict[_Use, float]] = {x: {} for x in self.order}
        self.needed_whole = {computation.root: len(self.order)}  # From this position on.
        self.stages: list[_Stage] = []
        self.stage_of: dict[Instruction, _Stage] = {}
        self.absorbed: list[Instruction] = []
        self.questions = questions
        self.layer_count, self.common = len(layers), common_values(layers)  # Stored, those serve every layer.
        self.layouts = Layouts(computation)

    def run(self, outliner: Outliner, reasons: Reasons) -> None:
        for x in self.inlinable:
            self._look_upstream(x)
        for x in reversed(self.order):
            self._place(x)
        fusions = [self._outline(outliner, stage) for stage in self.stages]
        for stage, outlined in zip(self.stages, fusions, strict=True):
            reasons[outlined.fusion] = [f"{stage.results[0].name} is stored: {stage.reason}"]
            stage.uses.clear()  # Which spares the cycle collector.
        install(self.computation, fusions[::-1], self.absorbed)

    def _outline(self, outliner: Outliner, stage: _Stage) -> Outlined:
        main, *others = stage.members  # Only the first can update in place.
        operands = [*main.operands[overwritten_count(main) :], *[o for x in others for o in x.operands]]
        known = stage.reads.union(stage.members)
        unread = [o for o in dict.fromkeys(operands) if o not in known]
        kind = "kLoop" if stage.point is not None and not is_reduction(main) else "kInput"
        return outliner.outline(stage.members[::-1], stage.results, Fusion(kind), unread)

    def _look_upstream(self, x: Instruction) -> None:
        if x.array.dtype.is_integer and x.op in _FORMULAS and self.formulas.issuperset(x.operands):
            self.formulas |= (
                {x} if all(self.cost[operand] <= _WORTH_STORING for operand in x.operands) else set()
            )
        machine, costs = self.machine, self.cost
        cost, deadline, read_bytes = self.own_cost[x], len(self.order), 0
        repeats = math.prod(reduced_extents(x)) if x.called else 1
        for operand in dict.fromkeys(x.operands):
            is_shared = len(operand.users) > 1
            if operand in costs:
                is_stored = is_shared and costs[operand] > _WORTH_STORING
                cost += repeats * (machine.load_instructions if is_stored else costs[operand])
                read_bytes, deadline = (
                    max(read_bytes, self.read_bytes[operand]),
                    min(deadline, self.deadline[operand]),
                )
            else:
                cost += repeats * machine.load_instructions
                read_bytes = max(read_bytes, operand.array.dtype.byte_size)
            if is_shared:
                deadline = min(deadline, self._overwritten_at(operand))
        if x.op is ops.BROADCAST:  # What is broadcast is either stored or hoisted, however costly it is.
            cost, read_bytes = min(cost, machine.load_instructions / 2), 0
        costs[x], self.deadline[x], self.read_bytes[x] = cost, deadline, read_bytes

    def _overwritten_at(self, x: Instruction) -> int:
        """The position of the first user that needs the memory of `x` for its own result."""
        if len(x.users) < 2:
            return len(self.order)
        if x not in self.overwritten:
            updaters = [user for user in x.users if x in user.operands[: overwritten_count(user)]]
            carriers = (outer for user in x.users if user.op is ops.TUPLE for outer in user.users)
            updaters += (outer for outer in carriers if outer.op in (ops.WHILE, ops.CONDITIONAL))
            self.overwritten[x] = min(map(self.position.__getitem__, updaters), default=len(self.order))
        return self.overwritten[x]

    def _place(self, x: Instruction) -> None:
        uses, is_needed_whole = self.uses[x], x in self.needed_whole
        if not (uses or is_needed_whole or _is_ordered(x) or x.op is ops.PARAMETER or x.has_effect):
            self.absorbed.append(x)  # All of it is sliced or padded away, or else all that was made from it.
            return
        if x in self.inlinable and x.op in (ops.CONSTANT, ops.RESHAPE):
            self.absorbed.append(x)
            self._inline(x)
            if is_needed_whole:  # It stays as well, which costs nothing.
                self._need_whole(x.operands, self.needed_whole[x])
            return
        if x not in self.inlinable and (x.op in (ops.CONSTANT, ops.RESHAPE) or not _is_computed(x)):
            self._need_whole(x.operands, self.position[x])
            return
        self.absorbed.append(x)
        reason = self._reason_to_store(x)
        if reason is None:
            self._inline(x)
            return
        if not is_needed_whole:
            widths = ((use.index[-1].high - use.index[-1].low + 1, count) for use, count in uses.items())
            x.shape = self.layouts.choose(x, widths) or x.shape
        if host := self._host(x):
            self.uses[x] = {use: count for use, count in uses.items() if use.stage is host}
            self._inline(x)
            host.results.append(x)
        else:
            self._open_stage(x, reason)

    def _need_whole(self, values: tuple[Instruction, ...], position: int) -> None:
        for value in values:
            self.needed_whole[value] = min(position, self.needed_whole.get(value, position))

    def _reason_to_store(self, x: Instruction) -> str | None:
        if x not in self.inlinable:
            return (
                "control edges order it"
                if is_function_of_index(x)
                else f"a {x.op.name} needs loops of its own"
            )
        if x in self.needed_whole:
            return "it is a result, or its user needs the whole array"
        uses, cost, deadline = self.uses[x], self.cost[x], self.deadline[x]
        is_late = deadline < len(self.order) and any(use.stage.position >= deadline for use in uses)
        if is_late and self._is_last_chance(x):
            return "it reads an array that is then updated in place"
        if not x.op.is_elementwise and any(use.divisions > _MOST_DIVISIONS for use in uses):
            return "its index has become too costly to compute"
        if x.op is ops.TRANSPOSE and any(_takes_rows_of_words(user, x) for user in x.users):
            return "a dot instruction needs its elements side by side"
        if x.op is ops.TRANSPOSE and is_joined_for_columns(x, self.machine):
            return "a product needs its columns side by side"
        if x.op in _FREE or x in self.formulas:
            return None
        if any(use.stage.size > _LARGEST_STAGE for use in uses):
            return "its user's stage is full"
        if x.op is ops.CONCATENATE and len(x.operands) > _MOST_PIECES and not self._is_mapped_once(x):
            return "its user's code would be repeated for each piece"
        count, evaluations = x.array.element_count, sum(uses.values())
        if x in self.common:
            evaluations += (self.layer_count - 1) * sum(
                n for use, n in uses.items() if use.stage.results[0] not in self.common
            )
        if len(uses) == 1 and evaluations <= count:
            return None
        is_huge = x.array.byte_size > self.machine.cache_bytes[-1]
        if is_huge and not self.read_bytes[x] and cost <= _WORTH_STORING:
            return None  # A mask, say, made from positions and far smaller arrays.
        store = self.machine.storing_instructions(x.array.byte_size)
        if (
            evaluations * cost
            > count * (cost + store) + evaluations * self.machine.load_instructions + _STAGE_OVERHEAD
        ):
            times = evaluations / count
            return f"each element would be computed {times:{',.0f' if times >= 100 else '.3g'}} times"
        # More code is worth it for a large array, but not where elements would be computed twice as well.
        allowed = _MOST_COPIED + (evaluations <= count) * min(_LARGEST_STAGE, count / _ELEMENTS_PER_COPIED)
        is_too_long = (len(uses) - 1) * cost > allowed
        return f"its code would be repeated in {len(uses)} places" if is_too_long else None

    def _is_mapped_once(self, x: Instruction) -> bool:
        """Such a user would store it on the way, and so be repeated for each piece all the same."""
        use, *others = self.uses[x]
        return use.index == use.stage.point and not others and not is_reduction(use.stage.results[0])

    def _is_last_chance(self, x: Instruction) -> bool:
        """Whether storing `x` spares a copy of an array that it reads and that is soon overwritten."""
        deadline = self.deadline[x]
        updater = self.order[deadline]
        if x.op is ops.BROADCAST or x.array.byte_size >= updater.shape.byte_size:
            return False
        return self.position[x] < deadline or any(self._overwritten_at(o) == deadline for o in x.operands)

    def _host(self, x: Instruction) -> _Stage | None:
        """The stage that can store `x` on its way."""
        uses = self.uses[x]
        if x not in self.inlinable or not uses:
            return None
        first = min([use.stage for use in uses], key=lambda stage: stage.position)
        main = first.results[0]
        dims = (main.operands[0] if is_reduction(main) else main).shape.leaves[0].dims
        is_exact = dims == x.array.dims and [use.index for use in uses if use.stage is first] == [first.point]
        is_in_time = first.position < min(self.deadline[x], self.needed_whole.get(x, math.inf))
        has_room = isinstance(main.shape, Shape) and first.size <= _LARGEST_STAGE and not _is_ordered(main)
        is_as_often = (x in self.common) == (main in self.common)
        return first if is_exact and is_in_time and has_room and is_as_often else None

    def _inline(self, x: Instruction) -> None:
        size = max(0.25, self.own_cost[x])
        for use, count in self.uses[x].items():
            stage = use.stage
            stage.size += size
            if stage.members[-1] is not x:
                stage.members.append(x)
            if x.op.is_elementwise:
                stage.reads.update(x.operands)
                for operand in x.operands:
                    known = self.uses[operand]
                    known[use] = max(count, known.get(use, 0))
            elif x.operands:
                for request in self.questions.of_element(x, use.index):
                    self._note_use(stage, use.piece, x, count, request)

    def _open_stage(self, x: Instruction, reason: str) -> None:
        loops, requests = self.questions.of_stage(x)
        stage = self._transposing_stage(x) or _Stage(self.position[x], reason, [], [x])
        stage.members.append(x)
        stage.uses.clear()  # A transpose's, which knew other axes.
        stage.axes, stage.point = (
            tuple([axis for axis in loops.axes + loops.reduced if axis.extent > 1]),
            point_index(x, loops) if x in stage.results else None,
        )
        if x in stage.results:
            self.stages.append(stage)
            self.stage_of[x] = stage
        self._need_whole(x.operands[: overwritten_count(x)], stage.position)
        weights = self._narrow_weights(x) if loops.is_product else None
        for request in requests:
            self._note_use(stage, (), x, 0 if request[0] is weights else loops.point_count, request)

    def _narrow_weights(self, product: Instruction) -> Instruction | None:
        """The factor that is widened from what is stored. A product does that as it packs or reads it."""
        widened = [
            x
            for x in reversed(product.operands)
            if self.cost.get(x, 0) > self.machine.load_instructions
            if 0 < self.read_bytes[x] < max(2, x.array.dtype.byte_size) and self.cost[x] <= _WORTH_STORING
        ]
        return max(widened, key=lambda x: x.array.element_count, default=None)

    def _transposing_stage(self, x: Instruction) -> _Stage | None:
        """A stage that would only transpose a reduction, whose results can as well go there directly."""
        if not is_reduction(x) or len(x.users) != 1 or x in self.needed_whole or _is_ordered(x):
            return None
        (user,) = x.users
        return self.stage_of.get(user) if user.op is ops.TRANSPOSE and not _is_ordered(user) else None

    def _note_use(
        self, stage: _Stage, piece: _Piece, user: Instruction, count: float, request: Request
    ) -> None:
        operand, index = request
        stage.reads.add(operand)
        if user.op is ops.CONCATENATE:
            count *= operand.array.element_count / user.array.element_count
            piece += (operand,) * _has_loop_for_each_piece(user)
        if (use := stage.uses.get((index, piece))) is None:
            use = stage.uses[index, piece] = self._new_use(stage, index, piece)
        if user.op not in _PRODUCTS:
            count = min(count, use.hoisted_count)
        known = self.uses[operand]
        known[use] = max(count, known.get(use, 0))

    def _new_use(self, stage: _Stage, index: Index, piece: _Piece) -> _Use:
        varying, hoisted = _NO_VARIABLES.union(*[position.variables for position in index]), math.inf
        if len(varying) <= len(stage.axes) and varying.issuperset(stage.axes[: len(varying)]):
            # Hoisted out of the vector loop, one scalar costs what a whole vector does.
            hoisted = math.prod([axis.extent for axis in varying]) * (self.machine.lanes if varying else 1)
        return _Use(stage, index, piece, sum([position.complexity for position in index]), hoisted)


def _is_computed(x: Instruction) -> bool:
    return can_end_stage(x) and x.shape.byte_size > 0 and not is_prefix_scan(x)


def _may_inline(x: Instruction) -> bool:
    return is_function_of_index(x) and _is_computed(x) and not _is_ordered(x)


def _takes_rows_of_words(user: Instruction, x: Instruction) -> bool:
    return user.op is ops.DOT and user.operands[0] is x and x.array.dtype is not user.array.dtype


def _has_loop_for_each_piece(concatenation: Instruction) -> bool:
    """Then its pieces share no work. Those of a small one, or of short rows, are computed side by side."""
    shape, (axis,) = concatenation.array, concatenation.attrs.dimensions
    return shape.element_count >= _CUT_ELEMENTS and math.prod(shape.dims[axis + 1 :]) >= _CUT_RUN


def _is_ordered(x: Instruction) -> bool:
    return bool(x.control_predecessors or x.control_successors)


def _own_cost(x: Instruction) -> float:
    if x.op in _FREE:
        return 0
    if x.op.is_elementwise:
        return elementwise_cost(x)
    if x.called:
        return computation_cost(x.called[0]) * math.prod(reduced_extents(x))
    if x.op is ops.GATHER:
        return 3 if x.attrs.offset_dims else 12
    return 0.5 if x.op is ops.IOTA else 1.5
