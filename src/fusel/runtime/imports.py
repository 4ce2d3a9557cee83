"""What a program calls in this process: LAPACK routines and Python callbacks."""

import ctypes
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusel.errors import ArgumentError, ExecutionError, UnsupportedError
from fusel.hlo.dtype import Array, DType
from fusel.runtime.image import HostCall
from fusel.runtime.memory import Region

Callback = Callable[..., Any]

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_address(capsule: object) -> int:
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


def lapack_table(routines: Sequence[str]) -> Array:
    """The addresses of LAPACK or BLAS routines. SciPy is slow to import, and is not unless there are some."""
    return np.array([_routine_address(name) for name in routines], np.int64)


def _routine_address(name: str) -> int:
    for library in ("cython_lapack", "cython_blas"):
        capsule = importlib.import_module(f"scipy.linalg.{library}").__pyx_capi__.get(name)
        if capsule is not None:
            return capsule_address(capsule)
    raise UnsupportedError(f"this version of SciPy has no LAPACK or BLAS routine {name!r}")


class ForeignCallback(ABC):
    """One that works on the program's own memory, which an ordinary callback never sees."""

    @abstractmethod
    def __call__(self, addresses: Sequence[int], device: int) -> None: ...


class HostCalls:
    """A program's host calls, bound to Python callables."""

    def __init__(self, calls: Sequence[HostCall], callbacks: Sequence[Callback]) -> None:
        self._calls = calls
        self._callbacks = tuple(callbacks)

    def run(self, number: int, addresses: Sequence[int], device: int = 0) -> None:
        """`addresses` are those of the operands, then those of the results."""
        call = self._calls[number]
        if not 0 <= call.index < len(self._callbacks):
            raise ArgumentError(
                f"the program calls host callback {call.index}, and none is bound there; "
                "a function that has callbacks runs only through fusel.jit or the JAX backend"
            )
        if isinstance(callback := self._callbacks[call.index], ForeignCallback):
            callback(addresses, device)
            return
        operands = [Region(addresses[n], shape).on_host().copy() for n, shape in enumerate(call.operands)]
        results = _checked(call, callback(*operands))
        for position, (shape, result) in enumerate(zip(call.results, results, strict=True), len(operands)):
            if shape.byte_size:
                Region(addresses[position], shape).on_host()[...] = result


def _checked(call: HostCall, returned: object) -> list[Array]:
    who = f"host callback {call.index}"
    if returned is None and not call.results:
        return []
    if not isinstance(returned, Sequence):
        raise ExecutionError(f"{who} must return a sequence of arrays, not {type(returned).__name__}")
    if len(returned) != len(call.results):
        raise ExecutionError(f"{who} must return {len(call.results)} arrays, not {len(returned)}")
    results = [np.asarray(value) for value in returned]
    for position, (shape, result) in enumerate(zip(call.results, results, strict=True)):
        is_right = result.shape == shape.dims and np.can_cast(result.dtype, shape.dtype.numpy, "equiv")
        if not is_right and shape.dtype is not DType.TOKEN:
            given = f"{result.dtype}{list(result.shape)}"
            raise ExecutionError(f"result {position} of {who} must be {shape}, not {given}")
    return results
