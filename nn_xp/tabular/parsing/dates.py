"""Dates and times. `fromisoformat` reads ISO 8601, and dateutil reads the other formats."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from functools import lru_cache

import numpy as np
from dateutil.parser import parse, parserinfo

from ...backend import Array, Namespace
from ...checks import unexpected
from ...tags import stored
from .calendar import DAY, HOUR, PARTS, SLOTS, WIDTHS, YEAR, is_limit, is_placeholder, years_of
from .cells import MAX_LENGTH, is_missing, normalized, quoted, text_of, unusable
from .columns import Column, NumberKind, Reading, TermKind
from .sources import Raw
from .terms import Terms
from .zones import Moments, Zone, offsets_at

ISO = "ISO 8601"  # Any other format is written as for `strptime`, but only its order counts.
_ISO_START = re.compile(r"\d{4}-\d\d-\d\d($|[T ])|\d{8}T")
_PERIOD = re.compile(r"((?:1[89]|2[01])\d\d)(?:[ -]?([HQM])|(?=\d\d))(\d\d?)")
_CLOCK = re.compile(
    r"[T:]?(?<!\d)(\d\d?:\d\d?)(?::([0-5]?\d(?:\.\d+)?))?(?!\d) ?((?i:[AP]\.?M\b\.?))?"
    r" ?(Z|UTC|[A-Z]{2,3}T\b)? ?([+-]\d\d?(?::?\d\d)?)?(?: \([A-Za-z ]+\))?"
)
# Oracle's 08.24.53 PM, and the zone's name that Java puts after an offset.
_ORACLE, _JAVA = re.compile(r" (\d\d)\.(\d\d)\.(?=\d\d)"), re.compile(r"([\dZ])\[[\w/+-]+\]$")
_FIELD = re.compile(rf"(\d+|(?:{'|'.join(name[0] for name in parserinfo.MONTHS)})[a-z]*)", re.I)
# The lengths that the fields can have in each order, with "b" for the name of a month.
_ORDERS = {"dmy": "[12][12b][24]", "mdy": "[12b][12][24]", "ymd": "4[12b][12]|2[12][12]"}
_ORDERS |= {"my": "b[24]|[12]4", "ym": "[24]b|4[12]"}
# Versions, lists, decimals, fractions, codes and seasons such as 2011-12 would parse as dates.
_LOOKALIKE = re.compile(
    r"(?!\d\d\.\d\d\.\d\d$)\d{1,3}\.\d+\.\d\d?|\d+[,;][\d,; ]+|[\d ]+ \d\d?(/\d\d?)?|\W*\d+\.\d+|"
    r"[03-9]\d{3}\W\d+|" + "|".join(f"20{year:02}[-/]{year + 1:02}" for year in range(12))
)
LEAST_INTEGER_DATE = np.float64(190_000)
_SAMPLE = 48  # So many rows show whether a column is mostly dates.
_MOST = 0.95  # Of a column's distinct dates. The others may be typos.


def iso_moment(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if _ISO_START.match(text) else None
    except ValueError:
        return None


@lru_cache(2**14)  # It is slow, so it is given parts that repeat: days of the year, and minutes.
def _parse(text: str, day_first: bool = False) -> datetime:
    return parse(text, dayfirst=day_first, default=datetime(2000, 1, 1), tzinfos=lambda _, s: s)


def _split(text: str | None) -> tuple[date | str, float, float]:
    """A cell's date part, its seconds after midnight, and its offset from UTC or NaN."""
    text = text if text and len(text) <= MAX_LENGTH else ""
    text = _ORACLE.sub(r" \1:\2:", _JAVA.sub(r"\1", text)) if text[-1:] in "M]" else text
    day: date | str
    try:
        if moment := iso_moment(f"{text[:8]}T{text[8:] or '00'}" if text.isdigit() else text):
            day, seconds = moment.date(), moment.second + moment.microsecond / 1e6
        elif found := _CLOCK.search(text := normalized(text).strip("[]")):
            minute, second, half, letters, offset = found.groups("")
            # Other letters are not unique to a zone, so the clock on the wall is all they give.
            moment = _parse(f"{minute} {half} {offset or 'Z' * (letters in ('Z', 'UTC', 'GMT'))}")
            day, seconds = text.replace(found[0], " ").strip(", "), float(second or 0)
        else:
            return _start_of_period(text) or text, 0.0, math.nan
        ahead = math.nan if (delta := moment.utcoffset()) is None else delta.total_seconds()
    except ValueError:
        return "", math.nan, math.nan
    return day, HOUR * moment.hour + 60 * moment.minute + seconds, ahead


