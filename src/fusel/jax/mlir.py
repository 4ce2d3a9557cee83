"""Small helpers for the MLIR modules that JAX makes."""

import io
import itertools
import re
from collections.abc import Container, Sequence
from functools import lru_cache
from typing import Any

from jaxlib.mlir import ir

from fusel.errors import UnsupportedError
from fusel.hlo.limits import check_dims
from fusel.hlo.shape import Shape
from fusel.stablehlo.syntax.element_types import ELEMENT_TYPES

_ARRAY_TYPE = re.compile(r"tensor<((?:\d+x)*)(.+)>")


def entry_function(operation: Any) -> Any:
    return ir.SymbolTable(operation)["main"]


@lru_cache(4096)
def shape_of(type_text: str) -> Shape:
    """A plain array needs no parser, so a cache hit imports none."""
    if (plain := _ARRAY_TYPE.fullmatch(type_text)) and plain[2] in ELEMENT_TYPES:
        check_dims(dims := tuple(map(int, plain[1].split("x")[:-1])))
        return Shape(ELEMENT_TYPES[plain[2]], dims)
    from fusel.stablehlo.syntax.types import TypeParser

    shape = TypeParser(type_text, "<a type of JAX's>").type()
    if not isinstance(shape, Shape):
        raise UnsupportedError(f"JAX's backend passes arrays, not the tuple {shape}")
    return shape


def attributes_of(operation: Any) -> dict[str, Any]:
    listed = operation.attributes
    return {listed[number].name: listed[number].attr for number in range(len(listed))}


def copy_module(module: Any) -> Any:
    """In the same context, which holds the bytes of constants for both."""
    with module.context:
        twin: Any = ir.Module.create(module.operation.location)
        for name in module.operation.attributes:
            twin.operation.attributes[name] = module.operation.attributes[name]
        for symbol in module.body.operations:
            symbol.operation.clone(ir.InsertionPoint(twin.body))
    return twin


def find_operations(root: Any, names: Container[str]) -> list[Any]:
    found = []

    def visit(operation: Any) -> Any:
        if operation.name in names:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    root.walk(visit)
    return found


def custom_call_text(
    target: str, attributes: str, operands: Sequence[tuple[str, str]], results: Sequence[tuple[str, str]]
) -> str:
    """Operands and results are each a name and a type."""
    taken, made = (", ".join(name for name, _ in side) for side in (operands, results))
    types = " -> ".join(f"({', '.join(kind for _, kind in side)})" for side in (operands, results))
    return f"{made}{' = ' * bool(made)}stablehlo.custom_call @{target}({taken}) {{{attributes}}} : {types}"


def keep_special_functions(module: Any) -> Any:
    """A copy that can be serialised without losing them: each is a composite, beside its expansion."""
    from fusel.stablehlo.reader import SPECIAL_FUNCTIONS

    if not find_operations(module.operation, SPECIAL_FUNCTIONS):
        return module
    module.operation.write_bytecode(file := io.BytesIO())
    create: Any = ir.Operation.create
    with module.context:
        twin = ir.Module.parse(file.getvalue())
        symbols, names = ir.SymbolTable(twin.operation), (f"expansion{n}" for n in itertools.count())
        for x in find_operations(twin.operation, SPECIAL_FUNCTIONS):
            inputs, outputs = [each.type for each in x.operands], [each.type for each in x.results]
            if not all(kind.has_static_shape for kind in outputs):
                continue
            with x.location:
                kind = ir.TypeAttr.get(ir.FunctionType.get(inputs, outputs))
                name = next(name for name in names if name not in symbols)
                texts = {"sym_name": name, "sym_visibility": "private"}
                marks: Any = {key: ir.StringAttr.get(text) for key, text in texts.items()}
                end = ir.InsertionPoint(twin.body)
                function = create("func.func", [], [], marks | {"function_type": kind}, regions=1, ip=end)
                with ir.InsertionPoint(body := function.regions[0].blocks.append(*inputs)):
                    create("func.return", [], list(create(x.name, outputs, list(body.arguments)).results))
                marks = {"name": ir.StringAttr.get(x.name), "decomposition": ir.FlatSymbolRefAttr.get(name)}
                composite = create(
                    "stablehlo.composite", outputs, list(x.operands), marks, ip=ir.InsertionPoint(x)
                )
            x.results[0].replace_all_uses_with(composite.results[0])
            x.erase()
    return twin
