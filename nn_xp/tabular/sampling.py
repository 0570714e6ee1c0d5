"""Bounded samples and blocks of rows."""

from typing import Any

import numpy as np

from ..backend import Array, is_array

BLOCK_CELLS = 2**20


def dense(matrix: Any) -> Array:
    return matrix if is_array(matrix) else matrix.toarray()


def sample_of(rows: Array, size: int) -> Array:
    if len(rows) <= size:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, size, replace=False))


def blocks_of(rows: Array, width: int, cells: int = BLOCK_CELLS) -> list[Array]:
    return np.array_split(rows, min(len(rows), 1 + len(rows) * width // cells))
