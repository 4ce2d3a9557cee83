"""The generated PJRT functions on buffers. None runs Python code, and the getters do not take the GIL."""

from collections.abc import Callable, Sequence
from enum import IntEnum

from fusel.hlo.limits import MAX_RANK
from fusel.jax.plugin.crossing import (
    RELEASE,
    TAKE_ERROR,
    define,
    define_with_gil,
    fail_if_null,
    new_error,
    process_pointer,
    process_word,
)
from fusel.jax.plugin.handles import Buffer
from fusel.jax.plugin.protocol import ANSWER, SUBJECT, ErrorCode
from fusel.native.builder import Builder
from fusel.native.types import POINTER, S32, S64
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.runtime.lowlevel.foreign import WORD_BYTES, WRITEABLE, NdArray, Record, c_int, drop, null

NEW_BUFFER = "new_buffer"  # buffer *(array, type code): takes a new reference to the array. Needs the GIL.
DELETE_BUFFER = "delete_buffer"  # void (buffer)


class _FromHost(IntEnum):
    DATA = 3
    TYPE = 4
    DIMS = 5
    RANK = 6
    STRIDES = 7
    STRIDE_COUNT = 8
    DONE_EVENT = 13
    BUFFER = 14


class _ToHost(IntEnum):
    LAYOUT = 3
    DESTINATION = 4
    BYTE_SIZE = 5
    DONE_EVENT = 6


class _Layout(IntEnum):
    MINOR_TO_MAJOR = 4
    RANK = 5


_COPY_RESULT = 4
_DEFAULT_LAYOUT_RANK, _DEFAULT_LAYOUT_RESULT = 5, 6


def _client(buffer: Record) -> list[Value]:
    return [process_pointer(buffer.f, "client")]


def _dims(buffer: Record) -> list[Value]:
    return [buffer.address(Buffer.DIMS), buffer[Buffer.RANK]]


def _row_major(f: Builder, rank: Value) -> Value:
    return process_word(f, "layouts").follow(0).pointer(rank)


_GETTERS: dict[str, Callable[[Record], Sequence[Value | int]]] = {
    "Buffer_Device": _client,
    "Buffer_Memory": _client,
    "Buffer_ReadyEvent": _client,
    "Buffer_Dimensions": _dims,
    "Buffer_UnpaddedDimensions": _dims,
    "Buffer_DynamicDimensionIndices": lambda _: [0, 0],
    "Buffer_ElementType": lambda buffer: [buffer[Buffer.TYPE]],
    "Buffer_MemoryLayout": lambda buffer: [_row_major(buffer.f, buffer[Buffer.RANK])],
    "Buffer_OnDeviceSizeInBytes": lambda buffer: [buffer[Buffer.BYTE_SIZE]],
    "Buffer_IsDeleted": lambda buffer: [buffer[Buffer.IS_DELETED]],
    "Buffer_IsOnCpu": lambda _: [1],  # So that `np.asarray` makes a view.
    "Buffer_UnsafePointer": lambda buffer: [buffer[Buffer.DATA]],
    "Buffer_OpaqueDeviceMemoryDataPointer": lambda buffer: [buffer[Buffer.DATA]],
}


def write_buffers(unit: Unit) -> None:
    for name, answer in _GETTERS.items():
        f, arguments = define(unit, name)
        for word, value in enumerate(answer(arguments.follow(SUBJECT)), ANSWER):
            arguments[word] = value
        f.ret(0)
    f, arguments = define(unit, "Client_GetDefaultLayout")
    _refuse_high_rank(f, arguments[_DEFAULT_LAYOUT_RANK])
    arguments[_DEFAULT_LAYOUT_RESULT] = _row_major(f, arguments[_DEFAULT_LAYOUT_RANK])
    f.ret(0)

    _write_new_buffer(unit.define(NEW_BUFFER, [POINTER, S64], POINTER))
    _write_lifetime(unit)
    with define_with_gil(unit, "Client_BufferFromHostBuffer") as (f, arguments):
        _write_from_host(f, arguments)
    with define_with_gil(unit, "Buffer_ToHostBuffer") as (f, arguments):
        _write_to_host(f, arguments)
    for name in ("Buffer_CopyToMemory", "Buffer_CopyToDevice"):
        with define_with_gil(unit, name) as (f, arguments):
            buffer = arguments.follow(SUBJECT)
            # An array never changes, so a copy may share it.
            arguments[_COPY_RESULT] = f.call(NEW_BUFFER, POINTER, _live_array(f, buffer), buffer[Buffer.TYPE])


def _refuse_high_rank(f: Builder, rank: Value) -> None:
    with f.when(rank > MAX_RANK, is_rare=True):
        f.ret(new_error(f, ErrorCode.UNIMPLEMENTED, f"fusel's arrays have at most {MAX_RANK} dimensions"))


def _live_array(f: Builder, buffer: Record) -> Value:
    with f.when(buffer[Buffer.IS_DELETED].ne(0), is_rare=True):
        f.ret(deleted_error(f))
    return buffer.pointer(Buffer.ARRAY)


def deleted_error(f: Builder) -> Value:
    return new_error(f, ErrorCode.INVALID_ARGUMENT, "the buffer has been deleted or donated")


def _byte_size(f: Builder, type_code: Value, dims: Record, rank: Value) -> Value:
    size = f.variable(process_word(f, "item_sizes").follow(0)[type_code])
    with f.loop(0, rank) as axis:
        size.set(size.get() * dims[axis])
    return size.get()


