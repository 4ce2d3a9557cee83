"""Makes a failing program smaller, by edits that cannot make a sound comparison unsound.

No value changes: results are dropped or taken earlier, a value becomes an argument that holds what the
interpreter computed for it, and a loop or conditional gives way to one run of a computation that it calls.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from support.random_programs.effects import Host

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.dtype import DType
from fusel.hlo.module import Computation, Donation, Module, post_order
from fusel.hlo.shape import TOKEN, Shape
from fusel.hlo.text.parser import parse_hlo
from fusel.passes.flatten import leaves


def shrink(case, still_fails, most_attempts=150):
    for simpler in (replace(case, is_stepped=False), replace(case, is_stepped=False, target="host")):
        if still_fails(simpler):
            case = simpler
    tried = {case.text}
    while True:
        for candidate in _smaller_cases(case):
            if len(tried) > most_attempts:
                return case
            if candidate.text not in tried:
                tried.add(candidate.text)
                if still_fails(candidate):
                    case = candidate
                    break
        else:
            return case


def _smaller_cases(case):
    entry = (module := parse_hlo(case.text)).entry
    groups = [list(group.operands) for group in entry.root.operands]
    order = post_order([entry.root], lambda x: x.predecessors)
    values = _values(entry, order, case.arguments)
    given = {x: values[x] for x in entry.parameters if x in values}
    rebuilt = partial(_rebuilt, case, bool(module.donations))

    for number, group in enumerate(groups):
        for position in range(len(group) if sum(map(len, groups)) > 1 else 0):
            yield rebuilt(_with(groups, number, group[:position] + group[position + 1 :]), given)
    for number, group in enumerate(groups):
        for x in post_order(group, lambda x: x.operands):
            if x not in group and x.operands and isinstance(x.shape, Shape) and x.shape != TOKEN:
                yield rebuilt(_with([[], []], number, [x]), given)
    for x in reversed(order):
        if x.op in (ops.WHILE, ops.CONDITIONAL, ops.CALL):
            operands = x.operands[1:] if x.op is ops.CONDITIONAL else x.operands * len(x.called)
            for callee, operand in zip(x.called, operands, strict=True):
                yield rebuilt(
                    [leaves(Builder(callee), callee.root), []], {callee.parameters[0]: values[operand]}
                )
    for x in reversed(order):
        is_splat = x.op is ops.BROADCAST and x.operands[0].op is ops.CONSTANT
        if x.operands and isinstance(x.shape, Shape) and not is_splat and x.shape != TOKEN:
            yield rebuilt(groups, given | {x: values[x]})
    for x in reversed(order):
        if x.op is ops.CONSTANT and x.array.element_count > 4:
            yield rebuilt(groups, given | {x: values[x]})


def _with(groups, number, group):
    return [group if n == number else each for n, each in enumerate(groups)]


def _values(entry, order, arguments):
    root = entry.root
    entry.root = Builder(entry).pack(order)
    values = dict(zip(order, Host().interpret(Module("all", entry), *arguments), strict=True))
    entry.root = root
    return values


def _rebuilt(case, donates, groups, given):
    """The case that computes the two groups of results, taking the `given` values as arguments."""
    b, twins, arguments = Builder(Computation("main")), {}, []

    def argument(value, layout=None):
        if isinstance(value, tuple):
            return b.pack(list(map(argument, value)))
        arguments.append(np.array(value))
        return b.parameter(len(arguments) - 1, Shape(DType.of(value.dtype), value.shape, layout))

    for x in post_order(groups[0] + groups[1], lambda x: () if x in given else x.predecessors):
        if x in given:
            twins[x] = argument(given[x], getattr(x.shape, "layout", None))
        elif x.op is ops.GET_TUPLE_ELEMENT:
            twins[x] = b.element(twins[x.operands[0]], x.attrs.index)
        else:
            twins[x] = b.computation.add(x.clone([twins[operand] for operand in x.operands]))
            for predecessor in x.control_predecessors:
                twins[x].run_after(twins[predecessor])
    b.computation.root = b.pack([b.pack([twins[x] for x in group]) for group in groups])
    module = Module("shrunk", b.computation, donations=tuple(map(Donation, range(len(arguments) * donates))))
    module = module.clone()
    for computation in module.computations():
        for x in reversed(computation.post_order()):
            if not x.users and x is not computation.root and x.op is not ops.PARAMETER:
                computation.remove(x)
    return replace(case, text=str(module), arguments=arguments)
