"""Files and pickles of formats 2 and 3 give the answers that they gave when they were written."""

import json
import pickle
import re
import shutil

import numpy as np
import pytest
from helpers import STORED
from numpy.testing import assert_allclose
from safetensors import safe_open

import nn_xp as nn
from nn_xp import tags
from nn_xp.files.migrations import FORMAT_VERSION
from nn_xp.result import map_arrays
from nn_xp.sklearn import MLPRegressor, load

VERSIONS = "version_2", "version_3"
RECORDED = {v: json.loads((STORED / v / "answers.json").read_text("utf-8")) for v in VERSIONS}
ESTIMATORS = [(v, path.stem) for v in VERSIONS for path in sorted((STORED / v).glob("*.pickle"))]
X = np.arange(-8, 8)[:, None] / 8
OBJECTIVE = nn.Objective(
    nn.MLP((1, 2, 1), "tanh"), X, X * X * X - X + np.arange(16)[:, None] % 3 / 16
)
# A checkpoint of format 2 does not know its start, and so takes any.
STARTS = {"version_2": np.zeros((2, 7)), "version_3": (np.arange(14).reshape(2, 7) * 5 % 9 - 4) / 8}
METHODS = {
    "adam": nn.Adam(nn.CosineDecay(0.1, 5)),
    "sgd": nn.SGD(0.1, momentum=0.5),
    "lbfgs": nn.LBFGS(),
    "cg": nn.ConjugateGradient(),
    "rprop": nn.Rprop(),
    "lm": nn.LevenbergMarquardt(),
    "bayesian": nn.LevenbergMarquardt(bayesian=True),
}


def run(name, start, iterations, **options):
    if name in ("adam", "sgd"):
        options |= {"batch_size": 4, "average": 0.5, "validation": 0.25}
        return nn.train(OBJECTIVE, start, METHODS[name], epochs=iterations, **options)
    return nn.minimize(OBJECTIVE, start, METHODS[name], max_steps=iterations, **options)


def answers(model, rows):
    if hasattr(model, "predict_proba"):
        return model.predict_proba(rows)
    quantiles = model.predict_quantiles(rows, [0.1])
    return np.c_[*model.predict(rows, return_std=True), quantiles.reshape(len(rows), -1)]


def opened(version, name):
    path = STORED / version / f"{name}.safetensors"
    pickled = path.with_suffix(".pickle").read_bytes()
    return nn.load_predictor(path), load(path), pickle.loads(pickled)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("version", VERSIONS)
def test_a_checkpoint_goes_on(version, name, tmp_path):
    checkpoint = nn.Checkpoint(shutil.copy(STORED / version / f"{name}.safetensors", tmp_path))
    start = checkpoint.resume(OBJECTIVE.net, STARTS[version])
    found = run(name, start, 2, checkpoint=checkpoint).params
    assert_allclose(found, RECORDED[version][name], 1e-6, 1e-9)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_posterior_keeps_its_error_bars(version):
    posterior = nn.load_result(STORED / version / "bayesian.safetensors").posterior
    assert_allclose(posterior.std([[0.0], [2.0]]), RECORDED[version]["posterior"])


@pytest.mark.parametrize(("version", "name"), ESTIMATORS)
def test_an_estimator_answers_and_trains_on(version, name):
    recorded, (predictor, loaded, model) = RECORDED[version][name], opened(version, name)
    for each in predictor, loaded, model:
        assert_allclose(answers(each, recorded["rows"]), recorded["answers"], 1e-5, 1e-6)
    assert repr(model) == repr(loaded)
    model.set_params(warm_start=True).fit(recorded["rows"], recorded["targets"])
    if name == "process":  # Its whole search counts as one step, and it takes the new rows.
        assert model.net_.sequence[0].centres == len(recorded["rows"])
    else:
        assert model.n_iter_ > loaded.n_iter_


def test_a_pickle_holds_arrays_in_c_order_which_every_numpy_reads():
    model = MLPRegressor((3,), solver="bayesian", n_networks=2, random_state=0).fit(X, X[:, 0] ** 2)
    are_in_order = []
    map_arrays(lambda array: are_in_order.append(array.flags.c_contiguous), model.__getstate__())
    assert set(are_in_order) == {True}


def test_layers_and_a_posterior_of_few_residuals_keep_their_answers():
    fit = nn.load_result(STORED / "version_3" / "layers.safetensors")
    assert fit.posterior.scale is not None
    found = fit.net(fit.params, X), fit.posterior.std(X)
    assert_allclose(found, RECORDED["version_3"]["layers"], 1e-7)


def test_a_regressor_keeps_its_rates_its_base_value_and_its_report():
    recorded = RECORDED["version_3"]["regressor"]
    for model in opened("version_3", "regressor"):
        rates = model.predict_quantiles(recorded["rows"], [0.9], exposure=0.25)
        assert_allclose(rates, recorded["rates"], 1e-5)
        assert_allclose(model.explain(recorded["rows"][:1]).base_values, recorded["base"], 1e-5)
    assert [row["model"] for row in model.report_.scores] == recorded["scores"]


def test_a_gaussian_process_keeps_its_covariance_and_its_outliers():
    recorded = RECORDED["version_3"]["process"]
    for model in opened("version_3", "process"):
        found = model.predict(recorded["rows"][:3], return_cov=True)[1]
        assert_allclose(found, recorded["covariance"], 1e-5, 1e-9)
    assert model.outliers_.tolist() == [5]


def test_the_files_of_the_latest_version_have_every_tag():
    found = set()
    for path in (STORED / f"version_{FORMAT_VERSION}").glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            found.update(re.findall(r'"part": "(\w+)"', file.metadata()["contents"]))
    # The head tells a predictor's kind, and only a file of format 1 has one level of noise.
    assert set(tags.CLASSES) - found == {"ClassPredictor", "ValuePredictor", "ConstantSpread"}
