"""Which nodes could be compiled at all, looking into their callees, and why each other one could not."""

from dataclasses import dataclass
from functools import lru_cache

from fusel.errors import FuselError
from fusel.tf import catalog, operations
from fusel.tf.clustering import marks
from fusel.tf.clustering.constants import ConstantAnalysis, Rule
from fusel.tf.clustering.devices import parse_device
from fusel.tf.clustering.flags import NOTHING, Flags
from fusel.tf.dtypes import HostType, RefType
from fusel.tf.graph import Function, Library, Node
from fusel.tf.host.table import HOST_KERNELS
from fusel.tf.lowerings import LOWERINGS

_DEEPEST_CALL = 50
_LARGEST_CALLEE = 1_000_000  # In nodes, with its own calls inlined.
_SLOW_OR_INEXACT = ("Svd", "SelfAdjointEigV2", "Qr", "MatrixInverse", "MatrixSolve", "ResizeBilinearGrad")
_FREE = ("Const", "Identity", "_Arg", "_Retval")
_VARIABLE_EFFECTS = {  # Whether each reads and whether it writes.
    "ReadVariableOp": (True, False),
    "VarIsInitializedOp": (True, False),
    "AssignVariableOp": (False, True),
}


@dataclass(frozen=True, slots=True)
class Profile:
    """What clustering needs to know of a node or a function. For a caller it covers the callees."""

    refusal: str | None = None
    weight: int = 1  # The nodes that count towards the minimum size.
    reads: bool = False
    writes: bool = False
    has_control_flow: bool = False


_shared_profile = lru_cache(256)(Profile)


class Candidates:
    """Picks candidates under one set of flags; the fuel is shared by all the functions that it is shown."""

    def __init__(self, library: Library, flags: Flags, level: int, is_obstacle: Rule | None = None) -> None:
        self.constants = ConstantAnalysis(library)
        self._limits = ConstantAnalysis(library, is_obstacle) if is_obstacle else self.constants
        self._library = library
        self._flags = flags
        self._allowed_ops = flags.allowed_ops
        self.level = level
        self._fuel = flags.clustering_fuel
        self._functions: dict[Function, Profile] = {}
        self._calling: list[Function] = []

    def select(self, function: Function) -> tuple[list[Profile], dict[str, str]]:
        """The nodes' profiles in their order, and the reason for each that is no candidate."""
        profiles = list(map(self._profile, function.nodes.values()))
        reasons = {
            node.name: reason
            for node, profile in zip(function.nodes.values(), profiles, strict=True)
            if (reason := profile.refusal or self._refusal_in_place(function, node))
        }
        reasons |= self._limits.of_nodes(
            [n for n in function.nodes.values() if n.name not in reasons]
        ).obstacles
        for name in function.nodes:
            if name not in reasons:
                self._fuel -= 1
                if self._fuel < 0:
                    reasons[name] = "--tf_xla_clustering_fuel is spent"
        _keep_lists_together(function, reasons)
        return profiles, reasons

    def accepts(self, node: Node) -> bool:
        """Whether a node that is in no function yet would be picked unasked."""
        if not self.is_automatic(node) or self._profile(node).refusal:
            return False
        return not self.constants.of_nodes([node]).obstacles

    def demands(self, node: Node, attribute: str) -> bool | None:
        """The value of a flag such as `_XlaCompile` on the node, or else on the function that it calls."""
        value = node.attrs.get(attribute)
        if value is None and (node.op in operations.CALL or node.op in self._library):
            value = operations.callees(node, self._library)[0].attrs.get(attribute)
        return value if isinstance(value, bool) else None

    def is_requested(self, node: Node) -> bool:
        return bool(self.demands(node, marks.COMPILE) or self.demands(node, marks.MUST_COMPILE))

    def is_automatic(self, node: Node) -> bool:
        """Whether the global level is on, and reaches this node."""
        if self.level <= 0 or self._flags.cpu_global_jit:
            return self.level > 0
        device = parse_device(node.device)
        return device is not None and device.kind != "CPU"

    def _refusal_in_place(self, function: Function, node: Node) -> str | None:
        """What keeps out a node that would compile."""
        if node.op in ("_Arg", "_Retval"):
            return "it is an input" if node.op == "_Arg" else "it is an output"
        if self.level == NOTHING:
            return "the JIT level is -1"
        if not self.is_automatic(node) and not self.is_requested(node):
            cause = "the JIT level is 0" if self.level == 0 else "--tf_xla_cpu_global_jit is false"
            return f"{cause}, and it is not marked {marks.COMPILE}"
        if node.op == "Identity" and node.inputs:
            source = function.nodes[node.inputs[0].node]
            if operations.has_ref_output(source):
                return "it passes on a ref variable's own buffer"
            if _drives_loop_constants(function, node, source):
                return "it starts the constants of a loop's body, which need not wait for a cluster"
        return None

    def _profile(self, node: Node) -> Profile:
        if operations.is_caller(node, self._library):
            try:
                return self._profile_caller(node)
            except FuselError as error:
                return Profile(str(error), reads=True, writes=True)
        lowering = LOWERINGS.get(node.op)
        reads, writes = _VARIABLE_EFFECTS.get(node.op, (False, False))
        if lowering:
            reads, writes = bool(lowering.variables), bool(lowering.writes)
        refusal = op_refusal(node) or _type_refusal(node) or self._policy_refusal(node)
        return _shared_profile(refusal, node.op not in _FREE, reads, writes)

    def _profile_caller(self, node: Node) -> Profile:
        parts = [self._profile_function(function) for function in operations.callees(node, self._library)]
        is_control_flow = node.op not in operations.CALL and node.op not in self._library
        own = Profile(self._policy_refusal(node) or _type_refusal(node), 0, has_control_flow=is_control_flow)
        return _combine([own, *parts])

    def _profile_function(self, function: Function) -> Profile:
        if function in self._calling:
            return Profile(f"'{function.name}' is recursive", reads=True, writes=True)
        if len(self._calling) >= _DEEPEST_CALL:
            return Profile(f"calls are nested deeper than {_DEEPEST_CALL}", reads=True, writes=True)
        if function not in self._functions:
            self._calling.append(function)
            parts = {node: self._profile(node) for node in function.nodes.values()}
            self._calling.pop()
            total = _combine(list(parts.values()))
            blamed = next((node for node, part in parts.items() if part.refusal), None)
            refusal = total.refusal
            if blamed and not operations.is_caller(blamed, self._library):
                refusal = f"in '{function.name}', {blamed}: {refusal}"
            if total.weight > _LARGEST_CALLEE:
                refusal = f"with its calls inlined, '{function.name}' has over {_LARGEST_CALLEE:,} nodes"
            # The call counts too, so that a tree of calls to nothing is not taken for free.
            self._functions[function] = _combine([Profile(refusal, 1), total])
        return self._functions[function]

    def _policy_refusal(self, node: Node) -> str | None:
        if marks.OUTSIDE_COMPILATION in node.attrs:
            return f"it is marked {marks.OUTSIDE_COMPILATION}"
        if self.demands(node, marks.COMPILE) is False:
            return f"it is marked {marks.COMPILE}=false"
        if node.op in self._flags.cluster_exclude_ops:
            return "--tf_xla_cluster_exclude_ops names its op"
        if self._allowed_ops and node.op not in self._allowed_ops:
            is_structure = node.op in ("_Arg", "_Retval") or operations.is_caller(node, self._library)
            return None if is_structure else "TF_XLA_FLAGS limits clustering to other ops"
        return None


