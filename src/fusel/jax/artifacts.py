"""StableHLO bytecode and `jax.export` artifacts. jaxlib decodes them to text, which our own reader reads.

jaxlib's decoder can crash on damaged bytes, so it runs in a child process.

The module of an export takes its tokens, if it has ordered effects, and then every array that the exported
function takes, in the order of `jax.tree.leaves`: also those that JAX dropped as unused.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np

from fusel.compiler.unbound import frozen_copy
from fusel.errors import ArgumentError, ParseError, UnsupportedError
from fusel.hlo import limits
from fusel.hlo.dtype import Array
from fusel.hlo.module import Module
from fusel.hlo.shape import Dims
from fusel.hlo.text.source import printable
from fusel.stablehlo.reader import parse_stablehlo

LEFT_OPEN = "?"  # In the place of shapes: the program is wanted as it is, polymorphic or not.
BAD_SHAPES = 64  # An exit status of the decoder.

_BYTECODE_MAGIC = b"ML\xefR"


def read_artifact(data: bytes, path: str, shapes: Sequence[Dims] | None = None) -> Module:
    """`shapes` has the dimensions of each array argument. Only a shape-polymorphic artifact needs them."""
    for dims in shapes or ():
        limits.check_dims(dims)
    text, detached = decode_bytecode(data, path, shapes)
    return parse_stablehlo(text, f"{path} (decoded)", detached)


def decode_bytecode(
    data: bytes, path: str, shapes: Sequence[Dims] | str | None = LEFT_OPEN
) -> tuple[str, dict[str, Array]]:
    """The text, and the bytes of the constants that are not in it."""
    limits.check_file_size(len(data))
    is_export = not data.startswith(_BYTECODE_MAGIC)
    kind = "a jax.export artifact" if is_export else "StableHLO bytecode"
    for package in ("jax", "jaxlib", "flatbuffers") if is_export else ("jax", "jaxlib"):
        if find_spec(package) is None:
            raise UnsupportedError(f"{path}: error: reading {kind} needs {package}: pip install 'fusel[jax]'")
    child = subprocess.run(
        [sys.executable, "-P", "-m", "fusel.jax.decoder", json.dumps([is_export, shapes])],
        input=data,
        capture_output=True,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    output = child.stdout.decode(errors="replace")
    if child.returncode == BAD_SHAPES:
        raise ArgumentError(f"{path}: error: {printable(output)}")
    if child.returncode:
        complaints = [line for line in child.stderr.decode(errors="replace").split("\n") if "error" in line]
        reason = printable(next(iter(complaints), output).strip()[:300]) or "the decoder crashed"
        raise ParseError(
            f"{path}: error: cannot read this as {kind}; it is damaged, or newer than this JAX: {reason}"
        )
    places, _, text = output.partition("\n")
    # Copies are aligned, as code needs, and let the artifact go.
    whole = np.frombuffer(data, np.uint8)
    detached = {
        name: frozen_copy(whole[start : start + size]) for name, (start, size) in json.loads(places).items()
    }
    return text, detached
