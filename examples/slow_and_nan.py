"""A script for `fusel profile`. One line takes the time, and with `0` as argument another makes a NaN."""

import sys

import jax
import jax.numpy as jnp
import numpy as np


def loss(w, x):
    lengths = jnp.sqrt((w * w).sum(axis=1))
    kernel = jnp.exp(-jnp.sin(x[:, None] - x * lengths.mean()))
    return kernel.mean()


step = jax.jit(jax.grad(loss))
weights = np.full((4, 3), float(sys.argv[1]) if sys.argv[1:] else 1, np.float32)
for size in (2000, 2000, 3000):
    step(weights, np.linspace(0, 1, size, dtype=np.float32))
