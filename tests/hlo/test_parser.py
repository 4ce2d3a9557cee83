import random
import re

import numpy as np
import pytest
from support.hlo_samples import EVERY_SYNTAX

import fusel
from fusel.errors import FuselError, LimitError, ParseError, UnsupportedError, VerifyError
from fusel.hlo import limits
from fusel.hlo.limits import MAX_CALL_DEPTH
from fusel.hlo.module import Metadata
from fusel.hlo.text.replica_groups import parse_replica_groups

X = np.float32([1, -2])

PLAIN = """HloModule m

add {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT sum = f32[] add(a, b)
}

ENTRY main {
  x = f32[2] parameter(0)
  ten = f32[] constant(10)
  ROOT r = f32[] reduce(x, ten), dimensions={0}, to_apply=add
}
"""

DUMPED = """HloModule m, is_scheduled=true, entry_computation_layout={(f32[2]{0})->f32[]}, \
frontend_attributes={xla.sdy.meshes={mesh = #sdy.mesh<["x"=1]>}}

FileNames
1 "caf\\303\\251.py"

FunctionNames
1 "f"

FileLocations
1 {file_name_id=1 function_name_id=1 line=14 end_line=14 column=2 end_column=35}

StackFrames
1 {file_location_id=1 parent_frame_id=1}

%add (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %sum = f32[] add(f32[] %a, f32[] %b)
}, execution_thread="main"

%fused (p: f32[2]) -> (f32[2], /*index=1*/f32[]) {
  %p = f32[2]{0} parameter(0), sharding={replicated}
  %ten = f32[] constant(10)
  ROOT %pair = (f32[2]{0}, f32[]) tuple(f32[2]{0} %p, /*index=1*/f32[] %ten)
}

ENTRY %main (x: f32[2]) -> f32[] {
  %x = f32[2]{0:T(256)S(1)} parameter(0), parameter_replication={false}
  %f = (f32[2]{0}, f32[]) fusion(%x), kind=kLoop, calls=%fused, backend_config={"a":["}",[]]}
  ROOT %r = f32[] reduce(%f#0, %f#1), dimensions={0}, to_apply=%add, \
metadata={op_name="jit(f)//sum /* \\" " stack_frame_id=1}
}
"""

CANONICAL = """ENTRY main {
  tmp_0 = f32[2]{0} parameter(0)
  tmp_1 = f32[] constant(10)
  ROOT tmp_2 = f32[] reduce(f32[2]{0} tmp_0, f32[] tmp_1), dimensions={0}, to_apply=
  {
    tmp_0 = f32[] parameter(0)
    tmp_1 = f32[] parameter(1)
    ROOT tmp_2 = f32[] add(f32[] tmp_0, f32[] tmp_1)
  }
}"""

FORMS = {
    "plain": PLAIN,
    "dumped": DUMPED,
    "canonical": CANONICAL,
    "no header": PLAIN.removeprefix("HloModule m"),
    "no ENTRY or ROOT": PLAIN.replace("ENTRY ", "").replace("ROOT ", ""),
    "old header": PLAIN.replace("HloModule m", "HloModule m:"),
    "one line": PLAIN.replace("\n", " "),
    "comments": "// module {\n" + PLAIN.replace("\n", ' // "x\n').replace("(x,", "(x /* a\nb */,"),
    "wrapped": PLAIN.replace(", ", ",\n\t"),
    "CRLF": DUMPED.replace("\n", "\r\n").encode(),
    "BOM": PLAIN.encode("utf-8-sig"),
    "BOM in str": "\ufeff" + PLAIN,
    "UTF-16": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "Latin-1 comment": ("// café\n" + PLAIN).encode("latin-1"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_the_same_program(form):
    assert fusel.evaluate(fusel.parse(FORMS[form]), X) == 9


def test_stack_frames_become_source_lines():
    assert fusel.parse(DUMPED).entry.root.metadata == Metadata('jit(f)//sum /* " ', "café.py", 14)


def test_instructions_alone_are_a_module():
    assert fusel.evaluate("x = f32[2] parameter(0)\ny = f32[2] negate(x)", X).tolist() == [-1, 2]


@pytest.mark.parametrize("name", ["module", "func", "func.1", "ROOTS", "HloModules"])
def test_a_computation_may_have_a_name_that_other_formats_reserve(name):
    assert fusel.evaluate(f"{name} {{ x.1 = s32[] constant(3) }}") == 3


def test_old_spellings_are_read():
    text = """
      x = f32[2] parameter(0)
      c = (f32[2], s32[]) constant((f32[2], s32[]) (f32[2] {0, 0}, 1))
      zeros = f32[2] get-tuple-element(c), index=0
      ROOT r = pred[2] greater-than(x, zeros)
    """
    assert fusel.evaluate(text, X).tolist() == [True, False]
    old = PLAIN.replace(
        "f32[] reduce(x, ten), dimensions={0}", "f32[2] cross-replica-sum(x), all_reduce_id=7"
    )
    assert fusel.parse(old).entry.root.attrs.channel_id == 7


def test_a_layout_gives_a_bitcast_its_meaning():
    text = "c = s32[2,3]{0,1} constant({{1, 2, 3}, {4, 5, 6}})\nr = s32[6]{0} bitcast(c)"
    assert fusel.evaluate(text).tolist() == [1, 4, 2, 5, 3, 6]


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{}", ()),
        ("{{0,1}, {2}}", ((0, 1), (2,))),
        ("[2,2]<=[4]", ((0, 1), (2, 3))),
        ("[2,2]<=[2,2]T(1,0)", ((0, 2), (1, 3))),
        ("mesh['x'=2,'y'=3] {'y'}", ((0, 1, 2), (3, 4, 5))),
        ("mesh['x'=2,'y'=3] {'x'}", ((0, 3), (1, 4), (2, 5))),
        ("mesh['x'=2,'y'=2] {'y','x'}", ((0, 2, 1, 3),)),
        ("mesh['x'=4] {'x':(1)2}", ((0, 2), (1, 3))),
        ("mesh['x'=2,'y'=2], device_ids=([2,2]T(1,0)) {'y'}", ((0, 2), (1, 3))),
    ],
)
def test_replica_groups_are_read_in_every_notation(text, groups):
    assert parse_replica_groups(text) == groups
    line = f"f32[2] all-reduce(x), replica_groups={text}"
    module = fusel.parse(PLAIN.replace("f32[] reduce(x, ten), dimensions={0}", line))
    assert module.entry.root.attrs.replica_groups == groups


