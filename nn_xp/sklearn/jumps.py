"""Find the thresholds at which a target jumps.

Quantile bins blur a threshold, and a network needs many rows to pick one out from among irrelevant
columns. So a small tree proposes thresholds, and those that prove sharp get an input of their own.
"""

import math

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from ..backend import Array

_LEAVES, _LEAF_ROWS, _NEAR_ROWS = 16, 5, 10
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


def _is_jump(z: Array, y: Array, below: int, tried: int, least_noise: float) -> bool:
    """Whether `y` jumps after the first `below` entries of the sorted `z`."""
    step = np.arange(len(z)) >= below
    # The smaller side's scatter counts most, as in Welch's test: a few wild rows are no jump.
    noise = (len(z) - below) * _variance(y[:below]) + below * _variance(y[below:])
    noise = max(noise / len(z), least_noise)
    if _gain(step, y) < _OVER_CHANCE * math.log(tried) * noise:
        return False
    # Seen from nearby, a smooth rise is a line, and a jump is still a step.
    left, right = (max(min(side, _NEAR_ROWS), side // 2) for side in (below, len(z) - below))
    near = slice(below - left, below + right)
    return _gain(step[near], y[near]) - _gain(z[near], y[near]) > _OVER_LINE * noise


def find_jumps(z: Array, y: Array) -> list[tuple[int, float]]:
    """Columns and thresholds, in order, for a float32 matrix `z` and targets of about unit size."""
    model = DecisionTreeRegressor(
        max_leaf_nodes=_LEAVES, min_samples_leaf=_LEAF_ROWS, random_state=0
    )
    members, tree = model.fit(z, y).decision_path(z).tocsc(), model.tree_
    # A few rows that were picked for being alike would understate the noise.
    least_noise = max(_variance(y - model.predict(z).reshape(y.shape)), 1e-12)
    jumps = set()
    for node in np.flatnonzero(tree.feature >= 0):
        column, rows = int(tree.feature[node]), members[:, [node]].indices
        rows = rows[np.argsort(z[rows, column], kind="stable")]
        values = z[rows, column].astype(np.float64)
        below = tree.n_node_samples[tree.children_left[node]]
        if _is_jump(values, y[rows], below, z.size, least_noise):
            low, high = values[below - 1 : below + 1]
            jumps.add((column, low + _OFF_CENTRE * (high - low)))
    return sorted(jumps)
