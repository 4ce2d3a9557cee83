"""The kernel for `fft` along the last axis: Stockham's passes through global memory, a thread for each point.

A real signal is transformed as a complex one. The roots of unity are computed in f64, by a first phase.
"""

import math
from collections.abc import Callable
from functools import partial

from fusel.backends.cuda.kernels.grids import Arrays, Workspace, grid_over, refusal
from fusel.hlo.attributes import Fft, FftType
from fusel.hlo.module import Instruction
from fusel.loops.elements import storage_type
from fusel.loops.kernel import Frame, Kernel
from fusel.loops.math.trigonometric import cos, sin
from fusel.native.target import Target
from fusel.native.types import F64
from fusel.native.value import Value

_LARGEST_PRIME = 1024  # A pass takes time in proportion to its radix.
_USUAL_RADICES = (8, 6, 4)

Complex = tuple[Value, Value]
Reader = Callable[[Frame, Value, Value], Complex]  # Of a row and an index.
Writer = Callable[[Frame, Value, Value, Complex], None]


def _radices(instruction: Instruction[Fft]) -> list[int]:
    found, (length,) = [], instruction.attrs.fft_length
    for radix in (*_USUAL_RADICES, *range(2, _LARGEST_PRIME + 1)):
        while length % radix == 0:
            found.append(radix)
            length //= radix
    if length > 1:
        raise refusal(instruction, f"its length has a prime factor above {_LARGEST_PRIME}")
    return found or [1]


def fft_kernel(instruction: Instruction[Fft], target: Target) -> Kernel:
    return _Transform(instruction).kernel()


class _Transform:
    def __init__(self, instruction: Instruction[Fft]) -> None:
        self.kind, (self.length,) = instruction.attrs.fft_type, instruction.attrs.fft_length
        self.is_inverse = self.kind in (FftType.IFFT, FftType.IRFFT)
        self.parts = [instruction.array.dtype.real] * 2
        self.type = storage_type(self.parts[0])
        self.points = math.prod(instruction.array.dims[:-1]) * self.length
        self.radices = _radices(instruction)
        self.half = self.length // 2 + 1
        self.workspace = Workspace()
        self.roots = self.workspace.reserve(self.parts, self.length)

    def kernel(self) -> Kernel:
        factors = self.radices
        spaces = [self.workspace.reserve(self.parts, self.points) for _ in factors[1:3]]
        between = [spaces[number % 2] for number in range(len(factors) - 1)]
        readers: list[Reader] = [self._read_operand, *(partial(self._read, space) for space in between)]
        writers: list[Writer] = [*(partial(self._write, space) for space in between), self._write_result]
        grids, done = [grid_over(self._emit_root, self.length)], 1
        for radix, read, write in zip(factors, readers, writers, strict=True):
            grids.append(grid_over(partial(self._emit_pass, done, radix, read, write), self.points))
            done *= radix
        return Kernel(tuple(grids), self.workspace.byte_size, int(5 * self.points * math.log2(self.length)))

    def _emit_root(self, frame: Frame, index: Value) -> None:
        angle = index.to(F64) * ((2 if self.is_inverse else -2) * math.pi / self.length)
        self.roots(frame).store([cos(angle).to(self.type), sin(angle).to(self.type)], index)

    def _emit_pass(
        self, done: int, radix: int, read: Reader, write: Writer, frame: Frame, item: Value
    ) -> None:
        """Join `radix` transforms of `done` points each."""
        f, n, size = frame.f, self.length, done * radix
        row, index = item / n, item % n
        first, frequency = index / size * done + index % done, index % size
        wide = self.type if radix <= max(_USUAL_RADICES) else F64  # A long sum would lose too much.
        real, imaginary = (f.variable(part.to(wide)) for part in read(frame, row, first))
        if radix > 1:
            with f.loop(1, radix) as term:
                a, b = (part.to(wide) for part in read(frame, row, first + term * (n // radix)))
                root = self.roots(frame).load(term * frequency % size * (n // size))
                c, s = (part.to(wide) for part in root)
                real.set(f.multiply_add(a, c, f.multiply_add(-b, s, real.get())))
                imaginary.set(f.multiply_add(a, s, f.multiply_add(b, c, imaginary.get())))
        write(frame, row, index, (real.get().to(self.type), imaginary.get().to(self.type)))

    def _read(self, space: Callable[[Frame], Arrays], frame: Frame, row: Value, index: Value) -> Complex:
        real, imaginary = space(frame).load(row * self.length + index)
        return real, imaginary

    def _write(
        self, space: Callable[[Frame], Arrays], frame: Frame, row: Value, index: Value, z: Complex
    ) -> None:
        space(frame).store(z, row * self.length + index)

    def _read_operand(self, frame: Frame, row: Value, index: Value) -> Complex:
        f, n = frame.f, self.length
        load, zero = partial(f.load, self.type, frame.operands[0]), f.constant(self.type, 0)
        if self.kind is FftType.RFFT:
            return load(row * n + index), zero
        if self.kind is not FftType.IRFFT:
            return load(2 * (row * n + index)), load(2 * (row * n + index) + 1)
        position = 2 * (row * self.half + f.minimum(index, n - index))  # The rest mirrors the half spectrum.
        imaginary = f.select((2 * index % n).eq(0), zero, load(position + 1))
        return load(position), f.select(index < self.half, imaginary, -imaginary)

    def _write_result(self, frame: Frame, row: Value, index: Value, z: Complex) -> None:
        f, result = frame.f, frame.results[0]
        real, imaginary = (part / self.length if self.is_inverse else part for part in z)
        if self.kind is FftType.IRFFT:
            f.store(real, result, row * self.length + index)
            return
        kept = self.half if self.kind is FftType.RFFT else self.length
        with f.when(index < kept):
            f.store(real, result, 2 * (row * kept + index))
            f.store(imaginary, result, 2 * (row * kept + index) + 1)
