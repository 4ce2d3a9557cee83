"""Results as lines of Markdown."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean, median

from results import Row
from suites import SUITES
from suites.registry import Suite

SPREAD_COLUMNS = "Geometric mean", "Median", "Worst"


def line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(columns: Sequence[str]) -> str:
    return f"{line(columns)}\n|---|{'---:|' * (len(columns) - 1)}"


def spread(ratios: Sequence[float]) -> list[str]:
    return [f"**{geometric_mean(ratios):.2f}**", f"{median(ratios):.2f}", f"{min(ratios):.2f}"]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds >= 1e-3 else 3}f}"


def describe_failure(error: Exception) -> str:
    """Short enough for a cell."""
    return f"{type(error).__name__}: {' '.join(str(error).replace('|', ' ').split())[:160]}"


def suite_header(suite: Suite) -> str:
    columns = ["Workload", "XLA (ms)", "fusel (ms)", "Ratio"]
    columns += ["Floor (ms)"] * suite.shows_floor
    columns += ["fusel on one thread (ms)", "Gain from threads"] * suite.shows_one_thread
    columns += ["XLA compile (ms)", "fusel compile (ms)", "XLA temporaries (KiB)", "fusel temporaries (KiB)"]
    return f"\n### {suite.title}\n\n{header(columns)}"


def suite_line(row: Row) -> str:
    if not row.is_measured:
        reason = f"FAILS: {row.failure}" if row.failure else f"skipped: needs {row.missing_library}"
        return line([row.label, reason])
    engines = row.xla, row.fusel
    cells = [row.label, *(milliseconds(each.run_seconds) for each in engines), f"**{row.run_ratio:.2f}**"]
    if row.floor_seconds is not None:
        cells.append(milliseconds(row.floor_seconds))
    if row.one_thread_seconds is not None:
        cells += [milliseconds(row.one_thread_seconds), f"{row.thread_ratio:.2f}"]
    cells += [f"{each.compile_seconds * 1e3:.0f}" for each in engines]
    return line([*cells, *(each.temporary_bytes >> 10 for each in engines)])


def measured_by_suite(rows: Sequence[Row]) -> list[tuple[Suite, list[Row]]]:
    groups = (
        (suite, [row for row in rows if row.suite == suite.name and row.is_measured])
        for suite in SUITES.values()
    )
    return [(suite, measured) for suite, measured in groups if measured]


def summary(rows: Sequence[Row]) -> str:
    columns = "Suite", "Programs", *SPREAD_COLUMNS, "Compiling (geometric mean)", "Temporaries (median)"
    lines, notes = [header(columns)], []
    for suite, measured in measured_by_suite(rows):
        running = spread([row.run_ratio for row in measured])
        compiling = geometric_mean(row.compile_ratio for row in measured)
        memory = median(row.memory_ratio for row in measured)
        lines.append(line([suite.title, len(measured), *running, f"{compiling:.2f}", f"{memory:.2f}"]))
        if suite.shows_one_thread:
            gains = spread([row.thread_ratio for row in measured])
            lines.append(line([f"{suite.title}, beside fusel on one thread", len(measured), *gains, "", ""]))
    if skipped := [f"{row.label} (needs {row.missing_library})" for row in rows if row.missing_library]:
        notes.append(f"Skipped: {', '.join(skipped)}.")
    if failed := [row.label for row in rows if row.failure]:
        notes.append(f"FAILED, and left out of the figures: {', '.join(failed)}.")
    notes += [f"Measured with {machine}." for machine in dict.fromkeys(row.machine for row in rows)]
    peaks = dict.fromkeys(row.peak_flops for row in rows if row.peak_flops)
    notes += [f"The floor is for a measured peak of {peak / 1e9:.0f} GFLOP/s." for peak in peaks]
    return "\n\n".join(["\n### Summary", "\n".join(lines), *notes])
