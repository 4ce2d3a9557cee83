import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax._src.interpreters import mlir
from jaxlib.mlir import ir

import fusel
from fusel.jax import decoder
from fusel.jax.constants import detach_constants
from fusel.stablehlo.reader import parse_stablehlo

TYPES = [
    np.float32,
    np.bool_,
    np.uint8,
    np.complex64,
    ml_dtypes.bfloat16,
    ml_dtypes.int4,
    ml_dtypes.float8_e5m2,
]
TABLES = [(np.arange(1500).reshape(30, 50) % 7 - 3).astype(dtype) for dtype in TYPES]


def tables(n):
    """With one of them used in a loop too."""
    looped = jax.lax.fori_loop(0, n, lambda _, x: x + TABLES[0], jnp.zeros((30, 50)))
    return *(jnp.asarray(table)[n] for table in TABLES), looped


def is_right(module):
    *rows, looped = fusel.evaluate(module, np.int32(2))
    return [row.tobytes() for row in rows] == [table[2].tobytes() for table in TABLES] and np.array_equal(
        looped, 2 * TABLES[0]
    )


def test_constants_of_every_type_stay_out_of_the_text():
    text = jax.export.export(jax.jit(tables))(np.int32(0)).mlir_module()
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
    before = str(module)
    twin, detached = detach_constants(module)
    assert str(module) == before
    assert len(detached) == len(TABLES)
    text = str(twin)
    del module, twin  # The views keep their bytes alive.
    assert 'dense<"0x' not in text
    assert is_right(parse_stablehlo(text, detached=detached))


def test_an_artifacts_constants_are_found_where_they_lie():
    data = bytes(jax.export.export(jax.jit(tables))(np.int32(0)).serialize())
    text, detached = decoder.decode(data, True, None)
    places = decoder._locate(data, detached)
    views = {name: np.frombuffer(data, np.uint8, size, start) for name, (start, size) in places.items()}
    assert len(views) == len(TABLES)
    assert is_right(parse_stablehlo(text, detached=views))


def test_a_lowered_functions_constants_are_not_copied_again():
    module = fusel.jit(lambda n: jnp.asarray(TABLES[0])[n]).lower(np.int32(0))
    (table,) = (
        x.attrs.value for x in module.entry.instructions if x.shape.byte_size == 6000 and not x.operands
    )
    held = fusel.compile(module).executable.image.interface.constants
    assert np.shares_memory(held[0], table)
    assert not np.shares_memory(table, TABLES[0])
