"""The parts of a date that a model can use, from seconds since 1970 on the clock on the wall."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..backend import Array

HOUR, DAY, YEAR = 3600, 86_400, 365.2425 * 86_400


def _days(wall: Array) -> Array:
    return (np.nan_to_num(wall) // DAY).astype(np.int64).astype("M8[D]")


def _day_of_month(wall: Array) -> Array:
    days = _days(wall)
    return (days - days.astype("M8[M]")).astype(np.int64)


def _month_and_day(wall: Array) -> Array:
    return _days(wall).astype("M8[M]").astype(np.int64) % 12 * 31 + _day_of_month(wall)


def _weekday(wall: Array) -> Array:
    return (wall // DAY + 3) % 7  # Monday is 0.


def _weekday_of_month(wall: Array) -> Array:
    """Such as the fourth Thursday of November."""
    month, day = np.divmod(_month_and_day(wall), 31)
    return (5 * month + day // 7) * 7 + _weekday(wall)


def _cycle(turns: Array) -> list[Array]:
    """The place in a cycle, and waves that join its end to its start."""
    angle = 2 * np.pi * turns
    return [turns % 1, np.sin(angle), np.cos(angle), np.sin(2 * angle), np.cos(2 * angle)]


class Part(NamedTuple):
    """A part of the calendar. Without its `span` of time, it could not be told from the trend."""

    span: float
    numbers: Callable[[Array], list[Array]]  # Only the first is cut into pieces.


PARTS = {
    "trend": Part(0, lambda wall: [wall]),
    "time of day": Part(1.2 * DAY, lambda wall: _cycle(wall % DAY / DAY)),
    "weekday": Part(9 * DAY, lambda wall: [_weekday(wall) == day for day in range(7)]),
    "day of the month": Part(150 * DAY, lambda wall: [_day_of_month(wall)]),
    "season": Part(1.2 * YEAR, lambda wall: _cycle(wall / YEAR)),
}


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
    "day of the year": Slots("season", 2 * YEAR, 372, _month_and_day),
    "weekday of the year": Slots("season", 2 * YEAR, 420, _weekday_of_month),
}
