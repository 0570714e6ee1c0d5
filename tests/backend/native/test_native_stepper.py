"""A `Stepper`'s recorded update agrees with the eager one."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from native_helpers import guarded_memory, threads
from numpy.testing import assert_allclose, assert_array_equal
from test_native_step import PRECISIONS, TOLERANCE, without_fast

import nn_xp as nn
from nn_xp.backend.native import replay
from nn_xp.fitting import stepper as steppers

NET = nn.MLP((3, 9, 2))
MASK = np.arange(NET.n_params) % 3 > 0


@dataclass
class Velocity:
    velocity: Any


class Normalised(nn.Optimizer):
    factor = 1.0

    def init(self, xp, params):
        return Velocity(xp.zeros_like(params))

    def step(self, xp, params, gradient, state, rate):
        state.velocity = 0.9 * state.velocity + gradient
        return params - self.factor * rate * state.velocity / xp.sqrt(xp.sum(gradient**2))


class ByLayer(Normalised):
    per_layer = True


FOR_ONE = [
    nn.SGD(0.1),
    nn.SGD(lambda epoch: 0.1 / (1 + epoch), 0.9),
    nn.SGD(nn.StepDecay(0.1, 0.5), 0.9, nesterov=True),
    nn.Adam(0.1),
    nn.Adam(nn.CosineDecay(0.1, 3, warmup=1), weight_decay=0.1),
    nn.Adam(0.1, weight_decay=np.linspace(0, 1, NET.n_params)[None]),
    Normalised(0.1),
    ByLayer(0.1),
]
FOR_STACKS = [
    nn.SGD([0.1, 0.2, nn.StepDecay(0.1, 0.5)], 0.5),
    nn.Adam(nn.CosineDecay([0.1, 0.2, 0.3], 3), weight_decay=[0, 1, 2]),
    Normalised([0.1, 0.2, 0.3]),
]


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """An entry for each native step. Any optimizer is recorded after two steps."""
    seen, play = [], replay.Program.__call__
    monkeypatch.setattr(steppers, "_TRIAL_STEPS", 2)
    monkeypatch.setattr(steppers, "_LEAST_TRACED", 0)
    monkeypatch.setattr(replay.Program, "__call__", lambda *a, **k: seen.append(play(*a, **k)))
    return seen


def path(optimizer, start, between=lambda stepper: stepper, **options):
    stepper, seen = nn.Stepper(optimizer, start, net=NET, **options), []
    for gradient in np.random.default_rng(0).normal(size=(8, *start.shape)):
        seen.append(stepper.step(gradient))
        stepper = between(stepper) or stepper
    return np.array(seen)


@PRECISIONS
@pytest.mark.parametrize("options", [{}, {"clip_norm": 2, "trainable": MASK, "steps_per_epoch": 2}])
@pytest.mark.parametrize(
    ("optimizer", "members"),
    [(each, None) for each in FOR_ONE] + [(each, 3) for each in FOR_ONE + FOR_STACKS],
)
def test_it_agrees_on_any_threads(optimizer, members, options, precision, replays, monkeypatch):
    start = NET.init(0, members=members).astype(precision)
    alone = path(optimizer, start, **options)
    assert len(replays) == (6 if isinstance(optimizer, Normalised) else 8)
    monkeypatch.setattr(replay, "allowed_threads", lambda: 3)
    with guarded_memory(), threads(3):
        assert_array_equal(path(optimizer, start, **options), alone, strict=True)
    with without_fast():
        assert_allclose(alone, path(optimizer, start, **options), 0, TOLERANCE[precision])


@pytest.mark.parametrize("optimizer", [nn.Adam(0.1), Normalised(0.1)])
@pytest.mark.parametrize("copied", [copy.copy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_goes_on_bit_for_bit_and_shares_nothing(optimizer, copied):
    def between(stepper):
        other = copied(stepper)
        stepper.step(np.ones(NET.n_params))
        return other

    assert_array_equal(path(optimizer, NET.init(0), between), path(optimizer, NET.init(0)))


def test_frozen_parameters_keep_the_bits_that_are_assigned():
    stepper = nn.Stepper(nn.Adam(0.1, weight_decay=1), np.ones(3), trainable=[True, False, False])
    stepper.step([1, np.nan, np.inf])
    stepper.params = frozen = np.array([1, -0.0, 5e-324])
    assert stepper.step([1, 1, 1])[1:].tobytes() == frozen[1:].tobytes()


@pytest.mark.parametrize(
    ("later", "native_steps"),
    [
        (lambda steps: nn.Adam(0.1 / steps, eps=steps), 8),
        (lambda steps: nn.Adam(0.1, beta1=0.9 / steps), 2),
        (lambda steps: steps == 1 and nn.Adam(0.1, weight_decay=0.5), 6),
        (lambda steps: steps == 1 and nn.Adam(0.1, weight_decay=[0, 1]), 6),
        (lambda steps: steps == 1 and nn.Adam([0.1, 0.2]), 6),
        (lambda steps: steps == 1 and nn.SGD(0.1, 0.5), 6),
    ],
)
def test_another_optimizer_is_obeyed_and_is_recorded_if_it_lasts(later, native_steps, replays):
    def assign(stepper):
        stepper.optimizer = later(stepper.steps) or stepper.optimizer

    found = path(nn.Adam(0.1), NET.init(0, members=2), assign)
    assert len(replays) == native_steps
    with without_fast():  # A copy makes all of its buffers anew.
        expected = path(nn.Adam(0.1), NET.init(0, members=2), lambda s: assign(s) or copy.copy(s))
    assert_allclose(found, expected, 0, 1e-12)


@pytest.mark.parametrize("name", ["rate", "factor", "closure"])
def test_a_change_of_a_user_s_optimizer_is_obeyed_at_once(name, replays):
    scale = [1.0]

    class Scaled(nn.Optimizer):
        factor = 1.0

        def step(self, xp, params, gradient, state, rate):
            return params - scale[0] * self.factor * rate * gradient

    def halve(stepper):
        if stepper.steps == 4 and name == "closure":
            scale[0] = 0.5
        elif stepper.steps == 4:
            setattr(stepper.optimizer, name, 0.5)

    found = path(Scaled(1.0), NET.init(0), halve)
    assert len(replays) == (6 if name == "rate" else 2)
    assert_allclose(found, path(nn.SGD(nn.StepDecay(1.0, 0.5, 4)), NET.init(0)), 0, 1e-12)


def test_an_optimizer_that_counts_its_steps_stays_eager(replays):
    class Counting(nn.Optimizer):
        def init(self, xp, params):
            self.count = 0

        def step(self, xp, params, gradient, state, rate):
            self.count += 1
            return params - rate / self.count * gradient

    found = path(Counting(1.0), NET.init(0))
    assert not replays
    assert_allclose(found, path(nn.SGD(lambda epoch: 1 / (1 + epoch)), NET.init(0)), 0, 1e-12)


def test_a_step_that_fails_in_a_later_layer_moves_nothing():
    class Failing(ByLayer):
        def step(self, xp, params, *others):
            return params + 1 if params.shape[1] == 9 else None

    stepper = nn.Stepper(Failing(0.1), NET.init(0), net=NET)
    with pytest.raises(ValueError, match="found None"):
        stepper.step(NET.init(1))
    assert_array_equal(stepper.params, NET.init(0))


def test_threads_step_side_by_side():
    def run(seed):
        return path(nn.Adam(0.1), NET.init(seed, members=50))

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(run, range(8))), list(map(run, range(8))))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_goes_on(monkeypatch):
    monkeypatch.setattr(replay, "allowed_threads", lambda: 2)
    context, start = multiprocessing.get_context("fork"), NET.init(0)
    stepper, queue = nn.Stepper(nn.Adam(0.1), start), context.SimpleQueue()
    with threads(2):
        stepper.step(start)
        child = context.Process(target=lambda: queue.put(stepper.step(start)))
        child.start()
        child.join(60)
        assert child.exitcode == 0
        assert_array_equal(queue.get(), stepper.step(start))
