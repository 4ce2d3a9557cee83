"""Brings loops and conditionals to one form, in which tuples are only bookkeeping.

- A loop's operand and its body's root are tuple instructions of arrays and tokens.
- So are the operand and the root of every branch of a conditional.
- The entry's root is an array, or tuple instructions nested down to arrays.
- Any other tuple is only taken apart, unless an operation such as opt-barrier is defined on it.
"""

from collections.abc import Iterator

from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.module import Computation, Instruction, Module
from fusel.hlo.shape import AnyShape, Shape, TupleShape
from fusel.passes.inline import inline
from fusel.passes.rewrite import RuleSet, apply_rules, rule


def flatten_tuples(module: Module) -> bool:
    entry = module.entry
    is_opaque = not _is_spelled_out(entry.root)
    if is_opaque:
        b = Builder(entry, entry.root.metadata)
        entry.root = nest(b, entry.root.shape, iter(leaves(b, entry.root)))
    return apply_rules(module, _RULES) or is_opaque


@rule(ops.GET_TUPLE_ELEMENT)
def forward_element(b: Builder, element: Instruction) -> Instruction | None:
    """get-tuple-element(tuple(..., x, ...)) -> x"""
    source = element.operands[0]
    return source.operands[element.attrs.index] if source.op is ops.TUPLE else None


@rule(ops.COPY)
def copy_leaves(b: Builder, copy: Instruction) -> Instruction | None:
    """The copy of a tuple is a tuple of its leaves."""
    if isinstance(copy.shape, Shape):
        return None
    return nest(b, copy.shape, iter(leaves(b, copy.operands[0])))


@rule(ops.WHILE)
def flatten_loop(b: Builder, loop: Instruction) -> Instruction | None:
    condition, body = loop.called
    if _is_flat(loop.operands[0]) and _is_flat(body.root) and _unpacks(condition) and _unpacks(body):
        if _is_only_unpacked(loop, b.computation):
            return None
        called = [condition, body]
    else:
        called = [_flatten(condition, flat_result=False), _flatten(body, flat_result=True)]
    flat = b.emit(ops.WHILE, b.pack(leaves(b, loop.operands[0])), called=called)
    return nest(b, loop.shape, iter(b.unpack(flat)))


@rule(ops.CONDITIONAL)
def flatten_conditional(b: Builder, conditional: Instruction) -> Instruction | None:
    index, *operands = conditional.operands
    branches = list(conditional.called)
    if all(map(_is_flat, operands)) and all(_is_flat(each.root) and _unpacks(each) for each in branches):
        if _is_only_unpacked(conditional, b.computation):
            return None
    else:
        branches = [_flatten(branch, flat_result=True) for branch in branches]
    flat = b.emit(ops.CONDITIONAL, index, *(b.pack(leaves(b, x)) for x in operands), called=branches)
    return nest(b, conditional.shape, iter(b.unpack(flat)))


def _flatten(computation: Computation, flat_result: bool) -> Computation:
    shape = computation.parameters[0].shape

    def body(b: Builder, parameter: Instruction) -> Instruction:
        result = inline(b, computation, [nest(b, shape, iter(b.unpack(parameter)))])
        return b.pack(leaves(b, result)) if flat_result else result

    return build_computation(computation.name, [TupleShape(shape.leaves)], body)


def leaves(b: Builder, *values: Instruction) -> list[Instruction]:
    """The arrays and tokens in the values, depth first."""
    return [leaf for x in values for leaf in ([x] if isinstance(x.shape, Shape) else leaves(b, *b.unpack(x)))]


def nest(b: Builder, shape: AnyShape, arrays: Iterator[Instruction]) -> Instruction:
    """The next arrays, in tuples nested as those of `shape` are."""
    return next(arrays) if isinstance(shape, Shape) else b.pack([nest(b, x, arrays) for x in shape.elements])


def _is_flat(x: Instruction) -> bool:
    return x.op is ops.TUPLE and all(isinstance(element.shape, Shape) for element in x.operands)


def _is_spelled_out(x: Instruction) -> bool:
    return isinstance(x.shape, Shape) or (x.op is ops.TUPLE and all(map(_is_spelled_out, x.operands)))


def _is_only_unpacked(x: Instruction, computation: Computation) -> bool:
    return x is not computation.root and all(user.op is ops.GET_TUPLE_ELEMENT for user in x.users)


def _unpacks(computation: Computation) -> bool:
    return _is_only_unpacked(computation.parameters[0], computation)


_RULES = RuleSet([forward_element, copy_leaves, flatten_loop, flatten_conditional])
