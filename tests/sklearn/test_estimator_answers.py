"""The defaults do no worse than a constant or a straight line, and use every ordinary column."""

import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import peak_bytes, toy
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from nn_xp.fitting.epochs import Epochs
from nn_xp.sklearn import MLPClassifier, MLPRegressor
from nn_xp.tabular.recipes.minibatch import AdamRecipe

SEED = 0
QUICK = {"hidden_layer_sizes": (8,), "n_networks": 2, "max_iter": 2, "random_state": 0}


@pytest.fixture
def rng():
    return np.random.default_rng(SEED)


def rmse(found, truth):
    return float(np.sqrt(np.mean((found - np.asarray(truth)) ** 2)))


def fitted(x, y, rows, **settings):
    return MLPRegressor(random_state=0, **settings).fit(x[:rows], y[:rows])


@pytest.mark.parametrize("seed", [4, 5, 6])
def test_a_rare_class_is_as_well_judged_as_by_logistic_regression(seed):
    rng = np.random.default_rng(SEED + seed)
    x = rng.normal(size=(23_000, 10))
    y = rng.random(23_000) < 1 / (1 + np.exp(5.5 - x[:, 0] - x[:, 1]))
    ours, theirs = (
        log_loss(y[3000:], model.fit(x[:3000], y[:3000]).predict_proba(x[3000:]))
        for model in (MLPClassifier(random_state=0), LogisticRegression())
    )
    assert ours < log_loss(y[3000:], np.full(20_000, y[:3000].mean()))
    assert ours < 1.08 * theirs


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.98, 0.02], [0.9, 0.08, 0.02]])
def test_labels_that_are_noise_get_their_shares(rng, shares):
    x, y = rng.normal(size=(6000, 10)), rng.choice(len(shares), 6000, p=shares)
    found = MLPClassifier(random_state=0).fit(x[:1000], y[:1000]).predict_proba(x[1000:])
    constant = np.tile(np.bincount(y[:1000]) / 1000, (5000, 1))
    assert log_loss(y[1000:], found) < 1.04 * log_loss(y[1000:], constant)


@pytest.mark.parametrize("positives", [1, 2])
def test_a_class_of_a_row_or_two_keeps_its_share(rng, positives):
    x, y = rng.normal(size=(2000, 4)), np.arange(300) < positives
    found = MLPClassifier(random_state=0).fit(x[:300], y).predict_proba(x[300:])[:, 1]
    assert 0.3 < found.mean() / y.mean() < 3


def test_tiny_tables_of_noise_mostly_get_their_shares(rng):
    x, y, losses = rng.normal(size=(1000, 4)), np.arange(1000) % 2, []
    for rows in np.arange(96).reshape(12, 8):
        found = MLPClassifier(random_state=0).fit(x[rows], y[rows]).predict_proba(x[100:])
        losses.append(log_loss(y[100:], found))
    assert np.median(losses) < 0.8


def test_a_few_cells_that_repeat_are_all_learnt(rng):
    x = rng.integers(2, size=(1000, 5))
    y = x.sum(axis=1) % 2
    assert MLPClassifier(random_state=0).fit(x, y).score(x, y) == 1


@pytest.mark.parametrize(("rows", "columns"), [(60, 5), (150, 100), (100, 400)])
def test_a_linear_target_is_fitted_about_as_well_as_by_ridge_regression(rng, rows, columns):
    x = rng.normal(size=(2000, columns)).cumsum(axis=1)  # Neighbours are alike, as in a spectrum.
    y = x @ rng.normal(size=columns) + rng.normal(size=2000)
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-5, 3, 17))).fit(x[:rows], y[:rows])
    ours, theirs = (rmse(m.predict(x[rows:]), y[rows:]) for m in (fitted(x, y, rows), ridge))
    assert ours < 1.25 * theirs


def test_a_straight_line_goes_on_beyond_the_rows(rng):
    x = rng.uniform(size=(500, 2))
    model = fitted(x, 3 * x[:, 0] + 0.1 * rng.normal(size=500), 500)
    np.testing.assert_allclose(model.predict([[10, 0.5], [-5, 0.5]]), [30, -15], rtol=0.06)


