"""The damped Gauss-Newton step, with geodesic acceleration (Transtrum and Sethna, 2012)."""

import math

from ...backend import Array
from ...objective.gauss_newton import frozen_gradient
from .base import Point, Problem
from .spaces import ParameterSpace, smaller_space

_MAX_TRIALS, _FACTOR = 45, 3.0
_PROBE = 0.1  # The share of a move at which its acceleration is measured.
# A GPU factors a matrix of this many parameters in less time than the other space's launches take.
_FEW_FOR_A_GPU = 1024


def damped_step(
    problem: Problem, point: Point, damping: float | None, variances: Array = 1.0
) -> tuple[Point, float] | None:
    """A lower point and the next damping. What is damped is `sum(move**2 / variances)`."""
    device, evaluator, part = problem.device, problem.evaluator, problem.trainable.part
    whole, gradient = problem.whole(point.params), point.gradient
    is_quick = not device.on_host and problem.trainable.count <= _FEW_FOR_A_GPU
    space = (ParameterSpace if is_quick else smaller_space)(problem, point.params)
    variances = variances + device.zeros(gradient.shape)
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
            move = space.solve(-gradient)
            restraint = damping * move / variances
            promised = 0.5 * device.dot(move, restraint - gradient)
            if 0 <= promised <= problem.resolution(point.loss):
                return None
            # What the linear model did not foresee a little way along is corrected in advance.
            probe = problem.whole(device.add_scaled(point.params, _PROBE, move))
            foreseen = device.add_scaled(gradient, -_PROBE, gradient + restraint)
            surprise = part(frozen_gradient(evaluator, whole, probe)) - foreseen
            for each in move + space.solve(surprise / -(_PROBE**2)), move:
                if (new := problem.at(point.params + each)).loss < point.loss:
                    return new, damping / _FACTOR
        damping *= _FACTOR
    return None
