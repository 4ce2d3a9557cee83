"""Time what comes before the arithmetic: compiles, with and without the cache, and a tiny call."""

import os
import tempfile
import timeit
from collections.abc import Callable

import jax
import numpy as np
from suites.kernels import transformer_train_step
from suites.networks import bert_base

import fusel


def best(call: Callable[[], object], repeat: int, number: int = 1) -> float:
    return min(timeit.repeat(call, repeat=repeat, number=number)) / number


def time_cache() -> None:
    function, arguments = transformer_train_step()
    text = jax.jit(function, keep_unused=True).lower(*arguments).as_text("hlo")
    for form, program in ("text", text), ("a module", fusel.parse(text)):
        with tempfile.TemporaryDirectory() as os.environ["FUSEL_CACHE_DIR"]:
            os.environ["FUSEL_CACHE"] = "0"
            miss = best(lambda program=program: fusel.compile(program), repeat=3)
            os.environ["FUSEL_CACHE"] = "1"
            hit = best(lambda program=program: fusel.compile(program), repeat=10)
        print(f"from {form:9} compile {miss * 1e3:7.1f} ms   hit {hit * 1e3:6.1f} ms {miss / hit:6.0f}x")
    os.environ["FUSEL_CACHE"] = "0"


def time_lengths() -> None:
    """With an empty cache, each length once. The first also imports the compiler. The last has no cache."""
    function, (weights, ids, mask) = bert_base()
    with tempfile.TemporaryDirectory() as os.environ["FUSEL_CACHE_DIR"]:
        device = jax.devices("fusel")[0]
        weights = jax.device_put(weights, device)
        for length, cache in (128, "1"), (256, "1"), (96, "1"), (50, "1"), (128, "0"):
            os.environ["FUSEL_CACHE"] = cache
            inputs = jax.device_put([np.resize(each, (1, length)) for each in (ids, mask)], device)
            lowered = jax.jit(lambda *arguments: function(*arguments)).lower(weights, *inputs)
            seconds = best(lowered.compile, repeat=1)
            print(f"BERT at {length:3} tokens, FUSEL_CACHE={cache}: compile {seconds * 1e3:7.1f} ms")


def time_calls() -> None:
    theirs, ours = jax.jit(lambda x, y: x * y + 1), fusel.jit(lambda x, y: x * y + 1)
    x = np.ones(8, np.float32)
    placed, program = jax.device_put(x), fusel.compile(ours.lower(x, x))
    calls = {
        "jax.jit": lambda: theirs(placed, placed).block_until_ready(),
        "fusel.jit": lambda: ours(placed, placed).block_until_ready(),
        "fusel.compile": lambda: program(x, x),
    }
    for name, call in calls.items():
        print(f"{name:14} call {best(call, repeat=30, number=1000) * 1e6:10.2f} µs")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu,fusel")
    time_lengths()
    time_cache()
    time_calls()
