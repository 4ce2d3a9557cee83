"""Decodes nodes and the function library.

A function is decoded when it is first asked for, so one that is never run may hold anything.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from fusel.errors import FuselError, VerifyError
from fusel.tf.catalog import STATELESS, is_known, is_stateful, output_names
from fusel.tf.formats.attributes import decode_attributes
from fusel.tf.formats.schema import Message
from fusel.tf.graph import Function, Node, Tensor, argument_node, result_node
from fusel.tf.ordering import needed_nodes

Defaults = Mapping[str, dict[str, Any]]  # For each op, the attributes that the file leaves out.


def decode_nodes(
    messages: Iterable[Message],
    defaults: Defaults,
    tensor: Callable[[str], Tensor],
    given: Iterable[Node] = (),
) -> dict[str, Node]:
    """Nodes whose edges all lead to one of them, or to one of `given`."""
    nodes = {node.name: node for node in given}
    for message in messages:
        name, op, inputs = message.name, message.op, list(message.input)
        if name in nodes:
            raise VerifyError(f"two nodes are named '{name}'")
        if not name or not op or ":" in name:
            raise VerifyError(f"a node has the name '{name}' and the op '{op}'")
        try:
            attrs = decode_attributes(message.attr)
            data = tuple(tensor(text) for text in inputs if not text.startswith("^"))
        except FuselError as error:
            raise type(error)(f"node '{name}' ({op}): {error}") from None
        controls = tuple(text[1:] for text in inputs if text.startswith("^"))
        nodes[name] = Node(name, op, data, controls, message.device, defaults.get(op, {}) | attrs)
    for node in nodes.values():
        for name in node.predecessors:
            if name not in nodes:
                raise VerifyError(f"{node} takes '{name}', which is not in the graph")
    return nodes


class StoredLibrary(Mapping[str, Function]):
    def __init__(self, library: Message, defaults: Defaults) -> None:
        # As bytes, because a message would keep the whole file alive.
        self._stored = {
            each.signature.name: (type(each), each.SerializeToString()) for each in library.function
        }
        self._outputs = {
            each.signature.name: tuple(output.name for output in each.signature.output_arg)
            for each in library.function
        }
        self._defaults = defaults
        self._decoded: dict[str, Function] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> Function:
        if name not in self._decoded:
            kind, content = self._stored[name]
            try:
                self._decoded[name] = self._decode(kind.FromString(content))
            except FuselError as error:
                raise VerifyError(f"in the function '{name}': {error}") from None
        return self._decoded[name]

    def _decode(self, message: Message) -> Function:
        signature = message.signature
        stored = {node.name: node for node in message.node_def}

        def tensor(text: str) -> Tensor:
            match text.split(":"):
                case [name]:
                    return Tensor(name)
                case [name, index] if index.isdecimal():
                    return Tensor(name, int(index))
                case [name, output, index] if index.isdecimal():
                    return Tensor(name, self._first_port(stored.get(name), output) + int(index))
                case [name, output]:
                    return Tensor(name, self._first_port(stored.get(name), output))
            raise VerifyError(f"'{text}' does not name a tensor")

        parameters = [argument_node(each.name, index) for index, each in enumerate(signature.input_arg)]
        nodes = decode_nodes(message.node_def, self._defaults, tensor, parameters)
        if not signature.is_stateful:
            nodes = {
                name: node if is_known(node.op) else replace(node, attrs={**node.attrs, STATELESS: True})
                for name, node in nodes.items()
            }
        results = [
            result_node(index, tensor(message.ret.get(output.name, "")))
            for index, output in enumerate(signature.output_arg)
        ]
        for name in [*(result.inputs[0].node for result in results), *message.control_ret.values()]:
            if name not in nodes:
                raise VerifyError(f"it returns '{name}', which is not one of its nodes")
        must_run = set(message.control_ret.values())
        effects = [node for node in nodes.values() if node.name in must_run or is_stateful(node)]
        ordered = needed_nodes(nodes, [*parameters, *effects, *results])
        return Function(signature.name, ordered, parameters, results, decode_attributes(message.attr))

    def _first_port(self, node: Message | None, output: str) -> int:
        if node is None:
            return 0
        port, names = 0, self._outputs.get(node.op) or output_names(node.op) or (output,)
        for name, _, counter in (each.partition("*") for each in names):
            if name == output:
                return port
            count = decode_attributes(node.attr).get(counter, 0) if counter else 1
            port += count if isinstance(count, int) else len(count)
        raise VerifyError(f"{node.op} has no output '{output}', only {', '.join(names)}")