def _write_new_buffer(f: Builder) -> None:
    array, type_code = Record(f, f.parameters[0]), f.parameters[1]
    rank, dims = array.read(NdArray.RANK, S32).to(S64), array.follow(NdArray.DIMS)
    buffer = Record(f, f.call("PyMem_RawMalloc", POINTER, (rank + int(Buffer.DIMS)) * WORD_BYTES))
    f.call("Py_IncRef", None, array.base)
    f.store(array.read(NdArray.FLAGS, S32) & ~WRITEABLE, array.address(NdArray.FLAGS))
    buffer[Buffer.ARRAY] = array.base
    buffer[Buffer.IS_DELETED] = 0
    buffer[Buffer.DATA] = array[NdArray.DATA]
    buffer[Buffer.BYTE_SIZE] = _byte_size(f, type_code, dims, rank)
    buffer[Buffer.TYPE] = type_code
    buffer[Buffer.RANK] = rank
    with f.loop(0, rank) as axis:
        buffer.inner(Buffer.DIMS)[axis] = dims[axis]
    f.ret(buffer.base)


def _write_lifetime(unit: Unit) -> None:
    f = unit.define(DELETE_BUFFER, [POINTER])
    buffer = Record(f, f.parameters[0])
    with f.when(f.atomic_update("xchg", buffer.address(Buffer.IS_DELETED), f.constant(S64, 1)).eq(0)):
        f.call(RELEASE, None, buffer.pointer(Buffer.ARRAY))

    for name in ("Buffer_Delete", "Buffer_Destroy"):
        f, arguments = define(unit, name)
        with f.when(arguments[SUBJECT].ne(0)):
            f.call(DELETE_BUFFER, None, arguments.pointer(SUBJECT))
            if name == "Buffer_Destroy":
                f.call("PyMem_RawFree", None, arguments.pointer(SUBJECT))
        f.ret(0)

    # A NumPy view of the buffer keeps the array alive, even if the buffer is deleted.
    with define_with_gil(unit, "Buffer_IncreaseExternalReferenceCount") as (f, arguments):
        f.call("Py_IncRef", None, _live_array(f, arguments.follow(SUBJECT)))
    f, arguments = define(unit, "Buffer_DecreaseExternalReferenceCount")
    f.call(RELEASE, None, arguments.follow(SUBJECT).pointer(Buffer.ARRAY))
    f.ret(0)


def _write_from_host(f: Builder, arguments: Record) -> None:
    """Always a copy, so the caller may change its array at once."""
    type_code = arguments.read(_FromHost.TYPE, S32).to(S64)
    dims, rank, dtypes = (
        arguments.follow(_FromHost.DIMS),
        arguments[_FromHost.RANK],
        process_word(f, "dtypes"),
    )
    dtype = dtypes.follow(0).pointer(f.select(type_code < dtypes[1], type_code, 0))
    with f.when(dtype.eq(0), is_rare=True):
        f.ret(
            new_error(f, ErrorCode.UNIMPLEMENTED, "fusel has no 1-bit integers, nor any newer element type")
        )
    _refuse_high_rank(f, rank)
    array_type, byte_size = process_pointer(f, "array_type"), _byte_size(f, type_code, dims, rank)
    array = f.call(process_pointer(f, "new_array"), POINTER, array_type, dtype, rank, dims.base, byte_size)
    fail_if_null(f, array)
    with f.when(byte_size > 0):
        strides = f.select(arguments[_FromHost.STRIDE_COUNT] > 0, arguments.pointer(_FromHost.STRIDES), 0)
        description = rank.to(S32), dims.base, strides, arguments.pointer(_FromHost.DATA), c_int(f, 0)
        f.call("Py_IncRef", None, dtype)  # The constructor takes a reference.
        view = f.call(process_pointer(f, "new_view"), POINTER, array_type, dtype, *description, null(f))
        status = f.variable(c_int(f, -1))
        with f.when(view.ne(0)):
            status.set(f.call(process_pointer(f, "copy_array"), S32, array, view))
        drop(f, view)
        with f.when(status.get() < 0, is_rare=True):
            drop(f, array)
            f.ret(f.call(TAKE_ERROR, POINTER))
    arguments[_FromHost.BUFFER] = f.call(NEW_BUFFER, POINTER, array, type_code)
    arguments[_FromHost.DONE_EVENT] = process_pointer(f, "client")
    drop(f, array)


def _write_to_host(f: Builder, arguments: Record) -> None:
    """JAX may hold a lock around this, so the GIL is not let go, as it would be by Python code."""
    buffer, layout = arguments.follow(SUBJECT), arguments.follow(_ToHost.LAYOUT)
    _live_array(f, buffer)
    with f.when(layout.base.ne(0)), f.loop(0, rank := layout[_Layout.RANK]) as position:
        is_row_major = layout.follow(_Layout.MINOR_TO_MAJOR)[position].eq(rank - 1 - position)
        with f.when(~is_row_major, is_rare=True):
            f.ret(new_error(f, ErrorCode.UNIMPLEMENTED, "fusel's arrays have only the row-major layout"))
    destination, byte_size = arguments.pointer(_ToHost.DESTINATION), buffer[Buffer.BYTE_SIZE]
    with f.when(destination.eq(0)):
        arguments[_ToHost.BYTE_SIZE] = byte_size
        f.ret(0)
    with f.when(arguments[_ToHost.BYTE_SIZE] < byte_size, is_rare=True):
        f.ret(new_error(f, ErrorCode.INVALID_ARGUMENT, "the destination is smaller than the buffer"))
    f.copy(destination, buffer.pointer(Buffer.DATA), byte_size)
    arguments[_ToHost.DONE_EVENT] = process_pointer(f, "client")
