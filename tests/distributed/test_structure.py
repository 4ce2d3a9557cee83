"""What makes a group ill formed, and what can be asked of one that is not."""

import pytest
from support.groups import all_reduce, loop, looping, module, recv, send

import fusel
from fusel.distributed.structure import Structure
from fusel.errors import ArgumentError, UnsupportedError, VerifyError

HOST = ", is_host_transfer=true"
MAX = "max { l = f32[] parameter(0)  r = f32[] parameter(1)  ROOT s = f32[] maximum(l, r) }"


def on(device):
    return f", sharding={{maximal device={device}}}"


def callee(name, *lines):
    return "\n".join(
        [
            name + " {",
            "x = f32[2] parameter(0)",
            "t = token[] after-all()",
            *lines,
            "ROOT y = f32[2] copy(x) }",
        ]
    )


def branching(true, false):
    choice = "c = f32[2] conditional(p, x, x), true_computation=yes, false_computation=no"
    return module("p = pred[] constant(true)", choice, before=callee("yes", *true) + callee("no", *false))


def two_loops(first, second):
    (a, run_a), (b, run_b) = loop("a", 1, first), loop("b", 1, second)
    return module(run_a, run_b, before=a + b)


IN_REDUCER = """f { l = f32[] parameter(0)  r = f32[] parameter(1)  t = token[] after-all()
    s = (f32[], u32[], token[]) send(l, t), channel_id=1
    d = token[] send-done(s), channel_id=1
    ROOT o = f32[] add(l, r) }"""

INVALID = {
    r"channel 1 has no recv to go with s \(device 0, <text>:7\)": [module(send("s", 1)), module()],
    "channel 1 has no send-done": [module(send("s", 1).split("\n")[0]), module(recv("r", 1))],
    "more than one send: s .* and z ": [module(send("s", 1), send("z", 1)), module(recv("r", 1))],
    "s .* needs a channel_id": [module(send("s", 0)), module(recv("r", 0))],
    "both ends of channel 1 are on one device": [module(send("s", 1), recv("r", 1))],
    "both ends .* one device: s .device 1": [module(send("s", 1, extra=on(1))), module(recv("r", 1))],
    "s .* and s_done .* must share a device": [module(send("s", 1) + on(2)), module(recv("r", 1))],
    r"s .* sends f32\[2\], but r .* receives s32\[2\]": [
        module(send("s", 1)),
        module(recv("r", 1, shape="s32[2]")),
    ],
    r"receives \(f32\[2\]\)": [module(send("s", 1)), module(recv("r", 1, shape="(f32[2])"))],
    "cannot serve both s .* and a ": [module(send("s", 1), all_reduce("a", 1)), module(recv("r", 1))],
    "s .* is in a while body, but r .* is in the entry": [looping(1, send("s", 1)), module(recv("r", 1))],
    "in branch 0 of a conditional, but .* in branch 1 of": [
        branching([send("s", 1)], []),
        branching([], [recv("r", 1)]),
    ],
    "a .* is in the entry, but b .* in a while body": [
        module(all_reduce("a", 1)),
        looping(1, all_reduce("b", 1)),
    ],
    "from inside the map": [
        module("m = f32[2] map(x, x), dimensions={0}, to_apply=f", before=IN_REDUCER),
        module(recv("r", 1, shape="f32[]")),
    ],
    "which both c .* and d .* call": [
        module(*(f"{n} = f32[2] call(x), to_apply=f" for n in "cd"), before=callee("f", send("s", 1))),
        module("c = f32[2] call(x), to_apply=f", before=callee("f", recv("r", 1))),
    ],
    "[ab] .* and [ab] .* must run side by side, but are on one device": [
        two_loops(send("s", 1), send("z", 2)),
        looping(1, recv("r", 1), recv("q", 2)),
    ],
    "a .* and b .* share channel 1, but are on one device": [
        module(all_reduce("a", 1), all_reduce("b", 1)),
        module(),
    ],
    "a .* and b .* differ in reducer": [
        module(all_reduce("a", 1)),
        module(all_reduce("b", 1).replace("add", "max"), before=MAX),
    ],
    "differ in shape": [
        module(all_reduce("a", 1)),
        module("y = f32[] constant(1)", "b = f32[] all-reduce(y), channel_id=1, to_apply=add"),
    ],
    "names replica 1, but the number of replicas is 1": [
        module(all_reduce("a", 1, extra=", replica_groups={{0,1}}"))
    ]
    * 2,
    "needs device 1, which has no all-reduce": [
        module(all_reduce("a", 1, extra=", replica_groups={{0,1}}, use_global_device_ids=true")),
        module(),
    ],
    r"cannot turn f32\[2\] into f32\[6\] in a group of 2": [
        module("g = f32[6] all-gather(x), dimensions={0}, channel_id=1")
    ]
    * 2,
}


