"""Levenberg-Marquardt gives the same answers in the spaces of parameters and of residuals."""

import math
import pickle
import sys

import numpy as np
import pytest
from helpers import EXTENSIONS, SMOOTH_PAIRS, extended, peak_bytes, placed, problem
from numpy.testing import assert_allclose, assert_array_equal
from own_layers import LAYERS

import nn_xp as nn
from nn_xp.backend import HOST, Device, device_of, host, to_numpy
from nn_xp.fitting.solvers import spaces

LM, BAYESIAN = nn.LevenbergMarquardt(), nn.LevenbergMarquardt(bayesian=True)


@pytest.fixture
def in_both(monkeypatch):
    """`minimize`'s results in the space of parameters, and in that of residuals."""

    def results(*arguments, **options):
        for count in math.inf, 0:
            monkeypatch.setattr(spaces, "residual_count", lambda evaluator, count=count: count)
            yield nn.minimize(*arguments, **options)

    return results


def assert_same_steps(in_both, objective, params, **options):
    expected, found = in_both(objective, params, LM, max_steps=4, **options)
    assert found.iterations == 4
    assert_allclose(found.params, expected.params, 0, 1e-9)


def assert_same_posterior(in_both, objective, params, x, steps=1, tol=1e-6, **options):
    """One step has two short fits, and dozens of updates of the priors."""
    expected, found = (
        each.posterior for each in in_both(objective, params, BAYESIAN, max_steps=steps, **options)
    )
    assert expected.scale is None
    assert found.scale is not None
    for name in "params", "l2", "noise", "effective_parameters", "relevance", "log_evidence":
        assert_allclose(*(to_numpy(getattr(each, name)) for each in (found, expected)), tol, tol)
    assert_allclose(to_numpy(found.std(x, False)), to_numpy(expected.std(x, False)), tol)
    ours, theirs = (root @ root.mT for root in map(to_numpy, (found.root, expected.root)))
    assert found.root.shape == expected.root.shape
    assert_allclose(ours, theirs, 0, tol * abs(theirs).max())


@pytest.mark.parametrize("rows", [12, 150])
def test_a_step_solves_the_damped_normal_equations(on, in_both, rows):
    """A linear network has no acceleration."""
    net, params, x, y, weights = problem(sizes=(20, 2), rows=rows)
    objective = nn.Objective(net, x, y, l2=0.3, sample_weight=weights)
    j = (net.jacobian(params, x, "params") * weights[:, None, None] ** 0.5).reshape(y.size, -1)
    matrix = (j.T @ j + 0.3 * np.eye(net.n_params)) / weights.sum()
    damped = matrix + 0.1 * matrix.diagonal().max() * np.eye(net.n_params)
    expected = params - np.linalg.solve(damped, objective.gradient(params))
    objective = nn.Objective(net, on(x), on(y), l2=0.3, sample_weight=on(weights))
    for result in in_both(objective, on(params), LM, max_steps=1):
        on.assert_close(result.params, expected, 1e-11, 2e-3)


@pytest.mark.parametrize(("output", "cost"), SMOOTH_PAIRS)
def test_steps_agree_for_each_cost(in_both, output, cost):
    net, params, x, y, _ = problem("tanh", output, cost)
    assert_same_steps(in_both, nn.Objective(net, x, y + (cost == "gamma"), cost), params)


@pytest.mark.parametrize("kind", EXTENSIONS)
@pytest.mark.parametrize("penalize_bias", [True, False])
def test_steps_agree_with_weights_slopes_and_a_penalty(in_both, kind, penalize_bias):
    net, params, given = extended(kind)
    assert_same_steps(in_both, nn.Objective(net, **given, penalize_bias=penalize_bias), params)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("has_slopes", [False, True])
def test_any_layers_and_any_mask_agree(in_both, name, has_slopes):
    net, rng = nn.Sequential(4, LAYERS[name]), np.random.default_rng(0)
    x, y, dy_dx = (rng.normal(size=(9, *shape)) for shape in [(4,), (3,), (3, 4)])
    objective = nn.Objective(net, x, y, l2=0.1, dy_dx=dy_dx if has_slopes else None)
    for mask in None, rng.random(net.n_params) < 0.7:
        assert_same_steps(in_both, objective, net.init(0), trainable=mask)
        assert_same_posterior(in_both, objective, net.init(0), x, steps=0, trainable=mask)


