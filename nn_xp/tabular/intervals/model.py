"""The model of a regressor's errors, which `calibration` fits."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...backend import Array, Device
from ...network import MLP
from ...tags import stored
from ..encoders.inputs import Block
from ..forward import Forward
from .interpolation import KNOTS, by_output, interpolated
from .rates import RateShape

# The levels, as log-odds, at which a network says how a row's errors differ from everyone's.
CUTS = np.array([-3.6, -2.8, -2.1, -1.4, -0.65, 0.0, 0.65, 1.4, 2.1, 2.8, 3.6])
# How fast the variance grows beyond the range. Time may wander as a random walk does, which gains
# about this many of its variances so far over half its length.
_GROWTH_IN_TIME, _GROWTH = 10.0, 2.0
_MOST_FACTOR, _MOST_DISTANCE = 3.0, 10.0
_ROWS_TO_COMPILE = 4096  # For fewer, the error models take NumPy less time than compiling would.


@stored("Sizes")
@dataclass(frozen=True, eq=False)
class Sizes:
    """A prediction as inputs, since noise so often depends on its size."""

    anchors: Array  # (outputs, quantiles) of the held-out predictions.
    zero: Array  # Where 0 is in each output, if no target was below it, and otherwise NaN.

    @cached_property
    def _constants(self) -> tuple[Array, ...]:
        anchors, is_positive = self.anchors, ~np.isnan(self.zero)
        zero = np.where(is_positive, self.zero, anchors[:, 0])
        usual = np.maximum(np.abs(anchors.mean(axis=1) - zero), 1e-6)
        return np.linspace(-1, 1, anchors.shape[1]), zero, usual, is_positive

    def __call__(self, device: Device, mean: Array) -> Array:
        xp, (places, zero, usual, is_positive) = device.xp, self._constants
        rank = by_output(device, mean, self.anchors, places)
        ratio = xp.maximum((mean - device.floats(zero)) / device.floats(usual), 0.003)
        return xp.concat([rank, rank * rank, xp.log(ratio) * device.floats(is_positive)], axis=1)


@stored("Helper")
@dataclass(frozen=True, eq=False)
class ErrorModel:
    """A small stack that was fitted to the held-out errors, beside a line in the `Sizes`."""

    net: MLP | None
    params: Array | None
    line: Array  # (1 + sizes, outputs)

    def __call__(self, block: Block, design: Array) -> Array:
        device, sizes = block.device, design[:, : len(self.line) - 1]
        logits = device.matmul(device.with_ones(sizes), device.floats(self.line))
        if self.net is None or self.params is None:
            return logits
        if device.on_host and block.inputs.table.length >= _ROWS_TO_COMPILE:
            members = self.net.logits(self.params, design.astype(self.params.dtype))
        else:
            params = device.floats(self.params)
            members = Forward.of(device, self.net, params, device.with_ones(design)).logits
        return logits + device.xp.mean(members, axis=0)


@stored("RateNoise")
@dataclass(frozen=True, eq=False)
class RateNoise:
    """The noise of a rate over an exposure, as the training weights showed it."""

    log_variance: ErrorModel  # Over a unit of exposure.
    # Its multipliers, for each output: of the process variance, which a longer exposure averages
    # out, and of the heterogeneity, which stays, as a customer's own risk does (Bühlmann, 1967).
    process: Array
    heterogeneity: Array
    shape: RateShape

    def variance(self, block: Block, design: Array, exposure: Array) -> Array:
        process, heterogeneity = map(block.device.floats, (self.process, self.heterogeneity))
        return _variance(self.log_variance, block, design) * (process / exposure + heterogeneity)


def _variance(log_variance: ErrorModel, block: Block, design: Array) -> Array:
    return block.device.xp.exp(block.device.xp.minimum(log_variance(block, design), 60.0))


@stored("Spread")
@dataclass(frozen=True, eq=False)
class IntervalModel:
    sizes: Sizes
    log_variance: ErrorModel
    shape: ErrorModel  # For each output and cut, the log-odds of a standardised error below it.
    errors: Array  # (outputs, knots): quantiles of the errors over their deviation.
    factor: Array  # (outputs, sizes): from that deviation to `std`, for ever larger predictions.
    disagreement: Array  # For each output, the share of the variance by which networks differ.
    curvature: Array  # (numbers, outputs): the variance that the networks add along each number.
    is_trend: Array  # For each number.
    is_bounded: bool = False  # Whether the variance stops growing far beyond the range.
    rates: RateNoise | None = None

    def _design(self, block: Block, outputs: Array) -> Array:
        device, xp = block.device, block.device.xp
        return xp.concat([self.sizes(device, xp.mean(outputs, axis=0)), block.plain()], axis=1)

    def _deviation(self, block: Block, outputs: Array, usual: Array, noise: Array = None) -> Array:
        """`usual` is the noise variance of a typical row, and `noise` this row's if it differs."""
        device, xp, noise = block.device, block.device.xp, usual if noise is None else noise
        # The noise was learnt from single networks' errors, so it has their usual disagreement in
        # it, which their mean is spared.
        unusual = xp.maximum(xp.var(outputs, axis=0) - usual / 2, 0.0)
        variance = noise * device.floats(1 - self.disagreement) + unusual
        # Beyond the training range the networks level off, and so agree for no good reason.
        distance = block.distance
        squares = xp.sum(distance**2, axis=1, keepdims=True)
        if self.is_bounded:  # Or a column that matters little would still swamp the rest.
            distance, squares = xp.minimum(distance, _MOST_DISTANCE), xp.minimum(squares, 3.0)
        variance += usual * squares
        if len(self.curvature):
            growth = device.floats(np.where(self.is_trend, _GROWTH_IN_TIME, _GROWTH))
            variance += device.matmul(distance * (distance + growth), device.floats(self.curvature))
        if len(self.curvature) and (pairs := block.inputs.encoding.differences):
            distance = block.beyond(block.differences, pairs.low, pairs.high)
            distance = xp.minimum(distance, _MOST_DISTANCE)
            # What the networks add along a difference shows along both of its numbers.
            curvature = np.minimum(self.curvature[pairs.first], self.curvature[pairs.second])
            variance += device.matmul(distance * (distance + _GROWTH), device.floats(curvature))
        return xp.sqrt(variance)

    def std(self, block: Block, outputs: Array) -> Array:
        """`outputs` are the members', `(members, rows, outputs)`."""
        device, design = block.device, self._design(block, outputs)
        count, bins = self.factor.shape
        middles = (2 * np.arange(bins) + 1) / bins - 1
        factor = by_output(device, design[:, :count], middles, self.factor)
        # One wild error on exact data makes it huge, and says nothing of how networks disagree.
        overall = device.xp.minimum(factor, _MOST_FACTOR)
        stretch = device.xp.maximum(factor / _MOST_FACTOR, 1.0)
        usual = _variance(self.log_variance, block, design) * stretch**2
        return self._deviation(block, outputs, usual) * overall

    def std_over(self, block: Block, outputs: Array, exposure: Array) -> Array:
        """The plain deviation of a rate over `exposure`, which is `(rows, 1)`."""
        assert self.rates
        xp, design = block.device.xp, self._design(block, outputs)
        usual = _variance(self.log_variance, block, design)
        own = self.rates.variance(block, design, exposure)
        variance = self._deviation(block, outputs, usual, own) ** 2
        # No exposure, however long, averages out the networks' disagreement.
        disagreement = xp.var(outputs, axis=0) * xp.maximum(1 - own / usual, 0.0)
        return xp.sqrt(variance + disagreement)

    def quantiles(self, block: Block, outputs: Array, levels: Array, added: Array) -> Array:
        """`(rows, outputs, levels)`. Each step below rises with the level, so they never cross."""
        device, xp = block.device, block.device.xp
        mean, design = xp.mean(outputs, axis=0), self._design(block, outputs)
        asked = device.floats(np.log(levels / (1 - levels)))
        own = xp.reshape(self.shape(block, design), (-1, len(self.errors), 1, len(CUTS)))
        own = xp.sort(own, axis=-1)
        # The level among all rows' errors that each level among this row's comes to.
        overall = interpolated(device, asked, own, device.floats(CUTS))
        overall += xp.minimum(asked - own[..., 0], 0.0) + xp.maximum(asked - own[..., -1], 0.0)
        errors = by_output(device, overall, KNOTS, self.errors)
        usual = _variance(self.log_variance, block, design)
        deviation = xp.sqrt(self._deviation(block, outputs, usual) ** 2 + added)
        found = mean[..., None] + deviation[..., None] * errors
        zero = device.floats(np.nan_to_num(self.sizes.zero, nan=-np.inf))
        # Only a trend that has gone well beyond the training range can lead below 0.
        has_left = xp.any(block.distance > 0.5, axis=1, keepdims=True) & (mean < zero)
        return xp.maximum(found, xp.where(has_left, -np.inf, zero)[..., None])


@stored("ConstantSpread")
@dataclass(frozen=True, eq=False)
class ConstantNoise:
    """One level of noise for all rows, as files of format 1 have."""

    noise: Array

    def std(self, block: Block, outputs: Array) -> Array:
        device, xp = block.device, block.device.xp
        return xp.sqrt(device.floats(self.noise**2) + xp.var(outputs, axis=0))
