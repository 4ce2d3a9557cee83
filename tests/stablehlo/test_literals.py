import numpy as np
import pytest

from fusel.errors import ParseError
from fusel.hlo.dtype import DType
from fusel.stablehlo.reader import parse_stablehlo
from fusel.stablehlo.syntax.element_types import ELEMENT_TYPES


def constant(literal, kind, after=""):
    kind = f"tensor<{kind}>"
    text = f"func.func @main() -> {kind} {{ %c = stablehlo.constant {literal} : {kind} return %c : {kind} }}"
    return parse_stablehlo(text + after).entry.root.attrs.value


@pytest.mark.parametrize(
    ("body", "kind", "expected"),
    [
        ("[[1, 2], // A row.\n [3, 0x10]]", "2x2xi32", [[1, 2], [3, 16]]),
        ("[255, -128]", "2xi8", [-1, -128]),
        ("[-8, 7]", "2xi4", [-8, 7]),
        ("18446744073709551615", "ui64", 2**64 - 1),
        ("[true, false, 1]", "3xi1", [True, False, True]),
        ("[1.5, 0xFF80, -2.0e+00]", "3xbf16", [1.5, -np.inf, -2]),
        ("1.0039062500001", "bf16", 1.0078125),  # Through f32 it would be a tie, and round down.
        ("[0.0, 0.1]", "2xf8E8M0FNU", [2.0**-127, 0.125]),
        ("(1.0, -2.0)", "2xcomplex<f32>", [1 - 2j] * 2),
        ("[(0x7FF0000000000000,1.0)]", "1xcomplex<f64>", [complex(np.inf, 1)]),
        ('"0x0000803F00000040"', "2xf32", [1, 2]),
        ('"0x0000803F"', "3xf32", [1, 1, 1]),
        ('"0x0E01"', "2xi4", [-2, 1]),
        ('"0x010001"', "3xi1", [True, False, True]),
        ('"0x0501"', "9xi1", [1, 0, 1, 0, 0, 0, 0, 0, 1]),
        ('"0xFF"', "20xi1", [True] * 20),
        ("", "2x0xf32", [[], []]),
        ("1", "0xi32", []),
    ],
)
def test_a_literal_has_the_written_value(body, kind, expected):
    assert constant(f"dense<{body}>", kind).tolist() == expected


@pytest.mark.parametrize("name", ELEMENT_TYPES)
def test_every_type_has_literals(name):
    dtype = ELEMENT_TYPES[name]
    one = "(1.0, 0.0)" if dtype.is_complex else "1.0" if dtype.is_float else "1"
    expected = np.ones(2, dtype.numpy)
    for body in (one, f"[{one}, {one}]", f'"0x{expected.tobytes().hex()}"'):
        value = constant(f"dense<{body}>", f"2x{name}")
        assert (value.dtype, value.tobytes()) == (dtype.numpy, expected.tobytes())


def test_every_element_type_has_a_spelling():
    assert set(ELEMENT_TYPES.values()) == set(DType) - {DType.TOKEN}


def test_the_bits_of_a_nan_are_kept():
    assert constant("dense<0x7FA00001>", "f32").view(np.uint32) == 0x7FA00001


def test_a_huge_splat_takes_no_memory():
    assert constant("dense<1.0>", "1000000x1000000xf32").strides == (0, 0)


def test_a_resource_is_found_at_the_end_of_the_file():
    after = '\n{-# dialect_resources: { builtin: { w.0: "0x040000000000803F00000040" } } #-}'
    assert constant("dense_resource<w.0>", "2xf32", after).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("literal", "kind", "cause"),
    [
        ("dense<[1, 2]>", "3xi32", "has 3 numbers, but 2 are given"),
        ("dense<[[1, 2, 3], [4, 5, 6]]>", "3x2xi32", "brackets"),
        ("dense<[1 2]>", "2xi32", "commas"),
        ("dense<256>", "i8", "out of range"),
        ("dense<-1>", "ui8", "out of range"),
        ("dense<1.5>", "i32", "not a value of type s32"),
        ("dense<one>", "f32", "'one' is not a value of type f32"),
        ("dense<2>", "i1", "neither true nor false"),
        ('dense<"0x0000">', "2xf32", "has 8 bytes, but 2 are given"),
        ('dense<"0xZZ">', "i8", "hexadecimal"),
        ("dense_resource<__elided__>", "2xf32", "constants in full"),
    ],
)
def test_a_bad_literal_is_refused_with_its_cause(literal, kind, cause):
    with pytest.raises(ParseError, match=cause):
        constant(literal, kind)
