"""Assess a fit on the rows that its networks held out."""

import numpy as np

from ...activations import SOFTMAX
from ...backend import HOST, Array, NoBuffers, to_numpy
from ...costs import Cost
from ...outputs import outputs
from ..forward import Forward
from ..linear_skip import LinearSkip
from ..predictor import Predictor
from ..sampling import sample_of
from ..targets import Targets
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
    training: Targets,
    cost: str | Cost | None,
    linear: LinearSkip | None,
    effects: Array,
) -> Assessment | None:
    """`cost` is a regressor's, and `effects` are what recurring rows add to the sample's logits."""
    rows, targets, output = held.sample()[0], held.targets, model.result.net.output
    if len(rows) < _LEAST_ROWS or len(rows) * targets.outputs > _MOST_CELLS:
        return None
    centre, scale = (model.head.centre, model.head.scale) if cost else (0.0, 1.0)
    y, weights = centre + scale * targets.matrix(rows), targets.sample_weights(rows)
    clusters = np.unique(held.keys[rows], return_inverse=True)[1]
    observed, quantile = Observed(y, weights / weights.sum(), clusters), scores.quantile_of(cost)
    named = scores.OF_CLASSES if output is SOFTMAX else scores.OF_LABELS
    named = scores.of_values(cost) if cost else named

    own, bounds = _predictions(model, held, effects)
    some = sample_of(training.used, _MOST_CELLS // targets.outputs)
    constant = scores.best_constant(training.matrix(some), training.sample_weights(some), quantile)
    with HOST.active():
        work = NoBuffers(HOST, (), len(rows))
        of_linear = outputs(work, output, held.gathered(linear)) if linear else np.nan * y
        own, *others = (centre + scale * each for each in (own, of_linear, constant + 0 * y))
        table = np.array(
            [_row(name, score, observed, own, *others) for name, score in named.items()]
        )

    predicted, coverage = own[0], None
    if bounds is not None:
        lower, upper = (centre + scale * each for each in np.split(np.moveaxis(bounds, -1, 0), 2))
        rounding = 1e-6 * scale  # A target of 0 is within an interval that starts there.
        parts = (lower - rounding <= y) & (y <= upper + rounding), upper - lower
        coverage = np.transpose([each.mean(axis=2) @ observed.shares for each in parts])
    if output is SOFTMAX:
        likeliest = predicted.argmax(axis=1, keepdims=True)
        y, predicted = (np.take_along_axis(each, likeliest, axis=1) for each in (y, predicted))
    elif cost and y.shape[1] > 1:
        y, predicted = ((each - centre) / scale for each in (y, predicted))
    bins = _calibration(y, predicted, weights, quantile)
    is_weighted = targets.class_weights is not None
    return Assessment(len(rows), list(named), table, bins, coverage, quantile, is_weighted)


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
            if effects is not None:
                usual = usual + device.floats(effects[start - count : start])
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
    """A score's entries in `Assessment.scores`.

    One network held a row out, but their mean is spared their disagreement (Krogh and Vedelsby,
    1995). So the error is divided by the factor by which that much noise raises it.
    """
    (found, influence), perfect = score(observed, own[0]), scores.PERFECT.get(name, 0.0)
    error = found.mean() - perfect
    noisier = np.mean([score(observed, each)[0] for each in own[1:]]) - perfect
    factor = np.clip(error / noisier, _LEAST_FACTOR, 1.0) if noisier else 1.0
    of_others = (np.nan if np.isnan(e).any() else score(observed, e)[0].mean() for e in others)
    return [perfect + error * factor, observed.standard_error(influence.mean(axis=1)), *of_others]


def _calibration(y: Array, predicted: Array, weights: Array, quantile: float | None) -> Array:
    """Bins of about equally many predictions, of all outputs together. Equal ones share a bin."""
    from scipy.stats import rankdata

    count = int(np.clip(len(y) // _ROWS_PER_BIN, 1, _BINS))
    weights, y, predicted = weights.repeat(y.shape[1]), y.ravel(), predicted.ravel()
    bins, found = (rankdata(predicted) - 1) * count // len(y), []
    for own in (bins == each for each in np.unique(bins)):
        if (rows := own.sum()) >= _LEAST_ROWS:  # Or it would give away a few rows' targets.
            observed = scores.best_constant(y[own], weights[own], quantile)
            found.append([rows, np.average(predicted[own], weights=weights[own]), observed])
    return np.array(found, float).reshape(-1, 3)
