"""The damped Gauss-Newton step, bent to follow a curved valley.

A step's matrix takes as long as tens of gradients, so it serves for more than the first move: for
geodesic acceleration (Transtrum and Sethna, 2012), and then for steps of the chord method.
"""

import math
from dataclasses import dataclass

from ...backend import Array
from ...objective.gauss_newton import frozen_gradient
from .base import Point, Problem
from .spaces import ParameterSpace, Space, smaller_space

_MAX_TRIALS, _FACTOR = 45, 3.0
_PROBE = 0.1  # The share of a move at which its acceleration is measured.
# A move that gains this share of the promised fall needs no correction. Nor does one whose
# correction promises less than the other share of what it has gained.
_ENOUGH, _NEGLIGIBLE = 0.75, 0.05
# Corrections pay in a narrow valley, where the damping has fallen to this share of the largest
# curvature. Noise or a penalty keeps it higher, and there they gain nothing.
_NARROW = 1e-6
# A GPU factors a matrix of this many parameters in less time than the other space's launches take.
_FEW_FOR_A_GPU = 1024


def damped_step(
    problem: Problem,
    point: Point,
    damping: float | None,
    variances: Array = 1.0,
    corrections: int = 0,
) -> tuple[Point, float] | None:
    """A lower point and the next damping. What is damped is `sum(move**2 / variances)`."""
    device, evaluator, part = problem.device, problem.evaluator, problem.trainable.part
    is_quick = not device.on_host and problem.trainable.count <= _FEW_FOR_A_GPU
    space = (ParameterSpace if is_quick else smaller_space)(problem, point.params)
    variances = variances + device.zeros(point.gradient.shape)
    decay = 0.0 if evaluator.decay is None else evaluator.decay
    ridge = variances * (decay if isinstance(decay, float) else part(decay))
    peaks = space.diagonal * variances + ridge, ridge, ridge - ridge[0]
    largest, most, spread = map(float, device.fetch(peaks=peaks))
    if not math.isfinite(largest := largest or 1.0):
        return None
    # A penalty that is a multiple of the damping joins it, and one kernel matrix serves all trials.
    is_uniform = spread <= 8 * device.eps * most
    damping = max(damping or 0.1 * largest, device.eps * largest)
    for _ in range(_MAX_TRIALS):
        strength = most + damping
        own = variances if is_uniform else variances * (strength / (ridge + damping))
        if space.factor(own, strength):
            move, stiffness = space.solve(-point.gradient), damping / variances
            promised = 0.5 * device.dot(move, stiffness * move - point.gradient)
            if 0 <= promised <= problem.resolution(point.loss):
                return None
            trial = _Trial(problem, point, space, stiffness, point.loss - _ENOUGH * promised)
            new = trial.corrected(
                trial.accelerated(move), corrections * (strength < _NARROW * largest)
            )
            if new.loss < point.loss or (new := problem.at(point.params + move)).loss < point.loss:
                return new, damping / _FACTOR
        damping *= _FACTOR
    return None


@dataclass
class _Trial:
    """Moves from `start`, for one damping. With the Jacobian `J` of `start`, the best one solves

    J.T @ residuals(start + move) + stiffness * move = 0
    """

    problem: Problem
    start: Point
    space: Space
    stiffness: Array
    goal: float  # A loss that is low enough.

    def _at(self, move: Array) -> tuple[Array, Array]:
        """The loss, and the left side of that equation."""
        problem, params = self.problem, self.start.params
        both = problem.whole(params), problem.whole(params + move)
        loss, gradient = frozen_gradient(problem.evaluator, *both)
        return loss, problem.trainable.part(gradient) + self.stiffness * move

    def accelerated(self, move: Array) -> Array:
        """What the linear model did not foresee a little way along is corrected in advance."""
        surprise = self._at(_PROBE * move)[1] - (1 - _PROBE) * self.start.gradient
        return move + self.space.solve(surprise / -(_PROBE**2))

    def corrected(self, move: Array, most: int) -> Point:
        """The lowest point of up to `most` chord steps. The loss may rise on the way."""
        problem, start = self.problem, self.start
        first = problem.at(start.params + move)
        lowest, best, gains = first.loss, None, [math.inf, math.inf]
        for k in range(most if self.goal <= first.loss < math.inf else 0):
            found, side = self._at(move)
            if (loss := float(found)) < lowest and k:
                lowest, best = loss, move
            if not self.goal <= loss < math.inf:
                break
            correction = self.space.solve(side)
            gains.append(0.5 * problem.device.dot(side, correction))
            if not max(_NEGLIGIBLE * (start.loss - loss), 0) < gains[-1] < gains[-3]:
                break
            move = move - correction
        return first if best is None else problem.at(start.params + best)
