"""One HLO computation under construction, and the forms that a graph's values take in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fusel.errors import UnsupportedError, VerifyError
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import Array, DType
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.shape import Dims, Shape
from fusel.tf.graph import Function, Library
from fusel.tf.lowerings import constant_value
from fusel.tf.lowerings.site import Known
from fusel.tf.values import PartialDims


@dataclass(frozen=True)
class Handle:
    """A variable. Handles that alias are equal, since the signature says which do."""

    argument: int


@dataclass(frozen=True)
class Stacked:
    """A TensorList of fixed length, as one array. There is none until an element's shape is known."""

    dtype: DType
    length: int
    element_dims: PartialDims
    buffer: Instruction | None = None


Symbolic = Instruction | Handle | Stacked


class Scope(Builder):
    def __init__(self, name: str, library: Library) -> None:
        super().__init__(Computation(name))
        self.library = library
        self.known: Known = {}
        self.variables: dict[Handle, Instruction] = {}  # The current value of each.

    def value_of(self, x: Instruction) -> Array | None:
        return constant_value(x, self.known)

    def required_value(self, x: Symbolic) -> Array:
        value = self.value_of(as_array(x))
        if value is None:
            raise UnsupportedError("an input that decides a shape is not known at compile time")
        return value

    def allocated(self, items: Stacked, element_dims: Dims) -> Stacked:
        """The list with its array, which is all zeros if it had none."""
        if items.buffer is not None:
            return items
        return replace(items, buffer=self.full(Shape(items.dtype, (items.length, *element_dims)), 0))


Inliner = Callable[[Scope, Function, Sequence[Symbolic]], list[Symbolic]]


def as_array(x: Symbolic) -> Instruction:
    if not isinstance(x, Instruction):
        raise VerifyError("an input is a resource or a list, where an array is needed")
    return x


def as_handle(x: Symbolic) -> Handle:
    if not isinstance(x, Handle):
        raise VerifyError("an input is not the handle of a variable")
    return x


def as_scalar(x: Symbolic, dtype: DType) -> Instruction:
    array = as_array(x)
    if array.shape != Shape(dtype):
        raise VerifyError(f"an input is {array.shape}, but must be {Shape(dtype)}")
    return array
