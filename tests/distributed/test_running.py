"""Channels, the host and failures, with devices as threads."""

import _thread
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.groups import all_reduce, looping, module, recv, send

import fusel
from fusel.errors import ExecutionError
from fusel.runtime import task_queue

HOST = ", is_host_transfer=true"
INFEED = "fed = (f32[2], token[]) infeed(t)\nfed_value = f32[2] get-tuple-element(fed), index=0"


def test_a_ring_runs_although_its_text_order_would_block():
    texts = [
        module("p = f32[2] parameter(0)", send("s", n + 1, "p"), recv("r", (n - 1) % 3 + 1)) for n in range(3)
    ]
    results = fusel.ModuleGroup(texts).run([[np.full(2, n, np.float32)] for n in range(3)])
    assert [result[0] for result in results] == [2, 0, 1]


def test_a_message_may_be_a_nested_tuple_with_empty_and_large_parts():
    shape = "(c64[3], (s8[0], f32[300,301]), pred[])"
    value = (
        np.arange(3, dtype=np.complex64) * 1j,
        (np.zeros(0, np.int8), np.eye(300, 301, dtype=np.float32)),
        True,
    )
    group = fusel.ModuleGroup(
        [
            module(f"p = {shape} parameter(0)", send("s", 1, "p", shape=shape)),
            module(recv("r", 1, shape=shape)),
        ]
    )
    np.testing.assert_equal(group.run([[value], []])[1], value)


def test_an_array_may_change_in_place_between_its_send_and_its_arrival():
    big = "f32[4096]"
    sender = module(
        f"p = {big} parameter(0)",
        f"y = {big} negate(p)",
        send("s", 1, "y", shape=big).split("\n")[0],
        "i = s32[] constant(0)",
        f"z = {big} dynamic-update-slice(y, x, i), control-predecessors={{s}}",
        "d = token[] send-done(s), channel_id=1, control-predecessors={z}",
        f"out = {big} copy(z)",
    )
    sent, got = fusel.ModuleGroup([sender, module(recv("r", 1, shape=big))]).run(
        [[np.ones(4096, np.float32)], []]
    )
    assert (sent[:3].tolist(), got[:3].tolist()) == ([1, 2, -1], [-1, -1, -1])


def test_a_loops_condition_may_communicate():
    def deciding(*lines):
        text = looping(3, "y = f32[2] add(x, x)", result="y")
        return text.replace("ROOT go = pred[] compare(i, n), direction=LT", "\n".join(lines))

    token, test = "t = token[] after-all()", "ROOT go = pred[] compare(i, n), direction=LT"
    leader = deciding(token, test, send("s", 1, "go", shape="pred[]"))
    follower = deciding(token, recv("r", 1, shape="pred[]"))
    assert np.array(fusel.ModuleGroup([leader, follower]).run()).tolist() == [[8, 16]] * 2


def test_a_bitcast_sees_the_layout_of_what_arrived():
    sender = module("m = f32[2,2] constant({{1, 2}, {3, 4}})", send("s", 1, "m", shape="f32[2,2]"))
    receiver = module(recv("r", 1, shape="f32[2,2]{0,1}"), "flat = f32[4] bitcast(r_value)")
    summing = module(
        "m = f32[2,2] constant({{1, 2}, {3, 4}})",
        "a = f32[2,2]{0,1} all-reduce(m), to_apply=add",
        "flat = f32[4] bitcast(a)",
    )
    assert np.array(fusel.ModuleGroup([sender, receiver, summing]).run()[1:]).tolist() == [[1, 3, 2, 4]] * 2


def test_the_host_feeds_and_drains_a_loop_in_order():
    body = (
        INFEED,
        recv("r", 7, extra=HOST),
        "y = f32[2] multiply(fed_value, r_value)",
        send("s", 8, "y", extra=HOST),
    )
    text = looping(3, *body, "o = token[] outfeed(i, s_done)")
    feeds, seen = {None: iter([1, 2, 3]), 7: iter([10, 20, 30])}, []
    fusel.ModuleGroup([module(), text]).run(
        from_host=lambda device, channel: np.full(2, device * next(feeds[channel]), np.float32),
        to_host=lambda device, channel, value: seen.append((device, channel, value.flat[0])),
    )
    assert seen == [(1, 8, 10), (1, None, 0), (1, 8, 40), (1, None, 1), (1, 8, 90), (1, None, 2)]


