"""Numbers as people write them: `17.74%`, `$1,100.00`, `74 bhp`, `6 351,8`, `(12.50)`."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import NoneType
from typing import Any

import numpy as np

from ...backend import Array
from ...tags import stored
from .cells import MAX_LENGTH, TRUTHS, Cells, is_missing, normalized, quoted, unusable
from .columns import COMMON, Column, Reading
from .sources import Raw

RARE, MOSTLY = 0.01, 0.8  # Shares of a column's cells: that of slips, and that which sets its kind.
_PLAIN_TYPES = {float, int, bool, NoneType, np.float64, np.int64}  # They need not become text.
_ROWS = 5  # Fewer unreadable rows are not refused, as they may be slips that were passed alone.
_SYMBOL = 4  # The longest unit that is no word, such as km/h.
_ISO_CURRENCY = "USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL"  # Unlike V in V45.
_CURRENCY = rf"[A-Z]{{0,2}}[$£¥€₹₩₽₺₪₫₴฿₱₦]|(?:{_ISO_CURRENCY}|kr\.?|Rs\.?)(?= )"
_AMOUNT = re.compile(
    rf"([-+]?) ?({_CURRENCY})? ?([-+]?)([.,]?\d(?:[.,' ]?\d)*)([eE][-+]?\d+)?"
    r" ?([^\d\s.,:;+()/<>=@_-][^\d,;+]{0,14}[23]?|[^\W\d]*/\d*[^\W\d]+)?"
)
_FORMATS = {  # By the decimal mark. Groups of two are India's.
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([,' ]\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d+)?").fullmatch,
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d+)?").fullmatch,
}
_TYPOGRAPHY = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{RIGHT SINGLE QUOTATION MARK}", "--'")


def cleaned(text: str) -> str:
    """One form of signs and spaces. It is empty if too long, or if `10³` would become 103."""
    is_raised = not text.isascii() and re.search(r"\d[²³¹¼-¾⁰-₉⅐-⅞]", text)
    return "" if is_raised or len(text) > MAX_LENGTH else normalized(text).translate(_TYPOGRAPHY)


def unit_of(text: str) -> str:
    """`1 Year` has the unit of `2 years`, but `MWh` is not `mWh`."""
    keeps_case = re.fullmatch(r"M.?|[Mm]([A-Z][a-z]|eV)", text)
    return text if keeps_case else text.casefold().removesuffix("s" if text[2:] else "")


def float_of(text: str, decimal: str = "") -> float | None:
    """As Python reads it, after dropping the thousands marks that go with `decimal`."""
    text = re.sub(rf"[^-+\deE{decimal}]", "", text).replace(",", ".") if decimal else text
    try:
        value = float(TRUTHS.get(text.lower(), text))
    except ValueError:
        return None
    overflows = abs(value) == np.inf and text[-1].isdigit()  # As the identifier 201503E412 does.
    return None if overflows or "_" in text or len(text) > MAX_LENGTH else value


def amount_in(text: str) -> tuple[str, str, str] | None:
    """A cell's number, that number's digits with their marks, and its currency and unit."""
    if (text := cleaned(text)).endswith((")", "-")):  # A debit is written as (5), $ (5) or 5-.
        text = re.sub(r"^([^\d(]*)\((.*)\)$|^(.*\d)-$", r"-\1\2\3", text)
    if not (found := _AMOUNT.fullmatch(text.removesuffix("."))):
        return None if float_of(text) is None else (text, "", "")
    sign, currency, late_sign, digits, exponent, unit = found.groups("")
    amount = "-" * ("-" in sign + late_sign) + digits + exponent, digits, currency + unit_of(unit)
    return amount if _FORMATS["."](digits) or _FORMATS[","](digits) else None


def read_each(cells: Cells, read: Callable[[str], Any], kind: str, blank: Any = np.nan) -> Reading:
    """A cell that gives None is missing, and is named. If most rows do, they are refused."""
    found = [read(text) if text and not is_missing(text) else blank for text in cells.distinct]
    numbers, doubt = np.array([blank if v is None else v for v in found], float)[cells.codes], None
    if strays := [place for place, value in enumerate(found) if value is None]:
        some, counts = ", ".join(quoted(cells.distinct[i]) for i in strays[:3]), cells.counts
        if counts[strays].sum() >= max(_ROWS, MOSTLY * counts @ [v is not blank for v in found]):
            raise unusable(f"{kind}, as in fit", some)
        doubt = f"expected {kind}, found {some}; such cells are read as missing"
    return Reading(list(np.atleast_2d(numbers.T)), doubt=doubt)


@stored("Number")
@dataclass(frozen=True)
class Number(Column):
    """Numbers, booleans, or text that gives them with this decimal mark and unit."""

    decimal: str | None = None  # None if no text has shown it.
    unit: str = ""  # In lower case, as format 2 stored `MWh`, it stands for any case.

    def describe(self) -> str:
        marks = [f"in {self.unit}"] * bool(self.unit) + ["decimal comma"] * (self.decimal == ",")
        return ", ".join(["number", *marks])

    def read(self, raw: Raw) -> Reading:
        if raw.is_numeric:
            return Reading([raw.values])
        if raw.values.dtype == object and _PLAIN_TYPES.issuperset(map(type, raw.values.tolist())):
            with suppress(OverflowError):
                return Reading([raw.values.astype(np.float64)])
        reading = read_each(raw.cells, self.value, self.describe().replace("number", "numbers"))
        if self.decimal == ",":  # A float among the text has a point all the same.
            is_float = [isinstance(cell, float | np.floating) for cell in raw.values]
            reading.numbers[0][is_float] = raw.values[is_float]
        return reading

    def value(self, text: str) -> float | None:
        if (plain := float_of(text)) is not None and self.decimal != ",":
            return plain
        number, digits, unit = amount_in(text) or ("", "", "")
        if not digits or (unit and self.unit not in (unit, unit.lower() if unit[2:] else unit)):
            return plain
        marks = [m for m, fits in _FORMATS.items() if self.decimal in (None, m) and fits(digits)]
        readings = {float_of(number, mark) for mark in marks}
        return readings.pop() if len(readings) == 1 else plain


def is_storable(unit: str, rows: int) -> bool:
    """The `Baker Street` of one cell is no unit."""
    return rows >= COMMON or len(unit) <= _SYMBOL or "/" in unit[:_SYMBOL]


def number_of(texts: Iterable[str]) -> Number:
    """In the commonest unit of these rows, with the decimal mark that they settle on."""
    amounts = list(filter(None, map(cache(amount_in), texts)))
    unit, count = Counter([each[2] for each in amounts] or [""]).most_common(1)[0]
    unit = unit if is_storable(unit, count) else ""
    if not (marked := [digits for _, digits, _ in amounts if "." in digits or "," in digits]):
        return Number(None, unit)
    points, commas = ([each for each in marked if not _FORMATS[mark](each)] for mark in ",.")
    if min(len(points), len(commas)) > RARE * len(marked):
        raise unusable("one decimal mark", f"{commas[0]!r} and {points[0]!r}; convert the column")
    may_be_lists = all(re.fullmatch(r"[1-9]\d\d(,[1-9]\d\d)+", each) for each in marked)
    if (points and not may_be_lists) or commas or unit.startswith(("$", "£")):
        return Number("," if len(commas) > len(points) else ".", unit)
    # All are like 1.200, or like 1,200: thousands, if they go on from the like of 950.
    bare = [len(digits) for _, digits, _ in amounts if digits.isdecimal()]
    follow = max(bare, default=0) == 3 and any(n[-1] == "0" for n in marked) and not may_be_lists
    if follow and any(n[1] == "." for n in marked) and _lead_up_to(amounts, marked):
        return Number(",", unit)
    if follow if "," in marked[0] else not re.match(_CURRENCY, unit + " "):
        return Number(".", unit)
    found = f"only the like of {marked[0]!r}; convert the column, as with read_csv's thousands="
    raise unusable("numbers that show if their mark sets off decimals, thousands or items", found)


def _lead_up_to(amounts: list[tuple[str, str, str]], marked: list[str]) -> bool:
    """Whether enough whole numbers lie above those like 1.200, and not among them."""
    bare = [int(digits) for _, digits, _ in amounts if digits.isdecimal()]
    decimals = [float_of(digits) or 0.0 for digits in marked]
    is_above = np.median(bare) > np.quantile(decimals, 0.8)
    return len(bare) > 2 * RARE * len(amounts) and bool(is_above)


def parsed_numbers(values: Array) -> Array:
    """A target's text, read as a column of numbers is, except that a stray is refused."""
    distinct, codes = (raw := Raw(values)).cells
    column = number_of(distinct[code] or "" for code in codes)
    if strays := [text for text in raw.cells.filled if column.value(text) is None]:
        raise unusable(f"a {column.describe()}", f"{quoted(strays[0])}; convert such cells")
    return column.read(raw).numbers[0]
