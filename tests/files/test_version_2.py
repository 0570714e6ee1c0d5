"""Files and pickles of format 2 give the answers that they gave when they were written."""

import json
import pickle
import shutil

import numpy as np
import pytest
from helpers import STORED
from numpy.testing import assert_allclose

import nn_xp as nn
from nn_xp.sklearn import load

FOLDER = STORED / "version_2"
RECORDED = json.loads((FOLDER / "answers.json").read_text("utf-8"))
X = np.arange(-8, 8)[:, None] / 8
OBJECTIVE = nn.Objective(
    nn.MLP((1, 2, 1), "tanh"), X, X * X * X - X + np.arange(16)[:, None] % 3 / 16
)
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
    return np.c_[*model.predict(rows, return_std=True), model.predict_quantiles(rows, [0.1])]


@pytest.mark.parametrize("name", METHODS)
def test_a_checkpoint_goes_on(name, tmp_path):
    checkpoint = nn.Checkpoint(shutil.copy(FOLDER / f"{name}.safetensors", tmp_path))
    start = checkpoint.resume(OBJECTIVE.net, np.zeros((2, 7)))
    assert_allclose(run(name, start, 2, checkpoint=checkpoint).params, RECORDED[name], 1e-6, 1e-9)


def test_a_posterior_keeps_its_error_bars():
    posterior = nn.load_result(FOLDER / "bayesian.safetensors").posterior
    assert_allclose(posterior.std([[0.0], [2.0]]), RECORDED["posterior"])


@pytest.mark.parametrize("name", ["regressor", "classifier", "surrogate", "sparse"])
def test_an_estimator_answers_and_trains_on(name):
    rows, expected, targets = (RECORDED[name][key] for key in ("rows", "answers", "targets"))
    path, pickled = FOLDER / f"{name}.safetensors", (FOLDER / f"{name}.pickle").read_bytes()
    for model in nn.load_predictor(path), load(path), pickle.loads(pickled):
        assert_allclose(answers(model, rows), expected, 1e-5, 1e-6)
    assert repr(model) == repr(load(path))
    before = model.n_iter_
    assert model.set_params(warm_start=True).fit(rows, targets).n_iter_ > before
