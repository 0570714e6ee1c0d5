"""`solver="bayesian"` at its defaults."""

import pickle
import runpy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

import nn_xp as nn
from nn_xp.sklearn import MLPClassifier, MLPRegressor, load, save
from nn_xp.tabular.recipes.full_batch import without_failures

SEED = 0
FUNCTIONS = runpy.run_path(str(ROOT / "benchmarks" / "surrogate_functions.py"))


def surrogate(**settings):
    return MLPRegressor(solver="bayesian", random_state=SEED, **settings)


def scores(name, inputs, rows, noise, seed=0):
    """The error and the noise found, both over the function's deviation, and the coverage."""
    rng, function = np.random.default_rng([SEED, seed]), FUNCTIONS[name]
    x, fresh = rng.random((rows, inputs)), rng.random((2000, inputs))
    truth = function(fresh)
    model = surrogate().fit(x, rng.normal(function(x), noise * truth.std()))
    mean, std = model.predict(fresh, return_std=True)
    covered = np.abs(rng.normal(truth, noise * truth.std()) - mean) < 1.96 * std
    return np.std(mean - truth) / truth.std(), model.noise_ / truth.std(), covered.mean()


def test_noisy_runs_are_not_interpolated():
    error, noise, coverage = np.mean(
        [scores("borehole", 8, 100, 0.05, s) for s in range(8)], axis=0
    )
    assert error < 0.055
    assert noise == pytest.approx(0.05, rel=0.25)
    assert coverage > 0.9


def test_exact_runs_get_honest_intervals():
    error, _, coverage = scores("wing", 10, 300, 0)
    assert error < 0.004
    assert coverage > 0.85


def test_a_dozen_runs_of_eight_inputs_do_not_give_false_confidence():
    assert np.mean([scores("borehole", 8, 12, 0.05, s)[2] for s in range(10)]) > 0.8


def test_a_few_dozen_exact_rows_are_not_taken_for_noise():
    net, solver = nn.MLP((5, 12, 1), "tanh"), nn.LevenbergMarquardt(bayesian=True)
    shortfalls = []
    for x in np.random.default_rng(SEED).random((16, 40, 5)):
        usual, from_low_noise = (
            nn.minimize(nn.Objective(net, x, FUNCTIONS["friedman"](x), l2=l2), net.init(0), solver)
            for l2 in (0, 0.01)
        )
        shortfalls.append(from_low_noise.posterior.log_evidence - usual.posterior.log_evidence)
    assert np.mean(np.maximum(shortfalls, 0)) < 1


def test_a_fast_wave_is_seldom_taken_for_noise():
    rng, net = np.random.default_rng(SEED), nn.MLP((1, 16, 1), "tanh")
    solver, noises = nn.LevenbergMarquardt(bayesian=True), []
    for seed, x in enumerate(rng.random((40, 36, 1))):
        objective = nn.Objective(net, x, rng.normal(np.sin(20 * x) + 2 * x, 0.02))
        noises.append(nn.minimize(objective, net.init(seed), solver).posterior.noise)
    assert np.mean(np.array(noises) > 0.1) <= 0.2


def test_an_opening_that_guessed_far_too_much_noise_is_dropped():
    x = np.random.default_rng(SEED).uniform(-1, 1, (120, 2))
    net, solver = nn.MLP((2, 6, 6, 1), ["sin", "silu"]), nn.LevenbergMarquardt(bayesian=True)
    usual, from_low_noise = (
        nn.minimize(nn.Objective(net, x, x @ [1, 2], l2=l2), net.init(SEED), solver, max_steps=1)
        for l2 in (0, 0.01)
    )
    np.testing.assert_array_equal(usual.params, from_low_noise.params)


@pytest.mark.parametrize("gaps_in_fit", [0, 2])
@pytest.mark.parametrize("solver", ["bayesian", "adam"])
def test_a_gap_or_a_new_level_widens_the_interval(solver, gaps_in_fit):
    rng = np.random.default_rng(SEED)
    X = pd.DataFrame({"x": rng.uniform(-2, 2, 1300), "idle": rng.normal(size=1300)})
    X["kind"] = rng.choice(["a", "b", "c"], 1300)
    y = rng.normal(X["x"] + 2 * (X["kind"] == "a"), 0.1)
    for first, name in enumerate(["x", "kind"]):
        X.loc[first : 2 * gaps_in_fit - 1 : 2, name] = None
    model = MLPRegressor(hidden_layer_sizes=(8, 8), solver=solver, random_state=SEED)
    model, X, y = pickle.loads(pickle.dumps(model.fit(X[:300], y[:300]))), X[300:], y[300:]
    usual = np.median(model.predict(X, return_std=True)[1])
    assert usual < 0.3
    assert np.median(model.predict(X.assign(idle=np.nan), return_std=True)[1]) < 0.4
    half_new = X["kind"].where(X.index % 2 == 0, "d")
    for fresh in X.assign(x=np.nan), X.assign(kind=None), X.assign(kind=half_new):
        mean, std = model.predict(fresh, return_std=True)
        low, high = model.predict_quantiles(fresh, [0.025, 0.975]).T
        assert np.mean(np.abs(mean - y) < 1.96 * std) > 0.85
        assert np.median(std) < 2.5 * np.sqrt(np.mean((mean - y) ** 2))
        assert np.median((high - low)[1::2]) > 2


