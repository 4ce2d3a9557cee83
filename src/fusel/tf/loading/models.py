"""Loads a GraphDef or a SavedModel, and writes a GraphDef with its clusters marked."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from fusel.compiler.store.files import writing
from fusel.errors import ArgumentError, FuselError, ParseError, UnsupportedError
from fusel.hlo import limits
from fusel.hlo.text.lookalikes import is_text_model
from fusel.tf.catalog import STATELESS, is_known
from fusel.tf.clustering.marks import MARKS
from fusel.tf.formats.attributes import decode_attributes
from fusel.tf.formats.checkpoint import read_checkpoint
from fusel.tf.formats.schema import SPEC_CLASSES, Message, new_message
from fusel.tf.graph import Node, Tensor, parse_tensor
from fusel.tf.loading.functions import StoredLibrary, decode_nodes
from fusel.tf.model import Graph, Signature
from fusel.tf.ordering import needed_nodes

_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_KERAS_MAGIC = (b"PK\x03\x04", b"\x89HDF\r\n\x1a\n")
_LAST_WITHOUT_SCALARS = 21  # Up to this version of GraphDef, a placeholder's empty shape means any.
_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")


def load(path: str | os.PathLike[str]) -> Graph:
    """Read a GraphDef (`.pb`, `.pbtxt`), or a SavedModel folder with its variables and signatures."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"expected a path, not {type(path).__name__}")
    file = _model_file(Path(os.fsdecode(path)))
    meta = _read_meta_graph(file)
    try:
        defaults = {
            op.name: decode_attributes({attr.name: attr.default_value for attr in op.attr})
            | ({} if op.is_stateful or is_known(op.name) else {STATELESS: True})
            for op in meta.meta_info_def.stripped_op_list.op
        }
        nodes = decode_nodes(meta.graph_def.node, defaults, parse_tensor)
    except FuselError as error:
        raise type(error)(f"{file}: {error}") from None
    if meta.graph_def.versions.producer <= _LAST_WITHOUT_SCALARS:
        for name, node in nodes.items():
            if node.op == "Placeholder" and node.attrs.get("shape") == ():
                nodes[name] = replace(node, attrs={**node.attrs, "shape": None})
    graph = Graph(nodes, StoredLibrary(meta.graph_def.library, defaults), str(file))
    for name, signature in sorted(meta.signature_def.items()):
        if not name.startswith("__"):
            ports = (signature.inputs, signature.outputs)
            graph.signatures[name] = Signature(
                *(dict(part for key in sorted(each) for part in _parts(key, each[key])) for each in ports)
            )
    _add_initializers(graph, meta, file.parent)
    return graph


def _parts(key: str, tensor: Message) -> Iterator[tuple[str, str]]:
    """The dense tensors behind an input or output of a signature, each with its own key."""
    match tensor.WhichOneof("value"):
        case "coo_sparse":
            for part in ("indices", "values", "dense_shape"):
                yield f"{key}/{part}", getattr(tensor.coo_sparse, f"{part}_tensor_name")
        case "composite_tensor":
            components = tensor.composite_tensor.components
            names = [str(number) for number in range(len(components))]
            if tensor.composite_tensor.type_spec.type_spec_class == SPEC_CLASSES.index("RAGGED_TENSOR_SPEC"):
                names = ["values", *(f"row_splits_{name}" for name in names[:-1])]
            for name, component in zip(names, components, strict=True):
                yield from _parts(f"{key}/{name}", component)
        case _:
            yield key, tensor.name


def _model_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in _SAVED_MODEL_FILES:
        if (path / name).exists():
            return path / name
    raise ArgumentError(f"{path} is not a SavedModel: it holds no saved_model.pb")


def _read_meta_graph(file: Path) -> Message:
    """A bare GraphDef comes wrapped in a MetaGraphDef that has nothing else."""
    try:
        limits.check_file_size(file.stat().st_size)
        content = file.read_bytes()
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read {file}: {getattr(error, 'strerror', error)}") from None
    if content.startswith(_KERAS_MAGIC):
        raise UnsupportedError(
            f"{file} is a Keras archive, which holds layers and no graph. Export a SavedModel from it: "
            f"keras.models.load_model({file.name!r}).export('folder')"
        )
    if content[4:8] == b"TFL3":
        raise UnsupportedError(
            f"{file} is a TensorFlow Lite model; give the SavedModel that it was made from"
        )
    if file.name not in _SAVED_MODEL_FILES:
        meta = new_message("MetaGraphDef")
        _parse(file, content, meta.graph_def, "GraphDef")
        if not meta.graph_def.node:
            raise ParseError(f"{file} holds no nodes: it is empty or is not a GraphDef")
        return meta
    model = new_message("SavedModel")
    _parse(file, content, model, "SavedModel")
    if not model.meta_graphs:
        raise ParseError(f"{file} holds no graph: it is empty or truncated; copy or save the model again")
    return min(model.meta_graphs, key=lambda meta: list(meta.meta_info_def.tags) != ["serve"])


