"""Calls, loops and branches. What a region captures becomes part of its computation's tuple parameter."""

import re
from functools import partial

from fusel.errors import ParseError, VerifyError
from fusel.hlo import attributes as at
from fusel.hlo import meshes, ops
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Instruction
from fusel.hlo.ops.custom_calls import FOREIGN_TARGET, is_host_callback
from fusel.hlo.shape import Dims, Shape, TupleShape
from fusel.stablehlo.rules import chlo
from fusel.stablehlo.site import Fields, Results, Rule, Site
from fusel.stablehlo.syntax.literals import array_from_bytes
from fusel.stablehlo.syntax.tree import Opaque, Region, Value


def _call(s: Site, *operands: Instruction) -> Results:
    return s.emit(ops.CALL, *operands, called=[s.context.function(s.fields.get("callee", str))])


def _composite(s: Site, *operands: Instruction) -> Results:
    attributes = s.fields.structure("composite_attributes", {})
    if direct := chlo.as_opcode(s, name := s.fields.get("name", str), attributes, operands):
        return direct
    if name in chlo.SPECIAL_FUNCTIONS and len(operands) == chlo.SPECIAL_FUNCTIONS[name]:
        return chlo.RULES[name](s, *operands)
    return s.emit(ops.CALL, *operands, called=[s.context.function(s.fields.get("decomposition", str))])


def _custom_call(s: Site, *operands: Instruction) -> Results:
    fields = s.fields
    target = fields.get("call_target_name", str)
    if target in s.context.detached:
        return s.constant(array_from_bytes(s.context.detached[target], s.result_array))
    # Exports from before composites existed carry CHLO operations as calls like `mhlo.erf`.
    name = {"mhlo.topk": "chlo.top_k"}.get(target, target.replace("mhlo.", "chlo."))
    if target.startswith("mhlo.") and (
        direct := chlo.as_opcode(s, name, fields.structure("mhlo.attributes", {}), operands)
    ):
        return direct
    config = fields.get("mhlo.backend_config", str, "") or fields.get("backend_config", str, "")
    attrs = at.CustomCall(target, config, fields.get("has_side_effect", bool, False))
    names = fields.get("called_computations", list, [])
    if not all(isinstance(name, str) for name in names):
        raise ParseError("'called_computations' must be a list of functions")
    called = [s.context.function(name) for name in names]
    if target == "CustomSPMDPartitioning" and len(called) == 1:  # It says how to partition this function.
        return s.emit(ops.CALL, *operands, called=called)
    if target == FOREIGN_TARGET:
        operands = tuple(map(partial(_in_layout, s), operands, _layouts(s, "operand_layouts", len(operands))))
    call = s.emit(ops.CUSTOM_CALL, *operands, attrs=attrs, called=called, shape=s.result)
    if is_host_callback(call):
        call.sharding = _single_device(s)
    if target != FOREIGN_TARGET:
        return call
    results = s.unpack(call)
    return list(map(partial(_from_layout, s), results, _layouts(s, "result_layouts", len(results))))


def _single_device(s: Site) -> str | None:
    """Outside `shard_map`, JAX has one device of several make a callback. It names a mesh of that one."""
    sharding = s.fields.entries.get("sdy.sharding")
    name = re.search(r"@([\w$.]+)", sharding.text) if isinstance(sharding, Opaque) else None
    mesh = s.context.meshes.get(name[1]) if name else None
    return None if mesh is None or mesh.only_device is None else f"{{maximal device={mesh.only_device}}}"


def _layouts(s: Site, name: str, count: int) -> list[Dims]:
    """For each array, its axes from major to minor, or none if that is not said."""
    listed = [Fields({name: each}).integers(name)[::-1] for each in s.fields.get(name, list, [])]
    return listed if len(listed) == count else [()] * count


def _in_layout(s: Site, x: Instruction, order: Dims) -> Instruction:
    """An array of the same dimensions, whose bytes are in another order."""
    return s.reshape(s.transpose(x, order), x.array.dims) if order else x


def _from_layout(s: Site, x: Instruction, order: Dims) -> Instruction:
    if sorted(order) != list(range(x.array.rank if order else 0)):
        raise VerifyError(f"{list(order[::-1])} is not a layout of {x.shape}")
    stored = s.reshape(x, [x.array.dims[axis] for axis in order]) if order else x
    return s.transpose(stored, sorted(range(len(order)), key=order.__getitem__)) if order else x


