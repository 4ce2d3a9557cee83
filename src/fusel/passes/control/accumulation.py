"""Makes a loop that adds mostly zero arrays to its state touch only the patches that are not zero.

That is the gradient of a loop that reads `x[i]`, which would otherwise take quadratic time. Every bit of the
result is kept. Terms that fall on one element are summed among themselves first, as written, in a spare array
of zeros that is cleaned after each use. Adding +0 changes only -0, which a sum that began at +0 never holds;
any other state carries a flag that says whether it may, and takes a whole pass while it does.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fusel.analysis.trip_count import is_invariant, state_index
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.build.indexing import starts_at
from fusel.hlo.build.operand import Operand
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.shape import Shape, TupleShape
from fusel.passes.control.patches import (
    addends,
    content,
    is_small_part,
    is_update,
    is_zero,
    patches_of,
    read_patch,
    starts_of,
    write_patch,
)
from fusel.passes.inline import inline
from fusel.passes.rewrite import rule

_FLAG = Shape(DType.PRED)
Link = tuple[Instruction, Instruction | None]  # A value of the state, and the term that was added to make it.


@rule(ops.WHILE)
def accumulate_in_place(b: Builder, loop: Instruction) -> Instruction | None:
    """while { s = s + update(zeros, u, i) } -> while { s = update(s, s[i] + u, i) }"""
    initial, following = loop.operands[0].operands, loop.called[1].root.operands
    chosen = {}
    for k, first in enumerate(initial):
        links = _links(following[k], k)
        if any(term for _, term in links):
            is_clean = not first.array.dtype.is_float or (is_zero(first) and all(map(_stays_clean, links)))
            if is_clean or all(map(_is_traceable, links)):
                chosen[k] = is_clean
    if not chosen or _orders_its_state(loop):
        return None
    body = _NewBody(b, loop)
    for k, is_clean in chosen.items():
        _Accumulator(body, None if is_clean else body.add_state(b.full(_FLAG, True))).rewrite(k)
    return b.pack(body.run()[: len(initial)])


def _links(last: Instruction, k: int) -> list[Link]:
    """How element `k` of the state becomes `last`, if only by updates and by adding mostly zero arrays."""
    links: list[Link] = []
    while state_index(last) != k:
        terms = addends(last)
        side = next((n for n in (1, 0) if terms and patches_of(terms[n]) is not None), None)
        if (side is None and not is_update(last)) or last.control_predecessors or last.control_successors:
            return []
        links.append((last, None if side is None else terms[side]))
        last = last.operands[0] if side is None else terms[1 - side]
    return links[::-1]


def _orders_its_state(loop: Instruction) -> bool:
    return any(x.control_predecessors or x.control_successors for x in loop.called[1].parameters[0].users)


def _stays_clean(link: Link) -> bool:
    value, term = link
    return term is not None or (_only_stores_or_adds(value) and is_zero(content(value)))


def _is_traceable(link: Link) -> bool:
    """Whether the flag can follow this step. A sum of patches is built without regard to signs of zeros."""
    value, term = link
    while term is not None and is_update(term):
        term = term.operands[0]
    return _only_stores_or_adds(value) if term is None else not addends(term)


def _only_stores_or_adds(update: Instruction) -> bool:
    return not update.called or all(x.op in (ops.PARAMETER, ops.ADD) for x in update.called[0].instructions)


class _NewBody:
    """A copy of a loop's body, to which state can be added."""

    def __init__(self, b: Builder, loop: Instruction) -> None:
        self.outer, self.loop = b, loop
        self.initial = list(loop.operands[0].operands)
        self.b = Builder(Computation(loop.called[1].name), b.metadata)
        self.parameter = self.b.parameter(0, loop.shape)
        self.state = self.b.unpack(self.parameter)
        self.b.computation.root = inline(self.b, loop.called[1], [whole := self.b.pack(self.state)])
        self.b.computation.remove(whole)

    @property
    def following(self) -> Sequence[Instruction]:
        return self.b.computation.root.operands

    def add_state(self, first: Instruction) -> int:
        self.initial.append(first)
        self.parameter.shape = TupleShape(tuple(x.shape for x in self.initial))
        self.state.append(self.b.element(self.parameter, len(self.state)))
        self.b.computation.root.set_operands([*self.following, self.state[-1]])
        return len(self.state) - 1

    def set_following(self, k: int, value: Instruction) -> None:
        self.b.computation.root.set_operands([*self.following[:k], value, *self.following[k + 1 :]])

    def run(self) -> list[Instruction]:
        """The last values of the state."""
        condition, old = self.loop.called[0], self.loop.operands[0].operands

        def test(inner: Builder, parameter: Instruction) -> Instruction:
            state = inner.unpack(parameter)[: len(old)]
            return inline(inner, condition, [inner.pack(state)])

        operand = self.outer.pack(self.initial)
        self.b.computation.root.shape = operand.shape
        called = [build_computation(condition.name, [operand.shape], test), self.b.computation]
        return self.outer.unpack(self.outer.emit(ops.WHILE, operand, called=called))


