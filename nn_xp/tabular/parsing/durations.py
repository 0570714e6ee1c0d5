"""Lengths of time and times of day."""

import re
from dataclasses import dataclass

from ...tags import stored
from .calendar import DAY, HOUR
from .cells import normalized, unusable
from .columns import Column, Reading, each_value
from .sources import Raw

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


@stored("Duration")
@dataclass(frozen=True)
class Duration(Column):
    """Lengths of time and times of day, in seconds."""

    def describe(self) -> str:
        return "duration, in seconds"

    def read(self, raw: Raw) -> Reading:
        if raw.values.dtype.kind == "m":
            return Reading([raw.seconds])
        return Reading([each_value(raw.cells, seconds_in, "durations or times of day")])


def infer_durations(raw: Raw) -> Duration | None:
    if raw.values.dtype.kind in "mM":
        return Duration() if raw.values.dtype.kind == "m" else None
    texts = raw.cells.filled
    has_clock = any(":" in text or "T" in text for text in texts)
    if has_clock and all(seconds_in(text) is not None for text in texts):
        short = [text for text in texts if re.fullmatch(r"(2[4-9]|[3-5]\d):\d\d", text)]
        if short and any(text.count(":") == 2 for text in texts):
            found = f"{short[0]!r} beside them, which may be minutes; give every cell its hours"
            raise unusable("durations of one spelling, with three parts", found)
        return Duration()
    return None
