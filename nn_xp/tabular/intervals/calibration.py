"""Learn a regressor's intervals from its errors on rows that it held out."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from ...activations import ACTIVATIONS
from ...backend import HOST, Array, to_numpy
from ...costs import cost_for
from ...fitting.optimizers import Adam
from ...fitting.schedules import CosineDecay
from ...losses import loss_for
from ...network import MLP
from ...objective import Objective
from ..folds import Folds, split, split_groups
from ..recipes.stopping import rate_multiplier, train_with_gates
from ..ridge import fit_ridge
from ..targets import Targets, are_amounts, effective
from ..training import ValidationRows, with_offsets
from ..values import ValuePredictor
from .interpolation import KNOTS
from .model import CUTS, ErrorModel, IntervalModel, RateNoise, Sizes
from .rates import RateShape
from .sensitivity import curvature

_FOLDS, _WIDTH, _STEPS, _BATCH = 4, 16, 250, 128
_ROWS_FOR_SIZES, _ROWS_FOR_VARIANCE, _ROWS_FOR_SHAPE = 40, 200, 800
_MIN_ROWS, _ROWS_PER_BIN, _MAX_BINS = 5, 400, 8
_WILD = 40.0  # A squared error counts for at most this many variances, in learning those.
_NORMAL_95 = 1.959964
_GAMMA = loss_for(ACTIVATIONS["exp"], cost_for(ACTIVATIONS["exp"], "gamma"))


def calibrate(
    model: ValuePredictor, held: ValidationRows, targets: Targets, loss: object
) -> IntervalModel | None:
    """The error models are cross-fitted in their turn. `targets` are those of training."""
    (rows, _), inputs, parts = held.sample(), held.inputs, []
    if len(rows) < _MIN_ROWS:
        return None
    with inputs.device.active():
        params = inputs.device.floats(model.result.params)
        for own, block in held.blocks():
            found = to_numpy(model.members(block, model.forward(block, params)))
            of_folds = np.stack([found[i :: own.step].mean(axis=0) for i in range(own.step)])
            parts.append((to_numpy(block.plain()), of_folds[own.start], of_folds.var(axis=0)))
    plain, means, disagreement = (np.concat(each, dtype=float) for each in zip(*parts, strict=True))
    y, weights = held.targets.matrix(rows), held.targets.weights_of(rows)
    errors = y - means
    origin = (0 - model.head.centre) / model.head.scale
    zero = np.where(targets.y[targets.used].min(axis=0) >= origin, origin, np.nan)
    anchors = np.quantile(means, np.linspace(0, 1, 13), axis=0).T
    # Equal ones, as at the floor, would make a step on which rounding decides.
    sizes = Sizes(anchors + 1e-3 * np.cumsum(abs(anchors), axis=1), zero)
    of_sizes = sizes(HOST, means)
    design = np.concat([of_sizes, plain], axis=1).astype(np.float32)
    keys = held.keys[rows] * 997 % 1  # So that these folds cut across the networks'.
    # A group's errors are much alike, so it counts as one row.
    count = len(np.unique(keys)) if held.has_groups else len(rows)
    splitter = split_groups if held.has_groups else split
    folds = splitter(np.arange(len(rows)), keys, None, _FOLDS, 1 / _FOLDS)

    fits = _Fits(design, weights, folds if count >= _ROWS_FOR_SIZES else None, model.seed)
    log_variance, logs = fits.log_variance(of_sizes, errors**2, count >= _ROWS_FOR_VARIANCE)
    scores = errors / np.exp(logs / 2)
    quantiles = np.stack([_quantiles(own, weights, KNOTS) for own in scores.T])
    cuts = np.stack([np.interp(CUTS, KNOTS, own) for own in quantiles])
    shape = ErrorModel(None, None, np.tile(CUTS, (1, len(cuts))))
    if count >= _ROWS_FOR_SHAPE:
        below = (scores[..., None] <= cuts).reshape(len(rows), -1).astype(np.float32)
        offsets = np.zeros((_FOLDS, *below.shape)) + shape.line
        shape = ErrorModel(*fits.network(below, "sigmoid", offsets), shape.line)

    ranks = of_sizes[:, : errors.shape[1]]
    factor = np.array([_factors(*e, weights, loss) for e in zip(scores.T, ranks.T, strict=True)])
    share = np.median(disagreement / np.exp(logs), axis=0).clip(0, 0.25)
    beyond = curvature(model, inputs, rows), model.is_trend
    exposure = weights if held.targets.weights is None else held.targets.weights[rows]
    of_a_unit, squares = log_variance, exposure[:, None] * errors**2
    if (exposure != 1).any():
        of_a_unit, logs = fits.log_variance(of_sizes, squares, count >= _ROWS_FOR_VARIANCE)
    process, heterogeneity = _variance_components(squares / np.exp(logs), exposure)
    variances = np.exp(logs) * (process / exposure[:, None] + heterogeneity)
    # A few refunds leave a rate's upper tail as it is.
    least = np.where(
        [are_amounts(own) for own in (targets.y[targets.used] - origin).T], origin, np.nan
    )
    rate_shape = RateShape.fitted(y, means, variances, exposure, least, model.head.scale)
    if held.has_groups:  # Few groups leave the variance in doubt, as in Student's t.
        wider = math.sqrt(1 + 4 / max(count - 3, 1))
        factor, quantiles = factor * wider, quantiles * wider
        process, heterogeneity = process * wider**2, heterogeneity * wider**2
    rates = RateNoise(of_a_unit, process, heterogeneity, rate_shape)
    return IntervalModel(sizes, log_variance, shape, quantiles, factor, share, *beyond, True, rates)


def _variance_components(squares: Array, exposure: Array) -> tuple[Array, Array]:
    """The line of `squares` against the exposure. A slope within two standard errors is 0."""
    t, squares = exposure[:, None], squares + 1e-14
    process, heterogeneity = np.average(squares, 0, exposure), np.zeros(squares.shape[1])
    for _ in range(2 if np.ptp(t) else 0):
        # A square is the noisier for a large variance, and for few events.
        shares = t / (process + heterogeneity * t) ** 2
        shares /= shares.sum(axis=0)
        typical, level = np.sum(shares * t, axis=0), np.sum(shares * squares, axis=0)
        influence = shares * (t - typical) / np.sum(shares * (t - typical) ** 2, axis=0)
        slope = np.sum(influence * squares, axis=0)
        error = np.linalg.norm(influence * (squares - level - (t - typical) * slope), axis=0)
        heterogeneity = np.where(slope > 2 * error, np.minimum(slope, 0.99 * level / typical), 0)
        process = level - heterogeneity * typical
    return process, heterogeneity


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


class _Fits(NamedTuple):
    """What the error models learn from. With no folds, the rows are too few for any."""

    design: Array
    weights: Array
    folds: Folds | None
    seed: int

    def log_variance(
        self, of_sizes: Array, squares: Array, has_network: bool
    ) -> tuple[ErrorModel, Array]:
        """The model, and what it says of each row when it has not learnt from it."""
        (design, weights, folds, _), outputs = self, squares.shape[1]
        squares = np.minimum(squares, np.quantile(squares, 0.998, axis=0, method="lower")) + 1e-14
        start = np.log(np.average(squares, axis=0, weights=weights))
        if folds is None:
            return ErrorModel(None, None, start[None]), np.zeros(squares.shape) + start
        lines = np.zeros((_FOLDS, 1 + of_sizes.shape[1], outputs))
        for (fold, rows), k in product(enumerate(folds.train), range(outputs)):
            x, y = of_sizes[rows, k::outputs], squares[rows, k : k + 1]
            found = fit_ridge(x, y, weights[rows], _GAMMA, start[k : k + 1]).weights[:, 0]
            lines[fold, 0, k], lines[fold, 1 + k :: outputs, k] = found[0], found[1:]
        logs, net, params = HOST.with_ones(of_sizes) @ lines, None, None
        if has_network:
            squares = np.minimum(squares, _WILD * np.exp(logs.mean(axis=0)))
            net, params = self.network(squares, "exp", logs)
            logs = logs + net.logits(params, design)
        own = logs.mean(axis=0)
        own[folds.held] = logs[np.arange(_FOLDS)[:, None], folds.held]
        return ErrorModel(net, params, lines.mean(axis=0)), own

    def network(self, y: Array, output: str, offsets: Array) -> tuple[MLP, Array]:
        design, weights, folds, seed = self
        assert folds
        (count, width), cost = (folds.train.shape[1], design.shape[1]), {"exp": "gamma"}.get(output)
        net = MLP((width, _WIDTH, _WIDTH, y.shape[1]), output=output)
        whole = Objective(net, design, y, cost, sample_weight=weights if np.ptp(weights) else None)
        objective, validation = map(with_offsets(whole, offsets).subset, folds)
        params = net.init(seed, like=design, members=_FOLDS)
        net.layers(params)[-1][...] = 0
        epochs = min(20, math.ceil(_STEPS * _BATCH / count))
        optimizer = Adam(CosineDecay(0.01, epochs, 0.05 * epochs), beta2=0.99, weight_decay=0.1)
        gates = np.arange(width), np.full(width, rate_multiplier(width))
        options = {"epochs": epochs, "batch_size": min(_BATCH, count // 6), "average": 0.95}
        options |= {"may_stop": True, "seed": seed, "progress": False}
        return net, train_with_gates(
            objective, params, validation, optimizer, *gates, **options
        ).params
