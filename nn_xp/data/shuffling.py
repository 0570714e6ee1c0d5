"""A random order of rows, in memory that does not grow with their number."""

import math
from collections.abc import Callable

import numpy as np

from ..backend import Array

_SPAN = 2**16
_ROUNDS = 4


def random_order(count: int, rng: np.random.Generator) -> Callable[[int, int], Array]:
    """A function that gives the entries `start:stop` of a permutation of `range(count)`."""
    if count <= _SPAN:
        whole = rng.permutation(count)
        return lambda start, stop: whole[start:stop]

    # A Feistel network with random tables permutes the cells of a square that holds every row.
    side = math.isqrt(count - 1) + 1
    tables = rng.integers(side, size=(_ROUNDS, side))

    def permute(cells: Array) -> Array:
        left, right = np.divmod(cells, side)
        for table in tables:
            left += table[right]
            left -= side * (left >= side)
            left, right = right, left
        cells = left * side + right
        outside = np.flatnonzero(cells >= count)
        if outside.size:  # Following a cell's cycle until it is a row again keeps it one-to-one.
            cells[outside] = permute(cells[outside])
        return cells

    first, ready = 0, np.arange(0)

    def entries(start: int, stop: int) -> Array:
        nonlocal first, ready
        if not first <= start <= stop <= first + ready.size:
            first, ready = start, permute(np.arange(start, min(max(stop, start + _SPAN), count)))
        return ready[start - first : stop - first]

    return entries
