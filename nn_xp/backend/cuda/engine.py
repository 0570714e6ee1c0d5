"""The eager engine for CuPy: one launch for each operation."""

from collections.abc import Hashable
from functools import partial

import cupy
import numpy as np

from ..device import Array, Shape
from ..engine import Engine, Kernel, are_built_in, write_back
from ..sparse import SparseRows
from . import fusion
from .cublas import VECTOR_BYTES
from .fused import FusedKernel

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
    def aligned(self, count: int, dtype: str | None = None) -> int:
        """This many entries, rounded up to whole vectors."""
        unit = VECTOR_BYTES // np.dtype(dtype or self.device.dtype).itemsize
        return -(-count // unit) * unit

    def aligned_buffer(self, shape: Shape, dtype: str | None = None) -> Array:
        """A buffer whose rows are spaced for tensor cores."""
        if len(shape) < 2 or shape[-1] == 1:
            return self.device.empty(shape, dtype)
        whole = self.device.empty((*shape[:-1], self.aligned(shape[-1], dtype)), dtype)
        return whole[..., : shape[-1]]

    def padded_buffer(self, shape: Shape) -> tuple[Array, Array]:
        padded = self.aligned_buffer((*shape[:-1], 1 + shape[-1]))
        padded[..., 0] = 1
        return padded, padded[..., 1:]

    def sparse_matmul(self, a: SparseRows, b: Array, out: Array = None) -> Array:
        from .recorder import GraphEngine

        out = self.buffer(a.product_shape(b)) if out is None else out
        engine = GraphEngine(self.device, takes_any_array=True)
        operations = engine.operations_of(partial(engine.sparse_matmul, a, b, out), ())
        FusedKernel([operations], self.device.precision)()
        return out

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
