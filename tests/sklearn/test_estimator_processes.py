"""`solver="bayesian"` in the place of a Gaussian process."""

import pickle
import runpy
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from scipy.stats import norm, qmc
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nn_xp as nn
from nn_xp.gaussian_process import has_kernel
from nn_xp.sklearn import MLPRegressor, load, save
from nn_xp.tabular.surrogates.evidence import Process

SEED = 0
FUNCTIONS = runpy.run_path(str(ROOT / "benchmarks" / "surrogate_functions.py"))
NETWORK = {"hidden_layer_sizes": (8, 8)}
either_model = pytest.mark.parametrize("settings", [{}, NETWORK], ids=["process", "network"])


def surrogate(**settings):
    return MLPRegressor(solver="bayesian", random_state=SEED, **settings)


def smooth(x):
    return np.sin(4 * x[:, 0]) + 2 * x[:, 1] ** 2


def runs(rows, noise=0.0, function=smooth, inputs=2):
    """Inputs, targets and fresh inputs."""
    rng = np.random.default_rng([SEED, rows])
    x = qmc.LatinHypercube(inputs, seed=rng).random(rows)
    return x, rng.normal(function(x), noise), rng.random((500, inputs))


def error(model, x, function=smooth):
    return np.mean((model.predict(x) - function(x)) ** 2) ** 0.5


# Few rows.


@pytest.mark.parametrize(
    ("settings", "peers"), [({}, 3.27), ({"noise": 0}, 0.23), ({"noise": 0} | NETWORK, 1.0)]
)
def test_ten_points_of_forresters_function_are_not_taken_for_noise(settings, peers):
    x, fresh, function = *(np.linspace(0, 1, n)[:, None] for n in (10, 500)), FUNCTIONS["forrester"]
    assert error(surrogate(**settings).fit(x, function(x)), fresh, function) < 1.2 * peers


@pytest.mark.parametrize("rows", [10, 30])
def test_few_rows_are_fitted_as_well_as_by_scikit_learns_process(rows):
    ratios = []
    for name, inputs in {
        "borehole": 8,
        "circuit": 6,
        "franke": 2,
        "branin": 2,
        "currin": 2,
    }.items():
        x, y, fresh = runs(rows, 0, FUNCTIONS[name], inputs)
        signal = kernels.ConstantKernel() * kernels.RBF([1.0] * inputs)
        peer = GaussianProcessRegressor(signal + kernels.WhiteKernel(0.01), normalize_y=True)
        with warnings.catch_warnings(action="ignore"):
            theirs = error(peer.fit(x, y), fresh, FUNCTIONS[name])
        ratios.append(error(surrogate().fit(x, y), fresh, FUNCTIONS[name]) / theirs)
    assert np.exp(np.mean(np.log(ratios))) < 1.2
    assert max(ratios) < 3


PLATEAUS = {
    "step": lambda x: 1.0 * (x[:, 0] > 0.5),
    "yield": lambda x: np.where(x[:, 0] > 0.4, 1 + x[:, 1], 0),
    "penalty": lambda x: np.where(x[:, 0] > 0.7, 10, ((x - 0.3) ** 2).sum(axis=1)),
    "floor": lambda x: np.maximum(0, x.sum(axis=1) - 1.2),
    "cone": lambda x: np.maximum(0, 1 - 3 * np.linalg.norm(x - 0.5, axis=1)),
}


@pytest.mark.filterwarnings("ignore:y. .* lie far from")  # A few rows at a jump may be named.
@pytest.mark.parametrize("noise", [None, 0])
@pytest.mark.parametrize("name", PLATEAUS)
def test_many_equal_targets_do_not_mislead_the_evidence(name, noise):
    (x, y, fresh), function = runs(90, function=PLATEAUS[name]), PLATEAUS[name]
    model = surrogate(noise=noise, warm_start=True)
    for rows in 80, 90:
        assert model.fit(x[:rows], y[:rows]).score(x[:rows], y[:rows]) > 0.7
        assert model.score(fresh, function(fresh)) > 0.5


def test_replicates_narrow_the_band_where_the_noise_is_known():
    x, y, fresh = runs(20, 0.1)
    once, often = (surrogate(noise=0.1).fit(x.repeat(n, 0), y.repeat(n)) for n in (1, 4))
    assert often.predict(x, True, False)[1].mean() < 0.75 * once.predict(x, True, False)[1].mean()
    with pytest.raises(ValueError, match="noise: expected True or False"):
        once.predict(fresh, return_std=True, noise=0.5)


