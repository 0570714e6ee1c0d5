"""Solve Burgers' equation, which forms a shock, and plot the solution and its error."""

import numpy as np
from matplotlib import colors, pyplot

import nn_xp as nn

VISCOSITY = 0.01 / np.pi


def burgers(xp, x, u, du, d2u):
    """The inputs are the position and the time."""
    return du[:, 0, 1] + u[:, 0] * du[:, 0, 0] - VISCOSITY * d2u[:, 0, 0, 0]


def value(xp, x, u, du, d2u):
    return u


def exact(points):
    """Cole and Hopf's solution, by quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    shifted = points[:, :1] - np.sqrt(4 * VISCOSITY * points[:, 1:]) * nodes
    heat = weights * np.exp(-np.cos(np.pi * shifted) / (2 * np.pi * VISCOSITY))
    return -(np.sin(np.pi * shifted) * heat).sum(axis=1) / heat.sum(axis=1)


rng, line = np.random.default_rng(0), np.linspace(-1, 1, 150)
positions = np.r_[rng.uniform(-1, 1, 1500), rng.normal(0, 0.04, 1000)]  # More at the shock.
walls = np.c_[np.resize([-1, 1], 100), np.linspace(0, 1, 100)]
equations = [
    nn.Equation(np.c_[positions, rng.random(2500)], burgers),
    nn.Equation(np.c_[line, 0 * line], value, target=-np.sin(np.pi * line), weight=6),
    nn.Equation(walls, value, weight=4),
]
net = nn.MLP((2, 20, 20, 20, 1), activation="tanh")
objective = nn.Objective.from_equations(net, equations)
result = nn.minimize(objective, net.init(seed=0), nn.LevenbergMarquardt(), max_steps=100)

x, t = np.meshgrid(np.linspace(-1, 1, 400), np.linspace(0, 1, 100))
grid = np.c_[x.ravel(), t.ravel()]
found, expected = net(result.params, grid).reshape(x.shape), exact(grid).reshape(x.shape)
print(f"relative error {np.linalg.norm(found - expected) / np.linalg.norm(expected):.1e}")

figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3), sharey=True, layout="constrained")
figure.colorbar(left.pcolormesh(t, x, found, cmap="RdBu_r"))
figure.colorbar(right.pcolormesh(t, x, abs(found - expected), norm=colors.LogNorm(1e-8)))
left.set(title="The network's solution", xlabel="t", ylabel="x")
right.set(title="Its error", xlabel="t")
figure.savefig("burgers.png", dpi=100)
print("wrote burgers.png")
