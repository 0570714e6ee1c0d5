"""A Bayesian regression from top to bottom: screen the rows, then weigh a process and a network."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...backend import HOST, Array, to_numpy
from ...checks import warn
from ...fitting.solvers.base import Problem
from ...fitting.solvers.bayesian import BayesianFit
from ...fitting.trainable import Trainable
from ...objective import Objective
from ...result import Result, Stop
from ..deadline import Deadline
from ..recipes.settings import chosen
from ..training import Job
from ..values import ValuePredictor
from .network import as_network
from .search import Rows, inliers, require_consistent, resumed, searched

# For each output, a process holds `inputs * rows**2` entries, and a step takes `rows**3` more.
_MOST_ROWS, _MOST_INPUTS, _MOST_OUTPUTS, _MOST_ENTRIES, _STEPS = 1000, 64, 16, 2**24, 40
# Networks take ten times as long, so they are tried from so many rows, and must win by this margin.
_ROWS_FOR_A_TRIAL, _MARGIN = 100, 50.0
_FIRST_NOISE, _HOPE = 0.01, 3.0  # A trial ends if so many rounds like its last would not win.
_GROWTH = 1.25  # A warm start searches afresh once the rows have changed by this factor.


def with_evidence(
    model: ValuePredictor,
    job: Job,
    deadline: Deadline,
    earlier: Result | None,
    trained: Callable[[Job], ValuePredictor],
) -> ValuePredictor:
    """`trained` fits the model's networks. `earlier` is a warm start's Gaussian process."""
    settings, inputs, targets, used = job.settings, job.inputs, job.targets, job.targets.used
    if inputs.shape[1] > _MOST_INPUTS or targets.outputs > _MOST_OUTPUTS or len(used) < 2:
        return replace(trained(job), outliers=used[:0])
    with inputs.device.active():
        block = inputs.block(used)
        x, lack_cells = to_numpy(block.matrix()), to_numpy(model.unknown(block)).any(axis=1)
    rows = Rows(used, x, targets.y[used], targets.weights_of(used), lack_cells, job.noises)
    require_consistent(rows)
    wants_network = settings.hidden_layer_sizes is not None or settings.activation is not None
    wants_network |= bool(job.is_warm or job.held) or model.encoding.kind == "robust"
    with HOST.active():
        if wants_network or len(used) > _MOST_ROWS or x.size * rows.y.size > _MOST_ENTRIES:
            result, kept = None, inliers(rows, _STEPS, deadline)
        else:
            result, kept = _process(model.result, rows, job, earlier, deadline)
    if len(outliers := np.setdiff1d(used, kept)):
        _warn_of(outliers, model.head.centre + model.head.scale * targets.y[outliers])
        weights = targets.weights_of(np.arange(len(targets.y)))
        weights[outliers] = 0
        job = job._replace(targets=targets._replace(weights=weights))
    return replace(replace(model, result=result) if result else trained(job), outliers=outliers)


def _process(
    untrained: Result, rows: Rows, job: Job, earlier: Result | None, deadline: Deadline
) -> tuple[Result | None, Array]:
    """The fitted process unless a network wins, and the places of the rows that it kept."""
    steps, count, found = chosen(job.settings.max_iter, _STEPS), len(rows.x), None
    if earlier and 1 / _GROWTH < count / earlier.state["searched_rows"] < _GROWTH:
        found = resumed(rows, earlier.state["hyperparameters"], steps)
    state = earlier.state if earlier and found else {"searched_rows": count}
    fitted = found or searched(rows, steps, deadline)
    result = as_network(fitted, len(untrained.params), job.settings.n_networks is None)
    result = replace(result, state=state | result.state)
    is_tried = not found and count >= _ROWS_FOR_A_TRIAL and deadline.left > 0
    if is_tried and _network_wins(untrained, fitted.rows, result, deadline):
        return None, fitted.rows.places
    return replace(result, stopped=Stop.TIME) if deadline.left < 0 else result, fitted.rows.places


def _network_wins(untrained: Result, rows: Rows, process: Result, deadline: Deadline) -> bool:
    """Whether one network's evidence passes the process's, before it runs out of hope."""
    assert process.posterior
    net, goal = untrained.net, process.posterior.log_evidence.max() + _MARGIN
    objective = Objective(net, rows.x, rows.y, l2=_FIRST_NOISE, sample_weight=rows.weights)
    problem = Problem(objective, HOST, Trainable(HOST, None, net.n_params), untrained.params[0])
    fit, rounds, best = BayesianFit(objective, problem, {}, 0.0, rows.noises), 0, -np.inf
    while not fit.step() and deadline.left > 0:
        if fit.state.best and fit.state.rounds > rounds:
            rounds, before, best = fit.state.rounds, best, fit.state.best.evidence
            # It gains only on what is not noise, so that sets the hope after its first round.
            gain = best - before if rounds > 1 else process.posterior.effective_parameters.max()
            if not best <= goal <= best + _HOPE * gain:
                break
    return bool(best > goal)


def _warn_of(rows: Array, y: Array) -> None:
    values = (" ".join(f"{value:g}" for value in own) for own in y)
    found = ", ".join(f"{own} in row {i}" for i, own in zip(rows[:10], values, strict=False))
    warn(
        f"y: {len(rows)} target(s) lie far from what the other rows show, and were left out as "
        f"outliers: {found}. outliers_ lists them. If the targets are exact, pass noise=0"
    )
