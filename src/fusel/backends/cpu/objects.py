"""Compiles the functions of a program while the later ones are still being written.

A function of some size is an object of its own, which later programs can use again. Small ones share objects,
since each has a fixed cost, and so do those that hardly ever run, on which LLVM spends less.
"""

from fusel.backends.protocol import ObjectStore
from fusel.native.builder import Builder
from fusel.native.emission import start_object
from fusel.native.turns import Job, add_worker
from fusel.native.unit import Unit
from fusel.runtime.resources import choose_threads

# In instructions. An object costs LLVM what about 30 hot ones do.
_SMALL = 60
_SHARED_OBJECT = {False: 400, True: 1500}  # By whether they are cold.


class Objects:
    def __init__(self, store: ObjectStore) -> None:
        self._store = store
        self._threads = choose_threads(None)
        self._workers = max(1, self._threads - 1)  # While this thread is writing.
        self._taken: set[Builder] = set()
        self._waiting: dict[bool, list[Builder]] = {False: [], True: []}
        self._found: list[bytes] = []
        self._jobs: list[tuple[Job[bytes], str | None]] = []  # With the text, of one that is to be kept.

    def take(self, function: Builder) -> None:
        """It is complete, and so is all that it refers to."""
        self._taken.add(function)
        is_cold = function.is_cold
        if is_cold or function.size < _SMALL:
            self._waiting[is_cold].append(function)
            if sum(each.size for each in self._waiting[is_cold]) >= _SHARED_OBJECT[is_cold]:
                self._start_waiting(is_cold)
        else:
            self._start([function], is_cold)

    def take_rest(self, unit: Unit) -> None:
        for function in sorted(unit.functions, key=lambda function: -function.size):
            if function not in self._taken:
                self.take(function)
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
        if not is_cold and (kept := self._store.fetch(text)) is not None:
            self._found.append(kept)
        else:
            job = start_object(text, unit.target, is_cold=is_cold, workers=self._workers)
            self._jobs.append((job, None if is_cold else text))

    def finish(self) -> tuple[bytes, ...]:
        """In an order that does not depend on which were found."""
        add_worker(self._threads)
        for job, text in self._jobs:
            self._found.append(job.result())
            if text:
                self._store.keep(text, self._found[-1])
        return tuple(sorted(self._found))

    def abandon(self) -> None:
        for job, _ in self._jobs:
            job.is_wanted = False
