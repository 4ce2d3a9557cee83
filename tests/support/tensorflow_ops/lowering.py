"""Runs a case through its lowering. This is the one module of the package that needs fusel."""

from functools import cache
from itertools import product

import numpy as np
from support.tensorflow_graphs import Sketch

from fusel.errors import ExecutionError
from fusel.hlo.dtype import DType
from fusel.hlo.module import Module
from fusel.hlo.shape import Shape
from fusel.hlo.verifier import verify
from fusel.tf.dtypes import HostType
from fusel.tf.graph import FunctionRef, Node
from fusel.tf.lowerings import LOWERINGS
from fusel.tf.lowerings.randomness import initial_state
from fusel.tf.translation.nodes import inline
from fusel.tf.translation.scope import Scope


def attribute(value):
    """As the graph loader would give it."""
    if isinstance(value, list):
        return [attribute(element) for element in value]
    if isinstance(value, np.dtype):
        return HostType.STRING if value.kind == "O" else DType.of(value)
    if isinstance(value, dict):
        return FunctionRef(f"{value['function']} {value['count']}")
    return value.encode() if isinstance(value, str) else value


def tracer():
    """With the functions of scalars that cases name."""
    return Scope("main", _library(), [], inline)


@cache
def _library():
    g = Sketch()
    for op, count in product(("AddV2", "Greater", "GreaterEqual"), (2, 4)):
        g.function(count, lambda f, x, y, *_, op=op: [f.op(op, x, y)], f"{op} {count}")
    return g.library


def node_of(case):
    return Node(
        "scope/the_node", case.op, attrs={name: attribute(value) for name, value in case.attrs.items()}
    )


def module_of(case, constants=None):
    """The module, its arguments, which are all inputs but the constants, and the messages of its checks.

    Its first result says which checks failed.
    """
    lowering, node, builder = LOWERINGS[case.op], node_of(case), tracer()
    if constants is None:
        constants = (*lowering.constant_inputs(node, len(case.inputs)), lowering.counted_by)
    inputs, arguments = [], []
    for number, value in enumerate(case.inputs + [initial_state(node)] * lowering.draws):
        if number in constants:
            inputs.append(builder.constant(value))
        else:
            inputs.append(builder.parameter(len(arguments), Shape(DType.of(value.dtype), value.shape)))
            arguments.append(value)
    results, checks = lowering.lower(builder, node, inputs)
    builder.computation.root = builder.pack([builder.pack([check.failed for check in checks]), *results])
    module = Module(case.op, builder.computation)
    verify(module)
    return module, arguments, [check.message for check in checks]


def results_of(case, execute, constants=None):
    """What the recorder records, with `execute(module, *arguments)` in the place of TensorFlow."""
    lowering = LOWERINGS[case.op]
    module, arguments, messages = module_of(case, constants)
    (failed, *results), count = execute(module, *arguments), lowering.output_count(node_of(case))
    if any(failed):
        raise ExecutionError(f"{node_of(case)}: {messages[failed.index(True)]}")
    assert len(results) == count + len(lowering.writes) + lowering.draws
    if lowering.draws:
        return results[:count] + list(execute(module, *arguments[:-1], results[-1]))[1 : count + 1]
    variables = {n: case.inputs[n] for n in lowering.variables} | dict(
        zip(lowering.writes, results[count:], strict=True)
    )
    return results[:count] + list(variables.values())
