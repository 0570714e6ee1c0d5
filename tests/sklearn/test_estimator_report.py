"""The report says what fresh rows would, and shows users' text as text."""

from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from helpers import STORED
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.linear_model import LinearRegression

import nn_xp as nn
from nn_xp.sklearn import MLPClassifier, MLPRegressor, load, save
from nn_xp.tabular.report import scores

SEED = 0
QUICK = {"hidden_layer_sizes": (16,), "n_networks": 3, "max_iter": 8, "random_state": SEED}
ROWS, FRESH = 2000, 20_000
THEIRS = {
    "RMSE": metrics.root_mean_squared_error,
    "MAE": metrics.mean_absolute_error,
    "R²": metrics.r2_score,
    "Poisson deviance": metrics.mean_poisson_deviance,
    "Gamma deviance": metrics.mean_gamma_deviance,
    "Tweedie deviance": lambda *a, **k: metrics.mean_tweedie_deviance(*a, **k, power=1.3),
    "Pinball loss": lambda *a, **k: metrics.mean_pinball_loss(*a, **k, alpha=0.8),
    "Log loss": metrics.log_loss,
    "Brier score": metrics.brier_score_loss,
    "ROC AUC": metrics.roc_auc_score,
    "Accuracy": lambda y, p, **k: metrics.accuracy_score(y, p > 0.5, **k),
}


def problem():
    rng = np.random.default_rng(SEED)
    x = rng.normal(size=(ROWS + FRESH, 5))
    return rng, x, x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 2] * x[:, 3]


def table(rows):
    return pd.DataFrame(rows).set_index("score")


def assert_agrees(rows, y, predicted, names=None):
    for name, own in table(rows).iterrows():
        if names is None or name in names:
            assert abs(THEIRS[name](y, predicted) - own["model"]) < 4 * own["standard error"], name


def test_each_score_is_scikit_learns():
    rng = np.random.default_rng(SEED)
    y, weights, predicted = rng.gamma(2, size=(3, 200))
    of_values = [
        scores.of_values(cost)
        for cost in ("poisson", "gamma", nn.costs.tweedie(1.3), nn.costs.quantile(0.8))
    ]
    cases = [(each, y, predicted) for each in of_values]
    cases.append((scores.OF_LABELS, 1.0 * (y > 2), rng.uniform(0.1, 0.9, 200).round(1)))
    for named, y, predicted in cases:
        observed = scores.Observed(y[:, None], weights / weights.sum(), np.arange(200))
        for name, score in named.items():
            expected = THEIRS[name](y, predicted, sample_weight=weights)
            assert_allclose(score(observed, predicted[:, None])[0], expected, err_msg=name)


def test_the_standard_errors_are_those_of_repeated_samples():
    rng, found = np.random.default_rng(SEED), {}
    for _ in range(300):
        chances = rng.beta(1, 3, (300, 1))
        observed = scores.Observed(
            1.0 * rng.binomial(1, chances), np.ones(300) / 300, np.arange(300)
        )
        for name, score in (scores.OF_LABELS | scores.of_values("squared_error")).items():
            value, influence = score(observed, chances)
            found.setdefault(name, []).append([value[0], observed.standard_error(influence[:, 0])])
    for values, errors in map(np.transpose, found.values()):
        assert_allclose(errors.mean(), values.std(), 0.2)


def test_a_regressors_report_holds_for_fresh_rows():
    rng, x, mean = problem()
    y = 100 + 10 * rng.normal(mean, 0.3 + 0.3 * (x[:, 4] > 0))
    model = MLPRegressor(random_state=SEED).fit(x[:ROWS], y[:ROWS])
    report, linear = model.report_, LinearRegression().fit(x[:ROWS], y[:ROWS])
    assert_agrees(report.scores, y[ROWS:], model.predict(x[ROWS:]))
    rmse = table(report.scores).loc["RMSE"]
    assert_allclose(rmse["linear model"], np.std(linear.predict(x[:ROWS]) - y[:ROWS]), 0.02)
    assert_allclose(rmse["constant"], y[:ROWS].std())
    for row in report.coverage:
        low, high = model.predict_quantiles(x[ROWS:], 0.5 + np.array([-0.5, 0.5]) * row["level"]).T
        assert abs(np.mean((low <= y[ROWS:]) & (y[ROWS:] <= high)) - row["covered"]) < 0.06
        assert_allclose(np.mean(high - low), row["mean width"], 0.1)
    bins = pd.DataFrame(report.calibration)
    assert bins["rows"].tolist() == [200] * 10
    assert_allclose(bins["observed"], bins["predicted"], 0, 2)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_a_classifiers_report_holds_for_fresh_rows(class_weight):
    rng, x, mean = problem()
    y = rng.logistic(mean - 2) > 0
    model = MLPClassifier(class_weight=class_weight, random_state=SEED).fit(x[:ROWS], y[:ROWS])
    chances, bins = model.predict_proba(x[ROWS:])[:, 1], pd.DataFrame(model.report_.calibration)
    assert_agrees(model.report_.scores, y[ROWS:], chances)
    assert_allclose(bins["observed"].mean(), y[:ROWS].mean())
    assert_allclose(bins["predicted"].mean(), chances.mean(), 0.1)


