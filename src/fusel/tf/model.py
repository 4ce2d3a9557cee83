"""What `load` returns: a graph with its library, its entry points and its saved state."""

from dataclasses import dataclass, field

from fusel.hlo.dtype import Array
from fusel.tf.clustering.references import ref_related_nodes
from fusel.tf.graph import Library, Node


@dataclass(frozen=True)
class Signature:
    """An entry point of a SavedModel: the tensor that each named input and output stands for."""

    inputs: dict[str, str]
    outputs: dict[str, str]


@dataclass(eq=False)
class Graph:
    """A loaded model. Every edge leads to a node; nothing else is checked until a part of it is run."""

    nodes: dict[str, Node] = field(repr=False)
    library: Library = field(default_factory=dict, repr=False)
    path: str = ""
    signatures: dict[str, Signature] = field(default_factory=dict)
    # What a new session runs first, in order: the name of an operation and its feeds.
    initializers: list[tuple[str, dict[str, bytes]]] = field(default_factory=list, repr=False)
    # The tensors of the model's own checkpoint, under its prefix.
    checkpoints: dict[bytes, dict[str, Array]] = field(default_factory=dict, repr=False)

    def ref_related_nodes(self) -> set[str]:
        """The nodes that hold a ref variable, all that follow those, and all that any of these follow."""
        return ref_related_nodes(self.nodes, self.library)
