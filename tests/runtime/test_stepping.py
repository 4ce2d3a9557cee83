"""Thunk trees built by hand, whose leaves are Python functions."""

import io
import itertools
import json
import random
import re
import time

import numpy as np
import pytest
from rich.console import Console
from support.gates import Gate, fail
from support.images import f32, interface

from fusel.errors import ExecutionError, VerifyError
from fusel.hlo.dtype import DType
from fusel.hlo.module import Metadata
from fusel.hlo.shape import Shape
from fusel.report.profile import print_profile
from fusel.runtime import Executor
from fusel.runtime.image import HostCall
from fusel.runtime.memory import DeviceMemory, Region
from fusel.runtime.profiler import Profiler
from fusel.runtime.schedule import schedule_thunks
from fusel.runtime.stepped_executable import SteppedExecutable
from fusel.runtime.stepped_image import SteppedImage
from fusel.runtime.stepper import Stepper, prepare
from fusel.runtime.stream import Stream
from fusel.runtime.thunks import (
    BufferSlice,
    ConditionalThunk,
    CopyThunk,
    HostCallThunk,
    KernelThunk,
    SequentialThunk,
    Space,
    WhileThunk,
)


def arena(offset, size):
    return BufferSlice(Space.ARENA, 0, offset, size)


PRED, INDEX = arena(0, 1), arena(4, 4)


def kernel(name, *after, reads=(), writes=(), **fields):
    """One whose name starts with "dot" is a matrix product."""
    fields |= {"name": name, "after": after, "is_matrix_product": name.startswith("dot")}
    return KernelThunk(0, tuple(reads), tuple(writes), arena(0, 0), **fields)


def sequence(*thunks, name="main"):
    return SequentialThunk(thunks, name=name)


def conditional(index, count, name="choice"):
    branches = (sequence(kernel(f"k{n}"), name=f"branch{n}") for n in range(count))
    return ConditionalThunk(index, tuple(branches), name=name)


def loop(trip_count=None, **fields):
    condition, body = (
        sequence(kernel("test"), name="condition"),
        sequence(kernel("step", **fields), name="body"),
    )
    return WhileThunk(condition, PRED, body, trip_count, name="loop")


class Script:
    """A frame whose kernels log their names and then run the action of that name, if there is one."""

    def __init__(self, stream):
        self.stream, self.actions, self.log, self.streams = stream, {}, [], {}
        self.arena = np.zeros(2, np.int32)
        self.read_backs, self.own_time = 0, None

    def memory(self, buffer):
        self.read_backs += 1
        shape = Shape(DType.U8, (buffer.byte_size,))
        return DeviceMemory("host", Region(self.arena.ctypes.data + buffer.offset, shape))

    def task(self, thunk, stream):
        self.streams[thunk.name] = stream

        def work():
            self.log.append(thunk.name)
            self.actions.get(thunk.name, int)()
            return self.own_time

        return work

    def enqueue(self, *thunks, profiler=None):
        root = sequence(*thunks)
        Stepper(prepare(root), self, profiler).run(root, self.stream)

    def run(self, *thunks):
        self.enqueue(*thunks)
        self.stream.synchronize()
        return self.log

    def profile(self, *thunks):
        self.enqueue(*thunks, profiler=(profiler := Profiler()))
        return profiler.finish(None)

    def allow_trips(self, count):
        self.actions["test"] = lambda: self.arena.put(0, self.log.count("step") < count)


@pytest.fixture
def script():
    with Executor("host") as executor:
        yield Script(executor.create_stream())


@pytest.fixture
def clock(monkeypatch):
    ticks = []
    monkeypatch.setattr(time, "perf_counter_ns", lambda: sum(ticks))
    return ticks


def plan(*thunks, **options):
    steps = schedule_thunks(thunks, **options)
    return [step.stream for step in steps], {
        step.thunk.name: [thunks[n].name for n in step.waits] for step in steps if step.waits
    }


def outline(profile):
    return [(depth, entry.name, entry.calls, entry.nanoseconds) for depth, entry in profile.walk()]


