"""Levenberg-Marquardt, with optional Bayesian regularisation."""

import math
from dataclasses import dataclass

import numpy as np

from ..backend import Array
from ..checks import unexpected
from ..curvature import curvature_of, gauss_newton
from .base import Memory, Point, Problem, Solver, dot
from .evidence import fits_noise, weigh_evidence

MAX_PARAMETERS = 5000
_LIKELIHOODS = ("squared_error", "binary_cross_entropy", "cross_entropy", "poisson")
_MAX_TRIALS = 30
# The evidence is meaningless until the network roughly fits: it would take the signal for noise.
_STEPS_BEFORE_EVIDENCE = 10
_MAX_L2_CHANGE = 2.0


@dataclass(frozen=True)
class LevenbergMarquardt(Solver):
    """Damped Gauss-Newton steps: the most precise solver for a small smooth network.

    A step takes time `rows * outputs * P**2 + P**3` for `P` parameters, of which there may be
    5,000. With `bayesian=True` the evidence sets the L2 strength and the noise level, and the
    result has a `posterior` with error bars. The objective's `l2` is then only the first guess.
    """

    bayesian: bool = False

    def start(self, problem: Problem, params: Array, memory: Memory) -> Point:
        net, cost = problem.objective.net, problem.objective.cost
        if net.n_params > MAX_PARAMETERS:
            expected = f"at most {MAX_PARAMETERS:,} parameters for LevenbergMarquardt"
            raise unexpected("net", expected, f"{net.n_params:,}; use L-BFGS, LBFGS()")
        curvature_of(cost, "LevenbergMarquardt (LBFGS and Rprop do not)")
        if self.bayesian and cost.name not in _LIKELIHOODS:
            expected = f"one of {_LIKELIHOODS} with bayesian=True"
            raise unexpected("cost", expected, repr(cost.name))
        return self._regularised(problem, params, memory).at(params)

    def _regularised(self, problem: Problem, params: Array, memory: Memory) -> Problem:
        if not self.bayesian:
            return problem
        l2 = memory.get("l2") or problem.objective.l2
        if not l2:  # A weak prior, in the units of the cost.
            scale = float(problem.evaluator.mean_cost(params)) if fits_noise(problem) else 1.0
            l2 = 1e-2 * scale if 0 < scale < math.inf else 1e-2
        return problem.with_l2(l2)

    def step(self, problem: Problem, point: Point, memory: Memory) -> tuple[Point, Memory] | None:
        problem = self._regularised(problem, point.params, memory)
        matrix, count = gauss_newton(problem.evaluator, point.params), memory.get("count", 0)
        if not problem.backend.all_finite(matrix):
            return None
        l2 = problem.objective.l2
        if self.bayesian and count >= _STEPS_BEFORE_EVIDENCE:
            problem = problem.with_l2(_next_l2(problem, point.params, matrix))
            point = problem.at(point.params)
        found = _damped_step(problem, point, matrix, memory.get("damping"))
        memory = memory | {"count": count + 1}
        if self.bayesian:
            memory["l2"] = problem.objective.l2
            memory["settled"] = (
                count >= _STEPS_BEFORE_EVIDENCE and abs(memory["l2"] / l2 - 1) < 1e-3
            )
            if found is None and not memory["settled"]:
                return point, memory
        return found and (found[0], memory | {"damping": found[1]})

    def is_settled(self, memory: Memory) -> bool:
        return not self.bayesian or bool(memory.get("settled"))

    def posterior(self, problem: Problem, params: Array, memory: Memory) -> dict[str, Array]:
        if not self.bayesian:
            return {}
        problem = self._regularised(problem, params, memory)
        matrix, cost = gauss_newton(problem.evaluator, params), problem.evaluator.mean_cost(params)
        evidence = weigh_evidence(problem, params, matrix, float(cost))
        deviation = math.sqrt(evidence.variance)
        scalars = {
            "l2": problem.objective.l2,
            "noise": deviation if fits_noise(problem) else 0.0,
            "effective_parameters": evidence.effective_parameters,
        }
        arrays = {name: problem.backend.floats(np.array(value)) for name, value in scalars.items()}
        return arrays | {"params": params, "root": deviation * evidence.root}


def _next_l2(problem: Problem, params: Array, matrix: Array) -> float:
    l2, cost = problem.objective.l2, float(problem.evaluator.mean_cost(params))
    preferred = weigh_evidence(problem, params, matrix, cost).l2
    # Noise-free data drives the strength to zero, and pure noise drives it to infinity.
    scale = problem.objective.data.weight * float(problem.backend.xp.linalg.trace(matrix))
    preferred = min(max(preferred, problem.backend.eps**2 * scale), 1e3 * scale) if scale else l2
    return min(max(preferred, l2 / _MAX_L2_CHANGE), l2 * _MAX_L2_CHANGE)


def _damped_step(
    problem: Problem, point: Point, matrix: Array, damping: float | None
) -> tuple[Point, float] | None:
    """A lower point and the next damping, by Nielsen's rule."""
    backend, decay = problem.backend, problem.evaluator.decay
    identity = backend.eye(*matrix.shape)
    if decay is not None:
        matrix = matrix + identity * decay
    largest = float(backend.xp.max(backend.xp.linalg.diagonal(matrix))) or 1.0
    damping, growth = max(damping or 0.1 * largest, backend.eps * largest), 2.0
    for _ in range(_MAX_TRIALS):
        move = backend.solve(matrix + damping * identity, -point.gradient)
        if move is not None:
            promised = 0.5 * dot(move, damping * move - point.gradient)
            if 0 <= promised <= problem.resolution(point.loss):
                return None
            new = problem.at(point.params + move)
            if promised > 0 and new.loss < point.loss:
                ratio = min(1.0, (point.loss - new.loss) / promised)
                return new, damping * max(1 / 3, 1 - (2 * ratio - 1) ** 3)
        damping, growth = damping * growth, growth * 2
    return None
