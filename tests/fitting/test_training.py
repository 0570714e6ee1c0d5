import io
import sys
import zlib

import numpy as np
import pytest
from helpers import problem, ridge, toy

import nn_xp as nn
from nn_xp.backend import HOST, device_of, to_numpy
from nn_xp.data import shuffling
from nn_xp.data.shuffling import random_order
from nn_xp.dropout import keep_factor, random_odd, threshold_and_scale
from nn_xp.fitting import progress

QUICK = pytest.mark.libraries("numpy", "cupy")


@pytest.mark.parametrize("optimizer", [nn.SGD(0.05, 0.9, True), nn.Adam(0.01, weight_decay=0.1)])
def test_every_library_takes_the_same_steps(on, optimizer):
    net, _, x, y, weights = problem(output="softmax")
    stack, rows = net.init(0, members=2), np.array([range(9), range(3, 12)])

    def run(on):
        objective = nn.Objective(net, on(x), on(y), l2=0.1, sample_weight=on(weights)).subset(rows)
        options = {"batch_size": 4, "clip_norm": 0.5, "average": 0.9, "validation": (on(x), on(y))}
        return nn.train(objective, on(stack), optimizer, epochs=3, **options)

    found, expected = run(on), run(np.asarray)
    on.assert_close(found.params, expected.params)
    for name, losses in expected.history.items():
        np.testing.assert_allclose(found.history[name], losses, rtol=on.tol(1e-10, 1e-5))


def test_members_train_as_they_would_alone(on):
    net, _, x, y, _ = problem()
    options = {"optimizer": nn.Adam(0.01), "epochs": 2, "batch_size": 5, "clip_norm": 0.5}
    stack = net.init(0, members=3)
    expected = [nn.train(nn.Objective(net, x, y), params, **options).params for params in stack]
    on.assert_close(
        nn.train(nn.Objective(net, on(x), on(y)), on(stack), **options).params, expected
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("batch_size", [10, 200])
def test_the_minimum_does_not_move_with_the_batch_size(batch_size, weighted):
    x, y = toy()
    weights = 5 * np.exp(x[:, 0] / 2) if weighted else np.ones(200)
    objective = nn.Objective(nn.MLP((4, 1)), x, y, l2=200, sample_weight=weights)
    optimizer = nn.SGD(nn.CosineDecay(0.1, epochs=300))
    result = nn.train(objective, np.zeros(5), optimizer, epochs=300, batch_size=batch_size)
    np.testing.assert_allclose(result.params, ridge(x, y, 200, weights), atol=0.01)


@QUICK
@pytest.mark.parametrize("batch_size", [1, 32, 200])
@pytest.mark.parametrize("activation", ["relu", "identity"])
def test_divergence_names_the_rate_and_the_scaling(on, activation, batch_size):
    x, y = toy()
    net = nn.MLP((4, 100, 1), activation)
    objective = nn.Objective(net, on(x * 1e3), on(y * 1e3))
    with pytest.raises(nn.DivergenceError, match=r"epoch [123], .* rate of 0.001.*scale x and y"):
        nn.train(objective, on(net.init(0)), nn.SGD(1e-3, 0.9), epochs=200, batch_size=batch_size)


def test_a_large_loss_that_falls_is_no_divergence():
    x, y = toy()
    result = nn.train(nn.Objective(nn.MLP((4, 1)), x, y * 1e9), np.zeros(5), nn.SGD(0.5), epochs=50)
    np.testing.assert_allclose(result.params / 1e9, [0, 2, 3, 0, 1], atol=1e-6)


@QUICK
@pytest.mark.parametrize("through_a_file", [False, True])
def test_resumed_runs_equal_one_run_bit_for_bit(on, through_a_file, tmp_path):
    net, params, x, y, _ = problem("relu", rows=40)
    objective = nn.Objective(net, on(x), on(y), l2=0.1)
    optimizer = nn.Adam(nn.CosineDecay(0.03, epochs=20, warmup=2))
    options = {"batch_size": 7, "dropout": 0.2, "average": 0.8, "validation": 0.2, "seed": 3}
    whole, result = nn.train(objective, on(params), optimizer, epochs=20, **options), on(params)
    for _ in range(20):
        result = nn.train(objective, result, optimizer, epochs=1, **options)
        if through_a_file:
            nn.save(tmp_path / "run", net, result)
            result = nn.load_result(tmp_path / "run", on.device or "cpu")
    np.testing.assert_array_equal(on.get(result.params), on.get(whole.params))
    np.testing.assert_array_equal(on.get(result.state["params"]), on.get(whole.state["params"]))
    np.testing.assert_equal(result.history, whole.history)


def test_going_on_leaves_the_earlier_result_as_it_was(on):
    net, params, x, y, _ = problem()
    objective = nn.Objective(net, on(x), on(y))
    first = nn.train(objective, on(params), nn.Adam(), epochs=1)
    again = [nn.train(objective, first, nn.Adam(), epochs=2) for _ in range(2)]
    np.testing.assert_array_equal(*(on.get(result.params) for result in again))
    assert (first.iterations, again[0].iterations) == (1, 3)
    with pytest.raises(ValueError, match="expected a Result of SGD, found one of Adam"):
        nn.train(objective, first, nn.SGD(0.1), epochs=1)


@pytest.mark.parametrize("chance", [{"batch_size": 5}, {"dropout": 0.5}, {"validation": 0.3}])
def test_one_seed_fixes_everything(on, chance):
    net, params, x, y, _ = problem()
    objective, before = nn.Objective(net, on(x), on(y)), repr(np.random.get_state())  # noqa: NPY002
    first, same, other = (
        on.get(nn.train(objective, on(params), nn.SGD(0.05), epochs=2, seed=seed, **chance).params)
        for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, same)
    assert not np.allclose(first, other)
    assert repr(np.random.get_state()) == before  # noqa: NPY002


def test_dropout_masks_are_independent_and_keep_the_mean(on):
    device = device_of(on(0.0)).at(on.precision)
    rng = np.random.default_rng(0)
    seeds, keys = on(random_odd(rng, (200, 100))), on(random_odd(rng, (2,)))
    with device.active():
        first, second = (
            on.get(
                keep_factor(
                    device.xp, device.dtype, seeds, keys[i], *map(on, threshold_and_scale(0.25))
                )
            )
            for i in (0, 1)
        )
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3], rtol=1e-6)
    assert first.mean() == pytest.approx(1, abs=0.02)
    for neighbour in second, np.roll(first, 1):
        assert abs(np.corrcoef(first.ravel(), neighbour.ravel())[0, 1]) < 0.03