def test_an_irrelevant_category_does_no_harm(rng):
    frame = pd.DataFrame(rng.normal(size=(5500, 4)), columns=list("abcd"))
    truth = frame.a + np.sin(2 * frame.b) + frame.c * frame.d
    y = truth + rng.normal(size=5500)
    wider = frame.assign(id=[f"u{i}" for i in rng.integers(250, size=5500)])
    plain, found = (
        rmse(fitted(x, y, 1500).predict(x[1500:]), truth[1500:]) for x in (frame, wider)
    )
    assert found < 1.1 * plain


@pytest.mark.parametrize("form", ["text", "declared", "mask"])
def test_thousands_of_levels_are_learnt(rng, form):
    codes = rng.integers(3000, size=28_000)
    y = rng.normal(size=3000)[codes] + 0.1 * rng.normal(size=28_000)
    x = np.c_[rng.normal(size=28_000), codes]
    if form == "text":
        x = pd.DataFrame({"noise": x[:, 0], "shop": [f"s{code}" for code in codes]})
    declared = {"text": "from_dtype", "declared": [1], "mask": [False, True]}[form]
    model = fitted(x, y, 24_000, categorical_features=declared, max_iter=2)
    assert model.score(x[24_000:], y[24_000:]) > 0.95


def test_a_warm_start_on_a_few_rows_keeps_the_effects(rng):
    codes = rng.integers(200, size=4000)
    x, y = codes[:, None], rng.normal(size=200)[codes] + 0.1 * rng.normal(size=4000)
    model = fitted(x, y, 3000, categorical_features=[0], max_iter=3, warm_start=True)
    assert model.fit(x[3000:3100], y[3000:3100]).score(x[3100:], y[3100:]) > 0.95


def test_levels_tell_many_classes_apart(rng):
    codes = rng.integers(600, size=6000)
    x, y = pd.DataFrame({"code": codes}), rng.integers(30, size=600)[codes]
    model = MLPClassifier(categorical_features=["code"], max_iter=20, random_state=0)
    assert model.fit(x[:5000], y[:5000]).score(x[5000:], y[5000:]) > 0.97


def test_free_text_is_used_by_its_words(rng):
    words = ["".join(letters) for letters in rng.choice(list("abcdefghij"), (500, 6))]
    picks, worth = rng.integers(500, size=(4000, 8)), rng.normal(size=500)
    x = pd.DataFrame({"note": [" ".join(words[i] for i in row) for row in picks]})
    y = worth[picks].sum(axis=1) + 0.3 * rng.normal(size=4000)
    model = fitted(x, y, 3000, max_iter=5)
    assert model.score(x[3000:].map(str.upper) + "!", y[3000:]) > 0.85


@pytest.mark.parametrize("form", ["date", "text", "numbers"])
def test_a_forecast_follows_the_trend_and_the_calendar(rng, form):
    t = np.arange(4 * 365)
    y = (
        100
        + 0.1 * t
        + 10 * (t % 7 > 4)
        + 10 * np.sin(2 * np.pi * t / 365)
        + rng.normal(0, 3, len(t))
    )
    dates = pd.DataFrame({"day": pd.date_range("2018-01-01", periods=len(t))})
    x = {"date": dates, "text": dates.astype(str), "numbers": np.c_[t, t % 7, t % 365]}[form]
    mean, std = fitted(x, y, 1095).predict(x[1095:], return_std=True)
    assert rmse(mean, y[1095:]) < 5
    assert np.mean(abs(mean - y[1095:]) < 1.96 * std) > 0.85
    assert std.mean() < 6


def test_the_time_of_day_and_a_holiday_are_learnt(rng):
    when = pd.Series(pd.Timestamp("2015-01-01") + pd.to_timedelta(rng.uniform(0, 1500, 7000), "D"))
    is_holiday = (when.dt.month == 7) & (when.dt.day == 4)
    truth = 2.0 * when.dt.hour.between(8, 16) - 6.0 * is_holiday
    model = fitted(when.to_frame("when"), truth + 0.3 * rng.normal(size=7000), 7000, max_iter=15)
    later = pd.to_datetime(["2019-07-04 12:00", "2019-07-11 12:00", "2019-07-11 03:00"])
    np.testing.assert_allclose(model.predict({"when": later.to_numpy()}), [-4, 2, 0], atol=1.5)


