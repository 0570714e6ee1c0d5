"""Categories, ordered or not, and how a cell finds its level."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from ...backend import Array
from ...checks import unexpected
from ...files.faults import require_tensor
from ...tags import stored
from .cells import (
    Cells,
    digest,
    exact_number,
    folded,
    is_digest,
    is_missing,
    normalized,
    quoted,
    unusable,
)
from .columns import COMMON, FEW_LEVELS, Column, NumberKind, Reading, TermKind, doubt_of_new
from .dates import iso_moment
from .durations import seconds_in
from .sources import ROWS_TO_FACTORIZE, Raw
from .terms import Terms

Match: TypeAlias = Callable[[str], Hashable]
Counts: TypeAlias = dict[str | None, int]
# Short words, whose case is no code.
_WORDS = {"y", "n", "t", "f", "m", "no", "ok", "on", "na", "us", "uk", "mr", "ms", "dr"}
# The shares of rows with a value of their own, above which new values are usual, or all there is.
_OFTEN_NEW, _IDENTIFIERS = 0.3, 0.95


def _loosest(text: str) -> str:
    """One text for a number, a moment or a duration, in whatever type or format it is given."""
    if (number := exact_number(text)) is not None:
        if (value := float(number)) % 1:
            return str(np.float32(value) if abs(value) < 2**24 else value)
        return str(int(number)) if number == int(number) else text
    if moment := iso_moment(text):
        return f"{moment.timestamp()} UTC" if moment.tzinfo else str(moment)
    return folded(text) if (seconds := seconds_in(text)) is None else f"{seconds} seconds"


# Ever looser ways for a cell to match a level. A file's reader turns `007` into 7 and `True` into
# a boolean where a column allows it.
_MATCHES: list[Match] = [normalized, folded, exact_number, _loosest]


@stored("Category")
@dataclass(frozen=True, eq=False)
class Category(Column):
    """Values that are only equal or not. A missing value is one too, and a new value is none."""

    levels: list[str | None]  # The commonest first. A rare one is its digest.
    expects_new: bool = False
    is_literal: bool = False  # As in format 1: a cell matches only as it is, or as a number.
    # What an ONNX graph needs: whether the cells of fit were numbers, and their other spellings.
    is_numeric: bool = False
    spellings: list[str] = field(default_factory=list)
    keeps_case: bool = False
    # Pairs of digests: of a rare level's `_loosest` form, where that differs, and of the level.
    aliases: list[list[str]] = field(default_factory=list)
    has_rare_digits: bool = False

    def __post_init__(self) -> None:
        if self.aliases and not set(dict(self.aliases).values()) <= set(self.levels):
            raise unexpected("aliases", "those of levels", "others")

    @classmethod
    def fitted(cls, cells: Cells) -> "Category":
        counts, keeps_case = _level_counts(cells)
        # Good-Turing: the share of rows with a value of their own is that of new values.
        new_share = sum(count == 1 for count in counts.values()) / len(cells.codes)
        if new_share > _IDENTIFIERS and len(counts) > FEW_LEVELS:
            return Category([])
        rows = zip(cells.distinct, cells.counts.tolist(), strict=True)
        spellings = sorted(text for text, n in rows if text and n >= COMMON and text not in counts)
        blank = Category([], new_share > _OFTEN_NEW, spellings=spellings, keeps_case=keeps_case)
        return blank.with_levels(counts)

    def with_levels(self, counts: Counts) -> "Category":
        few = (text for text, count in counts.items() if text and count < COMMON)
        rare = {text: self.digest(text) for text in few if not is_missing(text)}
        shown = {rare.get(text or "", text): count for text, count in counts.items()}
        levels = sorted(shown, key=lambda text: (-shown[text], folded(text or ""), text))
        aliases = sorted([digest(_loosest(text)), level] for text, level in rare.items())
        return replace(
            self,
            levels=self.levels + levels,
            aliases=self.aliases + [pair for pair in aliases if pair[0] != pair[1]],
            has_rare_digits=self.has_rare_digits or any(map(str.isdigit, "".join(rare))),
        )

    def extended(self, raw: Raw) -> "Category":
        if not self.size or self.is_literal or not (is_new := self.places(raw.cells) < 0).any():
            return self
        new = raw.take(is_new[raw.cells.codes])
        return self.with_levels(_level_counts(new.cells, self.keeps_case)[0])

    @property
    def size(self) -> int:
        """The number of levels that are terms."""
        return len(self.levels)

    @property
    def number_kinds(self) -> list[NumberKind]:
        return []

    @property
    def term_kinds(self) -> list[tuple[TermKind, int]]:
        return [("levels", self.size)] if self.size else []

    def describe(self) -> str:
        reason = "it is empty" if self.expects_new else "its values hardly repeat"
        return f"category of {self.size:,}" if self.levels else f"ignored, as {reason}"

    def digest(self, text: str) -> str:
        return digest(normalized(text) if self.keeps_case else folded(text))

    @cached_property
    def plain(self) -> list[str]:
        """The levels that can be read."""
        return [text for text in self.levels if text and not is_digest(text)]

    @cached_property
    def _exact(self) -> dict[str | None, int]:
        index = {text: place for place, text in enumerate(self.levels)}
        # `NA` is Namibia in one file, and a missing value in the next.
        missing = (place for text, place in index.items() if is_missing(text))
        return {None: -1 if self.is_literal else next(missing, -1)} | index

    @cached_property
    def _indexes(self) -> dict[Match, dict[Hashable, int]]:
        return {}

    def _index(self, match: Match) -> dict[Hashable, int]:
        """Of the levels that match alike, it has the first, which is the commonest."""
        if match not in self._indexes:
            self._indexes[match] = {match(text): self._exact[text] for text in self.plain[::-1]}
        return self._indexes[match]

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return dict(self.aliases)

    def place(self, text: str | None) -> int:
        """A cell's level, or -1 if it is new."""
        if text is None or text in self._exact:
            return self._exact[text]
        if (key := self.digest(text)) in self._exact:
            return self._exact[key]
        for match in [exact_number] if self.is_literal else _MATCHES:
            if (form := match(text)) is not None and form in self._index(match):
                return self._index(match)[form]
        key = digest(str(form))  # The loosest one.
        unknown = self._exact[None] if is_missing(text) and not self.is_literal else -1
        return self._exact.get(self._aliases.get(key, key), unknown)

    def places(self, cells: Cells) -> Array:
        """One for each distinct value."""
        return np.array(list(map(self.place, cells.distinct)))

    def places_in(self, raw: Raw) -> Array:
        """One for each of its distinct cells."""
        return self.places(raw.cells)

    def read(self, raw: Raw) -> Reading:
        if not self.levels:
            return Reading()
        are_few_objects = len(raw.values) < ROWS_TO_FACTORIZE and raw.values.dtype == object
        if are_few_objects and not self.is_literal:
            with suppress(KeyError, TypeError):  # As a rule each cell is a level, as it stands.
                places = np.array(list(map(self._exact.__getitem__, raw.values.tolist())))
                return self._reading(places, None)
        cells, places = raw.cells, self.places_in(raw)
        if raw.is_numeric and len(cells.filled) > 1 and (places < 0).all() and self._are_words():
            example = f" such as {quoted(self.plain[0])}" if self.plain else ""
            raise unusable(f"text{example}, as in fit", "numbers")
        doubt = None if self.expects_new else doubt_of_new(cells, places < 0)
        return self._reading(places.take(cells.codes), doubt)

    def _reading(self, places: Array, doubt: str | None) -> Reading:
        return Reading((), [Terms.of_levels(places, self.size)], doubt)

    def _are_words(self) -> bool:
        has_digits = self.has_rare_digits or any(map(str.isdigit, "".join(self.plain)))
        return any(self.levels) and not has_digits


