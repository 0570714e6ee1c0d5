"""CUDA GPUs, through CuPy. Importing this package imports CuPy and nvmath.

`device` and `engine` run each operation at once, with kernels from `fusion` and products from
`cublas`. `recorder` notes a pass's operations in place of that. `fused` joins them into kernels,
from `operations.cuh` and `elementwise`, and `graphs` captures those. A training step has its own
buffers; for other calls, `recording` works on the arrays of a caller. `gpus` finds the devices.
"""

from .cublas import current_queue
from .device import gpu_device
from .engine import CuPyEngine
from .gpus import claim_gpu, current_gpu, gpu_count, usable_gpu
from .recorder import GraphEngine
from .recording import Recording

__all__ = [
    "CuPyEngine",
    "GraphEngine",
    "Recording",
    "claim_gpu",
    "current_gpu",
    "current_queue",
    "gpu_count",
    "gpu_device",
    "usable_gpu",
]
