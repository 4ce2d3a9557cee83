"""Every use of JAX's private modules, so that a new version of JAX is checked against this one file."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import (
    compiler,
    config,
    core,
    distributed,
    profiler,
    source_info_util,
    traceback_util,
    xla_bridge,
)
from jax._src.interpreters import mlir, pxla
from jax._src.lax import lax as lax_rules
from jax._src.lib import _jax, xla_client
from jaxlib.mlir.dialects import stablehlo

from fusel.errors import ArgumentError
from fusel.hlo.dtype import Array
from fusel.jax.platform import PLATFORM
from fusel.runtime.imports import capsule_address

Function = Callable[..., Any]

traceback_util.register_exclusion(__file__)  # The patches are as little the user's concern as JAX's frames.


def _wrap(owner: Any, name: str, wrapper: Function) -> None:
    """Patch a function. `wrapper` gets the original, and then its arguments."""
    original = getattr(owner, name)
    setattr(
        owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    )


# `fusel.profile`.


@contextmanager
def lowering_afresh() -> Iterator[None]:
    """Have JAX compile every function again, with whole call stacks, and once more afterwards."""
    limit = config.traceback_in_locations_limit.value
    jax.clear_caches()
    jax.config.update("jax_traceback_in_locations_limit", -1)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)
        jax.clear_caches()


def replayed_stack() -> list[tuple[str, int]]:
    """The paths and lines of the traced operation that JAX is running or transposing, innermost first."""
    traceback = source_info_util._source_info_context.context.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


# `fusel.jit`.


def is_transforming() -> bool:
    """Whether the caller is inside `grad`, `vmap`, `jit` or another transformation."""
    return not core.trace_state_clean()


def is_debugging() -> bool:
    """Whether JAX has been asked to run, or to watch, one operation at a time."""
    return bool(config.disable_jit.value or config.debug_nans.value or config.debug_infs.value)


def static_arguments(jitted: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The positions and names of the static arguments, each completed from the other."""
    return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames


def dispatcher(jitted: Any, on_miss: Function) -> tuple[Function, Function]:
    """JAX's native dispatcher for `jitted`, with another slow path, and the original slow path.

    A slow path takes a call's arguments, and returns its result, what the dispatcher may keep, and False.
    """
    kind: Any = type(jitted)
    state, twin = jitted.__getstate__(), kind.__new__(kind)
    twin.__setstate__(state | {"cache_miss": on_miss})
    vars(twin).update(vars(jitted))
    return twin, state["cache_miss"]


def with_own_constants(kept: Any, lower: Callable[[], Any]) -> Any:
    """What the dispatcher keeps, but with copies of closed-over NumPy arrays, which JAX may only view."""
    if kept is None or not kept.const_args:
        return kept
    pairs = zip(lower()._lowering.const_args, kept.const_args, strict=True)
    own = [jax.device_put(np.array(x), x.sharding) if _is_view(x, origin) else x for origin, x in pairs]
    return kept._replace(const_args=own)


def _is_view(array: Any, origin: Any) -> bool:
    return (
        not isinstance(origin, jax.Array) and array.unsafe_buffer_pointer() == np.asarray(origin).ctypes.data
    )


def lowered_constants(lowered: Any) -> tuple[int, list[Array]]:
    """How many tokens lead the parameters, and the values of the closed-over arrays that follow them."""
    lowering = lowered._lowering
    is_key = functools.partial(jax.dtypes.issubdtype, b=jax.dtypes.prng_key)
    values = [jax.random.key_data(x) if is_key(x.dtype) else x for x in lowering.const_args]
    arrays = [np.asarray(x, jax.typeof(x).dtype) for x in values]
    return len(lowering.compile_args["ordered_effects"]), arrays


def intercept_compiling(option: str, compile_module: Function) -> None:
    """Programs with this compiler option go to `compile_module`, past JAX's persistent cache.

    It takes the option's value, the backend, the module, its devices, the other options and the callbacks.
    """

    def divert(
        original: Function, backend: Any, module: Any, devices: Any, options: Any, callbacks: Any, *rest: Any
    ) -> Any:
        others = dict(options.env_option_overrides)
        if option not in others:
            return original(backend, module, devices, options, callbacks, *rest)
        value = others.pop(option)
        options.env_option_overrides = list(others.items())
        return compile_module(value, backend, module, rest[0], options, callbacks)

    _wrap(compiler, "compile_or_get_cached", divert)


def register_cpu_handler(name: str, capsule: object) -> None:
    _jax.register_custom_call_target(name, capsule, "Host", 1)


