"""Cases for elementwise ops, reductions, products and linear algebra."""

from itertools import product

import numpy as np
from support.tensorflow_ops.case import (
    BF16,
    BOOL,
    C64,
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
    U8,
    case,
    positive,
    real,
    whole,
)

EDGES = np.array([-np.inf, -30, -6, -2.5, -1, -0.5, 0, 1e-6, 0.5, 1, 1.5, 6, 7, 30, np.inf, np.nan], F32)


def elementwise():
    on_edges = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Inv IsFinite
        IsInf IsNan LeakyRelu Log Log1p Neg Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh
        Softplus Softsign Sqrt Square Tan Tanh"""
    for op in on_edges.split():
        yield case(op, real(2, 4))
        yield case(op, EDGES)
    for op, dtype in product(("Erfc", "Relu", "Selu", "Sigmoid", "Softplus", "Tanh"), (F16, BF16, F64)):
        yield case(op, real(5, dtype=dtype))
    for op in ("Abs", "Invert", "Neg", "PopulationCount", "Relu", "Relu6", "Round", "Sign", "Square"):
        yield case(op, whole(8, low=-9, high=9))
    for op in ("Angle", "ComplexAbs", "Conj", "Exp", "Imag", "Real", "Reciprocal", "Square"):
        yield case(op, real(4, dtype=C64))
    for op in ("BesselI1e", "Digamma", "Lgamma"):
        yield case(op, real(8, low=-4, high=9))
    yield case("Erfinv", real(8, low=-1, high=1))
    yield case("Polygamma", whole(3, 1, dtype=F32), positive(4))
    yield case("Zeta", positive(3, 1) + 1, positive(4))
    yield case("LeakyRelu", real(6), alpha=1.5)
    yield case("LogicalNot", [True, False])

    on_both = """Add AddV2 Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual Maximum Minimum Mod
        Mul Div NotEqual SquaredDifference Sub TruncateDiv TruncateMod"""
    for op in on_both.split():
        yield case(op, real(2, 1, 3), real(2, 1))
        yield case(op, [[-7], [-6], [0], [3], [7]], [-3, 3, 7])
    for op in ("Atan2", "Complex", "NextAfter", "RealDiv"):
        yield case(op, real(3, 1), real(2))
    for op in ("DivNoNan", "MulNoNan", "Xdivy", "Xlog1py", "Xlogy"):
        yield case(op, [[0.0], [1.5], [np.inf]], [0.0, 2.0, -1.0])
    for op in ("Maximum", "Minimum", "Equal"):
        yield case(op, [np.nan, 1.0, np.nan], [1.0, np.nan, np.nan])
    for op in ("Mul", "RealDiv", "SquaredDifference"):
        yield case(op, real(3, dtype=C64), real(3, dtype=C64, seed=1))
    for op, dtype in product(("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"), (I8, U8)):
        yield case(op, np.array([[-77], [45]]).astype(dtype), np.array([0, 3, 7, 9], dtype))
    for op in ("LogicalAnd", "LogicalOr"):
        yield case(op, [[True], [False]], [True, False])
    for op in ("Equal", "NotEqual"):
        yield case(op, real(2), real(3), incompatible_shape_error=False)
    yield case("AddV2", real(0, 3), real(3))
    yield case("FloorDiv", whole(4, high=200, dtype=U8), np.uint8(7))
    yield case("Pow", [[-2.0], [0.0], [1.5]], [-1.0, 0.0, 0.5, 3.0])
    yield case("Pow", [[-2], [3]], [0, 1, 5])
    yield case("AddN", real(3), real(3, seed=1), real(3, seed=2), N=3)
    yield case("ApproximateEqual", [1.0, 2.0], [1.000001, 2.1])
    yield case("ApproximateEqual", [1.0, 2.0], [1.3, 2.1], tolerance=0.25)
    yield case("ClipByValue", real(6), -1.0, 0.5)
    yield case("ClipByValue", real(6), -positive(6), positive(6, seed=1))
    for condition in (True, [True, False], real(2, 3) > 0):
        yield case("Select", condition, real(2, 3), real(2, 3, seed=1))
    yield case("SelectV2", [[True], [False]], real(3), 7.0)
    for source, target in product((BOOL, I64, U8, BF16, F32, C64), (BOOL, I32, F16, F64, C64)):
        yield case("Cast", np.array([0, 1, 2.75, 100]).astype(source), DstT=target)
    yield case("Cast", real(8) / 3, DstT=BF16)
    for target in (BF16, F16):
        yield case("Cast", real(8) / 3, DstT=target, Truncate=True)

    with_gradient = "Elu Inv LeakyRelu Reciprocal Relu Relu6 Rsqrt Selu Sigmoid Softplus Softsign Sqrt Tanh"
    for name in with_gradient.split():
        yield case(f"{name}Grad", real(8), real(8, low=-3, high=9, seed=1))
    for name in ("LeakyRelu", "Relu", "Relu6"):
        yield case(f"{name}Grad", [2.0, 3.0], [0.0, 6.0])
    for name in ("Reciprocal", "Rsqrt", "Sigmoid", "Sqrt", "Tanh"):
        yield case(f"{name}Grad", real(3, dtype=C64), real(3, dtype=C64, seed=1))

    x, dy = real(4, 3), real(4, 3, seed=1)
    for attrs in ({}, {"num_bits": 3, "narrow_range": True}):
        yield case("FakeQuantWithMinMaxArgs", x, **attrs)
        yield case("FakeQuantWithMinMaxArgsGradient", dy, x, min=-1.0, max=0.7, **attrs)
        for suffix, bounds in (
            ("", (-1.1, 0.7)),
            ("", (0.0, 0.0)),
            ("PerChannel", ([-1.1, 0.3, -3.0], [0.7, 1.5, -1.0])),
        ):
            yield case(f"FakeQuantWithMinMaxVars{suffix}", x, *bounds, **attrs)
            yield case(f"FakeQuantWithMinMaxVars{suffix}Gradient", dy, x, *bounds, **attrs)


def reductions():
    for op in ("EuclideanNorm", "Max", "Mean", "Min", "Prod", "Sum"):
        yield case(op, real(2, 3, 4), [-1, 0], keep_dims=True)
        yield case(op, whole(3, 4, low=-9), 1)
        yield case(op, real(0, 2), [0])
    for op in ("Max", "Mean", "Sum"):
        yield case(op, real(3), [])
        yield case(op, real(2, 9, dtype=BF16), np.int64(1))
        yield case(op, [1.0, np.nan], 0)
    yield case("Mean", whole(40, high=250, dtype=U8), 0)
    for op in ("All", "Any"):
        yield case(op, real(6, 2) > 0, 1)
    for op in ("ArgMax", "ArgMin"):
        yield case(op, real(3, 5, 2), -2)
        yield case(op, whole(4, 6, high=3), 1, output_type=I32)
        yield case(op, real(4, 3) > 0, 1)
    for op, exclusive, reverse in product(("Cumprod", "Cumsum", "CumulativeLogsumexp"), *[(False, True)] * 2):
        yield case(op, real(2, 4, 2), -2, exclusive=exclusive, reverse=reverse)
    yield case("Cumsum", whole(5), 0)
    yield case("Cumsum", real(2, 0), 1)
    yield case("TopKV2", whole(3, 7, dtype=F32), 3)
    yield case("TopKV2", whole(6), 6, index_type=I64)
    for reverse in (False, True):
        yield case("NthElement", real(3, 6), 2, reverse=reverse)
    scores = np.array([[1, 3, 2], [1, 1, 1], [np.nan, 0, 1], [3, 2, 1], [3, 2, 1]], F32)
    yield case("InTopK", scores, [2, 2, 2, 2, 3], k=2)
    yield case("InTopKV2", scores, [2, 2, 2, 0, 0], 1)
    for op in ("LowerBound", "UpperBound"):
        yield case(op, np.sort(whole(2, 6)), whole(2, 9, low=-1, high=7))
    yield case("Bucketize", [[-3.0, 0.0], [0.5, 9.0]], boundaries=[0.0, 1.0, 2.5])
    yield case("HistogramFixedWidth", real(30), [-1.0, 1.5], 4)
    yield case("L2Loss", real(2, 3))
    for op in ("LogSoftmax", "Softmax"):
        yield case(op, real(2, 2, 5) * 9)
        yield case(op, real(5, dtype=F16))
        yield case(op, [[0.0, -np.inf, 1.0]])
    yield case("SoftmaxCrossEntropyWithLogits", real(3, 4), positive(3, 4))
    yield case("SoftmaxCrossEntropyWithLogits", real(3, 4), positive(1, 4))
    yield case("SparseSoftmaxCrossEntropyWithLogits", real(3, 4), np.array([3, 0, 1], I64))


def products():
    for a, b in product((False, True), repeat=2):
        x, y = real(4, 2) if a else real(2, 4), real(3, 4) if b else real(4, 3)
        yield case("MatMul", x, y, transpose_a=a, transpose_b=b)
        yield case(
            "BatchMatMulV2", real(2, 1, *x.shape, dtype=C64), real(3, *y.shape, dtype=C64), adj_x=a, adj_y=b
        )
    for dtype in (BF16, F64, I32):
        yield case("MatMul", real(2, 4, dtype=dtype), real(4, 3, dtype=dtype))
    yield case("MatMul", real(2, 0), real(0, 3))
    yield case("BatchMatMul", real(2, 2, 4), real(2, 4, 3))
    yield case("BatchMatMulV2", real(2, 2, 4), real(4, 3))
    yield case("BatchMatMulV2", real(1, 1, 4), real(0, 4, 3))
    yield case("BatchMatMulV3", whole(2, 2, 4, high=99, dtype=I8), whole(4, 3, high=99, dtype=I8), Tout=I32)
    yield case("Cross", real(2, 3), real(2, 3, seed=1))
    for equation, *shapes in (
        ("abc,cde->abde", (2, 2, 3), (3, 2, 2)),
        ("aecd,abcd->acbe", (2, 3, 2, 4), (2, 2, 2, 4)),
        ("...ij,j...k->k...i", (2, 1, 2, 3), (3, 3, 2)),
        ("a,b->ba", (2,), (3,)),
        ("ab,cb->", (2, 3), (4, 3)),
        ("iij,jk->ik", (2, 2, 3), (3, 2)),
        (",a->a", (), (3,)),
        ("abc->ca", (2, 3, 4)),
        ("...ii->...", (2, 3, 3)),
        ("ij->iji", (2, 3)),
    ):
        yield case("Einsum", *(real(*dims) for dims in shapes), equation=equation, N=len(shapes))


def matrices():
    yield case("Diag", real(2, 2))
    yield case("DiagPart", real(2, 3, 2, 3))
    yield case("MatrixDiag", real(2, 3))
    yield case("MatrixDiagPart", real(2, 3, 4))
    yield case("MatrixSetDiag", real(2, 4, 3), real(2, 3))
    for lower, upper in ((-1, 0), (1, -1), (0, 2)):
        yield case("MatrixBandPart", real(2, 3, 4), lower, upper)
    modes = [("V2", {}), ("V3", {}), ("V3", {"align": "LEFT_RIGHT"}), ("V3", {"align": "RIGHT_RIGHT"})]
    for (suffix, attrs), (k, stored) in product(
        modes, ((-1, (2, 2)), ([-2, 2], (2, 5, 3)), ([2, 3], (2, 2, 2)))
    ):
        yield case(f"MatrixDiagPart{suffix}", real(2, 3, 4), k, 9.0, **attrs)
        yield case(f"MatrixSetDiag{suffix}", real(2, 3, 4), real(*stored), k, **attrs)
        yield case(f"MatrixDiag{suffix}", real(*stored), k, -1, -1, 9.0, **attrs)
    yield case("MatrixDiagV3", real(2), 1, -1, 4, 0.0)

    square = real(2, 3, 3) + 4 * np.eye(3, dtype=F32)
    yield case("Cholesky", square @ square.swapaxes(1, 2))
    for lower, adjoint in product((False, True), repeat=2):
        yield case("MatrixTriangularSolve", square, real(3, 2), lower=lower, adjoint=adjoint)
    for x in (real(2, 3, 3, dtype=F64), real(3, 3, dtype=C64)):
        for op in ("LogMatrixDeterminant", "Lu", "MatrixDeterminant", "MatrixInverse"):
            yield case(op, x)
        yield case("MatrixSolve", x, x[..., :2] + 1, adjoint=True)
    for dims, full in product(((2, 4, 2), (2, 3)), (False, True)):
        yield case("Qr", real(*dims), full_matrices=full)
        yield case("Svd", real(*dims), full_matrices=full, unspecified=(1, 2))
    yield case("Svd", real(3, 2), compute_uv=False, unspecified=(1, 2))
    for has_vectors in (False, True):
        yield case("SelfAdjointEigV2", real(2, 3, 3), compute_v=has_vectors, unspecified=(1,))
    for suffix, lengths in (("", [4]), ("2D", [2, 5]), ("3D", [2, 2, 4])):
        for op in ("FFT", "IFFT"):
            yield case(op + suffix, real(2, 2, 3, dtype=C64))
        yield case(f"RFFT{suffix}", real(2, 3, 5), lengths)
        # Truncating keeps the spectrum's symmetry, and hides the last bits of NumPy's transform.
        spectrum = np.fft.rfftn(real(2, 2, 5), lengths, range(-len(lengths), 0)) * 7.3
        rounded = spectrum.real.astype(I32) + 1j * spectrum.imag.astype(I32)
        yield case(f"IRFFT{suffix}", rounded.astype(C64), lengths)


CASES = [*elementwise(), *reductions(), *products(), *matrices()]
