"""Numbers that follow each other closely are also read by what tells them apart."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from nn_xp.backend import to_numpy
from nn_xp.sklearn import MLPRegressor, to_onnx
from nn_xp.tabular.recipes import RECIPES

QUICK = {"max_iter": 3, "n_networks": 2, "hidden_layer_sizes": (12,), "random_state": 0}


def accounts(seed, rows=1200, missing=0.0):
    """Revenue, cost and noise. The target follows the margin, which is a thirtieth of either."""
    rng = np.random.default_rng(seed)
    revenue, margin, noise = rng.normal(size=(3, rows)) * [[30], [1], [1]]
    x = np.c_[100 + revenue, 100 + revenue - margin, noise]
    x[rng.random(x.shape) < missing] = np.nan
    return x, rng.normal(np.sin(2 * margin), 0.1)


def test_a_margin_is_learnt_from_revenue_and_cost(monkeypatch):
    (x, y), (new_x, new_y) = accounts(0), accounts(1)
    error = np.std(MLPRegressor(random_state=0).fit(x, y).predict(new_x) - new_y)
    monkeypatch.setitem(RECIPES, "adam", replace(RECIPES["adam"], differences=False))
    without = np.std(MLPRegressor(random_state=0).fit(x, y).predict(new_x) - new_y)
    assert error < min(0.2, without / 2)


def test_the_margin_is_still_read_where_both_leave_their_ranges():
    (x, y), (new_x, new_y) = accounts(2), accounts(3)
    model = MLPRegressor(random_state=0).fit(x, y)
    assert model.score(new_x + np.array([120, 120, 0]), new_y) > 0.6


def test_intervals_widen_where_the_margin_alone_leaves_its_range():
    model = MLPRegressor(random_state=0).fit(*accounts(9))
    usual, unseen = model.predict([[100, 100, 0], [100, 90, 0]], return_std=True)[1]
    assert unseen > max(5 * usual, 0.7)


def test_slopes_follow_the_margin():
    x, y = accounts(10, 3000)
    slopes = MLPRegressor(random_state=0).fit(x, y).jacobian(x[:300])
    truth = 2 * np.cos(2 * (x[:300, :1] - x[:300, 1:2])) * [1, -1]
    assert np.std(slopes[:, :2] - truth) < 0.3 * truth.std()


def test_differences_that_tell_nothing_are_mostly_left_out():
    rng = np.random.default_rng(11)
    x = rng.normal(size=(300, 1)) + rng.normal(0, 0.3, (300, 30))
    model = MLPRegressor(**QUICK).fit(x, rng.normal(np.tanh(2 * x.mean(axis=1))))
    differences = model.predictor_.encoding.differences
    assert differences is None or len(differences.first) < 4


def test_units_the_order_of_rows_and_wild_cells_do_not_change_the_pairs():
    x, y = accounts(4)
    wild = np.where(np.arange(x.size).reshape(x.shape) == 0, 1e7, x)
    tables = (x, y), (x * [1e-3, 7, 1] + [5, 1e6, 0], y), (x[::-1], y[::-1]), (wild, y)
    usual, *others = (MLPRegressor(**QUICK).fit(*e).predictor_.encoding.differences for e in tables)
    for other in others:
        assert (other.first.tolist(), other.second.tolist()) == ([0], [1])
        assert_allclose(other.slope, usual.slope, rtol=0.01)


def test_copies_independent_columns_and_those_never_seen_together_have_none():
    x, y = accounts(5)
    apart = np.where((np.arange(len(x)) % 2 == 0)[:, None] == [True, False, True], x, np.nan)
    for table in x[:, [0, 0, 2]], x[:, 1:], apart:
        assert MLPRegressor(**QUICK).fit(table, y).predictor_.encoding.differences is None


@pytest.mark.libraries("numpy", "cupy")
def test_exact_slopes_are_those_of_the_predictions(on):
    x, y = accounts(6, missing=0.1)
    model = MLPRegressor(**QUICK).fit(on(x), on(y)).predictor_
    assert model.encoding.differences
    result = replace(model.result, params=model.result.params.astype(float))
    model = replace(model, encoding=replace(model.encoding, window=0.0), result=result)
    rows = accounts(7, 20, missing=0.1)[0]
    steps = [model.predict(rows + h) - model.predict(rows - h) for h in 1e-7 * np.eye(3)]
    expected = np.where(np.isnan(rows), np.nan, np.transpose(steps) / 2e-7)
    assert_allclose(to_numpy(model.jacobian(on(rows))), expected, atol=on.tol(1e-6, 1e-3))


def test_a_pickle_and_onnx_have_them():
    import onnxruntime

    x, y = accounts(8, missing=0.1)
    model = MLPRegressor(**QUICK).fit(x, y)
    assert model.predictor_.encoding.differences
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(x), model.predict(x))
    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
    assert_allclose(session.run(["mean"], model.onnx_inputs(x))[0], model.predict(x), atol=1e-5)
