"""Lengths of time and times of day: `2h 50m`, `2 days 03:00:00`, `P2DT3H`, `7:05`, `7:05 PM`."""

import re
from dataclasses import dataclass

from ...tags import stored
from .calendar import DAY, HOUR
from .columns import Column, Reading
from .numbers import MOSTLY, cleaned, read_each
from .sources import Raw

_SECONDS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": 60, "s": 1}
_PART = r"(\d++(?:\.\d+)?) ?((?:week|day|hour|hr|minute|min|second|sec)s?|[dhms])"
_CLOCK = r"(?P<h>\d+):(?P<m>[0-5]\d)(?::(?P<s>[0-5]\d(?:\.\d+)?))?(?: ?(?P<half>[ap])m)?"
_DURATION = re.compile(rf"(-?)(?=\d)((?:{_PART}(?:t(?=\d)|[.,]? ?(?:and )?))*+)\+?(?:{_CLOCK})?")


def seconds_in(text: str, omits_hours: bool = False) -> float | None:
    text, is_iso = re.subn(r"^pt(?=\d)|^p(?=-?\d+d)", "", cleaned(text).lower())
    if not (found := _DURATION.fullmatch(text)):
        return None
    parts = [float(count) * _SECONDS[unit[0]] for count, unit in re.findall(_PART, found[2])]
    hours, minutes, seconds = (float(found[part] or 0) for part in "hms")
    hours = hours % 12 + 12 * (found["half"] == "p") if found["half"] else hours
    is_short = omits_hours and not (parts or found["s"] or found["half"])
    parts.append(60 * hours + minutes if is_short else HOUR * hours + 60 * minutes + seconds)
    negative = parts[0] if is_iso or found["h"] else sum(parts)  # `-1 day, 23:00:00` is -1 hour.
    return sum(parts) - 2 * negative if found[1] else sum(parts)


@stored("Duration")
@dataclass(frozen=True)
class Duration(Column):
    omits_hours: bool = False  # Whether `23:45` is minutes and seconds.

    def describe(self) -> str:
        return "duration, in seconds"

    def read(self, raw: Raw) -> Reading:
        if raw.values.dtype.kind == "m":
            return Reading([raw.seconds])
        values = {text: seconds_in(text, self.omits_hours) for text in raw.cells.filled}
        reading = read_each(raw.cells, values, "durations or times of day")
        short = (t for t in values if self.omits_hours and re.fullmatch(r"[012]?\d:\d\d", t))
        doubt = next((f"{t!r} is read as minutes and seconds, not hours" for t in short), None)
        return reading._replace(doubt=reading.doubt or doubt)


def infer_durations(raw: Raw) -> Duration | None:
    if raw.values.dtype.kind in "mM":
        return Duration() if raw.values.dtype.kind == "m" else None
    sample = (texts := raw.cells.filled)[:: 1 + len(texts) // 200]
    found = [text for text in sample if seconds_in(text) is not None]
    units = {unit[0] for text in found for _, unit in re.findall(_PART, text.lower())}
    has_clock = any(":" in text or text[0] == "P" for text in found)
    if len(found) < MOSTLY * len(sample) or not (has_clock or len(units) > 1):
        return None  # With one unit, as in `189 min`, they are numbers.
    hours = [int(each[1]) for t in texts if (each := re.match(r"(\d{1,9}):\d\d:[\d.]+$", t))]
    return Duration(bool(hours) and not 12 <= max(hours) < 24)  # Times of day reach the afternoon.
