"""Free text, as its words and pairs of words, and lists, as their tags."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, pairwise

import numpy as np

from ...backend import Array
from ...files.faults import require_tensor
from ...tags import stored
from .categories import Category
from .cells import VECTORS, Cells, digest, folded, is_missing, unusable
from .columns import COMMON, FEW_LEVELS, Column, NumberKind, Reading, TermKind, doubt_of_new
from .sources import Raw
from .terms import Terms

# Scripts without spaces are read a character at a time. Indic vowel signs are not among `\w`.
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0900-\u0dff])+")
_ASCII_WORD = re.compile(r"[a-z0-9]+")  # The same, and three times as fast.
_ITEM = re.compile(r""""[^"]*"|'[^']*'|[^,\s][^,]*""")
# Commas that may all be thousands or decimal marks, unlike those of `1,2,5` or `a,b`.
_MARKS = re.compile(r"(?!\d+(,\d+){2,}$)[^,]+((?<=\d),\d[^,]*)+|\d{1,3}(,\d\d)*(,\d{3})+")
MAX_TERMS = 50_000
_SAMPLE_TEXTS, _SAMPLE_LISTS = 50_000, 2000
# The least shares, of cells with a separator and of items that recur, that chance does not give.
_SEPARATED, _SHARED_TAGS, _SHARED_PHRASES = 0.2, 0.5, 0.8


def words_in(text: str) -> list[str]:
    return (_ASCII_WORD if text.isascii() else _WORD).findall(folded(text))


def terms_in(text: str, separator: str = "") -> list[str]:
    """Words and pairs of words, or tags. A list in brackets has commas in any column."""
    if not separator:
        words = words_in(text)
        return [*words, *map(" ".join, pairwise(words))]
    text = folded(text)
    is_list = text[:1] + text[-1:] in ("[]", "{}", "()")
    items = _ITEM.findall(text[1:-1]) if is_list else text.split(separator)
    return [tag for item in items if (tag := item.strip(" '\""))]


@stored("Text", idf="rarity")
@dataclass(frozen=True, eq=False)
class Text(Column):
    """Free text: its words and pairs of words, and the whole as a category. Or a set of tags."""

    terms: list[str]  # The commonest first. A rare one is its digest.
    idf: Array
    whole: Category
    separator: str = ""  # Between tags.

    def __post_init__(self) -> None:
        require_tensor("idf", self.idf, len(self.terms))

    @property
    def number_kinds(self) -> list[NumberKind]:
        return []

    @property
    def term_kinds(self) -> list[tuple[TermKind, int]]:
        return [*self.whole.term_kinds, ("words", len(self.terms))]

    def describe(self) -> str:
        if self.separator:
            return f"set of {len(self.terms):,} tags"
        also = f", and {self.whole.describe()}" if self.whole.levels else ""
        return f"text of {len(self.terms):,} words and pairs{also}"

    @cached_property
    def _index(self) -> dict[str, int]:
        return {term: place for place, term in enumerate(self.terms)}

    def _place(self, term: str) -> int:
        return self._index[term] if term in self._index else self._index.get(digest(term), -1)

    def read(self, raw: Raw) -> Reading:
        """Each known tag counts 1. Words count by their idf, in a row of unit length: TF-IDF."""
        cells, place = raw.cells, cache(self._place)
        terms = (terms_in(text or "", self.separator) for text in cells.distinct)
        found = [[i for i in dict.fromkeys(map(place, each)) if i >= 0] for each in terms]
        counts, indices = np.array(list(map(len, found))), np.fromiter(chain(*found), np.int32)
        rows, weights = np.repeat(np.arange(len(found)), counts), self.idf[indices]
        if not self.separator:
            weights = weights / np.sqrt(np.bincount(rows, weights**2))[rows]
        starts = np.concat([[0], np.cumsum(counts)])
        own = Terms(starts, indices, weights.astype(np.float32), len(self.terms)).take(cells.codes)
        doubt = doubt_of_new(cells, counts == 0) if self.separator else None
        return Reading(terms=[*self.whole.read(raw).terms, own], doubt=doubt)

    def extended(self, raw: Raw) -> "Text":
        whole, cells = self.whole.extended(raw), raw.cells
        # Copies of a free text count once, but each row's tags count.
        texts = (cells.distinct[i] for i in cells.codes) if self.separator else _sample(cells)
        longer = self.with_terms([text for text in texts if text and not is_missing(text)])
        return longer if whole is self.whole else replace(longer, whole=whole)

    def with_terms(self, texts: list[str]) -> "Text":
        """With the new terms that two or more of the texts have."""
        counts = Counter(chain.from_iterable(set(terms_in(t, self.separator)) for t in texts))
        new = [(term, n) for term, n in counts.items() if n > 1 and self._place(term) < 0]
        ranked = sorted((-n, term if n >= COMMON else digest(term)) for term, n in new)
        if not (kept := {term: -n for n, term in ranked[: MAX_TERMS - len(self.terms)]}):
            return self
        idf = 1 + np.log(len(texts) / np.array(list(kept.values()))) * (not self.separator)
        return replace(self, terms=[*self.terms, *kept], idf=np.concat([self.idf, idf]))


