"""The kernel for `fft`, of any length in O(n log n).

Everything reduces to complex transforms in panels, and to cheap steps along a row. A real signal of even
length is transformed as half as many complex points. A length with a prime factor that is too large for a
panel becomes a convolution with a chirp (Bluestein's method).
Rows never mix, so a NaN stays in its own. Any further axes are transformed where they lie, a panel of
neighbouring columns at a time.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from fusel.backends.cpu.routines.fft_butterflies import (
    Complex,
    prime_factors,
    roots,
    smooth_length,
    store_complex,
)
from fusel.backends.cpu.routines.fft_complex import RootTable, Sweep, Transform
from fusel.backends.cpu.routines.fft_plan import Plan, Rows, Span
from fusel.hlo.attributes import Fft, FftType
from fusel.hlo.dtype import Array
from fusel.hlo.module import Instruction
from fusel.hlo.shape import Dims
from fusel.loops.elements import storage_type
from fusel.loops.kernel import Frame, Kernel, Phase
from fusel.loops.sizes import power_of_two_floor
from fusel.loops.steps import Layout, phase_over
from fusel.native.target import Target
from fusel.native.types import U64, Type
from fusel.native.value import Value

_LONGEST_TABLE = 16384  # Longer ones are computed at run time, so that objects stay small.
_USUAL_RADIX = 31  # Up to this prime, a chirp is never the quicker way.
_CHIRP_CYCLES = 20  # For each vector of the convolution, in the steps along rows.

Place = Callable[[Frame], Value]  # Where a whole array is.


def fft_kernel(instruction: Instruction[Fft], target: Target) -> Kernel:
    """The real transform is along rows, and so comes first on the way in and last on the way out."""
    kind, operand, result = instruction.attrs.fft_type, instruction.operands[0].array, instruction.array
    real = storage_type(result.dtype.real)
    widest = real.vector(target.vector_bytes // real.element_bytes)
    spectrum = operand if kind is FftType.IRFFT else result
    axes = range(result.rank - len(instruction.attrs.fft_length), result.rank - 1)
    # No axis is transformed in place. A real result has no room for a spectrum, so it may take two spares.
    layout = Layout()
    spares = [
        partial(_in_workspace, layout.reserve(spectrum.byte_size))
        for _ in (axes if kind is FftType.IRFFT else axes[:1])
    ]
    between = spares if len(spares) == len(axes) else [_result, *spares]
    places = list(pairwise([_operand, *between, _result]))
    rows = _along_rows(instruction, widest, *places.pop(-1 if kind is FftType.IRFFT else 0), layout.byte_size)
    is_inverse = kind in (FftType.IFFT, FftType.IRFFT)
    columns = tuple(
        _down_columns(spectrum.dims, axis, widest, *ends, is_inverse)
        for axis, ends in zip(axes, places, strict=True)
    )
    return Kernel(
        columns + rows.phases if kind is FftType.IRFFT else rows.phases + columns,
        layout.byte_size + rows.workspace_bytes,
        rows.flops + sum(int(5 * spectrum.element_count * math.log2(spectrum.dims[axis])) for axis in axes),
    )


def _operand(frame: Frame) -> Value:
    return frame.operands[0]


def _result(frame: Frame) -> Value:
    return frame.results[0]


def _in_workspace(offset: int, frame: Frame) -> Value:
    return frame.f.address(frame.workspace, offset)


def _down_columns(
    dims: Dims, axis: int, widest: Type, source: Place, destination: Place, is_inverse: bool
) -> Phase:
    length, width = dims[axis], math.prod(dims[axis + 1 :])
    sweep = Sweep(
        length,
        widest.vector(min(widest.lanes, power_of_two_floor(width))),
        width,
        writes_rows=False,
        swaps_input=is_inverse,
        swaps_output=is_inverse,
        scale=1 / length if is_inverse else 1,
    )

    def emit(frame: Frame, item: Value) -> None:
        matrix = item / sweep.parts * (2 * length * width)
        first, second = (frame.f.address(place(frame), matrix, widest) for place in (source, destination))
        sweep.emit(frame, first, second, item % sweep.parts)

    return phase_over(emit, math.prod(dims[:axis]) * sweep.parts, sweep.cycles / sweep.parts)


def _along_rows(
    instruction: Instruction[Fft], widest: Type, first: Place, last: Place, taken_bytes: int
) -> Kernel:
    """The first `taken_bytes` of the workspace are left alone."""
    kind, length = instruction.attrs.fft_type, instruction.attrs.fft_length[-1]
    operand, result, real = instruction.operands[0].array, instruction.array, widest.scalar
    rows = math.prod(result.dims[:-1])
    points = length // 2 if kind in (FftType.RFFT, FftType.IRFFT) and length % 2 == 0 else length
    plan = Plan(_transformed_length(points, rows, widest), rows, widest)
    pitch_in, pitch_out = (shape.byte_size // rows // real.element_bytes for shape in (operand, result))
    source = Rows(lambda frame, _, row: frame.f.address(first(frame), row * pitch_in, real), pitch_in)
    output = Rows(lambda frame, _, row: frame.f.address(last(frame), row * pitch_out, real), pitch_out)
    match kind:
        case FftType.FFT | FftType.IFFT:
            _complex_transform(plan, points, source, output, kind is FftType.IFFT)
        case FftType.RFFT if points < length:
            spectrum = plan.temporary(points)
            _complex_transform(plan, points, source, spectrum, is_inverse=False)
            _untangle(plan, points, spectrum, output, is_inverse=False)
        case FftType.IRFFT if points < length:
            spectrum = plan.temporary(points)
            _untangle(plan, points, source, spectrum, is_inverse=True)
            _complex_transform(plan, points, spectrum, output, is_inverse=True)
        case FftType.RFFT:
            _odd_real_transform(plan, points, source, output)
        case FftType.IRFFT:
            _odd_real_inverse(plan, points, source, output)
    return replace(plan.kernel(taken_bytes), flops=int(5 * rows * points * math.log2(points)))


def _transformed_length(points: int, rows: int, widest: Type) -> int:
    """`points` itself, or else room for a convolution of that many, which fills vectors with one row."""
    if max(prime_factors(points), default=1) <= _USUAL_RADIX:
        return points
    padded = smooth_length(2 * points - 1)
    convolving = 2 * Transform(padded, rows, widest).row_cycles + _CHIRP_CYCLES * padded / widest.lanes
    return padded if convolving < Transform(points, rows, widest).row_cycles else points


def _complex_transform(plan: Plan, points: int, source: Rows, destination: Rows, is_inverse: bool) -> None:
    if plan.length == points:
        plan.transform(source, destination, is_inverse)
        return
    # With c[j] = exp(-i pi j^2 / n), the transform of x is c times the convolution of x c with conj(c).
    padded, spectrum = plan.temporary(plan.length), plan.temporary(plan.length)
    chirp, response = _chirp(plan, points, padded, is_inverse)
    scale = 1 / (plan.length * (points if is_inverse else 1))

    def modulate(span: Span, x: Value, c: Value, y: Value) -> None:
        span.store(span.multiply(span.load(x), span.load(c)), y)

    # Conjugating before and after makes the forward transform serve as the inverse one.
    def apply_response(span: Span, x: Value, h: Value, y: Value) -> None:
        span.store(span.conjugate(span.multiply(span.load(x), span.load(h))) * scale, y)

    def demodulate(span: Span, x: Value, c: Value, y: Value) -> None:
        span.store(span.multiply(span.conjugate(span.load(x)), span.load(c)), y)

    plan.along_rows(range(points), modulate, source, chirp, padded)
    plan.along_rows(range(points, plan.length), _clear, padded)
    plan.transform(padded, spectrum)
    plan.along_rows(range(plan.length), apply_response, spectrum, response, padded)
    plan.transform(padded, spectrum)
    plan.along_rows(range(points), demodulate, spectrum, chirp, destination)


def _chirp(plan: Plan, points: int, scratch: Rows, is_inverse: bool) -> tuple[Rows, Rows]:
    """The chirp, and the spectrum of its conjugate continued to negative indices."""
    if plan.length <= _LONGEST_TABLE:
        table = roots(np.arange(points) ** 2 * (-1 if is_inverse else 1), 2 * points)
        taps = np.concatenate([table, np.zeros(plan.length - 2 * points + 1), table[:0:-1]]).conj()
        return plan.constant(table), plan.constant(np.fft.fft(taps))

    def compute(span: Span, c: Value, taps: Value) -> None:
        f, j = span.f, span.index
        z = RootTable(2 * points, span.real).at(f, (j * j).to(U64) % (2 * points))
        conjugate = Complex(z.re, -z.im)
        store_complex(f, conjugate if is_inverse else z, c, j)
        for index in (j, f.select(j.eq(0), j, plan.length - j)):
            store_complex(f, z if is_inverse else conjugate, taps, index)

    chirp, response = plan.temporary(points), plan.temporary(plan.length)
    plan.along_rows(range(points), compute, chirp, scratch, is_scalar=True)
    plan.along_rows(range(points, plan.length - points + 1), _clear, scratch)
    plan.transform(scratch, response)
    return chirp, response


def _clear(span: Span, row: Value) -> None:
    span.store(span.f.constant(span.real.vector(2 * span.width), 0), row)


def _untangle(plan: Plan, half: int, source: Rows, destination: Rows, is_inverse: bool) -> None:
    """Between the spectrum of a real signal, and that of its even samples plus i times its odd ones.

    Either way y[k] = m + a[k] (x[k] - m), where m = conj(x[half - k]); the inverse conjugates a.
    """
    has_table = half <= _LONGEST_TABLE

    def turns(count: int) -> Array:
        values: Array = -0.5j * roots(np.arange(count), 2 * half)
        return values

    def interior(span: Span, x: Value, table: Value, y: Value) -> None:
        f, mirror = span.f, span.mirrored(half)
        if has_table:
            weight = span.load(table)
        else:
            turn = RootTable(2 * half, span.real).at(f, span.index)
            base = f.shuffle(f.pack([turn.re, turn.im]), None, [0, 1] * span.width)
            weight = span.multiply(base, f.load(base.type, table)) + f.constant(
                base.type, [0.5, 0] * span.width
            )
        m = span.conjugate(span.reverse(mirror.load(x)))
        span.store(m + span.multiply(span.load(x) - m, span.conjugate(weight) if is_inverse else weight), y)

    def ends(span: Span, x: Value, y: Value) -> None:
        """The first and last points of a real signal's spectrum are real."""
        f, zero = span.f, span.f.constant(span.real, 0)
        first, second = f.load(span.real, x), f.load(span.real, x, 2 * half if is_inverse else 1)
        if is_inverse:
            store_complex(f, Complex((first + second) * 0.5, (first - second) * 0.5), y, 0)
        else:
            store_complex(f, Complex(first + second, zero), y, 0)
            store_complex(f, Complex(first - second, zero), y, half)

    weights = plan.constant(0.5 + turns(half) if has_table else turns(16))
    plan.along_rows(range(1, half), interior, source, weights, destination)
    plan.along_rows(range(1), ends, source, destination)


