"""Generates the plugin's PJRT functions. The code holds no addresses, so it can be cached."""

from enum import IntEnum

from fusel.jax.plugin.buffers import DELETE_BUFFER, NEW_BUFFER, deleted_error, write_buffers
from fusel.jax.plugin.crossing import (
    DEFER_INTERRUPT,
    RELEASE,
    TAKE_ERROR,
    define,
    define_with_gil,
    fail_if_null,
    new_error,
    process_pointer,
    write_crossing,
)
from fusel.jax.plugin.handles import CLIENT, EXECUTABLE, LAYOUT, Buffer
from fusel.jax.plugin.protocol import ANSWER, FUNCTIONS, SUBJECT, ErrorCode
from fusel.native.backend import emit_object
from fusel.native.builder import Builder
from fusel.native.target import Target
from fusel.native.types import BOOL, POINTER, S32, S64
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.runtime.lowlevel.foreign import (
    TYPE_WORD,
    WORD_BYTES,
    WRITEABLE,
    NdArray,
    Record,
    drop,
    null,
    tuple_items,
)

UNIMPLEMENTED = "unimplemented"  # Stands in for every function that `protocol` does not name.

_NOTHING_TO_DO = (
    "Plugin_Initialize",
    "Client_Destroy",
    "Error_ForEachPayload",
    "Event_Await",
    "Event_Destroy",
    "Event_Error",
    "Layout_Destroy",
    "LoadedExecutable_Delete",
)
_READY_CALLBACK, _READY_CALLBACK_DATA = 3, 4


class _Execute(IntEnum):
    OPTIONS = 3
    INPUTS = 4  # This, `OUTPUTS` and `DONE_EVENTS` have an element for each device.
    INPUT_COUNT = 6
    OUTPUTS = 7
    DONE_EVENTS = 8


class _Options(IntEnum):
    NOT_DONATED = 7
    NOT_DONATED_COUNT = 8


def compile_functions(target: Target) -> bytes:
    unit = Unit(target)
    write_crossing(unit)
    write_buffers(unit)
    _write_ready_answers(unit)
    _write_executable_lifetime(unit)
    with define_with_gil(unit, "LoadedExecutable_Execute") as (f, arguments):
        _write_execute(f, arguments)

    f, arguments = define(unit, "Event_OnReady")
    f.call(arguments.pointer(_READY_CALLBACK), None, null(f), arguments.pointer(_READY_CALLBACK_DATA))
    f.ret(0)
    for name in _NOTHING_TO_DO:
        define(unit, name)[0].ret(0)
    f, _ = define(unit, UNIMPLEMENTED)
    f.ret(new_error(f, ErrorCode.UNIMPLEMENTED, "fusel's JAX backend does not offer this"))
    return emit_object(unit.text(), target)


def _write_ready_answers(unit: Unit) -> None:
    for form in (CLIENT, LAYOUT, EXECUTABLE):
        for name in filter(FUNCTIONS.__contains__, form.widths):
            f, arguments = define(unit, name)
            answer = arguments.follow(SUBJECT).address(form[name])
            f.copy(arguments.address(ANSWER), answer, form.widths[name] * WORD_BYTES)
            f.ret(0)


def _write_executable_lifetime(unit: Unit) -> None:
    with define_with_gil(unit, "LoadedExecutable_GetExecutable") as (f, arguments):
        f.call("Py_IncRef", None, arguments.follow(SUBJECT).pointer(EXECUTABLE["owner"]))
        arguments[ANSWER] = arguments[SUBJECT]
    for name in ("LoadedExecutable_Destroy", "Executable_Destroy"):
        f, arguments = define(unit, name)
        with f.when(arguments[SUBJECT].ne(0)):
            f.call(RELEASE, None, arguments.follow(SUBJECT).pointer(EXECUTABLE["owner"]))
        f.ret(0)


