"""Elementwise chains as single kernels, and the namespace that they and users' functions get."""

from collections.abc import Hashable
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import array_api_compat.cupy as compat
import cupy

from ..device import Array
from ..engine import Kernel, write_back


def _clip(x: Array, /, min: Array = None, max: Array = None) -> Array:
    clipped = x if min is None else cupy.maximum(x, min)
    clipped = clipped if max is None else cupy.minimum(clipped, max)
    return clipped.astype(x.dtype, copy=clipped is x)


def _sign(x: Array, /) -> Array:
    return cupy.where(x == x, cupy.sign(x), x)  # CuPy's own sign loses a NaN.


# array-api-compat's `clip` and `sign` wait for the device.
NAMESPACE = SimpleNamespace(**vars(compat) | {"clip": _clip, "sign": _sign})


class _Untraceable(Exception):
    """A function uses what `cupy.fuse` lacks. That shows before any launch."""


class _FusedKernel:
    """`cupy.fuse` of a function, or the function itself if that fails. Threads may share it."""

    def __init__(self, elementwise: Kernel, *constants: Hashable) -> None:
        function, name = partial(elementwise, NAMESPACE, *constants), elementwise.__name__

        def traced(*arguments: Any) -> None:
            try:
                self._written = len(write_back(function, *arguments))
            except Exception as error:
                raise _Untraceable from error

        self._function, self._written, self._is_fusable = function, 0, True
        self._fused = cupy.fuse(kernel_name=f"nn_xp_{name.strip('_')}")(traced)

    def __call__(self, *arguments: Array) -> tuple[Array, ...]:
        if self._is_fusable:
            try:
                self._fused(*arguments)
                return arguments[: self._written]
            except _Untraceable:
                self._is_fusable = False
        return write_back(self._function, *arguments)


fuse = lru_cache(maxsize=256)(_FusedKernel)