@pytest.mark.parametrize("message", INVALID)
def test_an_ill_formed_group_is_refused_with_its_cause(message):
    group = fusel.ModuleGroup(INVALID[message])
    for attempt in (group.verify, group.run):
        with pytest.raises(VerifyError, match=message):
            attempt()


def test_layouts_and_the_spelling_of_a_reducer_may_differ():
    swapped = "sum { b = f32[] parameter(1)  a = f32[] parameter(0)  ROOT c = f32[] add(b, a) }"
    group = fusel.ModuleGroup(
        [
            module(
                "m = f32[2,2]{0,1} constant({{1,2},{3,4}})",
                all_reduce("a", 2),
                send("s", 1, "m", shape="f32[2,2]{0,1}"),
            ),
            module(
                all_reduce("a", 2).replace("add", "sum"), recv("r", 1, shape="f32[2,2]{1,0}"), before=swapped
            ),
        ]
    )
    assert group.run()[1].tolist() == [[1, 2], [3, 4]]


def test_host_transfers_need_no_partner_and_make_no_companions():
    group = fusel.ModuleGroup([looping(1, send("s", 1, extra=HOST)), looping(2, recv("r", 1, extra=HOST))])
    structure = Structure(group.modules)
    assert structure.channels == {}
    assert structure.together(group.find(0, "loop")) == (group.find(0, "loop"),)


def test_companions_are_transitive_and_spread_outwards():
    def nested(*lines):
        inner, running = loop("inner", 1, *lines)
        return module("outer = f32[2] call(x), to_apply=f", before=inner + callee("f", running))

    group = fusel.ModuleGroup(
        [nested(send("s", 3)), nested(recv("r", 3), all_reduce("a", 7)), nested(all_reduce("a", 7)), module()]
    )
    structure, find = Structure(group.modules), group.find
    for name in ("inner", "outer"):
        assert structure.together(find(2, name)) == tuple(find(n, name) for n in range(3))
    assert structure.channels[3] == (find(0, "s"), find(0, "s_done"), find(1, "r"), find(1, "r_done"))
    assert structure.collective_groups == {7: (find(1, "a"), find(2, "a"))}
    assert structure.peer_computation(find(0, "s_done")) is find(1, "inner").called[1]
    assert structure.places.nesting(find(0, "s")) == [(find(0, "outer"), 0), (find(0, "inner"), 1)]
    assert structure.largest_channel_id == 7


def test_one_module_may_hold_both_ends_of_a_channel_on_two_devices():
    text = module(send("s", 1, extra=on(0)), recv("r", 1, extra=on(1)))
    assert fusel.ModuleGroup([text]).run()[0].tolist() == [1, 2]


def test_members_that_share_a_module_verify_but_cannot_run():
    group = fusel.ModuleGroup([module(all_reduce("a", 1, extra=on(0)), all_reduce("b", 1, extra=on(1)))])
    group.verify()
    with pytest.raises(UnsupportedError, match="each needs a module of its own"):
        group.run()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fusel.ModuleGroup([]), "at least one module"),
        (lambda: fusel.ModuleGroup(module()), "a list of modules"),
        (lambda: fusel.ModuleGroup([3]), "not int"),
        (lambda: fusel.ModuleGroup([module()], replicas=0).verify(), "replicas must be"),
        (lambda: fusel.ModuleGroup([module()] * 2).run([[]]), "2 lists of arguments"),
        (lambda: fusel.ModuleGroup([module()] * 2).run([[], [1]]), "device 1: expected 0 arguments"),
        (lambda: fusel.ModuleGroup([module()] * 2).run([[], 1]), "device 1: expected a list"),
        (lambda: fusel.ModuleGroup([module()]).run(to_host=[]), "to_host must be a function"),
        (lambda: fusel.ModuleGroup([module()]).visit(None), "callback must be a function"),
        (lambda: fusel.ModuleGroup([module()]).predecessors("x"), "an instruction of this group"),
        (lambda: fusel.ModuleGroup([module()]).find(0, "y"), "no instruction named 'y'"),
    ],
)
def test_a_wrong_call_is_an_argument_error(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
