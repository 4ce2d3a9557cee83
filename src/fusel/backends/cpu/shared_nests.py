"""Writes a loop nest as a function that serves every nest like it.

What costs nothing to learn at run time is an argument: where each array starts, the trips of the loops,
the strides of those loops, and a few constants. So one product's block serves layers of any size,
whatever follows it, and so does a stage that takes another slice or scale in each layer.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusel.backends.cpu.schedule import Schedule
from fusel.hlo import ops
from fusel.hlo.dtype import DType
from fusel.index.expr import Atom, Clamp, Expr, Quotient, Remainder, Term, Variable, constant
from fusel.loops import ir
from fusel.loops.elements import storage_type
from fusel.loops.elementwise import elementwise_key
from fusel.loops.indices import Indices
from fusel.loops.points import Memory
from fusel.loops.transform import with_nodes
from fusel.native.builder import Builder
from fusel.native.types import S64
from fusel.native.value import Value

# Given the memory, the stage, the trips of some axes, and the caller's own arguments.
Write = Callable[[Memory, ir.Stage, Mapping[Variable, Value], Sequence[Value]], None]

_MOST_CONSTANTS, _MOST_NODES = 4, 40  # A constant takes a register all through the loops.
_FEWEST_TRIPS = 8  # Of the innermost loop, to make up for working out where the results are.
_ARITHMETIC = (ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.FMA, ops.DIVIDE)


def call_nest(
    memory: Memory,
    stage: ir.Stage,
    schedule: Schedule,
    kind: Hashable,
    given: Sequence[Value],
    write: Write,
    *,
    is_general: bool = False,
    may_be_cold: bool = False,
) -> None:
    """`kind` has to tell apart all that `write` does differently for one stage and schedule.

    A general nest also takes the distances between its rows as arguments.
    """
    form = _Form(memory, stage, schedule, is_general)
    arguments = [*form.arguments(), *given]
    types = tuple(argument.type for argument in arguments)
    unit, key = memory.f.unit, (kind, types, form.key)
    is_cold = may_be_cold and not unit.has_shared((key, False))

    def fill(f: Builder) -> None:
        f.is_cold |= is_cold
        form.fill(f, write)

    memory.f.call(unit.shared_function((key, is_cold), types, None, fill), None, *arguments)


@dataclass
class _Array:
    """The accesses to one buffer that differ only in the nest's own variables, and in constants."""

    number: int
    first: ir.Access
    start: Expr


