import re

import numpy as np
import pytest

from fusel.backends.cpu.routines.table import routine_for
from fusel.errors import FuselError
from fusel.hlo.interpreter import evaluate
from fusel.hlo.text.parser import parse_hlo
from fusel.native.target import host_target

LU = "(f32[3,3], s32[3], s32[])"
SOLVE = "side = 76 : ui8, uplo = 76 : ui8, trans_x = 78 : ui8, diag = 78 : ui8"


@pytest.mark.parametrize(
    ("name", "operands", "result", "config", "cause"),
    [
        ("sgetri", "f32[3,3]", LU, "", "'lapack_sgetri_ffi' is unknown"),
        ("sgetrf", "", LU, "", "takes 1 operands, not 0"),
        ("sgetrf", "f32[3]", LU, "", "at least 2 axes"),
        ("dgetrf", "f32[3,3]", LU, "", "operand 0 is f32[3,3], but must be f64[3,3]"),
        ("sgetrf", "f32[3,3]", "f32[3,3]", "", "has 3 results, not 1"),
        ("sgetrf", "f32[3,3]", "(f32[3,3], s32[2], s32[])", "", "result 1 is s32[2], but must be s32[3]"),
        ("spotrf", "f32[3,4]", "(f32[3,4], s32[])", "uplo = 76 : ui8", "must be f32[4,4]"),
        ("spotrf", "f32[3,3]", "(f32[3,3], s32[])", "", "76 ('L') or 85 ('U'), but is missing"),
        ("spotrf", "f32[3,3]", "(f32[3,3], s32[])", "uplo = 77 : ui8", "but is 77"),
        ("strsm", "f32[3,3] f32[4,3]", "f32[4,3]", SOLVE, "must be f32[4,4]"),
        ("strsm", "f32[2,3,3] f32[3,3]", "f32[3,3]", SOLVE, "must be f32[2,3,3]"),
        ("sorgqr", "f32[3,4] f32[2]", "f32[3,4]", "", "rows >= columns >= reflectors"),
        ("sormqr", "f32[3,1] f32[2] f32[3,3]", "f32[3,3]", "left = true, transpose = true", "2 reflectors"),
        ("sormqr", "f32[3,2] f32[2] f32[3,3]", "f32[3,3]", "left = true", "transpose in its backend_config"),
        ("sgehrd", "f32[3,3]", "(f32[3,3], f32[2], s32[])", "low = 1 : i32, high = 4 : i32", "has 1 and 4"),
    ],
)
def test_a_malformed_call_is_refused_with_its_cause(name, operands, result, config, cause):
    shapes = operands.split()
    text = "".join(f"p{n} = {shape} parameter({n})\n" for n, shape in enumerate(shapes))
    text += f"ROOT r = {result} custom-call({', '.join(f'p{n}' for n in range(len(shapes)))}), "
    module = parse_hlo(text + f'custom_call_target="lapack_{name}_ffi", backend_config={{{config}}}')
    with pytest.raises(FuselError, match=re.escape(cause)):
        evaluate(module, *(np.zeros(p.shape.dims, np.float32) for p in module.entry.parameters))
    with pytest.raises(FuselError, match=re.escape(cause)):
        routine_for(module.entry.root)(module.entry.root, host_target())
