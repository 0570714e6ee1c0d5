"""`time_limit`: when a part of a fit has to end."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple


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

    def pacer(self) -> Callable[..., bool]:
        """Call it after each lap. It says whether another as long as the last would end late."""
        if not self.is_set:
            return lambda *_: False
        last = time.monotonic()

        def is_last_lap(*_: object) -> bool:
            nonlocal last
            before, last = last, time.monotonic()
            return last + (last - before) > self.at

        return is_last_lap


NEVER = Deadline()
