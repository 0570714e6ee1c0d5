"""The regressor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from .. import costs
from ..backend import Array
from ..checks import as_array, choices, number, per_member, require_finite, unexpected
from ..costs import Cost
from ..tabular.parsing.cells import Unusable
from ..tabular.parsing.numbers import parsed_numbers
from ..tabular.recipes import RECIPES
from ..tabular.regression import Regression
from ..tabular.targets import LOSSES, POSITIVE
from ..tabular.values import ValuePredictor
from .base import MLPEstimator, on_host
from .encoding import TargetScale  # noqa: F401 (Pickles of 0.1.0 look for it here.)
from .settings import with_settings


@with_settings
@dataclass(repr=False, eq=False, kw_only=True)
class MLPRegressor(RegressorMixin, MLPEstimator[ValuePredictor]):  # type: ignore[misc]
    """A small ensemble of networks for one or several numeric targets, with intervals.

    `X` is `(rows, columns)`: an array, a sparse matrix, a frame, a dict or a list of dicts, with
    missing values, text, dates and any units. The defaults need no tuning. A setting that is None
    is chosen from the solver and the data's size, and one that the solver cannot honour raises.

    Args:
        loss: "squared_error"; the robust "absolute_error" and "huber"; "quantile"; "poisson",
            "gamma" and "tweedie" for counts and amounts; or a `Cost` of the scaled targets.
        quantile: The level of `loss="quantile"`. By default 0.5.
        power: That of `loss="tweedie"`, between 1 and 2. By default 1.5.
        noise: For `solver="bayesian"`: the targets' known deviation around the true function, or
            one for each output. With 0 they are exact, and are met. By default it is learnt.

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
    noise: float | Sequence[float] | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss in POSITIVE
        return tags

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch over these rows, at a constant rate and with none held out.

        `X`, `y` and `sample_weight` are as in `fit`. The first call fixes the encoding and the
        targets' scale, so give it a representative batch. Afterwards there are no intervals.
        """
        self._check_settings()
        return self._partial_fit(X, y, sample_weight, self._task())

    def _check_settings(self) -> None:
        super()._check_settings()
        losses = RECIPES[self.solver].losses or LOSSES
        if not isinstance(self.loss, Cost) and self.loss not in losses:
            expected = f"a Cost or {choices(losses)} with solver={self.solver!r}"
            raise unexpected("loss", expected, repr(self.loss))
        for name, loss in ("quantile", "quantile"), ("power", "tweedie"):
            if getattr(self, name) is not None and self.loss != loss:
                raise unexpected(name, f"None unless loss={loss!r}", getattr(self, name))
        if isinstance(self.noise, bool):
            raise unexpected("noise", "a deviation, or None to learn it", self.noise)
        if self.noise is not None and (self.solver, self.loss) != ("bayesian", "squared_error"):
            expected = "None unless solver='bayesian' and loss='squared_error'"
            raise unexpected("noise", expected, repr(self.noise))

    def _task(self) -> Regression:
        cost = self.loss if self.power is None else costs.tweedie(self.power)
        if self.quantile is not None:
            cost = costs.quantile(number("quantile", self.quantile, below=1, positive=True))
        recipe = RECIPES[self.solver]
        noise = None if self.noise is None else np.array(per_member("noise", self.noise))
        return Regression(self.loss, cost, recipe.kind(self), recipe.uses_evidence, noise)

    def _checked(self, y: Array) -> Array:
        y = _numbers(y)
        require_finite("y", y)
        if self.loss in POSITIVE and y.min() < 0:
            raise unexpected("y", f"no negative target for loss={self.loss!r}", y.min())
        if self.loss == "gamma" and y.min() == 0:
            raise unexpected("y", "targets above 0 for loss='gamma'", "0; use loss='tweedie'")
        return y

    @property
    def noise_(self) -> Array:
        """With `solver="bayesian"`: the deviation of each target around the true function."""
        return self.predictor_.noise()

    @property
    def outliers_(self) -> Array:
        """With `solver="bayesian"`: the places of the training rows that the fit left out."""
        if (rows := self.predictor_.outliers) is None:
            raise AttributeError("outliers_ needs a fit with solver='bayesian' and 'squared_error'")
        return rows.copy()

    def predict(
        self,
        X: Any,
        return_std: bool = False,
        noise: bool = True,
        exposure: Any = None,
        return_cov: bool = False,
    ) -> Any:
        """The networks' mean: `(rows,)`, or `(rows, outputs)` for a matrix of targets.

        Args:
            X: The rows, with the columns of `fit`.
            return_std: Whether to return `(mean, std)`, with a new observation's deviation.
            noise: False gives that of the function itself, which needs `solver="bayesian"`.
            exposure: A number, or one for each row, in the units of `sample_weight`. `std` is then
                that of a rate observed over this exposure. The mean stays the rate.
            return_cov: Whether to return `(mean, cov)`, for `solver="bayesian"`. It has the
                squares of `std` on its diagonal: `(rows, rows)`, or `(rows, rows, outputs)`.
        """
        return self._ask("predict", X, return_std, noise, exposure, return_cov)

    def sample_y(
        self, X: Any, n_samples: int = 1, random_state: Any = 0, noise: bool = True
    ) -> Array:
        """With `solver="bayesian"`: draws from the normal distribution that `return_cov` gives.

        The shape is `(rows, n_samples)`, or `(rows, outputs, n_samples)` for a matrix of targets.

        Args:
            X: The rows, with the columns of `fit`. The time grows with the cube of their number.
            n_samples: How many draws, each of them at all the rows.
            random_state: An integer, a `RandomState` or a `Generator`; or None for other draws at
                each call.
            noise: False gives draws of the function itself, and not of new observations.
        """
        return self._ask("sample_y", X, n_samples, random_state, noise)

    def predict_quantiles(
        self, X: Any, levels: Any, noise: bool = True, exposure: Any = None
    ) -> Array:
        """A new observation's quantiles: `(rows, levels)`, or `(rows, outputs, levels)`.

        Args:
            X: The rows, with the columns of `fit`.
            levels: Numbers between 0 and 1. Their quantiles never cross.
            noise: As in `predict`.
            exposure: As in `predict`. Times the exposure, a rate's quantiles are the total's.
        """
        return self._ask("predict_quantiles", X, levels, noise, exposure)

    def jacobian(self, X: Any) -> Array:
        """The predictions' slopes along the columns of `X`, in the user's units.

        The shape is `(rows, columns)`, or `(rows, outputs, columns)` for a matrix of targets.
        Categories, text, dates and missing cells have NaN.
        """
        return self._ask("jacobian", X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on `X` and `y`, with the rows weighted by `sample_weight`."""
        weights = None if sample_weight is None else on_host("sample_weight", sample_weight)
        y, found = _numbers(on_host("y", y)), on_host("y", self.predict(X))
        return float(r2_score(y, found, sample_weight=weights))


def _numbers(y: Array) -> Array:
    """Text is read as a column of `X` is."""
    try:
        y = np.apply_along_axis(parsed_numbers, 0, y) if y.dtype.kind in "OUT" else y
    except Unusable as fault:
        raise Unusable(f"y: {fault}") from None
    return as_array("y", y).astype(np.float64)
