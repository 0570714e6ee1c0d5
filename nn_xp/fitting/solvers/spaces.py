"""Linear algebra with the Gauss-Newton matrix `J.T @ J`, in the smaller of two spaces.

`J` has a row for each weighted residual and a column for each trainable parameter. Damping, an L2
penalty and a normal prior all add a diagonal, so each of them asks about

    A = J.T @ J + strength / variances

With few parameters, `A` itself is factored. With few residuals it is the kernel matrix
`K = J @ (variances * J).T` plus `strength`, and Woodbury's identity gives the inverse of `A`.
`K` comes from the layers' inputs and deltas, without `J` (Ren and Goldfarb, 2019).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import product

import numpy as np

from ...backend import HOST, Array, Cholesky, to_numpy
from ...backprop import Outer
from ...objective.gauss_newton import (
    gauss_newton,
    jacobian_factors,
    jacobian_rows,
    residual_count,
)
from .base import Problem


class Space(ABC):
    """The network linearised at `params`. Vectors are of the trainable parameters."""

    diagonal: Array  # Of `J.T @ J`.
    _cholesky: Cholesky

    def __init__(self, problem: Problem, params: Array) -> None:
        self._device, self._trainable = problem.device, problem.trainable
        self._evaluator, self._whole = problem.evaluator, problem.whole(params)

    def factor(self, variances: Array, strength: float) -> bool:
        """Set the `A` that the other methods are about. False if rounding leaves it indefinite."""
        self._variances, self._strength = variances, strength
        if cholesky := self._device.cholesky(*self._system()):
            self._cholesky = cholesky
        return bool(cholesky)

    @abstractmethod
    def _system(self) -> tuple[Array, ...]:
        """The arguments of `Device.cholesky`."""

    def log_volume(self) -> float:
        """Half the log-determinant of `inverse(A) * strength / variances`."""
        ratios = self._system()[1] / self._cholesky.diagonal**2
        return float(np.log(HOST.floats(ratios)).sum()) / 2

    @abstractmethod
    def solve(self, vector: Array) -> Array:
        """`inverse(A) @ vector`."""

    @abstractmethod
    def determined(self, groups: Array) -> Array:
        """The diagonal of `inverse(A) @ J.T @ J`, on the host, or any with its sum in each group.

        `groups` has a number for each parameter, and those of one group have one variance.
        """

    @abstractmethod
    def leverages(self) -> Array:
        """The diagonal of `J @ inverse(A) @ J.T`, summed for each channel, on the host."""

    @abstractmethod
    def root(self) -> tuple[Array, Array]:
        """`(None, F)` if `F` is a root of `inverse(A)`, or `(s, F)` if `s * (I - F @ F.T)` is."""


def smaller_space(problem: Problem, params: Array) -> Space:
    has_few_residuals = residual_count(problem.evaluator) < problem.trainable.count
    return (ResidualSpace if has_few_residuals else ParameterSpace)(problem, params)


class ParameterSpace(Space):
    """Its memory does not grow with the rows."""

    def __init__(self, problem: Problem, params: Array) -> None:
        super().__init__(problem, params)
        self._matrix = gauss_newton(self._evaluator, self._whole, self._trainable.part)
        self.diagonal = self._device.xp.linalg.diagonal(self._matrix)

    def _system(self) -> tuple[Array, ...]:
        return self._matrix, self._strength / self._variances

    def solve(self, vector: Array) -> Array:
        return self._cholesky.solve(vector)

    def determined(self, groups: Array) -> Array:
        return 1 - HOST.floats(self._cholesky.inverse_diagonal * (self._strength / self._variances))

    def leverages(self) -> Array:
        device, xp, sums = self._device, self._device.xp, 0.0
        for rows in jacobian_rows(self._evaluator, self._whole):
            flat = self._trainable.part(xp.reshape(rows, (-1, rows.shape[2])))
            spread = device.matmul(flat, self._cholesky.inverse.mT)
            sums += xp.sum(xp.reshape(device.row_dot(spread, spread), rows.shape[:2]), axis=0)
        return HOST.floats(self._evaluator.mean(sums)[0])

    def root(self) -> tuple[Array, Array]:
        return None, self._cholesky.inverse.mT


class ResidualSpace(Space):
    """A block of parameters is a matrix, and its part of a row of `J` is a sum of `Outer` terms."""

    def __init__(self, problem: Problem, params: Array) -> None:
        super().__init__(problem, params)
        device, self._kernel = self._device, (None, None)
        self._channels, self._blocks = jacobian_factors(self._evaluator, self._whole)
        # `K` and its factor. Apart, `malloc` would give their pages back to the system each step.
        room = device.empty((2, len(self._channels), len(self._channels)))
        self._rooms = (None, None) if room is None else room
        squares = [
            _total(device.matmul((s.left * t.left).mT, s.right * t.right) for s, t in _pairs(terms))
            for terms in self._blocks
        ]
        self.diagonal = self._trainable.part(device.flatten(squares))

    def _matrices(self, vector: Array) -> Iterator[tuple[list[Outer], Array]]:
        """Each block's terms, and its part of a vector. Frozen parameters have 0."""
        whole = self._trainable.whole(vector, 0.0)
        for terms in self._blocks:
            start, left, right = terms[0]
            yield terms, self._device.matrix(whole, start, left.shape[1], right.shape[1])

    def _times(self, vector: Array) -> Array:
        """`J @ vector`."""
        device = self._device
        return _total(
            device.row_dot(device.matmul(term.left, matrix), term.right)
            for terms, matrix in self._matrices(vector)
            for term in terms
        )[:, 0]

    def _transposed_times(self, vector: Array) -> Array:
        """`J.T @ vector`."""
        device, column = self._device, vector[:, None]
        blocks = [
            _total(device.matmul(term.left.mT, term.right * column) for term in terms)
            for terms in self._blocks
        ]
        return self._trainable.part(device.flatten(blocks))

    def _equal_columns(
        self, terms: list[Outer], keys: Array
    ) -> Iterator[tuple[Array, list[Outer]]]:
        """The sets of a block's columns that have equal keys, and the terms for each alone."""
        device, keys = self._device, to_numpy(keys)
        rest = np.flatnonzero(keys.any(axis=0))
        while len(rest):
            is_equal = (keys == keys[:, rest[:1]]).all(axis=0)[rest]
            is_equal[0] = True  # Even if it has a NaN.
            columns, rest = rest[is_equal], rest[~is_equal]
            if len(columns) == keys.shape[1]:
                yield columns, terms
            else:
                rights = (device.xp.take(t.right, device.move(columns), axis=1) for t in terms)
                yield columns, [t._replace(right=r) for t, r in zip(terms, rights, strict=True)]

    def _kernel_of(self, variances: Array) -> Array:
        """`K`, as `add_grams` leaves it. It is kept for the next damping.

        Columns with equal variances add `(left * variances) @ left.T` times `right @ right.T`. That
        is a whole block, unless outputs have their own priors or a mask tells its columns apart.
        """
        if self._kernel[0] is not variances:
            device, self._kernel = self._device, (None, None)
            kernel = device.assign(self._rooms[0], 0.0)
            for block, matrix in self._matrices(variances):
                for columns, terms in self._equal_columns(block, matrix):
                    for s, t in _pairs(terms):
                        left = s.left * matrix[:, int(columns[0])]
                        pairs = [(left, t.left), (s.right, t.right)]
                        if 1 in (left.shape[1], len(columns)):  # Then one product does it.
                            pairs = [(left * s.right, t.left * t.right)]
                        kernel = device.add_grams(kernel, pairs)
            self._kernel = variances, kernel
        return self._kernel[1]

    def _system(self) -> tuple[Array, ...]:
        return self._kernel_of(self._variances), self._strength, self._rooms[1]

    def solve(self, vector: Array) -> Array:
        # This cancels at a tiny strength, but errs no more than the rounding of `J.T @ J` would.
        within = self._transposed_times(self._cholesky.solve(self._times(self._variances * vector)))
        return (vector - within) * self._variances / self._strength

    def determined(self, groups: Array) -> Array:
        device, blocks, root = self._device, [], self._cholesky.inverse
        inverse = device.matmul(root.mT, root)
        for block, numbers in self._matrices(device.floats(1.0 + groups)):
            blocks.append(means := np.zeros(numbers.shape))
            for columns, terms in self._equal_columns(block, numbers):
                for s, t in _pairs(terms):
                    mixed = device.matmul(inverse * device.matmul(s.right, t.right.mT), t.left)
                    sums = HOST.floats(device.row_dot(s.left.mT, mixed.mT))
                    means[:, columns] += sums / len(columns)
        return HOST.flatten(blocks)[self._trainable.mask] * HOST.floats(self._variances)

    def leverages(self) -> Array:
        undetermined = self._strength * HOST.floats(self._cholesky.inverse_diagonal)
        return np.bincount(self._channels, 1 - undetermined)

    def root(self) -> tuple[Array, Array]:
        """Along a singular vector of `J`, the prior's deviation shrinks by `noise / total`."""
        xp, noise = self._device.xp, math.sqrt(self._strength)
        deviations = xp.sqrt(self._variances)
        squares, axes = xp.linalg.eigh(self._kernel_of(self._variances).mT)
        total = xp.sqrt(xp.maximum(squares, 0.0) + self._strength)
        axes = axes / xp.sqrt(total * (total + noise))
        columns = [deviations * self._transposed_times(axes[:, i]) for i in range(axes.shape[1])]
        return deviations / noise, xp.stack(columns).mT


def _pairs(terms: list[Outer]) -> Iterator[tuple[Outer, Outer]]:
    return product(terms, terms)


def _total(parts: Iterator[Array]) -> Array:
    return sum(parts, next(parts))
