"""Shapley values add up, agree with exact ones, and need no training row."""

import math
import pickle
import sys
from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import EXPECTS_IDENTIFIERS, STORED, mixed_table
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_selection import SelectFromModel

import nn_xp as nn
from nn_xp.backend import to_numpy
from nn_xp.sklearn import MLPClassifier, MLPRegressor, load, save
from nn_xp.tabular.explanations import explainer

SEED = 0
QUICK = {"hidden_layer_sizes": (16,), "n_networks": 3, "max_iter": 8, "random_state": SEED}
pytestmark = pytest.mark.filterwarnings(EXPECTS_IDENTIFIERS)


@cache
def interacting():
    """A default fit on ten columns, of which the last four are noise."""
    rng = np.random.default_rng(SEED)
    a, b, c, d, e, f, *_ = (x := rng.normal(size=(2100, 10))).T
    y = rng.normal(2 * a + np.sin(2 * b) + c * d + e * f * (a > 0), 0.3)
    return MLPRegressor(random_state=SEED).fit(x[100:], y[100:]), x[100:], x[:100]


@cache
def messy():
    x, y = mixed_table(600, SEED)
    words = np.random.default_rng(SEED).choice(["red", "fast", "old", "cheap", "big"], (600, 4))
    x["note"] = [" ".join([*own, f"w{i % 200}"]) for i, own in enumerate(words)]
    x["tags"] = [list(own[:2]) for own in words]
    x.loc[::9, "size"], x.loc[5::7, "shop"] = np.inf, None
    return x, y + 2 * (words == "cheap").any(axis=1)


def answers(model, x):
    return to_numpy(getattr(model, "predict_proba", model.predict)(x))


def assert_adds_up(model, x, tol=1e-9):
    found, expected = model.explain(x), answers(model, x)
    assert found.values.shape == (len(expected), model.n_features_in_, *expected.shape[1:])
    assert_allclose(found.base_values + found.values.sum(axis=1), expected, tol, tol)
    return found


def exact(model, row, background):
    """By all the subsets of the columns."""
    width = len(row)
    subsets = np.arange(2**width)[:, None] >> np.arange(width) & 1
    mixed = np.where(subsets[:, None], row, background).reshape(-1, width)
    worth = answers(model, mixed).reshape(2**width, len(background), -1).mean(axis=1)
    weights = np.array([1 / (width * math.comb(width - 1, size)) for size in range(width)])
    lacking = [np.flatnonzero(subsets[:, i] == 0) for i in range(width)]
    gains = [worth[own + 2**i] - worth[own] for i, own in enumerate(lacking)]
    return np.array(
        [weights[subsets[own].sum(1)] @ g for own, g in zip(lacking, gains, strict=True)]
    )


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_they_are_close_to_exact_enumeration():
    model, x, new = interacting()
    expected = np.stack([exact(model, row, x[:24])[:, 0] for row in new[:6]])
    found = model.explain(new[:6], background=x[:24])
    assert distance(found.values, expected) < 0.05
    assert_allclose(found.base_values, model.predict(x[:24]).mean())


def test_probabilities_are_close_to_exact_enumeration():
    _, x, new = interacting()
    model = MLPClassifier(**QUICK).fit(x[:, :5], np.digitize(x[:, 0] + x[:, 1] * x[:, 2], [-1, 1]))
    expected = np.stack([exact(model, row, x[:7, :5]) for row in new[:6, :5]])
    assert distance(model.explain(new[:6, :5], x[:7, :5]).values, expected) < 0.05


def test_the_made_up_background_is_like_the_training_table():
    model, x, new = interacting()
    found, expected = model.explain(new[:30]), model.explain(new[:30], background=x)
    assert distance(found.values, expected.values) < 0.07
    assert abs(found.base_values - expected.base_values).max() < 0.05 * model.predict(x).std()


@pytest.mark.parametrize("estimator", [MLPRegressor, MLPClassifier])
def test_the_base_value_is_the_mean_prediction_where_columns_pair_closely(estimator, tmp_path):
    """The made-up rows lack this curve, so their own mean prediction is far off."""
    rng = np.random.default_rng(SEED)
    a, gap = rng.normal(size=1000), rng.normal(0, 0.3, 1000)
    x = np.c_[a, a**2 + gap]
    model = estimator(random_state=SEED).fit(x, (abs(gap) > 0.5).astype(int))
    found = assert_adds_up(model, x[:2], 1e-6).base_values
    assert_allclose(found[0], answers(model, x).mean(axis=0), 0, 0.01)
    save(tmp_path / "model", model)
    assert_array_equal(nn.load_predictor(tmp_path / "model").explain(x[:2]).base_values, found)


