"""A random order of rows, in memory that does not grow with their number."""

import math
from collections.abc import Callable

import numpy as np

from ..backend import HOST, Array, Device

# NumPy shuffles this many rows in about a millisecond, and makes them a uniform permutation.
_FEW = 2**16
_ROUNDS = 4
# Entries that are computed at once: within a CPU's cache, and with few launches on a GPU.
_HOST_SPAN, _GPU_SPAN = 2**14, 2**22


def random_order(
    count: int, rng: np.random.Generator, device: Device
) -> Callable[[int, int], Array]:
    """A function that gives the entries `start:stop` of a permutation of `range(count)`.

    They are on `device`, and the same on every one.
    """
    if count <= _FEW:
        whole = device.send(rng.permutation(count))
        return lambda start, stop: whole[start:stop]

    # A Feistel network with random tables permutes the cells of a square that holds every row.
    side = math.isqrt(count - 1) + 1
    keys = rng.integers(side, size=(_ROUNDS, side))
    keys, exits, xp = device.send(keys), device.send(_exits(count, keys)), device.xp

    first, ready, span = 0, exits[:0], _HOST_SPAN if device.on_host else _GPU_SPAN

    def entries(start: int, stop: int) -> Array:
        nonlocal first, ready
        if not first <= start <= stop <= first + ready.shape[0]:
            with device.active():
                end = min(max(stop, start + span), count)
                cells = _permute(device, xp.arange(start, end, device=device.handle), keys)
                past = device.take(exits, xp.maximum(cells - count, 0))
                first, ready = start, xp.where(cells < count, cells, past)
        return ready[start - first : stop - first]

    return entries


def _exits(count: int, keys: Array) -> Array:
    """For each cell past the last row, the next row in its cycle, which keeps the order one-to-one.

    Those cells are few, so the host follows them, and the device never has to branch.
    """
    cells = np.append(np.arange(count, keys.shape[1] ** 2), 0)  # With the 0, it is never empty.
    exits = _permute(HOST, cells, keys)
    # A cycle may close without meeting a row. Then no row leads into it either.
    while (outside := np.flatnonzero((exits >= count) & (exits != cells))).size:
        exits[outside] = _permute(HOST, exits[outside], keys)
    return exits


def _permute(device: Device, cells: Array, keys: Array) -> Array:
    side = keys.shape[1]
    wrapped = device.xp.arange(2 * side, device=device.handle) % side  # Quicker than dividing.
    left = cells // side
    right = cells - left * side
    for i in range(_ROUNDS):
        left += device.take(keys[i, :], right)
        left, right = right, device.take(wrapped, left)
    return left * side + right
