"""What the host asks of a GPU around steps and passes. Tests that count need the emulator."""

from contextlib import contextmanager

import numpy as np
import pytest
from helpers import launches, problem

import nn_xp as nn
from nn_xp.backend import HOST, device_named
from nn_xp.data.shuffling import random_order


def on_gpu(gpu, rows=30, sizes=(20, 32, 32, 3), **options):
    net, params, x, y, _ = problem("tanh", "softmax", sizes=sizes, rows=rows)
    params, x, labels = (nn.to_device(array, gpu) for array in (params, x, y.argmax(axis=1)))
    return nn.Objective(net, x, labels, l2=0.1, **options), params


@pytest.fixture
def counting(emulator, monkeypatch):
    """The emulator's counts with `waits` and `launches`."""
    from nn_xp.backend.cuda.device import CuPyDevice

    @contextmanager
    def count():
        waits.clear()
        with emulator.count() as counts:
            yield counts
        counts.waits = counts.to_host + len(waits)
        counts.launches = launches(counts)

    waits = []
    monkeypatch.setattr(CuPyDevice, "synchronize", lambda self: waits.append(self))
    return count


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("stack", [(), (1,), (3,)])
@pytest.mark.parametrize("size", [1, 300, 20_000])
def test_fetching_gives_numpy_s_numbers(gpu, precision, stack, size):
    device, host = device_named(gpu).at(precision), HOST.at(precision)
    whole = np.random.default_rng(0).normal(size=(*stack, 2, 2 * size)).astype(precision)

    def fetch(device, whole):
        a, b, spaced = whole[..., 0, :size], whole[..., 1, size:], whole[..., 0, ::2]
        one_row = whole.reshape(-1)[:size]
        with device.active():
            return device.fetch([whole[..., :size]], [(a, b), (spaced, one_row)], [a, spaced])

    slack = size * device.eps
    for found, expected in zip(fetch(device, device.move(whole)), fetch(host, whole), strict=True):
        np.testing.assert_allclose(found, expected, 10 * device.eps, slack, strict=True)


@pytest.mark.parametrize("place", [0, 255, 256, 9000, -1])
def test_a_peak_finds_whatever_is_not_finite(gpu, place):
    device, rows = device_named(gpu), np.ones((4, 20_000))
    rows[:, place] = np.nan, -np.inf, np.inf, -1e308
    with device.active():
        (found,) = device.fetch(peaks=[device.move(rows)])
    np.testing.assert_array_equal(found, [np.nan, np.inf, np.inf, 1e308])


def test_any_number_of_results_can_be_fetched(gpu):
    device = device_named(gpu)
    with device.active():
        assert device.fetch(peaks=list(device.move(-np.arange(40.0)[:, None]))) == list(range(40))


@pytest.mark.parametrize("members", [None, 3])
@pytest.mark.parametrize(
    "settings", [{}, {"dropout": 0.1, "clip_norm": 1.0, "average": 0.9, "validation": 0.2}]
)
def test_an_epoch_waits_once_and_its_validation_once(gpu, counting, members, settings):
    objective, params = on_gpu(gpu, sizes=(5, 6, 3))
    params, adam = objective.net.init(0, params, members), nn.Adam(nn.CosineDecay(0.01, 4))
    runs = []
    for epochs in 1, 1, 4:
        with counting() as counts:
            nn.train(objective, params, adam, epochs=epochs, batch_size=7, **settings)
        runs.append(np.array([counts.waits, counts.kernels]))
    waits, kernels = (runs[2] - runs[1]) / 3
    assert waits == 1 + bool(settings)
    assert kernels <= 5 + 3 * bool(settings) + 6 * bool(members)


@pytest.mark.parametrize("count", [2**16 + 1, 300**2])
def test_the_order_of_many_rows_takes_no_wait(gpu, counting, count):
    device = device_named(gpu)
    with counting() as counts:
        found = random_order(count, np.random.default_rng(1), device)(5, count)
    assert counts.waits == 0
    expected = random_order(count, np.random.default_rng(1), HOST)(5, count)
    np.testing.assert_array_equal(found.get(), expected)


@pytest.mark.parametrize(
    ("solver", "most_launches", "most_waits"),
    [
        (nn.LBFGS(2), 15, 2.6),
        (nn.LBFGS(30), 15, 2.6),
        (nn.ConjugateGradient(), 25, 6),
        (nn.Rprop(), 10, 2.1),
    ],
)
def test_a_solver_s_step_takes_few_launches(gpu, counting, solver, most_launches, most_waits):
    objective, params = on_gpu(gpu)
    nn.minimize(objective, params, solver, max_steps=2)
    with counting() as counts:
        result = nn.minimize(objective, params, solver, max_steps=40)
    assert result.iterations == 40
    assert counts.launches / 40 <= most_launches
    assert counts.waits / 40 <= most_waits


def test_levenberg_marquardt_inverts_no_matrix(gpu, counting):
    objective, params = on_gpu(gpu, sizes=(3, 4, 3))
    with counting() as counts:
        nn.minimize(objective, params, nn.LevenbergMarquardt(), max_steps=2)
    assert any("trsm" in event for event in counts.log)
    assert not any("getrf" in event for event in counts.log)


@pytest.mark.parametrize("penalize_bias", [True, False])
@pytest.mark.parametrize(
    ("name", "most"), [("gradient", 6), ("value", 8), ("value_and_gradient", 9)]
)
def test_an_objective_s_call_waits_once(gpu, counting, name, most, penalize_bias):
    objective, params = on_gpu(gpu, penalize_bias=penalize_bias)
    getattr(objective, name)(params)
    with counting() as counts:
        getattr(objective, name)(params)
    assert counts.waits == 1
    assert counts.launches <= most + (not penalize_bias)


@pytest.mark.parametrize("rate", [0.1, nn.CosineDecay(0.1, 5), (0.1, 0.2)])
def test_a_stepper_waits_only_for_its_check(gpu, counting, rate):
    params = np.random.default_rng(0).normal(size=(2, 7)).astype("f")
    adam, gradient = nn.Adam(rate, weight_decay=0.1), nn.to_device(params, gpu)
    stepper, expected = nn.Stepper(adam, gradient), nn.Stepper(adam, params)
    for _ in range(3):
        with counting() as counts:
            found = stepper.step(gradient)
        assert (counts.waits, counts.to_device) == (1, isinstance(rate, tuple))
        np.testing.assert_allclose(found.get(), expected.step(params), 1e-5, strict=True)
    with pytest.raises(ValueError, match="gradient: expected finite numbers"):
        stepper.step(nn.to_device(params * np.inf, gpu))
    np.testing.assert_array_equal(stepper.params.get(), found.get())
