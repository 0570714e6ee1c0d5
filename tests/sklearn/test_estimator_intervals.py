"""An interval means what it says; and the losses for counts and amounts."""

import numpy as np
import pytest
from helpers import toy
from sklearn.linear_model import GammaRegressor, TweedieRegressor

from nn_xp.sklearn import MLPRegressor

SEED = 0
LEVELS = np.array([0.025, 0.1, 0.5, 0.9, 0.975])
QUICK = {"hidden_layer_sizes": (8,), "n_networks": 2, "max_iter": 2, "random_state": 0}


@pytest.fixture
def rng():
    return np.random.default_rng(SEED)


def is_covered(model, x, y):
    mean, std = model.predict(x, return_std=True)
    return abs(mean - y) < 1.96 * std


def by_fifths(values, order):
    return np.array([values[part].mean() for part in np.array_split(np.argsort(order), 5)])


def test_noise_that_grows_with_the_mean(rng):
    covered = []
    for _ in range(3):  # One fit's coverage of a fifth follows the luck of its rows.
        x = rng.normal(size=(13_000, 5))
        mean = 100 * np.exp(0.8 * x[:, 0] + 0.3 * x[:, 1])
        y = mean * rng.lognormal(0, 0.3, 13_000)
        model = MLPRegressor(random_state=0).fit(x[:3000], y[:3000])
        x, y, mean = x[3000:], y[3000:], mean[3000:]
        low, high = model.predict_quantiles(x, [0.025, 0.975]).T
        insides = is_covered(model, x, y), (low < y) & (y < high)
        covered.append([by_fifths(inside, mean) for inside in insides])
        assert low.min() >= 0
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.94, atol=0.04)


def test_noise_that_follows_a_column_which_the_mean_ignores(rng):
    x = rng.uniform(-1, 1, size=(8000, 4))
    noise = np.exp(1.2 * x[:, 1])
    y = x[:, 0] + noise * rng.normal(size=8000)
    std = MLPRegressor(random_state=0).fit(x[:3000], y[:3000]).predict(x[3000:], True)[1]
    np.testing.assert_allclose(by_fifths(std / noise[3000:], x[3000:, 1]), 1, atol=0.2)


def test_counts_have_the_deviation_of_counts(rng):
    means, group = np.array([0.06, 0.92, 19.5]), rng.integers(3, size=6000)
    x = np.c_[group, rng.normal(size=6000)]
    model = MLPRegressor(loss="poisson", random_state=0).fit(x, rng.poisson(means[group]))
    std = model.predict(x, return_std=True)[1]
    np.testing.assert_allclose([std[group == g].mean() for g in range(3)], means**0.5, rtol=0.2)


@pytest.mark.parametrize("sizes", [[300, 300, 300, 300], [200, 250, 300, 350]])
def test_warm_starts_on_reshuffled_or_added_rows_keep_their_coverage(rng, sizes):
    x = rng.normal(size=(5000, 20))
    y = x[:, 0] + rng.normal(size=5000)
    model = MLPRegressor(warm_start=True, random_state=0)
    for rows in map(rng.permutation, sizes):
        assert is_covered(model.fit(x[rows], y[rows]), x[400:], y[400:]).mean() > 0.9


@pytest.mark.parametrize("copies", [2, 5])
def test_copies_of_rows_do_not_narrow_the_intervals(rng, copies):
    x = rng.normal(size=(3000, 4))
    y, rows = x[:, 0] + 2 * x[:, 1] + rng.normal(size=3000), np.tile(np.arange(300), copies)
    model = MLPRegressor(random_state=0).fit(x[rows], y[rows])
    assert is_covered(model, x[300:], y[300:]).mean() > 0.87


def test_a_forecast_of_a_wandering_series_is_not_too_sure(rng):
    days, shares = {"day": np.arange(500).astype("M8[D]")}, []
    for y in rng.normal(size=(6, 500)).cumsum(axis=1):
        model = MLPRegressor(random_state=0).fit({"day": days["day"][:400]}, y[:400])
        shares.append(is_covered(model, days, y)[400:].mean())
    assert np.mean(shares) > 0.7


