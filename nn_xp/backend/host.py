"""NumPy, with the detours that its overheads call for."""

import math
import operator
from collections.abc import Hashable, Sequence
from functools import cache, cached_property, partial, reduce
from types import SimpleNamespace

import numpy as np

from .device import Array, Cholesky, Device, InPlaceDevice, Pair, Shape, to_numpy
from .engine import Engine, Kernel, write_back
from .lapack import LapackCholesky, lapack
from .sparse import SparseRows

CACHE_LINE = 64  # In bytes.
_SMALL = 4096  # Up to this many entries, the number of calls matters more than their speed.
# Entries per tile, such that a chain's operands and temporaries stay in the L2 cache.
_TILE = 2**15
_LONGEST_DOT = 10_000  # A longer one wakes BLAS's threads, which then spin beside the native ones.
_LEAST_BAND, _MOST_BANDS = 64, 16
_identity = cache(np.identity)


def _maximum(a: Array, b: Array) -> Array:
    # Against a scalar, NumPy's `clip` is vectorised and its `maximum` is not.
    if type(b) is float and getattr(a, "size", 0) > _SMALL:
        return a.clip(b, np.inf)
    return np.maximum(a, b)


def _minimum(a: Array, b: Array) -> Array:
    if type(b) is float and getattr(a, "size", 0) > _SMALL:
        return a.clip(-np.inf, b)
    return np.minimum(a, b)


_KERNEL_NAMESPACE = SimpleNamespace(
    **vars(np) | {"maximum": _maximum, "minimum": _minimum, "astype": np.ndarray.astype}
)


