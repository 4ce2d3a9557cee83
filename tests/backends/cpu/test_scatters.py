"""Scatters whose places and updates are computed in vectors, and gathers from tables in registers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compiled import Compiled, normal, whole

from fusel.backends.cpu.machine import host_cpu

SCATTERS = {
    "computed": lambda x: jnp.zeros(40).at[(x * 6).astype(int).ravel()].add((x * x).ravel()),
    "the last update wins": lambda x: (
        jnp.zeros((5, 7)).at[x.astype(int), (x * x).astype(int)].set(x.T.ravel().reshape(x.shape))
    ),
    "short rows": lambda x: jnp.zeros((6, 3)).at[(x[:, 0] * 2).astype(int)].max(x[:, :3] * x[:, 4:5]),
    "batched": jax.vmap(lambda x: jnp.zeros(6, jnp.bfloat16).at[(x * 2).astype(int)].add(1)),
    "histogram": lambda x: jnp.histogram(x, 50, (-3, 4))[0],
    "complex products": lambda x: jnp.ones(900, "c8").at[jnp.arange(x.size) * 2].mul((x + 1j).ravel()),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_a_scatter_keeps_its_order_and_drops_what_does_not_fit(name):
    Compiled(SCATTERS[name], whole(61, 19)).check()


def test_the_arithmetic_of_a_scatter_is_in_vectors():
    compiled = Compiled(lambda x, i: jnp.zeros(9).at[i].add(jnp.sqrt(x)), whole(1024), np.arange(1024) % 9)
    assert "llvm.sqrt.v" in (code := compiled.compilation.code().listing("llvm"))
    assert "llvm.sqrt.f32" not in code


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1"])
def test_tables_of_any_length_are_read_within_their_bounds(dtype):
    def look_up(tables, places):
        rows = lax.map(lambda row: row.take(places[:21], mode="clip"), tables[-2][:85].reshape(5, 17))
        return [table.take(places, mode="clip") for table in tables], rows

    tables = [(normal(length) * 50).astype(dtype) for length in (2, 8, 17, 32, 100, 700)]
    with jax.enable_x64():
        compiled = Compiled(look_up, tables, np.int32([*range(-3, 104), 699, 700] * 299)).check()
    if dtype == "f4" and host_cpu().has("avx2"):
        assert re.search("avx2.permd|vpermi2var.d", compiled.compilation.code().listing("llvm"))
