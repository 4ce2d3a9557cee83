"""The way into a linked program: one CPython builtin, driven by a table that describes the program.

It checks that the arguments are plain arrays of the right types, makes the results, and runs the entry
without the GIL. Whatever else it is given goes to a Python function, which converts it or raises.
"""

import signal

from fusel.native.abi import ALIGNMENT, Context, Status
from fusel.native.builder import Builder
from fusel.native.float_mode import set_standard_mode
from fusel.native.types import BOOL, POINTER, S32, S64
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.runtime.lowlevel.binding import BRIEF_SCRATCH_BYTES, Node, Table
from fusel.runtime.lowlevel.foreign import (
    ALIGNED,
    C_CONTIGUOUS,
    TYPE_WORD,
    WORD_BYTES,
    WRITEABLE,
    NdArray,
    Record,
    c_int,
    call_python,
    drop,
    null,
    pointer_to,
    return_if,
    tuple_items,
    without_gil,
)
from fusel.runtime.lowlevel.heap import ALLOCATE, RELEASE
from fusel.runtime.lowlevel.interrupts import CANCEL_FLAG, UNWATCH, WATCH
from fusel.runtime.lowlevel.symbols import (
    NEW_ARRAY,
    ON_LARGE_STACK,
    PARALLEL_FOR,
    RUN_BRIEFLY,
    SHIM,
    SHIM_AT,
    Import,
)

_HOST_CALL = "fusel_host_call"
_ARE_PLAIN = "fusel_are_plain"
_MAKE_RESULT = "fusel_make_result"
_RUN = "fusel_run"


def write_shim(unit: Unit) -> None:
    _write_are_plain(unit.define(_ARE_PLAIN, [POINTER, POINTER, S64], BOOL))
    _write_make_result(unit.define(_MAKE_RESULT, [POINTER] * 4, POINTER))
    _write_host_call(unit.define(_HOST_CALL, [POINTER, S32, POINTER], S32))
    _write_run(unit.define(_RUN, [POINTER, POINTER, POINTER, POINTER], BOOL))
    _write_run_briefly(unit.define(RUN_BRIEFLY, [POINTER] * 3, is_exported=True))
    _write_shim(unit.define(SHIM, [POINTER, POINTER, S64, POINTER], POINTER, is_exported=True))
    _write_shim_at(unit.define(SHIM_AT, [POINTER, POINTER, S64, POINTER], POINTER, is_exported=True))


def _write_shim(f: Builder) -> None:
    description, given, given_count, keywords = f.parameters
    table = tuple_items(f, description).follow(0).follow(NdArray.DATA)
    converted, arguments = f.variable(null(f)), f.variable(given)
    with f.when(keywords.ne(0) | ~f.call(_ARE_PLAIN, BOOL, table.base, given, given_count), is_rare=True):
        convert = table.pointer(Table.CONVERT)
        leaves = f.call("PyObject_Vectorcall", POINTER, convert, given, given_count, keywords)
        return_if(f, leaves.eq(0), leaves)
        converted.set(leaves)
        arguments.set(tuple_items(f, leaves).base)

    # One block holds the scratch, the inputs, the outputs and the objects of the result.
    scratch_bytes, node_count = table[Table.SCRATCH_BYTES], table[Table.NODE_COUNT]
    input_count, constant_count = table[Table.INPUT_COUNT], table[Table.CONSTANT_COUNT]
    word_count = input_count + constant_count + node_count * 2
    scratch = f.call(ALLOCATE, POINTER, scratch_bytes + word_count * WORD_BYTES)
    result = f.variable(null(f))
    with f.when(scratch.ne(0)):
        inputs = Record(f, f.address(scratch, scratch_bytes))
        outputs = inputs.inner(input_count + constant_count)
        with f.loop(0, input_count) as number:
            inputs[number] = Record(f, arguments.get()).follow(number).pointer(NdArray.DATA)
        f.copy(inputs.address(input_count), table.pointer(Table.CONSTANTS), constant_count * WORD_BYTES)
        made = f.call(
            _MAKE_RESULT, POINTER, table.base, outputs.base, outputs.address(node_count), arguments.get()
        )
        result.set(made)
        with f.when(made.ne(0)), f.when(~f.call(_RUN, BOOL, table.base, inputs.base, outputs.base, scratch)):
            drop(f, made)
            result.set(null(f))
        f.call(RELEASE, None, scratch)
    drop(f, converted.get())
    f.ret(result.get())