def test_the_gradient_under_dropout_is_that_of_the_loss_under_the_same_masks(on):
    net, params, x, y, _ = problem()
    objective, v = nn.Objective(net, on(x), on(y)), net.init(1)

    def one_step(start):
        return nn.train(objective, on(start), nn.SGD(1.0), epochs=1, dropout=0.4)

    step = on.tol(1e-6, 1e-2)
    above, below = (one_step(params + s * v).history["loss"][0] for s in (step, -step))
    slope = (params - on.get(one_step(params).params)) @ v
    assert slope == pytest.approx((above - below) / (2 * step), rel=on.tol(1e-7, 1e-2))


@QUICK
def test_early_stopping_restores_each_members_best(on):
    net, _, x, y, _ = problem(sizes=(3, 30, 1), rows=40)
    held_out = nn.Objective(net, on(x[20:]), on(y[20:]))
    objective, stack = nn.Objective(net, on(x[:20]), on(y[:20])), on(net.init(0, members=3))
    options = {"epochs": 500, "validation": held_out, "patience": 5}
    result = nn.train(objective, stack, nn.Adam(0.02), **options)
    losses = result.history["validation_loss"]
    assert result.stopped is nn.Stop.PATIENCE
    assert result.iterations == losses.argmin(axis=0).max() + 1 + 5
    on.assert_close(held_out.value(result.params), losses.min(axis=0))
    assert nn.train(objective, result, nn.Adam(0.02), **options).iterations == result.iterations


def test_the_callback_sees_each_epoch_and_can_stop():
    net, params, x, y, _ = problem()
    objective, seen = nn.Objective(net, x, y, l2=0.0), []

    def callback(result):
        seen.append(result)
        return result.history["loss"].size == np.int64(3)

    result = nn.train(objective, params, nn.SGD(0.1), epochs=9, callback=callback)
    assert (result.iterations, result.stopped) == (3, nn.Stop.CALLBACK)
    expected = [objective.value(point) for point in (params, seen[0].params, seen[1].params)]
    np.testing.assert_allclose(result.history["loss"], expected)


def test_the_numerical_gradient_can_drive_training(on):
    net, _, x, y, weights = problem(sizes=(3, 2, 2))
    rows, stack = np.array([range(9), range(3, 12)]), net.init(0, members=2)

    def run(gradient):
        objective = nn.Objective(net, on(x), on(y), None, 1.0, True, on(weights), gradient)
        return nn.train(objective.subset(rows), on(stack), nn.SGD(0.1), epochs=2, batch_size=5)

    numerical, analytic = run(nn.numerical_gradient), run(nn.backpropagation)
    on.assert_close(numerical.params, on.get(analytic.params), 1e-8)
    np.testing.assert_allclose(numerical.history["loss"], analytic.history["loss"], rtol=1e-5)


def test_schedules():
    cosine = nn.CosineDecay(2.0, epochs=10, warmup=2, final=1.0)
    assert [cosine(epoch) for epoch in (0, 1, 2, 6, 10, 99)] == pytest.approx([0, 1, 2, 1.5, 1, 1])
    assert [nn.StepDecay(1.0, 0.5, every=2)(epoch) for epoch in (0, 1.9, 2, 4)] == [1, 1, 0.5, 0.25]
    net, params, x, y, _ = problem()
    asked = []
    optimizer = nn.SGD(lambda epoch: asked.append(epoch) or 0.1)
    nn.train(nn.Objective(net, x, y), params, optimizer, epochs=2, batch_size=6)
    assert asked == [0, 0.5, 1, 1.5]


