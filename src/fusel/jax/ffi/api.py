"""The table of functions that a handler may call, as generated code. Its layout is that of version 0.5.

Like PJRT's, each function takes a structure that starts with its size, and returns an error or null.
"""

import ctypes
from enum import IntEnum
from functools import cache

import jax

from fusel.compiler.store.cache import cached_object
from fusel.jax import private
from fusel.jax.status import Code
from fusel.jax.words import Pool, words_at
from fusel.native.backend import Library
from fusel.native.builder import Builder
from fusel.native.system_calls import system_calls
from fusel.native.target import Target, host_target
from fusel.native.types import POINTER, S32, S64
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.runtime.lowlevel.foreign import WORD_BYTES, Record, immortal
from fusel.system import host

_VERSION = 0, 5
_FUNCTIONS = """Error_Create Error_GetDetails Error_Destroy Handler_Register Stream_Get Type_Register
    Context_Get State_Set State_Get Memory_Allocate Memory_Free ThreadPool_Schedule ThreadPool_NumThreads
    Future_Create Future_SetAvailable Future_SetError RunId_Get DeviceOrdinal_Get
    Context_FindExtension CustomOptions_Get"""
_NEW_ERROR = "new_error"
_IS_READY = "is_ready"
_ERROR_CREATE = 6  # Its word in the table.
STAGE_COUNT = 5


class Context(IntEnum):
    """The words of a call's context."""

    USER_DATA = 0
    THREADS = 1
    RUN = 2
    DEVICE = 3
    NO_OPTIONS = 4
    XLA_API = 5  # For a handler of jaxlib's, which takes some errors for XLA's own objects. Otherwise null.
    STATES = 6  # For each stage, the address of a `State`.


class State(IntEnum):
    OBJECT = 0
    TYPE = 1  # The address of its number.
    DELETER = 2  # Where the handler gives it, as older ones do.


class Error(IntEnum):
    CODE = 0
    MESSAGE = 1  # A string that it owns.


class Future(IntEnum):
    IS_READY = 0
    ERROR = 1


class Api:
    def __init__(self) -> None:
        target, names = host_target(), _FUNCTIONS.split()
        self._library = Library(
            [cached_object("FFI functions", target, _write_functions)], [*names, _IS_READY]
        )
        self._pool = pool = Pool()
        major, minor = _VERSION
        table = pool.sized(*pool.sized(major | minor << 32), 0, *map(self._library.address, names))
        self.address = pool.place(*table)
        self.free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("free", host.c_library))
        # A read from Python would not be ordered before those of the results.
        self.is_ready = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(self._library.address(_IS_READY))


@cache
def api() -> Api:
    made: Api = immortal(Api())
    return made


@cache
def xla_api() -> int:
    """XLA's own table, which it shows to a new handler when it asks for that one's version."""
    shown = []

    def answer(frame: int) -> None:
        _, extension, table = words_at(frame)[:3]
        shown.append(table)
        ctypes.memmove(words_at(extension)[3] + WORD_BYTES, table + 2 * WORD_BYTES, 3 * WORD_BYTES)

    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(answer)
    private.register_cpu_handler(f"fusel_probe_{id(immortal(handler))}", jax.ffi.pycapsule(handler))
    return int(shown[0])


def _write_functions(target: Target) -> str:
    unit = Unit(target)

    def define(name: str) -> tuple[Builder, Record]:
        f = unit.define(name, [POINTER], POINTER, is_exported=True)
        return f, Record(f, f.parameters[0])

    _write_errors(unit, *(define(f"Error_{name}") for name in ("Create", "GetDetails", "Destroy")))
    for name, reason in {
        "Handler_Register": "handlers are registered through jax.ffi",
        "Type_Register": "types are registered through jax.ffi",
    }.items():
        _fail(define(name)[0], Code.UNIMPLEMENTED, reason)

    _write_no_stream(*define("Stream_Get"))
    f, arguments = define("Context_Get")
    arguments[4] = data = arguments.follow(2)[Context.USER_DATA]
    with f.when(data.eq(0)):
        _fail(f, Code.NOT_FOUND, "the call's context has no user data of this type")
    f.ret(0)
    for name, word in {"RunId_Get": Context.RUN, "CustomOptions_Get": Context.NO_OPTIONS}.items():
        f, arguments = define(name)
        arguments[3] = arguments.follow(2)[word]
        f.ret(0)
    f, arguments = define("DeviceOrdinal_Get")
    f.store(arguments.follow(2)[Context.DEVICE].to(S32), arguments.address(3))
    f.ret(0)
    f, arguments = define("Context_FindExtension")
    arguments[4] = 0
    f.ret(0)

    _write_states(define("State_Set"), define("State_Get"))
    _write_memory(define("Memory_Allocate"), define("Memory_Free"))
    _write_threads(define("ThreadPool_Schedule"), define("ThreadPool_NumThreads"))
    _write_futures(*(define(f"Future_{name}") for name in ("Create", "SetAvailable", "SetError")))
    f = unit.define(_IS_READY, [POINTER], S64, is_exported=True)
    f.ret(f.atomic_load(S64, Record(f, f.parameters[0]).address(Future.IS_READY), "acquire"))
    return unit.text()


Function = tuple[Builder, Record]


