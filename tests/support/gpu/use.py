"""Makes the device "cuda" the emulated one. With FUSEL_TEST_GPU=1, tests that can use a real GPU do."""

import os
from contextlib import contextmanager

import numpy as np
import pytest
from support.gpu.driver import FakeCublas, FakeDriver

import fusel
from fusel.backends.cuda.running import cublas, device, driver, pool
from fusel.hlo.tolerance import mismatch

ON_HARDWARE = os.environ.get("FUSEL_TEST_GPU") == "1"


@contextmanager
def emulated_gpu():
    fake = FakeDriver()
    fake.cublas = FakeCublas(fake)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "load_bindings", lambda: fake)
        patch.setattr(cublas, "load_library", lambda: fake.cublas)
        patch.setattr(device, "_DEVICES", {})
        patch.setattr(pool, "_SMALLEST", 16)  # No slack after an array, in which an overstep would hide.
        patch.setattr(pool, "_SIZES_PER_DOUBLING", 2**40)
        yield fake


def sample(shape, rng):
    """Small whole numbers, so that there are ties and every order of summing gives the same bits."""
    low, high = (0, 2) if shape.dtype.numpy == np.bool_ else (0 if shape.dtype.is_unsigned else -4, 9)
    values = rng.integers(low, high, shape.dims)
    return np.asarray(
        values + 1j * values[..., ::-1] if shape.dtype.is_complex else values, shape.dtype.numpy
    )


def check_on_gpu(text, *arguments, exact=True):
    """Compare with the interpreter, on samples after the given arguments. Returns the program."""
    module, rng = fusel.parse(text), np.random.default_rng(0)
    arguments = [*arguments, *(sample(x.shape, rng) for x in module.entry.parameters[len(arguments) :])]
    program = fusel.compile(module, device="cuda")
    assert mismatch(program(*arguments), fusel.evaluate(module, *arguments), exact=exact) is None
    return program


def entry(body, *computations):
    return "\n".join(["HloModule m", *computations, f"ENTRY main {{\n{body}\n}}"])


def combiner(op, dtype="f32", root=None):
    """A computation named `op` of the scalars `a` and `b`."""
    parameters = f"a = {dtype}[] parameter(0)\nb = {dtype}[] parameter(1)"
    return f"{op} {{\n{parameters}\nROOT c = {dtype}[] {root or f'{op}(a, b)'}\n}}"
