"""The benchmark workloads as modules, at their own sizes or at ones that an emulator gets through quickly."""

import ast
from functools import cache
from pathlib import Path

import jax

import fusel

_SOURCE = Path(__file__).parents[3] / "benchmarks" / "suites" / "kernels.py"
# Each size shrinks the same way wherever it is written, so the shapes still fit together.
_SMALLER = {
    32: 8,
    50: 5,
    56: 12,
    64: 16,
    96: 24,
    128: 64,
    256: 64,
    384: 96,
    500: 5,
    512: 64,
    600: 10,
    700: 13,
    768: 192,
    784: 48,
    1024: 128,
    1500: 150,
    2000: 12,
    2048: 128,
    3000: 9,
    4096: 200,
    5000: 11,
    8192: 2500,
    10_000: 100,
    20_000: 30,
    50_000: 5000,
    200_000: 2000,
    300_000: 5000,
    1_000_000: 20_000,
    2_000_000: 20_000,
}


@cache
def builders(is_reduced):
    tree, namespace = ast.parse(_SOURCE.read_text()), {}
    for node in ast.walk(tree) if is_reduced else ():
        if isinstance(node, ast.Constant) and type(node.value) is int:
            node.value = _SMALLER.get(node.value, node.value)
    exec(compile(tree, _SOURCE, "exec"), namespace)
    return {name: workload.builder for name, workload in namespace["SUITE"].workloads.items()}


def lowered(name, is_reduced):
    """The module and its arguments."""
    function, arguments = builders(is_reduced)[name]()
    traced = jax.jit(function, keep_unused=True).trace(*arguments)
    return fusel.parse(traced.lower(lowering_platforms=("cpu",)).as_text("hlo")), jax.tree.leaves(arguments)
