"""What a fit aims at, whether its targets were labels or numbers."""

from typing import NamedTuple

import numpy as np

from ..activations import as_activation
from ..backend import Array
from ..costs import Cost, cost_for
from ..losses import Loss, loss_for

ROBUST, POSITIVE = ("absolute_error", "huber", "quantile"), ("poisson", "gamma", "tweedie")
LOSSES = ("squared_error", *ROBUST, *POSITIVE)
_MAX_RESPONSES = 24
_REFUNDS = 0.01  # Of the rows, and of the total.


def are_amounts(y: Array) -> bool:
    """Whether none is negative, but for a few refunds."""
    return bool(np.mean(y < 0) <= _REFUNDS and -y[y < 0].sum() <= _REFUNDS * abs(y).sum())


def effective(weights: Array) -> Array:
    """The same proportions, adding up to as many equal rows as they are worth."""
    return weights * (weights.sum() / (weights @ weights))


class Targets(NamedTuple):
    y: Array  # As the objective takes it: a matrix, or a vector of classes from 0.
    weights: Array  # None if all are 1.
    outputs: int
    output: str  # The output activation.
    cost: str | Cost | None
    validation_cost: str | Cost | None
    class_weights: Array = None  # For each class, the factor that is in `weights`.

    @property
    def used(self) -> Array:
        return np.arange(len(self.y)) if self.weights is None else np.flatnonzero(self.weights)

    @property
    def labels(self) -> Array:
        return self.y if self.y.ndim == 1 else None

    @property
    def loss(self) -> Loss:
        output = as_activation(self.output)
        return loss_for(output, cost_for(output, self.cost))

    @property
    def validation_loss(self) -> Loss:
        return self._replace(cost=self.validation_cost).loss

    @property
    def responses(self) -> int:
        return min(self.outputs, _MAX_RESPONSES)

    def weights_of(self, rows: Array) -> Array:
        return (
            np.ones(len(rows)) if self.weights is None else self.weights[rows] / self.weights.max()
        )

    def sample_weights(self, rows: Array) -> Array:
        """The user's own, without the classes'."""
        factors = 1.0 if self.class_weights is None else self.class_weights[self.y[rows]]
        return self.weights_of(rows) / factors

    def matrix(self, rows: Array) -> Array:
        y = self.y[rows]
        if y.ndim == 1:
            y = y[:, None] == (np.arange(self.outputs) if self.outputs > 1 else 1)
        return y.astype(np.float64)

    def constant(self, rows: Array) -> Array:
        """About the logits of the best constant."""
        weights = self.weights_of(rows)
        if self.output == "softmax" and self.y.ndim == 1:
            totals = np.bincount(self.y[rows], weights, self.outputs)
        elif self.output in ("sigmoid", "exp"):
            totals = weights @ self.matrix(rows)
        else:
            return np.zeros(self.outputs)
        half = weights.mean() / 2  # So that none is infinite.
        rest = weights.sum() - totals * (self.output == "sigmoid")
        logits = np.log((totals + half) / (rest + half))
        return logits - logits.mean() if self.output == "softmax" else logits

    def response(self) -> Array:
        """The targets as a few standardised columns, on a scale where effects add up."""
        if self.outputs == self.responses:
            y = self.matrix(np.arange(len(self.y)))
        else:
            mixing = np.random.default_rng(0).normal(size=(self.outputs, self.responses))
            y = mixing[self.y] if self.y.ndim == 1 else self.y @ mixing
        if self.output in ("exp", "softplus") and self.outputs == self.responses:
            return np.log(y + 0.1 * (y.min() <= 0))
        if self.output == "identity":  # It is scaled already, by a rule that suits the loss.
            return y if self.cost == "squared_error" else y.clip(-10, 10)
        return y / np.sqrt(max(y[self.used].var(axis=0).mean(), 1e-12))
