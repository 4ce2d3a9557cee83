import numpy as np
import pytest
from support.stablehlo import PROGRAMS, TWICE, V, X, expand, program, run

import fusel
from fusel.hlo import ops
from fusel.hlo.attributes import CustomCall
from fusel.hlo.module import Metadata
from fusel.hlo.shape import TupleShape
from fusel.hlo.text.parser import parse_hlo
from fusel.stablehlo.reader import parse_stablehlo


def opcodes(text):
    return [x.op.name for x in parse_stablehlo(text).entry.instructions if x.op is not ops.PARAMETER]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_what_numpy_gives(name):
    text, expected = PROGRAMS[name]
    np.testing.assert_array_equal(run(text), expected)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_translation_survives_printing_as_hlo(name):
    printed = str(parse_stablehlo(PROGRAMS[name][0]))
    assert str(parse_hlo(printed)) == printed


@pytest.mark.parametrize("count", [0, 1, 2])
def test_only_a_single_result_is_not_a_tuple(count):
    types, values = ", ".join(["$f"] * count), ", ".join(["%f"] * count)
    text = f"func.func @main(%f: $f) -> ({types}) {{ return {values} {':' * bool(count)} {types} }}"
    assert isinstance(parse_stablehlo(expand(text)).entry.root.shape, TupleShape) == (count != 1)


def test_a_composite_that_names_an_opcode_becomes_it():
    body = '%r = stablehlo.composite "chlo.erf" %v {decomposition = @twice} : ($v) -> $v'
    assert opcodes(program(body, "$v", TWICE)) == ["erf"]


def test_a_custom_call_keeps_its_configuration_as_text():
    config = '{uplo = 76 : ui8, note = "a}b"}'
    body = f"""%r = stablehlo.custom_call @"my target"(%v)
        {{backend_config = "", has_side_effect = true, mhlo.backend_config = {config}}} : ($v) -> $v"""
    assert parse_stablehlo(program(body, "$v")).entry.root.attrs == CustomCall("my target", config, True)


def test_a_location_gives_the_name_and_the_innermost_frame():
    aliases = r"""
        #inner = loc("f"("caf\C3\A9.py":7:3 to :9))
        #stack = loc(callsite(#inner at "main.py":1:1))
        #op = loc("neg:"("jit(f)/neg"(#stack)))"""
    module = parse_stablehlo(program("%r = stablehlo.negate %v : $v loc(#op)", "$v") + aliases)
    assert module.entry.root.metadata == Metadata("jit(f)/neg", "café.py", 7)


def test_an_arguments_location_names_its_parameter():
    text = """#w = loc("p['w']")
        func.func @main(%a: $v loc(#w), %b: $v loc("x"), %c: $v loc(unknown)) -> $v { return %a : $v }"""
    parameters = parse_stablehlo(expand(text)).entry.parameters
    assert [x.name for x in parameters] == ["p_w", "x", "parameter"]
    assert [x.metadata for x in parameters] == [Metadata("p['w']"), Metadata("x"), None]


def test_donation_and_device_counts_reach_the_header():
    text = """module @m attributes {mhlo.num_replicas = 2 : i32} {
        func.func @main(%f: $f, %v: $v {tf.aliasing_output = 0 : i32}) -> ($v, $f) { return %v, %f : $v, $f }
    }"""
    header = str(parse_stablehlo(expand(text))).partition("\n")[0]
    assert header == "HloModule m, input_output_alias={ {0}: (1, {}, may-alias) }, replica_count=2"


GROUPS = "replica_groups = dense<[[0, 1, 2]]> : <1x3xi64>"
SUM = "({ ^bb0(%a: $f, %b: $f): %s = stablehlo.add %a, %b : $f stablehlo.return %s : $f })"
TOKEN = "!stablehlo.token"
CHANNEL = "channel_handle = #stablehlo.channel_handle<handle = 5, type = 1>"


