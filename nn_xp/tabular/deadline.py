"""`time_limit`: when a part of a fit has to end."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from ..result import Result, Stop


class Deadline(NamedTuple):
    at: float = math.inf  # By `time.monotonic`.

    @classmethod
    def after(cls, seconds: float | None) -> "Deadline":
        return cls() if seconds is None else cls(time.monotonic() + seconds)

    @property
    def is_set(self) -> bool:
        return self.at < math.inf

    @property
    def left(self) -> float:
        """In seconds."""
        return self.at - time.monotonic()

    def share(self, share: float) -> "Deadline":
        """An earlier one, after this share of the time that is left."""
        return Deadline.after(share * self.left)

    def callback(self) -> Callable[[Result], Stop | None] | None:
        """For `train` or `minimize`. It stops if another iteration as long would end too late."""
        last = time.monotonic()

        def stop(_: Result) -> Stop | None:
            nonlocal last
            before, last = last, time.monotonic()
            return Stop.TIME if last + (last - before) > self.at else None

        return stop if self.is_set else None


NEVER = Deadline()
