"""Sparse inputs, which only the first layer's two products ever read."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from .device import Array, Device, Shape


class SparseRows(NamedTuple):
    """Some rows of `[1, x]`, whose entries are stored row by row, the ones too."""

    starts: Array  # Where each stored row's entries start, and where the last one's end.
    columns: Array
    values: Array
    width: int
    numbers: Array  # The stored rows that it has: (rows,) or (members, rows).
    is_transposed: bool = False
    per_row: int = 0  # The entries of a stored row, if all have as many.

    @classmethod
    def of_matrices(
        cls, columns: Array, values: Array, width: int, constant: Callable[[Array], Array]
    ) -> Self:
        """From two `(rows, entries)` matrices. `constant` puts a NumPy array where they are."""
        count, per_row = columns.shape
        starts = constant(np.arange(0, (count + 1) * per_row, per_row))
        flat = columns.reshape(-1), values.reshape(-1)
        return cls(starts, *flat, width, constant(np.arange(count)), per_row=per_row)

    @classmethod
    def of(cls, x: Any, device: Device) -> Self:
        """`[1, x]` on `device`, for a CSR matrix of SciPy's."""
        x = x if x.has_sorted_indices else x.sorted_indices()  # A GPU searches each row.
        count, firsts = x.shape[0], x.indptr[:-1]
        starts = x.indptr.astype(np.int64) + np.arange(count + 1)
        columns = np.insert(x.indices.astype(np.int64) + 1, firsts, 0)
        values = device.floats(np.insert(x.data, firsts, 1))
        numbers = device.move(np.arange(count))
        return cls(device.move(starts), device.move(columns), values, 1 + x.shape[1], numbers)

    @property
    def shape(self) -> Shape:
        *members, rows = self.numbers.shape
        return (*members, self.width, rows) if self.is_transposed else (*members, rows, self.width)

    @property
    def mT(self) -> Self:
        return self._replace(is_transposed=not self.is_transposed)

    def picking(self, numbers: Array) -> Self:
        return self._replace(numbers=numbers)

    def product_shape(self, right: Array) -> Shape:
        members = np.broadcast_shapes(self.shape[:-2], right.shape[:-2])
        return (*members, self.shape[-2], right.shape[-1])
