import copy
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import differences, toy
from sklearn import neural_network
from sklearn.base import clone
from sklearn.datasets import load_iris, make_classification, make_multilabel_classification
from sklearn.metrics import recall_score
from sklearn.model_selection import train_test_split
from sklearn.utils.class_weight import compute_sample_weight

import nn_xp as nn
from nn_xp.backend import to_numpy
from nn_xp.sklearn import MLPClassifier, MLPRegressor, from_sklearn

X, Y = toy()
IRIS = load_iris(return_X_y=True)
SOLVERS = ["adam", "sgd", "lbfgs", "cg", "rprop", "lm", "bayesian"]
SMALL = {"hidden_layer_sizes": (8,), "n_networks": 2, "max_iter": 15, "random_state": 0}


@pytest.mark.parametrize(
    ("factor", "shift"), [(1, 0), (1e-4, 0), (1e4, 1e6), (1e-200, 0), (1, 1e9)]
)
def test_targets_in_any_units(factor, shift):
    x, y = X.astype("float32") if shift == 1e9 else X, Y * factor + shift
    predicted = (MLPRegressor(random_state=0).fit(x, y).predict(x) - shift) / factor
    assert np.mean((predicted - Y) ** 2) < 0.01 * Y.var()


@pytest.mark.parametrize("seed", range(5))
def test_iris_with_early_stopping(seed):
    x, held_x, y, held_y = train_test_split(
        *IRIS, test_size=0.4, stratify=IRIS[1], random_state=seed
    )
    model = MLPClassifier(early_stopping=True, random_state=seed).fit(x, y)
    assert model.score(held_x, held_y) > 0.9
    assert len(model.loss_curve_) == len(model.validation_loss_curve_) == model.n_iter_


def test_the_users_validation_set_chooses_the_epoch():
    model = MLPRegressor(n_networks=1, n_iter_no_change=3, encoding="standard", random_state=0)
    model.fit(X, Y, X_val=X, y_val=Y / 2)
    assert model.n_iter_ == np.argmin(model.validation_loss_curve_) + 1 + 3 < 10
    error = np.mean((model.predict(X) - Y / 2) ** 2) / Y.var() / 2
    assert error == pytest.approx(min(model.validation_loss_curve_), rel=1e-4)


@pytest.mark.parametrize("rows", [2, 3, 20])
def test_early_stopping_with_a_frame_text_labels_and_few_rows(rows):
    frame = pd.DataFrame({"size": np.arange(rows) % 2 + np.arange(rows) / 100})
    labels = pd.Series(["small", "large"] * rows)[:rows]
    assert (
        MLPClassifier(early_stopping=True, random_state=0).fit(frame, labels).score(frame, labels)
        == 1
    )
    assert np.isfinite(
        MLPRegressor(early_stopping=True).fit(frame, frame["size"]).predict(frame)
    ).all()


def test_partial_fit_goes_on_from_the_best_weights():
    x, y = IRIS
    model = MLPClassifier(early_stopping=True, warm_start=True, random_state=0).fit(x, y)
    before, epochs = model.predict_proba(x), model.n_iter_
    model.set_params(learning_rate_init=1e-7).partial_fit(x[:60], y[:60])
    assert 0 < np.abs(model.predict_proba(x) - before).max() < 1e-3
    assert model.n_iter_ == epochs + 1
    with pytest.raises(ValueError, match=r"y: expected labels among \[0, 1, 2\], found 7"):
        model.partial_fit(x[:2], [0, 7])


def test_partial_fit_alone_learns():
    regressor, classifier = MLPRegressor(random_state=0), MLPClassifier(random_state=0)
    for rows in np.split(np.arange(200), 2) * 15:
        regressor.partial_fit(X[rows], 100 * Y[rows])
        classifier.partial_fit(X[rows], Y[rows] > 0, classes=[False, True])
    assert regressor.score(X, 100 * Y) > 0.95
    assert classifier.score(X, Y > 0) > 0.95


def test_warm_start_goes_on():
    model = MLPRegressor(**SMALL | {"max_iter": 3}, warm_start=True).fit(X, Y).fit(X, Y)
    assert model.n_iter_ == 6
    assert model.loss_curve_[3] < model.loss_curve_[0] / 2
    with pytest.raises(ValueError, match=r"hidden_layer_sizes: expected \(8,\)"):
        model.set_params(hidden_layer_sizes=(9,)).fit(X, Y)


def test_a_failed_fit_leaves_the_fitted_model_as_it_was():
    model = MLPRegressor(**SMALL).fit(X, Y)
    before = model.predict(X)
    with pytest.raises(ValueError, match="infinity"):
        model.set_params(encoding="standard").fit(np.full((200, 2), np.inf), 1000 * Y)
    np.testing.assert_array_equal(model.predict(X), before)


