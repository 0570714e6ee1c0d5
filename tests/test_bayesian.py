import numpy as np
import pytest
from helpers import toy
from sklearn.linear_model import BayesianRidge

import nn_xp as nn

BAYESIAN = nn.LevenbergMarquardt(bayesian=True)


def noisy_curve(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (rows, 1))
    return x, np.sin(2 * x) + 0.1 * rng.normal(size=x.shape)


def test_a_linear_network_is_bayesian_ridge_regression(on):
    x, y = (array[:30] for array in toy())
    y, design = y + 2 * np.random.default_rng(1).normal(size=30), np.c_[np.ones(30), x]
    flat_priors = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    peer = BayesianRidge(tol=1e-12, fit_intercept=False, **flat_priors).fit(design, y)
    result = nn.minimize(nn.Objective(nn.MLP((4, 1)), on(x), on(y)), on(np.ones(5)), BAYESIAN)
    posterior, tol = result.posterior, (1e-4, 2e-3)
    assert result.stopped is not nn.Stop.LIMIT
    on.assert_close(result.params, peer.coef_, *tol)
    on.assert_close(posterior.l2, peer.lambda_ / peer.alpha_, *tol)
    on.assert_close(posterior.noise, peer.alpha_**-0.5, *tol)
    on.assert_close(posterior.effective_parameters, 5 - peer.lambda_ * peer.sigma_.trace(), *tol)
    on.assert_close(posterior.std(on(x)), peer.predict(design, return_std=True)[1][:, None], *tol)


@pytest.mark.libraries("numpy", "cupy")
@pytest.mark.parametrize("penalize_bias", [True, False])
def test_intervals_cover_and_widen_away_from_the_data(on, penalize_bias):
    net, (x, y), (fresh_x, fresh_y) = (
        nn.MLP((1, 12, 1), "tanh"),
        noisy_curve(200, 0),
        noisy_curve(2000, 1),
    )
    objective = nn.Objective(net, on(x), on(y), penalize_bias=penalize_bias)
    result = nn.minimize(objective, on(net.init(0)), BAYESIAN, max_steps=100)
    miss = np.abs(on.get(net(result.params, on(fresh_x))) - fresh_y)
    assert 0.90 <= np.mean(miss < 1.96 * on.get(result.posterior.std(on(fresh_x)))) <= 0.98
    inside, outside = on.get(result.posterior.std([[0.0], [5.0]]))
    assert outside > 3 * inside
    free_biases = 0 if penalize_bias else 13
    assert 4 < on.get(result.posterior.effective_parameters) < 15 + free_biases
    on.assert_close(result.posterior.noise, 0.1, 0.015, 0.015)


def test_error_bars_are_saved_with_a_stack(tmp_path):
    net, (x, y) = nn.MLP((1, 4, 1), "tanh"), noisy_curve(50, 0)
    result = nn.minimize(nn.Objective(net, x, y), net.init(0, members=2), BAYESIAN, max_steps=30)
    nn.save(tmp_path / "model", net, result)
    found = nn.load_result(tmp_path / "model").posterior.std(x)
    assert found.shape == (2, 50, 1)
    np.testing.assert_array_equal(found, result.posterior.std(x))
    assert (result.posterior.std(x, noise=False) < found).all()


def test_pure_noise_is_not_fitted():
    rng, net = np.random.default_rng(0), nn.MLP((2, 10, 1), "tanh")
    x, y = rng.normal(size=(100, 2)), rng.normal(size=100)
    result = nn.minimize(nn.Objective(net, x, y), net.init(0), BAYESIAN, max_steps=300)
    assert net(result.params, x).std() < 0.4
    assert result.posterior.noise == pytest.approx(y.std(), rel=0.1)


def test_a_classifier_is_regularised_without_a_validation_set():
    x, y = toy()
    labels = (y + 2 * np.random.default_rng(1).normal(size=200) > 0).astype(int)
    net = nn.MLP((4, 8, 1), "tanh", "sigmoid")
    objective, held_out = (
        nn.Objective(net, x[s], labels[s]) for s in (slice(100), slice(100, None))
    )
    result = nn.minimize(objective, net.init(0), BAYESIAN, max_steps=200)
    assert held_out.value(result.params) < 0.5


@pytest.mark.parametrize("scale", [0.01, 1, 10])
def test_a_wiggly_signal_is_not_taken_for_noise(scale):
    net, (x, y) = nn.MLP((1, 12, 1), "tanh"), noisy_curve(200, 0)
    y = scale * (y - np.sin(2 * x) + np.sin(5 * x))
    result = nn.minimize(nn.Objective(net, x, y), net.init(0), BAYESIAN, max_steps=300)
    assert result.posterior.noise == pytest.approx(0.1 * scale, rel=0.2)


@pytest.mark.parametrize("rows", [50, 200])
def test_noise_is_not_taken_for_a_signal_by_a_large_network(rows):
    rng, net = np.random.default_rng(0), nn.MLP((10, 20, 1), "tanh")
    x = rng.normal(size=(1200, 10))
    y = (x[:, :1] + rng.normal(size=(1200, 1))) / 2**0.5
    result = nn.minimize(nn.Objective(net, x[:rows], y[:rows]), net.init(0), BAYESIAN, max_steps=50)
    assert np.mean((net(result.params, x[rows:]) - y[rows:]) ** 2) < 0.7


def test_error_bars_do_not_collapse_with_more_parameters_than_rows():
    rng, net = np.random.default_rng(0), nn.MLP((8, 12, 1), "tanh")
    x = rng.normal(size=(560, 8))
    y = np.sin(x[:, :1] + x[:, 1:2]) + 0.1 * rng.normal(size=(560, 1))
    result = nn.minimize(nn.Objective(net, x[:60], y[:60]), net.init(0), BAYESIAN)
    miss = np.abs(net(result.params, x[60:]) - y[60:])
    assert np.mean(miss < 1.96 * result.posterior.std(x[60:])) > 0.8


def test_weights_that_sum_to_one_are_refused():
    net, (x, y) = nn.MLP((1, 4, 1), "tanh"), noisy_curve(50, 0)
    objective = nn.Objective(net, x, y, sample_weight=np.full(50, 0.02))
    with pytest.raises(ValueError, match="sample_weight: expected counts"):
        nn.minimize(objective, net.init(0), BAYESIAN)


def test_the_two_modes_do_not_go_on_from_each_other():
    net, (x, y) = nn.MLP((1, 4, 1), "tanh"), noisy_curve(50, 0)
    plain = nn.minimize(nn.Objective(net, x, y), net.init(0), nn.LevenbergMarquardt(), max_steps=2)
    with pytest.raises(ValueError, match=r"bayesian=False\); pass its \.params"):
        nn.minimize(nn.Objective(net, x, y), plain, BAYESIAN)
