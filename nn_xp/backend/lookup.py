"""Find the back end of an array or of a device's name."""

import re
from contextlib import suppress
from functools import cache
from typing import Any

import array_api_compat as compat
import numpy as np

from .base import Array, Backend, Namespace
from .host import HOST


def is_array(value: object) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return True
    return hasattr(value, "__dlpack__") and hasattr(value, "device")


def backend_of(array: Array) -> Backend:
    """The back end where `array` is, in the widest float type there."""
    if isinstance(array, np.ndarray | np.generic):
        return HOST
    if compat.is_cupy_array(array):
        from .cuda import gpu_backend

        return gpu_backend(array.device.id)
    return _standard_backend(compat.array_namespace(array), compat.device(array))


@cache
def _standard_backend(xp: Namespace, device: Any) -> Backend:
    backend = Backend(xp, device, "float32")
    backend.on_host = "cpu" in str(device).lower()
    return backend.at(backend.widest)


def backend_named(name: str) -> Backend:
    """The back end of "cpu", "cuda" or "cuda:1". A GPU that is not usable raises with the cause."""
    if name == "cpu":
        return HOST
    match = re.fullmatch(r"cuda(?::(\d+))?", name) if isinstance(name, str) else None
    if not match:
        raise ValueError(f"device: expected 'cpu', 'cuda' or 'cuda:<number>', found {name!r}")
    try:
        from . import cuda

        return cuda.usable_gpu(cuda.current_gpu() if match[1] is None else int(match[1]))
    except Exception as error:  # A missing driver, library or compiler each raise their own type.
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        cause = "CuPy is not installed (the extras cuda12 and cuda13 have it)" if missing else error
        raise RuntimeError(f"device {name!r} is not usable: {cause}") from error


def devices() -> list[str]:
    """The names of the usable devices: "cpu", then "cuda:0" and so on."""
    names, count = ["cpu"], 0
    with suppress(ImportError, RuntimeError):
        from .cuda import gpu_count

        count = gpu_count()
    for index in range(count):
        with suppress(RuntimeError):
            backend_named(f"cuda:{index}")
            names.append(f"cuda:{index}")
    return names


def to_device(array: Array, name: str) -> Array:
    """`array` as a NumPy array ("cpu") or a CuPy array ("cuda", "cuda:1"), copied if it moves."""
    return backend_named(name).move(array if is_array(array) else np.asarray(array))