@pytest.mark.parametrize(("index", "count"), [(PRED, 1), (PRED, 3), (INDEX, 0), (arena(0, 8), 2)])
def test_t1_branches_are_counted_everywhere_up_to_the_first_error(index, count):
    good, bad = sequence(conditional(INDEX, 1), conditional(PRED, 2)), conditional(index, count, "first")
    assert len(prepare(good)) == 4
    outer = ConditionalThunk(INDEX, (good, sequence(bad), sequence(conditional(PRED, 0, "second"))))
    with pytest.raises(VerifyError, match="conditional first"):
        prepare(sequence(outer))


def test_t2_a_failed_read_back_names_the_stream_and_the_cause_and_runs_no_branch(script):
    script.actions["index"] = lambda: 1 / 0
    message = f"cannot read back the choice of choice: {script.stream} failed: ZeroDivisionError"
    with pytest.raises(ExecutionError, match=re.escape(message)):
        script.enqueue(kernel("index"), conditional(INDEX, 2))
    assert list(script.streams) == ["index"]


@pytest.mark.parametrize(
    ("index", "value", "taken"),
    [
        (PRED, 1, 0),
        (PRED, 0, 1),
        *((INDEX, n, n) for n in range(3)),
        *((INDEX, n, 2) for n in (3, -1, -3, 256)),
    ],
)
def test_t3_just_the_selected_branch_runs_on_the_same_stream(script, index, value, taken):
    script.actions["index"] = lambda: script.arena.fill(value)
    assert script.run(kernel("index"), conditional(index, 2 if index is PRED else 3)) == [
        "index",
        f"k{taken}",
    ]
    assert script.streams[f"k{taken}"] is script.stream


def test_t3_the_error_of_a_branch_propagates(script):
    script.actions["k0"] = lambda: 1 / 0
    with pytest.raises(ExecutionError, match="ZeroDivisionError"):
        script.run(conditional(INDEX, 2))


def test_t4_a_sequence_runs_in_order_up_to_the_first_error(script):
    script.actions["b"] = lambda: 1 / 0
    with pytest.raises(ExecutionError):
        script.run(*map(kernel, "abc"))
    assert script.log == ["a", "b"]


@pytest.mark.parametrize("trips", [0, 3])
def test_t4_a_while_reads_its_flag_back_each_trip(script, trips):
    script.allow_trips(trips)
    assert script.run(loop()) == ["test", "step"] * trips + ["test"]


@pytest.mark.parametrize("trips", [0, 3000])
def test_t4_a_counted_loop_needs_no_read_back(script, trips):
    assert (script.run(loop(trips)), script.read_backs) == (["step"] * trips, 0)


def test_t4_a_counted_loop_stops_when_its_stream_fails(script):
    script.actions["step"] = lambda: 1 / 0
    with pytest.raises(ExecutionError):
        script.enqueue(loop(10**15))


def test_t5_independent_products_get_the_lowest_free_streams_and_others_follow_operands():
    a, b, c = kernel("dot_a"), kernel("dot_b"), kernel("dot_c")
    add = kernel("add", b, c)
    thunks = a, b, c, add, kernel("iota"), kernel("dot_d", add), kernel("dot_e", a)
    assert plan(*thunks)[0] == [0, 1, 2, 2, 0, 1, 0]
    assert plan(*thunks, max_streams=1) == ([0] * 7, {})
    assert plan(*(kernel("dot") for _ in range(5)), max_streams=2)[0] == [0, 1, 0, 1, 0]


def test_t6_only_waits_that_are_not_implied_are_kept():
    a, b = kernel("dot_a"), kernel("dot_b")
    later = kernel("later", a)
    join = kernel("join", a, later, b)
    c = kernel("dot_c")
    assert plan(a, b, later, join, kernel("again", a, join), c, kernel("last", a, join, c)) == (
        [0, 1, 0, 1, 1, 2, 2],
        {"join": ["later"], "last": ["join"]},
    )


