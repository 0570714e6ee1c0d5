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

_CELLS = 2**17  # Of the training table, or as many rows as the made-up ones take after.
_SPARSE_COLUMNS = 1024  # Of a sparse matrix, the fullest so many are kept.


@stored("Background")
@dataclass(frozen=True, eq=False)
class Background:
    places: Array  # Of its numbers among a table's. The others are 0.
    numbers: Array
    terms: list[list[Array]]  # The starts, indices and weights of each `Terms`.

    @classmethod
    def fitted(cls, layout: Layout, table: Table, rows: Array) -> "Background | None":
        """None for a table that is too wide to explain."""
        rng, places, numbers = (
            np.random.default_rng(0),
            np.arange(len(layout.is_whole)),
            table.numbers,
        )
        if not is_array(numbers):
            filled = np.bincount(numbers[rows].nonzero()[1], minlength=len(places))
            places = np.sort(np.argsort(-filled, kind="stable")[:_SPARSE_COLUMNS])
        owners = layout.number_column[places]
        columns = np.union1d(owners, layout.term_column)
        if len(columns) > MAX_COLUMNS:
            return None
        count = pairs_for(len(columns))
        rows = sample_of(rows, max(COMMON * count, _CELLS // len(columns)))
        with table.device.active():
            numbers = to_numpy(
                dense(numbers[table.device.move(rows)][:, table.device.move(places)])
            )
        terms = [each.take(rows) for each in table.terms[: len(layout.term_column)]]
        mixes = _mixes(rng, len(rows), count)

        made_up, made_up_terms = np.empty((count, len(places))), {}
        for column in columns:
            own = np.flatnonzero(owners == column).tolist()
            theirs = [i for i, owner in enumerate(layout.term_column) if owner == column]
            # A date is in the order of its trend, and a category in that of its levels.
            key = numbers[:, own[0]] if len(own) else terms[theirs[0]].firsts
            donors = _donors(rng, key, mixes)
            for i in own:
                made_up[:, i] = _blurred(numbers[:, i])[donors]
            for i in theirs:
                is_text = layout.term_kinds[i] == "words"
                found = _mixed(rng, terms[i], mixes) if is_text else terms[i].take(donors)
                made_up_terms[i] = list(found[:3])
        return cls(places, made_up, list(made_up_terms.values()))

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


def _donors(rng: np.random.Generator, key: Array, mixes: Array) -> Array:
    """For each made-up row, the training row that gives it this column's cell."""
    order, count = np.lexsort([rng.random(len(key)), key]), len(mixes)
    ranks = key[order].searchsorted(key) + key[order].searchsorted(key, "right")
    places = np.lexsort([rng.random(count), ranks[mixes].sum(axis=1)]).argsort()
    return order[(2 * places + 1) * len(key) // (2 * count)]


def _blurred(values: Array) -> Array:
    """A value that few rows have becomes the mean of a few neighbours in their order."""
    values, order = values.astype(np.float64), np.argsort(values)
    _, levels, counts = np.unique(values, return_inverse=True, return_counts=True)
    order = order[np.isfinite(values[order])]
    runs = np.arange(len(order)) * max(len(order) // COMMON, 1) // max(len(order), 1)
    means = np.bincount(runs, values[order] / np.bincount(runs)[runs])[runs]
    values[order] = np.where(counts[levels[order]] < COMMON, means, values[order])
    return values


def _mixed(rng: np.random.Generator, terms: Terms, mixes: Array) -> Terms:
    """For each made-up row, a share of the words of each row that it takes after."""
    every = terms.take(mixes.ravel())
    is_kept = rng.random(len(every.indices)) < 1 / COMMON
    starts = np.concat([[0], np.cumsum(is_kept)])[every.starts[::COMMON]]
    return Terms(starts, every.indices[is_kept], every.weights[is_kept], terms.size)
