import collections
import io

import numpy as np
import pytest

from fusel.errors import ArgumentError, ParseError, UnsupportedError
from fusel.hlo.interpreter import evaluate
from fusel.jax import artifacts
from fusel.jax.artifacts import read_artifact
from fusel.stablehlo.reader import parse_stablehlo

jax = pytest.importorskip("jax")
pytest.importorskip("flatbuffers")

X = np.arange(12, dtype=np.float32).reshape(4, 3)


def exported(function, *arguments, **options):
    return jax.export.export(jax.jit(function), **options)(*arguments)


def polymorphic():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), np.float32)
    return exported(lambda x, y: jax.numpy.cumsum((x + y).ravel())[1:] / x.shape[0], spec, spec)


def decoded(data, shapes=None):
    """As `read_artifact`, without the second that starting a process takes."""
    from fusel.jax.decoder import decode

    text, detached = decode(data, not data.startswith(b"ML"), shapes)
    return parse_stablehlo(text, detached=detached)


def read(export, shapes=None):
    return decoded(bytes(export.serialize()), shapes)


def test_an_export_takes_its_unused_arguments_too():
    module = read(exported(lambda unused, x: jax.lax.top_k(x, 2)[0], np.int32(0), X))
    np.testing.assert_array_equal(evaluate(module, np.int32(0), X), X[:, :0:-1])


def test_an_export_for_several_platforms_runs_its_cpu_branch():
    def function(x):
        return jax.lax.platform_dependent(x, cpu=lambda x: x + 1, default=lambda x: x - 1)

    np.testing.assert_array_equal(evaluate(read(exported(function, X, platforms=["tpu", "cpu"])), X), X + 1)


def test_an_export_needs_none_of_its_pytree_classes():
    pair = collections.namedtuple("Pair", "key x")
    jax.export.register_namedtuple_serialization(pair, serialized_name="tests.KnownPair")
    export = exported(lambda p: p.x + jax.random.key_data(p.key)[1], pair(jax.random.key(7), X))
    data = bytes(export.serialize()).replace(b"KnownPair", b"OtherPair")
    np.testing.assert_array_equal(evaluate(decoded(data), np.uint32([0, 7]), X), X + 7)


def test_bytecode_is_read_whether_portable_or_not():
    plain = io.BytesIO()
    jax.jit(jax.numpy.sinh).lower(X).compiler_ir().operation.write_bytecode(plain)
    for data in (plain.getvalue(), exported(jax.numpy.sinh, X).mlir_module_serialized):
        np.testing.assert_allclose(evaluate(decoded(data), X), np.sinh(X), rtol=1e-6)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_polymorphic_program_is_specialised(rows):
    export, x = polymorphic(), X[:rows]
    shapes = [x.shape] * 2
    for module in (read(export, shapes), decoded(export.mlir_module_serialized, shapes)):
        np.testing.assert_array_equal(evaluate(module, x, x), np.cumsum(2 * x)[1:] / rows)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        (None, r"shape-polymorphic.*\[\?, 3\].*--shape"),
        ([(4, 3)], "takes 2 arrays"),
        ([(4, 3), (4, 2)], r"argument 1 must have the shape \[\?, 3\]"),
        ([(4, 3), (5, 3)], "cannot take arguments of these shapes"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, cause):
    with pytest.raises(ArgumentError, match=cause):
        read(polymorphic(), shapes)


def test_shapes_and_their_errors_cross_to_the_decoder_and_back():
    data = bytes(polymorphic().serialize())
    assert read_artifact(data, "model", [(5, 3), (5, 3)]).entry.root.shape.dims == (14,)
    with pytest.raises(ArgumentError, match="model: error: this program is shape-polymorphic"):
        read_artifact(data, "model")


def test_a_truncated_artifact_is_refused():
    data = bytes(exported(jax.numpy.sin, X).serialize())
    with pytest.raises(ParseError, match="model: error: cannot read this"):
        read_artifact(data[: len(data) // 2], "model")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(artifacts, "find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match=r"fusel\[jax\]"):
        read_artifact(b"ML\xefR", "model")
