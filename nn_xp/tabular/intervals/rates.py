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
        is_fraction = ~(
            abs(totals - totals.round()) <= 0.01 * totals.clip(0, 1)
        )  # Rates come rounded.
        are_counts = is_fraction.sum(axis=0) < 0.05 * (len(y) - zeros)
        return cls(zero, np.array(events), are_counts / scale)

    def quantiles(
        self, device: Device, mean: Array, std: Array, exposure: Array, levels: Array
    ) -> Array:
        """`(rows, outputs, levels)`: 0 if there is no event, and otherwise a gamma's."""
        xp, zero = device.xp, device.floats(np.nan_to_num(self.zero))
        size = xp.maximum(mean - zero, _TINY)
        ratio = (size / xp.maximum(std, _TINY)) ** 2
        some = xp.maximum(-xp.expm1(-device.floats(self.events) * ratio), _TINY)[..., None]
        # The level, the mean and the squared relative deviation, given that there is an event.
        above = xp.minimum(device.floats(1 - levels) / some, 1 - 1e-7)
        scores = by_output(device, xp.log((1 - above) / above), KNOTS, _SCORES)
        ninth = xp.maximum(some * (1 + 1 / ratio[..., None]) - 1, _TINY) / 9
        cubes = xp.maximum(1 - ninth + scores * xp.sqrt(ninth), 0.0) ** 3  # Wilson and Hilferty.
        found = size[..., None] / some * cubes

        step = (device.floats(self.step) / exposure)[..., None]
        counts = xp.maximum(xp.round(found / xp.maximum(step, _TINY)), 1.0)
        found = xp.where(step > 0, counts * step, found) * (device.floats(1 - levels) < some)
        is_normal = device.move(np.isnan(self.zero)) | (mean < zero)
        normal = normal_quantiles(device, mean, std, levels)
        return xp.where(is_normal[..., None], normal, zero[:, None] + found)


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