def test_a_heavy_tail_is_followed_and_wild_cells_elsewhere_are_not(rng):
    x = rng.normal(size=(12_000, 8))
    is_late, is_wild = rng.random((2, 12_000)) < [[0.01], [0.003]]
    x[:, 0] += is_late * rng.uniform(15, 70, 12_000)
    x[:, 2] += is_wild * 10 ** rng.uniform(2, 7, 12_000)
    x[2000:2020, 3], is_wild[2000:2020] = -1e6, True
    truth = x[:, 0] + np.sin(2 * x[:, 1])
    found = fitted(x, truth + rng.normal(size=12_000), 2000).predict(x)
    is_new = np.arange(12_000) >= 2000
    assert rmse(found[is_new & is_late], truth[is_new & is_late]) < 1.5
    assert rmse(found[is_new & is_wild], truth[is_new & is_wild]) < 0.6


def test_a_network_learns_nothing_from_the_targets_that_it_holds_out(rng, monkeypatch):
    """Neither through the effects of levels and words, nor through its line."""
    codes, size = rng.integers(60, size=600), rng.normal(size=600)
    notes = [f"{'abc'[code % 3]} very {'defgh'[code % 5]} {i}" for i, code in enumerate(codes)]
    x = pd.DataFrame({"size": size, "shop": [f"s{code}" for code in codes], "note": notes})
    y, seen = 3 * size + np.sin(codes) + codes % 3, []
    train = AdamRecipe.train

    def spy(recipe, settings, encoding, run):
        data, picks, validation = run.objective.data, run.objective.data.picks[0], run.validation
        seen.append((validation.data.picks[0], data.x[picks], data.offsets[picks], data.y[picks]))
        return train(recipe, settings, encoding, run)

    monkeypatch.setattr(AdamRecipe, "train", spy)
    model = MLPRegressor(**QUICK).fit(x, y)
    assert all(table.any() for table in model.encoder_.target.effects)
    held, runs = seen[0][0], len(seen)
    y[held] = rng.permutation(y[held])  # Their mean and scale stay as they were.
    MLPRegressor(**QUICK).fit(x, y)
    for before, after in zip(seen[0], seen[runs], strict=True):
        np.testing.assert_allclose(after, before, atol=1e-5)


def test_the_slopes_of_a_smooth_function_can_be_trusted(rng):
    x = rng.uniform(-2, 2, size=(3000, 3))
    y = np.sin(2 * x[:, 0]) + x[:, 1] ** 2 + 0.05 * rng.normal(size=3000)
    inner = 0.85 * x[2000:]
    truth = np.c_[2 * np.cos(2 * inner[:, 0]), 2 * inner[:, 1], 0 * inner[:, 2]]
    assert rmse(fitted(x, y, 2000).jacobian(inner), truth) < 0.1 * rmse(0, truth)


def test_the_slope_across_a_jump_adds_up_to_its_height(rng):
    x, grid = rng.uniform(size=(2000, 1)), np.linspace(0.25, 0.75, 501)[:, None]
    slopes = fitted(x, 2.0 * (x[:, 0] > 0.5), 2000).jacobian(grid)[:, 0]
    assert slopes[250] > 5
    assert slopes.mean() / 2 == pytest.approx(2, rel=0.2)


def test_thousands_of_classes_are_predicted_in_bounded_memory(rng):
    x, y = rng.normal(size=(25_000, 3)), np.arange(6000) % 3000
    model = MLPClassifier(**QUICK | {"max_iter": 1}).fit(x[:6000], y)
    assert peak_bytes(lambda: model.predict(x[:10_000])) < 60e6


def test_a_column_of_identifiers_as_labels_is_refused(rng):
    with pytest.raises(ValueError, match="y: expected at most 10,000 classes, found 50,000"):
        MLPClassifier().fit(rng.normal(size=(50_000, 2)), np.arange(50_000).astype(str))


def test_another_thread_sees_the_old_model_until_the_fit_ends(monkeypatch):
    x, y = toy()
    model, answers, iterate = MLPRegressor(**QUICK).fit(x, y), [], Epochs.iterate
    before = model.predict(x, return_std=True)

    def with_a_visitor(*arguments):
        visitor = threading.Thread(target=lambda: answers.append(model.predict(x, return_std=True)))
        visitor.start()
        visitor.join()
        return iterate(*arguments)

    monkeypatch.setattr(Epochs, "iterate", with_a_visitor)
    model.fit(5 * x[:, :2], -100 * y)
    assert len(answers) >= 2
    np.testing.assert_array_equal(answers, [before] * len(answers))


