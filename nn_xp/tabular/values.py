"""The predictor of numeric targets."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..backend import Array, to_numpy
from ..backprop import vjp
from ..checks import as_array, unexpected, whole_number
from ..outputs import output_cotangents, outputs
from ..tags import stored
from .encoders.inputs import Block, Inputs
from .encoders.numeric import squeeze
from .forward import Forward
from .intervals.interpolation import KNOTS
from .intervals.model import ConstantNoise, IntervalModel
from .intervals.rates import RateShape, normal_quantiles
from .parsing.schema import Table
from .predictor import Predictor

_RECEDING = 10.0  # How fast the floor gives way far beyond the training range, in deviations.


@stored("Units")
@dataclass(frozen=True, eq=False)
class Units:
    """The networks learn `(y - centre) / scale`."""

    centre: Array
    scale: Array
    is_vector: bool
    are_counts: bool  # Then a posterior's noise is Poisson's.
    floor: Array | None = None  # Of the scaled predictions, where no target was negative.
    has_log_link: bool = False  # Then what unknown cells add is a variance of the logarithm.


@stored("ValuePredictor", intervals="spread", unknown_variance="gap_variance")
@dataclass(frozen=True, eq=False, repr=False)
class ValuePredictor(Predictor):
    """What `load_predictor` gives for a regressor. Its methods are those of `MLPRegressor`."""

    head: Units
    intervals: IntervalModel | ConstantNoise | None = None
    outliers: Array | None = None  # The training rows that a Bayesian fit left out.

    def predict(
        self,
        X: Any,
        return_std: bool = False,
        noise: bool = True,
        exposure: Any = None,
        return_cov: bool = False,
    ) -> Any:
        """The mean, `(rows,)` or `(rows, outputs)`, and if asked its deviation or covariance."""
        table = self.table(X)
        exposure = self._checked_exposure(exposure, table)
        if return_cov and return_std:
            raise unexpected("return_cov", "at most one of return_std and return_cov", "both")
        if return_cov:
            mean, covariances = self._joint("return_cov", table, noise, exposure)
            with (wide := table.device.at("float64")).active():
                covariances = covariances * wide.floats(self.head.scale[:, None])
            found = self.in_units(table, covariances)
            return self.in_units(table, mean, True), found if self.head.is_vector else found.mT
        if not return_std:
            return self.in_units(table, self._map(table, ValuePredictor.mean), shifted=True)
        self._require_intervals("return_std", noise)

        def mean_and_std(model: Self, block: Block, forward: Forward) -> Array:
            both = [model.mean(block, forward), model.std(block, forward, noise, exposure)]
            return block.device.xp.stack(both, axis=1)

        both = self._map(table, mean_and_std, self._width_of_std, self._is_bayesian)
        return self.in_units(table, both[:, 0], shifted=True), self.in_units(table, both[:, 1])

    def predict_quantiles(
        self, X: Any, levels: Any, noise: bool = True, exposure: Any = None
    ) -> Array:
        """A new observation's quantiles: `(rows, levels)` or `(rows, outputs, levels)`."""
        levels, table = self.checked_levels(levels, noise), self.table(X)
        width = self._width_of_std + len(levels) * len(self.head.scale) * len(KNOTS)
        exposure = self._checked_exposure(exposure, table)

        def quantiles(model: Self, block: Block, forward: Forward) -> Array:
            if exposure is None or not noise:
                return model.quantiles(block, forward, levels, noise)
            return model._quantiles_over(block, forward, levels, exposure)

        return self.in_units(table, self._map(table, quantiles, width, self._is_bayesian), True)

    def sample_y(
        self, X: Any, n_samples: int = 1, random_state: Any = 0, noise: bool = True
    ) -> Array:
        """Joint draws at the rows: `(rows, n_samples)` or `(rows, outputs, n_samples)`."""
        table, count, rng = self.table(X), whole_number("n_samples", n_samples), random_state
        if not isinstance(rng, np.random.RandomState | np.random.Generator):
            rng = np.random.default_rng(
                rng if rng is None else whole_number("random_state", rng, 0)
            )
        mean, covariances = self._joint("sample_y", table, noise)
        with (wide := table.device.at("float64")).active():
            xp, draws = wide.xp, []
            for i in range(mean.shape[1]):
                # Exact data leave it singular, and so with no Cholesky factor.
                squares, axes = xp.linalg.eigh(covariances[:, i, :])
                normal = wide.floats(rng.standard_normal((count, table.length)).T)
                # The symmetric root does not depend on the signs that the library gives the axes.
                along = wide.matmul(axes.mT, normal) * xp.sqrt(xp.maximum(squares, 0.0))[:, None]
                draws.append(mean[:, i : i + 1] + wide.matmul(axes, along))
            return self.in_units(table, xp.stack(draws, axis=1), shifted=True)

    def _joint(
        self, name: str, table: Table, noise: bool, exposure: Array = None
    ) -> tuple[Array, Array]:
        """The scaled mean, and each output's covariance: `(rows, outputs, rows)`."""
        if (posterior := self.result.posterior) is None:
            raise unexpected(name, "a fit with solver='bayesian'", "one with no posterior")
        self._require_intervals(name, noise)
        inputs, (count, _) = Inputs(self.encoding, table, "float64"), self.result.params.shape
        (device, xp), rows = (inputs.device, inputs.device.xp), table.length
        shape = 3 * count + len(self.head.scale), rows, rows
        device.require_room("the covariance", shape, "Pass fewer rows")
        with device.active():
            block, parts = inputs.block(slice(0, rows)), []
            forward = self.forward(block, device.floats(self.result.params))
            mean, std = self.mean(block, forward), self.std(block, forward, noise, exposure)
            offsets = self.members(block, forward) - mean
            is_diagonal = device.move(np.eye(rows, dtype=bool))
            for i, own in enumerate(posterior.covariances(forward.work, forward.tape)):
                half = xp.sum(own, axis=0)
                half /= 2 * count
                half += device.matmul(offsets[..., i].mT / (2 * count), offsets[..., i])
                # The noise, and what unknown cells add, are each row's own.
                parts.append(xp.where(is_diagonal, std[:, i] ** 2, half + half.mT))
            return mean, xp.stack(parts, axis=1)

    @property
    def output_names(self) -> list[str] | None:
        return None if self.head.is_vector else [f"y{i}" for i in range(len(self.head.scale))]

    @property
    def _calibrated(self) -> str:
        return "the predictions" + ", in scaled units" * (len(self.head.scale) > 1)

    def explained(self, table: Table, is_large: bool) -> Array:
        return self.in_units(table, self._map(table, ValuePredictor.mean, is_large=is_large), True)

    @property
    def has_intervals(self) -> bool:
        return self._is_bayesian or self.intervals is not None

    @property
    def _is_bayesian(self) -> bool:
        return self.result.posterior is not None

    @property
    def _width_of_std(self) -> int:
        return self.result.params.size if self.result.posterior else 0

    def _require_intervals(self, name: str, noise: bool) -> None:
        if noise not in (True, False):
            raise unexpected("noise", "True or False; a deviation goes to the constructor", noise)
        if self.result.posterior is None and not noise:
            expected = "True, as held-out rows do not tell the noise from the model's error"
            raise unexpected("noise", expected, "False, which is for solver='bayesian'")
        if not self.has_intervals:
            expected = "a fit with rows held out, a validation set or solver='bayesian'"
            found = (
                "under five such rows, or partial_fit since; training errors understate the noise"
            )
            raise unexpected(name, expected, found)

    def _checked_exposure(self, exposure: Any, table: Table) -> Array:
        """As a column on the host, or None."""
        if exposure is None:
            return None
        values = to_numpy(as_array("exposure", exposure)).astype(np.float64)
        if values.shape not in ((), (table.length,)):
            expected = f"a number, or one for each of {table.length} rows"
            raise unexpected("exposure", expected, f"shape {values.shape}")
        if len(bad := values[~(np.isfinite(values) & (values > 0))]):
            raise unexpected("exposure", "finite numbers above 0", bad[0])
        if self.has_intervals and self._rate_shape is None:
            expected = "None, for a Bayesian fit without loss='poisson', or a fit of 0.2.0"
            raise unexpected("exposure", expected, "numbers")
        return np.broadcast_to(values, table.length)[:, None]

    @property
    def _rate_shape(self) -> RateShape | None:
        if isinstance(self.intervals, IntervalModel) and self.intervals.rates:
            return self.intervals.rates.shape
        ones = np.ones_like(self.head.scale)
        is_poisson = self._is_bayesian and self.head.are_counts
        return RateShape(0 * ones, ones, ones) if is_poisson else None

    def checked_levels(self, levels: Any, noise: bool) -> Array:
        levels = np.atleast_1d(to_numpy(as_array("levels", levels))).astype(np.float64)
        if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
            raise unexpected("levels", "a list of numbers between 0 and 1", levels.tolist())
        self._require_intervals("predict_quantiles", noise)
        return levels

    def in_units(self, table: Table, scaled: Array, shifted: bool = False) -> Array:
        """Scaled results, whose axis 1 is the outputs, in the user's units and array library."""
        centre, scale, origin = self.head.centre, self.head.scale, table.origin
        wide, shape = table.device.at("float64"), (-1,) + (1,) * (scaled.ndim - 2)
        with wide.active():
            # In this order, a quantile at the scaled zero comes out as exactly 0.
            values = scaled + wide.floats((centre / scale).reshape(shape) * shifted)
            values *= wide.floats(scale.reshape(shape))
        if shifted and (np.abs(centre) * origin.eps > 1e-3 * scale).any():
            origin = origin.at(origin.widest)  # float32 cannot tell these targets apart.
        return origin.floats(values[:, 0, ...] if self.head.is_vector else values)

    # For a block of rows, in scaled units.

    def members(self, block: Block, forward: Forward) -> Array:
        device, xp = block.device, block.device.xp
        found = outputs(forward.work, self.result.net.output, forward.logits)
        if self.head.has_log_link:  # The mean of a log-normal factor.
            return found * math.e ** (self.unknown_part(block) / 2)
        if self.head.floor is None:
            return found
        beyond = xp.maximum(block.distance - 1, 0.0)
        if self.encoding.directions is not None:  # It may not give way where predictions must rise.
            beyond = xp.where(block.z * device.floats(self.encoding.directions) > 0, 0.0, beyond)
        beyond = xp.sum(beyond, axis=1, keepdims=True)
        return xp.maximum(found, device.floats(self.head.floor) - _RECEDING * beyond)

    def mean(self, block: Block, forward: Forward) -> Array:
        return block.device.xp.mean(self.members(block, forward), axis=0)

    def std(self, block: Block, forward: Forward, noise: bool, exposure: Array = None) -> Array:
        """`exposure` is for all the table's rows."""
        members, xp = self.members(block, forward), block.device.xp
        own = 1.0 if exposure is None else block.device.floats(exposure[block.rows])
        if isinstance(self.intervals, IntervalModel) and exposure is not None:
            variance = self.intervals.std_over(block, members, own) ** 2
        elif self.intervals:
            variance = self.intervals.std(block, members) ** 2
        else:
            assert self.result.posterior
            variances = self.result.posterior.variance(forward.work, forward.tape, noise)
            variances = variances + members / own if self.head.are_counts and noise else variances
            variance = xp.mean(variances, axis=0) + xp.var(members, axis=0)
        added = self.unknown_part(block)
        if self.head.has_log_link:
            added = xp.mean(members, axis=0) ** 2 * (math.e**added - 1)
        return xp.sqrt(variance + added + self.collision_part(block))

    def quantiles(self, block: Block, forward: Forward, levels: Array, noise: bool) -> Array:
        if isinstance(self.intervals, IntervalModel):
            members, unknown = self.members(block, forward), self.unknown_part(block)
            added = self.collision_part(block) + unknown * (1.0 - self.head.has_log_link)
            found = self.intervals.quantiles(block, members, levels, added)
            if not self.head.has_log_link or self.unknown_variance is None:
                return found
            # The log-normal factor widens the noise as their variances add up.
            std, mean = self.intervals.std(block, members), block.device.xp.mean(members, axis=0)
            noise_part = std / (mean + std / 100)  # The mean may underflow to 0.
            wider = (unknown + noise_part**2) ** 0.5 - noise_part
            return found * math.e ** normal_quantiles(block.device, -unknown / 2, wider, levels)
        mean, std = self.mean(block, forward), self.std(block, forward, noise)
        found = normal_quantiles(block.device, mean, std, levels)
        return block.device.xp.maximum(found, 0.0) if self.head.are_counts else found

    def _quantiles_over(
        self, block: Block, forward: Forward, levels: Array, exposure: Array
    ) -> Array:
        assert self._rate_shape
        mean, std = self.mean(block, forward), self.std(block, forward, True, exposure)
        own = block.device.floats(exposure[block.rows])
        return self._rate_shape.quantiles(block.device, mean, std, own, levels)

    def noise(self) -> Array:
        """A Bayesian fit's noise deviation, in the targets' units."""
        noises = self.posterior("noise_").noise.reshape(len(self.result.params), -1)
        noise = np.sqrt(np.mean(noises**2, axis=0)) * self.head.scale
        return noise[0] if self.head.is_vector else noise

    def jacobian(self, X: Any) -> Array:
        """The slopes along the columns: `(rows, columns)` or `(rows, outputs, columns)`."""
        table, net, layout = self.table(X), self.result.net, self.schema.layout
        is_exact = bool(self.encoding.sparse) or not self.encoding.window
        columns, whole = layout.number_column[layout.is_whole], np.flatnonzero(layout.is_whole)

        def of_block(model: Self, block: Block, forward: Forward) -> Array:
            device = block.device
            slopes = model._derivatives(block, forward) if is_exact else model._secants(block)
            result = device.zeros((*slopes.shape[:-1], self.schema.width)) + np.nan
            result[..., device.move(columns)] = slopes[..., device.move(whole)]
            return result

        width = net.n_inputs * (len(self.result.params) + net.n_outputs) if is_exact else 0
        return self.in_units(table, self._map(table, of_block, width + self.schema.width, is_exact))

    def _derivatives(self, block: Block, forward: Forward) -> Array:
        (work, _, tape), device, grad_inputs, grad_z = forward, block.device, [], []
        is_free = self.head.floor is None or self.members(block, forward) == forward.logits
        factor = math.e ** (self.unknown_part(block) / 2) if self.head.has_log_link else 1.0
        for cotangent in output_cotangents(work, self.result.net.output, forward.logits, 1.0):
            cotangent = cotangent * is_free * factor
            grad_inputs.append(vjp(work, tape, cotangent).grad_inputs().mean(axis=0))
            grad_z.append(device.zeros(block.z.shape))
            if self.line:
                direct, grad_plain = self.line.vjp(block, cotangent)
                grad_z[-1] += direct.mean(axis=0)
                plain = device.move(np.flatnonzero(self.encoding.is_plain))
                grad_inputs[-1][:, plain] += grad_plain.mean(axis=0)
        return block.vjp(device.xp.stack(grad_inputs, axis=1), device.xp.stack(grad_z, axis=1))

    def _secants(self, block: Block) -> Array:
        """Slopes across a window on one side of the range's edge. One bin's is mostly noise."""
        device, xp, z, scaling = block.device, block.device.xp, block.z, self.encoding.scaling
        reach = self.encoding.window * squeeze(xp, True, z) ** 2  # Far out, rows are few.
        if pairs := self.encoding.differences:
            reach *= device.floats(pairs.finest_scales(z.shape[1]))
        lower, upper = (scaling.within_range(device, end) for end in (z - reach, z + reach))
        is_inside = (z == block.within_range) & (upper > lower)
        beyond = xp.where(z < block.within_range, z - reach, z)
        lower = xp.where(is_inside, lower, beyond)
        upper = xp.where(is_inside, upper, beyond + reach)
        grad_z = device.zeros((len(z), len(self.head.scale), z.shape[1]))
        whole = np.flatnonzero(self.schema.layout.is_whole)
        evaluate, entries = self.evaluator(block.inputs, passes=2 * len(whole))
        # Few rows take many numbers at a time.
        for some in block.inputs.slices(entries, len(whole), rows_in_each=len(z)):
            moved = (block.with_each_number(whole[some], end) for end in (lower, upper))
            before, after = (self.mean(each, evaluate(each)) for each in moved)
            change = xp.reshape(after - before, (-1, *grad_z.shape[:2]))
            grad_z[..., device.move(whole[some])] = xp.moveaxis(change, 0, -1)
        return block.per_unit(grad_z / (upper - lower)[:, None])
