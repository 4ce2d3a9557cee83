"""Compile a JAX function or HLO text, check its result, and look at how it was compiled."""

import dataclasses

import jax
import numpy as np

import fusel
from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.cpu.machine import host_cpu
from fusel.compiler.compilation import Compilation
from fusel.hlo.tolerance import mismatch
from fusel.runtime.executable import Executable
from fusel.runtime.thunks import CopyThunk, KernelThunk, WhileThunk


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def whole(*shape, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(np.float32)


class Compiled:
    def __init__(self, program, *arguments, vector_bytes=None, **machine):
        if callable(program):
            program = jax.jit(program).lower(*arguments).as_text()
        target = dataclasses.replace(host_cpu(), **machine)
        if vector_bytes:
            target = dataclasses.replace(target, vector_bytes=vector_bytes)
        self.module, self.arguments = (
            fusel.parse(program) if isinstance(program, str) else program,
            jax.tree.leaves(arguments),
        )
        self.compilation = Compilation(self.module, CpuBackend(), target, verify=True)
        self.image = self.compilation.image()

    def run(self, threads=2):
        return Executable(self.image, threads)(*self.arguments)

    def check(self, exact=True):
        """The result is the interpreter's, whatever the number of threads, and the arguments are intact."""
        before = [np.copy(argument) for argument in self.arguments]
        result = self.run(threads=1)
        assert mismatch(result, fusel.evaluate(self.module, *before), exact=exact) is None
        assert mismatch(self.run(threads=3), result, exact=True) is None
        assert mismatch(self.arguments, before, exact=True) is None
        return self

    @property
    def kernels(self):
        return [thunk for thunk in walk(self.compilation.thunks.thunks) if isinstance(thunk, KernelThunk)]

    @property
    def bytes_copied_in_loops(self):
        loops = [thunk for thunk in walk(self.compilation.thunks.thunks) if isinstance(thunk, WhileThunk)]
        copies = (thunk for loop in loops for thunk in walk(loop) if isinstance(thunk, CopyThunk))
        return max((copy.source.byte_size for copy in copies), default=0)

    @property
    def arena_bytes(self):
        return self.image.interface.arena_bytes


def walk(thunk):
    yield thunk
    for child in thunk.children():
        yield from walk(child)
