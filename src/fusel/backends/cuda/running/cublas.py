"""The few functions of cuBLAS that fusel calls. Its default math mode is kept, which never uses TF32."""

import ctypes
from ctypes import c_char_p, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from importlib import import_module
from typing import Any

from fusel.backends.cuda.running.image import Gemm
from fusel.errors import ExecutionError, UnsupportedError

WORKSPACE_BYTES = 32 << 20  # With less, cuBLAS may pass over its fastest kernels on Hopper.

_MATRIX = (c_void_p, c_int, c_longlong)  # Its address, leading dimension and stride.
_GEMM = (c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int)
_PARAMETERS = {
    "cublasCreate_v2": (c_void_p,),
    "cublasDestroy_v2": (c_void_p,),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasSgemmStridedBatched": _GEMM,
    "cublasDgemmStridedBatched": _GEMM,
    "cublasGetStatusName": (c_int,),
}


def load_library() -> Any:
    return ctypes.CDLL(import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path)


class Cublas:
    """Every method needs the device's context to be current."""

    def __init__(self) -> None:
        try:
            self._library = load_library()
        except (ImportError, OSError, RuntimeError):
            raise UnsupportedError(
                "the matrix products need cuBLAS, which was not found; run: pip install 'fusel[cuda]'"
            ) from None
        for name, parameters in _PARAMETERS.items():
            getattr(self._library, name).argtypes = parameters
        self._library.cublasGetStatusName.restype = c_char_p

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise ExecutionError(
                f"{function} failed with {self._library.cublasGetStatusName(status).decode()}"
            )

    def create_handle(self, stream: int) -> int:
        handle = c_void_p()
        self._call("cublasCreate_v2", ctypes.byref(handle))
        self._call("cublasSetStream_v2", handle, stream)
        return handle.value or 0

    def destroy_handle(self, handle: int) -> None:
        self._library.cublasDestroy_v2(handle)

    def multiply(self, handle: int, gemm: Gemm, a: int, b: int, c: int, workspace: int) -> None:
        """With a workspace of ours, cuBLAS allocates nothing while a graph captures the call."""
        scalar = c_double if gemm.is_double else c_float
        self._call("cublasSetWorkspace_v2", handle, workspace, WORKSPACE_BYTES)
        self._call(
            "cublasDgemmStridedBatched" if gemm.is_double else "cublasSgemmStridedBatched",
            *(handle, gemm.transposes_a, gemm.transposes_b, gemm.m, gemm.n, gemm.k),
            ctypes.byref(scalar(1)),
            *(a, gemm.lda, gemm.stride_a),
            *(b, gemm.ldb, gemm.stride_b),
            ctypes.byref(scalar(0)),
            *(c, gemm.m, gemm.m * gemm.n),
            gemm.count,
        )