# Artifacts.


class Export(NamedTuple):
    """What running a `jax.export` artifact needs."""

    bytecode: bytes
    platforms: list[str]
    arguments: list[Any]  # Abstract values; a typed key appears as its data.
    kept_arguments: list[int]  # The positions of those that the bytecode takes.

    def argument_types(self) -> list[Any]:
        """In the current MLIR context. Symbolic sizes are dynamic."""
        tensor = mlir.ir.RankedTensorType
        return [
            tensor.get(
                [size if isinstance(size, int) else tensor.get_dynamic_size() for size in aval.shape],
                mlir.dtype_to_ir_type(aval.dtype),
            )
            for aval in self.arguments
        ]


def read_export(data: bytes) -> Export:
    """`jax.export.deserialize` would need the exporter's pytree classes and devices, which we do without."""
    serialization = import_module("jax._src.export.serialization")
    table = serialization.ser_flatbuf.Exported.GetRootAsExported(data)
    avals = [table.UniqueAvals(table.InAvalsIdxs(i)) for i in range(table.InAvalsIdxsLength())]
    scope = jax.export.SymbolicScope(())
    return Export(
        bytecode=table.MlirModuleSerializedAsNumpy().tobytes(),
        platforms=[table.Platforms(i).decode() for i in range(table.PlatformsLength())],
        arguments=[
            core.physical_aval(serialization._deserialize_aval(aval, scope=scope, sharding=None))
            for aval in avals or [table.InAvals(i) for i in range(table.InAvalsLength())]
        ],
        kept_arguments=[table.ModuleKeptVarIdx(i) for i in range(table.ModuleKeptVarIdxLength())],
    )


def read_bytecode(data: bytes) -> Any:
    """The MLIR module in StableHLO bytecode, whether that is a portable artifact or not."""
    with mlir.make_ir_context():
        return _jax.mlir.deserialize_portable_artifact(data)


def refine_shapes(module: Any) -> Any:
    """A static module, from one whose `main` has static arguments."""
    try:
        return mlir.refine_polymorphic_shapes(module)
    except ValueError as error:
        reason = str(error.__cause__).partition("\n")[0]
        raise ArgumentError(f"the program cannot take arguments of these shapes: {reason}") from None


def parse_module(program: Any) -> Any:
    """From text or bytecode. A module is returned as it is."""
    if isinstance(program, bytes) and program.startswith(b"ML\xefR"):
        return read_bytecode(program)
    return (
        mlir.ir.Module.parse(program, mlir.make_ir_context()) if isinstance(program, str | bytes) else program
    )


def tile_assignment(sharding: str) -> list[Array]:
    """The devices of a sharding in HLO's syntax, as `Tiling` takes them, if it cuts an array."""
    parsed = xla_client.HloSharding.from_string(sharding)
    if not parsed.is_tiled() or parsed.subgroup_types():
        return []
    dims = parsed.tile_assignment_dimensions()
    counts = dims[:-1] if parsed.replicate_on_last_tile_dim() else dims
    return [np.reshape(parsed.tile_assignment_devices(), (*counts, 1, -1))]


# The backend.


def stablehlo_version() -> list[int]:
    return [int(number) for number in stablehlo.get_current_version().split(".")]


def started_backend(name: str) -> Any:
    """None if no backend has started yet."""
    return xla_bridge.get_backend(name) if xla_bridge.backends_are_initialized() else None


def register_factory(name: str, start: Callable[[], Any]) -> None:
    """Importing the public name would add options to JAX, which then traces the running call again."""
    xla_bridge.register_backend_factory(name, start, fail_quietly=False)


def start_client(name: str, api: object, client_address: int) -> Any:
    if not _jax.pjrt_plugin_loaded(name):
        xla_client.load_pjrt_plugin_with_c_api(name, api)
        xla_client.initialize_pjrt_plugin(name)
    return xla_client.make_c_api_client(name, {"client": client_address}, None)


def is_ours(client: Any) -> bool:
    return PLATFORM in client.platform_version


def share_between_processes(key: str, value: int) -> tuple[int, list[int]]:
    """This process's number, and every process's value, through `jax.distributed`'s coordinator."""
    state = distributed.global_state
    if state.client is None or state.num_processes == 1:
        return 0, [value]
    state.client.key_value_set(f"{key}/{state.process_id}", str(value), allow_overwrite=True)
    patience = 60_000 * xla_bridge.cpu_get_global_topology_timeout_minutes.value
    told = [state.client.blocking_key_value_get(f"{key}/{n}", patience) for n in range(state.num_processes)]
    return state.process_id, list(map(int, told))


