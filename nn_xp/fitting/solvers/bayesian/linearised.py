"""The network linearised at some parameters, whose posterior is exactly normal."""

import math
from typing import NamedTuple

from ....backend import HOST, Array
from ..base import Problem
from ..spaces import smaller_space


class Optimum(NamedTuple):
    """Of the linear model under some prior. Vectors are NumPy's."""

    params: Array
    misfit: float
    penalty: float
    strength: float  # The one that was asked for, or the least that rounding lets be felt.
    log_volume: float  # Of the posterior, over that of the prior.


class Linearised:
    """`problem` has no penalty. Its `misfit` is twice the weighted cost, summed over all rows."""

    def __init__(self, problem: Problem, params: Array, groups: Array) -> None:
        self.problem, self._device, self._groups = problem, problem.device, groups
        self.whole, self._rows = problem.whole(params), problem.evaluator.data.whole.rows
        cost, gradient = problem.evaluator.value_and_gradient(self.whole)
        self.params, self.misfit = HOST.floats(params), 2 * self._rows * float(cost)
        self._gradient = self._rows * HOST.floats(problem.trainable.part(gradient))
        self._space = smaller_space(problem, params)
        self.diagonal = self._rows * HOST.floats(self._space.diagonal)

    def optimum(self, variances: Array, strength: float) -> Optimum:
        """Where the misfit plus the penalty `strength * sum(params**2 / variances)` is least."""
        device, space, priors = self._device, self._space, self._device.floats(variances)
        strength = max(float(strength), device.eps / 2 * float(self.diagonal @ variances))
        while not space.factor(priors, strength / self._rows):
            if not math.isfinite(strength := 10 * strength):
                raise FloatingPointError(f"the Jacobian overflows {device.precision}")

        pull = self._gradient + strength * self.params / variances
        move = -HOST.floats(space.solve(device.floats(pull / self._rows)))
        end = self.params + move
        restraint = strength * end / variances
        misfit = max(self.misfit + move @ (self._gradient - restraint), 0.0)
        return Optimum(end, misfit, end @ restraint, strength, space.log_volume())

    # These are of the last `optimum`.

    def determined(self) -> Array:
        """How far the data fix each parameter, from 0 to 1. Only a group's sum has a meaning."""
        return self._space.determined(self._groups).clip(0, 1)

    def by_channel(self) -> tuple[Array, Array]:
        """Each channel's share of the misfit, and of the parameters that the data determine."""
        device, evaluator = self._device, self.problem.evaluator
        sums = sum(device.xp.sum(costs, axis=0) for costs in evaluator.costs(self.whole))
        (costs,) = evaluator.comm.sum(device, sums)
        return 2 * HOST.floats(costs), self._space.leverages()

    def root(self, deviation: float) -> tuple[Array, Array]:
        """The posterior's, at this deviation of the noise, in either form of `Space.root`."""
        (scale, factor), size = self._space.root(), deviation / self._rows**0.5
        return (None, factor * size) if scale is None else (scale * size, factor)
