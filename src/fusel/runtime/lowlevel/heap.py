"""The allocator of results and scratch. It keeps freed blocks, since fresh pages cost as much as a copy.

Blocks are aligned as the ABI asks and come in four sizes per power of two; the one freed last is reused
first. When the idle blocks would exceed a limit, all go back to the system. The GIL guards everything here.
"""

from enum import IntEnum

from fusel.native.abi import ALIGNMENT
from fusel.native.builder import Builder
from fusel.native.system_calls import system_calls
from fusel.native.types import POINTER, S32, S64, U8
from fusel.native.unit import Unit
from fusel.native.value import Value
from fusel.runtime.lowlevel.foreign import (
    ALIGNED,
    C_CONTIGUOUS,
    WRITEABLE,
    Record,
    c_int,
    call_python,
    drop,
    null,
    pointer_to,
    record_at,
    return_if,
)
from fusel.runtime.lowlevel.symbols import (
    HEAP_WORDS,
    NEW_ARRAY,
    TOUCH,
    Heap,
    Import,
)

ALLOCATE = "fusel_allocate"  # void *(byte_size): null, with an exception set, if it does not fit.
RELEASE = "fusel_release"  # void (block)
_TRIM = "fusel_trim"
_OBTAIN = "fusel_obtain"
_RELEASE_CAPSULE = "fusel_release_capsule"

_PAGE_BYTES, _HUGE_PAGE_BYTES = 4096, 2 << 20
# Large blocks would all start at one offset in a page, and so compete for the same cache sets.
_STAGGERED_BYTES = 128 << 10
_STAGGER_STEP = 4096 + 5 * ALIGNMENT
_STAGGER_PERIOD = 64 << 10


class _Header(IntEnum):
    """The words just before a block."""

    ORIGIN = -1
    CAPACITY = -2
    SIZE_CLASS = -3
    NEXT_IDLE = -4


def write_heap(unit: Unit) -> None:
    _write_trim(unit.define(_TRIM, []))
    _write_obtain(unit.define(_OBTAIN, [S64, S64], POINTER))
    _write_allocate(unit.define(ALLOCATE, [S64], POINTER))
    _write_release(unit.define(RELEASE, [POINTER]))
    f = unit.define(_RELEASE_CAPSULE, [POINTER])
    f.call(RELEASE, None, f.call("PyCapsule_GetPointer", POINTER, f.parameters[0], null(f)))
    _write_new_array(unit.define(NEW_ARRAY, [POINTER, POINTER, S64, POINTER, S64], POINTER, is_exported=True))
    _write_touch(unit.define(TOUCH, [POINTER, S64, POINTER], is_exported=True))


def _write_allocate(f: Builder) -> None:
    (byte_size,) = f.parameters
    heap = record_at(f, Import.HEAP)
    last_byte = f.maximum(byte_size, ALIGNMENT) - 1
    shift = 61 - f.intrinsic("ctlz", last_byte, flags=[True])
    leading_bits = last_byte >> shift  # From 4 to 7.
    size_class, capacity = shift * 4 + leading_bits - 4, (leading_bits + 1) << shift

    idle = heap.follow(size_class + int(Heap.IDLE_LISTS))
    with f.when(idle.base.ne(0)):
        heap[size_class + int(Heap.IDLE_LISTS)] = idle.pointer(_Header.NEXT_IDLE)
        heap[Heap.IDLE_BYTES] -= capacity
        f.ret(idle.base)
    block = f.call(_OBTAIN, POINTER, capacity, size_class)
    return_if(f, block.ne(0), block)
    f.call(_TRIM, None)
    block = f.call(_OBTAIN, POINTER, capacity, size_class)
    with f.when(block.eq(0)):
        call_python(f, pointer_to(f, Import.REFUSE), byte_size)
    f.ret(block)


