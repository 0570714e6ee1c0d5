"""Monotonic constraints hold for every input, whatever the data say."""

import pickle
from functools import cache

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import HistGradientBoostingRegressor

import nn_xp as nn
from nn_xp.backend import to_numpy
from nn_xp.sklearn import MLPClassifier, MLPRegressor, load, save, to_onnx

SEED = 0
QUICK = {"hidden_layer_sizes": (16, 16), "n_networks": 3, "max_iter": 15, "random_state": SEED}
SIGNS = {"debt": 1, "income": -1, "code": 1, "ratio": -1, "trend": 1}
ROUNDING = 2e-5


def applicants(rows=900, seed=SEED):
    """Each constrained column tempts a part of the fit to break its constraint."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"debt": rng.lognormal(0, 1.5, rows), "income": rng.normal(size=rows)})
    x["spending"] = x["income"] + rng.normal(0, 0.1, rows)  # Their difference matters.
    x["code"], x["city"] = rng.integers(40, size=rows), rng.choice(["Oslo", "Rome", None], rows)
    x["ratio"], x["trend"] = rng.normal(size=(2, rows))
    y = 3 * np.sin(10 * (x["spending"] - x["income"])) - np.log(x["debt"]) + 2 * x["income"]
    y += 3 * np.sin(x["code"] ** 2) - x["ratio"] * 6 + x["trend"] * 6 + (x["city"] == "Oslo")
    x.loc[::20, "ratio"], x.loc[1::20, "ratio"], x.loc[::7, "income"] = np.inf, -np.inf, np.nan
    return x, (y - y.min()).to_numpy() + rng.uniform(size=rows)


X, Y = applicants()
FINITE = X.replace([np.inf, -np.inf], 0.0)
FITS = {
    "adam": lambda: MLPRegressor(**QUICK, monotonic_cst=SIGNS).fit(X, Y),
    "classes": lambda: MLPClassifier(**QUICK, monotonic_cst=SIGNS).fit(X, np.median(Y) < Y),
    "poisson": lambda: MLPRegressor(**QUICK, monotonic_cst=SIGNS, loss="poisson").fit(X, Y),
    "sgd": lambda: MLPRegressor(**QUICK, monotonic_cst=SIGNS, solver="sgd").fit(X, Y),
    "no hidden layer": lambda: MLPRegressor((), monotonic_cst=SIGNS, random_state=0).fit(X, Y),
    "recipes": lambda: MLPRegressor(**QUICK | {"n_networks": 17}, monotonic_cst=SIGNS).fit(X, Y),
    "groups": lambda: MLPRegressor(**QUICK, monotonic_cst=SIGNS).fit(X, Y, groups=X["code"]),
    "copies": lambda: MLPRegressor(**QUICK, monotonic_cst=SIGNS).fit(
        X[:90].loc[np.arange(900) % 90], Y
    ),
    "two targets": lambda: MLPRegressor(**QUICK, monotonic_cst=SIGNS).fit(X, np.c_[Y, -Y]),
    "warm": lambda: copy_of("adam").set_params(warm_start=True, learning_rate_init=0.05).fit(X, -Y),
    "partial_fit": lambda: streamed(copy_of("adam")),
    "stream": lambda: streamed(MLPRegressor(**QUICK, monotonic_cst=SIGNS)),
}


@cache
def fitted(name):
    return FITS[name]()


def copy_of(name):
    return pickle.loads(pickle.dumps(fitted(name)))


def streamed(model):
    for _ in range(5):
        model.set_params(learning_rate_init=0.02).partial_fit(X, -Y)
    return model


def scores(model, x):
    return model.decision_function(x) if isinstance(model, MLPClassifier) else model.predict(x)


def assert_ordered(values, sign, scale=1.0):
    """Along axis 0, to the rounding of float32."""
    assert (sign * np.diff(values, axis=0) >= -ROUNDING * (scale + abs(values[1:]))).all()


def sweep(row, column, more=()):
    far = np.array([np.inf, 1e300, 1e12, 1e6, 1e4, 1e3, 300, 100])
    values = np.sort(np.concat([far, -far, np.arange(-40, 40, 0.25), more]))
    return pd.DataFrame(dict(row) | {column: values}, columns=X.columns)


NUMBERS = st.floats(-50, 50) | st.floats()
ROWS = st.fixed_dictionaries(
    dict.fromkeys(X, NUMBERS) | {"city": st.sampled_from(["Oslo", "Rome"]) | st.none()}
)


@pytest.mark.parametrize("name", FITS)
@settings(max_examples=8)
@given(row=ROWS, more=st.lists(st.floats(allow_nan=False)), place=st.integers(0, len(X) - 1))
def test_predictions_never_move_the_wrong_way(name, row, more, place):
    for column, sign in SIGNS.items():
        for others in row, X.iloc[place]:
            # The linear skip's large terms may cancel, and leave their rounding.
            scale = Y.std() * (1e3 if others is row else 1)
            assert_ordered(scores(fitted(name), sweep(others, column, more)), sign, scale)


def test_a_free_fit_of_these_data_breaks_the_constraints():
    free = MLPRegressor(**QUICK).fit(X, Y)
    for column in "debt", "income", "code":
        with pytest.raises(AssertionError):
            assert_ordered(free.predict(sweep(X.iloc[2], column)), SIGNS[column], Y.std())


def test_what_would_break_the_order_is_left_out():
    x, y = FINITE[["income", "spending"]].fillna(0), Y + 6 * FINITE["ratio"] - 6 * FINITE["trend"]
    levels = np.random.default_rng(SEED).integers(6, size=(900, 3))
    noisy = np.random.default_rng(SEED).normal(np.sin(levels @ [36, 6, 1] ** np.array(2)), 0.3)
    for signs in None, [1, 0]:
        model = MLPRegressor(**QUICK, monotonic_cst=signs).fit(x, y)
        assert bool(model.encoder_.differences) == (signs is None)
        model.set_params(monotonic_cst=signs and [1, 0, 0]).fit(levels, noisy, groups=None)
        if signs:
            grid = np.moveaxis(np.indices((6, 6, 6)), 0, -1).reshape(-1, 3)
            assert_ordered(model.predict(grid).reshape(6, -1), 1)


def test_a_true_trend_goes_on_beyond_the_range():
    x = np.random.default_rng(SEED).uniform(size=(500, 2))
    model = MLPRegressor(monotonic_cst=[1, 0], random_state=0).fit(x, 5 * x[:, 0] + x[:, 1] / 9)
    assert_allclose(model.predict([[3, 0], [-2, 0]]), [15, -10], rtol=0.2)


@pytest.mark.parametrize("name", ["adam", "classes"])
def test_a_file_and_an_onnx_model_keep_them(name, tmp_path):
    save(tmp_path / "model", model := fitted(name))
    assert load(tmp_path / "model").monotonic_cst == SIGNS
    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
    for column, sign in SIGNS.items():
        x = sweep(X.iloc[2], column)
        assert_allclose(scores(load(tmp_path / "model"), x), scores(model, x), 1e-5, 1e-5)
        output = "mean" if name == "adam" else "probabilities"
        (found,) = session.run([output], model.onnx_inputs(x))
        assert_ordered(found if name == "adam" else found[:, 1], sign)


@pytest.mark.parametrize("encoding", ["robust", "standard", None])
def test_each_device_and_encoding_obeys(on, encoding):
    x = np.random.default_rng(SEED).normal(size=(200, 2))
    quick = QUICK | {"max_iter": 4, "learning_rate_init": 0.05}
    model = MLPRegressor(**quick, encoding=encoding, monotonic_cst=np.array([1, -1]))
    model.fit(on(x), np.sin(3 * x[:, 0]) + x[:, 1] ** 2).partial_fit(on(x), x[:, 1] - x[:, 0])
    line = np.linspace(-9, 9, 200)
    assert_ordered(to_numpy(model.predict(on(np.c_[line, -line]))), 1)


def test_a_column_of_a_wide_sparse_matrix_obeys():
    x = scipy.sparse.random_array((600, 300), density=0.1, format="csr", rng=SEED)
    model = MLPRegressor(**QUICK, monotonic_cst={7: 1}).fit(
        x, x @ -np.eye(300)[7] + x.sum(axis=1) / 9
    )
    rows = np.repeat(x[:1].toarray(), 50, axis=0)
    rows[:, 7] = np.linspace(-1, 2, 50)
    assert_ordered(model.predict(scipy.sparse.csr_array(rows)), 1)
    with pytest.raises(ValueError, match="at most 256 constraints for a sparse matrix"):
        MLPRegressor(monotonic_cst=[1] * 300).fit(x, Y[:600])


@pytest.mark.parametrize(
    "cells",
    [
        pd.date_range("2020-01-01", periods=600),
        pd.Categorical.from_codes(np.arange(600) // 120, list("ABCDE"), ordered=True),
        pd.to_timedelta(np.arange(600), "h"),
        [f"{i}%" for i in range(600)],
        pd.date_range("2020-01-01", periods=600).strftime("%Y%m%d").astype(int),
    ],
)
def test_any_column_with_an_order_can_be_constrained(cells):
    x, place = pd.DataFrame({"x": cells}), np.arange(600)
    y = place / 100 + 3 * (place % 7 == 0) - 4 * (place // 120 == 3)
    found = MLPRegressor(**QUICK, monotonic_cst={"x": 1}).fit(x, y).predict(x)
    assert_ordered(found, 1)
    assert found[-1] > found[0] + 2


def in_each_form(model, x):
    """The predictions, and those of both kinds of graph."""
    yield model.predict(x)
    for dtype in "float64", "float32":
        session = onnxruntime.InferenceSession(to_onnx(model, dtype=dtype).SerializeToString())
        yield session.run(["mean"], model.onnx_inputs(x, dtype))[0]


def test_a_new_level_of_an_ordered_category_keeps_its_place():
    def grades(cells, order):
        return pd.DataFrame({"grade": pd.Categorical(list(cells), list(order), ordered=True)})

    model = MLPRegressor(**QUICK, monotonic_cst=[1]).fit(grades("BCE" * 50, "BCE"), [1, 2, 3] * 50)
    for found in in_each_form(model, grades("ABCDEF", "ABCDEF")):
        assert_allclose(found, [1, 1, 2, 2, 3, 3], 0.05)


def test_dates_keep_their_order_far_away_and_when_clocks_go_back():
    times = pd.Series(pd.date_range("2020-10-24", periods=600, freq="7min", tz="Europe/Oslo"))
    model = MLPRegressor(**QUICK, monotonic_cst=[1]).fit(pd.DataFrame({"t": times}), np.arange(600))
    far = pd.Series(np.array(["1900-01-01", "1970-01-02", "2099-06-15", "9999-12-30"], "M8[s]"))
    every = pd.concat([far.dt.tz_localize("UTC"), times.dt.tz_convert("UTC").dt.as_unit("s")])
    for found in in_each_form(model, pd.DataFrame({"t": every.sort_values()})):
        assert_ordered(found, 1, 600)


def test_an_enum_loses_its_one_hot_inputs():
    import polars as pl

    x = pl.DataFrame({"x": pl.Series(list("ABC") * 100, dtype=pl.Enum(list("ABC")))})
    model = MLPRegressor(**QUICK, monotonic_cst={"x": 1}).fit(x, [0, 5, 2] * 100)
    assert_ordered(model.predict(x[:3]), 1)


def test_true_constraints_cost_little_and_beat_boosting():
    rng = np.random.default_rng(SEED)
    a, b, c, d = (x := rng.normal(size=(7000, 4))).T
    y = rng.normal(2 * np.tanh(2 * a) - np.exp(b / 2) + np.maximum(c, 0) * np.cos(d) ** 2, 0.5)
    signs = {"monotonic_cst": [1, -1, 1, 0], "random_state": 0}
    models = (
        MLPRegressor(**signs),
        MLPRegressor(random_state=0),
        HistGradientBoostingRegressor(**signs),
    )
    own, free, boosted = (
        np.std(m.fit(x[:2000], y[:2000]).predict(x[2000:]) - y[2000:]) for m in models
    )
    assert own < min(1.02 * free, boosted)


def test_the_forms_of_the_setting_agree():
    forms = [SIGNS.get(name, 0) for name in X], pd.Series(SIGNS)
    for form in forms:
        model = MLPRegressor(**QUICK, monotonic_cst=form).fit(X, Y)
        assert_array_equal(model.result_.params, fitted("adam").result_.params)
    free, zeros = (MLPRegressor(**QUICK, monotonic_cst=e).fit(X, Y) for e in (None, [0] * 7))
    assert_array_equal(free.result_.params, zeros.result_.params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monotonic_cst": [1, 0]}, "an entry for each of 7 columns"),
        ({"monotonic_cst": {"debt": 2}}, "-1, 0 or 1, found 2"),
        ({"monotonic_cst": {"dept": 1}}, r"none named \['dept'\]"),
        ({"monotonic_cst": {"city": 1}}, "column 'city'.*for monotonic_cst.*category of 3"),
        ({"categorical_features": ["code"]}, "column 'code'.*for monotonic_cst"),
        ({"solver": "lbfgs"}, "monotonic_cst: expected None with solver='lbfgs'"),
        ({"activation": "gelu"}, "one that never falls.*found 'gelu'"),
        (
            {"activation": nn.Activation("relu", lambda xp, z: -z, lambda xp, z, a: -1)},
            "never falls",
        ),
    ],
)
def test_what_cannot_be_kept_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        MLPRegressor(**{"monotonic_cst": SIGNS} | options).fit(FINITE, Y)


def test_three_classes_are_refused():
    with pytest.raises(ValueError, match=r"monotonic_cst: expected two classes.*found 3"):
        MLPClassifier(monotonic_cst=SIGNS).fit(X, X["code"] % 3)


@pytest.mark.parametrize("other", [None, SIGNS | {"debt": -1}, SIGNS | {"spending": 1}])
def test_training_goes_on_only_under_the_same_constraints(other):
    with pytest.raises(ValueError, match=r"monotonic_cst: .* to go on from the fitted weights"):
        copy_of("adam").set_params(monotonic_cst=other).partial_fit(X, Y)