EMPTY = Category([], expects_new=True, is_numeric=True)  # ONNX takes doubles for it.


@stored("Ordinal")
@dataclass(frozen=True, eq=False, kw_only=True)
class Ordinal(Category):
    """An ordered category, read as its rank. Its levels are those of its type, seen or not."""

    ranks: Array  # Of each level, and then NaN for a new value.
    seen: int  # This many levels are terms as well, where the order may mean nothing.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_tensor("ranks", self.ranks, len(self.levels) + 1)
        if len(self.levels) < max(self.seen, 1):
            raise unexpected("levels", "at least one, and all that were seen", len(self.levels))

    @classmethod
    def of(cls, raw: Raw) -> "Ordinal":
        order = [normalized(text) for text in raw.order]
        keeps_case = len(set(map(folded, order))) < len(set(order))
        counts = _level_counts(raw.cells, keeps_case)[0]
        whole = Category([], keeps_case=keeps_case).with_levels(dict.fromkeys(order, 0) | counts)
        ranks = np.full(len(whole.levels) + 1, np.nan)
        ranks[list(map(whole.place, order))] = np.arange(len(order))
        return cls(**asdict(whole), ranks=ranks, seen=0 if raw.is_ordered else len(counts))

    @property
    def size(self) -> int:
        return self.seen

    @property
    def number_kinds(self) -> list[NumberKind]:
        return ["part"]

    def describe(self) -> str:
        return f"ordered category of {np.isfinite(self.ranks).sum():,}"

    def places_in(self, raw: Raw) -> Array:
        """A new level that its type puts in order counts as the known one before it, or after."""
        places = self.places(raw.cells)
        if self.seen or not raw.order or places.min() >= 0:
            return places
        listed = np.array(list(map(self.place, raw.order)))
        if not len(known := np.flatnonzero(listed >= 0)):
            return places
        before = (known.searchsorted(np.arange(len(listed)), "right") - 1).clip(0)
        nearest = dict(zip(raw.order, listed[known[before]].tolist(), strict=True))
        pairs = zip(raw.cells.distinct, places.tolist(), strict=True)
        return np.array([nearest.get(text or "", place) for text, place in pairs])

    def as_one_number(self) -> "Ordinal":
        return replace(self, seen=0)

    def extended(self, raw: Raw) -> "Ordinal":
        return self

    def _reading(self, places: Array, doubt: str | None) -> Reading:
        terms = Terms.of_levels(np.where(places < self.seen, places, -1), self.seen)
        return Reading([self.ranks[places]], [terms] if self.seen else [], doubt)


