import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from helpers import peak_bytes, problem, run_python

import nn_xp as nn
from nn_xp.backend import to_numpy


def test_the_layout_of_the_parameters(on):
    net, params = nn.MLP((2, 2, 1)), on(np.arange(9.0))
    first, second = net.layers(params)
    on.assert_close(first, [[0, 1], [2, 3], [4, 5]])
    on.assert_close(second, [[6], [7], [8]])
    on.assert_close(net(params, on([[1.0, 1.0], [-1.0, 0.0]])), [[6 + 7 * 6 + 8 * 9], [6]])


def test_a_seed_means_the_same_everywhere(on):
    net = nn.MLP((3, 4, 2))
    on.assert_close(net.init(5, like=on([1.0]), members=3), net.init(5, members=3))
    assert not np.array_equal(net.init(5), net.init(6))


@pytest.mark.parametrize("activation", ["relu", "tanh", "selu", "elu", "gelu", "sigmoid"])
def test_signals_keep_their_size_through_a_deep_network(activation):
    net, x = nn.MLP((200,) * 9, activation), np.random.default_rng(0).normal(size=(50, 200))
    assert 0.2 < net(net.init(0), x).std() < 3


def test_a_stack_is_independent_networks(on):
    net, _, x, _, _ = problem(output="softmax")
    stack = net.init(0, members=3)
    expected = np.array([net(params, x) for params in stack])
    on.assert_close(net(on(stack), on(x)), expected)
    index, value = net.classify(on(stack), on(x))
    np.testing.assert_array_equal(to_numpy(index), expected.argmax(axis=-1))
    on.assert_close(value, expected.max(axis=-1))


def test_one_sigmoid_output_is_two_classes(on):
    net = nn.MLP((1, 1), output="sigmoid")
    index, value = net.classify(on([0.0, 1.0]), on([[-np.log(3)], [np.log(9)]]))
    assert to_numpy(index).tolist() == [0, 1]
    on.assert_close(value, [0.75, 0.9])


def test_lists_and_integers_take_the_float_type_of_the_parameters(on):
    net, params = nn.MLP((2, 1)), on([1.0, 2.0, 3.0])
    for x in [[1, 2]], [[1.0, 2.0]], on([[1, 2]]), on(np.uint8([[1, 2]])):
        on.assert_close(net(params, x), [[9]])
    on.assert_close(nn.Objective(net, on([[1, 2]]), [7]).value(params), 2)


@pytest.mark.parametrize(
    "form",
    [np.asfortranarray, pd.DataFrame, np.ndarray.tolist, np.float16, lambda x: x.astype(">f8")],
)
def test_any_form_of_the_same_numbers_gives_the_same_result(form):
    net, params, x, y, _ = problem()
    x, y = np.round(4 * x), np.round(4 * y)
    results = [
        nn.train(nn.Objective(net, *data), params, nn.Adam(), epochs=2, batch_size=5).params
        for data in ((x, y), (form(x), form(y)))
    ]
    np.testing.assert_array_equal(*results)


def test_mixed_float_types_give_the_wider():
    net, params, x, _, _ = problem()
    assert net(params, x.astype("float32")).dtype == net(params.astype("float32"), x).dtype == "f8"


def test_prediction_needs_bounded_memory():
    net, x = nn.MLP((4, 1000, 1)), np.random.default_rng(0).normal(size=(40_000, 4))
    params = net.init(0)
    assert peak_bytes(lambda: net(params, x)) < 64e6
    first, second = net.layers(params)
    expected = np.maximum(x[::97] @ first[1:], 0) @ second[1:]
    np.testing.assert_allclose(net(params, x)[::97], expected, atol=1e-12)


def test_a_network_is_a_frozen_value():
    net = nn.MLP([3, 4, 2], "gelu", "softmax")
    assert len({net, copy.deepcopy(net), pickle.loads(pickle.dumps(net))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        net.sizes = (1, 1)


def test_threads_can_share_an_objective():
    net, _, x, y, _ = problem(rows=2000)
    objective, stack = nn.Objective(net, x, y), net.init(0, members=32)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(objective.gradient, stack))
    np.testing.assert_array_equal(found, [objective.gradient(params) for params in stack])


def test_importing_and_a_small_fit_load_nothing_heavy():
    script = """
import sys, nn_xp as nn
assert "llvmlite" not in sys.modules
net = nn.MLP((1, 8, 1))
nn.train(nn.Objective(net, [[0], [1]], [0, 1]), net.init(0), nn.Adam(), epochs=500)
print(*sys.modules)
"""
    heavy = {"cupy", "sklearn", "scipy", "mpi4py", "torch", "matplotlib", "tqdm"}
    heavy |= {"filelock", "narwhals", "ndonnx", "onnx", "safetensors"}
    assert not heavy & set(run_python("-c", script).split())


@pytest.mark.parametrize("cost", ["squared_error", nn.huber(0.3)])
def test_an_objective_pickles(cost):
    net, params, x, y, _ = problem()
    objective = nn.Objective(net, x, y, cost)
    assert pickle.loads(pickle.dumps(objective)).value(params) == objective.value(params)
