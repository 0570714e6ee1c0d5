"""CuPy's products, kernels and transfers. Tests that count them need the emulator."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
from helpers import ACTIVATIONS, PAIRS, cases, launches, problem

import nn_xp as nn
from nn_xp.backend import HOST, device_named
from nn_xp.data.shuffling import random_order
from nn_xp.layers import GatedDense
from nn_xp.sklearn import MLPRegressor


@pytest.mark.parametrize(
    "shape", [(3, 4, 5), (1, 4, 5), (3, 1, 5), (3, 4, 1), (1, 1, 1), (2, 0, 3)]
)
def test_the_product_takes_every_layout(gpu, shape):
    device, (rows, inner, columns) = device_named(gpu), shape

    def layouts(n, m):
        size = 2 * max(n, m) + 1
        whole = nn.to_device(np.random.default_rng(n).normal(size=(2, size, size)), gpu)
        sliced, strided = whole[:, 1 : n + 1, :m], whole[:, : 2 * n : 2, : 2 * m : 2]
        stacks = [sliced.copy(), sliced, whole[:, :m, :n].mT, strided, sliced[::-1], sliced[:1]]
        return [*stacks, sliced[0], whole[0, :m, :n].T, sliced[0, ::-1], sliced[1].astype("f")]

    with device.active():
        for a in layouts(rows, inner):
            for b in layouts(inner, columns):
                expected = a.get() @ b.get()
                found = device.matmul(a, b).get()
                assert found.dtype == expected.dtype
                np.testing.assert_allclose(found, expected, atol=30 * np.finfo(found.dtype).eps)


@pytest.fixture
def products(gpu, monkeypatch):
    """Each call of cuBLAS through nvmath, as its arguments and its handle's math mode."""
    from nn_xp.backend.cuda import cublas

    def noting(product, handle, *arguments):
        calls.append((arguments, cublas.cublas.get_math_mode(handle)))
        product(handle, *arguments)

    calls = []
    for table in cublas._SINGLE, cublas._STACKED:
        for size, product in table.items():
            monkeypatch.setitem(table, size, partial(noting, product))
    return calls


@pytest.mark.parametrize(
    ("variable", "precision", "mode"),
    [(None, None, 0), ("0", None, 0), ("1", None, 3), (None, "tf32", 3), ("1", "exact", 0)],
)
def test_all_products_go_one_way_and_at_one_precision(
    gpu, emulator, products, monkeypatch, variable, precision, mode
):
    monkeypatch.setenv("CUPY_TF32", variable) if variable else monkeypatch.delenv(
        "CUPY_TF32", False
    )
    net, params, x, y, _ = problem(sizes=(2, 2, 1))
    x, y, params = (nn.to_device(array.astype("f"), gpu) for array in (x, y, params))
    objective = nn.Objective(net, x, y, l2=0.1)
    products.clear()
    with emulator.count() as counts, nn.matmul_precision(precision) if precision else nullcontext():
        nn.train(objective, net.init(0, x, members=2), nn.Adam(), epochs=1, batch_size=4)
        objective.hvp(params, params)
        for solver in nn.LBFGS(), nn.ConjugateGradient(), nn.Rprop(), nn.LevenbergMarquardt(True):
            result = nn.minimize(objective, params, solver, max_steps=3)
        result.posterior.std(x)
        MLPRegressor((2,), max_iter=1).fit(x, y[:, 0]).jacobian(x)
    assert len(products) == counts.gemms > 0
    assert {each for _, each in products} == {mode}


def test_tf32_lasts_for_its_context_and_rounds_only_there(gpu):
    net, x = nn.MLP((512, 512, 512)), np.random.default_rng(0).normal(size=(4096, 512)).astype("f")
    params = net.init(0, like=x)
    expected, given = net(params.astype(float), x), [nn.to_device(a, gpu) for a in (params, x)]

    def error():
        return np.abs(net(*given).get() - expected).max()

    exact = error()
    with nn.matmul_precision("tf32"):
        rounded = error()
    assert error() == exact < 2e-5
    assert rounded < 2e-2
    assert rounded > 10 * exact or find_spec("cupy_on_cpu")  # The emulator does not round.
    with pytest.raises(ValueError, match="precision: expected 'exact' or 'tf32', found 'high'"):
        nn.matmul_precision("high")


@pytest.mark.usefixtures("only_cublas")
@pytest.mark.parametrize("members", [None, 3])
@pytest.mark.parametrize("inputs", [64, 69, 70, 71])
@pytest.mark.parametrize("first", [nn.Dense, GatedDense])
def test_a_step_s_products_suit_tensor_cores(gpu, products, members, inputs, first):
    """In their addresses, strides and dimensions, for any number of inputs."""
    gates = ([0] * inputs, [1] * inputs) if first is GatedDense else ()
    net = nn.Sequential(inputs, [first(64, "tanh", *gates), nn.Dense(68, "tanh"), nn.Dense(64)])
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(16, width)).astype("f") for width in net.ends)
    params, options = net.init(0, x, members), {"epochs": 1, "batch_size": 16}
    expected = nn.train(nn.Objective(net, x, y), params, nn.SGD(0.01), **options).params
    x, y, params = (nn.to_device(array, gpu) for array in (x, y, params))
    products.clear()
    with nn.matmul_precision("tf32"):
        found = nn.train(nn.Objective(net, x, y), params, nn.SGD(0.01), **options).params
    np.testing.assert_allclose(
        found.get(), expected, atol=1e-5 if find_spec("cupy_on_cpu") else 2e-3
    )
    large = [arguments for arguments, _ in products if min(arguments[2:5]) > 3]
    assert len(large) == 8
    for arguments in large:
        each = 3 if members else 2  # An address, and the steps between rows and between members.
        operands, result = arguments[6 : 6 + 2 * each], arguments[7 + 2 * each : 7 + 3 * each]
        assert [size % 4 for size in arguments[2:5]] == [0, 0, 0]
        for address, *steps in operands[:each], operands[each:], result:
            assert [address % 16, *(4 * step % 16 for step in steps)] == [0] * each