def _odd_real_transform(plan: Plan, points: int, source: Rows, destination: Rows) -> None:
    def widen(span: Span, x: Value, y: Value) -> None:
        f, width = span.f, span.width
        reals = f.load(span.real.vector(width), x, span.index)
        lanes = [lane // 2 + lane % 2 * width for lane in range(2 * width)]
        span.store(f.shuffle(reals, f.constant(reals.type, 0), lanes), y)

    signal, spectrum = plan.temporary(points), plan.temporary(points)
    plan.along_rows(range(points), widen, source, signal)
    _complex_transform(plan, points, signal, spectrum, is_inverse=False)
    plan.along_rows(range(1), _copy_real_part, spectrum, destination)
    plan.along_rows(
        range(1, points // 2 + 1), lambda span, x, y: span.store(span.load(x), y), spectrum, destination
    )


def _odd_real_inverse(plan: Plan, points: int, source: Rows, destination: Rows) -> None:
    def mirror(span: Span, x: Value, y: Value) -> None:
        pairs = span.load(x)
        span.store(pairs, y)
        span.mirrored(points).store(span.conjugate(span.reverse(pairs)), y)

    def narrow(span: Span, x: Value, y: Value) -> None:
        span.f.store(span.f.shuffle(span.load(x), None, range(0, 2 * span.width, 2)), y, span.index)

    spectrum, signal = plan.temporary(points), plan.temporary(points)
    plan.along_rows(range(1), _copy_real_part, source, spectrum)
    plan.along_rows(range(1, points // 2 + 1), mirror, source, spectrum)
    _complex_transform(plan, points, spectrum, signal, is_inverse=True)
    plan.along_rows(range(points), narrow, signal, destination)


def _copy_real_part(span: Span, x: Value, y: Value) -> None:
    store_complex(span.f, Complex(span.f.load(span.real, x), span.f.constant(span.real, 0)), y, 0)
