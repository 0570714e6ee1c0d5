"""Devices: where arrays are, and what the mathematics asks of their library.

This is in the standard's terms alone. NumPy and CuPy override it to work in place, so `out` is
always a hint, and callers use the value returned.
"""

import math
import operator
import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property, reduce
from typing import Any, TypeAlias

import array_api_compat as compat
import numpy as np

Array: TypeAlias = Any
Namespace: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Pair: TypeAlias = tuple[Array, Array]

_NUMPY_FLOATS = (".float16", ".float32", ".float64")


def to_numpy(array: Array) -> Array:
    """The values of any library's array on the host. It may share memory with `array`.

    Float types that NumPy lacks, such as bfloat16, become float32.
    """
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    if compat.is_cupy_array(array):
        return array.get()
    # DLPack fails for older PyTorch, for a GPU that is not current, and for those types.
    if compat.is_torch_array(array):
        is_odd = array.is_floating_point() and not str(array.dtype).endswith(_NUMPY_FLOATS)
        return (array.cpu().float() if is_odd else array).numpy(force=True)
    if compat.is_jax_array(array):
        host = np.asarray(array)
        return host if host.dtype.isbuiltin == 1 else host.astype(np.float32)
    return np.from_dlpack(array, device="cpu")


def precision_of(array: Array) -> str | None:
    """The float type that work on `array` needs, or None for integers, which suit either."""
    dtype = array.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiub":
        is_float, bits = dtype.kind == "f", 8 * dtype.itemsize
    else:
        xp = compat.array_namespace(array)
        is_float = xp.isdtype(dtype, "real floating")
        bits = xp.finfo(dtype).bits if is_float else 0
    return None if not is_float else "float64" if bits > 32 else "float32"


def row_blocks(array: Array, rows: int) -> Iterable[Array]:
    """The array, this many rows at a time."""
    count = array.shape[0]
    if 0 < count <= rows:
        return (array,)
    # The standard does not allow a slice to reach past the end.
    return (array[start : min(start + rows, count), ...] for start in range(0, count, rows))


