"""A sample of what tools/fuzz.py runs by the thousand, and proof that its checks can fail."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.random_programs import check
from support.random_programs.check import find_fault
from support.random_programs.generate import Case, generate
from support.random_programs.shrink import shrink

from fusel.backends.cpu import pieces
from fusel.compiler.compilation import Compilation
from fusel.hlo import ops
from fusel.hlo.attributes import Weight
from fusel.hlo.build.builder import Builder
from fusel.hlo.text.parser import parse_hlo

NEGATION = Case(
    """
    x = f32[40] parameter(0)
    y = f32[40] negate(x)
    exact = (f32[40]) tuple(y)
    inexact = () tuple()
    ROOT r = ((f32[40]), ()) tuple(exact, inexact)
    """.join(["ENTRY main {", "}"]),
    [np.zeros(40, np.float32)],
    target="host",
    is_stepped=True,
)


@pytest.mark.parametrize("seed", range(250))
def test_every_way_of_running_a_random_program_gives_the_same_result(seed):
    assert find_fault(generate(seed)) is None, f"to shrink it: tools/fuzz.py --seeds {seed} --output faults"


@pytest.mark.parametrize("seed", range(250, 290))
def test_a_program_that_is_linked_in_pieces_gives_the_same_result(seed, monkeypatch):
    monkeypatch.setattr(pieces, "LONGEST_SEQUENCE", 1)
    monkeypatch.setattr(pieces, "_MOST_STEPS", 1 + seed % 3)
    assert find_fault(generate(seed)) is None


@pytest.mark.parametrize("seed", range(16))
def test_a_program_whose_arguments_are_weights_gives_the_same_result(seed, monkeypatch):
    case = generate(seed)

    def compile_with_weights(module, *rest, verify):
        twin = replace(module.clone(), weights=tuple(case.arguments))
        for x in twin.entry.parameters:
            if (x.attrs.number + seed) % 4:
                weight = Builder(twin.entry).emit(ops.WEIGHT, attrs=Weight(x.attrs.number), shape=x.shape)
                twin.entry.replace_uses(x, weight)
        return Compilation(twin, *rest, verify=verify)

    monkeypatch.setattr(check, "Compilation", compile_with_weights)
    assert find_fault(case) is None


def test_a_seed_decides_the_program_and_its_arguments():
    first, second = generate(3), generate(3)
    assert first.text == second.text != generate(4).text
    assert [x.tobytes() for x in first.arguments] == [x.tobytes() for x in second.arguments]


def test_a_wrong_sign_of_zero_is_a_fault(monkeypatch):
    assert find_fault(NEGATION) is None
    wrong = parse_hlo(NEGATION.text.replace("negate", "abs"))
    monkeypatch.setattr(check, "Compilation", lambda _, *rest, verify: Compilation(wrong, *rest))
    assert find_fault(NEGATION).kind == "the passes change the result"


def test_shrinking_leaves_the_operation_that_fails_and_little_else():
    def has_dot(case):
        return any(x.op is ops.DOT for x in parse_hlo(case.text).entry.instructions)

    cases = (generate(seed) for seed in range(250))
    case = next(each for each in cases if has_dot(each) and len(each.text) > 1500)
    small = shrink(replace(case, target="wide"), has_dot)
    opcodes = {x.op for x in parse_hlo(small.text).entry.instructions}
    assert opcodes - {ops.PARAMETER, ops.TUPLE, ops.CONSTANT, ops.BROADCAST} == {ops.DOT}
    assert small.target == "host"
    assert find_fault(small) is None


@pytest.mark.parametrize(
    "producer", ["negate(x)", "dot(x, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}"]
)
def test_a_value_that_padding_hides_entirely_is_not_needed(producer):
    text = f"""ENTRY main {{
      x = f32[64,64] parameter(0)
      i = s32[64,64] parameter(1)
      y = f32[64,64] convert(i)
      hidden = f32[64,64] {producer}
      r = f32[1,64,64] reshape(hidden)
      fill = f32[] constant(8)
      padded = f32[1,64,64] pad(r, fill), padding=1_-1x0_0x0_0
      exact = (f32[1,64,64]) tuple(padded)
      inexact = () tuple()
      ROOT all = ((f32[1,64,64]), ()) tuple(exact, inexact)
    }}"""
    arguments = [np.ones((64, 64), dtype) for dtype in (np.float32, np.int32)]
    assert find_fault(Case(text, arguments, target="host", is_stepped=False)) is None


def test_a_panel_holds_an_unrolled_axis_that_lies_outside_the_long_one():
    text = """ENTRY main {
      x = s4[2,9582,34] parameter(0)
      y = u8[2,30,9582] parameter(1)
      turned = s4[9582,2,34] transpose(x), dimensions={1,0,2}
      wide = u8[9582,2,34] convert(turned)
      product = s32[34,30] dot(wide, y), lhs_contracting_dims={0,1}, rhs_contracting_dims={2,0}
      exact = (s32[34,30]) tuple(product)
      inexact = () tuple()
      ROOT all = ((s32[34,30]), ()) tuple(exact, inexact)
    }"""
    arguments = [np.ones(x.array.dims, x.array.dtype.numpy) for x in parse_hlo(text).entry.parameters]
    assert find_fault(Case(text, arguments, target="host", is_stepped=False)) is None


def test_every_planted_bug_still_has_its_line():
    root = Path(__file__).parents[2]
    for name, bug in runpy.run_path(str(root / "tools/plant_bugs.py"))["BUGS"].items():
        assert (root / "src/fusel" / bug.path).read_text(encoding="utf-8").count(bug.right) == 1, name
