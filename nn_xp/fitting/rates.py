"""Each step's rate, and the scalars that follow from it."""

from collections.abc import Iterator
from itertools import count, repeat

import numpy as np

from ..backend import Array
from .step import Recipe


class Rates:
    """For epochs of `steps` steps, computed `window` steps at a time."""

    def __init__(self, recipe: Recipe, steps: int, window: int) -> None:
        self._recipe, self._steps, self.window = recipe, steps, window
        self.is_scheduled = callable(recipe.optimizer.rate)
        self.epoch_sum = 0.0  # Of a schedule's rates, over the latest epoch.

    def at(self, epochs_done: int, step: int) -> float:
        return self._recipe.optimizer.rate_at(epochs_done + step / self._steps)

    def scalars(self, epochs_done: int, steps_done: int) -> Iterator[Array]:
        """The rows of the step's table of scalars, from this point of a run on."""
        for rates in self._windows(epochs_done):
            yield self._recipe.scalars(rates, steps_done + 1.0 + np.arange(len(rates)))
            steps_done += len(rates)

    def _windows(self, epochs_done: int) -> Iterator[Array]:
        if not self.is_scheduled:
            yield from repeat(np.full(self.window, self.at(0, 0)))
        # No window reaches into the next epoch, since a callback may yet change the schedule.
        steps = range(self._steps)
        for done in count(epochs_done):
            self.epoch_sum = 0.0
            for first in steps[:: self.window]:
                rates = [self.at(done, step) for step in steps[first : first + self.window]]
                self.epoch_sum = sum(rates, self.epoch_sum)
                yield np.array(rates)
