"""A compilation that keeps what the ordinary one throws away: each pass's work, and what fusion was given."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.cpu.generator import CpuCode
from fusel.compiler.compilation import Compilation
from fusel.hlo import ops
from fusel.hlo.module import Computation, Instruction, Metadata, Module, post_order
from fusel.passes.fusion.outline import fusible_computations
from fusel.passes.pipeline import Pipeline

_FUNCTION = re.compile(r"^([^\s:]+):[^\n]*\n(.*?)^\.?Lfunc_end", re.MULTILINE | re.DOTALL)
_DIRECTIVE = re.compile(r"^\s+\..*\n", re.MULTILINE)


@dataclass(frozen=True)
class PassRecord:
    name: str
    seconds: float
    has_changed: bool
    opcodes: Counter[str]  # Afterwards.


class Recording(Compilation):
    """Just before fusion everything gets a name of its own, by which it can be found afterwards."""

    def __init__(self, module: Module) -> None:
        module = module.clone()
        _cite_own_lines(module)
        super().__init__(module, CpuBackend())
        self.passes: list[PassRecord] = []
        self.source_opcodes = _count_opcodes(module)
        _ = self.optimized

    def _fuse(self, module: Module) -> None:
        computations = fusible_computations(module)
        _name_apart(computations)
        _name_apart(x for computation in computations for x in computation.instructions)
        self.unfused = module.clone()
        super()._fuse(module)

    def _run(self, passes: Pipeline, module: Module) -> None:
        def record(name: str, seconds: float, has_changed: bool) -> None:
            before = self.passes[-1].opcodes if self.passes else self.source_opcodes
            after = _count_opcodes(module) if has_changed else before
            self.passes.append(PassRecord(name, seconds, has_changed, after))

        passes.run(module, observe=record)

    def estimated_cycles(self, kernel: int) -> float:
        return sum(phase.cycles for phase in self.catalog.entries[kernel].kernel.phases)

    def assembly(self) -> list[str]:
        """Of each distinct kernel as a function of its own, followed by the functions that it calls."""
        code = self.code(is_stepped=True)
        assert isinstance(code, CpuCode) and code.launches is not None
        text = code.listing("asm")
        bodies = {name: _DIRECTIVE.sub("", body).replace("\t", "  ") for name, body in _function_bodies(text)}

        def callees(name: str) -> list[str]:
            return [word for word in re.findall(r"[\w.$]+", bodies[name]) if word in bodies]

        def listing(symbols: list[str]) -> str:
            names = dict.fromkeys([*symbols, *post_order(symbols, callees)])
            return "\n".join(f"{name}:\n{bodies[name]}" for name in names)

        return [listing([launch.symbol for launch in launches]) for launches in code.launches]


def _function_bodies(assembly: str) -> Iterable[tuple[str, str]]:
    """A function runs from its label, after its `.type` directive, up to its `Lfunc_end` label."""
    for part in assembly.split("function\n")[1:]:
        if found := _FUNCTION.search(part):
            yield found[1], found[2]


def _count_opcodes(module: Module) -> Counter[str]:
    """What is inside a fusion does not count."""

    def callees(computation: Computation) -> Iterable[Computation]:
        return (callee for x in computation.instructions if x.op is not ops.FUSION for callee in x.called)

    return Counter(x.op.name for each in post_order([module.entry], callees) for x in each.instructions)


def _cite_own_lines(module: Module) -> None:
    """Passes hand on metadata, so a program that has no source lines gets those of its own text as such."""
    instructions = [x for computation in module.computations() for x in computation.instructions]
    if module.path and not any(x.metadata and x.metadata.source_file for x in instructions):
        for x in instructions:
            if x.line:
                x.metadata = Metadata(x.metadata.op_name if x.metadata else "", module.path, x.line)


def _name_apart(things: Iterable[Instruction] | Iterable[Computation]) -> None:
    copies: dict[str, int] = {}
    for thing in things:
        hint = thing.name
        while thing.name in copies:
            copies[hint] += 1
            thing.name = f"{hint}#{copies[hint]}"
        copies[thing.name] = 1
