"""The instructions that code may use: all that the LLVM writer knows of a machine."""

from dataclasses import dataclass
from functools import cache, cached_property

from fusel.native.turns import LLVM_LOCK

ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}  # By their other spellings.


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
        features = llvm.get_host_cpu_features().flatten()
        return describe_target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
