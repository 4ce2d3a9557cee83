"""Loads the generated PJRT functions, gives JAX their table, and answers the few calls that need Python."""

import ctypes
import threading
import traceback
from typing import Any

import numpy as np

from fusel.compiler.store.cache import cached_object
from fusel.errors import ArgumentError, FuselError, UnsupportedError
from fusel.hlo.limits import MAX_RANK
from fusel.jax import private
from fusel.jax.platform import PLATFORM
from fusel.jax.plugin import protocol
from fusel.jax.plugin.crossing import CONNECT
from fusel.jax.plugin.executables import Device, load_executable
from fusel.jax.plugin.functions import UNIMPLEMENTED, compile_functions
from fusel.jax.plugin.handles import ATTRIBUTE, CLIENT, LAYOUT, PROCESS, PYTHON_FUNCTIONS, Handle, int64s
from fusel.jax.plugin.protocol import ANSWER, ELEMENT_TYPES, MEMORY_KIND, SUBJECT, ErrorCode
from fusel.native.backend import Library
from fusel.native.target import host_target
from fusel.release import VERSION
from fusel.runtime.lowlevel.foreign import WORD_BYTES, NumPyFunction, immortal, numpy_address
from fusel.runtime.lowlevel.library import native_runtime

_CAPSULE_NAME = b"pjrt_c_api"
_CREATED_CLIENT = 8
_PROGRAM, _OPTIONS, _OPTIONS_SIZE, _EXECUTABLE = 3, 4, 5, 6
_CODE, _CODE_SIZE, _FORMAT, _FORMAT_SIZE = 2, 3, 4, 5


def register() -> None:
    client = immortal(_Client())  # JAX frees arrays and programs until the process is gone.
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule = new_capsule(("PyCapsule_New", ctypes.pythonapi))(client.api, immortal(_CAPSULE_NAME), None)
    private.register_backend(capsule)


class _Client:
    def __init__(self) -> None:
        target = host_target()
        code = cached_object("PJRT functions", target, lambda: compile_functions(target))
        self._library = Library(code, [*protocol.FUNCTIONS, UNIMPLEMENTED, CONNECT])
        self._tables: list[ctypes.Array[ctypes.c_int64]] = []
        self.api = self._link_tables()

        nothing = self._library.address("Layout_Destroy")
        self._layouts = [
            Handle(LAYOUT).fill(Layout_Serialize=(_row_major(rank), 0, nothing))
            for rank in range(MAX_RANK + 1)
        ]
        self._handle = _describe_client(nothing)
        self._device = Device(self._handle.address, [layout.address for layout in self._layouts], nothing)
        # Unless it is told, JAX sends an old version of StableHLO, in which new operations cannot be written.
        self._attribute = Handle(ATTRIBUTE).fill(
            size=(ATTRIBUTE.word_count - 1) * WORD_BYTES,
            name=b"stablehlo_current_version",
            type=protocol.INT64_LIST_ATTRIBUTE,
            value=private.stablehlo_version(),
        )
        self._process = self._describe_process()
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library.address(CONNECT))(self._process.address)

    def _link_tables(self) -> int:
        """The address of the core table, which leads a list of the extensions' tables."""
        following = 0
        for kind, table in protocol.EXTENSIONS.items():
            following = self._new_table([kind, following], table)
        major, minor = protocol.VERSION
        return self._new_table([following, 3 * WORD_BYTES, 0, major | minor << 32], protocol.CORE)

    def _new_table(self, header: list[int], table: protocol.FunctionTable) -> int:
        functions = [self._library.address(UNIMPLEMENTED)] * table.length
        for name, place in table.places.items():
            functions[place] = self._library.address(name)
        self._tables.append(int64s([(1 + len(header) + table.length) * WORD_BYTES, *header, *functions]))
        return ctypes.addressof(self._tables[-1])

    def _describe_process(self) -> Handle:
        handlers = {
            "Plugin_Attributes": self._list_attributes,
            "Client_Create": self._create,
            "Client_LookupDevice": self._find_device,
            "Client_Compile": self._compile,
        }
        process = Handle(PROCESS)
        return process.fill(
            client=self._handle.address,
            layouts=int64s(self._device.layouts),
            dtypes=[id(dtype.numpy) if dtype else 0 for dtype in ELEMENT_TYPES],
            item_sizes=int64s([dtype.byte_size if dtype else 0 for dtype in ELEMENT_TYPES]),
            array_type=id(np.ndarray),
            exception_type=id(Exception),
            main_thread=threading.main_thread().ident or 0,
            new_array=native_runtime().new_array_address,
            new_view=numpy_address(NumPyFunction.NEW_FROM_DESCR),
            copy_array=numpy_address(NumPyFunction.COPY_INTO),
            explain=process.reference(_explain),
            handlers=int64s([process.reference(handlers[name]) for name in PYTHON_FUNCTIONS]),
        )

    def _list_attributes(self, address: int) -> None:
        arguments = _words(address)
        arguments[SUBJECT] = self._attribute.address + ATTRIBUTE["size"] * WORD_BYTES
        arguments[ANSWER] = 1

    def _create(self, address: int) -> None:
        _words(address)[_CREATED_CLIENT] = self._handle.address

    def _find_device(self, address: int) -> None:
        arguments = _words(address)
        if number := ctypes.c_int32(arguments[ANSWER]).value:
            raise ArgumentError(f"there is no device {number}; fusel's JAX backend has one")
        arguments[ANSWER + 1] = self._device.address

    def _compile(self, address: int) -> None:
        arguments = _words(address)
        program = _words(arguments[_PROGRAM])
        if (form := ctypes.string_at(program[_FORMAT], program[_FORMAT_SIZE])) != b"mlir":
            raise UnsupportedError(f"fusel's JAX backend takes StableHLO, not the format {form!r}")
        callbacks = private.callbacks_for(ctypes.string_at(arguments[_OPTIONS], arguments[_OPTIONS_SIZE]))
        bytecode = ctypes.string_at(program[_CODE], program[_CODE_SIZE])
        handle = load_executable(bytecode, callbacks, self._device)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))  # JAX's, until it destroys the executable.
        arguments[_EXECUTABLE] = handle.address


