"""Builds TensorFlow graphs in memory, with no file and no TensorFlow, and unpacks the recorded models."""

import zipfile
from pathlib import Path

import numpy as np

from fusel.hlo.dtype import DType
from fusel.tf import Session
from fusel.tf.clustering.flags import parse_flags
from fusel.tf.dtypes import HostType
from fusel.tf.graph import FunctionRef, Node, parse_tensor
from fusel.tf.model import Graph
from fusel.tf.pruning import prune
from fusel.tf.session import Request

MODELS = Path(__file__).parents[1] / "tf" / "models"


def unpack(name, folder):
    with zipfile.ZipFile(MODELS / f"{name}.zip") as archive:
        archive.extractall(folder)
    return folder


class Sketch:
    """Tensors are names, and `^name` is a control input. A method returns the name of what it adds."""

    def __init__(self, library=None):
        self.nodes = {}
        self.library = {} if library is None else library

    def op(self, op, /, *inputs, name=None, device="", **attrs):
        name = name or f"{op}_{len(self.nodes)}"
        data = tuple(parse_tensor(text) for text in inputs if text[0] != "^")
        controls = tuple(text[1:] for text in inputs if text[0] == "^")
        self.nodes[name] = Node(name, op, data, controls, device, attrs)
        return name

    def input(self, name, dtype=DType.F32, **attrs):
        return self.op("Placeholder", name=name, dtype=dtype, **attrs)

    def const(self, value, *controls, dtype=None):
        array = np.array(value, dtype)
        array = array.astype(
            dtype or {"f": np.float32, "i": np.int32, "S": object}.get(array.dtype.kind, bool)
        )
        array.flags.writeable = False
        kind = HostType.STRING if array.dtype == object else DType.of(array.dtype)
        return self.op("Const", *controls, value=array, dtype=kind)

    def chain(self, x, length=4, name=None, **attrs):
        """Enough Tanh nodes for a cluster."""
        for number in range(length):
            x = self.op("Tanh", x, name=name if number == length - 1 else None, **attrs)
        return x

    def opaque(self, x, name=None):
        """An identity that cannot be compiled."""
        return self.op("CheckNumerics", x, name=name)

    def variable(self, name, shared_name=None):
        return self.op("VarHandleOp", name=name, dtype=DType.F32, shared_name=(shared_name or name).encode())

    def function(self, count, body, name=None, **attrs):
        """`body(sketch, *arguments)` gives the results. All its nodes run."""
        inner = Sketch(self.library)
        arguments = [inner.input(f"argument{number}") for number in range(count)]
        results = body(inner, *arguments)
        function = prune(
            inner.nodes, [*map(parse_tensor, arguments)], [*map(parse_tensor, results)], list(inner.nodes)
        )
        function.name, function.attrs = name or f"function_{len(self.library)}", attrs
        self.library[function.name] = function
        return FunctionRef(function.name)

    def v1_cond(self, predicate, x, if_true, if_false):
        switch = self.op("Switch", x, predicate)
        return self.op(
            "Merge", if_false(self.op("Identity", switch)), if_true(self.op("Identity", f"{switch}:1"))
        )

    def v1_loop(self, count, x, body, invariants=(), frame=None):
        """`x = body(x, *invariants)`, `count` times."""
        frame = (frame or f"frame_{len(self.nodes)}").encode()
        zero = self.op("Sub", count, count)
        limit, *inner = (
            self.op("Enter", y, frame_name=frame, is_constant=True) for y in (count, *invariants)
        )
        backs = [f"{frame.decode()}/next_{len(self.nodes)}_{number}" for number in range(2)]
        entered = [self.op("Enter", y, frame_name=frame) for y in (zero, x)]
        merges = [self.op("Merge", y, back) for y, back in zip(entered, backs, strict=True)]
        going = self.op("LoopCond", self.op("Less", merges[0], limit))
        switches = [self.op("Switch", merge, going) for merge in merges]
        i, y = (self.op("Identity", f"{switch}:1") for switch in switches)
        self.op("NextIteration", self.op("AddV2", i, self.const(1, f"^{i}")), name=backs[0])
        self.op("NextIteration", body(y, *inner), name=backs[1])
        return self.op("Exit", switches[1])

    def loop(self, count, x, body, invariants=()):
        """The same as a functional While, whose `body` is given a sketch first."""
        arity = 3 + len(invariants)
        test = self.function(arity, lambda g, i, n, *_: [g.op("Less", i, n)])
        step = self.function(
            arity, lambda g, i, n, y, *rest: [g.op("AddV2", i, g.const(1)), n, body(g, y, *rest), *rest]
        )
        return (
            self.op("While", self.op("Sub", count, count), count, x, *invariants, cond=test, body=step) + ":2"
        )

    @property
    def graph(self):
        return Graph(self.nodes, self.library)

    def session(self, jit_level=2):
        return Session(self.graph, jit_level)

    def clustering(self, flags="", jit_level=2):
        """Of the whole graph."""
        request = Request(self.graph, list(self.nodes), [], parse_flags(flags), jit_level)
        return request.clusterer.reached[0]

    def clusters(self, flags="", jit_level=2):
        return [{node.name for node in each.nodes} for each in self.clustering(flags, jit_level).clusters]

    def together(self, *names, flags="", jit_level=2):
        return any(cluster >= set(names) for cluster in self.clusters(flags, jit_level))
