"""JAX as a front end: `fusel.jit`, and fusel as JAX's backend."""

__all__ = ["enable"]


def enable() -> None:
    """Make fusel JAX's CPU backend, as `FUSEL_JAX=1` does. Call it before JAX's first operation."""
    from fusel.jax.plugin.discovery import stand_in_for_cpu

    stand_in_for_cpu()