def _write_obtain(f: Builder) -> None:
    capacity, size_class = f.parameters
    heap = record_at(f, Import.HEAP)
    is_huge = capacity >= _HUGE_PAGE_BYTES
    alignment = f.select(is_huge, f.constant(S64, _HUGE_PAGE_BYTES), ALIGNMENT)
    is_staggered = (capacity >= _STAGGERED_BYTES).to(S64)
    stagger = (heap[Heap.STAGGER] + is_staggered * _STAGGER_STEP) & (_STAGGER_PERIOD - 1)
    heap[Heap.STAGGER] = stagger
    lead = is_staggered * stagger

    origin = f.call("malloc", POINTER, ALIGNMENT + lead + alignment + capacity)
    return_if(f, origin.eq(0), origin)
    # A block starts just before its huge pages, so that writing its header does not clear one of them.
    earliest = f.address(origin, lead + ALIGNMENT)
    aligned = f.address(earliest, -earliest.to(S64) & (alignment - 1))
    with f.when(is_huge):
        system_calls(f).prefer_huge_pages(aligned, capacity)
    block = Record(f, f.address(aligned, -lead))
    block[_Header.ORIGIN] = origin
    block[_Header.CAPACITY] = capacity
    block[_Header.SIZE_CLASS] = size_class
    f.ret(block.base)


def _write_release(f: Builder) -> None:
    heap, block = record_at(f, Import.HEAP), Record(f, f.parameters[0])
    capacity, limit = block[_Header.CAPACITY], heap[Heap.IDLE_LIMIT]
    with f.when(capacity > limit):
        f.call("free", None, block.pointer(_Header.ORIGIN))
        f.ret()
    with f.when(heap[Heap.IDLE_BYTES] + capacity > limit):
        f.call(_TRIM, None)
    idle_list = block[_Header.SIZE_CLASS] + int(Heap.IDLE_LISTS)
    block[_Header.NEXT_IDLE] = heap.pointer(idle_list)
    heap[idle_list] = block.base
    heap[Heap.IDLE_BYTES] += capacity


def _write_trim(f: Builder) -> None:
    heap = record_at(f, Import.HEAP)
    with f.loop(int(Heap.IDLE_LISTS), HEAP_WORDS) as idle_list, f.forever() as loop:
        block = heap.follow(idle_list)
        loop.exit_if(block.base.eq(0))
        heap[idle_list] = block.pointer(_Header.NEXT_IDLE)
        f.call("free", None, block.pointer(_Header.ORIGIN))
    heap[Heap.IDLE_BYTES] = 0


def _write_new_array(f: Builder) -> None:
    """The array's base is a capsule that releases the block, so views keep it alive too."""
    array_type, dtype, rank, dims, byte_size = f.parameters
    block = f.call(ALLOCATE, POINTER, byte_size)
    return_if(f, block.eq(0), null(f))
    owner = f.call("PyCapsule_New", POINTER, block, null(f), f.symbol(f"@{_RELEASE_CAPSULE}"))
    with f.when(owner.eq(0)):
        f.call(RELEASE, None, block)
        f.ret(null(f))
    array = _wrap(f, array_type, dtype, rank, dims, block)
    for is_made in f.branches(array.ne(0)):
        if is_made:
            f.call(pointer_to(f, Import.SET_BASE_OBJECT), S32, array, owner)
        else:
            drop(f, owner)
    f.ret(array)


def _wrap(f: Builder, array_type: Value, dtype: Value, rank: Value, dims: Value, block: Value) -> Value:
    f.call("Py_IncRef", None, dtype)  # The constructor takes a reference.
    constructor = pointer_to(f, Import.NEW_FROM_DESCR)
    flags = c_int(f, C_CONTIGUOUS | ALIGNED | WRITEABLE)
    return f.call(constructor, POINTER, array_type, dtype, rank.to(S32), dims, null(f), block, flags, null(f))


def _write_touch(f: Builder) -> None:
    """It needs no GIL."""
    spans, count, stop = f.parameters
    with f.loop(0, count) as number:
        start, byte_size = f.load(POINTER, spans, number * 2), f.load(S64, spans, number * 2 + 1)
        with f.loop(0, byte_size, _PAGE_BYTES) as offset:
            with f.when(f.atomic_load(S32, stop, "monotonic").ne(0)):
                f.ret()
            f.store(f.constant(U8, 0), start, offset)
