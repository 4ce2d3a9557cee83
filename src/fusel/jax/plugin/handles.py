"""The memory behind the handles that JAX holds. Python lays it out, and generated code reads it.

Most PJRT functions only ask an object for facts that never change. So a handle holds its answers ready, and
each of those functions copies a few words into its arguments, with no need for Python or the GIL.
"""

import ctypes
from enum import IntEnum
from itertools import accumulate
from typing import Any, Self

from fusel.jax.words import Field, Pool, words_at


class Form:
    """The order of a kind of handle's entries, each with its number of words.

    An entry that is named after a PJRT function is the answer to it. The first word is left null: PJRT would
    take it for a table of methods.
    """

    def __init__(self, **widths: int) -> None:
        self.widths = widths
        self._starts = dict(zip(widths, accumulate(widths.values(), initial=1), strict=False))
        self.word_count = 1 + sum(widths.values())

    def __getitem__(self, entry: str) -> int:
        return self._starts[entry]


class Handle(Pool):
    """Words in a form. All that they point to lives as long as this object."""

    def __init__(self, form: Form) -> None:
        super().__init__()
        self._form = form
        self._words = (ctypes.c_int64 * form.word_count)()
        self.address = ctypes.addressof(self._words)

    def fill(self, **entries: Field | tuple[Field, ...]) -> Self:
        for entry, fields in entries.items():
            start = self._form[entry]
            words = self.flatten(*fields) if isinstance(fields, tuple) else self.flatten(fields)
            self._words[start : start + self._form.widths[entry]] = [*words]
        return self


OWNER = 1  # The word in which a client or an executable names its `Handle`.


def owner_of(address: int) -> Any:
    return ctypes.cast(words_at(address)[OWNER], ctypes.py_object).value


CLIENT = Form(
    owner=1,
    Client_PlatformName=2,
    Client_PlatformVersion=2,
    Client_ProcessIndex=1,
    Client_Devices=2,
    Client_AddressableDevices=2,
    Client_AddressableMemories=2,
)
# One handle serves as a device and its description.
DEVICE = Form(
    Device_GetDescription=1,
    Device_GetAttributes=4,
    Device_IsAddressable=1,
    Device_LocalHardwareId=1,
    Device_AddressableMemories=2,
    Device_DefaultMemory=1,
    DeviceDescription_Id=1,
    DeviceDescription_ProcessIndex=1,
    DeviceDescription_Attributes=2,
    DeviceDescription_Kind=2,
    DeviceDescription_DebugString=2,
    DeviceDescription_ToString=2,
)
MEMORY = Form(
    device=1,
    Memory_Id=1,
    Memory_Kind=2,
    Memory_Kind_Id=1,
    Memory_DebugString=2,
    Memory_ToString=2,
    Memory_AddressableByDevices=2,
)
LAYOUT = Form(minor_to_major=1, Layout_Serialize=4)

# One handle serves as both the loaded executable and the executable inside it.
EXECUTABLE = Form(
    owner=1,  # JAX holds a reference to it for each of the two.
    call=1,  # From the arguments' arrays, device after device, to the results'.
    traced_call=1,  # The same, while JAX's profiler records.
    stand_ins=2,  # For each parameter: null, or the array to pass whatever the argument is.
    donated=2,  # Numbers of parameters.
    runs_once=1,  # Whether one run serves all the devices, which may then share a donated array.
    placeholders=1,  # A tuple of arrays with the results' shapes, and no memory to speak of.
    memories=1,  # Of the results, device after device.
    Executable_Name=2,
    Executable_Fingerprint=2,
    Executable_NumReplicas=1,
    Executable_NumPartitions=1,
    Executable_NumOutputs=1,
    Executable_OutputElementTypes=2,
    Executable_OutputDimensions=3,
    Executable_OutputMemoryKinds=3,
    Executable_ParameterMemoryKinds=3,
    Executable_OutputShardings=3,
    Executable_ParameterShardings=3,
    Executable_GetOutputLayouts=2,
    Executable_GetParameterLayouts=2,
    Executable_SizeOfGeneratedCodeInBytes=1,
    Executable_GetCompiledMemoryStats=15,
    LoadedExecutable_AddressableDevices=2,
    LoadedExecutable_AddressableDeviceLogicalIds=2,
    LoadedExecutable_GetDeviceAssignment=4,
    LoadedExecutable_IsDeleted=1,
)

# What the stock backend's one foreign call runs for `fusel.jit`.
GUEST = Form(call=1, traced_call=1, brief_table=1)

# The generated code is cached, so it holds no addresses. It finds those of this process here.
PROCESS = Form(
    attribute=1,  # The plugin's only one.
    layouts=1,  # The row-major layout of each rank.
    find_layout=1,  # From a rank and the address of that many axes to the address of their layout.
    dtypes=2,  # By type code: NumPy's type, or null.
    item_sizes=1,  # By type code.
    array_type=1,
    exception_type=1,
    main_thread=1,
    new_array=1,  # The runtime's allocator of arrays.
    new_view=1,  # `PyArray_NewFromDescr`
    set_base=1,  # `PyArray_SetBaseObject`
    copy_array=1,  # `PyArray_CopyInto`
    explain=1,  # From an exception to an error code, as one byte, followed by the message.
    may_trace=1,  # Whether JAX's profiler has ever been started. Reading this needs no GIL.
    is_tracing=1,  # Says whether it records now.
    run_briefly=1,  # The runtime's way into a tiny program.
    handlers=1,  # For each of `PYTHON_FUNCTIONS`, a callable that takes the address of the arguments.
)
PYTHON_FUNCTIONS = (
    "Client_LookupDevice",
    "Client_LookupAddressableDevice",
    "Client_Compile",
    "Executable_DeserializeAndLoad",
    "Executable_GetCostAnalysis",
    "Executable_OptimizedProgram",
    "Executable_Serialize",
)

# What the generated code exports beside PJRT's functions.
CONNECT = "connect"  # void (process)
RELEASE = "release"  # void (object): gives up a reference, from any thread and at any time.
GUEST_CALL = "guest_call"  # A handler of XLA's FFI. Its one attribute is the address of a `GUEST` handle.
UNIMPLEMENTED = "unimplemented"  # Stands in for every function that `protocol` does not name.


class Buffer(IntEnum):
    """The words of a buffer, which generated code makes. Its bytes are those of a NumPy array.

    The GIL guards `IS_DELETED` and the array's reference count. The array is read-only until a call takes it
    as a donation. It has the buffer's dimensions, even if a layout puts its bytes in another order.
    """

    ARRAY = 0  # A reference of the buffer's own, until it is deleted.
    IS_DELETED = 1
    DATA = 2
    BYTE_SIZE = 3
    TYPE = 4
    MEMORY = 5
    LAYOUT = 6
    RANK = 7
    DIMS = 8  # `RANK` words, since JAX asks a deleted buffer for its shape too.


class Error(IntEnum):
    NO_METHODS = 0
    CODE = 1
    LENGTH = 2
    MESSAGE = 3  # `LENGTH` bytes.
