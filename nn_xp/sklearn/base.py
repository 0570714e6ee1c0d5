"""What the classifier and the regressor share: from a table to an objective, and back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ..backend import HOST, Array, backend_named, is_array, to_numpy
from ..checks import unexpected
from ..costs import Cost, cost_for
from ..data.targets import checked_weights
from ..fitting.epochs import DivergenceError
from ..network import MLP
from ..objective import Objective
from ..result import Result
from . import recipe
from .encoded_rows import EncodedRows
from .encoding import Encoder, fit_encoder, with_jumps
from .settings import FULL_BATCH, Settings
from .tables import Table, as_frame, read_table

# Encoded inputs up to this many entries are kept, as are more where a GPU has room for them.
# The others are encoded again in each epoch.
_CACHED_ENTRIES = 2**26


def on_host(values: Any) -> Array:
    """Targets or weights, in whatever form, as a NumPy array."""
    if scipy.sparse.issparse(values):
        return values.toarray()
    if isinstance(
        wrapped := nw.from_native(values, pass_through=True, allow_series=True), nw.Series
    ):
        return wrapped.to_numpy()
    array = to_numpy(values) if is_array(values) else np.asarray(values)
    # NumPy turns a NaN in a list of strings into the text "nan".
    if isinstance(values, list | tuple) and array.dtype.kind == "U":
        cells = np.asarray(values, dtype=object)
        return array if all(isinstance(cell, str) for cell in cells.flat) else cells
    return array


class Rows(NamedTuple):
    """A table with its targets as the user gave them, and its weights if it has any."""

    table: Table
    y: Array
    weights: Array

    @property
    def used(self) -> Array:
        return np.arange(len(self.y)) if self.weights is None else np.flatnonzero(self.weights)


class MLPEstimator(Settings, BaseEstimator, ABC):  # type: ignore[misc]
    result_: Result
    encoder_: Encoder
    _fitted_on: str | None

    @abstractmethod
    def _learn_targets(self, rows: Rows, classes: Any) -> tuple[int, str]:
        """Note the classes or the scale, and return the outputs' number and activation."""

    @abstractmethod
    def _targets(self, rows: Rows) -> tuple[Array, Array]:
        """The targets and the weights that the objective takes."""

    def _cost(self) -> str | Cost | None:
        return None

    def _validation_cost(self) -> str | Cost | None:
        return self._cost()

    def _strata(self, rows: Rows) -> Array | None:
        return None

    def _after_fit(self, held_out: Rows | None, picks: Array | None) -> None:
        """Learn from rows that were not trained on. `picks` has each member's own."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.encoding is not None
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")

    @property
    def net_(self) -> MLP:
        return self.result_.net

    @property
    def n_iter_(self) -> int:
        return self.result_.iterations

    @property
    def loss_curve_(self) -> list[float]:
        """The training loss of each epoch or step, as the networks' mean, in scaled units."""
        return self._curve("loss")

    @property
    def validation_loss_curve_(self) -> list[float]:
        """Likewise on the rows held out. It is empty if there were none."""
        return self._curve("validation_loss")

    def _curve(self, name: str) -> list[float]:
        return [float(row.mean()) for row in self.result_.history.get(name, [])]

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train. With `X_val` and `y_val`, those choose the best epoch and no rows are held out."""
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise unexpected("X_val and y_val", "both, for a validation set", "one missing")
        if X_val is not None and self.early_stopping is False:
            raise unexpected("early_stopping", "True or None with a validation set", False)
        given = None if X_val is None else (X_val, y_val, sample_weight_val)
        return self._all_or_nothing(lambda: self._fit((X, y, sample_weight), given))

    def _all_or_nothing(self, work: Callable[[], None]) -> Self:
        """A fit that fails must not leave a new encoding beside old weights."""
        self._check_settings()
        before = dict(vars(self))
        try:
            work()
        except BaseException as error:
            self.__dict__ = before
            if isinstance(error, DivergenceError):
                error.add_note("For an estimator: lower learning_rate_init or weight_decay.")
            raise
        return self

    def _fit(self, data: tuple[Any, Any, Any], given: tuple[Any, Any, Any] | None) -> None:
        warm = self.warm_start and self.__sklearn_is_fitted__()
        rows = self._begin(data, fresh=not warm)
        objective, held_out, picks, validation = self._objective(rows), None, None, None
        params, used = self.result_.params, rows.used
        if given:
            try:
                held_out = self._rows(*given, fresh=False)
                validation = self._objective(held_out)
            except ValueError as error:
                raise ValueError(f"in X_val or y_val: {error}") from None
        elif recipe.holds_out(self, len(used)):
            split = recipe.folds(self, used, self._strata(rows), len(params), self._seed)
            if split:
                held_out, picks = rows, split[1]
                objective, validation = objective.subset(split[0]), objective.subset(picks)
        if validation is None and self.n_iter_no_change and not recipe.holds_out(self, math.inf):
            raise unexpected(
                "n_iter_no_change", "None without early stopping", self.n_iter_no_change
            )
        if validation:
            validation = validation.replace(
                cost=cost_for(self.net_.output, self._validation_cost())
            )
        params = self._place(objective, params)
        result = recipe.fit(
            self,
            self.encoder_,
            objective,
            params,
            warm,
            validation=validation,
            patience=self.n_iter_no_change if validation else None,
            seed=self._seed + self.n_iter_,
            progress=bool(self.verbose),
        )
        if warm and validation:  # The weights that it started from are a candidate too.
            judge = validation.replace(l2=0.0)
            with judge.backend.active():
                worse = judge.value(result.params) > judge.value(params)
                best = judge.backend.xp.where(worse[:, None], params, result.params)
            result = result if result.posterior else replace(result, params=best)
        history = _joined(self.result_, result)
        self.result_ = replace(result, history=history, state={}).moved(to_numpy)
        self._after_fit(held_out, picks)

    def _partial_fit(self, data: tuple[Any, Any, Any], classes: Any = None) -> None:
        if self.solver in FULL_BATCH:
            raise unexpected("solver", "'adam' or 'sgd' for partial_fit", repr(self.solver))
        objective = self._objective(
            self._begin(data, not self.__sklearn_is_fitted__(), classes, whole=False)
        )
        start = replace(self.result_, params=self._place(objective, self.result_.params))
        options = {"seed": self._seed, "progress": bool(self.verbose)}
        self.result_ = recipe.fit_one_epoch(self, objective, start, **options).moved(to_numpy)
        self._after_fit(None, None)

    def _place(self, objective: Objective, params: Array) -> Array:
        return objective.backend.at(objective.data.precision or "float64").floats(params)

    def _begin(
        self, data: tuple[Any, Any, Any], fresh: bool, classes: Any = None, whole: bool = True
    ) -> Rows:
        """Read the training data. For a fresh model, learn the encoding and draw the weights."""
        rows = self._rows(*data, fresh=fresh)
        self._fitted_on = rows.table.origin.place
        count = len(rows.used)
        if not fresh:
            self._require_same_networks(count)
            return rows
        self._seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        outputs, output = self._learn_targets(rows, classes)
        bins = recipe.bin_count(count, len(rows.table.numeric))
        encoder = fit_encoder(rows.table, rows.used, recipe.encoding_kind(self), bins)
        self.encoder_ = with_jumps(encoder, rows.table, *self._targets(rows))
        if not whole:  # What is constant in a first batch may vary in the next.
            self.encoder_ = replace(self.encoder_, constant=np.zeros_like(self.encoder_.constant))
        net = recipe.network(self, count, len(self.encoder_.sources), outputs, output)
        self.result_ = Result(
            net, recipe.initial_params(self, net, self.encoder_, count, self._seed)
        )
        return rows

    def _require_same_networks(self, count: int) -> None:
        net = self.net_
        asked = recipe.network(self, count, net.sizes[0], net.sizes[-1], net.output.name)
        fitted_and_asked: dict[str, tuple[object, ...]] = {
            "hidden_layer_sizes": (net.sizes[1:-1], asked.sizes[1:-1]),
            "activation": tuple({f.name for f in each.activation} for each in (net, asked)),
            "n_networks": (len(self.result_.params), self.n_networks),
        }
        if self.encoding not in ("auto", self.encoder_.kind):
            expected = f"{self.encoder_.kind!r}, to go on from the fitted weights"
            raise unexpected("encoding", expected, repr(self.encoding))
        for name, (wanted, found) in fitted_and_asked.items():
            if getattr(self, name) is not None and wanted != found:
                raise unexpected(name, f"{wanted}, to go on from the fitted weights", found)

    def _table(self, X: Any, fresh: bool = False) -> Table:
        if fresh:
            table = read_table(X)
        elif as_frame(X) is not None:  # Wrong names are the better message than wrong types.
            validate_data(self, X, reset=False, skip_check_array=True)
            return read_table(X, self.encoder_.category_column)
        else:
            table = read_table(X, self.encoder_.category_column)
        validate_data(self, X, reset=fresh, skip_check_array=True)
        return table

    def _rows(self, X: Any, y: Any, sample_weight: Any, fresh: bool) -> Rows:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        table, y, weights = self._table(X, fresh), on_host(y), None
        if y.ndim not in (1, 2) or len(y) != table.count:
            raise unexpected(
                "y", f"a value or a row for each of {table.count} rows", f"shape {y.shape}"
            )
        if y.dtype.kind == "c":
            raise ValueError("Complex data not supported")
        if sample_weight is not None:
            given = np.full(len(y), sample_weight) if np.isscalar(sample_weight) else sample_weight
            weights, total = checked_weights(on_host(given), HOST, len(y))
            if not total:
                raise unexpected("sample_weight", "at least one weight above zero", "only zeros")
        return Rows(table, y, weights)

    def _objective(self, rows: Rows) -> Objective:
        table, full_batch = rows.table, self.solver in FULL_BATCH
        # The noise of minibatches is far above float32's rounding.
        x: Any = EncodedRows(
            self.encoder_, table, table.origin.precision if full_batch else "float32"
        )
        home, device = x.home, self.device
        target, entries = home if device is None else backend_named(device), math.prod(x.shape)
        is_small = entries <= _CACHED_ENTRIES and is_array(table.numbers)
        if is_small or target.has_room_for(entries * np.dtype(x.precision).itemsize):
            home, x = target, x.whole(target)
        y, weights = self._targets(rows)
        if weights is not None:  # Only their proportions matter.
            weights = home.move(weights / (weights.sum() / np.count_nonzero(weights) or 1))
        l2 = (
            (1e-4 if self.solver in ("lbfgs", "cg", "rprop") else 0.0)
            if self.alpha is None
            else self.alpha
        )
        return Objective(
            self.net_,
            x,
            home.move(y),
            self._cost(),
            l2,
            penalize_bias=self.solver == "bayesian",
            sample_weight=weights,
            device=device,
        )

    def _inputs(self, X: Any, method: str) -> EncodedRows:
        """The rows to predict for. Predictions are computed where `X` is."""
        check_is_fitted(self)
        table = self._table(X)
        if get_config()["array_api_dispatch"] and self._fitted_on not in (None, table.origin.place):
            raise ValueError(
                f"With array_api_dispatch, {type(self).__name__}.{method}() must use the same "
                f"namespace as fit: expected {self._fitted_on}, found {table.origin.place}"
            )
        return EncodedRows(self.encoder_, table, table.origin.precision)

    def _map(
        self, inputs: EncodedRows, work: Callable[[Array, Array, slice], Array], width: int = 1
    ) -> Array:
        """Join `work(params, x, rows)` over blocks of rows."""
        home = inputs.home
        with home.active():
            params = home.floats(self.result_.params)
            parts = [work(params, inputs.read(rows), rows) for rows in inputs.blocks(width)]
            return home.xp.concat(parts)


def _joined(earlier: Result, later: Result) -> dict[str, Array]:
    """Both histories, with NaN for a curve where a run did not have it."""
    members = len(later.params)

    def curve(run: Result, name: str) -> Array:
        return run.history.get(name, np.full((run.iterations, members), np.nan)).reshape(
            -1, members
        )

    names = earlier.history | later.history
    return {name: np.concat([curve(earlier, name), curve(later, name)]) for name in names}
