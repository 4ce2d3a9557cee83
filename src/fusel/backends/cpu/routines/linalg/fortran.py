"""Calls a Fortran routine on each member of a batch, from a description of its arguments.

Everything goes by reference. Numbers and letters are constant data, and arrays are described by where
their contents come from and go to. A result that no argument names is left unwritten, as in XLA.

The same code serves a LAPACK with 32-bit integers and one with 64: each integer has a little-endian slot of
64 bits, and only arrays of them need the width, which the library shows when it is asked for its version.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusel.backends.cpu.routines.linalg.transposition import transpose
from fusel.errors import UnsupportedError
from fusel.hlo.dtype import DType
from fusel.hlo.ops.lapack import LARGEST_SIZE, LapackCall, fortran_name, needs_finite_input
from fusel.hlo.shape import Shape
from fusel.loops.elements import storage_type
from fusel.loops.kernel import Frame, Kernel, Phase
from fusel.loops.linalg.members import member_buffers, phase_over_members
from fusel.loops.linalg.rows import Index
from fusel.loops.steps import Layout
from fusel.native.builder import Builder
from fusel.native.types import BOOL, S32, S64
from fusel.native.value import Value

_CALL_CYCLES = 500
_FLOPS_PER_CYCLE = 4
# From about here LAPACK uses threads of its own, which ours would only compete with.
_SELF_THREADED_ELEMENTS = 10_000
# OpenBLAS's products read a little past a vector's end, so vectors are staged, in space with a margin.
_MARGIN_BYTES = 256
_ALL_BITS = 0xFF  # NaN as a float, and -1 as `info`.


@dataclass(frozen=True)
class Direct:
    """A result's own buffer, which starts as a copy of `operand`; without a result, an operand to read."""

    operand: int | None = None
    result: int | None = None
    skipped: int = 0  # Elements at the start that the routine is not shown.


@dataclass(frozen=True)
class Staged:
    """An array in Fortran order, copied from `operand` before the call and into `result` after it."""

    operand: int | None = None
    result: int | None = None


@dataclass(frozen=True)
class Scratch:
    dtype: DType
    length: int = 1


Argument = int | str | np.generic | Direct | Staged | Scratch
# Takes the addresses of the arguments and of the results.
Finish = Callable[[Builder, Sequence[Value], Sequence[Value]], None]


@dataclass(frozen=True)
class Plan:
    routine: str
    arguments: Sequence[Argument]
    flops: float  # Roughly, and as if the numbers were real.
    finish: Finish | None = None


def fortran_kernel(call: LapackCall, plan: Plan) -> Kernel:
    name = fortran_name(plan.routine, call.dtype)
    if any(isinstance(argument, int) and argument > LARGEST_SIZE for argument in plan.arguments):
        raise UnsupportedError(
            f"{call.operands[0]} is too large for {name}, which counts its workspace in 32 bits"
        )
    layout = Layout()
    offsets = [layout.reserve(_space_needed(call, argument)) for argument in plan.arguments]
    layout.reserve(_MARGIN_BYTES + max(call.sizes["m"], call.sizes["n"]) * call.dtype.byte_size)
    flops = int(plan.flops * (4 if call.dtype.is_complex else 1))
    elements = max(shape.element_count for shape in call.operands)
    cycles = _CALL_CYCLES + 8 * elements + flops / _FLOPS_PER_CYCLE

    def emit(frame: Frame, member: Index, space: Value) -> None:
        f = frame.f
        operands, results = member_buffers(call, frame, member)
        spaces = [f.address(space, offset) for offset in offsets]
        if not (needs_finite_input(call) and elements):
            _call(frame, call, plan, operands, results, spaces)
            return
        for is_finite in f.branches(_is_finite(f, call, operands[0])):
            if is_finite:
                _call(frame, call, plan, operands, results, spaces)
            else:
                for address, shape in zip(results, call.results, strict=True):
                    f.fill(address, _ALL_BITS, shape.byte_size)

    def emit_all(frame: Frame) -> None:
        with frame.f.loop(0, call.count) as member:
            emit(frame, member, frame.workspace)

    if call.count == 1 or elements >= _SELF_THREADED_ELEMENTS:
        phase = Phase(emit_all, 1, call.count * cycles, needs_large_stack=True)
        return Kernel((phase,), layout.byte_size, call.count * flops)
    phase = phase_over_members(
        lambda frame, n: emit(frame, n, frame.local(layout.byte_size)), call.count, cycles
    )
    return Kernel((replace(phase, needs_large_stack=True),), flops=call.count * flops)


