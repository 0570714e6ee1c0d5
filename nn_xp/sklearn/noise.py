"""Learn a regressor's intervals from its errors on rows that it held out."""

import math
from typing import NamedTuple

import numpy as np

from ..activations import ACTIVATIONS
from ..backend import HOST, Array
from ..costs import cost_for
from ..fitting.optimizers import Adam
from ..fitting.schedules import CosineDecay
from ..losses import loss_for
from ..network import MLP
from ..objective import Objective
from ..tabular.spread import CUTS, KNOTS, Helper, Sizes, Spread
from .folds import Folds, split
from .minibatch import calm_pace, train_with_scales
from .objectives import with_offsets
from .ridge import effective, fit_ridge

_FOLDS, _WIDTH, _STEPS, _BATCH = 4, 16, 250, 128
_ROWS_FOR_SIZES, _ROWS_FOR_VARIANCE, _ROWS_FOR_SHAPE = 40, 200, 800
MIN_ROWS, _ROWS_PER_BIN, _MAX_BINS = 5, 400, 8
_WILD = 40.0  # A squared error counts for at most this many variances, in learning those.
_NORMAL_95 = 1.959964
_GAMMA = loss_for(ACTIVATIONS["exp"], cost_for(ACTIVATIONS["exp"], "gamma"))


class HeldOut(NamedTuple):
    """Rows, each with the prediction of a network that learnt nothing from it."""

    plain: Array  # Its plain inputs.
    y: Array
    weights: Array
    prediction: Array
    disagreement: Array  # The variance between all the networks.


def fit_spread(
    rows: HeldOut, zero: Array, curves: tuple[Array, Array], loss: object, seed: int
) -> Spread:
    """The helpers are cross-fitted in their turn, and then calibrated.

    `zero` is as in `Sizes`, and `curves` are `Spread`'s last two fields.
    """
    errors, count = rows.y - rows.prediction, len(rows.y)
    sizes = Sizes(np.quantile(rows.prediction, np.linspace(0, 1, 13), axis=0).T.copy(), zero)
    of_sizes = sizes(HOST, rows.prediction)
    design = np.concat([of_sizes, rows.plain], axis=1).astype(np.float32)
    keys = errors[:, 0] / (errors[:, 0].std() + 1e-30) * 997 % 1  # Copies of a row share one.
    folds = split(np.arange(count), keys, None, _FOLDS, 1 / _FOLDS)

    log_variance, logs = _log_variance(design, of_sizes, errors**2, rows.weights, folds, seed)
    deviation = np.exp(logs / 2)
    scores = errors / deviation
    quantiles = np.stack([_quantiles(own, rows.weights, KNOTS) for own in scores.T])
    cuts = np.stack([np.interp(CUTS, KNOTS, own) for own in quantiles])
    shape = Helper(None, None, np.tile(CUTS, (1, len(cuts))))
    if folds and count >= _ROWS_FOR_SHAPE:
        below = (scores[..., None] <= cuts).reshape(count, -1).astype(np.float32)
        offsets = np.zeros((_FOLDS, *below.shape)) + shape.line
        net, params = _network(design, below, rows.weights, "sigmoid", offsets, folds, seed)
        shape = Helper(net, params, shape.line)

    ranks = of_sizes[:, : errors.shape[1]]
    factor = [_factors(*each, rows.weights, loss) for each in zip(scores.T, ranks.T, strict=True)]
    share = np.median(rows.disagreement / deviation**2, axis=0).clip(0, 0.25)
    return Spread(sizes, log_variance, shape, quantiles, np.array(factor), share, *curves)


