"""Rate schedules: functions from the epochs done so far, fractions included, to the rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ..checks import number

Schedule: TypeAlias = Callable[[float], float]


@dataclass(frozen=True)
class CosineDecay:
    """Rise from 0 to `rate` in `warmup` epochs, then fall along a cosine to `final` at `epochs`."""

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
    """Start at `rate`, and multiply it by `factor` after each `every` epochs."""

    rate: float
    factor: float
    every: float = 1.0

    def __post_init__(self) -> None:
        for name in "rate", "factor", "every":
            number(name, getattr(self, name), positive=True)

    def __call__(self, epoch: float) -> float:
        return self.rate * self.factor ** math.floor(epoch / self.every)
