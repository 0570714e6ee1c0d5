"""Learn how a table's columns become a network's inputs.

The inputs are, in this order: each number scaled; its piecewise-linear pieces; a step for each
jump of the target; a flag for each column that had gaps; and one for each kept category.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..backend import Array, is_array, to_numpy
from ..checks import unexpected
from .jumps import find_jumps
from .tables import Table

FAR = 1e9  # Scaled numbers are held within this, so that their squares fit in float32.
_SAMPLE_ROWS, _SAMPLE_CELLS = 100_000, 2**24
_MAX_CATEGORIES, _MAX_CATEGORY_FLAGS, _FEW_CATEGORIES = 512, 4096, 64
_MAX_COLUMNS_FOR_JUMPS = 2048  # Their sample of rows is made dense.
_NEGLIGIBLE_WEIGHT = 0.01
BLOCK_CELLS = 2**20
NUMBER, PIECE, JUMP, FLAG = range(4)


@dataclass(frozen=True)
class Encoder:
    """What was learnt from the training table. Its arrays are NumPy's."""

    kind: str | None  # The estimators' `encoding`.
    centre: Array  # These three have an entry for each column of numbers.
    scale: Array
    constant: Array
    piece_column: Array  # These three have one for each piece; the ends are in scaled units.
    piece_start: Array
    piece_stop: Array
    jump_column: Array  # These two have one for each jump; the threshold is in scaled units.
    jump_at: Array
    gap_column: Array
    category_column: list[int]  # Among all the columns.
    categories: list[list[str | None]]

    @property
    def sources(self) -> Array:
        """For each input, a number that it shares with the others from its column."""
        numbers, sizes = np.arange(len(self.centre)), list(map(len, self.categories))
        flags = len(numbers) + np.repeat(np.arange(len(sizes)), sizes)
        parts = [numbers, self.piece_column, self.jump_column, self.gap_column, flags]
        return np.concat(parts).astype(np.int64)

    @property
    def roles(self) -> Array:
        """For each input, whether it is a NUMBER, PIECE, JUMP or FLAG."""
        counts = [len(self.centre), len(self.piece_column), len(self.jump_column)]
        return np.repeat([NUMBER, PIECE, JUMP, FLAG], [*counts, len(self.sources) - sum(counts)])


def dense(numbers: Any, rows: Array | slice) -> Array:
    block = numbers[rows]
    return block if is_array(block) else block.toarray()