def _describe_client(no_deleter: int) -> Handle:
    handle = Handle(CLIENT)
    itself, name = [handle.address], PLATFORM.encode()
    return handle.fill(
        Client_PlatformName=name,
        Client_PlatformVersion=f"{PLATFORM} {VERSION}".encode(),
        Client_ProcessIndex=0,
        Client_Devices=itself,
        Client_AddressableDevices=itself,
        Client_AddressableMemories=itself,
        Device_GetDescription=handle.address,
        Device_GetAttributes=([], 0, no_deleter),
        Device_IsAddressable=True,
        Device_LocalHardwareId=0,
        Device_AddressableMemories=itself,
        Device_DefaultMemory=handle.address,
        DeviceDescription_Id=0,
        DeviceDescription_ProcessIndex=0,
        DeviceDescription_Attributes=(0, 0),
        DeviceDescription_Kind=name,
        DeviceDescription_DebugString=name + b":0",
        DeviceDescription_ToString=name.title() + b"Device(id=0)",
        Memory_Id=0,
        Memory_Kind=MEMORY_KIND,
        Memory_Kind_Id=0,
        Memory_DebugString=name + b" memory",
        Memory_ToString=name + b" memory",
        Memory_AddressableByDevices=itself,
        Event_IsReady=True,
    )


def _words(address: int) -> Any:
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))


def _row_major(rank: int) -> bytes:
    return f"{{{','.join(map(str, reversed(range(rank))))}}}".encode()


def _explain(error: BaseException) -> bytes:
    """Our own errors need no traceback. A callback's does, and Equinox looks in it for the error's type."""
    if isinstance(error, FuselError):
        codes = {UnsupportedError: ErrorCode.UNIMPLEMENTED, ArgumentError: ErrorCode.INVALID_ARGUMENT}
        code, message = codes.get(type(error), ErrorCode.INTERNAL), f"fusel: {error}"
    else:
        code, message = ErrorCode.INTERNAL, "".join(traceback.format_exception(error)).rstrip()
    return bytes([code]) + message.encode(errors="replace")
