"""Runs passes in order. Verifying and timing belong here, so that no pass has to think of them."""

import time
from collections.abc import Callable

from fusel.errors import VerifyError
from fusel.hlo.module import Module

Pass = Callable[[Module], bool]  # Changes the module in place and says whether it did.
Observer = Callable[[str, float, bool], None]  # A pass's name, its seconds and whether it changed anything.


class BrokenPassError(Exception):
    """A pass made a valid module invalid. That is a bug in fusel, so this is no FuselError."""


class Pipeline:
    """Passes and other pipelines in order."""

    def __init__(self, *passes: "Pass | Pipeline") -> None:
        self.passes = passes

    def __call__(self, module: Module) -> bool:
        return self.run(module)

    def run(self, module: Module, *, verify: bool = False, observe: Observer | None = None) -> bool:
        changed = False
        for step in self.passes:
            if isinstance(step, Pipeline):
                changed |= step.run(module, verify=verify, observe=observe)
            else:
                changed |= _run_pass(step, module, verify, observe)
        return changed


def _run_pass(step: Pass, module: Module, verify: bool, observe: Observer | None) -> bool:
    name = getattr(step, "__name__", type(step).__name__)
    start = time.perf_counter()
    changed = step(module)
    if observe:
        observe(name, time.perf_counter() - start, changed)
    if verify:
        from fusel.hlo import verifier

        try:
            verifier.verify(module)
        except VerifyError as error:
            raise BrokenPassError(f"the pass {name} broke the module: {error}") from error
    return changed
