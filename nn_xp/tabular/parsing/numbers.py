"""Numbers as people write them: `17.74%`, `$1,100.00`, `74 bhp`, `6 351,8`, `(12.50)`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...tags import stored
from .categories import Category
from .cells import TRUTHS, Cells, exact_number, is_missing, normalized, unusable
from .columns import FEW_LEVELS, Column, Reading, doubt_of_new, each_value
from .sources import Raw

# Other letters in front of a number make it a code, such as V45.
_CURRENCY = (
    r"[A-Z]{0,2}[$£¥€₹₩₽₺₪₫₴฿₱₦]"
    r"|(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL|kr\.?|Rs\.?)(?= )"
)
_AMOUNT = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<currency>{_CURRENCY})? ?(?P<late_sign>[-+]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?)(?P<exponent>[eE][-+]?\d+)?"
    r" ?(?P<unit>[^\d\s.,:;+()/<>=_-][^\d,;+]{0,14}[23]?|[^\W\d]*/\d*[^\W\d]+)?",
)
_LAYOUTS = {  # By the decimal mark. Groups of two are India's.
    ".": re.compile(r"(\d*|[1-9]\d{0,2}(([,' ])\d{2,3})*?[,' ]\d{3})(\.\d+)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d+)?"),
}
_TYPOGRAPHY = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{RIGHT SINGLE QUOTATION MARK}", "--'")


class Amount(NamedTuple):
    sign: str
    digits: str  # With their marks.
    exponent: str
    unit: str  # A currency, a unit or both, or "".

    def fits(self, decimal: str) -> bool:
        return bool(_LAYOUTS[decimal].fullmatch(self.digits))

    def value(self, decimal: str) -> float:
        digits = re.sub(rf"[^\d{decimal}]", "", self.digits).replace(",", ".")
        return float(self.sign + digits + self.exponent)


def amount_in(text: str) -> Amount | None:
    """The parts of a number, or None if the text is something else."""
    text = normalized(text).translate(_TYPOGRAPHY)
    text = str(TRUTHS.get(text.lower(), text))
    # Accountants write a debit as (5), $ (5) or 5-.
    text = re.sub(r"^([^\d(]*)\((.*\d.*)\)$|^()(.*\d)-$", r"-\1\2\4", text)
    if not (found := _AMOUNT.fullmatch(text.removesuffix("."))):
        return None
    sign = "-" if "-" in (found["sign"], found["late_sign"]) else ""
    unit = found["unit"] or ""
    if len(unit) > 2:  # 1 Year is 2 years' unit, but MW is not mW.
        unit = unit.casefold().removesuffix("s")
    elif not unit.startswith("M"):
        unit = unit.casefold()
    amount = Amount(
        sign, found["digits"], found["exponent"] or "", (found["currency"] or "") + unit
    )
    return amount if any(map(amount.fits, _LAYOUTS)) else None


def decimal_mark(amounts: Sequence[Amount]) -> str | None:
    """The mark that the column settles on, or None if it has no use for one."""
    marked = [each for each in amounts if "." in each.digits or "," in each.digits]
    misfits = {mark: next((a for a in marked if not a.fits(mark)), None) for mark in _LAYOUTS}
    possible = [mark for mark, misfit in misfits.items() if misfit is None]
    if not marked or len(possible) == 1:
        return possible[0] if marked else None
    if not possible:
        both = " and ".join(repr(misfit.digits) for misfit in misfits.values() if misfit)
        raise unusable("one decimal mark", f"{both}; convert the column to numbers")
    # Every number is like 1.234, or every one like 1,234.
    first = marked[0]
    has_points = "." in first.digits
    if first.unit.startswith(("$", "£")):
        return "."
    # A decimal 1,200 would not stand beside a 950 that has no zeros after it.
    bare = [len(each.digits) for each in amounts if each.digits.isdigit()]
    if bare and max(bare) == 3 and any(each.digits.endswith("0") for each in marked):
        return "," if has_points else "."
    if has_points and not re.match(_CURRENCY, first.unit + " "):
        return "."
    advice = "convert the column to numbers, as with read_csv's thousands= or decimal="
    found = f"only the like of {first.digits!r}; {advice}"
    raise unusable("numbers that show which mark is the decimal one", found)


_CONVERT = "convert such cells or leave them empty, or name the column in categorical_features"


@stored("Number")
@dataclass(frozen=True)
class Number(Column):
    """Numbers, booleans, or text that spells them with this decimal mark and unit."""

    decimal: str | None = None  # None if no text has shown it.
    unit: str = ""
    may_be_codes: bool = False  # Whole numbers in text, among which a `12B` is just a new value.

    def describe(self) -> str:
        marks = [f"in {self.unit}"] * bool(self.unit) + ["decimal comma"] * (self.decimal == ",")
        return ", ".join(["number", *marks])

    def read(self, raw: Raw) -> Reading:
        if raw.is_numeric:
            return Reading([raw.values])
        cells = raw.cells
        if not self.may_be_codes:
            numbers = each_value(cells, self._value, "numbers")
            if self.decimal == ",":  # A float among the text has a point all the same.
                is_float = [isinstance(cell, float | np.floating) for cell in raw.values]
                numbers[is_float] = raw.values[is_float]
            return Reading([numbers])
        is_code = [bool(t and t.isalnum() and self._value(t) is None) for t in cells.distinct]
        kept = [None if is_code[place] else text for place, text in enumerate(cells.distinct)]
        numbers = each_value(Cells(kept, cells.codes), self._value, "numbers")
        return Reading([numbers], doubt=doubt_of_new(cells, np.array(is_code)))

    def _value(self, text: str) -> float | None:
        if self.decimal != "," and (plain := exact_number(text)) is not None:
            return float(plain)
        amount = amount_in(text)
        if amount is None or amount.unit not in ("", self.unit):
            return None
        # With no settled mark, a number is taken if it has only one reading.
        readings = {amount.value(mark) for mark in self.decimal or ".," if amount.fits(mark)}
        if not readings and (plain := exact_number(text)) is not None:
            return float(plain)
        return readings.pop() if len(readings) == 1 else None


def infer_numbers(raw: Raw) -> Column | None:
    """For a column of text that holds no dates or durations."""
    texts = raw.cells.filled
    if all(exact_number(text) is not None for text in texts):
        is_text = any(
            isinstance(cell, str) and not is_missing(cell.strip() or None) for cell in raw.values
        )
        if is_text and _are_codes(texts):
            return Category.fitted(raw.cells)
        are_whole = is_text and all(text.isdigit() for text in texts)
        has_point = is_text and any("." in text for text in texts)
        if has_point and all(re.fullmatch(r"-?\d{1,3}(\.\d{3})?", text) for text in texts):
            return _amounts(raw.cells) or Number(".")  # The points may set off thousands.
        return Number("." if has_point else None, may_be_codes=are_whole)
    return _amounts(raw.cells)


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
