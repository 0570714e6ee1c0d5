"""One-hot encoding, and keys: numbers or several columns that act as one category."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...backend import Array, Namespace, to_numpy
from ...tags import stored
from ..parsing.columns import FEW_LEVELS
from ..parsing.schema import Table
from ..parsing.terms import Terms
from ..sampling import dense

_MAX_COMMON, _ROWS_TO_BE_COMMON = 32, 40  # Beside a target encoding.
_MAX_ALONE, _MAX_IN_ALL = 512, 4096  # Without one, as in a stream.
_CACHED_CELLS = 2**16
_SPLIT = 2.0**20


@stored("OneHot")
@dataclass(frozen=True, eq=False)
class OneHot:
    """An input for each of the first terms of a column, which are its commonest."""

    counts: list[int]  # For each of the table's `Terms`.

    @classmethod
    def fitted(cls, terms: list[Terms], kinds: list[str], rows: Array, is_alone: bool) -> "OneHot":
        def count(terms: Terms, kind: str) -> int:
            if kind == "calendar":
                return 0
            if is_alone:
                return min(terms.size, _MAX_ALONE, max(8, _MAX_IN_ALL // len(kinds)))
            if is_small(terms, kind):
                return terms.size
            counts = np.bincount(terms.take(rows).indices)
            return int(np.count_nonzero(counts[:_MAX_COMMON] >= _ROWS_TO_BE_COMMON))

        return cls(list(map(count, terms, kinds)))

    def extended(self, before: list[int], after: list[int]) -> "OneHot":
        """A column that had an input for each of its terms gets one for each new term too."""
        sizes = zip(self.counts, before, after, strict=False)
        return OneHot([max(n, min(new, _MAX_ALONE)) if n == old else n for n, old, new in sizes])

    def new_places(self, extended: "OneHot") -> list[int]:
        """Before which of its inputs each of the other's new ones goes."""
        added = np.subtract(extended.counts, self.counts).astype(int)
        return list(np.repeat(np.cumsum(self.counts), added))

    def transform(self, terms: list[Terms]) -> list[Array]:
        return [
            each.one_hot(count) for each, count in zip(terms, self.counts, strict=False) if count
        ]


def is_small(terms: Terms, kind: str) -> bool:
    """Whether it is a category that one-hot encoding serves alone."""
    return kind == "levels" and terms.size <= FEW_LEVELS


@stored("Key")
@dataclass(frozen=True, eq=False)
class Key:
    """A level for each combination of some columns' values that training had."""

    numbers: list[int]  # Places among the table's numbers, and among its `Terms`.
    terms: list[int]
    known: Array  # The levels' fingerprints.
    collisions: float = 0.0  # For groups: the weight of a new one's having a known one's key.

    @cached_property
    def _factors(self) -> Array:
        """Stored fingerprints depend on them, and `RandomState`'s stream never changes."""
        return np.random.RandomState(0).uniform(1, 2, (len(self.numbers) + len(self.terms), 2)).T

    def fingerprints(self, xp: Namespace, x: Array) -> Array:
        """A hash of each row's `values`, in arithmetic that an ONNX graph repeats exactly."""
        first, second = map(xp.asarray, self._factors)
        x = xp.where(xp.isnan(x), -0.618, xp.clip(x, -1e30, 1e30))
        # A fraction is the same value in float32, and a whole number keeps all its digits.
        x = xp.where(x == xp.floor(x), x, xp.astype(xp.astype(x, xp.float32), xp.float64))
        high = xp.floor(x / _SPLIT + 0.5)
        mixed = high * first + (x - high * _SPLIT) * second
        parts = mixed - xp.floor(mixed)
        return sum(parts[:, i] for i in range(self._factors.shape[1]))  # In a fixed order.

    def values(self, table: Table, sizes: list[int]) -> list[Array]:
        """Its columns, each `(rows, 1)`. A level is its place from 1, and a new one is 0."""
        vectors = [table.numbers[:, i : i + 1] for i in self.numbers]
        places = [np.arange(sizes[i])[:, None] + 1.0 for i in self.terms]
        return vectors + [table.terms[i].times(p) for i, p in zip(self.terms, places, strict=True)]

    def vectors(self, table: Table) -> list[Array]:
        """The same on the host."""
        with table.device.active():
            values = self.values(table, [each.size for each in table.terms])
            return [to_numpy(dense(each))[:, 0].astype(float, copy=False) for each in values]

    def of_rows(self, table: Table) -> Array:
        vectors, step = self.vectors(table), 1 + _CACHED_CELLS // self._factors.shape[1]
        blocks = (
            np.array([v[i : i + step] for v in vectors]).T for i in range(0, table.length, step)
        )
        return np.concat([self.fingerprints(np, each) for each in blocks])

    def extended(self, table: Table, rows: Array) -> "Key":
        new = np.setdiff1d(self.of_rows(table)[rows], self.known)
        return replace(self, known=np.concat([self.known, new]))

    @cached_property
    def _order(self) -> Array:
        return np.argsort(self.known)

    def levels(self, table: Table) -> Array:
        """Each row's level, or -1 if it is new."""
        found = self.of_rows(table)
        places = np.searchsorted(self.known, found, sorter=self._order).clip(
            max=len(self.known) - 1
        )
        levels = self._order[places]
        return np.where(self.known[levels] == found, levels, -1)


def with_keys(table: Table, keys: list[Key]) -> Table:
    """The table with a `Terms` for each key after its own."""
    terms = [Terms.of_levels(key.levels(table), len(key.known)) for key in keys]
    return table._replace(terms=table.terms + terms)


def are_known(table: Table) -> Array:
    """Whether each row is of a known group. The last key is the groups'."""
    return np.diff(table.terms[-1].starts) > 0
