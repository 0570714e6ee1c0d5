"""The one seam between the mathematics and the array libraries."""

from .base import (
    Array,
    Backend,
    Kernel,
    Namespace,
    Replay,
    are_built_in,
    precision_of,
    row_blocks,
    to_numpy,
)
from .engines import on_fastest_engine
from .host import HOST
from .lookup import (
    backend_named,
    backend_of,
    claim_gpu,
    devices,
    has_masked_entries,
    is_array,
    to_device,
)
from .sparse import SparseRows
from .workspace import NoBuffers, Workspace

__all__ = [
    "HOST",
    "Array",
    "Backend",
    "Kernel",
    "Namespace",
    "NoBuffers",
    "Replay",
    "SparseRows",
    "Workspace",
    "are_built_in",
    "backend_named",
    "backend_of",
    "claim_gpu",
    "devices",
    "has_masked_entries",
    "is_array",
    "on_fastest_engine",
    "precision_of",
    "row_blocks",
    "to_device",
    "to_numpy",
]
