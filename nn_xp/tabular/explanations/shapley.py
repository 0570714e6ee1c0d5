"""Shapley values, by walks from a background row to the row that is explained.

A walk changes one column at a time, and credits each with its step in the prediction (Štrumbelj and
Kononenko, 2010). So the values add up exactly. Each order is also walked backwards, which is exact
for interactions of two columns (Mitchell and others, 2022).
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...backend import HOST, Array, is_array, to_numpy
from ...checks import unexpected
from ..parsing.schema import Schema, Table
from ..parsing.terms import Terms

Predict: TypeAlias = Callable[[Table], Array]  # From a table with no keys to `(rows, outputs)`.
MAX_COLUMNS = 4096  # That may differ. A walk takes time in proportion to their square.
_STEPS, _LEAST_PAIRS, _MOST_PAIRS = 12_800, 16, 1024  # For a row.
_USUAL_COLUMNS, _CHUNK_CELLS = 50, 2**18


def pairs_for(columns: int) -> int:
    """How many pairs of walks explain a row. Few columns make a step cheap, and so allow more."""
    steps = _STEPS * max(1, _USUAL_COLUMNS / columns) ** 0.5
    return int(np.clip(steps / (2 * columns), _LEAST_PAIRS, _MOST_PAIRS))


class Walks:
    """From the rows of `background` to those of `table`."""

    def __init__(self, schema: Schema, table: Table, background: Table) -> None:
        self._schema, self._table, self._background = schema, table, background
        # Both tables as one, in which the background comes last.
        self._numbers = _stacked(table.numbers, background.numbers)
        self._terms = list(map(Terms.followed_by, table.terms, background.terms))
        rng = np.random.default_rng(0)
        self._fingerprints = [each.times(rng.random((each.size, 1)))[:, 0] for each in self._terms]
        filled = np.ravel((self._numbers != 0).sum(axis=1))
        self.most_steps = min(2 * int(filled.max()) + len(self._terms), schema.width) or 1
        if self.most_steps > MAX_COLUMNS:
            expected = f"at most {MAX_COLUMNS:,} columns that may differ, to be explained"
            raise unexpected("X", expected, f"{self.most_steps:,}")

    def shapley_values(
        self,
        whole: Predict,
        members: Sequence[Predict],
        partners: Array,
        seed: int = 0,
        base: Array | None = None,
    ) -> tuple[Array, Array]:
        """The values, `(rows, columns, outputs)`, and the base values, `(rows, outputs)`.

        `whole` is the mean of the `members`, and so are its Shapley values. So a walk needs only
        one member. `partners` are the background's rows, `(members, rows, pairs of walks)`.
        `base` takes the place of the background's mean prediction.
        """
        rng = np.random.default_rng(seed)
        base = whole(self._background).mean(axis=0) if base is None else base
        width, count = self._schema.width, 2 * partners.shape[2]
        values = np.zeros((self._table.length, width, len(base)))
        row_cells = (width if is_array(self._numbers) else self.most_steps) + len(base)
        size = max(1, _CHUNK_CELLS // max(row_cells * self.most_steps, width))
        total = len(values) * count
        for predict, own in zip(members, partners, strict=True):
            at_ends, at_starts = predict(self._table), predict(self._background)
            orders = rng.permuted(np.tile(np.arange(width), (count // 2, 1)), axis=1)
            orders = np.stack([orders, orders[:, ::-1]], axis=1).reshape(count, width)
            for walks in np.array_split(np.arange(total), -(-total // size)):
                rows, turns = np.divmod(walks, count)
                others = own[rows, turns // 2]
                walk, columns, after = self._walked(predict, rows, others, orders[turns], at_ends)
                is_first = np.diff(walk, prepend=-1)[:, None] != 0
                before = np.where(is_first, at_starts[others[walk]], np.roll(after, 1, axis=0))
                np.add.at(values, (rows[walk], columns), after - before)
        values /= count * len(members)
        # Rounding, a given base and each member's share of the background leave some over.
        answers, sizes = whole(self._table), np.abs(values)
        left, totals = answers - base - values.sum(axis=1), sizes.sum(axis=1)
        values += sizes / (totals + HOST.tiny)[:, None] * left[:, None]
        return values, np.where(totals > 0, base, answers)  # With no step, no column can take it.

    def _walked(
        self, predict: Predict, rows: Array, others: Array, orders: Array, at_ends: Array
    ) -> tuple[Array, Array, Array]:
        """For each step of some walks: its walk, its column, and the prediction after it."""
        others, small = self._table.length + others, np.min_scalar_type(self._schema.width)
        walk, turn = np.nonzero(np.take_along_axis(self._differ(rows, others), orders, axis=1))
        after, is_inner = at_ends[rows[walk]], np.diff(walk, append=-1) == 0
        if is_inner.any():
            turns = np.empty(orders.shape, small)
            np.put_along_axis(turns, orders, np.arange(orders.shape[1]), axis=1)
            table = self._mixed(rows, others, turns, walk[is_inner], turn[is_inner].astype(small))
            after[is_inner] = predict(table)
        return walk, orders[walk, turn], after

    def _differ(self, rows: Array, others: Array) -> Array:
        """Whether each pair of rows differs in each column. Elsewhere a walk takes no step."""
        layout, found = self._schema.layout, np.zeros((len(rows), self._schema.width), bool)
        one, other = self._numbers[rows], self._numbers[others]
        differ = one != other
        if is_array(one):
            differ &= ~(np.isnan(one) & np.isnan(other))
        pairs, places = differ.nonzero()
        found[pairs, layout.number_column[places]] = True
        for column, each in zip(layout.term_column, self._fingerprints, strict=True):
            found[:, column] |= each[rows] != each[others]
        return found

    def _mixed(self, rows: Array, others: Array, turns: Array, walk: Array, turn: Array) -> Table:
        """For each step, the columns of its row up to this turn, and then those of the other."""
        layout, rows, others = self._schema.layout, rows[walk], others[walk]
        terms = [
            each.take(np.where(turns[walk, column] <= turn, rows, others))
            for each, column in zip(self._terms, layout.term_column, strict=True)
        ]
        one, other = self._numbers[rows], self._numbers[others]
        turns = turns[:, layout.number_column]
        if is_array(one):
            np.copyto(other, one, where=turns[walk] <= turn[:, None])
            return Table(self._table.device.move(other), terms, HOST)
        for matrix, is_left_out in (one, np.greater), (other, np.less_equal):
            steps = np.arange(len(walk)).repeat(np.diff(matrix.indptr))
            matrix.data[is_left_out(turns[walk[steps], matrix.indices], turn[steps])] = 0
        return Table(one + other, terms, HOST)


def _stacked(*matrices: Any) -> Any:
    """In doubles on the host, and sparse if any is."""
    matrices = tuple(to_numpy(each) if is_array(each) else each for each in matrices)
    if all(map(is_array, matrices)):
        return np.concat(matrices, dtype=np.float64)
    from scipy import sparse

    return sparse.vstack(list(map(sparse.csr_array, matrices)), "csr", np.float64)
