"""A digest that tells modules apart, for the cache."""

import hashlib

import numpy as np

from fusel.hlo.attributes import Literal
from fusel.hlo.module import Computation, Instruction, Module
from fusel.native.float_mode import standard_mode


@standard_mode()
def digest_module(module: Module) -> bytes:
    """Names and source lines are left out, so that moving a function in its file does not compile it anew.

    So are the values of its weights, on which no code depends.
    """
    declared = sorted(module.fixed_parameters), sorted(module.immutable_parameters), module.donations
    digest = hashlib.sha256(ascii((module.header, declared, len(module.weights))).encode())
    callees: dict[Computation, int] = {}
    for computation in module.computations():
        callees[computation] = len(callees)
        numbers: dict[Instruction, int] = {}
        records: list[object] = []
        for x in computation.post_order():
            numbers[x] = len(numbers)
            records += (
                x.op.name,
                str(x.shape),
                [leaf.layout for leaf in x.shape.leaves],
                _digest_literal(x.attrs) if isinstance(x.attrs, Literal) else x.attrs,
                [numbers[operand] for operand in x.operands],
                [numbers[before] for before in x.control_predecessors],
                [callees[callee] for callee in x.called],
                x.sharding,
            )
        digest.update(ascii((records, numbers[computation.root])).encode())
    return b"module" + digest.digest()


def _digest_literal(literal: Literal) -> str:
    stored = literal.value if literal.value.size == 1 or literal.splat is None else literal.splat
    return hashlib.sha256(np.ascontiguousarray(stored).reshape(-1).view(np.uint8).data).hexdigest()
