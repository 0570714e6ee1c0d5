"""Fit the straight line that stands beside each network, on that network's own rows.

A network that must undo a wrong line does worse than one with none. So it trains beside only the
slopes that prove straight, and the whole line is blended in afterwards, as far as that helps.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..backend import Array, to_numpy
from ..tabular.encoding import Encoding, Role
from ..tabular.ensemble import Line
from ..tabular.inputs import Inputs
from ..tabular.numbers import BLOCK_CELLS, sample_of
from .goal import Goal
from .ridge import Ridge, fit_ridge

_MAX_ROWS, _MAX_CELLS, _MAX_WORK = 100_000, 2**23, 1e10
_MAX_OUTPUTS, _MAX_OFFSETS = 64, 2**26
_HEAVY = 6.0  # In interquartile ranges from the median.
_CERTAIN = 4.0  # In standard errors.
_FLAG_SCALE = 0.3
_BINS, _BENT = 10, 0.02  # A straight slope explains 50 times as much as its bends would.
_BENT_TREND = 0.3
_STRONG = 0.25  # Of the variance that the line leaves.
_NEAR, _FAR = 0.5, 1000.0  # How far a slope is followed beyond the training rows, in their ranges.


def suits(encoding: Encoding, goal: Goal, members: int) -> bool:
    is_small = goal.outputs <= _MAX_OUTPUTS and members * len(goal.y) * goal.outputs <= _MAX_OFFSETS
    return is_small and encoding.kind == "robust"


def blank_line(inputs: Inputs, is_far: Array = False) -> Line:
    scaling = inputs.encoding.scaling
    reach = np.where(is_far, _FAR, _NEAR) * (scaling.high - scaling.low)
    return Line(np.zeros((1, 1, 1)), scaling.low - reach, scaling.high + reach)


def design_of(inputs: Inputs, line: Line, rows: Array) -> Array:
    parts = np.array_split(rows, min(len(rows), 1 + len(rows) * len(line.low) // BLOCK_CELLS))
    with inputs.home.active():
        blocks = (inputs.block(inputs.home.move(part)) for part in parts)
        return np.concat([to_numpy(line.design(inputs, block)) for block in blocks], dtype=float)


def designs_of(inputs: Inputs, line: Line) -> Callable[[Array], Array]:
    """`design_of` for one member's rows after another's. A design that they share is made once."""
    width = len(line.low) + int(inputs.encoding.is_plain.sum())
    if inputs.copies > 1 or inputs.shape[0] > min(_MAX_ROWS, _MAX_CELLS / max(width, 1)):
        return partial(design_of, inputs, line)
    return partial(np.take, design_of(inputs, line, np.arange(inputs.shape[0])), axis=0)


class DesignColumns:
    """Which columns of a line's design are used, and how."""

    def __init__(self, inputs: Inputs, with_effects: bool) -> None:
        encoding, scaling = inputs.encoding, inputs.encoding.scaling
        plain = encoding.is_plain
        count, roles, sources = len(scaling.centre), encoding.roles[plain], encoding.sources[plain]
        self.is_heavy = np.maximum(-scaling.low, scaling.high) > _HEAVY
        # A heavy tail gets a slope of its own, beside that of the clipped number. Terms that have
        # effects are left to those.
        used = ~np.isin(sources, sources[roles == Role.EFFECT])
        used[:count], used[roles == Role.EFFECT] = self.is_heavy, with_effects
        self.used = np.concat([~scaling.constant, used])
        self.least_scale = np.concat([np.zeros(count), _FLAG_SCALE * (roles == Role.FLAG)])

    def sample(self, rows: Array) -> Array:
        width = max(1, int(self.used.sum()))
        by_work = max(_MAX_WORK / width**2, math.sqrt(_MAX_WORK / width))
        return sample_of(rows, int(min(_MAX_ROWS, max(_MAX_CELLS / width, 500), by_work)))


class Lines(NamedTuple):
    straight: Line  # Only the trends, and the slopes that are strong and do not bend.
    whole: Line


