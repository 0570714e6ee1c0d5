"""Adam with a learnt scale for each column, which lets irrelevant columns fade out.

The first layer's weights are written as `gate * raw`, with one gate for a group of inputs. Both
factors are trained and decay, which acts as a group lasso. The network only ever sees the product.
"""

from ..backend import Array, Backend
from ..fitting.optimizers import Adam, Moments

_GATE_SPEED = 4.0  # The gates' rate over that of the weights.
_GATE_ADAM = Adam(beta2=0.99, weight_decay=0.25)


class GatedAdam:
    """For NumPy and CuPy stacks, whose slices are views."""

    def __init__(self, adam: Adam, groups: Array, factors: Array, width: int) -> None:
        """`groups` numbers each input's gate, in order. `factors` are fixed scales beside them."""
        self.adam, self.rate, self._width = adam, adam.rate, width
        self._groups, self._factors = groups, factors

    def _first_layer(self, flat: Array) -> Array:
        weights = flat[:, self._width : (1 + len(self._groups)) * self._width]
        return weights.reshape(len(flat), -1, self._width)

    def start(self, backend: Backend, params: Array) -> Moments:
        self._groups, self._factors = backend.move(self._groups), backend.floats(self._factors)
        count = int(self._groups[-1]) + 1
        self._ends = backend.xp.searchsorted(self._groups, backend.xp.arange(count + 1))
        self._sums = backend.zeros((len(params), 1 + len(self._groups)))
        raw, gates = backend.floats(params, copy=True), backend.zeros((len(params), count)) + 1
        self._first_layer(raw)[...] /= self._factors[:, None]
        own = {"raw": raw, "gates": gates, "gate_first": 0 * gates, "gate_second": 0 * gates}
        return self.adam.start(backend, params) | own

    def _scales(self, gates: Array) -> Array:
        return (gates.take(self._groups, axis=1) * self._factors)[..., None]

    def step(
        self,
        backend: Backend,
        params: Array,
        gradient: Array,
        moments: Moments,
        rate: float,
        count: int,
    ) -> Array:
        raw, gates, slopes = moments["raw"], moments["gates"], self._first_layer(gradient)
        by_input = (self._first_layer(raw)[..., None, :] @ slopes[..., None])[..., 0, 0]
        self._sums[:, 1:] = (by_input * self._factors).cumsum(axis=1)
        at_ends = self._sums.take(self._ends, axis=1)
        slopes *= self._scales(gates)
        self.adam.step(backend, raw, gradient, moments, rate, count)
        own = {"first": moments["gate_first"], "second": moments["gate_second"]}
        by_gate = at_ends[:, 1:] - at_ends[:, :-1]
        _GATE_ADAM.step(backend, gates, by_gate, own, _GATE_SPEED * rate, count)
        params[...] = raw
        self._first_layer(params)[...] *= self._scales(gates)
        return params
