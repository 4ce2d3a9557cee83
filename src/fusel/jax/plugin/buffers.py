"""The generated PJRT functions on buffers. None runs Python code, and the getters do not take the GIL."""

from collections.abc import Callable, Sequence
from enum import IntEnum

from fusel.hlo.limits import MAX_RANK
from fusel.jax.plugin.crossing import (
    TAKE_ERROR,
    define,
    define_with_gil,
    fail_if_null,
    new_error,
    process_pointer,
    process_word,
    ready_event,
)
from fusel.jax.plugin.handles import DEVICE, LAYOUT, MEMORY, RELEASE, Buffer
from fusel.jax.plugin.protocol import ANSWER, SUBJECT
from fusel.jax.status import Code
from fusel.native.builder import Builder
from fusel.native.types import POINTER, S32, S64
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.runtime.lowlevel.foreign import (
    WORD_BYTES,
    WRITEABLE,
    NdArray,
    Record,
    c_int,
    call_python,
    drop,
    null,
)

NEW_BUFFER = "new_buffer"  # buffer *(array, type code, memory, layout): takes a new reference. Needs the GIL.
DELETE_BUFFER = "delete_buffer"  # void (buffer)
_REARRANGE = "rearrange"  # void (buffer, destination, its axes from minor to major)
_RETURN_MEMORY = "return_memory"  # void (capsule)


class _FromHost(IntEnum):
    DATA = 3
    TYPE = 4
    DIMS = 5
    RANK = 6
    STRIDES = 7
    STRIDE_COUNT = 8
    DEVICE = 10
    MEMORY = 11
    LAYOUT = 12
    DONE_EVENT = 13
    BUFFER = 14


class _View(IntEnum):
    DATA = 3
    DIMS = 4
    RANK = 5
    TYPE = 6
    LAYOUT = 7
    DEVICE = 8
    ON_DELETE = 9  # void (data, argument), and then that argument.
    BUFFER = 12
    MEMORY = 13


class _ToHost(IntEnum):
    LAYOUT = 3
    DESTINATION = 4
    BYTE_SIZE = 5
    DONE_EVENT = 6


class _Layout(IntEnum):
    MINOR_TO_MAJOR = 4
    RANK = 5


_COPY_TARGET, _COPY_RESULT = 3, 4
_DEFAULT_LAYOUT_RANK, _DEFAULT_LAYOUT_RESULT = 5, 6


def _dims(buffer: Record) -> list[Value]:
    return [buffer.address(Buffer.DIMS), buffer[Buffer.RANK]]


def _row_major(f: Builder, rank: Value) -> Value:
    return process_word(f, "layouts").follow(0).pointer(rank)


