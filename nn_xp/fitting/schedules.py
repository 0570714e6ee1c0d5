"""Rate schedules: functions from the epochs done so far, fractions included, to the rate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ..backend import Array
from ..checks import number, per_member, unexpected

Schedule: TypeAlias = Callable[[float], float]
Rate: TypeAlias = float | Schedule | Sequence[float | Schedule]


@dataclass(frozen=True)
class CosineDecay:
    """A schedule that rises in a straight line, and then falls along a cosine.

    Args:
        rate: The peak, or a sequence with one for each member of a stack.
        epochs: Where the fall ends, counted from the run's first epoch.
        warmup: The epochs of the rise, from 0.
        final: The rate from `epochs` on.

    Examples:
        >>> schedule = nn.CosineDecay(0.1, epochs=10, warmup=2)
        >>> [schedule(epoch) for epoch in (1, 2, 6, 10)]
        [0.05, 0.1, 0.05, 0.0]
    """

    rate: float | Sequence[float]
    epochs: float
    warmup: float = 0.0
    final: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", per_member("rate", self.rate, positive=True))
        number("warmup", self.warmup, below=number("epochs", self.epochs, positive=True))
        number("final", self.final)

    def __call__(self, epoch: float) -> Array:
        rate: Array = np.array(self.rate) if type(self.rate) is tuple else self.rate
        if epoch < self.warmup:
            return rate * epoch / self.warmup
        done = min(1.0, (epoch - self.warmup) / (self.epochs - self.warmup))
        return self.final + (rate - self.final) * (1 + math.cos(math.pi * done)) / 2


@dataclass(frozen=True)
class StepDecay:
    """A schedule that falls in steps.

    Args:
        rate: The first rate, or a sequence with one for each member of a stack.
        factor: What each step multiplies it by.
        every: The epochs between two steps.

    Examples:
        >>> nn.StepDecay(0.1, factor=0.5, every=10)(25)
        0.025
    """

    rate: float | Sequence[float]
    factor: float
    every: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", per_member("rate", self.rate, positive=True))
        for name in "factor", "every":
            number(name, getattr(self, name), positive=True)

    def __call__(self, epoch: float) -> Array:
        rate: Array = np.array(self.rate) if type(self.rate) is tuple else self.rate
        return rate * self.factor ** math.floor(epoch / self.every)


def checked_rate(rate: Any) -> Any:
    """A float, a schedule, or a tuple of those."""

    def check(name: str, each: Any) -> Any:
        if each is not rate and members_of(each):
            raise unexpected(name, "one number or schedule for each member", repr(each))
        return each if callable(each) else number(name, each, positive=True)

    return per_member("rate", rate, check)


def members_of(rate: Rate) -> tuple[int, ...]:
    """`(members,)` for a checked rate that has a value for each, and otherwise `()`."""
    own = rate.rate if isinstance(rate, CosineDecay | StepDecay) else rate
    return (len(own),) if isinstance(own, tuple) else ()


def schedules_in(rate: Rate) -> list[Schedule]:
    return [each for each in (rate if isinstance(rate, tuple | list) else [rate]) if callable(each)]


def rates_at(rate: Any, epochs: Sequence[float]) -> Array:
    """The values of a checked rate at these times, `(len(epochs), *members)`."""
    if isinstance(rate, tuple):
        return np.stack([rates_at(each, epochs) for each in rate], axis=-1)
    if not callable(rate):
        return np.full(len(epochs), rate)
    values = list(map(rate, epochs))
    if members_of(rate):
        return np.array(values)
    for value in values:
        is_number = type(value) is float or (value is not None and not np.ndim(value))
        if not (is_number and 0 <= value < math.inf):
            raise unexpected("rate", "a finite number of at least 0 from the schedule", value)
    return np.array(list(map(float, values)))