@cache
def _physical_memory() -> float:
    """In bytes. Windows has no `sysconf`, and itself refuses an allocation that it cannot back."""
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Device:
    """A namespace, a device and a float type."""

    in_place = False
    on_host = True
    # Entries in the activations of one chunk of rows, and in one gather of rows.
    chunk_size = 2**19
    block_size = 2**17

    def __init__(self, xp: Namespace, handle: Any, precision: str) -> None:
        self.xp = xp
        self.handle = handle
        self.precision = precision
        self.dtype = getattr(xp, precision)
        self.eps = float(np.finfo(precision).eps)
        self.tiny = float(np.finfo(precision).tiny)
        self._siblings = {precision: self}

    def __reduce__(self) -> tuple[object, ...]:
        from .lookup import device_like

        # Its namespace is a module, which does not pickle. Its arrays do.
        return device_like, (self.zeros((0,)), self.precision)

    @property
    def place(self) -> str:
        """The library and device. Arrays can be combined if their places are equal."""
        return f"{self.xp.__name__.removeprefix('array_api_compat.')} on {self.handle}"

    @property
    def widest(self) -> str:
        """The widest float type that the device has."""
        types = self.xp.__array_namespace_info__().dtypes(device=self.handle)
        return "float64" if "float64" in types else "float32"

    def at(self, precision: str) -> "Device":
        """The same place with another float type."""
        if precision not in self._siblings:
            sibling = type(self)(self.xp, self.handle, precision)
            sibling._siblings = self._siblings
            self._siblings[precision] = sibling
        return self._siblings[precision]

    def active(self) -> AbstractContextManager[Any]:
        """The context for all work. Callers test for overflow, so it is not warned of."""
        return np.errstate(all="ignore")

    def synchronize(self) -> None:
        """Wait until the device has finished the work that it was given."""

    def has_room_for(self, size: int) -> bool:
        """Whether this many bytes are sure to take only a part of a GPU's free memory."""
        return False

    def move(self, array: Array) -> Array:
        """`array` on this device, with its own element type."""
        if compat.array_namespace(array) is self.xp:
            return compat.to_device(array, self.handle)
        return self.xp.asarray(np.array(to_numpy(array)), device=self.handle)

    def floats(self, array: Array, copy: bool = False) -> Array:
        """`array` on this device, in this float type."""
        if isinstance(array, np.ndarray):
            array = array.astype(self.precision, copy=False)
        return self.xp.astype(self.move(array), self.dtype, copy=copy)

    def zeros(self, shape: Shape) -> Array:
        return self.xp.zeros(shape, dtype=self.dtype, device=self.handle)

    def eye(self, rows: int, columns: int, offset: int = 0) -> Array:
        return self.xp.eye(rows, columns, k=offset, dtype=self.dtype, device=self.handle)

    def constant(self, values: Array) -> Array:
        """A NumPy array for kernels to read: floats in this float type, integers as they are."""
        return self.floats(values) if values.dtype.kind == "f" else self.move(values)

    def send(self, values: Array) -> Array:
        """The same for work that is queued next. A GPU is not waited for."""
        return self.constant(values)

    def rows_per_chunk(self, entries_per_row: int) -> int:
        """How many rows to work on at once: bounded memory, yet enough for efficient products."""
        efficient = min(512, 16 * self.chunk_size // entries_per_row) if self.on_host else 1
        return max(1, self.chunk_size // entries_per_row, efficient)

    def empty(self, shape: Shape, dtype: str | None = None) -> Array:
        """Room for a result, or None where arrays cannot be written to."""
        return None

    def require_room(self, name: str, shape: Shape, advice: str) -> None:
        """If a result cannot fit, raise a `MemoryError` with its size at once."""
        size = math.prod(shape) * np.dtype(self.precision).itemsize
        # Without a buffer, the result's parts are held beside it.
        if self.on_host and size * (1 if self.in_place else 2) > _physical_memory():
            raise MemoryError(
                f"{name} of shape {tuple(shape)} takes {size / 1e9:,.1f} GB, too much for this "
                f"machine's {_physical_memory() / 1e9:,.1f} GB. {advice}"
            )
        if not (self.on_host or self.in_place):  # A GPU's allocator refuses with the size.
            self.xp.empty(shape, dtype=self.dtype, device=self.handle)

    def with_ones(self, a: Array, out: Array = None) -> Array:
        """`[1, a]`. `out` is the padded buffer that `a` is part of, if there is one."""
        ones = self.xp.ones((*a.shape[:-1], 1), dtype=self.dtype, device=self.handle)
        return self.xp.concat([ones, self.floats(a)], axis=-1)

    def matmul(self, a: Array, b: Array, out: Array = None) -> Array:
        return a @ b

    def assign(self, buffer: Array, values: Array) -> Array:
        """`values`, in this buffer if it can be written to."""
        return values

    def matrix(self, flat: Array, start: int, rows: int, columns: int) -> Array:
        """Entries of a flat vector as a matrix. Where arrays can be written to, it is a view."""
        part = flat[..., start : start + rows * columns]
        return self.xp.reshape(part, (*flat.shape[:-1], rows, columns))

    def flatten(self, blocks: Sequence[Array], out: Array = None) -> Array:
        """The blocks as one vector. `out` is the buffer that they are part of, if there is one."""
        if out is not None:
            return out
        flat = [self.xp.reshape(block, (*block.shape[:-2], -1)) for block in blocks]
        return self.xp.concat(flat, axis=-1)

    def take(self, array: Array, rows: Array) -> Array:
        return self.xp.take(array, rows, axis=0)

    def take_own(self, stack: Array, rows: Array) -> Array:
        """For each member, its own `(members, count)` rows of its own matrix."""
        return self.xp.take_along_axis(stack, rows[..., None], axis=1)

    def one_hot(self, labels: Array, classes: int) -> Array:
        names = self.xp.arange(classes, device=self.handle)
        labels = self.xp.astype(self.move(labels), names.dtype, copy=False)
        return self.xp.astype(labels[..., None] == names, self.dtype)

    def add_scaled(self, a: Array, factor: Array, b: Array) -> Array:
        """`a + factor * b`, for `a` and `b` of one shape."""
        scaled = factor * b
        scaled += a
        return scaled

    def row_max(self, a: Array) -> Array:
        return self.xp.max(a, axis=-1, keepdims=True)

    def row_sum(self, a: Array) -> Array:
        return self.xp.sum(a, axis=-1, keepdims=True)

    def row_dot(self, a: Array, b: Array) -> Array:
        return self.row_sum(a * b)

    def dot(self, a: Array, b: Array) -> float:
        return float(a @ b)

    def matrix_sum(self, a: Array) -> Array:
        return self.xp.sum(a, axis=(-2, -1))

    def peak(self, a: Array) -> Array:
        """The largest size along the last axis. NaN counts as the largest."""
        return self.xp.max(abs(a), axis=-1)

    def fetch(
        self, sums: Sequence[Array] = (), dots: Sequence[Pair] = (), peaks: Sequence[Array] = ()
    ) -> list[Array]:
        """On the host, each `matrix_sum`, `row_dot` and `peak` in turn, for one wait on a GPU.

        The arrays are in this float type, and each result is a number or a vector.
        """
        found = [*map(self.matrix_sum, sums), *[self.row_dot(a, b)[..., 0] for a, b in dots]]
        found += map(self.peak, peaks)
        return found if self.xp is np else list(map(to_numpy, found))

    def extremes(self, a: Array) -> tuple[float, float]:
        return float(self.xp.min(a)), float(self.xp.max(a))

    def all_finite(self, a: Array) -> bool:
        """Decided from the extremes, which needs no temporary of the array's size."""
        return all(map(math.isfinite, self.extremes(a)))

    def add_grams(self, total: Array, pairs: Sequence[Pair]) -> Array:
        """`total` plus the entrywise product of each `a @ b.T`, towards a symmetric sum.

        NumPy fills only the upper triangle, which is all that its `linalg` reads of the transpose.
        """
        total += reduce(operator.imul, (self.matmul(a, b.mT) for a, b in pairs))
        return total

    def cholesky(self, matrix: Array, shift: Array, out: Array = None) -> "Cholesky | None":
        """Of a symmetric matrix, or one from `add_grams`, with `shift` added to its diagonal.

        It is None unless that is positive definite. `out` is a buffer for it.
        """
        xp = self.xp
        try:
            lower = xp.linalg.cholesky((matrix + shift * self.eye(*matrix.shape)).mT)
        except (np.linalg.LinAlgError, getattr(xp.linalg, "LinAlgError", ArithmeticError)):
            return None
        return Cholesky(self, lower) if self.all_finite(xp.linalg.diagonal(lower)) else None


class Cholesky:
    """The factor `L` of a matrix `L @ L.T`."""

    def __init__(self, device: Device, lower: Array) -> None:
        self._device, self._lower = device, lower
        self.diagonal = device.xp.linalg.diagonal(lower)

    def solve(self, vector: Array) -> Array:
        """The matrix's inverse times `vector`. The standard has no triangular solver."""
        matmul = self._device.matmul
        return matmul(self.inverse.mT, matmul(self.inverse, vector[:, None]))[:, 0]

    @cached_property
    def inverse(self) -> Array:
        """Of `L`."""
        return self._inverted(self._lower)

    @property
    def inverse_diagonal(self) -> Array:
        """The diagonal of the matrix's inverse."""
        return self._device.xp.sum(self.inverse * self.inverse, axis=0)

    def _inverted(self, lower: Array) -> Array:
        """By halves, which takes a third of the time of `inv`."""
        device, xp, half = self._device, self._device.xp, lower.shape[0] // 2
        if half < (48 if device.on_host else 256):
            return xp.linalg.inv(lower)
        top, bottom = self._inverted(lower[:half, :half]), self._inverted(lower[half:, half:])
        corner = -device.matmul(bottom, device.matmul(lower[half:, :half], top))
        top = xp.concat([top, device.zeros(corner.mT.shape)], axis=1)
        return xp.concat([top, xp.concat([corner, bottom], axis=1)])


class GpuDevice(Device):
    """Any library on an accelerator, where each call must be given much work."""

    on_host = False
    chunk_size = 2**27
    block_size = 2**25


class InPlaceDevice(Device):
    """What NumPy and CuPy share: buffers, and views that can be written through."""

    in_place = True

    def empty(self, shape: Shape, dtype: str | None = None) -> Array:
        return self.xp.empty(shape, dtype=dtype or self.dtype)

    def with_ones(self, a: Array, out: Array = None) -> Array:
        if out is None:
            out = self.empty((*a.shape[:-1], 1 + a.shape[-1]))
            out[..., 0], out[..., 1:] = 1, self.move(a)
        return out

    def assign(self, buffer: Array, values: Array) -> Array:
        if buffer is None:
            return values
        if values is not buffer:
            buffer[...] = values
        return buffer

    def matrix(self, flat: Array, start: int, rows: int, columns: int) -> Array:
        if flat.ndim == 1:
            return flat[start : start + rows * columns].reshape(rows, columns)
        return flat[:, start : start + rows * columns].reshape(len(flat), rows, columns)
