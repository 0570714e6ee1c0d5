"""What is particular to CuPy. Launches are counted where `cupy_on_cpu`, an emulator, is loaded."""

from functools import partial

import numpy as np
import pytest
from helpers import ACTIVATIONS, PAIRS, cases, problem

import nn_xp as nn
from nn_xp.backend import backend_named


def counted(gpu, steps, members=None, **settings):
    count = pytest.importorskip("cupy_on_cpu").count
    net, _, x, _, _ = problem("relu", "softmax", sizes=(20, 32, 32, 3), rows=8 * steps)
    x, y = nn.to_device(x.astype("f"), gpu), nn.to_device(np.arange(len(x)) % 3, gpu)
    objective, params = nn.Objective(net, x, y, l2=0.1), net.init(0, x, members)
    with count() as counts:
        nn.train(objective, params, nn.Adam(), epochs=1, batch_size=8, **settings)
    return counts


def launches(counts):
    return counts.kernels + counts.gemms


@pytest.mark.parametrize("members", [None, 32])
def test_a_step_takes_at_most_24_launches(gpu, members):
    short, long = counted(gpu, 2, members), counted(gpu, 66, members)
    assert (launches(long) - launches(short)) / 64 <= 24
    assert long.gemms == 8 * 66


@pytest.mark.parametrize("settings", [{}, {"dropout": 0.1, "clip_norm": 1.0, "average": 0.9}])
def test_nothing_is_copied_inside_an_epoch(gpu, settings, monkeypatch):
    monkeypatch.setattr(type(backend_named(gpu)), "block_size", 1000)
    short, long = counted(gpu, 2, **settings), counted(gpu, 70, **settings)
    assert (long.to_host, long.to_device) == (short.to_host, short.to_device)


@pytest.mark.parametrize("shape", [(3, 4, 5), (1, 4, 5), (3, 1, 5), (3, 4, 1), (1, 1, 1)])
def test_the_stacked_product_takes_every_layout(gpu, shape):
    backend, (rows, inner, columns) = backend_named(gpu), shape

    def layouts(n, m):
        size = 2 * max(n, m) + 1
        whole = nn.to_device(np.random.default_rng(n).normal(size=(2, size, size)), gpu)
        sliced, strided = whole[:, 1 : n + 1, :m], whole[:, : 2 * n : 2, : 2 * m : 2]
        return [sliced.copy(), sliced, whole[:, :m, :n].mT, strided, sliced[::-1], sliced[0]]

    with backend.active():
        for a in layouts(rows, inner):
            for b in layouts(inner, columns):
                np.testing.assert_allclose(backend.matmul(a, b).get(), a.get() @ b.get())


@pytest.mark.parametrize("streamed", [False, True])
def test_host_rows_train_parameters_on_the_gpu(gpu, streamed, tmp_path):
    net, params, x, _, weights = problem(output="softmax", rows=20)
    labels, options = np.arange(20) % 2, {"epochs": 2, "validation": (x[:5], np.ones(5, int))}
    np.save(tmp_path / "x.npy", x)
    if streamed:
        make = partial(nn.Objective.from_batches, net, [(x[:9], labels[:9]), (x[9:], labels[9:])])
    else:
        mapped, options["batch_size"] = np.load(tmp_path / "x.npy", mmap_mode="r"), 6
        make = partial(nn.Objective, net, mapped, labels, sample_weight=weights)
    found = nn.train(make(device=gpu), nn.to_device(params, gpu), nn.Adam(), **options).params
    assert f"cuda:{found.device.id}" == gpu
    np.testing.assert_allclose(found.get(), nn.train(make(), params, nn.Adam(), **options).params)
    with pytest.raises(ValueError, match="params: expected an array of numpy on cpu"):
        make().value(found)


def test_two_gpus_do_not_mix(gpu):
    others = set(nn.devices()) - {"cpu", gpu}
    if not others:
        pytest.skip("one GPU")
    net, params, x, _, _ = problem()
    elsewhere = nn.to_device(x, others.pop())
    with pytest.raises(ValueError, match=f"x: expected an array of cupy on {gpu}"):
        net(nn.to_device(params, gpu), elsewhere)
    found = net(nn.to_device(params, gpu), nn.to_device(elsewhere, gpu))
    np.testing.assert_allclose(found.get(), net(params, x))


@pytest.mark.parametrize(("activation", "output", "cost"), cases(ACTIVATIONS, PAIRS))
def test_every_built_in_is_fused(gpu, activation, output, cost):
    net, params, x, y, weights = problem(activation, output, cost)
    objective = nn.Objective(net, x, y, cost, sample_weight=weights, device=gpu)
    with objective.evaluating(nn.to_device(params, gpu)) as (evaluator, params):
        evaluator.value_and_gradient(params)
    kernels = evaluator._work._kernels.values()
    assert len(kernels) >= 3
    assert all(kernel.is_fusable for kernel in kernels)
