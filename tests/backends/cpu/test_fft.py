import numpy as np
import pytest
from support.kernels import compile_root, target_with

from fusel.backends.cpu.routines.fft import fft_kernel


def compile_fft(kind, rows, length, bits=32, vector_bytes=32):
    real, whole = f"f{bits}[{rows},{length}]", f"c{2 * bits}[{rows},{length}]"
    half = f"c{2 * bits}[{rows},{length // 2 + 1}]"
    operand, result = {"RFFT": (real, half), "IRFFT": (half, real)}.get(kind, (whole, whole))
    text = f"""HloModule m
    ENTRY e {{
      x = {operand} parameter(0)
      ROOT y = {result} fft(x), fft_type={kind}, fft_length={{{length}}}
    }}"""
    return compile_root(fft_kernel, text, target_with(vector_bytes))


def check_fft(kind, rows, length, bits=32, vector_bytes=32):
    pairs = np.random.default_rng(length).normal(
        size=(rows, length // 2 + 1 if kind == "IRFFT" else length, 2)
    )
    pairs = pairs.astype(f"f{bits // 8}")
    x = pairs[..., 0] if kind == "RFFT" else pairs.view(f"c{bits // 4}")[..., 0]
    [actual] = compile_fft(kind, rows, length, bits, vector_bytes)(x)
    expected = getattr(np.fft, kind.lower())(x.astype(np.promote_types(x.dtype, np.float64)), length)
    assert np.abs(actual - expected).max() <= 12 * np.finfo(pairs.dtype).eps * np.abs(expected).max()


@pytest.mark.parametrize("kind", ["FFT", "IFFT", "RFFT", "IRFFT"])
@pytest.mark.parametrize(
    ("rows", "length", "bits", "vector_bytes"),
    [
        (3, 1, 32, 32),
        (9, 2, 64, 32),
        (1, 3, 32, 64),
        (19, 512, 32, 32),
        (17, 210, 32, 64),
        (5, 143, 64, 16),
        (1, 1000, 32, 32),
        (11, 211, 32, 32),
        (4, 2 * 167, 64, 32),
        (1, 2018, 64, 32),
        (2, 65536, 32, 32),
        (1, 10007, 32, 16),
    ],
)
def test_transform_matches_numpy(kind, rows, length, bits, vector_bytes):
    check_fft(kind, rows, length, bits, vector_bytes)


@pytest.mark.parametrize("kind", ["FFT", "IFFT", "RFFT", "IRFFT"])
@pytest.mark.parametrize(("lengths", "bits"), [((6, 5, 19), 32), ((37, 16), 64), ((2, 65536), 32)])
def test_further_axes_are_transformed_where_they_lie(kind, lengths, bits):
    signal = np.random.default_rng(0).normal(size=(2, *lengths, 2)).astype(f"f{bits // 8}")
    x = signal[..., 0] if kind == "RFFT" else signal.view(f"c{bits // 4}")[..., 0]
    x = x[..., : lengths[-1] // 2 + 1] if kind == "IRFFT" else x
    axes = range(1, x.ndim)
    expected = getattr(np.fft, f"{kind.lower()}n")(x.astype(np.promote_types(x.dtype, "f8")), lengths, axes)
    operand, result = (
        f"{y.dtype.kind}{bits * (1 + np.iscomplexobj(y))}{list(y.shape)}" for y in (x, expected)
    )
    text = f"""x = {operand} parameter(0)
      ROOT y = {result} fft(x), fft_type={kind}, fft_length={{{",".join(map(str, lengths))}}}"""
    [actual] = compile_root(fft_kernel, text)(x)
    assert np.abs(actual - expected).max() <= 12 * np.finfo(signal.dtype).eps * np.abs(expected).max()


def test_two_large_primes_take_turns_in_the_room_for_convolutions():
    check_fft("FFT", 1, 97 * 167)


def test_a_nan_stays_in_its_row():
    x = np.ones((8, 16), np.float32)
    x[3, 5] = np.nan
    [y] = compile_fft("RFFT", 8, 16)(x)
    assert np.isnan(y).any(axis=1).tolist() == [row == 3 for row in range(8)]


def test_a_huge_prime_length_needs_only_small_tables():
    assert len(compile_fft("FFT", 1, 1_000_003).unit.text()) < 1_000_000
