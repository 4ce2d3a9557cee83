"""A compilation that keeps what the ordinary one throws away: each pass's work, and what fusion was given."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.cpu.generator import CpuCode
from fusel.compiler.compilation import Compilation
from fusel.forks import cached_property
from fusel.hlo import ops
from fusel.hlo.layers import LAYER, layer_calls
from fusel.hlo.module import Computation, Instruction, Metadata, Module, post_order
from fusel.hlo.places import called_from, is_own
from fusel.passes.fusion.outline import fusible_computations
from fusel.passes.layers.copying import inline_layers
from fusel.passes.pipeline import Pipeline
from fusel.report.hlo_graphs import is_fusion_result

# One that is not local. Apple's local labels start with an L, and its other names with an underscore.
_LABEL = re.compile(r"^(?![Ll])_?(\w+):\n", re.MULTILINE)
_TO_LAST_INSTRUCTION = re.compile(r"(?s:.*)^\t[a-z].*\n", re.MULTILINE)
_DIRECTIVE = re.compile(r"^\s+\..*\n", re.MULTILINE)


@dataclass(frozen=True)
class PassRecord:
    name: str
    seconds: float
    has_changed: bool
    opcodes: Counter[str]  # Afterwards.


class Recording(Compilation):
    """Just before fusion everything gets a name of its own, by which it can be found afterwards."""

    def __init__(self, module: Module, caller: Metadata | None = None) -> None:
        """`caller` is where the program is called from, for what has no line of the user's."""
        module = module.clone()
        _cite_own_lines(module)
        _forget_first_caller(module, caller)
        cited = [x.metadata for each in module.computations() for x in each.instructions if x.metadata]
        own = (place for metadata in cited if (place := metadata.place) and is_own(place.path))
        self.first_own_line = min(own, default=None)
        self.has_own_lines = self.first_own_line is not None
        self.paths = {place.path for metadata in set(cited) for place in metadata.frames}
        self.caller, self._caller = caller.place if caller else None, caller
        super().__init__(module, CpuBackend())
        self.source = module
        self.passes: list[PassRecord] = []
        self.source_opcodes = _count_opcodes(module)
        _ = self.optimized

    def _fuse(self, module: Module) -> None:
        computations = fusible_computations(module)
        _name_apart(module)
        callers = {module.entry: self._caller}
        for computation in computations:
            for x in computation.instructions:
                if x.op is LAYER:
                    callers[x.called[0]] = self._caller
                    labels = [pair for pair in x.attrs.labels.items() if isinstance(pair[0], Metadata)]
                    x.attrs.labels.update(
                        [called_from(each, self._caller) for each in pair] for pair in labels
                    )
                    continue
                if x.metadata or x.called or computation is not module.entry:
                    x.metadata = called_from(x.metadata, callers[computation])
                callers |= dict.fromkeys(x.called, x.metadata)
        self.unfused = module.clone()
        inline_layers(self.unfused, {})
        super()._fuse(module)

    def _run(self, passes: Pipeline, module: Module) -> None:
        def record(name: str, seconds: float, has_changed: bool) -> None:
            before = self.passes[-1].opcodes if self.passes else self.source_opcodes
            after = _count_opcodes(module) if has_changed else before
            self.passes.append(PassRecord(name, seconds, has_changed, after))

        passes.run(module, observe=record)

    def members(self, name: str) -> list[Instruction]:
        """The instructions from before fusion that lie between the operands of this one and its results."""
        originals, fused = self._by_name
        x = fused[name]
        names = (each.name for each in (x, *filter(is_fusion_result, x.users)))
        results = [originals[name] for name in names if name in originals]
        if x.op is not ops.FUSION:
            return results
        given = {operand.name for operand in x.operands}
        return post_order(results, lambda member: (o for o in member.operands if o.name not in given))

    @cached_property
    def _by_name(self) -> list[dict[str, Instruction]]:
        return [
            {
                x.name: x
                for each in fusible_computations(module)
                for x in each.instructions
                if not is_fusion_result(x)
            }
            for module in (self.unfused, self.optimized)
        ]

    def assembly(self) -> list[str]:
        """Of each distinct kernel as a function of its own, followed by the functions that it calls."""
        code = self.code(is_stepped=True)
        assert isinstance(code, CpuCode) and code.launches is not None
        text = code.listing("asm")
        bodies = {name: _DIRECTIVE.sub("", body).replace("\t", "  ") for name, body in _function_bodies(text)}

        def callees(name: str) -> list[str]:
            return [word for word in re.findall(r"\b_?(\w+)", bodies[name]) if word in bodies]

        def listing(symbols: list[str]) -> str:
            names = dict.fromkeys([*symbols, *post_order(symbols, callees)])
            return "\n".join(f"{name}:\n{bodies[name]}" for name in names)

        return [listing([launch.symbol for launch in launches]) for launches in code.launches]


def _function_bodies(assembly: str) -> Iterable[tuple[str, str]]:
    """Only ELF marks a function's end, so it runs from its label to the last instruction before the next."""
    _, *parts = _LABEL.split(assembly)
    for name, part in zip(parts[::2], parts[1::2], strict=True):
        if found := _TO_LAST_INSTRUCTION.match(part):
            yield name, found[0]


def _count_opcodes(module: Module) -> Counter[str]:
    """What is inside a fusion does not count."""

    def callees(computation: Computation) -> Iterable[Computation]:
        return (callee for x in computation.instructions if x.op is not ops.FUSION for callee in x.called)

    return Counter(x.op.name for each in post_order([module.entry], callees) for x in each.instructions)


def _forget_first_caller(module: Module, caller: Metadata | None) -> None:
    """JAX cites a library's function, which any line may call, by the line that called it first."""
    instructions = [x for computation in module.computations() for x in computation.instructions]
    places = {x.metadata.place for x in instructions if x.metadata and is_own(x.metadata.source_file)}
    if caller and places and places <= set(caller.frames) and "lambda" not in module.name:
        for x in instructions:
            x.metadata = x.metadata and Metadata(x.metadata.op_name)


def _cite_own_lines(module: Module) -> None:
    """Passes hand on metadata, so a program that has no source lines gets those of its own text as such."""
    instructions = [x for computation in module.computations() for x in computation.instructions]
    if module.path[:1] not in ("", "<") and not any(
        x.metadata and x.metadata.source_file for x in instructions
    ):
        for x in instructions:
            if x.line:
                x.metadata = Metadata(x.metadata.op_name if x.metadata else "", module.path, x.line)


def _name_apart(module: Module) -> None:
    """With the copies that each layer will get of what it shares."""
    copies: dict[str, int] = {}

    def fresh(hint: str) -> str:
        name = hint
        while name in copies:
            copies[hint] += 1
            name = f"{hint}#{copies[hint]}"
        copies[name] = 1
        return name

    def named(root: Computation) -> list[Instruction | Computation]:
        computations = fusible_computations(Module("", root))
        return [*(x for each in computations for x in each.instructions), *computations]

    hints = {thing: thing.name for thing in named(module.entry)}
    for thing, hint in hints.items():
        thing.name = fresh(hint)
    for layer, calls in layer_calls(module.entry).items():
        shared = named(layer)
        for labels in (call.attrs.labels for call in calls):
            labels |= {thing.name: fresh(labels.get(hints[thing], hints[thing])) for thing in shared}
