"""What is kept of a run as it goes: its losses, and the latest `Result`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from ..backend import Array, Device, Shape, to_numpy
from ..objective import Evaluator, Objective
from ..result import Result, Stop
from .early_stopping import EarlyStopping
from .states import Tree

# From parameters to their validation cost, on the host.
Validate: TypeAlias = Callable[[Array], Array]
# The curves that runs ended with, by `id`. Whoever takes one out may append to its buffer.
_OPEN_CURVES: WeakValueDictionary[int, Array] = WeakValueDictionary()


def _with_room(curve: Array, shape: Shape) -> Array:
    """An earlier run's curve. The first run to go on from it need not copy it."""
    if curve is None:
        return np.full(shape, np.nan)
    is_open = _OPEN_CURVES.pop(id(curve), None) is curve and curve.shape == shape
    return curve.base if is_open else np.reshape(curve, shape)


def eager_validation(validation: Objective, device: Device, stack: tuple[int, ...]) -> Validate:
    evaluator = Evaluator(validation, device, stack)
    return lambda params: to_numpy(evaluator.mean_cost(params))


class Iteration(NamedTuple):
    """The outcome of an epoch or a solver's step. Nothing overwrites its arrays."""

    params: Array
    loss: Array  # On the host.
    state: Tree | Callable[[], Tree]  # A function is called only if a `Result` is needed.


class History:
    """`validate` gives the validation cost, if there is one. `state` goes into every result's."""

    def __init__(
        self,
        device: Device,
        start: Result,
        validate: Validate | None,
        patience: int | None,
        state: Tree,
    ) -> None:
        self.device, self._start, self.validate, self._state = device, start, validate, state
        self.latest: dict[str, Array] = {}
        # One tuple, so that Ctrl-C finds all of an iteration or none of it.
        self._last: tuple[int, Array, Any] = start.iterations, start.params, None
        shape = (start.iterations, *start.params.shape[:-1])
        names = dict.fromkeys([*start.history, *["validation_loss"] * (validate is not None)])
        self._rows = {name: _with_room(start.history.get(name), shape) for name in names}
        loss: Array = math.inf
        best_at: Array = start.iterations
        if validate is not None and start.iterations:
            # A resumed run's best is validated again, since the validation set may be another now.
            past = np.nan_to_num(self._rows["validation_loss"][: start.iterations], nan=np.inf)
            loss = validate(start.params)
            same = np.isclose(loss, past.min(axis=0), rtol=1e-6, atol=0)
            best_at = np.where(same, past.argmin(axis=0) + 1, start.iterations)
        self.stopping = EarlyStopping(device, start.params, loss, best_at, patience or math.inf)

    @property
    def iterations(self) -> int:
        return self._last[0]

    def add(self, iteration: Iteration) -> None:
        done, params, losses = self.iterations, iteration.params, {"loss": iteration.loss}
        if self.validate is not None:
            losses["validation_loss"] = loss = self.validate(params)
            params = self.stopping.update(params, loss, done + 1)
        for name, rows in self._rows.items():
            if done == len(rows):  # Doubling keeps a long run linear. Earlier results hold views.
                self._rows[name] = np.concat([rows, np.empty((done + 8, *rows.shape[1:]))])
            self._rows[name][done] = losses.get(name, np.nan)
        self.latest, self._last = losses, (done + 1, params, iteration.state)

    @property
    def result(self) -> Result:
        """Made on demand, since that takes a tenth as long as a solver's small step."""
        done, params, state = self._last
        if state is None:
            return self._start
        history = {name: rows[:done] for name, rows in self._rows.items()}
        state = (state() if callable(state) else state) | self._state
        return Result(self._start.net, params, history, Stop.RUNNING, state)

    def close(self, stopped: Stop) -> Result:
        """The final result."""
        result = replace(self.result, stopped=stopped)
        if self.iterations > self._start.iterations:
            _OPEN_CURVES.update({id(curve): curve for curve in result.history.values()})
        return result
