"""Between a device's array and the whole. Devices of one process share memory, so most of this is views."""

import ctypes
from typing import Any

import numpy as np

from fusel.hlo.dtype import Array
from fusel.hlo.shape import Dims, Shape
from fusel.hlo.tiling import Tiling
from fusel.runtime.lowlevel.foreign import WORD_BYTES, WRITEABLE, NdArray
from fusel.runtime.lowlevel.library import native_runtime


class Dealing:
    """One array's shards."""

    def __init__(self, whole: Shape, tiling: Tiling) -> None:
        self._whole, self._tiling, self._shard = whole, tiling, tiling.shard(whole)
        self._places = [tuple(place) for place in tiling.places.tolist()]
        self._slices: dict[Dims, Any] = {
            place: (
                *(slice(n * size, (n + 1) * size) for n, size in zip(place, self._shard.dims, strict=False)),
                ...,
            )
            for place in self._places
        }
        self._holders = {place: device for device, place in enumerate(self._places)}

    def join(self, shards: tuple[Array, ...]) -> Array:
        """It is writeable only if it is new, or if every shard was given up."""
        base = shards[0].base
        if self._tiling.is_replicated:
            if isinstance(base, np.ndarray):  # A part of another array, which is not aligned as a result is.
                shards[0].flags.writeable = False
            return shards[0]
        if isinstance(base, np.ndarray) and base.shape == self._whole.dims and self._are_views(shards, base):
            if all(shard.flags.writeable for shard in shards):
                _unlock(base)
            return base
        whole = native_runtime().empty(self._whole)
        for place, device in sorted(self._holders.items()):
            if place[-1]:
                whole[self._slices[place]] += shards[device]
            else:
                whole[self._slices[place]] = shards[device]
        return whole

    def _are_views(self, shards: tuple[Array, ...], base: Array) -> bool:
        return self._tiling.terms == 1 and all(
            shards[device].base is base
            and shards[device].ctypes.data == base[self._slices[place]].ctypes.data
            for place, device in self._holders.items()
        )

    def split(self, whole: Array) -> list[Array]:
        """Of several terms, the first is the value and the others are zero."""
        if self._tiling.is_replicated:
            return [whole] * len(self._places)
        whole.flags.writeable = False
        pieces = {
            place: np.zeros(self._shard.dims, whole.dtype)
            if place[-1]
            else _contiguous(whole[index], self._shard)
            for place, index in self._slices.items()
        }
        return [pieces[place] for place in self._places]


def _unlock(array: Array) -> None:
    """NumPy's own way refuses, since it cannot tell that a capsule's memory is writeable."""
    ctypes.c_int.from_address(id(array) + NdArray.FLAGS * WORD_BYTES).value |= WRITEABLE


def _contiguous(array: Array, shape: Shape) -> Array:
    if array.flags.c_contiguous:
        return array
    copy = native_runtime().empty(shape)
    copy[...] = array
    return copy


def _by_index(stored: Array, layout: Dims) -> Array:
    """A buffer's array has the logical dimensions, whatever the order of its bytes."""
    order = layout[::-1]
    return stored.reshape([stored.shape[axis] for axis in order]).transpose(np.argsort(order))


def from_layout(stored: Array, layout: Dims) -> Array:
    return np.require(_by_index(stored, layout), requirements="C")


def to_layout(array: Array, shape: Shape, layout: Dims) -> Array:
    stored = native_runtime().empty(shape)
    _by_index(stored, layout)[...] = array
    return stored
