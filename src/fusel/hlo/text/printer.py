"""Prints a module as text that both XLA's parser and ours read back as the same program."""

import re

from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.dtype import DTYPES_BY_TEXT, DType
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.text.attributes import print_attributes
from fusel.hlo.text.donations import donation_attributes
from fusel.hlo.text.literals import print_literal
from fusel.hlo.text.metadata import print_metadata
from fusel.hlo.text.shapes import print_shape
from fusel.native.float_mode import standard_mode

_KEYWORDS = """ENTRY FileLocations FileNames FunctionNames HloModule ROOT StackFrames false inf
    last_tile_dim_replicate manual maximal mesh nan opaque replicated s1 shard_as shard_like true u1 unknown
    unreduced""".split()  # noqa: SIM905
_LARGEST_PRINTED_SPLAT = 2**16


class _Names:
    """Turns hints into distinct names that XLA's lexer takes for names."""

    def __init__(self) -> None:
        self._last_suffix = dict.fromkeys([*_KEYWORDS, *DTYPES_BY_TEXT], 0)

    def fresh(self, hint: str) -> str:
        name = base = re.sub(r"[^A-Za-z0-9_.\-]|^(?![A-Za-z_])", "_", hint)
        while name in self._last_suffix:
            self._last_suffix[base] += 1
            name = f"{base}.{self._last_suffix[base]}"
        self._last_suffix[name] = 0
        return name


@standard_mode()
def print_module(module: Module) -> str:
    attributes = donation_attributes(module) | module.header
    header = "".join(f", {name}={value}" for name, value in attributes.items())
    sections = [f"HloModule {_Names().fresh(module.name)}{header}\n"]
    unique = _Names()
    callees: dict[Computation, str] = {}
    for computation in module.computations():
        name = callees[computation] = unique.fresh(computation.name)
        title = f"ENTRY {name}" if computation is module.entry else name
        sections.append(f"{title} {{\n{''.join(_print_body(computation, callees))}}}\n")
    return "\n".join(sections)


def _print_body(computation: Computation, callees: dict[Computation, str]) -> list[str]:
    unique = _Names()
    names: dict[Instruction, str] = {}
    lines = []
    for instruction in computation.post_order():
        name = names[instruction] = unique.fresh(instruction.name)
        attrs = instruction.attrs
        written = {}
        if isinstance(attrs, at.Parameter):
            call = f"parameter({attrs.number})"
        elif not isinstance(attrs, at.Literal):
            call = f"{instruction.op.name}({', '.join(names[operand] for operand in instruction.operands)})"
            written = {} if attrs is None else print_attributes(attrs)
        elif attrs.value.size > _LARGEST_PRINTED_SPLAT and attrs.splat is not None:
            element = unique.fresh("constant")
            lines.append(
                f"  {element} = {instruction.array.dtype}[] constant({print_literal(attrs.splat)})\n"
            )
            call, written = f"broadcast({element})", {"dimensions": "{}"}
        else:
            call = f"constant({print_literal(attrs.value)})"
        written |= _print_calls(instruction, [callees[callee] for callee in instruction.called])
        if instruction.sharding is not None:
            written["sharding"] = instruction.sharding
        if before := instruction.control_predecessors:
            written["control-predecessors"] = f"{{{', '.join(names[other] for other in before)}}}"
        if instruction.metadata is not None:
            written["metadata"] = print_metadata(instruction.metadata)
        root = "ROOT " if instruction is computation.root else ""
        tail = "".join(f", {key}={value}" for key, value in written.items())
        lines.append(f"  {root}{name} = {print_shape(instruction.shape)} {call}{tail}\n")
    return lines


def _print_calls(instruction: Instruction, names: list[str]) -> dict[str, str]:
    op = instruction.op
    if op is ops.CONDITIONAL and instruction.operands[0].array.dtype is DType.PRED:
        return {"true_computation": names[0], "false_computation": names[1]}
    if names and op.calls[0].endswith("_computations"):
        return {op.calls[0]: f"{{{', '.join(names)}}}"}
    return dict(zip(op.calls, names, strict=False))