def _in_tiles(function: Kernel, *arguments: Array) -> tuple[Array, ...]:
    """Run a kernel's function over cache-sized tiles, if its arrays are large."""
    first = arguments[0]
    if first.size <= 2 * _TILE or first.strides[-1] != first.itemsize:
        return write_back(function, *arguments)
    rows = max(1, _TILE * len(first) // first.size)
    # The other arguments are broadcast.
    is_cut = [getattr(a, "ndim", 0) == first.ndim and len(a) == len(first) for a in arguments]
    for start in range(0, len(first), rows):
        tile = slice(start, start + rows) if rows > 1 else start
        tiles = [a[tile] if is_cut[i] else a for i, a in enumerate(arguments)]
        written = _in_tiles(function, *tiles)
    return arguments[: len(written)]


class NumPyDevice(InPlaceDevice):
    place = "numpy on cpu"
    widest = "float64"

    def move(self, array: Array) -> Array:
        return array if type(array) is np.ndarray else to_numpy(array)

    def floats(self, array: Array, copy: bool = False) -> Array:
        array = self.move(array)
        return array.astype(self.dtype, "C") if copy else np.asarray(array, self.dtype)

    def with_ones(self, a: Array, out: Array = None) -> Array:
        if out is None and type(a) is np.ndarray and a.shape[:-1] == (1,):  # One call, not four.
            return np.concatenate((self._one, a), 1, dtype=self.dtype)
        return super().with_ones(a, out) if out is None else out

    @cached_property
    def _one(self) -> Array:
        return np.ones((1, 1), self.dtype)

    def matmul(self, a: Array, b: Array, out: Array = None) -> Array:
        # A call of `dot` takes half as long, but it serves fewer cases.
        is_simple = a.ndim == b.ndim == 2 and a.dtype is b.dtype
        if a.size <= _SMALL and is_simple and (out is None or out.flags.c_contiguous):
            return a.dot(b, out)
        return np.matmul(a, b, out)

    def take(self, array: Array, rows: Array) -> Array:
        # `take` is the faster, but first copies the whole of an array that is not in C order.
        return array.take(rows, 0) if array.flags.c_contiguous else array[rows]

    def one_hot(self, labels: Array, classes: int) -> Array:
        labels = self.move(labels)
        if labels.dtype.kind == "i" and (labels.size + classes) * classes <= _SMALL:
            return _identity(classes, self.dtype).take(labels, 0)
        transposed = labels[..., None, :] == np.arange(classes)[:, None]
        return transposed.astype(self.dtype).mT

    def row_max(self, a: Array) -> Array:
        return np.maximum.reduce(a, -1, keepdims=True)

    def row_sum(self, a: Array) -> Array:
        return np.add.reduce(a, -1, keepdims=True)

    def row_dot(self, a: Array, b: Array) -> Array:
        if a.shape[-1] <= _LONGEST_DOT:
            return np.vecdot(a, b)[..., None]
        cut = a.shape[-1] % _LONGEST_DOT
        blocks = (v[..., cut:].reshape(*v.shape[:-1], -1, _LONGEST_DOT) for v in (a, b))
        return self.row_sum(np.vecdot(*blocks)) + self.row_dot(a[..., :cut], b[..., :cut])

    def matrix_sum(self, a: Array) -> Array:
        return np.add.reduce(a, (-2, -1))

    def peak(self, a: Array) -> Array:
        if a.ndim == 1 and a.size <= self.block_size:  # `argmax` takes a third of `max`'s time.
            return (sizes := abs(a))[sizes.argmax()]
        return np.maximum(np.maximum.reduce(a, -1), -np.minimum.reduce(a, -1))

    def extremes(self, a: Array) -> tuple[float, float]:
        return float(np.minimum.reduce(a, None)), float(np.maximum.reduce(a, None))

    def all_finite(self, a: Array) -> bool:
        if a.size <= _SMALL and math.isfinite(np.vdot(a, a)):  # One call, for a few rows.
            return True
        if a.size <= self.block_size:
            return bool(np.logical_and.reduce(np.isfinite(a), None))
        return super().all_finite(a)

    def add_grams(self, total: Array, pairs: Sequence[Pair]) -> Array:
        # Bands of rows stay in the cache, and start at the diagonal. OpenBLAS has its quick kernel
        # for small products only if the second factor is not transposed.
        rows = max(_LEAST_BAND, len(total) // _MOST_BANDS)
        pairs = [(a, np.ascontiguousarray(b.T)) for a, b in pairs]
        for i in range(0, len(total), rows):
            products = (a[i : i + rows] @ b[:, i:] for a, b in pairs)
            total[i : i + rows, i:] += reduce(operator.imul, products)
        return total

    def cholesky(self, matrix: Array, shift: Array, out: Array = None) -> Cholesky | None:
        if not (library := lapack(self.precision)):
            return super().cholesky(matrix, shift)
        upper = self.assign(self.empty(matrix.shape) if out is None else out, matrix)
        diagonal = upper.reshape(-1)[:: len(upper) + 1]
        diagonal += shift
        is_definite = library.factor(upper.T) and self.all_finite(diagonal)
        return LapackCholesky(self, upper.T, library) if is_definite else None


class NumPyEngine(Engine):
    def buffer(self, shape: Shape, narrow: bool = False, dtype: str | None = None) -> Array:
        if narrow:  # Stored by columns, so that a softmax runs along the fast axis.
            return np.empty((*shape[:-2], shape[-1], shape[-2]), self.device.dtype).mT
        return np.empty(shape, dtype or self.device.dtype)

    def sparse_matmul(self, a: SparseRows, b: Array, out: Array = None) -> Array:
        if a.per_row and a.numbers.ndim == 1 and not a.is_transposed:
            # Those of a hat basis. BLAS takes less time over their zeros than NumPy does to gather.
            columns, values = (v.reshape(-1, a.per_row)[a.numbers] for v in (a.columns, a.values))
            dense = self.device.zeros(a.shape)
            dense[np.arange(len(dense))[:, None], columns] = values
            return self.matmul(dense, b, out)

        from scipy.sparse import csr_array

        stored = csr_array((a.values, a.columns, a.starts), (len(a.starts) - 1, a.width))
        out = self.buffer(a.product_shape(b)) if out is None else out
        for member in np.ndindex(out.shape[:-2]):
            rows = stored[a.numbers[member[: a.numbers.ndim - 1]]]
            out[member] = (rows.T if a.is_transposed else rows) @ b[member[: b.ndim - 2]]
        return out

    def gather(self, matrix: Array, rows: Array, out: Array) -> Array:
        return self.device.assign(out, matrix.take(rows, -2))

    def sum_ranges(self, column: Array, ends: Array, out: Array) -> Array:
        return np.add.reduceat(column, ends[:-1], -2, out=out)

    def fuse(self, function: Kernel, *constants: Hashable) -> Kernel:
        return partial(_in_tiles, self.unfused(function, *constants))

    def unfused(self, function: Kernel, *constants: Hashable) -> Kernel:
        return partial(function, _KERNEL_NAMESPACE, *constants)


HOST: Device = NumPyDevice(np, "cpu", "float64")
