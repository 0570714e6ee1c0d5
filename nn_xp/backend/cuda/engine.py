"""The eager engine for CuPy: one launch for each operation."""

from collections.abc import Hashable
from functools import partial

import cupy
import numpy as np

from ..device import Array, Shape
from ..engine import Engine, Kernel, are_built_in, write_back
from ..sparse import SparseRows
from . import fusion, sparse

# Tensor cores want each row of a matrix to start on a multiple of this.
_ROW_BYTES = 16

_SUM_RANGES = cupy.ElementwiseKernel(
    "raw T column, raw int64 ends",
    "T total",
    """
    ptrdiff_t ranges = ends.size() - 1, range = i % ranges, first = i / ranges * ends[ranges];
    total = 0;
    for (ptrdiff_t row = ends[range]; row < ends[range + 1]; ++row) total += column[first + row];
    """,
    "nn_xp_sum_ranges",
)


class CuPyEngine(Engine):
    def aligned_buffer(self, shape: Shape, dtype: str | None = None) -> Array:
        """A buffer whose rows are spaced for tensor cores."""
        unit = _ROW_BYTES // np.dtype(dtype or self.device.dtype).itemsize
        if len(shape) < 2 or shape[-1] == 1:
            return self._allocate(shape, dtype)
        return self._allocate((*shape[:-1], -(-shape[-1] // unit) * unit), dtype)[..., : shape[-1]]

    def _allocate(self, shape: Shape, dtype: str | None) -> Array:
        return self.device.empty(shape, dtype)

    def padded_buffer(self, shape: Shape) -> tuple[Array, Array]:
        padded = self.aligned_buffer((*shape[:-1], 1 + shape[-1]))
        padded[..., 0] = 1
        return padded, padded[..., 1:]

    def sparse_matmul(self, a: SparseRows, b: Array, out: Array = None) -> Array:
        return sparse.matmul(a, b, out)

    def gather(self, matrix: Array, rows: Array, out: Array) -> Array:
        if out is not None and out.ndim == matrix.ndim + rows.ndim:  # `take` does not broadcast.
            matrix = cupy.broadcast_to(matrix, (len(out), *matrix.shape))
        return cupy.take(matrix, rows, axis=matrix.ndim - 2, out=out)

    def sum_ranges(self, column: Array, ends: Array, out: Array) -> Array:
        out = self.buffer((*column.shape[:-2], len(ends) - 1, 1)) if out is None else out
        return _SUM_RANGES(column, ends, out)

    def fuse(self, function: Kernel, *constants: Hashable) -> Kernel:
        if are_built_in(constants):
            return fusion.fuse(function, *constants)
        # Fusing would freeze the numbers that a user's function reads.
        return partial(write_back, self.unfused(function, *constants))
