"""Name targets that look like marks of failed runs, such as -9999, or like slips of typing."""

import warnings

import numpy as np

from ..backend import Array

_APART, _MOST_VALUES, _LEAST_OTHER_VALUES = 30, 3, 3


def _far_off(values: Array) -> Array:
    """The places of a few values that are many times as far from the median as all the others."""
    distances = np.abs(values - np.quantile(values, 0.5, method="lower"))
    tail = np.unique(distances)[_LEAST_OTHER_VALUES - 1 :][-_MOST_VALUES - 1 :]
    reach = tail[:-1][tail[1:] / _APART > tail[:-1]].min(initial=np.inf)
    far = np.flatnonzero(distances > reach)
    return far if 3 * len(far) <= len(values) else far[:0]


def warn_of_far_targets(y: Array, rows: Array) -> None:
    """They may be a narrow peak, so only the user can say that they are wrong."""
    for column, values in enumerate(y.T):
        if len(far := _far_off(values)):
            name = f"y, column {column}" if y.shape[1] > 1 else "y"
            found = ", ".join(f"{values[i]:g} in row {rows[i]}" for i in far[:3])
            warnings.warn(
                f"{name}: {len(far)} target(s) lie far from all the others and will dominate the "
                f"fit: {found}. If they are errors, drop those rows or give them a weight of 0",
                stacklevel=5,
            )
            return
