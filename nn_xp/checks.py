"""Checks of arguments. Each error names the argument, what was expected and what was found."""

import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import array_api_compat as compat
import numpy as np

from .backend import (
    HOST,
    Array,
    Device,
    device_of,
    has_masked_entries,
    is_array,
    is_own_array,
    precision_of,
    row_blocks,
    to_numpy,
)

_JAX = "a tracer of jax.grad, jit, vmap or their kin"
_WHOLE, _REAL = (int, Integral), (float, Real)  # The test for an abstract class is slow.
_LIBRARIES = "nn_xp", "sklearn", "joblib"


@contextmanager
def within(argument: str) -> Iterator[None]:
    """For a table that is read as `X` is: a `ValueError` says which argument it was."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in {argument}: {error}") from None


def unexpected(name: str, expected: str, found: object) -> ValueError:
    return ValueError(f"{name}: expected {expected}, found {found}")


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in this package or scikit-learn the call is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def choices(names: Iterable[str]) -> str:
    return "one of " + ", ".join(map(repr, dict.fromkeys(names)))


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, _WHOLE) or int(value) < least:
        raise unexpected(name, f"a whole number of at least {least}", repr(value))
    return int(value)


def number(name: str, value: Any, below: float = math.inf, positive: bool = False) -> float:
    """A Python float from 0 up to `below`. A NumPy scalar would turn float32 into float64."""
    if not isinstance(value, _REAL) or not 0 <= float(value) < below or (positive and value == 0):
        lower = "above 0" if positive else "of at least 0"
        upper = "" if below == math.inf else f" and below {below:g}"
        raise unexpected(name, f"a finite number {lower}{upper}", repr(value))
    return float(value)


def per_member(name: str, value: Any, check: Callable[..., Any] = number, **limits: Any) -> Any:
    """A checked setting, or a tuple of them if it is a sequence, with one for each member."""
    if is_array(value) and value.ndim == 1:
        value = to_numpy(value).tolist()
    if not isinstance(value, list | tuple | range) or not value:
        return check(name, value, **limits)
    return tuple(check(name, each, **limits) for each in value)


def require_members(name: str, count: int, stack: tuple[int, ...]) -> None:
    """`count` is the number of values in a setting that has one for each member."""
    if stack != (count,):
        members = f"each of the stack's {stack[0]} members" if stack else "a single network"
        raise unexpected(name, f"one value for {members}", f"a sequence of {count}")


def as_array(name: str, value: Any, beside: Device = HOST) -> Array:
    """`value` as an array of real numbers. A list becomes an array on the device `beside`."""
    if is_own_array(value) and value.dtype.kind in "fiub":
        return value
    require_concrete(name, value)
    if hasattr(value, "toarray"):
        raise unexpected(name, "a dense array (the estimators take sparse ones)", "a sparse matrix")
    if has_masked_entries(value):
        raise unexpected(name, "no missing values", "masked entries")
    if is_array(value) and not isinstance(value, np.ndarray | np.generic):
        if compat.array_namespace(value).isdtype(value.dtype, "complex floating"):
            raise unexpected(name, "real numbers", value.dtype)
        return value.detach() if compat.is_torch_array(value) else value
    try:
        array = np.asarray(value)
        if array.dtype == object and array.ndim:  # A frame whose columns differ in type.
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        if type(error).__name__ == "TracerArrayConversionError":  # A list of JAX's tracers.
            raise _transformed(name, _JAX) from None
        raise unexpected(name, "a rectangular array of numbers", f"otherwise: {error}") from None
    if array.dtype.kind not in "fiub":
        found = f"elements of type {array.dtype}" if array.ndim else type(value).__name__
        raise unexpected(name, "an array of real numbers", found)
    if isinstance(value, np.ndarray) or beside.place == HOST.place:
        return array
    return beside.floats(array) if array.dtype.kind == "f" else beside.move(array)


def require_concrete(name: str, value: Any) -> None:
    """Refuse a stand-in that another library differentiates or compiles. It would get zeros."""
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.core.Tracer):
        raise _transformed(name, _JAX)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(value)
        if is_wrapped or torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
            raise _transformed(name, "a tensor of torch.func or of PyTorch's forward-mode autograd")


def _transformed(name: str, found: str) -> ValueError:
    ways = "take derivatives with net.vjp, net.jacobian or objective.hvp"
    return unexpected(name, "a concrete array", f"{found}; {ways}")


def is_tracked(value: Any) -> bool:
    """Whether it is a tensor that PyTorch's autograd follows."""
    return bool(getattr(value, "requires_grad", False)) and compat.is_torch_array(value)


