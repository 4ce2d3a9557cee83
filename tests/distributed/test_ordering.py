"""The order across modules, and the report of a cycle in it."""

import pytest
from support.groups import all_reduce, looping, module, recv, send

import fusel
from fusel.distributed.deadlock import DeadlockError
from fusel.distributed.ordering import Ordering
from fusel.distributed.structure import Structure
from fusel.errors import ArgumentError
from fusel.hlo import ops
from fusel.hlo.module import Instruction


def names(instructions):
    return [x.name for x in instructions]


@pytest.fixture
def group():
    """Device 0 sends x, and both reduce: device 1 what it received."""
    first = module(send("s", 1), all_reduce("a", 2), "n = f32[2] negate(a)")
    return fusel.ModuleGroup([first, module(recv("r", 1), all_reduce("b", 2, "r_value"))])


def test_a_send_follows_the_posting_and_precedes_the_arrival(group):
    assert names(group.predecessors(group.find(0, "s"))) == ["x", "t", "r"]
    assert names(group.successors(group.find(0, "s"))) == ["s_done", "r_done"]
    assert names(group.predecessors(group.find(0, "s_done"))) == ["s"]


def test_the_members_of_an_all_reduce_are_one_node(group):
    assert names(group.predecessors(group.find(0, "a"))) == ["x", "r_value"]
    assert names(group.successors(group.find(1, "b"))) == ["n"]
    assert names(group.predecessors(group.find(0, "n"))) == ["a", "b"]


def test_roots_are_what_nothing_waits_for_on_any_device(group):
    assert names(group.roots()) == ["s", "s_done", "n", "s", "x"]  # Each reducer's sum is named s too.


def test_no_edge_enters_a_loop():
    group = fusel.ModuleGroup([looping(1, send("out", 1)), looping(1, recv("r", 1))])
    assert names(group.predecessors(group.find(0, "loop"))) == ["loop_first", "loop_first"]
    assert group.predecessors(group.find(0, "p")) == []


def test_a_visit_meets_each_node_once_after_its_predecessors(group):
    nodes, visited = [], set()
    group.visit(nodes.append, [group.find(1, "r_done")], visited)
    assert [names(node) for node in nodes] == [["t"], ["r"], ["x"], ["t"], ["s"], ["r_done"]]
    group.visit(nodes.append, visited=visited)
    order = [x for node in nodes for x in node]
    assert len(order) == len(set(order)) == 18
    assert (group.find(0, "a"), group.find(1, "b")) in nodes
    assert all(order.index(before) < order.index(x) for x in order for before in group.predecessors(x))


def test_an_error_in_the_callback_stops_the_visit(group):
    visited = set()
    with pytest.raises(ZeroDivisionError):
        group.visit(lambda node: 1 / (len(visited) - 2), visited=visited)
    assert len(visited) == 2


def test_reachability_crosses_devices_but_not_a_group(group):
    reach, find = group.reachability(), group.find
    assert reach.is_reachable(find(1, "t"), find(0, "n"))
    assert not reach.is_reachable(find(0, "n"), find(1, "t"))
    assert reach.is_connected(find(0, "n"), find(1, "t"))
    assert reach.is_reachable(find(0, "a"), find(0, "a"))
    assert not reach.is_connected(find(0, "a"), find(1, "b"))
    assert not reach.is_connected(find(0, "s_done"), find(1, "r_done"))


def test_an_update_reaches_the_peers_of_a_member(group):
    reach, find = group.reachability(), group.find
    find(0, "a").run_after(find(0, "s_done"))
    reach.update(find(0, "a"))
    assert reach.is_reachable(find(0, "s_done"), find(1, "b"))


def test_verifying_without_a_peers_computation_is_an_error(group):
    with pytest.raises(ArgumentError, match=r"peer .*device 1"):
        Ordering(Structure(group.modules)).verify([group.modules[0].entry])


def test_a_deadlock_report_gives_each_step_its_place_and_its_reason(tmp_path):
    source = ', metadata={source_file="model.py" source_line=31}'
    texts = (
        module(recv("r", 1), all_reduce("a", 2, "r_value", source)),
        module(
            all_reduce("b", 2),
            send("s", 1).replace("channel_id=1", "channel_id=1, control-predecessors={b}", 1),
        ),
    )
    paths = [tmp_path / name for name in ("left.hlo", "right.hlo")]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    with pytest.raises(DeadlockError) as caught:
        fusel.ModuleGroup(map(fusel.load, paths)).verify()
    assert str(caught.value).replace(f"{tmp_path}/", "").split("\n") == [
        "deadlock: each of these waits for the next",
        "  r_done (device 0, left.hlo:8) gets its data on channel 1 from s",
        "  s (device 1, right.hlo:8) follows b by a control edge",
        "  a (device 0, left.hlo:10, from model.py:31) needs its operand r_value,"
        " and runs as one with b (device 1, right.hlo:7)",
        "  r_value (device 0, left.hlo:9) needs its operand r_done",
        "  r_done again",
    ]
    assert [[member.device for member in wait.members] for wait in caught.value.cycle] == [
        [0],
        [1],
        [0, 1],
        [0],
    ]


def test_a_cycle_through_a_chain_of_100_000_is_reported_briefly():
    group = fusel.ModuleGroup(
        [module(recv("r", 1), send("out", 2, "r_value")), module(recv("r", 2), send("out", 1))]
    )
    last = group.find(1, "r_value")
    for _ in range(100_000):
        last = group.modules[1].entry.add(Instruction(ops.NEGATE, last.shape, [last]))
    group.find(1, "out").run_after(last)
    with pytest.raises(DeadlockError, match=r"\.\.\. 99,997 more") as caught:
        group.verify()
    assert len(caught.value.cycle) == 100_006
    assert len(str(caught.value)) < 1000
