"""A module's code, loaded for PyTorch's number of threads and for the frozen weights that a call brings."""

import ctypes
import weakref
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from fusel.compiler.driver import compile_module
from fusel.compiler.fixed_arguments import BoundOnCall
from fusel.compiler.program import Program
from fusel.compiler.store.cache import cached_object
from fusel.compiler.store.image_sections import bytes_of
from fusel.compiler.watching import WATCHERS
from fusel.hlo.dtype import Array
from fusel.hlo.module import Module
from fusel.hlo.shape import Shape
from fusel.runtime.executable import Executable
from fusel.runtime.image import Image
from fusel.runtime.lowlevel.openmp import link_runner
from fusel.runtime.resources import MAX_THREADS
from fusel.torch.layouts import Tensor

_FEWEST_SHARED_ELEMENTS = (
    1 << 16
)  # Over all instructions. With fewer, waking threads costs more than the work.
_SAMPLE_STEP = 4099  # Bytes. It is prime, so a sample takes from every place in an element.
_GLIMPSES, _GLIMPSE_BYTES = 8, 4  # Of each frozen weight, on every call.
_constants: "weakref.WeakValueDictionary[object, Array]" = weakref.WeakValueDictionary()
_version = attrgetter("_version")


@dataclass
class _Bound:
    """What is kept for one state of the frozen weights."""

    versions: Sequence[int]
    watchers: Sequence[object]
    glimpse: Callable[[], bytes]
    seen: bytes
    image: Image | None = None
    copies: dict[int, Array] = field(default_factory=dict)
    by_threads: dict[int, Executable] = field(default_factory=dict)


class Loaded:
    def __init__(self, module: Module) -> None:
        self._module, self._frozen = module, sorted(module.fixed_parameters)
        self._parameters = [x.array for x in module.entry.parameters]
        elements = sum(leaf.element_count for x in module.entry.instructions for leaf in x.shape.leaves)
        self._most_threads = MAX_THREADS if elements >= _FEWEST_SHARED_ELEMENTS else 1
        self._program = self._compile()
        self._bound: dict[tuple[int, ...], _Bound] = {}  # By their addresses, since models share graphs.
        self.aliases = self._program.executable.image.interface.aliases

    def run(self, tensors: Sequence[Tensor], inputs: "array[int]", outputs: "array[int]") -> None:
        """`inputs` are the addresses of the tensors, and `outputs` where the results go."""
        bound = self._bind(tensors, inputs)
        if not WATCHERS and (call_at := self._executable(bound, inputs).call_at):
            call_at(inputs.buffer_info()[0], outputs.buffer_info()[0])
            return
        # A profile sees only calls with arrays, and keeps the frozen ones to tell when they change.
        arrays = dict(enumerate(map(_array_at, inputs, self._parameters)))
        bound.copies = bound.copies or {number: arrays[number].copy() for number in self._frozen}
        results = self._program(*(arrays | bound.copies).values())
        for address, shape, result in zip(
            outputs, self._module.entry.root.shape.leaves, results, strict=False
        ):
            _array_at(address, shape)[...] = result

    def _threads(self) -> int:
        threads: int = min(torch.get_num_threads(), self._most_threads)
        return threads

    def _compile(self) -> Program:
        return compile_module(self._module, threads=self._threads(), is_only_called=True)

    def _bind(self, tensors: Sequence[Tensor], inputs: Sequence[int]) -> _Bound:
        weights, key = [tensors[n] for n in self._frozen], tuple([inputs[n] for n in self._frozen])
        try:
            versions = list(map(_version, weights))
        except RuntimeError:  # Tensors that were made in inference mode do not count their changes.
            versions = [0 if x.is_inference() else x._version for x in weights]
        if (
            (bound := self._bound.get(key)) is None
            or bound.versions != versions
            or bound.glimpse() != bound.seen
        ):
            forget = partial(_forget, weakref.ref(self), key)
            watchers = [weakref.ref(x.untyped_storage(), forget) for x in weights]
            glimpse = _glimpse_at(key, [self._parameters[n].byte_size for n in self._frozen])
            self._bound[key] = bound = _Bound(versions, watchers, glimpse, glimpse())
        return bound

    def _executable(self, bound: _Bound, inputs: Sequence[int]) -> Executable:
        if (threads := self._threads()) not in bound.by_threads:
            bound.image = bound.image or self._prepare(inputs)
            runner = _runner() if threads > 1 else 0
            bound.by_threads[threads] = Executable(bound.image, threads, runner=runner)
        return bound.by_threads[threads]

    def _prepare(self, inputs: Sequence[int]) -> Image:
        if self._program.code is None:  # It was compiled during a profile, and times itself.
            self._program = self._compile()
        loaded: Any = self._program.executable
        while isinstance(loaded, BoundOnCall):
            loaded = loaded.load(list(map(_array_at, inputs, self._parameters)))
        image: Image = loaded.image
        if not self._frozen:
            return image
        constants = tuple(map(_shared, image.interface.constants))
        return replace(image, interface=replace(image.interface, constants=constants))


def _glimpse_at(addresses: Sequence[int], byte_sizes: Sequence[int]) -> Callable[[], bytes]:
    """Reads a few bytes from all over each weight, in one gather.

    PyTorch counts neither a fused optimiser's step nor an update of running statistics as a change.
    """
    places = [
        address + min((n * size // _GLIMPSES) // _GLIMPSE_BYTES * _GLIMPSE_BYTES + byte, size - 1)
        for address, size in zip(addresses, byte_sizes, strict=True)
        for n in range(_GLIMPSES if size else 0)
        for byte in range(_GLIMPSE_BYTES)
    ]
    if not places:
        return bytes
    first = min(places)
    memory: Any = (ctypes.c_char * (max(places) + 1 - first)).from_address(first)
    between, offsets = np.frombuffer(memory, np.uint8), np.array(places) - first
    return lambda: between.take(offsets).tobytes()


def _shared(constant: Array) -> Array:
    """An equal array that is held already, since the programs for many sizes mostly pack a weight alike."""
    content = bytes_of(constant)
    held = _constants.setdefault(
        (constant.dtype, constant.shape, content[::_SAMPLE_STEP].tobytes()), constant
    )
    return held if held is constant or np.array_equal(bytes_of(held), content) else constant


@cache
def _runner() -> int:
    return link_runner(ctypes.CDLL(torch._C.__file__), cached_object)


def _forget(owner: "weakref.ref[Loaded]", key: tuple[int, ...], _: object) -> None:
    if loaded := owner():
        loaded._bound.pop(key, None)


def _array_at(address: int, shape: Shape) -> Array:
    memory: Any = (ctypes.c_char * shape.byte_size).from_address(address) if shape.byte_size else bytearray()
    return np.frombuffer(memory, shape.dtype.numpy).reshape(shape.dims)
