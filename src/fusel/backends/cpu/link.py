"""Writes a thunk tree as one native function.

Loops and conditionals become branches, and tiny kernels are written in place. Small temporaries are stack
slots, which LLVM turns into registers, so the state of a small loop never touches memory. The tasks of a
parallel thunk share one more function, which is linked in the same way and launched like a kernel.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate, groupby

from fusel.backends.cpu.kernel_unit import KernelUnit, is_long, return_if_cancelled
from fusel.backends.cpu.pieces import LONGEST_SEQUENCE, Step, Weight, cut_sequence, weigh_nested
from fusel.backends.cpu.playlist import Place, play
from fusel.backends.cpu.tallying import Stopwatch
from fusel.forks import cached_property
from fusel.hlo.module import post_order
from fusel.hlo.nesting import one_level_deeper
from fusel.native.abi import ENTRY_NAME, ENTRY_PARAMETERS, KERNEL_PARAMETERS, Context, Status, read_context
from fusel.native.builder import Builder
from fusel.native.float_mode import restore_mode, set_standard_mode
from fusel.native.types import POINTER, S32, S64, U8
from fusel.native.value import Value
from fusel.planning.order import SMALL_BYTES
from fusel.planning.thunks import ThunkProgram
from fusel.runtime.stepped_image import Launch
from fusel.runtime.thunks import (
    BufferSlice,
    ConditionalThunk,
    CopyThunk,
    HostCallThunk,
    KernelThunk,
    ParallelThunk,
    SequentialThunk,
    Space,
    TallyThunk,
    Thunk,
    WhileThunk,
)

_INLINE_CYCLES = 3_000
_COPIED_CYCLES = 100  # Up to this, a call would cost enough in a loop to write the kernel out at each use.
_MOST_INLINED_BUFFERS = 64  # Outside loops. Allocating registers to so many addresses takes LLVM long.
_COPY_TASK_BYTES = 128 << 10
_BLOCK_SIZE = 500  # LLVM's time for a basic block grows faster than its length.
_SHORTEST_PLAYLIST = 16
_UNPOLLED_TRIPS = 100_000
_BODY_NAME = "run_in_standard_mode"


def _count_uses(thunks: Iterable[Thunk]) -> Counter[BufferSlice]:
    return Counter(buffer for thunk in thunks for buffer in (*thunk.reads(), *thunk.writes()))


class _Tree:
    """What all the functions of a program ask of its thunks."""

    def __init__(self, program: ThunkProgram) -> None:
        self.program = program
        self.has_tallies = any(isinstance(thunk, TallyThunk) for thunk in _all_thunks([program.thunks]))
        self.weights: dict[Thunk, Weight] = {}

    @cached_property
    def uses(self) -> Counter[BufferSlice]:
        return _count_uses([self.program.thunks])


def _all_thunks(thunks: Iterable[Thunk]) -> list[Thunk]:
    return post_order(thunks, lambda thunk: thunk.children())


def link_entry(code: KernelUnit, program: ThunkProgram) -> None:
    body = code.unit.define(_BODY_NAME, ENTRY_PARAMETERS, S32)
    context, inputs, outputs, scratch = body.parameters
    local_space = body.address(scratch, program.interface.arena_bytes)
    # How much local space a thread needs is known only once every kernel has been written.
    stride = body.load(S64, body.symbol("@local_stride")).to(POINTER)
    _Linker(code, _Tree(program), body, context, (inputs, outputs, scratch, stride), local_space).emit(
        program.thunks
    )
    body.ret(Status.OK)
    code.unit.define_constant("local_stride", S64, program.interface.local_bytes + code.local_bytes)
    f = code.unit.define(ENTRY_NAME, ENTRY_PARAMETERS, S32, is_exported=True)
    callers_mode = set_standard_mode(f)
    status = f.call(_BODY_NAME, S32, *f.parameters)
    restore_mode(f, callers_mode)
    f.ret(status)
    body.is_cold = f.is_cold = body.executed <= code.cold_instructions


class _Linker:
    """Writes one function. A thread's local space holds the temporaries of its tasks, then its kernel's."""

    def __init__(
        self,
        code: KernelUnit,
        tree: _Tree,
        f: Builder,
        context: Value,
        spaces: Sequence[Value],
        local_space: Value,
    ) -> None:
        self.code, self.tree, self.program, self.f, self.context = code, tree, tree.program, f, context
        self.inputs, self.outputs, self.scratch, self.stride = self.spaces = spaces
        self.task_space, self.local_space = (
            local_space,
            f.address(local_space, self.program.interface.local_bytes),
        )
        self.start = f.snapshot()
        self.places: dict[BufferSlice, Value] = {}  # Of small buffers, and of those that a task is given.
        self.packed: dict[BufferSlice, tuple[Value, int]] = {}  # Small ones that share a stack slot.
        self.tables: dict[int, Value] = {}
        self.contended: set[BufferSlice] = set()  # Of which other threads may be writing other parts.
        self.loop_depth = 0
        self.stopwatch = Stopwatch(f, self.inputs)

    def pointer(self, buffer: BufferSlice) -> Value:
        return self.f.address(*self._start(buffer))

    def _start(self, buffer: BufferSlice) -> tuple[Value, int]:
        """A pointer, and the buffer's offset from it."""
        f = self.f
        if buffer.space is Space.ARENA:
            return self.scratch, buffer.offset
        if buffer.space is Space.SMALL and buffer not in self.places:
            if buffer in self.packed:
                return self.packed[buffer]
            self.places[buffer] = f.stack(buffer.byte_size, 32 if buffer.byte_size >= 32 else 8)
        if buffer in self.places:
            return self.places[buffer], 0
        if buffer.space is Space.LOCAL:
            return self.task_space, buffer.offset
        if self._is_folded(buffer):
            constant = self.program.interface.constants[buffer.number - self.program.argument_count]
            return f.symbol(f.unit.data(constant.tobytes())), 0
        table = self.inputs if buffer.space is Space.INPUT else self.outputs
        return f.load(POINTER, table, buffer.number, since=self.start), 0

    def _is_folded(self, buffer: BufferSlice) -> bool:
        """A small constant is part of the code, so that LLVM can fold loads of it."""
        is_constant = buffer.space is Space.INPUT and buffer.number >= self.program.argument_count
        return is_constant and buffer.byte_size <= SMALL_BYTES

    def table(self, buffers: Sequence[BufferSlice], first: Sequence[Value] = ()) -> Value:
        pointers = [*first, *map(self.pointer, buffers)]
        capacity = 1 << max(4, len(pointers).bit_length())
        if capacity not in self.tables:
            self.tables[capacity] = self.f.stack(8 * capacity)
        for number, pointer in enumerate(pointers):
            self.f.store(pointer, self.tables[capacity], number)
        return self.tables[capacity]

    def emit(self, thunk: Thunk) -> None:
        f = self.f
        match thunk:
            case SequentialThunk():
                self._sequence(thunk)
            case CopyThunk() if self._may_coincide(thunk):
                with f.when(self.pointer(thunk.source).ne(self.pointer(thunk.destination))):
                    self._copy(thunk)
            case CopyThunk():
                self._copy(thunk)
            case WhileThunk():
                self._loop(thunk)
            case ParallelThunk():
                self._fork(thunk)
            case ConditionalThunk():
                if thunk.index.byte_size == 1:
                    index = f.load(U8, self.pointer(thunk.index)).eq(0).to(S32)
                else:
                    index = f.load(S32, self.pointer(thunk.index))
                for case in f.cases(index, len(thunk.branches)):
                    self.emit(thunk.branches[case])
            case TallyThunk():
                self.stopwatch.emit(thunk)
            case HostCallThunk():
                hook, table = (
                    read_context(f, self.context, Context.HOST_CALL),
                    self.table(thunk.operands + thunk.results),
                )
                self._check(f.call(hook, S32, self.context, f.constant(S64, thunk.number), table))

    def _may_coincide(self, copy: CopyThunk) -> bool:
        is_across = (copy.source.space, copy.destination.space) == (Space.INPUT, Space.OUTPUT)
        return is_across and (copy.source.number, copy.destination.number) in self.program.interface.aliases

    def _copy(self, copy: CopyThunk) -> None:
        byte_size = copy.source.byte_size
        if byte_size < 4 * _COPY_TASK_BYTES:
            self.f.copy(self.pointer(copy.destination), self.pointer(copy.source), byte_size)
            return

        def write(f: Builder) -> None:
            _, table, task, _ = f.parameters
            start = task * _COPY_TASK_BYTES
            destination, source = (f.address(f.load(POINTER, table, n), start) for n in range(2))
            f.copy(destination, source, f.minimum(byte_size - start, _COPY_TASK_BYTES))

        symbol = self.f.unit.shared_function(("copy", byte_size), KERNEL_PARAMETERS, None, write)
        self._launch(
            Launch(symbol, -(-byte_size // _COPY_TASK_BYTES), True),
            self.table((copy.destination, copy.source)),
        )

    @one_level_deeper
    def _sequence(self, sequence: SequentialThunk) -> None:
        is_hot = self.loop_depth > 0 and len(sequence.thunks) <= LONGEST_SEQUENCE
        rows = self._rows(sequence.thunks, is_hot)
        if self.tree.has_tallies:  # A stopwatch is one function's.
            self._steps(rows, is_hot)
            return
        for piece, is_apart in cut_sequence(rows, partial(self._weight, is_hot=is_hot)):
            (self._piece if is_apart else self._steps)(piece, is_hot)

    def _weight(self, step: Step, is_hot: bool) -> Weight:
        if isinstance(step, list):
            return Weight(0, sum(self._weight(each, is_hot).cycles for each in step))
        if isinstance(step, KernelThunk):
            cycles = sum(phase.cycles for phase in self.code.kernels[step.kernel].kernel.phases)
            return Weight(int(cycles <= self._inline_cycles(step, is_hot)), cycles)
        if step not in self.tree.weights:
            self.tree.weights[step] = weigh_nested(step, partial(self._weight, is_hot=True))
        return self.tree.weights[step]

    def _piece(self, steps: Sequence[Step], is_hot: bool) -> None:
        thunks = [thunk for step in steps for thunk in (step if isinstance(step, list) else [step])]
        shared = [
            buffer
            for buffer, uses in _count_uses(thunks).items()
            if buffer in self.places or (buffer.space is Space.SMALL and uses < self.tree.uses[buffer])
        ]
        f = self.code.unit.draft([POINTER] * 3, S32)
        context, table, task_space = f.parameters
        inner = self._within(f, context, table, shared, task_space)
        with inner._own_copies(thunks, shared) if any(x.children() for x in thunks) else nullcontext():
            inner._steps(steps, is_hot)
        f.ret(Status.OK)
        f.is_cold = not self.loop_depth and f.executed <= self.code.cold_instructions / 4
        name = self.code.unit.settle(f)
        self._check(self.f.call(name, S32, self.context, self.table(shared, self.spaces), self.task_space))

    def _within(
        self, f: Builder, context: Value, table: Value, shared: Sequence[BufferSlice], task_space: Value
    ) -> "_Linker":
        """For another function, which finds the spaces and then the `shared` buffers in `table`."""
        given = [f.load(POINTER, table, n) for n in range(len(self.spaces) + len(shared))]
        inner = _Linker(self.code, self.tree, f, context, given[: len(self.spaces)], task_space)
        inner.places = dict(zip(shared, given[len(self.spaces) :], strict=True))
        inner.loop_depth, inner.contended = self.loop_depth, self.contended
        return inner

    def _check(self, status: Value) -> None:
        with self.f.when(status.ne(Status.OK), is_rare=True):
            self.f.ret(status)

    def _inline_cycles(self, thunk: KernelThunk, is_hot: bool) -> int:
        is_used_once = self.code.kernels[thunk.kernel].calls == 1
        return _INLINE_CYCLES if is_used_once else _COPIED_CYCLES if is_hot else -1

    def _rows(self, thunks: Sequence[Thunk], is_hot: bool) -> list[Step]:
        """The thunks, with each long row of launches as a list."""
        rows: list[Step] = []
        for is_launched, group in groupby(
            thunks, lambda thunk: isinstance(thunk, KernelThunk) and self._inline_cycles(thunk, is_hot) < 0
        ):
            row = list(group)
            is_listed = is_launched and len(row) >= _SHORTEST_PLAYLIST
            rows += [[thunk for thunk in row if isinstance(thunk, KernelThunk)]] if is_listed else row
        return rows

    def _steps(self, steps: Sequence[Step], is_hot: bool) -> None:
        block_start = self.f.size
        for step in steps:
            if isinstance(step, list):
                self._play(step)
            elif isinstance(step, KernelThunk):
                self._kernel(step, self._inline_cycles(step, is_hot))
            else:
                self.emit(step)
            if self.f.size - block_start > _BLOCK_SIZE:
                self._poll()
                block_start = self.f.size

    def _play(self, thunks: Sequence[KernelThunk]) -> None:
        f, rows = self.f, [(*thunk.operands, *thunk.results, thunk.workspace) for thunk in thunks]
        buffers = dict.fromkeys(buffer for row in rows for buffer in row)
        placed = self.places.keys() | self.packed.keys()
        new = [each for each in buffers if each.space is Space.SMALL and each not in placed]
        *offsets, byte_size = accumulate((-(-each.byte_size // 32) * 32 for each in new), initial=0)
        block = f.stack(byte_size)
        self.packed |= {buffer: (block, offset) for buffer, offset in zip(new, offsets, strict=True)}
        starts: dict[str, tuple[int, Value]] = {}

        def place(buffer: BufferSlice) -> Place:
            if buffer.space is Space.OUTPUT or (buffer.space is Space.INPUT and not self._is_folded(buffer)):
                return Place(int(buffer.space is Space.OUTPUT), buffer.number)
            start, offset = self._start(buffer)
            return Place(2, starts.setdefault(start.ref, (len(starts), start))[0], offset)

        places, kinds = {buffer: place(buffer) for buffer in buffers}, {x.kernel: x for x in thunks}
        numbers, examples = {kernel: n for n, kernel in enumerate(kinds)}, list(kinds.values())
        entries = [
            (numbers[x.kernel], [places[each] for each in row]) for x, row in zip(thunks, rows, strict=True)
        ]
        tables = f.stack(8 * (3 + len(starts)))
        pointers = self.inputs, self.outputs, f.address(tables, 3, POINTER), *(x for _, x in starts.values())
        for n, pointer in enumerate(pointers):
            f.store(pointer, tables, n)
        for kind, table in play(f, entries, tables):
            for number in range(len(self.code.kernels[examples[kind].kernel].kernel.phases)):
                self._launch(self.code.launch(examples[kind], number), table)
                self._poll()

    def _kernel(self, thunk: KernelThunk, inline_cycles: int) -> None:
        f, buffers = self.f, (*thunk.operands, *thunk.results, thunk.workspace)
        if len(buffers) > _MOST_INLINED_BUFFERS and not self.loop_depth:
            inline_cycles = -1
        for number, phase in enumerate(self.code.kernels[thunk.kernel].kernel.phases):
            if phase.tasks == 1 and phase.cycles <= inline_cycles and not phase.needs_large_stack:
                pointers, task = list(map(self.pointer, buffers)), f.constant(S64, 0)
                self.code.emit_task(
                    f, phase, self.context, pointers, len(thunk.operands), task, self.local_space
                )
            else:
                self._launch(self.code.launch(thunk, number), self.table(buffers))
            if is_long(phase):
                self._poll()

    def _launch(self, launch: Launch, table: Value) -> None:
        f = self.f
        if launch.is_parallel:
            self._share(launch.symbol, table, launch.tasks, self.local_space)
        elif launch.tasks:
            with f.loop(0, launch.tasks) as task:
                f.call(launch.symbol, None, self.context, table, task, self.local_space)

    def _share(self, symbol: str, table: Value, tasks: int, local_space: Value) -> None:
        f = self.f
        pool, job = read_context(f, self.context, Context.PARALLEL_FOR), (f.symbol(f"@{symbol}"), table)
        f.call(pool, None, self.context, *job, f.constant(S64, tasks), local_space, self.stride.to(S64))

    def _fork(self, fork: ParallelThunk) -> None:
        f = self.code.unit.draft(KERNEL_PARAMETERS, None)
        context, table, task, local_space = f.parameters
        inner = self._within(f, context, table, fork.shared, local_space)
        inner.loop_depth += fork.trips > 1
        inner._poll()
        if fork.counter:
            inner.contended = self.contended.union(fork.shared)
            f.store(task.to(S32), inner.pointer(fork.counter))
            inner.emit(fork.branches[0])
        else:
            for case in f.cases(task, len(fork.branches)):
                with inner._own_copies(fork.branches[case].thunks, fork.shared):
                    inner.emit(fork.branches[case])
        self._share(
            self.code.unit.settle(f),
            self.table(fork.shared, self.spaces),
            len(fork.branches) * fork.trips,
            self.task_space,
        )
        self._poll()  # A task that is cancelled just returns.

    @contextmanager
    def _own_copies(self, thunks: Sequence[Thunk], given: Sequence[BufferSlice]) -> Iterator[None]:
        """Of the small buffers that `thunks` change. They may be registers, and share no cache line."""
        leaves, shared = (
            (thunk for thunk in _all_thunks(thunks) if not thunk.children()),
            set(given) - self.contended,
        )
        changed = (
            each for leaf in leaves for each in leaf.writes() if each.space is Space.SMALL and each in shared
        )
        copied = list(dict.fromkeys(changed))[:_MOST_INLINED_BUFFERS]  # No more could be registers.
        outside = {buffer: self.places.pop(buffer) for buffer in copied}
        for buffer, place in outside.items():
            self.f.copy(self.pointer(buffer), place, buffer.byte_size)
        yield
        for buffer, place in outside.items():
            self.f.copy(place, self.pointer(buffer), buffer.byte_size)
        self.places |= outside

    def _loop(self, loop: WhileThunk) -> None:
        f = self.f
        self.loop_depth += 1
        if loop.trip_count is None:
            with f.forever() as forever:
                self.emit(loop.condition)
                forever.exit_if(f.load(U8, self.pointer(loop.flag)).eq(0))
                self.emit(loop.body)
                self._poll()
        elif loop.trip_count:
            with f.loop(0, loop.trip_count):
                self.emit(loop.body)
                if loop.trip_count > _UNPOLLED_TRIPS or not all(map(self._is_brief, loop.body.thunks)):
                    self._poll()
        self.loop_depth -= 1

    def _is_brief(self, thunk: Thunk) -> bool:
        if isinstance(thunk, KernelThunk):
            return (
                sum(phase.cycles for phase in self.code.kernels[thunk.kernel].kernel.phases) <= _INLINE_CYCLES
            )
        return isinstance(thunk, TallyThunk) or (
            isinstance(thunk, CopyThunk) and thunk.source.byte_size <= SMALL_BYTES
        )

    def _poll(self) -> None:
        return_if_cancelled(self.f, self.context, self.start)
