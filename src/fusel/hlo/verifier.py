"""Checks that a module is well formed. After `verify`, all of this holds:

- No computation calls itself, and none has a cycle of operands and control edges.
- Operands, users and control edges mirror each other and stay within one computation.
- Parameters are numbered from 0 without gaps or repeats.
- Every instruction has the operands, attributes and callees of its opcode, and the shape that they imply.
"""

from collections.abc import Callable, Iterable, Sequence
from types import NoneType
from typing import TypeVar

from fusel.errors import VerifyError
from fusel.hlo import ops
from fusel.hlo.attributes import Loop
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.shape import Shape

Node = TypeVar("Node", Instruction, Computation)


def verify(module: Module) -> None:
    computations = module.computations()
    _check_acyclic(computations, Computation.callees, "computations call each other")
    for computation in computations:
        try:
            verify_structure(computation)
            for instruction in computation.instructions:
                verify_instruction(instruction)
        except VerifyError as error:
            raise VerifyError(f"in {computation.name}: {error}") from None
    verify_donations(module)


def verify_donations(module: Module) -> None:
    parameters = [leaf for x in module.entry.parameters for leaf in x.shape.leaves]
    results, claimed = module.entry.root.shape.leaves, set()
    for parameter, result in module.donations:
        if parameter not in range(len(parameters)):
            raise VerifyError(f"there is no argument {parameter} to donate")
        if result is None:
            continue
        if result in claimed:
            raise VerifyError(f"result {result} cannot share memory with two arguments")
        if result not in range(len(results)) or results[result].byte_size != parameters[parameter].byte_size:
            raise VerifyError(f"argument {parameter} cannot share memory with result {result}")
        claimed.add(result)


def verify_instruction(instruction: Instruction) -> None:
    """Check one instruction, given that its operands and callees are right."""
    op = instruction.op
    try:
        if op.arity is not None and len(instruction.operands) != op.arity:
            raise VerifyError(f"the number of operands must be {op.arity}, not {len(instruction.operands)}")
        is_noted_loop = op is ops.WHILE and isinstance(instruction.attrs, Loop)
        if not isinstance(instruction.attrs, op.attrs or NoneType) and not is_noted_loop:
            raise VerifyError(f"it cannot have the attributes {instruction.attrs}")
        if len(instruction.called) != len(op.calls) and not "".join(op.calls).endswith("_computations"):
            raise VerifyError(f"it must name {' and '.join(op.calls) or 'no computation'}")
        # A tuple that is passed on was checked where it was made.
        if isinstance(instruction.shape, Shape) or op is not ops.GET_TUPLE_ELEMENT:
            for leaf in instruction.shape.leaves:
                _check_array(leaf)
        inferred = op.infer(instruction)
        if inferred is not instruction.shape and inferred != instruction.shape:
            raise VerifyError(f"the result is {inferred}, but is declared as {instruction.shape}")
    except VerifyError as error:
        raise VerifyError(f"{op.name} {instruction.name}: {error}") from None


def _check_array(shape: Shape) -> None:
    if shape.dims and (min(shape.dims) < 0 or shape.dtype is DType.TOKEN):
        raise VerifyError(f"{shape} is not a valid shape")
    if shape.layout is not None and sorted(shape.layout) != list(range(shape.rank)):
        raise VerifyError(f"the layout of {shape} must list each of its axes once")


def verify_structure(computation: Computation) -> None:
    """Check the root, the parameters' numbers and the edges, but no types."""
    members = computation.instructions
    if getattr(computation, "root", None) not in members:
        raise VerifyError("the root is not one of its instructions")
    numbers = sorted(instruction.attrs.number for instruction in members if instruction.op is ops.PARAMETER)
    for expected, number in enumerate(numbers):
        if number != expected:
            fault = f"{expected} is missing" if number > expected else f"{number} is repeated or negative"
            raise VerifyError(f"parameters must be numbered from 0, but {fault}")
    uses = 0
    for instruction in members:
        for operand in instruction.operands:
            if operand not in members or instruction not in operand.users:
                raise VerifyError(
                    f"{instruction.name} uses {operand.name}, which is elsewhere or does not list it"
                )
        uses += len(set(instruction.operands)) - len(instruction.users)
        for before in instruction.control_predecessors:
            if before not in members or instruction not in before.control_successors:
                raise VerifyError(f"the control edge from {before.name} to {instruction.name} is broken")
        for after in instruction.control_successors:
            if after not in members or instruction not in after.control_predecessors:
                raise VerifyError(f"the control edge from {instruction.name} to {after.name} is broken")
    if uses:
        used, user = next(
            (x, user) for x in members for user in x.users if user not in members or x not in user.operands
        )
        raise VerifyError(f"{used.name} lists the user {user.name}, which is elsewhere or does not use it")
    _check_acyclic(computation.post_order(), lambda x: x.predecessors, "instructions depend on each other")


def _check_acyclic(order: Sequence[Node], predecessors: Callable[[Node], Iterable[Node]], fault: str) -> None:
    """In a depth-first post order, a node precedes one of its predecessors only if both lie on a cycle."""
    seen: set[Node] = set()
    for node in order:
        for predecessor in predecessors(node):
            if predecessor not in seen:
                raise VerifyError(f"{fault} in a cycle, through {node.name} and {predecessor.name}")
        seen.add(node)
