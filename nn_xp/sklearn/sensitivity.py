"""How much a fitted regressor changes along each number, which its intervals allow for."""

import numpy as np

from ..backend import Array, to_numpy
from ..outputs import outputs
from ..tables.inputs import Block, Inputs
from ..tables.numbers import sample_of
from ..tables.predictor import Predictor

_MAX_NUMBERS, _PROBES = 192, 48


def curvature(model: Predictor, inputs: Inputs, rows: Array) -> Array:
    """For each number and output, the variance of what the networks add to the line along it."""
    scaling, rng = model.encoding.scaling, np.random.default_rng(0)
    if not 0 < len(scaling.centre) <= _MAX_NUMBERS:
        return np.zeros((0, model.result.net.sizes[-1]))
    rows = rows[:: -(-len(rows) // _PROBES)]
    ends = zip(scaling.low, scaling.high, strict=True)
    anywhere = [rng.uniform(low, high, len(rows)) for low, high in ends]
    return _square_changes(model, inputs, rows, anywhere, without_line=True) / 2


def gap_variance(model: Predictor, inputs: Inputs, rows: Array) -> Array:
    """For each number and output, the mean square change when a gap puts the centre in its place.

    It is 0 for a number whose gaps were trained on, and so are in the errors.
    """
    scaling = model.encoding.scaling
    if not 0 < len(scaling.centre) <= _MAX_NUMBERS:
        return None
    rows = sample_of(rows, _PROBES)
    centres = np.zeros((len(scaling.centre), len(rows)))
    found = _square_changes(model, inputs, rows, centres, without_line=False)
    found[scaling.gap_column] = 0
    return found


def _square_changes(
    model: Predictor, inputs: Inputs, rows: Array, values: Array, without_line: bool
) -> Array:
    """The predictions' mean square change, as each number in turn takes its `values`."""
    home = inputs.home
    with home.active():
        block, params = inputs.block(home.move(rows)), home.floats(model.result.params)

        def predicted(block: Block) -> Array:
            passed = model.forward(inputs, block, params)
            found, output = model.outputs(passed), model.result.net.output
            if model.line and without_line:
                found = found - outputs(passed.forward.work, output, model.line(inputs, block))
            return to_numpy(found.mean(axis=0)).astype(float)

        usual = predicted(block)
        moved = (inputs.with_number(block, i, home.floats(own)) for i, own in enumerate(values))
        return np.array([np.mean((predicted(each) - usual) ** 2, axis=0) for each in moved])
