"""Assess a fit on the rows that its networks held out."""

import numpy as np

from ...activations import SOFTMAX
from ...backend import HOST, Array, NoBuffers, to_numpy
from ...costs import Cost
from ...outputs import outputs
from ..forward import Forward
from ..linear_skip import LinearSkip
from ..predictor import Predictor
from ..training import ValidationRows
from ..values import ValuePredictor
from . import scores
from .assessment import COVERED, Assessment
from .scores import Observed

_BINS, _ROWS_PER_BIN, _LEAST_ROWS = 10, 20, 5
_MOST_CELLS = 2**22
_LEAST_FACTOR = 0.5  # Noise would overstate what averaging gains on a nearly perfect classifier.


def assess(
    model: Predictor,
    held: ValidationRows,
    linear: LinearSkip | None,
    cost: str | Cost | None,
    effects: Array,
) -> Assessment | None:
    """`cost` is a regressor's, and `effects` are what recurring rows add to the sample's logits."""
    rows, targets = held.sample()[0], held.targets
    if len(rows) < _LEAST_ROWS or len(rows) * targets.outputs > _MOST_CELLS:
        return None
    centre, scale = (model.head.centre, model.head.scale) if cost else (0.0, 1.0)
    weights, clusters = (
        targets.sample_weights(rows),
        np.unique(held.keys[rows], return_inverse=True)[1],
    )
    observed = Observed(centre + scale * targets.matrix(rows), weights / weights.sum(), clusters)
    own, bounds = _predictions(model, held, effects)
    own, of_linear = centre + scale * own, np.nan * observed.y
    with HOST.active():
        if linear:
            work = NoBuffers(HOST, (), len(rows))
            of_linear = centre + scale * outputs(
                work, model.result.net.output, held.gathered(linear)
            )
        is_softmax = model.result.net.output is SOFTMAX
        named = (
            scores.of_values(cost)
            if cost
            else scores.OF_CLASSES
            if is_softmax
            else scores.OF_LABELS
        )
        constant = 0 * observed.y + scores.best_constant(observed, cost)
        table = [
            _row(name, score, observed, own, of_linear, constant) for name, score in named.items()
        ]

    y, predicted, coverage = observed.y, own[0], None
    if bounds is not None:
        lower, upper = (centre + scale * each for each in np.split(np.moveaxis(bounds, -1, 0), 2))
        rounding = 1e-6 * scale  # A target of 0 is within an interval that starts there.
        parts = (lower - rounding <= y) & (y <= upper + rounding), upper - lower
        coverage = np.transpose([each.mean(axis=2) @ observed.shares for each in parts])
    if is_softmax:
        y, predicted = (
            np.take_along_axis(y, predicted.argmax(axis=1)[:, None], 1),
            predicted.max(axis=1),
        )
    elif cost and y.shape[1] > 1:
        y, predicted = ((each - observed.mean(observed.y)) / scale for each in (y, predicted))
    return Assessment(
        len(rows), list(named), np.array(table), _calibration(y, predicted, weights), coverage
    )


def _predictions(model: Predictor, held: ValidationRows, effects: Array) -> tuple[Array, Array]:
    """The sample's out-of-fold predictions, and the same with noise added and taken away.

    The noise is as large as the folds' disagreement. Also the intervals' bounds, if there are any.
    """
    device, rng, parts, bounds, start = held.inputs.device, np.random.default_rng(0), [], [], 0
    levels = (1 + np.outer([-1, 1], COVERED).ravel()) / 2
    with device.active():
        params, xp = device.floats(model.result.params), device.xp
        for own, block in held.blocks():
            logits, count = model.forward(block, params).logits, len(block.z)
            folds = xp.stack([logits[i :: own.step].mean(axis=0) for i in range(own.step)])
            usual, start = folds[own.start], start + count
            usual = (
                usual if effects is None else usual + device.floats(effects[start - count : start])
            )
            noise = xp.std(folds, axis=0) * device.floats(rng.choice([-1, 1], usual.shape))
            each = [
                Forward.of_logits(device, (usual + s * noise)[None], model.precision)
                for s in (0, 1, -1)
            ]
            parts.append([to_numpy(model.mean(block, forward)).astype(float) for forward in each])
            if isinstance(model, ValuePredictor) and model.intervals:
                bounds.append(to_numpy(model.quantiles(block, each[0], levels, noise=True)))
    return np.concat(parts, axis=1), np.concat(bounds) if bounds else None


def _row(
    name: str, score: scores.Score, observed: Observed, own: Array, *others: Array
) -> list[float]:
    """One network held a row out, but their mean is spared their disagreement (Krogh and Vedelsby,
    1995). So the error is lowered by the factor that as much noise again would raise it.
    """
    (found, influence), perfect = score(observed, own[0]), scores.PERFECT.get(name, 0.0)
    error, noisier = (
        found.mean() - perfect,
        np.mean([score(observed, e)[0] for e in own[1:]]) - perfect,
    )
    factor = np.clip(error / noisier, _LEAST_FACTOR, 1.0) if noisier else 1.0
    of_others = (np.nan if np.isnan(e).any() else score(observed, e)[0].mean() for e in others)
    return [perfect + error * factor, observed.standard_error(influence.mean(axis=1)), *of_others]


def _calibration(y: Array, predicted: Array, weights: Array) -> Array:
    """Bins of equally many predictions, of all outputs together."""
    bins = int(np.clip(len(y) // _ROWS_PER_BIN, 1, _BINS))
    weights, y, predicted = weights.repeat(y.shape[1]), y.ravel(), predicted.ravel()
    parts = np.array_split(np.argsort(predicted, kind="stable"), bins)
    return np.array([[len(i), *np.average([predicted[i], y[i]], 1, weights[i])] for i in parts])
