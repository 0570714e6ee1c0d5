"""The one seam between the mathematics and the array libraries.

A `Device` is where arrays are. An `Engine` runs a pass there: eagerly, or recorded and replayed. A
`Workspace` holds one run's buffers and kernels. A `Pass` runs a function over any number of rows.
"""

from .device import Array, Cholesky, Device, Namespace, Shape, precision_of, row_blocks, to_numpy
from .engine import Engine, Kernel, NotFinite, Replay, add, are_built_in, multiply
from .engines import eager_engine, fastest_engine
from .host import CACHE_LINE, HOST
from .lookup import (
    claim_gpu,
    device_named,
    device_of,
    devices,
    has_masked_entries,
    is_array,
    is_own_array,
    to_device,
)
from .passes import Pass, well_placed
from .precision import matmul_precision
from .sparse import SparseRows
from .tracing import OPERATORS, Composites
from .trials import agree, is_random, snapshot, trial_numbers
from .workspace import NoBuffers, Workspace

__all__ = [
    "CACHE_LINE",
    "HOST",
    "OPERATORS",
    "Array",
    "Cholesky",
    "Composites",
    "Device",
    "Engine",
    "Kernel",
    "Namespace",
    "NoBuffers",
    "NotFinite",
    "Pass",
    "Replay",
    "Shape",
    "SparseRows",
    "Workspace",
    "add",
    "agree",
    "are_built_in",
    "claim_gpu",
    "device_named",
    "device_of",
    "devices",
    "eager_engine",
    "fastest_engine",
    "has_masked_entries",
    "is_array",
    "is_own_array",
    "is_random",
    "matmul_precision",
    "multiply",
    "precision_of",
    "row_blocks",
    "snapshot",
    "to_device",
    "to_numpy",
    "trial_numbers",
    "well_placed",
]
