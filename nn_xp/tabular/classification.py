"""Classes: from labels to the targets of a fit, and the predictor that gives them back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..activations import SOFTMAX, softplus
from ..backend import Array, Device, Namespace, to_numpy
from ..checks import number, unexpected
from ..outputs import log_softmax
from ..tags import stored
from .encoders.inputs import Block
from .forward import Forward
from .parsing.schema import Table
from .predictor import Predictor
from .targets import Targets

_RARE = 0.1


@stored("Classes")
@dataclass(frozen=True, eq=False)
class Classes:
    labels: Array
    is_multilabel: bool


@stored("ClassPredictor", unknown_variance="gap_variance")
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
        table = self.table(X)
        codes = to_numpy(
            self._map(table, lambda m, *rows: m.codes(rows[0], m.logs_and_odds(*rows)[1]))
        )
        labels = codes if self.head.is_multilabel else self.head.labels[codes]
        return table.origin.move(labels) if labels.dtype.kind in "fiub" else labels

    def predict_proba(self, X: Any) -> Array:
        """The probabilities, `(rows, classes)`."""
        return self._from_logs(X, lambda xp, logs, odds: xp.exp(logs))

    def predict_log_proba(self, X: Any) -> Array:
        """Their logarithms, which stay finite."""
        return self._from_logs(X, lambda xp, logs, odds: logs)

    def decision_function(self, X: Any) -> Array:
        """The log-odds for binary and multi-label targets, and otherwise the log-probabilities."""
        return self._from_logs(X, lambda xp, logs, odds: odds)

    @property
    def output_names(self) -> list[str]:
        return list(map(str, self.head.labels))

    @property
    def _calibrated(self) -> str:
        if self.head.is_multilabel:
            return "the labels' probabilities"
        is_binary = len(self.head.labels) == 2
        return (
            f"the probability of {self.output_names[1]!r}" if is_binary else "the likeliest class"
        )

    def explained(self, table: Table, is_large: bool) -> Array:
        logs = self._map(table, lambda m, *rows: m.logs_and_odds(*rows)[0], is_large=is_large)
        return np.exp(to_numpy(logs))

    def mean(self, block: Block, forward: Forward) -> Array:
        logs = self.logs_and_odds(block, forward)[0]
        return block.device.xp.exp(logs[:, -self.result.net.n_outputs :])

    def _from_logs(self, X: Any, finish: Callable[[Namespace, Array, Array], Array]) -> Array:
        table = self.table(X)
        found = self._map(table, lambda m, *rows: finish(table.device.xp, *m.logs_and_odds(*rows)))
        return table.origin.floats(found)

    def logs_and_odds(self, block: Block, forward: Forward) -> tuple[Array, Array]:
        """Each class's log-probability, and the decision function."""
        device = block.device
        # The mean probability over an uncertain logit is about that of this one (MacKay, 1992).
        variance = self.unknown_part(block) + self.collision_part(block)
        z = forward.logits / (1 + math.pi / 8 * variance) ** 0.5
        if self.result.net.output is SOFTMAX:
            logs = _log_of_mean(device, log_softmax(forward.work, z))
            return logs, logs
        yes, no = (_log_of_mean(device, -softplus(device.xp, each)) for each in (-z, z))
        if self.head.is_multilabel:
            return yes, yes - no
        return device.xp.concat([no, yes], axis=1), (yes - no)[:, 0]

    def codes(self, block: Block, odds: Array) -> Array:
        xp, is_softmax = block.device.xp, self.result.net.output is SOFTMAX
        return xp.argmax(odds, axis=1) if is_softmax else xp.astype(odds > 0, xp.int64)


def _log_of_mean(device: Device, logs: Array) -> Array:
    """The networks' mean probability, from and as logarithms, which never underflow."""
    xp = device.xp
    largest = xp.max(logs, axis=0)
    return largest + xp.log(xp.mean(xp.exp(logs - largest), axis=0))


@dataclass(frozen=True)
class Classification:
    """The task of a classifier's fit."""

    class_weight: str | dict[Any, float] | None
    classes: Array = None  # All the labels, if `y` may lack some.
    predictor = ClassPredictor

    def head(self, y: Array, weights: Array) -> Classes:
        if y.ndim == 2:
            return Classes(np.arange(y.shape[1]), is_multilabel=True)
        labels = np.unique(y) if self.classes is None else self.classes
        if len(labels) < 2:
            raise unexpected("y", "at least two classes", f"one class, {labels.tolist()}")
        return Classes(labels, is_multilabel=False)

    def targets(self, head: Classes, y: Array, weights: Array) -> Targets:
        labels = head.labels.tolist()
        if head.is_multilabel != (y.ndim == 2) or y.shape[1:] not in ((), (len(labels),)):
            raise unexpected("y", "the same kind of target as before", f"shape {y.shape}")
        outputs, output = (len(labels), "softmax") if len(labels) > 2 else (1, "sigmoid")
        if head.is_multilabel:
            if self.class_weight is not None:
                raise unexpected("class_weight", "None for multi-label targets", self.class_weight)
            y, outputs, output = y.astype(np.uint8), len(labels), "sigmoid"
        else:
            y = _codes(labels, y)
        factors = None if self.class_weight is None else self._class_weights(labels, y, weights)
        if factors is not None:
            weights = factors[y] if weights is None else factors[y] * weights
        # The cross-entropy rises with a few confident mistakes while the rest still improves. But
        # the squared error hardly tells a small probability from a far smaller one.
        totals = np.bincount(y, weights, 2) if y.ndim == 1 and outputs == 1 else np.ones(2)
        is_rare = totals.min() < _RARE * totals.sum()
        validation_cost = None if is_rare else "squared_error"
        return Targets(y, weights, outputs, output, None, validation_cost, factors)

    def _class_weights(self, labels: list[Any], codes: Array, weights: Array) -> Array:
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


def _codes(labels: list[Any], y: Array) -> Array:
    """Each row's index into `labels`."""
    known = {label: index for index, label in enumerate(labels)}
    distinct, codes = np.unique(y, return_inverse=True)
    for label in distinct.tolist():
        if label not in known:
            raise unexpected("y", f"labels among {labels}", repr(label))
    return np.array([known[label] for label in distinct.tolist()])[codes]
