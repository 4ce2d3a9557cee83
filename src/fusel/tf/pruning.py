"""Cuts a function out of a graph: for a set of feeds and fetches, or for a cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusel.tf.graph import Function, Node, Tensor, argument_node, result_node
from fusel.tf.operations import ENTER, PLACEHOLDERS
from fusel.tf.ordering import needed_nodes


def prune(
    nodes: Mapping[str, Node], feeds: Sequence[Tensor], fetches: Sequence[Tensor], targets: Sequence[str]
) -> Function:
    """Feeds become `_Arg` nodes and fetches `_Retval` nodes; what neither they nor `targets` need is gone."""
    arguments = {tensor: argument_node(str(tensor), index) for index, tensor in enumerate(feeds)}
    fed = {tensor: Tensor(argument.name) for tensor, argument in arguments.items()}
    # To wait for a placeholder that is fed is to wait for its value.
    gone = {tensor.node: fed[tensor].node for tensor in feeds if nodes[tensor.node].op in PLACEHOLDERS}
    results = [result_node(index, fed.get(tensor, tensor)) for index, tensor in enumerate(fetches)]
    sources = {tensor.node for tensor in feeds}
    rewired = dict(nodes)
    for node in nodes.values() if feeds else ():
        if not sources.isdisjoint(node.predecessors):
            inputs = tuple(fed.get(tensor, tensor) for tensor in node.inputs)
            controls = tuple(gone.get(name, name) for name in node.control_inputs)
            rewired[node.name] = replace(node, inputs=inputs, control_inputs=controls)
    rewired.update((node.name, node) for node in (*arguments.values(), *results))
    roots = [*arguments.values(), *results, *(rewired[gone.get(name, name)] for name in targets)]
    return Function("main", needed_nodes(rewired, roots), list(arguments.values()), results)


def outline(
    name: str, function: Function, members: Sequence[Node], outputs: Sequence[Tensor]
) -> tuple[Function, list[Tensor], list[str]]:
    """The members as a function of their own, with the tensors that it takes and the nodes that it waits for.

    A constant outside is copied in, even from beyond a loop's Enter, so that the compiler sees its value. The
    original is still waited for if it may be dead.
    """
    inside = {node.name for node in members}
    renamed: dict[Tensor, Tensor] = {}
    inputs: list[Tensor] = []
    parameters: list[Node] = []
    waits: dict[str, None] = {}
    nodes: dict[str, Node] = {}
    for node in members:
        for tensor in node.inputs:
            if tensor.node in inside or tensor in renamed:
                continue
            if constant := _constant_behind(function, tensor):
                stand_in = Node(str(tensor), "Const", attrs=constant.attrs)
                if function.nodes[tensor.node].predecessors:
                    waits[tensor.node] = None
            else:
                stand_in = argument_node(str(tensor), len(inputs))
                inputs.append(tensor)
                parameters.append(stand_in)
            nodes[stand_in.name] = stand_in
            renamed[tensor] = Tensor(stand_in.name)
        waits.update((source, None) for source in node.control_inputs if source not in inside)
        nodes[node.name] = replace(
            node,
            inputs=tuple(renamed.get(tensor, tensor) for tensor in node.inputs),
            control_inputs=tuple(source for source in node.control_inputs if source in inside),
        )
    results = [replace(result_node(i, tensor), name=f"output::{i}") for i, tensor in enumerate(outputs)]
    nodes.update((result.name, result) for result in results)
    return Function(name, nodes, parameters, results), inputs, list(waits)


def _constant_behind(function: Function, tensor: Tensor) -> Node | None:
    while True:
        tensor = function.origin(tensor)
        node = function.nodes[tensor.node]
        if node.op not in ENTER or len(node.inputs) != 1:
            return node if node.op == "Const" and tensor.port == 0 else None
        tensor = node.inputs[0]