@functools.cache
def patch_clients(compile_and_load: Function, deserialize: Function, describe: Function) -> None:
    """PJRT passes no Python callables, and jaxlib expands special functions before a plugin sees them.

    So the plugin's programs are taken before they enter jaxlib. Each function gets the original first.
    """

    def only_ours(wrapper: Function) -> Function:
        return lambda original, client, *args, **kwargs: (
            wrapper(original, client, *args, **kwargs)
            if is_ours(client)
            else original(client, *args, **kwargs)
        )

    _wrap(_jax.Client, "compile_and_load", only_ours(compile_and_load))
    _wrap(_jax.Client, "deserialize_executable", only_ours(deserialize))
    _wrap(_jax.LoadedExecutable, "get_hlo_text", describe)
    _wrap(pxla.MeshComputation, "cost_analysis", _lowered_costs)
    _wrap(import_module("jax._src.dlpack"), "_to_dlpack", _export_alias)
    _wrap(_jax, "dlpack_managed_tensor_to_buffer", _import_memory)
    _wrap(xla_client, "encode_inspect_sharding_callback", _note_inspector)


def _lowered_costs(original: Function, lowering: Any) -> Any:
    backend = lowering.compile_args["backend"]
    return lowering.compile().cost_analysis() if backend and is_ours(backend) else original(lowering)


_inspectors: weakref.WeakValueDictionary[bytes, Function] = weakref.WeakValueDictionary()


def _note_inspector(original: Function, callback: Function) -> bytes:
    key: bytes = original(callback)
    _inspectors[key] = callback
    return key


def report_sharding(key: bytes, op_sharding: bytes | None) -> None:
    """None stands for a value inside `shard_map`."""
    if callback := _inspectors.get(key):
        (parsed := xla_client.OpSharding()).ParseFromString(op_sharding or b"")
        kind = xla_client.HloSharding
        callback(kind.manual() if op_sharding is None else kind.from_proto(parsed))


def _export_alias(original: Function, array: Any, *args: Any, **kwargs: Any) -> Any:
    """jaxlib's capsule would point to a freed buffer once its array was deleted. Nobody deletes this one."""
    [device] = array.devices()
    if not is_ours(device.client):
        return original(array, *args, **kwargs)
    if device.platform == PLATFORM:  # jaxlib exports only from its own platforms. That views our memory.
        [device] = jax.local_devices(backend="cpu")[:1]
        return original(jax.device_put(np.asarray(array), device), *args, **kwargs | {"src_device": device})
    alias = jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array])
    return original(alias, *args, **kwargs)


_BORROWED_ALIGNMENT = 16  # As on the stock backend, which foreign handlers count on.


def _import_memory(
    original: Function, capsule: object, device: Any, stream: Any, copy: bool | None, *rest: Any
) -> Any:
    """jaxlib would ask for a copy in a way that PJRT cannot pass on. Another layout is left to JAX."""
    if not is_ours(device.client):
        return original(capsule, device, stream, copy, *rest)
    view = original(capsule, device, stream, False, *rest[:1])
    if not copy and view.unsafe_buffer_pointer() % _BORROWED_ALIGNMENT == 0:
        return view
    if copy is None or copy:
        return jax.device_put(np.asarray(view), view.sharding)
    # JAX looks for these words.
    raise jax.errors.JaxRuntimeError(f"the memory is not aligned to {_BORROWED_ALIGNMENT} bytes.")


def default_options() -> Any:
    return xla_client.CompileOptions()


def device_list(devices: Sequence[Any]) -> Any:
    return xla_client.DeviceList(tuple(devices))


@functools.cache
def patch_exports(protect: Callable[[Any], Any]) -> None:
    """`protect` gives the module that is serialised for an export."""
    export = import_module("jax._src.export._export")
    _wrap(export, "_module_to_bytecode", lambda original, module: original(protect(module)))


@functools.cache
def export_as_for_cpu() -> None:
    """An export from the platform `fusel` is lowered for the CPU, and must say so to be called anywhere."""
    export = import_module("jax._src.export._export")
    _wrap(export, "default_export_platform", lambda original: original().replace(PLATFORM, "cpu"))


def _left_whole(primitive: Any, operation: Any) -> tuple[Any, Any]:
    def rule(context: Any, x: Any, **parameters: Any) -> Any:
        if np.issubdtype(context.avals_in[0].dtype, np.complexfloating):
            return [operation(x)]
        return mlir._lowerings[primitive].rule(context, x, **parameters)

    return primitive, rule