def _write_shim_at(f: Builder) -> None:
    table, given = tuple_items(f, f.parameters[0]).follow(0).follow(NdArray.DATA), Record(f, f.parameters[1])
    arguments, outputs = (f.call("PyLong_AsVoidPtr", POINTER, given.pointer(n)) for n in range(2))
    scratch_bytes, input_count = table[Table.SCRATCH_BYTES], table[Table.INPUT_COUNT]
    constant_bytes = table[Table.CONSTANT_COUNT] * WORD_BYTES
    scratch = f.call(ALLOCATE, POINTER, scratch_bytes + input_count * WORD_BYTES + constant_bytes)
    return_if(f, scratch.eq(0), scratch)
    inputs = Record(f, f.address(scratch, scratch_bytes))
    f.copy(inputs.base, arguments, input_count * WORD_BYTES)
    f.copy(inputs.address(input_count), table.pointer(Table.CONSTANTS), constant_bytes)
    has_run = f.call(_RUN, BOOL, table.base, inputs.base, outputs, scratch)
    f.call(RELEASE, None, scratch)
    return_if(f, ~has_run, null(f))
    f.ret(f.call("PyTuple_New", POINTER, f.constant(S64, 0)))


def _write_are_plain(f: Builder) -> None:
    table, arguments, count = Record(f, f.parameters[0]), Record(f, f.parameters[1]), f.parameters[2]
    return_if(f, count.ne(table[Table.PLAIN_COUNT]), False)
    cursor = f.variable(table.pointer(Table.PARAMETERS))
    with f.loop(0, count) as number:
        array, node = arguments.follow(number), Record(f, cursor.get())
        return_if(f, array.pointer(TYPE_WORD).ne(pointer_to(f, Import.ARRAY_TYPE)), False)
        rank, layout = node[Node.LENGTH], C_CONTIGUOUS | ALIGNED
        is_plain = (
            array[NdArray.DTYPE].eq(node[Node.DTYPE])
            & array.read(NdArray.RANK, S32).to(S64).eq(rank)
            & (array.read(NdArray.FLAGS, S32) & layout).eq(layout)
        )
        return_if(f, ~is_plain, False)
        dims = node.inner(Node.DIMS)
        with f.loop(0, rank) as axis:
            return_if(f, array.follow(NdArray.DIMS)[axis].ne(dims[axis]), False)
        cursor.set(dims.address(rank))
    f.ret(True)


def _write_make_result(f: Builder) -> None:
    """Make the arrays in their tuples, and list their memory in `outputs`."""
    table, objects = Record(f, f.parameters[0]), Record(f, f.parameters[2])
    cursor, output = f.variable(table.pointer(Table.NODES)), f.variable(f.parameters[1])
    objects[0] = null(f)
    with f.loop(0, table[Table.NODE_COUNT]) as number:
        node = Record(f, cursor.get())
        dtype, length, dims = node.pointer(Node.DTYPE), node[Node.LENGTH], node.inner(Node.DIMS)
        for is_tuple in f.branches(dtype.eq(0)):
            if is_tuple:
                objects[number] = f.call("PyTuple_New", POINTER, length)
                cursor.set(dims.base)
            else:
                objects[number] = array = _result_array(f, node, Record(f, f.parameters[3]))
                cursor.set(dims.address(length))
                with f.when(array.ne(0)):
                    f.store(Record(f, array).pointer(NdArray.DATA), output.get())
                    output.set(f.address(output.get(), WORD_BYTES))
        made = objects.pointer(number)
        with f.when(made.eq(0), is_rare=True):
            drop(f, objects.pointer(0))
            f.ret(made)
        with f.when(number > 0):
            tuple_items(f, objects.pointer(node[Node.PARENT]))[node[Node.POSITION]] = made
    f.ret(objects.pointer(0))


