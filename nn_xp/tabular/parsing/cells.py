"""A column's cells as text, with one spelling for values that are equal."""

import hashlib
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal, InvalidOperation
from itertools import count
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from ...backend import Array

# What people and spreadsheets write in place of a number or a date.
MISSING_WORDS = frozenset(
    [
        *("?", ".", "..", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "n.a.", "nan"),
        *("nat", "<na>", "\\n", "null", "none", "nil", "missing", "unknown", "#n/a", "#div/0!"),
        *("#value!", "#ref!", "#name?", "#num!", "#null!", "#error!", "#spill!", "#calc!"),
        *("0000-00-00", "0000-00-00 00:00:00"),
    ]
)
TRUTHS = {"true": 1, "false": 0}
MAX_LENGTH = 200  # A longer cell is never a number, a date or a duration.
VECTORS = "vectors of numbers; give each entry a column of its own"


class Unusable(ValueError, TypeError):
    """A column cannot be read. scikit-learn expects either of the two kinds of error."""


def unusable(expected: str, found: str) -> Unusable:
    return Unusable(f"expected {expected}, found {found}")


def quoted(text: str | None) -> str:
    """A cell, short enough for a message."""
    return repr(text if text is None or len(text) <= 60 else text[:57] + "...")


class Cells(NamedTuple):
    """A column as its distinct values, with None if missing, and each row's index among them."""

    distinct: list[str | None]
    codes: Array

    @property
    def counts(self) -> Array:
        return np.bincount(self.codes, minlength=len(self.distinct))

    @property
    def filled(self) -> list[str]:
        """The values that are neither missing nor words for that."""
        return [text for text in self.distinct if text and not is_missing(text)]


def cells_of(values: Array) -> Cells:
    if len(values) == 1:
        return Cells([text_of(values[0])], np.zeros(1, np.int32))
    uniques: Iterable[object]
    if values.dtype.kind in "fiubmM":
        uniques, codes = np.unique(values, return_inverse=True)
    else:
        seen: dict[object, int] = defaultdict(count().__next__)  # A new cell takes the next code.
        try:
            codes = np.fromiter(map(seen.__getitem__, values.tolist()), np.intp, len(values))
        except TypeError:  # Lists and arrays have no hash.
            return cells_of(np.array(list(map(text_of, values)), dtype=object))
        uniques = list(seen)
    texts: dict[str | None, int] = {}
    merged = [texts.setdefault(text_of(cell), len(texts)) for cell in uniques]
    return Cells(list(texts), np.array(merged, np.int32).take(codes))


def text_of(cell: object) -> str | None:
    """A missing value turns a column's 3 into 3.0 and its True into 1, so those are alike."""
    if isinstance(cell, str):
        return str(cell).strip() or None
    if cell is None or type(cell).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(cell, np.datetime64 | np.timedelta64):
        unit = "M8[us]" if isinstance(cell, np.datetime64) else "m8[us]"
        return text_of(cell.astype(unit).item())
    if isinstance(cell, Integral | np.bool_):
        return str(int(cell))
    if isinstance(cell, Real | Decimal):
        if not math.isfinite(value := float(cell)):
            return None if math.isnan(value) else str(value)
        if value.is_integer():
            return str(int(cell))  # type: ignore[arg-type]
        return str(cell) if isinstance(cell, np.floating) else repr(value)
    if isinstance(cell, date | time | timedelta):
        return str(cell)
    if isinstance(cell, bytes):
        return text_of(cell.decode(errors="replace"))
    if isinstance(cell, Collection) and not isinstance(cell, Mapping):
        return _list_text(cell)
    if isinstance(cell, Mapping | complex):
        kind = type(cell).__name__
        raise Unusable(f"each argument must be a string, a number or a date, found a {kind}")
    return str(cell)


def _list_text(cell: Collection[object]) -> str | None:
    if getattr(cell, "ndim", 1) == 0:
        return text_of(np.asarray(cell)[()])
    if any(isinstance(item, float | np.floating) and item % 1 > 0 for item in cell):
        raise unusable("lists of tags", VECTORS)
    items = ['"{}"'.format(text.replace('"', "'")) for text in map(text_of, cell) if text]
    return f"[{', '.join(sorted(items) if isinstance(cell, Set) else items)}]" if items else None


def is_missing(text: str | None) -> bool:
    return text is None or text.lower() in MISSING_WORDS


def normalized(text: str) -> str:
    """One spelling of accents, full-width letters and runs of spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def folded(text: str) -> str:
    return normalized(text).casefold()


def digest(text: str) -> str:
    """52 bits, which a double holds exactly."""
    return "#" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:13]


def is_digest(text: str) -> bool:
    return text[:1] == "#" and bool(re.fullmatch(r"#[0-9a-f]{13}", text))


def exact_number(text: str) -> Decimal | None:
    """The number in a double's range, or the truth value, that plain text spells, exactly."""
    if len(text) > MAX_LENGTH or "_" in text:
        return None
    try:
        value = Decimal(TRUTHS.get(text.lower(), text))
    except InvalidOperation:
        return None
    return value if value.is_finite() and -400 < value.adjusted() < 308 else None