@pytest.mark.parametrize(
    ("operation", "operand", "result", "expected"),
    [
        (f'all_reduce"(%v) {SUM} {{{GROUPS}}}', "$v", "$v", ["all-reduce"]),
        (f'cross-replica-sum"(%v) {{{GROUPS}}}', "$v", "$v", ["all-reduce"]),
        (f'all_gather"(%v) {{all_gather_dim = 0, {GROUPS}}}', "$v", "<9xf32>", ["all-gather"]),
        (
            f'reduce_scatter"(%v) {SUM} {{scatter_dimension = 0, {GROUPS}}}',
            "$v",
            "<1xf32>",
            ["reduce-scatter"],
        ),
        (f'collective_broadcast"(%v) {{{GROUPS}}}', "$v", "$v", ["collective-broadcast"]),
        (
            'collective_permute"(%v) {source_target_pairs = dense<[[0, 1]]> : <1x2xi64>}',
            "$v",
            "$v",
            ["collective-permute"],
        ),
        (
            f'all_to_all"(%x) {{split_dimension = 1, concat_dimension = 0, split_count = 3, {GROUPS}}}',
            "$x",
            "<6x1xf32>",
            ["all-to-all", "reshape", "transpose", "reshape"],
        ),
    ],
)
def test_a_collective_becomes_its_hlo_operation(operation, operand, result, expected):
    assert opcodes(program(f'%r = "stablehlo.{operation} : ({operand}) -> {result}', result)) == expected


def test_transfers_become_their_hlo_operations():
    body = f"""%t = stablehlo.create_token : {TOKEN}
        %u = "stablehlo.send"(%v, %t) {{{CHANNEL}}} : ($v, {TOKEN}) -> {TOKEN}
        %r, %w = "stablehlo.recv"(%u) {{{CHANNEL}}} : ({TOKEN}) -> ($v, {TOKEN})
        %i:3 = "stablehlo.infeed"(%w) : ({TOKEN}) -> ($v, $f, {TOKEN})
        %o = "stablehlo.outfeed"(%i#0, %i#2) : ($v, {TOKEN}) -> {TOKEN}"""
    text = program(body, "$v")
    names = [name for name in opcodes(text) if "tuple" not in name]
    assert names == ["after-all", "send", "send-done", "recv", "recv-done", "infeed", "outfeed"]
    assert str(parse_stablehlo(text)).count("channel_id=5") == 4


def test_batch_normalisation_takes_its_attributes():
    body = """%r = "stablehlo.batch_norm_inference"(%x, %v, %v, %v, %v)
        {epsilon = 6.0 : f32, feature_index = 1 : i64} : ($x, $v, $v, $v, $v) -> $x"""
    np.testing.assert_allclose(run(program(body, "$x")), V * (X - V) / np.sqrt(V + 6) + V, rtol=1e-5)


def test_a_long_chain_needs_no_deep_stack():
    steps = "\n".join(f"%c{i + 1} = stablehlo.add %c{i}, %f : $f" for i in range(5000))
    body = f"%c0 = stablehlo.abs %f : $f\n{steps}\n%r = stablehlo.abs %c5000 : $f"
    assert run(program(body, "$f")) == 10002


def test_equal_lines_share_their_constants_and_reducers_but_nothing_else():
    lines = """
      %c{n} = stablehlo.constant dense<2.0> : tensor<f32>
      %b{n} = stablehlo.broadcast_in_dim %c{n}, dims = [] : (tensor<f32>) -> tensor<3xf32>
      %m{n} = stablehlo.multiply %x, %b{n} : tensor<3xf32>
      %r{n} = stablehlo.reduce(%m{n} init: %c{n}) applies stablehlo.{op} across dimensions = [0] : {type}
    """
    reduction = "(tensor<3xf32>, tensor<f32>) -> tensor<f32>"
    body = "".join(lines.format(n=n, op=op, type=reduction) for n, op in enumerate(["add", "add", "maximum"]))
    types = ", ".join(["tensor<f32>"] * 3)
    text = f"func.func @main(%x: tensor<3xf32>) -> ({types}) {{{body}return %r0, %r1, %r2 : {types}\n}}"
    module = parse_stablehlo(text)
    assert opcodes(text) == ["constant", "broadcast", *["multiply", "reduce"] * 3, "tuple"]
    assert len(module.computations()) == 3
    assert fusel.evaluate(module, np.float32([1, 2, 3])) == (14, 14, 6)
