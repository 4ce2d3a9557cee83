"""The order that a group's instructions must keep across its devices.

The edges are operands, control edges and, for each channel, recv -> send -> recv-done: a send waits until its
recv is posted. Companions, and the members of a collective, are one node. No edge enters a callee.
Edges are read from the instructions at each query, so they may change in between.
"""

from collections.abc import Callable, Iterable, Iterator

from fusel.distributed.deadlock import deadlock
from fusel.distributed.structure import Members, Structure
from fusel.errors import ArgumentError
from fusel.hlo import ops
from fusel.hlo.module import Computation, Instruction

Edge = tuple[Instruction, Instruction]  # A waiter, and what it waits for.


class Ordering:
    def __init__(self, structure: Structure) -> None:
        self.structure = structure

    def predecessors(self, x: Instruction) -> list[Instruction]:
        return self._neighbours(x, self._before)

    def successors(self, x: Instruction) -> list[Instruction]:
        return self._neighbours(x, self._after)

    def roots(self) -> list[Instruction]:
        """The instructions that nothing waits for."""
        together = self.structure.together
        return [x for x in self.structure.places.instructions() if not any(map(self._after, together(x)))]

    def visit(
        self,
        callback: Callable[[Members], object],
        starts: Iterable[Instruction],
        visited: set[Instruction] | None = None,
    ) -> None:
        """Call back once for each node that `starts` wait for, and for theirs, each after its predecessors.

        Nodes in `visited` are passed over, and those that are finished join it. A cycle raises DeadlockError.
        """
        together, visited = self.structure.together, set() if visited is None else visited
        for start in starts:
            if start in visited:
                continue
            # The path from the start, and each node's depth on it. The first member stands for its node.
            path = [(together(start), self._edges(together(start)), (start, start))]
            depths = {together(start)[0]: 0}
            while path:
                members, edges, _ = path[-1]
                for edge in edges:
                    if edge[1] not in visited:
                        node = together(edge[1])
                        if node[0] in depths:
                            taken = [step[2] for step in path[depths[node[0]] + 1 :]]
                            raise deadlock(self.structure, [*taken, edge])
                        depths[node[0]] = len(path)
                        path.append((node, self._edges(node), edge))
                        break
                else:
                    path.pop()
                    del depths[members[0]]
                    callback(members)
                    visited.update(members)

    def verify(self, computations: Iterable[Computation] | None = None) -> list[Instruction]:
        """Every instruction, in an order that all devices can follow, or DeadlockError.

        It starts from every instruction, and so finds cycles that no root leads to. `computations`, if
        given, must include the peers of each.
        """
        places = self.structure.places
        chosen = places.module_of if computations is None else dict.fromkeys(computations)
        instructions = [x for computation in chosen for x in computation.instructions]
        order: list[Instruction] = []
        # Receives are posted as early as they can be, so that sends seldom wait.
        self.visit(order.extend, [*(x for x in instructions if x.op is ops.RECV), *instructions])
        if computations is not None:
            for x in (x for x in order if places.computation(x) not in chosen):
                raise ArgumentError(f"the computation of the peer {places[x]} is not among those given")
        return order

    def _neighbours(self, x: Instruction, direct: Callable[[Instruction], Members]) -> list[Instruction]:
        together = self.structure.together
        self.structure.places.computation(x)  # Refuses a stranger.
        nodes = {together(y)[0]: None for member in together(x) for y in direct(member)}
        return [member for node in nodes for member in together(node)]

    def _edges(self, members: Members) -> Iterator[Edge]:
        return ((x, awaited) for x in members for awaited in self._before(x))

    def _before(self, x: Instruction) -> Members:
        if (x.op is ops.SEND or x.op is ops.RECV_DONE) and (channel := self.structure.channel_of(x)):
            return (*x.predecessors, channel.recv if x.op is ops.SEND else channel.send)
        return x.predecessors

    def _after(self, x: Instruction) -> Members:
        local = (*x.users, *x.control_successors)
        if (x.op is ops.RECV or x.op is ops.SEND) and (channel := self.structure.channel_of(x)):
            return (*local, channel.send if x.op is ops.RECV else channel.recv_done)
        return local
