"""Time fusel beside XLA:CPU, as two backends of one JAX process, after checking that their results agree.

A ratio is XLA's figure over fusel's, so above 1 is a win. Run time is the median of calls that alternate
between the two. Compile time runs from the lowered program to an executable, with caches off, and includes
what the first call takes beyond two later ones. The output is Markdown, and the exit status is 1 if a
workload fails.
"""

import argparse
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np
import results
import tables
from chart import draw
from floors import floor_seconds, peak_flops
from results import Figures, Row
from suites import SUITES
from suites.registry import MissingLibraryError, Program, Suite, Workload
from timing import Call, caller, check, race, timed

from fusel.native.target import host_target
from fusel.runtime.resources import choose_threads


class Entrant(NamedTuple):
    """A program that one engine has compiled, and run once."""

    call: Call
    first_result: Any
    first_seconds: float
    compile_seconds: float
    temporary_bytes: int

    def figures(self, run_seconds: float) -> Figures:
        put_off = max(0, self.first_seconds - 2 * run_seconds)
        return Figures(run_seconds, self.compile_seconds + put_off, self.temporary_bytes)


def enter(program: Program, platform: str) -> Entrant:
    placed = jax.device_put(program.arguments, jax.devices(platform)[0])
    jitted = jax.jit(program.function, donate_argnums=program.donate)
    compile_seconds, compiled = timed(jitted.lower(*placed).compile)
    call = caller(compiled, placed, program.carry)
    first_seconds, result = timed(call)
    if program.carry:  # The next call will overwrite it.
        result = jax.tree.map(np.array, program.checked(result))
    return Entrant(
        call, result, first_seconds, compile_seconds, compiled.memory_analysis().temp_size_in_bytes
    )


def measure(suite: Suite, workload: Workload) -> dict[str, Any]:
    """The fields of its row."""
    with jax.enable_x64(workload.x64):
        program = workload.build()
        entrants = [enter(program, "cpu"), enter(program, "fusel")]
        if suite.shows_one_thread:
            # A new function, or JAX would hand back what it has just compiled.
            copy = program._replace(function=lambda *arguments: program.function(*arguments))
            with patch.dict(os.environ, FUSEL_THREADS="1"):
                entrants.append(enter(copy, "fusel"))
        xla, fusel = entrants[:2]
        for entrant in entrants[1:]:
            check(entrant.first_result, xla.first_result, workload.tolerance)
        seconds = race(*(entrant.call for entrant in entrants))
        if not program.carry:  # Later calls have to agree too, and to have left the first result alone.
            for result in fusel.first_result, fusel.call():
                check(result, xla.first_result, workload.tolerance)
        return {
            "xla": xla.figures(seconds[0]),
            "fusel": fusel.figures(seconds[1]),
            "one_thread_seconds": seconds[2] if suite.shows_one_thread else None,
            "floor_seconds": floor_seconds(program) if suite.shows_floor else None,
            "peak_flops": peak_flops() if suite.shows_floor else None,
        }


def measure_all(suites: Sequence[Suite], pattern: str) -> Iterator[Row]:
    os.environ["FUSEL_CACHE"] = "0"
    jax.config.update("jax_platforms", "cpu,fusel")
    jax.config.update("jax_enable_compilation_cache", False)
    for platform in "cpu", "fusel":  # Loads both compilers.
        enter(Program(lambda x: x + 1, (np.ones(4, np.float32),)), platform)
    machine = f"jax {jax.__version__} on {choose_threads(None)} threads of {host_target().cpu}"
    for suite in suites:
        for workload in suite.matching(pattern):
            row = Row(suite.name, workload.label, machine)
            try:
                with redirect_stdout(sys.stderr):  # What a library prints would break the table.
                    row = replace(row, **measure(suite, workload))
            except MissingLibraryError as error:
                row = replace(row, missing_library=str(error))
            except Exception as error:
                row = replace(row, failure=tables.describe_failure(error))
            yield row


def select(saved: Sequence[Row], suites: Sequence[Suite], pattern: str) -> list[Row]:
    matching = [row for row in saved if re.search(pattern, row.label)]
    return [row for suite in suites for row in matching if row.suite == suite.name]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", type=re.compile, help="a regex over family/name")
    parser.add_argument("--suite", action="append", choices=SUITES, help="may be repeated; by default, all")
    parser.add_argument("--save", type=Path, metavar="JSON", help="write the rows here, as they are measured")
    parser.add_argument(
        "--load", type=Path, metavar="JSON", nargs="+", help="show saved rows, and run nothing"
    )
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the run ratios here")
    options = parser.parse_args()
    suites = [suite for name, suite in SUITES.items() if name in (options.suite or SUITES)]
    pattern = options.pattern.pattern
    if options.load:
        try:
            source = select(results.load(options.load), suites, pattern)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"--load takes files that --save wrote: {tables.describe_failure(error)}")
    else:
        source = measure_all(suites, pattern)

    rows: list[Row] = []
    for row in source:
        if not rows or rows[-1].suite != row.suite:
            print(tables.suite_header(SUITES[row.suite]))
        print(tables.suite_line(row), flush=True)
        rows.append(row)
        if options.save:
            results.save(rows, options.save)
    if not rows:
        parser.error(f"no workload matches {pattern!r}")
    print(tables.summary(rows))
    if options.chart:
        options.chart.write_text(draw(rows))
    return int(any(row.failure for row in rows))


if __name__ == "__main__":
    sys.exit(main())
