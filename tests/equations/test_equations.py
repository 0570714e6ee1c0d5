"""Objectives of equations, with every method that takes an objective."""

import pickle

import numpy as np
import pytest
from helpers import ACTIVATIONS, SMOOTH, differences, problem
from own_layers import Linear

import nn_xp as nn
from nn_xp.fitting.solvers.base import Problem
from nn_xp.fitting.solvers.spaces import ParameterSpace, ResidualSpace
from nn_xp.fitting.trainable import Trainable

SEED = 0
LM = nn.LevenbergMarquardt()


def value(xp, x, u, du, d2u):
    return u


def flow(xp, x, u, du, d2u):
    return xp.stack([du[:, 0, 2] + u[:, 1] * d2u[:, 0, 0, 0], d2u[:, 1, 0, 1] - x[:, 2]], axis=1)


def flux(xp, x, u, du, d2u):
    return xp.exp(u[:, 0]) * du[:, 1, 1]


def system(on=np.asarray, activation="tanh", output="identity", l2=0.3):
    """A network, parameters, an objective of three equations, and its formula."""
    net, params, x, y, weights = problem(activation, output)
    x[0], params[: net.sizes[1]] = 0, 0  # So that `z` is exactly 0 somewhere.
    equations = [
        nn.Equation(on(x), flow, weight=0.5),
        nn.Equation(on(x[:5]), flux, order=1, target=on(y[:5, 0]), weight=on(weights[:5])),
        nn.Equation(on(x[9:]), value, order=0, target=[1.0, 2.0], weight=3),
    ]

    def formula(params):
        given = np, x, *net.derivatives(params, x)
        squares = [
            0.5 * np.sum(flow(*given) ** 2, axis=1),
            weights[:5] * (flux(*given) - y[:, 0])[:5] ** 2,
            3 * np.sum((value(*given)[9:] - [1, 2]) ** 2, axis=1),
        ]
        return sum(map(np.mean, squares)) / 2 + l2 / 2 * params @ params / (12 + 5 + 3)

    return net, params, nn.Objective.from_equations(net, equations, l2), formula


def oscillator(on=np.asarray, rows=40, stiffness=4.0, width=10):
    """Its solution is `cos(2 * x)`."""
    net = nn.MLP((1, width, 1), "tanh")
    x, zero = on(np.linspace(0, 2, rows)[:, None]), on(np.zeros((1, 1)))
    equations = [
        nn.Equation(x, lambda xp, x, u, du, d2u: d2u[:, 0, 0] + stiffness * u),
        nn.Equation(zero, lambda xp, x, u, du, d2u: xp.concat([u - 1, du[:, 0]], axis=1), 1),
    ]
    return net, nn.Objective.from_equations(net, equations)


def error_of(net, params):
    x = np.linspace(0, 2, 101)[:, None]
    return np.abs(net(nn.to_device(params, "cpu").astype(float), x) - np.cos(2 * x)).max()


