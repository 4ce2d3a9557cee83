"""The function that C calls: it stands in for the runtime, inside the program's own object.

It fills in a context and the tables of the ABI's entry. The constants become read-only data, and LAPACK
routines become symbols for the linker. It is the object's only global symbol, so exports never collide.
"""

from collections.abc import Sequence

from fusel.hlo.dtype import DType
from fusel.hlo.shape import Shape
from fusel.native.abi import ENTRY_NAME, Context
from fusel.native.builder import Builder
from fusel.native.types import POINTER, S32, S64
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.runtime.image import Interface
from fusel.runtime.lowlevel.foreign import WORD_BYTES, Record, null
from fusel.runtime.lowlevel.stacks import ON_LARGE_STACK, embed_large_stacks
from fusel.runtime.lowlevel.thread_pool import PARALLEL_FOR, embed_thread_pool


def write_export_entry(unit: Unit, interface: Interface, symbol: str, threads: int) -> None:
    f = unit.define(symbol, [POINTER, POINTER, POINTER], S32)
    inputs, outputs, scratch = f.parameters
    if threads > 1:
        embed_thread_pool(f)
    else:
        _write_serial_for(unit.define(PARALLEL_FOR, [POINTER, POINTER, POINTER, S64, POINTER, S64]))
    routines = [f"{name}_" for name in interface.lapack_routines]  # As Fortran compilers name them.
    for routine in routines:
        unit.declare(routine, [], None)

    context = Record(f, f.stack(WORD_BYTES * len(Context)))
    context[Context.PARALLEL_FOR] = f.symbol(f"@{PARALLEL_FOR}")
    context[Context.THREADS] = threads
    context[Context.CANCEL] = f.symbol(unit.data(bytes(4)))
    context[Context.LAPACK] = _table(f, [f.symbol(f"@{routine}") for routine in routines])
    if routines:
        embed_large_stacks(unit)
        context[Context.LARGE_STACK] = f.symbol(f"@{ON_LARGE_STACK}")
    arguments = _pointers(f, inputs, [leaf for shape in interface.parameters for leaf in shape.leaves])
    constants = [f.symbol(unit.data(constant.tobytes())) for constant in interface.constants]
    results = _pointers(f, outputs, interface.result.leaves)
    f.ret(
        f.call(ENTRY_NAME, S32, context.base, _table(f, arguments + constants), _table(f, results), scratch)
    )
    unit.export_only(symbol)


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
