"""Cells of several numbers or units, split into these and a pattern: `# - #`, `POINT (# #)`."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from statistics import mode
from zlib import crc32

import numpy as np

from ...backend import Array
from ...tags import stored
from .categories import Category
from .cells import Unusable, cells_of, is_missing, unusable
from .columns import FEW_LEVELS, Column, NumberKind, Reading, TermKind
from .numbers import (
    MOSTLY,
    RARE,
    amount_in,
    cleaned,
    float_of,
    is_storable,
    number_of,
    read_each,
    unit_of,
)
from .sources import Raw

_SAMPLE_ROWS, _MAX_SLOTS = 1000, 12  # Enough rows to see a rare pattern; more slots mean names.
_NUMBER = r"((?:(?<![\w%°'\")])-)?(?:\d\d?\d?(?:[{}]\d\d\d)+(?!\d)|\d+)(?:[{}]\d+)?(?:e[-+]\d\d?)?)"
_POWERS = {"\N{GREEK SMALL LETTER MU}": -6, "m": -3, "c": -2, "k": 3}
_SCALES = {p + b: (b, 10.0**n) for b in "gml" for p, n in _POWERS.items()}
_SCALES |= {"k": ("", 1e3), "M": ("", 1e6), "b": ("", 1e9)}
_DIGIT_CODE = re.compile(r"(0\d+|\d{16,99}|[0+][\d ]{10,}|\d{4,}[eE]\d+|(\d+,){2,}(?!\d{3}$)\d+)$")
_ADDRESS = re.compile(r"(1\d\d|2[0-5]\d)(\.(1\d\d|2[0-5]\d)){3}$")  # Of IPv4, and no thousands.
# V45; user_17; 85123A; versions; then phone numbers and 12-007.
_CODE = r"^[^\W\d]+[-/]?\d|[_#]|^\d+[A-JLN-Z]$|\d\.\d+\.\d"
_CODE += r"|^\W*\d+([-() ]+\d+){2}|^\+?\d+[ /]\d{4,}$|^\d{3}-\d{4}$|(?<![\d.,])0\d\d"
# The patterns of 12O0; 3-Jan; Order 17; prose, with three words in a row.
_UNFIT = re.compile(r"[A-WYZ]#|#[-./@]\w|^\w[^#$]*#[^#]*$|(?<![#\w])(\w++[^\w#]++){2}\w")


def split_cell(text: str, decimal: str) -> tuple[str, dict[int, float]]:
    """Its pattern, and its numbers by slot: a hash of a unit, and of which of that unit's it is."""
    parts = re.split(_NUMBER.format(",."[decimal == ","], decimal), cleaned(text))
    pattern, values = "#".join(parts[::2]), [float_of(each, decimal) or 0.0 for each in parts[1::2]]
    low, high = values if pattern == "#-#" and len(values) == 2 else (0, 0)
    if low > max(high, 999) or high > max(10 * low, 9999) or (values and _UNFIT.search(pattern)):
        return "", {}  # 7283-6 and 2020-69828 are serial numbers, and no ranges.
    words = re.findall(r"#(?=(?: ?(?:[-~]|to) ?\W?#)? ?([^\W\d]*))", pattern)  # 10-20 kg has two.
    units = [_SCALES.get(word, (word, 1)) for word in map(unit_of, words[: _MAX_SLOTS + 1])]
    if len(units) == 2 and units[0] == units[1] and values[0] > values[1] > 0 and "#-" in pattern:
        units[0] = units[0][0], 1  # In 800-1.2K, the K is not the start's.
    names = [name for name, _ in units]
    slots = [crc32(f"{names[:i].count(name)} {name}".encode()) for i, name in enumerate(names)]
    return pattern, {s: v * unit[1] for s, v, unit in zip(slots, values, units, strict=False)}


