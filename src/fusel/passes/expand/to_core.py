"""Turns any valid single-device program into core HLO, which `core` defines.

It takes a module in the form that PREPARE leaves, and keeps that form. What it cannot expand it leaves in
place, since the simplifier may yet find it dead; `check_core` names what remains after that.
"""

from fusel.hlo.module import Module
from fusel.passes.expand import collectives, composite, plain_forms, scalar_functions, sequential
from fusel.passes.expand.complex_numbers import split_complex
from fusel.passes.expand.core import check_core, is_core
from fusel.passes.expand.custom_calls import expand_custom_call
from fusel.passes.expand.layouts import drop_layouts
from fusel.passes.expand.narrow import widen_narrow
from fusel.passes.expand.ragged import multiply_group_by_group
from fusel.passes.expand.random_numbers import generate_bits, seed_random_numbers
from fusel.passes.expand.select_and_scatter import expand_select_and_scatter
from fusel.passes.flatten import forward_element
from fusel.passes.pipeline import Observer, Pipeline
from fusel.passes.rewrite import RuleSet, apply_rules
from fusel.passes.simplify import PREPARE

__all__ = ["EXPAND_TO_CORE", "check_core"]

_RARE_RULES = RuleSet(
    [
        forward_element,
        *plain_forms.RULES,
        *collectives.RULES,
        *composite.RULES,
        multiply_group_by_group,
        generate_bits,
        expand_custom_call,
        expand_select_and_scatter,
        *scalar_functions.RULES,
        *sequential.RULES,  # After those, since a loop is the last resort.
    ]
)


def expand_rare_operations(module: Module) -> bool:
    return apply_rules(module, _RARE_RULES)


class _UnlessCore(Pipeline):
    """Most programs are core HLO as they come, and cost one scan."""

    def run(self, module: Module, *, verify: bool = False, observe: Observer | None = None) -> bool:
        return not is_core(module) and super().run(module, verify=verify, observe=observe)


EXPAND_TO_CORE = Pipeline(
    drop_layouts,  # First, because no other rewrite keeps them.
    _UnlessCore(
        expand_rare_operations,  # In any type, so before the passes on types.
        PREPARE,  # For the calls and loops that were built.
        seed_random_numbers,  # Once every repeated draw is in a loop.
        split_complex,
        widen_narrow,
    ),
)
