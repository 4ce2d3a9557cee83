"""The numbers that version 0.115 of the PJRT C API fixes. Later versions only append.

The API is a table of functions `error *function(arguments *)`, where null means success. All the structs are
seen here as 8-byte words: a narrower field is padded to one, and the supported machines are little-endian.
"""

from collections.abc import Mapping
from typing import NamedTuple

from fusel.hlo.dtype import DTYPES_BY_TEXT

VERSION = 0, 115

# Arguments start with their size and a list of extensions. The object that is asked usually comes next.
SUBJECT = 2
ANSWER = 3


class FunctionTable(NamedTuple):
    """How many functions a table has, and the places of those that fusel implements."""

    length: int
    places: Mapping[str, int]


def _table(length: int, runs: Mapping[int, str]) -> FunctionTable:
    """Each run names the functions at consecutive places."""
    places = {name: place for start, run in runs.items() for place, name in enumerate(run.split(), start)}
    return FunctionTable(length, places)


CORE = _table(
    138,
    {
        0: "Error_Destroy Error_Message Error_GetCode Plugin_Initialize Plugin_Attributes Event_Destroy",
        6: "Event_IsReady Event_Error Event_Await Event_OnReady Client_Create Client_Destroy",
        12: "Client_PlatformName Client_ProcessIndex Client_PlatformVersion Client_Devices",
        16: "Client_AddressableDevices Client_LookupDevice Client_LookupAddressableDevice",
        19: "Client_AddressableMemories Client_Compile",
        22: "Client_BufferFromHostBuffer DeviceDescription_Id DeviceDescription_ProcessIndex",
        25: "DeviceDescription_Attributes DeviceDescription_Kind DeviceDescription_DebugString",
        28: "DeviceDescription_ToString Device_GetDescription Device_IsAddressable Device_LocalHardwareId",
        32: "Device_AddressableMemories Device_DefaultMemory",
        35: "Memory_Id Memory_Kind Memory_DebugString Memory_ToString Memory_AddressableByDevices",
        40: "Executable_Destroy Executable_Name Executable_NumReplicas Executable_NumPartitions",
        44: "Executable_NumOutputs Executable_SizeOfGeneratedCodeInBytes",
        46: "Executable_GetCostAnalysis Executable_OutputMemoryKinds Executable_OptimizedProgram",
        49: "Executable_Serialize",
        50: "LoadedExecutable_Destroy LoadedExecutable_GetExecutable LoadedExecutable_AddressableDevices",
        53: "LoadedExecutable_Delete LoadedExecutable_IsDeleted LoadedExecutable_Execute",
        56: "Executable_DeserializeAndLoad",
        58: "Buffer_Destroy Buffer_ElementType Buffer_Dimensions Buffer_UnpaddedDimensions",
        62: "Buffer_DynamicDimensionIndices",
        64: "Buffer_OnDeviceSizeInBytes Buffer_Device Buffer_Memory Buffer_Delete Buffer_IsDeleted",
        69: "Buffer_CopyToDevice Buffer_ToHostBuffer Buffer_IsOnCpu Buffer_ReadyEvent Buffer_UnsafePointer",
        74: "Buffer_IncreaseExternalReferenceCount Buffer_DecreaseExternalReferenceCount",
        76: "Buffer_OpaqueDeviceMemoryDataPointer",
        90: "Executable_OutputElementTypes Executable_OutputDimensions Buffer_CopyToMemory",
        93: "Client_CreateViewOfDeviceBuffer Executable_Fingerprint",
        96: "Executable_GetCompiledMemoryStats Memory_Kind_Id",
        117: "LoadedExecutable_GetDeviceAssignment",
        128: "Device_GetAttributes",
        130: "LoadedExecutable_AddressableDeviceLogicalIds",
        132: "Error_ForEachPayload",
        134: "Executable_ParameterMemoryKinds",
    },
)
EXTENSIONS = {
    4: _table(  # Layouts.
        7,
        {
            0: "Layout_Destroy Layout_Serialize Client_GetDefaultLayout Buffer_MemoryLayout",
            5: "Executable_GetOutputLayouts Executable_GetParameterLayouts",
        },
    ),
    19: _table(2, {0: "Executable_ParameterShardings Executable_OutputShardings"}),  # Shardings.
}
FUNCTIONS = [name for table in (CORE, *EXTENSIONS.values()) for name in table.places]


INT64_LIST_ATTRIBUTE, FLOAT_ATTRIBUTE = 2, 3
MEMORY_KINDS = "device", "pinned_host", "unpinned_host"

_ELEMENT_TYPES = """
    invalid pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 bf16 c64 c128 f8e5m2 f8e4m3fn f8e4m3b11fnuz
    f8e5m2fnuz f8e4m3fnuz s4 u4 token s2 u2 f8e4m3 f8e3m4 f8e8m0fnu f4e2m1fn s1 u1 f6e2m3fn f6e3m2fn
"""
# By type code; None where fusel has no such type.
ELEMENT_TYPES = [DTYPES_BY_TEXT.get(name) for name in _ELEMENT_TYPES.split()]
