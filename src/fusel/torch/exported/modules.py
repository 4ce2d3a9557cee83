"""An exported program as one module, with a parameter for each tensor argument and its weights inside."""

import math
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import torch
from torch._export.serde.serialize import deserialize_scalar_type
from torch.fx.traceback import preserve_node_meta

from fusel.collector import collector_paused
from fusel.compiler.unbound import frozen_copy
from fusel.errors import ArgumentError, FuselError, ParseError, UnsupportedError
from fusel.hlo.build.formula import where
from fusel.hlo.build.operand import Operand
from fusel.hlo.module import Computation, Module, remove_if_dead
from fusel.hlo.shape import Dims, Shape
from fusel.torch.decomposing import trace
from fusel.torch.exported.archive import Exported, Json, from_bytes, from_object
from fusel.torch.exported.replay import read, replay
from fusel.torch.exported.shapes import choose_shapes, example_dims
from fusel.torch.layouts import Layout, Tensor, element_type
from fusel.torch.lowerings.site import Site
from fusel.torch.sizes import Sizes
from fusel.torch.translation import Emitter, Operators, as_array

_WEIGHTS = ("buffer", "parameter", "tensor_constant")
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    ArithmeticError,
    AttributeError,
    RuntimeError,
    EOFError,
    LookupError,
    SyntaxError,
    TypeError,
    ValueError,
)


def convert_program(program: Any, shapes: Sequence[Dims] | None = None) -> Module:
    if not isinstance(program, torch.export.ExportedProgram):
        raise ArgumentError(f"expected what torch.export.export returns, not {type(program).__name__}")
    return _module(from_object(program), "exported", shapes)


def read_archive(content: bytes, path: str, shapes: Sequence[Dims] | None = None) -> Module:
    try:
        module = _module(from_bytes(content), re.sub(r"\W", "_", PurePath(path).stem, flags=re.ASCII), shapes)
    except FuselError as error:
        raise type(error)(f"{path}: error: {error}") from None
    except _DAMAGE as error:
        raise ParseError(
            f"{path}: error: this .pt2 file is damaged ({type(error).__name__}: {error})"
        ) from None
    return module


@collector_paused()
def _module(exported: Exported, name: str, shapes: Sequence[Dims] | None) -> Module:
    graph, signature = (exported.description["graph_module"][key] for key in ("graph", "signature"))
    for kind, facts in (next(iter(spec.items())) for spec in signature["output_specs"]):
        if kind.endswith("_mutation"):
            raise _stateful(facts[f"{kind.removesuffix('_mutation')}_name"])
    s = Site(Computation("main"))
    inputs, layouts = _inputs(s, exported, shapes)
    tensors = {label: x for label, x in inputs.items() if isinstance(x, Operand)}

    def run(*given: Tensor) -> list[Tensor]:
        values = inputs | dict(zip(tensors, given, strict=True))
        results = replay(graph, *values.values())
        for label, tensor in zip(tensors, given, strict=True):
            if tensor._version:
                raise _stateful(label)
        return [x for x in results if isinstance(x, torch.Tensor)]

    try:
        # Without oneDNN, a recurrent layer is written out in products.
        with preserve_node_meta(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            traced = trace(run, [layouts[label] for label in tensors])
    except (AssertionError, RuntimeError) as error:
        raise UnsupportedError(f"PyTorch cannot trace the program with fixed shapes: {error}") from None
    try:
        results = Emitter(s, Operators(), Sizes({})).graph(traced, list(tensors.values()))
    except UnsupportedError as error:
        raise UnsupportedError(f"fusel cannot compile the program: {error}") from None
    if s.failed is not None:  # A module has no way to raise.
        results = [where(s.failed, math.nan, x) if x.dtype.real.is_float else x for x in results]
    s.computation.root = (
        results[0].instruction if len(results) == 1 else s.pack([x.instruction for x in results])
    )
    for x in list(s.computation.instructions):
        remove_if_dead(s.computation, x)
    return Module(name, s.computation)


def _inputs(
    s: Site, exported: Exported, shapes: Sequence[Dims] | None
) -> tuple[dict[str, Any], dict[str, Layout]]:
    """An operand or a Python value for each input, and each tensor's layout, by the user's names."""
    graph, signature = (exported.description["graph_module"][key] for key in ("graph", "signature"))
    specs = [next(iter(spec.items())) for spec in signature["input_specs"]]
    names = [facts["arg"]["as_tensor"]["name"] for kind, facts in specs if _is_argument(kind, facts)]
    described = {name: graph["tensor_values"][name] for name in names}
    chosen = dict(zip(names, choose_shapes(exported.description, described, shapes), strict=True))
    inputs: dict[str, Any] = {}
    layouts: dict[str, Layout] = {}
    constants: dict[object, Operand] = {}  # By their memory, which tied weights share.
    for number, ((kind, facts), given) in enumerate(zip(specs, graph["inputs"], strict=True)):
        if kind in _WEIGHTS:
            tensor = exported.weights[name := facts[f"{kind}_name"]]
            if (
                type(tensor) not in (torch.Tensor, torch.nn.Parameter)
                or not tensor.is_cpu
                or tensor.is_sparse
            ):
                raise UnsupportedError(f"the weight '{name}' is no plain tensor on the CPU")
            if (key := (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())) not in constants:
                constants[key] = Operand(s, s.constant(frozen_copy(as_array(tensor))))
            inputs[f"self.{name}"] = constants[key]
            layouts[f"self.{name}"] = _as_exported(constants[key], tuple(tensor.shape), tensor.stride())
        elif _is_argument(kind, facts):
            name = given["as_tensor"]["name"]
            dtype = element_type(deserialize_scalar_type(described[name]["dtype"]))
            inputs[name] = Operand(s, s.parameter(names.index(name), Shape(dtype, chosen[name])))
            example = (example_dims(described[name], each) for each in ("sizes", "strides"))
            layouts[name] = _as_exported(inputs[name], *example)
            inputs[name].instruction.name = re.sub(r"\W", "_", name, flags=re.ASCII)
        elif kind in ("constant_input", "user_input") and not any(key.startswith("as_sym") for key in given):
            inputs[str(number)] = read(given, {})
        else:
            raise UnsupportedError(f"input {number} is neither a tensor nor a constant")
    return inputs, layouts


def _as_exported(x: Operand, dims: Dims, strides: Dims) -> Layout:
    """With its axes in the example's order, which the graph's `view` and `as_strided` rely on."""
    example = Layout(x.dtype, dims, strides)
    return Layout.dense(x.dtype, x.dims, example.order if example.is_dense else range(x.rank))


def _is_argument(kind: str, facts: Json) -> bool:
    return kind == "user_input" and "as_tensor" in facts["arg"]


def _stateful(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"the program changes '{name}' in place, but a module has no state; return the new value"
    )
