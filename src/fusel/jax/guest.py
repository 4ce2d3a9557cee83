"""Runs a program of `fusel.jit` on the arrays of JAX's stock CPU backend.

Only that backend can make and donate its arrays, and only JAX's native dispatcher can do so cheaply. So they
are given a program of one foreign call, whose handler is fusel's code.
"""

import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from fusel.compiler.fixed_arguments import BoundOnCall
from fusel.compiler.watching import WATCHERS
from fusel.errors import UnsupportedError
from fusel.hlo.dtype import Array, DType
from fusel.hlo.shape import Shape
from fusel.jax import private
from fusel.jax.mlir import custom_call_text
from fusel.jax.plugin.handles import GUEST, Handle
from fusel.jax.plugin.library import plugin_library
from fusel.jax.programs import Compiled, as_tuple
from fusel.jax.source import Port, Source
from fusel.jax.status import Code, StatusError
from fusel.jax.words import words_at
from fusel.runtime.executable import Executable
from fusel.runtime.lowlevel.binding import brief_table
from fusel.runtime.memory import Region

_TARGET = "fusel_program"
_failures: dict[int, BaseException] = {}  # By the number in their message, on their way through XLA.
_failure_numbers = itertools.count()


def compile_guest(
    backend: Any, module: Any, devices: Any, options: Any, callbacks: Sequence[Any], device: str
) -> tuple[Any, bool]:
    """XLA's executable, and whether it may fail with an exception that `original_failure` recovers."""
    if backend.platform != "cpu":
        raise UnsupportedError(
            f"fusel.jit runs on the CPU, but this call is placed on {backend.platform}; "
            "set JAX_PLATFORMS=cpu, or call it under jax.default_device(jax.devices('cpu')[0])"
        )
    if len(devices) != 1:
        raise UnsupportedError(
            f"on JAX's own backend fusel.jit runs on one device, but this call spans {len(devices)}; "
            "set FUSEL_JAX=1"
        )
    _register_handler()
    guest = _Guest(
        Compiled(
            Source(module, callbacks, [devices[0].id], heeds_layouts=False, has_own_buffers=False), device
        )
    )
    # XLA keeps a callback alive with its executable, and runs a program that has one on the caller's thread.
    return backend.compile_and_load(guest.outline(), devices, options, [guest]), guest.calls_python


def original_failure(error: Exception) -> BaseException | None:
    found = re.search(r"\(fusel's failure (\d+)\)", str(error))
    return _failures.pop(int(found[1]), None) if found else None


@cache
def _register_handler() -> None:
    private.watch_ffi_registrations()
    private.register_cpu_handler(_TARGET, plugin_library().guest_handler())


