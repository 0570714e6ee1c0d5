"""Train over several processes: `mpiexec -n 2 python examples/sharded.py`."""

import numpy as np
from mpi4py import MPI

import nn_xp as nn
from nn_xp.mpi import ShardedObjective, local_device

device = local_device() if nn.devices()[1:] else "cpu"
x = np.random.default_rng(MPI.COMM_WORLD.rank).normal(size=(5000, 8)).astype("float32")
x, y = nn.to_device(x, device), nn.to_device(np.sin(x[:, 0]) + x[:, 1] * x[:, 2], device)

net = nn.MLP((8, 64, 1), activation="gelu")
objective = ShardedObjective(nn.Objective(net, x, y))
result = nn.train(objective, net.init(seed=0, like=x), nn.Adam(0.01), epochs=20, batch_size=256)
if objective.rank == 0:
    nn.save("sharded.safetensors", net, result.params)
    print(result)