def test_further_training_moves_the_base_value():
    _, x, _ = interacting()
    model = MLPRegressor(**QUICK, learning_rate_init=0.05).fit(x, x[:, 0])
    model.partial_fit(x, x[:, 0] + 5)
    assert_allclose(model.explain(x[:1]).base_values, model.predict(x).mean(), 0.1)


def test_a_row_that_is_like_all_the_made_up_ones_adds_up():
    x = np.c_[np.arange(20_000) < 3].astype(float)
    model = MLPRegressor(**QUICK).fit(x, 100 * x[:, 0])
    assert not assert_adds_up(model, x[[0, -1]], 1e-6).values[1].any()


def test_another_seed_keeps_the_top_four_reasons():
    model, _, new = interacting()
    # With 100 rows, the share's standard error would be its whole margin.
    rows = np.r_[new, np.random.default_rng([SEED, 1]).normal(size=(300, 10))]
    values = np.array([model.explain(rows, random_state=seed).values for seed in range(5)])
    tops = np.sort(np.argsort(-abs(values))[..., :4])
    assert (values[0] != values[1]).any()
    assert np.mean([(a == b).all(axis=1) for a, b in combinations(tops, 2)]) >= 0.9


def test_they_are_the_same_at_each_call_and_in_any_company():
    model, _, new = interacting()
    first = model.explain(new[:5]).values
    for _ in range(10):  # Small calls of `predict` are compiled once they recur.
        assert_allclose(model.explain(new[:5]).values, first, 0, 1e-7)
    assert_allclose(model.explain(new[3:60]).values[0], first[3], 0, 1e-5)


def test_a_column_that_is_as_in_the_background_gets_nothing():
    model, _, new = interacting()
    row = np.where(np.arange(10) == 2, 1.5, new[:1])
    (values,) = model.explain(row, background=new[:1]).values
    assert_allclose(values, np.eye(10)[2] * (model.predict(row) - model.predict(new[:1])))
    assert not model.explain(row, background=row).values.any()


@pytest.mark.parametrize(
    ("model", "targets"),
    [
        (MLPRegressor(**QUICK), lambda y: y),
        (MLPRegressor(**QUICK, loss="poisson"), lambda y: np.c_[abs(y), y**2]),
        (MLPClassifier(**QUICK), lambda y: np.where(y > 1, "yes", "no")),
        (MLPClassifier(**QUICK), lambda y: np.digitize(y, [0, 2])),
        (MLPClassifier(**QUICK), lambda y: np.c_[y > 0, y > 2]),
    ],
)
def test_they_add_up_by_the_users_own_columns(model, targets, tmp_path):
    x, y = messy()
    found = assert_adds_up(model.fit(x, targets(y)), new := x[:4].assign(shop="new"))
    assert found.feature_names == list(x)
    assert found.data[1].tolist()[:4] == new.iloc[1].tolist()[:4]
    assert found.data[1, 5] == str(new["day"][1].date())
    assert not found.values[:, x.columns.get_loc("id")].any()
    assert found.values[:, x.columns.get_loc("note")].any()

    save(tmp_path / "model", model)
    predictor = nn.load_predictor(tmp_path / "model")
    shuffled = predictor.explain(new[list(x)[::-1]])
    assert_allclose(shuffled.values, found.values, 0, 1e-7)
    assert shuffled.data[1, 0] == found.data[1, 0]
    assert_allclose(predictor.feature_importances_, model.feature_importances_)


def test_they_add_up_for_groups_solvers_and_further_training():
    _, x, _ = interacting()
    x, y, group = x[:300, :3].copy(), x[:300, 0] + x[:300, 3].repeat(10)[:300], np.arange(300) // 10
    x[:, 2] = group
    model = MLPRegressor(**QUICK).fit(x, y, groups=group)
    assert model.predictor_.known_groups
    assert_adds_up(model, np.r_[x[:2], x[:2] + 0.5])
    assert_adds_up(model.partial_fit(x, -y), x[:3])
    assert_adds_up(MLPRegressor(solver="bayesian", max_iter=5).fit(x[:40], y[:40]), x[:3])
    assert_adds_up(MLPRegressor(**QUICK).partial_fit(x[:1, :1], y[:1]), x[:3, :1])


def test_a_warm_start_explains_its_new_levels():
    x = pd.DataFrame({"city": ["a", "b"] * 50 + ["c"] * 50, "size": np.arange(150) % 7})
    y = 5.0 * (x["city"] == "c")
    model = (
        MLPRegressor(**QUICK, warm_start=True).fit(x[:100], y[:100] + x["size"][:100] / 9).fit(x, y)
    )
    found = assert_adds_up(model, x[-1:])
    assert_allclose(found.base_values, model.predict(x).mean(), 0.1)


