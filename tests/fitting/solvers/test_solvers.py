from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from helpers import peak_bytes, problem, ridge, toy
from sklearn.linear_model import LogisticRegression

import nn_xp as nn

SOLVERS = [nn.LBFGS(), nn.ConjugateGradient(), nn.Rprop(), nn.LevenbergMarquardt()]
BAYESIAN = nn.LevenbergMarquardt(bayesian=True)
EACH_SOLVER = pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: type(solver).__name__)
QUICK = pytest.mark.libraries("numpy", "cupy")
FINISHED = (nn.Stop.CONVERGED, nn.Stop.PRECISION)


@EACH_SOLVER
def test_ridge_regression(on, solver):
    net, params, x, y, weights = problem(sizes=(3, 2), rows=30)
    objective = nn.Objective(net, on(x), on(y), l2=3, sample_weight=on(weights))
    result = nn.minimize(objective, on(params), solver)
    assert result.stopped in FINISHED
    on.assert_close(result.params, ridge(x, y, 3, weights), 1e-7, 1e-3)


@EACH_SOLVER
@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_regression(on, solver, classes):
    x, y = toy()
    labels = np.digitize(y + 3 * np.sin(50 * y), [0] if classes == 2 else [-2, 2])
    peer = LogisticRegression(C=0.2, tol=1e-12, solver="newton-cg").fit(x, labels)
    net = nn.MLP((4, 1), output="sigmoid") if classes == 2 else nn.MLP((4, 3), output="softmax")
    objective = nn.Objective(net, on(x), on(labels), l2=5, penalize_bias=False)
    result = nn.minimize(objective, on(net.init(0)), solver)
    assert result.stopped in FINISHED
    expected = peer.predict_proba(x)[:, -net.sizes[-1] :]
    on.assert_close(net(result.params, on(x)), expected, 1e-6, 2e-3)


@QUICK
@pytest.mark.parametrize(
    ("solver", "steps", "error"),
    list(zip(SOLVERS, [300, 300, 300, 50], [1e-6, 1e-3, 1e-2, 1e-8], strict=True)),
)
def test_a_teacher_network(on, solver, steps, error):
    net, _, x, _, _ = problem(sizes=(2, 3, 2), rows=60)
    teacher = 1.5 * net.init(3)
    objective = nn.Objective(net, on(x), on(net(teacher, x)))
    result = nn.minimize(objective, on(teacher + 0.2 * net.init(4)), solver, max_steps=steps)
    on.assert_close(net(result.params, on(x)), net(teacher, x), error, max(error, 1e-3))


@pytest.mark.parametrize("solver", [*SOLVERS, BAYESIAN])
def test_stacked_parameters_are_independent_restarts(solver):
    net, _, x, y, _ = problem(sizes=(3, 3, 1), rows=30)
    objective, stack = nn.Objective(net, x, y, l2=0.1), net.init(0, members=3)
    rows = np.arange(60).reshape(3, 20) % 30
    result = nn.minimize(objective.subset(rows), stack, solver, max_steps=15)
    alone = [
        nn.minimize(objective.subset(own), p, solver, max_steps=15)
        for own, p in zip(rows, stack, strict=True)
    ]
    np.testing.assert_allclose(result.params, [each.params for each in alone], atol=1e-9)
    assert result.history["loss"].shape == (15, 3)


@pytest.mark.parametrize("solver", [*SOLVERS, BAYESIAN])
def test_resumed_runs_equal_one_run_bit_for_bit(solver, tmp_path):
    net, result, x, y, _ = problem(rows=40)
    objective = nn.Objective(net, x, y)
    whole = nn.minimize(objective, result, solver, max_steps=15)
    for _ in range(5):
        nn.save(tmp_path / "run", net, nn.minimize(objective, result, solver, max_steps=3))
        result = nn.load_result(tmp_path / "run")
    np.testing.assert_array_equal(result.params, whole.params)
    np.testing.assert_equal(result.history, whole.history)


@EACH_SOLVER
def test_a_non_finite_trial_is_backed_away_from(on, solver):
    barrier = nn.Cost(
        "barrier",
        lambda xp, a, y: a - y * xp.log(a),
        lambda xp, a, y: 1 - y / a,
        lambda xp, a, y: y / (a * a),
    )
    objective = nn.Objective(nn.MLP((1, 1)), on([[0.0]]), on([1e-3]), barrier)
    result = nn.minimize(objective, on([0.5, 0.0]), solver)
    assert np.isfinite(result.history["loss"]).all()
    on.assert_close(result.params, [1e-3, 0], 1e-8, 1e-5)


