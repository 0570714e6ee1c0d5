"""A short run may take over the recordings of an earlier one, which must never show."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import nn_xp as nn
from nn_xp.fitting import reuse
from nn_xp.fitting.epochs import IDLE
from nn_xp.fitting.step import Step

pytest.importorskip("llvmlite")
NET = nn.MLP((3, 8, 2))


def run(data=0, rows=40, net=NET, terms=None, members=None, optimizer=None, **options):
    rng = np.random.default_rng(data)
    x, y = rng.normal(size=(rows, 3)), rng.normal(size=(rows, 2))
    objective = nn.Objective(net, x, y, **terms or {})
    params = options.pop("start", None) or net.init(data, members=members)
    options = {"epochs": 2, "batch_size": 16} | options
    return nn.train(objective, params, optimizer or nn.Adam(0.01), **options)


def assert_same(found, expected):
    assert_array_equal(found.params, expected.params)
    assert_equal((found.history, found.state), (expected.history, expected.state))


@pytest.fixture
def steps_made(monkeypatch):
    made, init = [], Step.__init__
    monkeypatch.setattr(Step, "__init__", lambda *given: made.append(1) or init(*given))
    return made


VARIANTS = [
    {},
    {"data": 1},
    {"rows": 41},
    {"seed": 1},
    {"shuffle": False},
    {"shuffle": False, "data": 1, "batch_size": None},
    {"shuffle": False, "data": 2, "batch_size": None},
    {"net": nn.MLP((3, 8, 2), "tanh")},
    {"members": 2},
    {"members": 2, "optimizer": nn.Adam([0.1, 0.2])},
    {"average": 0.5},
    {"average": 0.01},
    {"clip_norm": 0.1},
    {"clip_norm": 0.2},
    {"dropout": 0.5},
    {"dropout": 0.5, "seed": 1},
    {"trainable": np.arange(NET.n_params) > 5},
    {"validation": 0.25},
    {"optimizer": nn.Adam(0.02)},
    {"optimizer": nn.Adam(0.01, eps=0.1)},
    {"optimizer": nn.Adam(0.01, beta1=0.5)},
    {"optimizer": nn.Adam(0.01, weight_decay=0.5)},
    {"optimizer": nn.Adam(0.01, weight_decay=np.ones((1, NET.n_params)))},
    {"optimizer": nn.Adam(nn.CosineDecay(0.01, 2))},
    {"optimizer": nn.SGD(0.01, 0.9)},
    {"terms": {"l2": 1.0}},
    {"terms": {"l2": 1.0, "penalize_bias": False}},
    {"terms": {"l2": 1.0, "sample_weight": np.arange(40)}},
    {"terms": {"sample_weight": np.arange(40)}},
    {"terms": {"cost": nn.costs.quantile(0.2)}},
    {"terms": {"cost": nn.costs.quantile(0.8)}},
    {"terms": {"dy_dx": np.ones((40, 2, 3))}},
]


def test_no_earlier_run_changes_a_later_one(monkeypatch):
    monkeypatch.setattr(reuse, "_MOST_KEPT", len(VARIANTS))
    alone = [IDLE.clear() or run(**each) for each in VARIANTS]
    for each, expected in [*zip(VARIANTS, alone, strict=True)] * 2:
        assert_same(run(**each), expected)
        assert_same(run(), alone[0])


@pytest.mark.parametrize("optimizer", [nn.Adam(0.01), nn.Adam(nn.CosineDecay(0.01, 6))])
def test_short_runs_record_once_and_add_up_to_a_long_one(steps_made, optimizer):
    result = None
    for _ in range(3):
        result = run(start=result, optimizer=optimizer, average=0.9)
    assert len(steps_made) == 1
    assert_same(result, run(epochs=6, optimizer=optimizer, average=0.9))


def test_a_history_grows_in_place_but_branches_stay_apart():
    first = run()
    second = run(start=first)
    losses = second.history["loss"].copy()
    assert np.shares_memory(first.history["loss"], second.history["loss"])
    other = run(1, start=first)
    assert_array_equal(second.history["loss"], losses)
    assert_array_equal(other.history["loss"] == losses, [True, True, False, False])


def test_an_edited_result_is_obeyed():
    result = run()
    result.state["moments"]["first"][:] = result.state["params"][:5] = 0
    found = run(start=result)
    IDLE.clear()
    assert_same(found, run(start=result))


def test_threads_share_no_step():
    expected = [run(data) for data in range(16)]
    with ThreadPoolExecutor(4) as pool:
        list(map(assert_same, pool.map(run, range(16)), expected))


def test_the_users_arrays_are_not_kept():
    x = np.ones((8, 3))
    nn.train(nn.Objective(NET, x, x[:, :2]), NET.init(0), nn.SGD(0.1), epochs=1)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_a_pool_is_bounded_in_entries_and_in_bytes():
    pool = reuse.Pool()
    for key in range(17):
        pool.put(key, key, 1)
    assert (pool.take(0), pool.take(1), pool.take(1)) == (None, 1, None)
    pool.put("whole", "whole", reuse._MOST_BYTES)
    pool.put("over", "over", reuse._MOST_BYTES + 1)
    assert [pool.take(key) for key in (16, "whole", "over")] == [None, "whole", None]
