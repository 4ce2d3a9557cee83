"""Runs a cluster: compiled for each signature, lazily, with its own nodes as the fallback."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import numpy as np

from fusel.compiler.driver import compile_module
from fusel.errors import UnsupportedError
from fusel.tf.clustering.flags import Flags
from fusel.tf.execution.dataflow import Plan
from fusel.tf.translation.specialization import Execute, Specialization, Specializer
from fusel.tf.translation.weights import prepare_weights
from fusel.tf.values import Value

# A cluster with more compiles than this, and fewer runs for each, compiles nothing new from then on.
_FREE_COMPILES, _RUNS_PER_COMPILE = 10, 50
_MOST_REMEMBERED = 4096  # Signatures that were seen once.


class ClusterKernel:
    """The arrays that it returns are new, and shared with nothing."""

    def __init__(
        self, specializer: Specializer, plan_fallback: Callable[[], Plan], flags: Flags, must_compile: bool
    ) -> None:
        self._specializer = specializer
        self._plan_fallback = plan_fallback
        self._is_strict = must_compile or not flags.enable_lazy_compilation
        self._has_stopped = flags.always_defer_compilation and not must_compile
        self._compiled: dict[Hashable, tuple[Specialization, Execute]] = {}
        self._seen_once: set[Hashable] = set()
        self._run_count = 0

    def __call__(self, *arguments: Value) -> Sequence[Value]:
        self._run_count += 1
        signature = self._specializer.signature(arguments)
        found = self._compiled.get(signature)
        if found is None and signature is not None and self._is_due(signature):
            found = self._compile(signature, arguments)
        if found is None:
            return [x.copy() if isinstance(x, np.ndarray) else x for x in self._fallback.run(arguments)]
        return found[0].run(found[1], arguments)

    @cached_property
    def _fallback(self) -> Plan:
        return self._plan_fallback()

    def _is_due(self, signature: Hashable) -> bool:
        count = len(self._compiled)
        if not self._is_strict and count > _FREE_COMPILES and self._run_count < _RUNS_PER_COMPILE * count:
            self._has_stopped = True
        if self._has_stopped:
            return False
        if self._is_strict or not count or signature in self._seen_once:
            return True
        if len(self._seen_once) >= _MOST_REMEMBERED:
            self._seen_once.clear()
        self._seen_once.add(signature)
        return False

    def _compile(
        self, signature: Hashable, arguments: Sequence[Value]
    ) -> tuple[Specialization, Execute] | None:
        try:
            module, specialization = self._specializer.specialize(arguments)
            prepare_weights(module)
            self._compiled[signature] = (
                specialization,
                compile_module(module),
            )
        except UnsupportedError as error:
            message = f"{self._specializer.function.name} cannot be compiled: {error}"
            if self._is_strict:
                raise UnsupportedError(message) from None
            warnings.warn(f"{message}. Its nodes run one by one.", RuntimeWarning, stacklevel=1)
            self._has_stopped = True
        return self._compiled.get(signature)
