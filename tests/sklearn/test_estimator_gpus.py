"""What the estimators do differently on a GPU: where they encode and predict, and their steps."""

import pickle
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import nn_xp as nn
from nn_xp.backend import device_named
from nn_xp.sklearn import MLPClassifier, MLPRegressor
from nn_xp.tabular import predictor, streaming
from nn_xp.tabular.encoders.inputs import Block
from nn_xp.tabular.recipes import stopping

QUICK = {"hidden_layer_sizes": (8,), "n_networks": 2, "max_iter": 2, "random_state": 0}
_RNG = np.random.default_rng(0)
_SIZE, _SHOP = _RNG.normal(size=300), _RNG.integers(30, size=300)
FRAME = pd.DataFrame(
    {
        "size": np.where(_SIZE > 1.5, np.nan, _SIZE),
        "colour": _RNG.choice(["red", "blue"], 300),
        "shop": [f"s{code}" for code in _SHOP],
    }
)
Y = 3 * _SIZE + _SHOP % 5


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(predictor, "_WORK_FOR_A_GPU", 0)


@pytest.fixture
def places(monkeypatch):
    """Whether each block of a network's inputs was made on the host."""
    found, matrix = [], Block.matrix

    def watched(block):
        found.append(block.device.on_host)
        return matrix(block)

    monkeypatch.setattr(Block, "matrix", watched)
    return found


def answers(model, x):
    if isinstance(model, MLPClassifier):
        return model.predict_proba(x), model.predict(x) == "high"
    return *model.predict(x, return_std=True), model.predict_quantiles(x, [0.1, 0.9])


@pytest.mark.parametrize(
    ("kind", "x", "y"),
    [
        (MLPRegressor, FRAME, Y),
        (MLPClassifier, FRAME[["colour", "shop"]], np.where(Y > 2, "high", "low")),
        (MLPRegressor, np.stack([_SIZE, _SHOP]).T.astype("f"), Y),
    ],
    ids=["frame", "no numbers", "float32"],
)
@pytest.mark.usefixtures("any_size")
def test_a_host_table_is_predicted_on_the_gpu(gpu, places, kind, x, y):
    model = kind(**QUICK).fit(x, y)
    expected = answers(model, x)
    places.clear()
    for found, wanted in zip(answers(model.set_params(device=gpu), x), expected, strict=True):
        assert type(found) is np.ndarray
        atol = 1e-4 if wanted.dtype == "f" else 1e-9
        np.testing.assert_allclose(found, wanted, rtol=0, atol=atol, strict=True)
    assert set(places) == {False}


@pytest.mark.parametrize("has_validation", [False, True])
@pytest.mark.usefixtures("any_size")
def test_a_fit_encodes_a_host_table_on_the_gpu(gpu, places, has_validation):
    def given(y):
        return {"X_val": FRAME[:50], "y_val": y[:50]} if has_validation else {}

    MLPClassifier(**QUICK, device=gpu).fit(FRAME, Y > 2, **given(Y > 2)).partial_fit(FRAME, Y > 2)
    assert set(places) == {False}
    found, expected = (
        MLPRegressor(**QUICK, device=each).fit(FRAME, Y, **given(Y)) for each in (gpu, None)
    )
    np.testing.assert_allclose(found.predict(FRAME, True), expected.predict(FRAME, True), atol=1e-2)


def test_a_few_rows_are_predicted_on_the_host(gpu, places):
    MLPRegressor(**QUICK).fit(FRAME, Y).set_params(device=gpu).predict(FRAME)
    assert set(places) == {True}


@pytest.mark.usefixtures("any_size")
def test_a_table_stays_on_the_host_if_the_gpu_has_no_room(gpu, places, monkeypatch):
    monkeypatch.setattr(type(device_named(gpu)), "has_room_for", lambda *_: False)
    MLPRegressor(**QUICK, device=gpu).fit(FRAME, Y).predict(FRAME)
    assert set(places) == {True}


@pytest.mark.usefixtures("any_size")
def test_a_missing_gpu_stops_a_fit_but_no_prediction():
    model = MLPRegressor(**QUICK).fit(FRAME, Y)
    expected = model.predict(FRAME)
    model = pickle.loads(pickle.dumps(model.set_params(device=f"cuda:{len(nn.devices())}")))
    np.testing.assert_array_equal(model.predict(FRAME), expected)
    with pytest.raises(RuntimeError, match="is not usable"):
        model.fit(FRAME, Y)


@pytest.fixture
def plan(monkeypatch):
    """The members, batch size and peak rate that a fit would train with."""
    calls = []

    def record(objective, params, optimizer, batch_size, **options):
        calls.append((len(getattr(params, "params", params)), batch_size, optimizer.rate))
        raise InterruptedError

    def planned(method, rows, has_effects=False):
        shop = pd.Categorical(np.arange(rows) % (30 if has_effects else 3))
        x = pd.DataFrame({"size": np.linspace(0, 1, rows), "shop": shop})
        with monkeypatch.context() as patch, suppress(InterruptedError):
            patch.setattr(stopping, "train", record)
            patch.setattr(streaming, "train", record)
            method(x, x["size"])
        members, batch_size, rate = calls.pop()
        return members, batch_size, pytest.approx(getattr(rate, "rate", rate))

    return planned


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        (4000, {}, (8, 95, 0.02)),
        (8000, {}, (8, 190, 0.02 * 2**0.5)),
        (40_000, {}, (8, 508, 0.02 * 2**0.5)),
        (40_000, {"batch_size": 100, "n_networks": 2}, (2, 100, 0.02)),
        (8000, {"learning_rate_init": 0.5}, (8, 190, 0.5)),
        (8000, {"max_iter": 3}, (8, 96, 0.02)),
        (40_000, {"solver": "sgd"}, (3, 256, 0.03)),
    ],
)
def test_a_gpu_takes_larger_steps_unless_told_otherwise(gpu, plan, rows, settings, expected):
    assert plan(MLPRegressor(4, device=gpu, **settings).fit, rows) == expected


def test_only_a_new_fit_on_a_gpu_takes_larger_steps(gpu, plan):
    assert plan(MLPRegressor(4).fit, 40_000) == (3, 256, 0.02)
    assert plan(MLPRegressor(4, device=gpu).partial_fit, 40_000) == (3, 255, 0.001)
    x = pd.DataFrame({"size": np.linspace(0, 1, 60), "shop": pd.Categorical(np.arange(60) % 3)})
    warm = MLPRegressor(4, n_networks=2, warm_start=True).fit(x, x["size"])
    assert plan(warm.set_params(device=gpu, n_networks=None).fit, 8000) == (2, 96, 0.002)


def test_a_gpu_adds_no_members_that_need_their_own_effects(gpu, plan):
    assert plan(MLPRegressor(4, device=gpu).fit, 40_000, has_effects=True)[:2] == (3, 508)
