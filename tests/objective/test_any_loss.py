"""Row costs, weights for each output and derivative targets, wherever an objective can go."""

import pickle

import numpy as np
import pytest
from helpers import EXTENSIONS, ROW_COST, extended, placed, problem, ridge

import nn_xp as nn
from nn_xp.backend import HOST
from nn_xp.objective import Evaluator
from nn_xp.objective.gauss_newton import gauss_newton

SEED = 0
EACH_KIND = pytest.mark.parametrize("kind", EXTENSIONS)
QUICK = pytest.mark.libraries("numpy", "cupy", "strict")
LM = nn.LevenbergMarquardt()


def rows_of(given, rows):
    return {name: v[rows] if np.shape(v)[:1] == (12,) else v for name, v in given.items()}


@EACH_KIND
def test_a_stack_has_each_member_s_gradient_on_any_device(on, kind):
    net, params, given = extended(kind)
    stack, rows = np.stack([params, params[::-1]]), np.array([[0, 3, 4, 9], [1, 3, 7, 11]])
    alone = [
        nn.Objective(net, **rows_of(given, own)).value_and_gradient(p)
        for own, p in zip(rows, stack, strict=True)
    ]
    objective = nn.Objective(net, **placed(on, given))
    found = objective.subset(rows).value_and_gradient(on(stack))
    for ours, expected in zip(found, zip(*alone, strict=True), strict=True):
        on.assert_close(ours, np.array(expected))
    shared = nn.Objective(net, **given).gradient(stack[1])
    on.assert_close(objective.gradient(on(stack))[1, :], shared)


@QUICK
@EACH_KIND
def test_training_and_solving_are_the_same_on_any_device(on, kind):
    net, params, given = extended(kind)

    def runs(place):
        objective, stack = nn.Objective(net, **placed(place, given)), place([params, params / 2])
        options = {"batch_size": 4, "validation": 0.25, "dropout": 0.2 * ("slope" not in kind)}
        trained = nn.train(objective, stack, nn.SGD(0.02), epochs=2, **options)
        return trained, nn.minimize(objective, place(params), LM, max_steps=2)

    for found, expected in zip(runs(on), runs(np.array), strict=True):
        on.assert_close(found.params, expected.params, 1e-9, 1e-3)
        for name, curve in expected.history.items():
            np.testing.assert_allclose(found.history[name], curve, rtol=on.tol(1e-9, 1e-3))


@EACH_KIND
def test_an_epoch_s_steps_add_up_to_the_gradient_and_validate_on_the_cost(kind):
    net, params, given = extended(kind)
    objective = nn.Objective(net, **given)
    result = nn.train(objective, params, nn.SGD(1e-8), epochs=1, batch_size=4, validation=objective)
    np.testing.assert_allclose((params - result.params) / 3e-8, objective.gradient(params), 0, 1e-5)
    assert result.history["loss"] == pytest.approx(objective.value(params))
    unpenalised = nn.Objective(net, **given | {"l2": 0})
    assert result.history["validation_loss"] == pytest.approx(unpenalised.value(params))


@EACH_KIND
def test_chunks_and_pickles_change_nothing_and_the_check_passes(kind, monkeypatch):
    net, params, given = extended(kind)
    objective = nn.Objective(net, **given)
    assert nn.check_gradient(objective, params)
    whole, step = objective.gradient(params), nn.minimize(objective, params, LM, max_steps=1).params
    np.testing.assert_allclose(nn.numerical_gradient(objective, params), whole, atol=1e-8)
    monkeypatch.setattr(HOST, "chunk_size", 7)
    objective = objective if kind == "row cost" else pickle.loads(pickle.dumps(objective))
    np.testing.assert_allclose(objective.gradient(params), whole, atol=1e-13)
    np.testing.assert_allclose(nn.minimize(objective, params, LM, max_steps=1).params, step, 1e-9)


