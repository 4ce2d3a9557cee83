"""What was measured of each workload, and the file that keeps it. A ratio is XLA's figure over fusel's."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

# Less than this counts as this much, so that a program without temporaries has a ratio.
LEAST_BYTES = 1024


@dataclass(frozen=True)
class Figures:
    run_seconds: float
    compile_seconds: float
    temporary_bytes: int


@dataclass(frozen=True)
class Row:
    suite: str
    label: str
    machine: str
    xla: Figures | None = None
    fusel: Figures | None = None
    floor_seconds: float | None = None
    peak_flops: float | None = None  # That the floor assumes.
    one_thread_seconds: float | None = None
    missing_library: str = ""
    failure: str = ""

    @property
    def is_measured(self) -> bool:
        return self.fusel is not None

    @property
    def run_ratio(self) -> float:
        return self.xla.run_seconds / self.fusel.run_seconds

    @property
    def compile_ratio(self) -> float:
        return self.xla.compile_seconds / self.fusel.compile_seconds

    @property
    def memory_ratio(self) -> float:
        return max(self.xla.temporary_bytes, LEAST_BYTES) / max(self.fusel.temporary_bytes, LEAST_BYTES)

    @property
    def thread_ratio(self) -> float:
        """Of fusel on one thread over fusel on all."""
        return self.one_thread_seconds / self.fusel.run_seconds


def save(rows: Iterable[Row], path: Path) -> None:
    path.write_text(json.dumps([asdict(row) for row in rows], indent=1) + "\n")


def load(paths: Iterable[Path]) -> list[Row]:
    """Of a workload that is in several files, the last row counts."""
    rows = {}
    for path in paths:
        for fields in json.loads(path.read_text()):
            engines = {name: Figures(**fields[name]) for name in ("xla", "fusel") if fields[name]}
            rows[fields["suite"], fields["label"]] = Row(**fields | engines)
    return list(rows.values())
