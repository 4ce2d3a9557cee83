"""Generates the plugin's PJRT functions. The code holds no addresses, so it can be cached."""

from fusel.jax.plugin.buffers import write_buffers
from fusel.jax.plugin.crossing import define, define_with_gil, new_error, process_pointer, write_crossing
from fusel.jax.plugin.execution import write_execute, write_guest_call
from fusel.jax.plugin.handles import CLIENT, DEVICE, EXECUTABLE, LAYOUT, MEMORY, RELEASE, UNIMPLEMENTED
from fusel.jax.plugin.protocol import ANSWER, FUNCTIONS, SUBJECT
from fusel.jax.status import Code
from fusel.native.target import Target
from fusel.native.unit import Unit
from fusel.runtime.lowlevel.foreign import (
    WORD_BYTES,
    null,
)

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


_CREATE_OPTIONS, _CREATED_CLIENT, _OPTION_VALUE = 2, 8, 5


def functions_text(target: Target) -> str:
    unit = Unit(target)
    write_crossing(unit)
    write_buffers(unit)
    _write_ready_answers(unit)
    _write_executable_lifetime(unit)
    write_execute(unit)
    write_guest_call(unit)

    f, arguments = define(unit, "Plugin_Attributes")
    arguments[SUBJECT], arguments[ANSWER] = process_pointer(f, "attribute"), 1
    f.ret(0)
    f, arguments = define(unit, "Client_Create")  # Python has made it, and its address is the one option.
    arguments[_CREATED_CLIENT] = arguments.follow(_CREATE_OPTIONS)[_OPTION_VALUE]
    f.ret(0)
    f, arguments = define(unit, "Event_IsReady")
    arguments[ANSWER] = 1
    f.ret(0)
    f, arguments = define(unit, "Event_OnReady")
    f.call(arguments.pointer(_READY_CALLBACK), None, null(f), arguments.pointer(_READY_CALLBACK_DATA))
    f.ret(0)
    for name in _NOTHING_TO_DO:
        define(unit, name)[0].ret(0)
    f, _ = define(unit, UNIMPLEMENTED)
    f.ret(new_error(f, Code.UNIMPLEMENTED, "fusel's JAX backend does not offer this"))
    return unit.text()


def _write_ready_answers(unit: Unit) -> None:
    for form in (CLIENT, DEVICE, MEMORY, LAYOUT, EXECUTABLE):
        for name in filter(FUNCTIONS.__contains__, form.widths):
            f, arguments = define(unit, name)
            if name == "Executable_GetCompiledMemoryStats":  # It grows with each version, and is all answers.
                f.fill(arguments.address(ANSWER), 0, arguments[0] - ANSWER * WORD_BYTES)
            arguments.copy_in(ANSWER, arguments.follow(SUBJECT).address(form[name]), form.widths[name])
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
