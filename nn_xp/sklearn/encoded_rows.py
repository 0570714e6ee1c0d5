"""Apply an encoding to a table, and carry derivatives back through it."""

from collections.abc import Iterator

import numpy as np

from ..activations import positive
from ..backend import Array, Backend
from ..checks import unexpected
from ..data import LazyRows
from .encoding import BLOCK_CELLS, FAR, Encoder, dense, find_gaps
from .tables import Table, as_number

_SOFT_LIMIT = 3.0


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


class EncodedRows(LazyRows):
    """A table as a network's inputs, computed a block of rows at a time."""

    def __init__(self, encoder: Encoder, table: Table, precision: str) -> None:
        self.encoder, self.table, self.precision = encoder, table, precision
        self.home = home = table.home.at(precision)
        self.shape = (table.count, len(encoder.sources))
        with home.active():
            self._has_gaps = find_gaps(table, allow_gaps=encoder.kind is not None).any()
        self._centre, self._scale = home.move(encoder.centre), home.move(encoder.scale)
        self._piece_column = home.move(encoder.piece_column)
        self._gap_column = home.move(encoder.gap_column)
        widths = encoder.piece_stop - encoder.piece_start
        self._start, self._steepness = home.floats(encoder.piece_start), home.floats(1 / widths)
        # Every piece is 0 at the centre, which is also what a gap becomes.
        self._at_centre = home.floats(np.clip(-encoder.piece_start / widths, 0, 1))
        self._jump_column = home.move(encoder.jump_column)
        self._jump_at = home.floats(encoder.jump_at)
        self._flags = []  # For each column of categories, every row's flag, or -1.
        for (column, (distinct, codes)), kept in zip(
            table.categories.items(), encoder.categories, strict=True
        ):
            self._flags.append(home.move(_flag_numbers(table.names[column], distinct, kept)[codes]))

    def _scaled(self, rows: Array | slice) -> tuple[Array, Array]:
        """The numbers, centred in float64 before any cast, and where they are missing."""
        wide = self.home.at("float64")
        z = wide.floats(dense(self.table.numbers, rows), copy=True)
        z -= self._centre
        z /= self._scale
        gaps = wide.xp.isnan(z)
        z = wide.xp.where(gaps, 0.0, z) if self._has_gaps else z
        return self.home.floats(z.clip(-FAR, FAR, out=z) if self.encoder.kind else z), gaps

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
        steps = home.floats(xp.take(z, self._jump_column, axis=1) > self._jump_at)
        steps -= home.floats(self._jump_at < 0)  # Like a piece, it is 0 at the centre.
        parts = [z / self._squeeze(z), pieces, steps, home.floats(gaps[:, self._gap_column])]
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
        slopes += home.matmul(by_pieces, home.one_hot(self._piece_column, count))
        result = home.zeros((*slopes.shape[:-1], len(self.table.names))) + np.nan
        numeric = home.move(np.array(self.table.numeric, dtype=np.int64))
        result[..., numeric] = xp.where(gaps[:, None, :], np.nan, slopes / self._scale)
        return result

    def blocks(self, width: int = 1) -> Iterator[slice]:
        """Slices of the rows, for results that have `width` entries for each input."""
        step = max(1, BLOCK_CELLS // (width * self.shape[1]))
        return (slice(start, start + step) for start in range(0, self.shape[0], step))

    def whole(self, backend: Backend) -> Array:
        """All the rows at once, on `backend`."""
        with backend.active():
            result = backend.at(self.precision).buffer(self.shape)
            for rows in self.blocks():
                with self.home.active():
                    block = self.read(rows)
                result[rows] = backend.move(block)
        return result