@EACH_SOLVER
def test_it_says_why_it_stopped(solver):
    net, params, x, y, _ = problem(rows=40)
    objective = nn.Objective(net, x[:20], y[:20], l2=0.01)

    def stopped(**settings):
        return nn.minimize(objective, params, solver, **settings).stopped

    assert stopped(max_steps=2) is nn.Stop.LIMIT
    assert stopped(tol=1e-2) is nn.Stop.CONVERGED
    assert stopped(callback=lambda result: result.iterations == 2) is nn.Stop.CALLBACK
    assert stopped(validation=(x[20:], y[20:]), patience=3) is nn.Stop.PATIENCE


@EACH_SOLVER
def test_float32_stops_at_the_precision_that_there_is(solver):
    net, params, x, y, _ = problem(sizes=(3, 3, 1), rows=40)
    objective = nn.Objective(net, x.astype("f"), y.astype("f"), l2=1)
    result = nn.minimize(objective, params.astype("f"), solver, tol=0, max_steps=5000)
    assert result.stopped is nn.Stop.PRECISION
    assert np.abs(objective.gradient(result.params)).max() < 1e-3


@EACH_SOLVER
def test_the_numerical_gradient_can_drive_a_solver(solver):
    net, params, x, y, _ = problem(sizes=(3, 2))
    objective = nn.Objective(net, x, y, l2=3, gradient=nn.numerical_gradient)
    np.testing.assert_allclose(
        nn.minimize(objective, params, solver).params, ridge(x, y, 3), atol=1e-6
    )


def test_levenberg_marquardt_refuses_what_it_cannot_serve():
    net, params, x, y, _ = problem(sizes=(3, 2000, 2), rows=2501)
    with pytest.raises(
        ValueError, match=r"5,000 .* 12,002 parameters and 5,002 residuals; use L-BFGS"
    ):
        nn.minimize(nn.Objective(net, x, y), params, nn.LevenbergMarquardt())
    net, params, *_ = problem()
    with pytest.raises(ValueError, match=r"cost: .* found 'absolute_error'"):
        nn.minimize(nn.Objective(net, x, y, "absolute_error"), params, nn.LevenbergMarquardt())
    with pytest.raises(ValueError, match=r"cost: .* bayesian=True, found 'huber'"):
        nn.minimize(nn.Objective(net, x, y, "huber"), params, BAYESIAN)


def test_levenberg_marquardt_needs_no_more_memory_for_more_rows():
    def peak(rows):
        net, params, x, y, _ = problem(sizes=(3, 10, 2), rows=rows)
        objective = nn.Objective(net, x, y)
        step = partial(nn.minimize, objective, params, nn.LevenbergMarquardt(), max_steps=1)
        step()  # The first compiles.
        return peak_bytes(step)

    assert peak(1_000_000) < 1.2 * peak(100_000)


def test_a_curvature_that_comes_out_in_float64_serves_a_float32_fit():
    def curvature(xp, a, y):
        return xp.where(a == a, 1.0, 0.0)

    own = nn.Cost("own", lambda xp, a, y: (a - y) ** 2 / 2, lambda xp, a, y: a - y, curvature)
    net, x = nn.MLP((1, 4, 1), "tanh"), np.linspace(-1, 1, 20, dtype="f")[:, None]
    found, expected = (
        nn.minimize(
            nn.Objective(net, x, x**2, cost), net.init(0, x), nn.LevenbergMarquardt(), max_steps=3
        )
        for cost in (own, None)
    )
    np.testing.assert_allclose(found.params, expected.params, atol=1e-4, strict=True)


@pytest.mark.parametrize("memory", [1, 3, 20])
def test_lbfgs_steps_along_the_bfgs_matrix_of_its_last_pairs(on, memory):
    net, params, x, y, _ = problem(sizes=(3, 4, 2))
    reference, points = nn.Objective(net, x, y, l2=0.1), [params]
    nn.minimize(
        nn.Objective(net, on(x), on(y), l2=0.1),
        on(params),
        nn.LBFGS(memory),
        max_steps=7,
        callback=lambda result: points.append(on.get(result.params).astype(float)),
    )
    gradients = list(map(reference.gradient, points))
    *moves, last = np.diff(points, axis=0)
    changes, identity = np.diff(gradients, axis=0)[:-1], np.eye(len(params))
    inverse = identity * (moves[-1] @ changes[-1]) / (changes[-1] @ changes[-1])
    for move, change in zip(moves[-memory:], changes[-memory:], strict=True):
        mixer = identity - np.outer(move, change) / (move @ change)
        inverse = mixer @ inverse @ mixer.T + np.outer(move, move) / (move @ change)
    direction = -inverse @ gradients[-2]
    found, expected = last / np.linalg.norm(last), direction / np.linalg.norm(direction)
    np.testing.assert_allclose(found, expected, atol=on.tol(1e-10, 1e-3))


