"""What each operating system provides to generated code. A method writes its calls into one function."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from fusel.errors import UnsupportedError
from fusel.native.builder import Builder
from fusel.native.types import POINTER, S32, S64
from fusel.native.value import Value

MONITOR_WORDS = 14  # Room for any system's lock and condition variable.
CATCH_WORDS = 32  # Room for what `catch_interrupts` replaces.
THREAD_STACK_BYTES = 8 << 20  # Linux's usual size, for the systems whose own is smaller.
LARGE_STACK_BYTES = 32 << 20
SIGINT = 2


class SystemCalls(ABC):
    def __init__(self, f: Builder) -> None:
        self.f = f

    # Threads.

    @abstractmethod
    def start_thread(self, function: Value, argument: Value) -> Value:
        """Whether a thread, which nobody will join, now runs `function(argument)`."""

    @abstractmethod
    def thread_id(self) -> Value:
        """What Python's `threading.get_ident` gives."""

    @abstractmethod
    def in_forked_child(self, function: Value) -> None:
        """Have every later child of this process call `function()`."""

    # Where the scheduler needs the hint, a thread that is woken is kept off its waker's core.

    def new_steering(self) -> Value:
        """What the other two need to know of this thread, on its stack."""
        return self._null

    def steer_away(self, steering: Value) -> None:  # noqa: B027
        """From the core of the thread that calls this."""

    def end_steering(self, steering: Value) -> None:  # noqa: B027
        """The thread gets its cores back."""

    # Waits. A monitor is a lock and a condition variable, in `MONITOR_WORDS` that start as zeros.

    @abstractmethod
    def prepare_monitor(self, monitor: Value) -> None: ...

    @abstractmethod
    def lock(self, monitor: Value) -> None: ...

    @abstractmethod
    def unlock(self, monitor: Value) -> None: ...

    @abstractmethod
    def wait(self, monitor: Value) -> None:
        """With the lock held. It may return for no reason."""

    @abstractmethod
    def wake_all(self, monitor: Value) -> None: ...

    @abstractmethod
    def yield_core(self) -> None: ...

    @abstractmethod
    def nap(self, microseconds: Value) -> None:
        """For less than a second."""

    @abstractmethod
    def nanoseconds(self) -> Value:
        """The monotonic clock."""

    # Ctrl-C.

    @abstractmethod
    def catch_interrupts(self, take: str, saved: Value) -> Value:
        """Have Ctrl-C call `bool take()`, on any thread, and go its usual way only if that refuses.

        Says whether that is of use: it is not if the system would ignore Ctrl-C, or end the process.
        """

    @abstractmethod
    def release_interrupts(self, take: str, saved: Value) -> None: ...

    def interrupt(self) -> None:
        """Call the handler of SIGINT."""
        self.f.call("raise", S32, self._int(SIGINT))

    # Memory.

    @abstractmethod
    def allocate_aligned(self, byte_size: Value, alignment: Value) -> Value:
        """Null if there is no room."""

    @abstractmethod
    def free_aligned(self, block: Value) -> None: ...

    def prefer_huge_pages(self, start: Value, byte_size: Value) -> None:  # noqa: B027
        """Only a hint."""

    @abstractmethod
    def new_stack(self) -> Value:
        """Of `LARGE_STACK_BYTES`, with a guard, and costing only the pages that are touched; or null."""

    @abstractmethod
    def call_on_stack(self, stack: Value, function: Value, arguments: Sequence[Value]) -> None:
        """The arguments are those of a kernel."""

    @abstractmethod
    def free_stack(self, stack: Value) -> None: ...

    @abstractmethod
    def map_file(self, path: Value, byte_size: Value) -> tuple[Value, Value]:
        """The file's read-only pages or null, and whether that is because it has another size."""

    @abstractmethod
    def unmap(self, pages: Value, byte_size: Value) -> None: ...

    # The machine.

    @abstractmethod
    def draw_seed(self, destination: Value) -> None:
        """Eight random bytes."""

    def has_arm_extension(self, name: str) -> Value:
        raise UnsupportedError(f"fusel does not compile for {self.f.unit.target.triple}")

    def _int(self, number: int) -> Value:
        return self.f.constant(S32, number)

    def _word(self, number: int) -> Value:
        return self.f.constant(S64, number)

    @property
    def _null(self) -> Value:
        return self.f.constant(POINTER, 0)
