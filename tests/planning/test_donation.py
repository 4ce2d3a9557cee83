import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compiled import Compiled, whole

import fusel
from fusel.hlo.tolerance import mismatch
from fusel.runtime.executable import Executable
from fusel.runtime.lowlevel.library import native_runtime

# Functions of two donated matrices, and the pairs of argument and result that must share memory.
CASES = {
    "update": (lambda x, y: (x.at[3].set(y[0]), y * 2), [(0, 0), (1, 1)]),
    "swap": (lambda x, y: (y, x), [(0, 1), (1, 0)]),
    "crossed updates": (lambda x, y: (y.at[0].set(1.0), x.at[1].set(2.0)), [(0, 1), (1, 0)]),
    "step": (lambda x, y: (x - (x @ y).sum(0), y), [(0, 0), (1, 1)]),
    "loop": (lambda x, y: (lax.fori_loop(0, 9, lambda i, x: x.at[i].add(y[i]), x), y), [(0, 0), (1, 1)]),
    "branch": (
        lambda x, y: (lax.cond(y[0, 0] < 9, lambda: x.at[0].set(0.0), lambda: x), y),
        [(0, 0), (1, 1)],
    ),
    "reversal": (lambda x, y: (x[::-1], y.T), None),
    "shift": (lambda x, y: (x.at[1:].set(x[:-1]), y @ y), None),
    "repeat": (lambda x, y: (x, x), None),
    "read after": (lambda x, y: (z := x.at[0].set(5.0), z[::-1] + x[::-1] + y), None),
}


@pytest.mark.parametrize("size", [9, 40])
@pytest.mark.parametrize("name", CASES)
def test_results_are_the_same_when_written_over_donated_arguments(name, size):
    function, aliases = CASES[name]
    arguments = whole(size, size), whole(size, size, seed=1)
    text = jax.jit(function, donate_argnums=(0, 1), keep_unused=True).lower(*arguments).as_text()
    compiled = Compiled(text, *arguments)
    interface, executable = compiled.image.interface, Executable(compiled.image)
    wanted = fusel.evaluate(compiled.module, *arguments)
    donors = [native_runtime().empty(shape) for shape in interface.parameters]
    for donor, argument in zip(donors, arguments, strict=True):
        donor[...] = argument
    assert mismatch(executable.call(*donors), wanted, exact=True) is None
    assert mismatch(donors, arguments, exact=True) is None
    results = executable.call_donating(*donors)
    assert mismatch(results, wanted, exact=True) is None
    assert all(results[result] is donors[argument] for argument, result in interface.aliases)
    assert aliases is None or list(interface.aliases) == aliases


def test_a_read_only_argument_is_not_written_over():
    x = np.ones(3, np.float32)
    x.flags.writeable = False
    image = Compiled(jax.jit(jnp.negative, donate_argnums=0).lower(x).as_text(), x).image
    assert (Executable(image).call_donating(x).tolist(), x.tolist()) == ([-1] * 3, [1] * 3)


def test_donations_name_arrays_inside_tuples():
    header = "HloModule m, input_output_alias={ {1}: (1, {1}, may-alias) }, buffer_donor={ (0, {}) }"
    body = "\na = f32[] parameter(0)\nROOT p = (s32[], f32[2]) parameter(1)"
    module = fusel.parse(header + body)
    assert module.donations == ((2, 1), (0, None)) and str(module).startswith(header)
    with pytest.raises(fusel.FuselError, match="not there"):
        fusel.parse(header.replace("(1, {1}", "(1, {2}") + body)
    with pytest.raises(fusel.FuselError, match="argument 1 cannot share memory with result 1"):
        fusel.parse(header.replace("(1, {1}", "(1, {0}") + body)
