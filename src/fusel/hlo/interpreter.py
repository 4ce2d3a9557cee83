"""The reference interpreter: runs a verified module on NumPy, one instruction at a time.

It defines what compiled code must compute, and so shares no logic with code generation. The meaning of
each opcode is in `ops/`. No operation changes its operands, so values may be views of each other.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fusel.errors import ExecutionError
from fusel.forks import cached_property
from fusel.hlo import ops
from fusel.hlo.arguments import check_arguments, flatten, nest
from fusel.hlo.dtype import Array
from fusel.hlo.module import Computation, Instruction, Module, post_order
from fusel.hlo.nesting import one_level_deeper
from fusel.hlo.ops.definition import Value
from fusel.native.float_mode import standard_mode

# On scalars, these do the same to whole arrays as to each element.
_SHAPE_AGNOSTIC = (
    ops.PARAMETER,
    ops.CONSTANT,
    ops.TUPLE,
    ops.GET_TUPLE_ELEMENT,
    ops.COPY,
    ops.CALL,
    ops.FUSION,
)

# A call keeps its values in a list, after its arguments. A step has what computes the next value, the
# positions of its operands, and the positions of the values that nothing reads afterwards.
Step = tuple[Callable[..., Value], Instruction, list[int], list[int]]
_SMALL_BYTES = 1024  # Letting go of such a value early costs more time than its memory is worth.


@standard_mode()
def evaluate(module: Module, *arguments: object) -> Value:
    """Run `module`. The result is nested as the root is, and shares memory with nothing."""
    shapes = [parameter.shape for parameter in module.entry.parameters]
    leaves = iter(check_arguments(shapes, arguments))
    try:
        with np.errstate(all="ignore"):
            result = Interpreter().call(module.entry, [nest(shape, leaves) for shape in shapes])
        return nest(module.entry.root.shape, (leaf.copy() for leaf in flatten(result)))
    except MemoryError as error:
        raise ExecutionError(f"the interpreter ran out of memory: {error}") from None


def evaluate_instruction(instruction: Instruction, operand_values: Sequence[Value]) -> Value:
    """Run one instruction. The result may be a view of an operand; a broadcast has zero strides."""
    with np.errstate(all="ignore"):
        return instruction.op.evaluate(Interpreter(), instruction, *operand_values)


class Interpreter:
    """The `Evaluator` of one run. Computations must not change while it lives."""

    def __init__(self) -> None:
        self._plans: dict[Computation, tuple[list[Step], int]] = {}
        self._takes_arrays: dict[Computation, bool] = {}

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng()

    @one_level_deeper
    def call(self, computation: Computation, arguments: Sequence[Value]) -> Value:
        if computation not in self._plans:
            self._plans[computation] = _plan(computation)
        steps, root = self._plans[computation]
        values = list(arguments)
        for compute, instruction, operands, expired in steps:
            # On scalars, making a list of the operands costs as much as the operation.
            if len(operands) == 1:
                values.append(compute(self, instruction, values[operands[0]]))
            elif len(operands) == 2:
                values.append(compute(self, instruction, values[operands[0]], values[operands[1]]))
            else:
                values.append(compute(self, instruction, *[values[operand] for operand in operands]))
            for position in expired:
                values[position] = ()
        return values[root]

    def map(self, computation: Computation, arrays: Sequence[Array]) -> list[Array]:
        dims = np.broadcast_shapes(*(array.shape for array in arrays))
        if self._is_elementwise(computation):
            results = flatten(self.call(computation, arrays))
            return [result if result.shape == dims else np.broadcast_to(result, dims) for result in results]
        arrays = [np.broadcast_to(array, dims) for array in arrays]
        results = [np.empty(dims, leaf.dtype.numpy) for leaf in computation.root.shape.leaves]
        for index in np.ndindex(dims):
            elements = flatten(self.call(computation, [array[(*index, ...)] for array in arrays]))
            for result, element in zip(results, elements, strict=True):
                result[index] = element
        return results

    def _is_elementwise(self, computation: Computation) -> bool:
        if computation not in self._takes_arrays:
            self._takes_arrays[computation] = all(
                (instruction.op.is_elementwise or instruction.op in _SHAPE_AGNOSTIC)
                and not any(leaf.dims for leaf in instruction.shape.leaves)
                and all(map(self._is_elementwise, instruction.called))
                for instruction in computation.instructions
            )
        return self._takes_arrays[computation]


def _plan(computation: Computation) -> tuple[list[Step], int]:
    """What the root and the effects need, and the root's position. Effects keep their written order."""
    effects = [instruction for instruction in computation.instructions if instruction.has_effect]
    order = post_order([*effects, computation.root], lambda instruction: instruction.predecessors)
    order = [x for x in order if x.op is not ops.PARAMETER]
    positions = {x: position for position, x in enumerate([*computation.parameters, *order])}
    expired: dict[Instruction, list[int]] = {x: [] for x in order}
    for operand, last_user in {operand: x for x in order for operand in x.operands}.items():
        if operand is not computation.root and operand.shape.byte_size > _SMALL_BYTES:
            expired[last_user].append(positions[operand])
    steps = [(x.op.evaluate, x, [positions[operand] for operand in x.operands], expired[x]) for x in order]
    return steps, positions[computation.root]
