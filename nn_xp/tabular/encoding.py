"""Which inputs a network gets from a table.

In this order: each number scaled; its piecewise-linear pieces; a flag for each number that had
gaps; a flag for each common term; the summed effects of each column's terms; and the sparse block,
the mostly empty columns of a wide sparse matrix.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from ..backend import HOST, Array, Device, is_array
from ..checks import unexpected
from ..tags import stored
from .finite import require_finite_numbers
from .numbers import FAR, Scaling
from .parsing.columns import FEW_LEVELS
from .parsing.schema import Schema, Table
from .parsing.terms import Terms

KINDS = ("robust", "standard", None)
SOFT_LIMIT = 3.0
_BINS, _MAX_PIECES, _ROWS_PER_BIN, _ROWS_PER_FINE_BIN = 24, 768, 30, 180
_WINDOW, _MAX_NUMBERS_FOR_A_WINDOW = 0.15, 192
# Up to this many columns of a sparse matrix are treated as dense ones.
_DENSE_COLUMNS, _DENSE_SHARE = 256, 0.25
_MAX_FLAGS, _FLAGS_IN_ALL, _ROWS_PER_FLAG = 32, 4096, 40
_MAX_FLAGS_FOR_A_STREAM = 512


class Role(IntEnum):
    NUMBER, PIECE, FLAG, EFFECT, SPARSE = range(5)


@stored("Encoding")
@dataclass(frozen=True, eq=False)
class Encoding:
    """What was learnt from the training table. Its arrays are NumPy's."""

    kind: str | None  # The estimators' `encoding`.
    scaling: Scaling  # Of the numbers that are not in the sparse block.
    flags: list[int]  # For each of the table's `Terms`, how many of its first terms have one.
    effects: list[Array]  # For each of those and the sparse block: (terms, outputs), or no columns.
    sparse_column: Array
    sparse_scale: Array
    window: float  # Slopes are averaged over this much to either side, in scaled units.
    effect_rows: int = 0  # How many rows the effects were learnt from.

    @classmethod
    def identity(cls, count: int) -> "Encoding":
        none = np.zeros(0, np.int64)
        return cls(None, Scaling.identity(count), [], [], none, none, 0.0)

    @cached_property
    def dense_column(self) -> Array:
        count = len(self.scaling.centre) + len(self.sparse_column)
        return np.delete(np.arange(count), self.sparse_column)

    @property
    def role_counts(self) -> list[int]:
        scaling = self.scaling
        return [
            len(scaling.centre),
            len(scaling.piece_column),
            len(scaling.gap_column) + sum(self.flags),
            sum(table.shape[1] for table in self.effects),
            len(self.sparse_column),
        ]

    @cached_property
    def roles(self) -> Array:
        return np.repeat(list(Role), self.role_counts)

    @cached_property
    def sources(self) -> Array:
        """For each input, a number that it shares with the others from its number or `Terms`."""
        scaling, count = self.scaling, len(self.scaling.centre)
        widths = [table.shape[1] for table in self.effects]
        parts = [np.arange(count), scaling.piece_column, scaling.gap_column]
        parts += [count + np.repeat(np.arange(len(each)), each) for each in (self.flags, widths)]
        parts += [np.full(len(self.sparse_column), count + len(self.flags))]
        return np.concat(parts).astype(np.int64)

    @cached_property
    def is_plain(self) -> Array:
        """For each input, whether it is neither a piece nor in the sparse block."""
        return ~np.isin(self.roles, (Role.PIECE, Role.SPARSE))

    def sparse_entries(self, home: Device, values: Array, scales: Array) -> Array:
        """Entries of the sparse block, scaled by their columns' `scales`. A gap counts as empty."""
        xp = home.xp
        z = xp.where(xp.isnan(values), 0.0, values)
        z = xp.clip(z / home.floats(scales), -FAR, FAR) if self.kind else z
        return z / xp.sqrt(1 + (z / SOFT_LIMIT) ** 2) if self.kind == "robust" else z

    def sparse_block(self, numbers: Any) -> Any:
        """Those columns of a CSR matrix, scaled."""
        block = numbers.astype(np.float64, copy=False)[:, self.sparse_column]
        block.sum_duplicates()
        block.data = self.sparse_entries(HOST, block.data, self.sparse_scale[block.indices])
        return block