def _result_array(f: Builder, node: Record, arguments: Record) -> Value:
    array = f.variable(null(f))
    with f.when(node[Node.DONOR] >= 0):
        donor = arguments.follow(node[Node.DONOR])
        with f.when((donor.read(NdArray.FLAGS, S32) & WRITEABLE).ne(0)):
            f.call("Py_IncRef", None, donor.base)
            array.set(donor.base)
    with f.when(array.get().eq(0)):
        form = node.pointer(Node.DTYPE), node[Node.LENGTH], node.address(Node.DIMS), node[Node.BYTE_SIZE]
        array.set(f.call(NEW_ARRAY, POINTER, pointer_to(f, Import.ARRAY_TYPE), *form))
    return array.get()


def _may_cancel(f: Builder, table: Record) -> Value:
    """A run that writes over its arguments cannot start again, so it stops only for a handler that raises."""
    may_cancel = f.variable(table[Table.MAY_RUN_LONG].ne(0))
    with f.when(may_cancel.get() & table[Table.IS_DONATING].ne(0)):
        handler = call_python(f, pointer_to(f, Import.GET_HANDLER), c_int(f, signal.SIGINT))
        may_cancel.set(handler.eq(pointer_to(f, Import.DEFAULT_HANDLER)))
        drop(f, handler)
    return may_cancel.get()


def _new_context(f: Builder, table: Record) -> Record:
    context = Record(f, f.stack(WORD_BYTES * len(Context)))
    context[Context.PARALLEL_FOR] = f.symbol(f"@{PARALLEL_FOR}")
    context[Context.POOL] = 0
    context[Context.THREADS] = table[Table.THREADS]
    context[Context.CANCEL] = f.call(CANCEL_FLAG, POINTER)
    context[Context.ERROR] = table.base  # The cause of a failure is simply the thread's exception.
    context[Context.LAPACK] = table[Table.LAPACK]
    context[Context.HOST_CALL] = f.symbol(f"@{_HOST_CALL}")
    context[Context.LARGE_STACK] = f.symbol(f"@{ON_LARGE_STACK}")
    return context


def _write_run_briefly(f: Builder) -> None:
    table, (inputs, outputs) = Record(f, f.parameters[0]), f.parameters[1:]
    scratch = f.stack(BRIEF_SCRATCH_BYTES, ALIGNMENT)
    f.call(table.pointer(Table.ENTRY), S32, _new_context(f, table).base, inputs, outputs, scratch)


def _write_run(f: Builder) -> None:
    """Whether the run succeeded; if not, an exception is set.

    A run that is cancelled has had no effects unless Python's own handler, which always raises, is in place.
    So if the handler returns, the run starts again.
    """
    table, (inputs, outputs, scratch) = Record(f, f.parameters[0]), f.parameters[1:]
    context = _new_context(f, table)
    with f.forever():
        with f.when(_may_cancel(f, table)), f.when(f.call(WATCH, S32).ne(0), is_rare=True):
            f.call(UNWATCH, None)
            f.ret(False)
        with without_gil(f):
            entry, arguments = table.pointer(Table.ENTRY), (context.base, inputs, outputs, scratch)
            outcome = f.variable(c_int(f, 0))
            for has_runner in f.branches(table[Table.RUNNER].ne(0)):
                callee, *first = (table.pointer(Table.RUNNER), entry) if has_runner else (entry,)
                outcome.set(f.call(callee, S32, *first, *arguments))
            f.call(UNWATCH, None)
        status = outcome.get()
        return_if(f, status.ne(int(Status.CANCELLED)), status.eq(int(Status.OK)))


def _write_host_call(f: Builder) -> None:
    context, number, buffers = f.parameters
    table = Record(f, context).follow(Context.ERROR)
    f.call(UNWATCH, None)  # The callback is ordinary Python code, and gets signals as such.
    gil = f.call("PyGILState_Ensure", S32)
    answer = call_python(f, table.pointer(Table.HOST_CALL), number, buffers)
    set_standard_mode(f)  # The callback may have loaded a library that changes it.
    has_failed = f.variable(answer.eq(0))
    with f.when(answer.eq(pointer_to(f, Import.TRUE)) & table[Table.MAY_RUN_LONG].ne(0)):
        has_failed.set(f.call(WATCH, S32).ne(0))
    drop(f, answer)
    f.call("PyGILState_Release", None, gil)
    f.ret(f.select(has_failed.get(), f.constant(S32, int(Status.HOST_CALL_FAILED)), int(Status.OK)))
