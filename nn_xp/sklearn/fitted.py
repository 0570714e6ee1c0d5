"""What a fitted estimator shows. All of it comes from one frozen `predictor_`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from ..backend import Array, device_named
from ..checks import require_untracked
from ..network import MLP
from ..result import Result
from ..tabular.classes import ClassPredictor
from ..tabular.encoding import Encoding
from ..tabular.parsing.schema import Table
from ..tabular.parsing.sources import source_of
from ..tabular.values import ValuePredictor
from . import pickles

P = TypeVar("P", ClassPredictor, ValuePredictor)


class Columns(list[dict[str, Any]]):
    """A row for each column. It prints as a table, and `pandas.DataFrame` takes it."""

    def __repr__(self) -> str:
        rows = (
            [list(self[0]), *([str(cell) for cell in row.values()] for row in self)] if self else []
        )
        first, second = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))
        return "\n".join(f"{a:{first}}  {b:{second}}  {c:>6}" for a, b, c in rows)


class Fitted(BaseEstimator, Generic[P]):  # type: ignore[misc]
    predictor_: P
    device: str | None
    _fitted_on: str | None = None  # The place of the training array.

    def __sklearn_is_fitted__(self) -> bool:
        return "predictor_" in vars(self)

    def __getstate__(self) -> dict[str, Any]:
        return pickles.stored(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickles.restored(state))

    @property
    def result_(self) -> Result:
        """The stack's parameters, and how its training went."""
        return self.predictor_.result

    @property
    def net_(self) -> MLP:
        """The shape of the networks. With the default encoding, a line is added to their logits."""
        assert isinstance(self.result_.net, MLP)
        return self.result_.net

    @property
    def encoder_(self) -> Encoding:
        """What was learnt of the columns: their scaling, flags and effects."""
        return self.predictor_.encoding

    @property
    def columns_(self) -> Columns:
        """How each column was read, and its number of inputs. `pandas.DataFrame` takes it."""
        return Columns(self.predictor_.columns())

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
        """Likewise on the rows held out. It is empty if there were none."""
        return self._curve("validation_loss")

    def onnx_inputs(self, X: Any) -> dict[str, Array]:
        """The rows `X`, read as `predict` reads them, as the inputs of `to_onnx`'s model."""
        check_is_fitted(self)
        return self.predictor_.onnx_inputs(X)

    def _curve(self, name: str) -> list[float]:
        return [float(row.mean()) for row in self.result_.history.get(name, [])]

    def _table(self, predictor: P, X: Any) -> Table:
        source = source_of(X)
        # scikit-learn holds frames and arrays to the order of fit. Dicts go by name.
        is_list = isinstance(X, list | tuple | Mapping)
        if not is_list or not (source.names or predictor.schema.names):
            validate_data(self, X, reset=False, skip_check_array=True)
        return predictor.table(source)

    def _ready(self, X: Any, method: str) -> tuple[P, Table]:
        """The predictor, taken once since another thread may be fitting, and the table it read."""
        check_is_fitted(self)
        require_untracked("X", X)
        predictor = self.predictor_
        table = self._table(predictor, X)
        if get_config()["array_api_dispatch"] and self._fitted_on not in (None, table.origin.place):
            raise ValueError(
                f"With array_api_dispatch, {type(self).__name__}.{method}() must use the same "
                f"namespace as fit: expected {self._fitted_on}, found {table.origin.place}"
            )
        if self.device and predictor.is_worth_sending(table):
            with suppress(RuntimeError):  # A model from a GPU predicts on a machine without one.
                table = predictor.sent(table, device_named(self.device))
        return predictor, table
