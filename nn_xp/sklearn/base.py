"""What the classifier and the regressor share: from the arguments of `fit` to a predictor."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import check_random_state

from ..backend import HOST, Array, has_masked_entries, is_array, to_numpy
from ..checks import unexpected, within
from ..data.targets import checked_weights
from ..fitting.epochs import DivergenceError
from ..gaussian_process import has_kernel
from ..network import MLP
from ..tabular.classification import Classification
from ..tabular.fit import Data, Examples, Fit
from ..tabular.parsing.cells import cells_of
from ..tabular.parsing.sources import Source, is_sparse, source_of
from ..tabular.predictor import Predictor
from ..tabular.recipes.minibatch import MinibatchRecipe
from ..tabular.regression import Regression
from ..tabular.streaming import one_epoch
from .fitted import Fitted, P
from .settings import CheckedSettings


class MLPEstimator(CheckedSettings, Fitted[P], ABC):
    __metadata_request__fit: ClassVar = {"groups": True}  # As scikit-learn's splitters do.

    @abstractmethod
    def _checked(self, y: Array) -> Array:
        """The targets, or an error that says what is wrong with them."""

    @abstractmethod
    def _task(self) -> Classification | Regression: ...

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
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Settle how each column is read, and train.

        Args:
            X: The table, `(rows, columns)`.
            y: The targets, `(rows,)` or `(rows, outputs)`.
            sample_weight: `(rows,)`. Only the proportions matter, except that they are the unit of
                a prediction's `exposure`, and that a Bayesian "poisson" fit takes them as such.
            groups: `(rows,)`, such as each row's patient. A group's rows share a fold, so that
                scores and intervals hold for new groups. By default they are found in `X`.
            X_val: A validation set of your own. It chooses the epoch, in place of held-out rows.
            y_val: Its targets.
            sample_weight_val: Its weights.
        """
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise unexpected("X_val and y_val", "both, for a validation set", "one missing")
        if X_val is not None and self.early_stopping is False:
            raise unexpected("early_stopping", "True or None with a validation set", False)
        self._check_settings()
        is_warm, given = self.warm_start and self.__sklearn_is_fitted__(), None
        # A Gaussian process has no weights to go on from, but its hyperparameters save the search.
        earlier = self.result_ if is_warm and has_kernel(self.net_) else None
        fit = Fit(self, self._task(), earlier)
        data = self._data(X, y, sample_weight, groups, is_warm)
        is_warm = is_warm and not earlier
        validates = X_val is not None or fit.recipe.holds_out(self, len(data.y))
        model, examples = self._start(fit, data, is_warm, validates, is_stream=False)
        if X_val is not None:
            with within("X_val or y_val"):
                given = fit.resume(model, self._data(X_val, y_val, sample_weight_val), False)[1]
        with _advice():
            return self._adopt(fit.trained(model, examples, given, is_warm), data)

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, task: Any) -> Self:
        fit, is_warm = Fit(self, task), self.__sklearn_is_fitted__()
        if not isinstance(fit.recipe, MinibatchRecipe):
            raise unexpected("solver", "'adam' or 'sgd' for partial_fit", repr(self.solver))
        if is_warm and has_kernel(self.net_):
            found = "a Gaussian process; fit with hidden_layer_sizes, or start from a clone"
            raise unexpected("partial_fit", "networks to go on from", found)
        data = self._data(X, y, sample_weight, None, is_warm)
        with _advice():
            return self._adopt(one_epoch(fit, *self._start(fit, data, is_warm, False, True)), data)

    def _adopt(self, model: Any, data: Data) -> Self:
        """Until this one step, a failure or another thread finds the estimator as it was."""
        self.predictor_, self._fitted_on = model, data.source.origin.place
        return self

    def _start(
        self, fit: Fit, data: Data, is_warm: bool, validates: bool, is_stream: bool
    ) -> tuple[Predictor, Examples]:
        if not is_warm:
            codes = self._declared(data.source.names, data.source.shape[1])
            directions = self._directions(data.source.names, data.source.shape[1])
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
            return fit.begin(data, codes, directions, seed, validates, is_stream)
        model, examples = fit.resume(self.predictor_, data, learns_terms=not is_stream)
        self._require_fitted_settings(fit, model, examples)
        self._require_fitted_constraints(model, data.source)
        return model, examples

    def _require_fitted_settings(self, fit: Fit, model: Predictor, examples: Examples) -> None:
        """Those that are given must suit the fitted weights."""
        net, pairs = self.net_, dict[str, tuple[object, ...]]()
        assert isinstance(net, MLP)
        if self.hidden_layer_sizes is not None or self.activation is not None:
            asked = fit.recipe.network(self, model.encoding, examples.targets)
            pairs["hidden_layer_sizes"] = net.sizes[1:-1], asked.sizes[1:-1]
            pairs["activation"] = tuple({f.name for f in each.activation} for each in (net, asked))
        if self.time_limit is None:  # Otherwise the fit may have had time for fewer.
            pairs["n_networks"] = len(model.result.params), self.n_networks
        if self.encoding != "auto":
            pairs["encoding"] = repr(model.encoding.kind), repr(self.encoding)
        for name, (wanted, found) in pairs.items():
            if wanted != found and (name == "encoding" or getattr(self, name) is not None):
                raise unexpected(name, f"{wanted}, to go on from the fitted weights", found)

    def _require_fitted_constraints(self, model: Predictor, source: Source) -> None:
        if self.monotonic_cst is None and model.encoding.directions is None:
            return
        schema, encoding = model.schema, model.encoding
        asked = self._directions(source.names, source.shape[1])[list(schema.order_in(source))]
        fitted = np.zeros(schema.width, np.int64)
        fitted[schema.layout.number_column[encoding.dense_column]] = encoding.number_directions
        for i in np.flatnonzero(asked != fitted).tolist():
            if schema.columns[i].number_kinds + schema.columns[i].term_kinds:
                expected = (
                    f"{fitted[i]} for column {schema.name(i)}, to go on from the fitted weights"
                )
                raise unexpected("monotonic_cst", expected, asked[i])

    def _data(
        self, X: Any, y: Any, sample_weight: Any, groups: Any = None, is_warm: bool = False
    ) -> Data:
        source = self._source(X) if is_warm else source_of(X)
        count = source.shape[0]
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
        weights = None if weights is None else weights.astype(np.float64)
        return Data(
            source, self._checked(y), weights, None if groups is None else _keys(groups, count)
        )


