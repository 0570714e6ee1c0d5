"""A Bayesian fit works on standardised data, and its weights are converted to the user's units.

A channel is a column of targets with a noise level of its own: each output, and then each output's
slope along each input.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ....activations import IDENTITY
from ....backend import HOST, Array, Device
from ....checks import unexpected
from ....data import Batch, Data
from ....data.targets import weight_width
from ....layers import BoundDense
from ....objective import Objective

_FAR_OFF, _MOST_SIZE = 3, 5


class Scale(NamedTuple):
    """Columns are standardised as `(column - centre) / spread`."""

    centre: Array
    spread: Array


def channel_weights(device: Device, batch: Batch) -> Array:
    """`(rows, channels)`."""
    weights = device.zeros(batch.targets.shape) + (1.0 if batch.weight is None else batch.weight)
    if batch.slopes is None:
        return weights
    return device.xp.concat([weights, batch.slope_weight], axis=1)


def is_used(device: Device, batch: Batch) -> Array:
    """A column that says which rows have any weight."""
    return device.xp.any(channel_weights(device, batch) > 0, axis=1, keepdims=True)


def _require_unit_size(name: str, scale: Scale, reason: str) -> None:
    """The prior is for such data."""
    size = np.hypot(*scale).max()
    if not 1 / _MOST_SIZE <= size <= _MOST_SIZE:
        expected = f"standardised columns for a Bayesian fit, as {reason}"
        raise unexpected(name, expected, f"a root mean square of {size:.3g}")


class Units:
    """What is measured on the data, and the conversions. Its public arrays are NumPy's."""

    def __init__(self, objective: Objective, device: Device, trainable: Array) -> None:
        self._objective, self._device = objective, device
        net, outputs = objective.net, objective.net.n_outputs
        self.counts = self._total(lambda batch, weights: device.floats(weights > 0))

        def log_weights(batch: Batch, weights: Array) -> Array:
            return device.xp.log(device.xp.where(weights > 0, weights, 1.0))

        # Beside their arithmetic mean, one very precise row would make all the others negligible.
        self.usual_weights = np.exp(self._total(log_weights) / np.maximum(self.counts, 1))
        x = self._measured(lambda batch, weights: (device.floats(batch.x), is_used(device, batch)))
        y = self._measured(lambda batch, weights: (batch.targets, weights[:, :outputs] > 0))
        # Only a dense layer's weights can take over a change of units.
        first, last = net.chain[0], net.chain[-1]
        self._scales_x = type(first) is BoundDense
        self._scales_y = type(last) is BoundDense and not last.activation and net.output is IDENTITY
        self.y = y if self._scales_y else Scale(np.zeros(outputs), np.ones(outputs))
        if not self._scales_x:
            _require_unit_size("x", x, "the first layer is not a Dense")
        if not self._scales_y and net.output is IDENTITY:
            _require_unit_size("y", y, "the last layer is not a Dense with no activation")
        # What is left of their spreads: 1, if they are standardised.
        self.x_spread, self.y_spread = 1.0 if self._scales_x else x.spread, y.spread / self.y.spread
        # Centring mixes a unit's weights into its bias, so that must not be frozen while they move.
        if not self._scales_x:
            x = Scale(np.zeros(net.n_inputs), np.ones(net.n_inputs))
        elif ((moves := first.block(HOST, trainable))[1:].any(axis=0) & ~moves[0]).any():
            if (np.abs(x.centre) > _FAR_OFF * x.spread).any():
                expected = "centred columns, as a bias of the first layer is frozen"
                raise unexpected("x", expected, f"a mean over {_FAR_OFF} deviations from 0")
            x = x._replace(centre=0 * x.centre)
        self._x, self._y = (Scale(*map(device.floats, each)) for each in (x, self.y))

    def _total(self, columns: Callable[[Batch, Array], Array]) -> Array:
        """The sums of some columns over all rows, on the host."""
        objective, device = self._objective, self._device
        batches = objective.data.chunks(device, objective.chunk_rows(device, ()))
        sums = (
            device.xp.sum(columns(each, channel_weights(device, each)), axis=0) for each in batches
        )
        return HOST.floats(objective.comm.sum(device, sum(sums))[0])

    def _measured(self, read: Callable[[Batch, Array], tuple[Array, Array]]) -> Scale:
        """`read` gives some columns, and which of their entries count."""
        device, centre = self._device, np.zeros(1)

        def powers(batch: Batch, weights: Array) -> Array:
            values, counts = read(batch, weights)
            offsets = device.xp.where(counts, values - device.floats(centre), 0.0)
            ones = device.floats(counts) + device.zeros(values.shape)
            return device.xp.stack([ones, offsets, offsets * offsets], axis=1)

        for _ in range(2):  # The second time, no large mean drowns the spread.
            count, total, squares = self._total(powers)
            shift, square = total / np.maximum(count, 1), squares / np.maximum(count, 1)
            centre, spread = centre + shift, np.sqrt(np.maximum(square - shift**2, 0))
        varies = spread > 4 * device.eps * np.abs(centre) + device.tiny
        return Scale(centre, np.where(varies, spread, np.where(centre, np.abs(centre), 1.0)))

    def batch(self, batch: Batch, factors: Array) -> Batch:
        """The same rows standardised, and each channel's weights times its factor."""
        device, x, y = self._device, self._x, self._y
        weights, outputs = channel_weights(device, batch) * factors, y.spread.shape[0]
        batch = batch._replace(
            x=(device.floats(batch.x) - x.centre) / x.spread,
            targets=(batch.targets - y.centre) / y.spread,
            weight=weights[:, : weight_width(self._objective.cost, outputs)],
            offset=None if batch.offset is None else batch.offset / y.spread,
        )
        if batch.slopes is None:
            return batch
        ratios = device.xp.reshape(x.spread / y.spread[:, None], (-1,))
        return batch._replace(slopes=batch.slopes * ratios, slope_weight=weights[:, outputs:])

    def in_user_units(self, params: Array, is_change: bool = False) -> Array:
        """The parameters that do with the user's data what these do with standardised data."""
        return self._converted(params, self._x, self._y, is_change)

    def scale_and_centre(self, change: Array) -> dict[str, Array]:
        """A change in the user's units but for the centring, and any centre of `[1, x]`."""
        device, x = self._device, self._x
        scale = self._converted(change, x._replace(centre=0 * x.centre), self._y, is_change=True)
        centre = device.xp.concat([device.zeros((1,)), x.centre])
        return {"scale": scale, "centre": centre} if self._scales_x else {"scale": scale}

    def standardised(self, params: Array) -> Array:
        x, y = (Scale(-each.centre / each.spread, 1 / each.spread) for each in (self._x, self._y))
        return self._converted(params, x, y, is_change=False)

    def _converted(self, params: Array, x: Scale, y: Scale, is_change: bool) -> Array:
        device, xp = self._device, self._device.xp
        blocks = [block.of(device, params) for block in self._objective.net.blocks]
        if self._scales_x:
            weights = blocks[0][..., 1:, :] / x.spread[:, None]
            bias = blocks[0][..., :1, :] - device.matmul(x.centre[None, :], weights)
            blocks[0] = xp.concat([bias, weights], axis=-2)
        if self._scales_y:
            blocks[-1] = blocks[-1] * y.spread
            if not is_change:
                blocks[-1] = blocks[-1] + device.eye(blocks[-1].shape[-2], 1) * y.centre
        return device.flatten(blocks)


class Standardised(Data):
    """A view of `data` in standard units, with a factor on the weights of each channel."""

    def __init__(self, data: Data, units: Units, factors: Array) -> None:
        self._data, self._units, self._factors = data, units, factors
        self.count, self.whole = data.count, data.whole
        self.has_slopes, self.is_in_memory = data.has_slopes, data.is_in_memory

    @property
    def largest_part(self) -> int:
        return self._data.largest_part

    def chunks(self, device: Device, limit: int) -> Iterator[Batch]:
        factors = device.floats(self._factors)
        return (self._units.batch(each, factors) for each in self._data.chunks(device, limit))
