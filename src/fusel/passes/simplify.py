"""The target-independent optimiser: algebra, folding, merging, dead code and control flow in one sweep.

It works from the entry down. A loop or conditional is reached once its operands are final, so its
computations are simplified knowing the constants and the ranges that they are given. A range that
narrows after that is not passed down again.
"""

from collections.abc import Hashable

from fusel.analysis.ranges import Ranges
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.layers import LAYER
from fusel.hlo.module import Computation, Instruction, Module
from fusel.passes.algebra import (
    arithmetic,
    contractions,
    conversions,
    empty,
    indexing,
    partial_results,
    shapes,
    slices,
)
from fusel.passes.algebra.bounds import range_rules
from fusel.passes.control import accumulation
from fusel.passes.control.conditionals import decide_conditional, select_trivial_branches, shrink_conditional
from fusel.passes.control.hoist import hoist_invariants
from fusel.passes.control.loop_state import forward_invariant, shrink_state
from fusel.passes.control.unroll import join_trips, unroll_loop
from fusel.passes.duplicates import fingerprint, merge_duplicates
from fusel.passes.flatten import flatten_conditional, flatten_loop, flatten_tuples, forward_element
from fusel.passes.fold import fold_constant, shrink_splat
from fusel.passes.inline import CONTROL_FLOW, inline_calls
from fusel.passes.pipeline import Pipeline
from fusel.passes.rewrite import Rule, RuleSet, sweep

# Every sweep leaves a correct computation, so stopping early can only cost speed.
_MOST_SWEEPS = 8

_LOCAL_RULES = RuleSet(
    [
        *empty.RULES,
        forward_element,
        forward_invariant,
        shrink_splat,
        *shapes.RULES,
        *slices.RULES,
        *conversions.RULES,
        *arithmetic.RULES,
        *contractions.RULES,
        *indexing.RULES,
        *partial_results.RULES,
        fold_constant,  # After the others, which keep broadcasts small and cost less than the interpreter.
        flatten_loop,  # The rules for control flow need this form.
        flatten_conditional,
        unroll_loop,  # These two come before the callees are simplified, to spare that work.
        decide_conditional,
        shrink_state,
        shrink_conditional,
    ]
)
_APPLYING = tuple(op for op in ops.OPS.values() if op.calls and op not in CONTROL_FLOW)


def simplify(module: Module) -> bool:
    """Simplify to a fixed point. Loops and conditionals have to own their computations."""
    return _Simplifier().settle(module.entry)


class _Simplifier:
    def __init__(self) -> None:
        self.ranges = Ranges()
        self.settled: set[Computation] = set()
        self.by_fingerprint: dict[Hashable, Computation] = {}
        self.rules = RuleSet(
            [
                Rule(_APPLYING, self.share_callees),
                _LOCAL_RULES,
                *range_rules(self.ranges),
                Rule((*CONTROL_FLOW, LAYER), self.settle_callees),
                hoist_invariants,  # Last, because these judge a computation by what is left in it.
                select_trivial_branches,
                join_trips,
                *accumulation.RULES,
            ]
        )

    def settle(self, computation: Computation) -> bool:
        self.settled.add(computation)
        sweeps = 0
        while sweeps < _MOST_SWEEPS and sweep(computation, self.rules, merge_duplicates(computation)):
            sweeps += 1
        return sweeps > 0

    def settle_callees(self, b: Builder, caller: Instruction) -> Instruction | None:
        """Returns a copy of the caller if they changed, so that the rules see it again."""
        if self.settled.issuperset(caller.called):
            return None
        if caller.op is not LAYER:
            self.ranges.enter(caller)
        changes = [self.settle(callee) for callee in caller.called]
        return b.computation.add(caller.clone(caller.operands)) if any(changes) else None

    def share_callees(self, b: Builder, caller: Instruction) -> Instruction | None:
        """Equal reducers become one, which is simplified once and lets their callers merge."""
        if self.settled.issuperset(caller.called):
            return None
        shared = tuple(self.by_fingerprint.setdefault(fingerprint(each), each) for each in caller.called)
        changes = [self.settle(callee) for callee in shared if callee not in self.settled]
        if shared == caller.called and not any(changes):
            return None
        twin = b.computation.add(caller.clone(caller.operands))
        twin.called = shared
        return twin


PREPARE = Pipeline(
    inline_calls,  # First, because no later pass looks through a call.
    flatten_tuples,
)
SIMPLIFY = Pipeline(simplify)