def test_an_error_has_a_place_a_cause_and_a_caret(tmp_path):
    path = tmp_path / "m.hlo"
    path.write_text("x = f32[4] parameter(0)\n\tt = f32[4] tranpose(x), dimensions={0}\n")
    with pytest.raises(ParseError) as caught:
        fusel.load(path)
    assert str(caught.value).split("\n") == [
        f"{path}:2:13: error: unknown opcode 'tranpose'; did you mean 'transpose'?",
        "\tt = f32[4] tranpose(x), dimensions={0}",
        "\t           ^^^^^^^^",
    ]


@pytest.mark.parametrize(
    ("line", "kind", "cause", "marked"),
    [
        ("y = f32[2] negate(z)", ParseError, "'z' is not defined", "z"),
        ("y = f32[2] negate(y)", ParseError, "'y' is not defined", "y"),
        ("x = f32[2] negate(x)", ParseError, "defined twice", "x"),
        ("y = f32[3] negate(x)", VerifyError, "declared as f32[3]", "negate"),
        ("y = f32[2] negate(s32[2] x)", VerifyError, "used as s32[2]", "s32[2] x"),
        ("y = f32[2] negate(x", ParseError, "never closed", "("),
        ("y = negate(x)", ParseError, "expected a shape", "negate"),
        ("y = f33[2] negate(x)", ParseError, "unknown element type", "f33[2]"),
        ("y = f32[2]{1} negate(x)", ParseError, "layout", "f32[2]{1}"),
        ("y = f32[<=2] negate(x)", UnsupportedError, "dynamic shape", "f32[<=2]"),
        ("y = f32[?] negate(x)", UnsupportedError, "dynamic shape", "f32[?]"),
        ("y = f32[2] negate(x), scale=2", UnsupportedError, "no attribute 'scale'", "scale=2"),
        ("y = f32[2] reverse(x)", ParseError, "dimensions is missing", "reverse"),
        ("y = f32[2] reverse(x), dimensions={a}", ParseError, "integer", "dimensions={a}"),
        ("y = f32[2] reverse(x), dimensions={}, dimensions={0}", ParseError, "twice", "dimensions"),
        ("y = f32[2] call(x), to_apply=f", ParseError, "'f' is not defined", "to_apply=f"),
        ("y = f32[2]{0:T(2)} bitcast(x)", UnsupportedError, "tiled", "bitcast"),
        ("y = f32[2] parameter(0)", VerifyError, "two parameters", "y"),
        ("y = f32[2] parameter(2)", VerifyError, "numbered 0 to 1", "y"),
        ("y = f32[2] constant({...})", ParseError, "xla_dump_large_constants", "{...}"),
        ("y = f32[2] constant({1})", ParseError, "do not fit f32[2]", "{1}"),
        ("y = f32[2,1] constant({{1, 2}})", ParseError, "do not fit", "{{1, 2}}"),
        ("y = f32[1000000000000] constant({1})", ParseError, "do not fit", "{1}"),
        ("y = f32[2] constant({1, x})", ParseError, "'x' is not a value", "{1, x}"),
        ("y = f16[] constant(1e9)", ParseError, "'1e9' is not a value of type f16", "1e9"),
        ("y = s4[] constant(8)", ParseError, "'8' is not a value of type s4", "8"),
        ("y = u64[] constant(-1)", ParseError, "'-1' is not a value", "-1"),
        ("y = s32[] constant(1.5)", ParseError, "'1.5' is not a value", "1.5"),
        ("y = f32[2] negate(x) /* open", ParseError, "expected an instruction", "/"),
    ],
)
def test_bad_text_is_refused_at_its_place(line, kind, cause, marked):
    with pytest.raises(kind) as caught:
        fusel.parse(f"x = f32[2] parameter(0)\n{line}")
    message, shown, carets = str(caught.value).split("\n")
    assert message.startswith(f"<text>:2:{carets.index('^') + 1}: error: ")
    assert cause in message
    assert shown[carets.index("^") : len(carets)] == marked