def test_too_few_held_out_rows_give_no_interval():
    x, y = toy()
    with pytest.raises(ValueError, match=r"predict_quantiles: .* under five such rows"):
        MLPRegressor(**QUICK).fit(x, y, X_val=x[:1], y_val=y[:1]).predict_quantiles(x, [0.5])


def test_quantiles_are_skewed_as_each_group_is(rng):
    x = np.c_[rng.choice([-1, 1], 16_000), rng.normal(size=16_000)]
    y = x[:, 1] + x[:, 0] * (rng.exponential(size=16_000) - 1)
    found = MLPRegressor(random_state=0).fit(x[:4000], y[:4000]).predict_quantiles(x[4000:], LEVELS)
    for side in -1, 1:
        own, truth = found[x[4000:, 0] == side], y[4000:][x[4000:, 0] == side]
        np.testing.assert_allclose((truth[:, None] < own).mean(axis=0), LEVELS, atol=0.05)
        below, above = np.diff(own[:, ::2]).mean(axis=0)[::side]
        assert above > 2 * below


def test_quantiles_never_cross_and_come_in_the_order_asked_for(rng):
    x = rng.normal(size=(1000, 3))
    model = MLPRegressor(**QUICK).fit(x, np.c_[np.exp(x[:, 0]), x[:, 1]] + rng.random((1000, 2)))
    levels = np.r_[1e-12, 1e-4, np.linspace(0.01, 0.99, 99), 1 - 1e-9]
    found = model.predict_quantiles(30 * x[:200] ** 3, levels)
    assert found.shape == (200, 2, 102)
    assert (np.diff(found) >= 0).all()
    again = model.predict_quantiles(30 * x[:200] ** 3, levels[[50, 3]])
    np.testing.assert_allclose(again, found[..., [50, 3]])


def test_intervals_widen_away_from_the_rows(rng):
    x = rng.uniform(-1, 1, size=(1000, 2))
    model = MLPRegressor(random_state=0).fit(x, np.sin(3 * x[:, 0]) + 0.1 * rng.normal(size=1000))
    away = np.array([[0, 0], [1.5, 0], [3, 0], [10, 0]])
    assert (np.diff(model.predict(away, return_std=True)[1]) > 0.1).all()
    assert is_covered(model, away[2:], np.sin(3 * away[2:, 0])).all()


@pytest.mark.parametrize("settings", [{"solver": "lbfgs"}, {"loss": "huber"}, {"validation": True}])
def test_other_fits_cover_too(rng, settings):
    x = rng.normal(size=(6000, 3))
    y = x[:, 0] * x[:, 1] + rng.standard_t(5, 6000)
    given = {"X_val": x[1000:1600], "y_val": y[1000:1600]} if "validation" in settings else {}
    model = MLPRegressor(random_state=0, **({} if given else settings | {"max_iter": 30}))
    low, high = model.fit(x[:1000], y[:1000], **given).predict_quantiles(x[2000:], [0.05, 0.95]).T
    assert np.mean((low < y[2000:]) & (y[2000:] < high)) == pytest.approx(0.9, abs=0.04)


def test_a_posterior_has_normal_quantiles():
    x, y = toy()
    model = MLPRegressor((2,), solver="bayesian", max_iter=5, random_state=0).fit(x, y + x[::-1, 0])
    mean, std = model.predict(x, return_std=True)
    np.testing.assert_allclose(
        model.predict_quantiles(x, [0.975])[:, 0], mean + 1.959964 * std, 1e-5
    )


@pytest.mark.parametrize("levels", [[0.5, 1], [95], [], [[0.5]], [np.nan]])
def test_a_level_that_is_no_probability_is_refused(levels):
    with pytest.raises(ValueError, match="levels: expected a list of numbers between 0 and 1"):
        MLPRegressor(**QUICK).fit(*toy()).predict_quantiles(toy()[0], levels)


