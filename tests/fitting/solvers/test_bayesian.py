import numpy as np
import pytest
from helpers import placed, problem, toy
from sklearn.linear_model import ARDRegression

import nn_xp as nn

SEED = 0
BAYESIAN = nn.LevenbergMarquardt(bayesian=True)


def noisy_curve(rows, seed=0, frequency=2):
    rng = np.random.default_rng([SEED, seed])
    x = rng.uniform(-2, 2, (rows, 1))
    return x, np.sin(frequency * x) + 0.1 * rng.normal(size=x.shape)


def fitted(net, x, y, steps=1000, **options):
    objective = nn.Objective(net, x, y, **options)
    return nn.minimize(objective, net.init(SEED, like=x), BAYESIAN, max_steps=steps)


def test_a_linear_network_is_linear_regression_with_a_prior_for_each_input(on):
    x, y = (array[:30] for array in toy())
    y = y + 2 * np.random.default_rng(1).normal(size=30)
    flat_priors = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    peer = ARDRegression(tol=1e-12, **flat_priors).fit(x, y)
    result = fitted(nn.MLP((4, 1)), on(x), on(y))
    assert result.stopped is nn.Stop.CONVERGED
    assert "the Bayesian fit has ended" in repr(result)
    # The peer takes the mean as known.
    on.assert_close(result.params, np.r_[peer.intercept_, peer.coef_], 0.01, 0.01)
    on.assert_close(result.posterior.noise, peer.alpha_**-0.5, 0.02, 0.02)
    on.assert_close(result.posterior.relevance, abs(peer.coef_) * x.std(0) / y.std(), 0.01, 0.01)


