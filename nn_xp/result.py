"""What `train` and `minimize` return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np

from .backend import Array, is_array
from .network import Sequential
from .posterior import Posterior


class Stop(StrEnum):
    """Why a run ended.

    Examples:
        >>> objective = nn.Objective(nn.MLP((1, 1)), [[0.0], [1.0]], [1.0, 3.0])
        >>> nn.minimize(objective, [0.0, 0.0], nn.LBFGS(), max_steps=1).stopped is nn.Stop.LIMIT
        True
    """

    RUNNING = "it has not stopped"
    LIMIT = "it ran all the epochs or steps that were asked for"
    CONVERGED = "the gradient fell below tol"
    PRECISION = "no step lowers the loss at this precision"
    PATIENCE = "the validation loss stopped improving"
    CALLBACK = "the callback asked to stop"
    TIME = "the estimator's time_limit was reached"
    INTERRUPTED = "Ctrl-C or an exception ended it"


def map_arrays(function: Callable[[Array], Array], tree: Any) -> Any:
    """A copy of nested dicts and lists, with `function` applied to each array."""
    if isinstance(tree, Mapping):
        return {key: map_arrays(function, value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_arrays(function, value) for value in tree]
    return function(tree) if is_array(tree) else tree


@dataclass(frozen=True, eq=False)
class Result:
    """A run so far. Pass it in place of the parameters to go on from exactly where it ended.

    Examples:
        >>> objective = nn.Objective(nn.MLP((1, 1)), [[0.0], [1.0]], [1.0, 3.0])
        >>> result = nn.train(objective, [0.0, 0.0], nn.SGD(0.5), epochs=3)
        >>> result.params.shape, result.history["loss"].shape
        ((2,), (3,))
        >>> nn.train(objective, result, nn.SGD(0.5), epochs=2).iterations
        5
    """

    net: Sequential
    """The network, or None after `minimize` on a function."""
    params: Array
    """The last parameters, or with a validation set each member's best."""
    history: dict[str, Array] = field(default_factory=lambda: {"loss": np.zeros(0)})
    """NumPy arrays, `(iterations,)` or `(iterations, members)`.

    An epoch's "loss" is the mean cost of its steps plus the penalty at its end. With a validation
    set there is also "validation_loss", which has no penalty.
    """
    stopped: Stop = Stop.RUNNING
    """Why the run ended."""
    state: dict[str, Any] = field(default_factory=dict)
    """What is needed to go on: the last "params", and the optimizer's or solver's memory."""
    posterior: Posterior | None = None
    """The error bars, after `LevenbergMarquardt(bayesian=True)`."""
    engine: str | None = None
    """How `train` ran its steps, such as "native code on 2 threads". A file does not keep it."""

    @property
    def iterations(self) -> int:
        """The epochs of `train` or steps of `minimize` so far, earlier runs included."""
        return len(self.history["loss"])

    def moved(self, move: Callable[[Array], Array]) -> "Result":
        """The same result with `move` applied to each array that lives on a device."""
        posterior = self.posterior and self.posterior.moved(move)
        state = map_arrays(move, self.state)
        return replace(self, params=move(self.params), state=state, posterior=posterior)

    def __repr__(self) -> str:
        last = (f"{key}={rows[-1].mean():.4g}, " for key, rows in self.history.items() if len(rows))
        has_ended = self.posterior is not None and self.stopped is Stop.CONVERGED
        why = "the Bayesian fit has ended" if has_ended else self.stopped.value
        return f"Result(iterations={self.iterations}, {''.join(last)}stopped={why!r})"
