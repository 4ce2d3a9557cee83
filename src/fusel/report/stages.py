"""One stage of compiling, as text."""

from collections.abc import Iterator

from fusel.backends.table import BACKENDS
from fusel.compiler.compilation import Compilation
from fusel.hlo.module import Module
from fusel.runtime.thunks import ConditionalThunk, ParallelThunk, SequentialThunk, Thunk, WhileThunk


def dump_stage(module: Module, stage: str) -> str:
    backend = next((backend for backend in BACKENDS if stage in backend.listings), BACKENDS[0])
    compilation = Compilation(module, backend)
    if stage == "optimized":
        return str(compilation.optimized)
    if stage == "thunks":
        return "".join(_describe(compilation.thunks.thunks, ""))
    return compilation.code().listing(stage)


def _describe(thunk: Thunk, indent: str) -> Iterator[str]:
    kind = type(thunk).__name__.removesuffix("Thunk").lower()
    match thunk:
        case SequentialThunk():
            detail = ""
        case WhileThunk():
            detail = f": on {thunk.flag}" if thunk.trip_count is None else f": {thunk.trip_count} trips"
        case ConditionalThunk():
            detail = f": on {thunk.index}"
        case ParallelThunk():
            detail = f": {thunk.trips} trips, numbered in {thunk.counter}" if thunk.counter else ""
        case _:
            reads, writes = (
                ", ".join(str(b) for b in each if b.byte_size) for each in (thunk.reads(), thunk.writes())
            )
            detail = f": {reads} -> {writes}"
    yield f"{indent}{kind} {thunk.name}{detail}\n"
    for child in thunk.children():
        yield from _describe(child, indent + "  ")
