"""The instructions that code may use: all that the LLVM writer knows of a machine."""

from dataclasses import dataclass
from enum import Enum
from functools import cache

from fusel.forks import cached_property
from fusel.native.turns import LLVM_LOCK
from fusel.system import host
from fusel.system.arm import BASELINE

ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}  # By their other spellings.


class OperatingSystem(Enum):
    """By what its triples contain."""

    LINUX = "linux"
    MACOS = "apple"
    WINDOWS = "windows"


# Windows wants to be able to unwind every frame, and Apple wants each linked to its caller's.
_FUNCTION_ATTRIBUTES = {
    OperatingSystem.WINDOWS: " uwtable",
    OperatingSystem.MACOS: ' "frame-pointer"="non-leaf"',
}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # As LLVM lists them: "+avx2,-avx512f".
    vector_bytes: int
    vector_registers: int

    @property
    def architecture(self) -> str:
        name = self.triple.partition("-")[0]
        return ARCHITECTURES.get(name, name)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @cached_property
    def system(self) -> OperatingSystem | None:
        return next((each for each in OperatingSystem if each.value in self.triple), None)

    @property
    def function_attributes(self) -> str:
        return _FUNCTION_ATTRIBUTES.get(self.system, "") if self.system else ""

    @property
    def import_linkage(self) -> str:
        """Of data that may lie anywhere in the process."""
        return "external dllimport" if self.system is OperatingSystem.WINDOWS else "external"

    @cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(name[1:] for name in self.features.split(",") if name.startswith("+"))

    def has(self, feature: str) -> bool:
        return feature in self._enabled


def describe_target(triple: str, cpu: str, features: str) -> Target:
    enabled = features.split(",")
    if "+avx512f" in enabled:
        return Target(triple, cpu, features, 64, 32)
    if "+avx" in enabled:
        return Target(triple, cpu, features, 32, 16)
    return Target(triple, cpu, features, 16, 16 if triple.startswith("x86_64") else 32)


@cache
def host_target() -> Target:
    from llvmlite import binding as llvm

    with LLVM_LOCK:
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        if triple.startswith("x86_64"):
            return describe_target(triple, cpu, llvm.get_host_cpu_features().flatten())
    # A CPU's name implies scalable vectors even where the system has turned them off.
    features = dict.fromkeys(BASELINE, True) | host.arm_features() | {"sve": False, "sme": False}
    return describe_target(triple, cpu, ",".join("-+"[has] + name for name, has in features.items()))
