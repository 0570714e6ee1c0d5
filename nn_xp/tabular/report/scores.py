"""The usual scores, each with its standard error. All are means over the outputs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from ...backend import Array
from ...costs import Cost, constant_of

PERFECT = {"R²": 1.0, "ROC AUC": 1.0, "Accuracy": 1.0}  # The others are 0 at best.
_TINY = 1e-15
_LEAST_OF_A_LABEL = 5  # Fewer rows do not show the standard error of an AUC.


class Observed(NamedTuple):
    y: Array  # (rows, outputs), in the user's units, or 0 and 1.
    shares: Array  # The rows' weights, which add up to 1.
    clusters: Array  # Rows of one cluster are not independent.

    def mean(self, values: Array) -> Array:
        return self.shares @ values

    def standard_error(self, influence: Array) -> float:
        """Of a score that a row changes by about its share times its `influence`."""
        centred = influence - self.mean(influence)
        return float(np.linalg.norm(np.bincount(self.clusters, self.shares * centred)))


# From the predictions to a score for each output, and each row's influence on it.
Score: TypeAlias = Callable[[Observed, Array], tuple[Array, Array]]


def _mean_of(loss: Callable[[Array, Array], Array]) -> Score:
    def score(observed: Observed, predicted: Array) -> tuple[Array, Array]:
        losses = loss(observed.y, predicted)
        return observed.mean(losses), losses

    return score


def _rmse(observed: Observed, predicted: Array) -> tuple[Array, Array]:
    squares = (observed.y - predicted) ** 2
    root = np.sqrt(observed.mean(squares))
    return root, squares / (2 * root)


def _r2(observed: Observed, predicted: Array) -> tuple[Array, Array]:
    left, total = (observed.y - predicted) ** 2, (observed.y - observed.mean(observed.y)) ** 2
    share = observed.mean(left) / observed.mean(total)
    return 1 - share, (share * total - left) / observed.mean(total)


def _auc(observed: Observed, predicted: Array) -> tuple[Array, Array]:
    """The influence is DeLong's (1988). Labels that never vary are left out."""
    scores, influences = [], []
    for y, own in zip(observed.y.T, predicted.T, strict=True):
        levels, rate = np.unique(own, return_inverse=True)[1], observed.mean(y)
        no, yes = (np.bincount(levels, observed.shares * each) for each in (1 - y, y))
        below, above = no.cumsum() - no / 2, yes[::-1].cumsum()[::-1] - yes / 2
        wins = np.where(y, below[levels] / (1 - rate), above[levels] / rate)
        if np.ptp(y):
            scores.append(observed.mean(y * wins) / rate)
            influences.append((wins - scores[-1]) / np.where(y, rate, 1 - rate))
            influences[-1] += 0 if min(y.sum(), (1 - y).sum()) >= _LEAST_OF_A_LABEL else np.nan
    return np.array(scores or [np.nan]), np.transpose(influences or [np.nan * observed.shares])


def _deviance(power: float, y: Array, mean: Array) -> Array:
    from scipy.special import xlogy

    if power == 1:
        return 2 * (xlogy(y, y / mean) - y + mean)
    if power == 2:
        return 2 * (np.log(mean / y) + y / mean - 1)
    a, b = 1 - power, 2 - power
    return 2 * (y**b / (a * b) - y * mean**a / a + mean**b / b)


def _pinball(level: float, y: Array, predicted: Array) -> Array:
    return (y - predicted) * (level - (y < predicted))


def _of_the_class(y: Array, values: Array) -> Array:
    return np.sum(y * values, axis=1, keepdims=True)


def _name_and_constant(cost: str | Cost | None) -> tuple[str | None, float | None]:
    return (cost.name, constant_of(cost)) if isinstance(cost, Cost) else (cost, None)


def quantile_of(cost: str | Cost | None) -> float | None:
    """The level that it aims at, or None for the mean."""
    name, level = _name_and_constant(cost)
    return level or 0.5 if name in ("quantile", "absolute_error") else None


def best_constant(y: Array, weights: Array, quantile: float | None) -> Array:
    if quantile is None:
        return np.average(y, 0, weights)
    return np.quantile(y, quantile, 0, method="inverted_cdf", weights=weights)


def of_values(cost: str | Cost) -> dict[str, Score]:
    found = {"RMSE": _rmse, "MAE": _mean_of(lambda y, own: abs(y - own)), "R²": _r2}
    name, constant = _name_and_constant(cost)
    if power := {"poisson": 1, "gamma": 2, "tweedie": constant or 1.5}.get(str(name)):
        return {f"{str(name).title()} deviance": _mean_of(partial(_deviance, power))} | found
    if name == "quantile":
        return {"Pinball loss": _mean_of(partial(_pinball, constant or 0.5))} | found
    return found


OF_LABELS: dict[str, Score] = {
    "Log loss": _mean_of(lambda y, p: -np.log(np.where(y, p, 1 - p).clip(_TINY))),
    "Brier score": _mean_of(lambda y, p: (y - p) ** 2),
    "ROC AUC": _auc,
    "Accuracy": _mean_of(lambda y, p: 1.0 * (y == (p > 0.5))),
}
OF_CLASSES: dict[str, Score] = {
    "Log loss": _mean_of(lambda y, p: -np.log(_of_the_class(y, p).clip(_TINY))),
    "Brier score": _mean_of(lambda y, p: np.sum((y - p) ** 2, axis=1, keepdims=True)),
    "Accuracy": _mean_of(lambda y, p: np.take_along_axis(y, p.argmax(axis=1)[:, None], axis=1)),
}
