"""Checks of targets and sample weights."""

import math
from collections.abc import Iterator

from ..backend import Array, Backend, precision_of, row_blocks
from ..checks import as_array, require_finite, require_place, unexpected
from ..costs import Cost


def _blocks(home: Backend, array: Array) -> Iterator[Array]:
    """The array as floats, a block at a time: it may be a file that is larger than the memory."""
    rows = max(1, home.block_size // (array.shape[1] if array.ndim == 2 else 1))
    return map(home.floats, row_blocks(array, rows))


def _require_range(
    name: str, home: Backend, array: Array, low: float, high: float, expected: str
) -> None:
    for block in _blocks(home, array):
        for extreme in home.extremes(block):
            if not low <= extreme <= high:
                raise unexpected(name, expected, f"{extreme:g}")


def checked_targets(y: Array, home: Backend, count: int, outputs: int, cost: Cost) -> Array:
    """`y` as a matrix of targets, or as a vector of labels."""
    xp, y = home.xp, as_array("y", y, home)
    require_place("y", y, home, "x")
    shape = tuple(y.shape)
    label_column = shape == (count, 1) and precision_of(y) is None
    if shape not in ((count,), (count, outputs)) and not label_column:
        vector = "" if outputs == 1 else "labels of shape "
        raise unexpected("y", f"shape {(count, outputs)} or {vector}{(count,)}", f"shape {shape}")
    require_finite("y", y)

    if outputs > 1 and shape != (count, outputs):
        expected = f"labels from 0 to {outputs - 1}, or targets of shape {(count, outputs)}"
        _require_range("y", home, y, 0, outputs - 1, expected)
        if precision_of(y) and any(bool(xp.any(b != xp.floor(b))) for b in _blocks(home, y)):
            raise unexpected("y", expected, "a vector with fractions")
        return y[:, 0] if label_column else y

    low, high = cost.targets
    if (low, high) != (-math.inf, math.inf):
        expected = f"targets from {low:g} to {high:g} for {cost.name!r}"
        _require_range("y", home, y, low, high, expected)
    if cost.output == "softmax":
        for block in _blocks(home, y):
            expected = f"rows that sum to 1 for {cost.name!r} (for multi-label data, use 'sigmoid')"
            _require_range("y", home, home.row_sum(block), 0.99, 1.01, expected)
    return y[:, None] if y.ndim == 1 else y


def checked_weights(sample_weight: Array, home: Backend, count: int) -> tuple[Array, float]:
    """The weights, and their sum."""
    weights = as_array("sample_weight", sample_weight, home)
    require_place("sample_weight", weights, home, "x")
    if tuple(weights.shape) != (count,):
        raise unexpected("sample_weight", f"shape {(count,)}", f"shape {tuple(weights.shape)}")
    require_finite("sample_weight", weights)
    _require_range("sample_weight", home, weights, 0, float("inf"), "no negative weight")
    return weights, sum(float(home.xp.sum(block)) for block in _blocks(home, weights))
