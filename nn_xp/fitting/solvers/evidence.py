"""MacKay's evidence approximation: the L2 strength and the noise level from the data alone."""

import math
from typing import NamedTuple

from ...backend import Array
from .base import Problem

_MAX_CHANGE = 2.0


class Evidence(NamedTuple):
    logarithm: float
    """Up to a constant of the data."""
    l2: float
    """The strength to try next."""
    variance: float
    """The noise variance. It is 1 for a cost that is a log-likelihood by itself."""
    effective_parameters: float
    root: Array
    """The inverse of the summed objective's Gauss-Newton matrix is `root @ root.T`."""


def fits_noise(problem: Problem) -> bool:
    return problem.objective.cost.name == "squared_error"


def weigh_evidence(problem: Problem, params: Array, matrix: Array) -> Evidence:
    """The evidence at the problem's own `l2`, from the data's Gauss-Newton `matrix`."""
    objective, backend, xp = problem.objective, problem.backend, problem.backend.xp
    weight, l2, size = objective.data.whole.weight, objective.l2, objective.net.n_params
    mask = backend.floats(objective.penalised())
    curvatures, axes = xp.linalg.eigh(weight * matrix + backend.eye(size, size) * (l2 * mask))
    # Rounding hides the eigenvalues below this, so a weaker prior would not be felt.
    hidden = max(backend.eps * float(curvatures[-1]), backend.tiny)
    curvatures = xp.maximum(curvatures, l2 if objective.penalize_bias else min(l2, hidden))
    root = axes / xp.sqrt(curvatures)

    targets, free = weight * objective.net.sizes[-1], size - float(xp.sum(mask))
    effective = min(max(size - l2 * backend.dot(xp.sum(root * root, axis=1), mask), 0.0), targets)
    square = backend.dot(mask * params, params)
    misfit = weight * float(problem.evaluator.mean_cost(params))
    occam = (float(xp.sum(xp.log(curvatures))) - (size - free) * math.log(l2)) / 2
    logarithm, variance, residual_variance = -misfit - l2 * square / 2 - occam, 1.0, 1.0
    if fits_noise(problem):
        # The two agree at the optimum. Only the first stays sound for a fit through every point.
        variance = max((2 * misfit + l2 * square) / max(targets - free, 1.0), backend.tiny)
        residual_variance = 2 * misfit / max(targets - effective, 1.0)
        logarithm = -(targets - free) * math.log(variance) / 2 - occam

    preferred = residual_variance * max(effective - free, 1e-3) / square if square else l2
    # Noise-free data drives the strength to zero, and pure noise drives it to infinity.
    ceiling = 1e3 * weight * float(xp.linalg.trace(matrix)) or l2
    preferred = min(max(preferred, l2 / _MAX_CHANGE, hidden), l2 * _MAX_CHANGE, ceiling)
    return Evidence(logarithm, preferred, variance, effective, root)


def first_guesses(problem: Problem) -> list[float]:
    """Strengths to start from. The evidence has local optima, and which is met depends on this.

    A strong prior can take a wiggly signal for noise, and a weak one can take noise for a signal.
    """
    variance = (_target_variance(problem) or 1.0) if fits_noise(problem) else 1.0
    return [10 * variance, variance, 1e-3 * min(variance, 1.0)]


def _target_variance(problem: Problem) -> float:
    evaluator, backend, data = problem.evaluator, problem.backend, problem.objective.data

    def mean_of(power: int, centre: Array) -> Array:
        total = backend.zeros((evaluator.net.sizes[-1],))
        for _, y, weight, _ in data.chunks(backend, problem.objective.chunk_rows(backend, ())):
            total += backend.xp.sum(
                (y - centre) ** power * (1 if weight is None else weight), axis=0
            )
        return evaluator.mean(total)[0]

    return float(backend.xp.mean(mean_of(2, mean_of(1, 0.0))))
