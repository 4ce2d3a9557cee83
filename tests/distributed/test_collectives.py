import ml_dtypes
import numpy as np
import pytest
from support.collectives import EVERY_KIND, every_kind, program, skew
from support.groups import all_reduce, looping, module, recv, send

import fusel
from fusel.distributed.plan import GroupPlan
from fusel.distributed.reference import evaluate_group
from fusel.errors import VerifyError


def normal(count, *dims):
    return list(np.random.default_rng(0).standard_normal((count, *dims), np.float32))


def run(text, xs, **options):
    return fusel.ModuleGroup([text], **options).run([[x] for x in xs])


def interpret(text, xs):
    return evaluate_group(GroupPlan([fusel.parse(text)]), [[x] for x in xs])


@pytest.mark.parametrize("engine", [run, interpret])
def test_every_kind_of_collective_matches_numpy(engine):
    xs = normal(4, 4, 6)
    for replica, results in enumerate(engine(EVERY_KIND, xs)):
        for number, pair in enumerate(zip(results, every_kind(xs, replica), strict=True)):
            np.testing.assert_array_equal(*pair, f"out{number} of replica {replica}")


@pytest.mark.parametrize("replicas", [1, 2, 3])
@pytest.mark.parametrize("dims", [(), (0, 3), (101, 103)])
def test_an_all_reduce_of_any_size_combines_in_the_order_of_its_group(replicas, dims):
    shape, xs = f"f32{list(dims)}".replace(" ", ""), normal(replicas, *dims)
    for [result] in run(
        program(shape, [f"out = {shape} all-reduce(x), to_apply=skew"]), xs, replicas=replicas
    ):
        np.testing.assert_array_equal(result, skew(xs))


@pytest.mark.parametrize(
    ("name", "dtype", "combine", "reference"),
    [
        ("bf16", ml_dtypes.bfloat16, "add", np.add),
        ("c64", np.complex64, "multiply", np.multiply),
        ("pred", np.bool_, "xor", np.logical_xor),
        ("s4", ml_dtypes.int4, "maximum", np.maximum),
    ],
)
@pytest.mark.parametrize("size", [3, 40_000])
def test_an_all_reduce_takes_any_element_type(name, dtype, combine, reference, size):
    text = f"""f {{ l = {name}[] parameter(0)  r = {name}[] parameter(1)  ROOT s = {name}[] {combine}(l, r) }}
        ENTRY main {{ x = {name}[{size}] parameter(0)  ROOT y = {name}[{size}] all-reduce(x), to_apply=f }}"""
    xs = list(np.random.default_rng(1).integers(0, 4, (2, size)).astype(dtype))
    assert [result.tolist() for result in run(text, xs, replicas=2)] == [reference(*xs).tolist()] * 2


@pytest.mark.parametrize("engine", [fusel.evaluate, lambda text, x: fusel.compile(text)(x)])
def test_a_device_that_is_alone_gets_its_operand_back_from_an_asynchronous_collective(engine):
    lines = [
        "a = ((f32[2]), f32[2], s32[]) reduce-scatter-start(x), dimensions={0}, to_apply=add",
        "b = ((f32[2]), f32[2]) collective-broadcast-start(x)",
        "out0 = f32[2] reduce-scatter-done(a)",
        "out1 = f32[2] collective-broadcast-done(b)",
    ]
    assert np.array(engine(program("f32[2]", lines), np.float32([1, 2]))).tolist() == [[1, 2]] * 2


def test_ids_count_replicas_and_partitions_as_xla_does():
    lines = [
        "out0 = u32[] replica-id()",
        "out1 = u32[] partition-id()",
        "out2 = f32[2] all-gather(x), dimensions={0}",
        "out3 = f32[3] all-gather(x), dimensions={0}, channel_id=1, replica_groups={{0},{1}}",
        "out4 = f32[2] all-gather(x), dimensions={0}, channel_id=1, replica_groups={{0,5},{1,4},{2,3}},"
        " use_global_device_ids=true",
        "out5 = f32[1] collective-permute(x), channel_id=1, source_target_pairs={{0,2},{2,1}}",
    ]
    text = program("f32[1]", lines).replace("HloModule m", "HloModule m, replica_count=2, num_partitions=3")
    results = run(text, np.arange(6, dtype=np.float32)[:, None])
    assert [array.tolist() for array in results[4]] == [1, 1, [1, 4], [3, 4, 5], [1, 4], [5]]


def test_replicas_of_a_group_keep_their_channels_apart():
    first = module(
        "id = u32[] replica-id()",
        "f = f32[] convert(id)",
        "y = f32[2] broadcast(f), dimensions={}",
        send("s", 1, "y"),
    )
    second = module(
        recv("r", 1), "sum = f32[2] all-reduce(r_value), to_apply=add", "out = f32[2] add(sum, r_value)"
    )
    assert [result[0] for result in fusel.ModuleGroup([first, second], replicas=3).run()[1::2]] == [3, 4, 5]


def test_an_all_reduce_need_not_span_every_module_and_may_be_asynchronous():
    halves = "s = f32[2] all-reduce-start(x), channel_id=1, to_apply=add\nd = f32[2] all-reduce-done(s)"
    results = fusel.ModuleGroup([module(all_reduce("a", 1)), module(), module(halves)]).run()
    assert np.array(results).tolist() == [[2, 4], [1, 2], [2, 4]]


def test_a_long_loop_of_collectives_stays_in_step():
    body = (
        all_reduce("a", 1),
        "h = f32[2] constant({1, 2})",
        "d = f32[2] subtract(a, x)",
        "y = f32[2] add(d, h)",
    )
    group = fusel.ModuleGroup([looping(500, *body, result="y")] * 2)
    for _ in range(2):
        assert np.array(group.run()).tolist() == [[501, 1002]] * 2


def test_groups_that_do_not_fit_the_replicas_are_refused():
    with pytest.raises(VerifyError, match="leave out device 4"):
        fusel.ModuleGroup(
            [program("f32[]", ["out = f32[] all-reduce(x), replica_groups={{0,1},{2,3}}, to_apply=add"])], 5
        ).verify()
