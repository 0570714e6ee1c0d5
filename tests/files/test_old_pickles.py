"""Estimators that release 0.1.0 pickled give the answers that they gave then, and train on."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import STORED

FOLDER = STORED / "version_1"
ANSWERS = json.loads((FOLDER / "answers.json").read_text())
FLOAT32 = 1e-6  # Logits are rounded to the float type of the weights.
ROW = np.arange(160)
X = pd.DataFrame(
    {
        "size": np.where(ROW % 17 == 0, np.nan, 10 * np.sin(ROW)),
        "age": ROW % 23 * 1.0,
        "colour": np.array(["red", "green", "blue"])[ROW % 3],
    }
)
Y = np.nan_to_num(X["size"]) + 8 * (ROW % 23 > 11) + ROW % 3


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", ["regressor", "bayesian", "huber"])
def test_a_regressor_gives_its_old_intervals(name):
    found = unpickled(name).predict(X[:3], return_std=True)
    np.testing.assert_allclose(found, ANSWERS[name], atol=FLOAT32)


def test_a_classifier_gives_its_old_probabilities():
    found = unpickled("classifier").predict_proba(X[:3])
    np.testing.assert_allclose(found, ANSWERS["classifier"], rtol=FLOAT32)


def test_another_spelling_of_a_category_stays_a_new_value():
    model = unpickled("classifier")
    shouted, new, known = (model.predict_proba(X[:1].assign(colour=c)) for c in ("RED", "?", "red"))
    assert shouted.tolist() == new.tolist() != known.tolist()


def test_partial_fit_goes_on_with_its_old_moments():
    model = unpickled("partial")
    np.testing.assert_allclose(model.predict(X[:3]), ANSWERS["partial"])
    found = model.partial_fit(X, Y).predict(X[:3])
    np.testing.assert_allclose(found, ANSWERS["partial, one more epoch"], rtol=1e-5)


def test_a_warm_start_improves_on_the_old_weights():
    model = unpickled("regressor")
    before = model.score(X, Y)
    assert model.set_params(warm_start=True).fit(X, Y).score(X, Y) > before
