"""The prior: zero-mean normal parameters, in groups that share a variance."""

import numpy as np

from ....backend import HOST, Array
from ....layers import BoundDense
from ....network import Sequential

INPUT_GAIN = 1.5
_UNPENALISED, _LEAST = 100.0, 1e-10
# The evidence favours huge weights on tiny ones, down a valley too narrow for damped steps.
_MOST = 10.0


class Groups:
    """Each input's weights are a group, as are each output's, and those of any other layer.

    The biases are group 0, whose variance is fixed. Arrays are NumPy's, with an entry for each
    trainable parameter.
    """

    def __init__(self, net: Sequential, penalize_bias: bool, trainable: Array) -> None:
        numbers, variances = np.zeros(net.n_params, np.int64), np.zeros(net.n_params)
        start = net.init(seed=0)
        for layer in net.leaves:
            is_dense = type(layer) is BoundDense
            is_first, is_last = is_dense and layer is net.chain[0], layer is net.chain[-1]
            for block in layer.blocks:
                own, variance, first = (block.of(HOST, a) for a in (numbers, variances, start))
                rest = slice(int(layer.layer.has_bias and block.start == layer.start), None)
                own[rest] = numbers.max() + 1
                # Under a wide prior, hidden biases would explain the linear model's targets alone.
                # The weights' priors would then shrink, until the network was a constant.
                variance[:] = _UNPENALISED if is_last and not penalize_bias else 1.0
                if is_first:
                    own[rest] += np.arange(layer.fan_in)[:, None]
                elif is_dense and is_last:
                    own[rest] += np.arange(layer.fan_out)
                if is_dense:
                    variance[rest] = (INPUT_GAIN**2 if is_first else 1.0) / layer.fan_in
                elif first[rest].any():
                    variance[rest] = np.mean(first[rest] ** 2)
        self.numbers, self._first = numbers[trainable], variances[trainable]
        inputs = net.n_inputs * (type(net.chain[0]) is BoundDense)
        self.is_of_an_input = (self.numbers > 0) & (self.numbers <= inputs)
        self.count = np.count_nonzero(np.unique(self.numbers))  # Of variances that are learnt.

    def first_variances(self, strength: float) -> Array:
        return np.where(self.numbers > 0, self._first / strength, self._first)

    def updated(self, variances: Array, params: Array, determined: Array) -> Array:
        """MacKay's update. `determined` is how far the data fix each parameter, from 0 to 1."""
        found = _mean_squares(self.numbers, params, determined)
        found = found.clip(variances / 2, variances * 2).clip(_LEAST, _MOST)
        return np.where(self.numbers > 0, found, variances)

    def shared(self, variances: Array, params: Array, determined: Array) -> Array:
        """The same update, with all that is penalised as one group."""
        is_shared = (self.numbers > 0) | (self._first != _UNPENALISED)
        found = _mean_squares(is_shared.astype(np.int64), params, determined)
        return np.where(is_shared, found.clip(_LEAST, _MOST), variances)


def _mean_squares(groups: Array, params: Array, determined: Array) -> Array:
    squares, counts = (np.bincount(groups, each) for each in (params**2, determined))
    return ((squares + 1e-12) / (counts + 1e-9))[groups]