def test_each_member_is_judged_with_its_own_line(rng):
    """The validation loss of training is that of the predictor, for one member of several."""
    x = rng.normal(size=(400, 2))
    y = 5 * x[:, 0] + rng.normal(size=400)
    model = MLPRegressor(**QUICK, warm_start=True).fit(x, y)
    start = model.predictor_
    model.set_params(learning_rate_init=1e-9, max_iter=1).fit(x, y, X_val=x[:50], y_val=y[:50])
    for member, loss in enumerate(model.result_.history["validation_loss"][-1]):
        line = replace(start.line, weights=start.line.weights[[member]])
        result = replace(start.result, params=start.result.params[[member]])
        found = replace(start, line=line, result=result).predict(x[:50])
        assert loss == pytest.approx(rmse(found, y[:50]) ** 2 / y.var() / 2, rel=1e-4)


def test_every_kind_of_column_trains_on_the_named_gpu(gpu, rng):
    codes = rng.integers(40, size=240)
    x = pd.DataFrame(
        {
            "size": rng.normal(size=240),
            "day": pd.date_range("2020-01-01", periods=240),
            "shop": [f"shop {'abcde'[code % 5]} {code}" for code in codes],
        }
    )
    y = 3 * x["size"] + codes % 5 + np.arange(240) / 50
    found, expected = (
        MLPRegressor(**QUICK, device=device).fit(x, y).predict_quantiles(x, [0.1, 0.9])
        for device in (gpu, None)
    )
    np.testing.assert_allclose(found, expected, atol=0.1)


def test_several_marks_of_failed_runs_are_named(rng):
    y = np.r_[rng.normal(1, 0.1, 500), -9999, -999, 9999, -8888]
    with pytest.warns(UserWarning, match="4 target.*-9999 in row 500, -999 .* 9999 .* -8888"):
        MLPRegressor(**QUICK).fit(rng.normal(size=(504, 2)), y)


@pytest.mark.parametrize("noise", ["relative", "counts"])
def test_series_of_very_different_sizes_are_each_fitted_and_forecast(rng, noise):
    sizes, days = np.r_[25, rng.lognormal(6, 1.5, 44)], pd.date_range("2010", periods=84, freq="MS")
    shop, month = np.divmod(np.arange(45 * 84), 84)
    growth = np.exp(rng.normal(0.3, 0.3, 45)[shop] * (month / 72 - 0.6))
    truth = sizes[shop] * growth * (1 + 0.2 * np.sin(month * np.pi / 6))
    y = rng.poisson(truth) if noise == "counts" else truth * rng.lognormal(0, 0.1, len(truth))
    x = pd.DataFrame({"shop": [f"s{each}" for each in shop], "month": days[month]})
    is_past = (month < 72) & ((shop > 0) | (month >= 20))  # The smallest shop opened late.
    model, late = MLPRegressor(random_state=0).fit(x[is_past], y[is_past]), is_past & (shop == 0)
    assert model.predict(x[late]).mean() == pytest.approx(y[late].mean(), rel=0.15)
    mean, bounds = (
        model.predict(x[month >= 72]),
        model.predict_quantiles(x[month >= 72], [0.025, 0.975]),
    )
    assert ((bounds[:, 0] < mean) & (mean < bounds[:, 1]) & (mean > 0)).all()
    assert np.median(abs(mean / truth[month >= 72] - 1)) < 0.12


@pytest.mark.parametrize("levels", [15, 100])
@pytest.mark.parametrize("later", ["skewed", "new"])
def test_a_warm_start_is_near_a_fit_on_all_the_rows(rng, levels, later):
    effects = np.r_[np.sort(rng.normal(size=levels)), rng.normal(0.5, size=50)]
    shares = 1 / np.arange(1, levels + 1) ** 1.5
    more = {
        "skewed": rng.choice(levels, 1000, p=shares / shares.sum()),
        "new": rng.integers(50, size=1000) + levels,
    }
    codes = np.r_[rng.integers(levels, size=2000), more[later]]
    codes = np.r_[codes, rng.choice(np.unique(codes), 3000)]
    x = pd.DataFrame({"shop": [f"s{code}" for code in codes], "x": rng.normal(size=6000)})
    y = effects[codes] + np.sin(2 * x["x"]) + 0.3 * rng.normal(size=6000)
    warm = fitted(x, y, 2000, warm_start=True).fit(x[2000:3000], y[2000:3000])
    found, best = (rmse(m.predict(x[3000:]), y[3000:]) for m in (warm, fitted(x, y, 3000)))
    assert found < 1.2 * best
