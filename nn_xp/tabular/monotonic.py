"""Monotonic constraints, which hold by the signs of the weights.

Half of a layer's units rise with the constrained numbers and half fall, and each weight has the
sign that keeps this so. A falling unit under a negative weight is concave where a rising one is
convex, so one rising activation can give any monotonic function (Runje and Shankaranarayana, 2023).
"""

from itertools import pairwise

import numpy as np

from ..backend import Array
from ..checks import choices, unexpected
from ..network import MLP, Sequential
from .encoders.encoding import Encoding
from .targets import Targets

RISING = "relu", "leaky_relu", "elu", "selu", "softplus", "sigmoid", "tanh", "identity", "exp"


def require_monotonic(net: MLP, targets: Targets) -> None:
    if targets.cost is None and targets.outputs > 1:
        kind = "classes" if targets.output == "softmax" else "labels to a row"
        raise unexpected(
            "monotonic_cst", "two classes, or a regressor", f"{targets.outputs} {kind}"
        )
    for f in *net.activation, net.output:
        if not (f.is_built_in and f.name in RISING):
            expected = f"one that never falls, with monotonic_cst: {choices(RISING)}"
            raise unexpected("activation", expected, repr(f.name))


def weight_bounds(net: Sequential, encoding: Encoding) -> Array | None:
    """The lower and the upper bound of each parameter, or None without constraints."""
    if encoding.directions is None:
        return None
    signs, hidden = np.zeros(net.n_params), [(-1) ** np.arange(e.fan_out) for e in net.chain[:-1]]
    directions = pairwise([encoding.input_directions, *hidden, np.ones(net.n_outputs)])
    for block, (before, after) in zip(net.layers(signs), directions, strict=True):
        block[1:] = np.outer(before, after)
    return np.where([signs > 0, signs < 0], 0, [[-np.inf], [np.inf]])


def within_bounds(net: Sequential, params: Array, bounds: Array) -> Array:
    """Initial weights. Those of one sign add up where random ones cancel, so they are smaller."""
    params, is_bounded = params.copy(), 1.0 * np.isfinite(bounds).any(axis=0)
    for block, own in zip(net.layers(params), net.layers(is_bounded), strict=True):
        block /= np.sqrt(own.sum(axis=0)) ** own
    return params.clip(*bounds)
