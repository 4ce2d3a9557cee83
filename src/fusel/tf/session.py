"""Runs parts of a graph, and keeps its variables between runs."""

import itertools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np

from fusel.collector import collector_paused
from fusel.errors import ArgumentError, ExecutionError, UnsupportedError
from fusel.forks import cached_property
from fusel.hlo.dtype import Array
from fusel.tf.clustering.clusterer import Clusterer
from fusel.tf.clustering.flags import LEVELS, NOTHING, Flags, environment_flags
from fusel.tf.clustering.summary import Summary, summarize
from fusel.tf.execution.planner import Planner
from fusel.tf.execution.unknown import Missing
from fusel.tf.feeds import Feed, find_tensor
from fusel.tf.graph import Tensor
from fusel.tf.loading.models import write_marked
from fusel.tf.model import Graph
from fusel.tf.pruning import prune
from fusel.tf.values import State, Variable

DEFAULT_LEVEL = 2
_dump_numbers = itertools.count()


class Request:
    """One set of feeds and fetches: the part of the graph that they need, clustered."""

    def __init__(self, graph: Graph, fetches: Sequence[str], feeds: Sequence[str], flags: Flags, level: int):
        fed = [find_tensor(graph, name) for name in feeds]
        for tensor, count in Counter(fed).items():
            if count > 1:
                raise ArgumentError(f"'{tensor}' is fed twice")
        self.feeds = [Feed(graph.nodes[tensor.node], tensor.port) for tensor in fed]
        self.is_target = [isinstance(name, str) and name in graph.nodes for name in fetches]
        targets = list(itertools.compress(fetches, self.is_target))
        self.fetched = [
            find_tensor(graph, name)
            for name, is_target in zip(fetches, self.is_target, strict=True)
            if not is_target
        ]
        with collector_paused():
            self.clusterer = Clusterer(
                prune(graph.nodes, fed, self.fetched, targets), graph.library, flags, level
            )
        self.main = self.clusterer.reached[0].function

    @cached_property
    def summary(self) -> Summary:
        return summarize(node for clustering in self.clusterer.reached for node in clustering.marked_nodes())

    @cached_property
    def is_fresh(self) -> list[bool]:
        """For each fetched tensor, whether a cluster makes it for this fetch alone: then it needs no copy."""
        homes = {
            node.name: cluster for cluster in self.clusterer.reached[0].clusters for node in cluster.nodes
        }
        uses = Counter[Tensor](
            tensor
            for node in self.main.nodes.values()
            for tensor in node.inputs
            if homes.get(tensor.node) is not homes.get(node.name)
        )
        return [
            (tensor := result.inputs[0]).node in homes and uses[tensor] == 1 for result in self.main.results
        ]


class Session:
    """`jit_level` is -1 to cluster nothing, 0 for only the nodes marked `_XlaCompile`, and 1 or 2 for all.

    `TF_XLA_FLAGS` is read when the session is made. A SavedModel's variables are restored then too.
    """

    def __init__(self, graph: Graph, jit_level: int = DEFAULT_LEVEL) -> None:
        if not isinstance(graph, Graph):
            raise ArgumentError(f"Session takes what fusel.tf.load returns, not {type(graph).__name__}")
        if not isinstance(jit_level, int) or jit_level not in LEVELS:
            raise ArgumentError(f"jit_level is {jit_level!r}, but must be -1, 0, 1 or 2")
        flags = environment_flags()
        self._graph = graph
        self._state = State(checkpoints=graph.checkpoints)
        self._prepared: dict[tuple[tuple[str, ...], tuple[str, ...]], tuple[Request, Planner]] = {}
        self._flags, self._level = Flags(), NOTHING  # What runs once is not worth compiling.
        self._is_starting = True
        for target, feeds in graph.initializers:
            self.run(target, feeds)
        for resource in self._state.resources.values():
            if isinstance(resource, Variable) and not resource.is_ref:
                resource.is_frozen = True
        self._prepared.clear()
        self._flags, self._level, self._is_starting = flags, jit_level, False
        self._latest: Request | None = None

    @overload
    def run(self, fetches: str, feed_dict: Mapping[str, Any] | None = None) -> Any: ...

    @overload
    def run(
        self, fetches: Mapping[str, str], feed_dict: Mapping[str, Any] | None = None
    ) -> dict[str, Any]: ...

    @overload
    def run(self, fetches: Sequence[str], feed_dict: Mapping[str, Any] | None = None) -> list[Any]: ...

    def run(self, fetches: Any, feed_dict: Mapping[str, Any] | None = None) -> Any:
        """Compute a name, or a list or dict of names. `node:0` gives an array; `node` is run, for None."""
        if isinstance(fetches, str):
            return self.run([fetches], feed_dict)[0]
        if isinstance(fetches, dict):
            return dict(zip(fetches, self.run(list(fetches.values()), feed_dict), strict=True))
        feed_dict = {} if feed_dict is None else feed_dict
        if not isinstance(fetches, list | tuple) or not isinstance(feed_dict, Mapping):
            raise ArgumentError(
                "run takes a name or a list or dict of names, and a dict from names to values"
            )
        key = tuple(fetches), tuple(feed_dict)
        for name in key[0]:
            if not isinstance(name, str):
                raise ArgumentError(f"a fetch must be a name such as 'y:0', not {type(name).__name__}")
        request, planner = self._prepared.get(key) or self._prepare(*key)
        self._latest = request
        arguments = [feed.convert(x) for feed, x in zip(request.feeds, feed_dict.values(), strict=True)]
        try:
            values = planner.plan(request.main).run(arguments)
        except RecursionError:
            raise ExecutionError("the model's functions call each other too deeply") from None
        except MemoryError as error:
            raise ExecutionError(f"out of memory. {error}".strip()) from None
        arrays = map(_hand_over, values, request.fetched, request.is_fresh)
        return [None if is_target else next(arrays) for is_target in request.is_target]

    def summary(self) -> Summary:
        """How the latest run was clustered: its graph, and the functions called by nodes outside clusters."""
        if self._latest is None:
            raise ArgumentError("there is no summary before the first run")
        return self._latest.summary

    def _prepare(self, fetches: tuple[str, ...], feeds: tuple[str, ...]) -> tuple[Request, Planner]:
        request = Request(self._graph, fetches, feeds, self._flags, self._level)
        if self._flags.clustering_debug:
            self._dump(request)
        prepared = self._prepared[fetches, feeds] = (
            request,
            Planner(request.clusterer, self._state, self._is_starting),
        )
        return prepared

    def _dump(self, request: Request) -> None:
        folder = os.environ.get("TF_DUMP_GRAPH_PREFIX")
        if not folder:
            raise ArgumentError("--tf_xla_clustering_debug needs a folder in TF_DUMP_GRAPH_PREFIX")
        suffix = "pb" if os.environ.get("TF_DUMP_GRAPH_FMT") == "BIN" else "pbtxt"
        nodes = request.clusterer.reached[0].annotated_nodes(request.clusterer.library)
        write_marked(
            self._graph, nodes, os.path.join(folder, f"mark_for_compilation_{next(_dump_numbers)}.{suffix}")
        )


def _hand_over(value: Any, tensor: Tensor, is_fresh: bool) -> Array:
    """The caller gets an array of its own."""
    if isinstance(value, Missing):
        raise UnsupportedError(value.reason)
    if not isinstance(value, np.ndarray):
        raise ArgumentError(f"'{tensor}' is a resource or a variant, which cannot be fetched")
    return value if is_fresh else value.copy()
