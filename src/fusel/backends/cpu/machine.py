"""All that schedules know of a processor: this machine's, or one that a user names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from fusel.errors import ArgumentError
from fusel.forks import cached_property
from fusel.loops.machine import Multicore
from fusel.native.dot_instructions import BFDOT, DOT_INSTRUCTIONS, VDPBF16PS
from fusel.native.target import ARCHITECTURES, OperatingSystem, Target, describe_target, host_target
from fusel.system import host


@dataclass(frozen=True, kw_only=True)
class Cpu(Multicore):
    """`benchmarks/machine.py` measures the first group. Vary the others, and run `make bench`."""

    issue_width: int = 2  # Vector arithmetic instructions in a cycle.
    latency_instructions: int = 8  # That fit between two additions to one accumulator.
    byte_cycles: tuple[float, ...] = (0, 1 / 64, 1 / 24, 1 / 6)  # From each level of cache, then from memory.
    run_cycles: float = 80  # Until the prefetcher follows a new run of addresses.
    launch_cycles: float = 3_000  # To hand a kernel's tasks to the other threads, and wait for them.

    parallel_cycles: float = 30_000  # Below this, waking another thread costs more than it saves.
    private_bytes: int = 8 << 20  # Of temporaries that each thread may have, for a tile or a loop's trips.
    holding_cycles: float = 2  # What it is worth not to need a byte of memory that no cache holds.
    task_cycles: float = 100  # For each stage of each tile.
    called_cycles: float = 500  # From this on, a nest is a function that others share. A call takes about 15.
    # Code is compiled quickly and badly if its instructions are so few, or this share of the cycles.
    cold_instructions: float = 600
    cold_share: float = 0.01
    access_instructions: float = 0.15  # Of a load or store, while its own ports are not the limit.
    port_instructions: float = 1  # And when they are.
    loop_instructions: float = 0.4  # Of one trip.
    cache_ways: int = 8  # Lines that the first level surely holds if they are multiples of `way_bytes` apart.
    way_bytes: int = 4096
    prefetched_streams: int = 8  # Rows read side by side that the hardware still follows.

    def __hash__(self) -> int:
        """Of few fields, since the models' caches ask often."""
        return hash((self.cpu, self.vector_bytes))

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or not self.is_x86

    @cached_property
    def trusted_bytes(self) -> tuple[int, int, int]:
        """What each level holds for a kernel, beside its other operands and, in the last, other cores."""
        first, second, third = self.cache_bytes
        return first * 3 // 4, second * 5 // 8, third // 4

    @property
    def panel_bytes(self) -> int:
        """Of a packed operand, which stays in the nearest caches. Blocks need some, whatever those are."""
        return max(16 << 10, self.cache_bytes[1] // 8)


def _arm_core(pipes: int, loads: int, ways: int, first_kib: int, memory_bytes: int = 6) -> dict[str, Any]:
    """From published figures, none of them measured here.

    They are the 128-bit multiply-adds and loads in a cycle, the first cache's shape, and the bytes that one
    core reads from memory in a cycle. A multiply-add takes four cycles, with a factor from one lane.
    """
    return {
        "issue_width": pipes,
        "latency_instructions": 4 * pipes,
        "port_instructions": pipes / loads,
        "byte_cycles": (0, 1 / 32, 1 / 16, 1 / memory_bytes),
        "cache_ways": ways,
        "way_bytes": (first_kib << 10) // ways,
    }


class _Model(NamedTuple):
    features: str  # That schedules may count on.
    cache_kib: tuple[int, int, int]  # Where there is no third level, it repeats the second.
    costs: Mapping[str, Any] = {}  # Where they are not those of `Cpu`, which are Zen's.


_V1 = "+sse,+sse2"
_V2 = f"{_V1},+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt"
_V3 = f"{_V2},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt"
_V4 = f"{_V3},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"
_VNNI = f"{_V4},+avx512vnni"
_BF16 = f"{_VNNI},+avx512bf16"
_ARM82 = "+neon,+lse,+dotprod"
_ARM86 = f"{_ARM82},+bf16"
_TWO_PIPES, _FOUR_PIPES = _arm_core(2, 2, 4, 64), _arm_core(4, 3, 4, 64, 8)
_USUAL_KIB = (32, 512, 32 << 10)

# The CPUs that may be asked for, the default first. A name that LLVM does not know can end the process, so
# no other name ever reaches it.
CPUS = {
    "x86_64": {
        "x86-64-v3": _Model(_V3, _USUAL_KIB),
        "x86-64": _Model(_V1, _USUAL_KIB),
        "x86-64-v2": _Model(_V2, _USUAL_KIB),
        "x86-64-v4": _Model(_V4, (32, 1024, 32 << 10)),
        "haswell": _Model(_V3, (32, 256, 8 << 10)),
        "skylake": _Model(_V3, (32, 256, 8 << 10)),
        "alderlake": _Model(f"{_V3},+avxvnni", (48, 1280, 24 << 10)),
        "znver2": _Model(_V3, (32, 512, 16 << 10)),
        "znver3": _Model(_V3, _USUAL_KIB),
        "skylake-avx512": _Model(_V4, (32, 1024, 32 << 10)),
        "icelake-server": _Model(_VNNI, (48, 1280, 32 << 10)),
        "sapphirerapids": _Model(_BF16, (48, 2048, 32 << 10)),
        "znver4": _Model(_BF16, (32, 1024, 32 << 10)),
        "znver5": _Model(_BF16, (48, 1024, 32 << 10)),
    },
    "aarch64": {
        "generic": _Model("+neon", _USUAL_KIB, _TWO_PIPES),
        "cortex-a53": _Model("+neon", (32, 512, 512), _arm_core(1, 1, 4, 32, 2)),
        "cortex-a55": _Model(_ARM82, (32, 128, 2 << 10), _arm_core(1, 1, 4, 32, 2)),
        "cortex-a72": _Model("+neon", (32, 1024, 1024), _arm_core(1, 1, 2, 32, 3)),
        "cortex-a76": _Model(_ARM82, (64, 512, 2 << 10), _TWO_PIPES),
        "neoverse-n1": _Model(_ARM82, (64, 1024, 32 << 10), _TWO_PIPES),
        "neoverse-n2": _Model(_ARM86, (64, 1024, 32 << 10), _arm_core(2, 3, 4, 64)),
        "neoverse-v1": _Model(_ARM86, (64, 1024, 32 << 10), _FOUR_PIPES),
        "neoverse-v2": _Model(_ARM86, (64, 1024, 32 << 10), _FOUR_PIPES),
        "apple-m1": _Model(_ARM82, (128, 3 << 10, 12 << 10), _arm_core(4, 3, 8, 128, 16)),
    },
}
# A core that is not listed is taken for the first of these that its name starts like.
_RELATIVES = {
    "apple": "apple-m1",
    "neoverse-v": "neoverse-v2",
    "cortex-x": "neoverse-v2",
    "neoverse-n": "neoverse-n2",
    "cortex-a7": "cortex-a76",
}

# The targets that may be asked for, with LLVM's triple of each, and the other spellings of their parts.
TARGETS = {
    "x86_64-linux-gnu": "x86_64-unknown-linux-gnu",
    "aarch64-linux-gnu": "aarch64-unknown-linux-gnu",
    "x86_64-windows-msvc": "x86_64-pc-windows-msvc",
    "x86_64-windows-gnu": "x86_64-w64-windows-gnu",
    "aarch64-macos": "arm64-apple-macos12",
}
_SYSTEMS = {"": "linux-gnu", "linux": "linux-gnu", "windows": "windows-msvc", "mingw32": "windows-gnu"}
_TRIPLE = re.compile(r"(\w+)(?:(?:-unknown|-pc|-w64|-apple)?-(?:(darwin|macos)x?[\d.]*|([\w-]+)))?")


@cache
def host_cpu() -> Cpu:
    """Caches that the system does not tell are those of the CPU's name, or else usual ones."""
    target, told = host_target(), host.data_cache_bytes()
    usual = _model(target).cache_kib
    return _describe(target, [told.get(level, kib << 10) for level, kib in enumerate(usual, 1)])


def choose_cpu(triple: str | None, name: str | None) -> Cpu:
    """The CPU that a user names. By default it has this machine's architecture, and is a widespread one."""
    own = host_target()
    is_own = triple is None and own.system is OperatingSystem.LINUX  # Whichever its C library is.
    triple = own.triple if is_own else _known_triple(own.triple if triple is None else triple)
    plain = describe_target(triple, "", "")
    architecture = plain.architecture
    known = [*CPUS.get(architecture, {}), *["native"] * (architecture == own.architecture)]
    if name is not None and not (isinstance(name, str) and name in known):
        raise ArgumentError(f"there is no CPU {name!r} for {architecture}; fusel has {', '.join(known)}")
    name = name or ("apple-m1" if plain.system is OperatingSystem.MACOS else known[0])
    if name == "native":
        return _describe(describe_target(triple, own.cpu, own.features), list(host_cpu().cache_bytes))
    model = CPUS[architecture][name]
    return _describe(describe_target(triple, name, model.features), [kib << 10 for kib in model.cache_kib])


def _known_triple(given: object) -> str:
    if isinstance(given, str) and (parts := _TRIPLE.fullmatch(given)):
        system = "macos" if parts[2] else parts[3] or ""
        name = f"{ARCHITECTURES.get(parts[1], parts[1])}-{_SYSTEMS.get(system, system)}"
        if name in TARGETS:
            return TARGETS[name]
    raise ArgumentError(f"there is no target {given!r}; fusel has {', '.join(TARGETS)}")


def _model(target: Target) -> _Model:
    models = CPUS.get(target.architecture, {})
    relatives = (name for start, name in _RELATIVES.items() if target.cpu.startswith(start))
    names = target.cpu, *relatives, "generic"
    return next((models[name] for name in names if name in models), _Model("", _USUAL_KIB))


def _describe(target: Target, cache_bytes: list[int]) -> Cpu:
    present = [each for each in DOT_INSTRUCTIONS if any(map(target.has, each.features))]
    # By published tables, Intel's and Apple's cores take longer for these than for the FMAs they replace.
    slow = [VDPBF16PS] * (not target.cpu.startswith("znver")) + [BFDOT] * target.cpu.startswith("apple")
    return Cpu(
        target.triple,
        target.cpu,
        target.features,
        target.vector_bytes,
        target.vector_registers,
        cache_bytes=tuple(cache_bytes),
        dot_instructions=tuple(each for each in present if each not in slow),
        **_model(target).costs,
    )
