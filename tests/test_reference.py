"""Values that two independent programs, one in Haskell and one in Go, compute."""

import json
from pathlib import Path

import pytest

import nn_xp as nn
from nn_xp.backend import to_numpy

REFERENCE = json.loads((Path(__file__).parent / "reference_values.json").read_text())


@pytest.mark.parametrize("case", REFERENCE["gradients"])
def test_gradients(on, case):
    net = nn.MLP(case["sizes"], case["activation"], case["activation"])
    objective = nn.Objective(net, on(case["x"]), on(case["y"]), case["cost"], case["l2"])
    params = on(case["params"])
    on.assert_close(nn.backpropagation(objective, params), case["backprop"], 1e-10, 1e-6)
    numerical = nn.numerical_gradient(objective, params, case["numerical_step"])
    on.assert_close(numerical, case["numerical"], 1e-8, 1e-6)


@pytest.mark.parametrize("case", REFERENCE["online"])
def test_classic_online_training(on, case):
    net, x = nn.MLP(case["sizes"], "sigmoid", "sigmoid"), on(case["x"])
    result = nn.train(
        nn.Objective(net, x, on(case["y"]), "squared_error"),
        on(case["params"]),
        nn.SGD(case["nu"] / case["sizes"][0]),
        epochs=case["cycles"],
        batch_size=1,
        shuffle=False,
    )
    on.assert_close(result.params, case["trained"])
    index, value = net.classify(result.params, x)
    assert to_numpy(index).tolist() == case["best_index"]
    on.assert_close(value, case["best_value"])