def test_log_probabilities_stay_finite():
    model = MLPClassifier(activation="relu", solver="lbfgs", alpha=0, random_state=0)
    model.fit([[-2], [-1], [1], [2]], [0, 0, 1, 1])
    logs, odds = model.predict_log_proba([[10], [1e6]]), model.decision_function([[10], [1e6]])
    assert np.isfinite(logs).all()
    assert odds[1] > 1000
    np.testing.assert_allclose(odds, logs[:, 1] - logs[:, 0])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.libraries("numpy", "cupy")
def test_every_solver_reports_stops_early_and_keeps_the_float_type(on, solver, capsys):
    settings = SMALL | {"solver": solver, "verbose": True, "early_stopping": True, "max_iter": 25}
    if solver == "bayesian":  # Each network's first step is three short fits.
        settings |= {"n_networks": 1, "hidden_layer_sizes": (4,)}
    regressor = MLPRegressor(**settings).fit(on(X), on(Y))
    assert ", validation " in capsys.readouterr().err
    assert np.corrcoef(on.get(regressor.predict(on(X))), Y)[0, 1] > 0.97
    assert on.get(regressor.predict(on(X), return_std=True)[1]).shape == (200,)
    assert on.get(regressor.jacobian(on(X))).shape == (200, 4)
    classifier = MLPClassifier(**settings).fit(on(IRIS[0]), on(IRIS[1]))
    assert classifier.score(on(IRIS[0]), on(IRIS[1])) > 0.9
    np.testing.assert_allclose(on.get(classifier.predict_proba(on(IRIS[0]))).sum(axis=1), 1, 1e-5)
    assert type(classifier.predict(on(IRIS[0]))) is type(on(X))


@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "lbfgs", "dropout": 0.1},
        {"solver": "lm", "batch_size": 10},
        {"solver": "cg", "learning_rate_init": 0.1},
        {"solver": "adam", "tol": 1e-3},
        {"solver": "adam", "momentum": 0.9},
        {"early_stopping": False, "n_iter_no_change": 3},
        {"solver": "bayesian", "n_iter_no_change": 3},
        {"quantile": 0.9},
        {"loss": "quantile", "quantile": 2},
        {"solver": "newton"},
        {"loss": "mse"},
        {"max_iter": 0},
    ],
)
def test_a_setting_that_cannot_be_honoured_raises(settings):
    with pytest.raises(ValueError, match=f"^{list(settings)[-1]}: expected"):
        MLPRegressor(**settings).fit(X, Y)


def test_balanced_class_weights_are_the_matching_sample_weights():
    data = make_classification(4000, 6, weights=[0.975], flip_y=0, class_sep=1.2, random_state=0)
    x, held_x, y, held_y = train_test_split(*data, test_size=0.5, stratify=data[1], random_state=0)
    balanced = MLPClassifier(class_weight="balanced", random_state=0).fit(x, y)
    weighted = MLPClassifier(random_state=0).fit(x, y, compute_sample_weight("balanced", y))
    np.testing.assert_array_equal(balanced.predict_proba(held_x), weighted.predict_proba(held_x))
    assert recall_score(held_y, balanced.predict(held_x)) > 0.75


def test_rows_without_weight_have_no_effect():
    x, y, weights = np.r_[X, 1e6 * X], np.r_[Y, Y + 1e6], np.repeat([1, 0], 200)
    found = MLPRegressor(**SMALL).fit(x, y, weights).predict(X)
    np.testing.assert_allclose(found, MLPRegressor(**SMALL).fit(X, Y).predict(X), atol=1e-4)


def test_multi_label():
    x, y = make_multilabel_classification(300, 10, n_classes=3, length=200, random_state=0)
    model = MLPClassifier(random_state=0).fit(x, y)
    assert model.predict_proba(x).shape == model.decision_function(x).shape == (300, 3)
    assert np.mean(model.predict(x) == y) > 0.9


def test_absolute_error_finds_the_median():
    model = MLPRegressor(loss="absolute_error", random_state=0).fit(
        np.ones((5, 1)), [0, 0, 0, 0, 100]
    )
    assert abs(model.predict([[1]])[0]) < 0.5


def test_the_other_losses():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(2000, 1))
    counts, noisy = rng.poisson(50 * np.exp(x[:, 0])), x[:, 0] + rng.normal(size=2000)
    found = MLPRegressor(**SMALL, loss="poisson").fit(x, counts).predict(x)
    np.testing.assert_allclose(found, 50 * np.exp(x[:, 0]), rtol=0.08)
    found = MLPRegressor(**SMALL, loss="quantile", quantile=0.9).fit(x, noisy).predict(x)
    assert np.mean(noisy < found) == pytest.approx(0.9, abs=0.03)
    spoilt = np.where(np.arange(2000) % 50, x[:, 0], 20)
    for loss in "huber", nn.huber(0.1):
        assert MLPRegressor(**SMALL, loss=loss).fit(x, spoilt).score(x, x[:, 0]) > 0.95


