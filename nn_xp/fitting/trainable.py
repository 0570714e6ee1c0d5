"""Which parameters a run may change."""

import zlib

import numpy as np

from ..backend import Array, Device, to_numpy
from ..checks import as_array, unexpected


def checked_mask(trainable: Array, size: int) -> Array:
    """`trainable` as a NumPy vector of booleans, or None if all are true."""
    if trainable is None:
        return None
    mask = to_numpy(as_array("trainable", trainable))
    if mask.dtype != bool or mask.shape != (size,):
        found = f"{mask.dtype} of shape {mask.shape}"
        raise unexpected("trainable", f"booleans of shape {(size,)}", found)
    if not mask.any():
        raise unexpected("trainable", "at least one parameter to train", "none")
    return None if mask.all() else mask.copy()


class Trainable:
    """The part of the flat parameters that a checked mask picks, along an array's last axis."""

    def __init__(self, device: Device, mask: Array, size: int) -> None:
        self._device, self._is_all = device, mask is None
        self.mask = np.ones(size, bool) if mask is None else mask
        self.count = size if mask is None else int(mask.sum())
        self.digest = None if mask is None else zlib.crc32(mask.tobytes())
        if mask is not None:
            self._where, self._picked = device.move(mask), device.move(np.flatnonzero(mask))
            self._places = device.move(np.maximum(np.cumsum(mask) - 1, 0))

    def part(self, whole: Array) -> Array:
        return whole if self._is_all else self._device.xp.take(whole, self._picked, axis=-1)

    def whole(self, part: Array, frozen: Array) -> Array:
        """`part` in its places, and `frozen` in the others."""
        if self._is_all:
            return part
        return self.with_frozen(self._device.xp.take(part, self._places, axis=-1), frozen)

    def with_frozen(self, whole: Array, frozen: Array) -> Array:
        return whole if self._is_all else self._device.xp.where(self._where, whole, frozen)
