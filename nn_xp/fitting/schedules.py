"""Rate schedules: functions from the epochs done so far, fractions included, to the rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ..checks import number

Schedule: TypeAlias = Callable[[float], float]


@dataclass(frozen=True)
class CosineDecay:
    """A schedule that rises in a straight line, and then falls along a cosine.

    Args:
        rate: The peak.
        epochs: Where the fall ends, counted from the run's first epoch.
        warmup: The epochs of the rise, from 0.
        final: The rate from `epochs` on.

    Examples:
        >>> schedule = nn.CosineDecay(0.1, epochs=10, warmup=2)
        >>> [schedule(epoch) for epoch in (1, 2, 6, 10)]
        [0.05, 0.1, 0.05, 0.0]
    """

    rate: float
    epochs: float
    warmup: float = 0.0
    final: float = 0.0

    def __post_init__(self) -> None:
        number("rate", self.rate, positive=True)
        number("warmup", self.warmup, below=number("epochs", self.epochs, positive=True))
        number("final", self.final)

    def __call__(self, epoch: float) -> float:
        if epoch < self.warmup:
            return self.rate * epoch / self.warmup
        done = min(1.0, (epoch - self.warmup) / (self.epochs - self.warmup))
        return self.final + (self.rate - self.final) * (1 + math.cos(math.pi * done)) / 2


@dataclass(frozen=True)
class StepDecay:
    """A schedule that falls in steps.

    Args:
        rate: The first rate.
        factor: What each step multiplies it by.
        every: The epochs between two steps.

    Examples:
        >>> nn.StepDecay(0.1, factor=0.5, every=10)(25)
        0.025
    """

    rate: float
    factor: float
    every: float = 1.0

    def __post_init__(self) -> None:
        for name in "rate", "factor", "every":
            number(name, getattr(self, name), positive=True)

    def __call__(self, epoch: float) -> float:
        return self.rate * self.factor ** math.floor(epoch / self.every)