def _while(s: Site, *operands: Instruction) -> Results:
    condition, body = s.regions(2)
    captures = s.captures(condition, body)
    state = s.pack([*operands, *(s.values[value] for value in captures)])

    def enter(name: str, region: Region) -> tuple[Site, list[Instruction], list[Instruction]]:
        inner = s.inner(name)
        given = inner.unpack(inner.parameter(0, state.shape))
        return inner, inner.run(region, region.arguments + captures, given), given[len(operands) :]

    test, verdict, _ = enter("while_condition", condition)
    step, updated, captured = enter("while_body", body)
    called = [test.finish(test.joined(verdict)), step.finish(step.pack(updated + captured))]
    loop = s.emit(ops.WHILE, state, called=called)
    return [s.element(loop, index) for index in range(len(operands))]


def _if(s: Site, predicate: Instruction) -> Results:
    return _conditional(s, predicate, DType.PRED, s.regions(2))


def _case(s: Site, index: Instruction) -> Results:
    return _conditional(s, index, DType.S32, s.operation.regions)


def _conditional(s: Site, selector: Instruction, dtype: DType, regions: list[Region]) -> Results:
    def branch(region: Region, captures: list[Value], packed: Instruction) -> Computation:
        inner = s.inner("branch")
        given = inner.unpack(inner.parameter(0, packed.shape))
        return inner.finish(inner.pack(inner.run(region, region.arguments + captures, given)))

    if selector.shape != Shape(dtype):
        raise VerifyError(f"the operand must be {Shape(dtype)}, not {selector.shape}")
    captures = [s.captures(region) for region in regions]
    packed = [s.pack([s.values[value] for value in values]) for values in captures]
    called = [branch(*each) for each in zip(regions, captures, packed, strict=True)]
    return s.unpack(s.emit(ops.CONDITIONAL, selector, *packed, called=called))


def _named_computation(s: Site, *operands: Instruction) -> Instruction:
    (region,) = s.regions(1)
    captures, inner = s.captures(region), s.inner("named")
    given = [*operands, *(s.values[value] for value in captures)]
    results = inner.run(region, region.arguments + captures, inner.parameters([x.shape for x in given]))
    return s.emit(ops.CALL, *given, called=[inner.finish(inner.joined(results))])


def _manual_computation(s: Site, *operands: Instruction) -> Results:
    """As in HLO: a call on the shards, between two custom calls that split and join the arrays."""
    is_alone = all(len(mesh.devices) == 1 for mesh in s.context.meshes.values())
    if is_alone and s.context.module_attributes.get("mhlo.num_partitions", 1) == 1:
        return _named_computation(s, *operands)
    (region,) = s.regions(1)
    ins, outs, axes = (s.fields.get(n, Opaque).text for n in ("in_shardings", "out_shardings", "manual_axes"))
    split = meshes.marker(meshes.SPLIT_TARGET, ins, axes, s.context.meshes)
    local = TupleShape(tuple(value.shape for value in region.arguments))
    shards = s.unpack(s.emit(ops.CUSTOM_CALL, *operands, attrs=split, shape=local))
    join = meshes.marker(meshes.JOIN_TARGET, outs, axes, s.context.meshes)
    return s.emit(ops.CUSTOM_CALL, *s.unpack(_named_computation(s, *shards)), attrs=join, shape=s.result)


def _barrier(s: Site, *operands: Instruction) -> Results:
    return s.emit(ops.OPT_BARRIER, s.joined(operands))


RULES: dict[str, Rule] = {
    "func.call": _call,
    "sdy.manual_computation": _manual_computation,
    "sdy.named_computation": _named_computation,
    "sdy.propagation_barrier": lambda s, x: x,
    "sdy.reshard": lambda s, x: x,
    "sdy.sharding_constraint": lambda s, x: x,
    "sdy.sharding_group": lambda s, x: [],
    "stablehlo.case": _case,
    "stablehlo.composite": _composite,
    "stablehlo.custom_call": _custom_call,
    "stablehlo.get_tuple_element": lambda s, x: s.emit(
        ops.GET_TUPLE_ELEMENT, x, attrs=at.TupleIndex(s.fields.get("index", int))
    ),
    "stablehlo.if": _if,
    "stablehlo.optimization_barrier": _barrier,
    "stablehlo.tuple": lambda s, *elements: s.pack(elements),
    "stablehlo.while": _while,
}