def find_gaps(table: Table, allow_gaps: bool) -> Array:
    """Which columns of numbers have gaps. Infinity is refused."""
    numbers, home = table.numbers, table.home
    gaps = np.zeros(numbers.shape[1], dtype=bool)
    if numbers.dtype.kind != "f" or not numbers.size:
        return gaps
    if home.all_finite(numbers if is_array(numbers) else numbers.data):
        return gaps
    step = max(1, BLOCK_CELLS // numbers.shape[1])
    for start in range(0, table.count, step):
        block = to_numpy(dense(numbers, slice(start, start + step)))
        gaps |= np.isnan(block).any(axis=0)
        for row, column in np.argwhere(np.isinf(block) if allow_gaps else ~np.isfinite(block))[:1]:
            expected = "finite numbers" + (" or NaN" if allow_gaps else ", with encoding=None")
            name, value = table.names[table.numeric[column]], block[row, column]
            found = f"{'NaN' if np.isnan(value) else 'infinity'} in row {start + row}"
            raise unexpected(f"X, column {name}", expected, found)
    return gaps


def _sample(rows: Array, width: int) -> Array:
    size = min(_SAMPLE_ROWS, max(2000, _SAMPLE_CELLS // max(width, 1)))
    if len(rows) <= size:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, size, replace=False))


def _sampled_columns(table: Table, rows: Array) -> Iterator[Array]:
    """Each column of numbers, sorted and without gaps, over a bounded sample of `rows`."""
    width = table.numbers.shape[1]
    rows = _sample(rows, width)
    sample = table.numbers[table.home.move(rows)]
    sample = sample if is_array(sample) else sample.tocsc()
    step = max(1, BLOCK_CELLS // len(rows))
    for start in range(0, width, step):
        block = to_numpy(dense(sample, np.s_[:, start : start + step]))
        block = np.sort(block.T.astype(np.float64, order="C"), axis=1)
        for column, gaps in zip(block, np.isnan(block).sum(axis=1), strict=True):
            yield column[: len(column) - gaps] if gaps < len(column) else np.zeros(1)


def _quantiles(ordered: Array, bins: int) -> Array:
    return ordered[np.round(np.arange(bins + 1) * ((len(ordered) - 1) / bins)).astype(int)]


def _edges(ordered: Array, bins: int) -> Array:
    """The ends of a column's pieces: its quantiles."""
    edges = np.unique(_quantiles(ordered, bins))
    if len(edges) < bins / 2:  # One value, often 0, took most of them. Cap each value's share.
        values, counts = np.unique(ordered, return_counts=True)
        capped = np.repeat(values, np.minimum(counts, max(1, len(ordered) // bins)))
        edges = np.unique(_quantiles(capped, min(8, bins)))
    return edges


def _kept_categories(table: Table, rows: Array) -> list[list[str | None]]:
    """The commonest values of each column. The others, like unseen ones, set no flag."""
    most = min(_MAX_CATEGORIES, max(8, _MAX_CATEGORY_FLAGS // max(len(table.categories), 1)))
    kept = []
    for column, (distinct, codes) in table.categories.items():
        counts = np.bincount(codes[rows], minlength=len(distinct))
        least = 1 if np.count_nonzero(counts) <= min(_FEW_CATEGORIES, len(rows) // 2 + 1) else 3
        common = [i for i in np.argsort(-counts, kind="stable")[:most] if counts[i] >= least]
        if counts[common].sum() < len(rows) / 10:
            warnings.warn(
                f"X, column {table.names[column]} is all but ignored, since its values, such as "
                f"{distinct[0]!r}, hardly repeat. Derive numbers from it, or drop it",
                stacklevel=2,
            )
        kept.append(sorted((distinct[i] for i in common), key=lambda text: text or "") or [None])
    return kept


def identity_encoder(columns: int) -> Encoder:
    none, zeros = np.zeros(0, dtype=np.int64), np.zeros(columns)
    return Encoder(None, zeros, zeros + 1, zeros > 0, none, none, none, none, none, none, [], [])


def fit_encoder(table: Table, rows: Array, kind: str | None, bins: int) -> Encoder:
    """Learn an encoding from some of the table's rows, with up to `bins` pieces for a number."""
    with table.home.active():
        gaps = find_gaps(table, allow_gaps=kind is not None)
        if kind is None:
            for column in table.categories:
                raise unexpected(
                    f"X, column {table.names[column]}", "numbers, with encoding=None", "text"
                )
            return identity_encoder(len(table.names))
        centre, scale, constant, pieces = [], [], [], []
        for index, values in enumerate(_sampled_columns(table, rows)):
            least, lower, middle, upper, most = _quantiles(values, 4)
            spread = (upper - lower) or (most - least) / 2
            if kind == "standard" and least < most:
                middle, spread = values.mean(), (values / spread).std() * spread
            centre.append(middle)
            scale.append(spread or max(abs(middle), 1.0))
            constant.append(least == most)
            if kind == "robust" and bins > 1:
                edges = np.clip((_edges(values, bins) - middle) / scale[-1], -FAR, FAR)
                edges = edges[np.diff(edges, prepend=-np.inf) > 1e-5 * np.maximum(abs(edges), 1e-3)]
                pieces += [(index, *ends) for ends in pairwise(edges) if len(edges) > 2]
    column, start, stop = np.reshape(pieces, (-1, 3)).T
    return Encoder(
        kind,
        centre=np.array(centre),
        scale=np.array(scale),
        constant=np.array(constant, dtype=bool),
        piece_column=column.astype(np.int64),
        piece_start=start.copy(),
        piece_stop=stop.copy(),
        jump_column=np.zeros(0, dtype=np.int64),
        jump_at=np.zeros(0),
        gap_column=np.flatnonzero(gaps),
        category_column=list(table.categories),
        categories=_kept_categories(table, rows),
    )


def with_jumps(encoder: Encoder, table: Table, y: Array, weights: Array) -> Encoder:
    """Add steps where `y`, labels or a scaled matrix, jumps."""
    if encoder.kind != "robust" or not 0 < len(encoder.centre) <= _MAX_COLUMNS_FOR_JUMPS:
        return encoder
    outputs = y.shape[1] if y.ndim == 2 else int(y.max()) + 1
    rows = np.arange(len(y))
    if weights is not None:
        rows = rows[weights > _NEGLIGIBLE_WEIGHT * weights.mean()]
    if not len(rows):  # The objective will refuse these weights.
        return encoder
    rows = _sample(rows, len(encoder.centre) * (3 + outputs))
    z = np.empty((len(rows), len(encoder.centre)), np.float32)
    with table.home.active():
        for part in np.array_split(np.arange(len(rows)), 1 + z.size // table.home.block_size):
            numbers = to_numpy(dense(table.numbers, table.home.move(rows[part])))
            z[part] = np.nan_to_num((numbers - encoder.centre) / encoder.scale).clip(-FAR, FAR)
    targets = y[rows] if y.ndim == 2 else y[rows, None] == np.unique(y[rows])
    column, at = np.reshape(find_jumps(z, 1.0 * targets), (-1, 2)).T
    return replace(encoder, jump_column=column.astype(np.int64), jump_at=at.copy())
