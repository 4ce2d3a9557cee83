"""Compiles the functions of a program while the later ones are still being written.

A function of some size is an object of its own, which later programs can use again. Small ones share objects,
since each has a fixed cost, and so do those that hardly ever run, on which LLVM spends less.
"""

from fusel.backends.protocol import ObjectStore
from fusel.collector import collect_meanwhile
from fusel.native.builder import Builder
from fusel.native.emission import start_object
from fusel.native.turns import Job, add_worker
from fusel.native.unit import Unit
from fusel.runtime.resources import choose_threads

# In instructions. An object costs LLVM what about 30 hot ones do.
_OBJECT, _SMALL = 30, 60
_WRITING = 1 / 3  # The time to write an instruction, beside the time to compile it.
_SHARED_OBJECT = {False: 400, True: 1500}  # By whether they are cold.


class Objects:
    def __init__(self, store: ObjectStore) -> None:
        self._store = store
        self._threads = choose_threads(None)
        self._workers = max(1, self._threads - 1)  # While this thread is writing.
        self._taken: set[Builder] = set()
        self._waiting: dict[bool, list[Builder]] = {False: [], True: []}
        self._backlog = 0.0  # LLVM's, by a model and not a clock, so that every run makes the same objects.
        self._found: list[bytes] = []
        self._jobs: list[tuple[Job[bytes], str | None]] = []  # With the text, of one that is to be kept.

    def take(self, function: Builder) -> None:
        """It is complete, and so is all that it refers to."""
        self._taken.add(function)
        is_cold, self._backlog = function.is_cold, max(0, self._backlog - function.size * _WRITING)
        if is_cold or function.size < _SMALL:
            self._waiting[is_cold].append(function)
            if _size(self._waiting[is_cold]) >= _SHARED_OBJECT[is_cold] or not (is_cold or self._backlog):
                self._start_waiting(is_cold)
        else:
            self._start([function], is_cold)

    def take_rest(self, unit: Unit) -> None:
        for function in sorted(unit.functions, key=lambda function: -function.size):
            if function not in self._taken:
                self.take(function)
        last = self._waiting[False]
        if _size(last) > self._backlog + 2 * _OBJECT and len(last) > 1:  # Else all would wait for these.
            last.sort(key=lambda function: -function.size)
            self._start(last[::2], False)
            del last[::2]
        for is_cold in (False, True):
            self._start_waiting(is_cold)

    def _start_waiting(self, is_cold: bool) -> None:
        if functions := self._waiting[is_cold]:
            self._start(functions, is_cold)
            functions.clear()

    def _start(self, functions: list[Builder], is_cold: bool) -> None:
        """Cold code is hardly quicker to look up than to compile."""
        unit = functions[0].unit
        text = unit.text_of(functions)
        self._backlog += 0 if is_cold else _OBJECT + _size(functions)
        if not is_cold and (kept := self._store.fetch(text)) is not None:
            self._found.append(kept)
        else:
            job = start_object(text, unit.target, is_cold=is_cold, workers=self._workers)
            self._jobs.append((job, None if is_cold else text))

    def finish(self) -> tuple[bytes, ...]:
        """In an order that does not depend on which were found."""
        add_worker(self._threads)
        collect_meanwhile()
        for job, text in self._jobs:
            self._found.append(job.result())
            if text:
                self._store.keep(text, self._found[-1])
        return tuple(sorted(self._found))

    def abandon(self) -> None:
        for job, _ in self._jobs:
            job.is_wanted = False


def _size(functions: list[Builder]) -> int:
    return sum(function.size for function in functions)
