"""What a profile of a script found: the time of each line, and of each function."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

from fusel.hlo import ops
from fusel.hlo.dtype import Array
from fusel.hlo.module import Instruction, Module, Place
from fusel.hlo.places import FileNames
from fusel.hlo.text.literals import print_literal
from fusel.hlo.text.source import printable
from fusel.report.lines import ESTIMATE, line_times
from fusel.report.page import counted, duration, listed, shortened
from fusel.report.recording import Recording
from fusel.report.source_files import source_line
from fusel.runtime.profile import Profile
from fusel.runtime.tallies import Tallies

_MOST_LINES, _MOST_FUNCTIONS, _MOST_CHANGES = 20, 15, 5


@dataclass(eq=False)
class Watched:
    """One compiled program."""

    recording: Recording
    tallies: Tallies
    table: Array
    compile_seconds: float
    callers: Counter[Place | None] = field(default_factory=Counter)  # If it has no lines of the user's.


class Function(NamedTuple):
    name: str
    calls: int
    seconds: float
    compiles: int
    compile_seconds: float
    changes: Sequence[str]  # For each compile after the first.


class Summary:
    def __init__(self, programs: Sequence[Watched]) -> None:
        self.profiles: dict[Watched, Profile] = {each: each.tallies.read(each.table) for each in programs}
        self.lines: dict[Place | None, float] = defaultdict(float)  # Seconds.
        for program, profile in self.profiles.items():
            for place, nanoseconds in _line_times(program, profile):
                self.lines[place] += nanoseconds / 1e9
        slowest_first = sorted(self.lines.items(), key=lambda pair: -pair[1])
        self.lines = {place: seconds for place, seconds in slowest_first if seconds >= 1e-9}
        self.seconds = sum(self.lines.values())
        paths = (path for program in programs for path in program.recording.paths)
        self.names = FileNames([*paths, *(place.path for place in self.lines if place)])
        by_name: dict[str, list[Watched]] = defaultdict(list)
        for program in programs:
            by_name[self.name(program)].append(program)
        self.functions = sorted(map(self._function, by_name.items()), key=lambda function: -function.seconds)

    def name(self, program: Watched) -> str:
        """One without a name of its own is told from others by its first line."""
        name = program.recording.source.name.removeprefix("jit_")
        if name.strip("_<>") == "lambda" and (first := program.recording.first_own_line):
            return f"lambda at {self.names.cite(first)}"
        return name

    def _function(self, named: tuple[str, Sequence[Watched]]) -> Function:
        name, programs = named
        roots = [self.profiles[program].root for program in programs]
        modules = [program.recording.source for program in programs]
        return Function(
            name,
            sum(root.calls for root in roots),
            sum(root.busy_nanoseconds for root in roots) / 1e9,
            len(programs),
            sum(program.compile_seconds for program in programs),
            [self._change(*pair) for pair in pairwise(modules)]
            if programs[0].recording.has_own_lines or not modules[0].name.startswith("jit_")
            else [],
        )

    def _change(self, old: Module, new: Module) -> str:
        before, after = old.entry.parameters, new.entry.parameters
        if len(before) != len(after):
            return f"it takes {counted(len(after), 'array')}, and took {len(before)}"
        changes = [
            f"{_argument_name(y)} was {x.shape} and is {y.shape}"
            for x, y in zip(before, after, strict=True)
            if x.shape != y.shape
        ]
        if changes:
            return listed(changes, 3)
        for x, y in zip_longest(*map(_instructions, (old, new))):
            if not (x and y and (x.op, x.shape, x.attrs) == (y.op, y.shape, y.attrs)):
                cited = next((each.metadata.place for each in (y, x) if each and each.metadata), None)
                where = f" at {self.names.cite(cited)}" if cited else ""
                return f"a static argument or a closed-over value: {_brief(x)} became {_brief(y)}{where}"
        return (
            "nothing in the program; the function was made anew, or a weak type or a static argument differs"
        )

    def __str__(self) -> str:
        if not self.profiles:
            return "fusel compiled nothing. JAX runs on fusel with JAX_PLATFORMS=fusel, or under fusel.jit."
        lines = [
            [self.names.cite(place) or "(no line)", duration(seconds), f"{seconds / (self.seconds or 1):.1%}",
             shortened(source_line(place).strip(), 80)]
            for place, seconds in list(self.lines.items())[:_MOST_LINES]
        ]  # fmt: skip
        text = [
            *_table(["line", ">time", ">share", "source"], lines),
            *_rest(self.lines, _MOST_LINES, "line"),
        ]
        text += [ESTIMATE, ""]
        shown = self.functions[:_MOST_FUNCTIONS]
        rows = [
            [
                each.name,
                f"{each.calls:,}",
                duration(each.seconds),
                f"{each.compiles:,}",
                duration(each.compile_seconds),
            ]
            for each in shown
        ]
        text += _table(["function", ">calls", ">run time", ">compiles", ">compile time"], rows)
        text += _rest(self.functions, _MOST_FUNCTIONS, "function")
        for function in (function for function in self.functions if function.changes):
            text += ["", f"What changed when {function.name} was compiled again:"]
            changes = Counter(function.changes)
            text += [
                f"  {why}{f' ({n:,} times)' * (n > 1)}" for why, n in list(changes.items())[:_MOST_CHANGES]
            ]
            text += [f"  {each}" for each in _rest(changes, _MOST_CHANGES, "change")]
        return printable("\n".join(text))


def _line_times(program: Watched, profile: Profile) -> Iterator[tuple[Place | None, float]]:
    if not program.callers:
        yield from line_times(program.recording, profile.root, program.recording.caller)
    for place, calls in program.callers.copy().items():
        yield place, profile.root.busy_nanoseconds * calls / program.callers.total()


def _instructions(module: Module) -> Iterator[Instruction]:
    return (x for computation in module.computations() for x in computation.instructions)


def _argument_name(parameter: Instruction) -> str:
    return (parameter.metadata and parameter.metadata.op_name) or f"argument {parameter.attrs.number}"


def _brief(x: Instruction | None) -> str:
    if x and x.op is ops.CONSTANT and x.array.element_count == 1:
        return print_literal(x.attrs.value)
    return f"{x.op.name} {x.shape}" if x else "nothing"


def _rest(items: Sequence[object] | dict[Any, Any], most: int, noun: str) -> list[str]:
    return [f"... and {counted(len(items) - most, f'more {noun}')}"] * (len(items) > most)


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """A heading that starts with ">" is aligned to the right."""
    cells = [[heading.lstrip(">") for heading in headings], *rows]
    formats = [
        f"{'>' if heading[0] == '>' else '<'}{max(map(len, column))}"
        for heading, column in zip(headings, zip(*cells, strict=True), strict=True)
    ]
    return ["  ".join(map(format, row, formats)).rstrip() for row in cells]
