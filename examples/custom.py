"""Add an activation and a cost, and let the gradient check find a slip in a derivative."""

from dataclasses import replace

import numpy as np

import nn_xp as nn

softsign = nn.Activation(
    "softsign",
    value=lambda xp, z: z / (1 + xp.abs(z)),
    slope=lambda xp, z, a: (1 - xp.abs(a)) ** 2,
)
cauchy = nn.Cost(
    "cauchy",
    value=lambda xp, a, y: xp.log1p((a - y) ** 2),
    slope=lambda xp, a, y: 2 * (a - y) / (1 + (a - y) ** 2),
)

x = np.random.default_rng(0).normal(size=(200, 2))
y = np.sin(x[:, 0]) * x[:, 1]
net = nn.MLP((2, 16, 16, 1), activation=softsign)
objective = nn.Objective(net, x, y, cost=cauchy)
print(nn.check_gradient(objective, net.init(seed=0)))
print(nn.minimize(objective, net.init(seed=0), nn.LBFGS(), max_steps=200))

slip = replace(softsign, slope=lambda xp, z, a: 1 - xp.abs(a))
faulty = nn.MLP(net.sizes, activation=[slip, softsign])
print(nn.check_gradient(nn.Objective(faulty, x, y, cost=cauchy), faulty.init(seed=0)))
