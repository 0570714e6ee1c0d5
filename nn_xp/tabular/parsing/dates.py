"""Dates and times, in whatever format they are written."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import product

import numpy as np

from ...backend import Array, Namespace
from ...checks import unexpected
from ...tags import stored
from .calendar import PARTS, SLOTS
from .cells import is_missing, normalized, unusable
from .columns import Column, NumberKind, Reading, TermKind
from .sources import Raw
from .terms import Terms
from .zones import Moments, Zone, changes_of, clock_of

# A spelling is a format of `strptime`'s, or ISO.
ISO = "ISO 8601"
_YEAR_FIRST = ("%y-%m-%d", "%y/%m/%d")
_DATES = [
    *(mark.join(("%Y", "%m", "%d")) for mark in "-/."),
    *(
        mark.join((*order, year))
        for year, mark, order in product(("%Y", "%y"), "/-.", (("%m", "%d"), ("%d", "%m")))
    ),
    *(
        layout.replace("%b", month)
        for month in ("%b", "%B")
        for layout in (
            *("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d%b%Y", "%b %d, %Y", "%b %d %Y"),
            *("%a, %d %b %Y", "%A, %b %d, %Y", "%b %Y", "%b-%Y"),
        )
    ),
    *_YEAR_FIRST,
    *("%Y-%m", "%Y/%m", "%m/%Y"),
]
_CLOCKS = [
    "",
    *(
        gap + clock + zone
        for gap, zone in product((" ", ", "), ("", "%z", " %z"))
        for clock in ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
    ),
]
_ISO_START = re.compile(r"\d{4}-\d\d-\d\d($|[T ])|\d{8}T")
_ZONE_LETTERS = re.compile(r" (UTC|[A-Z]{2,3}T)$")
_TWO_NUMBERS = re.compile(r"\d+\D+\d{2}|[A-Za-z]{3}[ -]\d{4}")
_VERSION = re.compile(r"(?!\d\d\.\d\d\.\d\d$)\d{1,3}\.\d+\.\d{1,3}")


def _parsed(text: str, spelling: str) -> datetime | None:
    try:
        if spelling == ISO:
            return datetime.fromisoformat(text) if _ISO_START.match(text) else None
        # A zone's letters are not unique, so the clock on the wall is all that they give.
        return datetime.strptime(_ZONE_LETTERS.sub("", normalized(text)), spelling)
    except ValueError:
        return None


def iso_moment(text: str) -> datetime | None:
    return _parsed(text, ISO)


class DateReader:
    """Reads dates of one spelling, with any spelling of the clock. ISO's is always understood."""

    def __init__(self, spelling: str) -> None:
        self._spellings = [ISO, *(spelling + clock for clock in _CLOCKS if spelling != ISO)]

    def __call__(self, text: str) -> datetime | None:
        for index, spelling in enumerate(self._spellings):
            if moment := _parsed(text, spelling):
                self._spellings.insert(0, self._spellings.pop(index))  # The next is likely alike.
                return moment
        return None


