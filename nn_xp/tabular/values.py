"""The predictor of numeric targets."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..backend import Array, to_numpy
from ..backprop import vjp
from ..checks import as_array, unexpected
from ..outputs import output_cotangents
from ..tags import stored
from .inputs import Inputs
from .predictor import Predictor, Rows
from .spread import KNOTS, ConstantSpread, Spread, normal_quantiles


@stored("Units")
@dataclass(frozen=True, eq=False)
class Units:
    """The networks learn `(y - centre) / scale`."""

    centre: Array
    scale: Array
    is_vector: bool
    are_counts: bool  # Then a posterior's noise is Poisson's.


@stored("ValuePredictor")
@dataclass(frozen=True, eq=False, repr=False)
class ValuePredictor(Predictor):
    """What `load_predictor` gives for a regressor. Its methods are those of `MLPRegressor`."""

    head: Units
    spread: Spread | ConstantSpread | None = None
    # For each column of `unknown` and each output, what it adds to the variance.
    gap_variance: Array | None = None

    def predict(self, X: Any, return_std: bool = False, noise: bool = True) -> Any:
        """The mean, `(rows,)` or `(rows, outputs)`, and with `return_std` its deviation too."""
        inputs = self.inputs(X)
        if not return_std:
            return self.in_units(inputs, self._map(inputs, self.mean), shifted=True)
        self._require_intervals("return_std", noise)

        def mean_and_std(rows: Rows) -> Array:
            return inputs.home.xp.stack([self.mean(rows), self.std(rows, noise)], axis=1)

        both = self._map(inputs, mean_and_std, self._width_of_std)
        return self.in_units(inputs, both[:, 0], shifted=True), self.in_units(inputs, both[:, 1])

    def predict_quantiles(self, X: Any, levels: Any, noise: bool = True) -> Array:
        """A new observation's quantiles: `(rows, levels)` or `(rows, outputs, levels)`."""
        levels, inputs = self.checked_levels(levels, noise), self.inputs(X)
        width = self._width_of_std + len(levels) * len(self.head.scale) * len(KNOTS)
        scaled = self._map(inputs, lambda rows: self.quantiles(rows, levels, noise), width)
        return self.in_units(inputs, scaled, shifted=True)

    @property
    def has_intervals(self) -> bool:
        return self.result.posterior is not None or self.spread is not None

    @property
    def _width_of_std(self) -> int:
        return self.result.params.size if self.result.posterior else 0

    def _require_intervals(self, name: str, noise: bool) -> None:
        if self.result.posterior is None and not noise:
            expected = "True, as held-out rows do not tell the noise from the model's error"
            raise unexpected("noise", expected, "False, which is for solver='bayesian'")
        if not self.has_intervals:
            expected = "a fit with rows held out, a validation set or solver='bayesian'"
            found = "under five such rows, and training errors understate the noise"
            raise unexpected(name, expected, found)

    def checked_levels(self, levels: Any, noise: bool) -> Array:
        levels = np.atleast_1d(to_numpy(as_array("levels", levels))).astype(np.float64)
        if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
            raise unexpected("levels", "a list of numbers between 0 and 1", levels.tolist())
        self._require_intervals("predict_quantiles", noise)
        return levels

    def in_units(self, inputs: Inputs, scaled: Array, shifted: bool = False) -> Array:
        """Scaled results, whose axis 1 is the outputs, in the user's units and array library."""
        centre, scale, origin = self.head.centre, self.head.scale, inputs.table.origin
        wide, shape = inputs.home.at("float64"), (-1,) + (1,) * (scaled.ndim - 2)
        with wide.active():
            values = scaled * wide.floats(scale.reshape(shape))
            values += wide.floats(centre.reshape(shape) * shifted)
        if shifted and (np.abs(centre) * origin.eps > 1e-3 * scale).any():
            origin = origin.at(origin.widest)  # float32 cannot tell these targets apart.
        return origin.floats(values[:, 0, ...] if self.head.is_vector else values)

    # For a block of rows, in scaled units.

    def mean(self, rows: Rows) -> Array:
        return rows.inputs.home.xp.mean(self.outputs(rows), axis=0)

    def std(self, rows: Rows, noise: bool) -> Array:
        (inputs, block, forward), members, xp = rows, self.outputs(rows), rows.inputs.home.xp
        if self.spread:
            return self._with_gaps(rows, self.spread.std(inputs, block, members))
        assert self.result.posterior
        variances = self.result.posterior.variance(*forward, noise)
        variances = variances + members if self.head.are_counts and noise else variances
        return self._with_gaps(rows, xp.sqrt(xp.mean(variances, axis=0) + xp.var(members, axis=0)))

    def quantiles(self, rows: Rows, levels: Array, noise: bool) -> Array:
        if isinstance(self.spread, Spread):
            members, widened = self.outputs(rows), partial(self._with_gaps, rows)
            return self.spread.quantiles(rows.inputs, rows.block, members, levels, widened)
        home = rows.inputs.home
        found = normal_quantiles(home, self.mean(rows), self.std(rows, noise), levels)
        return home.xp.maximum(found, 0.0) if self.head.are_counts else found

    def _with_gaps(self, rows: Rows, deviation: Array) -> Array:
        if self.gap_variance is None:
            return deviation
        home, unknown = rows.inputs.home, self.unknown(rows.inputs, rows.block)
        added = home.matmul(unknown, home.floats(self.gap_variance))
        return home.xp.sqrt(deviation**2 + added)

    def noise(self) -> Array:
        """A Bayesian fit's noise deviation, in the targets' units."""
        noises = self.posterior("noise_").noise.reshape(len(self.result.params), -1)
        noise = np.sqrt(np.mean(noises**2, axis=0)) * self.head.scale
        return noise[0] if self.head.is_vector else noise

    def jacobian(self, X: Any) -> Array:
        """The slopes along the columns: `(rows, columns)` or `(rows, outputs, columns)`."""
        inputs, net, layout = self.inputs(X), self.result.net, self.schema.layout
        home, is_exact = inputs.home, len(self.encoding.sparse_column) or not self.encoding.window
        columns, whole = layout.number_column[layout.is_whole], np.flatnonzero(layout.is_whole)

        def of_block(rows: Rows) -> Array:
            slopes = self._derivatives(rows) if is_exact else self._secants(rows, whole)
            result = home.zeros((*slopes.shape[:-1], self.schema.width)) + np.nan
            result[..., home.move(columns)] = slopes[..., home.move(whole)]
            return result

        width = net.n_inputs * (len(self.result.params) + net.n_outputs) if is_exact else 0
        return self.in_units(inputs, self._map(inputs, of_block, width))

    def _derivatives(self, rows: Rows) -> Array:
        inputs, block, (work, tape) = rows
        home, by_inputs, by_z = inputs.home, [], []
        for cotangent in output_cotangents(work, self.result.net.output, tape[-1].a, 1.0):
            by_inputs.append(vjp(work, tape, cotangent).grad_inputs().mean(axis=0))
            by_z.append(home.zeros(block.z.shape))
            if self.line:
                direct, by_plain = self.line.vjp(inputs, block, cotangent)
                by_z[-1] += direct.mean(axis=0)
                plain = home.move(np.flatnonzero(self.encoding.is_plain))
                by_inputs[-1][:, plain] += by_plain.mean(axis=0)
        return inputs.by_numbers(
            block, home.xp.stack(by_inputs, axis=1), home.xp.stack(by_z, axis=1)
        )

    def _secants(self, rows: Rows, numbers: Array) -> Array:
        """Slopes across a window. A single piece's is mostly noise."""
        inputs, block, (_, tape) = rows
        lower, upper = inputs.window(block)
        by_z = inputs.home.zeros((len(lower), len(self.head.scale), lower.shape[1]))
        for i in numbers.tolist():
            moved = (inputs.with_number(block, i, end[:, i]) for end in (lower, upper))
            before, after = (
                self.outputs(self.forward(inputs, each, tape[0].params)) for each in moved
            )
            by_z[..., i] = (after - before).mean(axis=0) / (upper - lower)[:, i : i + 1]
        return inputs.per_unit(block, by_z)
