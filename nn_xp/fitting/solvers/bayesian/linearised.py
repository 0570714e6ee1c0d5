"""The network linearised at some parameters, whose posterior is exactly normal."""

import math
from typing import NamedTuple

import numpy as np

from ....backend import HOST, Array
from ....objective.gauss_newton import gauss_newton, gauss_newton_rows
from ..base import Problem


class Optimum(NamedTuple):
    """Of the linear model under some prior. Vectors are NumPy's."""

    params: Array
    misfit: float
    penalty: float
    determined: Array  # How far the data fix each parameter, from 0 to 1.
    strength: float  # The one that was asked for, or the least that rounding lets be felt.
    log_volume: float  # Of the posterior, over that of the prior.
    root: Array  # The posterior's covariance is `strength * root @ root.T`. It is on the device.


class Linearised:
    """`problem` has no penalty. Its `misfit` is twice the weighted cost, summed over all rows."""

    def __init__(self, problem: Problem, params: Array) -> None:
        self.problem, self._device = problem, problem.device
        evaluator, part = problem.evaluator, problem.trainable.part
        self.whole, rows = problem.whole(params), evaluator.data.whole.rows
        cost, gradient = evaluator.value_and_gradient(self.whole)
        self.params, self.misfit = HOST.floats(params), 2 * rows * float(cost)
        self._gradient = rows * HOST.floats(part(gradient))
        self._matrix = rows * gauss_newton(evaluator, self.whole, part)
        self.diagonal = HOST.floats(self._device.xp.linalg.diagonal(self._matrix))

    def optimum(self, variances: Array, strength: float) -> Optimum:
        """Where the misfit plus the penalty `strength * sum(params**2 / variances)` is least."""
        device, deviations = self._device, np.sqrt(variances)
        scale = device.floats(deviations)  # The work is in units of these.
        matrix, identity = self._matrix * (scale * scale[:, None]), device.eye(*self._matrix.shape)
        strength = max(float(strength), device.eps / 2 * float(self.diagonal @ variances))
        while (root := device.inverse_root(matrix + strength * identity)) is None:
            if not math.isfinite(strength := 10 * strength):
                raise FloatingPointError(f"the Jacobian overflows {device.precision}")

        start, gradient = self.params / deviations, self._gradient * deviations
        pull = device.floats(gradient + strength * start)[:, None]
        move = -HOST.floats(device.matmul(root, device.matmul(root.mT, pull)))[:, 0]
        end, diagonal = start + move, HOST.floats(device.xp.linalg.diagonal(root))
        undetermined = strength * HOST.floats(device.row_dot(root, root))[:, 0]
        return Optimum(
            params=end * deviations,
            misfit=max(self.misfit + move @ (gradient - strength * end), 0.0),
            penalty=strength * (end @ end),
            determined=np.maximum(1 - undetermined, 0),
            strength=strength,
            log_volume=np.log(diagonal * strength**0.5).sum(),
            root=root * scale[:, None],
        )

    def by_channel(self, root: Array) -> tuple[Array, Array]:
        """Each channel's share of the misfit, and of the parameters that the data determine."""
        device, xp, evaluator = self._device, self._device.xp, self.problem.evaluator
        misfits: Array = 2 * sum(xp.sum(costs, axis=0) for costs in evaluator.costs(self.whole))
        leverages = [device.zeros(())] * misfits.shape[0]
        for channel, rows in gauss_newton_rows(evaluator, self.whole):
            spread = device.matmul(self.problem.trainable.part(rows), root)
            leverages[channel] = leverages[channel] + device.matrix_sum(spread * spread)
        misfits, determined = evaluator.comm.sum(device, misfits, xp.stack(leverages))
        return HOST.floats(misfits), HOST.floats(determined)
