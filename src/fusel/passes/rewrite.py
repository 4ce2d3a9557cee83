"""The driver of rewrite rules: one forward sweep over each computation.

An instruction is offered to the rules for its opcode once its operands are final. What a rule builds
is visited next, before any user, so one sweep carries a rewrite as far downstream as it reaches.

A rule builds with the builder that it is given and returns a value of the same shape, or None to
decline. It removes nothing and rewires nobody. The driver does both, also when the instruction has
an effect: a rule that replaces such an instruction has to reproduce the effect.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Computation, Instruction, Module, remove_if_dead
from fusel.hlo.ops.definition import OpDef
from fusel.hlo.shape import Shape

Rewrite = Callable[[Builder, Instruction], Instruction | None]
# Given an instruction that no rule changes, finds an equal one that was visited before.
Merger = Callable[[Instruction], Instruction | None]


@dataclass(frozen=True)
class Rule:
    opcodes: tuple[OpDef, ...]
    rewrite: Rewrite

    def __call__(self, b: Builder, instruction: Instruction) -> Instruction | None:
        return self.rewrite(b, instruction)


def rule(*opcodes: OpDef) -> Callable[[Rewrite], Rule]:
    """Tag a function with the opcodes that it rewrites. Nothing is registered: passes list their rules."""
    return lambda rewrite: Rule(opcodes, rewrite)


class RuleSet:
    """Rules by opcode, tried in the order given. Build one once where a pass runs often."""

    def __init__(self, rules: Iterable["Rule | RuleSet"]) -> None:
        self.by_opcode: dict[OpDef, tuple[Rewrite, ...]] = {}
        for each in rules:
            added = (
                each.by_opcode if isinstance(each, RuleSet) else dict.fromkeys(each.opcodes, (each.rewrite,))
            )
            both = {op: self.by_opcode[op] + added[op] for op in self.by_opcode.keys() & added.keys()}
            self.by_opcode |= added | both


def apply_rules(module: Module, rules: RuleSet | Iterable[Rule]) -> bool:
    """Sweep every computation, callees first, and those that rules build. Dead code goes too."""
    rule_set = rules if isinstance(rules, RuleSet) else RuleSet(rules)
    pending = module.computations()[::-1]
    known = set(pending)
    changed = False
    while pending:
        computation = pending.pop()
        changed |= sweep(computation, rule_set)
        for callee in computation.callees() if changed else ():
            if callee not in known:
                known.add(callee)
                pending.append(callee)
    return changed


def remove_dead_code(module: Module) -> bool:
    return apply_rules(module, ())


def sweep(computation: Computation, rules: RuleSet, merge: Merger | None = None) -> bool:
    """Apply the rules to one computation."""
    b = Builder(computation)
    present = computation.instructions
    rules_for = rules.by_opcode.get
    if merge:
        pending = computation.post_order()[::-1]
    else:  # Most passes have rules for few opcodes, and find none of them in most computations.
        opcodes, root = rules.by_opcode, computation.root
        wanted = {
            x for x in present if x.op in opcodes or not (x.users or x is root or x.op is ops.PARAMETER)
        }
        pending = [x for x in reversed(computation.post_order()) if x in wanted] if wanted else []
    changed = False
    while pending:
        instruction = pending.pop()
        if instruction not in present:
            continue
        if not instruction.users and remove_if_dead(computation, instruction):
            changed = True
            continue
        b.metadata = instruction.metadata
        count = len(present)
        replacement = None
        for rewrite in rules_for(instruction.op, ()):
            if (replacement := rewrite(b, instruction)) is not None:
                break
        if replacement is None:
            while len(present) > count:
                computation.remove(next(reversed(present)))
            if merge is None or (replacement := merge(instruction)) is None:
                continue
        built = newest(computation, len(present) - count)
        replace(computation, instruction, replacement, built)
        pending += built
        changed = True
    if changed:
        computation.sort()
    return changed


def newest(computation: Computation, count: int) -> list[Instruction]:
    """The instructions that were added last, latest first."""
    return list(islice(reversed(computation.instructions), count)) if count else []


def replace(
    computation: Computation, old: Instruction, new: Instruction, built: Sequence[Instruction] = ()
) -> None:
    """Put `new` in the place of `old`, and remove what dies. `built` is all that was made for it."""
    assert new.shape == old.shape, f"{old} cannot become {new}"
    if old.name != old.op.name and new in built:
        new.name = old.name
    earlier = old.control_predecessors
    for operand in old.operands:
        if operand.control_predecessors and operand is not new and operand not in new.operands:
            earlier += operand.control_predecessors  # The rule looked through this operand.
    if earlier or old.control_successors:
        _inherit_order(old, new, built, earlier)
    if isinstance(old.shape, Shape) and old.shape.layout != new.array.layout:
        _keep_layout_for_bitcasts(computation, old, new)
    computation.replace_uses(old, new)
    if not old.users and old.op is not ops.PARAMETER:
        operands = old.operands
        computation.remove(old)
        for operand in operands:
            if not operand.users:
                remove_if_dead(computation, operand)


def _inherit_order(
    old: Instruction, new: Instruction, built: Sequence[Instruction], earlier: Sequence[Instruction]
) -> None:
    inside = set(built)
    first = [each for each in built if inside.isdisjoint(each.operands)]
    last = [each for each in built if not each.users]
    # An effect needs edges of its own: the tuples around a loop may go while the loop stays.
    if effects := [each for each in built if each.has_effect]:
        ordered = set(effects)
        first += (each for each in effects if ordered.isdisjoint(each.control_predecessors))
        last += (each for each in effects if ordered.isdisjoint(each.control_successors))
    # An instruction that was there before may itself precede `earlier`, so its users wait instead.
    for waiting in first if new in inside else [*first, *old.users]:
        for predecessor in earlier:
            waiting.run_after(predecessor)
    for successor in old.control_successors:
        for done in [*last, new]:
            successor.run_after(done)


def _keep_layout_for_bitcasts(computation: Computation, old: Instruction, new: Instruction) -> None:
    """A bitcast reads its operand's layout, which equal shapes need not share."""
    for user in [user for user in old.users if user.op is ops.BITCAST and user is not new]:
        user.set_operands([computation.add(Instruction(ops.COPY, old.shape, [new], metadata=old.metadata))])
