"""Input as people have it."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import STORED, peak_bytes, run_python, toy

import nn_xp as nn
from nn_xp.backend import device_of
from nn_xp.sklearn import MLPClassifier, MLPRegressor, load, save
from nn_xp.tabular import training

X, Y = toy()
COLUMNS = {
    "length": [None if i % 9 == 0 else value for i, value in enumerate(X[:, 0].tolist())],
    "count": [None if i % 11 == 0 else round(3 * value) for i, value in enumerate(X[:, 1])],
    "colour": [None if abs(value) < 0.1 else "red" if value > 0 else "blue" for value in X[:, 3]],
    "flag": [None if i % 7 == 0 else bool(value > 0) for i, value in enumerate(X[:, 2])],
}
FRAME = pd.DataFrame(COLUMNS)


def quick(kind=MLPRegressor, **settings):
    return kind(
        **{"hidden_layer_sizes": (8,), "n_networks": 2, "max_iter": 5, "random_state": 0} | settings
    )


@pytest.mark.parametrize(
    "frame",
    [
        lambda pl: pl.DataFrame(COLUMNS),
        lambda pl: pl.DataFrame(COLUMNS).cast({"colour": pl.Categorical}),
        FRAME.convert_dtypes(),
        FRAME.astype(object),
        FRAME.astype({"colour": "category"}),
        FRAME.set_index(FRAME.index[::-1]),
        FRAME.assign(colour=FRAME["colour"].fillna("") + " "),
        FRAME.assign(count=[None if n is None else Decimal(n) for n in COLUMNS["count"]]),
        FRAME.assign(count=[None if n is None else str(n) for n in COLUMNS["count"]]),
    ],
)
def test_every_form_of_a_table_gives_the_same_model(frame):
    import polars as pl

    frame = frame(pl) if callable(frame) else frame
    model = quick().fit(FRAME, Y)
    np.testing.assert_array_equal(model.predict(frame), model.predict(FRAME))
    np.testing.assert_array_equal(
        quick().fit(frame, pl.Series(Y)).predict(frame), model.predict(FRAME)
    )


def test_text_and_gaps_carry_information():
    y = 5.0 * (FRAME["colour"] == "red") + 3.0 * FRAME["length"].isna()
    assert MLPRegressor(random_state=0).fit(FRAME, y).score(FRAME, y) > 0.99


def test_a_new_category_or_gap_is_coped_with():
    model = quick().fit(FRAME.dropna(), Y[FRAME.dropna().index])
    new = pd.DataFrame(
        {"length": [None] * 2, "count": [1, 1], "colour": ["green", None], "flag": [True] * 2}
    )
    first, second = model.predict(new)
    assert first == second == model.predict(new.assign(colour=np.nan))[0]
    assert Y.min() < first < Y.max()
    assert np.isnan(model.jacobian(new)).tolist() == [[True, False, True, False]] * 2


def test_a_column_that_never_varied_sways_nothing():
    model = quick().fit(np.c_[X, np.full(200, 0.1)], Y)
    np.testing.assert_array_equal(
        *(model.predict(np.c_[X, np.full(200, value)]) for value in (0.1, 50))
    )


def test_columns_are_centred_before_any_cast_to_float32():
    x = np.round(1000 * X)
    found = quick().fit(x + 1.7e12, Y).predict(x + 1.7e12)
    np.testing.assert_array_equal(found, quick().fit(x, Y).predict(x))


def test_an_outlier_does_no_harm():
    x = np.where(np.arange(200)[:, None] == 0, 1e300, X)
    assert MLPRegressor(random_state=0).fit(x, Y).score(X, Y) > 0.97


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([{"a": 1}] * 200, "found a dict"),
        (np.r_[np.inf, Y[1:]], "infinity in row 0"),
    ],
)
def test_a_column_that_cannot_be_used_is_named(values, message):
    with pytest.raises((TypeError, ValueError), match=f"column 'odd'.*{message}"):
        quick(encoding="standard").fit(FRAME.assign(odd=values), Y)


def test_text_where_there_were_numbers_is_named():
    with pytest.raises(
        ValueError, match="column 'count': expected numbers, as in fit, found 'many'"
    ):
        quick().fit(FRAME, Y).predict(FRAME.assign(count="many"))


@pytest.mark.parametrize("labels", [FRAME["colour"], FRAME["colour"].tolist()])
def test_missing_labels_are_refused(labels):
    with pytest.raises(ValueError, match="y: expected labels of one type, with none missing"):
        quick(MLPClassifier).fit(X, labels)


def test_thousands_of_distinct_values_make_few_inputs():
    frame = pd.DataFrame(
        {"id": [f"id{i}" for i in range(20_000)], "town": [f"t{i % 4000}" for i in range(20_000)]}
    )
    with pytest.warns(UserWarning, match="no input from column 'id'"):
        model = quick(max_iter=1).fit(frame, np.arange(20_000))
    assert [row["inputs"] for row in model.columns_] == [0, 1]


@pytest.mark.parametrize("form", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_sparse_input_gives_the_same_model(form):
    x = np.where(X > 0.5, X, 0)
    np.testing.assert_array_equal(
        quick().fit(form(x), Y).predict(form(x)), quick().fit(x, Y).predict(x)
    )


def test_sparse_input_is_never_made_dense_whole():
    x = scipy.sparse.random_array((20_000, 2000), density=0.002, format="csr", rng=0)
    assert peak_bytes(lambda: quick(max_iter=1).fit(x, x.sum(axis=1)).predict(x)) < 60e6


@pytest.mark.libraries("numpy", "cupy")
def test_encoding_on_the_fly_gives_the_same_model(on, monkeypatch):
    x = on(np.where(X > 2, np.nan, X))
    expected = on.get(quick().fit(x, Y).predict(x))
    monkeypatch.setattr(training, "_CACHED_ENTRIES", 0)
    monkeypatch.setattr(type(device_of(x)), "has_room_for", lambda *_: False)
    on.assert_close(quick().fit(x, Y).predict(x), expected)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (quick(MLPClassifier, class_weight={"a": 2.0}), pd.Series(np.where(Y > 0, "a", "b"))),
        (quick(MLPClassifier, class_weight={np.int64(1): 2}), np.digitize(Y, [-2, 2])),
        (quick(MLPClassifier), X > 0),
        (quick(loss="quantile", quantile=0.3), Y),
        (quick(solver="bayesian"), X[:, :2]),
    ],
)
def test_a_saved_or_pickled_estimator_is_whole(model, y, tmp_path):
    save(tmp_path / "model", model.fit(FRAME, y))
    for copy in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert copy.get_params() == model.get_params()
        assert copy.loss_curve_ == model.loss_curve_
        assert copy.feature_names_in_.tolist() == list(COLUMNS)
        options = {"return_std": True} if isinstance(model, MLPRegressor) else {}
        np.testing.assert_array_equal(
            *(m.predict(FRAME, **options) for m in (copy, model)), strict=True
        )
    with pytest.raises(
        nn.FormatError, match=r"holds an estimator: open it with nn_xp\.sklearn\.load"
    ):
        nn.load(tmp_path / "model")


def test_a_custom_cost_is_passed_to_load(tmp_path):
    own = nn.Cost("own", lambda xp, a, y: (a - y) ** 2, lambda xp, a, y: 2 * (a - y))
    model = quick(loss=own).fit(X, Y)
    save(tmp_path / "model", model)
    with pytest.raises(nn.FormatError, match="'own': pass it in custom="):
        load(tmp_path / "model")
    assert load(tmp_path / "model", [own]).get_params() == model.get_params()


def test_version_1_opens():
    frame = pd.DataFrame({"size": [1.0, 50.0, None], "colour": ["red", "blue", "green"]})
    classifier, regressor = (
        load(STORED / "version_1" / f"{name}.safetensors") for name in ("classifier", "regressor")
    )
    assert classifier.predict(frame[:2]).tolist() == ["small", "large"]
    when_saved = [[34.748221, 300.753539, 225.700803], [35.83663, 35.686455, 37.823701]]
    np.testing.assert_allclose(regressor.predict(frame, return_std=True), when_saved, rtol=1e-6)


def test_an_estimator_from_a_gpu_opens_without_cupy(gpu, tmp_path):
    model = quick(device=gpu).fit(nn.to_device(X, gpu), nn.to_device(Y, gpu))
    save(tmp_path / "saved", model)
    (tmp_path / "pickled").write_bytes(pickle.dumps(model))
    script = """
