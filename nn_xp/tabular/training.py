"""Train a predictor's networks on encoded rows, and validate them on others."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..backend import HOST, Array, NoBuffers, is_array, to_numpy
from ..costs import cost_for
from ..data import ArrayData
from ..losses import Loss
from ..objective import Objective
from ..result import Result, Stop
from .deadline import NEVER, Deadline
from .encoders.inputs import Block, Inputs
from .forward import Forward
from .linear_skip import LinearSkip
from .predictor import Predictor
from .recipes import RECIPES
from .recipes.recipe import LARGE, Recipe, Run
from .recipes.settings import Settings, chosen
from .sampling import blocks_of
from .targets import Targets

P = TypeVar("P", bound=Predictor)
# Encoded inputs up to this many entries are kept, as are more where a GPU has room for them.
# The others are encoded again in each epoch.
_CACHED_ENTRIES = 2**26
_MAX_ROWS, _MAX_CELLS, _ROW_CELLS = 24_000, 2**23, 1024
_TRIAL_ROWS, _LEAST_EPOCHS = 4096, 2  # Under a time limit.
_SHARES = np.linspace(0, 1, 11)


class ValidationRows(NamedTuple):
    """Rows that were not trained on: `(folds, count)` of the table in `inputs`.

    A stack's members take the folds in turn, so there may be several to each.
    """

    inputs: Inputs
    targets: Targets
    rows: Array
    keys: Array  # For each row of the table, as in `folds.row_keys`.
    has_groups: bool  # Then a key is a group's.

    def sample(self) -> tuple[Array, Array]:
        """A bounded number of the rows, each once, and the fold of each."""
        width = int(self.inputs.encoding.is_plain.sum())
        most = min(_MAX_ROWS, max(2000, _MAX_CELLS // max(width, 1)))
        _, firsts = np.unique(self.rows, return_index=True)
        firsts = np.sort(firsts[:: -(-len(firsts) // most)])
        return self.rows.ravel()[firsts], firsts // self.rows.shape[1]

    def blocks(self) -> Iterator[tuple[slice, Block]]:
        """The sample in its order, each block with the members that held it out."""
        inputs, (rows, folds) = self.inputs, self.sample()
        for fold in np.unique(folds).tolist():
            own = rows[folds == fold] + fold % inputs.copies * inputs.table.length
            for some in blocks_of(own, _ROW_CELLS, inputs.block_cells):
                yield slice(fold, None, len(self.rows)), inputs.block(some)

    def gathered(self, logits_of: Callable[[Block, slice], Array]) -> Array:
        """For each row of the sample, the mean over the members that held it out."""
        with self.inputs.device.active():
            parts = [to_numpy(logits_of(block, own).mean(axis=0)) for own, block in self.blocks()]
        return np.concat(parts, dtype=float)

    def logits(self, model: Predictor) -> Array:
        """The out-of-fold logits of the sample."""
        (net, params), device = (model.result.net, model.result.params), self.inputs.device

        def logits_of(block: Block, own: slice) -> Array:
            offset = model.line(block, own) if model.line else None
            with_ones = block.with_ones()
            return Forward.of(device, net, device.floats(params[own]), with_ones, offset).logits

        return self.gathered(logits_of)

    def costs(self, candidates: Iterable[Array], loss: Loss) -> Array:
        """The weighted cost of each candidate's logits, in each row of the sample."""
        rows = self.sample()[0]
        y, work = self.targets.matrix(rows), NoBuffers(HOST, (), len(rows))
        with HOST.active():
            costs = [loss.costs(work, each.copy(), y, None).sum(axis=1) for each in candidates]
        return self.targets.weights_of(rows) * np.array(costs)


def with_offsets(objective: Objective, offsets: Array) -> Objective:
    data = copy.copy(objective.data)
    assert isinstance(data, ArrayData)
    data.offsets = offsets
    return objective.replace(data=data)


class Objectives:
    """A table's objective, over whichever rows are asked for."""

    def __init__(
        self, settings: Settings, model: Predictor, inputs: Inputs, targets: Targets
    ) -> None:
        recipe, net, copies = RECIPES[settings.solver], model.result.net, inputs.copies
        x: Any = inputs
        device, target = inputs.device, settings._device_for(inputs.table)
        is_kept, entries = not recipe.needs_dense_rows, math.prod(inputs.shape)
        if inputs.csr is None:
            is_small = entries <= _CACHED_ENTRIES and is_array(inputs.table.numbers)
            is_kept = is_small or target.has_room_for(entries * np.dtype(x.precision).itemsize)
        if is_kept:
            device, x = target, inputs.whole(target)

        y, weights = device.move(np.concat([targets.y] * copies)), targets.weights
        if weights is not None:
            # Only their proportions matter, but the evidence needs to know how much was counted.
            if not (recipe.uses_evidence and targets.cost == "poisson"):
                weights = weights / (weights.sum() / np.count_nonzero(weights) or 1)
            weights = device.move(np.tile(weights, copies))
        penalty = chosen(settings.alpha, recipe.l2), recipe.uses_evidence
        self._whole = Objective(net, x, y, targets.cost, *penalty, weights, device=settings.device)
        self._members, self._length = len(model.result.params), inputs.table.length
        self._firsts, self._differ = np.arange(copies)[:, None] * self._length, copies > 1
        if model.line:
            offsets = device.move(model.line.offsets(inputs))
            self._differ = len(offsets) > 1
            offsets = offsets.reshape(-1, offsets.shape[-1]) if len(offsets) == copies else offsets
            self._whole = with_offsets(self._whole, offsets)

    def over(self, rows: Array = None) -> Objective:
        """`rows` are `(members, count)`, or None for all."""
        if rows is None and self._differ:
            rows = np.tile(np.arange(self._length), (self._members, 1))
        return self._whole if rows is None else self._whole.subset(rows + self._firsts)