def test_the_jacobian_is_in_the_users_units():
    units = np.array([1, 1e3, 1e-2, 5])
    model = MLPRegressor(random_state=0).fit(X * units + 1e4, Y * 1e4)
    np.testing.assert_allclose(
        model.jacobian(X * units + 1e4).mean(axis=0) * units / 1e4, [2, 3, 0, 1], atol=0.15
    )


@pytest.mark.parametrize("encoding", ["standard", None])
def test_the_jacobian_is_that_of_predict(encoding):
    model = MLPRegressor(**SMALL, activation="tanh", encoding=encoding).fit(X, np.c_[Y, 9 * Y**2])
    x, result = X[:5] + 0.01, model.result_
    exact = replace(model.predictor_, result=replace(result, params=result.params.astype(float)))
    expected = differences(lambda shift: exact.predict(x + shift), np.zeros(4))
    np.testing.assert_allclose(model.jacobian(x), expected, atol=1e-5)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_the_jacobian_of_a_wide_table_is_exact_through_the_line_and_the_effects(form):
    rng = np.random.default_rng(0)
    x = np.c_[X, rng.normal(size=(200, 260)) * (rng.random((200, 260)) < 0.2)]
    y = np.exp(0.2 * Y + 0.3 * x[:, 4:24].sum(axis=1))
    model = MLPRegressor(**SMALL, activation="tanh", loss="gamma").fit(form(x), y)
    rows, result = 0.9 * x[:3] + 0.001, model.result_
    exact = replace(model.predictor_, result=replace(result, params=result.params.astype(float)))
    expected = differences(lambda shift: exact.predict(rows + shift), np.zeros(264), step=1e-7)
    np.testing.assert_allclose(model.jacobian(rows), expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("solver", ["adam", "bayesian"])
def test_intervals_cover(solver):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 3))
    y = 100 * (np.sin(x[:, 0]) + x[:, 1] + 0.3 * rng.normal(size=3000))
    model = MLPRegressor(solver=solver, random_state=0).fit(x[:500], y[:500])
    mean, std = model.predict(x[500:], return_std=True)
    assert 0.90 <= np.mean(np.abs(mean - y[500:]) < 1.96 * std) <= 0.98


def test_intervals_are_never_made_from_training_errors():
    with pytest.raises(ValueError, match="return_std: expected a fit with rows held out"):
        MLPRegressor(**SMALL, early_stopping=False).fit(X, Y).predict(X, return_std=True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("kind", "settings", "y"),
    [
        ("MLPClassifier", {"activation": "logistic"}, np.where(Y > 0, "yes", "no")),
        ("MLPClassifier", {"solver": "lbfgs"}, np.digitize(Y, [-2, 2])),
        ("MLPClassifier", {"activation": "tanh"}, (X[:, :3] > 0).astype(int)),
        ("MLPRegressor", {"solver": "sgd"}, Y),
        ("MLPRegressor", {"activation": "identity"}, X[:, :2]),
        ("MLPRegressor", {"loss": "poisson"}, np.abs(Y)),
    ],
)
def test_a_converted_model_predicts_the_same(kind, settings, y):
    x = pd.DataFrame(X, columns=list("abcd"))
    if not settings.keys() <= getattr(neural_network, kind)().get_params().keys():
        pytest.skip("this scikit-learn's MLP has no Poisson loss")
    theirs = getattr(neural_network, kind)(
        hidden_layer_sizes=(6, 5), max_iter=20, random_state=0, **settings
    )
    ours = from_sklearn(theirs.fit(x, y))
    method = "predict" if kind == "MLPRegressor" else "predict_proba"
    np.testing.assert_allclose(getattr(ours, method)(x), getattr(theirs, method)(x), atol=1e-12)
    assert ours.score(x, y) == pytest.approx(theirs.score(x, y))
    assert ours.set_params(warm_start=True).fit(x, y).n_iter_ == 20


def test_a_plain_network_is_the_cores():
    model = MLPRegressor((5,), encoding=None, n_networks=1, early_stopping=False).fit(X, Y)
    np.testing.assert_allclose(model.predict(X), model.net_(model.result_.params[0], X)[:, 0])


def test_a_frame_trains_on_the_named_gpu(gpu):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(kind=np.where(Y > 0, "p", "n"))
    settings = SMALL | {"max_iter": 2}
    found = MLPRegressor(**settings, device=gpu).fit(frame, Y).predict(frame)
    assert isinstance(found, np.ndarray)
    np.testing.assert_allclose(
        found, MLPRegressor(**settings).fit(frame, Y).predict(frame), atol=1e-2
    )
    labels = (
        MLPClassifier(**settings)
        .fit(nn.to_device(X, gpu), frame["kind"])
        .predict(nn.to_device(X, gpu))
    )
    assert set(to_numpy(labels)) == {"p", "n"}


