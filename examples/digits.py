"""Check a gradient, train on scikit-learn's digits, and save and reload the model."""

import sys

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import nn_xp as nn

path = sys.argv[1] if sys.argv[1:] else "digits.safetensors"
try:
    device = f"cuda:{nn.to_device([0.0], 'cuda').device.id}"
    print(f"device: {device}")
except RuntimeError as error:
    device = "cpu"
    print(f"device: cpu ({error})")

pixels, labels = load_digits(return_X_y=True)
parts = train_test_split((pixels / 16).astype("float32"), labels, stratify=labels, random_state=0)
x, test_x, y, test_y = (nn.to_device(part, device) for part in parts)

net = nn.MLP((64, 128, 10), activation="relu", output="softmax")
objective = nn.Objective(net, x, y, l2=0.1)
params = net.init(seed=0, like=x)
print(nn.check_gradient(objective, params))

optimizer = nn.Adam(nn.CosineDecay(0.01, epochs=60, warmup=3))
result = nn.train(objective, params, optimizer, epochs=60, batch_size=64, dropout=0.2)
print(f"trained with {result.engine}")
predicted, _ = net.classify(result.params, test_x)
print(f"test accuracy: {float((predicted == test_y).mean()):.2%}")

nn.save(path, net, result.params)
net, params = nn.load(path, device)
same = bool((net.classify(params, test_x)[0] == predicted).all())
print(f"saved and reloaded {path}; same predictions: {same}")