def test_one_gap_among_exact_rows_does_not_blow_up_the_interval():
    rng = np.random.default_rng(SEED)
    x = np.c_[rng.random(300), rng.integers(0, 3, 300)]
    y, x[0, 0] = x.sum(axis=1), np.nan
    model = MLPRegressor(categorical_features=[1], random_state=SEED).fit(x, y)
    std = model.predict([[np.nan, 1], [0.5, np.nan]], return_std=True)[1]
    assert 0.2 < std.min() < std.max() < 3 * y.std()


def test_a_gap_that_means_something_keeps_a_narrow_interval():
    rng = np.random.default_rng(SEED)
    X = pd.DataFrame({"x": rng.random(600), "coating": rng.choice(["wax", None], 600)})
    y = rng.normal(X["x"] + X["coating"].isna(), 0.1)
    model = surrogate(hidden_layer_sizes=(4, 4)).fit(X, y)
    assert model.predict(X, return_std=True)[1].max() < 0.16
    assert model.predict({"x": 0.5, "coating": "oil"}, return_std=True)[1] > 0.4


@pytest.mark.parametrize("solver", ["bayesian", "adam"])
@pytest.mark.parametrize(("rows", "digits"), [(8, 9), (60, 9), (60, 1)])
def test_failed_runs_among_the_targets_are_named(solver, rows, digits):
    x = np.random.default_rng(SEED).random((rows, 2))
    y, model = np.c_[x[:, 0], x.sum(axis=1).round(digits)], MLPRegressor(solver=solver, max_iter=1)
    y[[3, 7], 1] = -9999
    with pytest.warns(UserWarning, match="column 1: 2 .*-9999 in row 3, -9999 in row 7") as caught:
        model.fit(x, y, sample_weight=np.arange(rows) > 0)
    assert caught[0].filename == __file__
    model.fit(x, y, sample_weight=y[:, 1] > -9999)


def test_a_narrow_peak_is_found():
    assert np.median([scores("gramacy", 2, 200, 0, seed)[0] for seed in range(3)]) < 0.025


@pytest.fixture(scope="module")
def two_outputs():
    rng = np.random.default_rng(SEED)
    X = pd.DataFrame({"idle": rng.normal(size=200), "x": rng.uniform(300, 700, 200)})
    X["shift"] = rng.choice(["day", "night"], 200)
    truth = np.c_[np.sin(X["x"] / 100), 1e5 + np.cos(X["x"] / 100) + (X["shift"] == "day")]
    return X, truth, surrogate(hidden_layer_sizes=(6, 6)).fit(X, rng.normal(truth, [0.01, 0.2]))


def test_each_output_has_its_noise_and_each_column_its_relevance(two_outputs):
    X, _, model = two_outputs
    np.testing.assert_allclose(model.noise_, [0.01, 0.2], rtol=0.2)
    np.testing.assert_allclose(model.predict(X, True)[1].mean(axis=0), [0.01, 0.2], rtol=0.25)
    idle, x, shift = model.relevance_
    assert idle < 0.02 < 0.15 < shift < x


def test_the_function_s_band_leaves_out_the_noise(two_outputs):
    X, truth, model = two_outputs
    (mean, whole), (_, band) = (model.predict(X, True, noise) for noise in (True, False))
    np.testing.assert_allclose(whole**2, band**2 + model.noise_**2)
    assert np.mean(np.abs(mean - truth) < 3 * band) > 0.9
    assert (np.median(band, axis=0) < 0.4 * model.noise_).all()
    upper = model.predict_quantiles(X, [0.975], noise=False)[..., 0]
    np.testing.assert_allclose(upper - mean, 1.96 * band, rtol=1e-3)


