"""Which GPUs there are. Counting them opens no context, which would take about 0.5 GB on each."""

from functools import cache

import cupy

from ..device import Device
from .device import CuPyDevice, gpu_device


def gpu_count() -> int:
    """It raises without a driver, or without the compiler that CuPy loads only when it must."""
    count = int(cupy.cuda.runtime.getDeviceCount())
    cupy.cuda.nvrtc.getVersion()
    return count


def current_gpu() -> int:
    return int(cupy.cuda.runtime.getDevice())


@cache
def usable_gpu(index: int) -> Device:
    """The device of a GPU that has run a kernel and a product."""
    count = gpu_count()
    if index >= count:
        raise RuntimeError(f"this machine has {count} CUDA device(s)")
    device = gpu_device(index)
    with device.active():
        probe = cupy.zeros((2, 2), dtype=cupy.float32)
        device.at("float32").fetch(sums=[device.matmul(probe, probe)])
    return device


def claim_gpu(turn: int) -> int:
    """Make one GPU this process's own, the next for each `turn`, and touch no other."""
    index = turn % gpu_count()
    device = gpu_device(index)
    assert isinstance(device, CuPyDevice)
    device.claim()
    return index
