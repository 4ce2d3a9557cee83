import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compiled import normal
from support.passes import find, run_pass

import fusel
from fusel.hlo.tolerance import mismatch
from fusel.passes.expand.to_core import EXPAND_TO_CORE
from fusel.passes.pipeline import Pipeline
from fusel.passes.sibling_reductions import join_sibling_reductions
from fusel.passes.simplify import PREPARE, SIMPLIFY

TO_CORE = Pipeline(PREPARE, EXPAND_TO_CORE, SIMPLIFY)

SELECTED = {
    "approx_max_k": lambda x: lax.approx_max_k(x, 5),
    "approx_min_k along the first axis": lambda x: lax.approx_min_k(x.T, 5, 0),
    "the head": lambda x: jnp.argsort(x)[:, 1:6:2],
    "the tail": lambda x: jnp.argsort(x)[:, -5:],
    "the head of the reverse": lambda x: jnp.argsort(x, descending=True)[:, ::-1][:, :5],
    "a plain comparator": lambda x: lax.sort((x.astype(int), x), num_keys=1)[1][:, :5],
}
SORTED = {
    "the middle": lambda x: jnp.sort(x)[:, 100:101],
    "both ends": lambda x: ((y := jnp.sort(x))[:, :2], y[:, -2:]),
    "the whole as well": lambda x: ((y := jnp.sort(x))[:, :2], y),
    "another axis": lambda x: jnp.sort(x)[:1],
    "two keys": lambda x: jnp.lexsort((x, x * x))[:, :5],
}


def lowered(function, x):
    return fusel.parse(jax.jit(function).lower(x).as_text())


@pytest.mark.parametrize("name", SELECTED | SORTED)
def test_an_end_of_a_sort_is_a_top_k(name):
    x = normal(3, 200).round()  # With ties, and both zeros.
    x[1], x[2, ::70] = np.minimum(x[1], 0) * 0, np.nan
    before = lowered((SELECTED | SORTED)[name], x)
    TO_CORE.run(after := before.clone(), verify=True)
    assert mismatch(fusel.evaluate(after, x), fusel.evaluate(before, x), exact=True) is None
    assert (len(find(after, "topk")), len(find(after, "sort"))) == ((1, 0) if name in SELECTED else (0, 1))


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: (x * (1 + 2j)).sum(), 2),  # The parts share nothing but the argument.
        (lambda x: jnp.exp(x * (1 + 1j)).sum(0), 1),
        (lambda x: ((y := jnp.exp(x)).sum(1), (y * y).sum(1), y.max(1)), 1),
        (lambda x: ((y := jnp.exp(x)).sum(1), (y * y).sum(0)), 2),
        (lambda x: ((y := jnp.exp(x)).sum(1), (y * y).sum(1), y), 2),
        (lambda x: ((y := jnp.exp(x)) - y.max(1, keepdims=True)).sum(1), 2),
    ],
)
def test_reductions_join_where_that_saves_an_array(function, count):
    module = lowered(function, normal(64, 64))
    TO_CORE.run(module)
    assert len(find(run_pass(join_sibling_reductions, module, exact=False, seeds=1), "reduce")) == count
