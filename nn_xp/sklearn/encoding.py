"""Turn a table's columns into a network's inputs.

The inputs are, in this order: each number scaled; its piecewise-linear pieces; a flag for each
column that had gaps; and one for each kept category.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ..activations import positive
from ..backend import HOST, Array, Backend, is_array, to_numpy
from ..checks import unexpected
from ..data import LazyRows
from .tables import Table, as_number

_SOFT_LIMIT = 3.0
_FAR = 1e9  # Scaled numbers are held within this, so that their squares fit in float32.
_SAMPLE_ROWS, _SAMPLE_CELLS = 100_000, 2**24
_MAX_CATEGORIES, _MAX_CATEGORY_FLAGS, _FEW_CATEGORIES = 512, 4096, 64
_BLOCK_CELLS = 2**20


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
    gap_column: Array
    category_column: list[int]  # Among all the columns.
    categories: list[list[str | None]]

    @property
    def sources(self) -> Array:
        """For each input, a number that it shares with the others from its column."""
        numbers, sizes = np.arange(len(self.centre)), list(map(len, self.categories))
        flags = len(numbers) + np.repeat(np.arange(len(sizes)), sizes)
        return np.concat([numbers, self.piece_column, self.gap_column, flags]).astype(np.int64)

    @property
    def is_piece(self) -> Array:
        after_numbers = np.arange(len(self.sources)) - len(self.centre)
        return (after_numbers >= 0) & (after_numbers < len(self.piece_column))


def _dense(numbers: Any, rows: Array | slice) -> Array:
    block = numbers[rows]
    return block if is_array(block) else block.toarray()


def _survey(table: Table, allow_gaps: bool) -> Array:
    """Which columns of numbers have gaps. Infinity is refused."""
    numbers, home = table.numbers, table.home
    gaps = np.zeros(numbers.shape[1], dtype=bool)
    if numbers.dtype.kind != "f" or not numbers.size:
        return gaps
    if home.all_finite(numbers if is_array(numbers) else numbers.data):
        return gaps
    step = max(1, _BLOCK_CELLS // numbers.shape[1])
    for start in range(0, table.count, step):
        block = to_numpy(_dense(numbers, slice(start, start + step)))
        gaps |= np.isnan(block).any(axis=0)
        for row, column in np.argwhere(np.isinf(block) if allow_gaps else ~np.isfinite(block))[:1]:
            expected = "finite numbers" + (" or NaN" if allow_gaps else ", with encoding=None")
            name, value = table.names[table.numeric[column]], block[row, column]
            found = f"{'NaN' if np.isnan(value) else 'infinity'} in row {start + row}"
            raise unexpected(f"X, column {name}", expected, found)
    return gaps


def _sampled_columns(table: Table, rows: Array) -> Iterator[Array]:
    """Each column of numbers, sorted and without gaps, over a bounded sample of `rows`."""
    width = table.numbers.shape[1]
    size = min(_SAMPLE_ROWS, max(2000, _SAMPLE_CELLS // max(width, 1)))
    if len(rows) > size:
        rows = np.sort(np.random.default_rng(0).choice(rows, size, replace=False))
    sample = table.numbers[table.home.move(rows)]
    sample = sample if is_array(sample) else sample.tocsc()
    step = max(1, _BLOCK_CELLS // len(rows))
    for start in range(0, width, step):
        block = to_numpy(_dense(sample, np.s_[:, start : start + step]))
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
    for distinct, codes in table.categories.values():
        counts = np.bincount(codes[rows], minlength=len(distinct))
        least = 1 if np.count_nonzero(counts) <= min(_FEW_CATEGORIES, len(rows) // 2 + 1) else 3
        common = [
            distinct[i] for i in np.argsort(-counts, kind="stable")[:most] if counts[i] >= least
        ]
        kept.append(sorted(common, key=lambda value: value or "") or [None])
    return kept


def _flag_numbers(name: str, distinct: list[str | None], kept: list[str | None]) -> Array:
    """Each distinct value's place among the kept ones, or -1."""
    by_text = {text: index for index, text in enumerate(kept)}
    # A file with few of the codes may be read as numbers, which turns "007" into 7.
    by_number = {n: i for i, text in enumerate(kept) if text and (n := as_number(text)) is not None}
    given = [as_number(text) for text in distinct if text]
    if len(given) > 1 and None not in given and any(kept) and not by_number:
        raise unexpected(f"X, column {name}", f"text such as {kept[-1]!r}, as in fit", "numbers")
    flags = [by_text.get(text, by_number.get(as_number(text), -1)) for text in distinct]  # type: ignore[arg-type]
    return np.array(flags, np.int16)


def identity_encoder(columns: int) -> Encoder:
    none, zeros = np.zeros(0, dtype=np.int64), np.zeros(columns)
    return Encoder(None, zeros, zeros + 1, zeros > 0, none, none, none, none, [], [])


