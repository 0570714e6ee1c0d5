"""The predictor of classes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..activations import SOFTMAX, softplus
from ..backend import Array, Backend, to_numpy
from ..outputs import log_softmax
from .inputs import Inputs
from .predictor import Predictor, Rows


def _log_of_mean(backend: Backend, logs: Array) -> Array:
    """The networks' mean probability, from and as logarithms, which never underflow."""
    xp = backend.xp
    largest = xp.max(logs, axis=0)
    return largest + xp.log(xp.mean(xp.exp(logs - largest), axis=0))


@dataclass(frozen=True, eq=False)
class Classes:
    labels: Array
    is_multilabel: bool


@dataclass(frozen=True, eq=False)
class ClassPredictor(Predictor):
    head: Classes

    def _from_logs(self, inputs: Inputs, finish: Callable[[Array, Array], Array]) -> Array:
        """Join `finish(logs, odds)`: each output's log-probability and, for sigmoids, log-odds."""
        home = inputs.home

        def of_block(rows: Rows) -> Array:
            z = rows.forward.logits
            if self.result.net.output is SOFTMAX:
                logs = _log_of_mean(home, log_softmax(rows.forward.work, z))
                return finish(logs, logs)
            yes, no = (_log_of_mean(home, -softplus(home.xp, each)) for each in (-z, z))
            if self.head.is_multilabel:
                return finish(yes, yes - no)
            return finish(home.xp.concat([no, yes], axis=1), (yes - no)[:, 0])

        return self._map(inputs, of_block)

    def predict_log_proba(self, X: Any) -> Array:
        inputs = self.inputs(X)
        return inputs.table.origin.floats(self._from_logs(inputs, lambda logs, odds: logs))

    def predict_proba(self, X: Any) -> Array:
        inputs = self.inputs(X)
        exp = inputs.home.xp.exp
        return inputs.table.origin.floats(self._from_logs(inputs, lambda logs, odds: exp(logs)))

    def decision_function(self, X: Any) -> Array:
        inputs = self.inputs(X)
        return inputs.table.origin.floats(self._from_logs(inputs, lambda logs, odds: odds))

    def predict(self, X: Any) -> Array:
        inputs = self.inputs(X)
        if self.result.net.output is SOFTMAX:
            codes = self._from_logs(inputs, lambda logs, odds: logs.argmax(axis=1))
        else:
            codes = self._from_logs(inputs, lambda logs, odds: (odds > 0).astype(np.int64))
        labels = to_numpy(codes) if self.head.is_multilabel else self.head.labels[to_numpy(codes)]
        return inputs.table.origin.move(labels) if labels.dtype.kind in "fiub" else labels
