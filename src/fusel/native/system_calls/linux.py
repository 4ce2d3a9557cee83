"""The calls that only Linux has."""

from fusel.native.system_calls.posix import PosixCalls
from fusel.native.types import S32, S64
from fusel.native.value import Value
from fusel.system.arm import EXTENSIONS

_CLOCK_MONOTONIC, _MADV_HUGEPAGE = 1, 14
_MASK_WORDS = 16  # C's `cpu_set_t`. With more cores than it holds, the calls fail and change nothing.
_MASK_BYTES = 8 * _MASK_WORDS
_THREAD, _IS_STEERED, _USUAL, _NARROWED, _STEERING_WORDS = 0, 1, 2, 2 + _MASK_WORDS, 2 + 2 * _MASK_WORDS


class LinuxCalls(PosixCalls):
    _MAP_ANONYMOUS, _O_CLOEXEC = 0x20, 0x80000

    def new_steering(self) -> Value:
        f = self.f
        steering = f.stack(8 * _STEERING_WORDS)
        f.fill(steering, 0, 8 * _STEERING_WORDS)
        f.store(self.thread_id(), steering, _THREAD)
        return steering

    def steer_away(self, steering: Value) -> None:
        """In a virtual machine Linux takes a halted core for a busy one.

        It then wakes a worker on its waker's core, where the two take turns for milliseconds.
        """
        f = self.f
        usual, narrowed = (f.address(steering, start, S64) for start in (_USUAL, _NARROWED))
        with f.when(f.load(S64, steering, _IS_STEERED).eq(0)), f.when(self._affinity("get", steering, usual)):
            f.copy(narrowed, usual, _MASK_BYTES)
            core = f.call("sched_getcpu", S32).to(S64)
            word = (core >> 6) & (_MASK_WORDS - 1)
            f.store(f.load(S64, narrowed, word) & ~(self._word(1) << (core & 63)), narrowed, word)
            # It fails if the thread has no other core.
            f.store(self._affinity("set", steering, narrowed).to(S64), steering, _IS_STEERED)

    def end_steering(self, steering: Value) -> None:
        f, masks, found = self.f, S64.vector(_MASK_WORDS), self.f.stack(_MASK_BYTES)
        with (
            f.when(f.load(S64, steering, _IS_STEERED).ne(0)),
            f.when(self._affinity("get", steering, found)),
            # Else someone has chosen its cores meanwhile.
            f.when(f.all(f.load(masks, found).eq(f.load(masks, steering, _NARROWED)))),
        ):
            self._affinity("set", steering, f.address(steering, _USUAL, S64))
        f.store(self._word(0), steering, _IS_STEERED)

    def _affinity(self, verb: str, steering: Value, mask: Value) -> Value:
        """Whether it succeeds."""
        thread = self.f.load(S64, steering, _THREAD)
        return self.f.call(f"pthread_{verb}affinity_np", S32, thread, self._word(_MASK_BYTES), mask).eq(0)

    def nanoseconds(self) -> Value:
        f, moment = self.f, self.f.stack(16)
        f.call("clock_gettime", S32, self._int(_CLOCK_MONOTONIC), moment)
        return f.load(S64, moment) * 1_000_000_000 + f.load(S64, moment, 1)

    def prefer_huge_pages(self, start: Value, byte_size: Value) -> None:
        self.f.call("madvise", S32, start, byte_size, self._int(_MADV_HUGEPAGE))

    def has_arm_extension(self, name: str) -> Value:
        extension = EXTENSIONS[name]
        word = self.f.call("getauxval", S64, self._word(extension.auxiliary_word))
        return (word & (1 << extension.bit)).ne(0)
