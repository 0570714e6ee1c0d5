"""Cholesky's method by the OpenBLAS in NumPy's wheels, which has more than NumPy exposes.

NumPy has no triangular solver, and factors a float32 matrix in float64. SciPy has both, but in a
second OpenBLAS, whose threads compete with the first's. Matrices here are in Fortran order.
"""

import ctypes
from ctypes import c_char, c_int64, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .device import Array, Cholesky, Device

_BY_COLUMNS, _PLAIN, _TRANSPOSED, _LOWER, _NON_UNIT = 102, 111, 112, 122, 131  # From cblas.h.
_NAMES = "scipy_LAPACKE_{}potrf_work64_", "scipy_LAPACKE_{}trtri_work64_", "scipy_cblas_{}trsv64_"


class Lapack(NamedTuple):
    potrf: Any
    trtri: Any
    trsv: Any

    def factor(self, matrix: Array) -> bool:
        """Write `L` over the lower triangle, and say whether the matrix was positive definite."""
        return not self.potrf(_BY_COLUMNS, c_char(b"L"), *_square(matrix))


@cache
def lapack(precision: str) -> Lapack | None:
    """None if NumPy has another BLAS, or the system does not show its functions."""
    letter = "s" if precision == "float32" else "d"
    try:
        library = ctypes.CDLL(vars(np.linalg)["_umath_linalg"].__file__)
        return Lapack(*(library[name.format(letter)] for name in _NAMES))
    except (AttributeError, KeyError, OSError):
        return None


class LapackCholesky(Cholesky):
    def __init__(self, device: Device, lower: Array, library: Lapack) -> None:
        super().__init__(device, lower)
        self._library = library

    def solve(self, vector: Array) -> Array:
        vector = self._device.floats(vector, copy=True)
        operands = *_square(self._lower), c_void_p(vector.ctypes.data), c_int64(1)
        for way in _PLAIN, _TRANSPOSED:
            self._library.trsv(_BY_COLUMNS, _LOWER, way, _NON_UNIT, *operands)
        return vector

    def _inverted(self, lower: Array) -> Array:
        inverse = np.triu(lower.T).T
        self._library.trtri(_BY_COLUMNS, c_char(b"L"), c_char(b"N"), *_square(inverse))
        return inverse


def _square(matrix: Array) -> tuple[Any, ...]:
    return c_int64(len(matrix)), c_void_p(matrix.ctypes.data), c_int64(len(matrix))
