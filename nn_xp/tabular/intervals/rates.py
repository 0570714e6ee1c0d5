"""The distribution of a rate that is observed over an exposure, such as claims over a year.

A shorter exposure changes its shape as well as its width: most policies have no claim in a month.
So it is taken for a sum of a random number of events, as in Tweedie's family (Jørgensen, 1987).
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ...backend import Array, Device
from ...tags import stored
from .interpolation import KNOTS, by_output

_SCORES = np.array([NormalDist().inv_cdf(level) for level in 1 / (1 + np.exp(-KNOTS))])
_TINY = 1e-12
_MOST_EVENTS = 1e3


@stored("RateShape")
@dataclass(frozen=True, eq=False)
class RateShape:
    """What a mean and a deviation leave open. Each field has a value for each output."""

    zero: Array  # Where 0 is, in scaled units. With NaN, targets can be negative, and are normal.
    events: Array  # The expected number of events, over (mean / deviation)². It is 1 for Poisson.
    step: Array  # One event in scaled units, if the events are counted, and otherwise 0.

    @classmethod
    def fitted(
        cls, y: Array, mean: Array, variance: Array, exposure: Array, zero: Array, scale: Array
    ) -> "RateShape":
        """From held-out rows' scaled targets, `(rows, outputs)`, and what was predicted of them."""
        totals, ratios = (y - zero) * scale * exposure[:, None], (mean - zero) ** 2 / variance
        zeros = np.sum(y <= zero, axis=0)
        events = [_events(*each) for each in zip(np.nan_to_num(ratios.T), zeros, strict=True)]
        return cls(zero, np.array(events), np.array(list(map(_step, totals.T))) / scale)

    def quantiles(
        self, device: Device, mean: Array, std: Array, exposure: Array, levels: Array
    ) -> Array:
        """`(rows, outputs, levels)`: 0 if there is no event, and otherwise a shifted gamma's."""
        xp, zero = device.xp, device.floats(np.nan_to_num(self.zero))
        size, events = (
            xp.maximum(mean - zero, _TINY)[..., None],
            device.floats(self.events[:, None]),
        )
        v = xp.minimum(xp.maximum(std[..., None] / size, 1e-6), 1e6) ** 2
        none, some = xp.exp(-events / v), -xp.expm1(-events / v)  # The chances of an event.
        # Given that there is one: the level, and the central moments in units of the mean.
        above = xp.minimum(xp.maximum(device.floats(1 - levels) / some, _TINY), 1 - 1e-7)
        variance = xp.maximum(some * v - none, _TINY)
        third = (2 - 1 / events) * (some * v) ** 2 - 3 * some * v * none + none * (1 + none)
        scores = by_output(device, xp.log((1 - above) / above), KNOTS, _SCORES)
        scores = _skewed(device, scores, third / variance**1.5)
        found = size / some * xp.maximum(1 + xp.sqrt(variance) * scores, 0.0)

        step = (device.floats(self.step) / exposure)[..., None]
        counts = xp.maximum(xp.round(found / xp.maximum(step, _TINY)), 1.0)
        found = xp.where(step > 0, counts * step, found) * (device.floats(1 - levels) < some)
        is_normal = device.move(np.isnan(self.zero)) | (mean < zero)
        normal = normal_quantiles(device, mean, std, levels)
        return xp.where(is_normal[..., None], normal, zero[:, None] + found)


def _skewed(device: Device, scores: Array, skewness: Array) -> Array:
    """From normal quantiles to a standardised gamma's (Wilson and Hilferty, 1931)."""
    h = device.xp.maximum(skewness / 6, 1e-6)
    u = device.xp.maximum(scores - h, -1 / h)
    return u * (1 + h * u + (h * u) ** 2 / 3)


def _step(totals: Array) -> float:
    """What the totals are whole multiples of, or 0. A yearly rate weighted by days gives 365."""
    totals = totals[totals > _TINY * totals.max()]
    for step in (totals.min(), 1.0) if len(totals) else ():
        counts = totals / step
        if np.mean(abs(counts - counts.round()) <= 0.01 * counts.clip(0, 1)) > 0.95:
            return float(step)
    return 0.0


def _events(ratios: Array, zeros: int) -> float:
    """The least multiple of `ratios` at which as many rows would have no event as did."""
    from scipy.optimize import brentq

    def excess(events: float) -> float:
        return float(np.exp(-events * ratios).sum()) - zeros - 0.5

    if excess(1.0) <= 0 or excess(_MOST_EVENTS) >= 0:
        return 1.0 if excess(1.0) <= 0 else _MOST_EVENTS
    return float(brentq(excess, 1.0, _MOST_EVENTS, rtol=0.01))


def normal_quantiles(device: Device, mean: Array, std: Array, levels: Array) -> Array:
    scores = device.floats(np.array([NormalDist().inv_cdf(level) for level in levels]))
    return mean[..., None] + std[..., None] * scores
