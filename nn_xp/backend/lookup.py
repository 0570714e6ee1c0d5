"""Find the device of an array or of a device's name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import array_api_compat as compat
import numpy as np

from .device import Array, Device, GpuDevice, Namespace
from .host import HOST

_CUPY = "cupy", "ndarray"
_PACKAGES: dict[str | None, str] = {"cupy": "CuPy", "nvmath": "nvmath-python"}


def is_array(value: object) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return True
    return hasattr(value, "__dlpack__") and hasattr(value, "device")


def is_own_array(value: object) -> bool:
    """Whether it is plainly NumPy's or CuPy's, which spares the checks for other libraries."""
    return type(value) is np.ndarray or (type(value).__module__, type(value).__name__) == _CUPY


def device_of(array: Array) -> Device:
    """The device where `array` is, in the widest float type there."""
    if isinstance(array, np.ndarray | np.generic):
        return HOST
    if compat.is_cupy_array(array):
        from .cuda import gpu_device

        return gpu_device(array.data.device_id)
    if compat.is_ndonnx_array(array):
        from .onnx import TRACER

        return TRACER
    return _standard_device(compat.array_namespace(array), compat.device(array))


def device_like(array: Array, precision: str) -> Device:
    return device_of(array).at(precision)


@cache
def _standard_device(xp: Namespace, handle: Any) -> Device:
    device = (Device if "cpu" in str(handle).lower() else GpuDevice)(xp, handle, "float32")
    return device.at(device.widest)


def device_named(name: str) -> Device:
    """The device of "cpu", "cuda" or "cuda:1". A GPU that is not usable raises with the cause."""
    if name == "cpu":
        return HOST
    match = re.fullmatch(r"cuda(?::(\d+))?", name) if isinstance(name, str) else None
    if not match:
        raise ValueError(f"device: expected 'cpu', 'cuda' or 'cuda:<number>', found {name!r}")
    with _cause_named(name):
        from . import cuda

        return cuda.usable_gpu(cuda.current_gpu() if match[1] is None else int(match[1]))


def claim_gpu(turn: int) -> str:
    """Make one GPU current, the next for each `turn`, and give its name. No other is touched."""
    with _cause_named("cuda"):
        from . import cuda

        name = f"cuda:{cuda.claim_gpu(turn)}"
    device_named(name)
    return name


@contextmanager
def _cause_named(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A missing driver, library or compiler each raise their own type.
        package = _PACKAGES.get(error.name) if isinstance(error, ModuleNotFoundError) else None
        missing = f"{package} is not installed (the extras cuda12 and cuda13 have it)"
        cause = missing if package else error
        raise RuntimeError(f"device {name!r} is not usable: {cause}") from error


def devices() -> list[str]:
    """The names of the devices: "cpu", then "cuda:0" and so on. Listing a GPU does not touch it.

    Examples:
        >>> nn.devices()[0]
        'cpu'
    """
    count = 0
    with suppress(RuntimeError), _cause_named("cuda"):
        from .cuda import gpu_count

        count = gpu_count()
    return ["cpu", *(f"cuda:{index}" for index in range(count))]


def has_masked_entries(value: object) -> bool:
    """Whether it is a masked array that hides some. `np.asarray` would reveal them."""
    return isinstance(value, np.ndarray) and bool(np.any(getattr(value, "mask", False)))


def to_device(array: Array, name: str) -> Array:
    """An array on a device, with its own shape and type of element. It is copied if it moves.

    Args:
        array: An array of any library, or a list.
        name: "cpu" for NumPy, or "cuda" or the like of "cuda:1" for CuPy.

    Raises:
        RuntimeError: The GPU is not usable. The message has the cause.

    Examples:
        >>> nn.to_device([1.0, 2.0], "cpu")
        array([1., 2.])
    """
    if has_masked_entries(array):
        raise ValueError("array: expected no missing values, found masked entries; fill them first")
    return device_named(name).move(array if is_array(array) else np.asarray(array))
