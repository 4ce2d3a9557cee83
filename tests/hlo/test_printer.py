import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib._hlo import HloPrintOptions, hlo_module_from_text
from support.hlo_samples import EVERY_SYNTAX

import fusel
from fusel.hlo import ops
from fusel.hlo.build.builder import build_computation
from fusel.hlo.dtype import DType
from fusel.hlo.module import Module


def reprinted_by_xla(text, options=None):
    options = options or HloPrintOptions()
    options.print_large_constants = True
    return hlo_module_from_text(text).to_string(options)


def constant_module(value):
    return Module("m", build_computation("main", [], lambda b: b.constant(value)))


def test_printed_text_is_a_fixed_point():
    assert str(fusel.parse(EVERY_SYNTAX)) == EVERY_SYNTAX


def test_xla_reads_every_piece_of_syntax_as_we_do():
    def facts(module):
        return {i.name: (i.op, i.shape, i.attrs, i.sharding) for i in module.entry.instructions}

    assert facts(fusel.parse(reprinted_by_xla(EVERY_SYNTAX))) == facts(fusel.parse(EVERY_SYNTAX))


@pytest.mark.parametrize("style", ["canonical", "short_parsable", None])
def test_every_style_of_xla_is_read(style):
    def function(x):
        return jax.lax.fori_loop(0, 3, lambda i, y: jax.lax.cond(i > 0, jnp.cumsum, jnp.sort, y), x)

    x = np.float32([3, 1, 2])
    text = jax.jit(function).lower(x).as_text("hlo", debug_info=True)
    options = getattr(HloPrintOptions, style)() if style else None
    assert fusel.evaluate(reprinted_by_xla(text, options), x).tolist() == [1, 4, 10]


def bit_patterns(dtype):
    """Every value of a type of up to 8 bits, and a sample of a wider one with its edge cases."""
    if dtype.bits <= 8:
        return np.arange(2**dtype.bits, dtype=np.uint8).view(dtype.numpy)
    sample = np.random.default_rng(0).integers(0, 256, 2000 * dtype.byte_size, np.uint8).view(dtype.numpy)
    if dtype.is_integer:
        return np.append(
            sample, np.array([np.iinfo(sample.dtype).min, np.iinfo(sample.dtype).max], sample.dtype)
        )
    largest = float(jnp.finfo(dtype.numpy).max)
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, largest, -largest, 7.038531e-26]
    return np.append(sample, np.array(edges, dtype.numpy))


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype is not DType.TOKEN], ids=str)
def test_constants_keep_every_bit(dtype):
    value = bit_patterns(dtype)
    text = str(constant_module(value))
    assert fusel.parse(text).entry.root.attrs.value.tobytes() == value.tobytes()
    if dtype.is_complex:  # XLA spreads a NaN over both parts.
        value = value[~np.isnan(value)]
        text = str(constant_module(value))
    if not dtype.is_narrow:
        assert fusel.parse(reprinted_by_xla(text)).entry.root.attrs.value.tobytes() == value.tobytes()


def test_a_float_whose_shortest_form_rounds_twice_is_printed_in_full():
    value = np.uint32([0x15AE43FD]).view(np.float32)
    assert fusel.evaluate(str(constant_module(value))).tobytes() == value.tobytes()


def test_a_huge_splat_is_printed_as_a_broadcast():
    text = str(constant_module(np.broadcast_to(np.float32(2), (10**5, 10**5))))
    assert "ROOT constant = f32[100000,100000] broadcast(constant.1), dimensions={}" in text


def test_any_names_become_distinct_legal_ones():
    names = ["x", "x", "x.1", "ROOT", "f32", "nan", "1st", "a b/é", "", "inf"]

    def body(b):
        chain = [b.constant(np.int32(1))]
        for name in names:
            chain.append(b.emit(ops.ADD, chain[-1], chain[-1]))
            chain[-1].name = name
        return chain[-1]

    text = str(Module("<a module>", build_computation("ENTRY", [], body)))
    assert fusel.evaluate(text) == fusel.evaluate(reprinted_by_xla(text)) == 2 ** len(names)


def test_an_empty_constant_with_many_rows_is_printed_briefly():
    empty = np.zeros((1 << 20, 1 << 20, 0), np.float32)
    text = str(Module("m", build_computation("main", [], lambda b: b.constant(empty))))
    assert len(text) < 200 and fusel.evaluate(fusel.parse(text)).shape == empty.shape