def _sample(cells: Cells, size: int = _SAMPLE_TEXTS) -> list[str]:
    texts = cells.filled
    return list(dict.fromkeys(map(folded, texts[:: 1 + len(texts) // size])))


def text_or_category(cells: Cells) -> Text | Category:
    whole = Category.fitted(cells)
    if 0 < len(whole.levels) <= FEW_LEVELS:
        return whole
    texts = _sample(cells)
    words = list(map(words_in, texts))
    # A word has letters. So identifiers such as `user_1734` and `5f3a-77c1` are no text.
    if sum(sum(map(str.isalpha, each)) > 1 for each in words) < len(texts) / 4:
        return whole
    # Short names that repeat, and share few words such as `San`, are a category.
    are_short = sum(map(len, words)) <= 3 * len(texts)
    if whole.levels and not whole.expects_new and are_short and _shared(words) <= 0.5:
        return whole
    text = Text([], np.zeros(0), replace(whole, expects_new=True)).with_terms(texts)
    return text if len(text.terms) > 1 else whole


def _shared(lists: Iterable[list[str]]) -> float:
    """The share of the items that another list has too."""
    counts = Counter(chain.from_iterable(map(set, lists)))
    return sum(count for count in counts.values() if count > 1) / max(counts.total(), 1)


def infer_tags(raw: Raw) -> Text | Category | None:
    if raw.values.dtype.kind not in "OUST":
        return None
    texts = _sample(raw.cells, _SAMPLE_LISTS)
    are_lists = all(text.startswith(('["', "['", "[]")) for text in texts)
    marks = "," if are_lists else "|;,"
    separator = next((mark for mark in marks if _are_tags(texts, mark, are_lists)), None)
    if not separator:
        return None
    tags = Text([], np.zeros(0), Category([]), separator).extended(raw)
    return tags if tags.terms else tags.whole


def _are_tags(texts: list[str], separator: str, are_lists: bool) -> bool:
    marked = [text for text in texts if separator in text]
    if not are_lists and len(marked) <= _SEPARATED * len(texts):
        return False
    lists = [terms_in(text, separator) for text in texts]
    items = list(chain(*lists))
    # Codes of one width are no thousands or decimals, where only later ones begin with a zero.
    are_padded = any(text[0] == "0" for text in texts)
    code = re.compile(r"\d{3,}" if are_padded else r"[1-9]\d{2,}")
    are_codes = len(set(map(len, items))) == 1 and all(map(code.fullmatch, items))
    # Numbers with decimals, or a fixed count of numbers that may repeat, are a vector.
    if not are_codes and all(re.fullmatch(r"[-+]?\d[\d.e+-]*", item) for item in items):
        repeats = any(len(set(each)) < len(each) for each in lists)
        if (repeats and len(set(map(len, lists))) == 1) or any("." in item for item in items):
            if are_lists:
                raise unusable("lists of tags", VECTORS)
            return False
    if are_lists:
        return True
    if not are_codes and sum(bool(_MARKS.fullmatch(text)) for text in marked) >= 0.9 * len(marked):
        return False
    # Tags are short, and recur. Phrases must do so nearly always, or their words say more.
    spaces = sum(item.count(" ") for item in items) / max(len(items), 1)
    if spaces > 2 or _shared(lists) < (_SHARED_PHRASES if spaces > 0.25 else _SHARED_TAGS):
        return False
    # They also turn up at several places in a list, unlike the parts of `Smith, John`.
    places = Counter(item for item, _ in {(t, i) for each in lists for i, t in enumerate(each)})
    moves = [places[item] > 1 for item, count in Counter(items).items() if count > 1]
    return sum(moves) >= (max(2, len(moves) / 2) if separator == "," else 1)
