"""Large constants as data: taken out of a module before it is compiled."""

from fusel.compiler.unbound import LARGE_ELEMENTS
from fusel.errors import VerifyError
from fusel.hlo import ops
from fusel.hlo.attributes import Literal, Weight
from fusel.hlo.module import Computation, Instruction, Module, post_order

# A module whose weights reach this is a model. Its small float arrays were learnt too.
_MODEL_BYTES = 256 << 10
_RUN_CALLEES = (ops.CALL, ops.WHILE, ops.CONDITIONAL, ops.FUSION)


def lift_weights(module: Module) -> None:
    """Turn constants into weights. Splats stay, since they take no room and make better code."""
    constants: list[Instruction] = []
    for computation in _running_computations(module):
        for x in computation.post_order():
            if x.op is ops.WEIGHT:
                _check_weight(module, x)
            elif x.op is ops.CONSTANT and x.attrs.value.size > 1 and x.attrs.splat is None:
                constants.append(x)
    large = {x for x in constants if x.array.element_count > LARGE_ELEMENTS}
    declared = (x for x in module.entry.parameters if x.attrs.number in module.fixed_parameters)
    byte_size = sum(x.shape.byte_size for x in (*large, *declared)) + sum(
        each.nbytes for each in module.weights
    )
    is_model = byte_size >= _MODEL_BYTES
    weights = list(module.weights)
    numbers: dict[object, int] = {}
    for x in constants:
        if x in large or (is_model and x.array.dtype.is_float):
            value = x.attrs.value
            memory = (value.ctypes.data, value.dtype, value.shape, value.strides)
            if memory not in numbers:
                numbers[memory] = len(weights)
                weights.append(value)
            x.op, x.attrs = ops.WEIGHT, Weight(numbers[memory])
    module.weights = tuple(weights)


def snapshot(module: Module) -> Module:
    """A copy with its weights lifted. The module's owner can change nothing else in it."""
    twin = module.clone()
    lift_weights(twin)
    for computation in twin.computations():
        for x in computation.instructions:
            if isinstance(x.attrs, Literal) and x.attrs.value.flags.writeable:
                x.attrs = Literal(x.attrs.value.copy())
    return twin


def _running_computations(module: Module) -> list[Computation]:
    """Without reducers and the like, which are inlined element by element."""
    everything = module.computations()
    applied = (
        callee
        for each in everything
        for x in each.instructions
        if x.op not in _RUN_CALLEES
        for callee in x.called
    )
    excluded = set(post_order(applied, Computation.callees))
    return [each for each in everything if each not in excluded]


def _check_weight(module: Module, x: Instruction) -> None:
    number, shape = x.attrs.weight, x.array
    value = module.weights[number] if 0 <= number < len(module.weights) else None
    if value is None or (value.dtype, value.shape) != (shape.dtype.numpy, shape.dims):
        raise VerifyError(f"{x.name} stands for weight {number}, but the module has no such {shape}")
