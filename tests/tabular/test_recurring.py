"""A row that comes again is predicted from its earlier targets too, where those are evidence."""

import pickle

import numpy as np
import pytest

from nn_xp.sklearn import MLPClassifier, MLPRegressor, to_onnx


def visits(seed, rows=1500):
    """Rows drawn from 500 kinds, each with a level that its columns do not explain."""
    rng = np.random.default_rng(seed)
    x, level = rng.normal(size=(500, 4)), rng.normal(size=500)
    kinds = rng.integers(500, size=rows)
    return x[kinds], x[kinds, 0] + level[kinds], rng


def observed(seed, classes=0):
    """The same with a few targets that differ, which show that the rows are no mere copies."""
    x, y, rng = visits(seed)
    y = np.digitize(y, np.linspace(-1, 1, classes - 1) + (classes == 2)) if classes else y.round()
    y[::45] = (y[::45] + 1) % classes if classes else y[::45] + 1
    return x, y, rng


@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifier_knows_rows_that_recur_and_doubts_new_ones(classes):
    x, y, rng = observed(0, classes)
    model = MLPClassifier(random_state=0).fit(x[:1000], y[:1000])
    is_known = np.isin(x[1000:, 0], x[:1000, 0])
    assert model.score(x[1000:][is_known], y[1000:][is_known]) > 0.92
    assert model.predict_proba(rng.normal(size=(1000, 4))).max(axis=1).mean() < 0.85


def test_a_regressor_keeps_its_effects_in_a_pickle_and_for_any_batch():
    x, y, rng = observed(1)
    model = MLPRegressor(random_state=0).fit(x, y)
    assert np.std(model.predict(x) - y) < 0.2
    mixed = np.concat([rng.normal(size=(3, 4)), x[:3]])
    together = model.predict(mixed)
    np.testing.assert_allclose([model.predict(row[None])[0] for row in mixed], together, atol=1e-5)
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(model)).predict(mixed), together, atol=1e-5
    )
    assert model.partial_fit(x, y).predictor_.recurring is None


def test_onnx_has_the_effects():
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("ndonnx")
    x, y, rng = observed(2)
    model = MLPRegressor(random_state=0).fit(x, y)
    assert model.predictor_.recurring
    mixed = np.concat([rng.normal(size=(20, 4)), x[:20]])
    session = runtime.InferenceSession(to_onnx(model).SerializeToString())
    (mean,) = session.run(["mean"], model.onnx_inputs(mixed))
    np.testing.assert_allclose(mean, model.predict(mixed), atol=1e-5)


def test_no_rows_are_kept_where_their_copies_say_nothing():
    x, _, rng = visits(3)
    assert MLPRegressor(random_state=0).fit(x, rng.normal(x[:, 0])).predictor_.recurring is None


def test_no_rows_are_kept_where_none_recur_or_the_target_is_no_mean():
    x, y, _ = observed(4)
    distinct = np.unique(x[:, 0], return_index=True)[1]
    assert MLPRegressor(random_state=0).fit(x[distinct], y[distinct]).predictor_.recurring is None
    high = MLPRegressor(loss="quantile", quantile=0.9, random_state=0).fit(x, y)
    assert high.predictor_.recurring is None


@pytest.mark.parametrize("kind", [MLPRegressor, MLPClassifier])
def test_exact_copies_of_records_leave_no_row_in_the_model(kind):
    x, y, _ = visits(5)
    model = kind(random_state=0).fit(x, y if kind is MLPRegressor else y > 0)
    assert model.predictor_.recurring is None


def test_copies_from_a_join_do_not_pass_for_rows_that_are_equal_by_chance():
    rng = np.random.default_rng(6)
    x = rng.integers(4, size=(4000, 6))
    y = rng.normal(truth := x[:, 0] + x[:, 1] * x[:, 2] / 3)
    joined = np.arange(2000).repeat(rng.integers(1, 4, 2000))
    model = MLPRegressor(random_state=0).fit(x[joined], y[joined])
    mean, std = model.predict(x[2000:], return_std=True)
    assert model.predictor_.recurring is None
    assert np.std(mean - truth[2000:]) < 0.3
    assert np.mean(abs(mean - y[2000:]) < 1.96 * std) > 0.92
