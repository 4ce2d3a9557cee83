"""What the low-level runtime's code offers and needs. Linking it takes only this, and none of its writers."""

from enum import IntEnum, StrEnum

from fusel.runtime.lowlevel.foreign import LINE_WORDS
from fusel.runtime.resources import MAX_THREADS

NEW_ARRAY = "fusel_new_array"  # PyObject *(array_type, dtype, rank, dims, byte_size)
TOUCH = "fusel_touch"  # void (spans, count, stop): writes to each page of (address, size), until *stop.
SHIM = "fusel_shim"  # A METH_FASTCALL | METH_KEYWORDS function; `describe_call` gives its `self`.
# The same for a caller that has the memory: it takes the addresses of the lists of inputs and of outputs.
SHIM_AT = "fusel_shim_at"
# void (table, inputs, outputs): needs no GIL, and takes only a table that `brief_table` gave.
RUN_BRIEFLY = "fusel_run_briefly"
PARALLEL_FOR = "fusel_parallel_for"
TIMED_PARALLEL_FOR = "fusel_timed_parallel_for"  # The same, but returns the nanoseconds that it took.
ON_LARGE_STACK = "fusel_on_large_stack"
ADOPT = "fusel_adopt_child"  # void (void), after a fork.
COPY_KERNEL = "fusel_copy"  # Its three "buffers" are the source, the destination and the number of bytes.
EXPORTS = (
    TOUCH,
    NEW_ARRAY,
    SHIM,
    SHIM_AT,
    RUN_BRIEFLY,
    PARALLEL_FOR,
    TIMED_PARALLEL_FOR,
    ON_LARGE_STACK,
    ADOPT,
    COPY_KERNEL,
)


class Import(StrEnum):
    """What lies elsewhere in each process: the runtime's state, and then objects of Python and NumPy."""

    HEAP = "fusel_heap"
    POOL = "fusel_pool"
    IDLE_STACKS = "fusel_idle_stacks"  # A word for each thread.
    WATCH = "fusel_watch_state"
    REFUSE = "fusel_refuse"  # Takes the size of an allocation that failed, and raises the error.
    TRUE = "fusel_true"
    GET_HANDLER = "fusel_get_handler"
    DEFAULT_HANDLER = "fusel_default_handler"  # Of Ctrl-C.
    ARRAY_TYPE = "fusel_array_type"
    NEW_FROM_DESCR = "fusel_new_from_descr"
    SET_BASE_OBJECT = "fusel_set_base_object"


class Heap(IntEnum):
    IDLE_BYTES = 0
    IDLE_LIMIT = 1
    STAGGER = 2
    IDLE_LISTS = 3  # One for each size class.


class Watch(IntEnum):
    STATE = 0
    NEVER_INTERRUPTED = 1
    MAIN_THREAD = 2
    PREVIOUS_HANDLER = 3  # And the rest of the words.


_SIZE_CLASSES = 256
HEAP_WORDS = Heap.IDLE_LISTS + _SIZE_CLASSES
WATCH_WORDS = 3 * LINE_WORDS
SEAT_WORDS = 4 * LINE_WORDS
POOL_WORDS = MAX_THREADS * SEAT_WORDS
