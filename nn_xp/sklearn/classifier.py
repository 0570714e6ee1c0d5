"""The classifier."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from ..backend import Array
from ..checks import require_finite, unexpected
from ..tabular.classification import Classification, ClassPredictor
from .base import MLPEstimator, on_host
from .settings import with_settings

MAX_CLASSES = 10_000


@with_settings
@dataclass(repr=False, eq=False, kw_only=True)
class MLPClassifier(ClassifierMixin, MLPEstimator[ClassPredictor]):  # type: ignore[misc]
    """A small ensemble of networks for binary, multi-class or multi-label targets.

    `X` is `(rows, columns)`: an array, a sparse matrix, a frame, a dict or a list of dicts, with
    missing values, text, dates and any units. The defaults need no tuning. A setting that is None
    is chosen from the solver and the data's size, and one that the solver cannot honour raises.

    Args:
        class_weight: None, "balanced", or a dict from label to weight.

    Examples:
        >>> from nn_xp.sklearn import MLPClassifier
        >>> table = {"size": [1, 2, 8, None] * 10, "colour": ["red", "red", "red", "blue"] * 10}
        >>> model = MLPClassifier(random_state=0).fit(table, ["small", "small", "big", "big"] * 10)
        >>> model.predict({"size": 1.5, "colour": "red"}).tolist()
        ['small']
    """

    class_weight: str | dict[Any, float] | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def classes_(self) -> Array:
        """The labels, in the order of the probabilities' columns."""
        return self.predictor_.head.labels

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One epoch over these rows, at a constant rate and with none held out.

        `X`, `y` and `sample_weight` are as in `fit`. The first call fixes the encoding, so give it
        a representative batch, and all the labels as `classes`.
        """
        if self.class_weight == "balanced":
            expected = "a dict, since a batch hides the balance"
            raise unexpected("class_weight", expected, "'balanced'")
        classes = None if classes is None else np.unique(on_host("classes", classes))
        if not self.__sklearn_is_fitted__():
            if classes is None and on_host("y", y).shape[1:] in ((), (1,)):
                raise unexpected("classes", "all the labels on the first call of partial_fit", None)
        elif classes is not None and not np.array_equal(classes, self.classes_):
            raise unexpected("classes", f"{self.classes_.tolist()}, as before", classes)
        self._check_settings()
        return self._partial_fit(X, y, sample_weight, self._task(classes))

    def _checked(self, y: Array) -> Array:
        y = _typed(column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y)
        if y.dtype.kind == "f":
            require_finite("y", y)
        if len(y) > MAX_CLASSES and (count := len(np.unique(y))) > MAX_CLASSES:
            found = f"{count:,}; is it a column of identifiers, or of amounts for MLPRegressor?"
            raise unexpected("y", f"at most {MAX_CLASSES:,} classes", found)
        # scikit-learn's check takes as long as a small batch's epoch, and lets such labels pass.
        if not (y.ndim == 1 and y.dtype.kind in "biuU" and 2 * len(set(y.tolist())) <= len(y)):
            check_classification_targets(y)
        if y.ndim == 2 and not np.isin(y, (0, 1)).all():
            raise unexpected("y", "labels, or a matrix of 0 and 1", "a matrix with other values")
        return y

    def _task(self, classes: Array = None) -> Classification:
        return Classification(self.class_weight, classes)

    def predict_log_proba(self, X: Any) -> Array:
        """The log-probabilities for the rows `X`, `(rows, classes)`. They stay finite."""
        return self._ask("predict_log_proba", X)

    def predict_proba(self, X: Any) -> Array:
        """The networks' mean probabilities for the rows `X`, `(rows, classes)`."""
        return self._ask("predict_proba", X)

    def decision_function(self, X: Any) -> Array:
        """The log-odds for the rows `X`, or with three or more classes the log-probabilities.

        The shape is `(rows,)` for two classes, and otherwise `(rows, classes)`. With several
        labels to a row it is `(rows, labels)`, and holds each label's log-odds.
        """
        return self._ask("decision_function", X)

    def predict(self, X: Any) -> Array:
        """The likeliest label for the rows `X`: `(rows,)`, or `(rows, labels)` of 0 and 1."""
        return self._ask("predict", X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on `X` and `y`, with the rows weighted by `sample_weight`."""
        weights = None if sample_weight is None else on_host("sample_weight", sample_weight)
        y, found = _typed(on_host("y", y)), on_host("y", self.predict(X))
        return float(accuracy_score(y, found, sample_weight=weights))


def _typed(y: Array) -> Array:
    """Labels that are Python's booleans or integers, as `dropna` leaves them, as NumPy's."""
    if y.dtype != object:
        return y
    kinds = {type(label).__name__ for label in y.flat}
    if len(kinds) > 1 and not kinds <= {"str", "str_"}:
        raise unexpected("y", "labels of one type, with none missing", sorted(kinds))
    return np.array(y.tolist()) if kinds <= {"bool", "int", "int64"} else y
