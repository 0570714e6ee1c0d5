"""Recorded passes as native code, on NumPy's arrays. Importing this package imports llvmlite.

`engine` turns a pass's operations into `calls` of `kernels` and of the `product`, which are written
with `ir` and `namespace` and built by `compiler`. `replay` sorts them into phases, and has
`threads` run the `player` over the table of calls. A training step has its own buffers; for other
calls, `passes`, `recording` and `transfers` work on the arrays of a caller.
"""

from .compiler import this_processor
from .engine import NativeEngine
from .recording import Recording

__all__ = ["NativeEngine", "Recording", "this_processor"]