def test_rows_in_many_chunks_agree_with_rows_in_one(in_both, monkeypatch):
    net, params, given = extended("slope weights")
    expected = nn.minimize(nn.Objective(net, **given), params, LM, max_steps=3).params
    monkeypatch.setattr(Device, "rows_per_chunk", lambda self, entries: 5)
    for result in in_both(nn.Objective(net, **given), params, LM, max_steps=3):
        assert_allclose(result.params, expected, 0, 1e-9)


@pytest.mark.parametrize("rows", [1, 1100])
def test_the_recorded_matrix_in_bands_is_the_product_of_the_jacobians(rows, monkeypatch):
    monkeypatch.setattr(spaces, "residual_count", lambda evaluator: math.inf)
    net, params, x, y, weights = problem(sizes=(3, 10, 7, 2), rows=rows)
    start = nn.Objective(net, x, y, sample_weight=weights), params, LM
    options = {"max_steps": 3, "trainable": np.arange(net.n_params) % 9 > 0}
    found = nn.minimize(*start, **options).params
    monkeypatch.setattr("nn_xp.objective.gauss_newton._CACHED_ROW_BYTES", 0)
    assert_allclose(found, nn.minimize(*start, **options).params, 0, 1e-9)


def test_a_numpy_without_lapack_s_routines_agrees(in_both, monkeypatch):
    monkeypatch.setattr(host, "lapack", lambda precision: None)
    net, params, x, y, _ = problem(rows=70)  # The kernel has several bands.
    assert_same_steps(in_both, nn.Objective(net, x, y), params)
    assert_same_posterior(in_both, nn.Objective(net, x, y), params, x, steps=0)


def test_every_device_agrees_on_steps_and_posteriors(on, in_both):
    net, params, given = extended("slope weights", rows=5)
    mask = np.arange(net.n_params) % 7 != 6
    objective = nn.Objective(net, **placed(on, given), penalize_bias=False)
    expected, found = in_both(objective, on(params), LM, max_steps=2, trainable=mask)
    on.assert_close(found.params, on.get(expected.params), 1e-9, 5e-3)
    x, tol = on(given["x"]), on.tol(1e-8, 5e-3)
    assert_same_posterior(in_both, objective, on(params), x, steps=0, tol=tol)


@pytest.mark.parametrize(
    "case", ["units", "stack", "weights", "slope weights", "softmax", "frozen"]
)
def test_bayesian_fits_agree(in_both, case):
    net, _, x, _, _ = problem(output="softmax" if case == "softmax" else "identity", rows=20)
    given, options = {"x": x, "y": net(2 * net.init(1), x)}, {}
    if case in ("units", "stack"):
        given = {"x": x * [1e-3, 1, 50] + [1, -30, 0], "y": given["y"] * [1e4, 0.1] + 7}
    if "weights" in case:
        net, _, given = extended(case)
    if case == "frozen":
        options = {"trainable": np.arange(net.n_params) % 3 > 0}
    params, x = net.init(0, members=2 if case == "stack" else None), given["x"]
    assert_same_posterior(in_both, nn.Objective(net, **given), params, 1.1 * x, **options)


@pytest.mark.parametrize("steps", [1, 200])
def test_rounding_does_not_choose_the_priors_of_a_fit_that_collapses(steps):
    """Another order of the rows changes only the rounding."""
    net, _, x, _, _ = problem(output="softmax", rows=20)
    y, variances = net(2 * net.init(1), x), []
    for seed in range(6):
        order = np.random.default_rng(seed).permutation(20)
        objective = nn.Objective(net, x[order], y[order])
        posterior = nn.minimize(objective, net.init(0), BAYESIAN, max_steps=steps).posterior
        assert posterior.effective_parameters < 1
        variances.append(np.sum(posterior.root**2, axis=1))
    assert_allclose(variances, [variances[0]] * 6, 1e-6)


