"""CuPy: one launch for each kernel or product, and no hidden waits."""

import itertools
import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import array_api_compat.cupy as xp
import cupy
import cupyx
import numpy as np

from ..base import Array, InPlaceBackend, Kernel, Masks, Shape, to_numpy, write_back
from .cublas import stacked_matmul

# SplitMix64 of the entry's index: one launch, and no generator to set up in each epoch.
_dropout_mask = cupy.ElementwiseKernel(
    "uint64 key, uint64 threshold, T scale",
    "T mask",
    """
    unsigned long long h = key + 0x9E3779B97F4A7C15ull * (unsigned long long)(i + 1);
    h = (h ^ (h >> 30)) * 0xBF58476D1CE4E5B9ull;
    h = (h ^ (h >> 27)) * 0x94D049BB133111EBull;
    mask = (h >> 32) >= threshold ? scale : (T)0;
    """,
    "nn_xp_dropout_mask",
)


class CuPyBackend(InPlaceBackend):
    on_host = False
    widest = "float64"
    chunk_size = 2**27
    block_size = 2**25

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

    def masks(self, rate: float, rng: np.random.Generator) -> Masks:
        threshold = np.uint64(rate * 2**32)
        scale = self.dtype(1 / (1 - rate))
        keys = (rng.integers(2**64, dtype=np.uint64) for _ in itertools.count())

        def draw(shape: Shape) -> Array:
            mask = self.buffer((math.prod(shape),))
            return _dropout_mask(next(keys), threshold, scale, mask).reshape(shape)

        return draw

    def _fuse(self, function: Kernel, *constants: Hashable) -> Kernel:
        return _FusedKernel(partial(function, xp, *constants), function.__name__)


class _FusedKernel:
    """`cupy.fuse` of a function, or the function itself if it uses what cannot be fused."""

    def __init__(self, function: Kernel, name: str) -> None:
        def traced(*arguments: Any) -> None:
            self.is_fusable = False
            self._written = len(write_back(function, *arguments))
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
        return write_back(self._function, *arguments)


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