def _combine(parts: list[Profile]) -> Profile:
    return Profile(
        next((part.refusal for part in parts if part.refusal), None),
        sum(part.weight for part in parts),
        any(part.reads for part in parts),
        any(part.writes for part in parts),
        any(part.has_control_flow for part in parts),
    )


def op_refusal(node: Node) -> str | None:
    op = node.op
    if op in operations.V1_CONTROL_FLOW:
        return "v1 control flow is run by the executor"
    if operations.has_ref_output(node):
        return "its output is a ref variable"
    if op in _SLOW_OR_INEXACT:
        return "TensorFlow leaves this op out as slow or inexact"
    if node.attrs.get("resize_if_index_out_of_bounds"):
        return "it may grow its TensorList"
    if op in LOWERINGS:
        return "it draws from a stateful random generator" if LOWERINGS[op].draws else None
    if op in catalog.TRANSLATED or op in ("_Arg", "_Retval"):
        return None
    return HOST_KERNELS[op].reason if op in HOST_KERNELS else "fusel does not know this op"


def _type_refusal(node: Node) -> str | None:
    for value in node.attrs.values():
        for kind in operations.as_list(value):
            if isinstance(kind, RefType):
                return "it handles a ref variable"
            if not isinstance(kind, HostType):
                continue
            passes_it_on = node.op in operations.FORWARDING or node.op in catalog.FUNCTIONAL
            if not passes_it_on or kind not in (HostType.RESOURCE, HostType.VARIANT):
                return f"HLO has no {kind.name.lower()} type"
    return None


def _drives_loop_constants(function: Function, identity: Node, source: Node) -> bool:
    if source.op != "Switch" or identity.inputs[0].port != 1 or len(source.inputs) != 2:
        return False
    is_loop = function.nodes[source.inputs[1].node].op == "LoopCond"
    return is_loop and any(user.op == "Const" for user in function.users[identity.name])


def _keep_lists_together(function: Function, reasons: dict[str, str]) -> None:
    """A TensorList is copied whole where it enters or leaves a cluster, so all its ops compile or none do."""
    neighbours: dict[str, list[str]] = {}
    outputs = {}
    for node in function.nodes.values():
        inputs, ports = operations.list_ports(node)
        if ports:
            outputs[node.name] = ports
        for number, tensor in enumerate(node.inputs) if inputs or outputs else ():
            if number in inputs or tensor.port in outputs.get(tensor.node, ()):
                neighbours.setdefault(node.name, []).append(tensor.node)
                neighbours.setdefault(tensor.node, []).append(node.name)
    pending = [(name, name) for name in neighbours if name in reasons]
    while pending:
        name, culprit = pending.pop()
        for neighbour in neighbours[name]:
            if neighbour not in reasons:
                reasons[neighbour] = f"it shares a TensorList with '{culprit}', which is not compiled"
                pending.append((neighbour, culprit))