class _Guest(Handle):
    """Its calls take the addresses of two lists, those of the arguments' addresses and of the results'."""

    def __init__(self, compiled: Compiled) -> None:
        super().__init__(GUEST)
        self._compiled = compiled
        # Such calls are waited for, which a profile needs too.
        self.calls_python = bool(compiled.callbacks or WATCHERS) or compiled.device != "cpu"
        itself: Any = weakref.proxy(self)
        self.fill(
            call=self.reference(partial(_Guest._call_first, itself)),
            traced_call=self.reference(self._guarded(partial(_call_copying, compiled, compiled.traced_call))),
        )

    def __call__(self) -> None:
        """XLA takes only callables."""

    def _guarded(self, call: Callable[[int, int], object]) -> Callable[[int, int], object]:
        return partial(_keep_failure, call) if self.calls_python else call

    def _call_first(self, inputs: int, outputs: int) -> None:
        """JAX gives an executable the same constants every time, so its prologue runs just now."""
        compiled = self._compiled
        assert compiled.program
        loaded = compiled.program.executable
        if isinstance(loaded, BoundOnCall):
            loaded = loaded.load(_views(inputs, compiled.source.parameters))
        direct = loaded.call_at if isinstance(loaded, Executable) else None
        call = self._guarded(direct or partial(_call_copying, compiled, loaded.call))
        self.fill(call=self.reference(call), brief_table=brief_table(direct) if call is direct else 0)
        call(inputs, outputs)

    def outline(self) -> Any:
        source = self._compiled.source
        lines: list[str] = []
        aliases = dict(self._compiled.interface.aliases) if self._compiled.device == "cpu" else {}
        declared, operands, results = [], [], []
        for number, port in enumerate(source.parameters):
            alias = f"{aliases[number]} : i32" if number in aliases else None
            is_donor = "true" if port.is_donated and not alias else None
            declared.append(port.declaration({"tf.aliasing_output": alias, "jax.buffer_donor": is_donor}))
            operands.append(_unpack(port, f"%p{number}", lines))
        after: list[str] = []
        for number, port in enumerate(source.results):
            results.append(_pack(port, f"%r{number}", after))
        shared = ", ".join(
            f"#stablehlo.output_operand_alias<output_tuple_indices = [{result if len(results) > 1 else ''}], "
            f"operand_index = {operand}, operand_tuple_indices = []>"
            for operand, result in aliases.items()
        )
        attributes = (
            f"api_version = 4 : i32, backend_config = {{guest = {self.address} : i64}}, "
            f"has_side_effect = true, output_operand_aliases = [{shared}]"
        )
        return source.stub(
            declared, "\n".join([*lines, custom_call_text(_TARGET, attributes, operands, results), *after])
        )


def _forms(port: Port) -> list[str]:
    """XLA packs types narrower than a byte, and fusel does not. The types on the way from its to ours."""
    shape = port.shape
    if shape.dtype.bits >= 8 or shape.dtype in (DType.PRED, DType.TOKEN):
        return []
    dims = "".join(f"{size}x" for size in shape.dims)
    return [f"tensor<{dims}ui{shape.dtype.bits}>", f"tensor<{dims}ui8>"]


def _unpack(port: Port, name: str, lines: list[str]) -> tuple[str, str]:
    if not (forms := _forms(port)):
        return name, port.type
    lines.append(f"{name}_bits = stablehlo.bitcast_convert {name} : ({port.type}) -> {forms[0]}")
    lines.append(f"{name}_bytes = stablehlo.convert {name}_bits : ({forms[0]}) -> {forms[1]}")
    return f"{name}_bytes", forms[1]


def _pack(port: Port, name: str, lines: list[str]) -> tuple[str, str]:
    if not (forms := _forms(port)):
        return name, port.type
    lines.append(f"{name}_bits = stablehlo.convert {name}_bytes : ({forms[1]}) -> {forms[0]}")
    lines.append(f"{name} = stablehlo.bitcast_convert {name}_bits : ({forms[0]}) -> {port.type}")
    return f"{name}_bytes", forms[1]


def _view(address: int, shape: Shape) -> Array:
    return Region(address, shape).on_host() if shape.byte_size else np.zeros(shape.dims, shape.dtype.numpy)


def _views(addresses: int, ports: Sequence[Port]) -> list[Array]:
    return [_view(words_at(addresses)[number], port.shape) for number, port in enumerate(ports)]


def _call_copying(compiled: Compiled, call: Callable[..., Any], inputs: int, outputs: int) -> None:
    """The views die with the call, so those that a prologue would keep are copies."""
    ports = compiled.source.parameters
    arguments = [
        x.copy() if "jax.const" in port.marks else x
        for x, port in zip(_views(inputs, ports), ports, strict=True)
    ]
    results = as_tuple(call(*arguments))
    for destination, result in zip(_views(outputs, compiled.source.results), results, strict=True):
        destination[...] = result


def _keep_failure(call: Callable[[int, int], object], inputs: int, outputs: int) -> None:
    try:
        call(inputs, outputs)
    except Exception as error:
        _failures[number := next(_failure_numbers)] = error
        raise StatusError(Code.INTERNAL, f"{error!r} (fusel's failure {number})") from None
