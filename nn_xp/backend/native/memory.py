"""Buffers for native code."""

import math
from typing import Any

import numpy as np

from ..device import Array, Shape
from ..host import CACHE_LINE
from .calls import MARGIN


def allocate(shape: Shape, dtype: Any) -> Array:
    """An array that starts on a cache line, with a margin on both sides. Its `base` is its own."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 2 * MARGIN + CACHE_LINE, np.uint8)
    start = MARGIN + -raw.ctypes.data % CACHE_LINE
    return np.ndarray(shape, dtype, raw, start)