@stored("Pattern")
@dataclass(frozen=True, eq=False)
class Pattern(Column):
    count: int
    patterns: Category
    slots: list[int]
    decimal: str

    def __post_init__(self) -> None:
        if not 0 < self.count == len(self.slots) or self.decimal not in (".", ","):
            raise unusable("a slot for each number, and a decimal mark", "others")

    @property
    def number_kinds(self) -> list[NumberKind]:
        return ["part"] * self.count

    @property
    def term_kinds(self) -> list[tuple[TermKind, int]]:
        return self.patterns.term_kinds

    def describe(self) -> str:
        return f"numbers in text ({self.count}), and their pattern"

    def _split(self, raw: Raw) -> tuple[Reading, Raw]:
        patterns, values = dict.fromkeys(raw.cells.distinct), {}
        for text in raw.cells.filled:
            pattern, numbers = split_cell(text, self.decimal)
            if set(numbers) <= set(self.slots) if numbers else self.patterns.place(pattern) >= 0:
                patterns[text], values[text] = pattern, list(map(numbers.get, self.slots))
        reading = read_each(raw.cells, values.get, "a usual pattern", [None] * self.count)
        return reading, Raw(np.array(list(patterns.values()), object)[raw.cells.codes])

    def split(self, raw: Raw) -> tuple[list[Array], Raw]:
        """`count` vectors, with NaN where a cell has no such number, and each row's pattern."""
        reading, patterns = self._split(raw)
        return list(reading.numbers), patterns

    def read(self, raw: Raw) -> Reading:
        reading, patterns = self._split(raw)
        return reading._replace(terms=self.patterns.read(patterns).terms)

    def extended(self, raw: Raw) -> "Pattern":
        patterns = self.patterns.extended(self.split(raw)[1])
        return self if patterns is self.patterns else replace(self, patterns=patterns)


def infer_numbers(raw: Raw) -> Column | None:
    """For a column that holds no dates, durations or tags. A sample of its rows decides."""
    distinct, rows = raw.cells.distinct, raw.cells.codes
    if not any(isinstance(v, str) and not is_missing(v.strip() or None) for v in raw.values):
        return None if None in map(float_of, raw.cells.filled) else number_of([])
    rows = np.random.default_rng(0).permutation(rows[~np.array([*map(is_missing, distinct)])[rows]])
    counts = Counter(distinct[row] or "" for row in np.sort(rows[:_SAMPLE_ROWS]))
    units = {text: found[2] for text in counts if (found := amount_in(text))}
    unit, rare = mode(units.values() or [""]), RARE * counts.total()
    rows_with_unit = sum(counts[text] for text in units if units[text] == unit)
    usual = ("", unit) if is_storable(unit, rows_with_unit) else ("",)
    strays = Counter({text: n for text, n in counts.items() if units.get(text) not in usual})
    of_digits = sum(n for t, n in counts.items() if _DIGIT_CODE.match(t) or _ADDRESS.match(t))
    if _are_scattered([*counts]) or of_digits > rare:
        return None
    if strays.total() > max(rare, are_many := len(counts) > FEW_LEVELS):
        codes = Counter({text: n for text, n in strays.items() if re.search(_CODE, cleaned(text))})
        if are_many and (pattern := _pattern_of(counts - codes, len(counts))):
            return pattern
        are_others = not are_many or codes.total() > rare or 2 * len(strays) > len(counts)
        # Slips of typing are few beside the numbers, and each is made once. V45 is none.
        are_few = strays.total() == len(strays) <= min(len(counts) / 4, counts.total() / 10)
        if are_others and not (are_few and not any(re.match(r"[A-Z]+\d\d", t) for t in codes)):
            return None
    telling = filter(re.compile(r"[.,](?!\d{3}(?![\d.,]))").search, raw.cells.filled)
    return number_of([*counts.elements(), *list(telling)[:_SAMPLE_ROWS]])


def _are_scattered(texts: list[str]) -> bool:
    """Whether they are a few whole numbers of one length, far apart, as 101, 102 and 205 are."""
    values = sorted(int(text) for text in texts if re.fullmatch(r"\d{3,15}", text))
    are_alike = len(values) == len(texts) <= 8 and len(set(map(len, texts))) == 1
    return are_alike and values[-1] - values[0] > 10 * len(values) and any(v % 5 for v in values)


def _pattern_of(counts: Counter[str], distinct: int) -> Pattern | None:
    """If a few common patterns, which are no prose and no slips, cover most distinct cells."""
    decimal, least = ".", max(2, RARE * counts.total())
    with suppress(Unusable):
        numerals = re.findall(r"\d(?:[.,]?\d)*", " ".join(map(cleaned, counts)))
        decimal = number_of(numerals).decimal or "."
    split = {text: split_cell(text, decimal) for text in counts}
    rows = [split[text] for text in counts.elements() if split[text][0]]
    common = {p for p, n in Counter(p for p, _ in rows).most_common(FEW_LEVELS) if n > least}
    longest_first = sorted((own for p, own in rows), key=len, reverse=True)
    slots = [s for s, n in Counter(chain(*longest_first)).items() if n > least]  # As they are read.
    covered = sum(bool(numbers) and pattern in common for pattern, numbers in split.values())
    if covered < MOSTLY * distinct or len(slots) > _MAX_SLOTS or common == {"#"}:
        return None
    patterns = cells_of(np.array([p if p in common else None for p, _ in rows], object))
    return Pattern(len(slots), Category.fitted(patterns), slots, decimal)
