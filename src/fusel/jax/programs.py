"""Compiles what JAX sends, for the plugin and for `fusel.jit` alike.

A program that is only sharded automatically needs no partitioner within a process: it runs once, on whole
arrays and all threads. One that has a `shard_map` runs as a group, on threads or on the ranks of an MPI job.
"""

from __future__ import annotations

import hashlib
import io
import json
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax

from fusel.backends.protocol import AnyImage
from fusel.backends.table import find_backend
from fusel.compiler.driver import compile_module, compile_text
from fusel.compiler.fixed_arguments import BoundOnCall
from fusel.compiler.program import Program
from fusel.compiler.store.container import read_container, write_container
from fusel.compiler.store.image_sections import decode_code, encode_code
from fusel.compiler.unbound import Unbound
from fusel.errors import ArgumentError
from fusel.forks import cached_property
from fusel.hlo.dtype import Array
from fusel.jax import private
from fusel.jax.shards import Dealing, from_layout, to_layout
from fusel.jax.source import Source
from fusel.runtime.executable import Executable
from fusel.runtime.image import Image, Interface
from fusel.runtime.imports import Callback

if TYPE_CHECKING:
    from fusel.compiler.compilation import Compilation
    from fusel.hlo.module import Module

Call = Callable[..., Any]


