"""Runs a case through its lowering. This is the one module of the package that needs fusel."""

import numpy as np

from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Module
from fusel.hlo.shape import Shape
from fusel.hlo.verifier import verify
from fusel.tf.graph import Node
from fusel.tf.lowerings import LOWERINGS
from fusel.tf.lowerings.randomness import initial_state


def attribute(value):
    """As the graph loader would give it."""
    if isinstance(value, list):
        return [attribute(element) for element in value]
    if isinstance(value, np.dtype):
        return DType.of(value)
    return value.encode() if isinstance(value, str) else value


def node_of(case):
    return Node(
        "scope/the_node", case.op, attrs={name: attribute(value) for name, value in case.attrs.items()}
    )


def module_of(case, constants=None):
    """The module, and its arguments: all inputs but those that the lowering lists as constants."""
    lowering, node, builder = LOWERINGS[case.op], node_of(case), Builder(Computation("main"))
    if constants is None:
        constants = lowering.constant_inputs(node, len(case.inputs))
    inputs, arguments = [], []
    for number, value in enumerate(case.inputs + [initial_state(node)] * lowering.draws):
        if number in constants:
            inputs.append(builder.constant(value))
        else:
            inputs.append(builder.parameter(len(arguments), Shape(DType.of(value.dtype), value.shape)))
            arguments.append(value)
    builder.computation.root = builder.pack(lowering.lower(builder, node, inputs))
    module = Module(case.op, builder.computation)
    verify(module)
    return module, arguments


def results_of(case, execute, constants=None):
    """What the recorder records, with `execute(module, *arguments)` in the place of TensorFlow."""
    lowering = LOWERINGS[case.op]
    module, arguments = module_of(case, constants)
    results, count = list(execute(module, *arguments)), lowering.output_count(node_of(case))
    assert len(results) == count + len(lowering.writes) + lowering.draws
    if lowering.draws:
        return results[:count] + list(execute(module, *arguments[:-1], results[-1]))[:count]
    variables = {n: case.inputs[n] for n in lowering.variables} | dict(
        zip(lowering.writes, results[count:], strict=True)
    )
    return results[:count] + list(variables.values())
