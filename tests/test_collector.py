"""The cycle collector is as the program left it once a compile is over."""

import gc

import pytest

import fusel


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_compile_leaves_the_collector_as_it_was_even_if_it_fails(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        fusel.compile("ENTRY e { x = f32[3] parameter(0) ROOT y = f32[3] negate(x) }")
        assert gc.isenabled() == is_enabled
        with pytest.raises(fusel.FuselError):
            fusel.compile("ENTRY e { x = f32[3] parameter(0) ROOT y = f32[4] negate(x) }")
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
