"""From numbers to the targets of a fit."""

from dataclasses import dataclass, replace

import numpy as np

from .. import costs
from ..backend import HOST, Array
from ..checks import unexpected, warn
from ..costs import Cost
from .parsing.terms import Terms
from .targets import POSITIVE, ROBUST, Targets, are_amounts
from .values import Units, ValuePredictor

_FAR = 1e4
_APART, _LEAST_OTHER_VALUES = 30, 3
_LEVELS, _ROWS_PER_LEVEL, _SIZES, _GROWTH = 5, 3, 10.0, 0.4
# Like the squared error, it is least at the mean. But it lets small levels count too.
_OF_A_LOG_LINK = costs.tweedie(1.5)


@dataclass(frozen=True)
class Regression:
    """The task of a regressor's fit."""

    loss: str | Cost
    cost: str | Cost  # The same with its constant.
    encoding: str | None
    keeps_counts: bool  # The evidence takes the noise of counts from their size.
    noise: Array = None  # The known deviation of all targets or of each.
    predictor = ValuePredictor

    @property
    def _output(self) -> str | None:
        """The output activation, if the loss needs one."""
        if isinstance(self.loss, Cost):
            return self.loss.output
        return "exp" if self.loss in POSITIVE else None

    def head(self, y: Array, weights: Array) -> Units:
        is_vector, y = y.ndim == 1, y.reshape(len(y), -1)
        name, output = self.loss.name if isinstance(self.loss, Cost) else self.loss, self._output
        used = slice(None) if weights is None else weights > 0
        if self.loss in ("squared_error", "poisson"):
            _warn_of_far_targets(y[used], np.arange(len(y))[used])
        y, weights = y[used], None if weights is None else weights[used]
        centre = np.zeros(y.shape[1])
        if name == "squared_error":
            centre = np.average(y, axis=0, weights=weights)
        elif not output:
            centre = np.median(y, axis=0)
        # Outliers would inflate a standard deviation, which the other losses are chosen to avoid.
        power, distance = 2 if name == "squared_error" else 1, np.abs(y - centre)
        if power == 1 and not output:
            usual = np.quantile(distance, 0.95, axis=0, method="lower")
            distance = np.minimum(distance, np.where(usual > 0, usual, np.inf))
        largest = distance.max(axis=0) + HOST.tiny
        scale = largest * np.average((distance / largest) ** power, 0, weights) ** (1 / power)
        scale = np.where(
            scale > 4 * HOST.eps * np.abs(centre) + HOST.tiny, scale, np.maximum(np.abs(centre), 1)
        )
        is_kept = self.keeps_counts and name == "poisson"
        if self.encoding is None or is_kept or output not in (None, "exp", "softplus"):
            centre, scale = 0 * centre, np.ones_like(scale)
        units, least = Units(centre, scale, is_vector, name == "poisson"), y.min(axis=0)
        if output == "exp" and not self.keeps_counts:
            return replace(units, has_log_link=True)
        if self.encoding != "robust" or output or (least < 0).all():
            return units
        return replace(units, floor=np.where(least < 0, -(_FAR**2), (least / 100 - centre) / scale))

    def with_log_link(self, head: Units, y: Array, rows: Array, terms: list[Terms]) -> Units:
        """If a category's levels differ greatly in size, and their targets vary in proportion."""
        y = y.reshape(len(y), -1)[rows]
        if self.loss != "squared_error" or not are_amounts(y):
            return head
        y = np.maximum(y, 0)
        categories = (each.take(rows) for each in terms if np.diff(each.starts).max() == 1)
        if not any(all(_are_proportional(own, terms) for own in y.T) for terms in categories):
            return head
        return Units(0 * head.centre, y.mean(axis=0), head.is_vector, False, has_log_link=True)

    def noises(self, head: Units) -> Array:
        """Each output's in scaled units, or None."""
        if np.shape(self.noise) not in ((), head.scale.shape):
            expected = f"a number, or one for each of {len(head.scale)} output(s)"
            raise unexpected("noise", expected, f"{len(self.noise)}; for rows, use sample_weight")
        return None if self.noise is None else self.noise / head.scale

    def targets(self, head: Units, y: Array, weights: Array) -> Targets:
        y = y.reshape(len(y), -1)
        if y.shape[1] != len(head.scale):
            raise unexpected("y", f"{len(head.scale)} column(s), as before", y.shape[1])
        if head.has_log_link and y.min() < 0:
            warn(f"y: negative targets, such as {y.min():g}, count as 0 under the fit's log link")
            y = np.maximum(y, 0)
        y, cost = (y - head.centre) / head.scale, self.cost
        if head.has_log_link and self.loss == "squared_error":
            cost = _OF_A_LOG_LINK
        if self.loss in ROBUST and self.encoding is not None:
            # The gradient is the same, and an outlier cannot drown the validation loss.
            y = np.clip(y, -_FAR, _FAR)
        output = "exp" if head.has_log_link else self._output or "identity"
        return Targets(y, weights, y.shape[1], output, cost, cost)


def _are_proportional(y: Array, terms: Terms) -> bool:
    """By Taylor's law: the slope of the levels' log deviations against their log means."""
    counts, y = np.bincount(terms.indices), y[terms.rows]
    means = np.bincount(terms.indices, y) / counts.clip(1)
    variances = np.bincount(terms.indices, (y - means[terms.indices]) ** 2) / (counts - 1).clip(1)
    kept = (counts >= _ROWS_PER_LEVEL) & (variances > 0)
    if kept.sum() < _LEVELS or 2 * counts[kept].sum() < len(y):
        return False
    sizes = np.log(means[kept])
    if np.ptp(np.quantile(sizes, [0.05, 0.95])) < np.log(_SIZES):
        return False
    return bool(np.polyfit(sizes, np.log(variances[kept]) / 2, 1)[0] > _GROWTH)


def _far_off(values: Array) -> Array:
    """The places of a few values that are many times as far from the median as all the others."""
    distances = np.abs(values - np.quantile(values, 0.5, method="lower"))
    distinct = np.unique(distances)[_LEAST_OTHER_VALUES - 1 :]
    tail = distinct[-max(3, len(distinct) // 10) - 1 :]
    reach = tail[:-1][tail[1:] / _APART > tail[:-1]].min(initial=np.inf)
    far = np.flatnonzero(distances > reach)
    return far if 3 * len(far) <= len(values) else far[:0]


def _warn_of_far_targets(y: Array, rows: Array) -> None:
    """They may mark failed runs, as -9999 does, or be a narrow peak. Only the user can say."""
    for column, values in enumerate(y.T):
        if len(far := _far_off(values)):
            name = f"y, column {column}" if y.shape[1] > 1 else "y"
            firsts = np.union1d(far[:3], far[np.unique(values[far], return_index=True)[1]])
            found = ", ".join(f"{values[i]:g} in row {rows[i]}" for i in firsts[:10])
            warn(
                f"{name}: {len(far)} target(s) lie far from all the others and can dominate the "
                f"fit: {found}. If they are errors, drop those rows or give them a weight of 0"
            )
            return
