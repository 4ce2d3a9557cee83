"""The context in which one node is lowered: a builder, the node's attributes, and compile-time values."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from fusel.errors import UnsupportedError, VerifyError
from fusel.hlo import limits, ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.build.operand import Operand, require
from fusel.hlo.dtype import Array, DType
from fusel.hlo.interpreter import evaluate_instruction
from fusel.hlo.module import Instruction, post_order
from fusel.hlo.ops.checks import INTEGERS
from fusel.hlo.ops.definition import OpDef, Value
from fusel.hlo.shape import Dims, Shape
from fusel.tf.dtypes import HostType

T = TypeVar("T")
# The values of instructions, with None for those that depend on a parameter or an effect.
Known = dict[Instruction, Value | None]


class NotConstantError(UnsupportedError):
    """An input that decides a shape is not known at compile time."""


def constant_value(x: Instruction, known: Known) -> Array | None:
    """The value of an array, unless it depends on a parameter or an effect."""
    cone = post_order([x], lambda instruction: () if instruction in known else instruction.operands)
    pending = [instruction for instruction in cone if instruction not in known]
    # What varies is found first, so that nothing is computed in vain.
    for instruction in pending:
        varies = any(operand in known and known[operand] is None for operand in instruction.operands)
        if varies or instruction.op is ops.PARAMETER or instruction.has_effect:
            known[instruction] = None
    if x not in known:
        for instruction in pending:
            operands: list[Any] = [known[operand] for operand in instruction.operands]
            known[instruction] = evaluate_instruction(instruction, operands)
    value = known[x]
    assert not isinstance(value, tuple)
    return value


class Site(Builder):
    """Whatever is asked of it is checked, and a fault is a `VerifyError` in the graph's terms."""

    def __init__(self, builder: Builder, attrs: Mapping[str, Any], known: Known) -> None:
        super().__init__(builder.computation, builder.metadata)
        self._attrs = attrs
        self._known = known

    # Attributes.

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

    # New arrays.

    def array(self, value: object, dtype: DType) -> Operand:
        try:
            return Operand(self, self.constant(np.asarray(value, dtype.numpy)))
        except OverflowError:
            raise VerifyError(f"{dtype} cannot hold {value}") from None

    def zeros(self, dtype: DType, dims: Dims) -> Operand:
        return self.array(0, dtype).broadcast(dims)

    def arange(self, count: int, dtype: DType = DType.S32) -> Operand:
        return Operand(self, self.iota(Shape(dtype, (count,)), 0))

    def operation(self, op: OpDef, *operands: Operand, attrs: object) -> Operand:
        return Operand(self, self.emit(op, *(x.instruction for x in operands), attrs=attrs))


def axis_of(axis: int, rank: int) -> int:
    """An axis that may count from the end, as one that does not."""
    require(-rank <= axis < rank, f"the axis {axis} is out of range for rank {rank}")
    return axis % rank
