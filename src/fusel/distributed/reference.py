"""Interprets a group on NumPy: the definition of what its compiled form must compute.

Devices take turns, each running until it needs a message that has not been sent. A collective is every member
sending its operands to every other, and then working out its own result.
"""

from collections import defaultdict, deque
from collections.abc import Generator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from fusel.distributed.operations import COLLECTIVES, IDS, collective_kind, is_host_transfer
from fusel.distributed.plan import GroupPlan
from fusel.errors import ExecutionError, UnsupportedError
from fusel.hlo import ops
from fusel.hlo.arguments import flatten, nest
from fusel.hlo.dtype import Array
from fusel.hlo.interpreter import Interpreter
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.ops.definition import Value
from fusel.hlo.shape import AnyShape
from fusel.native.float_mode import standard_mode

Turns = Generator[Instruction, None, Any]  # Yields what it waits at, and returns a value.


@standard_mode()
def evaluate_group(plan: GroupPlan, arguments: object) -> list[Value]:
    reference, results = _Reference(plan), {}
    running = {}
    for device, leaves in enumerate(map(iter, plan.device_arguments(arguments))):
        entry = plan.module(device).entry
        running[device] = reference.call(device, entry, [nest(x.shape, leaves) for x in entry.parameters])
    with np.errstate(all="ignore"):
        while running:
            progress, waits = (reference.moved, len(running)), []
            for device, turns in list(running.items()):
                try:
                    waits.append(f"device {device} waits at {next(turns).name}")
                except StopIteration as end:
                    results[device] = end.value
                    del running[device]
            if progress == (reference.moved, len(running)):
                raise ExecutionError(f"no device can go on: {', '.join(waits)}")
    return [
        nest(plan.module(device).entry.root.shape, (leaf.copy() for leaf in flatten(results[device])))
        for device in plan.reporting_devices
    ]


def _filled(shape: AnyShape, *values: Value) -> Value:
    """`values` as the first leaves of `shape`, and zeros as the rest."""
    given = flatten(values)
    return nest(shape, [*given, *(np.zeros(s.dims, s.dtype.numpy) for s in shape.leaves[len(given) :])])


class _Reference:
    def __init__(self, plan: GroupPlan) -> None:
        self.plan = plan
        self.interpreter = Interpreter()
        self.messages: dict[tuple[int, int, int], deque[Any]] = defaultdict(deque)
        self.moved = 0

    def call(self, device: int, computation: Computation, arguments: Sequence[Value]) -> Turns:
        if computation not in self.plan.schedules:
            return self.interpreter.call(computation, arguments)
        values: dict[Instruction, Value] = dict(zip(computation.parameters, arguments, strict=True))
        for x in self.plan.schedules[computation]:
            if x not in values:
                values[x] = yield from self._run(device, x, [values[operand] for operand in x.operands])
        return values[computation.root]

    def _run(self, device: int, x: Instruction, operands: list[Any]) -> Turns:
        op = x.op
        if is_host_transfer(x):
            raise UnsupportedError(f"the interpreter has no host for {op.name} {x.name}")
        if op in COLLECTIVES:
            results = yield from self._collective(device, x, operands)
            repeated = operands if ops.collective_result(x) is not x.shape else ()
            return _filled(x.shape, *repeated, *results)
        if op in IDS:
            return np.array(divmod(device, self.plan.topology.partitions)[IDS.index(op)], np.uint32)
        if op is ops.SEND:
            self._send(x, device, self.plan.peer(x, device), operands[0])
            return _filled(x.shape, operands[0])
        if op is ops.RECV_DONE:
            return _filled(x.shape, (yield from self._receive(x, self.plan.peer(x, device), device)))
        if op in (ops.RECV, ops.SEND_DONE):
            return _filled(x.shape)
        if op in (ops.CALL, ops.FUSION):
            return (yield from self.call(device, x.called[0], operands))
        if op is ops.CONDITIONAL:
            index, *given = operands
            taken = int(not index) if index.dtype == bool else int(index) if 0 <= index < len(given) else -1
            return (yield from self.call(device, x.called[taken], [given[taken]]))
        if op is ops.WHILE:
            while (yield from self.call(device, x.called[0], operands)):
                operands = [(yield from self.call(device, x.called[1], operands))]
            return operands[0]
        return op.evaluate(self.interpreter, x, *operands)

    def _send(self, x: Instruction, source: int, target: int, value: object) -> None:
        self.messages[self.plan.links[x], source, target].append(value)
        self.moved += 1

    def _receive(self, x: Instruction, source: int, target: int) -> Turns:
        while not (queue := self.messages[self.plan.links[x], source, target]):
            yield x
        self.moved += 1
        return queue.popleft()

    def _collective(self, device: int, x: Instruction, operands: list[Array]) -> Turns:
        kind, group = collective_kind(x), self.plan.group(x, device)
        sources = targets = group
        if kind is ops.COLLECTIVE_PERMUTE:
            sources = tuple(source for source, target in self.plan.groups(x) if target == device)
            targets = tuple(target for source, target in self.plan.groups(x) if source == device)
        for target in targets:
            self._send(x, device, target, operands)
        given: list[list[Array]] = []
        for source in sources:
            given.append((yield from self._receive(x, source, device)))
        if kind in (ops.COLLECTIVE_PERMUTE, ops.COLLECTIVE_BROADCAST):
            return given[0] if given else list(map(np.zeros_like, operands))
        position, axes = group.index(device), x.attrs.dimensions
        if kind is ops.ALL_TO_ALL and not axes:
            return [theirs[position] for theirs in given]
        columns = [list(column) for column in zip(*given, strict=True)]
        if kind in (ops.ALL_TO_ALL, ops.REDUCE_SCATTER):
            columns = [[np.split(a, len(group), axes[0])[position] for a in column] for column in columns]
        if x.called:
            return [
                reduce(lambda *pair: self.interpreter.map(x.called[0], pair)[0], each) for each in columns
            ]
        return [np.concatenate(column, axes[0]) for column in columns]
