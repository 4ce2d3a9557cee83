from importlib.util import find_spec

import pytest

# The stand-in for the driver takes its types from the bindings, which exist only for Linux and Windows.
collect_ignore_glob = [] if find_spec("cuda") else ["test_*.py"]


@pytest.fixture
def emulator():
    """The fake driver, for tests that look at its calls or make them fail."""
    from support.gpu.use import emulated_gpu

    with emulated_gpu() as fake:
        yield fake


@pytest.fixture
def gpu(request):
    """A real GPU if FUSEL_TEST_GPU=1, and else the emulated one."""
    from support.gpu.use import ON_HARDWARE

    if not ON_HARDWARE:
        request.getfixturevalue("emulator")