def _write_execute(f: Builder, arguments: Record) -> None:
    """The program is called as the builtin that it is for Python, so no Python code runs."""
    executable = arguments.follow(SUBJECT)
    arrays = _gather_arrays(f, executable, arguments)
    _give_up_donated(f, executable, arguments, arrays)
    returned = f.call("PyObject_CallObject", POINTER, executable.pointer(EXECUTABLE["call"]), arrays)
    drop(f, arrays)
    placeholders, is_interrupted = executable.pointer(EXECUTABLE["placeholders"]), returned.eq(0)
    # An error would reach the caller before an interrupt does. So that call succeeds, with deleted results.
    with f.when(returned.eq(0), is_rare=True), f.when(~f.call(DEFER_INTERRUPT, BOOL)):
        f.ret(f.call(TAKE_ERROR, POINTER))

    result = Record(f, f.select(is_interrupted, placeholders, returned))
    is_tuple = result[TYPE_WORD].eq(Record(f, placeholders)[TYPE_WORD])
    types = executable.inner(EXECUTABLE["Executable_OutputElementTypes"])
    with f.loop(0, types[1]) as number:
        array = f.variable(result.base)
        with f.when(is_tuple):
            array.set(tuple_items(f, result.base).pointer(number))
        buffer = f.call(NEW_BUFFER, POINTER, array.get(), f.load(S32, types.pointer(0), number).to(S64))
        arguments.follow(_Execute.OUTPUTS).follow(0)[number] = buffer
        with f.when(is_interrupted, is_rare=True):
            f.call(DELETE_BUFFER, None, buffer)
    drop(f, returned)
    with f.when(arguments[_Execute.DONE_EVENTS].ne(0)):
        arguments.follow(_Execute.DONE_EVENTS)[0] = process_pointer(f, "client")


def _gather_arrays(f: Builder, executable: Record, arguments: Record) -> Value:
    """A tuple, whose references keep the arrays alive if another thread deletes a buffer during the run."""
    count, stand_ins = arguments[_Execute.INPUT_COUNT], executable.inner(EXECUTABLE["stand_ins"])
    with f.when(count.ne(stand_ins[1]), is_rare=True):
        f.ret(new_error(f, ErrorCode.INVALID_ARGUMENT, "the program takes another number of arguments"))
    arrays = f.call("PyTuple_New", POINTER, count)
    fail_if_null(f, arrays)
    with f.loop(0, count) as number:
        buffer = arguments.follow(_Execute.INPUTS).follow(0).follow(number)
        with f.when(buffer[Buffer.IS_DELETED].ne(0), is_rare=True):
            drop(f, arrays)
            f.ret(deleted_error(f))
        stand_in = stand_ins.follow(0).pointer(number)
        array = f.select(stand_in.ne(0), stand_in, buffer.pointer(Buffer.ARRAY))
        f.call("Py_IncRef", None, array)
        tuple_items(f, arrays)[number] = array
    return arrays


def _give_up_donated(f: Builder, executable: Record, arguments: Record, arrays: Value) -> None:
    """An array becomes writeable if the call's is then the only reference to it, and its memory is ours."""
    donated, options = executable.inner(EXECUTABLE["donated"]), arguments.follow(_Execute.OPTIONS)
    with f.loop(0, donated[1]) as position:
        number, is_kept = donated.follow(0)[position], f.variable(f.constant(BOOL, False))
        with f.loop(0, options[_Options.NOT_DONATED_COUNT]) as other:
            is_kept.set(is_kept.get() | options.follow(_Options.NOT_DONATED)[other].eq(number))
        with f.when(~is_kept.get()):
            buffer = arguments.follow(_Execute.INPUTS).follow(0).follow(number)
            f.call(DELETE_BUFFER, None, buffer.base)
            array = tuple_items(f, arrays).follow(number)
            is_ours = f.call("PyCapsule_IsValid", S32, array.pointer(NdArray.BASE), null(f)).ne(0)
            with f.when(is_ours & array[0].eq(1)):
                f.store(array.read(NdArray.FLAGS, S32) | WRITEABLE, array.address(NdArray.FLAGS))
