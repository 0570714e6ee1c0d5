"""Read rows of arrays in some order, as a pass needs them."""

from typing import TYPE_CHECKING

import numpy as np

from ..backend import Array, Backend, SparseRows
from .base import Batch, LazyRows
from .shuffling import random_order

if TYPE_CHECKING:
    from .arrays import ArrayData


class Reader:
    """One walk over `data`, shuffled by `rng` if there is one. Results are on `backend`."""

    def __init__(
        self, data: "ArrayData", backend: Backend, rng: np.random.Generator | None = None
    ) -> None:
        self.data, self.backend, home = data, backend, data.home
        self._order = None if rng is None else random_order(data.count, rng, home)
        self._mean_weight = data.whole.mean_weight
        if isinstance(self._mean_weight, np.ndarray):
            self._mean_weight = home.floats(self._mean_weight[:, None, None])
        self.is_shuffled = rng is not None
        self.is_weighted = data.weights is not None or self._mean_weight != 1

    def rows(self, start: int, stop: int) -> Array | slice:
        """Which rows of the arrays come at these places in the order."""
        home, picks = self.data.home, self.data.picks
        if self._order is None:
            return slice(start, stop) if picks is None else picks[..., start:stop]
        if picks is None:
            return self._order(start, stop)
        with home.active():
            return home.xp.take(picks, self._order(start, stop), axis=-1)

    def numbers(self, rows: Array | slice) -> Array:
        """`rows` as an array, also where it is a slice."""
        if not isinstance(rows, slice):
            return rows
        with self.data.home.active():
            return self.data.home.xp.arange(rows.start, rows.stop, device=self.data.home.device)

    def batch(self, rows: Array | slice) -> Batch:
        if isinstance(self.data.x, SparseRows):
            inputs = self.data.x.picking(self.numbers(rows))
        else:
            inputs = self.backend.with_ones(self.x(rows))
        batch = Batch(inputs, self.targets(rows), self.weights(rows), self.offsets(rows))
        return self._with_slopes(batch, rows) if self.data.has_slopes else batch

    def _with_slopes(self, batch: Batch, rows: Array | slice) -> Batch:
        backend, own = self.backend, self.data.slope_weights
        slopes = backend.floats(self.read(self.data.slopes, rows))
        if isinstance(own, float):
            weight = backend.zeros(slopes.shape) + own
        else:
            weight = backend.floats(self.read(own, rows))
        weight = weight if batch.weight is None else weight * batch.weight[..., None]
        return batch._replace(slopes=slopes, slope_weight=weight)

    def x(self, rows: Array | slice) -> Array:
        """The inputs, as they are kept."""
        return self.read(self.data.x, rows)

    def targets(self, rows: Array | slice) -> Array:
        backend, data, y = self.backend, self.data, self.read(self.data.y, rows)
        if data.y.ndim == 1:
            return backend.one_hot(y, data.outputs)
        y = backend.floats(y)
        # The delta `a - y` is right only for rows that sum to 1, which rounded ones do not quite.
        return y / backend.row_sum(y) if data.cost.output == "softmax" else y

    def weights(self, rows: Array | slice) -> Array:
        data = self.data
        if not self.is_weighted:
            return None
        if data.weights is None:  # Another part of the whole has weights.
            return self.backend.zeros((*self.numbers(rows).shape, 1)) + 1 / self._mean_weight
        with data.home.active():
            weights = data.home.floats(self.read(data.weights, rows))
            weights = weights[..., None] if data.weights.ndim == 1 else weights
            weights = weights / self._mean_weight
        return self.backend.floats(weights)

    def offsets(self, rows: Array | slice) -> Array:
        home, offsets = self.data.home, self.data.offsets
        if offsets is None:
            return None
        if offsets.ndim == 2:
            return self.backend.floats(self.read(offsets, rows))
        with home.active():
            return self.backend.floats(home.take_own(offsets, rows))

    def read(self, array: Array, rows: Array | slice) -> Array:
        home = self.data.home
        if isinstance(rows, slice) and not isinstance(array, LazyRows):
            return array[rows, ...]
        with home.active():
            if not isinstance(rows, slice) and rows.ndim == 2:
                flat = self.read(array, home.xp.reshape(rows, (-1,)))
                return home.xp.reshape(flat, (*rows.shape, *flat.shape[1:]))
            return array.read(rows) if isinstance(array, LazyRows) else home.take(array, rows)