def fit_lines(
    inputs: Inputs, goal: Goal, train: Sequence[Array], is_trend: Array, l2: float
) -> Lines:
    """`train` has each member's rows, and `is_trend` an entry for each number."""
    blank, columns, count = (
        blank_line(inputs),
        DesignColumns(inputs, with_effects=True),
        len(is_trend),
    )
    designs = designs_of(inputs, blank)
    if columns.is_heavy.any():
        # Wild cells must not be followed. There may be only one, so all rows decide for everyone.
        rows = columns.sample(goal.used)
        scores = _fit(designs(rows), goal, rows, columns, l2).scores
        columns.used[:count] &= ~columns.is_heavy | (scores[:count] > _CERTAIN)
    straight, whole, is_kept = [], [], []
    for member, rows in enumerate(map(columns.sample, train)):
        design = designs(rows + member % inputs.copies * inputs.table.length)
        fit = _fit(design, goal, rows, columns, l2)
        is_kept.append(_are_straight(design, fit, is_trend))
        kept = np.concat([is_kept[-1], is_kept[-1], np.zeros(design.shape[1] - 2 * count, bool)])
        slopes = fit.weights[1:] * kept[:, None]
        straight.append(np.vstack([goal.constant(rows) - design.mean(axis=0) @ slopes, slopes]))
        whole.append(fit.weights)
    ends = blank_line(inputs, np.mean(is_kept, axis=0) >= 0.5)
    return Lines(*(Line(np.stack(each), ends.low, ends.high) for each in (straight, whole)))


def _are_straight(design: Array, fit: Ridge, is_trend: Array) -> Array:
    explained = fit.scores[: len(is_trend)] ** 2  # By each number alone, in noise variances.
    found = (explained > _CERTAIN**2) & (is_trend | (explained > _STRONG * len(design)))
    for column in np.flatnonzero(found):
        allowed = (_BENT_TREND if is_trend[column] else _BENT) * explained[column]
        found[column] = _bends(design[:, column], fit.residuals) < allowed
    return found


def _bends(z: Array, residuals: Array) -> float:
    """What bins of a number explain of standardised residuals beyond chance, as a chi-square."""
    edges = np.union1d(np.quantile(z, np.arange(1, _BINS) / _BINS), [-_HEAVY, -2, 2, _HEAVY])
    bins = np.searchsorted(edges, z)
    counts = np.bincount(bins)
    explained = [(np.bincount(bins, own) ** 2 / counts.clip(1)).sum() for own in residuals.T]
    freedom = int(np.count_nonzero(counts)) - 2
    return float(np.mean(explained) - freedom - math.sqrt(2 * max(freedom, 0)))


def _fit(design: Array, goal: Goal, rows: Array, columns: DesignColumns, l2: float) -> Ridge:
    used = columns.used
    y, weights, start = goal.matrix(rows), goal.weights_of(rows), goal.constant(rows)
    found = fit_ridge(design[:, used], y, weights, goal.loss, start, columns.least_scale[used], l2)
    weights, scores = np.zeros((1 + len(used), goal.outputs)), np.zeros(len(used))
    weights[np.concat([[True], used])], scores[used] = found.weights, found.scores
    return Ridge(weights, scores, found.residuals)


def offsets_of(inputs: Inputs, line: Line) -> Array:
    """The line's logits for each member and row of the table, where the table is."""
    home, length = inputs.home, inputs.table.length
    with home.active():
        members = max(len(line.weights), inputs.copies)
        result = home.empty((members, length, line.weights.shape[-1]))
        step = max(1, inputs.block_cells // (line.weights.shape[1] + members * result.shape[-1]))
        for copy in range(inputs.copies):
            own = slice(copy, copy + 1) if inputs.copies > 1 else slice(None)
            for start in range(0, length, step):
                rows = slice(copy * length + start, copy * length + min(start + step, length))
                result[own, start : start + step] = line(inputs, inputs.block(rows), own)
    return result