def test_exact_targets_cannot_jump_between_rows_a_hair_apart():
    x, y, _ = runs(20)
    with pytest.raises(ValueError, match="rows 0 and 20 have equal inputs"):
        surrogate(noise=0).fit(np.r_[x, x[:1] + 1e-12], np.r_[y, y[0] + 1])


def test_the_warp_finds_a_product():
    x, y, fresh = runs(60, 0, FUNCTIONS["product_peak"], 4)
    assert error(surrogate().fit(x, y), fresh, FUNCTIONS["product_peak"]) < 0.1 * y.std()


def test_far_from_the_rows_the_warp_does_not_run_away():
    x, y, _ = runs(30, function=lambda x: np.exp(3 * x.sum(axis=1)))
    mean, std = surrogate().fit(x, y).predict([[3, 3], [30, 30], [-30, 9]], return_std=True)
    assert np.abs([mean, std]).max() < 1e3 * y.max()


def test_a_network_wins_where_the_function_has_one_direction():
    def ridge(x):
        return np.tanh(4 * x @ [1, -1, 0.5, 0.7, -0.4] - 1.6)

    x, y, fresh = runs(120, 0, ridge, 5)
    model = surrogate(n_networks=1).fit(x, y)
    assert isinstance(model.net_, nn.MLP)
    assert error(model, fresh, ridge) < 0.01


def test_the_evidence_has_the_gradient_that_it_is_climbed_by():
    x, y, _ = runs(15, 0.1)
    rng = np.random.default_rng(SEED)
    for noise in None, 0.1:
        process = Process(x, y, rng.uniform(1, 3, 15), noise)
        theta, factors = process.start(0.5, 4.0) + 0.3 * rng.normal(size=7), rng.uniform(1, 9, 15)
        ahead, behind = (
            np.array([process.solved(theta + step, factors).point.loss for step in h * np.eye(7)])
            for h in (1e-5, -1e-5)
        )
        found = process._derivatives(process.solved(theta, factors))[0]
        np.testing.assert_allclose(found, (ahead - behind) / 2e-5, 1e-3, 1e-4)


def test_the_kernel_layer_has_the_right_derivatives():
    x, y, fresh = runs(12, 0.1)
    model = surrogate().fit(x, np.c_[y, x[:, 0] + y])
    params = np.random.default_rng(SEED).uniform(0.2, 0.8, model.net_.n_params)
    assert nn.check_gradient(nn.Objective(model.net_, fresh[:9], fresh[9:18]), params)
    ahead, behind = (model.predict(fresh + np.array([h, 0])) for h in (1e-4, -1e-4))
    np.testing.assert_allclose(model.jacobian(fresh)[..., 0], (ahead - behind) / 2e-4, atol=1e-3)


@pytest.mark.parametrize("noise", [None, 0])
def test_constant_targets_and_columns(noise):
    x, y, fresh = runs(12)
    mean, std = surrogate(noise=noise).fit(x, 0 * y + 7).predict(fresh, return_std=True)
    np.testing.assert_allclose([mean - 7, std], 0, atol=1e-6)
    model = surrogate(noise=noise).fit(np.c_[x, np.ones(12)], y)
    found, expected = (model.predict(np.c_[fresh, np.full(500, v)]) for v in (9, 1))
    np.testing.assert_array_equal(found, expected)


# A known noise.


@either_model
def test_exact_targets_are_met_with_no_doubt(settings):
    x, y, fresh = runs(15, 0.3)
    model = surrogate(noise=0, **settings).fit(x, y)
    mean, std = model.predict(x, return_std=True)
    np.testing.assert_allclose([mean - y, std], 0, atol=1e-3)
    assert model.noise_ == 0
    assert np.median(model.predict(fresh, return_std=True)[1]) > 0.01


@either_model
def test_each_output_may_have_its_known_noise_in_its_own_units(settings):
    x, y, fresh = runs(60, 0.1)
    model = surrogate(noise=[1e-3, 100], **settings).fit(x, np.c_[smooth(x), 1e3 * y])
    np.testing.assert_allclose(model.noise_, [1e-3, 100])
    (mean, whole), (_, band) = (model.predict(fresh, True, noise) for noise in (True, False))
    np.testing.assert_allclose(whole**2, band**2 + model.noise_**2)
    assert (np.std(mean / [1, 1e3] - smooth(fresh)[:, None], axis=0) < [0.02, 0.08]).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"noise": -1}, "at least 0"),
        ({"noise": [0.1] * 10}, "one for each of 1 output.*sample_weight"),
        ({"noise": 0, "solver": "adam"}, "None unless solver='bayesian'"),
        ({"noise": 1, "loss": "poisson"}, "None unless"),
        ({"noise": 0}, "rows 0 and 5 have equal inputs and different targets"),
    ],
)
def test_a_noise_that_cannot_be_is_refused(settings, message):
    with pytest.raises(ValueError, match=f"^noise: .*{message}"):
        surrogate().set_params(**settings).fit(np.c_[:10] % 5, np.r_[:10])


