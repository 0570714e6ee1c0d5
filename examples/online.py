"""Classic online training: sigmoid layers, squared error, and one row a step, in order."""

import nn_xp as nn

x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
net, nu = nn.MLP((2, 4, 2), activation="sigmoid", output="sigmoid"), 4.0
objective = nn.Objective(net, x, y, cost="squared_error")
result = nn.train(
    objective, net.init(seed=0), nn.SGD(nu / net.sizes[0]), epochs=2000, batch_size=1, shuffle=False
)
index, value = net.classify(result.params, x)
print(f"exclusive or: {index.tolist()}, with outputs {value.round(2).tolist()}")
