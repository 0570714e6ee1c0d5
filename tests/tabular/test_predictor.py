"""`load_predictor` gives a saved estimator's answers, with the required packages alone."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import EXPECTS_IDENTIFIERS, mixed_table, run_python
from numpy.testing import assert_allclose, assert_array_equal

import nn_xp as nn
from nn_xp.sklearn import MLPClassifier, MLPRegressor, load, save
from nn_xp.tabular.parsing.calendar import DAY, SLOTS

QUICK = {"max_iter": 3, "n_networks": 2, "hidden_layer_sizes": 8, "random_state": 0}
pytestmark = pytest.mark.filterwarnings(EXPECTS_IDENTIFIERS)
X, Y = mixed_table(400)


def served(model, folder, **options):
    save(folder / "model", model)
    return nn.load_predictor(folder / "model", **options)


def test_a_regressor_takes_rows_in_any_container(tmp_path):
    model, rows = MLPRegressor(**QUICK).fit(X, Y), X[:20]
    predictor, expected = served(model, tmp_path), model.predict(rows, return_std=True)
    records = rows.to_dict("records")
    shuffled = rows[list(X)[::-1]].assign(other=1)
    named = list(shuffled.itertuples()), [row for _, row in shuffled.iterrows()]
    for given in *named, rows, shuffled, records, rows.to_dict("list"), rows.to_numpy():
        assert_allclose(predictor.predict(given, return_std=True), expected)
    assert_allclose([predictor.predict(row)[0] for row in records], expected[0])
    as_json = json.loads(rows.to_json(orient="records", date_format="iso"))
    assert_allclose(predictor.predict(as_json), expected[0], atol=1e-7)
    assert_allclose(predictor.predict_quantiles(rows, [0.1]), model.predict_quantiles(rows, [0.1]))
    assert_allclose(predictor.jacobian(rows), model.jacobian(rows))
    assert list(predictor.feature_names_in_) == list(X)
    with pytest.raises(ValueError, match=r"none named \['size'\]"):
        predictor.predict(rows.rename(columns={"size": "Size"}).to_dict("records")[0])


def test_a_classifier_gives_labels_and_probabilities(tmp_path):
    import polars as pl

    rows = pl.DataFrame({"size": X["size"].to_numpy(), "shop": X["shop"].tolist()})
    model = MLPClassifier(**QUICK).fit(rows, np.array(["a", "b", "c"])[np.digitize(Y, [-1, 1])])
    predictor = served(model, tmp_path)
    assert_array_equal(predictor.classes_, model.classes_, strict=True)
    for name in "predict", "predict_proba", "predict_log_proba", "decision_function":
        assert_array_equal(getattr(predictor, name)(rows), getattr(model, name)(rows))


def test_it_needs_no_optional_package(tmp_path):
    wide = scipy.sparse.random_array((200, 300), density=0.05, format="csr", rng=0)
    models = MLPRegressor(**QUICK).fit(X, Y), MLPRegressor(**QUICK).fit(wide, Y[:200])
    for name, model in zip("ab", models, strict=True):
        save(tmp_path / name, model)
    row = json.loads(X[:1].to_json(orient="records", date_format="iso"))[0]
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["sklearn", "scipy", "pandas", "polars", "llvmlite", "onnx"]))
import nn_xp as nn
print(*nn.load_predictor("a").predict({row!r}))
print(*nn.load_predictor("b").predict({wide[:1].toarray().tolist()}))
"""
    found = list(map(float, run_python("-c", script, cwd=tmp_path).split()))
    assert_allclose(found, [models[0].predict(X[:1])[0], models[1].predict(wide[:1])[0]], 1e-5)


def test_a_wide_sparse_model_treats_dense_rows_alike(on):
    wide = scipy.sparse.random_array(
        (300, 300), density=0.05, format="csr", dtype=on.precision, rng=0
    )
    y, rows = wide @ np.arange(300) / 100, wide[:5].toarray()
    model = MLPRegressor(**QUICK).fit(wide, y)
    on.assert_close(model.predict(on(rows)), model.predict(wide[:5]), 2e-5)
    on.assert_close(model.jacobian(on(rows)), model.jacobian(wide[:5]), 2e-5)
    warm = model.set_params(warm_start=True)
    expected = copy.deepcopy(warm).fit(wide, y).predict(wide)
    assert_allclose(warm.fit(on(wide.toarray()), y).predict(wide), expected, 1e-3)


def test_custom_functions_of_one_name_are_told_apart(tmp_path):
    activation = nn.Activation("mine", lambda xp, z: xp.tanh(z), lambda xp, z, a: 1 - a * a)
    cost = nn.Cost("mine", lambda xp, a, y: (a - y) ** 2, lambda xp, a, y: 2 * (a - y))
    model = MLPRegressor(activation=activation, loss=cost, **QUICK).fit(X, Y)
    assert_allclose(served(model, tmp_path, activations=[activation]).predict(X), model.predict(X))
    loaded = load(tmp_path / "model", [cost, activation])
    assert (loaded.activation, loaded.loss) == (activation, cost)
    with pytest.raises(nn.FormatError, match="custom activation 'mine'"):
        nn.load_predictor(tmp_path / "model")


def test_a_built_in_cost_keeps_its_constant(tmp_path):
    save(tmp_path / "model", MLPRegressor(loss=nn.quantile(0.9), **QUICK).fit(X, Y))
    assert load(tmp_path / "model", [nn.quantile(0.1)]).loss is nn.quantile(0.9)


def test_categories_of_dates_and_durations_match_in_any_spelling():
    days, waits = pd.date_range("2020", periods=4), pd.to_timedelta([1, 2, 30, 4], "h")
    rows = pd.DataFrame({"day": days.repeat(10), "wait": np.tile(waits, 10)}).astype("category")
    model = MLPRegressor(**QUICK).fit(rows, np.arange(40) // 10 + np.arange(40) % 4)
    as_json = json.loads(rows.to_json(orient="records", date_format="iso"))
    for given in as_json, rows.assign(day=days.repeat(10).date):
        assert_allclose(model.predict(given), model.predict(rows))


def test_a_network_is_no_estimator(tmp_path):
    nn.save(tmp_path / "model", nn.MLP((1, 1)), [0.0, 1.0])
    with pytest.raises(nn.FormatError, match=r"open it with nn_xp\.load"):
        nn.load_predictor(tmp_path / "model")


def test_the_calendar_is_numpys():
    days = pd.DatetimeIndex(np.arange("1590-01-01", "2410-01-01", dtype="M8[D]"))
    wall = days.to_numpy("M8[s]").astype(float) + DAY - 1
    assert_array_equal(SLOTS["day of the year"].place(wall), 31 * (days.month - 1) + days.day - 1)