def _keys(groups: Any, count: int) -> Array:
    """A number from 0 to 1 for each row, which follows from its group's label alone."""
    labels = on_host("groups", groups)
    if labels.shape not in ((count,), (count, 1)):
        found = f"shape {labels.shape}" if labels.ndim else f"{groups!r}; pass the column itself"
        raise unexpected("groups", f"a label for each of {count} rows", found)
    distinct, codes = cells_of(labels.ravel())
    if None in distinct or len(distinct) < 2:
        found = "a missing label" if None in distinct else "one group"
        raise unexpected("groups", "two groups or more, with no label missing", found)
    if len(distinct) == count:  # They say nothing, so groups are looked for as usual.
        return None
    return np.array([zlib.crc32(ascii(label).encode()) / 2**32 for label in distinct])[codes]


def on_host(name: str, values: Any) -> Array:
    """Targets or weights, in whatever form, as a NumPy array."""
    if type(values) is np.ndarray:
        return values
    if has_masked_entries(values):
        raise unexpected(name, "no missing values", "masked entries; drop those rows")
    if is_sparse(values):
        return values.toarray()
    wrapped = nw.from_native(values, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.Series):
        return wrapped.to_numpy()
    array = to_numpy(values) if is_array(values) else np.asarray(values)
    # NumPy turns a NaN in a list of strings into the text "nan".
    if isinstance(values, list | tuple) and array.dtype.kind == "U":
        cells = np.asarray(values, dtype=object)
        return array if all(isinstance(cell, str) for cell in cells.flat) else cells
    return array


@contextmanager
def _advice() -> Iterator[None]:
    try:
        yield
    except DivergenceError as error:
        error.add_note("For an estimator: lower learning_rate_init or weight_decay.")
        raise
