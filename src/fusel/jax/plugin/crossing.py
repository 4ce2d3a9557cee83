"""How generated PJRT functions enter Python, and how its exceptions come back as PJRT errors.

A ctypes callback cannot do this job. It aborts the process if it is entered while an exception unwinds, or if
one is raised around its body, and it outlives the interpreter.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from fusel.jax.plugin.handles import CONNECT, PROCESS, PYTHON_FUNCTIONS, RELEASE, Error
from fusel.jax.plugin.protocol import ANSWER, SUBJECT
from fusel.jax.status import Code
from fusel.native.builder import Builder
from fusel.native.system_calls import system_calls
from fusel.native.types import BOOL, POINTER, S32, S64, U8
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.runtime.lowlevel.foreign import TYPE_WORD, WORD_BYTES, Record, call_python, drop, return_if

TAKE_ERROR = "take_error"  # error *(void): clears the exception that is set. Needs the GIL.
DEFER_INTERRUPT = "defer_interrupt"  # bool (void): takes the exception that is set, if it is an interrupt.
_NEW_ERROR = "new_error"
_TAKE_EXCEPTION = "take_exception"
_RAISE = "raise_exception"
_PROCESS = "process"
_ORPHANS = "orphans"  # A linked list of the references that JAX's own threads have given up.


class Arguments(Record):
    """The caller says how large they are, and nothing is written past that."""

    def __setitem__(self, word: Value | int, value: Value | int) -> None:
        f = self.f
        for fits in f.branches(self[0] >= (word + 1) * WORD_BYTES):
            if fits:
                super().__setitem__(word, value)
            else:
                whole = Record(f, f.stack(WORD_BYTES))
                whole[0] = value
                self.copy_in(word, whole.base, 1)

    def copy_in(self, word: Value | int, source: Value, word_count: int) -> None:
        room = self.f.maximum(self[0] - word * WORD_BYTES, 0)
        for fits in self.f.branches(room >= word_count * WORD_BYTES):
            self.f.copy(self.address(word), source, word_count * WORD_BYTES if fits else room)


def define(unit: Unit, name: str) -> tuple[Builder, Arguments]:
    """A PJRT function and its arguments."""
    f = unit.define(name, [POINTER], POINTER, is_exported=True)
    return f, Arguments(f, f.parameters[0])


def ready_event(f: Builder) -> Value:
    """All work is done when its call returns, so one event serves, and nothing looks inside it."""
    return f.symbol(f.unit.data(bytes(WORD_BYTES)))


def process_word(f: Builder, entry: str) -> Record:
    """An entry of the `PROCESS` handle."""
    return Record(f, f.symbol(f"@{_PROCESS}")).follow(0).inner(PROCESS[entry])


def process_pointer(f: Builder, entry: str) -> Value:
    return process_word(f, entry).pointer(0)


def new_error(f: Builder, code: Code, message: str) -> Value:
    text = message.encode()
    arguments = f.constant(S64, int(code)), f.symbol(f.unit.data(text)), f.constant(S64, len(text))
    return f.call(_NEW_ERROR, POINTER, *arguments)


@contextmanager
def holding_gil(f: Builder) -> Iterator[None]:
    """The block must not return."""
    state = f.call("PyGILState_Ensure", S32)
    yield
    f.call("PyGILState_Release", None, state)


@contextmanager
def define_with_gil(unit: Unit, name: str) -> Iterator[tuple[Builder, Arguments]]:
    """A PJRT function whose body holds the GIL, and may return anywhere."""
    body = unit.define(f"{name}.body", [POINTER], POINTER)
    yield body, Arguments(body, body.parameters[0])
    body.ret(0)
    f, arguments = define(unit, name)
    with f.when(f.call("Py_IsInitialized", S32).eq(0), is_rare=True):
        f.ret(new_error(f, Code.CANCELLED, "Python is shutting down"))
    with holding_gil(f):
        error = f.call(body.name, POINTER, arguments.base)
    f.ret(error)


def fail_if_null(f: Builder, result: Value) -> None:
    with f.when(result.eq(0), is_rare=True):
        f.ret(f.call(TAKE_ERROR, POINTER))


def write_crossing(unit: Unit) -> None:
    unit.define_zeros(_PROCESS, WORD_BYTES, WORD_BYTES)
    f = unit.define(CONNECT, [POINTER], is_exported=True)
    f.store(f.parameters[0], f.symbol(f"@{_PROCESS}"))
    _write_errors(unit)
    _write_take_exception(unit.define(_TAKE_EXCEPTION, [], POINTER))
    _write_defer_interrupt(unit)
    _write_take_error(unit.define(TAKE_ERROR, [], POINTER))

    _write_release(unit.define(RELEASE, [POINTER], is_exported=True))
    for number, name in enumerate(PYTHON_FUNCTIONS):
        with define_with_gil(unit, name) as (f, arguments):
            handler = process_word(f, "handlers").follow(0).pointer(number)
            result = call_python(f, handler, arguments.base)
            fail_if_null(f, result)
            drop(f, result)


def _write_release(f: Builder) -> None:
    """At exit Python kills a thread that waits for the GIL, and JAX would then wait for its pool for ever."""
    f.unit.define_zeros(_ORPHANS, WORD_BYTES, WORD_BYTES)
    orphans = f.symbol(f"@{_ORPHANS}")
    return_if(f, f.call("Py_IsInitialized", S32).eq(0))  # The process is ending, and its memory with it.
    with f.when(f.call("PyGILState_GetThisThreadState", POINTER).eq(0), is_rare=True):
        node = Record(f, f.call("malloc", POINTER, f.constant(S64, 2 * WORD_BYTES)))
        node[0] = f.parameters[0]
        with f.forever():
            node[1] = first = f.atomic_load(S64, orphans)
            return_if(f, f.compare_exchange(orphans, first, node.base.to(S64)))
    with holding_gil(f):
        drop(f, f.parameters[0])
        rest = f.variable(f.atomic_update("xchg", orphans, f.constant(S64, 0)))
        with f.forever() as loop:
            loop.exit_if(rest.get().eq(0))
            node = Record(f, rest.get().to(POINTER))
            rest.set(node[1])
            drop(f, node.pointer(0))
            f.call("free", None, node.base)


def _write_errors(unit: Unit) -> None:
    f = unit.define(_NEW_ERROR, [S64, POINTER, S64], POINTER)
    code, message, length = f.parameters
    error = Record(f, f.call("PyMem_RawMalloc", POINTER, length + Error.MESSAGE * WORD_BYTES + 1))
    error[Error.NO_METHODS], error[Error.CODE], error[Error.LENGTH] = 0, code, length
    f.copy(error.address(Error.MESSAGE), message, length)
    f.ret(error.base)

    f, arguments = define(unit, "Error_Destroy")
    f.call("PyMem_RawFree", None, arguments.pointer(SUBJECT))
    f.ret(0)
    f, arguments = define(unit, "Error_GetCode")
    arguments[ANSWER] = arguments.follow(SUBJECT)[Error.CODE]
    f.ret(0)
    f, arguments = define(unit, "Error_Message")
    error = arguments.follow(SUBJECT)
    arguments[ANSWER], arguments[ANSWER + 1] = error.address(Error.MESSAGE), error[Error.LENGTH]
    f.ret(0)


def _write_take_exception(f: Builder) -> None:
    """What `PyErr_GetRaisedException` does from Python 3.12 on."""
    raised = Record(f, f.stack(3 * WORD_BYTES))
    for function in ("PyErr_Fetch", "PyErr_NormalizeException"):
        f.call(function, None, *map(raised.address, range(3)))
    kind, exception, traceback = map(raised.pointer, range(3))
    with f.when(traceback.ne(0)):
        f.call("PyException_SetTraceback", S32, exception, traceback)
    drop(f, kind, traceback)
    f.ret(exception)


def _write_defer_interrupt(unit: Unit) -> None:
    """`KeyboardInterrupt` and `SystemExit` cannot pass through JAX's C++, so they are raised after it."""
    f = unit.define(_RAISE, [POINTER], S32)
    (exception,) = f.parameters
    f.call("PyErr_SetObject", None, Record(f, exception).pointer(TYPE_WORD), exception)
    drop(f, exception)
    f.ret(-1)

    f = unit.define(DEFER_INTERRUPT, [], BOOL)
    is_ordinary = f.call("PyErr_ExceptionMatches", S32, process_pointer(f, "exception_type")).ne(0)
    is_main_thread = system_calls(f).thread_id().eq(process_word(f, "main_thread")[0])
    return_if(f, is_ordinary | ~is_main_thread, False)
    f.call("Py_AddPendingCall", S32, f.symbol(f"@{_RAISE}"), f.call(_TAKE_EXCEPTION, POINTER))
    f.ret(True)


def _write_take_error(f: Builder) -> None:
    # Explaining is Python code too. If it is interrupted or fails, that is the exception to report.
    with f.loop(0, 3):
        with f.when(f.call(DEFER_INTERRUPT, BOOL)):
            f.ret(new_error(f, Code.CANCELLED, "interrupted"))
        exception = f.call(_TAKE_EXCEPTION, POINTER)
        explanation = f.call("PyObject_CallOneArg", POINTER, process_pointer(f, "explain"), exception)
        drop(f, exception)
        with f.when(explanation.ne(0)):
            text, length = (
                f.call("PyBytes_AsString", POINTER, explanation),
                f.call("PyBytes_Size", S64, explanation),
            )
            error = f.call(_NEW_ERROR, POINTER, f.load(U8, text).to(S64), f.address(text, 1), length - 1)
            drop(f, explanation)
            f.ret(error)
    f.call("PyErr_Print", None)
    f.ret(new_error(f, Code.INTERNAL, "fusel failed with the exception printed above"))
