"""CUDA GPUs, through CuPy. Importing this package imports CuPy."""

from .backend import current_gpu, gpu_backend, gpu_count, usable_gpu

__all__ = ["current_gpu", "gpu_backend", "gpu_count", "usable_gpu"]
