"""Fit a noisy curve with Bayesian regularisation, and plot it with 95% intervals."""

import numpy as np
from matplotlib import pyplot

import nn_xp as nn

rng = np.random.default_rng(0)
x = np.concat([rng.uniform(-2, -0.6, 40), rng.uniform(0.6, 2, 40)])[:, None]
y = np.sin(3 * x) + 0.3 * x + 0.1 * rng.normal(size=x.shape)

net = nn.MLP((1, 16, 1), activation="tanh")
result = nn.minimize(
    nn.Objective(net, x, y), net.init(seed=0), nn.LevenbergMarquardt(bayesian=True)
)
posterior = result.posterior
print(f"noise {posterior.noise:.2f}, {posterior.effective_parameters:.1f} effective parameters")

grid = np.linspace(-3, 3, 300)[:, None]
mean, reach = net(result.params, grid)[:, 0], 1.96 * posterior.std(grid)[:, 0]
pyplot.fill_between(grid[:, 0], mean - reach, mean + reach, alpha=0.25, label="95% interval")
pyplot.plot(grid, mean, label="fit")
pyplot.plot(x, y, "k.", label="data")
pyplot.legend()
pyplot.savefig("error_bars.png")
print("wrote error_bars.png")