def test_short_warm_starts_never_undo_a_fit():
    model = MLPRegressor(random_state=0).fit(X, Y).set_params(warm_start=True, max_iter=1)
    assert model.fit(X, Y).score(X, Y) > 0.99
    assert model.set_params(learning_rate_init=0.1).fit(X, Y).score(X, Y) > 0.99


def test_partial_fit_row_by_row():
    model = MLPRegressor((16,), n_networks=1, learning_rate_init=0.01, random_state=0)
    for row in [*range(200)] * 2:
        model.partial_fit(X[[row]], Y[[row]])
    assert model.score(X, Y) > 0.9


def test_partial_fit_leaves_no_stale_intervals():
    with pytest.raises(ValueError, match="return_std"):
        MLPRegressor(**SMALL).fit(X, Y).partial_fit(X, -Y).predict(X, return_std=True)


@pytest.mark.parametrize("loss", ["huber", "absolute_error"])
def test_robust_losses_ignore_a_wild_target(loss):
    assert MLPRegressor(loss=loss, random_state=0).fit(X, np.r_[1e9, Y[1:]]).score(X, Y) > 0.98


def test_only_the_proportions_of_the_weights_matter():
    model = MLPRegressor(**SMALL, solver="lbfgs")
    np.testing.assert_allclose(
        model.fit(X, Y, np.full(200, 1e-8)).predict(X), model.fit(X, Y).predict(X), atol=1e-6
    )


@pytest.mark.parametrize("rate", [20, 1000])
def test_bayesian_counts_have_their_own_noise(rate):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1300, 2))
    truth = rate * np.exp(0.1 * x[:, 0])
    counts = rng.poisson(truth)
    model = MLPRegressor((3,), solver="bayesian", loss="poisson", random_state=0).fit(
        x[:300], counts[:300]
    )
    mean, std = model.predict(x[300:], return_std=True)
    assert model.score(x, truth) > 0.8
    assert 0.90 <= np.mean(np.abs(mean - counts[300:]) < 1.96 * std) <= 0.98


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"solver": "lm", "loss": "quantile"}, "^loss: .*'huber'.* with solver='lm'"),
        ({"solver": "bayesian", "loss": "huber"}, "^loss: .* with solver='bayesian'"),
        ({"solver": "lm", "hidden_layer_sizes": (99, 99)}, "^hidden_layer_sizes: .*'lbfgs'"),
    ],
)
def test_a_solvers_refusal_names_the_estimators_settings(settings, message):
    x = np.random.default_rng(0).normal(size=(8000, 2))  # Too many for the space of residuals.
    with pytest.raises(ValueError, match=message):
        MLPRegressor(**settings).fit(x, x[:, 0])


def streamed(model, batches):
    for rows in batches:
        model.partial_fit(X[rows], Y[rows])
    return model


BATCHES = [slice(start, start + 32) for start in range(0, 128, 32)]


@pytest.mark.parametrize("settings", [{}, {"solver": "sgd"}, {"alpha": 1.0, "dropout": 0.2}])
def test_a_stream_is_the_same_beside_others_and_through_train(settings):
    model, other = (MLPRegressor(8, random_state=seed, **settings) for seed in (0, 1))
    expected = streamed(clone(model).set_params(verbose=True), BATCHES).result_
    for rows in BATCHES:
        streamed(other, [rows, slice(5)])
        model = (
            pickle.loads(pickle.dumps(streamed(model, [rows])))
            if rows.start
            else streamed(model, [rows])
        )
    np.testing.assert_equal(model.result_.state, expected.state)
    np.testing.assert_equal(model.result_.history, expected.history)


def test_partial_fit_changes_no_earlier_predictor_and_a_failed_call_nothing():
    model = streamed(MLPRegressor(8, solver="sgd", random_state=0), BATCHES[:2])
    twin, held, before = copy.copy(model), model.predictor_, copy.deepcopy(model.result_)
    with pytest.raises(nn.DivergenceError):
        streamed(model.set_params(learning_rate_init=1e30), BATCHES[2:])
    assert model.predictor_ is held
    streamed(model.set_params(learning_rate_init=None), BATCHES[2:])
    np.testing.assert_equal(
        (held.result.params, held.result.state, held.result.history),
        (before.params, before.state, before.history),
    )
    np.testing.assert_equal(streamed(twin, BATCHES[2:]).result_.state, model.result_.state)
    assert twin.loss_curve_ == model.loss_curve_
