"""MacKay's evidence approximation: the L2 strength and the noise level from the data alone."""

import math
from typing import NamedTuple

from ..backend import Array
from ..evaluation import penalised
from .base import Problem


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


def weigh_evidence(problem: Problem, params: Array, matrix: Array, mean_cost: float) -> Evidence:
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
        variance = 2 * weight * mean_cost / max(targets - effective, min(1.0, targets))
    square = float((mask * params) @ params)
    effective_penalised = max(effective - (size - float(xp.sum(mask))), 1e-3)
    preferred = variance * effective_penalised / square if square else l2
    return Evidence(preferred if math.isfinite(preferred) else l2, variance, effective, root)
