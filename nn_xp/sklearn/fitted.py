"""What a fitted estimator shows. All of it comes from one frozen `predictor_`."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from ..backend import Array, device_named
from ..checks import require_untracked, within
from ..files.custom import custom_activations
from ..files.faults import interpreting
from ..files.migrations import FORMAT_VERSION, require_known, upgrade, upgrade_pickle
from ..network import Sequential
from ..result import Result, map_arrays
from ..tabular.classification import ClassPredictor
from ..tabular.encoders.encoding import Encoding
from ..tabular.parsing.sources import Source, source_of
from ..tabular.report.tables import Rows
from ..tabular.report.view import Report
from ..tabular.storage import predictor_in, tree_of
from ..tabular.values import ValuePredictor

P = TypeVar("P", ClassPredictor, ValuePredictor)


class Fitted(BaseEstimator, Generic[P]):  # type: ignore[misc]
    predictor_: P
    device: str | None
    _fitted_on: str | None = None  # The place of the training array.

    def __sklearn_is_fitted__(self) -> bool:
        return "predictor_" in vars(self)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the predictor as a file's versioned tree, and so lasts as long."""
        state = dict(super().__getstate__())
        if predictor := state.get("predictor_"):
            custom, tree = custom_activations(predictor.result.net), tree_of(predictor)
            # NumPy pickles a transposed array in a form that its older releases cannot read.
            tree = map_arrays(partial(np.asarray, order="C"), tree)
            state["predictor_"] = {"version": FORMAT_VERSION, "tree": tree, "activations": custom}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        with interpreting("the pickle"):
            state = upgrade_pickle(state)
            if (kept := state.get("predictor_")) is not None:
                require_known("the pickle", kept["version"])
                upgrade(kept["tree"], kept["version"])
                state = state | {"predictor_": predictor_in(kept["tree"], kept["activations"])}
        super().__setstate__(state)

    @property
    def result_(self) -> Result:
        """The stack's parameters, and how its training went."""
        return self.predictor_.result

    @property
    def net_(self) -> Sequential:
        """The networks' shape: an `MLP`, unless a Bayesian fit chose a Gaussian process.

        The default encoding adds a linear skip to their logits.
        """
        return self.result_.net

    @property
    def encoder_(self) -> Encoding:
        """What was learnt of the columns: their scaling, bins and target encodings."""
        return self.predictor_.encoding

    @property
    def columns_(self) -> Rows:
        """How each column was read, and its number of inputs. `pandas.DataFrame` takes it."""
        return Rows(self.predictor_.columns())

    @property
    def relevance_(self) -> Array:
        """With `solver="bayesian"`: the root mean square slope along each column.

        It is in standard deviations of the targets for each of the column's.
        """
        return self.predictor_.relevance()

    @property
    def n_features_in_(self) -> int:
        """The number of columns."""
        return self.predictor_.n_features_in_

    @property
    def feature_names_in_(self) -> Array:
        """The names of the columns, if they had names in `fit`."""
        return self.predictor_.feature_names_in_

    @property
    def n_iter_(self) -> int:
        """The epochs, or a full-batch solver's steps."""
        return self.result_.iterations

    @property
    def loss_curve_(self) -> list[float]:
        """The training loss of each epoch or step, as the networks' mean, in scaled units."""
        return self._curve("loss")

    @property
    def validation_loss_curve_(self) -> list[float]:
        """Likewise on the rows held out, if any. A classifier's is mostly the squared error."""
        return self._curve("validation_loss")

    @property
    def feature_importances_(self) -> Array:
        """Each column's share of the mean absolute Shapley value. They add up to 1."""
        check_is_fitted(self)
        return self.predictor_.feature_importances_

    @property
    def report_(self) -> Report:
        """Held-out scores, calibration and coverage, and each column's reading and importance."""
        check_is_fitted(self)
        return self.predictor_.report_

    def explain(self, X: Any, background: Any = None, random_state: int = 0) -> Any:
        """Shapley values by column, for each of the rows `X`. They are the same at each call.

        Args:
            X: The rows, with the columns of `fit`.
            background: The rows to compare with, whose mean prediction is the base value. By
                default, made-up ones stand for the training rows, and the base value is the
                training rows' mean prediction.
            random_state: Fixes the orders of the columns that are sampled. Try another to see how
                far the values are from the exact ones.

        Returns:
            A `shap.Explanation`, or without shap an object with its `values`, `base_values`,
                `data`, `feature_names` and `output_names`. `base_values + values.sum(axis=1)` is
                the prediction, or a classifier's probabilities.
        """
        check_is_fitted(self)
        require_untracked("X", X)
        with within("background"):
            others = None if background is None else self._source(background)
        return self.predictor_.explain(self._source(X), others, random_state)

    def onnx_inputs(self, X: Any, dtype: Any = "float64") -> dict[str, Array]:
        """The rows `X`, read as `predict` reads them, for `to_onnx`'s model of this `dtype`."""
        check_is_fitted(self)
        return self.predictor_.onnx_inputs(X, dtype)

    def _curve(self, name: str) -> list[float]:
        return [float(row.mean()) for row in self.result_.history.get(name, [])]

    def _source(self, X: Any) -> Source:
        source, schema = source_of(X), self.predictor_.schema
        if source.names == schema.names and source.shape[1] == schema.width:
            return source  # scikit-learn would find no fault, in more time than a row takes.
        # scikit-learn holds frames and arrays to the order of fit. Dicts go by name.
        is_list = isinstance(X, list | tuple | Mapping)
        if not is_list or not (source.names or schema.names):
            validate_data(self, X, reset=False, skip_check_array=True)
        return source

    def _ask(self, method: str, X: Any, *arguments: Any) -> Any:
        """Call the predictor, which is taken once since another thread may be fitting."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        require_untracked("X", X)
        predictor = self.predictor_
        table = predictor.table(self._source(X))
        if get_config()["array_api_dispatch"] and self._fitted_on not in (None, table.origin.place):
            raise ValueError(
                f"With array_api_dispatch, {type(self).__name__}.{method}() must use the same "
                f"namespace as fit: expected {self._fitted_on}, found {table.origin.place}"
            )
        if self.device:
            with suppress(RuntimeError):  # A model from a GPU predicts on a machine without one.
                table = predictor.sent(table, partial(device_named, self.device))
        return getattr(predictor, method)(table, *arguments)
