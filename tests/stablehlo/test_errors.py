import random
import re

import pytest
from support.stablehlo import PROGRAMS, program

import fusel
from fusel.errors import FuselError, LimitError, ParseError, UnsupportedError, VerifyError
from fusel.stablehlo.reader import RULES, parse_stablehlo


def test_an_error_points_at_its_cause():
    with pytest.raises(UnsupportedError) as caught:
        parse_stablehlo(program("  %r = stablehlo.negat %v : $v", "$v"), "model.mlir")
    assert str(caught.value).split("\n") == [
        "model.mlir:3:8: error: stablehlo.negat: unknown operation; did you mean 'stablehlo.negate'?",
        "  %r = stablehlo.negat %v : tensor<3xf32>",
        "       ^^^^^^^^^^^^^^^",
    ]


@pytest.mark.parametrize(
    ("body", "kind", "cause"),
    [
        ("%r = stablehlo.add %v, %w : $v", ParseError, "3:24: error: '%w' is not defined"),
        ("%r = stablehlo.abs %v {backend_config = {a = 1)} : $v", ParseError, "expected '}', found '\\)'"),
        ("%v = stablehlo.abs %v : $v", ParseError, "'%v' is defined twice"),
        ("%r:2 = stablehlo.abs %v : $v", ParseError, "2 results are named"),
        ("%r = stablehlo.add %v, %x : $v", VerifyError, r"the operands are \(f32\[3\], f32\[2,3\]\)"),
        ("%r = stablehlo.add %v : $v", VerifyError, "takes 2 operands, not 1"),
        ("%r = stablehlo.abs %x : ($x) -> $v", VerifyError, r"the result is \(f32\[2,3\]\)"),
        ("%r = stablehlo.reverse %v : $v", ParseError, "'dimensions' is missing"),
        ('%r = stablehlo.reverse %v, dims = "0" : $v', ParseError, "list of integers"),
        ("%r = stablehlo.cholesky %x, lowr = true : $x", ParseError, "no 'lowr'; did you mean 'lower'"),
        ("%r = stablehlo.abs %v : tensor<?xf32>", UnsupportedError, "dynamic shapes"),
        ("%r = stablehlo.abs %v : tensor<3x!quant.uniform<i8:f32, 0.1>>", UnsupportedError, "quantised"),
        ("%r = stablehlo.set_dimension_size %v, %n, dim = 0 : ($v, $n) -> $v", UnsupportedError, "dynamic"),
        ("%r = call @missing(%v) : ($v) -> $v", ParseError, "no function '@missing'"),
        ("%r = call @main(%x, %v, %f, %n) : ($x, $v, $f, $n) -> $v", UnsupportedError, "calls itself"),
        ("%r = stablehlo.iota dim = 0 : <9999999x9999999xf32>", LimitError, "more elements"),
        (f"%r = stablehlo.abs %v {{a = {'[' * 5000}}} : $v", LimitError, "nested deeper"),
        ('"stablehlo.case"(%n) ({' * 5000, LimitError, "nested deeper"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_program_is_refused_with_its_cause(body, kind, cause):
    with pytest.raises(kind, match=cause):
        parse_stablehlo(program(body, "$v"))


@pytest.mark.parametrize(("depth", "calls", "cause"), [(4200, 1, "nested deeper"), (40, 2, "inlined")])
def test_calls_cannot_grow_without_bound(depth, calls, cause):
    functions = [
        f"func.func @f{i}() {{ {f'call @f{i + 1}() : () -> () ' * calls} return }}" for i in range(depth)
    ]
    text = "\n".join([*functions, f"func.func @f{depth}() {{ return }}"]).replace("@f0(", "@main(")
    with pytest.raises(LimitError, match=cause):
        parse_stablehlo(text)


def test_shard_map_over_an_unknown_mesh_is_refused():
    text = PROGRAMS["shardings"][0].replace("module", "module attributes {mhlo.num_partitions = 2 : i32}")
    text = text.replace("sdy.mesh @mesh", "sdy.mesh @other")
    with pytest.raises(ParseError, match="no mesh '@mesh'"):
        parse_stablehlo(text)


TOKENS = re.compile(r"\s+|[%@#!]?[A-Za-z_][\w.]*|-?\d+|.")
ODD = ["-1", "0", "7", "9" * 19, "9" * 5000, "1e999", "[]", "()", '"', "\\", "é", "\ud800", "tuple<>"]


def mutated(text, words, generator):
    """Most edits swap a token for another of its sort, so that the text gets past the parser."""
    tokens = TOKENS.findall(text)
    for _ in range(generator.choice([1, 1, 2, 3])):
        index = generator.randrange(len(tokens))
        alike = [word for word in words if word[0] == tokens[index][:1]]
        if tokens[index][-1:].isdigit():
            alike += ODD[:4]
        choices = generator.choice([alike or ODD] * 5 + [words, ODD, [""]])
        tokens[index] = generator.choice(choices)
    return "".join(tokens)


def test_only_our_errors_escape_from_mutated_text():
    generator = random.Random(0)
    texts = [text for text, _ in PROGRAMS.values()]
    words = sorted({*TOKENS.findall("".join(texts)), *RULES})
    messages = []
    for _ in range(4000):
        try:
            parse_stablehlo(mutated(generator.choice(texts), words, generator))
        except FuselError as error:
            messages.append(str(error))
    assert 2000 < len(messages) < 4000
    assert all(re.match(r"<text>:\d+:\d+: error: ", message) for message in messages)


def test_regions_and_calls_nest_deeper_than_pythons_stack():
    depth, kind = 150, "tensor<i32>"
    body = "".join(
        f'%r{n} = "stablehlo.case"(%x) ({{ stablehlo.return %x : {kind} }}, {{' for n in range(depth)
    )
    body += f"%r{depth} = func.call @f0(%x) : ({kind}) -> {kind}"
    for n in reversed(range(depth)):
        body += f" stablehlo.return %r{n + 1} : {kind} }}) : ({kind}) -> {kind}"
    calls = [f"%r0 = call @f{n + 1}(%x) : ({kind}) -> {kind}" for n in range(400)]
    bodies = {"main": body, **{f"f{n}": call for n, call in enumerate(calls)}}
    bodies["f400"] = f"%r0 = stablehlo.negate %x : {kind}"
    text = "".join(
        f"func.func @{name}(%x: {kind}) -> {kind} {{ {inside}\n return %r0 : {kind} }}"
        for name, inside in bodies.items()
    )
    assert fusel.compile(text)(5) == fusel.evaluate(text, 5) == -5