def sparse_terms(block: Any) -> Terms:
    return Terms(block.indptr, block.indices, block.data, block.shape[1])


def _sparse_columns(numbers: Any, rows: Array) -> tuple[Array, Array]:
    """The columns of the sparse block, and the usual size of an entry in each."""
    width = numbers.shape[1]
    if is_array(numbers) or width <= _DENSE_COLUMNS:
        return np.zeros(0, np.int64), np.zeros(0)
    stored = numbers[rows].tocoo()
    sizes = np.abs(np.nan_to_num(stored.data.astype(np.float64)))
    columns, sizes = stored.col[sizes > 0], sizes[sizes > 0]
    counts = np.bincount(columns, minlength=width)
    fullest = np.argsort(-counts, kind="stable")[:_DENSE_COLUMNS]
    kept = np.delete(np.arange(width), fullest[counts[fullest] > _DENSE_SHARE * len(rows)])
    # A column that was always empty gets no say later on.
    usual = np.exp(np.bincount(columns, np.log(sizes), width) / np.maximum(counts, 1))
    return kept, np.where(counts > 0, usual, np.inf)[kept]


def _bin_count(rows: int, columns: int) -> int:
    bins = min(rows // _ROWS_PER_BIN, max(_BINS, rows // _ROWS_PER_FINE_BIN))
    bins = min(bins, 2 * _BINS, _MAX_PIECES // max(columns, 1))
    return bins if bins >= 4 else 0


def _flags(terms: Terms, kind: str, rows: Array, is_stream: bool) -> tuple[int, bool]:
    """How many of the first terms get a flag, and whether the terms get effects."""
    if kind == "levels" and terms.size <= FEW_LEVELS:
        return terms.size, False
    if is_stream:  # Effects are learnt once, from a whole table. Flags go on learning.
        return (0 if kind == "calendar" else min(terms.size, _MAX_FLAGS_FOR_A_STREAM)), False
    counts = np.bincount(terms.take(rows).indices, minlength=terms.size)
    common = np.count_nonzero(counts[:_MAX_FLAGS] >= _ROWS_PER_FLAG)
    return (0 if kind == "calendar" else int(common)), True


def fit_encoding(
    schema: Schema, table: Table, rows: Array, kind: str | None, outputs: int, is_stream: bool
) -> Encoding:
    """Learnt from some rows. The effects are left as `outputs` columns of zeros."""
    layout = schema.layout
    with table.home.active():
        require_finite_numbers(schema, table, allow_gaps=kind is not None)
        sparse_column, sparse_scale = _sparse_columns(table.numbers, rows)
        kept = np.delete(np.arange(table.numbers.shape[1]), sparse_column)
        if kind is None:
            for index in np.setdiff1d(range(schema.width), layout.number_column[layout.is_whole]):
                found = schema.columns[index].describe()
                raise unexpected(
                    f"X, column {schema.name(index)}", "numbers, with encoding=None", found
                )
            return Encoding(
                None, Scaling.identity(len(kept)), [], [], sparse_column, sparse_scale, 0.0
            )
        is_binned = layout.is_binned[kept] & (kind == "robust")
        bins = is_binned * _bin_count(len(rows), is_binned.sum())
        numbers = table.numbers[:, kept] if len(sparse_column) else table.numbers
        scaling = Scaling.fitted(numbers, rows, kind == "robust", bins)

    if is_stream:  # The first batch shows neither the whole range, nor all that will vary.
        far = np.full(len(kept), FAR)
        scaling = replace(scaling, low=-far, high=far, constant=far < 0)

    most = max(8, _FLAGS_IN_ALL // max(len(table.terms), 1))
    flags, effects = [], []
    for terms, term_kind in zip(table.terms, layout.term_kinds, strict=True):
        count, has_effects = _flags(terms, term_kind, rows, is_stream)
        flags.append(min(count, most) if is_stream else count)
        effects.append(np.zeros((terms.size, outputs * has_effects), np.float32))
    if len(sparse_column):
        effects.append(np.zeros((len(sparse_column), outputs * (not is_stream)), np.float32))
    window = (
        _WINDOW if kind == "robust" and len(scaling.centre) <= _MAX_NUMBERS_FOR_A_WINDOW else 0.0
    )
    return Encoding(kind, scaling, flags, effects, sparse_column, sparse_scale, window)
