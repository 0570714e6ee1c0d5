"""How much a fitted regressor changes along each column, which its intervals allow for."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from ..backend import Array, to_numpy
from ..outputs import outputs
from ..tables.inputs import Block, Inputs
from ..tables.numbers import sample_of
from ..tables.predictor import Predictor

_MAX_COLUMNS, _PROBES = 192, 48
_GAP_PROBES, _ROWS_COUNTED = 128, 2000
_GAPS_TO_LEARN_FROM = 60


def curvature(model: Predictor, inputs: Inputs, rows: Array) -> Array:
    """For each number and output, the variance of what the networks add to the line along it."""
    home, scaling, rng = inputs.home, model.encoding.scaling, np.random.default_rng(0)
    if not 0 < len(scaling.centre) <= _MAX_COLUMNS:
        return np.zeros((0, model.result.net.sizes[-1]))
    rows = rows[:: -(-len(rows) // _PROBES)]
    with home.active():
        block = inputs.block(home.move(rows))
        anywhere = (
            inputs.with_number(block, i, home.floats(rng.uniform(low, high, len(rows))))
            for i, (low, high) in enumerate(zip(scaling.low, scaling.high, strict=True))
        )
        return _square_changes(model, inputs, block, anywhere, without_line=True) / 2


def gap_variance(model: Predictor, inputs: Inputs, rows: Array) -> Array:
    """For each column of `model.unknown` and each output, the mean square change that it makes.

    It fades as training had more such rows, since the errors on those then show it.
    """
    home, encoding = inputs.home, model.encoding
    numbers, terms = len(encoding.scaling.centre), len(encoding.flags)
    if not 0 < numbers + terms <= _MAX_COLUMNS:
        return None
    with home.active():
        block = inputs.block(home.move(sample_of(rows, _GAP_PROBES)))
        changed = chain(
            (inputs.with_number(block, i, 0.0) for i in range(numbers)),
            (inputs.without_flags(block, i) for i in range(terms)),
        )
        found = _square_changes(model, inputs, block, changed, without_line=False)
        counted = inputs.block(home.move(sample_of(rows, _ROWS_COUNTED)))
        share = to_numpy(model.unknown(inputs, counted)).mean(axis=0, dtype=float)[:, None]
    # With effects, a level needs no flag to be known.
    found[numbers:][[table.shape[1] > 0 for table in encoding.effects[:terms]]] = 0
    if model.result.posterior:  # Its one noise level has only their share of it.
        return found * (1 - share)
    return found * (1 - share) / (1 + (share * len(rows) / _GAPS_TO_LEARN_FROM) ** 2)


def _square_changes(
    model: Predictor, inputs: Inputs, block: Block, changed: Iterable[Block], without_line: bool
) -> Array:
    """The predictions' mean square change from `block` to each of `changed`."""
    params = inputs.home.floats(model.result.params)

    def predicted(block: Block) -> Array:
        passed = model.forward(inputs, block, params)
        found, output = model.outputs(passed), model.result.net.output
        if model.line and without_line:
            found = found - outputs(passed.forward.work, output, model.line(inputs, block))
        return to_numpy(found.mean(axis=0)).astype(float)

    usual = predicted(block)
    return np.array([np.mean((predicted(each) - usual) ** 2, axis=0) for each in changed])