def placed(objective: Objective, params: Array) -> Array:
    return objective.device.at(objective.data.precision or "float64").floats(params)


class Job(NamedTuple):
    """What a stack trains on. `rows` are as in `Objectives.over`."""

    settings: Settings
    inputs: Inputs
    targets: Targets
    rows: Array
    held: ValidationRows | None
    is_warm: bool
    noises: Array = None  # Each output's deviation in scaled units, if it is known.


def with_networks(model: P, recipe: Recipe, job: Job, deadline: Deadline) -> P:
    """The same with its networks trained."""
    settings, inputs, targets, rows, held, is_warm, noises = job
    objectives, validation = Objectives(settings, model, inputs, targets), None
    if held and held.inputs is inputs:
        validation = objectives.over(held.rows)
    elif held:  # Every member sees all of the user's validation set.
        validation = Objectives(settings, model, held.inputs, held.targets).over()
    cost = cost_for(model.result.net.output, targets.validation_cost)
    validation = validation and validation.replace(cost=cost)
    options = {
        "patience": settings.n_iter_no_change if validation else None,
        "seed": model.seed + model.result.iterations,
        "progress": bool(settings.verbose),
    }
    objective, on_gpu = objectives.over(rows), settings._is_on_gpu(inputs.table)
    params = placed(objective, model.result.params)
    kept = model.result.state if model.result.posterior else {}
    run = Run(objective, params, validation, is_warm, on_gpu, deadline, options, noises, kept)
    if deadline.is_set and objective.data.count >= LARGE:
        # The clock is read between epochs, so a timed trial says how many rows those may have.
        rows = np.tile(targets.used, (len(params), 1)) if rows is None else rows
        trial = objectives.over(rows[:, :: rows.shape[1] // _TRIAL_ROWS])
        seconds = _seconds_per_row(model, recipe, settings, run._replace(objective=trial))
        count = int(max(deadline.left / (_LEAST_EPOCHS * seconds), _TRIAL_ROWS))
        if count < rows.shape[1]:
            some = np.sort(np.random.default_rng(0).permutation(rows.shape[1])[:count])
            run = run._replace(objective=objectives.over(rows[:, some]))
    result = recipe.train(settings, model.encoding, run)
    if run.objective is not objective:
        result = replace(result, stopped=Stop.TIME)
    state = result.state if result.posterior else {}
    result = replace(result, history=_joined(model.result, result), state=state)
    return replace(model, result=result.moved(to_numpy))


def _seconds_per_row(model: Predictor, recipe: Recipe, settings: Settings, run: Run) -> float:
    """In an epoch over the run's rows. The first of two may have to compile."""
    settings, options = copy.copy(settings), {"seed": 0, "progress": False}
    settings.max_iter, run = 1, run._replace(validation=None, deadline=NEVER, options=options)
    for _ in range(2):
        start = time.monotonic()
        recipe.train(settings, model.encoding, run)
    return (time.monotonic() - start) / run.objective.data.count


def _joined(earlier: Result, later: Result) -> dict[str, Array]:
    """Both histories, with NaN for a curve where a run did not have it."""
    members = len(later.params)

    def curve(run: Result, name: str) -> Array:
        blank = np.full((run.iterations, members), np.nan)
        return run.history.get(name, blank).reshape(-1, members)

    names = earlier.history | later.history
    return {name: np.concat([curve(earlier, name), curve(later, name)]) for name in names}


def share_of_linear(model: Predictor, whole: LinearSkip, held: ValidationRows) -> float:
    """The share of the `whole` linear model, in a mix with this one, that validates best."""
    mixed, linear = held.logits(model), held.gathered(whole)
    blends = (mixed + share * (linear - mixed) for share in _SHARES)
    best = float(_SHARES[np.argmin(held.costs(blends, held.targets.validation_loss).sum(axis=1))])
    # A small share may only smooth a single network's noise, which the mean of several lacks.
    return best**2 * (3 - 2 * best)


def blended(model: P, whole: LinearSkip, share: float) -> P:
    assert model.line
    net, params = model.result.net, model.result.params.copy()
    net.layers(params)[-1][...] *= 1 - share
    line = replace(whole, weights=(1 - share) * model.line.weights + share * whole.weights)
    return replace(model, line=line, result=replace(model.result, params=params))
