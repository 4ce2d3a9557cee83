"""What the table knows about a TensorFlow op, and how one node becomes HLO.

A lowering is a pure function of arrays with static shapes. Where an input decides a shape, its value is
found by `constant_value`, which interprets the instructions that the input depends on. So whoever wants an
input known at compile time emits it, or what it is computed from, as a constant.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusel.errors import FuselError, VerifyError
from fusel.forks import cached_property
from fusel.hlo import limits
from fusel.hlo.build.operand import Operand
from fusel.hlo.module import Instruction
from fusel.tf.graph import Node
from fusel.tf.lowerings.site import Check, Site, Tracer


@dataclass(frozen=True, eq=False)
class Lowering:
    """One op. Inputs are numbered as the node's data inputs are; a negative number counts from the end."""

    # build(site, *inputs) gives the outputs, and then the new value of each input in `writes`.
    build: Callable[..., Operand | Sequence[Operand]]
    # The inputs that are needed as values, or a function that picks them from the attributes.
    constants: Sequence[int] | Callable[[Mapping[str, Any]], Sequence[int]] = ()
    # The attributes that a graph may leave out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # The number of outputs; or the attribute that gives it, as a number or a list; or the outputs' names,
    # by which a function's nodes tell them apart.
    outputs: int | str | tuple[str, ...] = 1
    # The outputs are constants that follow from the inputs' shapes, as for Shape and Size.
    consumes_shapes: bool = False
    # The inputs that are handles of variables. The lowering is given the variables' current values.
    variables: tuple[int, ...] = ()
    # Those of `variables` that get a new value.
    writes: tuple[int, ...] = ()
    # A stateful random op. It takes the state of the node's generator as one more input and gives the next
    # state as one more result; `randomness.initial_state` makes the first.
    draws: bool = False
    # The input whose last element decides a shape, as the last of sorted segment ids does.
    counted_by: int | None = None

    def constant_inputs(self, node: Node, input_count: int) -> tuple[int, ...]:
        """Which of the node's data inputs have to be known at compile time."""
        chosen = self.constants
        numbers = chosen({**self.defaults, **node.attrs}) if callable(chosen) else chosen
        return tuple(number % input_count for number in numbers if -input_count <= number < input_count)

    def output_count(self, node: Node) -> int:
        if isinstance(self.outputs, int):
            return self.outputs
        if isinstance(self.outputs, tuple):
            return len(self.outputs)
        count = node.attrs.get(self.outputs, self.defaults.get(self.outputs))
        if not isinstance(count, int | list | tuple):
            raise VerifyError(f"node '{node.name}' ({node.op}): the attribute '{self.outputs}' is missing")
        return count if isinstance(count, int) else len(count)

    def lower(
        self, tracer: Tracer, node: Node, inputs: Sequence[Instruction]
    ) -> tuple[list[Instruction], list[Check]]:
        """Emit the node: its outputs, then the written variables' new values, then the generator's state.

        Every error names the node. It is a `NotConstantError` if a value that decides a shape is not known.
        """
        site = Site(tracer, {**self.defaults, **node.attrs})
        try:
            instructions = [x.instruction for x in self.apply(site, [Operand(site, x) for x in inputs])]
            for instruction in instructions:
                limits.check_dims(instruction.array.dims)
        except FuselError as error:
            raise type(error)(f"node '{node.name}' ({node.op}): {error}") from None
        return instructions, site.checks

    def apply(self, site: Site, inputs: Sequence[Operand]) -> Sequence[Operand]:
        least, is_variadic = self._arity
        if len(inputs) < least or (len(inputs) > least and not is_variadic):
            raise VerifyError(f"takes {'at least ' * is_variadic}{least} inputs, not {len(inputs)}")
        results = self.build(site, *inputs)
        return [results] if isinstance(results, Operand) else results

    @cached_property
    def _arity(self) -> tuple[int, bool]:
        """How many inputs `build` needs, and whether it takes more."""
        kinds = [parameter.kind for parameter in inspect.signature(self.build).parameters.values()]
        return kinds.count(
            inspect.Parameter.POSITIONAL_OR_KEYWORD
        ) - 1, inspect.Parameter.VAR_POSITIONAL in kinds
