"""Every lowering beside TensorFlow on NaN, infinities, signed zeros, empty arrays and wild integers."""

import re

import numpy as np
from support.tensorflow_ops.case import decode, read_recording
from support.tensorflow_ops.edges import ELEMENTWISE, edges
from support.tensorflow_ops.lowering import results_of

from fusel.errors import FuselError
from fusel.hlo.interpreter import evaluate

ANSWERS = read_recording()["edges"]
# Which of two zeros a maximum, or a sum in another order, ends up with differs between TensorFlow's kernels.
ANY_ZERO = re.compile("Max|Min|Segment|NthElement|Solve|Qr|Svd|LRNGrad|Resize|HSV|Hue|AndDequantize")
# By a pattern over an edge's op and label, why its answer is not compared.
NOT_COMPARED = {
    r"(MaxPool(3D|V2)?(GradGrad(V2)?)?|NthElement|CumulativeLogsumexp): nan": "its kernels disagree on NaN",
    r"AndDequantizeV.: nan": "its maximum is left open for NaN",
    r"Polygamma|Qr: -?inf|CropAndResize: -?inf": "its kernels disagree at poles and infinities",
    r"SparseApply(\w*RMSProp: -?inf|AdagradDA: (-1|0) in 8)": "its sparse and dense kernels disagree",
    r"Cholesky: (-inf|zeros)|(FusedBatchNorm(V.)?|BackpropFilter): empty axis 0": "it returns old memory",
    r"RFFT\w*: empty": "it returns old memory",
    r"ScaleAndTranslate\w*: (nan|-?inf)|UniformQuantize: \S+ in 1": "it makes an integer of NaN",
    r"MaxPoolGradGradV2: 11|UnravelIndex: empty": "it checks an input that is not read",
    r"AvgPool\w*Grad: \d+ in 0|Segment\w+Grad: 0 in 3|FilterV2: 0 in 1|ConcatOffset: 0": "shapes do not fit",
    r"(Einsum|MatrixDiagV.|Conv2D|ResourceScatter\w+): empty axis -1": "the shapes do not fit, but are empty",
    r"(Reverse|GatherNd|WithArgmax|3DGradGrad|Translate|SparseApply\w+): empty": "it refuses an empty array",
}


def agrees(got, wanted, is_any_zero):
    """Element by element."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return np.array(False)
    if got.dtype.kind not in "fc":
        return got == wanted
    parts = (np.isclose(part(got), part(wanted), 1e-4, 1e-5, equal_nan=True) for part in (np.real, np.imag))
    is_close = np.logical_and(*parts)
    return is_close & (
        is_any_zero | (got != 0) | (wanted != 0) | (np.signbit(got.real) == np.signbit(wanted.real))
    )


def departure(case, answer):
    """Where TensorFlow's own kernels disagree, the answer of any of them will do."""
    try:
        results = results_of(case, evaluate)
    except FuselError as error:
        return None if answer == "refused" else f"refused: {error}"
    if answer == "refused":
        return "accepted"
    is_any_zero = case.op not in ELEMENTWISE and bool(ANY_ZERO.search(case.op))
    for number, got in enumerate(results):
        kernels = [decode(each[number]) for each in (answer["results"], *answer["others"])]
        fits = sum(agrees(got, wanted, is_any_zero) for wanted in kernels) > 0
        if number not in case.unspecified and not np.all(fits):
            if np.shape(fits) != got.shape or got.shape != kernels[0].shape:
                return f"result {number} has the shape {got.shape}, not {kernels[0].shape}"
            inputs = [x[~fits][:4] for x in case.inputs if x.shape == got.shape]
            return f"result {number} has {got[~fits][:4]}, not {kernels[0][~fits][:4]}, from {inputs}"
    return None


def test_lowerings_answer_and_refuse_as_tensorflow_does():
    found = {}
    for label, case in edges():
        is_compared = not re.search("|".join(NOT_COMPARED), f"{case.op}: {label}")
        if (
            is_compared
            and ANSWERS[case.key] != "crashed"
            and (difference := departure(case, ANSWERS[case.key]))
        ):
            found[case.op, label] = difference
    assert not found, "\n".join(f"{op}, {label}: {text}" for (op, label), text in found.items())
