"""The parts of a date that a model can use, from seconds since 1970 on the clock on the wall."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...backend import Array, Namespace

HOUR, DAY, YEAR = 3600, 86_400, 365.2425 * 86_400
_DAYS_IN_400_YEARS, _DAYS_BEFORE_1970 = 146_097, 719_468
_FAR_YEARS = 50  # No forecast from a few years of data reaches so far.
_LIMITS = 1, 1753, 1900, 1970, 10_000  # Where the dates of common software start or end.


def _month_and_day(wall: Array) -> tuple[Array, Array]:
    """Both from 0. Years are counted from March, so that a leap day is the last of its year."""
    day = (wall // DAY + _DAYS_BEFORE_1970) % _DAYS_IN_400_YEARS
    year = (day - day // 1460 + day // 36_524 - day // (_DAYS_IN_400_YEARS - 1)) // 365
    day = day - (365 * year + year // 4 - year // 100)
    month = (5 * day + 2) // 153  # Any five months from March on have 153 days.
    return (month + 2) % 12, day - (153 * month + 2) // 5


def _day_of_year(wall: Array) -> Array:
    month, day = _month_and_day(wall)
    return 31 * month + day


def _weekday(wall: Array) -> Array:
    return (wall // DAY + 3) % 7  # Monday is 0.


def _weekday_of_month(wall: Array) -> Array:
    """Such as the fourth Thursday of November."""
    month, day = _month_and_day(wall)
    return (5 * month + day // 7) * 7 + _weekday(wall)


def _cycle(xp: Namespace, turns: Array) -> list[Array]:
    """The place in a cycle, and waves that join its end to its start."""
    angle = 2 * math.pi * turns
    return [turns % 1, xp.sin(angle), xp.cos(angle), xp.sin(2 * angle), xp.cos(2 * angle)]


class Part(NamedTuple):
    """A part of the calendar. Without its `span` of time, it could not be told from the trend."""

    span: float
    numbers: Callable[[Namespace, Array], list[Array]]  # Only the first is cut into bins.


PARTS = {
    "trend": Part(0, lambda xp, wall: [wall]),
    "time of day": Part(1.2 * DAY, lambda xp, wall: _cycle(xp, wall % DAY / DAY)),
    "weekday": Part(9 * DAY, lambda xp, wall: [_weekday(wall) == day for day in range(7)]),
    "day of the month": Part(150 * DAY, lambda xp, wall: [_month_and_day(wall)[1]]),
    "season": Part(1.2 * YEAR, lambda xp, wall: _cycle(xp, wall / YEAR)),
}
WIDTHS = {name: len(part.numbers(np, np.zeros(1))) for name, part in PARTS.items()}


class Slots(NamedTuple):
    """A part of the calendar whose every value can have an effect of its own, as a holiday has."""

    part: str  # It is used only with this one.
    span: float
    size: int
    place: Callable[[Array], Array]


SLOTS = {
    "five minutes": Slots("time of day", 3 * DAY, 288, lambda wall: wall % DAY // 300),
    "hour of the week": Slots(
        "time of day", 21 * DAY, 168, lambda wall: 24 * _weekday(wall) + wall % DAY // HOUR
    ),
    "day of the year": Slots("season", 2 * YEAR, 372, _day_of_year),
    "weekday of the year": Slots("season", 2 * YEAR, 420, _weekday_of_month),
}


def is_limit(xp: Namespace, wall: Array, years: Sequence[int] = _LIMITS) -> Array:
    """Within four days: that covers any zone, and Excel's zero of 30 December 1899."""
    return xp.any(xp.abs(wall[:, None] - YEAR * (np.array(years) - 1970)) < 4 * DAY, axis=1)


def is_placeholder(xp: Namespace, wall: Array, first: float, last: float) -> Array:
    """For training dates of these first and last years."""
    distance = xp.abs(1970 + wall / YEAR - (first + last + 1) / 2) - (last + 1 - first) / 2
    outside = [year for year in _LIMITS if not first - 10 <= year <= last + 10]
    return (distance > max(_FAR_YEARS, 2 * (last - first))) | is_limit(xp, wall, outside)


def years_of(wall: Array) -> list[float]:
    """The first and the last year of the longest run of dates. The others are placeholders."""
    days = DAY * np.unique(wall[~np.isnan(wall)] // DAY)
    years = 1970 + days[~is_limit(np, days) | is_limit(np, days).all()] // YEAR
    run = max(np.split(years, np.flatnonzero(np.diff(years) > _FAR_YEARS) + 1), key=len)
    return [float(run[0]), float(run[-1])] if len(run) else []