@pytest.mark.parametrize("kind", ["row cost", "gaussian", "weights", "gaussian weights"])
def test_a_stream_is_the_same_objective(kind):
    net, params, given = extended(kind)
    parts = (np.split(given[name], [5, 10]) for name in ("x", "y", "sample_weight"))
    stream = nn.Objective.from_batches(net, list(zip(*parts, strict=True)), given["cost"], l2=0.3)
    found, expected = (
        nn.train(objective, params, nn.SGD(0.05), epochs=1, batch_size=size, shuffle=False).params
        for objective, size in [(stream, None), (nn.Objective(net, **given), 5)]
    )
    np.testing.assert_allclose(stream.gradient(params), nn.Objective(net, **given).gradient(params))
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("kind", ["row cost", "weights", "slopes", "slope weights"])
def test_gauss_newton_is_the_hessian_of_a_linear_network(kind):
    net, given = nn.MLP((3, 4)), extended(kind)[2] | {"l2": 0}
    objective, params = nn.Objective(net, **given), net.init(0)
    shifts = 1e-5 * np.eye(net.n_params)
    hessian = (objective.gradient(params + shifts) - objective.gradient(params - shifts)) / 2e-5
    found = gauss_newton(Evaluator(objective, HOST), params, lambda rows: rows)
    np.testing.assert_allclose(found, hessian, atol=1e-8)


def test_gauss_newton_is_the_hessian_where_values_and_slopes_are_met():
    net, params, x, _, _ = problem(output="tanh")
    objective = nn.Objective(net, x, net(params, x), dy_dx=net.jacobian(params, x), dy_dx_weight=3)
    shifts = 1e-5 * np.eye(net.n_params)
    hessian = (objective.gradient(params + shifts) - objective.gradient(params - shifts)) / 2e-5
    found = gauss_newton(Evaluator(objective, HOST), params, lambda rows: rows)
    np.testing.assert_allclose(found, hessian, atol=1e-8)


@pytest.mark.parametrize("solver", [nn.LBFGS(), nn.ConjugateGradient(), nn.Rprop(), LM])
def test_missing_targets_give_each_output_the_fit_to_its_own_rows(solver):
    net, params, x, y, _ = problem(sizes=(3, 2), rows=30)
    is_known = np.random.default_rng(0).random(y.shape) < 0.6
    objective = nn.Objective(net, x, np.where(is_known, y, np.nan), l2=2, sample_weight=is_known)
    expected = [ridge(x[own], y[own, k], 2) for k, own in enumerate(is_known.T)]
    found = nn.minimize(objective, params, solver).params
    np.testing.assert_allclose(found, np.transpose(expected).ravel(), atol=1e-6)


@pytest.mark.parametrize(("output", "cost"), [("exp", "gamma"), ("softmax", None), ("tanh", None)])
@pytest.mark.parametrize("labels", [False, True])
def test_a_row_of_weight_0_may_hold_anything(output, cost, labels):
    net, params, x, y, weights = problem(output=output, cost=cost)
    y, weights[:2] = 1.0 * y.argmax(axis=1) if labels else y, 0
    expected = nn.Objective(net, x[2:], y[2:], cost, sample_weight=weights[2:]).gradient(params)
    y[0], y[1] = np.nan, np.inf
    found = nn.Objective(net, x, y, cost, sample_weight=weights).gradient(params)
    np.testing.assert_allclose(found, expected)
    assert np.isnan(y[0]).all()


def test_equal_columns_of_weights_are_the_rows_weights():
    net, params, x, y, weights = problem()
    found, expected = (
        nn.Objective(net, x, y, l2=1, sample_weight=each).gradient(params)
        for each in (np.c_[weights, weights], weights)
    )
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("fit", ["train", "lbfgs", "lm"])
def test_the_gaussian_cost_learns_a_mean_and_a_variance(fit):
    rng, net = np.random.default_rng(SEED), nn.MLP((1, 6, 2), "tanh")
    x, grid = rng.uniform(-2, 2, (3000, 1)), np.linspace(-1.5, 1.5, 7)[:, None]
    objective = nn.Objective(net, x, rng.normal(np.sin(x), 0.2 * np.exp(x / 2)), "gaussian", l2=1)
    if fit == "train":
        optimizer = nn.Adam(nn.CosineDecay(0.03, 60))
        result = nn.train(objective, net.init(SEED), optimizer, epochs=60, batch_size=100)
    else:
        result = nn.minimize(
            objective, net.init(SEED), LM if fit == "lm" else nn.LBFGS(), max_steps=80
        )
    mean, log_variance = net(result.params, grid).T
    np.testing.assert_allclose(mean, np.sin(grid[:, 0]), atol=0.1)
    np.testing.assert_allclose(np.exp(log_variance / 2), 0.2 * np.exp(grid[:, 0] / 2), rtol=0.15)