def _space_needed(call: LapackCall, argument: Argument) -> int:
    match argument:
        case Scratch(dtype, length):
            shape = Shape(dtype, (max(1, length),))
        case Staged(int(operand), _):
            shape = call.operands[operand]
        case Staged(_, int(result)):
            shape = call.results[result]
        case _:
            return 0
    return shape.byte_size * (2 if shape.dtype.is_integer else 1)


def _call(
    frame: Frame,
    call: LapackCall,
    plan: Plan,
    operands: Sequence[Value],
    results: Sequence[Value],
    spaces: Sequence[Value],
) -> None:
    f = frame.f

    def prepare(argument: Argument, space: Value) -> Value:
        match argument:
            case int():
                return f.symbol(f.unit.data(np.int64(argument).tobytes()))
            case str():
                return f.symbol(f.unit.data(argument.encode()))
            case np.generic():
                return f.symbol(f.unit.data(argument.tobytes()))
            case Direct(int(operand), None):
                return operands[operand]
            case Direct(source, int(result), skipped):
                if source is not None:
                    f.copy(results[result], operands[source], call.results[result].byte_size)
                return f.address(results[result], skipped * call.dtype.byte_size)
            case Staged(int(operand), _) if (shape := call.operands[operand]).dtype.is_integer:
                stride = _integer_bytes(frame)
                with f.loop(0, f.constant(S64, shape.element_count)) as n:
                    f.store(f.load(S32, operands[operand], n).to(S64), f.address(space, n * stride))
            case Staged(int(operand), _):
                _copy_transposed(f, space, operands[operand], call.operands[operand])
        return space

    addresses = list(map(prepare, plan.arguments, spaces))
    f.call(frame.lapack(fortran_name(plan.routine, call.dtype)), None, *addresses)
    f.note_long_call()
    for argument, address in zip(plan.arguments, addresses, strict=True):
        if isinstance(argument, Staged) and argument.result is not None:
            shape = call.results[argument.result]
            if shape.dtype.is_integer and shape.element_count > 1:
                stride = _integer_bytes(frame)
                with f.loop(0, shape.element_count) as n:
                    f.store(f.load(S32, f.address(address, n * stride)), results[argument.result], n)
            else:
                _copy_transposed(f, results[argument.result], address, shape.with_dims(shape.dims[::-1]))
    if plan.finish:
        plan.finish(f, addresses, results)


def _integer_bytes(frame: Frame) -> Value:
    f = frame.f
    major, ignored = f.stack(8, 8), f.stack(8, 8)
    f.store(f.constant(S64, -1), major)
    f.call(frame.lapack("ilaver"), None, major, ignored, ignored)
    return f.select(f.load(S64, major) < 0, f.constant(S64, 4), 8)


def _copy_transposed(f: Builder, destination: Value, source: Value, shape: Shape) -> None:
    rows, columns = (1, 1, *shape.dims)[-2:]
    transpose(f, destination, source, rows, columns, shape.dtype.byte_size)


def _is_finite(f: Builder, call: LapackCall, matrix: Value) -> Value:
    """Of the triangle that the routine reads, if it reads only one."""
    (m, n), parts = call.operands[0].dims, 2 if call.dtype.is_complex else 1
    uplo, element = call.modes.get("uplo"), storage_type(call.dtype.real).vector(parts)
    is_finite = f.variable(f.constant(BOOL, True))
    with f.loop(0, m) as row, f.loop(row if uplo == "U" else 0, row + 1 if uplo == "L" else n) as column:
        size = f.intrinsic("fabs", f.load(element, matrix, (row * n + column) * parts))
        is_finite.set(is_finite.get() & f.all(size < math.inf))
    return is_finite.get()
