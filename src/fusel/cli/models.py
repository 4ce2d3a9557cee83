"""`fusel run` and `fusel cluster` on a TensorFlow model."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import click
import numpy as np

from fusel.cli import arrays
from fusel.errors import ArgumentError, ExecutionError
from fusel.hlo.dtype import Array, DType
from fusel.hlo.shape import Shape
from fusel.hlo.text.source import printable
from fusel.hlo.tolerance import mismatch
from fusel.tf import Session, load
from fusel.tf.clustering.clusterer import Clusterer
from fusel.tf.clustering.flags import NOTHING, environment_flags
from fusel.tf.clustering.marks import cluster_of
from fusel.tf.clustering.summary import summarize
from fusel.tf.feeds import Feed, choose_signature, find_tensor
from fusel.tf.loading.models import write_marked
from fusel.tf.model import Graph, Signature
from fusel.tf.session import DEFAULT_LEVEL, Request


def run_model(
    path: str,
    signature_name: str | None,
    fetches: Sequence[str],
    input_paths: Sequence[str],
    output: str | None,
    check: bool,
) -> None:
    graph = load(path)
    signature = choose_signature(graph, signature_name, fetches)
    feeds = (
        _bind(signature, arrays.read_inputs(input_paths)) if input_paths else _random_feeds(graph, signature)
    )
    results = _as_saved(Session(graph).run(signature.outputs, feeds))
    if output is not None:
        arrays.write_outputs(output, results)
    for name, array in results.items():
        click.echo(printable(f"{name}: {arrays.describe(array, with_values=output is None)}"))
    if check:
        for name, expected in _as_saved(Session(graph, NOTHING).run(signature.outputs, feeds)).items():
            if expected.dtype.kind == "S":
                difference = None if np.array_equal(results[name], expected) else "the strings differ"
            else:
                difference = mismatch(results[name], expected)
            if difference:
                raise ExecutionError(
                    f"the check against a run without clusters failed for {name}: {difference}"
                )
        click.echo("check: the results agree with those of a run without clusters")


def _bind(signature: Signature, inputs: list[arrays.Named]) -> dict[str, Array]:
    """By the keys of a .npz file, or in order for .npy files."""
    listed = ", ".join(signature.inputs) or "nothing"
    if not any(key for key, _ in inputs):
        if len(inputs) != len(signature.inputs):
            raise ArgumentError(f"the model takes {listed}, but --input gives {len(inputs)} arrays")
        return {tensor: array for tensor, (_, array) in zip(signature.inputs.values(), inputs, strict=True)}
    tensors = signature.inputs | {tensor: tensor for tensor in signature.inputs.values()}
    for key, _ in inputs:
        if key not in tensors:
            raise ArgumentError(f"--input gives '{key}', but the model takes {listed}")
    return {tensors[key]: array for key, array in inputs}


def _random_feeds(graph: Graph, signature: Signature) -> dict[str, Array]:
    generator, feeds = np.random.default_rng(0), {}
    for name, text in signature.inputs.items():
        tensor = find_tensor(graph, text)
        feed = Feed(graph.nodes[tensor.node], tensor.port)
        if feed.dims is None or feed.dtype is None or feed.dtype == object:
            raise ArgumentError(f"no random value can be made for '{name}'; give it with --input")
        dims = tuple(1 if size < 0 else size for size in feed.dims)
        feeds[text] = arrays.random_array(generator, Shape(DType.of(feed.dtype), dims))
    if feeds:
        click.echo("fusel: note: no --input was given, so the arguments are random, from seed 0", err=True)
    return feeds


def _as_saved(results: dict[str, Array]) -> dict[str, Array]:
    return {name: array.astype(bytes) if array.dtype == object else array for name, array in results.items()}


def whole_request(graph: Graph, signature_name: str | None, fetches: Sequence[str]) -> Request:
    """For the signature or the fetches, or else for every node."""
    signature = choose_signature(graph, signature_name, fetches, may_be_empty=True)
    targets = () if graph.signatures or fetches else graph.nodes
    wanted = [*signature.outputs.values(), *targets]
    return Request(graph, wanted, list(signature.inputs.values()), environment_flags(), DEFAULT_LEVEL)


def cluster_model(
    path: str, signature_name: str | None, fetches: Sequence[str], as_json: bool, output: str | None
) -> None:
    graph = load(path)
    details: dict[str, list[dict[str, str]]] = {"unclustered_nodes": [], "boundaries": []}
    if any(map(cluster_of, graph.nodes.values())):
        click.echo("fusel: note: the graph is already marked, so it is summarised as it is", err=True)
        marked, summary = list(graph.nodes.values()), summarize(graph.nodes.values())
    else:
        request = whole_request(graph, signature_name, fetches)
        marked = (
            request.clusterer.reached[0].annotated_nodes(request.clusterer.library)
            if output is not None
            else []
        )
        summary, details = request.summary, _details(request.clusterer)
    if output is not None:
        write_marked(graph, marked, output)
    if as_json:
        click.echo(json.dumps(summary.to_json() | details, indent=1))
    else:
        click.echo(printable(str(summary) + "".join(_explanation(**details))), nl=False)


def _details(clusterer: Clusterer) -> dict[str, Any]:
    nodes, boundaries = [], []
    for number, clustering in enumerate(clusterer.reached):
        function = {"function": clustering.function.name if number else ""}
        homes = {node.name: cluster.name for cluster in clustering.clusters for node in cluster.nodes}
        for name, reason in clustering.reasons.items():
            node = clustering.function.nodes[name]
            shown = str(node.inputs[0]) if node.op == "_Retval" else name
            nodes.append(function | {"name": shown, "op": node.op, "reason": reason})
        for boundary in clustering.boundaries():
            ends = {
                f"{end}_cluster": homes.get(getattr(boundary, end), "") for end in ("producer", "consumer")
            }
            boundaries.append(function | boundary._asdict() | ends)
    return {"unclustered_nodes": nodes, "boundaries": boundaries}


def _explanation(unclustered_nodes: list[dict[str, str]], boundaries: list[dict[str, str]]) -> Iterator[str]:
    def place(entry: dict[str, str]) -> str:
        return f" in {entry['function']}" if entry["function"] else ""

    by_reason = defaultdict(list)
    for node in unclustered_nodes:
        by_reason[node["reason"]].append(node)
    if by_reason:
        yield "\nUnclustered nodes, by reason:\n"
    for reason, nodes in by_reason.items():
        yield f"  {reason}\n"
        yield from (f"    {node['name']} ({node['op']}){place(node)}\n" for node in nodes)
    if boundaries:
        yield "\nBoundaries:\n"
    for edge in boundaries:
        ends = (
            f"{edge[end]} ({edge[f'{end}_cluster'] or 'unclustered'})" for end in ("producer", "consumer")
        )
        yield f"  {' -> '.join(ends)}{place(edge)}\n    {edge['reason']}\n"
