"""Values that are only equal or not, and how a cell finds its level."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from ...tags import stored
from .cells import Cells, exact_number, folded, is_missing, normalized, unusable
from .columns import FEW_LEVELS, Column, NumberKind, Reading, TermKind, doubt_of_new
from .dates import iso_moment
from .durations import seconds_in
from .sources import Raw
from .terms import Terms

Match: TypeAlias = Callable[[str], Hashable]
# Short words, whose case is no code.
_WORDS = {"y", "n", "t", "f", "m", "no", "ok", "on", "na", "us", "uk", "mr", "ms", "dr"}


def _as_float32(text: str) -> float | None:
    value = float(exact_number(text) or 0)
    return float(np.float32(value)) if abs(value) < 2**24 and value % 1 else None


# Ever looser ways for a cell to match a level. A file's reader turns `007` into 7 and `True` into
# a boolean where a column allows it.
_MATCHES: list[Match] = [normalized, folded, exact_number, _as_float32, iso_moment, seconds_in]


@stored("Category")
@dataclass(frozen=True, eq=False)
class Category(Column):
    """Values that are only equal or not. A gap is one too. A new value is none of them."""

    levels: list[str | None]
    expects_new: bool = False
    is_literal: bool = False  # As in format 1: a cell matches only as it is, or as a number.
    # What an ONNX graph needs: whether the cells of fit were numbers, and their other spellings.
    is_numeric: bool = False
    spellings: list[str] = field(default_factory=list)

    @classmethod
    def fitted(cls, cells: Cells) -> "Category":
        category = _category(cells)
        is_identifier = category.levels[FEW_LEVELS:] and _new_share(cells) > 0.95
        return Category([]) if is_identifier else category

    def extended(self, raw: Raw) -> "Category":
        cells = raw.cells
        is_new = np.array([self.place(text) < 0 for text in cells.distinct])[cells.codes]
        if not self.levels or not is_new.any():
            return self
        new = _category(raw.take(is_new).cells)
        spellings = [*self.spellings, *new.spellings]
        return replace(self, levels=[*self.levels, *new.levels], spellings=spellings)

    @property
    def number_kinds(self) -> list[NumberKind]:
        return []

    @property
    def term_kinds(self) -> list[tuple[TermKind, int]]:
        return [("levels", len(self.levels))] if self.levels else []

    def describe(self) -> str:
        if not self.levels:
            return "ignored, as its values hardly repeat"
        return f"category of {len(self.levels):,}"

    @cached_property
    def _exact(self) -> dict[str | None, int]:
        index = {text: place for place, text in enumerate(self.levels)}
        # `NA` is Namibia in one file, and a gap in the next.
        gaps = [place for text, place in index.items() if is_missing(text) and not self.is_literal]
        return {None: gaps[0] if gaps else -1} | index

    @property
    def missing_level(self) -> int:
        """The level of a gap, or -1 if there was none."""
        return self._exact[None]

    @cached_property
    def _indexes(self) -> dict[Match, dict[Hashable, int]]:
        return {}

    def _index(self, match: Match) -> dict[Hashable, int]:
        """Of the levels that match alike, it has the first, which is the commonest."""
        if match not in self._indexes:
            backwards = reversed(list(enumerate(self.levels)))
            self._indexes[match] = {match(text): place for place, text in backwards if text}
        return self._indexes[match]

    def place(self, text: str | None) -> int:
        """A cell's level, or -1 if it is new."""
        if text is None or text in self._exact:
            return self._exact[text]
        for match in [exact_number] if self.is_literal else _MATCHES:
            if (key := match(text)) is not None and key in self._index(match):
                return self._index(match)[key]
        return self._exact[None] if is_missing(text) and not self.is_literal else -1

    def read(self, raw: Raw) -> Reading:
        if not self.levels:
            return Reading()
        cells = raw.cells
        places = np.array(list(map(self.place, cells.distinct)))
        if raw.is_numeric and len(cells.filled) > 1 and (places < 0).all() and self._are_words():
            raise unusable(f"text such as {self.levels[0]!r}, as in fit", "numbers")
        doubt = None if self.expects_new else doubt_of_new(cells, places < 0)
        return Reading(terms=[Terms.of_levels(places[cells.codes], len(self.levels))], doubt=doubt)

    def _are_words(self) -> bool:
        return any(self.levels) and not any(c.isdigit() for text in self.levels for c in text or "")


def _case_is_code(spellings: Counter[str]) -> bool:
    """Whether these spellings of the same letters look like different codes, as `Aa` and `aa`."""
    (first, most), *others = spellings.most_common()
    usual = first.lower(), first.upper(), first.title(), first.capitalize()
    odd, letters = sum(text not in usual for text in spellings), sum(map(str.isalpha, first))
    if first.lower() in _WORDS:
        return False
    return (
        (odd > 0 and letters <= 3)
        or (odd > 1 and " " not in first)
        or (letters <= 2 and others[0][1] >= most / 10)
    )


def _new_share(cells: Cells) -> float:
    """As Good and Turing showed, the share of rows whose value is seen once is that of new ones."""
    counts: Counter[str | None] = Counter()
    for text, count in zip(cells.distinct, cells.counts.tolist(), strict=True):
        counts[text and folded(text)] += count
    return sum(count == 1 for count in counts.values()) / len(cells.codes)


def _category(cells: Cells) -> Category:
    groups: dict[str | None, Counter[str]] = defaultdict(Counter)
    gaps = 0
    for text, count in zip(cells.distinct, cells.counts.tolist(), strict=True):
        if text is None:
            gaps += count
        else:
            groups[folded(text)][normalized(text)] += count
    counts: dict[str | None, int] = {None: gaps} if gaps else {}
    keeps_case = any(_case_is_code(group) for group in groups.values() if len(group) > 1)
    for group in groups.values():
        counts.update(group if keeps_case else {max(group, key=group.__getitem__): group.total()})
    levels = sorted(counts, key=lambda text: (-counts[text], folded(text or ""), text))
    spellings = sorted(text for text in cells.distinct if text and text not in counts)
    return Category(levels, expects_new=_new_share(cells) > 0.3, spellings=spellings)
