"""Numbers as people write them: `17.74%`, `$1,100.00`, `74 bhp`, `6 351,8`, `(12.50)`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .cells import TRUTHS, normalized, unusable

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
