"""The mostly empty columns of a wide sparse matrix, which stay sparse through the first layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...backend import HOST, Array, Device, is_array
from ...checks import unexpected
from ...tags import stored
from .numeric import FAR, SOFT_LIMIT, squeeze

# Up to this many columns are treated as dense ones, if they fill this share of the rows.
_DENSE_COLUMNS, _DENSE_SHARE = 256, 0.25


@stored("SparseBlock")
@dataclass(frozen=True, eq=False)
class SparseBlock:
    """Its columns are scaled but not centred, and a missing value counts as 0."""

    is_dense: Array  # For each of the table's numbers, whether it is left to the other encoders.
    column: Array  # Those of the block. The others were empty in training, and give no input.
    scale: Array

    @classmethod
    def fitted(
        cls, kind: str | None, numbers: Any, rows: Array, directions: Array
    ) -> "SparseBlock | None":
        """A number with a monotonic constraint in `directions` is left to the other encoders."""
        width = numbers.shape[1]
        if is_array(numbers) or width <= _DENSE_COLUMNS:
            return None
        if (count := np.count_nonzero(directions)) > _DENSE_COLUMNS:
            expected = f"at most {_DENSE_COLUMNS} constraints for a sparse matrix"
            raise unexpected("monotonic_cst", expected, f"{count:,}; make it dense")
        entries = numbers[rows].tocoo()
        sizes = np.abs(np.nan_to_num(entries.data.astype(np.float64), posinf=1.0, neginf=1.0))
        columns, sizes = entries.col[sizes > 0], sizes[sizes > 0]
        counts, is_dense = np.bincount(columns, minlength=width), np.zeros(width, bool)
        fullest = np.argsort(-counts, kind="stable")[:_DENSE_COLUMNS]
        is_dense[fullest] = counts[fullest] > _DENSE_SHARE * len(rows)
        is_dense |= directions != 0
        is_kept = ~is_dense & ((counts > 0) | (kind is None))
        if not is_kept.any():  # The block is never empty.
            is_kept[np.argmin(is_dense + abs(directions))] = True
        usual = np.exp(np.bincount(columns, np.log(sizes), width) / np.maximum(counts, 1))
        return cls(is_dense, np.flatnonzero(is_kept), np.where(counts > 0, usual, np.inf)[is_kept])

    def transform(self, device: Device, kind: str | None, numbers: Any) -> Any:
        """The block, of a CSR matrix or of a dense one, and in the same form."""
        if is_array(numbers):
            taken = device.xp.take(numbers, device.move(self.column), axis=1)
            return _scaled(device, kind, taken, self.scale)
        block = numbers[:, self.column].astype(np.float64)
        block.sum_duplicates()
        block.data = _scaled(HOST, kind, block.data, self.scale[block.indices])
        return block

    def slopes(self, device: Device, kind: str | None, block: Array) -> Array:
        """Those of a dense block that `transform` gave, along the user's values."""
        of_clip = (1 - (block / SOFT_LIMIT) ** 2).clip(0) ** 1.5 if kind == "robust" else 1.0
        return device.zeros(block.shape) + of_clip / (device.floats(self.scale) if kind else 1.0)


def _scaled(device: Device, kind: str | None, values: Array, scale: Array) -> Array:
    z = device.xp.where(device.xp.isnan(values), 0.0, values)
    if kind:
        z = device.xp.clip(device.xp.clip(z, -1e300, 1e300) / device.floats(scale), -FAR, FAR)
    return z / squeeze(device.xp, kind == "robust", z)