@pytest.mark.parametrize(
    ("first", "second", "waits"),
    [
        ("reads", "writes", True),
        ("writes", "reads", True),
        ("writes", "writes", True),
        ("reads", "reads", False),
    ],
)
def test_t6_a_thunk_waits_for_others_whose_slices_conflict(first, second, waits):
    a, b = kernel("dot_a", **{first: [arena(0, 64)]}), kernel("dot_b")
    beside, across = (
        kernel("beside", b, **{second: [arena(64, 8)]}),
        kernel("across", b, **{second: [arena(60, 4)]}),
    )
    assert plan(a, b, beside, across)[1] == ({"across": ["dot_a"]} if waits else {})


def overlap(p, q):
    is_same_space = (p.space, p.number) == (q.space, q.number)
    return is_same_space and p.offset < q.offset + q.byte_size and q.offset < p.offset + p.byte_size


@pytest.mark.parametrize("seed", range(30))
def test_t6_random_schedules_order_every_dependence_with_no_wait_to_spare(seed):
    generator, thunks = random.Random(seed), []
    for _ in range(30):
        reads, writes = ([arena(generator.randrange(200), generator.randrange(1, 12))] for _ in range(2))
        after = generator.sample(thunks, min(len(thunks), generator.randrange(3)))
        thunks.append(kernel(generator.choice(["dot", "add"]), *after, reads=reads, writes=writes))
    steps, behind = schedule_thunks(thunks), []
    for position, step in enumerate(steps):
        direct = [*step.waits, *(n for n in range(position) if steps[n].stream == step.stream)]
        behind.append(set(direct).union(*(behind[n] for n in direct)))
        assert not any(wait in behind[n] for wait in step.waits for n in direct)
    for (i, x), (j, y) in itertools.combinations(enumerate(thunks), 2):
        pairs = (x.results, y.operands), (x.operands, y.results), (x.results, y.results)
        if x in y.after or any(overlap(p, q) for (p,), (q,) in pairs):
            assert i in behind[j]


def test_t7_borrowed_streams_overlap_with_the_callers_between_its_earlier_and_later_work(script, monkeypatch):
    recorded, record = [], Stream.record
    monkeypatch.setattr(Stream, "record", lambda self, event: (recorded.append(self), record(self, event)))
    before, first, second = Gate(), Gate(), Gate()
    script.actions = {"dot_a": first, "dot_b": second}
    script.stream.call(before).call(script.log.append, "before")
    a, b = kernel("dot_a"), kernel("dot_b")
    script.enqueue(a, b, kernel("add", a, b))
    script.stream.call(script.log.append, "after")
    before.open()
    first.wait_until_reached(), second.wait_until_reached()
    first.open(), second.open()
    script.stream.synchronize()
    assert (script.log[0], script.log[3:]) == ("before", ["add", "after"])
    assert recorded == [script.stream] == [script.streams["dot_a"]]
    script.streams["dot_b"].synchronize()
    with script.stream.executor.pool.borrow() as returned:
        assert returned is script.streams["dot_b"]


def test_t7_a_failure_on_a_borrowed_stream_reaches_the_callers(script):
    script.actions["dot_b"] = lambda: 1 / 0
    with pytest.raises(ExecutionError, match="ZeroDivisionError"):
        script.run(kernel("dot_a"), kernel("dot_b"))


def test_t8_scopes_nest_and_closing_one_joins_the_streams_and_blocks(script, clock):
    script.actions = {"dot_b": lambda: clock.append(30), "step": lambda: clock.append(5)}
    profile = script.profile(kernel("dot_a"), kernel("dot_b"), loop(1))
    assert script.log == ["dot_a", "dot_b", "step"]
    assert outline(profile) == [
        (0, "main", 1, 35),
        (1, "dot_b", 1, 30),
        (1, "loop", 1, 5),
        (2, "body", 1, 5),
        (3, "step", 1, 5),
        (1, "dot_a", 1, 0),
    ]


def test_t8_without_a_profiler_there_is_no_timer_and_no_blocking(script):
    gate = Gate()
    script.stream.call(gate)
    script.enqueue(kernel("a"), loop(2))
    assert (script.log, script.stream.queue.backlog) == ([], 4)
    gate.open()


