"""Decide from its training rows what kind a column is. No target is read."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .amounts import amount_in, decimal_mark
from .calendar import PARTS, SLOTS
from .cells import Cells, exact_number, folded, is_gap, normalized, unusable
from .columns import Category, Column, Duration, Number, Text, Time, moments_in
from .sources import Raw
from .times import ISO, date_spelling, seconds_in
from .words import vocabulary, words_in

FEW_LEVELS = 24
_SAMPLE_TEXTS = 50_000
_CONVERT = "convert such cells or leave them empty, or name the column in categorical_features"
# Short words, whose case is no code.
_WORDS = {"y", "n", "t", "f", "m", "no", "ok", "on", "na", "us", "uk", "mr", "ms", "dr"}


def infer_column(raw: Raw, is_declared: bool) -> Column:
    """`is_declared` says that the user has named it as codes."""
    if is_declared:
        return replace(_category(raw.cells), is_numeric=_are_doubles(raw))
    if raw.is_categorical:
        return _text_or_category(raw.cells)
    if raw.is_numeric:
        return Number()
    if raw.values.dtype.kind in "mM":
        return Duration() if raw.values.dtype.kind == "m" else _time(raw, ISO)
    texts = raw.cells.filled
    if all(exact_number(text) is not None for text in texts):
        is_text = any(
            isinstance(cell, str) and not is_gap(cell.strip() or None) for cell in raw.values
        )
        if is_text and _are_codes(texts):
            return _category(raw.cells)
        are_whole = is_text and all(text.isdigit() for text in texts)
        has_point = is_text and any("." in text for text in texts)
        if has_point and all(re.fullmatch(r"-?\d{1,3}(\.\d{3})?", text) for text in texts):
            return _amounts(raw.cells) or Number(".")  # The points may set off thousands.
        return Number("." if has_point else None, may_be_codes=are_whole)
    has_clock = any(":" in text or "T" in text for text in texts)
    if has_clock and all(seconds_in(text) is not None for text in texts):
        short = [text for text in texts if re.fullmatch(r"(2[4-9]|[3-5]\d):\d\d", text)]
        if short and any(text.count(":") == 2 for text in texts):
            found = f"{short[0]!r} beside them, which may be minutes; give every cell its hours"
            raise unusable("durations of one spelling, with three parts", found)
        return Duration()
    if spelling := date_spelling(texts):
        return _time(raw, spelling)
    return _amounts(raw.cells) or _text_or_category(raw.cells)


def _are_doubles(raw: Raw) -> bool:
    """Whether its cells are numbers that a double holds."""
    values = [exact_number(text) for text in raw.cells.distinct if text]
    has_text = not raw.is_numeric and any(isinstance(cell, str) for cell in raw.values)
    are_exact = all(value is not None and abs(value) <= 2**53 for value in values)
    return are_exact and not has_text and not raw.is_categorical


def _are_codes(texts: Sequence[str]) -> bool:
    """Whether numbers in text are names: with leading zeros, too long for a float, or a few odd."""
    if not all(text.isdecimal() for text in texts):
        return False
    if any(re.fullmatch(r"0\d+|\d{16,}", text) for text in texts):
        return True
    values = sorted(map(int, texts))
    are_alike = len({len(text) for text in texts}) == 1 and values[0] >= 100
    are_scattered = values[-1] - values[0] > 10 * len(values) and any(v % 5 for v in values)
    return len(values) <= 8 and are_alike and are_scattered


def _amounts(cells: Cells) -> Number | None:
    """Numbers, if the column agrees on its marks. Numbers that something spoils are refused."""
    texts = cells.filled
    sample = texts[:: max(1, len(texts) // 200)]
    if 2 * sum(amount_in(text) is not None for text in sample) <= len(sample):
        return None
    parsed = {text: amount_in(text) for text in texts}
    amounts = [each for each in parsed.values() if each]
    units = Counter(each.unit for each in amounts)
    unit = units.most_common(1)[0][0]
    strays = [text for text, each in parsed.items() if not each or each.unit not in ("", unit)]
    if not strays:
        is_phone = all(re.fullmatch(r"[0+][\d ]{6,}", text) for text in sample)
        return None if is_phone else Number(decimal_mark(amounts), unit)

    repeats = len(cells.codes) >= 3 * len(texts)
    # V45 and 12B are codes, and 0-4 is a class. But <5, "many" and 55 kW stand for numbers.
    are_codes = all(
        re.fullmatch(r"\w[\w./+-]*", text) and re.search(r"\d", text) for text in strays
    )
    are_spoilt = len(strays) <= len(texts) / 10 or len(amounts) >= 0.9 * len(texts)
    is_spaced = any(re.search(r"[ $£€%]|\d[.,]\d", text) for text in sample)
    are_names = are_codes and (repeats or not is_spaced)
    if len(texts) <= FEW_LEVELS or are_names or not are_spoilt or (repeats and len(units) > 4):
        return None
    usual = next(text for text, each in parsed.items() if each and each.unit == unit)
    raise unusable(f"numbers like {usual!r} throughout", f"{strays[0]!r}; {_CONVERT}")


def _time(raw: Raw, spelling: str) -> Time:
    moments = moments_in(raw, spelling)
    wall = moments.wall[~np.isnan(moments.wall)]
    # A placeholder such as 1900-01-01 must not count as years of data.
    span = float(np.ptp(np.quantile(wall, [0.005, 0.995]))) if len(wall) else 0.0
    parts = [
        name
        for name, part in PARTS.items()
        if name == "trend"
        or (span >= part.span and np.var(part.numbers(np, wall), axis=1).max() > 1e-12)
    ]
    slots = [name for name, each in SLOTS.items() if each.part in parts and span >= each.span]
    return Time(spelling, moments.zone, parts, slots)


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
    # As Good and Turing showed, the share of rows whose value is seen once is that of new values.
    new_share = sum(count == 1 for count in counts.values()) / len(cells.codes)
    if new_share > 0.95 and len(counts) > FEW_LEVELS:
        return Category([])
    levels = sorted(counts, key=lambda text: (-counts[text], folded(text or ""), text))
    spellings = sorted(text for text in cells.distinct if text and text not in counts)
    return Category(levels, expects_new=new_share > 0.3, spellings=spellings)


def _text_or_category(cells: Cells) -> Text | Category:
    whole, texts = _category(cells), cells.filled
    if 0 < len(whole.levels) <= FEW_LEVELS:
        return whole
    texts = list(dict.fromkeys(map(folded, texts[:: 1 + len(texts) // _SAMPLE_TEXTS])))
    # A word has letters. So identifiers such as `user_1734` and `5f3a-77c1` are no text.
    phrases = sum(sum(map(str.isalpha, words_in(text))) > 1 for text in texts)
    terms = vocabulary(texts) if phrases >= len(texts) / 4 else {}
    if len(terms) < 2:
        return whole
    rarity = 1 + np.log(len(texts) / np.array(list(terms.values())))
    return Text(list(terms), rarity, replace(whole, expects_new=True))


def seems_misread(raw: Raw, column: Column) -> bool:
    """Whether a column that is ignored looks like amounts or dates, and not like identifiers."""
    if not isinstance(column, Category) or column.levels:
        return False
    pattern = r"(?=.*\d)(\W*\d.*[ :,/%$€£].*|[$€£].*|P[\dT][\dYMDTHS.]+)"
    return all(re.fullmatch(pattern, text) for text in raw.cells.filled[:100])
