"""The regressor."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from .. import costs
from ..activations import ACTIVATIONS
from ..backend import HOST, Array, to_numpy
from ..checks import as_array, choices, number, require_finite, unexpected
from ..costs import Cost
from ..fitting.solvers.levenberg_marquardt import LIKELIHOODS
from .base import MLPEstimator, Rows, on_host
from .encoded_rows import EncodedRows

_LOSSES = ("squared_error", "absolute_error", "huber", "quantile", "poisson")
_LOSSES_FOR = {  # Every one of these losses accepts the output "exp".
    "lm": tuple(name for name in _LOSSES if costs.cost_for(ACTIVATIONS["exp"], name).curvature),
    "bayesian": tuple(name for name in _LOSSES if name in LIKELIHOODS),
}
_FAR = 1e4
_NORMAL_95 = 1.959964


class TargetScale(NamedTuple):
    """The networks learn `(y - centre) / scale`."""

    centre: Array
    scale: Array
    is_vector: bool


@dataclass(repr=False, eq=False, kw_only=True)
class MLPRegressor(RegressorMixin, MLPEstimator):  # type: ignore[misc]
    """A small ensemble of networks for one or several numeric targets, in any units.

    It takes arrays, sparse matrices and data frames, with gaps and text. The defaults need no
    tuning; `docs/estimators.md` lists the settings. `loss` is "squared_error", "absolute_error",
    "huber", "quantile" (at the level `quantile`), "poisson" or a `Cost` of the scaled targets.
    """

    loss: str | Cost = "squared_error"
    quantile: float | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch over these rows. The first call fixes the encoding and the targets' scale."""
        return self._all_or_nothing(lambda: self._partial_fit((X, y, sample_weight)))

    def _check_settings(self) -> None:
        super()._check_settings()
        losses = _LOSSES_FOR.get(self.solver, _LOSSES)
        if not isinstance(self.loss, Cost) and self.loss not in losses:
            expected = f"a Cost or {choices(losses)} with solver={self.solver!r}"
            raise unexpected("loss", expected, repr(self.loss))
        if self.quantile is not None and self.loss != "quantile":
            raise unexpected("quantile", "None unless loss='quantile'", self.quantile)

    def _cost(self) -> str | Cost:
        return (
            self.loss
            if self.quantile is None
            else costs.quantile(number("quantile", self.quantile, below=1, positive=True))
        )

    def _rows(self, X: Any, y: Any, sample_weight: Any, fresh: bool) -> Rows:
        rows = super()._rows(X, y, sample_weight, fresh)
        y = as_array("y", rows.y).astype(np.float64)
        require_finite("y", y)
        if self.loss == "poisson" and y.min() < 0:
            raise unexpected("y", "no negative target for loss='poisson'", y.min())
        return rows._replace(y=y)

    def _learn_targets(self, rows: Rows, classes: Any) -> tuple[int, str]:
        y = rows.y.reshape(len(rows.y), -1)
        name = self.loss.name if isinstance(self.loss, Cost) else self.loss
        output = self.loss.output if isinstance(self.loss, Cost) else {"poisson": "exp"}.get(name)
        centre = np.zeros(y.shape[1])
        if name == "squared_error":
            centre = np.average(y, axis=0, weights=rows.weights)
        elif not output:
            centre = np.median(y[rows.used], axis=0)
        # Outliers would inflate a standard deviation, which the other losses are chosen to avoid.
        power, distance = 2 if name == "squared_error" else 1, np.abs(y - centre)
        if power == 1 and not output:
            usual = np.quantile(distance[rows.used], 0.95, axis=0, method="lower")
            distance = np.minimum(distance, np.where(usual > 0, usual, np.inf))
        largest = distance.max(axis=0) + HOST.tiny
        scale = largest * np.average((distance / largest) ** power, 0, rows.weights) ** (1 / power)
        scale = np.where(
            scale > 4 * HOST.eps * np.abs(centre) + HOST.tiny, scale, np.maximum(np.abs(centre), 1)
        )
        # The evidence takes the noise of counts from their size.
        keeps_counts = self.solver == "bayesian" and name == "poisson"
        if self.encoding is None or keeps_counts or output not in (None, "exp", "softplus"):
            centre, scale = 0 * centre, np.ones_like(scale)
        self._target, self._noise = TargetScale(centre, scale, rows.y.ndim == 1), None
        return y.shape[1], output or "identity"

    def _targets(self, rows: Rows) -> tuple[Array, Array]:
        y, (centre, scale, _) = rows.y.reshape(len(rows.y), -1), self._target
        if y.shape[1] != len(scale):
            raise unexpected("y", f"{len(scale)} column(s), as before", y.shape[1])
        y = (y - centre) / scale
        if self.loss in ("absolute_error", "huber", "quantile") and self.encoding is not None:
            # The gradient is the same, and an outlier cannot drown the validation loss.
            y = np.clip(y, -_FAR, _FAR)
        return y, rows.weights

    def _after_fit(self, held_out: Rows | None, picks: Array | None) -> None:
        """Find the noise that makes 95% intervals cover the errors on rows not trained on."""
        self._noise = None
        if held_out is None:
            return
        inputs, y = (
            EncodedRows(self.encoder_, held_out.table, "float64"),
            self._targets(held_out)[0],
        )
        home, params = inputs.home, self.result_.params
        picks = np.tile(held_out.used, (len(params), 1)) if picks is None else picks
        errors = []
        with home.active():
            for member, own in zip(params, picks, strict=True):
                for rows in np.array_split(own, 1 + len(own) * inputs.shape[1] // 2**20):
                    if len(rows):
                        found = self.net_(home.floats(member), inputs.read(home.move(rows)))
                        errors.append(np.abs(to_numpy(found) - y[rows]))
        weights = None if held_out.weights is None else held_out.weights[picks.ravel()]
        level = min(1.0, 0.95 * (1 + 1 / len(np.unique(picks))))  # As in conformal prediction.
        bound = np.quantile(
            np.concat(errors), level, axis=0, weights=weights, method="inverted_cdf"
        )
        self._noise = (bound / _NORMAL_95).tolist()

    def _in_units(self, inputs: EncodedRows, scaled: Array, shifted: bool = False) -> Array:
        """Scaled results, whose axis 1 is the outputs, in the user's units and array library."""
        (centre, scale, is_vector), origin = self._target, inputs.table.origin
        wide, shape = inputs.home.at("float64"), (-1,) + (1,) * (scaled.ndim - 2)
        with wide.active():
            values = scaled * wide.floats(scale.reshape(shape)) + wide.floats(
                centre.reshape(shape) * shifted
            )
        if shifted and (np.abs(centre) * origin.eps > 1e-3 * scale).any():
            origin = origin.at(origin.widest)  # float32 cannot tell these targets apart.
        return origin.floats(values[:, 0] if is_vector else values)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The networks' mean, and with `return_std` a new observation's standard deviation."""
        inputs = self._inputs(X, "predict")
        mean = self._map(inputs, lambda params, x, rows: self.net_(params, x).mean(axis=0))
        mean = self._in_units(inputs, mean, shifted=True)
        return (mean, self._in_units(inputs, self._std(inputs))) if return_std else mean

    def _std(self, inputs: EncodedRows) -> Array:
        home, posterior = inputs.home, self.result_.posterior
        if posterior is None and self._noise is None:
            expected = "a fit with rows held out, a validation set or solver='bayesian'"
            raise unexpected(
                "return_std", expected, "none, and training errors understate the noise"
            )
        posterior = posterior and posterior.moved(home.move)

        def work(params: Array, x: Array, rows: slice) -> Array:
            own = (
                (posterior.std(x) ** 2).mean(axis=0)
                if posterior
                else home.floats(np.array(self._noise) ** 2)
            )
            outputs = self.net_(params, x)
            if posterior and self.loss == "poisson":
                own = own + outputs.mean(axis=0)  # A count's variance is its mean.
            return home.xp.sqrt(own + outputs.var(axis=0))

        return self._map(inputs, work)

    def jacobian(self, X: Any) -> Array:
        """The predictions' derivatives by the columns of `X`, in the user's units.

        The shape is `(rows, columns)`, or `(rows, outputs, columns)` for a matrix of targets.
        Categories and missing cells have NaN.
        """
        inputs = self._inputs(X, "jacobian")

        def work(params: Array, x: Array, rows: slice) -> Array:
            return inputs.by_columns(rows, self.net_.jacobian(params, x).mean(axis=0))

        return self._in_units(inputs, self._map(inputs, work, self.net_.sizes[-1]))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination, R²."""
        weights = None if sample_weight is None else on_host(sample_weight)
        return float(r2_score(on_host(y), on_host(self.predict(X)), sample_weight=weights))
