"""When each temporary of a plan with forks is alive, and whether it belongs to a single task.

Time passes as if the tasks of a fork ran one after another. What only one task uses is private to the thread
that runs it, so other tasks may have the same place. Whatever else they use lives through the whole fork.
"""

from collections.abc import Sequence

from fusel.analysis.packing import Interval
from fusel.hlo import ops
from fusel.hlo.nesting import one_level_deeper
from fusel.planning.buffers import Copy, Fork, Plan, Storage

Tasks = tuple[tuple[Fork, Plan], ...]  # Those around a step, the outermost first.


class Lifetimes:
    def __init__(self, plan: Plan, temporaries: Sequence[Storage], most_bytes: int) -> None:
        """A branch runs once, so it leaves arrays of more than `most_bytes` in the memory around it."""
        self._now = 0
        self._temporaries = set(temporaries)
        self._lives: dict[Storage, tuple[int, int]] = {}
        self._homes: dict[Storage, Tasks] = {}
        self._spans: dict[Fork, tuple[int, int]] = {}
        self._used: dict[Fork, dict[Storage, None]] = {}
        self._walk(plan, ())
        for storage, home in self._homes.items():
            while home and home[-1][0].counter is None and storage.byte_size > most_bytes:
                home = self._homes[storage] = home[:-1]
        self._shared = {
            fork: [each for each in used if all(fork is not other for other, _ in self._homes[each])]
            for fork, used in self._used.items()
        }
        for fork, shared in self._shared.items():
            start, end = self._spans[fork]
            for storage in shared:
                first, last = self._lives[storage]
                self._lives[storage] = min(first, start), max(last, end)

    def intervals(self) -> list[Interval]:
        return [Interval(*life, storage.byte_size) for storage, life in self._lives.items()]

    def apply(self) -> None:
        for storage, life in self._lives.items():
            storage.first, storage.last = life
            storage.is_private = bool(self._homes[storage])
        for fork, shared in self._shared.items():
            fork.shared = shared

    @one_level_deeper
    def _walk(self, plan: Plan, tasks: Tasks) -> None:
        for step in plan.steps:
            if isinstance(step, Copy):
                self._step([step.source, step.destination], tasks)
            elif isinstance(step, Fork):
                start = self._now + 1
                self._used.setdefault(step, {})
                for branch in step.branches:
                    inside = (*tasks, (step, branch))
                    self._step([step.counter], inside)
                    self._walk(branch, inside)
                self._spans[step] = start, self._now
            else:
                self._step([*step.operands, *step.results, step.workspace], tasks)
                for callee in step.callees:
                    self._walk(callee, tasks)
                if step.callees:
                    flag = step.callees[0].results if step.instruction.op is ops.WHILE else []
                    self._step([*step.operands, *step.results, *flag], tasks)

    def _step(self, storages: Sequence[Storage | None], tasks: Tasks) -> None:
        self._now += 1
        for storage in (each.resolved() for each in storages if each):
            if storage in self._temporaries:
                self._lives[storage] = self._lives.get(storage, (self._now,))[0], self._now
                home = self._homes.setdefault(storage, tasks)
                while home != tasks[: len(home)]:
                    home = self._homes[storage] = home[:-1]
                for fork, _ in tasks:
                    self._used[fork][storage] = None
