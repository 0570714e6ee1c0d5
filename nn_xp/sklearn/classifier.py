"""The classifier."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from ..activations import SOFTMAX, softplus
from ..backend import Array, Backend, Workspace, to_numpy
from ..checks import number, require_finite, unexpected
from ..losses import log_softmax
from .base import MLPEstimator, Rows, on_host
from .encoded_rows import EncodedRows


def _log_of_mean(backend: Backend, logs: Array) -> Array:
    """The networks' mean probability, from and as logarithms, which never underflow."""
    xp = backend.xp
    largest = xp.max(logs, axis=0)
    return largest + xp.log(xp.mean(xp.exp(logs - largest), axis=0))


@dataclass(repr=False, eq=False, kw_only=True)
class MLPClassifier(ClassifierMixin, MLPEstimator):  # type: ignore[misc]
    """A small ensemble of networks for binary, multi-class or multi-label targets.

    It takes arrays, sparse matrices and data frames, with gaps, text and any units. The defaults
    need no tuning; `docs/estimators.md` lists the settings. `class_weight` is None, "balanced" or
    a dict from label to weight.
    """

    class_weight: str | dict[Any, float] | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One epoch over these rows. The first call fixes the encoding, and needs `classes`."""
        if self.class_weight == "balanced":
            raise unexpected(
                "class_weight", "a dict, since a batch hides the balance", "'balanced'"
            )
        if not self.__sklearn_is_fitted__():
            if classes is None and on_host(y).shape[1:] in ((), (1,)):
                raise unexpected("classes", "all the labels on the first call of partial_fit", None)
        elif classes is not None and not np.array_equal(np.unique(on_host(classes)), self.classes_):
            raise unexpected("classes", f"{self.classes_.tolist()}, as before", classes)
        return self._all_or_nothing(lambda: self._partial_fit((X, y, sample_weight), classes))

    def _rows(self, X: Any, y: Any, sample_weight: Any, fresh: bool) -> Rows:
        rows = super()._rows(X, y, sample_weight, fresh)
        y = column_or_1d(rows.y, warn=True) if rows.y.shape[1:] == (1,) else rows.y
        if y.dtype == object:
            kinds = {type(label).__name__ for label in y.flat}
            if len(kinds) > 1 and not kinds <= {"str", "str_"}:
                raise unexpected("y", "labels of one type, with none missing", sorted(kinds))
        if y.dtype.kind == "f":
            require_finite("y", y)
        check_classification_targets(y)
        if y.ndim == 2 and not np.isin(y, (0, 1)).all():
            raise unexpected("y", "labels, or a matrix of 0 and 1", "a matrix with other values")
        return rows._replace(y=y)

    def _learn_targets(self, rows: Rows, classes: Any) -> tuple[int, str]:
        self._multilabel = rows.y.ndim == 2
        if self._multilabel:
            self.classes_ = np.arange(rows.y.shape[1])
            return len(self.classes_), "sigmoid"
        self.classes_ = np.unique(rows.y if classes is None else on_host(classes))
        if len(self.classes_) < 2:
            raise unexpected("y", "at least two classes", f"one class, {self.classes_.tolist()}")
        return (1, "sigmoid") if len(self.classes_) == 2 else (len(self.classes_), "softmax")

    def _strata(self, rows: Rows) -> Array | None:
        """Each row's index into `classes_`."""
        if self._multilabel:
            return None
        known = {label: index for index, label in enumerate(self.classes_.tolist())}
        labels, codes = np.unique(rows.y, return_inverse=True)
        for label in labels.tolist():
            if label not in known:
                raise unexpected("y", f"labels among {list(known)}", repr(label))
        return np.array([known[label] for label in labels.tolist()])[codes]

    def _targets(self, rows: Rows) -> tuple[Array, Array]:
        if self._multilabel != (rows.y.ndim == 2):
            raise unexpected("y", "the same kind of target as before", f"shape {rows.y.shape}")
        codes = self._strata(rows)
        if codes is None:
            if self.class_weight is not None:
                raise unexpected("class_weight", "None for multi-label targets", self.class_weight)
            return rows.y.astype(np.uint8), rows.weights
        if self.class_weight is None:
            return codes, rows.weights
        weights = self._class_weights(codes, rows.weights)[codes]
        return codes, weights if rows.weights is None else weights * rows.weights

    def _class_weights(self, codes: Array, weights: Array) -> Array:
        labels = self.classes_.tolist()
        if self.class_weight == "balanced":
            totals = np.bincount(codes, weights, len(labels))
            return totals.sum() / (np.count_nonzero(totals) * np.where(totals > 0, totals, 1))
        if not isinstance(self.class_weight, dict):
            raise unexpected("class_weight", "None, 'balanced' or a dict", repr(self.class_weight))
        # A fold may lack a rare class, so only a dict that also misses one has a wrong label.
        strangers = self.class_weight.keys() - labels
        if strangers and labels - self.class_weight.keys():
            raise unexpected("class_weight", f"labels among {labels}", strangers)
        return np.array([number("class_weight", self.class_weight.get(each, 1)) for each in labels])

    def _validation_cost(self) -> str:
        # The cross-entropy rises with a few confident mistakes while the rest still improves.
        return "squared_error"

    def _from_logs(self, inputs: EncodedRows, finish: Callable[[Array, Array], Array]) -> Array:
        """Join `finish(logs, odds)`: each output's log-probability and, for sigmoids, log-odds."""
        home = inputs.home

        def work(params: Array, x: Array, rows: slice) -> Array:
            z = self.net_.logits(params, x)
            if self.net_.output is SOFTMAX:
                logs = _log_of_mean(home, log_softmax(Workspace(home, z.shape[:1], z.shape[1]), z))
                return finish(logs, logs)
            yes, no = (_log_of_mean(home, -softplus(home.xp, each)) for each in (-z, z))
            if self._multilabel:
                return finish(yes, yes - no)
            return finish(home.xp.concat([no, yes], axis=1), (yes - no)[:, 0])

        return self._map(inputs, work)

    def predict_log_proba(self, X: Any) -> Array:
        inputs = self._inputs(X, "predict_log_proba")
        return inputs.table.origin.floats(self._from_logs(inputs, lambda logs, odds: logs))

    def predict_proba(self, X: Any) -> Array:
        inputs = self._inputs(X, "predict_proba")
        exp = inputs.home.xp.exp
        return inputs.table.origin.floats(self._from_logs(inputs, lambda logs, odds: exp(logs)))

    def decision_function(self, X: Any) -> Array:
        """Logits: the log-odds for binary and multi-label targets, else log-probabilities."""
        inputs = self._inputs(X, "decision_function")
        return inputs.table.origin.floats(self._from_logs(inputs, lambda logs, odds: odds))

    def predict(self, X: Any) -> Array:
        inputs = self._inputs(X, "predict")
        if self.net_.output is SOFTMAX:
            codes = self._from_logs(inputs, lambda logs, odds: logs.argmax(axis=1))
        else:
            codes = self._from_logs(inputs, lambda logs, odds: (odds > 0).astype(np.int64))
        labels = to_numpy(codes) if self._multilabel else self.classes_[to_numpy(codes)]
        return inputs.table.origin.move(labels) if labels.dtype.kind in "fiub" else labels

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        weights = None if sample_weight is None else on_host(sample_weight)
        return float(accuracy_score(on_host(y), on_host(self.predict(X)), sample_weight=weights))
