"""Choose the epoch whose networks are kept."""

import math
from dataclasses import replace
from typing import Any

from ..backend import Array, to_numpy
from ..fitting.optimizers import Optimizer
from ..fitting.training import train
from ..objective import Objective
from ..result import Result, Stop

# Averaging networks cancels some of their overfitting, so the mean is at its best later than they
# are. Their loss may rise by this share of its least, or of what training gained if that is less.
_TOLERANCE = 0.04
# As shares of the epochs: the shortest run, and how long it waits for the loss to come back.
_LEAST, _PATIENCE = 0.25, 0.1


class _Keeper:
    """A callback that keeps the last epoch whose mean validation loss is about the least.

    One epoch for all members is chosen from many more rows than each one's own would be.
    """

    def __init__(self, params: Array, loss: float, epochs: float) -> None:
        self.params, self._first, self._least, self._epochs = params, loss, loss, epochs
        self._tolerance, self._kept_at = _TOLERANCE * (len(params) > 1), 0

    def __call__(self, result: Result) -> bool:
        loss, done = float(result.history["validation_loss"][-1].mean()), result.iterations
        self._least = min(self._least, loss)
        if loss <= self._least + self._tolerance * min(abs(self._least), self._first - self._least):
            self.params, self._kept_at = result.state["average"], done
        return done >= _LEAST * self._epochs and done - self._kept_at >= _PATIENCE * self._epochs


def train_to_the_best(
    objective: Objective,
    params: Array,
    optimizer: Optimizer,
    validation: Objective | None,
    may_stop: bool,
    **options: Any,
) -> Result:
    """`train`, with a moving average. The starting `params` stay if no epoch validates better."""
    if validation is None:
        return train(objective, params, optimizer, **options)
    first = float(to_numpy(validation.replace(l2=0.0).value(params)).mean())
    keeper = _Keeper(params, first, options["epochs"] if may_stop else math.inf)
    result = train(objective, params, optimizer, validation=validation, callback=keeper, **options)
    stopped = Stop.PATIENCE if result.stopped is Stop.CALLBACK else result.stopped
    return replace(result, params=keeper.params, stopped=stopped)