def _fail(f: Builder, code: Code, message: str) -> None:
    text = f.symbol(f.unit.data(f"fusel: {message}\0".encode()))
    f.ret(f.call(_NEW_ERROR, POINTER, f.constant(S64, int(code)), text))


def _write_no_stream(f: Builder, arguments: Record) -> None:
    message, xla = "XLA FFI GPU context is not available", arguments.follow(2).follow(Context.XLA_API)
    with f.when(xla.base.eq(0)):
        _fail(f, Code.UNIMPLEMENTED, message)
    f.ret(foreign_error(f, xla, f.symbol(f.unit.data(f"{message}\0".encode())), int(Code.UNIMPLEMENTED)))


def foreign_error(f: Builder, api: Record, message: Value, code: Value | int) -> Value:
    """An error that somebody else's table of functions makes."""
    request = Record(f, f.stack(4 * WORD_BYTES))
    request[0], request[1], request[2], request[3] = 3 * WORD_BYTES + 4, 0, message, code
    return f.call(api.pointer(_ERROR_CREATE), POINTER, request.base)


def _zeros(f: Builder, word_count: int) -> Record:
    return Record(f, f.call("calloc", POINTER, f.constant(S64, word_count), f.constant(S64, WORD_BYTES)))


def _write_errors(unit: Unit, create: Function, describe: Function, destroy: Function) -> None:
    f = unit.define(_NEW_ERROR, [S64, POINTER], POINTER)
    error = _zeros(f, len(Error))
    code, message = f.parameters
    byte_size = f.call("strlen", S64, message) + 1
    error[Error.CODE], error[Error.MESSAGE] = code, f.call("malloc", POINTER, byte_size)
    f.copy(error.pointer(Error.MESSAGE), message, byte_size)
    f.ret(error.base)

    f, arguments = create
    f.ret(f.call(_NEW_ERROR, POINTER, arguments.read(3, S32).to(S64), arguments.pointer(2)))
    f, arguments = describe
    arguments[3] = arguments.follow(2)[Error.MESSAGE]
    with f.when(arguments[0] > 4 * WORD_BYTES):
        f.store(arguments.follow(2)[Error.CODE].to(S32), arguments.address(4))
    f.ret(0)
    f, arguments = destroy
    f.call("free", None, arguments.follow(2).pointer(Error.MESSAGE))
    f.call("free", None, arguments.pointer(2))
    f.ret(0)


def _state(f: Builder, arguments: Record) -> tuple[Record, Record, Value]:
    """The state, the arguments from its type on, and whether they name no stage, as older handlers' do."""
    stage = arguments[3] & 0xFFFFFFFF
    is_old = (stage >= STAGE_COUNT) | (arguments[0] < 6 * WORD_BYTES)
    state = arguments.follow(2).follow(f.select(is_old, f.constant(S64, 0), stage) + int(Context.STATES))
    return state, arguments.inner(4 - is_old.to(S64)), is_old


def _write_states(setting: Function, getting: Function) -> None:
    f, arguments = setting
    state, given, is_old = _state(f, arguments)
    with f.when(state[State.OBJECT].ne(0)):
        _fail(f, Code.INTERNAL, "the handler's state is already set")
    state[State.TYPE], state[State.OBJECT] = given[0], given[1]
    with f.when(is_old & (arguments[0] > 5 * WORD_BYTES)):
        state[State.DELETER] = given[2]
    f.ret(0)

    f, arguments = getting
    state, given, _ = _state(f, arguments)
    with f.when(state[State.OBJECT].eq(0)):
        _fail(f, Code.NOT_FOUND, "the handler's state is not set")
    with f.when(state.follow(State.TYPE)[0].ne(given.follow(0)[0])):
        _fail(f, Code.INVALID_ARGUMENT, "the handler's state has another type")
    given[1] = state[State.OBJECT]
    f.ret(0)


def _write_memory(allocate: Function, free: Function) -> None:
    f, arguments = allocate
    arguments[5] = block = system_calls(f).allocate_aligned(arguments[3], f.maximum(arguments[4], 64))
    with f.when(block.eq(0)):
        _fail(f, Code.RESOURCE_EXHAUSTED, "out of memory for a handler's scratch")
    f.ret(0)
    f, arguments = free
    system_calls(f).free_aligned(arguments.pointer(4))
    f.ret(0)


def _write_threads(schedule: Function, count: Function) -> None:
    """A task gets a thread of its own, since it may wait for others, which a kernel's task may not."""
    f, arguments = schedule
    task, data = map(arguments.pointer, (3, 4))
    with f.when(~system_calls(f).start_thread(task, data)):
        f.call(task, None, data)
    f.ret(0)
    f, arguments = count
    arguments.follow(3)[0] = arguments.follow(2)[Context.THREADS]
    f.ret(0)


def _write_futures(create: Function, succeed: Function, fail: Function) -> None:
    f, arguments = create
    arguments[2] = _zeros(f, len(Future)).base
    f.ret(0)
    for f, arguments in succeed, fail:
        if f is fail[0]:
            arguments.follow(2)[Future.ERROR] = arguments[3]
        f.atomic_store(f.constant(S64, 1), arguments.follow(2).address(Future.IS_READY))
        f.ret(0)
