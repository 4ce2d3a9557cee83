"""The context in which one node is lowered: a builder, the node's attributes, and compile-time values."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from fusel.errors import UnsupportedError, VerifyError
from fusel.hlo import limits, ops
from fusel.hlo.build.arrays import ArrayBuilder
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.formula import where
from fusel.hlo.build.known import Known, constant_value
from fusel.hlo.build.operand import Operand, require
from fusel.hlo.build.sizes import varies
from fusel.hlo.dtype import Array, DType
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.ops.checks import INTEGERS
from fusel.hlo.shape import Dims
from fusel.tf.dtypes import HostType
from fusel.tf.graph import FunctionRef

T = TypeVar("T")


class NotConstantError(UnsupportedError):
    """An input that decides a shape is not known at compile time."""


class Check(NamedTuple):
    """That TensorFlow's kernel would refuse its inputs. What the node computes then is never used."""

    failed: Instruction  # A pred scalar.
    value: Instruction  # An s64 scalar, for the `{}` in the message.
    message: str


class Tracer(Builder):
    """A computation that nodes are lowered into, with what is known about its values."""

    def __init__(self, computation: Computation) -> None:
        super().__init__(computation)
        self.known: Known = {}
        self.lasts: dict[Instruction, int] = {}  # The last element of a vector, where only that is known.
        # For an array that was cut to a dynamic size, the dims that it had.
        self.bounds: dict[Instruction, Dims] = {}

    def scalar_function(self, reference: FunctionRef, dtypes: Sequence[DType]) -> Computation:
        raise UnsupportedError(f"there is no function '{reference.name}'")