def test_the_posterior_of_a_linear_network_is_the_exact_one_widened():
    x, y = (array[:30] for array in toy())
    y = y + 2 * np.random.default_rng(1).normal(size=30)
    x, y = (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()
    result = fitted(nn.MLP((4, 1)), x, y)
    memory, posterior, design = result.state["memories"][0], result.posterior, np.c_[np.ones(30), x]
    priors, (noise,) = memory["priors"], memory["noises"]
    inverse = np.linalg.inv(design.T @ design + np.diag(noise / priors))
    np.testing.assert_allclose(result.params, inverse @ design.T @ y, atol=1e-7)
    np.testing.assert_allclose(
        posterior.effective_parameters, np.trace(design @ inverse @ design.T)
    )
    leverages = np.diag(design @ inverse @ design.T)[:, None]
    widening = 1 + 3 * (5 / 30) ** 2  # Four priors and the noise were learnt from 30 targets.
    expected = posterior.noise * np.sqrt(1 + widening**2 * leverages)
    np.testing.assert_allclose(posterior.std(x), expected)
    covariance = noise * np.eye(30) + design * priors @ design.T
    best_factor = y @ np.linalg.solve(covariance, y) / 30
    expected = -(30 + np.linalg.slogdet(best_factor * covariance)[1]) / 2
    np.testing.assert_allclose(posterior.log_evidence, expected)


@pytest.mark.libraries("numpy", "cupy", "strict", "torch")
def test_every_device_gives_the_same_fit_of_values_and_slopes(on):
    net, params, x, y, _ = problem(sizes=(1, 2), rows=8)
    given = {"x": x, "y": y, "sample_weight": 1.0 * (y > -1), "dy_dx": y[::-1, :, None], "l2": 0.1}
    found, expected = (
        nn.minimize(nn.Objective(net, **placed(place, given)), place(params), BAYESIAN, max_steps=1)
        for place in (on, np.array)
    )
    for name in "params", "noise", "relevance":
        on.assert_close(
            getattr(found.posterior, name), getattr(expected.posterior, name), 1e-6, 1e-2
        )
    on.assert_close(found.posterior.std(on(x)), expected.posterior.std(x), 1e-6, 1e-2)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("penalize_bias", [True, False])
def test_intervals_cover_and_widen_away_from_the_data(precision, penalize_bias):
    net, (fresh_x, fresh_y), covered, noises = (
        nn.MLP((1, 12, 1), "tanh"),
        noisy_curve(2000, 9),
        [],
        [],
    )
    for seed in range(3):  # One fit's coverage follows the luck of its rows' noise.
        x, y = (each.astype(precision) for each in noisy_curve(400, seed))
        result = fitted(net, x, y, penalize_bias=penalize_bias)
        posterior, miss = result.posterior, np.abs(net(result.params, fresh_x) - fresh_y)
        covered.append(np.mean(miss < 1.96 * posterior.std(fresh_x)))
        noises.append(posterior.noise)
        inside, outside = posterior.std([[0.0], [5.0]], noise=False)
        assert outside > 3 * inside
        assert 4 < posterior.effective_parameters < 15
    assert 0.92 <= np.mean(covered) <= 0.98
    assert np.mean(noises) == pytest.approx(0.1, rel=0.08)


def error_on_a_surface(net, rows, seed, **options):
    """Of a fit to targets with a deviation of 0.8, and a noise of 0.03."""
    rng = np.random.default_rng([SEED, seed])
    x = rng.uniform(-1, 1, (rows + 200, 3))
    y = np.sin(2 * x[:, :1]) + x[:, 1:2] ** 2
    result = fitted(net, x[:rows], rng.normal(y[:rows], 0.03), **options)
    return np.mean((net(result.params, x[rows:]) - y[rows:]) ** 2) ** 0.5


@pytest.mark.parametrize(
    "middle",
    [
        [nn.Dense(40, "tanh")],
        [nn.LayerNorm(), nn.Dense(40, "tanh")],
        [nn.Residual([nn.LayerNorm(), nn.Dense(20, "tanh"), nn.Dense(40)])],
    ],
    ids=["dense", "normalised", "residual"],
)
def test_unpenalised_biases_do_not_take_the_place_of_the_weights(middle):
    net = nn.Sequential(3, [nn.Dense(40, "tanh"), *middle, nn.Dense(1)])
    errors = [error_on_a_surface(net, 60, seed, penalize_bias=False) for seed in range(3)]
    assert np.median(errors) < 0.07
    assert max(errors) < 0.2


def test_a_wide_network_seldom_takes_the_signal_of_few_rows_for_noise():
    net = nn.MLP((3, 80, 80, 1), "tanh")
    assert sum(error_on_a_surface(net, 30, seed) > 0.15 for seed in range(24)) <= 1


@pytest.mark.parametrize(
    ("x_centre", "x_unit", "y_centre", "y_unit", "weight"),
    [
        (500, 100, 0, 1, 1),
        (0, 5e-4, 0, 1, 1),
        (0, 1, 1e5, 1, 1),
        (0, 1, 0, 1e-9, 1),
        (0, 1, 0, 1, 100),
        (0, 1, 0, 1, 1e-3),
    ],
)
def test_the_fit_is_the_same_in_any_units_and_weights_are_relative(
    x_centre, x_unit, y_centre, y_unit, weight
):
    net, (x, y) = nn.MLP((1, 4, 1), "tanh"), noisy_curve(100)
    theirs = x_centre + x_unit * x
    other = fitted(net, theirs, y_centre + y_unit * y, sample_weight=np.full(100, weight))
    plain = fitted(net, x, y)
    found = (net(other.params, theirs) - y_centre) / y_unit
    np.testing.assert_allclose(found, net(plain.params, x), atol=1e-3)
    assert np.abs(found - np.sin(2 * x)).mean() < 0.05
    np.testing.assert_allclose(other.posterior.std(theirs) / y_unit, plain.posterior.std(x), 1e-2)
    np.testing.assert_allclose(other.posterior.relevance, plain.posterior.relevance, 1e-2)


def test_rows_of_weight_0_and_constant_columns_play_no_part():
    net, (x, y) = nn.MLP((2, 4, 1), "tanh"), noisy_curve(100)
    x, weights = np.c_[x, np.full(100, 0.1)], 1.0 * (np.arange(100) >= 10)
    expected = fitted(net, x[10:], y[10:])
    x[:10], y[:10] = 1e3, np.nan
    found = fitted(net, x, y, sample_weight=weights)
    np.testing.assert_allclose(net(found.params, x[10:]), net(expected.params, x[10:]), atol=1e-3)
    np.testing.assert_allclose(found.posterior.noise, expected.posterior.noise, rtol=1e-3)
    assert found.posterior.relevance[1] < 1e-3 < 1 < found.posterior.relevance[0]


def test_each_output_has_its_own_noise_also_with_targets_missing():
    rng, net = np.random.default_rng(SEED), nn.MLP((1, 8, 2), "tanh")
    x, is_known = rng.uniform(-2, 2, (400, 1)), rng.random((400, 2)) < 0.7
    y = np.where(is_known, rng.normal(np.c_[np.sin(x), np.cos(x)], [0.01, 0.2]), np.nan)
    posterior = fitted(net, x, y, sample_weight=is_known).posterior
    np.testing.assert_allclose(posterior.noise, [0.01, 0.2], rtol=0.15)
    np.testing.assert_allclose(posterior.std(x).mean(axis=0), [0.01, 0.2], rtol=0.15)


def test_forces_cut_the_error_in_any_units():
    def potential(x):
        offsets = x[:, None] - [[0.6, 0.3], [-0.7, -0.4]]
        wells = -np.exp(-np.sum(offsets**2, axis=2, keepdims=True))
        return wells.sum(axis=1)[:, 0], np.sum(-2 * offsets * wells, axis=1)

    rng, net = np.random.default_rng(SEED), nn.MLP((2, 10, 10, 1), ["sin", "silu"])
    x, fresh = rng.uniform(-1.5, 1.5, (30, 2)), rng.uniform(-1.2, 1.2, (500, 2))
    (y, slopes), units = potential(x), np.array([1e-3, 50])

    def error(result, x):
        return np.sqrt(np.mean((net(result.params, x)[:, 0] - potential(fresh)[0]) ** 2))

    without = error(fitted(net, x, y), fresh)
    assert error(fitted(net, x, y, dy_dx=slopes), fresh) < without / 5
    assert error(fitted(net, x * units, y, dy_dx=slopes / units), fresh * units) < without / 5


def test_noisy_slopes_do_not_spoil_exact_values():
    net, (x, _) = nn.MLP((1, 6, 1), "tanh"), noisy_curve(40)
    slopes = np.random.default_rng(SEED).normal(np.cos(x), 0.5)
    assert np.abs(net(fitted(net, x, np.sin(x), dy_dx=slopes).params, x) - np.sin(x)).max() < 1e-3


def test_fitted_weights_are_a_start_and_other_data_start_a_finished_run_again():
    net, (x, y) = nn.MLP((1, 6, 6, 1), "tanh"), noisy_curve(100)
    x, y = 500 + 100 * x, 1e3 * y
    objective, first = nn.Objective(net, x, y), fitted(net, x, y)
    assert nn.minimize(objective, first, BAYESIAN).iterations == first.iterations
    warm = nn.minimize(objective, first.params, BAYESIAN, max_steps=1)
    assert objective.value(warm.params) < 1.2 * objective.value(first.params)
    for factor in -1, 2:
        other = nn.minimize(nn.Objective(net, x, factor * y), first, BAYESIAN)
        assert np.std(net(other.params, x) / factor - y) < 1.2 * first.posterior.noise


def test_error_bars_are_saved_with_a_stack(tmp_path):
    net, (x, y) = nn.MLP((1, 4, 2), "tanh"), noisy_curve(10)
    objective = nn.Objective(net, x, np.c_[y, x])
    result = nn.minimize(objective, net.init(0, members=3), BAYESIAN, max_steps=30)
    nn.save(tmp_path / "model", net, result)
    found = nn.load_result(tmp_path / "model").posterior
    np.testing.assert_equal(found.arrays(), result.posterior.arrays())
    assert (found.std(x).shape, found.noise.shape) == ((3, 10, 2), (3, 2))
    assert (found.std(x, noise=False) < found.std(x)).all()


def test_pure_noise_is_not_fitted():
    rng, net = np.random.default_rng(SEED), nn.MLP((2, 10, 1), "tanh")
    x, y = rng.normal(size=(100, 2)), rng.normal(size=100)
    result = fitted(net, x, y)
    assert net(result.params, x).std() < 0.4
    assert result.posterior.noise == pytest.approx(y.std(), rel=0.1)


@pytest.mark.parametrize("rows", [2, 30])
def test_constant_targets_are_met(rows):
    net, (x, _) = nn.MLP((1, 3, 1), "tanh"), noisy_curve(rows)
    result = fitted(net, x, np.full(rows, 7.0))
    np.testing.assert_allclose(net(result.params, x), 7, atol=1e-4)
    assert np.isfinite(result.posterior.std(x)).all()


def test_one_target_is_refused():
    with pytest.raises(ValueError, match=r"^y: expected two or more"):
        fitted(nn.MLP((1, 1)), [[1.0]], [2.0])


def test_a_few_precise_rows_do_not_drown_the_others():
    net, (x, y), weights = nn.MLP((1, 6, 6, 1), "tanh"), noisy_curve(100), np.ones(100)
    weights[0], y[0] = 1e6, np.sin(2 * x[0])
    result = fitted(net, x, y, sample_weight=weights)
    misses = np.abs(net(result.params, x) - np.sin(2 * x))
    assert misses[0] < 1e-3
    assert misses.mean() < 0.05


@pytest.mark.parametrize("frozen", [slice(7, 8), slice(0, 12), slice(-1, None), slice(1, 2)])
def test_frozen_parameters_do_not_bring_the_units_back(frozen):
    net, (x, y) = nn.MLP((1, 6, 1), "tanh"), noisy_curve(100)
    objective, mask = nn.Objective(net, 500 + 100 * x, 1e5 + 1e3 * y), np.ones(19, bool)
    start, mask[frozen] = nn.minimize(objective, net.init(SEED), BAYESIAN), False
    if frozen == slice(1, 2):
        with pytest.raises(ValueError, match=r"^x: expected centred columns"):
            nn.minimize(objective, start.params, BAYESIAN, trainable=mask)
    else:
        found = nn.minimize(objective, start.params, BAYESIAN, trainable=mask)
        assert found.posterior.noise == pytest.approx(start.posterior.noise, rel=0.05)


def test_a_classifier_is_regularised_without_a_validation_set():
    x, y = toy()
    labels = (y + 2 * np.random.default_rng(SEED).normal(size=200) > 0).astype(int)
    net = nn.MLP((4, 8, 1), "tanh", "sigmoid")
    assert (
        nn.Objective(net, x[100:], labels[100:]).value(fitted(net, x[:100], labels[:100]).params)
        < 0.5
    )


def test_weights_of_labels_are_counts():
    x, y = (array[:40] for array in toy())
    net, labels, counts = (
        nn.MLP((4, 3), output="softmax"),
        np.digitize(y + 9 * x[:, 2], [-3, 3]),
        np.arange(40) % 2 + 1,
    )
    found, once = (fitted(net, x, labels, sample_weight=n * counts).posterior for n in (9, 1))
    assert found.effective_parameters > once.effective_parameters
    with pytest.raises(ValueError, match="sample_weight: expected counts"):
        fitted(net, x, labels, sample_weight=np.full(40, 1 / 40))


@pytest.mark.parametrize("scale", [0.01, 10])
def test_a_wiggly_signal_is_not_taken_for_noise(scale):
    net, (x, y) = nn.MLP((1, 12, 1), "tanh"), noisy_curve(200, frequency=5)
    assert fitted(net, x, scale * y).posterior.noise == pytest.approx(0.1 * scale, rel=0.2)


@pytest.mark.parametrize(("rows", "draws"), [(50, 21), (200, 1)])
def test_noise_is_not_taken_for_a_signal_by_a_large_network(rows, draws):
    rng, net, errors = np.random.default_rng(SEED), nn.MLP((10, 20, 1), "tanh"), []
    for _ in range(draws):  # In 50 rows, an idle input often matches the noise by chance.
        x = rng.normal(size=(1200, 10))
        y = (x[:, :1] + rng.normal(size=(1200, 1))) / 2**0.5
        result = fitted(net, x[:rows], y[:rows])
        errors.append(np.mean((net(result.params, x[rows:]) - y[rows:]) ** 2))
    assert np.median(errors) < 0.7


def test_error_bars_do_not_collapse_with_more_parameters_than_rows():
    rng, net, covered = np.random.default_rng(SEED), nn.MLP((8, 12, 1), "tanh"), []
    for _ in range(5):
        x = rng.normal(size=(560, 8))
        y = np.sin(x[:, :1] + x[:, 1:2]) + 0.1 * rng.normal(size=(560, 1))
        result = fitted(net, x[:60], y[:60])
        miss = np.abs(net(result.params, x[60:]) - y[60:])
        covered.append(miss < 1.96 * result.posterior.std(x[60:]))
    assert np.mean(covered) > 0.8


def test_the_two_modes_do_not_go_on_from_each_other():
    net, (x, y) = nn.MLP((1, 4, 1), "tanh"), noisy_curve(50)
    plain = nn.minimize(nn.Objective(net, x, y), net.init(0), nn.LevenbergMarquardt(), max_steps=2)
    with pytest.raises(ValueError, match=r"bayesian=False\); pass its \.params"):
        nn.minimize(nn.Objective(net, x, y), plain, BAYESIAN)


def test_a_fit_goes_on_when_slopes_are_added():
    x, net = np.linspace(-2, 2, 12)[:, None], nn.MLP((1, 6, 1), "tanh")
    solver = nn.LevenbergMarquardt(bayesian=True)
    first = nn.minimize(nn.Objective(net, x, np.sin(x)), net.init(0), solver, max_steps=2)
    later = nn.minimize(nn.Objective(net, x, np.sin(x), dy_dx=np.cos(x)), first, solver)
    np.testing.assert_allclose(net.jacobian(later.params, x)[:, 0], np.cos(x), atol=0.02)


def test_one_networks_intervals_hold_with_fewer_rows_than_inputs():
    net, covered, widths = nn.MLP((16, 6, 1), "tanh"), [], []
    for draw in range(5):
        rng = np.random.default_rng([SEED, draw])
        x = rng.normal(size=(308, 16))
        y = rng.normal(x @ rng.normal(size=16) / 4, 0.2)
        solver = nn.LevenbergMarquardt(bayesian=True)
        fit = nn.minimize(nn.Objective(net, x[:8], y[:8]), net.init(draw), solver)
        std = fit.posterior.std(x[8:])[:, 0]
        covered.append(np.abs(net(fit.params, x[8:])[:, 0] - y[8:]) < 1.96 * std)
        widths.append(std.mean() / y.std())
    assert np.mean(covered) > 0.8
    assert np.median(widths) < 3


def test_a_run_of_no_steps_estimates_the_noise_of_fitted_weights():
    net, x = nn.MLP((1, 8, 1), "tanh"), np.linspace(-2, 2, 81)[:, None]
    y = np.random.default_rng(SEED).normal(np.sin(x), 0.0014)
    fewer, more = nn.Objective(net, x[:80], y[:80]), nn.Objective(net, x, y)
    fit = nn.minimize(fewer, net.init(SEED), BAYESIAN)
    for objective, start in (fewer, fit.params), (more, fit):
        found = nn.minimize(objective, start, BAYESIAN, max_steps=0)
        np.testing.assert_array_equal(found.params, fit.params)
        assert found.posterior.noise == pytest.approx(0.0014, rel=0.3)
        assert np.median(found.posterior.std(x)) == pytest.approx(0.0014, rel=0.4)
    assert nn.minimize(more, fit, BAYESIAN).iterations - fit.iterations <= 45