def test_a_member_s_long_sums_are_products(gpu, emulator):
    """CuPy would give each member one block of threads."""
    net, _, x, y, _ = problem(sizes=(3, 200, 180, 2), rows=4)
    params, settings = net.init(0, members=2), {"epochs": 2, "clip_norm": 0.01}
    expected = nn.train(nn.Objective(net, x, y, l2=1), params, nn.SGD(0.1), **settings)
    objective = nn.Objective(net, x, y, l2=1, device=gpu)
    tall = np.random.default_rng(0).normal(size=(2, 5000, 3))
    with emulator.count() as counts:
        found = nn.train(objective, nn.to_device(params, gpu), nn.SGD(0.1), **settings)
    assert not any("row_dot" in event for event in counts.log)
    np.testing.assert_allclose(found.params.get(), expected.params, atol=1e-14)
    np.testing.assert_allclose(found.history["loss"], expected.history["loss"])
    with objective.device.active(), emulator.count() as counts:
        sums = objective.device.matrix_sum(nn.to_device(tall, gpu))
    assert counts.gemms == 1
    np.testing.assert_allclose(sums.get(), tall.sum(axis=(1, 2)))


@pytest.mark.parametrize("memory", [2, 30])
def test_an_lbfgs_step_takes_at_most_15_launches(gpu, emulator, memory):
    net, params, x, y, _ = problem("relu", "softmax", sizes=(20, 32, 32, 3), rows=30)
    objective = nn.Objective(net, *(nn.to_device(array, gpu) for array in (x, y)), l2=0.1)
    with emulator.count() as counts:
        result = nn.minimize(objective, nn.to_device(params, gpu), nn.LBFGS(memory), max_steps=40)
    assert result.iterations == 40
    assert launches(counts) / 40 <= 15


def test_the_order_of_many_rows_is_computed_on_the_device(gpu, emulator):
    count, device = 200_003, device_named(gpu)
    with emulator.count() as counts:
        found = random_order(count, np.random.default_rng(1), device)(0, count)
    sent = [int(event.split()[1]) for event in counts.log if event.startswith("to_device")]
    assert sum(sent) < 50 * count**0.5
    assert counts.to_host == 0
    expected = random_order(count, np.random.default_rng(1), HOST)(0, count)
    np.testing.assert_array_equal(found.get(), expected)


def test_an_upload_pins_no_host_memory(gpu):
    import cupy

    def pooled_blocks():
        cupy.cuda.Device(int(gpu[5:])).synchronize()
        cupy.cuda.alloc_pinned_memory(0)  # This returns finished uploads' memory to the pool.
        return pinned.n_free_blocks()

    pinned, values = cupy.get_default_pinned_memory_pool(), np.arange(6.0e5).reshape(-1, 3)
    pooled_blocks()
    pinned.free_all_blocks()
    for host in values, values.T, values[::-2], values.astype(">f4"), values[:0], values[0, 0]:
        np.testing.assert_array_equal(nn.to_device(host, gpu).get(), host)
    assert pooled_blocks() == 0


def test_an_upload_has_ended_before_its_source_can_change(gpu, emulator, monkeypatch):
    """From page-locked memory, such as a DataLoader's, CUDA copies in the background."""
    device_named(gpu)
    monkeypatch.setattr(emulator.graphs, "unsafe", lambda: counts.log.append("wait"))
    with emulator.count() as counts:
        nn.to_device(np.ones(3), gpu)
    assert counts.log[-2:] == ["to_device 24 bytes", "wait"]


@pytest.mark.parametrize("rows_on_host", [False, True])
def test_an_objective_pickles_and_stays_on_its_gpu(gpu, rows_on_host):
    net, params, *data = problem()
    x, y, weights = data if rows_on_host else (nn.to_device(array, gpu) for array in data)
    objective = nn.Objective(net, x, y, l2=0.1, sample_weight=weights, device=gpu).subset([3, 1, 5])
    params = nn.to_device(params, gpu)
    for other in pickle.loads(pickle.dumps(objective)), copy.deepcopy(objective):
        np.testing.assert_array_equal(
            other.gradient(params).get(), objective.gradient(params).get()
        )


def test_a_user_s_clip_and_sign_keep_the_standard_s_values(gpu):
    device, values = device_named(gpu), np.array([-np.inf, -2, 0, 0.5, 7, np.nan], "f")
    xp, x = device.xp, nn.to_device(values, gpu)
    with device.active():
        pairs = [
            (xp.sign(x), np.sign(values)),
            (xp.clip(x, -1, 1.0), np.clip(values, -1, 1)),
            (xp.clip(x, max=np.float64(1)), np.clip(values, None, 1)),
            (xp.clip(x, min=-x), np.abs(values)),
            (xp.clip(x), values),
            (xp.ones_like(x), np.ones_like(values)),
        ]
    for found, expected in pairs:
        assert found is not x
        np.testing.assert_array_equal(found.get(), expected, strict=True)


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
def test_every_built_in_takes_three_launches_for_a_gradient(
    gpu, emulator, activation, output, cost
):
    net, params, x, y, weights = problem(activation, output, cost)
    objective = nn.Objective(net, x, y, cost, sample_weight=weights, device=gpu)
    params = nn.to_device(params, gpu)
    objective.gradient(params)
    with emulator.count() as counts:
        objective.gradient(params)
    assert counts.graph_launches == 1
    assert counts.log.count("kernel nn_xp_fused") == 2
    assert counts.replayed <= 3
