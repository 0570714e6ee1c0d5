"""Dual numbers, on what a user's layer may do with whole arrays."""

import numpy as np
import pytest
from helpers import differences

from nn_xp.backend import device_of
from nn_xp.duals import change

MATRIX = np.arange(12.0).reshape(4, 3) / 7


def assigned(xp, x):
    out = xp.zeros_like(x)
    out[:, :2] = x[:, 2:] ** 2
    view = out[:, 1:]
    view += x[:, :1]
    out[:, 0] *= x[:, 3]
    return out


def constant(xp, x):
    return x @ xp.asarray(MATRIX, dtype=x.dtype, device=x.device)


FUNCTIONS = [
    lambda xp, x: x.T @ xp.sin(x),
    lambda xp, x: xp.concat([x[:, :1] + xp.ones_like(x), xp.zeros_like(x)], axis=1),
    lambda xp, x: xp.stack([xp.max(x, axis=1), xp.min(x, axis=1), xp.std(x, axis=1)], axis=1),
    lambda xp, x: x / xp.linalg.vector_norm(x, axis=1, keepdims=True),
    lambda xp, x: xp.vecdot(x, x) * xp.mean(xp.reshape(x, (-1,))),
    lambda xp, x: xp.clip(x, -0.5, 0.5) * xp.astype(x > 0.1, x.dtype),
    constant,
    assigned,
]


@pytest.mark.libraries("numpy", "cupy", "strict", "torch")
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_change_is_that_of_differences(on, function):
    x, dx = np.random.default_rng(0).normal(size=(2, 5, 4))
    expected = differences(lambda step: function(np, x + step * dx), np.zeros(1))[..., 0]
    device = device_of(on(x))
    with device.active():
        on.assert_close(change(device.xp, function, (on(x), on(dx))), expected, 1e-7)


def test_a_function_whose_derivative_is_unknown_is_refused():
    with pytest.raises(TypeError, match=r"xp\.cumsum, whose derivative is not known"):
        change(np, lambda xp, x: xp.cumsum(x), (MATRIX, MATRIX))
