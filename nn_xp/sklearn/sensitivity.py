"""How much a fitted regressor changes along each column, which its intervals allow for."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from ..backend import Array, NoBuffers, to_numpy
from ..outputs import outputs
from ..tabular.inputs import Block, Inputs
from ..tabular.numbers import sample_of
from ..tabular.predictor import Predictor
from .goal import Goal

_MAX_COLUMNS, _PROBES = 192, 48
_GAP_PROBES, _ROWS_COUNTED = 128, 2000
_GAPS_TO_LEARN_FROM = 40


def curvature(model: Predictor, inputs: Inputs, rows: Array) -> Array:
    """For each number and output, the variance of what the networks add to the line along it."""
    home, scaling, rng = inputs.home, model.encoding.scaling, np.random.default_rng(0)
    if not 0 < len(scaling.centre) <= _MAX_COLUMNS:
        return np.zeros((0, model.result.net.n_outputs))
    rows = rows[:: -(-len(rows) // _PROBES)]
    with home.active():
        block = inputs.block(home.move(rows))
        anywhere = (
            inputs.with_number(block, i, home.floats(rng.uniform(low, high, len(rows))))
            for i, (low, high) in enumerate(zip(scaling.low, scaling.high, strict=True))
        )
        return _square_changes(model, inputs, block, anywhere, without_line=True) / 2


def gap_variance(model: Predictor, inputs: Inputs, goal: Goal) -> Array:
    """For each column of `model.unknown` and each output, the mean square change that it makes.

    It fades as training had more such rows, since the errors on those then show it.
    """
    home, encoding, rows = inputs.home, model.encoding, goal.used
    numbers = len(encoding.scaling.centre)
    if not 0 < numbers + len(encoding.flags) <= _MAX_COLUMNS:
        return None
    counted = sample_of(rows, _ROWS_COUNTED)
    with home.active():
        block = inputs.block(home.move(sample_of(rows, _GAP_PROBES)))
        flags = [
            (i, term) for i, gap in enumerate(model.schema.missing_terms) for term in (gap, -1)
        ]
        changed = chain(
            (inputs.with_gap(block, i) for i in range(numbers)),
            (inputs.with_flag(block, *flag) for flag in flags),
        )
        found = _square_changes(model, inputs, block, changed, without_line=False)
        block = inputs.block(home.move(counted))
        unknown = to_numpy(model.unknown(inputs, block)).astype(float).T
        counts, shown = unknown.sum(axis=1, keepdims=True), 0.0
        if model.result.posterior:  # It has one noise level, where a `Spread` learns theirs.
            params = home.floats(model.result.params)
            squares = (_predicted(model, inputs, block, params) - goal.matrix(counted)) ** 2
            shown = np.maximum(unknown @ (squares - squares.mean(axis=0)), 0) / counts.clip(1)
    fading = 1 / (1 + (counts * len(rows) / len(counted) / _GAPS_TO_LEARN_FROM) ** 2)
    found = fading * found + (1 - fading) * shown
    # With effects, a level needs no flag to be known.
    found[numbers:][[encoding.effects[i].shape[1] > 0 for i, _ in flags]] = 0
    return found


def _predicted(
    model: Predictor, inputs: Inputs, block: Block, params: Array, without_line: bool = False
) -> Array:
    passed = model.forward(inputs, block, params)
    found, output = model.outputs(passed), model.result.net.output
    if model.line and without_line:
        work = NoBuffers(inputs.home, (), 0)  # `found` lies in the buffers of the other.
        found = found - outputs(work, output, model.line(inputs, block))
    return to_numpy(found.mean(axis=0)).astype(float)


def _square_changes(
    model: Predictor, inputs: Inputs, block: Block, changed: Iterable[Block], without_line: bool
) -> Array:
    """The predictions' mean square change from `block` to each of `changed`."""
    params = inputs.home.floats(model.result.params)
    usual = _predicted(model, inputs, block, params, without_line)
    others = (_predicted(model, inputs, each, params, without_line) for each in changed)
    return np.array([np.mean((each - usual) ** 2, axis=0) for each in others])
