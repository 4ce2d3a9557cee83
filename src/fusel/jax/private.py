"""Every use of JAX's private modules, so that a new version of JAX is checked against this one file."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
from jax._src import compiler, config, core, dtypes, tree_util, xla_bridge
from jax._src.array import ArrayImpl
from jax._src.interpreters import mlir
from jax._src.lax import lax as lax_rules
from jax._src.lib import _jax, xla_client
from jax.sharding import Mesh, NamedSharding
from jaxlib.mlir.dialects import stablehlo

from fusel.errors import ArgumentError, UnsupportedError
from fusel.hlo.dtype import Array
from fusel.jax.constants import Detached, detach_constants, sending
from fusel.jax.platform import PLATFORM

Reader = Callable[[Any], Array]
Writer = Callable[[Array], Any]

_parse_arguments = _jax.jax_jit.parse_arguments
_device_put = _jax.batched_device_put
_KeyArray = import_module(
    "jax._src.prng" if find_spec("jax._src.prng") else "jax._src.random.prng"
).PRNGKeyArray


def is_transforming() -> bool:
    """Whether the caller is inside `grad`, `vmap`, `jit` or another transformation."""
    return not core.trace_state_clean()


def is_debugging() -> bool:
    """Whether JAX has been asked to run, or to watch, one operation at a time."""
    return bool(config.disable_jit.value or config.debug_nans.value or config.debug_infs.value)


def static_arguments(jitted: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The positions and names of the static arguments, each completed from the other."""
    return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames


def flatten_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], positions: tuple[int, ...], names: tuple[str, ...]
) -> tuple[Hashable, list[Any]]:
    """All that decides which program a call runs, and the call's arrays. Typed keys appear as their data."""
    structure, leaves = _parse_arguments(
        args, tuple(kwargs.values()), tuple(kwargs), positions, names, tree_util.dispatch_registry
    )
    types = [x.aval if type(x) is ArrayImpl and not x._committed else _describe(x) for x in leaves]
    return (structure, config.trace_context(), *types), leaves


def _describe(leaf: Any) -> object:
    kind = type(leaf)
    if kind is np.ndarray:
        return leaf.shape, leaf.dtype
    if kind is ArrayImpl:
        return leaf.aval, leaf.sharding
    try:
        return kind, jax.typeof(leaf)
    except TypeError:
        return kind  # Tracing will refuse it, and name the argument.


def reader(leaf: Any) -> Reader:
    """The function that gives a NumPy array for any value that is described as `leaf` is."""
    if type(leaf) is ArrayImpl:
        return _read_array
    if isinstance(leaf, core.Ref):
        return lambda ref: reader(ref._refs._buf)(ref._refs._buf)
    if isinstance(leaf, _KeyArray):
        return lambda key: _read_array(key._base_array)
    aval = jax.typeof(leaf)
    if aval.dtype == dtypes.float0:
        return lambda _: np.zeros(aval.shape, np.bool_)
    dtype = aval.dtype
    return lambda value: np.asarray(value, dtype)


def _read_array(array: Any) -> Array:
    """A view of the array's own memory, except for types narrower than a byte, which JAX packs."""
    host: Array | None = array._npy_value
    if host is not None and not array.is_deleted():
        return host
    if array.aval.dtype.isbuiltin == 1:
        return np.asarray(array)
    # The buffer protocol has no name for the types of ml_dtypes, and finding that out is slow.
    return np.asarray(array._single_device_array_to_np_array_did_copy()[0])


def writer(aval: Any, sharding: Any, is_committed: bool) -> Writer:
    """The function that makes a JAX value of type `aval` around a NumPy array that nobody else holds."""
    if aval.dtype == dtypes.float0:
        return lambda _: np.zeros(aval.shape, dtypes.float0)
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        write_data = writer(core.physical_aval(aval), sharding, is_committed)
        return lambda host: _KeyArray(aval.dtype._impl, write_data(host))
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, aval.sharding.spec)
    devices = list(sharding.device_set)

    def write(host: Array) -> Any:
        host.setflags(write=False)
        array = _device_put(aval, sharding, (host,), devices, is_committed)
        array._npy_value = host  # JAX's own cache of the host value, which makes feeding it back free.
        return array

    return write


