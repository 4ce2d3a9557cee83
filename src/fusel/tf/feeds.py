"""Finds tensors and signatures by the names that a user gives, and checks and converts what is fed."""

import difflib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusel.errors import ArgumentError
from fusel.hlo.dtype import Array, DType
from fusel.tf import operations
from fusel.tf.catalog import FUNCTIONAL, is_known, is_stateful
from fusel.tf.dtypes import HostType, RefType, numpy_type
from fusel.tf.graph import Function, Node, Tensor, parse_tensor
from fusel.tf.model import Graph, Signature
from fusel.tf.ordering import needed_nodes, output_frames
from fusel.tf.values import PartialDims, fits

_TYPE_ATTRIBUTES = ("dtype", "DstT", "out_type", "output_type", "Tout", "Tparams", "T")
_MOST_COMPARED = 5000  # Names searched for one like a misspelt one.


def find_tensor(graph: Graph, name: object) -> Tensor:
    if not isinstance(name, str):
        raise ArgumentError(f"a tensor is given by a name such as 'x:0', not by {type(name).__name__}")
    tensor = parse_tensor(name)
    if tensor.node not in graph.nodes:
        meanings = {
            key: each for s in graph.signatures.values() for key, each in (s.inputs | s.outputs).items()
        }
        near = [meanings[tensor.node]] if tensor.node in meanings else []
        near = near or difflib.get_close_matches(
            tensor.node, itertools.islice(graph.nodes, _MOST_COMPARED), 1
        )
        hint = f"; did you mean '{near[0]}'?" if near else ""
        raise ArgumentError(f"the graph has no node '{tensor.node}'{hint}")
    return tensor


def choose_signature(
    graph: Graph, name: str | None, fetches: Sequence[str], *, may_be_empty: bool = False
) -> Signature:
    """A SavedModel's signature, with `fetches` for its outputs if there are any.

    A GraphDef has none. It returns what no node uses, and takes the placeholders that this needs.
    """
    outputs = {text.removesuffix(":0"): str(find_tensor(graph, text)) for text in fetches}
    if graph.signatures or name is not None:
        if name is None:
            name = next(iter(graph.signatures)) if len(graph.signatures) == 1 else "serving_default"
        if name not in graph.signatures:
            listed = ", ".join(graph.signatures) or "none"
            raise ArgumentError(f"the model has no signature '{name}'; it has {listed}")
        return Signature(graph.signatures[name].inputs, outputs or graph.signatures[name].outputs)
    outputs = outputs or {node.name: f"{node.name}:0" for node in _unused_results(graph)}
    if not outputs and not may_be_empty:
        raise ArgumentError("the graph has no obvious outputs; name them with --fetch")
    needed = needed_nodes(graph.nodes, [graph.nodes[parse_tensor(text).node] for text in outputs.values()])
    taken = [
        n.name for n in graph.nodes.values() if n.name in needed and n.op in ("Placeholder", "PlaceholderV2")
    ]
    return Signature({each: f"{each}:0" for each in taken}, outputs)


def _unused_results(graph: Graph) -> list[Node]:
    """Without what changes state, and what only leads into or out of a v1 branch or loop."""
    used = {name for node in graph.nodes.values() for name in node.predecessors}
    frames = output_frames(Function("main", needed_nodes(graph.nodes, graph.nodes.values()), (), ()))

    def is_result(node: Node) -> bool:
        if not node.inputs or node.op in operations.ORDERING or node.op == "_Retval" or frames[node.name]:
            return False
        if is_known(node.op) and is_stateful(node) and node.op not in FUNCTIONAL:
            return False
        return all(graph.nodes[name].op not in operations.SWITCH for name in node.predecessors)

    return [node for node in graph.nodes.values() if node.name not in used and is_result(node)]


class Feed:
    """One fed tensor. A placeholder declares its type and shape; any other node only hints at its type."""

    def __init__(self, node: Node, port: int) -> None:
        self.name = f"{node.name}:{port}"
        self._is_declared = node.op in operations.PLACEHOLDERS or node.op == "_Arg"
        if port and self._is_declared:
            raise ArgumentError(f"{node} has no output {port}")
        if node.op in operations.REF_OUTPUTS and node.op not in ("Variable", "VariableV2"):
            raise ArgumentError(f"{node} gives a ref variable, and cannot be fed")
        kinds = (node.attrs.get(name) for name in _TYPE_ATTRIBUTES if not port)
        kind = next((kind for kind in kinds if isinstance(kind, DType | HostType | RefType)), None)
        if node.op == "VarHandleOp" or (isinstance(kind, HostType) and kind is not HostType.STRING):
            raise ArgumentError(f"'{self.name}' cannot be fed: only numbers and strings can")
        self.dtype = None if kind is None else numpy_type(kind)
        shape = node.attrs.get("shape") if self._is_declared else None
        self.dims: PartialDims = shape if isinstance(shape, tuple) else None

    def convert(self, value: Any) -> Array:
        """As TensorFlow does, but a value that the type cannot hold is refused."""
        array = (
            value if type(value) is np.ndarray and value.dtype == self.dtype != object else self._cast(value)
        )
        if not fits(self.dims, array.shape):
            raise ArgumentError(
                f"'{self.name}' has the shape {list(self.dims or ())}, not {list(array.shape)}"
            )
        return array

    def _cast(self, value: Any) -> Array:
        try:
            array = np.asarray(value, object if self.dtype == object else None)
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"what is fed to '{self.name}' is not an array: {error}") from None
        is_text = array.dtype.kind in "OSU"
        if is_text and self.dtype in (None, object) and all(isinstance(s, bytes | str) for s in array.flat):
            strings = [s.encode() if isinstance(s, str) else bytes(s) for s in array.flat]
            return np.array(strings, object).reshape(array.shape)
        wanted = array.dtype.newbyteorder("=") if self.dtype is None else self.dtype
        if array.dtype == bool and not self._is_declared:  # A comparison's T is the type of its inputs.
            return array
        if not is_text and wanted.kind != "O" and array.dtype.kind not in "mM" and array.dtype.names is None:
            dtype = DType.of(wanted)
            if array.dtype.kind != "c" or dtype.is_complex:
                with np.errstate(all="ignore"):
                    cast = array.astype(wanted)
                if dtype.is_float or dtype.is_complex or (cast == array).all():
                    return cast
        held = "strings" if wanted.kind == "O" else wanted
        raise ArgumentError(
            f"'{self.name}' holds {held}, which cannot represent the {array.dtype} that is fed"
        )