def _start_of_period(text: str) -> date | None:
    if found := _PERIOD.fullmatch(re.sub(r"^(Q\d)\W(\d+)$", r"\2\1", text.upper())):
        return date(int(found[1]), 1 + {"H": 6, "Q": 3}.get(found[2], 1) * (int(found[3]) - 1), 1)
    week = re.fullmatch(r"(\d{4}-?W[\d-]+)|([\d-]{10})/[\d-]{10}", text)  # ISO's, or pandas'.
    return date.fromisoformat(week[1] or week[2]) if week else None


def _shape(part: str) -> str:
    """As in `_ORDERS`."""
    return "".join(str(min(len(f), 9)) if f.isdigit() else "b" for f in _FIELD.findall(part))


@lru_cache(2**14)
def _date(part: date | str, order: str, first_year: int = 1950) -> date | None:
    """A part that shows its own order is read in that. Two-digit years run from `first_year`."""
    if isinstance(part, date):
        return part
    pieces = _FIELD.split(part)
    shape = _shape(part)
    with suppress(ValueError, ArithmeticError):
        if not re.fullmatch(_ORDERS.get(order, "none"), shape):
            (order,) = (o for o in _ORDERS if "4" in shape and re.fullmatch(_ORDERS[o], shape))
        fields = dict(zip(order, pieces[1::2], strict=True))
        pieces[2 * order.index("y") + 1] = "2000"  # A leap year, which has every day.
        day, year = _parse("".join(pieces), order == "dmy"), int(fields["y"])
        year = year if "4" in shape else first_year + (year - first_year) % 100
        # dateutil swaps day and month if it must, and takes `5h` for a time.
        if day == datetime(2000, day.month, int(fields.get("d", 1))):
            return date(year, day.month, day.day)
    return None


def _moments(raw: Raw, format: str, first_year: int) -> Moments:
    if raw.values.dtype.kind == "M":
        return raw.moments
    order = "".join(re.findall("%([dmby])", format.lower())).replace("b", "m")
    parts, clock, ahead = zip(*map(_split, raw.cells.distinct), strict=True)
    dates = {part: _date(part, order, first_year) for part in set(parts)}
    days = {part: (day - date(1970, 1, 1)).days for part, day in dates.items() if day}
    wall = DAY * np.array([days.get(part, math.nan) for part in parts]) + clock
    # Cells that are `datetime` objects have lost their zone's name on becoming text.
    zones = () if np.isnan(ahead).all() else (getattr(cell, "tzinfo", None) for cell in raw.values)
    names, codes = set(map(str, filter(None, zones))), raw.cells.codes
    return Moments(wall[codes], np.array(ahead)[codes], names.pop() if len(names) == 1 else None)


