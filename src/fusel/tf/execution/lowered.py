"""Runs one unclustered node through its lowering.

Its HLO is interpreted at first, and compiled once interpreting has cost about as much as compiling would.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fusel.compiler.driver import compile_module
from fusel.compiler.watching import WATCHERS
from fusel.errors import UnsupportedError
from fusel.hlo.dtype import Array, DType
from fusel.hlo.interpreter import Interpreter
from fusel.hlo.module import Module
from fusel.tf import operations
from fusel.tf.clustering.constants import constant_inputs
from fusel.tf.dtypes import HostType
from fusel.tf.execution.dataflow import Kernel
from fusel.tf.execution.varying import VaryingPrograms
from fusel.tf.graph import Function, Library, Node, Tensor, argument_node, result_node
from fusel.tf.lowerings import LOWERINGS
from fusel.tf.lowerings.randomness import initial_state
from fusel.tf.translation.specialization import Execute, Specialization, Specializer
from fusel.tf.values import State, Value, Variable

# Costs are counted in elements, not measured, so that every session switches at the same run.
_COST_OF_A_RUN, _COST_OF_COMPILING = 5_000, 10_000_000
_MOST_SIGNATURES = 32
_PATIENCE = 8  # Changes of shape before a program is made for a range of them.
# These only move or compare elements, so they work on numbered strings.
_STRING_QUERIES = operations.SHAPE_CONSUMERS | {"Equal", "NotEqual"}
_STRING_MOVES = operations.named("""
    BroadcastTo ConcatV2 DynamicStitch EnsureShape ExpandDims Fill Gather GatherNd GatherV2 Pack Pad PadV2
    Reshape ResourceGather ReverseV2 Select SelectV2 Slice SparseToDense Split SplitV Squeeze StridedSlice
    Tile Transpose Unpack ZerosLike
""")


class _Entry:
    def __init__(self, module: Module, specialization: Specialization, may_compile: bool) -> None:
        self.specialization = specialization
        self.execute: Execute = self._interpret
        self._was_tried = not may_compile
        self._module = module
        self._interpreter = Interpreter()
        shapes = [
            *(parameter.array for parameter in module.entry.parameters),
            *module.entry.root.shape.leaves,
        ]
        cost = _COST_OF_A_RUN + sum(shape.element_count for shape in shapes)
        self._runs_left = max(_COST_OF_COMPILING // cost, 2) if may_compile else -1

    def _interpret(self, *arrays: Array) -> list[Array]:
        self._runs_left -= 1
        if self._runs_left == 0 or (WATCHERS and not self._was_tried):  # A profile sees only compiled code.
            self._was_tried = True
            with suppress(UnsupportedError):
                self.execute = compile_module(self._module)
                return list(self.execute(*arrays))
        with np.errstate(all="ignore"):
            return [np.array(x, order="C") for x in self._interpreter.call(self._module.entry, arrays)]


class _Lowered:
    def __init__(self, node: Node, library: Library, input_count: int, may_compile: bool) -> None:
        parameters = [argument_node(f"input:{number}", number) for number in range(input_count)]
        results = [result_node(n, Tensor(node.name, n)) for n in range(LOWERINGS[node.op].output_count(node))]
        lone = replace(node, inputs=tuple(Tensor(each.name) for each in parameters), control_inputs=())
        function = Function(node.op, {n.name: n for n in (*parameters, lone, *results)}, parameters, results)
        self._node = node
        self._specializer = Specializer(
            function, library, constant_inputs(node), [LOWERINGS[node.op].counted_by], freezes=False
        )
        self._varying = VaryingPrograms(self._specializer, compile_module, _PATIENCE) if may_compile else None
        self._may_compile = may_compile
        self._entries: dict[Hashable, _Entry] = {}

    def __call__(self, *arguments: Value) -> Sequence[Value]:
        signature = self._specializer.signature(arguments)
        entry = self._entries.get(signature)
        if entry is None:
            for x in arguments:
                if isinstance(x, Variable):
                    x.read()
            if signature is None or any(isinstance(x, np.ndarray) and x.dtype == object for x in arguments):
                raise UnsupportedError(f"{self._node}: fusel runs this op only on numeric arrays")
            if self._varying and (results := self._varying.run(arguments, signature)) is not None:
                return results
            if len(self._entries) >= _MOST_SIGNATURES:
                self._entries.pop(next(iter(self._entries)), None)
            entry = self._entries[signature] = _Entry(
                *self._specializer.specialize(arguments), self._may_compile
            )
        return entry.specialization.run(entry.execute, arguments)


def lowered_kernel(node: Node, library: Library, state: State, may_compile: bool) -> Kernel:
    """For an op with a lowering, or one that updates a ref variable as a lowering updates a resource."""
    count = len(node.inputs)
    if node.op in operations.REF_UPDATES:
        twin = replace(
            node, op=operations.REF_UPDATES[node.op], attrs={"dtype": node.attrs.get("T"), **node.attrs}
        )
        update = _Lowered(twin, library, count, may_compile)
        return lambda *arguments: (*update(*arguments), arguments[0])
    if LOWERINGS[node.op].draws:
        generator = state.resources.setdefault(("generator", node.name, id(node.attrs)), Variable(node.name))
        if generator.value is None:
            generator.assign(initial_state(node))
        draw = _Lowered(node, library, count + 1, may_compile)
        return lambda *arguments: draw(*arguments, generator)
    strings = {name: DType.S64 for name, value in node.attrs.items() if value is HostType.STRING}
    if strings and (node.op in _STRING_MOVES or node.op in _STRING_QUERIES):
        numbered = _Lowered(replace(node, attrs={**node.attrs, **strings}), library, count, may_compile)
        return lambda *arguments: _on_strings(numbered, arguments, node.op in _STRING_MOVES)
    return _Lowered(node, library, count, may_compile)


def _on_strings(kernel: Kernel, arguments: Sequence[Value], gives_strings: bool) -> Sequence[Value]:
    numbers = {b"": 0}  # What pads with zeros pads with empty strings.

    def numbered(x: Value) -> Value:
        if isinstance(x, Variable):
            return Variable(x.name, value=numbered(x.read()))
        if not isinstance(x, np.ndarray) or x.dtype != object:
            return x
        return np.array([numbers.setdefault(s, len(numbers)) for s in x.flat], np.int64).reshape(x.shape)

    results = kernel(*map(numbered, arguments))
    strings = np.array(list(numbers), object)
    return [strings[x.reshape(-1)].reshape(x.shape) for x in results] if gives_strings else results
