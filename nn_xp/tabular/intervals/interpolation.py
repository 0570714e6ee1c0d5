"""Linear interpolation on any device."""

import numpy as np

from ...backend import Array, Device

# The levels, as log-odds, at which a distribution's quantiles are kept.
KNOTS = np.sinh(np.linspace(-3.4, 3.4, 69))


def interpolated(device: Device, x: Array, knots: Array, values: Array) -> Array:
    """The broken line through points along the last axis, which is level beyond its ends."""
    xp, (start, stop) = device.xp, (knots[..., :-1], knots[..., 1:])
    shares = (x[..., None] - start) / xp.maximum(stop - start, 1e-12)
    rises = xp.minimum(xp.maximum(shares, 0.0), 1.0) * (values[..., 1:] - values[..., :-1])
    return values[..., 0] + xp.sum(rises, axis=-1)


def by_output(device: Device, x: Array, knots: Array, values: Array) -> Array:
    """The same where axis 1 of `x` is the outputs, which may each have their own NumPy points."""
    if type(x) is np.ndarray and len(x) >= x.shape[1]:  # NumPy searches for the knots.
        found = np.empty_like(x)
        for k in range(x.shape[1]):
            found[:, k] = np.interp(x[:, k], *(v[k] if v.ndim > 1 else v for v in (knots, values)))
        return found
    points = (v.reshape(-1, *[1] * (x.ndim - 2), v.shape[-1]) for v in (knots, values))
    return interpolated(device, x, *map(device.floats, points))
