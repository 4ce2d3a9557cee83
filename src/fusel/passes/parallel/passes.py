"""The passes of this package. They work from the entry down: the outermost loop is the best to share."""

from collections.abc import Callable

from fusel.analysis.trip_count import has_independent_trips
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.layers import layer_calls
from fusel.hlo.module import Instruction, Module
from fusel.loops.machine import Multicore
from fusel.passes.control.column_state import store_columns_as_rows
from fusel.passes.control.turning import turn_matrices
from fusel.passes.flatten import forward_element
from fusel.passes.fusion.outline import Reasons
from fusel.passes.inline import CONTROL_FLOW
from fusel.passes.parallel.chunks import emit_chunks, plan_chunks
from fusel.passes.parallel.scatters import split_scatters
from fusel.passes.parallel.slots import Trips
from fusel.passes.parallel.thinning import thin_outputs
from fusel.passes.parallel.trips import free_trips
from fusel.passes.parallel.vectors import vectorise_trips
from fusel.passes.pipeline import Pipeline
from fusel.passes.rewrite import Rule, RuleSet, apply_rules, sweep
from fusel.passes.simplify import simplify

_ENOUGH_TRIPS = 16  # To keep threads busy without cutting what each trip does.


def batch_passes(machine: Multicore, reasons: Reasons) -> Pipeline:
    """They get simplified core HLO. Why a loop is left whole is noted for the root of its body."""

    def split_batches(module: Module) -> bool:
        def split_batch(b: Builder, loop: Instruction) -> Instruction | None:
            if _keeps_threads_busy(loop):
                return None
            if isinstance(chunking := plan_chunks(loop, machine, b.computation is module.entry), str):
                reasons[loop.called[1].root] = [f"it is not cut into chunks: {chunking}"]
                return None
            return emit_chunks(b, chunking)

        rules = [Rule((ops.WHILE,), split_batch), split_scatters(machine)]
        return _rewrite(module, rules, _keeps_threads_busy)

    return Pipeline(vectorise_loops, turn_arrays, thin_outputs, split_batches)


def vectorise_loops(module: Module) -> bool:
    if changed := _rewrite(module, [vectorise_trips]):
        simplify(module)
    return changed


def turn_arrays(module: Module) -> bool:
    """Unlike the others, from the innermost loops out."""
    return apply_rules(module, [turn_matrices, store_columns_as_rows, forward_element])


def note_independent_trips(module: Module) -> bool:
    """After this no pass may rebuild a loop, or it would run on one thread again."""
    return _rewrite(module, [free_trips])


def _keeps_threads_busy(x: Instruction) -> bool:
    if x.op is not ops.WHILE:
        return False
    return has_independent_trips(x) or (
        (trips := Trips(x)).count >= _ENOUGH_TRIPS and bool(trips.independent_slots())
    )


def _rewrite(
    module: Module, rules: list[Rule], is_closed: Callable[[Instruction], bool] = lambda _: False
) -> bool:
    """The rules do not see what a loop runs that `is_closed`, but its dead code goes."""
    rule_sets = RuleSet([*rules, forward_element]), RuleSet([forward_element])
    opcodes = {op for each in rules for op in each.opcodes}
    pending, changed = [(module.entry, False, False)], False
    while pending:
        computation, is_inside, is_new = pending.pop()
        old = set(computation.callees())
        if is_new or (not is_inside and any(x.op in opcodes for x in computation.instructions)):
            changed |= sweep(computation, rule_sets[is_inside])
        pending += [(layer, is_inside, is_new) for layer in layer_calls(computation)]
        for x in computation.instructions:
            if x.op in CONTROL_FLOW:
                pending += [
                    (callee, is_inside or is_closed(x), is_new or callee not in old) for callee in x.called
                ]
    return changed
