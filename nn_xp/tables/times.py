"""Dates, times and durations: how they are spelt, and their zones."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from itertools import product
from typing import NamedTuple, TypeAlias
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from ..backend import Array
from .calendar import DAY, HOUR
from .cells import normalized, unusable

Zone: TypeAlias = str | list[float]  # Its name, or else the offsets from UTC that it has had.
_EPOCH = datetime(1970, 1, 1)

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
# As `zoneinfo`, pytz and dateutil write one. Those of a fixed offset need no name.
_ZONE_NAME = re.compile(
    r"(?:.*zoneinfo/|dateutil/)?([A-Za-z_]+(?:/[\w+-]+)+|[CEMW]ET|[CEMP]ST\d[CEMP]DT)(?:'\))?"
)
_TWO_NUMBERS = re.compile(r"\d+\D+\d{2}|[A-Za-z]{3}[ -]\d{4}")
_VERSION = re.compile(r"(?!\d\d\.\d\d\.\d\d$)\d{1,3}\.\d+\.\d{1,3}")
_ISO_DURATION = re.compile(r"P(?:(-?\d+)D)?T(?=\d)(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d+)?)S)?")
_DURATION = re.compile(
    r"(?:(?P<days>-?\d+) days?,? \+?|(?P<minus>-))?"
    r"(?P<hours>\d+):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?(?: ?(?P<half>[AP])M)?"
    r"|(?P<whole_days>-?\d+) days?",
    re.IGNORECASE,
)


def seconds_in(text: str) -> float | None:
    """A duration, or a time of day, such as `2 days 03:00:00`, `P2DT3H`, `7:05` or `7:05 PM`."""
    if found := _ISO_DURATION.fullmatch(text):
        parts = zip(found.groups(), (DAY, HOUR, 60, 1), strict=True)
        return sum(float(count or 0) * unit for count, unit in parts)
    if not (found := _DURATION.fullmatch(normalized(text))):
        return None
    hours, minutes, seconds = (float(found[part] or 0) for part in ("hours", "minutes", "seconds"))
    if found["half"]:
        hours = hours % 12 + 12 * (found["half"] in "Pp")
    clock = (HOUR * hours + 60 * minutes + seconds) * (-1 if found["minus"] else 1)
    return DAY * int(found["days"] or found["whole_days"] or 0) + clock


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


def clock_of(zone: Zone) -> tzinfo:
    try:
        return ZoneInfo(zone) if isinstance(zone, str) else timezone(timedelta(seconds=zone[0]))
    except (ZoneInfoNotFoundError, OverflowError):
        raise unusable("a zone that this machine knows", f"{zone!r}; install tzdata") from None


class Moments(NamedTuple):
    """Seconds since 1970 on the clock on the wall, with NaN for gaps."""

    wall: Array
    ahead: Array  # Of UTC, in seconds. NaN where that is not known.
    zone: Zone

    @classmethod
    def of(cls, wall: Array, ahead: Array, name: str | None = None) -> "Moments":
        if found := _ZONE_NAME.fullmatch(name or ""):
            return cls(wall, ahead, found[1])
        return cls(wall, ahead, np.unique(ahead[~np.isnan(ahead)].round()).tolist())

    @classmethod
    def of_datetimes(
        cls, moments: Sequence[datetime | None], codes: Array, name: str | None
    ) -> "Moments":
        wall = [m and (m.replace(tzinfo=None) - _EPOCH).total_seconds() for m in moments]
        offsets = (m.utcoffset() if m else None for m in moments)
        ahead = [None if offset is None else offset.total_seconds() for offset in offsets]
        return cls.of(np.array(wall, float)[codes], np.array(ahead, float)[codes], name)

    def are_unplaceable_in(self, zone: Zone) -> bool:
        """Whether some have none of a clock's several offsets, so that its own is not known."""
        if isinstance(zone, str) or len(zone) < 2:
            return False
        return not np.isin(self.ahead[~np.isnan(self.ahead)].round(), zone).all()

    def wall_in(self, zone: Zone) -> Array:
        """The same moments on another zone's clock. Those of no zone stay as they are."""
        if not zone or zone == self.zone:
            return self.wall
        info, known, wall = clock_of(zone), ~np.isnan(self.ahead), self.wall.copy()
        if not isinstance(zone, str):
            known &= ~np.isin(self.ahead.round(), zone)
        utc = (self.wall - self.ahead)[known]
        # Clocks change on a quarter of an hour.
        quarters, codes = np.unique(utc // 900 * 900, return_inverse=True)
        local = (datetime.fromtimestamp(each, info) for each in quarters)
        wall[known] = (
            utc + np.array([(m.utcoffset() or timedelta()).total_seconds() for m in local])[codes]
        )
        return wall
