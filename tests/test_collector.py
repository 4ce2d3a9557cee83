"""The cycle collector and the switch interval are as the program left them once a compile is over."""

import gc
import sys
import threading

import pytest

import fusel
from fusel.native import emission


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


@pytest.mark.parametrize("seconds", [0.005, 0.0123, 0.0001])
def test_the_switch_interval_is_short_only_while_llvm_works(seconds, monkeypatch):
    def settle():
        for thread in threading.enumerate():
            if thread.name == "fusel-llvm":
                thread.join()

    functions, seen = emission._functions(), []
    emit = functions.emit
    monkeypatch.setattr(
        functions, "emit", lambda *given: seen.append(sys.getswitchinterval()) or emit(*given)
    )
    settle()
    usual = sys.getswitchinterval()
    sys.setswitchinterval(seconds)
    try:
        before = sys.getswitchinterval()
        fusel.compile("x = f32[3] parameter(0)")
        settle()
        assert max(seen) < 0.001 and sys.getswitchinterval() == before
    finally:
        sys.setswitchinterval(usual)
