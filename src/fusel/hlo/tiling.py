"""Which devices hold which pieces of an array."""

from functools import cache

import numpy as np

from fusel.errors import VerifyError
from fusel.hlo.dtype import Array
from fusel.hlo.shape import Dims, Shape


class Tiling:
    """How an array is dealt out to devices.

    `devices` has an axis for each of the array's, with an element for each piece. Two more follow: the
    devices whose values add up to a piece, and those that hold copies.
    """

    def __init__(self, devices: Array) -> None:
        self.devices = devices
        *counts, self.terms, _ = devices.shape
        self.counts = tuple(counts)
        # For each device, its piece along each axis and then its term.
        self.places = np.stack(np.unravel_index(np.argsort(devices, None), devices.shape)[:-1], 1)

    @staticmethod
    @cache
    def replicated(rank: int, device_count: int) -> "Tiling":
        return Tiling(np.arange(device_count).reshape(*[1] * (rank + 1), device_count))

    @property
    def is_replicated(self) -> bool:
        return bool(self.devices.shape[-1] == self.devices.size)

    def shard(self, whole: Shape) -> Shape:
        if self.counts == (1,) * len(whole.dims) and whole.layout is None:
            return whole
        if len(self.counts) != whole.rank or any(map(int.__mod__, whole.dims, self.counts)):
            raise VerifyError(f"{whole} cannot be cut into {list(self.counts)} equal pieces")
        return whole.with_dims(tuple(map(int.__floordiv__, whole.dims, self.counts)))

    def groups(self, axis: int) -> tuple[Dims, ...]:
        """The devices that differ only along one axis of `devices`."""
        rows = np.moveaxis(self.devices, axis, -1).reshape(-1, self.devices.shape[axis])
        return tuple(map(tuple, rows.tolist()))

    def deals_like(self, other: "Tiling") -> bool:
        return bool(np.array_equal(self.places, other.places))