@pytest.mark.libraries("numpy", "cupy")
def test_each_is_recorded_as_a_plain_objective_is(on):
    def engine(kind):
        net, params, given = extended(kind)
        objective = nn.Objective(net, **placed(on, given))
        return nn.train(objective, on(params), nn.Adam(), epochs=1).engine

    net, params, x, y, _ = problem()
    usual = nn.train(nn.Objective(net, on(x), on(y)), on(params), nn.Adam(), epochs=1).engine
    assert engine("gaussian weights") == engine("weights") == usual
    assert engine("row cost") == engine("slopes") == usual


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("weights", {"sample_weight": np.ones((12, 4))}, "^y: .* wherever the weight .* NaN at"),
        ("weights", {"sample_weight": np.ones((12, 2))}, r"^sample_weight: .* or \(12, 4\)"),
        ("row cost", {"sample_weight": np.ones((12, 4))}, "'coupled' has one cost for a row"),
        ("gaussian", {"y": np.ones((12, 4))}, r"^y: expected shape \(12, 2\), found"),
        ("gaussian", {"y": np.ones(12, int)}, r"^y: expected shape \(12, 2\), found"),
        ("gaussian weights", {"dy_dx": np.ones((12, 4, 3))}, "^sample_weight: .* with dy_dx"),
        ("slopes", {"dy_dx": np.ones((12, 3, 4))}, r"^dy_dx: expected shape \(12, 4, 3\)"),
        ("slopes", {"dy_dx_weight": -1}, "^dy_dx_weight: .* at least 0"),
        ("slopes", {"dy_dx_weight": np.ones(4)}, "^dy_dx_weight: .* broadcasts"),
        ("slope weights", {"dy_dx_weight": 1}, "^dy_dx: .* wherever the weight"),
    ],
)
def test_bad_arguments_are_named(kind, changes, message):
    net, _, given = extended(kind)
    with pytest.raises(ValueError, match=message):
        nn.Objective(net, **given | changes)


def test_what_cannot_be_served_is_refused_by_name():
    net, params, given = extended("slopes")
    objective, x, y = nn.Objective(net, **given), given["x"], given["y"]
    with pytest.raises(ValueError, match=r"^hvp: .* with dy_dx"):
        objective.hvp(params, params)
    with pytest.raises(ValueError, match=r"^dropout: expected 0 with dy_dx"):
        nn.train(objective, params, nn.Adam(), epochs=1, dropout=0.1)
    square = nn.Activation("square", lambda xp, z: z * z, lambda xp, z, a: 2 * z)
    with pytest.raises(ValueError, match="`curvature`, which dy_dx needs, found 'square'"):
        nn.Objective(nn.MLP(net.sizes, square), **given)
    flat = nn.RowCost("flat", ROW_COST.value, ROW_COST.slope)
    with pytest.raises(ValueError, match=r"which LevenbergMarquardt .* found 'flat'"):
        nn.minimize(nn.Objective(net, x, y, flat), params, LM)
    with pytest.raises(ValueError, match=r"with bayesian=True, found 'gaussian'"):
        nn.minimize(nn.Objective(net, x, y[:, :2], "gaussian"), params, nn.LevenbergMarquardt(True))
    with pytest.raises(ValueError, match=r"a mean and then a log-variance .* found 3 output"):
        nn.Objective(nn.MLP((3, 3)), x, y[:, 0], "gaussian")
    with pytest.raises(ValueError, match="'cross_entropy' has one cost for a row"):
        nn.Objective(nn.MLP((3, 4), output="softmax"), x, np.ones(12, int), sample_weight=y * y)
