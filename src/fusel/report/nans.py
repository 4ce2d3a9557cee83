"""Stops a program at the NaN that it makes, and says where.

Calls run as compiled. Only one that returns a NaN, shows one to the host or fails is run again, interpreted.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusel.analysis.nan_origins import Origin, count_nans, find_origin, has_nan
from fusel.errors import ExecutionError, FuselError
from fusel.hlo import ops
from fusel.hlo.arguments import check_arguments
from fusel.hlo.dtype import Array, DType
from fusel.hlo.module import Metadata, Module
from fusel.hlo.ops.definition import flatten
from fusel.hlo.places import FileNames, called_from, shown_frames
from fusel.hlo.shape import Shape
from fusel.hlo.text.source import printable
from fusel.report.source_files import source_line
from fusel.runtime.imports import Callback

_MOST_SHOWN_FRAMES = 12


class NanError(ExecutionError):
    """Its message starts with the user's line."""


class NanCheck:
    """For one program, which has to be given these `callbacks` in the place of its own."""

    def __init__(self, module: Module, callbacks: Sequence[Callback] = ()) -> None:
        self.callbacks = [partial(self._record, index, callback) for index, callback in enumerate(callbacks)]
        self._module = module
        self._call = threading.local()
        self._innocent_count = 0  # The most NaNs that a call has returned without making one.

    def _record(self, index: int, callback: Callback, *operands: Array) -> Any:
        answer = callback(*operands)
        if (answers := getattr(self._call, "answers", None)) is not None:
            self._call.shown += sum(map(count_nans, operands))
            answers[index].append([np.array(each) for each in answer or ()])
        return answer

    def run(
        self, call: Callable[..., Any], arguments: Sequence[Any], caller: Callable[[], Metadata | None]
    ) -> tuple[Any, NanError | None]:
        """The result, and the error for a NaN that was made. If the call fails after one, that is raised."""
        leaves = check_arguments([x.shape for x in self._module.entry.parameters], arguments)
        self._call.answers, self._call.shown = (answers := defaultdict(deque)), 0  # type: ignore[var-annotated]
        try:
            result = call(*arguments)
        except Exception as failure:
            if self.callbacks and (origin := find_origin(self._module, leaves, answers)):
                raise NanError(_describe(origin, caller())) from failure
            raise
        finally:
            self._call.answers = None
        count = self._call.shown + sum(map(count_nans, flatten(result)))
        if not count or (count <= self._innocent_count and any(map(has_nan, self._given(leaves)))):
            return result, None
        try:
            origin = find_origin(self._module, leaves, answers)
        except FuselError as error:
            return result, self._untraced(leaves, caller(), str(error))
        self._innocent_count = max(self._innocent_count, 0 if origin else count)
        return result, NanError(_describe(origin, caller())) if origin else self._untraced(leaves, caller())

    def _given(self, leaves: Sequence[Array]) -> list[Array]:
        instructions = (x for computation in self._module.computations() for x in computation.instructions)
        return [
            *leaves,
            *self._module.weights,
            *(x.attrs.value for x in instructions if x.op is ops.CONSTANT),
        ]

    def _untraced(
        self,
        leaves: Sequence[Array],
        caller: Metadata | None,
        reason: str = "the interpreter, which sums in more bits, makes none; a sum has probably overflowed",
    ) -> NanError | None:
        if self.callbacks or any(map(has_nan, self._given(leaves))):
            return None
        place = FileNames(()).cite(caller.place if caller else None) or self._module.name
        return NanError(f"{place}: error: {self._module.name} returns a NaN that cannot be traced: {reason}")


def _describe(origin: Origin, caller: Metadata | None) -> str:
    x, cited = origin.instruction, called_from(origin.metadata, caller) or Metadata()
    names = FileNames(frame.path for frame in cited.frames)
    operation = x.attrs.custom_call_target if x.op is ops.CUSTOM_CALL else x.op.name
    made_by = f" ({_abridged(cited.op_name)})" if cited.op_name else ""
    part = " in the gradient of this line" if "transpose(" in cited.op_name else ""
    lines = [f"{names.cite(cited.place) or cited.op_name or x.name}: error: a NaN is made{part}"]
    if text := source_line(cited.place):
        lines.append(f"    {text.strip()}")
    lines += [
        f"  operation: {operation}{made_by}",
        f"  index:     {list(origin.index)} of {x.shape}",
        f"  operands:  {', '.join(_operand(origin, each) for each in origin.operands) or 'none'}",
    ]
    for loop, number in reversed(origin.trips):
        where = names.cite(loop.place if loop else None)
        lines.append(f"  trip:      {number:,}, counted from 0{f', of the loop at {where}' * bool(where)}")
    if len(frames := shown_frames(cited)) > 1:
        shown = [names.cite(frame) for frame in frames[:_MOST_SHOWN_FRAMES]]
        lines.append(f"  stack:     {' < '.join(shown)}{' < ...' * (len(frames) > len(shown))}")
    return printable("\n".join(lines))


def _abridged(op_name: str) -> str:
    parts = op_name.split("/")
    return "/".join([*parts[:2], "...", *parts[-2:]] if len(parts) > 5 else parts)


def _operand(origin: Origin, value: Array) -> str:
    """Its element, or else what it holds as a whole."""
    if not value.ndim or (origin.instruction.op.is_elementwise and value.shape == origin.dims):
        return str(value[origin.index if value.ndim else ()])
    shape = Shape(DType.of(value.dtype), value.shape)
    if not value.size or shape.dtype.is_complex:
        return str(shape)
    return f"{shape} from {value.astype(np.float64).min():g} to {value.astype(np.float64).max():g}"
