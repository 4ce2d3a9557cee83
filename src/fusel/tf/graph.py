"""A TensorFlow graph as plain Python values, free of protobuf."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusel.forks import cached_property


class Tensor(NamedTuple):
    """One output of a node."""

    node: str
    port: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.port}"


@dataclass(frozen=True, slots=True)
class FunctionRef:
    """The value of a `func` attribute."""

    name: str
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Node:
    """One operation. It is never changed: `dataclasses.replace` makes another.

    An attribute is an int, float, bool, bytes, `dtypes.TensorType`, shape (a tuple with -1 for an unknown
    size, or None for an unknown rank), ndarray (read-only), `FunctionRef`, or a list of one of these.
    """

    name: str
    op: str
    inputs: tuple[Tensor, ...] = ()
    control_inputs: tuple[str, ...] = ()
    device: str = ""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    # The names at the far end of every data and control edge.
    predecessors: tuple[str, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.predecessors = (*[tensor.node for tensor in self.inputs], *self.control_inputs)

    def __str__(self) -> str:
        return f"node '{self.name}' ({self.op})"


@dataclass(eq=False)
class Function:
    """Something to run: a function of the library, a graph pruned to its fetches, or a cluster.

    Every node is needed and comes after its predecessors, but for the back edges of loops. `parameters` are
    its `_Arg` nodes and `results` its `_Retval` nodes.
    """

    name: str
    nodes: dict[str, Node]
    parameters: Sequence[Node]
    results: Sequence[Node]
    attrs: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def users(self) -> dict[str, list[Node]]:
        """The node at the far end of every data and control edge out of each node."""
        users: dict[str, list[Node]] = {name: [] for name in self.nodes}
        for node in self.nodes.values():
            for name in node.predecessors:
                users[name].append(node)
        return users

    def origin(self, tensor: Tensor) -> Tensor:
        """The same value before any `Identity`."""
        while True:
            node = self.nodes[tensor.node]
            port = 0 if node.op == "_Retval" else tensor.port
            if node.op not in ("Identity", "IdentityN", "_Retval") or port >= len(node.inputs):
                return tensor
            tensor = node.inputs[port]

    def keeps(self, number: int) -> bool:
        """Whether a loop's body returns that argument as it came."""
        if number >= min(len(self.results), len(self.parameters)):
            return False
        return self.origin(Tensor(self.results[number].name)).node == self.parameters[number].name


Library = Mapping[str, Function]


def argument_node(name: str, index: int) -> Node:
    return Node(name, "_Arg", attrs={"index": index})


def result_node(index: int, tensor: Tensor) -> Node:
    """No name in a file holds a colon, so this one is free."""
    return Node(f"result:{index}", "_Retval", (tensor,), attrs={"index": index})


def parse_tensor(text: str) -> Tensor:
    """`name` or `name:port`."""
    name, colon, port = text.rpartition(":")
    return Tensor(name, int(port)) if colon and port.isdecimal() and len(port) < 10 else Tensor(text)
