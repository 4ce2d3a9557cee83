"""Translates a function node by node, with its calls inlined and its variables in program order."""

from collections.abc import Sequence

import numpy as np

from fusel.errors import FuselError, VerifyError
from fusel.hlo.module import Metadata
from fusel.tf import operations
from fusel.tf.graph import Function, Node
from fusel.tf.lowerings import LOWERINGS
from fusel.tf.translation.control import translate_case, translate_if, translate_while
from fusel.tf.translation.lists import LIST_RULES
from fusel.tf.translation.scope import Scope, Symbolic, as_array, as_handle


def inline(scope: Scope, function: Function, arguments: Sequence[Symbolic]) -> list[Symbolic]:
    """Every node must be one that the clusterer accepts, or have a lowering."""
    outputs = {node.name: [x] for node, x in zip(function.parameters, arguments, strict=True)}
    for node in function.nodes.values():
        if node.name in outputs:
            continue
        for name, port in node.inputs:
            if port >= len(outputs[name]):
                raise VerifyError(f"{function.nodes[name]} has no output {port}")
        scope.metadata = Metadata(op_name=node.name)
        outputs[node.name] = _translate(scope, node, [outputs[name][port] for name, port in node.inputs])
    return [outputs[result.name][0] for result in function.results]


def _translate(scope: Scope, node: Node, inputs: list[Symbolic]) -> list[Symbolic]:
    if node.op in operations.FORWARDING or node.op == "_Retval":
        return inputs
    if node.op in operations.ORDERING:
        return []
    if node.op in LOWERINGS:
        return _lower(scope, node, inputs)
    try:
        return _translate_structure(scope, node, inputs)
    except FuselError as error:
        raise type(error)(f"{node}: {error}") from None


def _lower(scope: Scope, node: Node, inputs: list[Symbolic]) -> list[Symbolic]:
    lowering = LOWERINGS[node.op]
    generator = (len(inputs) - 1,) if lowering.draws else ()  # Its state is a variable like any other.
    try:
        arrays = [
            scope.variables[as_handle(x)] if number in lowering.variables + generator else as_array(x)
            for number, x in enumerate(inputs)
        ]
    except VerifyError as error:
        raise VerifyError(f"{node}: {error}") from None
    results, checks = lowering.lower(scope, node, arrays)
    scope.record(node, checks)
    for number in reversed(lowering.writes + generator):
        scope.variables[as_handle(inputs[number])] = results.pop()
    return list(results)


def _translate_structure(scope: Scope, node: Node, inputs: list[Symbolic]) -> list[Symbolic]:
    if functions := operations.callees(node, scope.library):
        if node.op in operations.WHILE:
            return translate_while(scope, functions, *inputs)
        if node.op in operations.IF:
            return translate_if(scope, functions, *inputs)
        if node.op in operations.CASE:
            return translate_case(scope, functions, *inputs)
        return inline(scope, functions[0], inputs)
    match node.op, inputs:
        case "ReadVariableOp", [handle]:
            value = scope.variables[as_handle(handle)]
            if node.attrs.get("dtype", value.array.dtype) is not value.array.dtype:
                raise VerifyError(f"the variable holds {value.array.dtype}, not {node.attrs['dtype']}")
            return [value]
        case "AssignVariableOp", [handle, new]:
            old, new = scope.variables[as_handle(handle)].array, as_array(new)
            if old.dtype is not new.array.dtype or (node.attrs.get("validate_shape") and old != new.shape):
                raise VerifyError(f"the variable holds {old}, so it cannot be given {new.shape}")
            scope.variables[as_handle(handle)] = new
            return []
        case "VarIsInitializedOp", [_]:  # Arguments have no signature while one of their variables is not.
            return [scope.constant(np.array(True))]
    if node.op not in LIST_RULES or LIST_RULES[node.op][0] != len(inputs):
        raise VerifyError(f"it cannot take {len(inputs)} inputs")
    return [LIST_RULES[node.op][1](scope, node, *inputs)]
