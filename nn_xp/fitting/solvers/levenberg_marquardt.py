"""Levenberg-Marquardt, with optional Bayesian regularisation."""

import math
from dataclasses import dataclass

import numpy as np

from ...activations import curvature_of
from ...backend import Array
from ...checks import unexpected
from .base import Memory, Point, Problem, Solver
from .evidence import first_guesses, fits_noise, weigh_evidence

MAX_PARAMETERS = 5000
LIKELIHOODS = ("squared_error", "binary_cross_entropy", "cross_entropy", "poisson")
_MAX_TRIALS = 30
# The evidence is meaningless until the network roughly fits: it would take the signal for noise.
_STEPS_BEFORE_EVIDENCE = 10
_STEPS_PER_GUESS = 100


@dataclass(frozen=True)
class LevenbergMarquardt(Solver):
    """Damped Gauss-Newton steps: the most precise solver for a small smooth network.

    A step takes time `rows * outputs * P**2 + P**3` for `P` parameters, of which there may be
    5,000. With `bayesian=True` the evidence sets the L2 strength and the noise level, and the
    result has a `posterior` with error bars. Unless the objective's `l2` gives a first guess, its
    first step is then a long one: the best of three short fits.
    """

    bayesian: bool = False

    @property
    def name(self) -> str:
        return f"LevenbergMarquardt(bayesian={bool(self.bayesian)})"

    def start(self, problem: Problem, params: Array, memory: Memory) -> Point:
        net, cost = problem.objective.net, problem.objective.cost
        if net.n_params > MAX_PARAMETERS:
            expected = f"at most {MAX_PARAMETERS:,} parameters for LevenbergMarquardt"
            raise unexpected("net", expected, f"{net.n_params:,}; use L-BFGS, LBFGS()")
        curvature_of(cost, "LevenbergMarquardt (LBFGS and Rprop do not)")
        if self.bayesian and cost.name not in LIKELIHOODS:
            expected = f"one of {LIKELIHOODS} with bayesian=True"
            raise unexpected("cost", expected, repr(cost.name))
        if self.bayesian and problem.objective.data.whole.weight < 1.5:
            expected = "counts of observations with bayesian=True, two or more in all"
            raise unexpected(
                "sample_weight", expected, f"a sum of {problem.objective.data.whole.weight:g}"
            )
        return problem.with_l2(memory.get("l2", problem.objective.l2)).at(params)

    def step(self, problem: Problem, point: Point, memory: Memory) -> tuple[Point, Memory] | None:
        if self.bayesian and not memory and problem.objective.l2:
            memory = {"l2": problem.objective.l2, "steps": 0}
        elif self.bayesian and not memory:
            fits = [self._short_fit(problem, point.params, l2) for l2 in first_guesses(problem)]
            return max(fits, key=lambda fit: fit[0])[1:]
        matrix = problem.evaluator.gauss_newton(point.params)
        if not problem.backend.all_finite(matrix):
            return None
        if self.bayesian:
            memory = _next_prior(problem, point.params, matrix, memory)
            problem = problem.with_l2(memory["l2"])
            point = problem.at(point.params)
        found = _damped_step(problem, point, matrix, memory.get("damping"))
        if found is None:
            return None if self.is_settled(memory) else (point, memory)
        return found[0], memory | {"damping": found[1]}

    def _short_fit(self, problem: Problem, params: Array, l2: float) -> tuple[float, Point, Memory]:
        """The log-evidence after some steps from a first guess, and where those lead."""
        point, memory = problem.with_l2(l2).at(params), {"l2": l2, "steps": 0}
        for _ in range(_STEPS_PER_GUESS):
            if not (found := self.step(problem, point, memory)):
                break
            point, memory = found
        matrix = problem.evaluator.gauss_newton(point.params)
        evidence = weigh_evidence(problem.with_l2(memory["l2"]), point.params, matrix)
        return evidence.logarithm, point, memory

    def is_settled(self, memory: Memory) -> bool:
        return not self.bayesian or bool(memory.get("settled"))

    def posterior(self, problem: Problem, params: Array, memory: Memory) -> dict[str, Array]:
        if "l2" not in memory:
            return {}
        problem = problem.with_l2(memory["l2"])
        evidence = weigh_evidence(problem, params, problem.evaluator.gauss_newton(params))
        deviation = math.sqrt(evidence.variance)
        scalars = {
            "l2": problem.objective.l2,
            "noise": deviation if fits_noise(problem) else 0.0,
            "effective_parameters": evidence.effective_parameters,
        }
        arrays = {name: problem.backend.floats(np.array(value)) for name, value in scalars.items()}
        return arrays | {"params": params, "root": deviation * evidence.root}


def _next_prior(problem: Problem, params: Array, matrix: Array, memory: Memory) -> Memory:
    memory = memory | {"steps": memory["steps"] + 1}
    if memory["steps"] <= _STEPS_BEFORE_EVIDENCE:
        return memory
    l2 = weigh_evidence(problem.with_l2(memory["l2"]), params, matrix).l2
    return memory | {"l2": l2, "settled": abs(l2 / memory["l2"] - 1) < 1e-3}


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
            promised = 0.5 * backend.dot(move, damping * move - point.gradient)
            if 0 <= promised <= problem.resolution(point.loss):
                return None
            new = problem.at(point.params + move)
            if promised > 0 and new.loss < point.loss:
                ratio = min(1.0, (point.loss - new.loss) / promised)
                return new, damping * max(1 / 3, 1 - (2 * ratio - 1) ** 3)
        damping, growth = damping * growth, growth * 2
    return None
