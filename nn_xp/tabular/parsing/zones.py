"""Time zones, and moments on their clocks."""

import re
from bisect import bisect
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from itertools import pairwise
from typing import NamedTuple, TypeAlias
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from ...backend import Array
from .calendar import DAY
from .cells import unusable

Zone: TypeAlias = str | list[float]  # Its name, or else the offsets from UTC that it has had.
_EPOCH = datetime(1970, 1, 1)


# As `zoneinfo`, pytz and dateutil write one. Those of a fixed offset need no name.
_ZONE_NAME = re.compile(
    r"(?:.*zoneinfo/|dateutil/)?([A-Za-z_]+(?:/[\w+-]+)+|[CEMW]ET|[CEMP]ST\d[CEMP]DT)(?:'\))?"
)


def clock_of(zone: Zone) -> tzinfo:
    try:
        return ZoneInfo(zone) if isinstance(zone, str) else timezone(timedelta(seconds=zone[0]))
    except (ZoneInfoNotFoundError, OverflowError):
        raise unusable("a zone that this machine knows", f"{zone!r}; install tzdata") from None


def changes_of(name: str) -> tuple[Array, Array]:
    """When a zone's clocks change from 1900 to 2100, and its offsets before, between and after."""
    zone = clock_of(name)

    def offset(moment: int) -> float:
        return (datetime.fromtimestamp(moment, zone).utcoffset() or timedelta()).total_seconds()

    days = range(-70 * 366 * DAY, 130 * 366 * DAY, DAY)
    changes, offsets = [], [offset(days[0])]
    for start, stop in pairwise(days):
        if offset(stop) != offsets[-1]:
            seconds = range(start, stop)
            changes.append(start + bisect(seconds, False, key=lambda t: offset(t) != offsets[-1]))
            offsets.append(offset(stop))
    return np.array(changes, float), np.array(offsets)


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
