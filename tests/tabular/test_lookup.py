"""Look-ups in a table give what the product with the encoded inputs gives."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest
from helpers import EXPECTS_IDENTIFIERS, STORED, mixed_table
from numpy.testing import assert_allclose, assert_array_equal

from nn_xp.backend import HOST
from nn_xp.sklearn import MLPClassifier, MLPRegressor
from nn_xp.tabular import predictor
from nn_xp.tabular.encoders.hats import HatBasis
from nn_xp.tabular.encoders.inputs import Inputs
from nn_xp.tabular.intervals import model as intervals
from nn_xp.tabular.lookup import LookUp

QUICK = {"max_iter": 3, "n_networks": 3, "hidden_layer_sizes": (20, 8), "random_state": 0}
pytestmark = pytest.mark.filterwarnings(EXPECTS_IDENTIFIERS)
X, Y = mixed_table(900)
RNG = np.random.default_rng(0)
NUMBERS = RNG.normal(size=(900, 4))
NUMBERS[:400, 0], NUMBERS[::7, 1], NUMBERS[::50, 2] = 0, np.nan, np.inf
SUMS = NUMBERS[:, ::-1].cumsum(axis=1)
LEVELS = {name: RNG.choice(list("abcdefg"), 900).tolist() for name in "xy"}
WORDS = [" ".join(RNG.choice([f"word{c}" for c in "abcdefghijkl"], 6)) for _ in range(900)]
TEXT = {"text": WORDS, "size": NUMBERS[:, 3]}
FITS = {
    "mixed": lambda: (MLPRegressor(**QUICK).fit(X, Y), X),
    "outputs": lambda: (MLPRegressor(**QUICK).fit(NUMBERS, np.c_[Y, Y**2]), 3 * NUMBERS),
    "differences": lambda: (MLPRegressor(**QUICK).fit(SUMS, Y), 2 * SUMS),
    "classes": lambda: (MLPClassifier(**QUICK).fit(X, np.digitize(Y, [-1, 1])), X),
    "levels": lambda: (MLPRegressor(**QUICK).fit(LEVELS, Y), LEVELS | {"x": ["a", "new"] * 450}),
    "words": lambda: (MLPRegressor(**QUICK).fit(TEXT, Y), TEXT),
    "no bins": lambda: (MLPRegressor(**QUICK, encoding="standard").fit(X, Y), X),
    "no knots": lambda: (MLPRegressor(**QUICK).fit(NUMBERS[-60:], Y[:60]), NUMBERS),
    "linear": lambda: (MLPRegressor(**QUICK | {"hidden_layer_sizes": ()}).fit(X, Y), X),
    "stream": lambda: (MLPRegressor(random_state=0).partial_fit(X[:300], Y[:300]), X),
    "groups": lambda: (MLPRegressor(**QUICK).fit(X, Y, groups=np.arange(900) % 40), X),
}


@cache
def fitted(name):
    model, rows = FITS[name]()
    return model.predictor_, rows


@pytest.fixture
def all_large(monkeypatch):
    def make_large():
        monkeypatch.setattr(predictor, "_LARGE_WORK", 0)
        monkeypatch.setattr(intervals, "_ROWS_TO_COMPILE", 0)

    return make_large


@pytest.mark.libraries("numpy")
@pytest.mark.parametrize("name", FITS)
def test_the_logits_are_those_of_the_dense_inputs(name, on):
    model, rows = fitted(name)
    exact = replace(model, result=replace(model.result, params=HOST.floats(model.result.params)))
    inputs = Inputs(model.encoding, model.table(rows), "float64")
    basis = HatBasis(model.encoding, model.schema.layout.term_kinds, HOST.at(on.precision))
    look_up = LookUp(basis, model.result, model.line)
    for count in 1, 2, 31, 900:
        block = inputs.block(slice(count))
        on.assert_close(look_up(block), exact.forward(block, exact.result.params).logits)
    is_recorded = look_up._pass.recorded(basis.device, look_up._shared, (basis.features(block),))
    assert bool(is_recorded) == (not on.is_plain and bool(find_spec("llvmlite")))


@pytest.mark.libraries("numpy", "cupy")
def test_large_calls_give_the_answers_of_small_ones(on, all_large):
    model, rows = replace(fitted("outputs")[0]), on(np.nan_to_num(NUMBERS[:300], posinf=9))

    def answers():
        found = [*model.predict(rows, True), model.predict_quantiles(rows, [0.1, 0.9])]
        return [on.get(each) for each in (*found, model.jacobian(rows[:20]))]

    expected = answers()
    all_large()
    for ours, theirs in zip(answers(), expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max())


@pytest.mark.parametrize("name", ["regressor", "bayesian", "huber", "partial"])
def test_a_model_of_the_first_release_is_looked_up_too(name, all_large):
    model = pickle.loads((STORED / "version_1" / f"{name}.pickle").read_bytes()).predictor_
    rows = {"size": 9 * NUMBERS[:, 1], "age": 20 * NUMBERS[:, 3], "colour": ["red", "?"] * 450}
    expected = model.predict(rows)
    all_large()
    assert_allclose(model.predict(rows), expected, atol=1e-5 * expected.std())


def test_probabilities_of_a_large_call_add_up_in_float64(all_large):
    all_large()
    model, rows = fitted("classes")
    assert_allclose(model.predict_proba(rows).sum(axis=1), 1, rtol=1e-14)


def test_exact_slopes_of_a_large_call_are_those_of_a_small_one(all_large):
    model, rows = fitted("no bins")
    expected = model.jacobian(rows)
    all_large()
    assert_allclose(
        model.jacobian(rows), expected, atol=1e-5 * np.nanmax(abs(expected)), strict=True
    )


def test_a_row_has_the_same_slopes_alone():
    model = fitted("outputs")[0]
    assert_allclose(model.jacobian(NUMBERS[1:2]), model.jacobian(NUMBERS)[1:2], atol=1e-6)


def test_an_answer_stays_the_same_once_calls_are_compiled():
    model, rows = replace(fitted("mixed")[0]), X[:40]
    first, size = model.predict(rows, return_std=True), len(pickle.dumps(model))
    assert not model._look_ups
    with ThreadPoolExecutor(4) as pool:
        for later in pool.map(lambda _: model.predict(rows, return_std=True), range(30)):
            assert_array_equal(later, first)
    assert model._look_ups
    assert len(pickle.dumps(model)) == size


def test_logits_that_overflow_are_refused(all_large):
    model = MLPRegressor(**QUICK, encoding=None).fit(NUMBERS[:, 3:], Y)
    for prepare in lambda: None, all_large:
        prepare()
        with pytest.raises(FloatingPointError, match="overflow float32"):
            model.predict([[1e60]])
