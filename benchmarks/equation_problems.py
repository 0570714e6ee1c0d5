"""Differential equations with known solutions. Each residual suits NumPy, PyTorch and JAX."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Problem(NamedTuple):
    sizes: tuple[int, ...]
    points: np.ndarray
    residual: Callable
    edge: np.ndarray  # The points of the boundary and initial conditions.
    edge_values: np.ndarray
    test: np.ndarray
    solution: np.ndarray

    @property
    def edge_weight(self):
        """A miss at the edge counts ten times as much as one inside."""
        return 100 * len(self.edge) / len(self.points)

    def error(self, predicted):
        return float(np.linalg.norm(predicted - self.solution) / np.linalg.norm(self.solution))


def _in_box(rng, sizes, residual, solution, low, high, count, edges):
    """`edges` has an axis and a side for each face on which the solution is given."""
    low, high = np.array(low, float), np.array(high, float)
    points, edge, test = (rng.uniform(low, high, (n, len(low))) for n in (count, count // 5, 4000))
    for i, (axis, side) in enumerate(edges):
        edge[i :: len(edges), axis] = (low, high)[side][axis]
    values, expected = (solution(x).reshape(len(x), -1) for x in (edge, test))
    return Problem(sizes, points, residual, edge, values, test, expected)


SQUARE = [(0, 0), (0, 1), (1, 0), (1, 1)]


def poisson(rng):
    def residual(xp, x, u, du, d2u):
        source = 2 * np.pi**2 * xp.sin(np.pi * x[:, 0]) * xp.sin(np.pi * x[:, 1])
        return d2u[:, 0, 0, 0] + d2u[:, 0, 1, 1] + source

    def solution(x):
        return np.sin(np.pi * x).prod(axis=1)

    return _in_box(rng, (2, 24, 24, 1), residual, solution, [0, 0], [1, 1], 1000, SQUARE)


def burgers(rng, viscosity=0.01 / np.pi):
    """Two fifths of the points lie near the shock. The solution is Cole and Hopf's."""

    def residual(xp, x, u, du, d2u):
        return du[:, 0, 1] + u[:, 0] * du[:, 0, 0] - viscosity * d2u[:, 0, 0, 0]

    points = np.c_[np.r_[rng.uniform(-1, 1, 1500), rng.normal(0, 0.04, 1000)], rng.random(2500)]
    start = np.c_[np.linspace(-1, 1, 150), np.zeros(150)]
    edge = np.r_[start, np.c_[np.resize([-1, 1], 100), np.linspace(0, 1, 100)]]
    test = np.c_[rng.uniform(-1, 1, 4000), rng.random(4000)]
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    shifted = test[:, :1] - np.sqrt(4 * viscosity * test[:, 1:]) * nodes
    heat = weights * np.exp(-np.cos(np.pi * shifted) / (2 * np.pi * viscosity))
    solution = -(np.sin(np.pi * shifted) * heat).sum(axis=1) / heat.sum(axis=1)
    values = -np.sin(np.pi * edge[:, :1])
    return Problem((2, 20, 20, 20, 1), points, residual, edge, values, test, solution[:, None])


def helmholtz(rng):
    def residual(xp, x, u, du, d2u):
        source = (1 - 17 * np.pi**2) * xp.sin(np.pi * x[:, 0]) * xp.sin(4 * np.pi * x[:, 1])
        return d2u[:, 0, 0, 0] + d2u[:, 0, 1, 1] + u[:, 0] - source

    def solution(x):
        return np.sin(np.pi * x[:, 0]) * np.sin(4 * np.pi * x[:, 1])

    return _in_box(rng, (2, 24, 24, 1), residual, solution, [-1, -1], [1, 1], 2000, SQUARE)


def fisher(rng):
    """Fisher and KPP's reaction and diffusion, with Ablowitz and Zeppetella's travelling wave."""

    def residual(xp, x, u, du, d2u):
        return du[:, 0, 1] - d2u[:, 0, 0, 0] - 96 * u[:, 0] * (1 - u[:, 0])

    def solution(x):
        return (1 + np.exp(4 * x[:, 0] - 80 * x[:, 1])) ** -2

    return _in_box(rng, (2, 24, 24, 1), residual, solution, [-1, 0], [3, 0.1], 1000, SQUARE[:3])


def kovasznay(rng, reynolds=20):
    """Steady Navier-Stokes. The outputs are the two velocities and the pressure."""
    rate = reynolds / 2 - np.sqrt(reynolds**2 / 4 + 4 * np.pi**2)

    def residual(xp, x, u, du, d2u):
        momentum = [
            u[:, 0] * du[:, k, 0]
            + u[:, 1] * du[:, k, 1]
            + du[:, 2, k]
            - (d2u[:, k, 0, 0] + d2u[:, k, 1, 1]) / reynolds
            for k in range(2)
        ]
        return xp.stack([*momentum, du[:, 0, 0] + du[:, 1, 1]], 1)

    def solution(x):
        wake, angle = np.exp(rate * x[:, 0]), 2 * np.pi * x[:, 1]
        across = rate / (2 * np.pi) * wake * np.sin(angle)
        return np.c_[1 - wake * np.cos(angle), across, (1 - wake**2) / 2]

    return _in_box(rng, (2, 24, 24, 3), residual, solution, [-0.5, -0.5], [1, 1.5], 1000, SQUARE)


PROBLEMS = {each.__name__: each for each in (poisson, burgers, helmholtz, fisher, kovasznay)}