def test_many_classes_counts_and_a_validation_set():
    rng, x, mean = problem()
    y, counts = np.digitize(rng.normal(mean), [-1, 0, 1]), rng.poisson(np.exp(mean / 3))
    model = MLPClassifier(**QUICK).fit(x[:ROWS], y[:ROWS])
    assert_agrees(model.report_.scores, y[ROWS:], model.predict_proba(x[ROWS:]), ["Log loss"])
    assert_allclose(
        table(model.report_.scores)["model"]["Accuracy"], model.score(x[ROWS:], y[ROWS:]), 0.1
    )
    model = MLPRegressor(**QUICK, loss="poisson")
    model.fit(x[:ROWS], counts[:ROWS], X_val=x[-900:], y_val=counts[-900:])
    assert_agrees(model.report_.scores, counts[ROWS:], model.predict(x[ROWS:]))
    assert "Scores on 900 held-out rows" in repr(model.report_)


def test_new_and_known_groups_have_their_own_scores():
    rng, group = np.random.default_rng(SEED), np.arange(4000) % 200
    x = np.c_[rng.normal(size=4000), group]
    y = rng.normal(x[:, 0] + rng.normal(size=200)[group], 0.3)
    is_seen, is_early = group < 100, np.arange(4000) < 2000
    rows = is_seen & is_early
    model = MLPRegressor(random_state=SEED).fit(x[rows], y[rows], groups=group[rows])
    for own, fresh in (
        (model.report_.scores, ~is_seen),
        (model.report_.known_group_scores, is_seen & ~is_early),
    ):
        found = np.std(model.predict(x[fresh]) - y[fresh])
        assert_allclose(table(own)["model"]["RMSE"], found, 0.3)


def test_a_common_row_with_either_label_is_spread_over_the_folds():
    """Otherwise the network that holds out one label's copies learns only the other's."""
    rng, x, mean = problem()
    x[::8], mean[::8] = -9, 0
    y = rng.logistic(2 * mean) > 0
    model = MLPClassifier(random_state=SEED).fit(x[:ROWS], y[:ROWS])
    assert_agrees(model.report_.scores, y[ROWS:], model.predict_proba(x[ROWS:])[:, 1])
    assert table(model.report_.scores)["standard error"]["Log loss"] < 0.03


def test_a_quantile_is_calibrated_against_that_quantile():
    rng, x, _ = problem()
    model = MLPRegressor(**QUICK, loss="quantile", quantile=0.8)
    bins = pd.DataFrame(model.fit(x[:4000], rng.normal(x[:4000, 0])).report_.calibration)
    assert_allclose(bins["observed"], bins["predicted"], 0, 0.4)


def test_what_few_rows_cannot_show_is_left_blank():
    _, x, _ = problem()
    model, y = MLPClassifier(**QUICK), np.arange(400) < 2
    assert np.isnan(table(model.fit(x[:400], y).report_.scores)["standard error"]["ROC AUC"])
    found = table(model.fit(x[:400], y, X_val=x[-50:], y_val=y[-50:]).report_.scores)
    assert np.isnan(found["model"]["ROC AUC"])
    assert_allclose(found["constant"]["Log loss"], -np.log(398 / 400))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_users_text_stays_text():
    from matplotlib import pyplot

    names = ["<script>alert(1)</script>", r"$\bad{$ & co", "two\nlines\x1b[31m", "größe"]
    _, x, mean = problem()
    x = pd.DataFrame(x[:200, :4], columns=names)
    model = MLPClassifier(**QUICK).fit(x, np.where(mean[:200] > 0, "<img src=x>", "<b>"))
    report = model.report_
    page = Page(report._repr_html_() + model.columns_._repr_html_())
    assert page.tags == {"div", "h4", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert {*names[:2], r"two\nlines\x1b[31m", "größe"} <= set(page.texts)
    assert report.to_html().isascii()
    assert "\x1b" not in str(report)
    figure = report.plot()
    figure.canvas.draw()
    assert [ax.get_title() for ax in figure.axes] == ["Importance", "Calibration"]
    assert names[1] in [label.get_text() for label in figure.axes[0].get_yticklabels()]
    pyplot.close(figure)


def test_it_is_saved_and_goes_stale_with_partial_fit(tmp_path):
    _, x, mean = problem()
    model = MLPRegressor(**QUICK).fit(x[:200], np.c_[mean, 1 + 0 * mean][:200])
    save(tmp_path / "model", model)
    assert str(nn.load_predictor(tmp_path / "model").report_) == str(model.report_)
    assert pd.DataFrame(model.report_.columns)["importance"].tolist() == [
        *model.feature_importances_
    ]
    report = model.partial_fit(x[:50], np.c_[mean, mean][:50]).report_
    assert report.scores == report.calibration == report.coverage == []
    assert "There are no scores" in str(report)
    assert "city" in str(load(STORED / "version_2" / "surrogate.safetensors").report_)
