"""One HLO computation under construction, and the forms that a graph's values take in it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from fusel.errors import UnsupportedError, VerifyError
from fusel.hlo.build.formula import Term
from fusel.hlo.build.known import constant_value
from fusel.hlo.dtype import Array, DType
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.shape import Dims, Shape
from fusel.tf.graph import Function, FunctionRef, Library, Node
from fusel.tf.lowerings.site import Check, Tracer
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
# The first check that failed: its number among the messages, or 0, and the value to show. As two variables,
# these pass through loops and branches like any other.
FAULT = (Handle(-1), Handle(-2))


class Scope(Tracer):
    def __init__(
        self, name: str, library: Library, messages: list[tuple[str, str]], inline: "Inliner"
    ) -> None:
        super().__init__(Computation(name))
        self.library = library
        self.inline = inline
        self.messages = messages  # Of the whole module's checks, each with its node.
        self.variables: dict[Handle, Instruction] = {}  # The current value of each.

    def scalar_function(self, reference: FunctionRef, dtypes: Sequence[DType]) -> Computation:
        function = self.library.get(reference.name)
        if function is None or len(function.parameters) != len(dtypes):
            raise VerifyError(f"the library has no function '{reference.name}' of {len(dtypes)} scalars")
        inner = Scope(function.name, self.library, [], self.inline)
        inner.variables = dict.fromkeys(FAULT, inner.full(Shape(DType.S64), 0))
        parameters = [inner.parameter(number, Shape(dtype)) for number, dtype in enumerate(dtypes)]
        results = list(map(as_array, self.inline(inner, function, parameters)))
        inner.computation.root = results[0] if len(results) == 1 else inner.pack(results)
        return inner.computation

    def record(self, node: Node, checks: Iterable[Check]) -> None:
        for check in checks:
            self.messages.append((str(node), check.message))
            number = Term(self, self.variables[FAULT[0]])
            is_first = (number.equals(0) & Term(self, check.failed)).instruction
            for handle, new in zip(
                FAULT, (number.like(len(self.messages)).instruction, check.value), strict=True
            ):
                self.variables[handle] = self.select(is_first, new, self.variables[handle])

    def is_sound(self) -> Term:
        """Whether no check has failed so far."""
        return Term(self, self.variables[FAULT[0]]).equals(0)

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