@dataclass
class _Accumulator:
    body: _NewBody
    flag: int | None  # Where the state says whether this element may hold -0.
    idle: list[int] = field(default_factory=list)  # Spare arrays in the state.

    def rewrite(self, k: int) -> None:
        body, x = self.body, self.body.state[k]
        for value, term in _links(body.following[k], k):
            if term is None:
                self._note(ops.OR, [content(value)])
                x = value
            else:
                body.b.computation.replace_uses(value, x := self._add(x, term, self.flag))

    def _add(self, x: Instruction, term: Instruction, flag: int | None) -> Instruction:
        b, patches = self.body.b, patches_of(term) or []
        is_plain = len(patches) == 1 and patches[0] is term and term.op is not ops.SCATTER
        if is_plain or not patches:
            terms = [content(patch) for patch in patches]
        else:
            spare = self.idle.pop() if self.idle else self.body.add_state(self.body.outer.full(x.array, 0))
            built = self._build(term, self.body.following[spare])
            terms = [read_patch(b, built, patch) for patch in patches]
            for patch in patches:
                built = write_patch(b, built, patch, b.full(content(patch).array, 0))
            self.body.set_following(spare, built)
            self.idle.append(spare)
        sums = [_sum(b, read_patch(b, x, patch), each) for patch, each in zip(patches, terms, strict=True)]
        if flag is not None:
            x = _without_negative_zeros(b, x, self.body.following[flag])
            self._note(ops.AND, sums)
        for patch, total in zip(patches, sums, strict=True):
            x = write_patch(b, x, patch, total)
        return x

    def _build(self, term: Instruction, zeros: Instruction) -> Instruction:
        """A mostly zero array, written into a spare one."""
        b, steps = self.body.b, []
        while not is_zero(term):
            steps.append(term)
            term = term.operands[1] if term.op is ops.PAD else (addends(term) or term.operands)[0]
        for step in reversed(steps):
            if step.op is ops.PAD:
                zeros = write_patch(b, zeros, step, content(step))
            elif is_update(step):
                zeros = b.computation.add(step.clone([zeros, *step.operands[1:]]))
            else:
                zeros = self._add(zeros, addends(step)[1], None)
        return zeros

    def _note(self, op: ops.OpDef, written: Sequence[Instruction]) -> None:
        """Combine the flag with whether any of these arrays holds -0."""
        if self.flag is None:
            return
        b = self.body.b
        found = Operand(b, b.full(_FLAG, False))
        for x in (Operand(b, each).widened() for each in written):
            found |= x.bits().equals(1 << x.dtype.bits - 1).reduce(ops.OR, range(x.rank))
        self.body.set_following(self.flag, b.emit(op, self.body.following[self.flag], found.instruction))


def _sum(b: Builder, x: Instruction, y: Instruction) -> Instruction:
    dtype = x.array.dtype
    wide = dtype if not dtype.is_narrow else DType.F32 if dtype.is_float else DType.S32
    return b.convert(b.emit(ops.ADD, b.convert(x, wide), b.convert(y, wide)), dtype)


def _without_negative_zeros(b: Builder, x: Instruction, may_hold_any: Instruction) -> Instruction:
    operand = b.pack([x])
    branches = [
        lambda inner, p: inner.pack([_sum(inner, inner.element(p, 0), inner.full(x.array, 0))]),
        lambda inner, p: inner.pack(inner.unpack(p)),
    ]
    called = [build_computation("add_zero", [operand.shape], branch) for branch in branches]
    return b.element(b.emit(ops.CONDITIONAL, may_hold_any, operand, operand, called=called), 0)


