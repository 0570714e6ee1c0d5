"""How much a fitted model changes with each column, which its uncertainty allows for."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from ...activations import SOFTMAX
from ...backend import Array, NoBuffers, to_numpy
from ...outputs import outputs
from ..encoders.inputs import Block, Inputs
from ..parsing.schema import Table
from ..predictor import Predictor
from ..sampling import sample_of
from ..targets import Targets

_MAX_COLUMNS, _PROBES = 192, 48
_UNKNOWN_PROBES, _ROWS_COUNTED = 128, 2000
_ROWS_TO_LEARN_FROM = 40


def curvature(model: Predictor, inputs: Inputs, rows: Array) -> Array:
    """For each number and output, the variance along it that the linear skip leaves."""
    device, scaling, rng = inputs.device, model.encoding.scaling, np.random.default_rng(0)
    if not 0 < len(scaling.centre) <= _MAX_COLUMNS:
        return np.zeros((0, model.result.net.n_outputs))
    rows = rows[:: -(-len(rows) // _PROBES)]
    with device.active():
        block = inputs.block(rows)
        anywhere = (
            block.with_number(i, device.floats(rng.uniform(low, high, len(rows))))
            for i, (low, high) in enumerate(zip(scaling.low, scaling.high, strict=True))
        )
        return _square_changes(model, block, anywhere, without_skip=True) / 2


def unknown_variance(model: Predictor, inputs: Inputs, targets: Targets) -> Array:
    """For each column of `model.unknown` and each output, the mean square change that it makes.

    For a new level, that is the variance between levels. It fades as training had more such rows,
    since the errors on those then show it.
    """
    encoding, rows, numbers = model.encoding, targets.used, len(model.encoding.scaling.centre)
    # A classifier's probabilities for missing numbers were no better for it.
    probed = numbers * (numbers <= _MAX_COLUMNS and targets.cost is not None)
    counted = sample_of(rows, _ROWS_COUNTED)
    has_log_link = getattr(model.head, "has_log_link", False)
    levels = [(i, each) for i, level in enumerate(model.missing_levels) for each in (level, -1)]
    if not probed + len(levels) or len(levels) > 2 * _MAX_COLUMNS:
        return None
    with inputs.device.active():
        block = inputs.block(sample_of(rows, _UNKNOWN_PROBES))
        changed = chain(
            (block.with_number(i, None) for i in range(probed)),
            (block.with_level(*level) for level in levels),
        )
        found = (_log_variances if has_log_link else _square_changes)(model, block, changed)
        found = np.pad(found, [(numbers - probed, 0), (0, 0)])
        block = inputs.block(counted)
        unknown = to_numpy(model.unknown(block)).astype(float).T
        counts, shown = unknown.sum(axis=1, keepdims=True), 0.0
        if model.result.posterior and targets.cost:  # It has one level of noise for all rows.
            squares = (_predicted(model, block) - targets.matrix(counted)) ** 2
            shown = np.maximum(unknown @ (squares - squares.mean(axis=0)), 0) / counts.clip(1)
    fading = 1 / (1 + (counts * len(rows) / len(counted) / _ROWS_TO_LEARN_FROM) ** 2)
    for i, terms in enumerate(inputs.table.terms):
        if encoding.target.widths[i]:  # The row of a level that occurs once was held out as new.
            once = np.count_nonzero(np.bincount(terms.take(rows).indices) == 1)
            fading[numbers + 2 * i + 1] *= max(1 - once / len(rows), 0)
    found = fading * found + (1 - fading) * shown
    return found.mean(axis=1, keepdims=True) if model.result.net.output is SOFTMAX else found


def collision_variance(new: Predictor, known: Predictor, table: Table, rows: Array) -> Array:
    """What it adds to take a new group for a known one: twice the variance between groups."""
    rows = sample_of(rows, _ROWS_COUNTED)
    with table.device.active():
        means = [
            _predicted(m, Inputs(m.encoding, table, "float64").block(rows)) for m in (new, known)
        ]
    squares = np.mean((means[0] - means[1]) ** 2, axis=0)
    return 2 * (squares.mean(keepdims=True) if new.result.net.output is SOFTMAX else squares)


def _predicted(
    model: Predictor, block: Block, without_skip: bool = False, of_logits: bool = False
) -> Array:
    forward = model.forward(block, block.device.floats(model.result.params))
    found = forward.logits if of_logits else model.members(block, forward)
    if model.line and without_skip:
        work = NoBuffers(block.device, (), 0)  # `found` lies in the buffers of the other.
        found = found - outputs(work, model.result.net.output, model.line(block))
    mean = to_numpy(found.mean(axis=0)).astype(float)
    return mean - mean.mean(axis=1, keepdims=True) * (model.result.net.output is SOFTMAX)


def _square_changes(model: Predictor, block: Block, changed: Iterable[Block], **how: bool) -> Array:
    """The predictions' mean square change from `block` to each of `changed`."""
    usual = _predicted(model, block, **how)
    return np.array([np.mean((_predicted(model, each, **how) - usual) ** 2, 0) for each in changed])


def _log_variances(model: Predictor, block: Block, changed: Iterable[Block]) -> Array:
    """Those of log-normal factors with the changes' moments. Near-zeros would swamp the logs'."""
    usual = _predicted(model, block, of_logits=True)
    ratios = np.exp([(usual - _predicted(model, e, of_logits=True)).clip(-99, 99) for e in changed])
    return np.log(np.mean(ratios**2, axis=1) / np.mean(ratios, axis=1) ** 2).clip(0)