def test_copies_of_exact_rows_and_rows_a_hair_apart_are_fitted():
    x, _, fresh = runs(30)
    x = np.vstack([x, x[:5], x[:5] + 1e-9])
    assert error(surrogate(noise=0).fit(x, smooth(x)), fresh) < 0.01


# Outliers.


@either_model
@pytest.mark.parametrize("off", [3, 10, -10])
def test_a_wrong_target_is_named_and_left_out(settings, off):
    x, y, fresh = runs(80, 0.05)
    y[17] += off
    with pytest.warns(UserWarning, match=f"outliers: {y[17]:g} in row 17\\.") as caught:
        model = surrogate(**settings).fit(x, y, sample_weight=np.arange(80) > 2)
    assert caught[0].filename == __file__
    assert model.outliers_.tolist() == pickle.loads(pickle.dumps(model)).outliers_.tolist() == [17]
    assert error(model, fresh) < 0.06
    assert model.noise_ == pytest.approx(0.05, rel=0.3)


def test_wrong_targets_are_found_among_many_rows():
    x, y, _ = runs(1100, 0.05)
    y[[5, 900]] += 3
    with pytest.warns(UserWarning, match="2 target"):
        assert surrogate(max_iter=1, n_networks=1).fit(x, y).outliers_.tolist() == [5, 900]


def test_noise_with_heavy_tails_does_little_harm():
    x, y, fresh = runs(90)
    noises = 0.05 * np.random.default_rng(SEED).standard_cauchy((7, 90))
    with pytest.warns(UserWarning, match="^y: "):
        assert np.median([error(surrogate().fit(x, y + each), fresh) for each in noises]) < 0.08


def test_a_row_that_lacks_a_cell_is_no_outlier():
    x, y, _ = runs(80, 0.01)
    x[:4, 1] = np.nan
    assert not len(surrogate().fit(x, y).outliers_)


def test_a_target_that_a_neighbour_shares_is_no_outlier():
    x = np.random.default_rng(2).random((90, 2))  # Three of these rows are far off, at the jump.
    assert not len(surrogate().fit(x, 1.0 * (x[:, 0] > 0.5)).outliers_)


@pytest.mark.parametrize("function", [np.sqrt, lambda x: -np.log(x + 1e-4)])
@pytest.mark.parametrize("rows", [30, 60])
def test_the_end_of_a_steep_slope_is_no_outlier(function, rows):
    x = np.linspace(0, 1, rows)[:, None]
    model = surrogate().fit(x, y := function(x[:, 0]))
    mean, std = model.predict(x[:1], return_std=True)
    assert not len(model.outliers_)
    assert abs(mean - y[0]) < 5 * std + 0.05 * y.std()


@pytest.mark.parametrize("noise", [0, 0.003])
def test_a_narrow_peak_is_no_outlier(noise):
    designs = (runs(rows, noise, FUNCTIONS["gramacy"]) for rows in range(50, 70))
    with warnings.catch_warnings(action="ignore"):  # A peak of one row cannot be told from one.
        assert sum(len(surrogate().fit(x, y).outliers_) > 1 for x, y, _ in designs) <= 1


# Joint predictions.


@either_model
def test_the_covariance_agrees_with_std_and_the_samples(settings):
    x, y, fresh = runs(25, 0.1)
    model, fresh = surrogate(**settings).fit(x, 50 * y), np.vstack([fresh[:6], fresh[:1] + 1e-5])
    for noise in True, False:
        mean, covariance = model.predict(fresh, return_cov=True, noise=noise)
        expected, std = model.predict(fresh, return_std=True, noise=noise)
        np.testing.assert_allclose([mean, covariance.diagonal()], [expected, std**2])
        draws = (model.sample_y(fresh, 20_000, noise=noise) - mean[:, None]) / std[:, None]
        np.testing.assert_allclose(draws.mean(axis=1), 0, atol=0.04)
        np.testing.assert_allclose(np.cov(draws), covariance / np.outer(std, std), atol=0.05)
        assert (np.corrcoef(draws)[0, -1] > 0.999) != noise  # Neighbours differ by the noise alone.


