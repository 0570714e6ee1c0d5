"""With `device="cuda"`, a large table on the host is encoded and predicted on the GPU."""

import pickle

import numpy as np
import pandas as pd
import pytest

import nn_xp as nn
from nn_xp.backend import device_named
from nn_xp.sklearn import MLPClassifier, MLPRegressor
from nn_xp.tables import predictor
from nn_xp.tables.inputs import Inputs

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
    found, matrix = [], Inputs.matrix

    def watched(self, block):
        found.append(self.home.on_host)
        return matrix(self, block)

    monkeypatch.setattr(Inputs, "matrix", watched)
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
