"""Threshold rules among irrelevant columns."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.ensemble import HistGradientBoostingRegressor

from nn_xp.backend import to_numpy
from nn_xp.sklearn import MLPClassifier, MLPRegressor, load, save

QUICK = {"hidden_layer_sizes": (8,), "n_networks": 1, "max_iter": 2, "random_state": 0}
RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(3000, 12)), 0.2 * RNG.normal(size=3000)
RULES = 2.0 * (X[:, 0] > 0.5) + 1.5 * ((X[:, 1] > 0) & (X[:, 2] < 0.3))


def jumps(model):
    encoder = model.encoder_
    column = encoder.jump_column
    return column, encoder.jump_at * encoder.scale[column] + encoder.centre[column]


@pytest.mark.parametrize(
    ("kind", "y"),
    [
        (MLPRegressor, RULES + NOISE),
        (MLPRegressor, 1e-9 * RULES),
        (MLPRegressor, np.stack([NOISE, 1e6 * RULES], axis=1)),
        (MLPClassifier, RULES.astype(str)),
        (MLPClassifier, np.stack([RULES > 1.7, RULES % 2 > 0], axis=1)),
    ],
)
def test_the_thresholds_are_found(kind, y):
    column, at = jumps(kind(**QUICK).fit(1e6 + 100 * X, y))
    assert set(column) == {0, 1, 2}
    np.testing.assert_allclose((at - 1e6) / 100, np.array([0.5, 0, 0.3])[column], atol=0.03)


@pytest.mark.parametrize(
    "y", [0 * NOISE, NOISE, X[:, 0], X[:, 0] * X[:, 1] + NOISE, np.sin(X[:, 0]) + X[:, 1] + NOISE]
)
def test_a_smooth_target_has_no_jumps(y):
    assert not len(jumps(MLPRegressor(**QUICK).fit(X, y))[0])


@pytest.mark.parametrize("slight", [0, 1e-9])
def test_rows_of_next_to_no_weight_make_no_jumps(slight):
    counts = np.arange(len(X)) % 2
    model = MLPRegressor(**QUICK).fit(
        X, np.where(counts, NOISE, RULES), sample_weight=counts + slight
    )
    assert not len(jumps(model)[0])


def test_a_small_table_of_rules_is_fitted_as_well_as_by_boosting():
    y = RULES + NOISE
    ours, boosting = (
        kind(random_state=0).fit(X[:500], y[:500])
        for kind in (MLPRegressor, HistGradientBoostingRegressor)
    )
    assert ours.score(X[500:], y[500:]) > boosting.score(X[500:], y[500:])
    mean, std = ours.predict(X[500:], return_std=True)
    assert 0.9 < np.mean(abs(mean - y[500:]) < 1.96 * std) < 0.98


def test_jumps_are_the_same_on_every_device(on):
    x, y = on(X[:400]), on(RULES[:400])
    model, expected = (MLPRegressor(**QUICK).fit(*d) for d in [(x, y), (on.get(x), on.get(y))])
    assert len(jumps(model)[0])
    np.testing.assert_array_equal(jumps(model), jumps(expected))
    np.testing.assert_allclose(to_numpy(model.predict(x)), expected.predict(X[:400]), atol=1e-3)


def test_jumps_survive_gaps_sparse_input_and_a_file(tmp_path):
    x = np.where(np.arange(len(X))[:, None] % 50, X, np.nan)
    model = MLPRegressor(**QUICK).fit(scipy.sparse.csr_array(x), RULES)
    assert set(jumps(model)[0]) == {0, 1, 2}
    save(tmp_path / "model", model)
    expected = MLPRegressor(**QUICK).fit(x, RULES).predict(x)
    np.testing.assert_allclose(load(tmp_path / "model").predict(x), expected, atol=1e-5)


def test_a_value_midway_across_a_jump_falls_on_one_side_in_both_float_types():
    x = 0.1 * np.tile([1, 2, 3, 4, 6, 7, 8, 9], 50)[:, None]
    model = MLPRegressor(random_state=0).fit(x, x[:, 0] > 0.5)
    around = model.predict([[0.5 - 1e-6], [0.5 + 1e-6]])
    assert len(jumps(model)[0]) == 1
    np.testing.assert_allclose(around, model.predict(np.float32([[0.5]]))[0], atol=1e-4)


@pytest.mark.parametrize("shape", [(60, 5), (300, 1000)])
def test_a_short_or_wide_table_has_jumps_though_it_has_no_bins(shape):
    x = np.random.default_rng(0).normal(size=shape)
    assert jumps(MLPRegressor(**QUICK).fit(x, x[:, 3] > 0.2))[0].tolist() == [3]


@pytest.mark.parametrize("loss", ["absolute_error", "huber", "quantile"])
def test_an_outlier_hides_no_jump(loss):
    y = RULES + NOISE + 1e4 * (np.arange(len(X)) == 0)
    assert set(jumps(MLPRegressor(loss=loss, **QUICK).fit(X, y))[0]) == {0, 1, 2}


def test_a_trend_hides_no_jump():
    y = 2 * (X[:, 0] > 0.5) + 4 * (X[:, 2] + X[:, 3]) + NOISE
    model = MLPRegressor(random_state=0).fit(X, y)
    heights = {}
    for column, at in zip(*jumps(model), strict=True):
        below, above = X.copy(), X.copy()
        below[:, column], above[:, column] = at - 1e-4, at + 1e-4
        heights[column, round(at, 2)] = np.mean(model.predict(above) - model.predict(below))
    assert heights.pop((0, 0.5)) == pytest.approx(2, abs=0.1)
    assert all(abs(height) < 0.1 for height in heights.values())


def test_each_of_many_rules_is_found():
    model = MLPRegressor(**QUICK).fit(X, (X[:, :10] > 0.3).sum(axis=1) + NOISE)
    assert set(jumps(model)[0]) == set(range(10))


@pytest.mark.parametrize("levels", [4, 5, 8])
def test_every_step_of_a_staircase_is_found(levels):
    x = np.random.default_rng(0).uniform(0, levels, size=(3000, 3))
    at = jumps(MLPRegressor(**QUICK).fit(x, np.floor(x[:, 0])))[1]
    assert at == pytest.approx(range(1, levels), abs=0.02)


@pytest.mark.parametrize("rows", [20, 100])
def test_chance_seldom_makes_a_jump_in_a_small_table(rows):
    tables = np.random.default_rng(0).normal(size=(20, rows, 31))
    models = [MLPClassifier(**QUICK).fit(table[:, 1:], table[:, 0] > 0) for table in tables]
    assert sum(len(jumps(model)[0]) for model in models) <= 1
