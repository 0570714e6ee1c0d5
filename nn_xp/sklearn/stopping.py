"""Choose the epoch whose networks are kept."""

import math
from dataclasses import replace
from typing import Any

from ..backend import Array, to_numpy
from ..fitting.epochs import DivergenceError
from ..fitting.optimizers import Optimizer
from ..fitting.training import train
from ..objective import Objective
from ..result import Result, Stop

# Averaging networks cancels some of their overfitting, so the mean is at its best later than they
# are. Their loss may rise by this share of its least, or of what training gained if that is less.
_TOLERANCE = 0.04
_CHANCE = 2.0  # The best of many epochs gains about this many rows' loss by luck.
# As shares of the epochs: the shortest run, and how long it waits for the loss to come back.
_LEAST, _PATIENCE = 0.25, 0.1


class _Keeper:
    """A callback that keeps the last epoch whose mean validation loss is about the least.

    One epoch for all members is chosen from many more rows than each one's own would be.
    """

    def __init__(self, validation: Objective, params: Array, epochs: float) -> None:
        self.params, self._hopeful_at, self._epochs = params, 0, epochs
        self._first = self._least = float(to_numpy(validation.replace(l2=0.0).value(params)).mean())
        # Shares of a loss mean something only if a perfect fit has none, unlike that of counts.
        output, data = validation.cost.output, validation.data
        self._tolerance = _TOLERANCE * (output in (None, "sigmoid")) * (len(params) > 1)
        unit = {None: abs(self._first), "sigmoid": 1.0}.get(output, 0.0)  # Or one nat.
        self._to_beat = self._first - unit * min(0.5, _CHANCE / data.count / (data.members or 1))

    def __call__(self, result: Result) -> bool:
        loss, done = float(result.history["validation_loss"][-1].mean()), result.iterations
        self._least = min(self._least, loss)
        slack = self._tolerance * min(abs(self._least), self._first - self._least)
        if loss <= min(self._least + slack, self._to_beat):
            self.params = result.state["average"]
        if loss <= self._least + slack:
            self._hopeful_at = done
        return done >= _LEAST * self._epochs and done - self._hopeful_at >= _PATIENCE * self._epochs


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
    keeper = _Keeper(validation, params, options["epochs"] if may_stop else math.inf)
    try:
        result = train(
            objective, params, optimizer, validation=validation, callback=keeper, **options
        )
    except DivergenceError as error:
        # With an `exp` output, overfitting can end in an overflow. That too is a time to stop.
        result = replace(vars(error)["result"], stopped=Stop.PATIENCE)
        if not (may_stop and result.iterations and objective.cost.output == "exp"):
            raise
    stopped = Stop.PATIENCE if result.stopped is Stop.CALLBACK else result.stopped
    return replace(result, params=keeper.params, stopped=stopped)
