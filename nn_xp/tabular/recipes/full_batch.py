"""The recipes of the solvers that `minimize` runs."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ... import costs
from ...activations import ACTIVATIONS
from ...backend import Array, to_numpy
from ...data import ArrayData
from ...fitting.early_stopping import EarlyStopping
from ...fitting.minimizing import minimize
from ...fitting.solvers import LevenbergMarquardt, Solver
from ...fitting.solvers.base import Descent, Problem
from ...fitting.solvers.bayesian import INPUT_GAIN, LIKELIHOODS, BayesianFit
from ...fitting.solvers.levenberg_marquardt import require_small
from ...fitting.states import Tree
from ...network import MLP
from ...objective import Objective
from ...posterior import Posterior
from ...result import Result
from ..encoders.encoding import Encoding
from ..parsing.schema import Table
from ..targets import LOSSES, Targets
from .recipe import Recipe, Run
from .settings import Settings, chosen

_MOST_PARAMETERS = 1000  # A step of Levenberg-Marquardt takes time `targets * parameters**2`.
_WORSE = 2.0  # A restart has failed if it finds each target so much less likely than the best does.


@dataclass(frozen=True)
class Bayesian(LevenbergMarquardt):
    """The Bayesian solver, which may be told the outputs' noise deviations."""

    bayesian: bool = True
    noises: Array = None

    def begin(self, problem: Problem, saved: Tree, tol: float) -> Descent:
        assert isinstance(problem.objective, Objective)
        return BayesianFit(problem.objective, problem, saved, tol, self.noises)


@dataclass(frozen=True, kw_only=True)
class FullBatchRecipe(Recipe):
    solver: Solver
    steps: int = 300
    l2: float = 1e-4
    encoding: str = "standard"
    log_link: bool = False
    recurring_rows: bool = False  # These solvers are for smooth functions.
    honours = ("tol",)

    def hidden_sizes(self, rows: int, encoding: Encoding, outputs: int) -> tuple[int, ...]:
        return (64,)

    def activations(self, depth: int, must_rise: bool) -> list[str]:
        return ["tanh"] * depth

    def precision(self, table: Table) -> str:
        return table.origin.precision

    def train(self, settings: Settings, encoding: Encoding, run: Run) -> Result:
        objective, params, validation = run[:3]
        options: dict[str, Any] = run.options | {
            "validation": validation,
            "tol": chosen(settings.tol, 1e-10),
        }
        options["max_steps"] = chosen(settings.max_iter, self.steps)
        solver, start = self.solver, params
        if isinstance(solver, Bayesian):
            solver = replace(solver, noises=run.noises)
            start = Result(objective.net, params, state=run.kept)
        result = minimize(objective, start, solver, callback=run.deadline.callback(), **options)
        if result.posterior:
            return without_failures(result, result.posterior, objective)
        if not (validation and run.is_warm):
            return result
        # The weights that it started from are a candidate too.
        loss = validation.replace(l2=0.0).value
        first, last = to_numpy(loss(params)), to_numpy(loss(result.params))
        stopping = EarlyStopping(validation.device, params, baseline=first, tolerance=0.0)
        with validation.device.active():
            return replace(result, params=stopping.update(result.params, last, result.iterations))


@dataclass(frozen=True, kw_only=True)
class LevenbergMarquardtRecipe(FullBatchRecipe):
    l2: float = 0.0
    # Every one of the losses accepts the output "exp".
    losses = tuple(name for name in LOSSES if costs.cost_for(ACTIVATIONS["exp"], name).curvature)
    needs_dense_rows = True

    def hidden_sizes(self, rows: int, encoding: Encoding, outputs: int) -> tuple[int, ...]:
        return (min(20, max(2, _MOST_PARAMETERS // (len(encoding.roles) + outputs))),)

    def network(self, settings: Settings, encoding: Encoding, targets: Targets) -> MLP:
        net = super().network(settings, encoding, targets)
        advice = f"with {net.n_inputs:,} encoded inputs, use solver='lbfgs'"
        require_small("hidden_layer_sizes", net.n_params, len(targets.used) * net.n_outputs, advice)
        return net


@dataclass(frozen=True, kw_only=True)
class BayesianRecipe(LevenbergMarquardtRecipe):
    """A few restarts of a small smooth network, mixed equally."""

    members: int = 3
    rows_to_hold_out: float = math.inf
    finds_groups: bool = False
    least_width: int = 8
    losses = tuple(name for name in LOSSES if name in LIKELIHOODS)
    uses_evidence = True

    def hidden_sizes(self, rows: int, encoding: Encoding, outputs: int) -> tuple[int, ...]:
        def widest(budget: float) -> int:
            """The root of `width**2 + (inputs + outputs + 2) * width = budget`."""
            half = (len(encoding.roles) + outputs + 2) / 2
            return int(math.sqrt(half**2 + budget) - half)

        width = max(widest(60 * (rows * outputs) ** 0.3), self.least_width)
        return (max(2, min(width, widest(_MOST_PARAMETERS))),) * 2

    def activations(self, depth: int, must_rise: bool) -> list[str]:
        """Sines are the features of a Gaussian process, and a layer after them makes peaks."""
        return ["tanh"] if depth == 1 else ["silu" if layer else "sin" for layer in range(depth)]

    def precision(self, table: Table) -> str:
        return "float64"

    def initial_params(
        self, net: MLP, encoding: Encoding, members: int, bias: Array, seed: int
    ) -> Array:
        """A draw from the first prior, with a small output."""
        params = super().initial_params(net, encoding, members, bias, seed)
        rng, blocks = np.random.default_rng([seed, 1]), net.layers(params)
        blocks[0] *= INPUT_GAIN
        blocks[-1] *= 0.3
        for block in blocks[:-1]:
            block[:, 0] = rng.standard_normal(block[:, 0].shape)
        return params


def without_failures(result: Result, posterior: Posterior, objective: Objective) -> Result:
    """The best restart takes the place of one that, say, took the signal for noise."""
    evidence, device = to_numpy(posterior.log_evidence), objective.device
    targets = objective.data.count * objective.net.n_outputs
    if isinstance(data := objective.data, ArrayData) and data.weights is not None:
        targets *= np.mean(to_numpy(data.weights) > 0)
    has_failed = evidence < evidence.max() - targets * math.log(_WORSE)
    kept = np.where(has_failed, evidence.argmax(), np.arange(len(evidence)))
    with device.active():
        posterior = posterior.moved(lambda array: device.take(array, device.move(kept)))
    history = {name: rows[:, kept] if len(rows) else rows for name, rows in result.history.items()}
    # For a warm start. Without their losses, the runs do not take themselves to be finished.
    memories = [result.state["memories"][i] | {"loss": 0.0} for i in kept if result.iterations]
    state = {"memories": memories} if memories else {}
    return replace(
        result, params=posterior.params, history=history, posterior=posterior, state=state
    )
