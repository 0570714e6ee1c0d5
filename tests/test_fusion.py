"""Numba's loops give the same bits as plain NumPy, and are compiled only when that pays."""

from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import ACTIVATIONS, problem

import nn_xp as nn
from nn_xp import backprop, optimizers
from nn_xp.activations import as_activation
from nn_xp.backend import HOST, fusion

pytest.importorskip("numba")
pytestmark = pytest.mark.libraries("numpy")


@pytest.fixture
def both_ways(monkeypatch):
    def forget():
        for precision in "float32", "float64":
            HOST.at(precision).fuse.cache_clear()

    def run(work):
        results = []
        for policy in "never", "always":
            monkeypatch.setattr(fusion, "_numba_policy", partial(str, policy))
            forget()
            with np.errstate(all="ignore"):
                results.append(work())
        return results

    yield run
    forget()


def awkward(on, count):
    special = [np.nan, np.inf, -np.inf, 0.0, 1e-42, 1e30, -1.5, 0.3]
    return list(np.random.default_rng(0).choice(special, (count, 40, 37)).astype(on.precision))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_agree_nan_included(on, both_ways, name):
    def work():
        (a, delta, z), f = awkward(on, 3), as_activation(name)
        forward = HOST.at(on.precision).fuse(backprop._activate, f)
        backward = HOST.at(on.precision).fuse(backprop._times_slope, f)
        return (forward(a, z), backward(delta, z, a)), bool(forward._loops and backward._loops)

    (plain, _), (fused, compiled) = both_ways(work)
    np.testing.assert_array_equal(plain, fused)
    assert compiled == (name in ("identity", "relu", "leaky_relu"))


def test_adam_agrees_nan_included(on, both_ways):
    def work():
        kernel = HOST.at(on.precision).fuse(optimizers._adam, True)
        return kernel(*awkward(on, 4), 0.9, 0.999, 1e-3, 1e-8, 0.99), bool(kernel._loops)

    (plain, _), (fused, compiled) = both_ways(work)
    np.testing.assert_array_equal(plain, fused)
    assert compiled


@pytest.mark.parametrize("members", [None, 3])
def test_training_agrees(on, both_ways, members):
    # The slope is float64 whatever `z` is, which a compiled loop would round otherwise.
    leaky = nn.Activation(
        "own", lambda xp, z: xp.where(z > 0, z, 0.1 * z), lambda xp, z, a: xp.where(z > 0, 1.0, 0.1)
    )
    net, _, x, y, _ = problem(["relu", leaky], "softmax", sizes=(3, 300, 300, 2))
    objective, params = nn.Objective(net, on(x), on(y), l2=0.1), on(net.init(0, members=members))
    options = {"epochs": 2, "batch_size": 5, "average": 0.9, "dropout": 0.1 if members else 0}
    np.testing.assert_array_equal(
        *both_ways(lambda: nn.train(objective, params, nn.Adam(), **options).params)
    )


@pytest.fixture
def automatic(monkeypatch):
    def multiply_add(xp, a, b):
        return (a * b + b,)

    monkeypatch.setattr(fusion, "_numba_policy", lambda: "auto")
    kernel = fusion.HostKernel(partial(multiply_add, np), multiply_add)
    return kernel, np.ones(100), np.zeros(100)


def test_a_small_fit_neither_compiles_nor_keeps_deciding(automatic):
    kernel, a, b = automatic
    kernel._compile_if_due = Mock(wraps=kernel._compile_if_due)
    with fusion.planned_steps(1000):
        for _ in range(1000):
            kernel(a, b)
    assert not kernel._loops
    assert 1 < kernel._compile_if_due.call_count < 20


def test_a_long_plan_compiles_at_once(automatic):
    kernel, a, b = automatic
    with fusion.planned_steps(10**8):
        kernel(a, b)
    assert kernel._loops


def test_unplanned_work_compiles_once_it_has_lost_the_price(automatic, monkeypatch):
    kernel, a, b = automatic
    prices = {"_COMPILE_PRICE": 1000, "_SAVED_PER_CALL": 1, "_SAVED_PER_ENTRY": 0}
    for name, price in prices.items():
        monkeypatch.setattr(fusion, name, price)
    for calls, compiled in (900, False), (200, True):
        for _ in range(calls):
            kernel(a, b)
        assert bool(kernel._loops) == compiled
