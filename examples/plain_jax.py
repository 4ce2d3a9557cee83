"""Fit a line with nothing but JAX. With JAX_PLATFORMS=fusel, all of it runs on fusel."""

import jax
import jax.numpy as jnp


@jax.jit
def fit(x, y):
    def descend(_, line):
        return line - 0.3 * jax.grad(lambda line: jnp.mean((jnp.polyval(line, x) - y) ** 2))(line)

    return jax.lax.fori_loop(0, 100, descend, jnp.zeros(2))


if __name__ == "__main__":
    x = jnp.linspace(-1, 1, 64)
    slope, offset = fit(x, 3 * x + 1).tolist()
    print(f"y = {slope:.2f} x + {offset:.2f}")
    print(f"on {x.device}, by {x.device.client.platform_version.splitlines()[-1]}")
