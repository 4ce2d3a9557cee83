"""Answers what an op is, whichever table it is in: the lowerings, the host kernels or control flow."""

from fusel.errors import UnsupportedError
from fusel.tf import operations
from fusel.tf.graph import Node
from fusel.tf.host.table import HOST_KERNELS
from fusel.tf.lowerings import LOWERINGS

FUNCTIONAL = operations.CALL | operations.IF | operations.CASE | operations.WHILE
# The translator has its own rule for each of these.
TRANSLATED = frozenset(
    ("ReadVariableOp", "AssignVariableOp", "VarIsInitializedOp", *operations.COMPILED_LIST_OPS)
).union(operations.FORWARDING, operations.ORDERING, FUNCTIONAL)
STATELESS = "_fusel_stateless"  # Set on the nodes of which their file says so.
_STRUCTURE = operations.V1_CONTROL_FLOW | {"_Arg", "_Retval"}
_CONTROL_OUTPUTS = {
    **dict.fromkeys(("Switch", "RefSwitch"), ("output_false", "output_true")),
    **dict.fromkeys(operations.MERGE, ("output", "value_index")),
}


def is_known(op: str) -> bool:
    if op in operations.REF_UPDATES and operations.REF_UPDATES[op] in LOWERINGS:
        return True
    return op in LOWERINGS or op in HOST_KERNELS or op in TRANSLATED or op in _STRUCTURE


def is_stateful(node: Node) -> bool:
    """Whether running the node may matter though nothing uses its outputs. An unknown op may."""
    if node.attrs.get(STATELESS) and not is_known(node.op):
        return False
    if node.op in HOST_KERNELS:
        return HOST_KERNELS[node.op].is_stateful
    if node.op in LOWERINGS:
        return bool(LOWERINGS[node.op].variables) or LOWERINGS[node.op].draws
    if node.op in FUNCTIONAL:
        return node.op != "PartitionedCall" and not node.op.startswith("Stateless")
    return node.op not in TRANSLATED and node.op not in _STRUCTURE


def output_names(op: str) -> tuple[str, ...]:
    """The names by which a function's nodes tell an op's outputs apart; none if a number does."""
    if op in HOST_KERNELS and HOST_KERNELS[op].outputs:
        return HOST_KERNELS[op].outputs
    outputs = LOWERINGS[op].outputs if op in LOWERINGS else _CONTROL_OUTPUTS.get(op)
    return outputs if isinstance(outputs, tuple) else ()


def unknown_op(node: Node) -> UnsupportedError:
    return UnsupportedError(
        f"{node}: fusel does not know this op. Feed its output, fetch only what does not need it, "
        "or export the model without it; docs/tensorflow.md lists the ops"
    )
