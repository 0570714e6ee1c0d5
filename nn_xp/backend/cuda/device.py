"""CuPy: one launch for each kernel or product, on the current stream, and no hidden waits."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import cupy
import cupyx
import numpy as np

from ..device import Array, Cholesky, Device, GpuDevice, InPlaceDevice, Pair, to_numpy
from . import cublas, fusion
from .fetch import DOT, PEAK, SUM, fetch

# CuPy gives each sum along an axis one block of threads, which is slow past this many entries.
_BLOCK_ENTRIES = 2**13
_MOST_PINNED_BYTES = 2**20

_ROW_DOT = cupy.ReductionKernel("T x, T y", "T z", "x * y", "a + b", "z = a", "0", "nn_xp_row_dot")
_ONE_HOT = cupy.ElementwiseKernel(
    "L label, int64 classes", "T hot", "hot = (long long)label == i % classes", "nn_xp_one_hot"
)
_TAKE_OWN = cupy.ElementwiseKernel(
    "raw T stack, int64 row, int64 rows, int64 width, int64 each",
    "T value",
    "value = stack[(i / each * rows + row) * width + i % width]",
    "nn_xp_take_own",
)
_ADD_SCALED = cupy.ElementwiseKernel("T a, T f, T b", "T c", "c = a + f * b", "nn_xp_add_scaled")
_claimed: set[int] = set()


class CuPyDevice(GpuDevice, InPlaceDevice):
    widest = "float64"

    def __reduce__(self) -> tuple[object, ...]:
        return gpu_device, (self.handle.id, self.precision)

    @property
    def place(self) -> str:
        return f"cupy on cuda:{self.handle.id}"

    def claim(self) -> None:
        """Make this the process's own GPU, which then stays current after any work on it."""
        _claimed.add(self.handle.id)
        self.handle.use()

    @contextmanager
    def active(self) -> Iterator[None]:
        if self.handle.id in _claimed:  # Or a new thread would return to GPU 0, and open a context.
            self.handle.use()
        # CuPy allocates on the current device, wherever the operands are.
        with cupy.cuda.Device(self.handle.id), super().active():
            yield

    def synchronize(self) -> None:
        # Waiting for the whole device would spoil another thread's capture.
        cupy.cuda.get_current_stream(self.handle.id).synchronize()

    def has_room_for(self, size: int) -> bool:
        with self.active():
            pool = cupy.get_default_memory_pool()
            free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
            allowed = (pool.get_limit() or math.inf) - pool.used_bytes()
        return bool(size <= min(free, allowed) / 3)

    def move(self, array: Array) -> Array:
        if isinstance(array, cupy.ndarray) and array.data.device_id == self.handle.id:
            return array
        host = to_numpy(array)
        with self.active():
            # `cupy.asarray` would leave a page-locked copy, of up to twice the size, in a pool.
            moved = cupy.empty(host.shape, host.dtype.newbyteorder("="))
            moved.set(np.asarray(host, moved.dtype, order="C"))
            self.synchronize()  # From page-locked memory, it would read `array` later on.
        return moved

    def floats(self, array: Array, copy: bool = False) -> Array:
        if isinstance(array, np.ndarray):
            return self.move(array.astype(self.dtype, copy=False))
        if (array := self.move(array)).dtype == self.dtype and not copy:
            return array
        with self.active():
            return self.assign(self.empty(array.shape), array) if copy else array.astype(self.dtype)

    def send(self, values: Array) -> Array:
        if values.nbytes > _MOST_PINNED_BYTES:
            return self.constant(values)
        with self.active():  # This goes through a page-locked copy.
            return cupy.asarray(values, self.dtype if values.dtype.kind == "f" else None, "C")

    def matmul(self, a: Array, b: Array, out: Array = None) -> Array:
        return cublas.matmul(a, b, out)

    def assign(self, buffer: Array, values: Array) -> Array:
        """A plain copy needs no kernel, of which CuPy would compile one for each layout."""
        is_pair = type(values) is type(buffer) is cupy.ndarray and values is not buffer
        is_alike = is_pair and (values.shape, values.dtype) == (buffer.shape, buffer.dtype)
        if is_alike and values.flags.c_contiguous and buffer.flags.c_contiguous:
            buffer.data.copy_from_device_async(values.data, values.nbytes)
            return buffer
        return super().assign(buffer, values)

    def take_own(self, stack: Array, rows: Array) -> Array:
        out = cupy.empty((*rows.shape, stack.shape[-1]), stack.dtype)
        return _TAKE_OWN(stack, rows[..., None], *stack.shape[1:], out[0].size, out)

    def one_hot(self, labels: Array, classes: int) -> Array:
        out = cupy.empty((*labels.shape, classes), self.dtype)
        return _ONE_HOT(self.move(labels)[..., None], classes, out)

    def add_scaled(self, a: Array, factor: Array, b: Array) -> Array:
        return _ADD_SCALED(a, factor, b)

    def row_dot(self, a: Array, b: Array) -> Array:
        if a.ndim > 2 or a.shape[-1] <= _BLOCK_ENTRIES:
            return _ROW_DOT(a, b, axis=-1, keepdims=True)
        return self.matmul(a[..., None, :], b[..., None])[..., 0]

    def dot(self, a: Array, b: Array) -> float:
        return float(self.fetch(dots=[(a, b)])[0])

    def matrix_sum(self, a: Array) -> Array:
        if a.ndim > 2 and math.prod(a.shape[-2:]) > _BLOCK_ENTRIES:
            a = self.matmul(cupy.ones((1, a.shape[-2]), a.dtype), a)
        return super().matrix_sum(a)

    def fetch(
        self, sums: Sequence[Array] = (), dots: Sequence[Pair] = (), peaks: Sequence[Array] = ()
    ) -> list[Array]:
        def packed(a: Array) -> Array:
            is_packed = a.dtype == self.dtype and (a.strides[-1] == a.itemsize or a.shape[-1] == 1)
            return a if is_packed else self.floats(a, copy=True)

        jobs = [(SUM, flat := packed(a.reshape(*a.shape[:-2], -1)), flat) for a in sums]
        jobs += [(DOT, packed(a), packed(b)) for a, b in dots]
        jobs += [(PEAK, rows, rows) for rows in map(packed, peaks)]
        return fetch(self.precision, jobs)

    def all_finite(self, a: Array) -> bool:
        with self.active():  # A finite sum, which takes one wait, has only finite terms.
            return math.isfinite(float(a.sum())) or super().all_finite(a)

    def cholesky(self, matrix: Array, shift: Array, out: Array = None) -> Cholesky | None:
        with cupyx.errstate(linalg="raise"):
            found = super().cholesky(matrix, shift)
        return found and _Cholesky(self, found._lower)


class _Cholesky(Cholesky):
    def solve(self, vector: Array) -> Array:
        from cupyx.scipy.linalg import solve_triangular  # It is slow to import.

        upper = self._lower.T  # It is in Fortran order, which cuBLAS takes with no copy.
        return solve_triangular(upper, solve_triangular(upper, vector, "T"), overwrite_b=True)


@cache
def _widest_device(index: int) -> Device:
    return CuPyDevice(fusion.NAMESPACE, cupy.cuda.Device(index), "float64")


def gpu_device(index: int, precision: str = "float64") -> Device:
    return _widest_device(index).at(precision)
