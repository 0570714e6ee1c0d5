"""Which GPUs there are. Counting them opens no context, which would take about 0.5 GB on each."""

from functools import cache

import cupy

from ..base import Backend
from .backend import CuPyBackend, gpu_backend


def gpu_count() -> int:
    """It raises without a driver, or without the compiler that CuPy loads only when it must."""
    count = int(cupy.cuda.runtime.getDeviceCount())
    cupy.cuda.nvrtc.getVersion()
    return count


def current_gpu() -> int:
    return int(cupy.cuda.runtime.getDevice())


@cache
def usable_gpu(index: int) -> Backend:
    """The back end of a GPU that has run a kernel and a product."""
    count = gpu_count()
    if index >= count:
        raise RuntimeError(f"this machine has {count} CUDA device(s)")
    backend = gpu_backend(index)
    with backend.active():
        probe = cupy.ones((2, 2), dtype=cupy.float32) + 1
        float(backend.matmul(probe, probe)[0, 0])
    return backend


def claim_gpu(turn: int) -> int:
    """Make one GPU this process's own, the next for each `turn`, and touch no other."""
    index = turn % gpu_count()
    backend = gpu_backend(index)
    assert isinstance(backend, CuPyBackend)
    backend.claim()
    return index