import pickle, sys
sys.modules["cupy"] = None
from nn_xp.sklearn import load
for model in load("saved"), pickle.load(open("pickled", "rb")):
    print(model.predict([[1, 2, 3, 4]])[0])
"""
    found = list(map(float, run_python("-c", script, cwd=tmp_path).split()))
    assert found == pytest.approx([model.predict([[1, 2, 3, 4]])[0]] * 2)


def test_codes_match_whether_they_were_read_as_text_or_as_numbers():
    model = quick().fit(pd.DataFrame({"code": ["007", "010", "A1", "B2"] * 50}), Y)
    found, expected = (model.predict(pd.DataFrame({"code": v})) for v in ([7, 10], ["007", "010"]))
    np.testing.assert_array_equal(found, expected)
    with pytest.raises(ValueError, match="column 'colour': expected text such as 'red'"):
        quick().fit(FRAME, Y).predict(FRAME.assign(colour=np.arange(200) % 2))


def test_intervals_are_categories():
    frame = pd.DataFrame({"bin": pd.qcut(Y, 4)})
    assert quick(max_iter=30).fit(frame, Y).score(frame, Y) > 0.8


def test_digits_with_a_leading_zero_are_codes():
    model = quick().fit(pd.DataFrame({"zip": ["00501", "10001"] * 100}), Y)
    assert model.columns_[0]["read as"] == "category of 2"


@pytest.mark.parametrize("sign", [1, -1])
def test_infinity_is_a_value_beyond_all_others(sign):
    rng = np.random.default_rng(0)
    ratio = np.where(rng.random(1000) < 0.05, np.inf, rng.lognormal(size=1000))
    y = 3 * np.isinf(ratio) + np.tanh(ratio) + 0.1 * rng.normal(size=1000)
    model = MLPRegressor(random_state=0).fit({"ratio": sign * ratio}, y)
    mean, std = model.predict({"ratio": sign * np.array([np.inf, 5, -np.inf])}, return_std=True)
    np.testing.assert_allclose(mean, [4, 1, 0], atol=0.3)
    assert std.max() < 1


def test_a_target_in_text_is_read_as_a_column_is():
    y = Y.round(2)
    written, expected = [str(v).replace(".", ",") for v in y], quick().fit(X, y)
    model = quick().fit(X, pd.Series(written))
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))
    assert model.score(X, written) == expected.score(X, y)
    with pytest.raises(ValueError, match=r"^y: .*'many'"):
        quick().fit(X, ["many", *written[1:]])
