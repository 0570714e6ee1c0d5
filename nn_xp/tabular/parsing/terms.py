"""The sparse rows that hold a column's levels, words or tags."""

from typing import NamedTuple

import numpy as np

from ...backend import Array


class Terms(NamedTuple):
    """For each row, some of `size` terms with a weight. A category is one term of weight 1."""

    starts: Array  # Of each row's entries, and the end of the last one's.
    indices: Array
    weights: Array
    size: int

    @classmethod
    def of_levels(cls, levels: Array, size: int) -> "Terms":
        """A row whose level is -1 has no term."""
        known = levels >= 0
        if np.count_nonzero(known) == len(levels):
            starts = np.arange(len(levels) + 1)
        else:
            starts, levels = np.concat([[0], np.cumsum(known)]), levels[known]
        return cls(starts, levels.astype(np.int32), np.ones(len(levels), np.float32), size)

    @property
    def rows(self) -> Array:
        """Each entry's row."""
        return np.arange(len(self.starts) - 1).repeat(self.starts[1:] - self.starts[:-1])

    @property
    def firsts(self) -> Array:
        """Each row's first term, or -1 if it has none. For a category, that is its level."""
        return np.where(np.diff(self.starts), np.append(self.indices, -1)[self.starts[:-1]], -1)

    def take(self, rows: Array | slice) -> "Terms":
        if isinstance(rows, slice) and rows == slice(0, len(self.starts) - 1):
            return self
        firsts = self.starts[:-1][rows]
        if isinstance(rows, slice) and len(firsts) == len(self.starts) - 1:
            return self
        counts = self.starts[1:][rows] - firsts
        starts = np.concat([[0], np.cumsum(counts)])
        entries = np.repeat(firsts - starts[:-1], counts) + np.arange(starts[-1])
        return Terms(starts, self.indices[entries], self.weights[entries], self.size)

    def followed_by(self, other: "Terms") -> "Terms":
        starts = np.concat([self.starts, self.starts[-1] + other.starts[1:]])
        indices, weights = (np.concat([self[i], other[i]]) for i in (1, 2))
        return Terms(starts, indices, weights, self.size)

    def one_hot(self, count: int) -> Array:
        """Which of the first `count` terms each row has."""
        result, kept = np.zeros((len(self.starts) - 1, count), bool), self.indices < count
        result[self.rows[kept], self.indices[kept]] = True
        return result

    def times(self, table: Array) -> Array:
        """Each row's weighted sum of its terms' rows in `table`."""
        rows, count = self.rows, len(self.starts) - 1
        sums = [np.bincount(rows, self.weights * own[self.indices], count) for own in table.T]
        return np.array(sums).T
