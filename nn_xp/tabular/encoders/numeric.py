"""The encoders of numbers. They work on scaled ones, `z = (x - centre) / scale`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ...activations import positive
from ...backend import Array, Device, Kernel, Namespace, device_of, eager_engine, is_array, to_numpy
from ...tags import stored
from ..sampling import BLOCK_CELLS, blocks_of, dense, sample_of

KINDS = ("robust", "standard", None)
FAR = 1e9  # Scaled numbers are held within this, so that their squares fit in float32.
SOFT_LIMIT = 3.0  # Of the soft clip, as in RealMLP (Holzmüller and others, 2024).
_SAMPLE_ROWS, _SAMPLE_CELLS = 100_000, 2**24
_LEAST_BINS, _BINS, _MAX_BINS_IN_ALL = 4, 24, 768
_ROWS_PER_BIN, _ROWS_PER_FINE_BIN = 30, 180
_COMMON = 0.2  # A value that this share of the rows have gets a step to either side.
FEW_VALUES = 8


def _fused(device: Device, function: Kernel, *constants: object) -> Kernel:
    """As `Workspace.fuse`. A GPU would compile a kernel for each operation in `function`."""
    if device.on_host:
        return partial(function, device.xp, *constants)
    return eager_engine(device).fuse(function, *constants)


def _scaled(xp: Namespace, z: Array, centre: Array, scale: Array) -> tuple[Array]:
    z -= centre
    z /= scale
    return (z,)


def _made_finite(
    xp: Namespace, is_clipped: bool, z: Array, missing: Array, low: Array, high: Array
) -> tuple[Array, Array]:
    missing = xp.isnan(z)
    z = xp.where(xp.isinf(z), xp.where(z > 0, high, low), xp.where(missing, 0.0, z))
    return xp.clip(z, -FAR, FAR) if is_clipped else z, missing


def squeeze(xp: Namespace, is_robust: bool, z: Array) -> Array:
    """What the soft clip divides by."""
    return xp.sqrt(1 + z * z / SOFT_LIMIT**2) if is_robust else 1.0


def _soft_clip(xp: Namespace, is_robust: bool, out: Array, z: Array) -> tuple[Array]:
    return (z / squeeze(xp, is_robust, z),)


@stored("Scaling")
@dataclass(frozen=True, eq=False)
class Scaling:
    """By the median and the interquartile range if "robust", or by the mean and the deviation."""

    kind: str | None  # The estimators' `encoding`.
    centre: Array
    scale: Array
    low: Array  # The range of `z` in training. Infinity is one unit beyond the finite values.
    high: Array
    constant: Array
    # With monotonic constraints, `(2, numbers)`: no `z` may lie beyond that of infinity.
    limits: Array | None = None

    @classmethod
    def identity(cls, count: int) -> "Scaling":
        zeros = np.zeros(count)
        return cls(None, zeros, zeros + 1, zeros - FAR, zeros + FAR, zeros > 0)

    @classmethod
    def fitted(cls, kind: str, numbers: Any, rows: Array, is_constrained: Array) -> "Scaling":
        found = [_centre_and_scale(kind, each) for each in _sorted_columns(numbers, rows)]
        centre, scale = np.reshape(found, (-1, 2)).T.copy()
        ends = np.zeros((2, len(centre))) + centre
        below, above = np.zeros(ends.shape, bool)
        for block in _blocks(numbers, rows):
            below, above = below | (block == -np.inf).any(0), above | (block == np.inf).any(0)
            block = np.vstack([ends, np.where(np.isfinite(block), block, centre)])
            ends = np.stack([block.min(axis=0), block.max(axis=0)])
        # Where the sample showed only rounding errors, the scale is the size of the values.
        is_rounding = (scale >= abs(centre)) & _is_rounding(*ends)
        low, high = ((ends - centre) / scale * ~is_rounding).clip(-FAR, FAR)
        low, high = low - below, high + above
        far = np.where(is_constrained, FAR, np.inf)
        limits = np.where(is_constrained & [below, above], [low, high], [-far, far])
        return cls(
            kind, centre, scale, low, high, low == high, limits if any(is_constrained) else None
        )

    @property
    def is_robust(self) -> bool:
        return self.kind == "robust"

    def scaled(self, device: Device, x: Array) -> tuple[Array, Array]:
        """`z`, with 0 for a missing value, and where those are. It overwrites the float64 `x`."""
        (z,) = _fused(device, _scaled)(x, device.move(self.centre), device.move(self.scale))
        if self.limits is not None:
            xp, (least, most) = device.xp, map(device.move, self.limits)
            z = xp.where(z < least, least, xp.where(z > most, most, z))
        if type(z) is np.ndarray and abs(z).max(initial=0) <= FAR:  # This spares most of the time.
            return device.floats(z), np.zeros(z.shape, bool)
        kernel, ends = _fused(device, _made_finite, self.kind is not None), (self.low, self.high)
        z, missing = kernel(z, device.empty(z.shape, "bool"), *map(device.move, ends))
        return device.floats(z), missing

    def within_range(self, device: Device, z: Array) -> Array:
        if not self.is_robust:
            return z
        return device.xp.minimum(
            device.xp.maximum(z, device.floats(self.low)), device.floats(self.high)
        )

    def transform(self, device: Device, z: Array) -> Array:
        return _fused(device, _soft_clip, self.is_robust)(device.empty(z.shape), z)[0]

    def slopes(self, device: Device, z: Array) -> Array:
        is_inside = device.floats(z == self.within_range(device, z))
        return is_inside / squeeze(device.xp, self.is_robust, z) ** 3


def _is_rounding(least: Array, most: Array) -> Array:
    """Whether two values may be one in float32, as 0.3 and 0.1 + 0.2 are. Whole ones are exact."""
    return (most - least <= 2e-7 * abs(most)) & ((least % 1 != 0) | (most % 1 != 0))


def _centre_and_scale(kind: str, values: Array) -> tuple[float, float]:
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    least, lower, middle, upper, most = quantiles(values, 4)
    for start, stop, share in (lower, upper, 1), (least, most, 0.5):
        count = np.count_nonzero(np.diff(values[(values >= start) & (values <= stop)]))
        if count >= FEW_VALUES or (count and not _is_rounding(start, stop)):
            spread = (stop - start) * share
            if kind == "robust":
                return middle, spread
            return values.mean(), (values / spread).std() * spread
    return middle, max(abs(middle), 1.0)


def _ramps(z: Array, start: Array, steepness: Array) -> Array:
    z -= start
    z *= steepness
    return z


def _bins(xp: Namespace, z: Array, start: Array, steepness: Array, zero: Array) -> tuple[Array]:
    bins = xp.clip(_ramps(z, start, steepness), 0.0, 1.0)
    bins -= zero
    return (bins,)


@stored("PiecewiseLinear")
@dataclass(frozen=True, eq=False)
class PiecewiseLinear:
    """An input for each bin of a number, which rises across it (Gorishniy and others, 2022)."""

    column: Array
    start: Array
    width: Array

    @classmethod
    def fitted(
        cls, scaling: Scaling, numbers: Any, rows: Array, is_binned: Array
    ) -> "PiecewiseLinear":
        most = min(max(_BINS, len(rows) // _ROWS_PER_FINE_BIN), 2 * _BINS)
        bins = bins_for(len(rows), min(most, _MAX_BINS_IN_ALL // max(is_binned.sum(), 1)))
        is_binned, spans = is_binned & ~scaling.constant & (bins > 0), []
        for i, values in enumerate(_sorted_columns(numbers, rows) if is_binned.any() else ()):
            for edges in _runs_of_edges(values, bins) if is_binned[i] else ():
                z = (edges - scaling.centre[i]) / scaling.scale[i]
                z = z.clip(scaling.low[i], scaling.high[i])
                z = z[np.diff(z, prepend=-np.inf) > 1e-5 * np.maximum(abs(z), 1e-3)]
                spans += [(i, start, stop - start) for start, stop in pairwise(z)]
        return cls.none().extended(spans)

    @classmethod
    def none(cls) -> "PiecewiseLinear":
        return cls(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))

    def extended(self, spans: list[tuple[int, float, float]]) -> "PiecewiseLinear":
        """With more bins, each a column, a start and a width."""
        own = np.c_[self.column, self.start, self.width]
        column, start, width = np.vstack([own, *spans]).T.copy()
        return PiecewiseLinear(column.astype(np.int64), start, width)

    def part(self, places: Array) -> "PiecewiseLinear":
        """Some bins of one number, for a matrix that has only that."""
        return PiecewiseLinear(0 * places, self.start[places], self.width[places])

    def _arguments(self, device: Device, z: Array) -> tuple[Array, Array, Array]:
        taken = device.xp.take(z, device.move(self.column), axis=1)
        return taken, device.floats(self.start), device.floats(1 / self.width)

    def transform(self, device: Device, z: Array) -> Array:
        """Every input is 0 at the centre, which is also what a missing value becomes."""
        at_centre = device.floats(np.clip(-self.start / self.width, 0, 1))
        return _fused(device, _bins)(*self._arguments(device, z), at_centre)[0]

    def vjp(self, device: Device, z: Array, cotangent: Array) -> Array:
        """From `(rows, outputs, bins)` to `(rows, outputs, numbers)`."""
        xp, (taken, start, steepness) = device.xp, self._arguments(device, z)
        ramps = _ramps(taken, start, steepness)
        slopes = (1 - positive(xp, -ramps)) * positive(xp, 1 - ramps) * steepness
        owners = device.one_hot(device.move(self.column), z.shape[1])
        return device.matmul(cotangent * slopes[:, None, :], owners)


def bins_for(rows: int, most: int) -> int:
    """How many the rows can fill, or 0 if that is too few."""
    bins = min(rows // _ROWS_PER_BIN, most)
    return bins if bins >= _LEAST_BINS else 0


def _runs_of_edges(values: Array, bins: int) -> Iterator[Array]:
    """A column's quantiles, and the sides of a common or an infinite value."""
    distinct, counts = np.unique(values, return_counts=True)
    ordered = values[np.isfinite(values)]
    if not len(ordered):
        return
    edges = np.unique(quantiles(ordered, bins))
    if len(edges) < bins / 2:  # One value, often 0, took most of them. Cap each value's share.
        capped = np.repeat(distinct, np.minimum(counts, max(1, len(ordered) // bins)))
        edges = np.unique(quantiles(capped, min(FEW_VALUES, bins)))
    if len(edges) > 2:
        yield edges
    if len(distinct) > FEW_VALUES:  # To have none of something often differs from having a little.
        for place in np.flatnonzero((counts > _COMMON * len(ordered)) | np.isinf(distinct)):
            yield distinct[max(place - 1, 0) : place + 2]


@stored("MissingIndicator")
@dataclass(frozen=True, eq=False)
class MissingIndicator:
    """An input for each number that had missing values in training."""

    column: Array

    @classmethod
    def fitted(cls, numbers: Any, rows: Array) -> "MissingIndicator":
        found = [np.isnan(block).any(axis=0) for block in _blocks(numbers, rows)]
        return cls(np.flatnonzero(np.any(found, axis=0)))

    def transform(self, device: Device, missing: Array) -> Array:
        return device.floats(device.xp.take(missing, device.move(self.column), axis=1))


def _some_rows(numbers: Any, rows: Array) -> Any:
    return numbers[device_of(numbers).move(rows) if is_array(numbers) else rows]


def _blocks(numbers: Any, rows: Array) -> Iterator[Array]:
    return (
        to_numpy(dense(_some_rows(numbers, each))) for each in blocks_of(rows, numbers.shape[1])
    )


def _sorted_columns(numbers: Any, rows: Array) -> Iterator[Array]:
    """Each column, sorted and without missing values, over a bounded sample of `rows`."""
    width = numbers.shape[1]
    rows = sample_of(rows, min(_SAMPLE_ROWS, max(2000, _SAMPLE_CELLS // max(width, 1))))
    sample = _some_rows(numbers, rows)
    sample = sample if is_array(sample) else sample.tocsc()
    step = math.ceil(BLOCK_CELLS / len(rows))
    for start in range(0, width, step):
        block = to_numpy(dense(sample[:, start : start + step]))
        block = np.sort(block.T.astype(np.float64, order="C"), axis=1)
        yield from (column[~np.isnan(column)] for column in block)


def quantiles(ordered: Array, bins: int) -> Array:
    return ordered[np.round(np.arange(bins + 1) * ((len(ordered) - 1) / bins)).astype(int)]
