"""Find the thresholds at which a target jumps.

Quantile bins blur a threshold, and a network needs many rows to pick one out from among irrelevant
columns. So small trees propose thresholds, and those that prove sharp get an input of their own.
"""

import math
from collections.abc import Iterator

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from ..backend import Array

_LEAVES, _LEAF_ROWS, _NEAR_ROWS = 16, 5, 10
# For each tree, the share of a side's rows that is near a split. Later trees see more curvature.
_REACHES = (0.5, 0.125, 0.125)
_OUTLIER, _LEAST_NOISE = 5.0, 1e-4  # In scaled units.
# Gains in the sum of squares, in units of the noise's variance.
_OVER_CHANCE = 2.5  # Times the logarithm of the splits tried. Chance reaches about 2.
_OVER_LINE = 6.0
# A threshold midway between two values might be a third value, which rounding would then decide.
_OFF_CENTRE = math.sqrt(2) / 3


def _variance(y: Array) -> float:
    return float(y.var(axis=0).sum())


def _gain(shape: Array, y: Array) -> float:
    """The sum of squares of `y` that a straight line in `shape` explains."""
    shape = shape - shape.mean()
    return float(np.sum((shape @ (y - y.mean(axis=0))) ** 2) / (shape @ shape))


def _is_jump(z: Array, y: Array, below: int, tried: int, least_noise: float, reach: float) -> bool:
    """Whether `y` jumps after the first `below` entries of the sorted `z`."""
    step = np.arange(len(z)) >= below
    # The smaller side's scatter counts most, as in Welch's test: a few wild rows are no jump.
    noise = (len(z) - below) * _variance(y[:below]) + below * _variance(y[below:])
    noise = max(noise / len(z), least_noise)
    if _gain(step, y) < _OVER_CHANCE * math.log(tried) * max(noise, _variance(y)):
        return False
    # Seen from nearby, a smooth rise is a line, and a jump is still a step.
    for share in reach, reach / 4:  # From afar, a staircase is a line too.
        left, right = (max(min(n, _NEAR_ROWS), int(n * share)) for n in (below, len(z) - below))
        near = slice(below - left, below + right)
        if _gain(step[near], y[near]) - _gain(z[near], y[near]) > _OVER_LINE * noise:
            return True
    return False


def _splits_at_jumps(z: Array, y: Array, reach: float) -> Iterator[tuple[int, float, Array]]:
    """The column, the threshold and the rows of each split of a tree that is at a jump."""
    model = DecisionTreeRegressor(
        max_leaf_nodes=_LEAVES, min_samples_leaf=_LEAF_ROWS, random_state=0
    )
    members, tree = model.fit(z, y).decision_path(z).tocsc(), model.tree_
    # A few rows that were picked for being alike would understate the noise.
    least_noise = max(_variance(y - model.predict(z).reshape(y.shape)), _LEAST_NOISE)
    for node in np.flatnonzero(tree.feature >= 0):
        column, rows = int(tree.feature[node]), members[:, [node]].indices
        rows = rows[np.argsort(z[rows, column], kind="stable")]
        values = z[rows, column].astype(np.float64)
        below = tree.n_node_samples[tree.children_left[node]]
        if _is_jump(values, y[rows], below, z.size, least_noise, reach):
            low, high = values[below - 1 : below + 1]
            yield column, low + _OFF_CENTRE * (high - low), rows


def _unexplained(y: Array, columns: list[Array]) -> Array:
    design = np.column_stack(columns)
    return y - design @ np.linalg.lstsq(design, y)[0]


def find_jumps(z: Array, y: Array) -> list[tuple[int, float]]:
    """Columns and thresholds, in order, for a float32 matrix `z` and targets of about unit size."""
    y = y.clip(-_OUTLIER, _OUTLIER)
    # Trends and large jumps hide smaller ones, so later trees get what those leave unexplained.
    known = [np.ones(len(z)), *(z.T.clip(-_OUTLIER, _OUTLIER) if len(z) > 4 * z.shape[1] else ())]
    jumps = set()
    for tree, reach in enumerate(_REACHES):
        found = list(_splits_at_jumps(z, _unexplained(y, known) if tree else y, reach))
        if tree and not found:
            break
        for column, threshold, rows in found:
            jumps.add((column, threshold))
            above, inside = z[:, column] > threshold, np.bincount(rows, minlength=len(z)) > 0
            known += [above, inside & above, inside & ~above]
    return sorted(jumps)
