"""The benchmark programs, at full size, against XLA."""

import jax
import numpy as np
import pytest
from suites.kernels import SUITE

import fusel


@pytest.mark.parametrize("name", SUITE.workloads)
def test_workload_agrees_with_xla_in_a_tight_arena(name):
    function, arguments = SUITE.workloads[name].builder()
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    program = fusel.compile(lowered.as_text("hlo"))
    results = jax.tree.leaves(program(*jax.tree.leaves(arguments)))
    for result, expected in zip(results, jax.tree.leaves(lowered.compile()(*arguments)), strict=True):
        tolerance = 0 if expected.dtype.kind in "biu" else 2e-4 * np.abs(expected).max()
        np.testing.assert_allclose(result, np.asarray(expected), rtol=0, atol=tolerance, strict=True)
    assert program.memory.arena_bytes <= 1.25 * program.memory.peak_live_bytes
