"""The exact evidence of one Gaussian process, and its ascent. This is on the host.

The process models `z = log(1 + curvature * y) / curvature`, so that it can be the logarithm of a
product or of a peak (Snelson, Rasmussen and Ghahramani, 2004). The noise is that of `y`, carried
over to `z` by the slope. The hyperparameters are one vector: each input's log-scale, the logit of
each input's share, and then the three that are named below.
"""

import math
from typing import NamedTuple

import numpy as np

from ...backend import HOST, Array, Cholesky
from ...gaussian_process import JITTER

AMPLITUDE, NOISE, WARP = -3, -2, -1  # Two log-variances, and the curvature as a share of its limit.
# Normal priors: the mean, a deviation that the inputs have in common, and each one's own.
_SCALES, _SHARES = (-0.5, 1.5, 1.7), (1.0, 2.0, 1.5)
_LAST_MEANS, _LAST_DEVIATIONS = (0.0, -8.0, 0.0), (4.0, 8.0, 0.3)
_LONGEST_MOVES = 1.0, 3.0, 3.0, 5.0, 0.5  # Of each kind, in a step.
NO_WARP = 2e-3  # The network divides by the curvature, also in a float32 graph.
_LEAST_GAIN, _TRIALS = 0.003, 6  # An ascent ends at a step that gains less for each row.
# A row's noise variance may grow by a factor, whose prior falls as this power. So the noise is
# normal up to 2.4 deviations, and has a power law's tail beyond (Desgagné, 2015).
_TAIL, _FACTORS = 2.5, 2.0 ** np.arange(100)[:, None]
_NEIGHBOURS = 3


class Point(NamedTuple):
    theta: Array
    factors: Array  # On each row's noise variance.
    loss: float  # Minus the logarithms of the evidence and of the hyperparameters' prior.
    evidence: float


class Solved(NamedTuple):
    point: Point
    ratios: Array  # `(inputs, rows, rows)`: the part of each factor of the kernel that is a bump.
    kernel: Array  # Times the amplitude.
    cholesky: Cholesky
    z: Array
    slopes: Array  # Of `z` by `y`.
    noises: Array  # Each row's variance, in `z`.
    alpha: Array  # The covariance's inverse times `z`.

    @property
    def left_out(self) -> Array:
        """Each row's leave-one-out error in `z`."""
        return self.alpha / self.cholesky.inverse_diagonal


