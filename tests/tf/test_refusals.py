"""A value that TensorFlow refuses fails the run, wherever its node is, and leaves the variables alone."""

import pytest
from support.tensorflow_graphs import Sketch

from fusel.errors import ExecutionError, UnsupportedError
from fusel.hlo.dtype import DType
from fusel.tf import Session
from fusel.tf.catalog import STATELESS


def pick(g, index):
    return g.op("GatherV2", g.const([1, 2, 7]), index, g.const(0), name="pick")


def test_a_failed_cluster_writes_no_variable_whether_it_is_compiled_or_not():
    g = Sketch()
    g.op("AssignVariableOp", g.variable("v"), g.const(1.0), name="init")
    update = g.op("AssignAddVariableOp", "v", g.chain(g.const(9.0)))
    index = g.op("Identity", g.input("x", DType.S32), f"^{update}")
    g.op("Neg", pick(g, index), name="y")
    read, session = g.op("ReadVariableOp", "v") + ":0", g.session()
    session.run("init")
    for bad in [0, 7], [7], [0, 7]:
        with pytest.raises(
            ExecutionError, match=r"^node 'pick' \(GatherV2\): the index 7 is not in \[0, 3\)"
        ):
            session.run("y:0", {"x": bad})
        assert len(session.summary().clusters) == 1 and session.run(read) == 1
    assert session.run("y:0", {"x": [2, 0]}).tolist() == [-7, -1] and session.run(read) > 1


def test_a_fault_ends_a_loop_that_would_not_end_by_itself():
    g = Sketch()
    forever = g.function(1, lambda f, i: [f.op("GreaterEqual", i, f.const(0))])
    g.op(
        "While",
        g.input("x", DType.S32),
        cond=forever,
        body=g.function(1, lambda f, i: [pick(f, i)]),
        name="y",
    )
    with pytest.raises(ExecutionError, match=r"'pick'.*index 7"):
        g.session().run("y:0", {"x": 0})


def test_a_fault_in_a_condition_is_reported():
    g = Sketch()
    test = g.function(1, lambda f, i: [f.op("Greater", pick(f, i), f.const(0))])
    step = g.function(1, lambda f, i: [f.op("AddV2", i, f.const(1))])
    g.op("While", g.input("x", DType.S32), cond=test, body=step, name="y")
    with pytest.raises(ExecutionError, match=r"'pick'.*index 3"):
        g.session().run("y:0", {"x": 0})


def test_only_the_branch_that_runs_can_fail():
    g = Sketch()
    x = g.input("x", DType.S32)
    divide = g.function(1, lambda f, x: [f.op("FloorDiv", f.const(6), x, name="divide")])
    g.op(
        "If",
        g.input("p", DType.PRED),
        x,
        then_branch=divide,
        else_branch=g.function(1, lambda f, x: [x]),
        name="y",
    )
    session = g.session()
    assert [session.run("y:0", {"p": p, "x": x}) for p, x in ((False, 0), (True, 2))] == [0, 3]
    with pytest.raises(ExecutionError, match=r"'divide'.*divided by 0"):
        session.run("y:0", {"p": True, "x": 0})


def test_a_compiled_list_checks_its_index():
    g = Sketch()
    items = g.op("TensorListFromTensor", g.chain(g.const([1.0, 2.0])), g.const(-1))
    g.op("TensorListGetItem", items, g.input("x", DType.S32), g.const(-1), name="y")
    with pytest.raises(ExecutionError, match=r"'y'.*index -1 is not in \[0, 2\)"):
        g.session().run("y:0", {"x": -1})


def test_an_unknown_op_in_a_function_matters_only_if_its_result_is_needed():
    g = Sketch()
    f = g.function(1, lambda f, x: [f.op("Neg", x), f.chain(f.op("Exotic", x, **{STATELESS: True}))])
    g.op("PartitionedCall", g.input("x"), f=f, name="y")
    session = g.session()
    assert session.run("y:0", {"x": 2}) == -2
    with pytest.raises(UnsupportedError, match=r"\(Exotic\): fusel does not know"):
        session.run("y:1", {"x": 2})


def test_a_table_that_cannot_be_filled_matters_only_if_it_is_used():
    g = Sketch()
    table = g.op("HashTableV2", key_dtype=DType.S32, value_dtype=DType.F32, name="table")
    fill = g.op("ExoticInitializer", table, g.op("ExoticDataset"))
    start = g.op("NoOp", f"^{fill}", "^" + g.op("AssignVariableOp", g.variable("v"), g.const(3.0)))
    g.op("ReadVariableOp", "v", name="read")
    g.op("LookupTableFindV2", table, g.const(1), g.const(0.0), name="find")
    graph = g.graph
    graph.initializers.append((start, {}))
    session = Session(graph)
    assert session.run("read:0") == 3
    with pytest.raises(UnsupportedError, match=r"'table' could not be initialised: .*ExoticDataset"):
        session.run("find:0")
