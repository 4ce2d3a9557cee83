"""One application of a TensorFlow op, the arrays to make it from, and the file of recorded results.

Both the tests and tools/record_tensorflow.py import this package, so it needs only NumPy and ml_dtypes.
"""

import base64
import json
import lzma
import zlib
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

RECORDING = Path(__file__).with_name("recorded.json.xz")
BOOL, F16, BF16, F32, F64, C64 = map(np.dtype, ("?", "f2", ml_dtypes.bfloat16, "f4", "f8", "c8"))
I8, I32, I64, U8, U32, U64 = map(np.dtype, ("i1", "i4", "i8", "u1", "u4", "u8"))


@dataclass
class Case:
    op: str
    inputs: list
    attrs: dict
    through_xla: bool = False  # TensorFlow's own CPU kernel lacks this mode.
    unspecified: tuple = ()  # Outputs whose contents TensorFlow leaves open.

    @property
    def key(self):
        """Changes with the inputs, so that no case is compared with the results of another."""
        text = json.dumps([[encode(x) for x in self.inputs], self.attrs], default=str, sort_keys=True)
        return f"{self.op}-{zlib.crc32(text.encode()):08x}"


def case(op, *inputs, through_xla=False, unspecified=(), **attrs):
    """Python numbers and lists become int32, float32 or bool."""

    def array(x):
        if isinstance(x, np.ndarray | np.generic):
            return np.asarray(x)
        return np.array(x, {"f": F32 if np.size(x) else I32, "i": I32, "b": BOOL}[np.array(x).dtype.kind])

    return Case(op, [array(x) for x in inputs], attrs, through_xla, unspecified)


def real(*dims, low=-2.0, high=2.0, dtype=F32, seed=0):
    """The same on every platform and version of NumPy: its legacy generator is frozen."""
    if dtype == C64:
        return (real(*dims, seed=seed) + 1j * real(*dims, seed=seed + 100)).astype(C64)
    steps = np.random.RandomState([seed, *dims]).randint(0, 256, dims, np.int64)
    return np.asarray(low + (high - low) * (steps + 0.5) / 256).astype(dtype)


def positive(*dims, dtype=F32, seed=0):
    return real(*dims, low=0.125, high=2.125, dtype=dtype, seed=seed)


def whole(*dims, low=0, high=5, dtype=I32, seed=0):
    return np.floor(real(*dims, low=low, high=high, dtype=F64, seed=seed)).astype(dtype)


def encode(x):
    if x.dtype == object:
        return ["object", list(x.shape), [base64.b64encode(text).decode() for text in x.flat]]
    return [x.dtype.name, list(x.shape), base64.b64encode(x.tobytes()).decode()]


def decode(entry):
    name, dims, text = entry
    if name == "object":
        return np.array(list(map(base64.b64decode, text)), object).reshape(dims)
    return np.frombuffer(base64.b64decode(text), name).reshape(dims)


def read_recording():
    return json.loads(lzma.decompress(RECORDING.read_bytes()))


def write_recording(recording):
    RECORDING.write_bytes(lzma.compress(json.dumps(recording, sort_keys=True).encode()))
