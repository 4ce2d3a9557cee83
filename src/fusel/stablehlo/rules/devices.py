"""Tokens, transfers and collectives."""

import re

from fusel.errors import UnsupportedError, VerifyError
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import build_computation
from fusel.hlo.dtype import DType
from fusel.hlo.meshes import find_mesh
from fusel.hlo.module import Instruction
from fusel.hlo.ops.definition import OpDef
from fusel.hlo.shape import TOKEN, AnyShape, Dims, Shape, TupleShape
from fusel.stablehlo.rules.reductions import closed, promoted
from fusel.stablehlo.site import Results, Rule, Site
from fusel.stablehlo.syntax.tree import Opaque


def _channel_id(s: Site) -> int:
    return s.fields.structure("channel_handle", {}).get("handle", int, 0)


def _channel(s: Site) -> at.Channel:
    return at.Channel(_channel_id(s), s.fields.get("is_host_transfer", bool, False))


def _received(s: Site) -> tuple[AnyShape, ...]:
    """The types of the results before the token."""
    return tuple(value.shape for value in s.operation.results[:-1])


def _send(s: Site, first: Instruction, *others: Instruction) -> Results:
    *data, token = first, *others
    started = s.emit(ops.SEND, s.joined(data), token, attrs=_channel(s))
    return s.emit(ops.SEND_DONE, started, attrs=_channel(s))


def _recv(s: Site, token: Instruction) -> Results:
    shapes = _received(s)
    shape = TupleShape((shapes[0] if len(shapes) == 1 else TupleShape(shapes), Shape(DType.U32), TOKEN))
    started = s.emit(ops.RECV, token, attrs=_channel(s), shape=shape)
    data, token = s.unpack(s.emit(ops.RECV_DONE, started, attrs=_channel(s)))
    return [*([data] if len(shapes) == 1 else s.unpack(data)), token]


def _infeed(s: Site, token: Instruction) -> Results:
    attrs, shape = at.Infeed(s.fields.get("infeed_config", str, "")), TupleShape(_received(s))
    data, token = s.unpack(s.emit(ops.INFEED, token, attrs=attrs, shape=TupleShape((shape, TOKEN))))
    return [*s.unpack(data), token]


def _outfeed(s: Site, first: Instruction, *others: Instruction) -> Results:
    *data, token = first, *others
    return s.emit(ops.OUTFEED, s.pack(data), token, attrs=at.Outfeed(s.fields.get("outfeed_config", str, "")))


def _replica_groups(s: Site) -> tuple[Dims, ...]:
    """A matrix, where groups of unequal sizes are padded with -1, or some axes of a mesh."""
    written = s.fields.entries.get("replica_groups")
    if not isinstance(written, Opaque):
        return tuple(tuple(i for i in group if i != -1) for group in s.fields.rows("replica_groups"))
    name = re.match(r"<\s*mesh\s*=\s*@([\w$.]+)", written.text)
    if name is None or "sub_axis" in written.text:
        raise UnsupportedError("replica_groups must be a matrix, or whole axes of a named mesh")
    return find_mesh(s.context.meshes, name[1]).groups(re.findall(r'name\s*=\s*"([^"]*)"', written.text))


def _collective(s: Site, dimensions: Dims = ()) -> at.Collective:
    is_global = s.fields.get("use_global_device_ids", bool, False)
    return at.Collective(_channel_id(s), _replica_groups(s), is_global, dimensions)


def _reducing(op: OpDef, axis_attribute: str | None = None) -> Rule:
    def rule(s: Site, *operands: Instruction) -> Results:
        (region,) = s.regions(1)
        attrs = _collective(s, (s.fields.get(axis_attribute, int),) if axis_attribute else ())
        inputs = [promoted(s, region, [x])[0] for x in operands]
        return s.emit(op, *inputs, attrs=attrs, called=[closed(s, region, "combine")], shape=s.result)

    return rule


def _cross_replica_sum(s: Site, x: Instruction) -> Results:
    add = build_computation("add", [x.array.with_dims(())] * 2, lambda b, p, q: b.emit(ops.ADD, p, q))
    return s.emit(ops.ALL_REDUCE, x, attrs=_collective(s), called=[add])


def _all_gather(s: Site, *operands: Instruction) -> Results:
    attrs = _collective(s, (s.fields.get("all_gather_dim", int),))
    return s.emit(ops.ALL_GATHER, *operands, attrs=attrs, shape=s.result)


def _all_to_all(s: Site, *operands: Instruction) -> Results:
    """HLO joins the pieces along the axis that it split; they are moved to the other axis afterwards."""
    split, join, count = (
        s.fields.get(n, int) for n in ("split_dimension", "concat_dimension", "split_count")
    )

    def exchange(x: Instruction) -> Instruction:
        dims = list(x.array.dims)
        if not (0 <= split < len(dims) and 0 <= join < len(dims) and count > 0 and dims[split] % count == 0):
            raise VerifyError(
                f"{x.shape} cannot be split in {count} along axis {split} and joined along {join}"
            )
        mixed = s.emit(ops.ALL_TO_ALL, x, attrs=_collective(s, (split,)))
        dims[split] //= count
        order = [axis for axis in range(len(dims) + 1) if axis != split]
        order.insert(join, split)
        pieces = s.transpose(s.reshape(mixed, [*dims[:split], count, *dims[split:]]), order)
        dims[join] *= count
        return s.reshape(pieces, dims)

    return list(map(exchange, operands))


def _collective_permute(s: Site, x: Instruction) -> Results:
    attrs = at.CollectivePermute(s.fields.rows("source_target_pairs"), _channel_id(s))
    return s.emit(ops.COLLECTIVE_PERMUTE, x, attrs=attrs)


RULES: dict[str, Rule] = {
    "stablehlo.after_all": lambda s, *tokens: s.emit(ops.AFTER_ALL, *tokens),
    "stablehlo.all_gather": _all_gather,
    "stablehlo.all_reduce": _reducing(ops.ALL_REDUCE),
    "stablehlo.all_to_all": _all_to_all,
    "stablehlo.collective_broadcast": lambda s, x: s.emit(ops.COLLECTIVE_BROADCAST, x, attrs=_collective(s)),
    "stablehlo.collective_permute": _collective_permute,
    "stablehlo.create_token": lambda s: s.emit(ops.AFTER_ALL),
    "stablehlo.cross-replica-sum": _cross_replica_sum,
    "stablehlo.infeed": _infeed,
    "stablehlo.outfeed": _outfeed,
    "stablehlo.partition_id": lambda s: s.emit(ops.PARTITION_ID),
    "stablehlo.recv": _recv,
    "stablehlo.reduce_scatter": _reducing(ops.REDUCE_SCATTER, "scatter_dimension"),
    "stablehlo.replica_id": lambda s: s.emit(ops.REPLICA_ID),
    "stablehlo.send": _send,
}