class Process:
    """`weights` are relative precisions, and `noise` is a known deviation or None.

    It works on the columns of `x` that vary, and standardises those and `y`.
    """

    def __init__(self, x: Array, y: Array, weights: Array, noise: float | None) -> None:
        self.varies = np.ptp(x, axis=0) > 0
        self.varies[0] |= not self.varies.any()
        x, self.y_centre = (x - x[0])[:, self.varies], y.mean()
        self.x_spread, self.y_spread = (np.where(np.ptp(a, 0), a.std(0), 1.0) for a in (x, y))
        self._columns, self.y = (x / self.x_spread).T.copy(), (y - self.y_centre) / self.y_spread
        self._anchors = self.y
        self.is_on_edge = np.any((x == x.min(axis=0)) | (x == x.max(axis=0)), axis=1)
        self._squares = (self._columns[:, :, None] - self._columns[:, None]) ** 2
        self._precisions, self._median = weights / np.exp(np.log(weights).mean()), np.median(self.y)
        self.noise = None if noise is None else float(np.square(noise / self.y_spread))
        self.rows, self.inputs = len(y), (count := x.shape[1])
        # With more inputs each one matters less, so that distances keep their size.
        means = _SCALES[0] - math.log(count) / 2, _SHARES[0], *_LAST_MEANS
        sizes = count, count, 1, 1, 1
        self._mean, self._longest = np.repeat(means, sizes), np.repeat(_LONGEST_MOVES, sizes)
        covariance = np.diag(np.repeat([_SCALES[2], _SHARES[2], *_LAST_DEVIATIONS], sizes) ** 2)
        covariance[:count, :count] += _SCALES[1] ** 2
        covariance[count:AMPLITUDE, count:AMPLITUDE] += _SHARES[1] ** 2
        self._precision = np.linalg.inv(covariance)

    def start(self, scale: float, noise: float) -> Array:
        """From offsets to the prior's log-scales and log-noise, with the amplitude that suits."""
        theta = self._mean.copy()
        theta[: self.inputs] += scale
        theta[NOISE:] += noise, NO_WARP
        if self.noise is None:
            at = self.solved(theta)
            theta[AMPLITUDE:WARP] += math.log(max(at.alpha @ at.z / self.rows, 1e-6))
        return theta

    def scales_and_shares(self, theta: Array) -> tuple[Array, Array]:
        return np.exp(theta[: self.inputs]), 1 / (1 + np.exp(-theta[self.inputs : AMPLITUDE]))

    def _noise(self, theta: Array) -> float:
        return float(np.exp(theta[NOISE])) if self.noise is None else self.noise

    def new_noise(self, point: Point) -> float:
        """The variance for a new row, with the tails: a factor is a square error over the power."""
        squares = np.where(point.factors > 1, (2 * _TAIL + 1) * point.factors, 1)
        return self._noise(point.theta) * float(squares.mean() if self.noise is None else 1)

    def curvature(self, warp: float) -> float:
        """At its limits, the logarithm's pole is at the least target or at the greatest."""
        reach = abs(self.y.min() if warp > 0 else self.y.max()) or 1.0
        return math.tanh(min(max(warp, -16), 16)) / reach

    def warped(self, y: Array, warp: float) -> tuple[Array, Array]:
        """`z`, which is 0 at the median, and its slope."""
        curvature = self.curvature(warp)
        z = (np.log1p(curvature * y) - math.log1p(curvature * self._median)) / curvature
        return z, 1 / (1 + curvature * y)

    def _linearised(self, warp: float) -> tuple[Array, Array]:
        z, slopes = self.warped(self._anchors, warp)
        return z + slopes * (self.y - self._anchors), slopes

    def anchor(self, at: Solved) -> None:
        """Linearise the warp at this fit. At the targets themselves, their noise would bias it."""
        fitted = self.y - at.noises * at.alpha / at.slopes
        self._anchors = fitted.clip(self.y.min(), self.y.max())

    def solved(self, theta: Array, factors: Array = 1.0) -> Solved:
        scales, shares = (each[:, None, None] for each in self.scales_and_shares(theta))
        bumps = self._squares * (scales**2 / -2)
        np.exp(bumps, out=bumps)
        bumps *= shares
        parts, amplitude = bumps + (1 - shares + 1e-30), np.exp(theta[AMPLITUDE])
        kernel, (z, slopes) = amplitude * parts.prod(axis=0), self._linearised(theta[WARP])
        noises = self._noise(theta) * slopes**2 * factors / self._precisions
        jitter = JITTER * amplitude
        while not (cholesky := HOST.cholesky(kernel + amplitude, noises + jitter)):
            if not (jitter := 10 * jitter) < math.inf:
                raise FloatingPointError("a Gaussian process overflows; scale noise or the weights")
        alpha, offset = cholesky.solve(z), theta - self._mean
        evidence = np.log(slopes / cholesky.diagonal / factors**_TAIL).sum() - z @ alpha / 2
        point = Point(theta, factors, offset @ self._precision @ offset / 2 - evidence, evidence)
        bumps /= parts
        return Solved(point, bumps, kernel, cholesky, z, slopes, noises, alpha)

    def _derivatives(self, at: Solved) -> tuple[Array, Array]:
        """The loss's gradient, and the average information (Gilmour, Thompson and Cullis, 1995).

        A change `dK` of the covariance changes the loss by `sum(weights * dK)`, and has the
        information `v @ inverse @ v / 2`, where `v = dK @ alpha`.
        """
        theta, alpha, root, count = at.point.theta, at.alpha, at.cholesky.inverse, self.inputs
        (scales, shares), weights = self.scales_and_shares(theta), root.T @ root
        weights = (weights - np.outer(alpha, alpha)) / 2
        changes, flat = at.ratios * at.kernel, weights.ravel()
        grad_shares = changes.reshape(count, -1) @ flat - shares * (at.kernel.ravel() @ flat)
        v_shares = changes @ alpha - np.outer(shares, at.kernel @ alpha)
        changes *= self._squares
        grad_scales = -(scales**2) * (changes.reshape(count, -1) @ flat)
        v_scales = -(scales[:, None] ** 2) * (changes @ alpha)
        z, slopes = self._linearised(theta[WARP] + (h := math.copysign(1e-6, theta[WARP])))
        dz, d_logs = (z - at.z) / h, np.log(slopes / at.slopes) / h
        grad_noises, v_noise = weights.diagonal() * at.noises, at.noises * alpha
        grad_amplitude = (self.rows - at.z @ alpha) / 2 - grad_noises.sum()
        grad_warp, is_free = alpha @ dz + (2 * grad_noises - 1) @ d_logs, self.noise is None
        grad_noise = is_free * grad_noises.sum()
        gradient = np.r_[grad_scales, grad_shares, grad_amplitude, grad_noise, grad_warp]
        last = at.z - v_noise, is_free * v_noise, 2 * (v_noise * d_logs - dz)
        v = np.vstack([v_scales, v_shares, *last]) @ root.T
        return gradient + self._precision @ (theta - self._mean), v @ v.T / 2 + self._precision

    def best_factors(self, at: Solved) -> Array:
        """Each row's, given its leave-one-out error and the others' factors."""
        inverse = at.cholesky.inverse_diagonal
        totals = np.maximum(1 / inverse - at.noises, 0) + at.noises / at.point.factors * _FACTORS
        losses = np.log(totals * _FACTORS ** (2 * _TAIL)) + at.left_out**2 / totals
        return _FACTORS[losses.argmin(axis=0), 0]

    def ascended(self, theta: Array, steps: int, warps: bool, factors: Array = None) -> Solved:
        """Where damped Newton steps end. With `factors`, the noise may have heavy tails."""
        at, damping = self.solved(theta, 1.0 if factors is None else factors), 1.0
        for _ in range(steps):
            before = at.point.loss
            if factors is not None and ((best := self.best_factors(at)) != at.point.factors).any():
                new = self.solved(at.point.theta, best)
                at = new if new.point.loss < before else at
            (gradient, hessian), old = self._derivatives(at), at.point
            free = slice(None if warps else WARP)
            for _ in range(_TRIALS):
                move, damped = np.zeros(len(theta)), hessian + damping * np.eye(len(theta))
                move[free] = np.linalg.solve(damped[free, free], -gradient[free])
                move /= max(1, np.abs(move / self._longest).max())
                new = self.solved(old.theta + move, old.factors)
                gain = old.loss - new.point.loss
                kept = gain / -(gradient @ move + move @ hessian @ move / 2)  # Of the promise.
                damping = damping / 4 if kept > 0.6 else damping if kept > 0.2 else 6 * damping + 1
                if gain > 0:
                    at = new
                    break
            if not before - at.point.loss > _LEAST_GAIN * self.rows:
                break
        return at._replace(ratios=None)  # Several optima are kept, and these are large.

    def neighbours(self, point: Point, rows: Array) -> Array:
        """The nearest few to each of these rows, in the learnt scales."""
        scales = self.scales_and_shares(point.theta)[0]
        distances = np.tensordot(scales**2, self._squares[:, rows], 1)
        return distances.argsort(axis=1)[:, 1 : 1 + _NEIGHBOURS]

    def clustered(self, point: Point) -> float:
        """How many more rows in the noise's tails have another close by than chance explains."""
        (rows,) = np.nonzero(np.atleast_1d(point.factors) > 1)
        nearest = self.neighbours(point, rows)
        by_chance = 1 - (1 - max(len(rows) - 1, 0) / self.rows) ** _NEIGHBOURS
        return max(float(np.sum(np.isin(nearest, rows).any(axis=1) - by_chance)), 0.0)

    def left_out_error(self, at: Solved) -> float:
        """The root mean square of the leave-one-out errors in `y`, of rows outside the tails."""
        curvature, z = self.curvature(at.point.theta[WARP]), at.z - at.left_out
        misses = np.expm1(curvature * z + math.log1p(curvature * self._median)) / curvature - self.y
        return float(np.sqrt(np.mean(misses**2 * (at.point.factors == 1))))

    def learnt(self, at: Solved) -> float:
        """How many of the hyperparameters the data determine."""
        hessian = self._derivatives(at)[1]
        return float(len(hessian) - np.linalg.solve(hessian, self._precision).trace())

    def root(self, at: Solved) -> Array:
        """`F`, such that `F @ F.T` is the covariance's inverse.

        Without pivoting, its rounding would swamp the small variances that exact data leave.
        """
        from scipy.linalg.lapack import dpstrf

        amplitude = math.exp(at.point.theta[AMPLITUDE])
        matrix = at.kernel + amplitude + np.diag(at.noises + JITTER * amplitude)
        order = dpstrf(matrix, tol=0)[1] - 1
        pivoted = HOST.cholesky(matrix[np.ix_(order, order)], 0.0)
        return pivoted.inverse.T[order.argsort()] if pivoted else at.cholesky.inverse.T

    def relevance(self, at: Solved) -> Array:
        """The root mean square slope of the fit along each input, at the training rows."""
        changes, columns = at.ratios * (at.kernel * at.alpha), self._columns
        pulls = changes.sum(axis=2) * columns - (changes @ columns[..., None])[..., 0]
        scales = self.scales_and_shares(at.point.theta)[0]
        return scales**2 * np.sqrt(np.mean((pulls / at.slopes) ** 2, axis=1))