def _case_is_code(spellings: Counter[str]) -> bool:
    """Whether these spellings of the same letters look like different codes, as `Aa` and `aa`."""
    (first, most), *others = spellings.most_common()
    usual = first.lower(), first.upper(), first.title(), first.capitalize()
    odd, letters = sum(text not in usual for text in spellings), sum(map(str.isalpha, first))
    return first.lower() not in _WORDS and (
        (odd > 0 and letters <= 3)
        or (odd > 1 and " " not in first)
        or (letters <= 2 and others[0][1] >= most / 10)
    )


def _level_counts(cells: Cells, keeps_case: bool | None = None) -> tuple[Counts, bool]:
    """The rows of each level, under its commonest spelling, and whether case tells levels apart."""
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    counts: Counts = {}
    for text, count in zip(cells.distinct, cells.counts.tolist(), strict=True):
        if text is None:
            counts[None] = count
        else:
            group = groups[(text := normalized(text)).casefold()]
            group[text] = group.get(text, 0) + count
    if keeps_case is None:
        keeps_case = any(_case_is_code(Counter(each)) for each in groups.values() if len(each) > 1)
    for group in groups.values():
        as_is = keeps_case or len(group) == 1
        counts.update(group if as_is else {max(group, key=group.__getitem__): sum(group.values())})
    return counts, keeps_case
