"""The generated functions that run a program. A plain one is called as the builtin that it is for Python."""

from enum import IntEnum

from fusel.jax.ffi.api import foreign_error
from fusel.jax.plugin.buffers import DELETE_BUFFER, NEW_BUFFER, deleted_error
from fusel.jax.plugin.crossing import (
    DEFER_INTERRUPT,
    TAKE_ERROR,
    define_with_gil,
    fail_if_null,
    new_error,
    process_pointer,
    process_word,
    ready_event,
)
from fusel.jax.plugin.handles import EXECUTABLE, GUEST, GUEST_CALL, Buffer, Error
from fusel.jax.plugin.protocol import SUBJECT
from fusel.jax.status import Code
from fusel.native.builder import Builder
from fusel.native.types import BOOL, POINTER, S32, S64, U8
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.runtime.lowlevel.foreign import (
    TYPE_WORD,
    WORD_BYTES,
    WRITEABLE,
    NdArray,
    Record,
    call_python,
    drop,
    null,
    tuple_items,
)

_RUN_GUEST = "run_guest"
_BRIEF_ARRAYS = 64  # A tiny program with no more arguments and results runs without the GIL.


class _Execute(IntEnum):
    OPTIONS = 3
    INPUTS = 4  # This, `OUTPUTS` and `DONE_EVENTS` have an element for each device.
    DEVICE_COUNT = 5
    INPUT_COUNT = 6
    OUTPUTS = 7
    DONE_EVENTS = 8


class _Options(IntEnum):
    NOT_DONATED = 7
    NOT_DONATED_COUNT = 8


class _Frame(IntEnum):
    """The FFI's call frame. A list has its length in its third word, and its items in its last."""

    EXTENSION = 1
    API = 2
    OPERANDS = 5
    RESULTS = 10
    ATTRIBUTES = 15


def write_execute(unit: Unit) -> None:
    with define_with_gil(unit, "LoadedExecutable_Execute") as (f, arguments):
        executable = arguments.follow(SUBJECT)
        arrays = _gather_arrays(f, executable, arguments)
        _give_up_donated(f, executable, arguments, arrays)
        call = executable.pointer(_choose(f, EXECUTABLE["call"], EXECUTABLE["traced_call"]))
        returned = f.call("PyObject_CallObject", POINTER, call, arrays)
        drop(f, arrays)
        # An error would reach the caller before an interrupt does. So the call succeeds with deleted results.
        with f.when(returned.eq(0), is_rare=True), f.when(~f.call(DEFER_INTERRUPT, BOOL)):
            f.ret(f.call(TAKE_ERROR, POINTER))
        _hand_over(f, executable, arguments, returned)
        drop(f, returned)


def _choose(f: Builder, usually: int, when_tracing: int) -> Value:
    is_tracing = f.variable(_may_trace(f))
    with f.when(is_tracing.get(), is_rare=True):
        answer = f.call("PyObject_CallNoArgs", POINTER, process_pointer(f, "is_tracing"))
        is_tracing.set(f.call("PyObject_IsTrue", S32, answer).ne(0))
        drop(f, answer)
    return f.select(is_tracing.get(), f.constant(S64, when_tracing), usually)


def _may_trace(f: Builder) -> Value:
    return process_word(f, "may_trace")[0].ne(0)


def _gather_arrays(f: Builder, executable: Record, arguments: Record) -> Value:
    """A tuple, whose references keep the arrays alive if another thread deletes a buffer during the run."""
    count, stand_ins = arguments[_Execute.INPUT_COUNT], executable.inner(EXECUTABLE["stand_ins"])
    device_count = executable.inner(EXECUTABLE["LoadedExecutable_AddressableDevices"])[1]
    with f.when(count.ne(stand_ins[1]) | device_count.ne(arguments[_Execute.DEVICE_COUNT]), is_rare=True):
        f.ret(new_error(f, Code.INVALID_ARGUMENT, "the program takes another number of arguments or devices"))
    arrays = f.call("PyTuple_New", POINTER, device_count * count)
    fail_if_null(f, arrays)
    with f.loop(0, device_count) as device, f.loop(0, count) as number:
        buffer = arguments.follow(_Execute.INPUTS).follow(device).follow(number)
        with f.when(buffer[Buffer.IS_DELETED].ne(0), is_rare=True):
            drop(f, arrays)
            f.ret(deleted_error(f))
        stand_in = stand_ins.follow(0).pointer(number)
        array = f.select(stand_in.ne(0), stand_in, buffer.pointer(Buffer.ARRAY))
        f.call("Py_IncRef", None, array)
        tuple_items(f, arrays)[device * count + number] = array
    return arrays


def _give_up_donated(f: Builder, executable: Record, arguments: Record, arrays: Value) -> None:
    donated, options = executable.inner(EXECUTABLE["donated"]), arguments.follow(_Execute.OPTIONS)
    with f.loop(0, donated[1]) as position:
        number, is_kept = donated.follow(0)[position], f.variable(f.constant(BOOL, False))
        with f.loop(0, options[_Options.NOT_DONATED_COUNT]) as other:
            is_kept.set(is_kept.get() | options.follow(_Options.NOT_DONATED)[other].eq(number))
        with f.when(~is_kept.get()):
            with f.loop(0, arguments[_Execute.DEVICE_COUNT]) as device:
                f.call(DELETE_BUFFER, None, arguments.follow(_Execute.INPUTS).follow(device).pointer(number))
            _mark_exclusive(
                f, executable[EXECUTABLE["runs_once"]].ne(0), arguments, tuple_items(f, arrays).inner(number)
            )


