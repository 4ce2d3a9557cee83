"""Programs with plenty of independent work, but little in any one kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from suites.arrays import normal, raw_key
from suites.registry import Suite

SUITE = Suite("parallel", "Parallel programs", shows_one_thread=True)


@SUITE.workload("ensemble", tolerance=1e-3)
def pendulums():
    def step(y, _):
        y = y + 0.002 * jnp.stack([y[1], -jnp.sin(y[0]) - y[1] / 9])
        return y, y[0]

    return jax.vmap(lambda y: lax.scan(step, y, length=4000)[1][::100]), (normal(540, 2),)


@SUITE.workload("ensemble")
def uneven_loops():
    """A few members take a hundred times as many trips."""

    def settle(x, trips):
        return lax.while_loop(lambda s: s[0] < trips, lambda s: (s[0] + 1, jnp.cos(s[1]) + x), (0, x))[1]

    trips = np.full(1069, 50, np.int32)
    trips[np.random.default_rng(0).choice(len(trips), 8, replace=False)] = 5000
    return jax.vmap(settle), (normal(len(trips), 4) / 9, trips)


@SUITE.workload("ensemble", tolerance=1e-2)
def markov_chains():
    def chain(key, precision):
        def step(x, key):
            noise, coin = jax.random.split(key)
            y = x + 0.2 * jax.random.normal(noise, x.shape)
            accept = jnp.log(jax.random.uniform(coin)) < (x @ precision @ x - y @ precision @ y) / 2
            return jnp.where(accept, y, x), (x * x).sum()

        return lax.scan(step, jnp.zeros(len(precision)), jax.random.split(key, 2000))[1].mean()

    def run(key, precision):
        return jax.vmap(chain, (0, None))(jax.random.split(key, 32), precision).mean()

    return run, (raw_key(1), np.eye(16, dtype=np.float32))


@SUITE.workload("ensemble", tolerance=1e-3)
def filters():
    def run(a, observations):
        def step(state, y):
            mean, covariance = a @ state[0], a @ state[1] @ a.T + jnp.eye(6)
            gain = jnp.linalg.solve(covariance + jnp.eye(6), covariance).T
            return (mean + gain @ (y - mean), covariance - gain @ covariance), None

        return lax.scan(step, (jnp.zeros(6), jnp.eye(6)), observations)[0][0]

    return jax.vmap(run), (normal(52, 6, 6) / 4, normal(52, 500, 6))


@SUITE.workload("ensemble", tolerance=1e-3)
def small_networks_train():
    def loss(w, x):
        return ((jnp.tanh(x @ w) @ w.T - x) ** 2).mean()

    def train(w, x):
        return lax.fori_loop(0, 500, lambda _, w: w - 0.05 * jax.grad(loss)(w, x), w)

    return jax.vmap(train, (0, None)), (normal(23, 8, 16) / 4, normal(32, 8))


@SUITE.workload("map")
def map_over_rows():
    return lambda x: lax.map(lambda row: jnp.sort(jnp.tanh(row)).cumsum(), x), (np.abs(normal(3462, 300)),)


@SUITE.workload("map")
def map_over_loops():
    def cube_root(a):
        return lax.fori_loop(0, 50, lambda _, x: x - (x * x * x - a) / (3 * x * x), a)

    return lambda a: lax.map(cube_root, a), (1 + np.abs(normal(27_035)),)


@SUITE.workload("branches")
def two_recurrences():
    def run(w, xs):
        def step(h, x):
            h = jnp.tanh(h @ w + x)
            return h, h

        return [lax.scan(step, xs[0], xs, reverse=reverse)[1] for reverse in (False, True)]

    return run, (normal(64, 64) / 16, normal(26_515, 64))


@SUITE.workload("branches")
def many_small_updates():
    def update(w):
        return w - 0.01 * jnp.tanh(w) / (1 + jnp.sqrt((w * w).mean()))

    def run(weights):
        return lax.fori_loop(0, 50, lambda _, weights: [update(w) for w in weights], weights)

    heights = [49, 63, 65, 67, 69, 51, 59, 65, 66, 68, 58, 68, 59, 70, 58, 50, 58, 60, 51, 54]
    heights += [66, 58, 61, 58, 62, 55, 49, 70, 62, 48, 57, 60, 60, 66, 55, 56, 54, 61, 63, 56]
    return run, ([normal(height, 64, seed=number) for number, height in enumerate(heights)],)


@SUITE.workload("scatter")
def deposit_particles():
    def run(x, charge):
        cell = jnp.clip(x * 32, -128, 127).astype(int) + 128
        return jnp.zeros((256, 256)).at[cell[:, 0], cell[:, 1]].add(charge)

    count = 2_541_030
    return run, (normal(count, 2), np.abs(normal(count)))
