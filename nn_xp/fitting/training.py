"""Minibatch training."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..backend import Array, Backend, Namespace, to_numpy
from ..checks import number, unexpected, whole_number
from ..data import Step, StepData
from ..evaluation import Evaluator
from ..objective import Objective, backpropagation
from ..result import Result
from .driver import Callback, Run, Saver, Validation, resumed_state
from .optimizers import Optimizer
from .record import Iteration

# Steps between the chores that need not be done in each one.
_CHORE_INTERVAL = 64
# A finite loss this many times its starting value is a divergence too.
_BLOW_UP = 1e6


class DivergenceError(FloatingPointError):
    """Training blew up."""


def train(
    objective: Objective,
    params: Array | Result,
    optimizer: Optimizer,
    *,
    epochs: int,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    dropout: float = 0.0,
    clip_norm: float | None = None,
    average: float = 0.0,
    validation: Validation = None,
    patience: int | None = None,
    callback: Callback | None = None,
    checkpoint: Saver | None = None,
    progress: bool | None = None,
) -> Result:
    """Train from `params` for `epochs`, or go on from a `Result` for that many more.

    Args:
        batch_size: The rows in a step. None means all of them, or each batch of a stream.
        shuffle: Whether each epoch has a new order. A stream keeps its own.
        seed: Fixes the order, the dropout masks and the validation split.
        dropout: The share of hidden units that is dropped for each row.
        clip_norm: The most that a step's gradient may measure, for each member.
        average: The decay per step, such as 0.99, of a moving average of the parameters, which is
            then what is validated and returned.
        validation: `(x, y)`, an `Objective`, or the fraction of the rows to hold out. The result
            then has the parameters with the lowest validation cost.
        patience: Stop after this many epochs without a lower validation cost.
        callback: Called with the `Result` after each epoch. It returns True to stop.
        checkpoint: A `Checkpoint`, to keep the run in a file.
        progress: Whether to show a bar. None shows one on a terminal when the run is long.

    An exception that ends the run, Ctrl-C included, has the finished epochs as its `result`.
    """
    run = Run(
        objective,
        start=params,
        iterations=whole_number("epochs", epochs, least=0),
        unit="epochs",
        seed=seed,
        validation=validation,
        patience=patience,
        callback=callback,
        checkpoint=checkpoint,
        progress=progress,
    )
    if isinstance(optimizer, type) or not hasattr(optimizer, "rate"):
        expected = "SGD(...) or Adam(...); solvers go to minimize"
        raise unexpected("optimizer", expected, repr(optimizer))
    if dropout and objective.gradient_function is not backpropagation:
        raise unexpected("dropout", "0 with a gradient other than backpropagation", dropout)
    recipe = _Recipe(
        optimizer,
        None if batch_size is None else whole_number("batch_size", batch_size),
        shuffle,
        seed,
        number("dropout", dropout, below=1),
        None if clip_norm is None else number("clip_norm", clip_norm, positive=True),
        number("average", average, below=1),
    )
    settings = {"optimizer": optimizer, "batch_size": batch_size, "clip_norm": clip_norm}
    return run.go(settings | {"average": average}, lambda *start: _Epochs(recipe, *start))


@dataclass(frozen=True)
class _Recipe:
    optimizer: Optimizer
    batch_size: int | None
    shuffle: bool
    seed: int
    dropout: float
    clip_norm: float | None
    average: float


def _shorten(xp: Namespace, gradient: Array, square: Array, limit: float) -> tuple[Array]:
    gradient *= xp.minimum(limit / (xp.sqrt(square) + 1e-6), 1.0)
    return (gradient,)


def _blend(xp: Namespace, mean: Array, params: Array, share: float) -> tuple[Array]:
    change = params - mean
    change *= share
    mean += change
    return (mean,)


def _flush(xp: Namespace, array: Array, threshold: float) -> tuple[Array]:
    array *= xp.astype(xp.abs(array) > threshold, array.dtype)
    return (array,)


class _Epochs:
    def __init__(
        self, recipe: _Recipe, objective: Objective, backend: Backend, start: Result
    ) -> None:
        self.recipe, self.objective, self.backend = recipe, objective, backend
        self.evaluator = Evaluator(objective, backend, tuple(start.params.shape[:-1]))
        self.steps_per_epoch = objective.data.step_count(recipe.batch_size)
        self.name = type(recipe.optimizer).__name__
        state = resumed_state(start, self.name)
        self.initial = state.get("params", start.params)
        self.ceiling = _BLOW_UP
        self.params = self._copy(self.initial)
        self.mean = self._copy(state.get("average", self.initial)) if recipe.average else None
        self.count: int = state.get("steps", 0)
        fresh, kept = recipe.optimizer.start(backend, self.params), state.get("moments", {})
        self.moments = {name: self._copy(kept.get(name, fresh[name])) for name in fresh}

    def _copy(self, array: Array) -> Array:
        return self.backend.floats(array, copy=True)

    def iterate(self, done: int, report: Callable[[float], None]) -> Iteration:
        recipe, backend, data = self.recipe, self.backend, self.objective.data
        # Drawn from the epoch's number alone, so that a resumed run needs no generator's state.
        rng = np.random.default_rng([recipe.seed, done, data.rank])
        masks = backend.masks(recipe.dropout, rng) if recipe.dropout else None
        steps = data.steps(
            backend, self.evaluator.limit, recipe.batch_size, rng if recipe.shuffle else None
        )
        schedule = recipe.optimizer.rate
        # Summed in two stages, since a million small costs would be lost in one float32 sum.
        total, recent = backend.zeros(self.evaluator.stack), backend.zeros(self.evaluator.stack)
        rates = 0.0
        for index, step in enumerate(steps):
            rate = schedule(done + index / self.steps_per_epoch) if callable(schedule) else schedule
            if not 0 <= rate < math.inf:
                raise unexpected("rate", "a finite number of at least 0 from the schedule", rate)
            if self.objective.gradient_function is backpropagation:
                cost, gradient = self.evaluator.step(self.params, *step, masks)
            else:
                cost, gradient = self._own_gradient(step)
            recent += cost
            rates += float(rate)
            self._update(gradient, float(rate))
            if self.count % _CHORE_INTERVAL == 0:
                total, recent = total + recent, backend.zeros(self.evaluator.stack)
                self._flush_subnormals()
                report(index / self.steps_per_epoch)
        loss = to_numpy((total + recent) / data.count + self.evaluator.penalty(self.params))
        if callable(schedule):
            data.agree(None, {"the schedule's rates": rates})
        if done and not rates:  # A warm-up starts at 0.
            message = (
                "the rate was 0 for a whole epoch: a schedule counts from the run's first epoch"
            )
            warnings.warn(f"{message}; pass a Result's .params to start it afresh", stacklevel=5)
        self._require_stable(loss, done + 1, rate)

        state = {
            "method": self.name,
            "steps": self.count,
            "params": self._copy(self.params),
            "moments": {name: self._copy(moment) for name, moment in self.moments.items()},
        }
        if self.mean is not None:
            state["average"] = self._copy(self.mean)
        return Iteration(state.get("average", state["params"]), loss, state)

    def finish(self, result: Result) -> Result:
        return result

    def _own_gradient(self, step: Step) -> tuple[Array, Array]:
        part = self.objective.replace(data=StepData(self.objective.data, step))
        mean_cost = Evaluator(part, self.backend, self.evaluator.stack).mean_cost(self.params)
        if not self.backend.all_finite(self.params):
            return mean_cost, self.backend.zeros(self.params.shape)  # The epoch's end says why.
        return mean_cost * step[0], self._copy(part.gradient(self._copy(self.params)))

    def _update(self, gradient: Array, rate: float) -> None:
        recipe, backend = self.recipe, self.backend
        self.count += 1
        if recipe.clip_norm is not None:
            square = backend.row_sum(gradient * gradient)
            (gradient,) = backend.fuse(_shorten)(gradient, square, recipe.clip_norm)
        self.params = recipe.optimizer.step(
            backend, self.params, gradient, self.moments, rate, self.count
        )
        if self.mean is not None:
            # A short memory at first, so that the starting point is soon forgotten.
            share = max(1 - recipe.average, 10 / (self.count + 9))
            (self.mean,) = backend.fuse(_blend)(self.mean, self.params, share)

    def _flush_subnormals(self) -> None:
        """Zero what is about to decay into subnormal numbers, on which CPUs are far slower."""
        flush, threshold = self.backend.fuse(_flush), self.backend.tiny**0.8
        (self.params,) = flush(self.params, threshold)
        for name, moment in self.moments.items():
            (self.moments[name],) = flush(moment, threshold)

    def _require_stable(self, loss: Array, epoch: int, rate: float) -> None:
        worst = float(np.abs(loss).max())
        arrays = self.params, *self.moments.values()
        finite = math.isfinite(worst) and all(map(self.backend.all_finite, arrays))
        if finite and worst > self.ceiling:
            initial = np.abs(to_numpy(self.evaluator.value(self.initial))).max()
            self.ceiling = _BLOW_UP * max(1.0, float(initial))
        if not finite or worst > self.ceiling:
            raise DivergenceError(
                f"training diverged in epoch {epoch}, with a loss of {worst:.3g} at a rate of "
                f"{rate:.3g}. Lower the rate, scale x and y to about unit size, or set clip_norm"
            )
