import numpy as np
import pytest
import scipy.optimize
from helpers import SMOOTH, SMOOTH_PAIRS, cases, differences, problem

import nn_xp as nn
from nn_xp.backend import HOST
from nn_xp.objective import Evaluator
from nn_xp.objective.gauss_newton import gauss_newton

EVERY_SMOOTH = pytest.mark.parametrize(
    ("activation", "output", "cost"), cases(SMOOTH, SMOOTH_PAIRS)
)


@EVERY_SMOOTH
def test_hvp_matches_differences_of_the_gradient(on, activation, output, cost):
    net, params, x, y, weights = problem(activation, output, cost)
    v, plain = net.init(1), nn.Objective(net, x, y, cost, 0.3, False, weights)
    expected = (plain.gradient(params + 1e-6 * v) - plain.gradient(params - 1e-6 * v)) / 2e-6
    objective = nn.Objective(net, on(x), on(y), cost, 0.3, False, on(weights))
    on.assert_close(objective.hvp(on(params), on(v)), expected, 1e-7, 1e-4)


@pytest.mark.parametrize("output", ["identity", "sigmoid", "softmax"])
def test_jacobians_match_differences(on, output):
    net, params, x, _, _ = problem(["gelu", "tanh"], output)
    by_inputs = differences(lambda shift: net(params, x + shift), np.zeros(3))
    on.assert_close(net.jacobian(on(params), on(x)), by_inputs, 1e-8)
    by_params = differences(lambda point: net(point, x), params)
    on.assert_close(net.jacobian(on(params), on(x), wrt="params"), by_params, 1e-8)


@pytest.mark.parametrize("sizes", [(3, 2), (3, 5, 4, 2)])
def test_stacks(on, sizes):
    net, _, x, y, _ = problem(output="softmax", sizes=sizes)
    stack, v = net.init(0, members=2), net.init(1, members=2)
    for wrt in "inputs", "params":
        expected = [net.jacobian(params, x, wrt) for params in stack]
        on.assert_close(net.jacobian(on(stack), on(x), wrt), expected)
    expected = list(map(nn.Objective(net, x, y).hvp, stack, v))
    on.assert_close(nn.Objective(net, on(x), on(y)).hvp(on(stack), on(v)), expected)


@pytest.mark.parametrize(("output", "cost"), SMOOTH_PAIRS[:1] + SMOOTH_PAIRS[3:])
def test_gauss_newton_is_the_hessian_of_a_linear_model(output, cost):
    net, params, x, y, weights = problem(output=output, cost=cost, sizes=(3, 3))
    objective = nn.Objective(net, x, y, cost, sample_weight=weights)
    hessian = [objective.hvp(params, v) for v in np.eye(net.n_params)]
    np.testing.assert_allclose(
        gauss_newton(Evaluator(objective, HOST), params, lambda rows: rows), hessian, atol=1e-12
    )


@pytest.mark.parametrize("method", ["Newton-CG", "trust-ncg", "trust-krylov"])
def test_newton_methods_of_scipy_accept_hvp(method):
    net, params, x, y, _ = problem()
    objective = nn.Objective(net, x, y, l2=0.5)
    found = scipy.optimize.minimize(
        objective.value_and_gradient, params, jac=True, hessp=objective.hvp, method=method
    )
    assert np.abs(objective.gradient(found.x)).max() < 1e-4


def test_hvp_names_what_lacks_a_curvature():
    own = nn.Activation("own", lambda xp, z: z * z, lambda xp, z, a: 2 * z)
    net, params, x, y, _ = problem(own)
    with pytest.raises(ValueError, match=r"activation: .*curvature.*'own'"):
        nn.Objective(net, x, y).hvp(params, params)