def _factors(scores: Array, ranks: Array, weights: Array, loss: object) -> Array:
    """What makes 1.96 deviations cover 95%, for ever larger predictions."""
    root_mean_square = math.sqrt(np.average(scores**2, weights=weights))
    if loss in ("poisson", "tweedie"):  # Mostly zeros have no such interval, but a deviation.
        return np.full(2, root_mean_square)

    def covering(rows: Array) -> float:
        return float(_quantiles(np.abs(scores[rows]), weights[rows], math.log(19))) / _NORMAL_95

    order = np.argsort(ranks, kind="stable")
    overall = max(covering(order), root_mean_square * (loss == "squared_error"))
    if (bins := min(_MAX_BINS, len(order) // _ROWS_PER_BIN)) < 2:
        return np.full(2, overall)
    return np.clip(list(map(covering, np.array_split(order, bins))), 0.7 * overall, 1.3 * overall)


def _quantiles(values: Array, weights: Array, log_odds: Array) -> Array:
    """Those for a new value, as in conformal prediction. Beyond the last, tails are exponential."""
    order = np.argsort(values)
    values, weights = values[order], effective(weights[order])
    levels = (np.cumsum(weights) - weights / 2 + 0.5) / (weights.sum() + 1)
    known = np.log(levels / (1 - levels))
    low, high = np.interp([known[0] + 2, known[-1] - 2], known, values)
    beyond = np.minimum(log_odds - known[0], 0) * (low - values[0])
    beyond += np.maximum(log_odds - known[-1], 0) * (values[-1] - high)
    return np.interp(log_odds, known, values) + beyond / 2


def _log_variance(
    design: Array, of_sizes: Array, squares: Array, weights: Array, folds: Folds | None, seed: int
) -> tuple[Helper, Array]:
    """The helper, and what it says of each row when it has not learnt from it."""
    count, outputs = squares.shape
    squares = np.minimum(squares, np.quantile(squares, 0.998, axis=0, method="lower")) + 1e-14
    start = np.log(np.average(squares, axis=0, weights=weights))
    if folds is None or count < _ROWS_FOR_SIZES:
        return Helper(None, None, start[None]), np.zeros(squares.shape) + start
    lines = np.zeros((_FOLDS, 1 + of_sizes.shape[1], outputs))
    for fold, rows in enumerate(folds.train):
        for k in range(outputs):
            fit = fit_ridge(
                of_sizes[rows, k::outputs],
                squares[rows, k : k + 1],
                weights[rows],
                _GAMMA,
                start[k : k + 1],
            )
            lines[fold, 0, k], lines[fold, 1 + k :: outputs, k] = (
                fit.weights[0, 0],
                fit.weights[1:, 0],
            )
    logs, net, params = HOST.with_ones(of_sizes) @ lines, None, None
    if count >= _ROWS_FOR_VARIANCE:
        squares = np.minimum(squares, _WILD * np.exp(logs.mean(axis=0)))
        net, params = _network(design, squares, weights, "exp", logs, folds, seed)
        logs = logs + net.logits(params, design)
    own = logs.mean(axis=0)
    own[folds.held] = logs[np.arange(_FOLDS)[:, None], folds.held]
    return Helper(net, params, lines.mean(axis=0)), own


def _network(
    design: Array, y: Array, weights: Array, output: str, offsets: Array, folds: Folds, seed: int
) -> tuple[MLP, Array]:
    net = MLP((design.shape[1], _WIDTH, _WIDTH, y.shape[1]), output=output)
    cost = "gamma" if output == "exp" else None
    objective = Objective(net, design, y, cost, sample_weight=weights if np.ptp(weights) else None)
    objective = with_offsets(objective, offsets)
    params = net.init(seed, like=design, members=_FOLDS)
    net.layers(params)[-1][...] = 0
    epochs = min(20, math.ceil(_STEPS * _BATCH / folds.train.shape[1]))
    optimizer = Adam(CosineDecay(0.01, epochs, 0.05 * epochs), beta2=0.99, weight_decay=0.1)
    inputs, validation = np.arange(design.shape[1]), objective.subset(folds.held)
    result = train_with_scales(
        objective.subset(folds.train),
        params,
        optimizer,
        inputs,
        np.full(len(inputs), calm_pace(len(inputs))),
        validation,
        may_stop=True,
        epochs=epochs,
        batch_size=min(_BATCH, folds.train.shape[1] // 6),
        average=0.95,
        seed=seed,
        progress=False,
    )
    return net, result.params