def _parse(file: Path, content: bytes, message: Message, kind: str) -> None:
    from google.protobuf import text_format
    from google.protobuf.message import DecodeError

    try:
        if not is_text_model(content):
            try:
                message.ParseFromString(content)
                return
            except DecodeError:
                if file.suffix.lower() != ".pbtxt":  # Else the parser of text has more to say.
                    raise ParseError(
                        f"{file} is truncated, damaged or not a {kind}; copy or save the model again"
                    ) from None
        text = re.sub(r"\r\n?", "\n", content.decode(json.detect_encoding(content), "replace"))
        text_format.Parse(text, message, allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise ParseError(f"{file} is not a {kind} in text form: {str(error)[:300]}") from None


def _add_initializers(graph: Graph, meta: Message, folder: Path) -> None:
    assets = {
        asset.tensor_info.name: os.fsencode(folder.absolute() / "assets" / os.path.basename(asset.filename))
        for asset in meta.asset_file_def
    }
    prefix = folder.absolute() / "variables" / "variables"
    has_variables = any(node.op in ("VarHandleOp", "VariableV2", "Variable") for node in graph.nodes.values())
    # A mutable table is saved as a variable is.
    if meta.saver_def.restore_op_name and (has_variables or prefix.with_suffix(".index").exists()):
        graph.checkpoints[os.fsencode(prefix)] = read_checkpoint(str(prefix))
        feeds = assets | {meta.saver_def.filename_tensor_name: os.fsencode(prefix)}
        graph.initializers.append((meta.saver_def.restore_op_name, feeds))
        _restore_originals(graph, parse_tensor(meta.saver_def.restore_op_name).node)
    if _INIT_SIGNATURE in meta.signature_def:
        names = [output.name for output in meta.signature_def[_INIT_SIGNATURE].outputs.values()]
    else:
        names = [name for key in _INIT_COLLECTIONS for name in meta.collection_def[key].node_list.value]
    graph.initializers += [(parse_tensor(name).node, assets) for name in names if name]


def _restore_originals(graph: Graph, restore: str) -> None:
    """Where `tf.saved_model.save` met a variable of Keras 3, it restores a copy that the model never reads.

    The copy's initialiser names the original, which is then given the copy's value.
    """
    nodes, writes = graph.nodes, []
    restored = needed_nodes(nodes, [nodes[restore]]) if restore in nodes else {}
    for node in list(nodes.values()):
        if node.op == "AssignVariableOp" and len(node.inputs) == 2 and node.inputs[0].node in restored:
            copy, source = node.inputs[0], nodes[node.inputs[1].node]
            if source.op == "ReadVariableOp" and source.inputs and source.inputs[0].node not in restored:
                # No name in a file holds a colon, so these are free.
                read = Node(f"{node.name}:read", source.op, (copy,))
                write = Node(f"{node.name}:restore", node.op, (source.inputs[0], Tensor(read.name)))
                nodes.update({read.name: read, write.name: write})
                writes.append(write.name)
    if writes:
        nodes[f"{restore}:originals"] = Node(f"{restore}:originals", "NoOp", control_inputs=tuple(writes))
        graph.initializers.append((f"{restore}:originals", {}))


def write_marked(graph: Graph, marked: Iterable[Node], path: str) -> None:
    """Write the graph as it was loaded, with the marks of these nodes and no others; `.pbtxt` gives text."""
    from google.protobuf import text_format

    graph_def = _read_meta_graph(Path(graph.path)).graph_def
    attributes = {node.name: node.attrs for node in marked}
    for node in graph_def.node:
        for name in MARKS:
            node.attr.pop(name, None)
            match attributes.get(node.name, {}).get(name):
                case bytes(text):
                    node.attr[name].s = text
                case bool(flag):
                    node.attr[name].b = flag
                case list(texts):
                    node.attr[name].list.s.extend(texts)
    if path.lower().endswith(".pbtxt"):
        content = text_format.MessageToString(graph_def).encode()
    else:
        content = graph_def.SerializeToString(deterministic=True)
    with writing(path) as file:
        file.write(content)