@pytest.mark.parametrize("solver", [*SOLVERS, BAYESIAN])
def test_a_damaged_state_is_refused_by_name(solver):
    net, params, x, y, _ = problem(rows=40)
    objective = nn.Objective(net, x, y)
    result = nn.minimize(objective, params, solver, max_steps=2)
    (saved,) = result.state["memories"]
    for key in saved:
        for wrong in "text", np.zeros((1, 1, 1)):
            damaged = replace(result, state=result.state | {"memories": [saved | {key: wrong}]})
            with pytest.raises(ValueError, match=rf"state\['{key}'\]: expected"):
                nn.minimize(objective, damaged, solver)
    with pytest.raises(ValueError, match=r"state\['memories'\]: expected a list of 1"):
        nn.minimize(objective, replace(result, state=result.state | {"memories": []}), solver)


def wide_objective(precision):
    """Its vectors are long enough to be multiplied in blocks."""
    net, params, x, y, _ = problem(sizes=(3, 200, 170, 2), rows=40)
    return nn.Objective(net, x.astype(precision), y.astype(precision)), params.astype(precision)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("memory", [1, 2, 5, 40])
def test_each_result_of_lbfgs_stays_as_it_was_and_resumes_bit_for_bit(memory, precision):
    (objective, params), seen = wide_objective(precision), []

    def note(result):
        if result.iterations % 9 == 0:
            seen.append((result, deepcopy(result.state)))

    whole = nn.minimize(objective, params, nn.LBFGS(memory), max_steps=40, tol=0, callback=note)
    assert len(seen) == 4
    for result, state in seen:
        steps = 40 - result.iterations
        resumed = nn.minimize(objective, result, nn.LBFGS(memory), max_steps=steps, tol=0)
        np.testing.assert_equal(result.state, state)
        np.testing.assert_equal(resumed.state, whole.state)


def test_lbfgs_keeps_the_products_of_its_vectors():
    result = nn.minimize(*wide_objective("float64"), nn.LBFGS(5), max_steps=12)
    (memory,) = result.state["memories"]
    assert set(memory) == {"vectors", "products", "inverse"}
    products = memory["vectors"] @ memory["vectors"][1::2].T
    products[::2] = np.triu(products[::2])
    np.testing.assert_allclose(memory["products"], products, atol=1e-12)
    np.testing.assert_allclose(memory["inverse"] @ products[::2], np.eye(5), atol=1e-9)


@pytest.mark.parametrize("memory", [1, 3, 9])
def test_lbfgs_goes_on_from_a_state_with_no_inverse_and_with_another_memory(on, memory):
    net, params, x, y, _ = problem(rows=40)
    objective = nn.Objective(net, on(x), on(y))
    start = nn.minimize(objective, on(params), nn.LBFGS(5), max_steps=8)
    older = {name: start.state["memories"][0][name] for name in ("vectors", "products")}
    found, expected = (
        nn.minimize(objective, each, nn.LBFGS(memory), max_steps=2)
        for each in (replace(start, state=start.state | {"memories": [older]}), start)
    )
    assert found.state["memories"][0]["vectors"].shape[0] == 2 * min(memory, 7)
    on.assert_close(found.params, on.get(expected.params), 1e-10, 1e-4)


def test_a_long_history_of_short_vectors_gives_the_same_steps_in_blocks(monkeypatch):
    scales = np.linspace(1, 100, 50)

    def run():
        solver = nn.LBFGS(memory=10)
        return nn.minimize(lambda p: (scales @ p**2 / 2, scales * p), scales, solver, max_steps=15)

    whole = run()
    monkeypatch.setattr("nn_xp.fitting.solvers.base._MOST_ENTRIES", 130)
    np.testing.assert_allclose(run().params, whole.params, 0, 1e-9)


def test_the_penalty_of_a_long_vector_counts_every_entry():
    net = nn.MLP((25_000, 1))
    params, objective = net.init(0, members=2), nn.Objective(net, np.zeros((1, 25_000)), [0], l2=1)
    expected = (params[:, 0] ** 2 + np.sum(params**2, axis=1)) / 2
    np.testing.assert_allclose(objective.value(params), expected, 1e-12)
