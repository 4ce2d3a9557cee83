"""The host as a device. Its libraries are thin calls into NumPy, and it has none for DNN."""

import ctypes
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from fusel.errors import ArgumentError
from fusel.hlo.dtype import Array, DType
from fusel.hlo.shape import Shape
from fusel.runtime.device import Library
from fusel.runtime.lowlevel.library import native_runtime
from fusel.runtime.memory import Region

_MIN_SEED_BYTES = 16
_REAL = (DType.F32, DType.F64)
_COMPLEX = (DType.C64, DType.C128)


class HostDevice:
    platform = "host"

    def __init__(self, ordinal: int = 0) -> None:
        self.ordinal = ordinal

    def allocate(self, shape: Shape) -> Region:
        block = native_runtime().empty(Shape(DType.U8, (shape.byte_size,)))
        return Region(block.ctypes.data, shape, block)

    def write(self, destination: Region, source: Array) -> None:
        plain = np.ascontiguousarray(source, source.dtype.newbyteorder("="))
        ctypes.memmove(destination.address, plain.ctypes.data, plain.nbytes)

    def read(self, destination: Array, source: Region) -> None:
        shape = Shape(DType.of(destination.dtype), destination.shape)
        destination[...] = Region(source.address, shape).on_host()

    def copy(self, destination: Region, source: Region, byte_size: int) -> None:
        ctypes.memmove(destination.address, source.address, byte_size)

    def fill(self, destination: Region, pattern: bytes, byte_size: int) -> None:
        word = np.frombuffer(pattern, f"u{len(pattern)}")
        shape = Shape(DType.of(word.dtype), (byte_size // len(pattern),))
        Region(destination.address, shape).on_host()[...] = word

    def libraries(self) -> Mapping[str, Library]:
        random = _Random()
        return {
            "rng": {"seed": random.seed, "uniform": random.uniform, "gaussian": random.gaussian},
            "fft": {"forward": _forward_fft, "inverse": _inverse_fft},
            "blas": {"axpy": _axpy, "gemv": partial(_product, 1), "gemm": partial(_product, 2)},
        }


class _Random:
    def __init__(self) -> None:
        self._generator = np.random.default_rng()

    def seed(self, seed: bytes) -> None:
        if not isinstance(seed, bytes) or len(seed) < _MIN_SEED_BYTES:
            raise ArgumentError(f"a seed must be at least {_MIN_SEED_BYTES} bytes, not {seed!r}")
        self._generator = np.random.default_rng(list(seed))

    def uniform(self, out: Region) -> None:
        """In [0, 1); so is each part of a complex number."""
        parts = _array(out, *_REAL, *_COMPLEX).reshape(-1).view(out.shape.dtype.real.numpy)
        self._generator.random(dtype=parts.dtype, out=parts)

    def gaussian(self, out: Region, mean: float = 0.0, deviation: float = 1.0) -> None:
        _array(out, *_REAL)[...] = self._generator.normal(mean, deviation, out.shape.dims)


def _forward_fft(source: Region, out: Region, rank: int = 1) -> None:
    """Over the last `rank` axes. A real source gives the half spectrum."""
    transform: Callable[..., Array] = np.fft.fftn if source.shape.dtype.is_complex else np.fft.rfftn
    _store(out, transform(_array(source, *_REAL, *_COMPLEX), axes=range(-rank, 0)))


def _inverse_fft(source: Region, out: Region, rank: int = 1) -> None:
    """Scaled so that it undoes the forward transform. A real result takes the half spectrum."""
    spectrum, axes = _array(source, *_COMPLEX), range(-rank, 0)
    if out.shape.dtype.is_complex:
        _store(out, np.fft.ifftn(spectrum, axes=axes))
        return
    *batch, length = out.shape.dims
    if spectrum.shape != (*batch, length // 2 + 1):
        raise ArgumentError(f"{source.shape} is not the half spectrum of {out.shape}")
    _store(out, np.fft.irfftn(spectrum, out.shape.dims[-rank:], axes))


def _axpy(alpha: float, x: Region, y: Region) -> None:
    """y = alpha * x + y"""
    _accumulate(y, _array(x, *_REAL, *_COMPLEX), alpha, 1)


def _product(rank: int, a: Region, b: Region, c: Region, alpha: float = 1, beta: float = 0) -> None:
    """c = alpha * a @ b + beta * c, where `b` has the given rank."""
    if (a.shape.rank, b.shape.rank) != (2, rank) or a.shape.dims[1] != b.shape.dims[0]:
        raise ArgumentError(f"cannot multiply {a.shape} by {b.shape}")
    _accumulate(c, _array(a, *_REAL, *_COMPLEX) @ _array(b, a.shape.dtype), alpha, beta)


def _accumulate(out: Region, term: Array, alpha: float, beta: float) -> None:
    """As in BLAS, the old value is not read when `beta` is 0, so it may be anything."""
    target = _fitting(out, term)
    target[...] = alpha * term + beta * target if beta else alpha * term


def _store(out: Region, value: Array) -> None:
    _fitting(out, value)[...] = value


def _fitting(out: Region, value: Array) -> Array:
    needed = Shape(DType.of(value.dtype), value.shape)
    if out.shape != needed:
        raise ArgumentError(f"the result is {needed}, but its memory is {out.shape}")
    return out.on_host()


def _array(region: Region, *allowed: DType) -> Array:
    if region.shape.dtype not in allowed:
        raise ArgumentError(f"expected elements of type {' or '.join(map(str, allowed))}, got {region.shape}")
    return region.on_host()
