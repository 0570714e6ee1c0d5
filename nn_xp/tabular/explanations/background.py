"""Made-up rows that stand for the training table, so that a stored model need hold none of it.

Each column has its training quantiles. Their order follows the mean ranks of a few random rows,
which keeps the columns' rank correlations, as in Iman and Conover (1982).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...backend import HOST, Array, is_array, to_numpy
from ...tags import stored
from ..parsing.columns import COMMON
from ..parsing.schema import Layout, Table
from ..parsing.terms import Terms
from ..sampling import dense, sample_of
from .shapley import MAX_COLUMNS, pairs_for

_CELLS = 2**16  # Of the training table, or as many rows as the made-up ones take after.
_SPARSE_COLUMNS = 1024  # Of a sparse matrix, the fullest so many are kept.


@stored("Background")
@dataclass(frozen=True, eq=False)
class Background:
    places: Array  # Of its numbers among a table's. The others are 0.
    numbers: Array
    terms: list[list[Array]]  # The starts, indices and weights of each `Terms`.
    # The training rows' mean prediction. That of the made-up rows may be far from it.
    base_value: Array | None = None

    @classmethod
    def fitted(cls, layout: Layout, table: Table, rows: Array) -> "Background | None":
        """None for a table that is too wide to explain."""
        rng, device, numbers = np.random.default_rng(0), table.device, table.numbers
        places = np.arange(len(layout.is_whole))
        if not is_array(numbers):
            filled = np.bincount(numbers[rows].nonzero()[1], minlength=len(places))
            places = np.sort(np.argsort(-filled, kind="stable")[:_SPARSE_COLUMNS])
        owners = layout.number_column[places]
        columns = np.union1d(owners, layout.term_column)
        if len(columns) > MAX_COLUMNS:
            return None
        count = pairs_for(len(columns))
        rows = rng.permutation(sample_of(rows, max(COMMON * count, _CELLS // len(columns))))
        with device.active():
            numbers = to_numpy(dense(numbers[device.move(rows)][:, device.move(places)]))
        terms = [each.take(rows) for each in table.terms[: len(layout.term_column)]]
        mixes = _mixes(rng, len(rows), count)

        # A date is in the order of its trend, and a category in that of its levels.
        cells = np.vstack([numbers.T, *(each.firsts for each in terms)], dtype=np.float64)
        _, firsts, owners = np.unique(np.r_[owners, layout.term_column], True, True)
        donors = _donors(rng, cells[firsts], mixes)[owners]
        made_up = np.take_along_axis(_blurred(cells[: len(places)]), donors[: len(places)], axis=1)
        made_up_terms = [
            _mixed(rng, each, mixes) if kind == "words" else each.take(own)
            for each, kind, own in zip(terms, layout.term_kinds, donors[len(places) :], strict=True)
        ]
        return cls(places, made_up.T.copy(), [list(each[:3]) for each in made_up_terms])

    def table(self, layout: Layout) -> Table:
        numbers: Any = self.numbers
        if len(self.places) < (width := len(layout.is_whole)):
            from scipy.sparse import csr_array

            own = csr_array(numbers)
            numbers = csr_array(
                (own.data, self.places[own.indices], own.indptr), (len(numbers), width)
            )
        pairs = zip(self.terms, layout.term_sizes, strict=True)
        return Table(numbers, [Terms._make([*own, size]) for own, size in pairs], HOST)


def _mixes(rng: np.random.Generator, rows: int, count: int) -> Array:
    """For each made-up row, the few training rows that it takes after."""
    return rng.permuted(np.resize(rng.permutation(rows), COMMON * count)).reshape(count, COMMON)


def _donors(rng: np.random.Generator, cells: Array, mixes: Array) -> Array:
    """For each column and made-up row, the training row that gives the cell."""
    from scipy.stats import rankdata

    ranks, count = rankdata(np.nan_to_num(cells, nan=np.inf), axis=1), len(mixes)
    scores = ranks[:, mixes].sum(axis=2) + rng.random((len(cells), count)) / 2
    places = (2 * scores.argsort().argsort() + 1) * cells.shape[1] // (2 * count)
    return np.take_along_axis(ranks.argsort(), places, axis=1)


def _blurred(cells: Array) -> Array:
    """In `(columns, rows)`, a value that few rows have becomes the mean of a few neighbours."""
    ordered, starts = np.sort(cells), cells.shape[1] * np.arange(len(cells))[:, None]
    is_finite = np.isfinite(ordered)
    count = is_finite.sum(axis=1, keepdims=True).clip(1)
    runs = (starts + (is_finite.cumsum(axis=1) - 1) * (count // COMMON).clip(1) // count)[is_finite]
    values = ordered[is_finite]
    is_new = ordered != np.pad(ordered[:, :-1], [(0, 0), (1, 0)], constant_values=np.nan)
    levels = np.cumsum(is_new[is_finite])
    means = np.bincount(runs, values / np.bincount(runs)[runs])[runs]
    ordered[is_finite] = np.where(np.bincount(levels)[levels] < COMMON, means, values)
    result = np.empty_like(cells)
    np.put_along_axis(result, cells.argsort(), ordered, axis=1)
    return result


def _mixed(rng: np.random.Generator, terms: Terms, mixes: Array) -> Terms:
    """For each made-up row, a share of the words of each row that it takes after."""
    every = terms.take(mixes.ravel())
    is_kept = rng.random(len(every.indices)) < 1 / COMMON
    starts = np.concat([[0], np.cumsum(is_kept)])[every.starts[::COMMON]]
    return Terms(starts, every.indices[is_kept], every.weights[is_kept], terms.size)