def date_spelling(texts: Sequence[str]) -> str | None:
    """The spelling of a column's dates, or None if most of its values are no dates."""
    sample = list(texts[:: max(1, len(texts) // 12)])
    likely = [text for text in sample if len(text) < 50 and _TWO_NUMBERS.search(text)]
    if 2 * len(likely) <= len(sample) or any(map(_VERSION.fullmatch, sample)):
        return None
    if all(_parsed(text, ISO) for text in texts):
        return ISO
    # Python keeps few compiled formats, so each is tried on all of the sample in turn.
    found = {
        spelling: {
            text
            for clock in _clocks_in(likely)
            for text in likely
            if _parsed(text, spelling + clock)
        }
        for spelling in _DATES
    }
    in_iso = {text for text in likely if _parsed(text, ISO)}
    if 2 * len(in_iso.union(*found.values())) <= len(sample):
        return None
    most = max(len(each | in_iso) for each in found.values())
    candidates = [each for each in _DATES if len(found[each] | in_iso) == most]
    return _only_one(texts, candidates if most > len(in_iso) else [_DATES[0]])


def _clocks_in(texts: Sequence[str]) -> list[str]:
    colons = {text.count(":") for text in texts}
    return [
        each for each in _CLOCKS if {each.count(":"), each.count(":") + ("%z" in each)} & colons
    ]


def _only_one(texts: Sequence[str], candidates: list[str]) -> str | None:
    readings, strays = {}, []
    for spelling in candidates:
        read, moments = DateReader(spelling), []
        for text in texts:
            if not (moment := read(text)):
                strays.append(text)
                break
            moments.append(moment.replace(tzinfo=None))
        else:
            readings[spelling] = moments
    if not readings and not any("%d" in each for each in candidates):
        return None  # Such as the seasons 2011-12 and 2012-13.
    if not readings:
        advice = "convert the column to dates, or name it in categorical_features"
        raise unusable("dates of one spelling", f"{texts[0]!r} and {strays[-1]!r}; {advice}")
    (spelling, moments), *others = _by_span(readings).items()
    if "%y" in spelling and min(moments).year < 2000 and max(moments).year >= 2050:
        found = f"the like of {texts[0]!r}, which may be of either; convert the column to dates"
        raise unusable("years that show their century", found)
    for other, theirs in others:
        for text, one, two in zip(texts, moments, theirs, strict=True):
            if one != two:
                found = f"the like of {text!r}, which is ambiguous: {spelling} or {other}"
                advice = "convert the column to dates, as with to_datetime's format="
                raise unusable("dates that show which part is the day", f"{found}; {advice}")
    return spelling


def _by_span(readings: dict[str, list[datetime]]) -> dict[str, list[datetime]]:
    """Days that are taken for years scatter the dates over three decades."""
    spans = {spelling: max(moments) - min(moments) for spelling, moments in readings.items()}
    if not any(spelling in readings for spelling in _YEAR_FIRST):
        return readings
    shortest = min(spans, key=spans.__getitem__)
    return {
        spelling: moments
        for spelling, moments in readings.items()
        if (spelling in _YEAR_FIRST) == (shortest in _YEAR_FIRST)
        or spans[spelling] <= 2 * spans[shortest]
    }


def moments_in(raw: Raw, spelling: str) -> Moments:
    if raw.values.dtype.kind == "M":
        return raw.moments
    read, moments = DateReader(spelling), []
    for text in raw.cells.distinct:
        moments.append(None if text is None or is_missing(text) else read(text))
        if moments[-1] is None and not is_missing(text):
            raise unusable(f"dates ({spelling}), as in fit", repr(text))
    zones: set[str] = set()
    if any(each and each.tzinfo for each in moments):
        # Cells that are `datetime` objects have lost their zone's name on becoming text.
        zones = {str(getattr(cell, "tzinfo", None)) for cell in raw.values} - {"None"}
    return Moments.of_datetimes(moments, raw.cells.codes, zones.pop() if len(zones) == 1 else None)


@stored("Time")
@dataclass(frozen=True, eq=False)
class Time(Column):
    """Dates and times: a trend, and the parts of the calendar that the training rows spanned."""

    spelling: str
    zone: Zone
    parts: list[str]
    slots: list[str]

    def describe(self) -> str:
        spelling = "" if self.spelling == ISO else f" {self.spelling}"
        return f"date{spelling}: {', '.join(self.parts)}"

    def __post_init__(self) -> None:
        is_known = set(self.parts) <= set(PARTS) and set(self.slots) <= set(SLOTS)
        if not is_known or self.parts[:1] != ["trend"]:
            raise unexpected("a date", "parts of the calendar", self.parts + self.slots)

    @property
    def number_kinds(self) -> list[NumberKind]:
        widths = (len(PARTS[name].numbers(np, np.zeros(1))) for name in self.parts[1:])
        return ["trend", *("wave" if i else "part" for width in widths for i in range(width))]

    @property
    def term_kinds(self) -> list[tuple[TermKind, int]]:
        return [("calendar", SLOTS[name].size) for name in self.slots]

    def calendar(self, xp: Namespace, wall: Array) -> tuple[list[Array], list[Array]]:
        """The numbers of its parts, and the place in each of its slots. A gap's place is -1."""
        gaps = xp.isnan(wall)
        wall = xp.where(gaps, 0.0, wall)
        numbers = [each for name in self.parts for each in PARTS[name].numbers(xp, wall)]
        places = [xp.astype(SLOTS[name].place(wall), xp.int64) for name in self.slots]
        return (
            [xp.where(gaps, math.nan, xp.astype(each, xp.float64)) for each in numbers],
            [xp.where(gaps, -1, each) for each in places],
        )

    def utc_seconds(self, raw: Raw) -> Array:
        """The input of an ONNX graph. Without a zone, the clock on the wall stands for UTC."""
        wall = moments_in(raw, self.spelling).wall_in(self.zone)
        if not self.zone:
            return wall
        clock, (distinct, codes) = clock_of(self.zone), np.unique(wall, return_inverse=True)
        known = (datetime.fromtimestamp(each, UTC) for each in distinct[~np.isnan(distinct)])
        in_utc = [each.replace(tzinfo=clock).timestamp() for each in known]
        return np.array([*in_utc, math.nan])[codes]  # NaN sorts last.

    def wall_seconds(self, xp: Namespace, utc: Array) -> Array:
        """The inverse of `utc_seconds`, in operations that a graph can trace."""
        if not isinstance(self.zone, str):
            return utc + (float(self.zone[0]) if self.zone else 0.0)
        changes, offsets = changes_of(self.zone)
        has_passed = xp.astype(utc[:, None] >= changes, xp.float64)
        return utc + (float(offsets[0]) + xp.sum(has_passed * np.diff(offsets), axis=1))

    def read(self, raw: Raw) -> Reading:
        moments, doubt = moments_in(raw, self.spelling), None
        if moments.are_unplaceable_in(self.zone):
            doubt = "fit had other offsets from UTC and no zone, so these may be an hour off"
        numbers, places = self.calendar(np, moments.wall_in(self.zone))
        sizes = (SLOTS[name].size for name in self.slots)
        return Reading(numbers, list(map(Terms.of_levels, places, sizes)), doubt)


def infer_dates(raw: Raw) -> Time | None:
    spelling = ISO if raw.values.dtype.kind == "M" else date_spelling(raw.cells.filled)
    return _time(raw, spelling) if spelling else None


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
