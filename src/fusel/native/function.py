"""Writes one LLVM function from structured control flow, numbering and hoisting values as it goes.

A pure operation is emitted once, in the outermost loop where its operands exist, but is never lifted out
of a conditional. LLVM then only has to select instructions, which is several times quicker than its
optimiser. State that changes lives in a `Variable`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from fusel.native.types import BOOL, POINTER, S32, S64, Kind, Number, Type
from fusel.native.value import Operand, Value

if TYPE_CHECKING:
    from fusel.native.unit import Unit

# The instruction for floats, for signed integers, and for the rest.
_BINARY = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
}
_COMPARE = {
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}

_LANES = attrgetter("lanes")
_UNPOLLED_INSTRUCTIONS = 1 << 26  # Some hundredths of a second.
_ASSUMED_TRIPS = 64  # Of a loop whose bounds are known only when it runs.


class Multiple(NamedTuple):
    """Of a loop's counter, by something that the loop does not change."""

    stride: Value
    addresses: dict[str, tuple[Value, Type]]  # That many elements after a pointer that is fixed too.


class Region:
    """The body of a function, loop or branch. `floor` is the outermost region its values may move to."""

    __slots__ = ("counter", "depth", "floor", "is_open", "lines", "multiples", "repeated", "unwritten")

    def __init__(self, parent: Region | None, is_conditional: bool) -> None:
        self.depth: int = parent.depth + 1 if parent else 0
        self.floor: Region = self if is_conditional or not parent else parent.floor
        self.is_open = True
        self.lines: list[str] = []
        self.counter: str | None = None  # Of a loop that `repeat` wrote.
        self.multiples: dict[str, Multiple] = {}
        self.repeated = 0.0  # At most how many instructions run beyond its lines. Callees do not count.
        self.unwritten = 0  # About as many, but since the last poll.


class Variable:
    """A mutable scalar or vector, which LLVM keeps in registers."""

    def __init__(self, function: Function, type: Type) -> None:
        self.function = function
        self.type = type
        self._slot = function.allocate(type.text)

    def get(self) -> Value:
        return self.function.effect(self.type, f"load {self.type.text}, ptr {self._slot.ref}")

    def set(self, value: Operand) -> None:
        ref = self.function.coerce(value, self.type).ref
        self.function.statement(f"store {self.type.text} {ref}, ptr {self._slot.ref}")


class Exit:
    """The way out of a `forever` loop."""

    def __init__(self, function: Function, label: str) -> None:
        self._function = function
        self._label = label

    def exit_if(self, condition: Value) -> None:
        stay = self._function.fresh_label()
        self._function.statement(f"br {condition}, label %{self._label}, label %{stay}\n{stay}:")


