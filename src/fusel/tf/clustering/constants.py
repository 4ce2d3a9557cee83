"""Which values must be known at compile time, because they decide a shape.

The need spreads backwards along data edges and into callees, and stops at ops that read only a shape. The
callees must be known to be finite and well formed.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from fusel.hlo.dtype import DType
from fusel.hlo.module import post_order
from fusel.hlo.ops.checks import FLOATS, INTEGERS
from fusel.tf import operations
from fusel.tf.catalog import FUNCTIONAL, is_stateful
from fusel.tf.clustering.marks import MUST_COMPILE, marked_constant_inputs
from fusel.tf.graph import Function, Library, Node, Tensor
from fusel.tf.lowerings import LOWERINGS
from fusel.tf.lowerings.slicing import bounded_entries

# From a node, whether its value is needed, and the nodes that are compiled with it.
Rule = Callable[[Node, bool, Mapping[str, Node]], bool]
_SIZE_ARITHMETIC = operations.FORWARDING | operations.named(
    "Add AddV2 ConcatV2 FloorDiv Maximum Minimum Mul Pack Sub"
)


@dataclass
class Needs:
    ports: dict[str, set[int]] = field(default_factory=dict)  # The needed outputs of each node.
    lasts: dict[str, set[int]] = field(default_factory=dict)  # Those of which the last element is needed.
    obstacles: dict[str, str] = field(default_factory=dict)  # The nodes that cannot deliver, and why.

    def parameters_of(self, function: Function) -> list[int]:
        return [number for number, node in enumerate(function.parameters) if node.name in self.ports]

    def lasts_of(self, function: Function) -> list[int]:
        return [number for number, node in enumerate(function.parameters) if node.name in self.lasts]


def constant_inputs(node: Node) -> Sequence[int]:
    """The inputs that the op itself needs as values."""
    if node.op in operations.COMPILED_LIST_OPS:
        return [number for number in operations.COMPILED_LIST_OPS[node.op] if number < len(node.inputs)]
    if node.op not in LOWERINGS:
        return ()
    return (*LOWERINGS[node.op].constant_inputs(node, len(node.inputs)), *marked_constant_inputs(node))


class ConstantAnalysis:
    def __init__(self, library: Library, is_obstacle: Rule | None = None) -> None:
        """The rule names further obstacles."""
        self._library = library
        self._is_obstacle = is_obstacle
        self._needs: dict[tuple[Function, frozenset[int]], Needs] = {}

    def of_function(self, function: Function, results: Collection[int] = ()) -> Needs:
        """What a function needs when it is compiled whole, and these of its results are needed too."""
        key = function, frozenset(results)
        if key not in self._needs:
            wanted = [result.name for number, result in enumerate(function.results) if number in results]
            self._needs[key] = self.of_nodes(
                list(function.nodes.values()), wanted, bool(function.attrs.get(MUST_COMPILE))
            )
        return self._needs[key]

    def of_nodes(self, nodes: Sequence[Node], wanted: Iterable[str] = (), is_whole: bool = False) -> Needs:
        """What these nodes, in the order of their function, need when they are compiled.

        A node that computes segment ids from data is an obstacle, unless they have to stay whole. Outside, it
        leaves only the last id in the signature; inside, it would put all that data there.
        """
        needs, named = Needs({name: {0} for name in wanted}), dict[str, Node]()
        is_plain = cache(self._needs_nothing)
        for node in reversed(nodes):
            is_wanted = node.name in needs.ports or node.name in needs.lasts
            if not is_wanted and is_plain(node.op) and not marked_constant_inputs(node):
                continue
            named = named or {each.name: each for each in nodes}
            ports, lasts = needs.ports.get(node.name, set()), self._needed_lasts(node)
            if node.name in needs.lasts and not ports and node.inputs:
                if node.op in ("Cast", "Identity") and node.attrs.get("SrcT", DType.S32) in INTEGERS:
                    lasts = [0]
                elif is_whole or not _is_fed(node, named):
                    ports = needs.ports[node.name] = needs.lasts[node.name]
                else:
                    needs.obstacles[node.name] = "it gives segment ids, the last of which decides a shape"
                    continue
            numbers = self._needed_inputs(node, ports)
            if self._is_obstacle and node.op in LOWERINGS and self._is_obstacle(node, bool(ports), named):
                numbers = "no one program would serve its changing shapes"
            if isinstance(numbers, str):
                needs.obstacles[node.name] = numbers
                continue
            for number in numbers:
                for tensor in [node.inputs[number]] if ports else _deciding(node, number, named):
                    needs.ports.setdefault(tensor.node, set()).add(tensor.port)
            for tensor in (node.inputs[number] for number in lasts):
                needs.lasts.setdefault(tensor.node, set()).add(tensor.port)
        return needs

    def _needs_nothing(self, op: str) -> bool:
        """Whether a node of this op can be passed over, unless its own value is needed."""
        lowering = LOWERINGS.get(op)
        if lowering is None or op in self._library or self._is_obstacle:
            return False
        return not lowering.constants and lowering.counted_by is None

    def _needed_lasts(self, node: Node) -> list[int]:
        if node.op in operations.CALL or node.op in self._library:
            [function] = operations.callees(node, self._library)
            return self.of_function(function).lasts_of(function)
        number = LOWERINGS[node.op].counted_by if node.op in LOWERINGS else None
        return [number] if number is not None and number < len(node.inputs) else []

    def _needed_inputs(self, node: Node, ports: Collection[int]) -> Iterable[int] | str:
        if operations.is_caller(node, self._library):
            return self._needed_by_callees(node, ports)
        if (
            not ports
            or node.op == "TensorListLength"
            or (node.op in LOWERINGS and LOWERINGS[node.op].consumes_shapes)
        ):
            return constant_inputs(node)
        if is_stateful(node):
            return "it is stateful, and its value decides a shape"
        if node.op == "IdentityN":
            return [port for port in ports if port < len(node.inputs)]
        return range(len(node.inputs))

    def _needed_by_callees(self, node: Node, ports: Collection[int]) -> Iterable[int] | str:
        functions, first = operations.callees(node, self._library), operations.first_passed(node)
        is_loop = node.op in operations.WHILE
        numbers = set(ports) if is_loop else set(range(first) if ports else ())
        for function in functions:
            needs = self.of_function(function, () if is_loop else ports)
            for name, obstacle in needs.obstacles.items():
                return f"in '{function.name}', {function.nodes[name]}: {obstacle}"
            numbers.update(first + number for number in needs.parameters_of(function))
            if node.op in FUNCTIONAL - operations.CALL:
                numbers.update(first + number for number in needs.lasts_of(function))
        for number in sorted(numbers) if is_loop else ():
            if not functions[1].keeps(number):
                return f"loop variable {number} changes, and decides a shape"
        return numbers


def makes_size_of_data(node: Node, is_needed: bool, named: Mapping[str, Node]) -> bool:
    """A program for a range of sizes can follow only arithmetic on a few integers."""
    if not is_needed or node.op in _SIZE_ARITHMETIC or not node.inputs:
        return False
    return node.attrs.get("SrcT") in FLOATS if node.op == "Cast" else _is_fed(node, named)


def may_defeat_padding(node: Node, is_needed: bool, named: Mapping[str, Node]) -> bool:
    is_fractional = node.op == "Range" and node.attrs.get("Tidx") in FLOATS
    return node.op in operations.UNPADDED or is_fractional or makes_size_of_data(node, is_needed, named)


def _is_fed(node: Node, named: Mapping[str, Node]) -> bool:
    """Whether its value follows from more than constants and shapes."""

    def sources(name: str) -> list[str]:
        is_end = name not in named or named[name].op in operations.SHAPE_CONSUMERS
        return [] if is_end else [tensor.node for tensor in named[name].inputs]

    return any(name not in named or named[name].op == "_Arg" for name in post_order([node.name], sources))


def _deciding(node: Node, number: int, named: Mapping[str, Node]) -> Sequence[Tensor]:
    """What of a listed input truly decides a shape. Where a slice starts may not."""
    tensor = node.inputs[number]
    bounds = LOWERINGS[node.op].constants if "Slice" in node.op and node.op in LOWERINGS else None
    if not isinstance(bounds, tuple) or number not in bounds[-3:-1] or bounds[-1] >= len(node.inputs):
        return [tensor]
    last = named.get(node.inputs[bounds[-1]].node)  # The sizes, or the strides.
    value = last.attrs.get("value") if last and last.op == "Const" else None
    if not isinstance(value, np.ndarray) or marked_constant_inputs(node):
        return [tensor]
    if node.op == "Slice":
        return [tensor] * bool((value == -1).any())
    entries = bounded_entries(node.attrs, value.size, is_end=number == bounds[-2])
    source = named.get(tensor.node)
    if source and source.op == "Pack" and len(source.inputs) == value.size:
        return [source.inputs[entry] for entry in entries]
    return [tensor] * bool(entries)
