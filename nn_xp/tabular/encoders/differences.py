"""What one number leaves of another that it follows closely, such as a price for its size.

Two such columns share most of their variance. What tells them apart is then too small for the first
layer to find, and too fine for the bins of either. So it is binned as a number of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ...backend import HOST, Array, Device, to_numpy
from ...tags import stored
from ..sampling import dense, sample_of
from .numeric import FEW_VALUES, PiecewiseLinear, Scaling, bins_for, quantiles, some_rows

_SAMPLE_ROWS = 10_000
_PARTNERS, _LEAST_CORRELATION = 2, 0.5  # For each number, by Spearman's rank correlation.
_BINS, _MAX_BINS_IN_ALL = 12, 1200
_LEAST_WIDTH = 1e-3  # A narrower bin would magnify the rounding of the two numbers.


@stored("Differences")
@dataclass(frozen=True, eq=False)
class Differences:
    """`z[first] - slope * z[second] - centre`, or 0 if either is missing."""

    first: Array
    second: Array
    slope: Array
    centre: Array

    def transform(self, device: Device, z: Array, missing: Array) -> Array:
        first, second = self._ends(device, z)
        found = first - device.floats(self.slope) * second - device.floats(self.centre)
        return device.xp.where(self._are_missing(device, missing), 0.0, found)

    def vjp(self, device: Device, missing: Array, cotangent: Array) -> Array:
        """From `(rows, outputs, differences)` to `(rows, outputs, numbers)`."""
        eye = np.eye(missing.shape[1])
        cotangent = cotangent * ~self._are_missing(device, missing)[:, None, :]
        slopes = eye[self.first] - self.slope[:, None] * eye[self.second]
        return device.matmul(cotangent, device.floats(slopes))

    def _ends(self, device: Device, matrix: Array) -> list[Array]:
        return [device.xp.take(matrix, device.move(i), axis=1) for i in (self.first, self.second)]

    def _are_missing(self, device: Device, missing: Array) -> Array:
        return device.xp.logical_or(*self._ends(device, missing))


def with_differences(
    bins: PiecewiseLinear, scaling: Scaling, numbers: Any, rows: Array
) -> tuple[PiecewiseLinear, Differences | None]:
    """Those among the numbers that have `bins`. Their own bins follow, as of further numbers."""
    if len(binned := np.unique(bins.column)) < 2:
        return bins, None
    sample = to_numpy(dense(some_rows(numbers, sample_of(rows, _SAMPLE_ROWS))))
    with HOST.active():
        z, missing = scaling.scaled(HOST, sample.astype(np.float64))
    pairs = sorted(set(_partners(z, binned)))
    most = min(_BINS, _MAX_BINS_IN_ALL // max(len(pairs), 1))
    found, spans = [], []
    for first, second in pairs:
        y, x = z[:, [first, second]][~missing[:, [first, second]].any(axis=1)].T
        count, slope = bins_for(len(x), most), _median_slope(x, y)
        if not (count and slope):
            continue
        centre = np.median(y - slope * x)
        edges = quantiles(np.sort(y - slope * x - centre), count)
        edges = edges[np.diff(edges, prepend=-np.inf) > _LEAST_WIDTH]
        if len(edges) > 2:
            spans += [(z.shape[1] + len(found), a, b - a) for a, b in pairwise(edges)]
            found.append((first, second, slope, centre))
    if not found:
        return bins, None
    return bins.extended(spans), Differences(*map(np.array, zip(*found, strict=True)))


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
