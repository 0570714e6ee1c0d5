"""What a fit aims at, whether its targets were labels or numbers."""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from ..activations import as_activation
from ..backend import Array, has_masked_entries, is_array, to_numpy
from ..checks import unexpected
from ..costs import Cost, cost_for
from ..losses import Loss, loss_for
from ..tabular.parsing.sources import is_sparse


def on_host(name: str, values: Any) -> Array:
    """Targets or weights, in whatever form, as a NumPy array."""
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


class Goal(NamedTuple):
    y: Array  # As the objective takes it: a matrix, or a vector of classes from 0.
    weights: Array  # None if all are 1.
    outputs: int
    output: str  # The output activation.
    cost: str | Cost | None
    validation_cost: str | Cost | None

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

    def weights_of(self, rows: Array) -> Array:
        return (
            np.ones(len(rows)) if self.weights is None else self.weights[rows] / self.weights.max()
        )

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