def test_they_add_up_on_each_device(on):
    _, x, _ = interacting()
    model = MLPRegressor(**QUICK).fit(on(x[:100, :3]), x[:100, 0])
    assert_adds_up(model, on(x[:2, :3]), 1e-5)


def test_a_wide_sparse_matrix():
    x = scipy.sparse.random_array((800, 5000), density=0.002, format="lil", rng=SEED)
    x[::4, 4000] = 1
    x, y = x.tocsr(), 3.0 * (np.arange(800) % 4 == 0)
    model = MLPRegressor(random_state=SEED).fit(x, y)
    found = assert_adds_up(model, x[:2], 1e-6)
    assert abs(found.values).argmax(axis=1).tolist() == [4000, 4000]
    assert_allclose(model.explain(x[:2].toarray()).values, found.values, 0, 1e-5)
    assert model.feature_importances_.argmax() == 4000


def test_a_table_that_is_too_wide_is_refused():
    x = np.random.default_rng(0).normal(size=(6, 4097))
    model = MLPRegressor((2,), max_iter=1, n_networks=1, encoding=None).fit(x, x[:, 0])
    assert not hasattr(model, "feature_importances_")
    assert "importance" not in model.report_.columns[0]
    for background in None, x:
        with pytest.raises(ValueError, match="4,096"):
            model.explain(x, background)


def test_a_model_of_an_earlier_release_takes_a_background():
    model = load(STORED / "version_2" / "surrogate.safetensors")
    rows = [{"size": 1, "city": "Oslo"}, {"size": 2, "city": "Rome"}]
    with pytest.raises(ValueError, match="background: expected some typical rows"):
        model.explain(rows)
    found = model.explain(rows, rows)
    assert_allclose(found.base_values + found.values.sum(axis=1), model.predict(rows))


@pytest.mark.parametrize("rows", [7, 60, 3000])
def test_the_background_holds_no_training_row_nor_a_rare_number(rows):
    x = np.random.default_rng(SEED).lognormal(size=(rows, 3))
    background = MLPRegressor(**QUICK).fit(x, x[:, 0]).predictor_.background
    assert not np.isin(background.numbers, x).any()


def test_the_backgrounds_cells_come_from_different_rows():
    x = np.random.default_rng(SEED).integers(10, size=(300, 12))
    model = MLPRegressor(**QUICK).fit(x, x[:, 0])
    made_up = pickle.loads(pickle.dumps(model)).predictor_.background.numbers
    assert (made_up[:, None] == x).sum(axis=2).max() < 10
    assert_allclose(made_up.mean(axis=0), x.mean(axis=0), 0.02)


def test_importances_are_shares_of_the_mean_absolute_values():
    model, _, new = interacting()
    found, sizes = model.feature_importances_, abs(model.explain(new).values).mean(axis=0)
    assert found.sum() == pytest.approx(1)
    assert_allclose(found, sizes / sizes.sum(), 0, 0.06)
    chosen = SelectFromModel(model, threshold=-np.inf, max_features=6, prefit=True)
    assert_array_equal(chosen.get_support(indices=True), range(6))


@pytest.mark.filterwarnings("ignore")  # Those of shap itself.
def test_shaps_plots_take_them():
    import shap
    from matplotlib import pyplot

    x, y = messy()
    of_values = MLPRegressor(**QUICK).fit(x, y).explain(x[1:9])
    of_classes = MLPClassifier(**QUICK).fit(x, np.where(y > 1, "yes", "no")).explain(x[1:9])
    for found in of_values, of_classes[..., 1]:
        assert "city" in " ".join(
            t.get_text() for t in shap.plots.waterfall(found[0], 20, False).get_yticklabels()
        )
        shap.plots.beeswarm(found, show=False)
        shap.plots.bar(found, show=False)
        shap.plots.bar(found[0], show=False)
        for name in "code", "day", "shop", "wait", "tags":
            shap.plots.scatter(found[:, name], color=found[:, "size"], show=False)
        pyplot.close("all")


def test_they_need_no_shap(monkeypatch):
    monkeypatch.setitem(sys.modules, "shap", None)
    monkeypatch.setattr(explainer, "_explanation_class", explainer._explanation_class.__wrapped__)
    model, _, new = interacting()
    assert assert_adds_up(model, new[:2]).feature_names[:2] == ["x0", "x1"]