def test_waiting_for_a_slow_host_is_no_deadlock():
    group = fusel.ModuleGroup([module(INFEED, all_reduce("a", 1, "fed_value")), module(all_reduce("a", 1))])
    results = group.run(from_host=lambda *_: time.sleep(0.2) or np.ones(2, np.float32))
    assert results[1].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("trips", "states"),
    [
        (
            (3, 2),
            r"0 waits at s \(send on channel 5, .* device 1 to post .*\n  device 1 has finished",
        ),
        (
            (2, 3),
            r"0 has finished\n  device 1 waits at r_done \(recv-done on channel 5, .* 0 to send",
        ),
    ],
)
def test_unequal_trip_counts_name_what_each_device_waits_for(trips, states):
    group = fusel.ModuleGroup([looping(trips[0], send("s", 5)), looping(trips[1], recv("r", 5))])
    with pytest.raises(ExecutionError, match=states):
        group.run()


def test_replicas_that_take_different_branches_do_not_hang():
    branches = "\n".join(
        f"{name} {{ x = f32[2] parameter(0)  ROOT {name}_sum = f32[2] all-reduce(x), to_apply=add }}"
        for name in "ab"
    )
    choice = "c = f32[2] conditional(p, x, x), true_computation=a, false_computation=b"
    group = fusel.ModuleGroup([module("p = pred[] parameter(0)", choice, before=branches)], replicas=2)
    with pytest.raises(ExecutionError, match=r"device 0 waits at a_sum .*\n  device 1 waits at b_sum"):
        group.run([[True], [False]])
    assert group.run([[False], [False]])[0].tolist() == [2, 4]


def test_a_failed_group_sends_its_threads_home(monkeypatch):
    monkeypatch.setattr(task_queue, "_LINGER_SECONDS", 1000)
    group, before = fusel.ModuleGroup([module(INFEED)], replicas=3), set(threading.enumerate())
    with pytest.raises(ExecutionError):
        group.run(from_host=lambda *_: 1 / 0)
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()


def test_one_devices_failure_releases_the_others_with_its_cause():
    waiting, spinning = module(recv("r", 1)), looping(2**31 - 1, "y = f32[2] sine(x)", result="y")
    group = fusel.ModuleGroup([waiting, module(INFEED, send("s", 1, "fed_value")), spinning])
    with pytest.raises(ExecutionError, match="device 1 failed: ZeroDivisionError") as caught:
        group.run(from_host=lambda *_: 1 / 0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(ExecutionError, match=r"the value for fed .*: expected f32\[2\], got f64\[2\]"):
        group.run(from_host=lambda *_: np.ones(2))
    with pytest.raises(ExecutionError, match="pass from_host"):
        group.run()


def test_a_failure_is_reported_while_another_device_is_held_by_the_host():
    held = queue.Queue()
    with pytest.raises(ExecutionError, match="device 1 failed"):
        fusel.ModuleGroup([module(INFEED)] * 2).run(
            from_host=lambda device, _: 1 / 0 if device else held.get()
        )
    held.put(None)


def test_a_python_callback_fails_by_name():
    call = 'c = f32[2] custom-call(x), custom_call_target="xla_ffi_python_cpu_callback"'
    call += ", backend_config={index = 0}"
    with pytest.raises(ExecutionError, match=r"c \(custom-call, .* calls a Python function"):
        fusel.ModuleGroup([module(all_reduce("a", 1), call), module(all_reduce("a", 1))]).run()


def test_ctrl_c_stops_every_device():
    beats = []

    def beat(*_):
        beats.append(None)
        if len(beats) == 3:
            _thread.interrupt_main()

    endless = looping(2**31 - 1, all_reduce("a", 1), "o = token[] outfeed(a, t)")
    with pytest.raises(KeyboardInterrupt):
        fusel.ModuleGroup([endless] * 2).run(to_host=beat)
    time.sleep(0.3)
    count = len(beats)
    time.sleep(0.1)
    assert len(beats) == count


def test_several_threads_may_run_one_group_at_once():
    group = fusel.ModuleGroup([module("p = f32[2] parameter(0)", all_reduce("a", 1, "p"))] * 2)
    with ThreadPoolExecutor(3) as pool:
        sums = pool.map(lambda n: group.run([[np.full(2, n, np.float32)]] * 2)[1][0], range(30))
    assert list(sums) == list(range(0, 60, 2))