def fit_encoder(table: Table, rows: Array, kind: str | None, bins: int) -> Encoder:
    """Learn an encoding from some of the table's rows, with up to `bins` pieces for a number."""
    with table.home.active():
        gaps = _survey(table, allow_gaps=kind is not None)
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
                edges = np.clip((_edges(values, bins) - middle) / scale[-1], -_FAR, _FAR)
                edges = edges[np.diff(edges, prepend=-np.inf) > 1e-5 * np.maximum(abs(edges), 1e-3)]
                pieces += [(index, *ends) for ends in pairwise(edges) if len(edges) > 2]
    column, start, stop = np.reshape(pieces, (-1, 3)).T
    return Encoder(
        *(kind, np.array(centre), np.array(scale), np.array(constant, dtype=bool)),
        *(column.astype(np.int64), start.copy(), stop.copy(), np.flatnonzero(gaps)),
        *(list(table.categories), _kept_categories(table, rows)),
    )


class EncodedRows(LazyRows):
    """A table as a network's inputs, computed a block of rows at a time."""

    def __init__(self, encoder: Encoder, table: Table, precision: str) -> None:
        self.encoder, self.table, self.precision = encoder, table, precision
        self.home = home = table.home.at(precision)
        self.shape = (table.count, len(encoder.sources))
        with home.active():
            self._has_gaps = _survey(table, allow_gaps=encoder.kind is not None).any()
        self._centre, self._scale = home.move(encoder.centre), home.move(encoder.scale)
        self._piece_column = home.move(encoder.piece_column)
        self._gap_column = home.move(encoder.gap_column)
        widths = encoder.piece_stop - encoder.piece_start
        self._start, self._steepness = home.floats(encoder.piece_start), home.floats(1 / widths)
        # Every piece is 0 at the centre, which is also what a gap becomes.
        self._at_centre = home.floats(np.clip(-encoder.piece_start / widths, 0, 1))
        self._flags = []  # For each column of categories, every row's flag, or -1.
        for (column, (distinct, codes)), kept in zip(
            table.categories.items(), encoder.categories, strict=True
        ):
            self._flags.append(home.move(_flag_numbers(table.names[column], distinct, kept)[codes]))

    def _scaled(self, rows: Array | slice) -> tuple[Array, Array]:
        """The numbers, centred in float64 before any cast, and where they are missing."""
        wide = self.home.at("float64")
        z = wide.floats(_dense(self.table.numbers, rows), copy=True)
        z -= self._centre
        z /= self._scale
        gaps = wide.xp.isnan(z)
        z = wide.xp.where(gaps, 0.0, z) if self._has_gaps else z
        return self.home.floats(z.clip(-_FAR, _FAR, out=z) if self.encoder.kind else z), gaps

    def _ramps(self, z: Array) -> Array:
        ramps = self.home.xp.take(z, self._piece_column, axis=1)
        ramps -= self._start
        ramps *= self._steepness
        return ramps

    def _squeeze(self, z: Array) -> Array:
        """What the soft clip divides by."""
        return (
            self.home.xp.sqrt(1 + z * z / _SOFT_LIMIT**2) if self.encoder.kind == "robust" else 1.0
        )

    def read(self, rows: Array | slice) -> Array:
        home, xp, (z, gaps) = self.home, self.home.xp, self._scaled(rows)
        pieces = self._ramps(z).clip(0.0, 1.0)
        pieces -= self._at_centre
        parts = [z / self._squeeze(z), pieces, home.floats(gaps[:, self._gap_column])]
        for flags, kept in zip(self._flags, self.encoder.categories, strict=True):
            parts.append(home.one_hot(flags[rows], len(kept)))
        return xp.concat(parts, axis=1)

    def by_columns(self, rows: slice, by_inputs: Array) -> Array:
        """Derivatives by the inputs as ones by the table's columns: NaN at gaps and categories."""
        home, xp, (z, gaps) = self.home, self.home.xp, self._scaled(rows)
        count, ramps = z.shape[1], self._ramps(z)
        slopes = by_inputs[..., :count] * (xp.ones_like(z) / self._squeeze(z) ** 3)[:, None, :]
        within = (1 - positive(xp, -ramps)) * positive(xp, 1 - ramps) * self._steepness
        by_pieces = by_inputs[..., count : count + ramps.shape[1]] * within[:, None, :]
        slopes += by_pieces @ home.one_hot(self._piece_column, count)
        result = home.zeros((*slopes.shape[:-1], len(self.table.names))) + np.nan
        numeric = home.move(np.array(self.table.numeric, dtype=np.int64))
        result[..., numeric] = xp.where(gaps[:, None, :], np.nan, slopes / self._scale)
        return result

    def blocks(self, width: int = 1) -> Iterator[slice]:
        """Slices of the rows, for results that have `width` entries for each input."""
        step = max(1, _BLOCK_CELLS // (width * self.shape[1]))
        return (slice(start, start + step) for start in range(0, self.shape[0], step))

    def whole(self, backend: Backend = HOST) -> Array:
        """All the rows at once, on `backend`."""
        with backend.active():
            result = backend.at(self.precision).buffer(self.shape)
            for rows in self.blocks():
                with self.home.active():
                    block = self.read(rows)
                result[rows] = backend.move(block)
        return result
