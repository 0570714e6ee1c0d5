"""Sparse inputs stay sparse through the first layer, and offsets are added to the logits."""

import numpy as np
import pytest
import scipy.sparse
from helpers import differences, peak_bytes, problem
from sklearn.linear_model import LogisticRegression

import nn_xp as nn
from nn_xp.backend import SparseRows, device_of
from nn_xp.sklearn import MLPClassifier, MLPRegressor, load, save

SEED = 0
QUICK = {"hidden_layer_sizes": (8,), "max_iter": 2, "random_state": 0}


@pytest.mark.parametrize("members", [None, 3])
@pytest.mark.parametrize("width", [5, 24])
@pytest.mark.libraries("numpy", "cupy")
def test_sparse_rows_train_as_dense_ones_do(on, members, width):
    net, _, x, y, weights = problem(sizes=(150, width, 2), rows=40)
    x[np.abs(x) < 1.5], x[3] = 0, 0
    params, dense = on(net.init(0, members=members)), on(x)
    rows = SparseRows.of(scipy.sparse.csr_array(x), device_of(dense).at(on.precision))
    picks = np.random.default_rng(0).integers(40, size=(members, 30) if members else 30)
    found, expected = (
        nn.Objective(net, each, on(y), l2=0.1, sample_weight=on(weights)).subset(picks)
        for each in (rows, dense)
    )
    on.assert_close(found.gradient(params), on.get(expected.gradient(params)))
    found, expected = (
        nn.train(each, params, nn.SGD(0.05), epochs=2, batch_size=8, validation=each)
        for each in (found, expected)
    )
    assert found.engine == expected.engine
    on.assert_close(found.params, on.get(expected.params))


def test_threads_share_the_rows_of_a_sparse_gradient():
    x = scipy.sparse.random_array((64, 40_000), density=0.002, format="csr", rng=0)
    net, y = nn.MLP((40_000, 20, 1)), np.arange(64) / 64
    found, expected = (
        nn.train(nn.Objective(net, each, y), net.init(0), nn.SGD(0.1), epochs=3).params
        for each in (SparseRows.of(x, device_of(y)), x.toarray())
    )
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.libraries("numpy", "cupy")
def test_an_offset_of_the_logits_is_a_shift_of_the_targets(on):
    net, _, x, y, _ = problem()
    offsets, params = np.random.default_rng(1).normal(size=(2, *y.shape)), net.init(0, members=2)
    picks = np.array([np.arange(9), np.arange(3, 12)])
    objective = nn.Objective(net, on(x), on(y))
    objective.data.offsets = on(offsets)
    settings = {"optimizer": nn.SGD(0.1), "epochs": 2, "batch_size": 4, "shuffle": False}
    found = nn.train(objective.subset(picks), on(params), **settings).params
    for member in range(2):
        shifted = nn.Objective(net, x, y - offsets[member]).subset(picks[member])
        on.assert_close(found[member], nn.train(shifted, params[member], **settings).params)
        own = objective.subset(picks).member(member).gradient(on(params[member]))
        on.assert_close(own, differences(shifted.value, params[member]), float64=1e-7)


def documents(rows, columns, length=30):
    """Counts of words of which a few are common, and a label that is linear in them."""
    rng = np.random.default_rng(SEED)
    shares = 1 / np.arange(10, columns + 10)
    words = rng.choice(columns, (rows, length), p=shares / shares.sum())
    places = np.repeat(np.arange(rows), length), words.ravel()
    x = scipy.sparse.csr_array((np.ones(words.size), places), (rows, columns))
    score = x @ rng.normal(size=columns)
    return x, score + rng.normal(size=rows) > np.median(score)


def test_wide_sparse_input_is_fitted_about_as_well_as_by_logistic_regression():
    x, y = documents(8000, 3000)
    ours, theirs = (
        model.fit(x[:4000], y[:4000]).score(x[4000:], y[4000:])
        for model in (MLPClassifier(random_state=0), LogisticRegression())
    )
    assert ours > theirs - 0.03


def test_memory_grows_with_the_entries_and_not_with_the_columns():
    x, y = documents(5000, 100_000)
    model = MLPClassifier(**QUICK)
    assert peak_bytes(lambda: model.fit(x, y)) < 120e6
    assert peak_bytes(lambda: model.predict(x)) < 30e6


@pytest.mark.parametrize(
    "settings", [{}, {"solver": "lbfgs"}, {"solver": "lm"}, {"encoding": None}]
)
def test_a_sparse_model_takes_any_form_of_its_rows(settings, tmp_path):
    x, y = documents(300, 300, length=5)
    year = np.random.default_rng(0).integers(1990, 2020, (300, 1)) * ("encoding" not in settings)
    x = scipy.sparse.hstack([x, year], format="csr")
    model = MLPRegressor(**QUICK | {"hidden_layer_sizes": (2,)}, **settings).fit(x, 1.0 * y)
    assert model.encoder_.sparse.is_dense.sum() == ("encoding" not in settings)
    save(tmp_path / "model", model)
    expected = model.predict(x, return_std=True)
    for same in x.toarray(), x.tocoo(), scipy.sparse.csc_matrix(x):
        np.testing.assert_allclose(
            load(tmp_path / "model").predict(same, True), expected, atol=1e-5
        )


def test_a_column_that_was_always_empty_sways_nothing():
    x, y = documents(300, 2000, length=5)
    model, row = MLPClassifier(**QUICK).fit(x, y), x[[0]].toarray()
    filled = np.where(x.sum(axis=0) == 0, 50, row)
    np.testing.assert_array_equal(model.predict_proba(filled), model.predict_proba(row))


def test_sparse_input_trains_on_the_named_gpu(gpu):
    x, y = documents(200, 400, length=5)
    found, expected = (MLPClassifier(**QUICK, device=each).fit(x, y) for each in (gpu, None))
    assert found.result_.engine == f"a CUDA graph on {gpu}"
    on_gpu = found.predict_proba(nn.to_device(x.toarray(), gpu)).get()
    np.testing.assert_allclose(on_gpu, expected.predict_proba(x), atol=1e-3)


def test_memory_follows_the_columns_that_are_used(tmp_path):
    x = scipy.sparse.random_array((500, 2**20), density=10 / 2**20, format="csr", rng=0)
    model = MLPClassifier(random_state=0)
    assert peak_bytes(lambda: model.fit(x, np.arange(500) % 2).predict(x)) < 150e6
    assert model.net_.n_inputs <= x.nnz + 1
    save(tmp_path / "model", model)
    np.testing.assert_array_equal(load(tmp_path / "model").predict_proba(x), model.predict_proba(x))
