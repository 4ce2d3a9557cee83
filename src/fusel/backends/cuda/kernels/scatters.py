"""Scatters, whose updates may meet in one element.

Few updates are applied in order, with threads only along the axes on which they cannot meet. Many get a
thread each, if they commute or overwrite. Only floats that are added or multiplied that way can differ from
the interpreter's, in their rounding.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from fusel.backends.cuda.kernels.grids import Grid, block_size
from fusel.backends.cuda.kernels.threads import Packet, Team, locate
from fusel.backends.cuda.nvptx import atomic_update, compare_and_swap
from fusel.hlo import ops
from fusel.hlo.module import Computation
from fusel.index.expr import Expr, Variable, linearize
from fusel.loops import ir
from fusel.loops.elements import storage_type
from fusel.loops.elementwise import emit_computation
from fusel.loops.kernel import Frame, Kernel
from fusel.loops.points import Memory
from fusel.loops.reducers import commutative_operations
from fusel.loops.sizes import ceiling
from fusel.loops.transform import digit_stride
from fusel.native.types import U32
from fusel.native.value import Value

_MOST_IN_ORDER = 64

Place = dict[Variable, Expr]
Action = Callable[[Team, Memory, Place], None]


def scatter_kernel(stage: ir.Stage, bind: Callable[[Team], Memory]) -> Kernel:
    return _Scatter(stage, bind).kernel()


class _Scatter:
    def __init__(self, stage: ir.Stage, bind: Callable[[Team], Memory]) -> None:
        self.stage = stage
        self.bind = bind
        self.target = stage.stores[0]
        combine = self.target.operands[0]
        assert isinstance(combine, ir.Combine)
        self.combiner = combine.computation
        self.updates = combine.operands[len(stage.stores) :]

    def kernel(self) -> Kernel:
        stage, dtype = self.stage, self.target.dtype
        apart = [axis for axis in stage.axes if digit_stride([self.target], axis)]
        if math.prod(axis.extent for axis in stage.axes if axis not in apart) > _MOST_IN_ORDER:
            everywhere = partial(self._grid, list(stage.axes))
            if _overwrites(self.combiner) and stage.point_count < 2**32:
                steps = (partial(self._claim, "and"), partial(self._claim, "umax"), self._write_if_last)
                return Kernel(
                    tuple(map(everywhere, steps)), U32.element_bytes * self.target.buffer.element_count
                )
            if len(stage.stores) == 1 and dtype.byte_size >= 4 and commutative_operations(self.combiner):
                return Kernel((everywhere(self._update_atomically),))
        return Kernel((self._grid(apart, self._update),))

    def _grid(self, parallel: list[Variable], act: Action) -> Grid:
        """A thread for each point of `parallel`, which acts in order on its updates that are in range."""
        count = math.prod(axis.extent for axis in parallel)
        threads = block_size(count)
        blocks = ceiling(count, threads)

        def emit(frame: Frame) -> None:
            team = Team(frame, threads)
            memory, first = self.bind(team), team.indices.variable(frame.task, blocks) * threads
            with team.within(first + team.thread, count) as slot, self._rest(team, parallel) as place:
                place |= locate(slot, {axis: axis.extent for axis in parallel})
                (point,) = Packet(memory, place).compute(self.stage.guards)
                with ExitStack() as guarded:
                    for guard in self.stage.guards:
                        guarded.enter_context(team.f.when(point.values[guard]))
                    act(team, memory, place)

        return Grid(emit, blocks, threads=threads)

    @contextmanager
    def _rest(self, team: Team, parallel: list[Variable]) -> Iterator[Place]:
        with ExitStack() as loops:
            serial = (axis for axis in self.stage.axes if axis not in parallel)
            yield {axis: loops.enter_context(team.loop(axis.extent)) for axis in serial}

    def _update(self, team: Team, memory: Memory, place: Place) -> None:
        Packet(memory, place).run(self.stage.stores)

    def _position(self, memory: Memory, place: Place) -> Expr:
        packet = Packet(memory, place)
        return packet.position(self.target, *packet.compute(self.target.operands[1:]))

    def _update_atomically(self, team: Team, memory: Memory, place: Place) -> None:
        """The GPU's own atomic addition of floats flushes subnormals, so those compare and swap."""
        f, type = team.f, storage_type(self.target.dtype)
        address = team.indices.address(
            memory.pointers[self.target.buffer], self._position(memory, place), type
        )
        update = Packet(memory, place).compute(self.updates)[0].values[self.updates[0]]
        if not type.is_float and self.combiner.root.op is ops.ADD:
            atomic_update("add", address, update)
            return
        zero = f.constant(type.unsigned, 0)
        guess = f.variable(zero)
        with f.forever() as loop:
            old = guess.get()
            (new,) = emit_computation(f, self.combiner, [old.bitcast(type), update])
            guess.set(found := compare_and_swap(address, old, new.bitcast(zero.type)))
            loop.exit_if(found.eq(old))

    def _ticket(self, team: Team, memory: Memory, place: Place) -> tuple[Value, Value]:
        """Where the number of an element's last update is kept, and the number of this one."""
        number = linearize(
            [place[axis] for axis in self.stage.axes], [axis.extent for axis in self.stage.axes]
        )
        address = team.indices.address(team.frame.workspace, self._position(memory, place), U32)
        return address, team.indices.value(number).to(U32)

    def _claim(self, operation: str, team: Team, memory: Memory, place: Place) -> None:
        """With `and`, this only brings the workspace's garbage down to no more than the last number."""
        atomic_update(operation, *self._ticket(team, memory, place))

    def _write_if_last(self, team: Team, memory: Memory, place: Place) -> None:
        address, number = self._ticket(team, memory, place)
        with team.f.when(team.f.load(U32, address).eq(number)):
            self._update(team, memory, place)


def _overwrites(combiner: Computation) -> bool:
    roots = combiner.root.operands if combiner.root.op is ops.TUPLE else (combiner.root,)
    return list(roots) == list(combiner.parameters[len(roots) :])
