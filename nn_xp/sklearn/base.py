"""What the classifier and the regressor share: from the arguments of `fit` to a predictor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array
from sklearn.utils import check_random_state

from ..backend import HOST, Array, is_array, to_numpy
from ..checks import unexpected
from ..data.targets import checked_weights
from ..fitting.epochs import DivergenceError
from ..tabular.parsing.schema import Schema, Table
from ..tabular.parsing.sources import source_of
from ..tabular.predictor import Predictor
from . import fitting, recipe
from .fitted import Fitted, P
from .fitting import Examples
from .goal import Goal, on_host
from .held_out import Held
from .settings import FULL_BATCH, Settings


class MLPEstimator(Settings, Fitted[P], ABC):
    _kind: Callable[..., P]  # The class of its predictor.

    @abstractmethod
    def _checked(self, y: Array) -> Array:
        """The targets, or an error that says what is wrong with them."""

    @abstractmethod
    def _head(self, y: Array, weights: Array, classes: Any) -> Any:
        """The classes, or the targets' units."""

    @abstractmethod
    def _goal(self, head: Any, y: Array, weights: Array) -> Goal: ...

    def _finished(self, model: P, data: Examples, held: Held | None) -> P:
        """The same with what is learnt after training, such as from rows that were held out."""
        return model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.encoding is not None
        return tags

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
        """Settle how each column is read, and train.

        Args:
            X: The table, `(rows, columns)`.
            y: The targets, `(rows,)` or `(rows, outputs)`.
            sample_weight: `(rows,)`. Only the proportions matter, except that a Bayesian
                "poisson" fit takes them as exposures.
            X_val: A validation set of your own. It chooses the epoch, and no rows are held out.
            y_val: Its targets.
            sample_weight_val: Its weights.
        """
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise unexpected("X_val and y_val", "both, for a validation set", "one missing")
        if X_val is not None and self.early_stopping is False:
            raise unexpected("early_stopping", "True or None with a validation set", False)
        self._check_settings()
        is_warm, given = self.warm_start and self.__sklearn_is_fitted__(), None
        model, data = (
            self._go_on(X, y, sample_weight) if is_warm else self._begin(X, y, sample_weight)
        )
        if X_val is not None:
            try:
                table = _as_in_fit(model, model.table(X_val))
                targets = self._targets(y_val, sample_weight_val, table.length)
                given = Examples(table, self._goal(model.head, *targets))
            except ValueError as error:
                raise ValueError(f"in X_val or y_val: {error}") from None
        with _advice():
            model, held = fitting.fit(self, model, data, given, is_warm)
        return self._adopt(self._finished(model, data, held), data)

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        self._check_settings()
        if self.solver in FULL_BATCH:
            raise unexpected("solver", "'adam' or 'sgd' for partial_fit", repr(self.solver))
        if self.__sklearn_is_fitted__():
            model, data = self._go_on(X, y, sample_weight)
        else:
            model, data = self._begin(X, y, sample_weight, classes, is_stream=True)
        with _advice():
            model = fitting.fit_one_epoch(self, model, data)
        return self._adopt(self._finished(model, data, None), data)

    def _adopt(self, model: P, data: Examples) -> Self:
        """Until this one step, a failure or another thread finds the estimator as it was."""
        self.predictor_, self._fitted_on = model, data.table.origin.place
        return self

    def _begin(
        self, X: Any, y: Any, sample_weight: Any, classes: Any = None, is_stream: bool = False
    ) -> tuple[P, Examples]:
        """An untrained predictor for this data, and the data as it reads it."""
        source = source_of(X)
        y, weights = self._targets(y, sample_weight, source.shape[0])
        head = self._head(y, weights, classes)
        goal = self._goal(head, y, weights)
        if not len(goal.used):
            raise unexpected("class_weight", "a weight above zero for some row", "only zeros")
        schema = Schema.inferred(source, goal.used, self._declared(source.names, source.shape[1]))
        data = Examples(schema.read(source), goal)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        return self._kind(*fitting.blank(self, schema, data, seed, is_stream), head), data

    def _go_on(self, X: Any, y: Any, sample_weight: Any) -> tuple[P, Examples]:
        model = self.predictor_
        table = _as_in_fit(model, self._table(model, X))
        goal = self._goal(model.head, *self._targets(y, sample_weight, table.length))
        net, kind = self.net_, model.encoding.kind
        if self.encoding not in ("auto", kind):
            expected = f"{kind!r}, to go on from the fitted weights"
            raise unexpected("encoding", expected, repr(self.encoding))
        asked = recipe.network(self, len(goal.used), model.encoding, goal.outputs, goal.output)
        fitted_and_asked: dict[str, tuple[object, ...]] = {
            "hidden_layer_sizes": (net.sizes[1:-1], asked.sizes[1:-1]),
            "activation": tuple({f.name for f in each.activation} for each in (net, asked)),
            "n_networks": (len(model.result.params), self.n_networks),
        }
        for name, (wanted, found) in fitted_and_asked.items():
            if getattr(self, name) is not None and wanted != found:
                raise unexpected(name, f"{wanted}, to go on from the fitted weights", found)
        return model, Examples(table, goal._replace(output=net.output.name))

    def _targets(self, y: Any, sample_weight: Any, count: int) -> tuple[Array, Array]:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        y, weights = on_host("y", y), None
        if y.ndim not in (1, 2) or len(y) != count:
            raise unexpected("y", f"a value or a row for each of {count} rows", f"shape {y.shape}")
        if y.dtype.kind == "c":
            raise ValueError("Complex data not supported")
        if sample_weight is not None:
            given = np.full(count, sample_weight) if np.isscalar(sample_weight) else sample_weight
            weights, total = checked_weights(on_host("sample_weight", given), HOST, count)
            if not total:
                raise unexpected("sample_weight", "at least one weight above zero", "only zeros")
        return self._checked(y), None if weights is None else weights.astype(np.float64)


def _as_in_fit(model: Predictor, table: Table) -> Table:
    """A model that began on a wide sparse matrix trains on sparse rows."""
    if len(model.encoding.sparse_column) and is_array(table.numbers):
        return table._replace(numbers=csr_array(to_numpy(table.numbers)))
    return table


@contextmanager
def _advice() -> Iterator[None]:
    try:
        yield
    except DivergenceError as error:
        error.add_note("For an estimator: lower learning_rate_init or weight_decay.")
        raise
