"""`time_limit`: when a part of a fit has to end."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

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

    def stop_callback(self) -> Callable[..., bool]:
        """Call it after each iteration. It says whether another as long would end too late."""
        if not self.is_set:
            return lambda *_: False
        last = time.monotonic()

        def should_stop(*_: object) -> bool:
            nonlocal last
            before, last = last, time.monotonic()
            return last + (last - before) > self.at

        return should_stop

    def run(self, fit: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
        """`train` or `minimize`, ended in time."""
        callback = self.stop_callback() if self.is_set else None
        result = fit(*arguments, callback=callback, **options)
        return replace(result, stopped=Stop.TIME) if result.stopped is Stop.CALLBACK else result


NEVER = Deadline()