# On complex numbers, JAX expands these into formulas that overflow where the result fits.
_OWN_FUNCTIONS: Any = (
    _left_whole(jax.lax.sin_p, stablehlo.sine),
    _left_whole(jax.lax.cos_p, stablehlo.cosine),
    _left_whole(jax.lax.logistic_p, stablehlo.logistic),
    # For a CPU, JAX would multiply every row by every group.
    (lax_rules.ragged_dot_general_p, functools.partial(lax_rules._ragged_dot_general_lower, platform="cpu")),
)
_is_for_fusel = ContextVar("is_for_fusel", default=False)


@contextmanager
def lowering_for_fusel() -> Iterator[None]:
    """On whichever backend the call is placed."""
    patch_lowering()
    token = _is_for_fusel.set(True)
    try:
        yield
    finally:
        _is_for_fusel.reset(token)


@functools.cache
def patch_lowering() -> None:
    """JAX and its libraries choose linear algebra, callbacks and donation by the name of the platform."""

    def lower(original: Function, *args: Any, platforms: Sequence[str], backend: Any, **kwargs: Any) -> Any:
        given = kwargs["lowering_parameters"]
        is_for_fusel = _is_for_fusel.get() or (isinstance(backend, _jax.Client) and is_ours(backend))
        if is_for_fusel and not given.override_lowering_rules:
            kwargs["lowering_parameters"] = replace(given, override_lowering_rules=_OWN_FUNCTIONS)
        if PLATFORM in platforms:
            platforms, backend = ["cpu" if name == PLATFORM else name for name in platforms], None
        return original(*args, platforms=platforms, backend=backend, **kwargs)

    _wrap(mlir, "lower_jaxpr_to_module", lower)


is_tracing = jax.profiler.TraceAnnotation.is_enabled


def watch_profiler(on_start: Callable[[], object]) -> None:
    """`on_start` is called before anything can be recorded: at once, if that is so already."""

    def start(original: Function, *args: Any, **kwargs: Any) -> Any:
        on_start()
        return original(*args, **kwargs)

    def start_session(session: Any, *args: Any, **kwargs: Any) -> None:
        start(kind.__init__, session, *args, **kwargs)

    native: Any = profiler._profiler
    kind = native.ProfilerSession  # Its own constructor cannot be replaced.
    native.ProfilerSession = type(kind.__name__, (kind,), {"__init__": start_session})
    _wrap(native, "start_server", start)
    if is_tracing() or profiler._profiler_server is not None:
        on_start()


def traced(name: str, facts: Mapping[str, str], function: Function, *args: Any) -> Any:
    with jax.profiler.TraceAnnotation(name, **facts):
        return function(*args)


# The FFI.

_targets: dict[str, Any] = {}
_types: list[Mapping[str, Any]] = []


@functools.cache
def watch_ffi_registrations() -> None:
    """jaxlib lists its handlers, but without the one that instantiates, and without the deleters of types."""

    def add_target(name: str, handler: Any, platform: str, api_version: int = 0, traits: Any = 0) -> None:
        _jax.register_custom_call_target(name, handler, platform, api_version, traits)
        _targets[name] = handler if api_version == 0 or isinstance(handler, dict) else {"execute": handler}

    def add_type(name: str, description: Any) -> None:
        _jax.register_custom_type(name, description)
        _types.append(description)

    xla_client.register_custom_type_handler("cpu", add_type)  # First, since waiting targets need their types.
    xla_client.register_custom_call_handler("cpu", add_target)
    host = xla_client.xla_platform_names.get("cpu", "cpu")  # If the stock client came first, these are its.
    xla_client._custom_callback_handler[host], xla_client._custom_type_id_handler[host] = add_target, add_type


def ffi_target(name: str) -> dict[str, int] | int | None:
    """The address of the handler for each stage, or that of an untyped function."""
    found = _targets.get(name) or xla_client.custom_call_targets("Host").get(name)
    if isinstance(found, dict):
        return {stage: capsule_address(capsule) for stage, capsule in found.items()}
    return None if found is None else capsule_address(found)


def type_deleter(type_id: int) -> int:
    """The address of the function that frees a handler's state, or 0."""
    for each in _types:
        if (
            "type_info" in each
            and ctypes.c_int64.from_address(capsule_address(each["type_id"])).value == type_id
        ):
            return (ctypes.c_int64 * 3).from_address(capsule_address(each["type_info"]))[2]
    return 0
