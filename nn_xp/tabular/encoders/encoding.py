"""All the encoders of a table.

A network's inputs are, in this order: each number scaled; the piecewise-linear bins of the numbers
and of their differences; the missing indicators; the one-hot terms; the target encodings; and the
sparse block.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np

from ...backend import Array, is_array, to_numpy
from ...checks import unexpected
from ...tags import stored
from ..parsing.schema import Schema, Table
from .categorical import Key, OneHot, is_small
from .differences import Differences
from .numeric import FAR, MissingIndicator, PiecewiseLinear, Scaling
from .sparse import SparseBlock
from .target import TargetEncoding

_WINDOW, _MAX_NUMBERS_FOR_A_WINDOW = 0.15, 192
_MOST_NAMED = 20


class Role(IntEnum):
    NUMBER, BIN, ONE_HOT, TARGET, SPARSE = range(5)


@stored("Encoding")
@dataclass(frozen=True, eq=False)
class Encoding:
    """What was learnt from the training table. Its arrays are NumPy's."""

    scaling: Scaling  # Of the numbers that are not in a sparse block.
    bins: PiecewiseLinear
    missing: MissingIndicator
    one_hot: OneHot
    target: TargetEncoding
    sparse: SparseBlock | None
    keys: list[Key]
    window: float = 0.0  # Slopes are averaged over this much to either side, in scaled units.
    differences: Differences | None = None  # To `bins`, they are columns after the numbers.
    # With monotonic constraints, for each scaled number: 1 or -1 as predictions rise or fall, or 0.
    directions: Array | None = None

    @classmethod
    def identity(cls, count: int, sparse: SparseBlock | None = None) -> "Encoding":
        none = MissingIndicator(np.zeros(0, np.int64))
        numeric = Scaling.identity(count), PiecewiseLinear.none(), none
        return cls(*numeric, OneHot([]), TargetEncoding([], []), sparse, [])

    @classmethod
    def fitted(
        cls,
        kind: str | None,
        schema: Schema,
        table: Table,
        rows: Array,
        bins: bool,
        outputs: int,
        directions: Array,
    ) -> "Encoding":
        """No target is read: target encodings are left as `outputs` columns of zeros.

        `directions` are the monotonic constraints, for each of the user's columns.
        """
        layout, directions = schema.layout, directions[schema.layout.number_column]
        sparse = SparseBlock.fitted(kind, table.numbers, rows, directions)
        kept = np.flatnonzero(sparse.is_dense) if sparse else np.arange(table.numbers.shape[1])
        own = directions[kept] if directions.any() else None
        if kind is None:
            for index in np.setdiff1d(range(schema.width), layout.number_column[layout.is_whole]):
                name, found = f"X, column {schema.name(index)}", schema.columns[index].describe()
                raise unexpected(name, "numbers, with encoding=None", found)
            return replace(cls.identity(len(kept), sparse), directions=own)
        numbers = table.numbers[:, kept] if sparse else table.numbers
        with table.device.active():
            scaling = Scaling.fitted(kind, numbers, rows, directions[kept] != 0)
            is_binned = layout.is_binned[kept] & (bins and scaling.is_robust)
            binned = PiecewiseLinear.fitted(scaling, numbers, rows, is_binned)
            missing = MissingIndicator.fitted(numbers, rows)
        one_hot = OneHot.fitted(table.terms, layout.term_kinds, rows, is_alone=not outputs)
        sizes = layout.term_sizes + ([len(sparse.column)] if sparse else [])
        are_small = [*map(is_small, table.terms, layout.term_kinds), False][: len(sizes)]
        target = TargetEncoding.blank(sizes, [0 if each else outputs for each in are_small])
        has_window = scaling.is_robust and len(kept) <= _MAX_NUMBERS_FOR_A_WINDOW
        window = _WINDOW * has_window
        return cls(scaling, binned, missing, one_hot, target, sparse, [], window, directions=own)

    def unbounded(self) -> "Encoding":
        """For a stream, whose first batch shows neither the whole range nor all that will vary."""
        far = np.full(len(self.scaling.centre), FAR)
        scaling = replace(self.scaling, low=-far, high=far, constant=far < 0, limits=None)
        return replace(self, scaling=scaling)

    def keyed(self, keys: list[Key], outputs: int) -> "Encoding":
        """A blank encoding with a target encoding for each of these keys too."""
        sizes = self.term_sizes + [len(key.known) for key in keys]
        target = TargetEncoding.blank(sizes, self.target.widths + [outputs] * len(keys))
        one_hot = OneHot(self.one_hot.counts + [0] * len(keys))
        return replace(self, one_hot=one_hot, target=target, keys=self.keys + keys)

    def extended(self, table: Table, rows: Array) -> "Encoding":
        """For a warm start: with the new terms of a table, and its rows' new keys."""
        keys, before = [key.extended(table, rows) for key in self.keys], self.term_sizes
        after = [each.size for each in table.terms] + [len(key.known) for key in keys]
        one_hot = self.one_hot.extended(before, after)
        target = self.target.extended(after + before[len(after) :])
        return replace(self, one_hot=one_hot, target=target, keys=keys)

    @property
    def kind(self) -> str | None:
        return self.scaling.kind

    @property
    def term_sizes(self) -> list[int]:
        return list(map(len, self.target.effects))

    @cached_property
    def dense_column(self) -> Array:
        """Which of the table's numbers are scaled."""
        count = len(self.scaling.centre)
        return np.flatnonzero(self.sparse.is_dense) if self.sparse else np.arange(count)

    @property
    def role_counts(self) -> list[int]:
        return [
            len(self.scaling.centre),
            len(self.bins.column),
            len(self.missing.column) + sum(self.one_hot.counts),
            sum(self.target.widths),
            len(self.sparse.column) if self.sparse else 0,
        ]

    @cached_property
    def roles(self) -> Array:
        return np.repeat(list(Role), self.role_counts)

    @cached_property
    def sources(self) -> Array:
        """For each input, the scaled number that it is from, or its `Terms`' place after those."""
        count, of_terms = len(self.scaling.centre), (self.one_hot.counts, self.target.widths)
        owners = np.r_[:count, self.differences.first if self.differences else []]
        parts = [np.arange(count), owners[self.bins.column], self.missing.column]
        parts += [count + np.repeat(np.arange(len(each)), each) for each in of_terms]
        parts += [np.full(self.role_counts[Role.SPARSE], count + len(self.one_hot.counts))]
        return np.concat(parts).astype(np.int64)

    @property
    def number_directions(self) -> Array:
        return (
            np.zeros(len(self.scaling.centre), np.int64)
            if self.directions is None
            else self.directions
        )

    @cached_property
    def input_directions(self) -> Array:
        """A constrained number's own input and its bins rise with it. It is in no difference."""
        found, of_numbers = np.zeros(len(self.roles), np.int64), self.roles <= Role.BIN
        found[of_numbers] = self.number_directions[self.sources[of_numbers]]
        return found

    @cached_property
    def is_plain(self) -> Array:
        """For each input, whether it is neither a bin nor in the sparse block."""
        return ~np.isin(self.roles, (Role.BIN, Role.SPARSE))


def require_usable_numbers(kind: str | None, schema: Schema, table: Table) -> None:
    """Name each column that has infinity, unless "robust", or a missing value, if None."""
    numbers = table.numbers
    entries = numbers if is_array(numbers) else numbers.data
    if kind == "robust" or entries.dtype.kind != "f" or not entries.size:
        return
    with table.device.active():
        if table.device.all_finite(entries):
            return
        found = numbers if is_array(numbers) else numbers.tocoo()
        values = to_numpy(found) if is_array(found) else found.data
    is_bad = np.isinf(values) if kind else ~np.isfinite(values)
    rows, columns = np.nonzero(is_bad) if is_array(found) else (at[is_bad] for at in found.coords)
    expected = "finite numbers" + " or NaN" * bool(kind) + f", with encoding={kind!r}"
    errors = []
    for first in np.unique(columns, return_index=True)[1][:_MOST_NAMED]:
        name = schema.name(schema.layout.number_column[columns[first]])
        value = "NaN" if np.isnan(values[is_bad][first]) else "infinity"
        errors.append(unexpected(f"X, column {name}", expected, f"{value} in row {rows[first]}"))
    if errors:
        raise ValueError("\n".join(map(str, errors)))
