"""The interval of a rate is that of the exposure which is asked for."""

import numpy as np
import pytest
from scipy import stats

import nn_xp as nn
from nn_xp.backend import HOST
from nn_xp.sklearn import MLPRegressor, save
from nn_xp.tabular.intervals.rates import RateShape

SEED = 0
LEVELS = np.array([0.05, 0.5, 0.9, 0.975])
QUICK = {"hidden_layer_sizes": (16,), "n_networks": 4, "max_iter": 4, "random_state": 0}


def rates(kind, rng, rows, years=None):
    """The columns, the observed rates, the exposures and the rates' true deviations."""
    x = rng.normal(size=(rows, 2))
    if years is None:  # In one kind a column tells the exposure, as a policy's start does.
        years = 0.02 + 1.4 * (stats.norm.cdf(x[:, 1]) if kind == "told" else rng.uniform(size=rows))
    years, mean = np.broadcast_to(years, rows), np.exp(0.4 * x[:, 0])
    if kind == "averages":
        return x, rng.normal(x[:, 0], years**-0.5), years, years**-0.5
    if kind == "lasting":
        y = rng.poisson(20 * mean * years * rng.gamma(10, 0.1, rows)) / years
        return x, y, years, np.sqrt(20 * mean / years + 40 * mean**2)
    counts = rng.poisson(mean * years)
    if kind == "amounts":
        return x, rng.gamma(2 * counts, 500) / years, years, np.sqrt(1.5e6 * mean / years)
    return x, counts / years, years, np.sqrt(mean / years)


@pytest.fixture(scope="module")
def claims():
    rng = np.random.default_rng(SEED)
    x, years = rng.normal(size=(40_000, 2)), rng.uniform(0.05, 1.35, 40_000)
    y = rng.poisson(0.1 * years) / years
    return MLPRegressor(loss="poisson", **QUICK).fit(x, y, sample_weight=years), x[:50]


def test_a_year_and_a_month_at_a_rate_of_a_tenth(claims):
    model, x = claims
    np.testing.assert_allclose(model.predict(x, True)[1], 0.38, rtol=0.1)  # A typical policy.
    for years, std, counts in (1, 0.32, [0, 1]), (1 / 12, 1.1, [0, 0]), (30, 0.058, [3, 7]):
        mean, found = model.predict(x, True, exposure=years)
        np.testing.assert_array_equal(mean, model.predict(x))
        np.testing.assert_allclose(found, std, rtol=0.1)
        totals = years * model.predict_quantiles(x, [0.5, 0.975], exposure=years)
        np.testing.assert_allclose(np.median(totals, axis=0), counts, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        ("counts", "poisson"),
        ("counts", "squared_error"),
        ("told", "poisson"),
        ("lasting", "poisson"),
        ("amounts", "tweedie"),
        ("averages", "squared_error"),
    ],
)
def test_deviations_and_quantiles_hold_at_any_exposure(kind, loss):
    rng = np.random.default_rng(SEED)
    x, y, years, _ = rates(kind, rng, 8000)
    model = MLPRegressor(loss=loss, **QUICK).fit(x, y, sample_weight=365 * years)
    for years in 0.1, 1, 5:
        x, y, _, std = rates(kind, rng, 10_000, years)
        found = model.predict(x, True, exposure=365 * years)[1]
        assert np.median(found / std) == pytest.approx(1, abs=0.15)
        quantiles = model.predict_quantiles(x, LEVELS, exposure=365 * years)
        assert (np.mean(y[:, None] < quantiles - 1e-6, axis=0) < LEVELS + 0.04).all()
        assert (np.mean(y[:, None] <= quantiles + 1e-6, axis=0) > LEVELS - 0.04).all()


def test_few_groups_widen_the_interval_over_an_exposure_too():
    rng, groups = np.random.default_rng(SEED), np.arange(6).repeat(100)
    x = rng.normal(size=(600, 2))
    y = rng.normal(x[:, 0] + rng.normal(size=6)[groups])
    model = MLPRegressor(**QUICK).fit(x, y, groups=groups)
    ratios = model.predict(x, True, exposure=1)[1] / model.predict(x, True)[1]
    assert np.median(ratios) == pytest.approx(1, abs=0.15)


def test_poisson_quantiles_are_within_one_count():
    mean, one = np.geomspace(1e-4, 1e4, 500)[:, None], np.ones(1)
    found = RateShape(0 * one, one, one).quantiles(HOST, mean, mean**0.5, 1 + 0 * mean, LEVELS)
    misses = abs(found[:, 0] - stats.poisson.ppf(LEVELS, mean))
    assert misses.max() <= 1
    assert misses.mean() < 0.02


@pytest.mark.libraries("numpy", "cupy")
def test_each_row_has_its_own_exposure_on_any_device(claims, on):
    (model, x), years = claims, np.tile([0.5, 4.0], 25)
    std = np.choose(years > 1, [model.predict(x, True, exposure=each)[1] for each in (0.5, 4)])
    on.assert_close(model.predict(on(x), True, exposure=on(years))[1], std, float32=1e-3)
    expected = model.predict_quantiles(x, LEVELS, exposure=years)
    on.assert_close(model.predict_quantiles(on(x), LEVELS, exposure=years), expected, float32=1e-3)


def test_a_loaded_predictor_takes_exposures(claims, tmp_path):
    model, x = claims
    save(tmp_path / "model", model)
    found = nn.load_predictor(tmp_path / "model").predict_quantiles(x, LEVELS, exposure=7)
    np.testing.assert_array_equal(found, model.predict_quantiles(x, LEVELS, exposure=7))


def test_a_bayesian_fit_takes_exposures_for_counts_alone():
    x, y, years, _ = rates("counts", np.random.default_rng(SEED), 300)
    model = MLPRegressor((2,), solver="bayesian", loss="poisson", random_state=0).fit(x, y, years)
    mean, std = model.predict(x, True, exposure=0.01)
    np.testing.assert_allclose(std, np.sqrt(100 * mean), rtol=0.02)
    assert np.median(model.predict_quantiles(x, [0.9], exposure=0.01)) == 0
    with pytest.raises(ValueError, match=r"exposure.*poisson"):
        model.set_params(loss="squared_error").fit(x, y).predict(x, True, exposure=1)


@pytest.mark.parametrize("exposure", [0, -1, np.nan, np.inf, [1, 2], "a year"])
def test_a_bad_exposure_is_named(claims, exposure):
    model, x = claims
    with pytest.raises((ValueError, TypeError), match="exposure"):
        model.predict(x, True, exposure=exposure)


def test_a_refund_leaves_the_upper_tail_as_it_is():
    rng = np.random.default_rng(SEED)
    x, totals = rng.normal(size=(3000, 2)), rng.gamma(2 * rng.poisson(0.2, 3000), 500)
    clean, refunded = (
        MLPRegressor(**QUICK).fit(x, y).predict_quantiles(x[:50], [0.5, 0.995], exposure=1)
        for y in (totals, np.where(np.arange(3000) == np.argmin(totals), -5, totals))
    )
    assert not refunded[:, 0].any()
    assert refunded[:, 1].mean() == pytest.approx(clean[:, 1].mean(), 0.15)
