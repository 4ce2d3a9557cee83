"""What flows along edges at run time besides arrays, and what a session keeps between runs.

An array is never changed once it is made. The one exception is the buffer of a ref variable.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusel.errors import ExecutionError, UnsupportedError
from fusel.hlo.dtype import Array

Value = Any  # An array, or the object behind a ref, a resource or a variant.
PartialDims = tuple[int, ...] | None  # With -1 for an unknown size, or None for an unknown rank.


@dataclass(eq=False, slots=True)
class Resource:
    name: str
    fault: str | None = field(default=None, kw_only=True)  # Why the session could not fill it.

    def spoil(self, fault: str) -> None:
        self.fault = fault

    def check(self) -> None:
        if self.fault:
            raise UnsupportedError(f"'{self.name}' could not be initialised: {self.fault}")


@dataclass(eq=False, slots=True)
class Variable(Resource):
    is_ref: bool = False
    value: Array | None = None
    is_frozen: bool = False  # It still holds what the model's checkpoint gave it.

    def spoil(self, fault: str) -> None:
        self.fault, self.value = fault, None

    def read(self) -> Array:
        if self.value is None:
            self.check()
            raise ExecutionError(f"the variable '{self.name}' is not initialised; run its initialiser first")
        return self.value

    def assign(self, value: Array, *, is_shared: bool = True) -> None:
        """`is_shared` says that someone else may hold the array, and change it if it can be changed."""
        old, self.is_frozen = self.value, False
        if not self.is_ref:
            self.value = value.copy() if is_shared and value.flags.writeable else value
            self.value.flags.writeable = False
        elif old is not None and (old.dtype, old.shape) == (value.dtype, value.shape):
            np.copyto(old, value)
        else:
            self.value = value.copy()


@dataclass(frozen=True, slots=True)
class TensorList:
    dtype: np.dtype[Any]
    element_dims: PartialDims
    items: tuple[Array | None, ...]  # One that was never set reads as zeros.
    capacity: int = -1  # How far pushing may grow it; -1 for no limit.

    def filled(self, hint: PartialDims = None) -> list[Array]:
        if all(item is not None for item in self.items):
            return [item for item in self.items if item is not None]
        zeros = self.zeros(hint)
        return [zeros if item is None else item for item in self.items]

    def zeros(self, hint: PartialDims) -> Array:
        dims = merge_dims(self.element_dims, hint)
        if not is_definite(dims):
            dims = merge_dims(dims, next((item.shape for item in self.items if item is not None), None))
        if dims is None or not is_definite(dims):
            raise ExecutionError("an element of the list was never set, and its shape is not known")
        return np.full(dims, b"" if self.dtype == object else 0, self.dtype)


@dataclass
class State:
    """Variables and tables by container and name, the state of single nodes, and checkpoints by prefix."""

    resources: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    checkpoints: dict[bytes, dict[str, Array]] = field(default_factory=dict)


def partial_dims(shape: Array) -> PartialDims:
    """From a tensor that gives a shape, where a scalar -1 stands for an unknown rank."""
    return tuple(shape.tolist()) if shape.ndim else None


def is_definite(dims: PartialDims) -> bool:
    return dims is not None and min(dims, default=0) >= 0


def fits(first: PartialDims, second: PartialDims) -> bool:
    if first is None or second is None or first == second:
        return True
    return len(first) == len(second) and all(
        m == n or m < 0 or n < 0 for m, n in zip(first, second, strict=True)
    )


def merge_dims(first: PartialDims, second: PartialDims) -> PartialDims:
    if first is None or second is None:
        return second if first is None else first
    if not fits(first, second):
        raise ExecutionError(f"the shapes {list(first)} and {list(second)} do not agree")
    return tuple(map(max, first, second))


def truth(condition: Array) -> bool:
    """A scalar is true unless it is zero or the empty string; any other tensor unless it has no elements."""
    return bool(condition.size if condition.ndim else condition.item())
