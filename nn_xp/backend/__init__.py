"""The one seam between the mathematics and the array libraries."""

from .base import Array, Backend, Kernel, Masks, Namespace, precision_of, row_blocks, to_numpy
from .host import HOST
from .lookup import backend_named, backend_of, devices, is_array, to_device

__all__ = [
    "HOST",
    "Array",
    "Backend",
    "Kernel",
    "Masks",
    "Namespace",
    "backend_named",
    "backend_of",
    "devices",
    "is_array",
    "precision_of",
    "row_blocks",
    "to_device",
    "to_numpy",
]
