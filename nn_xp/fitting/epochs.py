"""The epochs of `train`: their order, what is kept of each, and divergence."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from ..backend import HOST, Array, Device, Namespace, Workspace, eager_engine, fastest_engine
from ..checks import require_members, unexpected
from ..data import StreamData
from ..dropout import random_odd
from ..objective import Evaluator, Objective, backpropagation
from ..result import Result
from .batches import Batches, Span
from .driver import resumed_state
from .history import Iteration, Validate
from .rates import Rates
from .reuse import Pool, key_of
from .schedules import CosineDecay, StepDecay
from .states import Tree
from .step import Recipe, Step
from .stepping import Backpropagating, OwnGradient
from .trainable import Trainable
from .validation import Validator

# A finite loss this many times its starting value is a divergence too.
_BLOW_UP = 1e6
_STEPS_PER_FLUSH = 64
_SHORT_RUN = 2000  # In steps.
IDLE: "Pool[Epochs]" = Pool()
_SPENT_SCHEDULE = (
    "the rate was 0 for a whole epoch: a schedule counts from the run's first epoch; "
    "pass a Result's .params to start it afresh"
)


class DivergenceError(FloatingPointError):
    """An epoch's loss was not finite, or a million times both 1 and its starting value.

    Its attribute `result` has the epochs before that one. Where a stack's members have their own
    hyperparameters, it is raised only once all have diverged.

    Examples:
        >>> objective = nn.Objective(nn.MLP((1, 1)), [[0.0], [1.0]], [1.0, 3.0])
        >>> try:
        ...     nn.train(objective, [0.0, 0.0], nn.SGD(10.0), epochs=50)
        ... except nn.DivergenceError as error:
        ...     print(error.result.iterations)
        3
    """


def _flush(xp: Namespace, array: Array, threshold: float) -> tuple[Array]:
    array *= xp.astype(xp.abs(array) > threshold, array.dtype)
    return (array,)


class Epochs:
    """With a `key`, it waits in `IDLE` after a short run, and `restart` begins another."""

    def __init__(
        self,
        recipe: Recipe,
        has_callback: bool,
        objective: Objective,
        device: Device,
        start: Result,
        trainable: Trainable,
        key: Hashable = None,
    ) -> None:
        self.device, self.trainable, self._key = device, trainable, key
        self._last_moments: Tree | None = None
        self.stack, self.has_callback = tuple(start.params.shape[:-1]), has_callback
        if isinstance(recipe.dropout, tuple):
            require_members("dropout", len(recipe.dropout), self.stack)
        saved = self._take_on(recipe, objective, start)
        self._prepare(saved, start.iterations)

        if "attributes" in saved and saved["attributes"] != self.step.updater.attributes:
            expected = "the attributes that its steps had changed, which a run does not keep"
            raise unexpected(self.name, expected, "others; keep them in the state from `init`")

        # In a search over hyperparameters, a member that diverges stays at its last stable state.
        is_own = (isinstance(each, tuple) for each in (recipe.dropout, objective.l2))
        self.is_search = self.step.updater.is_search or any(is_own)
        self.stable, self.diverged = {}, np.zeros(self.stack, bool)
        if self.is_search:
            self.stable, self._key = self.step.saved(), None
            self.diverged |= start.iterations > 0 and np.isinf(start.history["loss"][-1])

    @classmethod
    def begin(
        cls,
        recipe: Recipe,
        has_callback: bool,
        objective: Objective,
        device: Device,
        start: Result,
        trainable: Trainable,
    ) -> "Epochs":
        """An idle one if it has the right recordings, or else a new one."""
        may_reuse = device.on_host and not has_callback and trainable.digest is None
        key = key_of(objective, recipe, device, start.params.shape) if may_reuse else None
        if (idle := IDLE.take(key)) and idle.restart(recipe, objective, start):
            return idle
        return cls(recipe, has_callback, objective, device, start, trainable, key)

    def restart(self, recipe: Recipe, objective: Objective, start: Result) -> bool:
        """Begin another run of the same key, unless its optimizer takes other scalars."""
        before, count = self.recipe, self.count
        is_same = recipe.optimizer == before.optimizer and recipe.average == before.average
        if not (is_same or self.step.updater.adopts(recipe.optimizer)):
            return False
        saved = self._take_on(recipe, objective, start)
        # `train` copies a user's dicts, so this very one comes only from `train_one_epoch`.
        self.step.restart(objective.data, saved, saved.get("moments", {}) is self._last_moments)
        if not is_same or self.count != count or self.rates.schedules:
            self._start_rates(start.iterations)
        return True

    def _take_on(self, recipe: Recipe, objective: Objective, start: Result) -> Tree:
        """Set all that belongs to one run, and give the state that its steps start from."""
        self.recipe, self.objective = recipe, objective
        self.evaluator = Evaluator(objective, self.device, self.stack)
        self.batches = Batches(objective.data, objective.comm, recipe.batch_size)
        self.name, self.ceiling = type(recipe.optimizer).__name__, _BLOW_UP
        saved = resumed_state(start, self.name)
        self.initial = self.trainable.with_frozen(saved.get("params", start.params), start.params)
        self.count: int = saved.get("steps", 0)
        self._first_count = self.count
        if not isinstance(saved.get("moments", {}), dict):
            raise unexpected("state['moments']", "a dict", type(saved["moments"]).__name__)
        self._validator: Validator | None = None
        self._next_spans: Iterator[Span] | None = None
        return saved | {"params": self.initial}

    def _prepare(self, state: Tree, done: int) -> None:
        """Choose the engine, and make the step's buffers there."""
        recipe, objective = self.recipe, self.objective
        device, batches = self.device, self.batches

        own = objective.gradient_function is not backpropagation
        why = "the objective has its own gradient function"
        engine = eager_engine(device, why) if own else fastest_engine(device)
        # An objective's own gradient has the penalty in it.
        terms = objective.replace(l2=0.0) if own else objective
        self.step = Step(terms, recipe, batches, state, engine, self.trainable, bool(self._key))
        self.stepping = (OwnGradient if own else Backpropagating)(self.step, objective)
        self._start_rates(done)

    def _start_rates(self, done: int) -> None:
        # A GPU gets the scalars of whole epochs in one copy.
        step, steps = self.step, self.batches.steps
        block = max(step.feed.depth, step.work.engine.block_steps)
        epochs = max(1, block // (steps * math.prod(step.updater.members)))
        window = block if self.device.on_host else epochs * steps
        self.rates = Rates(step.updater, self.recipe.average, steps, window)
        step.scalars.start(self.device, self.rates.scalars(done, self.count))

    def validator(self, validation: Objective) -> Validate:
        self._validator = Validator(validation, self.stack, self.device)
        return self._validate

    def _validate(self, params: Array) -> Array:
        assert self._validator
        if self._is_stale(self._validator.work):
            self.validator(self._validator.objective)
        return self._validator(params)

    def _is_stale(self, work: Workspace) -> bool:
        """Whether the callback may have changed what a user's function reads."""
        return self.has_callback and work.is_stale()

    def _require_unchanged(self) -> None:
        """A stream or a schedule of the user's may change it too, but within an epoch."""
        is_built_in = all(isinstance(s, CosineDecay | StepDecay) for s in self.rates.schedules)
        runs_users_code = not is_built_in or isinstance(self.objective.data, StreamData)
        if runs_users_code and self.step.work.is_stale():
            expected = "functions that stay the same within an epoch, whose steps are recorded"
            raise unexpected(
                "your activation, cost, layer or optimizer",
                expected,
                "a change; make it in the callback",
            )

    def _seed(self, done: int) -> list[int]:
        """From the epoch's number alone, so that a resumed run needs no generator's state."""
        return [self.recipe.seed, done, self.objective.comm.rank]

    def _spans(self, done: int) -> Iterator[Span]:
        return self.batches.spans(self.device, self._seed(done) if self.recipe.shuffle else None)

    def iterate(self, done: int, report: Callable[[float], None]) -> Iteration:
        if self._is_stale(self.step.work):
            self._prepare(self.step.saved(), done)
        elif self.has_callback and not self.recipe.optimizer._elementwise():
            self._start_rates(done)  # The callback may have assigned to its rate.
        recipe, device, step, comm = self.recipe, self.device, self.step, self.objective.comm
        steps, first_count = self.batches.steps, self.count
        if recipe.dropout:
            rng = np.random.default_rng([*self._seed(done), 2])
            step.keys.start(device, map(random_odd, repeat(rng), repeat((self.rates.window,))))

        for span in self._next_spans or self._spans(done):
            for block in span.cut(min(step.feed.depth, step.work.engine.block_steps)):
                step.scalars.load(block.steps)
                self.stepping.run(block)
                self.count += block.steps
                if self.count % _STEPS_PER_FLUSH < block.steps:
                    self._flush_subnormals()
                report((self.count - first_count) / steps)

        self._require_unchanged()
        saved = step.saved()
        if not device.on_host:  # The host draws the next order while the GPU is still at work.
            self._next_spans = self._spans(done + 1)
            if not self.rates.schedules:  # A callback may yet change those.
                step.scalars.ready()
        loss, size = self._loss_and_size(saved)
        if self.rates.schedules:
            comm.agree({"the schedule's rates": self.rates.epoch_sum})
            if done and not self.rates.epoch_sum:  # A warm-up starts at 0.
                warnings.warn(_SPENT_SCHEDULE, stacklevel=5)
        if self.is_search or not (size.max() if self.stack else size) <= self.ceiling:
            saved, loss = self._without_divergence(saved, loss, size, done)
        for name in saved.keys() - {"moments"}:
            saved[name] = self.trainable.with_frozen(saved[name], self.initial)
        state = {"method": self.name, "steps": self.count} | saved
        if step.updater.changes_itself:
            state["attributes"] = step.updater.attributes
        return Iteration(saved.get("average", saved["params"]), loss, state)

    def _loss_and_size(self, saved: Tree) -> tuple[Array, Array]:
        """Each member's loss, and its size, which is NaN unless its state is finite. One wait."""
        device, (factor, pairs) = self.device, self.evaluator.penalty_terms(saved["params"])
        arrays, shape = [saved["params"], *saved["moments"].values()], (*self.stack, -1)
        rows = [a if a.ndim == len(shape) else device.xp.reshape(a, shape) for a in arrays]
        cost, *found = self.step.accumulator.take(pairs, rows)
        loss = self.objective.comm.sum(HOST, cost)[0] / self.objective.data.whole.rows
        loss = loss + factor * found.pop(0) if pairs else loss
        return loss, abs(loss) + sum(0 * peak for peak in found)

    def finish(self, result: Result) -> Result:
        engine = self.step.work.engine
        if self._key and engine.key and 0 < self.count - self._first_count <= _SHORT_RUN:
            # The user's arrays must not be kept alive.
            del self.objective, self.evaluator, self.batches, self.initial, self._validator
            self.step.feed.release()
            self._last_moments = result.state["moments"]
            IDLE.put(self._key, self, engine.allocated)
        return replace(result, engine=engine.name)

    def _flush_subnormals(self) -> None:
        """Zero what is about to decay into subnormal numbers, on which CPUs are far slower."""
        work, state, moments = self.step.work, self.step.state, self.step.updater.moments
        if work.engine.slow_subnormals:
            flush, threshold = work.fuse(_flush), self.device.tiny**0.8
            (state.params,) = flush(state.params, threshold)
            for name, moment in moments.items():
                (moments[name],) = flush(moment, threshold)

    def _without_divergence(
        self, saved: Tree, loss: Array, size: Array, done: int
    ) -> tuple[Tree, Array]:
        """The epoch's state and loss. In a search, members that diverged are rolled back."""
        diverged = self.diverged | self._has_diverged(size)
        if diverged.all() or (diverged.any() and not self.is_search):
            steps = self.batches.steps
            worst, rate = np.abs(loss).max(), self.rates.at(done, range(steps - 1, steps)).min()
            raise DivergenceError(
                f"training diverged in epoch {done + 1}, with a loss of {worst:.3g} at a rate of "
                f"{rate:.3g}. Lower the rate, scale x and y to about unit size, or set clip_norm"
            )
        if new := np.flatnonzero(diverged & ~self.diverged).tolist():
            message = f"members {new} diverged in epoch {done + 1}, and keep their earlier weights"
            warnings.warn(message, RuntimeWarning, stacklevel=6)
        if diverged.any():
            saved = self._rolled_back(saved, self.stable, diverged)
            loss = np.where(diverged, np.inf, loss)
            self.step.load(saved)
        self.diverged, self.stable = diverged, dict(saved) if self.is_search else {}
        return saved, loss

    def _has_diverged(self, size: Array) -> Array:
        """For each member."""
        if np.any(np.isfinite(size) & (size > self.ceiling) & ~self.diverged):
            initial = np.abs(HOST.floats(self.evaluator.value(self.initial))).max()
            self.ceiling = _BLOW_UP * max(1.0, float(initial))
        return ~(np.isfinite(size) & (size <= self.ceiling))

    def _rolled_back(self, new: Any, old: Any, members: Array) -> Any:
        if isinstance(new, dict):
            return {key: self._rolled_back(new[key], old[key], members) for key in new}
        where = self.device.move(members.reshape(-1, *[1] * (new.ndim - 1)))
        return self.device.xp.where(where, old, new)
