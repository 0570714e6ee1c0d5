"""The step as a CUDA graph. Tests that count launches need the emulator."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import launches, problem

import nn_xp as nn
from nn_xp.backend import device_named
from nn_xp.sklearn import MLPClassifier
from nn_xp.tabular import training

EVERYTHING = {"dropout": 0.1, "clip_norm": 1.0, "average": 0.9, "validation": 0.2}
NO_GRAPH = "the step runs without a CUDA graph"


def prepared(device, rows=30, members=None, activation="relu", cost=None, **settings):
    output = "softmax" if cost is None else "identity"
    net, _, *data = problem(activation, output, sizes=(5, 6, 7, 3), rows=rows)
    x, y, weights = (nn.to_device(array, device) for array in data)
    objective = nn.Objective(net, x, y, cost, l2=0.1, sample_weight=weights)
    optimizer = nn.Adam(nn.CosineDecay(0.01, 3, warmup=0.5))
    settings = {"epochs": 2, "batch_size": 4} | settings
    return partial(nn.train, objective, net.init(0, x, members), optimizer, **settings)


def fit(*arguments, **settings):
    return prepared(*arguments, **settings)()


def assert_as_on_the_cpu(result, **settings):
    expected = fit("cpu", **settings)
    np.testing.assert_allclose(result.params.get(), expected.params, atol=1e-11)
    for name, rows in expected.history.items():
        np.testing.assert_allclose(result.history[name], rows, rtol=1e-11)


def between_launches(counts, steps):
    """What else happened from the first to the last of the latest steps."""
    issued = [event for event in counts.log if not event.startswith("replayed")]
    places = [i for i, event in enumerate(issued) if event == "graph launch"][-steps:]
    return [event for event in issued[places[0] : places[-1]] if event != "graph launch"]


@pytest.mark.parametrize("members", [None, 3])
@pytest.mark.parametrize("settings", [{}, EVERYTHING, {"batch_size": None}, {"shuffle": False}])
def test_the_graph_trains_as_the_cpu_does(gpu, members, settings):
    result = fit(gpu, members=members, **settings)
    assert result.engine == f"a CUDA graph on {gpu}"
    assert_as_on_the_cpu(result, members=members, **settings)


@pytest.mark.parametrize(("members", "settings"), [(None, {}), (3, EVERYTHING)])
def test_an_epoch_takes_at_most_1_2_launches_a_step(gpu, emulator, members, settings):
    device_named(gpu)
    rows, runs = 1002 if settings else 802, []  # 200 steps, and a short one.
    for epochs in 1, 2:
        with emulator.count() as counts:
            fit(gpu, rows, members, epochs=epochs, **settings)
        runs.append(counts)
    assert (launches(runs[1]) - launches(runs[0])) / 201 <= 1.2
    assert runs[1].gemms == runs[0].gemms


def test_nothing_is_copied_inside_an_epoch_of_many_blocks(gpu, emulator, monkeypatch):
    monkeypatch.setattr(type(device_named(gpu)), "block_size", 100)
    with emulator.count() as counts:
        fit(gpu, rows=160, dropout=0.1, clip_norm=1.0, average=0.9)
    events = between_launches(counts, 40)
    assert events
    assert not any(event.startswith("to_") for event in events)


def test_an_estimator_takes_at_most_1_2_launches_a_step(gpu, emulator, monkeypatch):
    monkeypatch.setattr(
        training, "_CACHED_ENTRIES", 0
    )  # As for a table too large to keep on the host.
    rng, runs = np.random.default_rng(0), []
    frame = pd.DataFrame({"a": rng.normal(size=700), "b": rng.choice(list("xyz"), 700)})
    settings = {"batch_size": 4, "dropout": 0.1, "validation_fraction": 0.1, "random_state": 0}
    device_named(gpu)
    for epochs in 1, 2:
        with emulator.count() as counts:
            model = MLPClassifier((4,), max_iter=epochs, device=gpu, **settings)
            model.fit(frame, frame.a > 0)
        runs.append(counts)
    assert model.result_.engine == f"a CUDA graph on {gpu}"
    assert (launches(runs[1]) - launches(runs[0])) / 158 <= 1.2
    assert runs[1].to_host - runs[0].to_host <= 5
    assert runs[1].to_device - runs[0].to_device <= 4


def test_rows_on_the_host_are_sent_for_many_steps_at_once(gpu, emulator):
    net, params, x, y, _ = problem(sizes=(4000, 2, 1), rows=800)
    objective, params = nn.Objective(net, x, y, device=gpu), nn.to_device(params, gpu)
    with emulator.count() as counts:
        nn.train(objective, params, nn.SGD(1e-4), epochs=1, batch_size=40)
    assert between_launches(counts, 19) == []


HARD_TANH = nn.Activation(
    "hard_tanh",
    lambda xp, z: xp.clip(z, min=-1.0, max=1.0),
    lambda xp, z, a: xp.where(xp.abs(z) < 1, xp.ones_like(z), xp.zeros_like(z)),
)
ABSOLUTE = nn.Cost("absolute", lambda xp, a, y: xp.abs(a - y), lambda xp, a, y: xp.sign(a - y))


def test_clip_and_sign_are_fused_and_captured(gpu, emulator):
    own = prepared(gpu, activation=HARD_TANH, cost=ABSOLUTE)  # An objective tries them, once.
    usual = prepared(gpu, activation="tanh", cost="absolute_error")
    with emulator.count() as custom:
        result = own()
    with emulator.count() as built_in:
        usual()
    assert custom.replayed == built_in.replayed
    assert_as_on_the_cpu(result, activation=HARD_TANH, cost=ABSOLUTE)


def flipped_twice(xp, z):
    return xp.flip(xp.flip(z))


def waiting(xp, z):
    return z * (float(xp.max(z)) < 1e9)


@pytest.mark.parametrize("same", [flipped_twice, waiting])
@pytest.mark.parametrize("members", [None, 2])
def test_a_function_that_cannot_be_traced_is_called_between_graphs(gpu, same, members):
    own = {
        "activation": nn.Activation("own", lambda xp, z: same(xp, z) / 2, lambda xp, z, a: 0.5),
        "cost": nn.Cost("own", lambda xp, a, y: same(xp, a - y) ** 2, lambda xp, a, y: 2 * (a - y)),
    }
    result = fit(gpu, members=members, **own)
    assert result.engine.startswith(
        f"CUDA graphs on {gpu} with calls from Python, as a function of 'own'"
    )
    assert_as_on_the_cpu(result, members=members, **own)


@pytest.mark.parametrize("members", [None, 2])
def test_a_row_cost_that_cannot_be_traced(gpu, members, monkeypatch):
    def value(xp, a, y):
        return xp.sum(xp.atan(a - y) ** 2, axis=1)

    cost = nn.RowCost("own", value, lambda xp, a, y: 2 * xp.atan(a - y) / (1 + (a - y) ** 2))
    assert_as_on_the_cpu(fit(gpu, members=members, cost=cost), members=members, cost=cost)
    monkeypatch.setattr("nn_xp.backend.passes._LEAST_TRACED_ENTRIES", 0)
    found, expected = (prepared(each, members=members, cost=cost).args for each in (gpu, "cpu"))
    np.testing.assert_allclose(found[0].gradient(found[1]).get(), expected[0].gradient(expected[1]))


def test_a_function_that_cannot_be_traced_is_called_in_each_step(gpu):
    def value(xp, z):
        draws.append(None)
        return flipped_twice(xp, z)

    draws, counts = [], []
    counting = nn.Activation("counting", value, lambda xp, z, a: 1.0)
    fit(gpu, activation=counting, epochs=3, callback=lambda result: counts.append(len(draws)))
    assert counts[2] - counts[1] == 2 * 8  # Two layers, in each step.


def test_a_function_s_random_numbers_are_not_frozen(gpu):
    def slope(xp, a, y):
        draws.append(rng.normal())
        return a - y + draws[-1]

    rng, draws = np.random.default_rng(0), []
    noisy = nn.Cost("noisy", lambda xp, a, y: 0.5 * (a - y) ** 2, slope)
    with pytest.warns(RuntimeWarning, match=f"{NO_GRAPH}.*random"):
        fit(gpu, cost=noisy, callback=lambda result: result.iterations == 1 and draws.clear())
    assert len(draws) == 8  # One for each step of the second epoch.


@pytest.mark.parametrize("holder", ["float", "array"])
def test_a_callback_recaptures_only_for_a_changed_constant(gpu, emulator, holder):
    def run(device, values):
        def change(result):
            value = values[result.iterations]
            held[0] = value if holder == "float" else nn.to_device(np.array(value), device)

        held = [None]
        change(SimpleNamespace(iterations=0))
        capped = nn.Activation(
            "capped",
            lambda xp, z: xp.minimum(z, held[0]),
            lambda xp, z, a: xp.astype(z < held[0], z.dtype),
        )
        with emulator.count() as counts:
            result = fit(device, 32, activation=capped, epochs=3, callback=change)
        return nn.to_device(result.params, "cpu"), counts.log.count("kernel nn_xp_advance")

    device_named(gpu)
    values = [0.5, 0.5, 0.1, 0.1]
    found, captures = run(gpu, values)
    np.testing.assert_allclose(found, run("cpu", values)[0], atol=1e-11)
    assert captures == 2


def test_a_callback_may_change_the_current_gpu(gpu):
    import cupy

    others = [cupy.cuda.Device(int(name[5:])) for name in nn.devices()[1:] if name != gpu]
    if not others:
        pytest.skip("one GPU")
    assert_as_on_the_cpu(fit(gpu, callback=lambda result: others[0].use()))


@pytest.mark.filterwarnings("ignore:cupy-on-cpu")
def test_after_a_spoilt_capture_it_trains_uncaptured(gpu, monkeypatch):
    import cupy

    from nn_xp.backend.cuda.fused import FusedKernel

    def waiting(self, *arguments, launch=FusedKernel.__call__):
        launch(self, *arguments)
        cupy.cuda.Device().synchronize()  # As another thread might.

    monkeypatch.setattr(FusedKernel, "__call__", waiting)
    with pytest.warns(RuntimeWarning, match=f"{NO_GRAPH}.*capture failed"):
        result = fit(gpu, **EVERYTHING)
    monkeypatch.undo()
    assert_as_on_the_cpu(result, **EVERYTHING)
    assert_as_on_the_cpu(fit(gpu))


@pytest.mark.usefixtures("only_cublas")
@pytest.mark.filterwarnings("ignore:cupy-on-cpu")
def test_a_capture_that_is_spoilt_before_a_product_of_cublas(gpu, monkeypatch):
    import cupy

    from nn_xp.backend.cuda.cublas import Call

    def after_another_thread(self, *arguments, call=Call.__call__):
        with suppress(RuntimeError):
            cupy.cuda.Device().synchronize()
        call(self, *arguments)

    net, params, x, y, _ = problem("tanh", sizes=(64, 64, 64), rows=16)
    objective, given = nn.Objective(net, x, y, device=gpu), nn.to_device(params, gpu)
    monkeypatch.setattr(Call, "__call__", after_another_thread)
    with pytest.warns(RuntimeWarning, match=f"{NO_GRAPH}.*capture failed"):
        found = objective.gradient(given)
    np.testing.assert_allclose(found.get(), nn.Objective(net, x, y).gradient(params), atol=1e-12)


def test_a_function_s_own_error_is_raised_with_no_warning(gpu):
    broken = nn.Activation("broken", lambda xp, z: z / (1 // 0), lambda xp, z, a: 1.0)
    with pytest.raises(ZeroDivisionError):
        fit(gpu, activation=broken)


@pytest.mark.parametrize(("members", "most"), [(None, 3), (3, 4)])
def test_a_small_step_is_a_few_kernels(gpu, emulator, members, most):
    """Three layers with softmax, L2 and Adam. One more kernel moves the counter on."""
    run = prepared(gpu, rows=32, members=members, epochs=1)
    with emulator.count() as counts:
        run()
    assert counts.log.count("replayed kernel nn_xp_fused") == 8 * most
    assert counts.replayed == 8 * (most + 1)


def test_a_long_epoch_has_several_steps_in_a_graph(gpu, emulator):
    settings = {"rows": 4 * 203, "epochs": 1, "dropout": 0.1}
    with emulator.count() as counts:
        result = fit(gpu, **settings)
    assert counts.graph_launches == 25 + 3
    assert_as_on_the_cpu(result, **settings)


@pytest.mark.usefixtures("only_cublas")
@pytest.mark.parametrize("rows_on_host", [False, True])
@pytest.mark.parametrize("members", [None, 3])
def test_products_of_cublas_on_several_streams_train_as_the_cpu_does(gpu, members, rows_on_host):
    net, _, x, y, _ = problem("tanh", "softmax", sizes=(9, 64, 66, 3), rows=30)
    params, settings = net.init(0, members=members), {"epochs": 2, "batch_size": 4} | EVERYTHING
    expected = nn.train(nn.Objective(net, x, y), params, nn.SGD(0.1), **settings)
    x, y = (array if rows_on_host else nn.to_device(array, gpu) for array in (x, y))
    objective, params = nn.Objective(net, x, y, device=gpu), nn.to_device(params, gpu)
    found = nn.train(objective, params, nn.SGD(0.1), **settings)
    np.testing.assert_allclose(found.params.get(), expected.params, atol=1e-11)


def test_all_work_is_on_the_user_s_stream(gpu, emulator, monkeypatch):
    import cupy

    def noting(stream, *work, submit=emulator.graphs.submit):
        if not emulator.graphs.capture_of(stream):
            used.add(stream)
        return submit(stream, *work)

    used = set()
    with device_named(gpu).active(), cupy.cuda.Stream(non_blocking=True) as stream:
        monkeypatch.setattr(emulator.graphs, "submit", noting)
        result = fit(gpu, **EVERYTHING)
        assert cupy.cuda.get_current_stream() == stream
        assert_as_on_the_cpu(result, **EVERYTHING)
    assert used == {stream.ptr}


@pytest.mark.parametrize("own_streams", [False, True])
def test_one_thread_trains_while_another_captures(gpu, monkeypatch, own_streams):
    import cupy

    from nn_xp.backend.cuda.graphs import Graph

    def pausing(self, streams, issue=Graph._issue):
        issue(self, streams)
        if threading.current_thread() is threading.main_thread() and not others:
            others.extend([None, pool.submit(run, 2).result()])

    def run(members):
        with device_named(gpu).active(), cupy.cuda.Stream(not own_streams, own_streams):
            result = fit(gpu, members=members, **EVERYTHING)
            assert result.engine == f"a CUDA graph on {gpu}"
            assert_as_on_the_cpu(result, members=members, **EVERYTHING)

    others = []
    monkeypatch.setattr(Graph, "_issue", pausing)
    with ThreadPoolExecutor(2) as pool:
        run(None)
        assert len(others) == 2
        list(pool.map(run, [None, 2]))  # And both at once, as they come.


def test_repeated_fits_do_not_grow_the_gpu_s_memory(gpu):
    import cupy

    def held():
        fit(gpu, members=2, **EVERYTHING)
        MLPClassifier((4,), max_iter=1, device=gpu).fit(np.eye(12), np.arange(12) % 2)
        with device_named(gpu).active():
            pool = cupy.get_default_memory_pool()
            # Other processes change what is free on a real GPU.
            free = cupy.cuda.runtime.memGetInfo()[0] if find_spec("cupy_on_cpu") else 0
            return pool.used_bytes(), pool.total_bytes(), -free

    gc.collect()
    gc.disable()  # Memory must not wait for the collector.
    try:
        *_, earlier, _, later = (held() for _ in range(5))
    finally:
        gc.enable()
    assert np.less_equal(later, earlier).all()
