"""Every matrix product, as one cuBLAS call on the operands as they lie.

CuPy's own wrappers refuse to run during a capture, and copy each sliced or stacked operand.
"""

import threading
from collections import defaultdict
from typing import NamedTuple

import cupy
import numpy as np
from nvmath.bindings import cublas

from ..device import Array
from ..precision import allows_tf32

# What NVIDIA recommends for its largest GPUs.
WORKSPACE_BYTES = 2**25

_ONE_AND_ZERO = {size: np.array([1, 0], f"f{size}") for size in (4, 8)}
_SINGLE = {4: cublas.sgemm, 8: cublas.dgemm}
_STACKED = {4: cublas.sgemm_strided_batched, 8: cublas.dgemm_strided_batched}

_idle_handles: defaultdict[int, list[int]] = defaultdict(list)
_this_thread = threading.local()


class _Lease:
    """A handle for one thread on the current GPU. When the thread ends, another may have it.

    None is destroyed, as that waits for the whole GPU and would spoil another thread's capture.
    """

    def __init__(self, gpu: int) -> None:
        try:
            self.handle: int = _idle_handles[gpu].pop()
        except IndexError:
            self.handle = cublas.create()
        self._idle = _idle_handles[gpu]

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._idle.append(self.handle)


def _ready_handle(workspace: Array) -> int:
    """This thread's handle, set to the current stream."""
    leases, gpu = vars(_this_thread).setdefault("leases", {}), cupy.cuda.runtime.getDevice()
    if gpu not in leases:
        leases[gpu] = _Lease(gpu)
    handle: int = leases[gpu].handle
    cublas.set_stream(handle, cupy.cuda.get_current_stream().ptr)  # This resets the workspace.
    if workspace is not None:
        cublas.set_workspace(handle, workspace.data.ptr, workspace.nbytes)
    cublas.set_math_mode(
        handle, cublas.Math.TF32_TENSOR_OP_MATH if allows_tf32() else cublas.Math.DEFAULT_MATH
    )
    return handle


class _Operand(NamedTuple):
    """How cuBLAS, which is column-major, reads `array.mT`. Steps are in entries."""

    array: Array
    operation: int
    leading: int
    member_step: int


def _operand(a: Array) -> _Operand:
    """`a`, or a copy if neither its rows nor its columns lie together."""
    rows, columns = a.shape[-2:]
    row_step, column_step = (stride // a.itemsize for stride in a.strides[-2:])
    member_step = a.strides[0] // a.itemsize if a.ndim == 3 and len(a) > 1 else 0
    if member_step >= 0:
        if (columns == 1 or column_step == 1) and (rows == 1 or row_step >= columns):
            return _Operand(a, cublas.Operation.N, max(row_step, columns), member_step)
        if (rows == 1 or row_step == 1) and (columns == 1 or column_step >= rows):
            return _Operand(a, cublas.Operation.T, max(column_step, rows), member_step)
    return _operand(a.copy())


def matmul(a: Array, b: Array, out: Array = None, workspace: Array = None) -> Array:
    """`a @ b` on the current GPU and stream. Either may have a leading axis of members.

    The rows of `out` must lie together. A captured product needs a `workspace` that outlives it.
    """
    dtype = np.promote_types(a.dtype, b.dtype)
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, inner, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    if out is None:
        out = cupy.empty((*stack, rows, columns), dtype)
    if not (a.size and b.size):
        out.fill(0)
        return out
    left, right = (_operand(each.astype(dtype, copy=False)) for each in (a, b))
    result, size = _operand(out), dtype.itemsize
    assert (inner, out.shape, out.dtype) == (b.shape[-2], (*stack, rows, columns), dtype)
    assert result.array is out
    assert result.operation == cublas.Operation.N

    def located(operand: _Operand) -> tuple[int, ...]:
        steps = (operand.leading, operand.member_step) if stack else (operand.leading,)
        return operand.array.data.ptr, *steps

    one = _ONE_AND_ZERO[size].ctypes.data
    # Seen by columns, this is `out.mT = 1 * b.mT @ a.mT + 0 * out.mT`.
    (_STACKED if stack else _SINGLE)[size](
        _ready_handle(workspace),
        *(right.operation, left.operation, columns, rows, inner),
        *(one, *located(right), *located(left), one + size, *located(result), *stack),
    )
    return out