class Compiled:
    """`call` takes the arrays of each device of this process in turn, and returns theirs in the same way.

    It may write over a writeable argument. A lone result need not be in a tuple. `traced_call` does the same,
    and shows its kernels to JAX's profiler.
    """

    def __init__(
        self,
        source: Source,
        device: str = "cpu",
        processes: Sequence[int] = (),
        stored: Unbound | None = None,
    ) -> None:
        """`processes` has the owner of each partition, for a program that spans several."""
        self.source, self.device = source, device
        text, self._parse, self.callbacks = source.prepare()
        self.fingerprint = hashlib.sha256(f"{source.devices}{text}".encode()).hexdigest().encode()
        self.program: Program | None = None
        self.image: AnyImage
        self.call: Call
        self.traced_call: Call
        if source.partitions > 1 and (processes or "sdy.manual_computation" in text):
            self.call, self.image = self._as_group(processes)
            self.traced_call = partial(private.traced, source.name, {}, self.call)
        else:
            if source.has_weights and not stored:
                self.program = compile_module(self._parse(), device, None, self.callbacks)
            else:
                key = f"{source.closed_over}{source.immutable}{text}"
                self.program = compile_text(key, self._parse, device, None, self.callbacks, stored)
            executable = self.program.executable
            self.image, calls = executable.image, [executable.call] * 2
            if device == "cpu" and isinstance(executable, Executable | BoundOnCall):
                calls = [executable.call_donating, _weakly(self._step)]
            self.call, self.traced_call = map(self._on_wholes, calls)
        self.call, self.traced_call = map(self._with_layouts, (self.call, self.traced_call))
        source.forget_text()

    @property
    def interface(self) -> Interface:
        return self.image.interface

    @property
    def code_bytes(self) -> int:
        return sum(map(len, self.image.objects)) if isinstance(self.image, Image) else 0

    def _on_wholes(self, call: Call) -> Call:
        source = self.source
        if source.partitions == 1:
            return call
        inputs, outputs = (
            [Dealing(port.shape, tiling) for port, tiling in zip(ports, tilings, strict=True)]
            for ports, tilings in zip((source.parameters, source.results), source.tilings, strict=True)
        )

        def call_once(*shards: Array) -> tuple[Array, ...]:
            results = call(*(each.join(shards[n :: len(inputs)]) for n, each in enumerate(inputs)))
            dealt = [each.split(whole) for each, whole in zip(outputs, as_tuple(results), strict=True)]
            return tuple(shard for own in zip(*dealt, strict=True) for shard in own)

        return call_once

    def _as_group(self, processes: Sequence[int]) -> tuple[Call, Any]:
        from fusel.distributed.plan import GroupPlan
        from fusel.distributed.program import GroupProgram
        from fusel.distributed.running.device import Host
        from fusel.distributed.running.job import current_job
        from fusel.distributed.topology import Topology

        count, width = self.source.partitions, len(self.source.parameters)
        group = GroupProgram(GroupPlan([self._partitioned(bool(processes))], topology=Topology(1, count)))
        host = Host(callbacks=self.callbacks, is_donating=True)
        image = group.device(0, count).code.image
        owners, own = tuple(processes), jax.process_index()
        local_count, threads = (owners.count(own), None) if owners else (count, group.load())

        def call(*shards: Array) -> tuple[Array, ...]:
            given = [shards[n * width : (n + 1) * width] for n in range(local_count)]
            results = (
                threads.run(given, host) if threads else group.run_rank(current_job(owners, own), given, host)
            )
            return tuple(shard for made in results for shard in made)

        return call, image

    def _partitioned(self, spans_processes: bool = False) -> Module:
        from fusel.distributed.partition import partition_shards

        source = self.source
        module = replace(self._parse(), fixed_parameters=frozenset())
        return partition_shards(module, source.partitions, *source.tilings, not spans_processes)

    def _with_layouts(self, call: Call) -> Call:
        """Code is for row-major arrays, so the rare others are rearranged on their way."""
        source = self.source
        inputs, outputs = (
            {
                n: port.layout
                for n, port in enumerate(ports)
                if port.marks and port.layout != tuple(sorted(port.layout)[::-1])
            }
            for ports in (source.parameters, source.results)
        )
        if not (source.heeds_layouts and (inputs or outputs)):
            return call
        shapes = [
            tiling.shard(port.shape) for port, tiling in zip(source.results, source.tilings[1], strict=True)
        ]

        def rearranging(*arrays: Array) -> tuple[Array, ...]:
            given = list(arrays)
            for number, layout in inputs.items():
                positions = slice(number, None, len(source.parameters))
                given[positions] = [from_layout(array, layout) for array in given[positions]]
            results = list(as_tuple(call(*given)))
            for number, layout in outputs.items():
                positions = slice(number, None, len(shapes))
                results[positions] = [
                    to_layout(array, shapes[number], layout) for array in results[positions]
                ]
            return tuple(results)

        return rearranging

    def compilation(self) -> Compilation:
        """The program once more, for a look at it. In a group it is that of the first device."""
        from fusel.compiler.compilation import Compilation
        from fusel.compiler.weights import lift_weights

        if self.program:
            module = self._parse()
            lift_weights(module)
        else:
            from fusel.distributed.lowering import lower
            from fusel.distributed.plan import GroupPlan
            from fusel.distributed.topology import Topology

            plan = GroupPlan([self._partitioned()], topology=Topology(1, self.source.partitions))
            module = lower(plan, 0).module
        backend = find_backend(self.device)
        return Compilation(module, backend, backend.machine())

    @cached_property
    def _stepper(self) -> Call:
        from fusel.jax.profiler import annotated_steps

        return annotated_steps(self.compilation(), self.callbacks)

    def _step(self, *arrays: Array) -> Any:
        return self._stepper(*arrays)

    def serialize(self) -> bytes:
        """JAX's module, and its code. Another release or CPU compiles the module again, as a group does."""
        file, bytecode, source = io.BytesIO(), io.BytesIO(), self.source
        source.module.operation.write_bytecode(bytecode)
        code = self.program.code if self.program and self.device == "cpu" else None
        facts = json.dumps({"callbacks": len(source.callbacks), "device": self.device})
        sections = encode_code(code, find_backend("cpu").machine()) if code else {}
        write_container(file, {"mlir": bytecode.getvalue(), "facts": facts.encode(), **sections})
        return file.getvalue()


def deserialize(
    data: bytes, callbacks: Sequence[Callback], devices: Sequence[int], processes: Sequence[int]
) -> Compiled:
    sections = read_container(io.BytesIO(data))
    if "mlir" not in sections:
        raise ArgumentError("this is not an executable that fusel's JAX backend has serialised")
    facts = json.loads(bytes(sections["facts"]))
    if facts["callbacks"] != len(callbacks):
        raise ArgumentError(
            f"the executable calls {facts['callbacks']} Python function(s), which its bytes lack"
        )
    source = Source(private.parse_module(bytes(sections["mlir"])), callbacks, devices)
    return Compiled(source, facts["device"], processes, decode_code(sections, find_backend("cpu").machine()))


def _weakly(method: Call) -> Call:
    """So that a program's memory does not wait for the cycle collector."""
    reference: Any = weakref.WeakMethod(method)
    return lambda *arrays: reference()(*arrays)


def as_tuple(results: Any) -> tuple[Array, ...]:
    return results if type(results) is tuple else (results,)