def _mark_exclusive(f: Builder, runs_once: Value, arguments: Record, arrays: Record) -> None:
    """An array becomes writeable if only this argument refers to it, and its memory is ours.

    A weak reference counts too: it is how a program knows that what it made from the array is still right.
    Devices that one run serves may share it, and it may be their view of a whole array.
    """
    device_count, stride = arguments[_Execute.DEVICE_COUNT], arguments[_Execute.INPUT_COUNT]
    with f.loop(0, device_count) as device:
        array = arrays.follow(device * stride)
        holders, base = f.variable(f.constant(S64, 1)), f.variable(array.pointer(NdArray.BASE))
        with f.when(runs_once):
            with f.loop(0, device_count) as other:
                holders.set(
                    holders.get() + (other.ne(device) & arrays.pointer(other * stride).eq(array.base)).to(S64)
                )
            whole = Record(f, base.get())
            with f.when(whole.base.ne(0)), f.when(whole[TYPE_WORD].eq(array[TYPE_WORD])):
                base.set(whole.pointer(NdArray.BASE))
        is_ours = f.call("PyCapsule_IsValid", S32, base.get(), null(f)).ne(0)
        with f.when(is_ours & array[0].eq(holders.get()) & array[NdArray.WEAK_REFERENCES].eq(0)):
            f.store(array.read(NdArray.FLAGS, S32) | WRITEABLE, array.address(NdArray.FLAGS))


def _hand_over(f: Builder, executable: Record, arguments: Record, returned: Value) -> None:
    placeholders, is_interrupted = executable.pointer(EXECUTABLE["placeholders"]), returned.eq(0)
    result = Record(f, f.select(is_interrupted, placeholders, returned))
    is_tuple = result[TYPE_WORD].eq(Record(f, placeholders)[TYPE_WORD])
    types = executable.inner(EXECUTABLE["Executable_OutputElementTypes"])
    layouts = executable.inner(EXECUTABLE["Executable_GetOutputLayouts"]).follow(1)
    with f.loop(0, arguments[_Execute.DEVICE_COUNT]) as device:
        with f.loop(0, types[1]) as number:
            array, position = f.variable(result.base), device * types[1] + number
            with f.when(is_tuple):
                array.set(tuple_items(f, result.base).pointer(position))
            type_code = f.load(S32, types.pointer(0), number).to(S64)
            memory = executable.follow(EXECUTABLE["memories"]).pointer(position)
            buffer = f.call(NEW_BUFFER, POINTER, array.get(), type_code, memory, layouts.pointer(number))
            arguments.follow(_Execute.OUTPUTS).follow(device)[number] = buffer
            with f.when(is_interrupted, is_rare=True):
                f.call(DELETE_BUFFER, None, buffer)
        with f.when(arguments[_Execute.DONE_EVENTS].ne(0)):
            arguments.follow(_Execute.DONE_EVENTS)[device] = ready_event(f)


def write_guest_call(unit: Unit) -> None:
    with define_with_gil(unit, _RUN_GUEST) as (f, given):
        _write_run_guest(f, given)
    f = unit.define(GUEST_CALL, [POINTER], POINTER, is_exported=True)
    frame = Record(f, f.parameters[0])
    api = frame.follow(_Frame.API)
    with f.when(frame[_Frame.EXTENSION].ne(0), is_rare=True):  # XLA asks for the version, and gets its own.
        metadata = frame.follow(_Frame.EXTENSION).follow(3)
        f.copy(metadata.address(1), api.address(2), 3 * WORD_BYTES)
        f.ret(0)
    table = _guest(frame).pointer(GUEST["brief_table"])
    with f.when(table.ne(0) & (_array_count(frame) <= _BRIEF_ARRAYS) & ~_may_trace(f)):
        lists = _list_addresses(f, frame, f.stack(_BRIEF_ARRAYS * WORD_BYTES))
        f.call(process_pointer(f, "run_briefly"), None, table, *lists)
        f.ret(0)
    error = Record(f, f.call(_RUN_GUEST, POINTER, frame.base))
    with f.when(error.base.eq(0)):
        f.ret(0)
    f.store(f.constant(U8, 0), error.address(Error.MESSAGE), error[Error.LENGTH])
    theirs = foreign_error(f, api, error.address(Error.MESSAGE), error[Error.CODE])
    f.call("PyMem_RawFree", None, error.base)
    f.ret(theirs)


def _guest(frame: Record) -> Record:
    return frame.inner(_Frame.ATTRIBUTES).follow(5).follow(0).follow(1).follow(0)


def _array_count(frame: Record) -> Value:
    return frame.inner(_Frame.OPERANDS)[2] + frame.inner(_Frame.RESULTS)[2]


def _list_addresses(f: Builder, frame: Record, room: Value) -> tuple[Value, Value]:
    """The list of the operands' addresses, and that of the results'."""
    operands, results = frame.inner(_Frame.OPERANDS), frame.inner(_Frame.RESULTS)
    inputs = Record(f, room)
    outputs = inputs.inner(operands[2])
    for addresses, buffers in (inputs, operands), (outputs, results):
        with f.loop(0, buffers[2]) as number:
            addresses[number] = buffers.follow(4).follow(number)[3]
    return inputs.base, outputs.base


def _write_run_guest(f: Builder, frame: Record) -> None:
    room = f.call("PyMem_Malloc", POINTER, _array_count(frame) * WORD_BYTES)
    call = _guest(frame).pointer(_choose(f, GUEST["call"], GUEST["traced_call"]))
    returned = call_python(f, call, *_list_addresses(f, frame, room))
    f.call("PyMem_Free", None, room)
    # As above, an interrupted call succeeds. Its caller never gets the results.
    with f.when(returned.eq(0), is_rare=True), f.when(~f.call(DEFER_INTERRUPT, BOOL)):
        f.ret(f.call(TAKE_ERROR, POINTER))
    drop(f, returned)
