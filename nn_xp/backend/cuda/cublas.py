"""The product of stacked matrices as one cuBLAS call.

`cupy.matmul` copies every transposed or sliced 3-D operand, which would double a stack's launches.
"""

import cupy
import numpy as np
from cupy.cuda import cublas

from ..base import Array


def _describe(a: Array) -> tuple[int, int, int] | None:
    """How cuBLAS reads `a.mT`: (operation, leading dimension, step between members)."""
    rows, columns = a.shape[-2:]
    row_step, column_step = (stride // a.itemsize for stride in a.strides[-2:])
    member_step = a.strides[0] // a.itemsize if a.ndim == 3 else 0
    if member_step < 0:
        return None
    if (columns == 1 or column_step == 1) and (rows == 1 or row_step >= columns):
        return cublas.CUBLAS_OP_N, max(row_step, columns), member_step
    if (rows == 1 or row_step == 1) and (columns == 1 or column_step >= rows):
        return cublas.CUBLAS_OP_T, max(column_step, rows), member_step
    return None


def stacked_matmul(a: Array, b: Array, out: Array = None) -> Array:
    """`a @ b`, where one or both have a leading axis of members."""
    members = len(a if a.ndim == 3 else b)
    rows, inner, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    if out is None:
        out = cupy.empty((members, rows, columns), dtype=a.dtype)
    left, right, result = _describe(a), _describe(b), _describe(out)
    if not (left and right and result and result[0] == cublas.CUBLAS_OP_N and a.dtype == b.dtype):
        out[...] = a @ b
        return out
    one, zero = np.ones((), a.dtype), np.zeros((), a.dtype)
    gemm = cublas.sgemmStridedBatched if a.itemsize == 4 else cublas.dgemmStridedBatched
    # cuBLAS is column-major, so it computes `out.mT = b.mT @ a.mT`.
    gemm(
        cupy.cuda.device.get_cublas_handle(),
        *(right[0], left[0], columns, rows, inner),
        *(one.ctypes.data, b.data.ptr, *right[1:], a.data.ptr, *left[1:]),
        *(zero.ctypes.data, out.data.ptr, *result[1:], members),
    )
    return out
