"""Turns LLVM text into a relocatable object, and links objects into this process."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

from llvmlite import binding as llvm

from fusel.errors import ExecutionError
from fusel.native.target import Target
from fusel.native.turns import LLVM_LOCK, run_aside, run_when_free

_LIBRARIES_PER_LINKER = 32


def emit_object(text: str, target: Target) -> bytes:
    return bytes(run_aside(partial(_emit, text, target, llvm.TargetMachine.emit_object)))


def emit_joined_object(text: str, parts: Mapping[str, str], entry: str, target: Target) -> bytes:
    """Each part exports only `entry`, which `text` calls by the part's key. All of a part ends up private."""
    return bytes(run_aside(partial(_emit_joined, text, parts, entry, target)))


def emit_assembly(text: str, target: Target) -> str:
    return str(run_aside(partial(_emit, text, target, llvm.TargetMachine.emit_assembly)))


class Library:
    """An object linked into this process. Its code lives as long as this handle does."""

    def __init__(
        self, object_code: bytes, exports: Iterable[str], imports: Mapping[int, str] | None = None
    ) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        for address, name in (imports or {}).items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with LLVM_LOCK:
            linker = _Linker.with_room()
            self._tracker = linker.link(builder)
            weakref.finalize(self, run_when_free, partial(linker.unlink, self._tracker)).atexit = False

    def address(self, name: str) -> int:
        return int(self._tracker[name])


class _Linker:
    """LLVM's keeps some kilobytes for each library that it ever linked, so it is given only a few."""

    _newest: "_Linker | None" = None

    def __init__(self) -> None:
        _initialize()
        # The other kind maps code and constants apart, and aborts if large arrays leave 2 GB between them.
        self._jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        self._linked = self._alive = 0

    @classmethod
    def with_room(cls) -> "_Linker":
        if cls._newest is None or cls._newest._linked == _LIBRARIES_PER_LINKER:
            cls._newest = cls()
        return cls._newest

    def link(self, builder: Any) -> Any:
        self._linked += 1
        try:
            tracker = builder.link(self._jit, f"fusel{self._linked}")
        except RuntimeError as error:
            raise ExecutionError(
                "cannot load machine code: the process is out of memory or address space, "
                f"or may not make memory executable ({str(error)[:200].strip()})"
            ) from None
        self._alive += 1
        return tracker

    def unlink(self, tracker: Any) -> None:
        tracker.close()
        self._alive -= 1
        if not self._alive and self._linked == _LIBRARIES_PER_LINKER:
            self._jit.close()


def _emit(text: str, target: Target, emit: Callable[[Any, Any], object]) -> Any:
    machine = _machine(target)
    # A context keeps every constant that it has seen, so each module has its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        _optimize(module, machine)
        return emit(machine, module)


def _emit_joined(text: str, parts: Mapping[str, str], entry: str, target: Target) -> Any:
    machine = _machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        _optimize(module, machine)
        for name, part_text in parts.items():
            part = llvm.parse_assembly(part_text, context)
            _optimize(part, machine)
            part.get_function(entry).name = name
            module.link_in(part)  # Which frees it.
            module.get_function(name).linkage = "internal"
        return machine.emit_object(module)


def _optimize(module: Any, machine: Any) -> None:
    with machine.target_data as layout:
        module.data_layout = str(layout)
    module.verify()
    # A pass builder that is reused gets slower with each run.
    with (
        llvm.create_pipeline_tuning_options(2) as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        _tidying_passes().run(module, builder)


@cache
def _tidying_passes() -> Any:
    """Vectorising, unrolling, hoisting and numbering are done by the time the text exists."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_simplify_cfg_pass()
    return passes


@cache
def _machine(target: Target) -> Any:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
