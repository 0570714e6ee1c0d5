"""The training step: one function over fixed buffers.

It allocates nothing and takes no Python value that changes: its rows, its rate and its dropout key
are read from tables, by a counter. So an engine can record it once and replay it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..backend import Array, Engine, Namespace, Workspace
from ..data import Data
from ..dropout import Dropout, random_odd, threshold_and_scale
from ..objective import BatchLoss, Objective
from .batches import Batches
from .feed import Feed, LossAccumulator, Series, add_to
from .optimizers import Optimizer
from .states import Tree
from .trainable import Trainable
from .updater import Updater, column


@dataclass(frozen=True)
class Recipe:
    """The settings of `train` that shape its steps."""

    optimizer: Optimizer
    batch_size: int | None
    shuffle: bool
    seed: int
    dropout: float | tuple[float, ...]
    clip_norm: float | None
    average: float


@dataclass
class State:
    """What a step changes besides the optimizer's state. All are shaped like the parameters."""

    params: Array
    average: Array  # None without a moving average.
    gradient: Array = None


class MicroBatch(NamedTuple):
    """The rows of one pass: usually a whole batch, or else a chunk of a large one."""

    rows: int
    divisor: float  # Of the batch's summed cost.
    is_weighted: bool
    is_first: bool = True


def _add_scaled(xp: Namespace, total: Array, vector: Array, factor: Array) -> tuple[Array]:
    total += factor * vector
    return (total,)


def _blend(xp: Namespace, mean: Array, params: Array, share: Array) -> tuple[Array]:
    change = params - mean
    change *= share
    mean += change
    return (mean,)


class Step:
    """A step's buffers on `engine`, which runs it. `start` is a tree like that of `saved`."""

    def __init__(
        self,
        objective: Objective,
        recipe: Recipe,
        batches: Batches,
        start: Tree,
        engine: Engine,
        trainable: Trainable,
        is_reusable: bool = False,
    ) -> None:
        net, params = objective.net, start["params"]
        stack = tuple(params.shape[:-1])
        self.recipe, self.decay = recipe, objective.decay(engine.constant)
        self._loss = BatchLoss(net, objective.loss)
        rows = min(batches.largest, objective.chunk_rows(engine.device, stack))
        self.work = Workspace(engine.device, stack, rows, engine)

        moments = start.get("moments", {})
        self.updater = Updater(
            self.work, net, recipe.clip_norm, trainable, recipe.optimizer, params, moments
        )
        self.feed = Feed(engine, objective.data, net.ends, rows, batches.steps, is_reusable)
        row = *self.updater.members, self.updater.width + 1
        self.scalars = Series(engine, (self.feed.depth, *row))
        self.keys = Series(engine, (self.feed.depth,), "int32")
        self.accumulator = LossAccumulator(self.work, objective)
        self.seeds = {}
        if recipe.dropout:
            self.dropping = tuple(map(engine.constant, threshold_and_scale(recipe.dropout)))
            rng = np.random.default_rng([recipe.seed, 0, objective.comm.rank, 1])
            for layer in (each for each in net.leaves if each.has_dropout):
                seeds = random_odd(rng, (*stack, rows, layer.fan_out))
                self.seeds[layer.start] = engine.constant(seeds)

        self.state = State(
            engine.copy(params),
            engine.copy(start.get("average", params)) if recipe.average else None,
            self.work.per_member("gradient", net.n_params),
        )

    def saved(self) -> Tree:
        """A copy of all that steps change."""
        state, copy = self.state, partial(self.work.device.floats, copy=True)
        average = {} if state.average is None else {"average": copy(state.average)}
        return {"params": copy(state.params), "moments": self.updater.saved()} | average

    def load(self, saved: Tree, has_moments: bool = False) -> None:
        """`has_moments` says that the buffers hold those of `saved` already."""
        state, device = self.state, self.work.device
        own = partial(device.floats, copy=not device.in_place)
        if not has_moments:
            self.updater.load(saved.get("moments", {}))
        state.params = device.assign(state.params, own(saved["params"]))
        if state.average is not None:
            state.average = device.assign(state.average, own(saved.get("average", saved["params"])))

    def restart(self, data: Data, start: Tree, has_moments: bool) -> None:
        """Begin another run, for which the same buffers and recordings would have been made."""
        self.feed.restart(data)
        self.load(start, has_moments)

    def __call__(self, micro: MicroBatch, work: Workspace, counter: Any) -> None:
        self.backpropagate(micro, work, counter)
        self.update(counter)

    def backpropagate(self, micro: MicroBatch, work: Workspace, counter: Any) -> None:
        """Add the micro-batch's costs to the accumulator, and its gradient to that of the batch."""
        state, dropout = self.state, None
        batch = self.feed.batch(work, counter, micro.is_weighted)
        if self.recipe.dropout:
            key = work.engine.entry(self.keys.table, counter)
            dropout = Dropout(self.seeds, key, *self.dropping)

        count = partial(self.accumulator.add, work)
        out = work.per_member("gradient" if micro.is_first else "part", state.params.shape[-1])
        found = self._loss.gradient(
            work, state.params, batch, count, 1 / micro.divisor, out, dropout
        )
        state.gradient = found if micro.is_first else add_to(work, state.gradient, found)

    def update(self, counter: Any) -> None:
        """Move the parameters by the batch's gradient."""
        work, state, gradient = self.work, self.state, self.state.gradient
        row = work.engine.entry(self.scalars.table, counter)
        if self.decay is not None:
            (gradient,) = work.fuse(_add_scaled)(gradient, state.params, self.decay)
        state.params = self.updater(state.params, gradient, row)
        if state.average is not None:
            share = column(row, self.updater.width)
            (state.average,) = work.fuse(_blend)(state.average, state.params, share)
