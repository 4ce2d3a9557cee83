"""How every benchmark checks that two engines agree, and then times them."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import jax
import numpy as np

ROUNDS, CALLS, ENOUGH_SECONDS = 5, 4, 3
TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float64": 1e-9, "complex128": 1e-9}
F32_TOLERANCE = 5e-5
Call = Callable[[], Any]


def timed(call: Call) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def race(*calls: Call) -> list[float]:
    """The median seconds of each call. They take turns, so a change in the machine's speed affects all."""
    samples: list[list[float]] = [[] for _ in calls]
    while len(samples[0]) < ROUNDS * CALLS and sum(map(sum, samples)) < ENOUGH_SECONDS:
        for call, seconds in zip(calls, samples, strict=True):
            time.sleep(0.01)  # Lets the other engine's threads stop spinning.
            call()
            seconds += [timed(call)[0] for _ in range(CALLS)]
    return [median(seconds) for seconds in samples]


def caller(function: Callable[..., Any], arguments: Any, carry: Callable[..., Any] | None = None) -> Call:
    """Calls and waits. `carry` makes the next call's arguments from this call's and its result."""

    def call() -> Any:
        nonlocal arguments
        result = jax.block_until_ready(function(*arguments))
        arguments = carry(arguments, result) if carry else arguments
        return result

    return call


def check(results: Any, references: Any, tolerance: float | None = None) -> None:
    """Integers and infinities are equal. Other floats are close as a whole, and no element is far off."""
    for leaves in zip(jax.tree.leaves(results), jax.tree.leaves(references), strict=True):
        result, reference = map(np.asarray, leaves)
        assert (result.dtype, result.shape) == (reference.dtype, reference.shape), "the types differ"
        if reference.dtype.kind in "biu":
            assert np.array_equal(result, reference), "integers differ"
            continue
        bound = tolerance or TOLERANCES.get(reference.dtype.name, F32_TOLERANCE)
        wide = complex if reference.dtype.kind == "c" else float
        result, reference = result.astype(wide), reference.astype(wide)
        is_finite = np.isfinite(reference)
        assert np.array_equal(result[~is_finite], reference[~is_finite], equal_nan=True), "infinities differ"
        errors, sizes = np.abs(result[is_finite] - reference[is_finite]), np.abs(reference[is_finite])
        relative = np.linalg.norm(errors) / max(np.linalg.norm(sizes), 1e-30)
        assert relative <= bound, f"the relative error is {relative:.1e}"
        worst = errors.max(initial=0)
        assert worst <= 4 * bound * sizes.max(initial=0), f"an element is off by {worst:.1e}"