def require_untracked(name: str, value: Any) -> None:
    """A result that left PyTorch's graph in silence would make its gradients wrong."""
    if is_own_array(value):
        return
    require_concrete(name, value)
    if is_tracked(value) and sys.modules["torch"].is_grad_enabled():
        ways = "detach it, use torch.no_grad(), or join the graph with net.vjp"
        raise unexpected(name, "a tensor outside PyTorch's autograd", f"requires_grad=True; {ways}")


def stated_precision(given: Any, array: Array) -> str | None:
    """The float type that an argument asks for. Lists and integers ask for none."""
    return None if isinstance(given, list | tuple) else precision_of(array)


def common_precision(device: Device, *precisions: str | None) -> Device:
    """`device` in the wider of the float types that are stated, or in its widest if none is."""
    return device.at(max(filter(None, precisions), default=None) or device.widest)


def require_place(name: str, array: Array, device: Device, other: str) -> None:
    place = device_of(array).place
    if place != device.place:
        raise unexpected(
            name,
            f"an array of {device.place}, like {other}",
            f"one of {place}; move it with nn_xp.to_device, or load it with device=",
        )


def require_finite(name: str, array: Array, expected: str = "finite numbers") -> None:
    device = device_of(array)
    if precision_of(array) is None or device.all_finite(array):
        return
    rows = max(1, device.block_size * array.shape[0] // math.prod(array.shape))
    for index, block in enumerate(map(to_numpy, row_blocks(array, rows))):
        for first, *rest in np.argwhere(~np.isfinite(block))[:1].tolist():
            value = "NaN" if np.isnan(block[first, *rest]) else "infinity"
            raise unexpected(name, expected, f"{value} at {[index * rows + first, *rest]}")


def require_inputs(x: Array, columns: int) -> None:
    shape = tuple(x.shape)
    if len(shape) != 2 or shape[1] != columns:
        raise unexpected("x", f"shape (rows, {columns})", f"shape {shape}")
    if shape[0] == 0:
        raise unexpected("x", "at least one row", "no rows")


def require_params(params: Array, count: int, name: str = "params") -> None:
    shape = tuple(params.shape)
    if len(shape) not in (1, 2) or shape[-1] != count or shape[0] == 0:
        raise unexpected(name, f"shape ({count},) or (members, {count})", f"shape {shape}")


def checked_params(given: Array) -> tuple[Device, Array]:
    """Parameters that belong to no network, as floats, and their device."""
    params = as_array("params", given)
    if params.ndim not in (1, 2) or 0 in params.shape:
        raise unexpected("params", "a vector, or a stack of them", f"shape {tuple(params.shape)}")
    require_finite("params", params)
    device = common_precision(device_of(params), stated_precision(given, params))
    return device, device.floats(params)


def checked_like(name: str, given: Array, device: Device, params: Array) -> Array:
    """A user's array in the shape of `params`."""
    array = as_array(name, given, device)
    if tuple(array.shape) != tuple(params.shape):
        raise unexpected(name, f"shape {tuple(params.shape)}", f"shape {tuple(array.shape)}")
    return array


def checked_copy(name: str, given: Array, device: Device, params: Array) -> Array:
    """The same as a copy, as they may write over it later."""
    return device.floats(checked_like(name, given, device, params), copy=True)
