"""Operations that compute nothing: where values enter, how they are grouped, and how they are ordered."""

import numpy as np

from fusel.errors import UnsupportedError, VerifyError
from fusel.hlo import attributes as at
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.hlo.ops import checks
from fusel.hlo.ops.definition import Evaluator, OpDef, Value
from fusel.hlo.shape import TOKEN, AnyShape, Shape, TupleShape


def first_shape(instruction: Instruction) -> AnyShape:
    return instruction.operands[0].shape


def first_value(_: Evaluator, __: Instruction, value: Value, *___: Value) -> Value:
    return value


def _infer_constant(instruction: Instruction[at.Literal]) -> Shape:
    value = instruction.attrs.value
    return Shape(DType.of(value.dtype), value.shape)


def _refuse_weight(_: Evaluator, instruction: Instruction) -> Value:
    raise UnsupportedError(f"{instruction.name} is a weight, which has a value only in a loaded program")


def _infer_element(instruction: Instruction[at.TupleIndex]) -> AnyShape:
    shape, index = first_shape(instruction), instruction.attrs.index
    if not isinstance(shape, TupleShape):
        raise VerifyError(f"{instruction.operands[0].name} is {shape}, but must be a tuple")
    if not 0 <= index < len(shape.elements):
        raise VerifyError(f"the tuple {shape} has no element {index}")
    return shape.elements[index]


def _infer_after_all(instruction: Instruction) -> Shape:
    for operand in instruction.operands:
        checks.check_shape(operand.name, operand.shape, TOKEN)
    return TOKEN


def _infer_copy_start(instruction: Instruction) -> TupleShape:
    return TupleShape((first_shape(instruction), first_shape(instruction), Shape(DType.U32)))


def started_by(instruction: Instruction, start: OpDef) -> Instruction:
    """The operation that a -done operation completes."""
    operand = instruction.operands[0]
    if operand.op is not start:
        raise VerifyError(f"its operand must be a {start.name}, but {operand.name} is a {operand.op.name}")
    return operand


# A parameter is never evaluated: a call starts with its value in place.
PARAMETER = OpDef("parameter", 0, lambda instruction: instruction.shape, first_value, at.Parameter)
CONSTANT = OpDef("constant", 0, _infer_constant, lambda _, instruction: instruction.attrs.value, at.Literal)
WEIGHT = OpDef("weight", 0, lambda instruction: instruction.array, _refuse_weight, at.Weight)
TUPLE: OpDef = OpDef(
    "tuple",
    None,
    lambda instruction: TupleShape(tuple(operand.shape for operand in instruction.operands)),
    lambda _, __, *values: values,
)
GET_TUPLE_ELEMENT = OpDef(
    "get-tuple-element",
    1,
    _infer_element,
    lambda _, instruction, x: x[instruction.attrs.index],
    at.TupleIndex,
)
COPY = OpDef("copy", 1, first_shape, first_value)
COPY_START = OpDef("copy-start", 1, _infer_copy_start, lambda _, __, x: (x, x, np.zeros((), np.uint32)))
COPY_DONE: OpDef = OpDef(
    "copy-done",
    1,
    lambda instruction: first_shape(started_by(instruction, COPY_START)),
    lambda _, __, x: x[0],
)
OPT_BARRIER = OpDef("opt-barrier", 1, first_shape, first_value)
DOMAIN = OpDef("domain", 1, first_shape, first_value)
AFTER_ALL = OpDef("after-all", None, _infer_after_all, lambda *_: np.zeros((), DType.TOKEN.numpy))
ADD_DEPENDENCY = OpDef("add-dependency", 2, first_shape, first_value)
