"""What one number leaves of another that it follows closely, such as a price for its size.

Two such columns share most of their variance. What tells them apart is then too small for the first
layer to find, and too fine for the bins of either. So it is binned as a number of its own.
"""

from dataclasses import dataclass

import numpy as np

from ...backend import Array, Device
from ...tags import stored


@stored("Differences")
@dataclass(frozen=True, eq=False)
class Differences:
    """`z[first] - slope * z[second] - centre`, or 0 if either is missing."""

    first: Array
    second: Array
    slope: Array
    centre: Array
    spread: Array  # Its interquartile range in training,
    low: Array  # and its whole range.
    high: Array

    def transform(self, device: Device, z: Array, missing: Array) -> Array:
        first, second = self._ends(device, z)
        found = first - device.floats(self.slope) * second - device.floats(self.centre)
        return device.xp.where(self._are_missing(device, missing), 0.0, found)

    def vjp(self, device: Device, missing: Array, cotangent: Array) -> Array:
        """From `(rows, outputs, differences)` to `(rows, outputs, numbers)`."""
        eye = np.eye(missing.shape[1])
        cotangent = cotangent * ~self._are_missing(device, missing)[:, None, :]
        slopes = eye[self.first] - self.slope[:, None] * eye[self.second]
        return device.matmul(cotangent, device.floats(slopes))

    def finest_scales(self, numbers: int) -> Array:
        """For each number, how much of it spans the spread of a difference, if that is under 1."""
        scales = np.ones(numbers)
        np.minimum.at(scales, self.first, self.spread)
        np.minimum.at(scales, self.second, self.spread / abs(self.slope))
        return scales

    def _ends(self, device: Device, matrix: Array) -> list[Array]:
        return [device.xp.take(matrix, device.move(i), axis=1) for i in (self.first, self.second)]

    def _are_missing(self, device: Device, missing: Array) -> Array:
        return device.xp.logical_or(*self._ends(device, missing))
