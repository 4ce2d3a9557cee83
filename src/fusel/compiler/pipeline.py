"""The passes that take a module to fused core HLO."""

from collections.abc import Sequence

from fusel.hlo.module import Module
from fusel.loops.machine import Machine, Multicore
from fusel.passes import concatenations, long_reductions, windows
from fusel.passes.control.batching import batch_scanned_products
from fusel.passes.control.trip_counts import note_trip_counts
from fusel.passes.expand.plain_forms import transform_one_axis_at_a_time
from fusel.passes.expand.to_core import EXPAND_TO_CORE, check_core
from fusel.passes.fusion.kernels import form_kernels
from fusel.passes.fusion.model import TilingModel
from fusel.passes.fusion.outline import Reasons
from fusel.passes.fusion.planar import store_state_by_component
from fusel.passes.fusion.stages import form_stages
from fusel.passes.layers.copying import inline_layers
from fusel.passes.layers.sharing import share_layers
from fusel.passes.narrow_products import fit_narrow_products
from fusel.passes.parallel.passes import batch_passes, note_independent_trips
from fusel.passes.pipeline import Pass, Pipeline
from fusel.passes.recompute import recompute_huge_values
from fusel.passes.rewrite import RuleSet, apply_rules
from fusel.passes.sibling_reductions import join_sibling_reductions
from fusel.passes.simplify import PREPARE, SIMPLIFY
from fusel.passes.tiny_products import write_out_tiny_product

_LOOP_RULES = RuleSet([write_out_tiny_product, *windows.RULES, *concatenations.RULES, *long_reductions.RULES])


def refuse_unsupported(module: Module) -> bool:
    check_core(module)
    return False


def split_transforms(module: Module) -> bool:
    return apply_rules(module, [transform_one_axis_at_a_time])


def batch_scans(module: Module) -> bool:
    return apply_rules(module, [batch_scanned_products])


def shape_for_loops(module: Module) -> bool:
    return apply_rules(module, _LOOP_RULES)


def lowering_passes(machine: Machine, own: Sequence[Pass]) -> Pipeline:
    """A backend's `own` passes get core HLO."""

    def fit_products(module: Module) -> bool:
        return fit_narrow_products(module, machine)

    def recompute(module: Module) -> bool:
        return recompute_huge_values(module, machine)

    return Pipeline(
        PREPARE,
        share_layers,
        *([] if isinstance(machine, Multicore) else [split_transforms]),  # A GPU's kernel knows only rows.
        EXPAND_TO_CORE,
        SIMPLIFY,
        refuse_unsupported,  # After the simplifier, which may find an unsupported operation dead.
        batch_scans,  # While a matrix is still the loop's state, and not a view of panels.
        fit_products,
        *own,
        recompute,  # Last, since merging equal instructions would undo it.
    )


def loop_passes(machine: Machine, reasons: Reasons) -> Pipeline:
    """The prologue is split off between `lowering_passes` and these."""
    return Pipeline(
        *([batch_passes(machine, reasons)] if isinstance(machine, Multicore) else []),
        join_sibling_reductions,  # Before long ones are split.
        shape_for_loops,  # After the simplifier, because it would undo these.
        *([note_independent_trips] if isinstance(machine, Multicore) else []),
        note_trip_counts,
        store_state_by_component,
    )


def fusing_passes(model: TilingModel, reasons: Reasons) -> Pipeline:
    """They note in `reasons` why they stopped where they did."""

    def fuse_stages(module: Module) -> bool:
        return form_stages(module, model.machine, reasons)

    def copy_layers(module: Module) -> bool:
        return inline_layers(module, reasons)

    def join_stages(module: Module) -> bool:
        return form_kernels(module, model, reasons)

    return Pipeline(fuse_stages, copy_layers, join_stages)
