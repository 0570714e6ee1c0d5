"""CuPy: one launch for each kernel or product, and no hidden waits."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import array_api_compat.cupy as xp
import cupy
import cupyx

from ..base import Array, InPlaceBackend, Kernel, are_built_in, to_numpy, write_back
from .cublas import stacked_matmul


class CuPyBackend(InPlaceBackend):
    on_host = False
    widest = "float64"
    chunk_size = 2**27
    block_size = 2**25
    block_steps = 1024
    slow_subnormals = False

    @property
    def place(self) -> str:
        return f"cupy on cuda:{self.device.id}"

    @contextmanager
    def active(self) -> Iterator[None]:
        # CuPy allocates on the current device, wherever the operands are.
        with cupy.cuda.Device(self.device.id), super().active():
            yield

    def synchronize(self) -> None:
        self.device.synchronize()

    def move(self, array: Array) -> Array:
        if isinstance(array, cupy.ndarray) and array.device == self.device:
            return array
        with self.active():
            return cupy.asarray(to_numpy(array))

    def floats(self, array: Array, copy: bool = False) -> Array:
        with self.active():
            return self.move(array).astype(self.dtype, order="C" if copy else "K", copy=copy)

    def matmul(self, a: Array, b: Array, out: Array = None) -> Array:
        if a.ndim == b.ndim == 2:
            return cupy.matmul(a, b, out=out)
        return stacked_matmul(a, b, out)

    def all_finite(self, a: Array) -> bool:
        with self.active():
            return super().all_finite(a)

    def solve(self, matrix: Array, right: Array) -> Array | None:
        with cupyx.errstate(linalg="raise"):
            return super().solve(matrix, right)

    def gather(self, matrix: Array, rows: Array, out: Array) -> Array:
        return cupy.take(matrix, rows, axis=matrix.ndim - 2, out=out)

    def may_be_stale(self) -> bool:
        return True

    def fuse(self, function: Kernel, *constants: Hashable) -> Kernel:
        # A user's function may read a global, so no later run may reuse its kernel.
        if are_built_in(constants):
            return _lasting_kernel(function, *constants)
        return _FusedKernel(function, *constants)


class _FusedKernel:
    """`cupy.fuse` of a function, or the function itself if it uses what cannot be fused."""

    def __init__(self, elementwise: Kernel, *constants: Hashable) -> None:
        function, name = partial(elementwise, xp, *constants), elementwise.__name__

        def traced(*arguments: Any) -> None:
            self.is_fusable = False
            self._written = len(write_back(function, arguments))
            self.is_fusable = True

        self._function, self._written, self.is_fusable = function, 0, True
        self._fused = cupy.fuse(kernel_name=f"nn_xp_{name.strip('_')}")(traced)

    def __call__(self, *arguments: Array) -> tuple[Array, ...]:
        if self.is_fusable:
            try:
                self._fused(*arguments)
                return arguments[: self._written]
            except Exception:
                # Tracing fails in many ways, on `clip` or `sign` for example, before any launch.
                if self.is_fusable:
                    raise
        return write_back(self._function, arguments)


_lasting_kernel = lru_cache(maxsize=256)(_FusedKernel)


@cache
def gpu_backend(index: int) -> CuPyBackend:
    return CuPyBackend(xp, cupy.cuda.Device(index), "float64")


@cache
def usable_gpu(index: int) -> CuPyBackend:
    """The back end of a GPU that has run a kernel and a product, whose libraries load lazily."""
    count = gpu_count()
    if index >= count:
        raise RuntimeError(f"this machine has {count} CUDA device(s)")
    backend = gpu_backend(index)
    with backend.active():
        probe = cupy.ones((2, 2), dtype=cupy.float32) + 1
        float((probe @ probe)[0, 0])
    return backend


def gpu_count() -> int:
    return int(cupy.cuda.runtime.getDeviceCount())


def current_gpu() -> int:
    return int(cupy.cuda.runtime.getDevice())
