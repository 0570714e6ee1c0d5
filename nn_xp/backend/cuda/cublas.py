"""A matrix product as one cuBLAS call, on the operands as they lie.

CuPy's own wrappers refuse to run during a capture, and copy each sliced or stacked operand.
"""

import threading
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import cupy
import numpy as np
from nvmath.bindings import cublas

from ..device import Array
from ..precision import allows_tf32

VECTOR_BYTES = 16  # Tensor cores want each row of a matrix to start and end on a multiple of this.
WORKSPACE_BYTES = 2**24

_ONE_AND_ZERO = {size: np.array([1, 0], f"f{size}") for size in (4, 8)}
_SINGLE = {4: cublas.sgemm, 8: cublas.dgemm}
_STACKED = {4: cublas.sgemm_strided_batched, 8: cublas.dgemm_strided_batched}

_idle_handles: defaultdict[int, list[int]] = defaultdict(list)
_workspaces: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()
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


def _handle() -> int:
    """This thread's, on the current GPU."""
    leases, gpu = vars(_this_thread).setdefault("leases", {}), cupy.cuda.runtime.getDevice()
    if gpu not in leases:
        leases[gpu] = _Lease(gpu)
    handle: int = leases[gpu].handle
    return handle


def current_queue() -> Hashable:
    """What tells the current stream from all others. Work on one stream can share memory."""
    stream = cupy.cuda.get_current_stream().ptr
    is_own = stream == cupy.cuda.runtime.streamPerThread
    return cupy.cuda.runtime.getDevice(), stream, is_own and threading.get_ident()


def workspace(index: int) -> Array:
    """For one of a graph's streams. All graphs that the current stream launches share it."""
    _handle()  # It is better made before a capture.
    key = current_queue(), index
    found = _workspaces.get(key)
    if found is None:
        found = _workspaces[key] = cupy.empty(WORKSPACE_BYTES, "uint8")
    return found


def head_of(a: Array) -> int:
    """The columns of `a` that lie before a whole vector, if the others suit tensor cores."""
    head = int(-a.data.ptr % VECTOR_BYTES // a.itemsize)
    in_rows = a.strides[-1] == a.itemsize and a.strides[-2] % VECTOR_BYTES == 0
    return head if in_rows and head < a.shape[-1] else 0


class _Operand(NamedTuple):
    """How cuBLAS, which is column-major, reads `array.mT`. Steps are in entries."""

    address: int
    operation: int
    leading: int
    member_step: int


def _operand(a: Array) -> _Operand | None:
    """None if neither its rows nor its columns lie together."""
    rows, columns = a.shape[-2:]
    row_step, column_step = (stride // a.itemsize for stride in a.strides[-2:])
    member_step = a.strides[0] // a.itemsize if a.ndim == 3 and len(a) > 1 else 0
    if member_step >= 0:
        if (columns == 1 or column_step == 1) and (rows == 1 or row_step >= columns):
            return _Operand(a.data.ptr, cublas.Operation.N, max(row_step, columns), member_step)
        if (rows == 1 or row_step == 1) and (columns == 1 or column_step >= rows):
            return _Operand(a.data.ptr, cublas.Operation.T, max(column_step, rows), member_step)
    return None


def can_read(a: Array) -> bool:
    return _operand(a) is not None


def is_aligned(a: Array) -> bool:
    """Whether each of its rows, or else each of its columns, starts on a whole vector."""
    if (operand := _operand(a)) is None:
        return False
    steps = operand.leading * a.itemsize, operand.member_step * a.itemsize
    return not any(each % VECTOR_BYTES for each in (operand.address, *steps))


class Call:
    """`out = a @ b`, or `out += a @ b`, at the precision of this moment. It holds no array."""

    def __init__(self, a: Array, b: Array, out: Array, adds: bool = False) -> None:
        left, right, result = map(_operand, (a, b, out))
        *stack, rows, columns = out.shape
        inner, size = a.shape[-1], out.itemsize
        assert left
        assert right
        assert result
        assert result.operation == cublas.Operation.N
        assert (a.shape[-2], b.shape[-2:]) == (rows, (inner, columns))
        assert a.dtype == b.dtype == out.dtype

        def located(operand: _Operand) -> tuple[int, ...]:
            return (operand.address, operand.leading, operand.member_step)[: 3 if stack else 2]

        one = _ONE_AND_ZERO[size].ctypes.data
        self._product = (_STACKED if stack else _SINGLE)[size]
        self._mode = cublas.Math.TF32_TENSOR_OP_MATH if allows_tf32() else cublas.Math.DEFAULT_MATH
        # Seen by columns, this is `out.mT = 1 * b.mT @ a.mT + adds * out.mT`.
        self._arguments = (
            *(right.operation, left.operation, columns, rows, inner),
            *(one, *located(right), *located(left)),
            *(one if adds else one + size, *located(result), *stack),
        )

    def __call__(self, stream: Any, workspace: Array = None) -> None:
        """A captured product needs a `workspace` that outlives it."""
        handle = _handle()
        cublas.set_stream(handle, stream.ptr)  # This resets the workspace.
        if workspace is not None:
            cublas.set_workspace(handle, workspace.data.ptr, workspace.nbytes)
        cublas.set_math_mode(handle, self._mode)
        self._product(handle, *self._arguments)


def matmul(a: Array, b: Array, out: Array = None) -> Array:
    """`a @ b` on the current GPU and stream. Either may have a leading axis of members.

    The rows of `out` must lie together.
    """
    dtype = np.promote_types(a.dtype, b.dtype)
    if out is None:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.ndim + b.ndim > 4 else ()
        out = cupy.empty((*stack, a.shape[-2], b.shape[-1]), dtype)
    if not (a.size and b.size):
        out.fill(0)
        return out
    a, b = (m if m.dtype == dtype and can_read(m) else m.astype(dtype, "C") for m in (a, b))
    Call(a, b, out)(cupy.cuda.get_current_stream())
    return out
