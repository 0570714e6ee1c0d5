"""How a table's numbers are scaled and cut into pieces. No target is read."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ..backend import Array, device_of, is_array, to_numpy
from ..tags import stored

FAR = 1e9  # Scaled numbers are held within this, so that their squares fit in float32.
BLOCK_CELLS = 2**20
_SAMPLE_ROWS, _SAMPLE_CELLS = 100_000, 2**24
_COMMON = 0.2


@stored("Scaling")
@dataclass(frozen=True, eq=False)
class Scaling:
    """All but `centre` and `scale` are in units of `z = (x - centre) / scale`."""

    centre: Array  # These five have an entry for each number.
    scale: Array
    low: Array  # The range of the training rows.
    high: Array
    constant: Array
    piece_column: Array  # These three have one for each piece.
    piece_start: Array
    piece_width: Array
    gap_column: Array

    @classmethod
    def identity(cls, count: int) -> "Scaling":
        none, zeros = np.zeros(0, np.int64), np.zeros(count)
        return cls(zeros, zeros + 1, zeros - FAR, zeros + FAR, zeros > 0, none, none, none, none)

    @classmethod
    def fitted(cls, numbers: Any, rows: Array, is_robust: bool, bins: Array) -> "Scaling":
        """Learnt from some rows, with up to `bins[i]` pieces for number `i`."""
        centre, scale, pieces = [], [], []
        for index, values in enumerate(_sampled_columns(numbers, rows)):
            least, lower, middle, upper, most = _quantiles(values, 4)
            spread = (upper - lower) or (most - least) / 2
            if not is_robust and least < most:
                middle, spread = values.mean(), (values / spread).std() * spread
            centre.append(middle)
            scale.append(spread or max(abs(middle), 1.0))
            if bins[index] > 1:
                for ends in _pieces(values, bins[index]):
                    ends = np.clip((ends - middle) / scale[-1], -FAR, FAR)
                    ends = ends[np.diff(ends, prepend=-np.inf) > 1e-5 * np.maximum(abs(ends), 1e-3)]
                    pieces += [(index, start, stop - start) for start, stop in pairwise(ends)]
        column, start, width = np.reshape(pieces, (-1, 3)).T.copy()
        least, most, has_gaps = _extremes(numbers, rows)
        low, high = (np.nan_to_num((end - centre) / scale).clip(-FAR, FAR) for end in (least, most))
        ends = np.array(centre), np.array(scale), low, high, low == high
        return cls(*ends, column.astype(np.int64), start, width, np.flatnonzero(has_gaps))


def dense(matrix: Any) -> Array:
    return matrix if is_array(matrix) else matrix.toarray()


def sample_of(rows: Array, size: int) -> Array:
    if len(rows) <= size:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, size, replace=False))


def _some_rows(numbers: Any, rows: Array) -> Any:
    return numbers[device_of(numbers).move(rows) if is_array(numbers) else rows]


def _extremes(numbers: Any, rows: Array) -> tuple[Array, Array, Array]:
    """Each column's least and greatest value, and whether it has gaps."""
    width = numbers.shape[1]
    least, most, has_gaps = np.full(width, np.nan), np.full(width, np.nan), np.zeros(width, bool)
    for part in np.array_split(rows, min(len(rows), 1 + len(rows) * width // BLOCK_CELLS)):
        block = to_numpy(dense(_some_rows(numbers, part)))
        least, most = np.fmin(least, np.fmin.reduce(block)), np.fmax(most, np.fmax.reduce(block))
        has_gaps |= np.isnan(block).any(axis=0)
    return least, most, has_gaps


def _sampled_columns(numbers: Any, rows: Array) -> Iterator[Array]:
    """Each column, sorted and without gaps, over a bounded sample of `rows`."""
    width = numbers.shape[1]
    rows = sample_of(rows, min(_SAMPLE_ROWS, max(2000, _SAMPLE_CELLS // max(width, 1))))
    sample = _some_rows(numbers, rows)
    sample = sample if is_array(sample) else sample.tocsc()
    step = max(1, BLOCK_CELLS // len(rows))
    for start in range(0, width, step):
        block = to_numpy(dense(sample[:, start : start + step]))
        block = np.sort(block.T.astype(np.float64, order="C"), axis=1)
        for column, gaps in zip(block, np.isnan(block).sum(axis=1), strict=True):
            yield column[: len(column) - gaps] if gaps < len(column) else np.zeros(1)


def _quantiles(ordered: Array, bins: int) -> Array:
    return ordered[np.round(np.arange(bins + 1) * ((len(ordered) - 1) / bins)).astype(int)]


def _pieces(ordered: Array, bins: int) -> Iterator[Array]:
    """Runs of the ends of a column's pieces: its quantiles, and the sides of a common value."""
    values, counts = np.unique(ordered, return_counts=True)
    edges = np.unique(_quantiles(ordered, bins))
    if len(edges) < bins / 2:  # One value, often 0, took most of them. Cap each value's share.
        capped = np.repeat(values, np.minimum(counts, max(1, len(ordered) // bins)))
        edges = np.unique(_quantiles(capped, min(8, bins)))
    if len(edges) > 2:
        yield edges
    if len(values) > 8:  # To have none of something often differs from having a little.
        for common in np.flatnonzero(counts > _COMMON * len(ordered)):
            yield values[max(common - 1, 0) : common + 2]