def test_the_covariance_is_that_of_the_process_written_out():
    x, y, fresh = runs(20, 0.1)
    model = surrogate(n_networks=1, encoding=None).fit(x, y)
    posterior, ((*_, scales, shares), _, _) = (
        model.result_.posterior,
        model.net_.layers(model.result_.params[0]),
    )
    both = np.vstack([x, fresh[:5]])
    bumps = np.exp(-(((both[:, None] - both) * scales) ** 2) / 2)
    prior = 1 + np.prod(1 - shares + shares * bumps, axis=2)
    (factor,), ((scale,),) = posterior.factor, posterior.scale
    noises = scale * np.linalg.inv(factor @ factor.T).diagonal() - 2
    assert np.median(noises) == pytest.approx(posterior.l2[0], rel=0.5)  # The warp varies them.
    known = prior[20:, :20] @ np.linalg.solve(prior[:20, :20] + np.diag(noises), prior[:20, 20:])
    found, expected = (
        each / np.sqrt(np.outer(each.diagonal(), each.diagonal()))
        for each in (
            model.predict(fresh[:5], noise=False, return_cov=True)[1],
            prior[20:, 20:] - known,
        )
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_covariance_of_exact_data_is_not_swamped_by_rounding():
    x, y, fresh = runs(40, 0, FUNCTIONS["branin"])
    model = surrogate(noise=0).fit(x, y)
    ratios = model.sample_y(fresh[:200], 1000).std(axis=1) / model.predict(fresh[:200], True)[1]
    assert np.median(ratios) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("outputs", [(), (1,), (3,)])
def test_shapes_and_seeds_are_as_in_scikit_learn(outputs):
    x, y, fresh = runs(12, 0.1)
    y, fresh = np.multiply.outer(y, np.ones(outputs).cumsum().reshape(outputs)), fresh[:5]
    pipeline = clone(make_pipeline(StandardScaler(), surrogate(noise=0.1))).fit(x, y)
    mean, covariance = pipeline.predict(fresh, return_cov=True)
    assert (mean.shape, covariance.shape) == ((5, *outputs), (5, 5, *outputs))
    np.testing.assert_allclose(
        covariance.diagonal().T, pipeline.predict(fresh, return_std=True)[1] ** 2
    )
    draws = pipeline[-1].sample_y
    assert (draws(fresh).shape, draws(fresh, 4).shape) == ((5, *outputs, 1), (5, *outputs, 4))
    np.testing.assert_array_equal(draws(fresh), draws(fresh, random_state=0))
    for seed in 1, None, np.random.RandomState(1), np.random.default_rng(1):
        assert (draws(fresh, 1, seed) != draws(fresh)).all()


def test_joint_predictions_refuse_what_they_cannot_do():
    x, y, _ = runs(12)
    model, other = surrogate().fit(x, y), MLPRegressor(max_iter=1).fit(x, y)
    for call, message in [
        (lambda: model.predict(x, return_std=True, return_cov=True), "return_cov: .*at most one"),
        (lambda: model.sample_y(x, 0), "n_samples: "),
        (lambda: model.sample_y(x, 1, "a"), "random_state: "),
        (lambda: other.predict(x, return_cov=True), "return_cov: .*solver='bayesian'"),
        (lambda: other.sample_y(x), "sample_y: .*solver='bayesian'"),
    ]:
        with pytest.raises(ValueError, match=f"^{message}"):
            call()


@either_model
@pytest.mark.libraries("numpy", "cupy")
def test_every_device_predicts_and_samples_alike(on, settings):
    x, y, fresh = runs(15, 0.1)
    x, fresh = on(x), on(fresh[:6])
    model = surrogate(n_networks=2, max_iter=3, **settings).fit(x, on(y))

    def answers(rows):
        both = model.predict(rows, return_std=True), model.predict(rows, return_cov=True)
        return *both[0], both[1][1], model.sample_y(rows, 3), model.jacobian(rows)

    for found, expected in zip(answers(fresh), answers(on.get(fresh).astype(float)), strict=True):
        assert (type(found), found.dtype) == (type(x), x.dtype)
        on.assert_close(found, expected, 1e-6, 1e-3)


# The rest of an estimator.


def test_inputs_far_from_zero_need_no_encoding():
    x, y, fresh = runs(40)
    model = surrogate(encoding=None).fit(x + 1e6, y)
    mean, std = model.predict(fresh + 1e6, return_std=True)
    assert np.mean(abs(mean - smooth(fresh)) < 1.96 * std) > 0.8
    squares = model.predict(fresh[:9] + 1e6, return_cov=True)[1]
    assert np.linalg.eigvalsh(squares).min() > -0.1 * squares.max()


def test_partial_fit_does_not_discard_a_process():
    x, y, _ = runs(20, 0.05)
    model = surrogate().fit(x, y).set_params(solver="adam")
    with pytest.raises(ValueError, match=r"^partial_fit: expected networks.* a Gaussian process"):
        model.partial_fit(x, y)
    assert model.score(x, y) > 0.9


def test_a_large_call_gives_the_answers_of_small_ones(monkeypatch):
    x, y, fresh = runs(30, 0.05)
    model = surrogate().fit(x, np.c_[y, y**2])
    expected = model.predict(fresh)
    monkeypatch.setattr("nn_xp.tabular.predictor._LARGE_WORK", 0)
    np.testing.assert_allclose(model.predict(fresh), expected, atol=1e-8)


def test_the_covariance_of_many_rows_is_that_of_each_few():
    x, y, fresh = runs(30, 0.05)
    model, some = surrogate().fit(x, y), [0, 150, 399]
    whole = model.predict(fresh[:400], return_cov=True)[1]
    assert (whole == whole.T).all()
    expected = model.predict(fresh[some], return_cov=True)[1]
    np.testing.assert_allclose(whole[np.ix_(some, some)], expected, atol=1e-9)


def test_a_process_is_stored_and_explained(tmp_path):
    x, y, _ = runs(40, 0.05)
    X = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "kind": ["p", "q"] * 20})
    model = surrogate(noise=(0.05, 0.05)).fit(X, np.c_[y, y + (X["kind"] == "p")])
    assert has_kernel(model.net_)
    save(tmp_path / "model", model)
    assert load(tmp_path / "model").get_params() == model.get_params()
    for other in nn.load_predictor(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_allclose(other.sample_y(X[:5], 2), model.sample_y(X[:5], 2))
    found = model.explain(X[:2])
    np.testing.assert_allclose(found.values.sum(axis=1) + found.base_values, model.predict(X[:2]))
    np.testing.assert_allclose(found.values[:, 2], [[0, 0.5], [0, -0.5]], atol=0.15)


@pytest.fixture
def solves(monkeypatch):
    """A list with an entry for each time that a process's evidence is computed."""
    calls, solved = [], Process.solved
    monkeypatch.setattr(Process, "solved", lambda *given: calls.append(0) or solved(*given))
    return calls


def test_a_warm_process_takes_one_more_row_in_a_few_steps(solves):
    x, y, fresh = runs(41, 0.05)
    model = pickle.loads(pickle.dumps(surrogate(warm_start=True).fit(x[:40], y[:40])))
    cold = len(solves)
    model.fit(x, y)
    assert len(solves) - cold < cold / 4
    assert error(model, fresh) < 1.2 * error(surrogate().fit(x, y), fresh)


def test_a_warm_process_searches_afresh_for_other_data():
    x, y, fresh = runs(40, 0.05)
    for first, second in (x[:, 0], np.sin(20 * x[:, 1])), (y, y + 9 * (np.arange(40) == 7)):
        with warnings.catch_warnings(action="ignore"):
            model = surrogate(warm_start=True).fit(x, first).fit(x, second)
            np.testing.assert_allclose(
                model.predict(fresh), clone(model).fit(x, second).predict(fresh)
            )
    model.set_params(solver="adam").fit(x, y)


def test_warm_networks_take_few_steps_and_do_not_drift():
    x, y, fresh = runs(72, 0.05)
    model = surrogate(warm_start=True, n_networks=1, **NETWORK).fit(x[:60], y[:60])
    cold, first = model.n_iter_, error(model, fresh)
    for rows in range(61, 73):
        model.fit(x[:rows], y[:rows])
    assert (model.n_iter_ - cold) / 12 < 45
    assert error(model, fresh) < 1.4 * first
    assert model.set_params(noise=0.2).fit(x, y).noise_ == pytest.approx(0.2)
    model.set_params(solver="adam", noise=None).partial_fit(x, y)


def test_expected_improvement_finds_the_minimum_of_branins_function():
    x, y, _ = runs(8, 0, FUNCTIONS["branin"])
    model, rng = surrogate(noise=0, warm_start=True), np.random.default_rng(SEED)
    for _ in range(25):
        mean, std = model.fit(x, y).predict(candidates := rng.random((2000, 2)), return_std=True)
        z = (y.min() - mean) / std
        x = np.vstack([x, candidates[np.argmax(std * (z * norm.cdf(z) + norm.pdf(z)))]])
        y = FUNCTIONS["branin"](x)
    assert y.min() < 0.398 + 0.02