class _Form:
    def __init__(self, memory: Memory, stage: ir.Stage, schedule: Schedule, is_general: bool) -> None:
        self._memory, self._stage, self._schedule, self._is_general = memory, stage, schedule, is_general
        self._axes = axes = stage.axes + stage.reduced
        starts = (node.variable for node in stage.nodes if isinstance(node, ir.Start))
        self._own: dict[Atom, int] = {x: number for number, x in enumerate(dict.fromkeys([*axes, *starts]))}
        self._outer: dict[Variable, int] = {}  # The caller's, where they do more than move an array.
        self._rigid: set[Variable] = set()  # Whose extents the code depends on.
        self._arrays: dict[Hashable, _Array] = {}
        self._array_of: dict[ir.Node, _Array] = {}
        self._strides: dict[tuple[ir.Buffer, Atom, int], int] = {}
        self._loose: dict[ir.Node, dict[Atom, int]] = {}  # For each access, the strides that are arguments.
        self._constants = _loose_constants(stage)
        numbers = {node: number for number, node in enumerate(stage.nodes)}
        nodes = tuple([(self._node_key(x), x.dtype, *[numbers[o] for o in x.operands]) for x in stage.nodes])
        self._counted = [axis for axis in axes if axis not in self._rigid and self._is_counted(axis)]
        loops = tuple(
            (
                step := schedule.block.get(axis, 1),
                axis.extent % step,
                0 if axis in self._counted else axis.extent,
            )
            for axis in axes
        )
        reduction = stage.reduction
        folds = reduction and (
            reduction.reducer,
            reduction.instruction,
            reduction.in_order,
            len(stage.reduced),
        )
        vectors = self._own.get(schedule.vector) if schedule.vector else None, schedule.lanes, schedule.width
        roots = tuple(map(numbers.get, stage.roots)), len(stage.guards), len(stage.stores)
        self.key = nodes, roots, loops, folds, vectors, schedule.ways, schedule.is_square

    def _trips(self, axis: Variable) -> int:
        return axis.extent // self._schedule.block.get(axis, 1)

    def _is_counted(self, axis: Variable) -> bool:
        """A product's rows get a loop even for one block, so as to share it with those that have more."""
        is_rows = self._stage.is_product and axis in self._stage.axes and axis is not self._schedule.vector
        return self._trips(axis) > (0 if is_rows else 1)

    def _node_key(self, node: ir.Node) -> Hashable:
        if isinstance(node, ir.Access):
            return self._access_key(node)
        match node:
            case ir.Apply():
                return elementwise_key(node.instruction)
            case ir.Constant():
                return None if node in self._constants else node.element.tobytes()
            case ir.Combine():
                return node.computation, node.number
            case ir.Word():
                return ir.Word, node.flips
            case ir.Start():
                return ir.Start, self._own[node.variable], node.variable.extent
            case ir.Fits():
                return ir.Fits, node.extent
        assert isinstance(node, ir.Position | ir.Choose)
        return type(node).__name__, self._expr_key(node.expr)

    def _access_key(self, access: ir.Access) -> Hashable:
        expr, own, buffer = access.expr, self._own, access.buffer
        outside = tuple([term for term in expr.terms if term[0].variables.isdisjoint(own)])
        rows = access.length if isinstance(access, ir.RowStore) else 1
        identity = buffer, access.dtype, rows, outside
        if identity not in self._arrays:
            self._arrays[identity] = _Array(len(self._arrays), access, Expr(outside, expr.constant))
        array = self._array_of[access] = self._arrays[identity]
        loose = self._loose[access] = {}
        terms: list[Hashable] = []
        for atom, factor in self._terms(expr):
            if isinstance(atom, Variable) and atom in own:
                if self._is_loose(access, atom, factor):
                    loose[atom] = self._strides.setdefault((buffer, atom, factor), len(self._strides))
                terms.append((own[atom], loose.get(atom), 0 if atom in loose else factor))
            elif not atom.variables.isdisjoint(own):
                terms.append((self._atom_key(atom), factor))
        offset, is_unchanged = expr.constant - array.start.constant, buffer in self._memory.unchanged
        return type(access).__name__, rows, array.number, frozenset(terms), offset, is_unchanged

    def _terms(self, expr: Expr) -> tuple[Term, ...]:
        """In a general nest, the outermost loop moves every array, if only by 0."""
        if not self._is_general or (outer := self._axes[0]) in self._schedule.block:
            return expr.terms
        terms = expr.terms if outer in expr.variables else (*expr.terms, (outer, 0))
        return tuple(sorted(terms, key=lambda term: self._own.get(term[0], -1)))

    def _is_loose(self, access: ir.Access, axis: Variable, stride: int) -> bool:
        schedule, axes = self._schedule, self._axes
        if self._is_general and axis in self._stage.axes and axis is not schedule.vector:
            return abs(stride) != 1 or axis not in schedule.block
        if axis is schedule.vector or abs(stride) == 1 or axis not in axes:
            return False
        if schedule.block.get(axis, 1) == 1:  # The innermost loop through a panel steps by a block.
            return not (
                axis is axes[-1] and schedule.vector and stride == schedule.block.get(schedule.vector)
            )
        # Unknown distances between a block's rows cost up to a tenth, but for a reduction's results.
        return type(access) is ir.Access and self._trips(axes[-1]) >= _FEWEST_TRIPS

    def _expr_key(self, expr: Expr) -> Hashable:
        return expr.constant, *[(self._atom_key(atom), factor) for atom, factor in expr.terms]

    def _atom_key(self, atom: Atom) -> Hashable:
        if isinstance(atom, Variable):
            if atom in self._own:
                self._rigid.add(atom)
                return self._own[atom]
            return Variable, self._outer.setdefault(atom, len(self._outer)), atom.extent
        if isinstance(atom, Clamp):
            return Clamp, self._expr_key(atom.operand), atom.low, atom.high
        assert isinstance(atom, Quotient | Remainder)
        return type(atom).__name__, self._expr_key(atom.operand), atom.divisor

    def arguments(self) -> list[Value]:
        memory, f = self._memory, self._memory.f
        pointers = []
        for array in self._arrays.values():
            first = array.first
            start = array.start * (first.length if isinstance(first, ir.RowStore) else 1)
            pointers.append(
                memory.indices.address(memory.pointers[first.buffer], start, storage_type(first.dtype))
            )
        numbers = [*(stride for *_, stride in self._strides), *map(self._trips, self._counted)]
        table = b"".join(node.element.tobytes().ljust(8, b"\0") for node in self._constants)
        return [
            *pointers,
            *(f.constant(S64, number) for number in numbers),
            *(memory.indices.value(variable.expr) for variable in self._outer),
            *([f.symbol(f.unit.data(table))] if table else []),
        ]

    def fill(self, f: Builder, write: Write) -> None:
        given, indices, start = iter(f.parameters), Indices(f), f.snapshot()
        buffers = [replace(array.first.buffer) for array in self._arrays.values()]
        memory = Memory(f, indices, {buffer: next(given) for buffer in buffers}, {})
        for array in self._arrays.values():
            if array.first.buffer in self._memory.unchanged:
                memory.unchanged[buffers[array.number]] = start
        strides = [indices.stride(next(given)) for _ in self._strides]
        trips = {axis: next(given) for axis in self._counted}
        for variable in self._outer:
            indices.bind(variable, next(given))
        new: dict[ir.Node, ir.Node] = {}
        if self._constants:
            table = ir.Buffer(DType.U64, len(self._constants))
            memory.pointers[table], memory.unchanged[table] = next(given), start
            for number, node in enumerate(self._constants):
                new[node] = ir.Load(table, constant(number * 8 // node.dtype.byte_size), dtype=node.dtype)
        for x in self._stage.nodes:
            if isinstance(x, ir.Access):
                array, loose = self._array_of[x], self._loose[x]
                inside = x.expr - array.start
                terms = tuple(
                    (a, strides[loose[a]] if a in loose else factor) for a, factor in self._terms(inside)
                )
                access = new[x] = x.rebuilt([new[o] for o in x.operands], Expr(terms, inside.constant))
                access.buffer = buffers[array.number]
            elif x not in new:
                new[x] = x.rebuilt([new[o] for o in x.operands], x.expr)
        write(memory, with_nodes(self._stage, new, {}), trips, list(given))


def _loose_constants(stage: ir.Stage) -> dict[ir.Constant, None]:
    """Floats of which the code could make no use. LLVM multiplies instead of dividing by a power of two."""
    found = {
        node: None
        for node in stage.nodes
        if isinstance(node, ir.Constant)
        and node.dtype in (DType.F32, DType.F64)
        and np.isfinite(node.element)
    }
    for node in stage.nodes if found else ():
        op = node.instruction.op if isinstance(node, ir.Apply) else None
        for operand in node.operands:
            if isinstance(operand, ir.Constant) and operand in found:
                is_exact = op is ops.DIVIDE and abs(math.frexp(operand.element.item())[0]) == 0.5
                if op not in _ARITHMETIC or is_exact:
                    del found[operand]
    found = {node: None for node in found if node not in stage.roots}
    return found if len(found) <= _MOST_CONSTANTS and len(stage.nodes) <= _MOST_NODES else {}