def exact_data(rows, precision="float64"):
    x = np.random.default_rng(0).uniform(-1, 1, (rows, 3)).astype(precision)
    return x, np.sin(2 * x[:, :1]) * np.exp(x[:, 1:2] * x[:, 2:])


@pytest.mark.parametrize(("precision", "error"), [("float64", 1e-9), ("float32", 2e-3)])
def test_67000_parameters_fit_300_rows_in_less_memory_than_their_jacobian(precision, error):
    net, (x, y), found = nn.MLP((3, 256, 256, 1), "tanh"), exact_data(300, precision), []
    start = nn.Objective(net, x, y), net.init(0, like=x), LM
    peak = peak_bytes(lambda: found.append(nn.minimize(*start, max_steps=60, tol=0)))
    assert peak < 300 * net.n_params * x.itemsize / 4
    assert np.std(net(found[0].params, x) - y) < error


def test_a_large_networks_posterior_is_small_and_is_stored(tmp_path):
    net, (x, y) = nn.MLP((3, 80, 80, 1), "tanh"), exact_data(540)
    y += np.random.default_rng(1).normal(0, 0.1, y.shape)
    result = nn.minimize(nn.Objective(net, x[:40], y[:40]), net.init(0), BAYESIAN)
    std = result.posterior.std(x[40:])
    assert np.mean(abs(net(result.params, x[40:]) - y[40:]) < 2 * std) > 0.75
    nn.save(tmp_path / "fit", net, result)
    assert (tmp_path / "fit").stat().st_size < 60 * result.params.nbytes
    for copy in nn.load_result(tmp_path / "fit"), pickle.loads(pickle.dumps(result)):
        assert_allclose(copy.posterior.std(x[40:]), std, 1e-10)
    with pytest.raises(ValueError, match=r"root: .* 5,000 trainable parameters, found 6,881"):
        _ = result.posterior.root


def test_a_posterior_that_cannot_fit_in_memory_is_refused_before_the_fit(monkeypatch):
    monkeypatch.setattr("nn_xp.backend.device._physical_memory", lambda: 1e7)
    net, (x, y) = nn.MLP((3, 80, 80, 1), "tanh"), exact_data(300)
    with pytest.raises(
        MemoryError, match=r"the posterior of shape \(6881, 300\).* smaller network"
    ):
        nn.minimize(nn.Objective(net, x, y), net.init(0), BAYESIAN)


def test_derivative_targets_count_towards_the_limit():
    net, (x, y) = nn.MLP((3, 80, 80, 1), "tanh"), exact_data(1251)
    with pytest.raises(ValueError, match="6,881 parameters and 5,004 residuals"):
        nn.minimize(nn.Objective(net, x, y, dy_dx=x[:, None]), net.init(0), LM)


@pytest.mark.parametrize("size", [1, 7, 130])
@pytest.mark.parametrize("has_lapack", [True, False])
def test_cholesky_solves_inverts_and_refuses(on, size, has_lapack, monkeypatch):
    if not has_lapack:
        monkeypatch.setattr(host, "lapack", lambda precision: None)
    rows = np.random.default_rng(0).normal(size=(size + 1, size))
    matrix, given = rows.T @ rows + 5 * np.eye(size), on(rows.T @ rows)
    device = device_of(given).at(on.precision)
    with device.active():
        factor = device.cholesky(given, 5.0)
        on.assert_close(factor.solve(on(rows[0])), np.linalg.solve(matrix, rows[0]))
        on.assert_close(factor.inverse, np.linalg.inv(np.linalg.cholesky(matrix)))
        assert device.cholesky(given, -1e3) is None
        assert device.cholesky(given, math.nan) is None
    assert_array_equal(on.get(given), (rows.T @ rows).astype(on.precision))


def test_numpys_wheels_show_their_lapack():
    """Without it the answers are the same, so nothing else would notice the lost speed."""
    blas = np.show_config("dicts")["Build Dependencies"]["blas"]["name"]
    if blas != "scipy-openblas" or sys.platform != "linux" or sys.maxsize < 2**32:
        pytest.skip("this NumPy has another BLAS")
    assert host.lapack(HOST.precision)
