"""Free text as its words and pairs of words, and the sparse rows that hold such terms."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..backend import Array
from .cells import folded

# Scripts without spaces are read a character at a time. Indic vowel signs are not among `\w`.
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0900-\u0dff])+")
MAX_TERMS = 50_000


def words_in(text: str) -> list[str]:
    return _WORD.findall(folded(text))


def terms_in(text: str | None) -> dict[str, None]:
    words = words_in(text or "")
    return dict.fromkeys([*words, *map(" ".join, pairwise(words))])


def vocabulary(texts: Iterable[str]) -> dict[str, int]:
    """The commonest terms first, with the number of texts that have each, if two or more do."""
    counts = Counter(term for text in texts for term in terms_in(text))
    ranked = sorted((-count, term) for term, count in counts.items() if count > 1)
    return {term: -negative for negative, term in ranked[:MAX_TERMS]}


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
        starts = np.concat([[0], np.cumsum(known)])
        return cls(starts, levels[known].astype(np.int32), np.ones(starts[-1], np.float32), size)

    @classmethod
    def of_texts(
        cls, texts: Iterable[str | None], index: Mapping[str, int], rarity: Array
    ) -> "Terms":
        """Each known term counts by its rarity, and each row has unit length: TF-IDF."""
        found = [[index[term] for term in terms_in(text) if term in index] for text in texts]
        counts = np.array(list(map(len, found)))
        indices = np.fromiter((i for row in found for i in row), np.int32, counts.sum())
        rows, weights = np.repeat(np.arange(len(found)), counts), rarity[indices]
        weights = weights / np.sqrt(np.bincount(rows, weights**2))[rows]
        return cls(
            np.concat([[0], np.cumsum(counts)]), indices, weights.astype(np.float32), len(index)
        )

    @property
    def rows(self) -> Array:
        """Each entry's row."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def take(self, rows: Array | slice) -> "Terms":
        firsts = self.starts[:-1][rows]
        counts = self.starts[1:][rows] - firsts
        starts = np.concat([[0], np.cumsum(counts)])
        entries = np.repeat(firsts - starts[:-1], counts) + np.arange(starts[-1])
        return Terms(starts, self.indices[entries], self.weights[entries], self.size)

    def flags(self, count: int) -> Array:
        """Which of the first `count` terms each row has."""
        result, kept = np.zeros((len(self.starts) - 1, count), bool), self.indices < count
        result[self.rows[kept], self.indices[kept]] = True
        return result

    def times(self, table: Array) -> Array:
        """Each row's weighted sum of its terms' rows in `table`."""
        rows, count = self.rows, len(self.starts) - 1
        sums = [np.bincount(rows, self.weights * own[self.indices], count) for own in table.T]
        return np.stack(sums, axis=1)
