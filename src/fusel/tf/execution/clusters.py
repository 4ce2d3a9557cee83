"""Runs a cluster: compiled for each signature, lazily, with its own nodes as the fallback.

Where signatures keep changing and no one program can serve them, it runs as smaller clusters that can.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from fusel.compiler.driver import compile_module
from fusel.errors import UnsupportedError
from fusel.forks import cached_property
from fusel.hlo.module import Module
from fusel.tf.clustering.constants import Rule, makes_size_of_data, may_defeat_padding
from fusel.tf.clustering.flags import Flags
from fusel.tf.execution.dataflow import Plan
from fusel.tf.execution.varying import VaryingPrograms
from fusel.tf.translation.specialization import Execute, Specialization, Specializer
from fusel.tf.translation.weights import prepare_weights
from fusel.tf.values import Value, Variable

# A cluster with more compiles than this, and fewer runs for each, compiles nothing new from then on.
_FREE_COMPILES, _RUNS_PER_COMPILE = 10, 50
_MOST_REMEMBERED = 4096  # Signatures.
_PATIENCE = 2  # Changes of shape before a program is made for a range of them.


class ClusterKernel:
    """The arrays that it returns are new, and shared with nothing."""

    def __init__(
        self,
        specializer: Specializer,
        plan_fallback: Callable[[], Plan],
        plan_parts: Callable[[Rule], Plan | None],
        flags: Flags,
        must_compile: bool,
    ) -> None:
        self._specializer = specializer
        self._plan_fallback, self._plan_parts = plan_fallback, plan_parts
        self._is_strict = must_compile or not flags.enable_lazy_compilation
        self._has_stopped = flags.always_defer_compilation and not must_compile
        self._compiled: dict[Hashable, tuple[Specialization, Execute]] = {}
        self._counts: dict[Hashable, int] = {}  # Of the runs of signatures that have no program.
        self._varying = None if self._has_stopped else VaryingPrograms(specializer, _compile, _PATIENCE)
        self._run_count = self._change_count = 0
        self._parts: Plan | None = None

    def __call__(self, *arguments: Value) -> Sequence[Value]:
        self._run_count += 1
        signature = self._specializer.signature(arguments)
        found = self._compiled.get(signature)
        if found is None and signature is not None:
            if len(self._counts) >= _MOST_REMEMBERED:
                self._counts.clear()
            count = self._counts[signature] = self._counts.get(signature, 0) + 1
            self._change_count += count == 1 and bool(self._compiled)
            if self._change_count == _PATIENCE and count == 1:
                self._parts = self._plan_parts(makes_size_of_data)
            # A signature that keeps coming gets a program of its own, which wastes nothing on padding.
            if count >= _RUNS_PER_COMPILE and self._is_due(count):
                found = self._compile(signature, arguments)
            elif self._parts:
                pass
            elif self._varying and (results := self._varying.run(arguments, signature)) is not None:
                return results
            elif self._is_due(count):
                found = self._compile(signature, arguments)
            elif count == 1 and self._change_count >= _PATIENCE:
                self._parts = self._parts_around_padding
        if found is None:
            return _run_plan(self._parts, arguments) if self._parts else self._run_nodes(arguments)
        return found[0].run(found[1], arguments)

    def _run_nodes(self, arguments: Sequence[Value]) -> Sequence[Value]:
        return _run_plan(self._fallback, arguments)

    @cached_property
    def _fallback(self) -> Plan:
        return self._plan_fallback()

    @cached_property
    def _parts_around_padding(self) -> Plan | None:
        return self._plan_parts(may_defeat_padding)

    def _is_due(self, times_seen: int) -> bool:
        count = len(self._compiled)
        if not self._is_strict and count > _FREE_COMPILES and self._run_count < _RUNS_PER_COMPILE * count:
            self._has_stopped = True
        return not self._has_stopped and (self._is_strict or not count or times_seen > 1)

    def _compile(
        self, signature: Hashable, arguments: Sequence[Value]
    ) -> tuple[Specialization, Execute] | None:
        try:
            module, specialization = self._specializer.specialize(arguments)
            self._compiled[signature] = specialization, _compile(module)
        except UnsupportedError as error:
            message = f"{self._specializer.function.name} cannot be compiled: {error}"
            if self._is_strict:
                raise UnsupportedError(message) from None
            warnings.warn(f"{message}. Its nodes run one by one.", RuntimeWarning, stacklevel=1)
            self._has_stopped = True
        return self._compiled.get(signature)


def _run_plan(plan: Plan, arguments: Sequence[Value]) -> Sequence[Value]:
    """As in a compiled cluster, a run that fails writes no variable."""
    saved = [(x, x.value, x.is_frozen) for x in arguments if type(x) is Variable]
    try:
        return [x.copy() if isinstance(x, np.ndarray) else x for x in plan.run(arguments)]
    except BaseException:
        for variable, value, is_frozen in saved:
            variable.value, variable.is_frozen = value, is_frozen
        raise


def _compile(module: Module) -> Execute:
    prepare_weights(module)
    return compile_module(module)