_GETTERS: dict[str, Callable[[Record], Sequence[Value | int]]] = {
    "Buffer_Device": lambda buffer: [buffer.follow(Buffer.MEMORY)[MEMORY["device"]]],
    "Buffer_Memory": lambda buffer: [buffer[Buffer.MEMORY]],
    "Buffer_ReadyEvent": lambda buffer: [ready_event(buffer.f)],
    "Buffer_Dimensions": _dims,
    "Buffer_UnpaddedDimensions": _dims,
    "Buffer_DynamicDimensionIndices": lambda _: [0, 0],
    "Buffer_ElementType": lambda buffer: [buffer[Buffer.TYPE]],
    "Buffer_MemoryLayout": lambda buffer: [buffer[Buffer.LAYOUT]],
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

    _write_new_buffer(unit.define(NEW_BUFFER, [POINTER, S64, POINTER, POINTER], POINTER))
    _write_rearrange(unit.define(_REARRANGE, [POINTER, POINTER, POINTER]))
    _write_lifetime(unit)
    with define_with_gil(unit, "Client_BufferFromHostBuffer") as (f, arguments):
        _write_from_host(f, arguments)
    with define_with_gil(unit, "Buffer_ToHostBuffer") as (f, arguments):
        _write_to_host(f, arguments)
    for name in ("Buffer_CopyToMemory", "Buffer_CopyToDevice"):
        with define_with_gil(unit, name) as (f, arguments):
            buffer = arguments.follow(SUBJECT)
            _live_array(f, buffer)
            target = arguments.follow(_COPY_TARGET)
            memory = (
                target.base if name.endswith("Memory") else target.pointer(DEVICE["Device_DefaultMemory"])
            )
            arguments[_COPY_RESULT] = _copy(f, buffer, memory, buffer.pointer(Buffer.LAYOUT))
    with define_with_gil(unit, "Client_CreateViewOfDeviceBuffer") as (f, arguments):
        _write_view(f, arguments)


def _new_array(f: Builder, type_code: Value, dims: Record, rank: Value) -> Value:
    form = _dtype(f, type_code), rank, dims.base, _byte_size(f, type_code, dims, rank)
    return f.call(process_pointer(f, "new_array"), POINTER, process_pointer(f, "array_type"), *form)


def _copy(f: Builder, buffer: Record, memory: Value, layout: Value) -> Value:
    """A buffer with bytes of its own."""
    array = _new_array(f, buffer[Buffer.TYPE], buffer.inner(Buffer.DIMS), buffer[Buffer.RANK])
    fail_if_null(f, array)
    order = Record(f, layout).pointer(LAYOUT["minor_to_major"])
    f.call(_REARRANGE, None, buffer.base, Record(f, array).pointer(NdArray.DATA), order)
    copy = f.call(NEW_BUFFER, POINTER, array, buffer[Buffer.TYPE], memory, layout)
    drop(f, array)
    return copy


def _are_equal(f: Builder, first: Value, second: Value, word_count: Value) -> Value:
    return word_count.eq(0) | f.call("memcmp", S32, first, second, word_count * WORD_BYTES).eq(0)


def _write_rearrange(f: Builder) -> None:
    buffer, destination, wanted = Record(f, f.parameters[0]), f.parameters[1], Record(f, f.parameters[2])
    dims, rank, source = buffer.inner(Buffer.DIMS), buffer[Buffer.RANK], buffer.pointer(Buffer.DATA)
    stored = buffer.follow(Buffer.LAYOUT).follow(LAYOUT["minor_to_major"])
    with f.when(_are_equal(f, stored.base, wanted.base, rank)):
        f.copy(destination, source, buffer[Buffer.BYTE_SIZE])
        f.ret()
    item_size = process_word(f, "item_sizes").follow(0)[buffer[Buffer.TYPE]]
    strides, stride = Record(f, f.stack(MAX_RANK * WORD_BYTES)), f.variable(item_size)
    with f.loop(0, rank) as position:
        strides[stored[position]] = stride.get()
        stride.set(stride.get() * dims[stored[position]])
    with f.loop(0, buffer[Buffer.BYTE_SIZE] / f.maximum(item_size, 1)) as element:
        rest, offset = f.variable(element), f.variable(f.constant(S64, 0))
        with f.loop(0, rank) as position:
            axis = wanted[position]
            offset.set(offset.get() + rest.get() % dims[axis] * strides[axis])
            rest.set(rest.get() / dims[axis])
        f.copy(f.address(destination, element * item_size), f.address(source, offset.get()), item_size)


def _layout(f: Builder, given: Record, rank: Value) -> Value:
    """The handle of a layout that JAX describes, or does not."""
    layout = f.variable(_row_major(f, rank))
    with f.when(given.base.ne(0)), f.when(given[_Layout.RANK].eq(rank)):
        order, usual = given.pointer(_Layout.MINOR_TO_MAJOR), Record(f, layout.get())
        with f.when(~_are_equal(f, order, usual.pointer(LAYOUT["minor_to_major"]), rank), is_rare=True):
            found = call_python(f, process_pointer(f, "find_layout"), rank, order)
            fail_if_null(f, found)
            layout.set(f.call("PyLong_AsVoidPtr", POINTER, found))
            drop(f, found)
    return layout.get()


def _memory(f: Builder, memory: Value, device: Record) -> Value:
    """JAX names one of the two."""
    chosen = f.variable(memory)
    with f.when(memory.eq(0)):
        chosen.set(device.pointer(DEVICE["Device_DefaultMemory"]))
    return chosen.get()


def _dtype(f: Builder, type_code: Value) -> Value:
    dtypes = process_word(f, "dtypes")
    dtype = dtypes.follow(0).pointer(f.select(type_code < dtypes[1], type_code, 0))
    with f.when(dtype.eq(0), is_rare=True):
        f.ret(new_error(f, Code.UNIMPLEMENTED, "fusel has no 1-bit integers, nor any newer element type"))
    return dtype


def _view(f: Builder, dtype: Value, rank: Value, dims: Record, strides: Value, data: Value) -> Value:
    f.call("Py_IncRef", None, dtype)  # The constructor takes a reference.
    description = rank.to(S32), dims.base, strides, data, c_int(f, 0), null(f)
    return f.call(
        process_pointer(f, "new_view"), POINTER, process_pointer(f, "array_type"), dtype, *description
    )


def _write_view(f: Builder, arguments: Record) -> None:
    """The array's base is a capsule that gives the memory back. Having a name, it is not taken for ours."""
    give_back = f.unit.define(_RETURN_MEMORY, [POINTER])
    name = f.unit.data(b"borrowed memory\0")
    owed = Record(
        give_back,
        give_back.call("PyCapsule_GetPointer", POINTER, give_back.parameters[0], give_back.symbol(name)),
    )
    with give_back.when(owed[1].ne(0)):
        give_back.call(owed.pointer(1), None, owed.pointer(0), owed.pointer(2))
    give_back.call("free", None, owed.base)

    type_code, data = arguments.read(_View.TYPE, S32).to(S64), arguments.pointer(_View.DATA)
    dtype, dims, rank = _dtype(f, type_code), arguments.follow(_View.DIMS), arguments[_View.RANK]
    _refuse_high_rank(f, rank)
    layout = _layout(f, arguments.follow(_View.LAYOUT), rank)
    array = _view(f, dtype, rank, dims, null(f), data)
    fail_if_null(f, array)
    owed = Record(f, f.call("malloc", POINTER, f.constant(S64, 3 * WORD_BYTES)))
    owed[0], owed[1], owed[2] = data, arguments[_View.ON_DELETE], arguments[_View.ON_DELETE + 1]
    base = f.call("PyCapsule_New", POINTER, owed.base, f.symbol(name), f.symbol(f"@{_RETURN_MEMORY}"))
    f.call(process_pointer(f, "set_base"), S32, array, base)
    memory = _memory(f, arguments.pointer(_View.MEMORY), arguments.follow(_View.DEVICE))
    arguments[_View.BUFFER] = f.call(NEW_BUFFER, POINTER, array, type_code, memory, layout)
    drop(f, array)


def _refuse_high_rank(f: Builder, rank: Value) -> None:
    with f.when(rank > MAX_RANK, is_rare=True):
        f.ret(new_error(f, Code.UNIMPLEMENTED, f"fusel's arrays have at most {MAX_RANK} dimensions"))


def _live_array(f: Builder, buffer: Record) -> Value:
    with f.when(buffer[Buffer.IS_DELETED].ne(0), is_rare=True):
        f.ret(deleted_error(f))
    return buffer.pointer(Buffer.ARRAY)


def deleted_error(f: Builder) -> Value:
    return new_error(f, Code.INVALID_ARGUMENT, "the buffer has been deleted or donated")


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
    buffer[Buffer.MEMORY], buffer[Buffer.LAYOUT] = f.parameters[2:]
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
    dims, rank = arguments.follow(_FromHost.DIMS), arguments[_FromHost.RANK]
    _refuse_high_rank(f, rank)
    memory = _memory(f, arguments.pointer(_FromHost.MEMORY), arguments.follow(_FromHost.DEVICE))
    layout, array = _layout(f, arguments.follow(_FromHost.LAYOUT), rank), _new_array(f, type_code, dims, rank)
    fail_if_null(f, array)
    with f.when(_byte_size(f, type_code, dims, rank) > 0):
        strides = f.select(arguments[_FromHost.STRIDE_COUNT] > 0, arguments.pointer(_FromHost.STRIDES), 0)
        view = _view(f, _dtype(f, type_code), rank, dims, strides, arguments.pointer(_FromHost.DATA))
        status = f.variable(c_int(f, -1))
        with f.when(view.ne(0)):
            status.set(f.call(process_pointer(f, "copy_array"), S32, array, view))
        drop(f, view)
        with f.when(status.get() < 0, is_rare=True):
            drop(f, array)
            f.ret(f.call(TAKE_ERROR, POINTER))
    buffer = f.call(NEW_BUFFER, POINTER, array, type_code, memory, _row_major(f, rank))
    drop(f, array)
    arguments[_FromHost.BUFFER], arguments[_FromHost.DONE_EVENT] = buffer, ready_event(f)
    with f.when(layout.ne(_row_major(f, rank)), is_rare=True):
        arguments[_FromHost.BUFFER] = _copy(f, Record(f, buffer), memory, layout)
        f.call(DELETE_BUFFER, None, buffer)
        f.call("PyMem_RawFree", None, buffer)


def _write_to_host(f: Builder, arguments: Record) -> None:
    """JAX may hold a lock around this, so the GIL is not let go, as it would be by Python code."""
    buffer, layout = arguments.follow(SUBJECT), arguments.follow(_ToHost.LAYOUT)
    _live_array(f, buffer)
    destination, byte_size = arguments.pointer(_ToHost.DESTINATION), buffer[Buffer.BYTE_SIZE]
    with f.when(destination.eq(0)):
        arguments[_ToHost.BYTE_SIZE] = byte_size
        f.ret(0)
    with f.when(arguments[_ToHost.BYTE_SIZE] < byte_size, is_rare=True):
        f.ret(new_error(f, Code.INVALID_ARGUMENT, "the destination is smaller than the buffer"))
    order = f.variable(buffer.follow(Buffer.LAYOUT).pointer(LAYOUT["minor_to_major"]))
    with f.when(layout.base.ne(0)), f.when(layout[_Layout.RANK].eq(buffer[Buffer.RANK])):
        order.set(layout.pointer(_Layout.MINOR_TO_MAJOR))
    f.call(_REARRANGE, None, buffer.base, destination, order.get())
    arguments[_ToHost.DONE_EVENT] = ready_event(f)
