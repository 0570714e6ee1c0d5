"""The one seam between the mathematics and the array libraries."""

from .base import Array, Backend, Kernel, Namespace, Replay, precision_of, row_blocks, to_numpy
from .host import HOST
from .lookup import backend_named, backend_of, devices, is_array, to_device
from .workspace import Workspace

__all__ = [
    "HOST",
    "Array",
    "Backend",
    "Kernel",
    "Namespace",
    "Replay",
    "Workspace",
    "backend_named",
    "backend_of",
    "devices",
    "is_array",
    "precision_of",
    "row_blocks",
    "to_device",
    "to_numpy",
]
