"""From a table and its targets to the core's `Objective`."""

import copy
import math
from typing import Any

import numpy as np

from ..backend import Array, is_array
from ..data import ArrayData
from ..objective import Objective
from ..tabular.inputs import Inputs
from ..tabular.predictor import Predictor
from . import recipe
from .goal import Goal
from .line import offsets_of
from .settings import Settings

# Encoded inputs up to this many entries are kept, as are more where a GPU has room for them.
# The others are encoded again in each epoch.
_CACHED_ENTRIES = 2**26


def with_offsets(objective: Objective, offsets: Array) -> Objective:
    data = copy.copy(objective.data)
    assert isinstance(data, ArrayData)
    data.offsets = offsets
    return objective.replace(data=data)


class Objectives:
    """A table's objective, over whichever rows are asked for."""

    def __init__(self, settings: Settings, model: Predictor, inputs: Inputs, goal: Goal) -> None:
        x: Any = inputs
        home, device = inputs.home, settings.device
        target, entries = settings._device_for(inputs.table), math.prod(inputs.shape)
        if inputs.is_sparse:  # Levenberg-Marquardt's Jacobians are dense.
            is_kept = settings.solver not in ("lm", "bayesian")
        else:
            is_small = entries <= _CACHED_ENTRIES and is_array(inputs.table.numbers)
            is_kept = is_small or target.has_room_for(entries * np.dtype(x.precision).itemsize)
        if is_kept:
            home, x = target, inputs.whole(target)

        y, weights = np.concat([goal.y] * inputs.copies), goal.weights
        is_bayesian = settings.solver == "bayesian"
        if weights is not None:
            # Only their proportions matter, but the evidence needs to know how much was counted.
            if not (is_bayesian and goal.cost == "poisson"):
                weights = weights / (weights.sum() / np.count_nonzero(weights) or 1)
            weights = home.move(np.tile(weights, inputs.copies))
        net, l2 = model.result.net, recipe.l2(settings)
        self._whole = Objective(
            net, x, home.move(y), goal.cost, l2, is_bayesian, weights, device=device
        )
        self._members, self._length = len(model.result.params), inputs.table.length
        self._firsts = np.arange(inputs.copies)[:, None] * self._length
        self._differ = inputs.copies > 1
        if model.line:
            offsets = home.move(offsets_of(inputs, model.line))
            is_one_each = len(offsets) == inputs.copies
            self._differ = len(offsets) > 1
            offsets = offsets.reshape(-1, offsets.shape[-1]) if is_one_each else offsets
            self._whole = with_offsets(self._whole, offsets)

    def over(self, rows: Array) -> Objective:
        """`rows` are `(members, count)`."""
        return self._whole.subset(rows + self._firsts)

    def over_all(self) -> Objective:
        if not self._differ:
            return self._whole
        return self.over(np.tile(np.arange(self._length), (self._members, 1)))
