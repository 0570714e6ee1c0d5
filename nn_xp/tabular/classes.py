"""The predictor of classes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..activations import SOFTMAX, softplus
from ..backend import Array, Device, Namespace, to_numpy
from ..outputs import log_softmax
from ..tags import stored
from .predictor import Predictor, Rows


def _log_of_mean(device: Device, logs: Array) -> Array:
    """The networks' mean probability, from and as logarithms, which never underflow."""
    xp = device.xp
    largest = xp.max(logs, axis=0)
    return largest + xp.log(xp.mean(xp.exp(logs - largest), axis=0))


@stored("Classes")
@dataclass(frozen=True, eq=False)
class Classes:
    labels: Array
    is_multilabel: bool


@stored("ClassPredictor")
@dataclass(frozen=True, eq=False, repr=False)
class ClassPredictor(Predictor):
    """What `load_predictor` gives for a classifier. `X` is `(rows, columns)`, as in `fit`."""

    head: Classes

    @property
    def classes_(self) -> Array:
        """The labels, in the order of the probabilities' columns."""
        return self.head.labels

    def predict(self, X: Any) -> Array:
        """The likeliest label: `(rows,)`, or `(rows, labels)` of 0 and 1 for multi-label data."""
        inputs = self.inputs(X)
        xp = inputs.home.xp
        codes = to_numpy(
            self._map(inputs, lambda rows: self.codes(xp, self.logs_and_odds(rows)[1]))
        )
        labels = codes if self.head.is_multilabel else self.head.labels[codes]
        return inputs.table.origin.move(labels) if labels.dtype.kind in "fiub" else labels

    def predict_proba(self, X: Any) -> Array:
        """The probabilities, `(rows, classes)`."""
        return self._from_logs(X, lambda xp, logs, odds: xp.exp(logs))

    def predict_log_proba(self, X: Any) -> Array:
        """Their logarithms, which stay finite."""
        return self._from_logs(X, lambda xp, logs, odds: logs)

    def decision_function(self, X: Any) -> Array:
        """The log-odds for binary and multi-label targets, and otherwise the log-probabilities."""
        return self._from_logs(X, lambda xp, logs, odds: odds)

    def _from_logs(self, X: Any, finish: Callable[[Namespace, Array, Array], Array]) -> Array:
        inputs = self.inputs(X)
        found = self._map(inputs, lambda rows: finish(inputs.home.xp, *self.logs_and_odds(rows)))
        return inputs.table.origin.floats(found)

    def logs_and_odds(self, rows: Rows) -> tuple[Array, Array]:
        """Each class's log-probability, and the decision function."""
        home, z = rows.inputs.home, rows.forward.logits
        if self.result.net.output is SOFTMAX:
            logs = _log_of_mean(home, log_softmax(rows.forward.work, z))
            return logs, logs
        yes, no = (_log_of_mean(home, -softplus(home.xp, each)) for each in (-z, z))
        if self.head.is_multilabel:
            return yes, yes - no
        return home.xp.concat([no, yes], axis=1), (yes - no)[:, 0]

    def codes(self, xp: Namespace, odds: Array) -> Array:
        is_softmax = self.result.net.output is SOFTMAX
        return xp.argmax(odds, axis=1) if is_softmax else xp.astype(odds > 0, xp.int64)