def test_nothing_decays_into_subnormal_numbers():
    net = nn.MLP((1, 1))
    x, y, params = np.ones((500, 1), "f"), np.zeros(500, "f"), np.ones(2, "f")
    optimizer, smallest = nn.Adam(1e-3, beta2=0.9), []
    started = nn.train(nn.Objective(net, x, y), params, optimizer, epochs=1)

    def look(result):
        smallest.extend(abs(moment[1]) for moment in result.state["moments"].values())

    dead = nn.Objective(net, 0 * x, y)
    nn.train(dead, started, optimizer, epochs=200, batch_size=50, callback=look)
    assert smallest[-1] == 0
    assert min(filter(None, smallest)) > np.finfo("f").tiny


@pytest.mark.parametrize("count", [1, 1000, 2**16 + 1, 300**2, 300_007])
def test_an_epoch_has_each_row_once_in_a_random_order(count):
    order = random_order(count, np.random.default_rng(0), HOST)
    rows = np.concat([order(start, min(start + 999, count)) for start in range(0, count, 999)])
    np.testing.assert_array_equal(np.sort(rows), np.arange(count))
    if count > 1:
        for other in np.arange(count), np.roll(rows, 1):
            assert abs(np.corrcoef(rows, other)[0, 1]) < 4 / count**0.5


def test_an_order_ends_where_spare_cells_lead_only_to_each_other(monkeypatch):
    monkeypatch.setattr(shuffling, "_FEW", 0)  # In small squares, that is common.
    for seed in range(300):
        count = 1 + seed % 40
        rows = random_order(count, np.random.default_rng(seed), HOST)(0, count)
        np.testing.assert_array_equal(np.sort(rows), np.arange(count))


def test_the_order_of_many_rows_is_the_same_everywhere_and_in_every_release(on):
    order = random_order(70_001, np.random.default_rng(0), device_of(on(0.0)))
    assert zlib.crc32(to_numpy(order(0, 70_001)).astype("<i8").tobytes()) == 679745271


@pytest.mark.parametrize(
    ("terminal", "quiet_seconds", "setting", "shown"),
    [
        (True, 0, None, True),
        (True, 99, None, False),
        (False, 0, None, False),
        (False, 99, True, True),
        (True, 0, False, False),
    ],
)
def test_the_progress_bar(monkeypatch, terminal, quiet_seconds, setting, shown):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    net, params, x, y, _ = problem()
    nn.train(nn.Objective(net, x, y), params, nn.Adam(), epochs=3, progress=setting)
    assert ("3/3 epochs" in screen.getvalue() and "loss " in screen.getvalue()) == shown


def test_the_progress_bar_says_why_it_stopped_and_names_unlike_costs(capsys):
    net, params, x, y, _ = problem(output="softmax")
    objective = nn.Objective(net, x, y)
    result = nn.train(
        objective,
        params,
        nn.Adam(),
        epochs=9,
        validation=nn.Objective(net, x, y, "squared_error"),
        callback=lambda so_far: nn.Stop.PATIENCE if so_far.iterations == 4 else so_far.stopped,
        progress=True,
    )
    assert (result.iterations, result.stopped) == (4, nn.Stop.PATIENCE)
    last = capsys.readouterr().err.split("\r")[-1].strip()
    assert last.startswith("4/9 epochs [")
    assert ", cross_entropy " in last
    assert ", validation squared_error " in last
    assert last.endswith("Stopped: the validation loss stopped improving.")


def test_the_plot_shows_both_curves():
    net, params, x, y, _ = problem()
    result = nn.train(nn.Objective(net, x, y), params, nn.Adam(), epochs=3, validation=0.3)
    lines = {line.get_label(): line.get_ydata() for line in nn.plot_history(result).lines}
    np.testing.assert_array_equal(lines["loss"], result.history["loss"])
    np.testing.assert_array_equal(lines["validation loss"], result.history["validation_loss"])


def test_a_resumed_run_keeps_its_validation_split():
    net, params, x, y, _ = problem()
    options = {"optimizer": nn.SGD(0.1), "epochs": 2, "validation": 0.3}
    first = nn.train(nn.Objective(net, x, y), params, seed=5, **options)
    same, other = (nn.train(nn.Objective(net, x, y), first, seed=s, **options) for s in (5, 0))
    np.testing.assert_equal(same.history, other.history)


def test_a_schedule_that_has_run_out_warns():
    net, params, x, y, _ = problem()
    with pytest.warns(UserWarning, match="rate was 0 for a whole epoch"):
        nn.train(nn.Objective(net, x, y), params, nn.Adam(nn.CosineDecay(0.1, 1)), epochs=2)
