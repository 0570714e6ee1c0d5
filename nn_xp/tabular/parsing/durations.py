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
_CLOCK = r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?([ap])m)?"
_PARTS = rf"((?:{_PART}(?:t(?=\d)|[.,]? ?(?:and )?))*)"
_DURATION = re.compile(rf"(pt|p(?=-?\d+d))?(-?)(?=\d){_PARTS}\+?(?:{_CLOCK})?")


def seconds_in(text: str, omits_hours: bool = False) -> float | None:
    if not (found := _DURATION.fullmatch(cleaned(text).lower())):
        return None
    iso, minus, words, _, _, hour, minute, second, half = found.groups()
    parts = [float(n) * _SECONDS[unit[0]] for n, unit in re.findall(_PART, words)] if words else []
    hours = float(hour) % 12 + 12 * (half == "p") if half else float(hour or 0)
    scale = 1 if omits_hours and not (words or second or half) else 60
    parts.append(scale * (60 * hours + float(minute or 0)) + float(second or 0))
    negative = parts[0] if iso or hour else sum(parts)  # `-1 day, 23:00:00` is -1 hour.
    return sum(parts) - 2 * negative if minus else sum(parts)


@stored("Duration")
@dataclass(frozen=True)
class Duration(Column):
    omits_hours: bool = False  # Whether `23:45` is minutes and seconds.

    def describe(self) -> str:
        return "duration, in seconds"

    def read(self, raw: Raw) -> Reading:
        if raw.values.dtype.kind == "m":
            return Reading([raw.seconds])
        reading = read_each(raw.cells, lambda t: seconds_in(t, self.omits_hours), "durations")
        short = (t for t in raw.cells.filled if self.omits_hours and re.match(r"[012]?\d:\d\d$", t))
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