@pytest.mark.libraries("numpy", "cupy")
def test_intervals_are_the_same_on_every_device(on, rng):
    x = rng.normal(size=(1000, 2))
    model = MLPRegressor(**QUICK | {"n_networks": 8}).fit(x, np.exp(x.sum(axis=1)))
    x = 2 * x[:20]
    on.assert_close(
        model.predict_quantiles(on(x), LEVELS), model.predict_quantiles(x, LEVELS), float32=1e-3
    )
    on.assert_close(model.predict(on(x), True)[1], model.predict(x, True)[1], float32=1e-3)
    on.assert_close(model.jacobian(on(x)), model.jacobian(x), float32=1e-3)


@pytest.mark.parametrize(
    ("settings", "peer"),
    [
        ({"loss": "gamma"}, GammaRegressor(alpha=0)),
        ({"loss": "tweedie"}, TweedieRegressor(power=1.5, alpha=0)),
        ({"loss": "tweedie", "power": 1.2}, TweedieRegressor(power=1.2, alpha=0)),
    ],
)
def test_a_loss_for_amounts_agrees_with_its_linear_model(rng, settings, peer):
    x = rng.normal(size=(500, 2))
    y = 1e4 * rng.gamma(2, np.exp(0.5 * x[:, 0]))
    y *= 1 if settings["loss"] == "gamma" else rng.random(500) < 0.5
    ours = MLPRegressor((), solver="lbfgs", alpha=0, early_stopping=False, **settings).fit(x, y)
    np.testing.assert_allclose(ours.predict(x), peer.fit(x, y).predict(x), rtol=5e-3)


def test_rare_claims_are_priced_without_bias(rng):
    x = rng.normal(size=(12_000, 5))
    rate = 0.1 * np.exp(0.7 * x[:, 0])
    y = rng.gamma(2 * rng.poisson(rate), 500)
    found = MLPRegressor(loss="tweedie", random_state=0).fit(x[:6000], y[:6000]).predict(x[6000:])
    assert found.mean() == pytest.approx(y[:6000].mean(), rel=0.1)
    assert np.corrcoef(np.log(found), np.log(rate[6000:]))[0, 1] > 0.9


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"loss": "gamma"}, [0, 1], "y: expected targets above 0 .* use loss='tweedie'"),
        ({"loss": "tweedie"}, [-1, 1], "y: expected no negative target"),
        ({"loss": "tweedie", "power": 2}, [0, 1], "power: expected a number between 1"),
        ({"power": 1.5}, [0, 1], "power: expected None unless loss='tweedie'"),
    ],
)
def test_what_a_loss_cannot_take_is_named(settings, y, message):
    with pytest.raises(ValueError, match=message):
        MLPRegressor(**settings).fit([[0], [1]], y)


@pytest.mark.parametrize("pair", [(0.3, 0.1 + 0.2), (1, 1 - 1e-16), (0.1, float(np.float32(0.1)))])
def test_a_column_of_rounding_errors_is_constant(rng, pair):
    x = np.c_[rng.normal(size=500), rng.choice(pair, 500)]
    model = MLPRegressor(random_state=0).fit(x, rng.normal(x[:, 0], 0.3))
    np.testing.assert_allclose(
        model.predict(x.astype("f"), True), model.predict(x, True), atol=1e-3
    )
    assert model.predict(x.astype("f"), True)[1].mean() == pytest.approx(0.3, rel=0.2)


@pytest.mark.parametrize("has_one_value", [True, False])
def test_a_far_value_in_an_irrelevant_column_widens_little(rng, has_one_value):
    x = np.c_[rng.normal(size=500), np.arange(500) == 7 if has_one_value else rng.normal(size=500)]
    model = MLPRegressor(random_state=0).fit(x, rng.normal(x[:, 0], 0.3))
    assert model.predict([[0, 500], [0, -1e7]], return_std=True)[1].max() < 3


def test_the_mean_of_positive_targets_is_positive_and_inside_its_interval(rng):
    x = rng.normal(size=(3000, 3))
    y = np.maximum(x.sum(axis=1), 0) ** 2 + 0.01 * rng.random(3000) + 1e-3
    model = MLPRegressor(random_state=0).fit(x[:500], y[:500])
    mean, (low, high) = model.predict(x[500:]), model.predict_quantiles(x[500:], [0.025, 0.975]).T
    assert mean.min() > 0
    assert np.mean((low <= mean) & (mean <= high)) > 0.99
