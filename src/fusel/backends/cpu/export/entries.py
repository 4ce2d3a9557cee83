"""The functions that C calls: they stand in for the runtime, inside the programs' own object.

Each checks the CPU, and fills in a context and the tables of its program's entry. LAPACK routines become
symbols for the linker. They are the object's only global symbols, so exports never collide.
"""

from collections.abc import Sequence

from fusel.backends.cpu.export.contents import Contents, EntryPoint, Failure
from fusel.backends.cpu.export.cpu_check import HAS_INSTRUCTIONS, function_attributes, write_cpu_check
from fusel.backends.cpu.export.weights import LABEL_BYTES
from fusel.hlo.dtype import DType
from fusel.hlo.shape import Shape
from fusel.native.abi import ENTRY_NAME, Context
from fusel.native.builder import Builder
from fusel.native.emission import emit_joined_object
from fusel.native.system_calls import system_calls
from fusel.native.types import BOOL, POINTER, S32, S64
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.runtime.lowlevel.foreign import WORD_BYTES, Record, null
from fusel.runtime.lowlevel.stacks import embed_large_stacks
from fusel.runtime.lowlevel.symbols import ON_LARGE_STACK, PARALLEL_FOR
from fusel.runtime.lowlevel.thread_pool import embed_thread_pool

_PREPARE = "prepare"
_WEIGHTS = "weights"  # The block itself or, if that is in a file, the address where it is mapped.


def emit_export(contents: Contents) -> bytes:
    """The object. Its section of weights has only their label."""
    unit, parts = Unit(contents.target), {}
    unit.attributes = function_attributes(contents.target, is_checked=False)
    public = contents.functions
    _write_support(unit, contents)
    if contents.are_weights_separate:
        unit.define_zeros(_WEIGHTS, WORD_BYTES, WORD_BYTES)
        _write_load(unit.define(public[-1], [POINTER], S32), contents)
    else:
        unit.define_section(_WEIGHTS, contents.toolchain.format.section, contents.weights.label)
    for number, entry in enumerate(contents.entries):
        program = f"program{number}"
        _write_run(unit.define(public[number], [POINTER] * 3, S32), contents, entry, program)
        entry.code.unit.attributes = function_attributes(contents.target, is_checked=True)
        entry.code.unit.export_only(ENTRY_NAME)
        parts[program] = entry.code.unit.text()
    unit.export_only(*public)
    return emit_joined_object(unit.text(), parts, ENTRY_NAME, contents.target)


def _write_support(unit: Unit, contents: Contents) -> None:
    write_cpu_check(unit)
    prepare = unit.define(_PREPARE, [])
    if contents.threads > 1:
        embed_thread_pool(prepare)
    else:
        _write_serial_for(unit.define(PARALLEL_FOR, [POINTER, POINTER, POINTER, S64, POINTER, S64]))
    if contents.needs_lapack:
        embed_large_stacks(unit)


def _write_run(f: Builder, contents: Contents, entry: EntryPoint, program: str) -> None:
    unit, interface, (inputs, outputs, scratch) = f.unit, entry.code.interface, f.parameters
    with f.when(~f.call(HAS_INSTRUCTIONS, BOOL), is_rare=True):
        f.ret(int(Failure.UNSUPPORTED_CPU))
    block = f.symbol(f"@{_WEIGHTS}")
    if contents.are_weights_separate:
        block = f.atomic_load(POINTER, block, "acquire")
        with f.when(block.eq(0), is_rare=True):
            f.ret(int(Failure.NO_WEIGHTS))
    f.call(_PREPARE, None)
    routines = [f"{name}_" for name in interface.lapack_routines]  # As Fortran compilers name them.
    for routine in routines:
        unit.declare(routine, [], None)

    context = Record(f, f.stack(WORD_BYTES * len(Context)))
    context[Context.PARALLEL_FOR] = f.symbol(f"@{PARALLEL_FOR}")
    context[Context.POOL] = 0
    context[Context.THREADS] = contents.threads
    context[Context.CANCEL] = f.symbol(unit.data(bytes(4)))
    context[Context.LAPACK] = _table(f, [f.symbol(f"@{routine}") for routine in routines])
    if routines:
        context[Context.LARGE_STACK] = f.symbol(f"@{ON_LARGE_STACK}")
    given = _pointers(f, inputs, [leaf for shape in interface.parameters for leaf in shape.leaves])
    given += (f.address(block, offset) for offset in entry.offsets)
    given += (f.symbol(unit.data(constant.tobytes())) for constant in interface.constants)
    results = _pointers(f, outputs, interface.result.leaves)
    f.ret(f.call(program, S32, context.base, _table(f, given), _table(f, results), scratch))


def _write_load(f: Builder, contents: Contents) -> None:
    size, system = f.constant(S64, contents.weights.byte_size), system_calls(f)
    block, has_other_size = system.map_file(f.parameters[0], size)
    with f.when(has_other_size):
        f.ret(int(Failure.WRONG_WEIGHTS))
    with f.when(block.eq(0)):
        f.ret(int(Failure.UNREADABLE_WEIGHTS))
    label = f.symbol(f.unit.data(contents.weights.label))
    with f.when(f.call("memcmp", S32, block, label, f.constant(S64, LABEL_BYTES)).ne(0)):
        system.unmap(block, size)
        f.ret(int(Failure.WRONG_WEIGHTS))
    with f.when(~f.compare_exchange(f.symbol(f"@{_WEIGHTS}"), null(f), block)):
        system.unmap(block, size)  # They were loaded already.
    f.ret(0)


def _pointers(f: Builder, given: Value, leaves: Sequence[Shape]) -> list[Value]:
    """One for each leaf. The caller gives none for a token."""
    numbers = iter(range(len(leaves)))
    return [
        null(f) if leaf.dtype is DType.TOKEN else f.load(POINTER, given, next(numbers)) for leaf in leaves
    ]


def _table(f: Builder, pointers: Sequence[Value]) -> Value:
    table = f.stack(WORD_BYTES * len(pointers))
    for number, pointer in enumerate(pointers):
        f.store(pointer, table, number)
    return table


def _write_serial_for(f: Builder) -> None:
    context, kernel, buffers, tasks, local, _ = f.parameters
    with f.loop(0, tasks) as task:
        f.call(kernel, None, context, buffers, task, local)