def overwrite(ref: Any, value: Any) -> None:
    ref._refs._buf._replace_with(value)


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
    (lax_rules.ragged_dot_general_p, partial(lax_rules._ragged_dot_general_lower, platform="cpu")),
)


def lower_for_fusel(traced: Any) -> Any:
    return traced.lower(_private_parameters=mlir.LoweringParameters(override_lowering_rules=_OWN_FUNCTIONS))


@dataclass(frozen=True)
class Lowering:
    """A traced function as StableHLO text, and how its parameters and results stand to Python's values.

    The parameters are tokens, constants, the call's arrays and closed-over refs, in that order. The results
    are tokens, the function's results and the new values of refs.
    """

    text: str
    detached: Detached
    token_count: int
    constants: Sequence[Any]
    closed_refs: Sequence[Any]
    writers: Sequence[Writer]  # For the results after the tokens.
    updated_refs: Sequence[int]  # For each of the last results, a position among the arrays and closed refs.
    result_tree: Any
    callbacks: Sequence[Callable[..., Sequence[Array]]]


def unpack(lowered: Any) -> Lowering:
    lowering = lowered._lowering
    facts = lowering.compile_args
    if facts["backend"].platform not in ("cpu", PLATFORM):
        raise UnsupportedError(
            f"fusel.jit runs on the CPU, but this call is placed on {facts['backend'].platform}; "
            "set JAX_PLATFORMS=cpu, or call it under jax.default_device(jax.devices('cpu')[0])"
        )
    if facts["num_devices"] != 1:
        raise UnsupportedError(f"fusel.jit runs on one device, but this call spans {facts['num_devices']}")
    mutation, constants = facts["mut"], lowering.const_args
    sharding = _result_sharding(lowering)
    module, detached = detach_constants(lowered.compiler_ir("stablehlo"))  # Its HLO would turn x + 0 into x.
    return Lowering(
        text=module.operation.get_asm(enable_debug_info=True),
        detached=detached,
        token_count=len(facts["ordered_effects"]),
        constants=constants,
        closed_refs=mutation.in_mut if mutation else (),
        writers=[writer(aval, sharding, facts["committed"]) for aval in facts["global_out_avals"]],
        updated_refs=[i - len(constants) for i in mutation.out_mut if i is not None] if mutation else (),
        result_tree=lowered.out_tree,
        callbacks=facts["host_callbacks"],
    )


def _result_sharding(lowering: Any) -> Any:
    """On one device, all that a sharding tells is the device, and the mesh if the call has one."""
    facts = lowering.compile_args
    shardings = (*facts["in_shardings"], *facts["out_shardings"], *facts["intermediate_shardings"])
    meshes = (facts["context_mesh"], *(getattr(sharding, "mesh", None) for sharding in shardings))
    for mesh in meshes:
        if isinstance(mesh, Mesh) and not mesh.empty:
            return NamedSharding(mesh, jax.P())
    return jax.device_put(np.False_, lowering._device_list[0]).sharding


@dataclass(frozen=True)
class Export:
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


_CALLBACKS_OPTION = "fusel_callbacks"
_waiting_callbacks: dict[int, Sequence[Any]] = {}  # By ticket, while their program is being compiled.
_tickets = itertools.count()
_ONLY_ON_PLUGIN_OPTION = "fusel_only"


class PlacedElsewhere(Exception):
    """A call that would have run on another backend than the plugin."""


