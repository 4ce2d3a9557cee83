"""A thread is kept off its waker's core for a while, and then has the cores that it should."""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusel.native.backend import Library
from fusel.native.emission import emit_object
from fusel.native.system_calls import system_calls
from fusel.native.target import host_target
from fusel.native.types import POINTER
from fusel.native.unit import Unit

CORES = os.sched_getaffinity(0) if sys.platform == "linux" else {0}
FIRST = min(CORES)
Action, Steer = ctypes.CFUNCTYPE(None), ctypes.CFUNCTYPE(None, ctypes.c_void_p)

pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores, and Linux")


@pytest.fixture
def run_away_from():
    unit = Unit(host_target())
    f = unit.define("run", [POINTER] * 2, is_exported=True)
    steering = system_calls(f).new_steering()
    f.call(f.parameters[0], None, steering)
    f.call(f.parameters[1], None)
    system_calls(f).end_steering(steering)
    waker = unit.define("steer", [POINTER], is_exported=True)
    system_calls(waker).steer_away(waker.parameters[0])
    library = Library([emit_object(unit.text(), unit.target)], ["run", "steer"])
    function, steer = (
        ctypes.CFUNCTYPE(None, Steer, Action)(library.address("run")),
        Steer(library.address("steer")),
    )

    def run(core, action):
        def from_another_thread(steering):
            with ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, {core})) as other:
                other.submit(steer, steering).result()

        function(Steer(from_another_thread), Action(action))

    yield run
    os.sched_setaffinity(0, CORES)


@pytest.mark.parametrize(("before", "during"), [(CORES, CORES - {FIRST}), ({FIRST}, {FIRST})])
def test_the_core_is_left_out_unless_it_is_the_only_one(run_away_from, before, during):
    os.sched_setaffinity(0, before)
    seen = []
    run_away_from(FIRST, lambda: seen.append(os.sched_getaffinity(0)))
    assert (seen, os.sched_getaffinity(0)) == ([during], before)


def test_cores_that_are_chosen_meanwhile_stay(run_away_from):
    run_away_from(FIRST, lambda: os.sched_setaffinity(0, {FIRST}))
    assert os.sched_getaffinity(0) == {FIRST}


@pytest.mark.parametrize("core", sorted(CORES)[:2])
def test_it_is_the_core_that_the_waker_is_on_now(run_away_from, core):
    seen = []
    run_away_from(core, lambda: seen.append(os.sched_getaffinity(0)))
    assert seen == [CORES - {core}]