class Function:
    """The core of a function under construction; `Builder` adds memory, vectors and calls."""

    def __init__(self, unit: Unit, name: str, parameters: Sequence[Type], result: Type | None) -> None:
        self.unit = unit
        self.name = name
        self.result = result
        self.region = self._body = Region(None, is_conditional=True)
        self.parameters = [Value(self, type, f"%p{n}", self._body) for n, type in enumerate(parameters)]
        self._stack_slots: list[str] = []
        self._numbered: dict[str, Value] = {}
        self._count = self._loop_count = 0
        self.is_cold = unit.is_cold  # Whether its own instructions take next to no time, and need no care.
        self.attributes = ""  # LLVM's, beside those of the unit.
        self.poll: Callable[[], None] | None = None  # If set, it ends each trip of a loop that runs long.

    @property
    def size(self) -> int:
        """About how many instructions have been written."""
        return self._count

    @property
    def executed(self) -> float:
        """At most how many of its own instructions one call runs, which may be infinite."""
        return len(self._body.lines) + self._body.repeated

    # Raw instructions.

    def pure(self, type: Type, text: str, *operands: Value, key: str = "") -> Value:
        """An instruction without effects that reads only `operands`."""
        key += text
        value = self._numbered.get(key)
        if value is not None and value.region.is_open:
            return value if value.type is type else Value(self, type, value.ref, value.region)
        region = self.region.floor
        for operand in operands:
            if operand.region.depth > region.depth:
                region = operand.region
        assert region.is_open, f"an operand of `{text}` is used outside the loop or branch that made it"
        self._count += 1
        value = self._numbered[key] = Value(self, type, ref := f"%v{self._count}", region)
        region.lines.append(f"{ref} = {text}")
        return value

    def pure_block(self, key: str, write: Callable[[], Value], *operands: Value) -> Value:
        """What `write` computes from `operands` alone with branches or loops, numbered and hoisted as one."""
        value = self._numbered.get(key)
        if value is None or not value.region.is_open:
            current = self.region
            self.region = max((current.floor, *(o.region for o in operands)), key=lambda region: region.depth)
            value = self._numbered[key] = write()
            self.region = current
        return value

    def effect(self, type: Type, text: str) -> Value:
        """An instruction that stays where it is written."""
        self._count += 1
        ref = f"%v{self._count}"
        self.region.lines.append(f"{ref} = {text}")
        return Value(self, type, ref, self.region)

    def statement(self, text: str) -> None:
        self.region.lines.append(text)

    def allocate(self, type_text: str) -> Value:
        self._count += 1
        self._stack_slots.append(f"%s{self._count} = alloca {type_text}")
        return Value(self, POINTER, f"%s{self._count}", self._body)

    def fresh_label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    # Values.

    def constant(self, type: Type, value: Number | Sequence[Number]) -> Value:
        """One number in every lane, or one for each."""
        known = value if isinstance(value, (int, float)) else None
        return Value(self, type, type.literal(value), self._body, known)

    def symbol(self, ref: str) -> Value:
        """The address of a function or of data in this unit."""
        return Value(self, POINTER, ref, self._body)

    def poison(self, type: Type) -> Value:
        return Value(self, type, "poison", self._body)

    def splat(self, value: Value, lanes: int) -> Value:
        """A scalar in each of `lanes` lanes; a vector of that length is returned as it is."""
        if value.type.lanes == lanes:
            return value
        assert value.type.lanes == 1, f"cannot spread {value.type} over {lanes} lanes"
        vector = value.type.vector(lanes)
        if value.constant is not None:
            return self.constant(vector, value.constant)
        first = self.pure(vector, f"insertelement {vector.text} poison, {value}, i32 0", value)
        mask = S32.vector(lanes).text
        return self.pure(
            vector, f"shufflevector {first}, {vector.text} poison, {mask} zeroinitializer", first
        )

    def coerce(self, operand: Operand, type: Type) -> Value:
        if not isinstance(operand, Value):
            return self.constant(type, operand)
        if operand.type is type:
            return operand
        assert operand.type.scalar is type.scalar, (
            f"{operand.type.kind} {operand} where {type.kind} {type} is needed"
        )
        return self.splat(operand, type.lanes)

    def unify(self, *operands: Operand) -> list[Value]:
        """The operands in one type, that of the longest value among them."""
        type = max([operand.type for operand in operands if isinstance(operand, Value)], key=_LANES)
        return [x if isinstance(x, Value) and x.type is type else self.coerce(x, type) for x in operands]

    def binary(self, operator: str, x: Operand, y: Operand) -> Value:
        if isinstance(x, Value) and isinstance(y, (int, float)):
            y = self.constant(x.type, y)
        elif not (isinstance(x, Value) and isinstance(y, Value) and x.type is y.type):
            x, y = self.unify(x, y)
        type, loop = x.type, x.region
        result = self.pure(type, f"{_variant(_BINARY[operator], type)} {type.text} {x.ref}, {y.ref}", x, y)
        if x.ref == loop.counter and operator == "*" and y.region.depth < loop.depth:
            loop.multiples.setdefault(result.ref, Multiple(y, {}))
        return result

    def compare(self, operator: str, x: Operand, y: Operand) -> Value:
        x, y = self.unify(x, y)
        return self.pure(x.type.of(BOOL), f"{_variant(_COMPARE[operator], x.type)} {x}, {y.ref}", x, y)

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        x, y = self.unify(if_true, if_false)
        if condition.type.lanes > 1:
            x, y = self.splat(x, condition.type.lanes), self.splat(y, condition.type.lanes)
        if condition.constant is not None:
            return x if condition.constant else y
        return self.pure(x.type, f"select {condition}, {x}, {y}", condition, x, y)

    def convert(self, value: Value, type: Type) -> Value:
        source = value.type
        if source is type:
            return value
        if type.kind is Kind.BOOL:
            return value.ne(0)
        if source.kind is Kind.POINTER or type.kind is Kind.POINTER:
            name = "ptrtoint" if source.kind is Kind.POINTER else "inttoptr"
        elif source.is_float and type.is_float:
            name = "fpext" if type.bits > source.bits else "fptrunc"
        elif source.is_float:
            name = "fptosi" if type.is_signed else "fptoui"
        elif type.is_float:
            name = "sitofp" if source.is_signed else "uitofp"
        elif type.bits == source.bits:
            return self.reinterpret(value, type)
        else:
            name = "trunc" if type.bits < source.bits else "sext" if source.is_signed else "zext"
        return self.pure(type, f"{name} {value} to {type.text}", value)

    def reinterpret(self, value: Value, type: Type) -> Value:
        if value.type.text == type.text:
            return value if value.type is type else Value(self, type, value.ref, value.region)
        return self.pure(type, f"bitcast {value} to {type.text}", value)

    def variable(self, initial: Value) -> Variable:
        variable = Variable(self, initial.type)
        variable.set(initial)
        return variable

    # Control flow.

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: int = 1, *, most_trips: int | None = None
    ) -> Iterator[Value]:
        """Count an `S64` as `range` does. A static range must not be empty."""
        if isinstance(start, int) and isinstance(stop, int):
            trips = len(range(start, stop, step))
            assert trips > 0, "a loop with no trips would still run its hoisted loads"
            if trips == 1:
                yield self.constant(S64, start)
                return
            with self._counted(self.constant(S64, start), self.constant(S64, stop), step, trips) as counter:
                yield counter
            return
        first, last = self.coerce(start, S64), self.coerce(stop, S64)
        with (
            self.when(first < last if step > 0 else first > last),
            self._counted(first, last, step, most_trips or _ASSUMED_TRIPS) as counter,
        ):
            yield counter
        if not most_trips:
            self.region.repeated = math.inf

    @contextmanager
    def repeat(self, trips: Value | int) -> Iterator[Value]:
        """Count to `trips`, which is at least 1, for a body whose addresses are linear in the counter.

        Unlike with `loop`, values are always hoisted out of it.
        """
        zero = self.constant(S64, 0)
        if isinstance(trips, int) and trips == 1:
            yield zero
            return
        assumed = trips if isinstance(trips, int) else _ASSUMED_TRIPS
        with self._counted(zero, self.coerce(trips, S64), 1, assumed, steps_pointers=True) as counter:
            yield counter
        if not isinstance(trips, int):
            self.region.repeated = math.inf

    @contextmanager
    def _counted(
        self, start: Value, stop: Value, step: int, trips: int, steps_pointers: bool = False
    ) -> Iterator[Value]:
        name = self.fresh_label()
        self._loop_count = loops_so_far = self._loop_count + 1
        with self._nested(is_conditional=False) as body:
            body.lines.append(
                f"br label %{name}.in\n{name}.in:\nbr label %{name}\n{name}:\n"
                f"%{name}.i = phi i64 [{start.ref}, %{name}.in], [%{name}.next, %{name}.latch]"
            )
            counter = Value(self, S64, f"%{name}.i", body)
            body.counter = counter.ref if steps_pointers else None
            yield counter
            body.repeated = trips * (len(body.lines) + body.repeated)
            body.unwritten += (trips - 1) * (len(body.lines) + body.unwritten)
            if self.poll and body.unwritten > _UNPOLLED_INSTRUCTIONS:
                self.poll()
                body.unwritten = 0
            steps, advance = "", f"add nsw i64 %{name}.i, {step}"
            is_innermost = self._loop_count == loops_so_far
            if steps_pointers or not is_innermost:
                # LLVM's strength reduction would gain nothing here, and take an eighth of its time.
                # `expect` and `freeze` cost no instruction, and hide from it what changes on each trip.
                self.unit.declare("llvm.expect.i64", (S64, S64), S64)
                steps = f"{_step_pointers(body, name) if is_innermost else ''}%{name}.sum = {advance}\n"
                advance = f"call i64 @llvm.expect.i64(i64 %{name}.sum, i64 0)"
            body.lines.append(
                f"br label %{name}.latch\n{name}.latch:\n{steps}%{name}.next = {advance}\n"
                f"%{name}.more = icmp {'slt' if step > 0 else 'sgt'} i64 %{name}.next, {stop.ref}\n"
                f"br i1 %{name}.more, label %{name}, label %{name}.out\n{name}.out:"
            )

    @contextmanager
    def forever(self) -> Iterator[Exit]:
        name = self.fresh_label()
        with self._nested(is_conditional=True) as body:
            body.lines.append(f"br label %{name}\n{name}:")
            yield Exit(self, f"{name}.out")
            body.repeated = math.inf
            body.lines.append(f"br label %{name}\n{name}.out:")

    @contextmanager
    def when(self, condition: Value, *, is_rare: bool = False) -> Iterator[None]:
        name = self.fresh_label()
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if is_rare else ""
        with self._nested(is_conditional=True) as body:
            body.lines.append(f"br {condition}, label %{name}, label %{name}.out{weights}\n{name}:")
            yield
            body.lines.append(f"br label %{name}.out\n{name}.out:")

    def cases(self, index: Value, count: int) -> Iterator[int]:
        """A switch: write each case in the body of a `for`. An index out of range takes the last."""
        if count == 1:
            yield 0
            return
        name = self.fresh_label()
        table = " ".join(f"{index.type.text} {case}, label %{name}.{case}" for case in range(count - 1))
        dispatch = f"switch {index}, label %{name}.{count - 1} [{table}]\n"
        for case in range(count):
            with self._nested(is_conditional=True) as body:
                body.lines.append(f"{dispatch if case == 0 else ''}{name}.{case}:")
                yield case
                body.lines.append(f"br label %{name}.out")
                if case == count - 1:
                    body.lines.append(f"{name}.out:")

    def branches(self, condition: Value) -> Iterator[bool]:
        """An if-else: `for taken in f.branches(c)` writes the true side, then the false one."""
        return (case == 0 for case in self.cases(self.convert(~condition, S32), 2))

    def ret(self, value: Operand | None = None) -> None:
        """Return early, or with a value; a function without a result also returns at its end."""
        returned = "void" if self.result is None or value is None else self.coerce(value, self.result)
        self.statement(f"ret {returned}\n{self.fresh_label()}:")

    @contextmanager
    def _nested(self, is_conditional: bool) -> Iterator[Region]:
        parent = self.region
        self.region = region = Region(parent, is_conditional)
        yield region
        region.is_open = False
        region.multiples.clear()
        self.region = parent
        parent.lines += region.lines
        parent.repeated += region.repeated
        parent.unwritten += region.unwritten

    def note_long_call(self, instructions: int = _UNPOLLED_INSTRUCTIONS) -> None:
        """So that the loops around this point poll in time: by default on every trip."""
        self.region.unwritten += instructions

    def close(self) -> None:
        """No more is written. Its values refer to it, and would otherwise wait for the cycle collector."""
        self._numbered.clear()

    def body_text(self) -> str:
        end = "ret void" if self.result is None else "unreachable"
        return "\n".join([*self._stack_slots, *self._body.lines, end])


def _step_pointers(body: Region, name: str) -> str:
    """An address that is the only one with its stride moves by an addition. Returns those additions."""
    steps = ""
    for multiple in body.multiples.values():
        if len(multiple.addresses) == 1:
            ((ref, (first, element)),) = multiple.addresses.items()
            body.lines[1:] = [line for line in body.lines[1:] if not line.startswith(f"{ref} = ")]
            body.lines[0] += f"\n{ref} = phi ptr [{first.ref}, %{name}.in], [{ref}.next, %{name}.latch]"
            steps += f"{ref}.sum = getelementptr {element.text}, ptr {ref}, {multiple.stride}\n"
            steps += f"{ref}.next = freeze ptr {ref}.sum\n"
    return steps


def _variant(names: tuple[str, str, str], type: Type) -> str:
    return names[0 if type.is_float else 1 if type.is_signed else 2]
