"""The regressor."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from .. import costs
from ..activations import ACTIVATIONS
from ..backend import HOST, Array, precision_of
from ..checks import as_array, choices, number, require_finite, unexpected
from ..costs import Cost
from ..fitting.solvers.bayesian import LIKELIHOODS
from ..tabular.inputs import Inputs
from ..tabular.values import Units, ValuePredictor
from . import held_out, sensitivity
from .base import MLPEstimator
from .encoding import TargetScale  # noqa: F401 (Pickles of 0.1.0 look for it here.)
from .fitting import Examples
from .goal import Goal, on_host
from .held_out import Held
from .noise import MIN_ROWS, fit_spread
from .outliers import warn_of_far_targets
from .settings import with_settings

_ROBUST, _POSITIVE = ("absolute_error", "huber", "quantile"), ("poisson", "gamma", "tweedie")
_LOSSES = ("squared_error", *_ROBUST, *_POSITIVE)
_LOSSES_FOR = {  # Every one of these losses accepts the output "exp".
    "lm": tuple(name for name in _LOSSES if costs.cost_for(ACTIVATIONS["exp"], name).curvature),
    "bayesian": tuple(name for name in _LOSSES if name in LIKELIHOODS),
}
_FAR = 1e4


@with_settings
@dataclass(repr=False, eq=False, kw_only=True)
class MLPRegressor(RegressorMixin, MLPEstimator[ValuePredictor]):  # type: ignore[misc]
    """A small ensemble of networks for one or several numeric targets, with intervals.

    `X` is `(rows, columns)`: an array, a sparse matrix, a frame, a dict or a list of dicts, with
    gaps, text, dates and any units. The defaults need no tuning. A setting that is None is chosen
    from the solver and the size of the data, and one that the solver cannot honour raises.

    Args:
        loss: "squared_error"; the robust "absolute_error" and "huber"; "quantile"; "poisson",
            "gamma" and "tweedie" for counts and amounts; or a `Cost` of the scaled targets.
        quantile: The level of `loss="quantile"`. By default 0.5.
        power: That of `loss="tweedie"`, between 1 and 2. By default 1.5.

    Examples:
        >>> from nn_xp.sklearn import MLPRegressor
        >>> rng = np.random.default_rng(0)
        >>> X = rng.uniform(0, 100, (1000, 1))
        >>> model = MLPRegressor(random_state=0).fit(X, rng.normal(3 * X[:, 0], 10))
        >>> mean, std = model.predict([[50]], return_std=True)
        >>> mean.round(-1), std.round(-1)
        (array([150.]), array([10.]))
    """

    loss: str | Cost = "squared_error"
    quantile: float | None = None
    power: float | None = None
    _kind = ValuePredictor

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss in _POSITIVE
        return tags

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch over these rows, at a constant rate and with none held out.

        `X`, `y` and `sample_weight` are as in `fit`. The first call fixes the encoding and the
        targets' scale, so give it a representative batch. Afterwards there are no intervals.
        """
        return self._partial_fit(X, y, sample_weight)

    def _check_settings(self) -> None:
        super()._check_settings()
        losses = _LOSSES_FOR.get(self.solver, _LOSSES)
        if not isinstance(self.loss, Cost) and self.loss not in losses:
            expected = f"a Cost or {choices(losses)} with solver={self.solver!r}"
            raise unexpected("loss", expected, repr(self.loss))
        for name, loss in ("quantile", "quantile"), ("power", "tweedie"):
            if getattr(self, name) is not None and self.loss != loss:
                raise unexpected(name, f"None unless loss={loss!r}", getattr(self, name))

    def _cost(self) -> str | Cost:
        if self.quantile is not None:
            return costs.quantile(number("quantile", self.quantile, below=1, positive=True))
        return self.loss if self.power is None else costs.tweedie(self.power)

    def _output(self) -> str | None:
        """The output activation, if the loss needs one."""
        if isinstance(self.loss, Cost):
            return self.loss.output
        return "exp" if self.loss in _POSITIVE else None

    def _checked(self, y: Array) -> Array:
        y = as_array("y", y).astype(np.float64)
        require_finite("y", y)
        if self.loss in _POSITIVE and y.min() < 0:
            raise unexpected("y", f"no negative target for loss={self.loss!r}", y.min())
        if self.loss == "gamma" and y.min() == 0:
            raise unexpected("y", "targets above 0 for loss='gamma'", "0; use loss='tweedie'")
        return y

    def _head(self, y: Array, weights: Array, classes: Any) -> Units:
        is_vector, y = y.ndim == 1, y.reshape(len(y), -1)
        name, output = self.loss.name if isinstance(self.loss, Cost) else self.loss, self._output()
        used = slice(None) if weights is None else weights > 0
        if self.loss in ("squared_error", "poisson"):
            warn_of_far_targets(y[used], np.arange(len(y))[used])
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
        # The evidence takes the noise of counts from their size.
        keeps_counts = self.solver == "bayesian" and name == "poisson"
        if self.encoding is None or keeps_counts or output not in (None, "exp", "softplus"):
            centre, scale = 0 * centre, np.ones_like(scale)
        return Units(centre, scale, is_vector, are_counts=name == "poisson")

    def _goal(self, head: Units, y: Array, weights: Array) -> Goal:
        y = y.reshape(len(y), -1)
        if y.shape[1] != len(head.scale):
            raise unexpected("y", f"{len(head.scale)} column(s), as before", y.shape[1])
        y = (y - head.centre) / head.scale
        if self.loss in _ROBUST and self.encoding is not None:
            # The gradient is the same, and an outlier cannot drown the validation loss.
            y = np.clip(y, -_FAR, _FAR)
        cost = self._cost()
        return Goal(y, weights, y.shape[1], self._output() or "identity", cost, cost)

    def _finished(self, model: ValuePredictor, data: Examples, held: Held | None) -> ValuePredictor:
        (table, goal), spread = data, None
        if held and not model.result.posterior and len(sample := held.sample()[0]) >= MIN_ROWS:
            zero = (0 - model.head.centre) / model.head.scale
            zero = np.where(goal.y[goal.used].min(axis=0) >= zero, zero, np.nan)
            rows = held_out.predictions(model, held)
            curves = sensitivity.curvature(model, held.inputs, sample), model.is_trend
            spread = fit_spread(rows, zero, curves, self.loss, model.seed)
        elif not model.result.posterior:
            return replace(model, spread=None, gap_variance=None)
        inputs = Inputs(model.encoding, table, precision_of(model.result.params) or "float64")
        of_gaps = sensitivity.gap_variance(model, inputs, goal)
        return replace(model, spread=spread, gap_variance=of_gaps)

    @property
    def noise_(self) -> Array:
        """With `solver="bayesian"`: the deviation of each target around the true function."""
        return self.predictor_.noise()

    def predict(self, X: Any, return_std: bool = False, noise: bool = True) -> Any:
        """The networks' mean: `(rows,)`, or `(rows, outputs)` for a matrix of targets.

        Args:
            X: The rows, with the columns of `fit`.
            return_std: Whether to return `(mean, std)`, with a new observation's deviation.
            noise: False gives that of the function itself, which needs `solver="bayesian"`.
        """
        predictor, table = self._ready(X, "predict")
        return predictor.predict(table, return_std, noise)

    def predict_quantiles(self, X: Any, levels: Any, noise: bool = True) -> Array:
        """A new observation's quantiles: `(rows, levels)`, or `(rows, outputs, levels)`.

        Args:
            X: The rows, with the columns of `fit`.
            levels: Numbers between 0 and 1. Their quantiles never cross.
            noise: As in `predict`.
        """
        predictor, table = self._ready(X, "predict_quantiles")
        return predictor.predict_quantiles(table, levels, noise)

    def jacobian(self, X: Any) -> Array:
        """The predictions' slopes along the columns of `X`, in the user's units.

        The shape is `(rows, columns)`, or `(rows, outputs, columns)` for a matrix of targets.
        Categories, text, dates and missing cells have NaN.
        """
        predictor, table = self._ready(X, "jacobian")
        return predictor.jacobian(table)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on `X` and `y`, with the rows weighted by `sample_weight`."""
        weights = None if sample_weight is None else on_host("sample_weight", sample_weight)
        y, found = on_host("y", y), on_host("y", self.predict(X))
        return float(r2_score(y, found, sample_weight=weights))
