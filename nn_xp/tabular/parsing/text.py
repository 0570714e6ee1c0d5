"""Free text, as its words and pairs of words."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from ...backend import Array
from ...files.faults import require_tensor
from ...tags import stored
from .categories import Category
from .cells import Cells, folded
from .columns import FEW_LEVELS, Column, NumberKind, Reading, TermKind
from .sources import Raw
from .terms import Terms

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


_SAMPLE_TEXTS = 50_000


def _tf_idf(texts: Iterable[str | None], index: Mapping[str, int], idf: Array) -> Terms:
    """Each known term counts by its idf, and each row has unit length."""
    found = [[index[term] for term in terms_in(text) if term in index] for text in texts]
    counts = np.array(list(map(len, found)))
    indices = np.fromiter((i for row in found for i in row), np.int32, counts.sum())
    rows, weights = np.repeat(np.arange(len(found)), counts), idf[indices]
    weights = weights / np.sqrt(np.bincount(rows, weights**2))[rows]
    return Terms(
        np.concat([[0], np.cumsum(counts)]), indices, weights.astype(np.float32), len(index)
    )


@stored("Text", idf="rarity")
@dataclass(frozen=True, eq=False)
class Text(Column):
    """Free text: its words and pairs of words, and the whole as a category if it repeats."""

    terms: list[str]
    idf: Array
    whole: Category

    def __post_init__(self) -> None:
        require_tensor("idf", self.idf, len(self.terms))

    @property
    def number_kinds(self) -> list[NumberKind]:
        return []

    @property
    def term_kinds(self) -> list[tuple[TermKind, int]]:
        return [*self.whole.term_kinds, ("words", len(self.terms))]

    def describe(self) -> str:
        also = f", and {self.whole.describe()}" if self.whole.levels else ""
        return f"text of {len(self.terms):,} words and pairs{also}"

    @cached_property
    def _index(self) -> dict[str, int]:
        return {term: place for place, term in enumerate(self.terms)}

    def read(self, raw: Raw) -> Reading:
        words = _tf_idf(raw.cells.distinct, self._index, self.idf).take(raw.cells.codes)
        return Reading(terms=[*self.whole.read(raw).terms, words])

    def extended(self, raw: Raw) -> "Text":
        texts, whole = list(dict.fromkeys(map(folded, raw.cells.filled))), self.whole.extended(raw)
        new = [each for each in vocabulary(texts).items() if each[0] not in self._index]
        counts = dict(new[: MAX_TERMS - len(self.terms)])
        if not counts and whole is self.whole:
            return self
        idf = 1 + np.log(len(texts) / np.array(list(counts.values())))
        return Text([*self.terms, *counts], np.concat([self.idf, idf]), whole)


def text_or_category(cells: Cells) -> Text | Category:
    whole, texts = Category.fitted(cells), cells.filled
    if 0 < len(whole.levels) <= FEW_LEVELS:
        return whole
    texts = list(dict.fromkeys(map(folded, texts[:: 1 + len(texts) // _SAMPLE_TEXTS])))
    # A word has letters. So identifiers such as `user_1734` and `5f3a-77c1` are no text.
    phrases = sum(sum(map(str.isalpha, words_in(text))) > 1 for text in texts)
    terms = vocabulary(texts) if phrases >= len(texts) / 4 else {}
    if len(terms) < 2:
        return whole
    idf = 1 + np.log(len(texts) / np.array(list(terms.values())))
    return Text(list(terms), idf, replace(whole, expects_new=True))
