"""More than eight networks try several recipes, and `time_limit` cuts a fit short."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import nn_xp as nn
from nn_xp.sklearn import MLPClassifier, MLPRegressor, load, save
from nn_xp.tabular import deadline, ensemble, training


def smooth(seed, rows):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 6))
    return x, np.sin(x[:, :3].sum(axis=1)) + x[:, 3] * x[:, 4] + rng.normal(0, 0.1, rows)


def test_more_networks_are_more_accurate_and_their_intervals_cover():
    (x, y), (new_x, new_y) = smooth(0, 1000), smooth(1, 4000)
    # With a given length, no recipe's run ends on a plateau.
    few, many = (MLPRegressor(n_networks=n, max_iter=32, random_state=0).fit(x, y) for n in (8, 24))
    mean, std = many.predict(new_x, return_std=True)
    assert np.std(mean - new_y) < 0.95 * np.std(few.predict(new_x) - new_y)
    assert 0.92 < np.mean(abs(mean - new_y) < 1.96 * std) < 0.99


@pytest.mark.parametrize("given", [False, True])
def test_a_ragged_ensemble_saves_and_goes_on(tmp_path, given):
    x, y = smooth(0, 300)
    table, labels = {"a": x[:, 0], "b": [f"c{i % 40}" for i in range(300)]}, y > 0
    validation = {"X_val": table, "y_val": labels} if given else {}
    model = MLPClassifier(n_networks=11, max_iter=3, warm_start=True, random_state=0)
    save(tmp_path / "model.safetensors", model.fit(table, labels, **validation))
    loaded = load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.predict_proba(table), model.predict_proba(table))
    loaded.fit(table, labels, **validation).partial_fit(table, labels)
    assert len(loaded.result_.params) == 11
    assert loaded.result_.history["loss"].shape == (loaded.n_iter_, 11)


def test_a_folds_members_are_chosen_on_the_other_folds():
    """One stack is right on the first fold alone, and the other on the second."""
    folds, stacks = np.arange(2).repeat(5), np.eye(2).repeat(5, axis=1)[..., None]
    held = SimpleNamespace(
        rows=np.zeros((2, 5)),
        targets=SimpleNamespace(validation_loss=None),
        sample=lambda: (None, folds),
        logits=lambda stack: stack,
        costs=lambda candidates, _: np.array([(each[:, 0] - 1) ** 2 for each in candidates]),
    )
    assert ensemble.choose(stacks, held).tolist() == [1, 0, 1, 0]


@pytest.fixture
def ticks(monkeypatch):
    """A clock that gains a second each time that it is read."""
    count = itertools.count()
    for module in deadline, training:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: next(count)))
    return count


@pytest.mark.parametrize(
    "settings", [{}, {"early_stopping": False}, {"solver": "lbfgs"}, {"solver": "bayesian"}]
)
def test_a_time_limit_returns_what_was_learnt_in_time(ticks, settings):
    x, y = smooth(0, 600)
    model = MLPRegressor(time_limit=24, random_state=0, **settings).fit(x, y + 3 * x[:, 0])
    assert model.result_.stopped is nn.Stop.TIME
    assert next(ticks) <= 24
    assert model.score(x, y + 3 * x[:, 0]) > 0.5


def test_a_time_limit_leaves_out_the_last_recipes(ticks):
    x, y = smooth(0, 300)
    model = MLPRegressor(n_networks=64, max_iter=10, time_limit=40, warm_start=True).fit(x, y)
    assert model.result_.stopped is nn.Stop.TIME
    assert 8 < (members := len(model.result_.params)) < 64
    assert len(model.fit(x, y).result_.params) == members


def test_a_large_table_trains_on_as_many_rows_as_there_is_time_for(ticks):
    x, y = smooth(0, 40_000)
    model = MLPRegressor((8,), time_limit=20, max_iter=1, random_state=0).fit(x, y + 9 * x[:, 0])
    assert model.result_.stopped is nn.Stop.TIME
    assert model.score(x, y + 9 * x[:, 0]) > 0.9


def test_an_ample_time_limit_changes_nothing():
    x, y = smooth(0, 300)
    free, limited = (MLPRegressor(time_limit=t, random_state=0).fit(x, y) for t in (None, 1e6))
    np.testing.assert_array_equal(free.predict(x), limited.predict(x))


@pytest.mark.parametrize("limit", [0, -1, "1 h", np.nan])
def test_a_time_limit_is_a_positive_number(limit):
    with pytest.raises(ValueError, match="time_limit"):
        MLPRegressor(time_limit=limit).fit(*smooth(0, 20))
