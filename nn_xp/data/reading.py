"""Read rows of arrays in some order, as a pass needs them."""

from typing import TYPE_CHECKING

import numpy as np

from ..backend import Array, Device, SparseRows
from .base import Batch, LazyRows
from .shuffling import random_order

if TYPE_CHECKING:
    from .arrays import ArrayData


class Reader:
    """One walk over `data`, shuffled by `rng` if there is one. Results are on `device`."""

    def __init__(
        self, data: "ArrayData", device: Device, rng: np.random.Generator | None = None
    ) -> None:
        self.data, self.device = data, device
        self._order = None if rng is None else random_order(data.count, rng, data.device)
        self._mean_weight = data.whole.mean_weight
        if isinstance(self._mean_weight, np.ndarray):
            self._mean_weight = data.device.send(self._mean_weight[:, None, None])
        self.is_shuffled = rng is not None
        self.is_weighted = data.weights is not None or self._mean_weight != 1

    def rows(self, start: int, stop: int) -> Array | slice:
        """Which rows of the arrays come at these places in the order."""
        device, picks = self.data.device, self.data.picks
        if self._order is None:
            return slice(start, stop) if picks is None else picks[..., start:stop]
        if picks is None:
            return self._order(start, stop)
        with device.active():
            return device.xp.take(picks, self._order(start, stop), axis=-1)

    def numbers(self, rows: Array | slice) -> Array:
        """`rows` as an array, also where it is a slice."""
        if not isinstance(rows, slice):
            return rows
        with self.data.device.active():
            return self.data.device.xp.arange(rows.start, rows.stop, device=self.data.device.handle)

    def batch(self, rows: Array | slice) -> Batch:
        if isinstance(self.data.x, SparseRows):
            x = self.data.x.picking(self.numbers(rows))
        else:
            x = self.device.move(self.x(rows))
        weight = self.weights(rows)
        slopes = self.slopes(rows, weight) if self.data.has_slopes else ()
        return Batch(x, self.targets(rows), weight, self.offsets(rows), *slopes)

    def slopes(self, rows: Array | slice, of_rows: Array) -> list[Array]:
        """The derivative targets and their weights, given the rows' own weights."""
        device, own = self.device, self.data.slope_weights
        slopes = device.floats(self.read(self.data.slopes, rows))
        if isinstance(own, float):
            weight = device.zeros(slopes.shape) + own
        else:
            weight = device.floats(self.read(own, rows))
        weight = weight if of_rows is None else weight * of_rows[..., None]
        return [device.xp.reshape(a, (*a.shape[:-2], -1)) for a in (slopes, weight)]

    def x(self, rows: Array | slice) -> Array:
        """The inputs, as they are kept."""
        return self.read(self.data.x, rows)

    def targets(self, rows: Array | slice) -> Array:
        device, data, y = self.device, self.data, self.read(self.data.y, rows)
        if data.y.ndim == 1:
            return device.one_hot(y, data.outputs)
        y = device.floats(y)
        # The delta `a - y` is right only for rows that sum to 1, which rounded ones do not quite.
        return y / device.row_sum(y) if data.cost.output == "softmax" else y

    def weights(self, rows: Array | slice) -> Array:
        data = self.data
        if not self.is_weighted:
            return None
        if data.weights is None:  # Another part of the whole has weights.
            return self.device.zeros((*self.numbers(rows).shape, 1)) + 1 / self._mean_weight
        with data.device.active():
            weights = data.device.floats(self.read(data.weights, rows))
            weights = weights[..., None] if data.weights.ndim == 1 else weights
            weights = weights / self._mean_weight
        return self.device.floats(weights)

    def offsets(self, rows: Array | slice) -> Array:
        device, offsets = self.data.device, self.data.offsets
        if offsets is None:
            return None
        if offsets.ndim == 2:
            return self.device.floats(self.read(offsets, rows))
        with device.active():
            return self.device.floats(device.take_own(offsets, rows))

    def read(self, array: Array, rows: Array | slice) -> Array:
        device = self.data.device
        if type(rows) is slice and (type(array) is np.ndarray or not isinstance(array, LazyRows)):
            return array[rows, ...]
        with device.active():
            if not isinstance(rows, slice) and rows.ndim == 2:
                flat = self.read(array, device.xp.reshape(rows, (-1,)))
                return device.xp.reshape(flat, (*rows.shape, *flat.shape[1:]))
            return array.read(rows) if isinstance(array, LazyRows) else device.take(array, rows)
