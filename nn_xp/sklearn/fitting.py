"""A fit from start to end: it takes a predictor, blank or fitted, and returns another."""

import math
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..backend import Array, to_numpy
from ..checks import unexpected
from ..costs import cost_for
from ..objective import Objective
from ..result import Result
from ..tabular.encoding import Encoding, Role, fit_encoding
from ..tabular.inputs import Inputs
from ..tabular.parsing.schema import Schema, Table
from ..tabular.predictor import Predictor
from . import bayesian, effects, full_batch, line, minibatch, recipe
from .folds import Folds, row_keys, split
from .goal import Goal
from .held_out import Held, blended, share_of_line
from .objectives import Objectives
from .settings import FULL_BATCH, Settings

P = TypeVar("P", bound=Predictor)
_MOSTLY_LINE = 0.85


class Examples(NamedTuple):
    """A table with its targets."""

    table: Table
    goal: Goal


def blank(
    settings: Settings, schema: Schema, data: Examples, seed: int, is_stream: bool
) -> tuple[Schema, Encoding, None, Result, int]:
    """The first fields of a predictor that has learnt nothing from the targets but their mean."""
    (table, goal), kind = data, recipe.encoding_kind(settings)
    used, width = goal.used, min(goal.outputs, effects.MAX_OUTPUTS)
    encoding = fit_encoding(schema, table, used, kind, width, is_stream)
    if not len(encoding.roles):
        names = ", ".join(map(schema.name, range(schema.width)))
        raise unexpected("X", "a column to learn from", f"values that hardly repeat, in {names}")
    net = recipe.network(settings, len(used), encoding, goal.outputs, goal.output)
    fills_gpu = not is_stream and recipe.fills_a_gpu(settings, table)
    members = recipe.members(settings, net, encoding, goal, fills_gpu)
    bias = 0.0 if line.suits(encoding, goal, members) or is_stream else goal.constant(used)
    params = recipe.initial_params(settings, net, encoding, members, bias, seed)
    return schema, encoding, None, Result(net, params), seed


class _Job(NamedTuple):
    """What stays the same while the networks are trained, which may be twice."""

    settings: Settings
    inputs: Inputs
    goal: Goal
    folds: Folds | None
    given: Examples | None
    is_warm: bool


def fit(
    settings: Settings, model: P, data: Examples, given: Examples | None, is_warm: bool
) -> tuple[P, Held | None]:
    """`given` is the user's validation set."""
    (table, goal), members, used = data, len(model.result.params), data.goal.used
    if not given and settings.n_iter_no_change and not recipe.holds_out(settings, math.inf):
        patience = settings.n_iter_no_change
        raise unexpected("n_iter_no_change", "None without early stopping", patience)
    keys, folds = np.zeros(table.length), None
    keys[used] = row_keys(Inputs(model.encoding, table, "float64"), goal.y, used, model.seed)
    if not given and recipe.holds_out(settings, len(used)):
        folds = split(used, keys[used], goal.labels, members, settings.validation_fraction)
    train = folds.train if folds else [used]

    # The noise of minibatches is far above float32's rounding.
    precision = table.origin.precision if settings.solver in FULL_BATCH else "float32"
    precision = "float64" if settings.solver == "bayesian" else precision
    inputs, own = Inputs(model.encoding, table, precision), None
    # A warm start on far fewer rows would trade good effects for poor ones.
    if Role.EFFECT in model.encoding.roles and 2 * len(used) >= model.encoding.effect_rows:
        tables, own = effects.fit_effects(inputs, goal, train, keys)
        encoding = replace(model.encoding, effects=tables, effect_rows=len(used))
        model = replace(model, encoding=encoding)
        inputs = Inputs(model.encoding, table, precision, own)
    if settings.solver == "bayesian" and goal.cost == "squared_error" and not folds:
        goal = bayesian.without_copies(goal, inputs)
    # The linear models are fitted on the host, so they read the table where it was given.
    sent = _placed_table(settings, model, table)
    placed = inputs if sent is table else Inputs(model.encoding, sent, precision, own)
    job = _Job(settings, placed, goal, folds, given, is_warm)
    if is_warm or not line.suits(model.encoding, goal, members):
        return _with_networks(model, job)

    straight, whole = line.fit_lines(inputs, goal, train, model.is_trend, recipe.l2(settings))
    fitted, held = _with_networks(replace(model, line=straight), job)
    if held is None:
        return fitted, None
    if (share := share_of_line(fitted, whole, held)) < _MOSTLY_LINE:
        return blended(fitted, whole, share), held
    # The networks could not match the line. Beside it, they may yet add to it.
    return _with_networks(replace(model, line=whole), job)


def _with_networks(model: P, job: _Job) -> tuple[P, Held | None]:
    (objective, validation, held), settings = _objectives(model, job), job.settings
    if validation:
        cost = cost_for(objective.net.output, job.goal.validation_cost)
        validation = validation.replace(cost=cost)
    run = objective, _placed(objective, model.result.params), validation, job.is_warm
    common: dict[str, Any] = {
        "patience": settings.n_iter_no_change if validation else None,
        "seed": model.seed + model.result.iterations,
        "progress": bool(settings.verbose),
    }
    if settings.solver in FULL_BATCH:
        result = full_batch.fit(settings, *run, **common)
    else:
        fills_gpu = recipe.fills_a_gpu(settings, job.inputs.table)
        result = minibatch.fit(settings, model.encoding, *run, fills_gpu, **common)
    result = replace(result, history=_joined(model.result, result), state={})
    return replace(model, result=result.moved(to_numpy)), held


def _objectives(model: Predictor, job: _Job) -> tuple[Objective, Objective | None, Held | None]:
    """Those to train on and to validate on, and the rows of the second."""
    settings, inputs, goal, folds, given, _ = job
    objectives = Objectives(settings, model, inputs, goal)
    if folds:
        held = Held(inputs, goal, folds.held)
        return objectives.over(folds.train), objectives.over(folds.held), held
    if not given:
        return objectives.over_all(), None, None
    theirs = Inputs(model.encoding, _placed_table(settings, model, given.table), inputs.precision)
    # Each row counts once, by the members in turn.
    used, members = given.goal.used, len(model.result.params)
    held = Held(theirs, given.goal, np.resize(used, (members, -(-len(used) // members))))
    return objectives.over_all(), Objectives(settings, model, theirs, given.goal).over_all(), held


def _placed_table(settings: Settings, model: Predictor, table: Table) -> Table:
    is_sent = model.is_worth_sending(table)
    return model.sent(table, settings._device_for(table)) if is_sent else table


def _placed(objective: Objective, params: Array) -> Array:
    return objective.device.at(objective.data.precision or "float64").floats(params)


def fit_one_epoch(settings: Settings, model: P, data: Examples) -> P:
    inputs = Inputs(model.encoding, _placed_table(settings, model, data.table), "float32")
    objective = Objectives(settings, model, inputs, data.goal).over_all()
    start = replace(model.result, params=_placed(objective, model.result.params))
    options = {"seed": model.seed, "progress": bool(settings.verbose)}
    result = minibatch.fit_one_epoch(settings, objective, start, **options)
    return replace(model, result=result.moved(to_numpy))


def _joined(earlier: Result, later: Result) -> dict[str, Array]:
    """Both histories, with NaN for a curve where a run did not have it."""
    members = len(later.params)

    def curve(run: Result, name: str) -> Array:
        blank = np.full((run.iterations, members), np.nan)
        return run.history.get(name, blank).reshape(-1, members)

    names = earlier.history | later.history
    return {name: np.concat([curve(earlier, name), curve(later, name)]) for name in names}
