import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compiled import Compiled, normal, whole

SLOTS = np.random.default_rng(0).integers(0, 1000, 50, dtype=np.int32)


def test_a_table_that_is_read_and_then_overwritten_is_never_copied():
    def run(table, slots):
        return lax.scan(lambda table, slot: (table.at[slot].set(-1.0), table[slot]), table, slots)

    assert Compiled(run, normal(1000), SLOTS).check().bytes_copied_in_loops < 100


def test_a_branch_updates_or_forwards_the_state_in_place():
    def run(state, flags):
        def step(state, flag):
            return lax.cond(flag, lambda s: s.at[0].add(1.0), lambda s: s, state), None

        return lax.scan(step, state, flags)[0]

    assert Compiled(run, normal(1000), SLOTS % 3 == 0).check().bytes_copied_in_loops < 100


@pytest.mark.parametrize("steps", [20, 21])
def test_a_stencil_alternates_between_two_buffers(steps):
    def step(_, u):
        return u.at[1:-1, 1:-1].set(0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]))

    compiled = Compiled(lambda u: lax.fori_loop(0, steps, step, u), normal(40, 45)).check()
    assert compiled.bytes_copied_in_loops == 0
    assert compiled.arena_bytes <= 40 * 45 * 4 + 64


@pytest.mark.parametrize("size", [3, 1000])
@pytest.mark.parametrize("steps", [20, 21])
def test_loop_states_may_swap_repeat_and_pass_through(size, steps):
    def run(a, b, c):
        def step(_, state):
            a, b, c, _ = state
            return b, a, jnp.roll(c, 1) + a, c

        return lax.fori_loop(0, steps, step, (a, b, c, c)), a

    Compiled(run, *(whole(size, seed=seed) for seed in range(3))).check()


def test_an_update_leaves_a_value_that_is_still_needed_alone():
    def run(x, start):
        y = x * 2
        return lax.dynamic_update_slice(y, y[:300] + 1, [start]), y

    Compiled(run, whole(1000), np.int32(100)).check()


def test_temporaries_share_the_arena():
    def run(x):
        for _ in range(10):
            x = jnp.sort(x)[::-1] - 1
        return x

    interface = Compiled(run, whole(2000)).check().image.interface
    assert interface.arena_bytes <= 1.25 * interface.peak_live_bytes