class Site(ArrayBuilder):
    """Whatever is asked of it is checked, and a fault is a `VerifyError` in the graph's terms."""

    index_dtype = DType.S32

    def __init__(self, tracer: Tracer, attrs: Mapping[str, Any]) -> None:
        super().__init__(tracer.computation, tracer.metadata)
        self._attrs = attrs
        self._tracer, self._known, self.bounds = tracer, tracer.known, tracer.bounds
        self.checks: list[Check] = []

    # Attributes.

    def with_attrs(self, defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> "Site":
        """For an op that this one is made of. Its checks are this one's."""
        part = Site(self._tracer, {**defaults, **self._attrs, **overrides})
        part.checks = self.checks
        return part

    def has(self, name: str) -> bool:
        return name in self._attrs

    def function(self, name: str, dtypes: Sequence[DType]) -> Computation:
        """The function of scalars that an attribute names."""
        return self._tracer.scalar_function(self.attr(name, FunctionRef), dtypes)

    def attr(self, name: str, kind: type[T]) -> T:
        require(name in self._attrs, f"the attribute '{name}' is missing")
        value = self._attrs[name]
        if kind is DType and isinstance(value, HostType):
            raise UnsupportedError(f"HLO has no element type for {value.name.lower()}")
        if not isinstance(value, kind):
            raise VerifyError(f"the attribute '{name}' must be of type {kind.__name__}, not {value!r}")
        return value

    def attr_list(self, name: str, kind: type[T]) -> tuple[T, ...]:
        values = tuple(self.attr(name, list))
        fits = all(isinstance(value, kind) for value in values)
        require(fits, f"the attribute '{name}' must be a list of {kind.__name__}")
        return values

    def attr_shape(self, name: str) -> Dims | None:
        """With -1 for an unknown size, and None for an unknown rank."""
        return None if self._attrs.get(name, ()) is None else self.attr(name, tuple)

    def flag(self, name: str) -> bool:
        return self.attr(name, bool)

    def choice(self, name: str, *allowed: str) -> str:
        text = self.attr(name, bytes).decode(errors="replace")
        require(text in allowed, f"the attribute '{name}' is {text!r}, but must be {' or '.join(allowed)}")
        return text

    # Inputs that are needed as values.

    def value_if_known(self, x: Operand) -> Array | None:
        return constant_value(x.instruction, self._known)

    def value(self, x: Operand) -> Array:
        value = self.value_if_known(x)
        if value is None:
            raise NotConstantError(f"the input {x} decides a shape, but is not known at compile time")
        return value

    def integers(self, x: Operand, count: int | None = None) -> Dims:
        """A vector, of `count` elements if that is given; a scalar counts as a vector of one."""
        x.of_rank(0, 1).of_types(INTEGERS)
        require(count in (None, x.size), f"the input {x} must hold {count} integers")
        return tuple(self.value(x).reshape(-1).tolist())

    def entry_if_known(self, x: Operand, position: int) -> int | None:
        """One integer of a vector, which may be known though its neighbours are not."""
        vector = x.of_rank(1).of_types(INTEGERS).instruction
        while (value := constant_value(vector, self._known)) is None and vector.op is ops.CONCATENATE:
            for piece in vector.operands:
                if position < piece.array.dims[0]:
                    break
                position -= piece.array.dims[0]
            vector = piece
        return None if value is None else value.tolist()[position]

    def entry(self, x: Operand, position: int) -> int:
        found = self.entry_if_known(x, position)
        return self.integers(x)[position] if found is None else found

    def last(self, x: Operand) -> int:
        vector = x.instruction
        while vector.op is ops.CONVERT and vector.operands[0].array.dtype.is_integer:
            vector = vector.operands[0]
        return self._tracer.lasts[vector] if vector in self._tracer.lasts else self.integers(x)[-1]

    def integer(self, x: Operand) -> int:
        return self.integers(x, 1)[0]

    def sizes(self, x: Operand, count: int | None = None) -> Dims:
        dims = self.integers(x, count)
        require(min(dims, default=0) >= 0, f"the sizes {list(dims)} must not be negative")
        limits.check_dims(dims)
        return dims

    def paddings(self, x: Operand, rank: int) -> tuple[Dims, Dims]:
        """The amounts before and after each axis, from a matrix with a row for each."""
        amounts = self.integers(x.of_dims((rank, 2)).reshape([2 * rank]))
        require(min(amounts, default=0) >= 0, f"the paddings {list(amounts)} must not be negative")
        return amounts[::2], amounts[1::2]

    # Values that TensorFlow refuses.

    def refuse(self, is_bad: Operand, message: str, shown: Operand | None = None) -> None:
        """Fail the run if any element is bad. The message may show one of those elements of `shown`."""
        if not is_bad.size:
            return
        value, axes = self.array(0, DType.S64), range(is_bad.rank)
        if shown is not None:
            value = where(is_bad, shown.to(DType.S64), -(2**63)).reduce(ops.MAXIMUM, axes)
        failed = is_bad.reduce(ops.OR, axes)
        if (known := self.value_if_known(failed)) is None or known:
            self.checks.append(Check(failed.instruction, value.instruction, message))

    def in_range(self, indices: Operand, limit: int, what: str = "index") -> Operand:
        """The indices, which fail the run unless they are from 0 to below the limit."""
        if indices.of_types(INTEGERS).size:
            # Read without their signs, negative numbers are the largest, so one pass finds the worst.
            worst = indices.bits().reduce(ops.MAXIMUM, range(indices.rank)).view(indices.dtype).to(DType.S64)
            self.refuse((worst < 0) | (worst >= limit), f"the {what} {{}} is {outside(limit)}", worst)
        return indices

    # New arrays.

    def array(self, value: object, dtype: DType) -> Operand:
        try:
            return super().array(value, dtype)
        except OverflowError:
            raise VerifyError(f"{dtype} cannot hold {value}") from None


def axis_of(axis: int, rank: int) -> int:
    """An axis that may count from the end, as one that does not."""
    require(-rank <= axis < rank, f"the axis {axis} is out of range for rank {rank}")
    return axis % rank


def outside(limit: int) -> str:
    """For a message, which serves all the values of a size that varies."""
    return "out of range" if varies(limit) else f"not in [0, {limit})"
