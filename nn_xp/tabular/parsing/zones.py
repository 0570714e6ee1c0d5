"""Time zones, and moments on their clocks."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple, TypeAlias
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import numpy as np

from ...backend import Array, Namespace
from .calendar import DAY, YEAR
from .cells import quoted, unusable

Zone: TypeAlias = str | list[float]  # A name, or an offset from UTC. Old files may list several.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)  # Windows' `fromtimestamp` takes no negative number.
# As `zoneinfo`, pytz and dateutil write one. Those of a fixed offset need no name.
_ZONE_NAME = re.compile(
    r"(?:.*zoneinfo/|dateutil/)?([A-Za-z_]+(?:/[\w+-]+)+|[CEMW]ET|[CEMP]ST\d[CEMP]DT)(?:'\))?"
)
# Of the zones that agree with a column, these are the likeliest to agree with its later rows.
_POPULOUS = re.compile(r"/(New_York|Chicago|Denver|Los_Angeles|London|Berlin|Athens|Sydney)$")


def _offset(name: str, utc: float) -> float:
    moment = _EPOCH + timedelta(0, min(max(utc, -1968 * YEAR), 8028 * YEAR))  # Years 2 to 9998.
    try:
        return (moment.astimezone(ZoneInfo(name)).utcoffset() or timedelta()).total_seconds()
    except ZoneInfoNotFoundError:
        raise unusable("a zone known to this machine", f"{quoted(name)}; install tzdata") from None


def _offsets_in(name: str) -> Callable[[Array], Array]:
    return np.vectorize(lambda moment: _offset(name, moment // 900 * 900), [float])


@lru_cache(maxsize=8)
def _changes(name: str) -> tuple[Array, Array]:
    """When a zone's clock changes from 1900 to 2100, and by how much."""
    offset, days = _offsets_in(name), np.arange(-70 * 366, 130 * 366) * DAY
    changing = days[:-1][np.diff(offset(days)) != 0]
    quarters = np.append(-np.inf, changing[:, None] + np.arange(900, DAY + 1, 900))
    steps = np.diff(offset(quarters.clip(days[0])), prepend=0)
    used = np.union1d(0, np.flatnonzero(steps))
    return quarters[used], steps[used]


def offsets_at(xp: Namespace, zone: Zone, utc: Array) -> Array:
    """How far a zone's clock is ahead of UTC. Clocks change on a quarter of an hour."""
    if not isinstance(zone, str):
        return float(zone[0]) if zone else 0.0
    offset = _offsets_in(zone)
    if xp is np:
        days, codes = np.unique((utc := np.nan_to_num(utc)) // DAY * DAY, return_inverse=True)
        found, next_day = offset([days, days + DAY])[:, codes]
        found[found != next_day] = offset(utc[found != next_day])
        return found
    moments, steps = _changes(zone)  # For a graph.
    return xp.sum(xp.astype(utc[:, None] >= moments, xp.float64) * steps, axis=1)


class Moments(NamedTuple):
    wall: Array  # Seconds since 1970 on the clock on the wall, with NaN for missing values.
    ahead: Array  # Of UTC, in seconds. NaN where that is not known.
    name: str | None = None  # Of the zone, as its library writes it.

    def zone(self, rows: Array) -> Zone:
        """The named zone, or one whose rules give these rows' offsets, or the commonest offset."""
        if found := _ZONE_NAME.fullmatch(self.name or ""):
            return found[1]
        wall, ahead = (each[rows & ~np.isnan(self.ahead)] for each in (self.wall, self.ahead))
        offsets, counts = np.unique(ahead.round(), return_counts=True)
        if len(offsets) > 1:
            utc, names = wall - ahead, filter(_ZONE_NAME.fullmatch, available_timezones())
            for name in sorted(names, key=lambda name: (not _POPULOUS.search(name), name)):
                if all((offsets_at(np, name, utc[:n]) == ahead[:n]).all() for n in (9, None)):
                    return name
        return [float(offsets[counts.argmax()])] if len(offsets) else []

    def wall_in(self, zone: Zone) -> Array:
        """The same moments on another zone's clock. Those of no zone stay as they are."""
        if not zone or zone == self.name:
            return self.wall
        utc, own = self.wall - self.ahead, [] if isinstance(zone, str) else zone
        stays = np.isnan(utc) | np.isin(self.ahead.round(), own)
        return np.where(stays, self.wall, utc + offsets_at(np, zone, utc))
