"""Find the pairs of closely related numbers whose difference tells of the target."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ..backend import Array, to_numpy
from .encoders.differences import Differences
from .encoders.encoding import Encoding
from .encoders.inputs import Inputs
from .encoders.numeric import FEW_VALUES, bins_for, quantiles
from .encoders.target import EVIDENCE, random_effect
from .linear_skip import LinearModels
from .sampling import sample_of
from .targets import Targets

_SAMPLE_ROWS = 10_000
_PARTNERS, _LEAST_CORRELATION = 2, 0.5  # For each number, by Spearman's rank correlation.
_BINS, _MAX_PAIRS = 12, 96
_LEAST_WIDTH = 1e-3  # A narrower bin would magnify the rounding of the two numbers.


def with_differences(inputs: Inputs, targets: Targets) -> Encoding:
    """The encoding of `inputs`, with bins for those differences after the numbers' own."""
    encoding, rows = inputs.encoding, sample_of(targets.used, _SAMPLE_ROWS)
    binned = np.setdiff1d(encoding.bins.column, np.flatnonzero(encoding.number_directions))
    if len(binned) < 2:
        return encoding
    with inputs.device.active():
        block = inputs.block(rows)
        z, missing = to_numpy(block.z), to_numpy(block.missing)
    if not (pairs := sorted(set(_partners(z, binned)))):
        return encoding
    # A strong slope would hide a difference's effect in `y`, and a linear model may take it away.
    y = targets.response()
    responses = y[rows], LinearModels(inputs, targets).residuals(y, rows)[0]
    found = []
    for first, second in pairs:
        has_both = ~missing[:, [first, second]].any(axis=1)
        a, b = z[has_both, first], z[has_both, second]
        count, slope = bins_for(len(a), _BINS), _median_slope(b, a)
        if not (count and slope):
            continue
        centre = np.median(a - slope * b)
        ordered = np.sort(difference := a - slope * b - centre)
        edges = _edges(ordered, count)
        alone, own = (
            np.hstack([_one_hot(a, count), _one_hot(b, count)]),
            _one_hot(difference, count),
        )
        evidence = max(_evidence(own, alone, each[has_both]) for each in responses)
        if evidence > EVIDENCE:
            low, lower, _, upper, high = quantiles(ordered, 4)
            spread = max(upper - lower, _BINS * _LEAST_WIDTH)
            found.append((evidence, (first, second, slope, centre, spread, low, high), edges))
    if not found:
        return encoding
    strongest = sorted(found, key=lambda each: -each[0])[:_MAX_PAIRS]
    _, fields, all_edges = zip(*sorted(strongest, key=lambda each: each[1]), strict=True)
    spans = [
        (column, start, stop - start)
        for column, edges in enumerate(all_edges, z.shape[1])
        for start, stop in pairwise(edges)
    ]
    differences = Differences(*map(np.array, zip(*fields, strict=True)))
    return replace(encoding, bins=encoding.bins.extended(spans), differences=differences)


def _partners(z: Array, columns: Array) -> Iterator[tuple[int, int]]:
    from scipy.stats import rankdata

    columns = [i for i in columns.tolist() if len(np.unique(z[:, i])) > FEW_VALUES]
    if len(columns) < 2:
        return
    # Rounded, so that equal correlations are told apart by their order alone.
    correlations = abs(np.corrcoef(rankdata(z[:, columns], axis=0).T)).round(9)
    np.fill_diagonal(correlations, 0)
    for own, row in zip(columns, correlations, strict=True):
        for best in np.argsort(-row, kind="stable")[:_PARTNERS]:
            if row[best] > _LEAST_CORRELATION:
                yield min(own, columns[best]), max(own, columns[best])


def _median_slope(x: Array, y: Array) -> float:
    """Between random pairs of points that differ in both (Sen, 1968), or 0 if there are none."""
    order = np.random.default_rng(0).permutation(np.lexsort([y, x]))  # Whatever the rows' order.
    run, rise = np.diff(x[order]), np.diff(y[order])
    differ = (run != 0) & (rise != 0)
    return float(np.median(rise[differ] / run[differ])) if differ.any() else 0.0


def _edges(ordered: Array, count: int) -> Array:
    edges = quantiles(ordered, count)
    return edges[np.diff(edges, prepend=-np.inf) > _LEAST_WIDTH]


def _one_hot(x: Array, count: int) -> Array:
    """Of its bins."""
    return np.eye(count)[np.searchsorted(_edges(np.sort(x), count)[1:-1], x)]


def _evidence(own: Array, others: Array, y: Array) -> float:
    """That the bins `own` explain some of what the `others` leave of `y`, `(rows, outputs)`."""
    y = y - others @ np.linalg.lstsq(others.T @ others, others.T @ y)[0]
    return random_effect(own.sum(axis=0), own.T @ y, np.sum(y**2), len(y))[1]