def test_all_of_that_is_stored(two_outputs, tmp_path):
    X, _, model = two_outputs
    save(tmp_path / "model", model)
    for other in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_equal(other.predict(X, True, False), model.predict(X, True, False))
        np.testing.assert_equal((other.noise_, other.relevance_), (model.noise_, model.relevance_))


def test_other_solvers_refuse_what_only_a_posterior_knows(two_outputs):
    X, truth, _ = two_outputs
    model = MLPRegressor(max_iter=2).fit(X, truth)
    with pytest.raises(ValueError, match=r"^noise: .* solver='bayesian'"):
        model.predict(X, return_std=True, noise=False)
    for name in "noise_", "relevance_":
        with pytest.raises(AttributeError, match=f"{name} needs .* solver='bayesian'"):
            getattr(model, name)


def test_copies_of_rows_are_not_taken_for_exact_data():
    rng = np.random.default_rng(SEED)
    x = rng.uniform(-1, 1, (30, 2))
    y = rng.normal(np.sin(3 * x[:, 0]), 0.05)
    once, twice = (surrogate().fit(np.tile(x, (n, 1)), np.tile(y, n)) for n in (1, 2))
    assert twice.noise_ == pytest.approx(once.noise_, rel=0.5)


def test_very_noisy_rows_are_not_interpolated():
    error, noise, coverage = np.mean([scores("wing", 10, 120, 0.5, s) for s in range(2)], axis=0)
    assert error < 0.3
    assert noise == pytest.approx(0.5, rel=0.2)
    assert coverage > 0.88


def test_exposures_count_and_quantiles_of_counts_are_not_negative():
    rng = np.random.default_rng(SEED)
    x, years = rng.uniform(-1, 1, (50, 1)), rng.uniform(500, 1000, 50)
    rates = 0.1 * np.exp(np.sin(3 * x[:, 0]))
    model = surrogate(loss="poisson").fit(x, rng.poisson(years * rates) / years, years)
    np.testing.assert_allclose(model.predict(x), rates, atol=0.03)
    assert (model.predict_quantiles(x, [0.05]) == 0).all()


def test_float32_rows_are_fitted_in_float64():
    x = np.random.default_rng(SEED).uniform(-1, 1, (60, 1)).astype("float32")
    model = surrogate().fit(x, np.sin(3 * x[:, 0].astype(float)))
    mean, std = model.predict(x, return_std=True)
    assert mean.dtype == std.dtype == "float32"
    assert np.abs(mean - np.sin(3 * x[:, 0])).max() < 2e-5


def test_a_restart_that_took_the_signal_for_noise_is_replaced():
    x, net = np.linspace(-2, 2, 50)[:, None], nn.MLP((1, 3, 1), "tanh")
    objective, solver = nn.Objective(net, x, np.sin(x)), nn.LevenbergMarquardt(bayesian=True)
    result = nn.minimize(objective, net.init(0, members=3), solver, max_steps=1)
    posterior = replace(result.posterior, log_evidence=np.array([-25.0, 60, 50]))
    found = without_failures(result, posterior, objective)
    np.testing.assert_array_equal(found.params, result.params[[1, 1, 2]])
    np.testing.assert_array_equal(found.posterior.std(x), posterior.std(x)[[1, 1, 2]])


def test_a_classifier_is_near_the_true_probabilities():
    rng = np.random.default_rng(SEED)
    x = rng.normal(size=(2300, 5))
    truth = 1 / (1 + np.exp(-2 * x[:, 0] - 2 * np.sin(2 * x[:, 1])))
    model = MLPClassifier(solver="bayesian", random_state=SEED).fit(
        x[:300], rng.random(300) < truth[:300]
    )
    assert np.abs(model.predict_proba(x[300:])[:, 1] - truth[300:]).mean() < 0.12
    assert model.relevance_[:2].min() > model.relevance_[2:].max()


@pytest.mark.parametrize("solver", ["lm", "bayesian"])
def test_a_large_network_takes_few_rows_and_refuses_many(solver, tmp_path):
    X = np.random.default_rng(SEED).uniform(-1, 1, (5001, 3))
    y = np.sin(2 * X[:, 0]) + X[:, 1]
    model = MLPRegressor((75, 75), solver=solver, n_networks=2, random_state=SEED)
    assert model.fit(X[:50], y[:50]).score(X, y) > 0.9
    save(tmp_path / "model", model)
    for copy in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        found, expected = (each.predict(X[-9:], return_std=True) for each in (copy, model))
        np.testing.assert_allclose(found, expected, 1e-9)
    with pytest.raises(ValueError, match=r"hidden_layer_sizes: .* 5,001 residuals; .*'lbfgs'"):
        model.fit(X, y)
