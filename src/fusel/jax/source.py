"""What JAX asks a backend to compile: an MLIR module, as JAX lowered it, and its callbacks."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxlib.mlir import ir

from fusel.compiler.watching import WATCHERS
from fusel.errors import ArgumentError, UnsupportedError
from fusel.forks import cached_property
from fusel.hlo.shape import Dims, Shape
from fusel.hlo.tiling import Tiling
from fusel.jax.constants import CONSTANT_TARGET, detach_constants, text_if_small
from fusel.jax.mlir import copy_module, entry_function, shape_of
from fusel.runtime.imports import Callback

if TYPE_CHECKING:
    from fusel.hlo.module import Module

_CALL_TARGET = re.compile(r'stablehlo\.custom_call @"?+([^"(]++)')
_LAYOUT = re.compile(r"\{([\d,]*+)")
_INSPECTION_TARGET = "InspectSharding"
_READ_AS_OPERATIONS = ("mhlo.", "CustomSPMDPartitioning", CONSTANT_TARGET)
_ANSWERS_TO_JAX = ("tf.aliasing_output", "jax.buffer_donor", "mhlo.layout_mode", "mhlo.memory_kind")


class Port(NamedTuple):
    """A parameter or a result, whole."""

    shape: Shape
    type: str
    marks: Mapping[str, Any]  # MLIR attributes.

    @property
    def memory_kind(self) -> str:
        return str(self.marks["mhlo.memory_kind"].value) if "mhlo.memory_kind" in self.marks else "device"

    @property
    def layout(self) -> Dims:
        """The axes from minor to major. Tiles mean nothing on a CPU."""
        if "mhlo.layout_mode" in self.marks and (
            listed := _LAYOUT.match(self.marks["mhlo.layout_mode"].value)
        ):
            return tuple(map(int, re.findall(r"\d+", listed[1])))
        return tuple(range(len(self.shape.dims) - 1, -1, -1))

    @property
    def is_donated(self) -> bool:
        return "tf.aliasing_output" in self.marks or "jax.buffer_donor" in self.marks

    def declaration(self, replaced: Mapping[str, object] = {}) -> str:
        """Its type, with those of its marks that jaxlib reads for itself."""
        if not self.marks and not replaced:
            return self.type
        marks = {key: self.marks.get(key) for key in _ANSWERS_TO_JAX} | dict(replaced)
        listed = ", ".join(f"{key} = {value}" for key, value in marks.items() if value is not None)
        return f"{self.type} {{{listed}}}"


class Source:
    def __init__(
        self,
        module: Any,
        callbacks: Sequence[Callback],
        devices: Sequence[int],
        heeds_layouts: bool = True,
        has_own_buffers: bool = True,
    ) -> None:
        """`devices` are the numbers of those that it runs on, one for each partition, and maybe more."""
        # JAX keeps an executable for as long as its module lives, so the executable must not hold that.
        self.module = module = copy_module(module)
        self.callbacks, self.heeds_layouts = callbacks, heeds_layouts
        attributes = module.operation.attributes
        self.name: str = attributes["sym_name"].value if "sym_name" in attributes else "main"
        self.parameters, self.results = _ports(module.operation)
        replicas, self.partitions = (
            attributes[key].value if key in attributes else 1
            for key in ("mhlo.num_replicas", "mhlo.num_partitions")
        )
        if replicas != 1:
            raise UnsupportedError(f"{self.name} has {replicas} replicas; JAX's own programs have partitions")
        if len(devices) < self.partitions:
            raise ArgumentError(
                f"{self.name} is a program for {self.partitions} devices, not for {len(devices)}"
            )
        self.devices = devices[: self.partitions]
        self.closed_over = [
            number for number, port in enumerate(self.parameters) if "jax.const" in port.marks
        ]
        # Only the plugin's own buffers can be recognised when they come again.
        ports = self.parameters if has_own_buffers and self.partitions == 1 else ()
        self.immutable = [number for number, port in enumerate(ports) if not port.is_donated]
        self.has_weights = False  # Which its text lacks, so that the text does not tell programs apart.
        self._is_inspected = False
        self._unread: list[str] = []

    def prepare(self) -> tuple[str, Callable[[], Module], list[Callback]]:
        """The text that identifies the program, the function that reads it, and what its host calls call.

        The text has no source lines, so that editing a script leaves its programs in the cache.
        """
        whole = text_if_small(self.module)
        module, detached = (self.module, {}) if whole else detach_constants(self.module)
        operation, callbacks, self.has_weights = module.operation, list(self.callbacks), bool(detached)
        text = whole or operation.get_asm(assume_verified=True)
        targets = {name for name in _CALL_TARGET.findall(text) if not name.startswith(_READ_AS_OPERATIONS)}
        self._is_inspected = _INSPECTION_TARGET in targets
        if foreign := _unknown(targets):
            from fusel.jax.ffi.binding import bind_foreign_calls

            operation = operation.clone(ip=False)
            callbacks += bind_foreign_calls(operation, foreign, self.callbacks, self.devices)
            text = operation.get_asm()
        unread = self._unread = [] if WATCHERS else [text]

        def parse() -> Module:
            """After the first time, it is for a report or a profile, and these show source lines."""
            from fusel.stablehlo.reader import (
                parse_stablehlo,
            )  # Not needed while the cache has every program.

            written = unread.pop() if unread else operation.get_asm(enable_debug_info=True)
            parsed = parse_stablehlo(written, f"<{self.name}>", detached, is_verified=True)
            parsed.fixed_parameters = frozenset(self.closed_over)
            parsed.immutable_parameters = frozenset(self.immutable)
            return parsed

        return text, parse, callbacks

    def forget_text(self) -> None:
        self._unread.clear()

    @cached_property
    def tilings(self) -> tuple[list[Tiling], list[Tiling]]:
        """How the parameters and the results are dealt out. What JAX left open, Shardy's propagation says."""
        sides = self.parameters, self.results
        if self.partitions == 1 and not self._is_inspected:
            parameters, results = ([Tiling.replicated(port.shape.rank, 1) for port in side] for side in sides)
            return parameters, results
        from fusel.jax import inspection, shardings

        operation = self.module.operation
        is_open = any(shardings.is_open(port.marks) for side in sides for port in side)
        if self.partitions > 1 and (self._is_inspected or is_open):
            sides = _ports(operation := shardings.propagated(operation))
        meshes = shardings.declared_meshes(operation) if self.partitions > 1 else {}
        if self._is_inspected:
            inspection.report_shardings(operation, _INSPECTION_TARGET, meshes)
        parameters, results = (
            [shardings.tiling_of(port.shape, port.marks, meshes, self.partitions) for port in side]
            for side in sides
        )
        return parameters, results

    def stub(self, parameters: Sequence[str], body: str) -> Any:
        """A module with these declarations of parameters, whose `body` takes `%pN` and makes `%rN`."""
        taken = ", ".join(f"%p{number}: {declared}" for number, declared in enumerate(parameters))
        given = ", ".join(port.declaration() for port in self.results)
        returned = ", ".join(f"%r{number}" for number in range(len(self.results)))
        types = f": {', '.join(port.type for port in self.results)}" if self.results else ""
        text = f"func.func public @main({taken}) -> ({given}) {{\n{body}\nreturn {returned} {types} }}"
        stub = ir.Module.parse(text, self.module.context)
        stub.operation.attributes["sym_name"] = ir.StringAttr.get(self.name, self.module.context)
        return stub


def _unknown(targets: set[str]) -> set[str]:
    if not targets:
        return targets
    from fusel.hlo.ops.custom_calls import is_known_target

    return {name for name in targets if not is_known_target(name)}


def _ports(operation: Any) -> tuple[list[Port], list[Port]]:
    main = entry_function(operation)

    def side(types: Sequence[Any], name: str) -> list[Port]:
        marks = main.attributes[name] if name in main.attributes else [()] * len(types)
        return [
            Port(shape_of(text := str(kind)), text, {mark.name: mark.attr for mark in each})
            for kind, each in zip(types, marks, strict=True)
        ]

    return side(main.type.inputs, "arg_attrs"), side(main.type.results, "res_attrs")