def test_t9_a_conditional_includes_its_read_back_and_only_the_taken_branch(script, clock, monkeypatch):
    device = script.stream.executor.device
    monkeypatch.setattr(device, "read", lambda value, region: (clock.append(7), value.fill(1)))
    script.actions["k1"] = lambda: clock.append(100)
    assert outline(script.profile(conditional(INDEX, 3))) == [
        (0, "main", 1, 107),
        (1, "choice", 1, 107),
        (2, "branch1", 1, 100),
        (3, "k1", 1, 100),
    ]


def test_t10_a_loop_keeps_sum_and_count(script, clock):
    script.allow_trips(3)
    script.actions["step"] = lambda: clock.append(len(clock) + 1)
    assert outline(script.profile(loop()))[2:] == [
        (2, "body", 3, 6),
        (3, "step", 3, 6),
        (2, "condition", 4, 0),
        (3, "test", 4, 0),
    ]


def test_t10_misuse_is_an_error_and_scopes_unwind(script):
    profiler, thunk = Profiler(), kernel("k")
    with (
        pytest.raises(ExecutionError, match="k is already being timed"),
        profiler.scope(thunk, script.stream),
        profiler.scope(thunk, script.stream),
    ):
        pass
    script.actions["step"] = lambda: fail(script.stream)
    with pytest.raises(ExecutionError, match="dnn"):
        script.enqueue(loop(2), profiler=profiler)
    assert profiler.open_scopes == {}
    profiler.finish(None)
    with pytest.raises(ExecutionError, match="finished twice"):
        profiler.finish(None)


def test_the_table_and_the_trace_give_rates_and_source_lines(script, clock):
    script.actions["step"] = lambda: clock.append(2000)
    profile = script.profile(loop(2, flops=8000, bytes_moved=1000, metadata=Metadata("", "a/model.py", 12)))
    assert str(profile).splitlines() == [
        "instruction             calls     time   share  GFLOP/s  GB/s  source",
        "main (computation)          1  4.00 us  100.0%     4.00  0.50",
        "  loop (while)              1  4.00 us  100.0%     4.00  0.50",
        "    body (computation)      2  4.00 us  100.0%     4.00  0.50",
        "      step                  2  4.00 us  100.0%     4.00  0.50  model.py:12",
    ]
    events = json.loads(profile.chrome_trace())["traceEvents"]
    assert [(e["ph"], e["ts"], e["dur"]) for e in events if e["name"] == "step"] == [("X", 0, 2), ("X", 2, 2)]


def test_a_kernels_own_measurement_leaves_out_the_cost_of_stepping(script, clock):
    script.actions["step"], script.own_time = lambda: clock.append(2000), 30
    root = script.profile(loop(2)).root
    assert (root.nanoseconds, root.busy_nanoseconds) == (4000, 60)


def test_a_long_timeline_is_cut_short_but_its_totals_are_not(script, monkeypatch):
    monkeypatch.setattr("fusel.runtime.profiler.MAX_SPANS", 4)
    profile = script.profile(loop(10))
    assert [span.entry.name for span in profile.spans] == ["step", "body"] * 2 + ["loop", "main"]
    assert (profile.omitted_spans, outline(profile)[-1][2]) == (16, 10)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_names_stay_text_in_the_table(script, is_terminal):
    console = Console(file=io.StringIO(), force_terminal=is_terminal, width=100)
    print_profile(script.profile(kernel("[/red]\x1b[2J")), console)
    assert r"[/red]\x1b[2J" in console.file.getvalue()


def test_a_stepped_callbacks_exception_reaches_the_caller_and_the_next_call_works():
    argument, result = (BufferSlice(space, 0, 0, 4) for space in (Space.INPUT, Space.OUTPUT))
    small = BufferSlice(Space.SMALL, 0, 0, 4)
    thunks = sequence(HostCallThunk(0, (argument,), (small,)), CopyThunk(small, result))
    signature = interface([f32()], f32(), host_calls=(HostCall(0, (f32(),), (f32(),)),))
    image = SteppedImage(b"", signature, thunks, (), (4,))
    run = SteppedExecutable(image, callbacks=[lambda x: [np.float32(1 / int(x))]])
    with pytest.raises(ZeroDivisionError):
        run(0.0)
    assert run(4.0) == 0.25
