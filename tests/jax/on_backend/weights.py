"""Weights that JAX passes as arguments are packed once. test_backend.py runs this on the backend."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusel.analysis import likely_weights
from fusel.compiler import fixed_arguments
from fusel.compiler.unbound import Prologue

X = np.eye(8, 64, dtype=np.float32)


def checkpoint(seed):
    return list(np.random.default_rng(seed).integers(-1, 2, (5, 64, 64)).astype(np.float32))


def network(weights, x):
    for w in weights:
        x = abs(x @ w) % 3
    return x


@pytest.fixture
def prologues(monkeypatch):
    """A weak reference to a result of each that ran."""
    done, run = [], Prologue.run

    def watched(*arguments):
        results = run(*arguments)
        done.append(weakref.ref(results[0]))
        return results

    monkeypatch.setattr(Prologue, "run", watched)
    monkeypatch.setattr(likely_weights, "_FEWEST_BYTES", 0)
    return done


def fresh():
    return jax.jit(lambda weights, x: network(weights, x))


def test_packed_weights_are_kept_while_their_buffers_live_and_are_not_donated(prologues):
    run, values = fresh(), checkpoint(0)
    weights = jax.device_put(values)
    for x in X, 2 * X, X:
        assert np.array_equal(run(weights, x), network(values, x))
    assert len(prologues) == 1 and prologues[0]() is not None
    weights[2] = jax.jit(jnp.negative, donate_argnums=0)(weights[2])
    values[2] = -values[2]
    assert prologues[0]() is None
    assert np.array_equal(run(weights, X), network(values, X))
    del weights
    assert len(prologues) == 2 and prologues[1]() is None


def test_weights_that_keep_changing_are_no_longer_packed(prologues):
    run = fresh()
    for seed in range(5):
        assert np.array_equal(run(checkpoint(seed), X), network(checkpoint(seed), X))
    assert len(prologues) == 2


def test_borrowed_memory_is_read_on_every_call(prologues, monkeypatch):
    assert fixed_arguments.is_own_array(np.asarray(X)) is False
    monkeypatch.setattr(fixed_arguments, "is_own_array", lambda _: False)
    values = checkpoint(0)
    assert np.array_equal(fresh()(values, X), network(values, X))
    assert prologues == []


def test_nothing_is_packed_beyond_the_budget(prologues, monkeypatch):
    monkeypatch.setattr(fixed_arguments, "memory_bytes", lambda: 1000)
    values = checkpoint(0)
    assert np.array_equal(fresh()(values, X), network(values, X))
    assert prologues == []


def test_closed_over_weights_are_packed_once_even_with_effects(prologues):
    values = checkpoint(0)
    run = jax.jit(lambda x: (jax.debug.callback(lambda: None, ordered=True), network(values, x))[1])
    for x in X, 2 * X, X, X:
        assert np.array_equal(run(x), network(values, x))
    assert len(prologues) == 1
