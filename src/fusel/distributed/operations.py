"""The kinds of operation that tie a device to other devices or to the host."""

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.module import Instruction
from fusel.hlo.ops.definition import OpDef

COLLECTIVES = frozenset(op for op in ops.OPS.values() if op.attrs in (at.Collective, at.CollectivePermute))
CHANNEL_OPS = (ops.SEND, ops.SEND_DONE, ops.RECV, ops.RECV_DONE)
IDS = (ops.REPLICA_ID, ops.PARTITION_ID)
TRANSFERS = frozenset((*CHANNEL_OPS, ops.INFEED, ops.OUTFEED))
DEVICE_OPS = frozenset((*COLLECTIVES, *ops.COLLECTIVE_DONES, *TRANSFERS, *IDS))


def collective_kind(x: Instruction) -> OpDef:
    """An asynchronous collective takes place at its -start, and its -done only hands over the result."""
    return ops.OPS[x.op.name.removesuffix("-start")]


def is_host_transfer(x: Instruction) -> bool:
    return x.op in (ops.INFEED, ops.OUTFEED) or (x.op in CHANNEL_OPS and x.attrs.is_host_transfer)