@stored("Time", format="spelling")
@dataclass(frozen=True, eq=False)
class Time(Column):
    """Dates and times: a trend, and the parts of the calendar that the training rows spanned."""

    format: str
    zone: Zone
    parts: list[str]
    slots: list[str]
    years: list[float] = field(default_factory=list)  # The first and last. Old files have none.
    has_placeholders: bool = True  # Whether dates far from those years count as missing.

    def __post_init__(self) -> None:
        is_known = set(self.parts) <= set(PARTS) and set(self.slots) <= set(SLOTS)
        are_years = len(self.years) in (0, 2) and all(abs(year) < 1e6 for year in self.years)
        if not is_known or not are_years or self.parts[:1] != ["trend"]:
            raise unexpected("a date", "parts of the calendar and two years", vars(self))

    def describe(self) -> str:
        return f"date{'' if self.format == ISO else ' ' + self.format}: {', '.join(self.parts)}"

    @property
    def number_kinds(self) -> list[NumberKind]:
        widths = (WIDTHS[name] for name in self.parts[1:])
        return ["trend", *("wave" if i else "part" for width in widths for i in range(width))]

    @property
    def term_kinds(self) -> list[tuple[TermKind, int]]:
        return [("calendar", SLOTS[name].size) for name in self.slots]

    def as_one_number(self) -> "Time":
        """On a clock that is never put back, and with every date in its place."""
        new_year = np.array([(self.years[-1] - 1970) * YEAR if self.years else 0.0])
        zone = np.ravel(offsets_at(np, self.zone, new_year)).tolist() if self.zone else []
        return replace(self, zone=zone, parts=["trend"], slots=[], has_placeholders=False)

    def without_placeholders(self, xp: Namespace, wall: Array) -> Array:
        if not (self.years and self.has_placeholders):
            return wall
        return xp.where(is_placeholder(xp, wall, *self.years), math.nan, wall)

    def calendar(self, xp: Namespace, wall: Array) -> tuple[list[Array], list[Array]]:
        """The numbers of its parts, and the place in each of its slots, or -1 if it is missing."""
        missing = xp.isnan(self.without_placeholders(xp, wall))
        wall = xp.where(missing, 0.0, wall)
        numbers = [each for name in self.parts for each in PARTS[name].numbers(xp, wall)]
        places = [xp.astype(SLOTS[name].place(wall), xp.int64) for name in self.slots]
        numbers = [xp.where(missing, math.nan, xp.astype(each, xp.float64)) for each in numbers]
        return numbers, [xp.where(missing, -1, each) for each in places]

    def _moments(self, raw: Raw) -> Moments:
        return _moments(raw, self.format, int(sum(self.years) // 2) - 49 if self.years else 1969)

    def utc_seconds(self, raw: Raw) -> Array:
        """The input of an ONNX graph. Without a zone, the clock on the wall stands for UTC."""
        wall = self._moments(raw).wall_in(self.zone)
        return wall - offsets_at(np, self.zone, wall - offsets_at(np, self.zone, wall))

    def wall_seconds(self, xp: Namespace, utc: Array) -> Array:
        return utc + offsets_at(xp, self.zone, utc)

    def read(self, raw: Raw) -> Reading:
        moments, doubt = self._moments(raw), None
        numbers, places = self.calendar(np, wall := moments.wall_in(self.zone))
        is_lost = np.isnan(numbers[0]) & ~is_limit(np, moments.wall)
        if is_lost.any() and (lost := raw.take(is_lost).cells.filled):
            some = f"{len(lost):,} value(s), such as {quoted(lost[0])},"
            doubt = f"{some} are unlike its dates, and count as missing"
        elif isinstance(self.zone, list) and self.zone[1:] and (abs(wall - moments.wall) > 0).any():
            doubt = "fit had other offsets from UTC and no zone, so these may be an hour off"
        sizes = (SLOTS[name].size for name in self.slots)
        return Reading(numbers, list(map(Terms.of_levels, places, sizes)), doubt)


def infer_dates(raw: Raw) -> Time | None:
    if not (found := (ISO, 0) if raw.values.dtype.kind == "M" else _format_of(raw)):
        return None
    moments = _moments(raw, *found)
    years = years_of(moments.wall)
    rows = ~np.isnan(moments.wall) & ~is_placeholder(np, moments.wall, *years or (0, 0))
    wall = moments.wall_in(zone := moments.zone(rows))[rows]
    span = float(np.ptp(np.quantile(wall, [0.005, 0.995]))) if len(wall) else 0.0
    spanned = (name for name, part in PARTS.items() if 0 < part.span <= span)
    parts = [name for name in spanned if np.var(PARTS[name].numbers(np, wall), 1).max() > 1e-12]
    slots = [name for name, each in SLOTS.items() if each.part in parts and span >= each.span]
    return Time(found[0], zone, ["trend", *parts], slots, years)


def _format_of(raw: Raw) -> tuple[str, int] | None:
    """The format of a column that is mostly dates, and where its two-digit years start."""
    if raw.is_numeric:
        cells = raw.values[raw.values > LEAST_INTEGER_DATE]
    else:
        cells = raw.values[~np.array(list(map(is_missing, raw.cells.distinct)))[raw.cells.codes]]
    sample = [text_of(cell) or "" for cell in np.random.default_rng(0).permutation(cells)[:_SAMPLE]]
    parts = [_split(text)[0] for text in sample if not _LOOKALIKE.fullmatch(text)]
    if 2 * sum(any(_date(part, order) for order in _ORDERS) for part in parts) <= len(sample):
        return None
    if 2 * sum(map(str.isdigit, sample)) > len(sample):
        return (ISO, 0) if _are_integer_dates(raw.cells.filled) else None
    pairs = ((o, text) for text in parts if isinstance(text, str) for o in _ORDERS)
    examples = {o: t for o, t in pairs if re.fullmatch(_ORDERS[o], _shape(t)) and _date(t, o)}
    return _settled(raw.cells.filled, examples) if examples else (ISO, 0)


def _are_integer_dates(texts: list[str]) -> bool:
    """IDs run through impossible dates or stay within a month, and postcodes skip years."""
    valid = [int(t) for t in texts if re.fullmatch(r"(19|20)\d+", t) and _date(_split(t)[0], "")]
    if len(valid) < max(12, _MOST * len(texts)):
        return False
    return bool(12 < np.diff(sorted(valid)).max() <= (100 if max(valid) < 1e6 else math.inf))


def _settled(texts: list[str], examples: dict[str, str]) -> tuple[str, int] | None:
    parts = dict.fromkeys(_split(text)[0] for text in texts)
    readings = {o: {part: day for part in parts if (day := _date(part, o))} for o in examples}
    most = max(map(len, readings.values()))
    likely = {o: days.values() for o, days in readings.items() if len(days) >= _MOST * most}
    # Days that are taken for years scatter the dates over decades, and leave no month ends.
    spans = {o: (max(days) - min(days)).days for o, days in likely.items()}
    kept = [o for o in likely if spans[o] <= max(2 * min(spans.values()), 27 * 365)]
    kept = [o for o in kept if o != "ymd" or not min(spans.values()) < 31 < spans[o] / 12]
    kept = [o for o in kept if all(day.day >= 28 for day in likely[o])] or kept
    ours = readings[order := max(kept, key=lambda o: len(readings[o]))]
    years = np.unique([day.year for day in ours.values()])
    if len(order) == 2 and 2000 < years[0] <= 2010 and 2028 <= years[-1] <= 2031:
        return None  # Days with no year, such as 19-Dec.
    formats = {o: _format(text, o) for o, text in examples.items()}
    for other, theirs in readings.items():
        is_tied = other in kept and len(theirs) == len(ours)
        cells = [p for p in theirs if p not in ours or (is_tied and ours[p] != theirs[p])]
        if len(cells) > (0 if is_tied else (1 - _MOST) * len(parts)):
            found = f"the like of {quoted(str(cells[0]))}: {formats[order]} or {formats[other]}"
            advice = "convert the column to dates, as with to_datetime's format="
            raise unusable("dates that show which part is the day", f"{found}; {advice}")
    # The century changes where the years, taken as a circle, leave the most room.
    return formats[order], int(years[np.diff(years, append=years[0] + 100).argmax()]) - 99


def _format(example: str, order: str) -> str:
    pairs = zip(order, _FIELD.findall(example), strict=True)
    codes = ("b" if f.isalpha() else "Y" if len(f) == 4 else code for code, f in pairs)
    return _FIELD.sub("%{}", example).format(*codes)
