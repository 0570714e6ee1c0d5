"""MacKay's evidence approximation: the L2 strength and the noise level from the data alone."""

import math
from typing import NamedTuple

from ..backend import Array
from ..evaluation import penalised
from .base import Memory, Problem

_FIRST_STEPS = 10
_WEAKEST_SHARE = 1e-4
_GOOD_FIT = 0.05  # The share of the targets' variance that is left.
_MAX_CHANGE = 2.0


class Evidence(NamedTuple):
    l2: float
    """The strength that the evidence prefers."""
    variance: float
    """The noise variance. It is 1 for a cost that is a log-likelihood by itself."""
    effective_parameters: float
    root: Array
    """The inverse of the summed objective's Gauss-Newton matrix is `root @ root.T`."""


def fits_noise(problem: Problem) -> bool:
    return problem.objective.cost.name == "squared_error"


def weigh_evidence(problem: Problem, params: Array, matrix: Array) -> Evidence:
    """One fixed-point update, from the data's Gauss-Newton `matrix` at the problem's own `l2`."""
    objective, backend, xp = problem.objective, problem.backend, problem.backend.xp
    weight, l2, size = objective.data.weight, objective.l2, objective.net.n_params
    mask = backend.floats(penalised(objective))
    curvatures, axes = xp.linalg.eigh(weight * matrix + backend.eye(size, size) * (l2 * mask))
    # No true eigenvalue is below l2, and rounding hides those below this share of the largest.
    floor = max(backend.eps * float(curvatures[-1]), l2 * objective.penalize_bias, backend.tiny)
    root = axes / xp.sqrt(xp.maximum(curvatures, floor))

    left_to_prior = l2 * float(xp.sum(root * root, axis=1) @ mask)
    targets = weight * objective.net.sizes[-1]
    effective = min(max(size - left_to_prior, 0.0), targets)
    variance = 1.0
    if fits_noise(problem):
        mean_cost = float(problem.evaluator.mean_cost(params))
        variance = 2 * weight * mean_cost / max(targets - effective, min(1.0, targets))
    square = float((mask * params) @ params)
    effective_penalised = max(effective - (size - float(xp.sum(mask))), 1e-3)
    preferred = variance * effective_penalised / square if square else l2
    return Evidence(preferred if math.isfinite(preferred) else l2, variance, effective, root)


def _target_variance(problem: Problem) -> float:
    evaluator, backend, data = problem.evaluator, problem.backend, problem.objective.data

    def mean_of(power: int, centre: Array) -> Array:
        total = backend.zeros((evaluator.net.sizes[-1],))
        for _, y, weight in evaluator.chunks():
            total += backend.xp.sum(
                (y - centre) ** power * (1 if weight is None else weight), axis=0
            )
        return data.total(backend, total)[0] / data.count

    return float(backend.xp.mean(mean_of(2, mean_of(1, 0.0))))


def first_prior(problem: Problem) -> Memory:
    """The strength to start from, and what `next_prior` needs.

    Coming down from a strong prior ends at better fits than going up from a weak one. But the
    evidence takes whatever the network does not yet fit for noise, and then never lets go. So it
    is heard only once the fit is good, or the prior has been made weak.
    """
    variance = _target_variance(problem) if fits_noise(problem) else 0.0
    l2 = problem.objective.l2 or min(variance, 1.0) or 1e-2
    good_cost = _GOOD_FIT * variance * problem.objective.net.sizes[-1] / 2
    weakest = l2 * _WEAKEST_SHARE if variance else l2
    return {"l2": l2, "steps": 0, "weakest": weakest, "good_cost": good_cost, "heard": False}


def next_prior(problem: Problem, params: Array, matrix: Array, prior: Memory) -> Memory:
    l2, prior = prior["l2"], prior | {"steps": prior["steps"] + 1}
    if prior["steps"] <= _FIRST_STEPS:
        return prior
    may_weaken = not prior["heard"] and l2 > prior["weakest"]
    if may_weaken and float(problem.evaluator.mean_cost(params)) > prior["good_cost"]:
        return prior | {"l2": l2 / math.sqrt(_MAX_CHANGE)}
    preferred = weigh_evidence(problem.with_l2(l2), params, matrix).l2
    # Noise-free data drives the strength to zero, and pure noise drives it to infinity.
    scale = problem.objective.data.weight * float(problem.backend.xp.linalg.trace(matrix))
    preferred = min(max(preferred, problem.backend.eps**2 * scale), 1e3 * scale) if scale else l2
    new = min(max(preferred, l2 / _MAX_CHANGE), l2 * _MAX_CHANGE)
    return prior | {"l2": new, "heard": True, "settled": abs(new / l2 - 1) < 1e-3}