@rule(ops.WHILE)
def carry_one_slab(b: Builder, loop: Instruction) -> Instruction | None:
    """while { s = update(s, u, i, j) } from zeros, with i fixed -> update(zeros, while { ... s[i] }, i, 0)

    An inner loop then hands the loop around it a patch.
    """
    initial, following = loop.operands[0].operands, loop.called[1].root.operands
    tested = {state_index(x) for x in loop.called[0].instructions}
    slabs = {}
    for k, first in enumerate(initial):
        if following[k].op is ops.DYNAMIC_UPDATE_SLICE and is_zero(first) and k not in tested:
            fixed = _fixed_axes(loop, _window_users(following[k], k))
            dims = [fixed[axis][1] if axis in fixed else dim for axis, dim in enumerate(first.array.dims)]
            if is_small_part(first.array.with_dims(tuple(dims)).element_count, first):
                slabs[k] = fixed, first.array.with_dims(tuple(dims))
    if not slabs or _orders_its_state(loop):
        return None
    body, numbers = _NewBody(b, loop), {}
    for k, (fixed, shape) in slabs.items():
        numbers[k] = body.add_state(b.full(shape, 0))
        narrowed = {body.state[k]: body.state[numbers[k]]}
        for user in _window_users(body.following[k], k):
            rest = user.operands[1 : -shape.rank]
            starts = user.operands[-shape.rank :]
            moved = [body.b.full(x.array, 0) if axis in fixed else x for axis, x in enumerate(starts)]
            narrowed[user] = body.b.emit(user.op, narrowed[user.operands[0]], *rest, *moved, attrs=user.attrs)
            if user.op is ops.DYNAMIC_SLICE:
                body.b.computation.replace_uses(user, narrowed[user])
        body.set_following(numbers[k], narrowed[body.following[k]])
        body.set_following(k, body.state[k])
    results = body.run()
    for k, (fixed, shape) in slabs.items():
        corner = starts_at(b, shape.rank, {axis: b.reshape(initial[n], ()) for axis, (n, _) in fixed.items()})
        results[k] = b.emit(ops.DYNAMIC_UPDATE_SLICE, initial[k], results[numbers[k]], *corner)
    return b.pack(results[: len(initial)])


def _window_users(last: Instruction, k: int) -> list[Instruction]:
    """In order, the updates from the state's element `k` to `last` and their slices, if that is all."""
    links = _links(last, k)
    if not links or any(value.op is not ops.DYNAMIC_UPDATE_SLICE for value, _ in links):
        return []
    values, found = [links[0][0].operands[0], *(value for value, _ in links)], []
    for value, update in zip(values, [*values[1:], None], strict=True):
        slices = [user for user in value.users if user.op is ops.DYNAMIC_SLICE]
        (other, *more) = (user for user in value.users if user not in slices)
        if more or other.operands.count(value) > 1:
            return []
        found += [*slices, update] if update else slices
    return found


def _fixed_axes(loop: Instruction, users: Sequence[Instruction]) -> dict[int, tuple[int, int]]:
    """The axes along which all windows are the same on every trip: where their start is, and their size."""
    fixed = {}
    rank = users[0].array.rank if users else 0
    for axis in range(rank):
        windows = set()
        for user in users:
            start = user.operands[axis - rank]
            number = state_index(start.operands[0] if start.op is ops.RESHAPE else start)
            window = user if user.op is ops.DYNAMIC_SLICE else content(user)
            windows.add((number, window.array.dims[axis]))
        number, size = windows.pop()
        if not windows and number is not None and is_invariant(loop, number):
            fixed[axis] = number, size
    return fixed


@rule(ops.CONDITIONAL)
def return_patch(b: Builder, conditional: Instruction) -> Instruction | None:
    """conditional { update(zeros, u, i) } { zeros } -> update(zeros, conditional { u, i } { 0, 0 })"""
    columns = enumerate(zip(*(branch.root.operands for branch in conditional.called), strict=True))
    found = next(((k, window) for k, column in columns if (window := _common_window(column))), None)
    if found is None:
        return None
    (k, window), index = found, Shape(DType.S64)

    def split(branch: Computation) -> Computation:
        def body(inner: Builder, parameter: Instruction) -> Instruction:
            results = list(inline(inner, branch, [parameter]).operands)
            patch = results[k]
            if is_zero(patch):
                results[k], starts = inner.full(window, 0), [inner.full(index, 0)] * window.rank
            else:
                results[k] = content(patch)
                starts = [inner.convert(start, index.dtype) for start in starts_of(inner, patch)]
            return inner.pack([*results, *starts])

        return build_computation(branch.name, [branch.parameters[0].shape], body)

    results = b.unpack(
        b.emit(ops.CONDITIONAL, *conditional.operands, called=[*map(split, conditional.called)])
    )
    zeros = b.full(conditional.shape.leaves[k], 0)
    results[k] = b.emit(ops.DYNAMIC_UPDATE_SLICE, zeros, results[k], *results[-window.rank :])
    return b.pack(results[: -window.rank])


def _common_window(column: Sequence[Instruction]) -> Shape | None:
    """The shape of the one patch that each branch returns, unless it returns zeros."""
    patches = [x for x in column if not is_zero(x)]
    for x in patches:
        is_window = x.op is ops.PAD or x.op is ops.DYNAMIC_UPDATE_SLICE
        if not is_window or patches_of(x) != [x] or x.operands[-1].array.dtype is DType.U64:
            return None
    shapes = {content(x).array for x in patches}
    return shapes.pop() if len(shapes) == 1 else None


RULES = (accumulate_in_place, carry_one_slab, return_patch)