def test_a_huge_line_is_clipped_in_the_message():
    with pytest.raises(ParseError) as caught:
        fusel.parse(f"c = s32[9000] constant({{{'1, ' * 8999}1}}) ]{' ' * 9000}x")
    assert len(str(caught.value)) < 500


def calls(count, body):
    first = "f0 { x = s32[] parameter(0) }\n"
    return first + "".join(f"f{i + 1} {{ x = s32[] parameter(0) {body.format(i)} }}\n" for i in range(count))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"x = f32[{','.join('1' * 33)}] parameter(0)", "axes"),
        ("x = f32[2000000,2000000,0] parameter(0)", "elements"),
        (f"x = {'(' * 5000}f32[]{')' * 5000} parameter(0)", "nested"),
        ("x = s32[] call(), to_apply={" * 5000, "nested"),
        (calls(MAX_CALL_DEPTH + 1, "y = s32[] call(x), to_apply=f{}"), "nested"),
        (calls(40, "y = s32[] call(x), to_apply=f{0} z = s32[] call(y), to_apply=f{0}"), "inlined"),
        (calls(18, "y = s32[] call(x), to_apply=f{0} z = s32[] call(y), to_apply=f{0}"), "inlined"),
    ],
    ids=lambda value: value[:12],
)
def test_programs_past_a_limit_are_refused(text, cause):
    with pytest.raises(LimitError, match=cause):
        fusel.parse(text)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10)
    (tmp_path / "m.hlo").write_text(PLAIN)
    with pytest.raises(LimitError, match="larger than the limit"):
        fusel.load(tmp_path / "m.hlo")


@pytest.mark.parametrize("content", ["", " \n", "HloModule m", "hello world", b"\x08\x00\x12\xff", 3, None])
def test_what_is_no_program_is_refused(content):
    with pytest.raises(FuselError):
        fusel.parse(content)


def test_a_long_chain_needs_no_recursion():
    lines = [f"x{i + 1} = s32[] negate(x{i})" for i in range(20_000)]
    module = fusel.parse("\n".join(["x0 = s32[] parameter(0)", *lines]))
    assert str(module).count("negate") == 20_000


def mutate(rng, text, words):
    pieces = re.findall(r"\w+|\W", text)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(pieces))
        numbers = [i for i, piece in enumerate(pieces) if piece.isdigit()]
        match rng.randrange(4):
            case 0:
                del pieces[at : at + rng.choice([1, 1, 2, 8])]
            case 1:
                pieces.insert(at, rng.choice(words))
            case 2:
                pieces[at] = rng.choice(words)
            case 3:
                pieces[rng.choice(numbers)] = rng.choice(["0", "1", "2", "3", "-1", "9" * 18, "9" * 5000])
    return "".join(pieces)


def fuzz(texts, seeds):
    words = [*re.findall(r"\w+|\W", "".join(texts)), "\ud800", "\0", "é", "²", "\\", "/*"]
    accepted = 0
    for seed in seeds:
        rng = random.Random(seed)
        try:
            printed = str(fusel.parse(mutate(rng, rng.choice(texts), words)))
        except FuselError:
            continue
        assert str(fusel.parse(printed)) == printed, seed
        accepted += 1
    return accepted


def test_mutated_text_is_read_or_refused_but_never_crashes():
    assert fuzz([PLAIN, DUMPED, CANONICAL, EVERY_SYNTAX], range(1500)) > 30
