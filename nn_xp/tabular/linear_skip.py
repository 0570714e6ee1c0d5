"""The linear skip connection: a linear model beside each network, from that network's own rows.

A network that must undo a wrong slope does worse than one with none. So it trains beside only the
slopes that prove straight, and the whole linear model is blended in afterwards, as far as it helps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..activations import IDENTITY
from ..backend import Array, to_numpy
from ..costs import cost_for
from ..losses import loss_for
from ..tags import stored
from .encoders.encoding import Encoding, Role
from .encoders.inputs import Block, Inputs
from .ridge import Ridge, fit_ridge
from .sampling import blocks_of, sample_of
from .targets import Targets

_MAX_ROWS, _MAX_CELLS, _MAX_WORK = 100_000, 2**23, 1e10
_HEAVY = 6.0  # A tail is heavy from this many interquartile ranges off the median.
_CERTAIN = 4.0  # In standard errors.
_ONE_HOT_SCALE = 0.3  # Rare terms are not standardised further, and so are penalised more.
_BINS, _CURVED = 10, 0.02  # A straight slope explains 50 times as much as its curvature would.
_CURVED_TREND = 0.3
_STRONG = 0.25  # Of the variance that the linear model leaves.
_NEAR, _FAR = 0.5, 1000.0  # How far a slope is followed beyond the training rows, in their ranges.
_SQUARED_ERROR = loss_for(IDENTITY, cost_for(IDENTITY, None))


@stored("Line")
@dataclass(frozen=True, eq=False)
class LinearSkip:
    """It is added to the networks' logits, which learn what it leaves.

    It sees the numbers unclipped, so it carries a trend or a heavy tail further than they do.
    """

    weights: Array  # (members or 1, 1 + numbers + plain inputs, outputs)
    low: Array  # How far it follows each scaled number.
    high: Array

    @classmethod
    def of(cls, weights: Array, encoding: Encoding, is_far: Array = False) -> "LinearSkip":
        scaling = encoding.scaling
        reach = np.where(is_far, _FAR, _NEAR) * (scaling.high - scaling.low)
        return cls(weights, scaling.low - reach, scaling.high + reach)

    def design(self, block: Block) -> Array:
        device, xp = block.device, block.device.xp
        z = xp.minimum(xp.maximum(block.z, device.floats(self.low)), device.floats(self.high))
        return xp.concat([z, block.plain()], axis=1)

    def __call__(self, block: Block, members: slice = slice(None)) -> Array:
        device, weights = block.device, self.weights
        weights = device.floats(weights if len(weights) == 1 else weights[members])
        return device.matmul(device.with_ones(self.design(block)), weights)

    def vjp(self, block: Block, cotangent: Array) -> tuple[Array, Array]:
        """The members' derivatives by the scaled numbers, and by the plain inputs."""
        device, count = block.device, len(self.low)
        grad = device.matmul(cotangent, device.floats(self.weights[:, 1:]).mT)
        is_followed = (block.z >= device.floats(self.low)) & (block.z <= device.floats(self.high))
        return grad[..., :count] * is_followed, grad[..., count:]

    def offsets(self, inputs: Inputs) -> Array:
        """Its logits for each member and row of the table, where the table is."""
        length, (count, width, outputs) = inputs.table.length, self.weights.shape
        with inputs.device.active():
            result = inputs.device.empty((max(count, inputs.copies), length, outputs))
            step = max(1, inputs.block_cells // (width + len(result) * outputs))
            for copy in range(inputs.copies):
                own = slice(copy, copy + 1) if inputs.copies > 1 else slice(None)
                for start in range(0, length, step):
                    rows = slice(copy * length + start, copy * length + min(start + step, length))
                    result[own, start : start + step] = self(inputs.block(rows), own)
        return result


class LinearModels:
    """Ridge regressions on a table's plain inputs, over one member's rows after another's."""

    def __init__(self, inputs: Inputs, targets: Targets) -> None:
        self.inputs, self.targets, encoding = inputs, targets, inputs.encoding
        self._blank, scaling = LinearSkip.of(np.zeros(0), encoding), encoding.scaling
        roles, sources = encoding.roles[encoding.is_plain], encoding.sources[encoding.is_plain]
        self._count = count = len(scaling.centre)
        self._is_heavy = np.maximum(-scaling.low, scaling.high) > _HEAVY
        # A heavy tail gets a slope of its own, beside that of the clipped number. Terms that have
        # a target encoding are left to that.
        used = ~np.isin(sources, sources[roles == Role.TARGET])
        used[:count] = self._is_heavy
        self._used = np.concat([~scaling.constant, used])
        self._is_target = np.concat([np.zeros(count, bool), roles == Role.TARGET])
        self._least_scale = np.concat([np.zeros(count), _ONE_HOT_SCALE * (roles == Role.ONE_HOT)])
        of_inputs = encoding.input_directions[encoding.is_plain]
        self._directions = np.concat([encoding.number_directions, of_inputs])
        self._shared = None
        if inputs.copies == 1 and inputs.shape[0] <= min(_MAX_ROWS, _MAX_CELLS / len(self._used)):
            self._shared = self._design(np.arange(inputs.shape[0]))

    def _design(self, rows: Array) -> Array:
        if self._shared is not None:
            return self._shared[rows]
        with self.inputs.device.active():
            blocks = map(self.inputs.block, blocks_of(rows, self._count))
            return np.concat([to_numpy(self._blank.design(each)) for each in blocks], dtype=float)

    def _sample(self, rows: Array, used: Array) -> Array:
        width = max(1, int(used.sum()))
        by_work = max(_MAX_WORK / width**2, math.sqrt(_MAX_WORK / width))
        return sample_of(rows, int(min(_MAX_ROWS, max(_MAX_CELLS / width, 500), by_work)))

    def residuals(self, response: Array, rows: Array) -> tuple[Array, Array]:
        """What least squares with no target encoding leave of `rows`, and their intercept."""
        some, used = self._sample(rows, self._used), self._used
        design, y, w = self._design(some)[:, used], response[some], self.targets.weights_of(some)
        fit = fit_ridge(design, y, w, _SQUARED_ERROR, y.mean(axis=0), self._least_scale[used])
        parts = [
            self._design(each)[:, used] @ fit.weights[1:] for each in blocks_of(rows, len(used))
        ]
        return response[rows] - fit.weights[0] - np.concat(parts), fit.weights[0]

    def skips(self, train: Sequence[Array], is_trend: Array, l2: float) -> list[LinearSkip]:
        """One with only the trends and the strong, straight slopes; and the whole linear model."""
        inputs, count, used = self.inputs, self._count, self._used | self._is_target
        if self._is_heavy.any():
            # Wild cells must not be followed. There may be only one, so all rows decide.
            rows = self._sample(self.targets.used, used)
            scores = self._fit(self._design(rows), rows, used, l2).scores
            used[:count] &= ~self._is_heavy | (scores[:count] > _CERTAIN)
        straight, whole, is_kept = [], [], []
        for member, rows in enumerate(self._sample(each, used) for each in train):
            design = self._design(rows + member % inputs.copies * inputs.table.length)
            fit = self._fit(design, rows, used, l2)
            is_kept.append(_are_straight(design, fit, is_trend))
            kept = np.concat([is_kept[-1], is_kept[-1], np.zeros(len(used) - 2 * count, bool)])
            slopes = fit.weights[1:] * kept[:, None]
            intercept = self.targets.constant(rows) - design.mean(axis=0) @ slopes
            straight.append(np.vstack([intercept, slopes]))
            whole.append(fit.weights)
        is_far = np.mean(is_kept, axis=0) >= 0.5
        return [
            LinearSkip.of(np.stack(each), inputs.encoding, is_far) for each in (straight, whole)
        ]

    def _fit(self, design: Array, rows: Array, used: Array, l2: float) -> Ridge:
        targets, least = self.targets, self._least_scale[used]
        y, w, start = targets.matrix(rows), targets.weights_of(rows), targets.constant(rows)
        found = fit_ridge(design[:, used], y, w, targets.loss, start, least, l2)
        weights, scores = np.zeros((1 + len(used), targets.outputs)), np.zeros(len(used))
        weights[np.concat([[True], used])], scores[used] = found.weights, found.scores
        # Under a monotonic constraint, a column with a wrong slope is left out.
        if (is_wrong := (weights[1:] * self._directions[:, None] < 0).any(axis=1)).any():
            return self._fit(design, rows, used & ~is_wrong, l2)
        return Ridge(weights, scores, found.residuals)


def _are_straight(design: Array, fit: Ridge, is_trend: Array) -> Array:
    explained = fit.scores[: len(is_trend)] ** 2  # By each number alone, in noise variances.
    found = (explained > _CERTAIN**2) & (is_trend | (explained > _STRONG * len(design)))
    for column in np.flatnonzero(found):
        allowed = (_CURVED_TREND if is_trend[column] else _CURVED) * explained[column]
        found[column] = _curvature(design[:, column], fit.residuals) < allowed
    return found


def _curvature(z: Array, residuals: Array) -> float:
    """What bins of a number explain of standardised residuals beyond chance, as a chi-square."""
    edges = np.union1d(np.quantile(z, np.arange(1, _BINS) / _BINS), [-_HEAVY, -2, 2, _HEAVY])
    bins = np.searchsorted(edges, z)
    counts = np.bincount(bins)
    explained = [(np.bincount(bins, own) ** 2 / counts.clip(1)).sum() for own in residuals.T]
    freedom = int(np.count_nonzero(counts)) - 2
    return float(np.mean(explained) - freedom - math.sqrt(2 * max(freedom, 0)))