def jit_on_plugin(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """`jax.jit`, but a call that XLA would have to compile raises `PlacedElsewhere`."""
    return jax.jit(function, compiler_options={_ONLY_ON_PLUGIN_OPTION: True}, **options)


def platform_of(lowered: Any) -> str:
    return str(lowered._lowering.compile_args["backend"].platform)


def register_backend(api: object) -> None:
    """Add a PJRT plugin for which JAX lowers programs exactly as it does for the CPU."""
    xla_bridge.register_plugin(PLATFORM, c_api=api)
    xla_bridge._backend_factories[PLATFORM].experimental = False
    lower, compile_and_load = mlir.lower_jaxpr_to_module, compiler.backend_compile_and_load

    # JAX and its libraries choose linear algebra, callbacks and donation by the name of the platform.
    @functools.wraps(lower)
    def lower_as_cpu(*args: Any, platforms: Sequence[str], backend: Any, **kwargs: Any) -> Any:
        if PLATFORM in platforms:
            platforms, backend = ["cpu" if name == PLATFORM else name for name in platforms], None
            if not (given := kwargs["lowering_parameters"]).override_lowering_rules:
                kwargs["lowering_parameters"] = replace(given, override_lowering_rules=_OWN_FUNCTIONS)
        return lower(*args, platforms=platforms, backend=backend, **kwargs)

    # PJRT has no way to pass a Python callable, so the compile options carry a ticket for them.
    @functools.wraps(compile_and_load)
    def compile_with_ticket(
        backend: Any, module: Any, executable_devices: Any, options: Any, host_callbacks: Sequence[Any]
    ) -> Any:
        if backend.platform != PLATFORM and _ONLY_ON_PLUGIN_OPTION in dict(options.env_option_overrides):
            raise PlacedElsewhere
        if backend.platform != PLATFORM or not host_callbacks:
            return compile_and_load(backend, module, executable_devices, options, host_callbacks)
        _waiting_callbacks[ticket := next(_tickets)] = host_callbacks
        options.env_option_overrides += [(_CALLBACKS_OPTION, ticket)]
        try:
            return compile_and_load(backend, module, executable_devices, options, ())
        finally:
            del _waiting_callbacks[ticket]

    @functools.wraps(compile_and_load)
    def compile_without_constants(backend: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        with sending(module) if backend.platform == PLATFORM else nullcontext(module) as sent:
            return compile_with_ticket(backend, sent, *args, **kwargs)

    mlir.lower_jaxpr_to_module, compiler.backend_compile_and_load = lower_as_cpu, compile_without_constants
    # An export is then for the CPU too, and must say so to be called, here or in another process.
    export = import_module("jax._src.export._export")
    export_platform = export.default_export_platform
    vars(export).update(default_export_platform=lambda: export_platform().replace(PLATFORM, "cpu"))


def callbacks_for(compile_options: bytes) -> Sequence[Any]:
    if _CALLBACKS_OPTION.encode() not in compile_options:
        return ()
    options = dict(xla_client.CompileOptions.ParseFromString(compile_options).env_option_overrides)
    return _waiting_callbacks[options[_CALLBACKS_OPTION]]


def stablehlo_version() -> list[int]:
    return [int(number) for number in stablehlo.get_current_version().split(".")]


@dataclass(frozen=True)
class SentProgram:
    """What JAX asks a plugin to compile."""

    name: str
    text: str  # With no source lines, so that editing a script leaves its programs in the cache.
    donated: list[int]  # Numbers of parameters.
    closed_over: list[int]  # The same, for constants that JAX passes as arguments.
    device_count: int


def decode_program(bytecode: bytes) -> SentProgram:
    module = read_bytecode(bytecode)
    attributes = module.operation.attributes
    main: Any = mlir.ir.SymbolTable(module.operation)["main"]
    with module.context:
        parameters = list(main.arg_attrs)
    counts = [
        attributes[key].value for key in ("mhlo.num_replicas", "mhlo.num_partitions") if key in attributes
    ]
    return SentProgram(
        name=attributes["sym_name"].value if "sym_name" in attributes else "main",
        text=module.operation.get_asm(),
        donated=[
            number
            for number, marks in enumerate(parameters)
            if "tf.aliasing_output" in marks or "jax.buffer_donor" in marks
        ],
        closed_over=[number for number, marks in enumerate(parameters) if "jax.const" in marks],
        device_count=math.prod(counts),
    )
