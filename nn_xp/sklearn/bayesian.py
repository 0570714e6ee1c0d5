"""The recipe of `solver="bayesian"`: a few restarts of a small smooth network, mixed equally."""

import math
from dataclasses import replace

import numpy as np

from ..backend import Array, to_numpy
from ..data import ArrayData
from ..fitting.solvers.bayesian import INPUT_GAIN
from ..network import MLP
from ..objective import Objective
from ..posterior import Posterior
from ..result import Result
from ..tabular.inputs import Inputs
from .folds import are_copies
from .goal import Goal

RESTARTS = 3
# A step takes time `targets * parameters**2`.
_MOST_PARAMETERS, _LEAST_WIDTH = 1000, 8
# A restart has failed if it finds each target this many times less likely than the best does.
_WORSE = 2.0


def hidden_sizes(rows: int, inputs: int, outputs: int) -> tuple[int, ...]:
    def widest(budget: float) -> int:
        """The root of `width**2 + (inputs + outputs + 2) * width = budget`."""
        half = (inputs + outputs + 2) / 2
        return int(math.sqrt(half**2 + budget) - half)

    width = max(widest(60 * (rows * outputs) ** 0.3), _LEAST_WIDTH)
    return (max(2, min(width, widest(_MOST_PARAMETERS))),) * 2


def activations(depth: int) -> list[str]:
    """Sines are the features of a Gaussian process, and a layer after them makes narrow peaks."""
    return ["tanh"] if depth == 1 else ["silu" if layer else "sin" for layer in range(depth)]


def from_the_prior(net: MLP, params: Array, seed: int) -> Array:
    """`net.init`'s weights, changed in place to a draw from the first prior with a small output."""
    rng, blocks = np.random.default_rng([seed, 1]), net.layers(params)
    blocks[0] *= INPUT_GAIN
    blocks[-1] *= 0.3
    for block in blocks[:-1]:
        block[:, 0] = rng.standard_normal(block[:, 0].shape)
    return params


def without_copies(goal: Goal, inputs: Inputs) -> Goal:
    """A row gets the weights of its exact copies, which would show a noise of 0."""
    used = goal.used
    with inputs.home.active():
        rows = np.c_[to_numpy(inputs.read(inputs.home.move(used))), goal.y[used]]
    _, firsts, kinds = np.unique(rows, return_index=True, return_inverse=True, axis=0)
    if len(firsts) == len(used):
        return goal
    if not are_copies(len(firsts), len(np.unique(rows[:, : -goal.outputs], axis=0))):
        return goal
    weights = np.bincount(used[firsts][kinds], goal.weights_of(used), len(goal.y))
    return goal._replace(weights=weights)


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
    return replace(result, params=posterior.params, history=history, posterior=posterior)
