"""Each layer's hand-derived rules against PyTorch's autograd."""

import numpy as np
import pytest
from own_layers import LAYERS, Halves, Snake, layered

import nn_xp as nn
from nn_xp.layers import GatedDense
from nn_xp.objective.gauss_newton import gauss_newton

torch = pytest.importorskip("torch")
F, autograd = torch.nn.functional, torch.autograd.functional
pytestmark = [
    pytest.mark.libraries("numpy", "cupy"),
    pytest.mark.parametrize("output", ["identity", "softmax"]),
    pytest.mark.parametrize("name", LAYERS),
]
FUNCTIONS = {"gelu": lambda z: F.gelu(z, approximate="tanh"), "sin": torch.sin, "tanh": torch.tanh}


def through(layers, params, a):
    """The outputs, and the parameters that are left."""
    for layer in layers:
        width = a.shape[1]
        if isinstance(layer, nn.Residual):
            change, params = through(layer.layers, params, a)
            a = a + change
        elif isinstance(layer, nn.LayerNorm):
            bias, scale, params = params.tensor_split([width, 2 * width])
            # Written out, since autograd's third derivative of `F.layer_norm` is wrong.
            variance, mean = torch.var_mean(a, dim=1, correction=0, keepdim=True)
            theirs = F.layer_norm(a, (width,), scale, bias)
            a = bias + scale * (a - mean) / (variance + 1e-5).sqrt()
            assert torch.allclose(a, theirs)
        elif isinstance(layer, Snake):
            a, params = a + layer.gain * torch.sin(params[:width] * a), params[width:]
        elif isinstance(layer, Halves):
            a = torch.mul(*a.chunk(2, dim=1))
        else:
            bias, weights, params = params.tensor_split([layer.width, (1 + width) * layer.width])
            if isinstance(layer, GatedDense):
                gates, params = params.tensor_split([1 + layer.groups[-1]])
                a = a * 4 * gates[list(layer.groups)] * torch.tensor(layer.factors, dtype=a.dtype)
            a = F.linear(a, weights.reshape(width, -1).T, bias)
            a = FUNCTIONS[layer.activation.name](a) if layer.activation else a
    return a, params


def outputs(net, params, x):
    logits = through(net.sequence, params, x)[0]
    return F.softmax(logits, dim=1) if net.output.name == "softmax" else logits


def slopes(net, params, x):
    summed = autograd.jacobian(lambda x: outputs(net, params, x).sum(0), x, create_graph=True)
    return summed.permute(1, 0, 2)


def test_the_gradient_and_the_hessian_product(on, name, output):
    net, params, x, y = layered(name, output)

    def loss(params):
        costs = (outputs(net, params, torch.tensor(x)) - torch.tensor(y)) ** 2
        return (costs.sum() + 0.3 * params @ params) / (2 * len(x))

    objective, v = nn.Objective(net, on(x), on(y), "squared_error", l2=0.3), net.init(1)
    value, product = autograd.hvp(loss, torch.tensor(params), torch.tensor(v))
    on.assert_close(objective.value(on(params)), value.numpy())
    on.assert_close(objective.gradient(on(params)), autograd.jacobian(loss, torch.tensor(params)))
    on.assert_close(objective.hvp(on(params), on(v)), product.numpy(), float32=3e-4)


def test_the_jacobians_and_vjp(on, name, output):
    net, params, x, y = layered(name, output)
    given = torch.tensor(params), torch.tensor(x)
    by_params = autograd.jacobian(lambda params: outputs(net, params, given[1]), given[0])
    on.assert_close(net.jacobian(on(params), on(x), "params"), by_params)
    on.assert_close(net.jacobian(on(params), on(x)), slopes(net, *given).detach())
    expected = autograd.vjp(lambda *both: outputs(net, *both), given, torch.tensor(y))[1]
    for found, each in zip(net.vjp(on(params), on(x), on(y)), expected, strict=True):
        on.assert_close(found, each)


def test_derivative_targets(on, name, output):
    net, params, x, y = layered(name, output)

    def misses(params):
        own = outputs(net, params, torch.tensor(x)) - torch.tensor(y)
        return torch.cat([own.ravel(), slopes(net, params, torch.tensor(x)).ravel() - 1])

    rows = autograd.jacobian(misses, torch.tensor(params)).numpy() / len(x) ** 0.5
    gradient = rows.T @ misses(torch.tensor(params)).detach().numpy() / len(x) ** 0.5
    objective = nn.Objective(net, on(x), on(y), "squared_error", dy_dx=on(np.ones((7, 3, 4))))
    on.assert_close(objective.gradient(on(params)), gradient, float32=1e-3)
    matrix = objective.evaluate(lambda own, at: gauss_newton(own, at, lambda a: a), on(params))
    on.assert_close(matrix, rows.T @ rows, float32=1e-3)


def derivatives(net, params, x):
    du = slopes(net, params, x)
    d2u = autograd.jacobian(lambda x: slopes(net, params, x).sum(0), x, create_graph=True)
    return outputs(net, params, x), du, d2u.permute(2, 0, 1, 3)


@pytest.mark.parametrize("last", [[], [nn.Dense(1)]], ids=["forwards", "backwards"])
def test_the_derivatives_by_the_inputs(on, name, output, last):
    output = "identity" if last else output
    net, params, x, _ = layered(LAYERS[name] + last, output)
    expected = derivatives(net, torch.tensor(params), torch.tensor(x))
    for found, each in zip(net.derivatives(on(params), on(x)), expected, strict=True):
        on.assert_close(found, each.detach(), float32=1e-3)


def test_an_equation(on, name, output):
    net, params, x, _ = layered(name, output)

    def residual(xp, x, u, du, d2u):
        first = d2u[:, 0, 0, 0] * u[:, 1] + du[:, 2, 3] * x[:, 0]
        return xp.stack([first, d2u[:, 1, 2, 0] - xp.sin(du[:, 0, 0])], 1)

    def misses(params):
        points = torch.tensor(x, requires_grad=True)
        return residual(torch, points, *derivatives(net, params, points)).ravel() - 1

    rows = autograd.jacobian(misses, torch.tensor(params)).numpy() / len(x) ** 0.5
    gradient = rows.T @ misses(torch.tensor(params)).detach().numpy() / len(x) ** 0.5
    objective = nn.Objective.from_equations(net, [nn.Equation(on(x), residual, target=1)])
    on.assert_close(objective.gradient(on(params)), gradient, float32=1e-3)
    matrix = objective.evaluate(lambda own, at: gauss_newton(own, at, lambda a: a), on(params))
    on.assert_close(matrix, rows.T @ rows, float32=1e-3)
