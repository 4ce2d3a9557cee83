"""Large constants as data: taken out of a module before it is compiled, and given to its code afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusel.errors import VerifyError
from fusel.hlo import ops
from fusel.hlo.attributes import Parameter, Weight
from fusel.hlo.dtype import Array
from fusel.hlo.module import Computation, Instruction, Module, post_order
from fusel.native.abi import ALIGNMENT
from fusel.runtime.executable import Executable
from fusel.runtime.image import Image

LARGE_ELEMENTS = 1024  # A constant with more is a weight.
# A module whose weights reach this is a model. Its small float arrays were learnt too.
_MODEL_BYTES = 256 << 10
_RUN_CALLEES = (ops.CALL, ops.WHILE, ops.CONDITIONAL, ops.FUSION)


@dataclass(frozen=True)
class Prologue:
    """A program for the host, whose results are the weights that are numbered after the module's own."""

    image: Image
    reads: tuple[Weight | Parameter, ...]
    guessed: tuple[int, ...] = ()  # The parameters among them that were only declared immutable.

    def run(
        self, weights: Sequence[Array], arguments: Sequence[Array] = (), threads: int | None = None
    ) -> Sequence[Array]:
        given = (weights[x.weight] if isinstance(x, Weight) else arguments[x.number] for x in self.reads)
        results: Sequence[Array] = Executable(self.image, threads)(*given)
        return results


@dataclass(frozen=True)
class Unbound:
    """All the code of a module, and none of its weights."""

    main: Image  # Or another backend's kind of image, which is never stored.
    prologue: Prologue | None = None

    @property
    def fixed_parameters(self) -> list[int]:
        """Those that the prologue reads."""
        return [x.number for x in self.prologue.reads if isinstance(x, Parameter)] if self.prologue else []

    def bind(
        self, weights: Sequence[Array], arguments: Sequence[Array] = (), threads: int | None = None
    ) -> Any:
        """An image to load. Of `arguments`, only those for the module's fixed parameters are read."""
        prepared = self.prologue.run(weights, arguments, threads) if self.prologue else ()
        interface, count = self.main.interface, len(weights)
        bound = (frozen(weights[n]) if n < count else prepared[n - count] for n in interface.weights)
        return replace(
            self.main, interface=replace(interface, constants=(*bound, *interface.constants), weights=())
        )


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


def frozen(value: Array) -> Array:
    """The array as code reads it, which is a copy unless it is dense already and nobody can write to it."""
    owner: Any = value
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    is_ready = not isinstance(owner, np.ndarray) and value.flags.c_contiguous and value.flags.aligned
    return value if is_ready else frozen_copy(value)


def frozen_copy(value: Array) -> Array:
    """Read-only, and aligned for any vector."""
    memory = np.empty(value.nbytes + ALIGNMENT, np.uint8)
    copy = np.ndarray(value.shape, value.dtype, memory, -memory.ctypes.data % ALIGNMENT)
    copy[...] = value
    memory.flags.writeable = copy.flags.writeable = False
    return copy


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