@pytest.mark.parametrize("output", ["identity", "tanh", "softmax"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("inputs", [3, 9])  # Forwards, and backwards.
def test_the_derivatives_are_the_slopes_of_the_jacobian(activation, output, inputs):
    net, params, x, _, _ = problem(activation, output, sizes=(inputs, 5, 4, 2))
    u, du, d2u = net.derivatives(params, x)
    np.testing.assert_allclose(u, net(params, x), atol=1e-14)
    np.testing.assert_allclose(du, net.jacobian(params, x), rtol=1e-12, atol=1e-14)
    expected = differences(lambda shift: net.jacobian(params, x + shift), np.zeros(inputs))
    np.testing.assert_allclose(d2u, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("rows", "inputs"), [(1, 3), (7, 3), (3000, 3), (7, 9), (3000, 9)])
def test_the_derivatives_of_a_stack(on, rows, inputs):
    net, _, x, _, _ = problem(output="sigmoid", sizes=(inputs, 5, 4, 2), rows=rows)
    stack = net.init(0, members=2)
    expected = zip(*(net.derivatives(params, x) for params in stack), strict=True)
    for found, members in zip(net.derivatives(on(stack), on(x)), expected, strict=True):
        on.assert_close(found, np.stack(members))


def test_the_value_and_the_gradient_of_a_stack(on):
    net, params, objective, formula = system(on)
    stack = np.stack([params, net.init(1)])
    values, gradients = objective.value_and_gradient(on(stack))
    on.assert_close(values, list(map(formula, stack)))
    on.assert_close(objective.value(on(params)), formula(params))
    on.assert_close(gradients, [differences(formula, each) for each in stack], 1e-7)


# The first two derivatives of these are not both continuous.
@pytest.mark.parametrize("activation", sorted({*SMOOTH} - {"elu", "selu"}))
@pytest.mark.parametrize("output", ["identity", "softplus", "softmax"])
def test_the_third_derivative_of_each_activation(activation, output):
    _, params, objective, formula = system(activation=activation, output=output)
    np.testing.assert_allclose(objective.gradient(params), differences(formula, params), 1e-5, 1e-7)


@pytest.mark.libraries("numpy", "cupy", "strict")
@pytest.mark.parametrize("activation", ["elu", "tanh"])
def test_the_gradient_check(on, activation):
    net, _, objective, _ = system(on, activation)
    assert nn.check_gradient(objective, on(net.init(0) + 0.1))


def gaussian(curvature):
    def value(xp, z):
        return xp.exp(-z * z)

    return nn.Activation("gaussian", value, lambda xp, z, a: -2 * z * a, curvature)


def test_your_own_activation_needs_no_third_derivative(on):
    own = gaussian(lambda xp, z, a: (4 * z**2 - 2) * a)
    _, params, objective, formula = system(on, own, own)
    on.assert_close(objective.gradient(on(params)), differences(formula, params), 1e-6, 1e-3)


def test_the_check_finds_a_wrong_curvature():
    _, params, objective, _ = system(activation=gaussian(lambda xp, z, a: (4 * z**2 - 1) * a))
    report = nn.check_gradient(objective, params)
    assert not report
    assert report.wrong_curvatures == ("gaussian",)


def test_data_alone_is_an_ordinary_objective():
    net, params, x, y, _ = problem("relu", "tanh")
    found = nn.Objective.from_equations(net, [nn.Equation(x, value, target=y)], l2=0.3)
    expected = nn.Objective(net, x, y, l2=0.3)
    np.testing.assert_allclose(found.gradient(params), expected.gradient(params))
    assert found.value(params) == pytest.approx(expected.value(params))


def test_derivative_targets_are_an_equation():
    net, params, x, y, _ = problem()
    dy_dx = np.random.default_rng(0).normal(size=(12, 2, 3))
    slopes = nn.Equation(x, lambda xp, x, u, du, d2u: (du - dy_dx).reshape(12, 6), 1, weight=0.7)
    found = nn.Objective.from_equations(net, [nn.Equation(x, value, target=y), slopes])
    expected = nn.Objective(net, x, y, dy_dx=dy_dx, dy_dx_weight=0.7)
    np.testing.assert_allclose(found.gradient(params), expected.gradient(params))


def test_one_equations_nan_does_not_reach_the_rows_of_another():
    net, x = nn.MLP((1, 1)), [[1.0], [2.0]]
    roots = nn.Equation(x, lambda xp, x, u, du, d2u: xp.sqrt(u) / x)
    objective = nn.Objective.from_equations(net, [roots, nn.Equation([[-5.0]], value)])
    assert nn.check_gradient(objective, [0.0, 1.0])


def test_a_target_of_no_weight_may_be_missing():
    net, params, x, y, _ = problem()
    weight = np.arange(24).reshape(12, 2) % 3
    clean, missing = (
        nn.Objective.from_equations(net, [nn.Equation(x, value, 0, each, weight)])
        for each in (y, np.where(weight, y, np.nan))
    )
    assert missing.value(params) == clean.value(params)


def test_both_spaces_solve_the_same_system(on):
    _, params, objective, _ = system(on)
    device, params = objective.checked(on(params))
    vector, variances = on(np.arange(54.0) / 54), on(1 + np.arange(54.0) % 3)
    with device.active():
        own = Problem(objective, device, Trainable(device, None, 54), params)
        spaces = ParameterSpace(own, params), ResidualSpace(own, params)
        assert all(space.factor(variances, 0.5) for space in spaces)
        on.assert_close(spaces[1].solve(vector), on.get(spaces[0].solve(vector)), float32=1e-3)


@pytest.mark.libraries("numpy", "cupy", "strict", "torch")
@pytest.mark.parametrize("width", [40, 10])  # Fewer residuals than parameters, and more.
def test_levenberg_marquardt_solves_it(on, width):
    net, objective = oscillator(on, width=width)
    result = nn.minimize(objective, on(net.init(SEED)), LM, max_steps=50)
    assert error_of(net, on.get(result.params)) < on.tol(1e-5, 5e-3)


@pytest.mark.parametrize("solver", [nn.LBFGS(), nn.ConjugateGradient(), nn.Rprop()])
def test_the_other_solvers_solve_it(solver):
    net, objective = oscillator()
    result = nn.minimize(objective, net.init(SEED, members=2), solver, max_steps=3000)
    assert max(error_of(net, params) for params in result.params) < 0.1


@pytest.mark.parametrize("batch_size", [None, 16])
def test_train_solves_it(batch_size):
    net, objective = oscillator()
    adam = nn.Adam(nn.CosineDecay(0.02, 3000))
    result = nn.train(objective, net.init(SEED), adam, epochs=3000, batch_size=batch_size)
    assert error_of(net, result.params) < 0.02


def test_a_step_follows_the_gradient_and_is_recorded(on):
    _, params, objective, formula = system(on)
    result = nn.train(objective, on(params), nn.SGD(0.01), epochs=1)
    on.assert_close(result.params, params - 0.01 * differences(formula, params), 1e-8)
    plain = nn.Objective(objective.net, on(np.ones((20, 3))), on(np.ones((20, 2))))
    usual = nn.train(plain, on(params), nn.SGD(0.01), epochs=1)
    assert ("Python" in result.engine) == ("Python" in usual.engine)


def test_a_function_that_cannot_be_recorded_is_named():
    pytest.importorskip("llvmlite")
    net, params, x, _, _ = problem()
    equation = nn.Equation(x, lambda xp, x, u, du, d2u: xp.atan(du[..., 0]))
    result = nn.train(nn.Objective.from_equations(net, [equation]), params, nn.SGD(0.1), epochs=1)
    assert "a function of 'equations' cannot be recorded (it uses xp.atan)" in result.engine


def test_runs_of_other_equations_share_no_recording():
    for stiffness in 4.0, 9.0:
        net, objective = oscillator(stiffness=stiffness)
        found = nn.train(objective, net.init(0), nn.SGD(0.01), epochs=1).params
        np.testing.assert_allclose(found, net.init(0) - 0.01 * objective.gradient(net.init(0)))


def test_validation_on_known_values_or_other_points():
    (net, objective), x = oscillator(), np.linspace(0, 2, 7)[:, None]
    known = nn.Objective(net, x, np.cos(2 * x))
    for validation, judge in ((x, np.cos(2 * x)), known), (oscillator(rows=9)[1],) * 2:
        results = [
            nn.minimize(objective, net.init(0), LM, max_steps=5, validation=validation),
            nn.train(objective, net.init(0), nn.Adam(), epochs=5, validation=validation),
        ]
        for result in results:
            best = result.history["validation_loss"].min()
            assert best == pytest.approx(judge.value(result.params))


def test_a_checkpoint_is_of_one_equation(tmp_path):
    checkpoint, (net, objective) = nn.Checkpoint(tmp_path / "run.safetensors"), oscillator()
    first = nn.minimize(objective, net.init(0), LM, max_steps=3, checkpoint=checkpoint)
    second = nn.minimize(oscillator()[1], first, LM, max_steps=3, checkpoint=checkpoint)
    whole = nn.minimize(objective, net.init(0), LM, max_steps=6)
    np.testing.assert_array_equal(second.params, whole.params)
    with pytest.raises(FileExistsError, match="cost"):
        nn.minimize(oscillator(stiffness=9.0)[1], second, LM, checkpoint=checkpoint)


def test_it_pickles_without_its_functions():
    net, objective = oscillator()
    copy = pickle.loads(pickle.dumps(objective))
    np.testing.assert_array_equal(copy.gradient(net.init(0)), objective.gradient(net.init(0)))


X, TANH = np.ones((3, 3)), nn.MLP((3, 4, 2), "tanh")


@pytest.mark.parametrize(
    ("net", "equations", "message"),
    [
        (TANH, lambda: [], "equations: expected a list"),
        (TANH, lambda: nn.Equation(X, flow), "equations: expected a list"),
        (TANH, lambda: [nn.Equation(X, 0)], "residual: expected a function"),
        (TANH, lambda: [nn.Equation(X, flow, 3)], "order: expected 0, 1 or 2"),
        (TANH, lambda: [nn.Equation(X, flow, 1)], "d2u None"),
        (TANH, lambda: [nn.Equation(X, flow), nn.Equation(X[0], flow)], r"equations\[1\]: x"),
        (TANH, lambda: [nn.Equation(X[:0], flow)], "x: expected"),
        (TANH, lambda: [nn.Equation(X * np.nan, flow)], "x: expected finite"),
        (TANH, lambda: [nn.Equation(X, flow, target=[1, 2, 3, 4])], "target: expected a number"),
        (TANH, lambda: [nn.Equation(X[:2], flow, target=[1, 2])], "could be either"),
        (TANH, lambda: [nn.Equation(X, flow, target=np.nan)], "target: expected finite"),
        (TANH, lambda: [nn.Equation(X, flow, weight=-1)], "no negative weight"),
        (nn.MLP((3, 4, 2)), lambda: [nn.Equation(X, flow)], "smooth activations.*'relu'"),
        (nn.MLP((3, 4, 2), gaussian(None)), lambda: [nn.Equation(X, flux)], "`curvature`"),
    ],
)
def test_a_wrong_argument_is_named(net, equations, message):
    with pytest.raises(ValueError, match=message):
        nn.Objective.from_equations(net, equations())


def test_what_it_does_not_serve_is_refused():
    net, params, objective, _ = system()
    with pytest.raises(ValueError, match=r"hvp: .* found one with equations"):
        objective.hvp(params, params)
    with pytest.raises(ValueError, match="dropout: expected 0 with equations"):
        nn.train(objective, params, nn.Adam(), epochs=1, dropout=0.1)
    with pytest.raises(ValueError, match="bayesian: expected False for equations"):
        nn.minimize(objective, params, nn.LevenbergMarquardt(bayesian=True))
    with pytest.raises(ValueError, match="could hold out a boundary condition"):
        nn.minimize(objective, params, LM, validation=0.2)
    net = nn.Sequential(3, [Linear(2)])
    with pytest.raises(ValueError, match="layer 'Linear': expected a method `jvp`"):
        net.derivatives(net.init(0), X)


@pytest.mark.filterwarnings("ignore:the step runs without a CUDA graph.*more arrays")
@pytest.mark.libraries("numpy", "cupy")
def test_a_formula_may_read_more_than_a_kernel_takes(on):
    net, params, x, _, _ = problem()
    columns = np.random.default_rng(0).random((12, 200))
    equation = nn.Equation(on(x), lambda xp, x, u, du, d2u: xp.sum(u[:, :1] * columns, axis=1))
    same = nn.Equation(x, lambda xp, x, u, du, d2u: u[:, 0] * columns.sum(axis=1))
    found, expected = (
        nn.train(nn.Objective.from_equations(net, [each]), start, nn.SGD(1e-4), epochs=1).params
        for each, start in ((equation, on(params)), (same, params))
    )
    on.assert_close(found, expected)
