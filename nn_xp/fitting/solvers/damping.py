"""The damped Gauss-Newton step, with geodesic acceleration (Transtrum and Sethna, 2012)."""

from ...backend import Array
from ...objective.gauss_newton import frozen_gradient, gauss_newton
from .base import Point, Problem

_MAX_TRIALS, _FACTOR = 45, 3.0
_PROBE = 0.1  # The share of a move at which its acceleration is measured.


def damped_step(
    problem: Problem, point: Point, damping: float | None, scale: Array = 1.0
) -> tuple[Point, float] | None:
    """A lower point and the next damping. What is damped is the move over its `scale`."""
    device, xp, evaluator = problem.device, problem.device.xp, problem.evaluator
    part, whole = problem.trainable.part, problem.whole(point.params)
    matrix, scale = gauss_newton(evaluator, whole, part), scale + device.zeros(point.params.shape)
    identity = device.eye(*matrix.shape)
    if evaluator.decay is not None:
        matrix += identity * part(evaluator.decay + device.zeros(whole.shape))
    matrix *= scale * scale[:, None]
    if not device.all_finite(matrix):
        return None
    gradient, largest = scale * point.gradient, float(xp.max(xp.linalg.diagonal(matrix))) or 1.0
    damping = max(damping or 0.1 * largest, device.eps * largest)
    for _ in range(_MAX_TRIALS):
        damped = matrix + damping * identity
        if (move := device.solve(damped, -gradient)) is not None:
            promised = 0.5 * device.dot(move, damping * move - gradient)
            if 0 <= promised <= problem.resolution(point.loss):
                return None
            # What the linear model did not foresee a little way along is corrected in advance.
            probe = problem.whole(point.params + _PROBE * scale * move)
            foreseen = gradient - _PROBE * (gradient + damping * move)
            surprise = scale * part(frozen_gradient(evaluator, whole, probe)) - foreseen
            acceleration = device.solve(damped, surprise / -(_PROBE**2))
            for each in [move] if acceleration is None else [move + acceleration, move]:
                if (new := problem.at(point.params + scale * each)).loss < point.loss:
                    return new, damping / _FACTOR
        damping *= _FACTOR
    return None
